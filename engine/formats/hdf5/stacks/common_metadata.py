"""Computes the metadata that all parts of a stack share. Metadata of only some parts would be wrong for the stack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.attributes import are_values_equal
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.layout import UNKNOWN_LETTER
from slabcut.engine.model.metadata import SCALING_ATTRIBUTES, Attributes, Axis
from slabcut.engine.model.validity import Validity
from slabcut.engine.sources.base import ArrayMetadata

# These describe one part, and would be wrong for the stack even where all parts agree.
_PER_PART_ATTRIBUTES = (
    "image_nr_low",
    "image_nr_high",
    "axistags",
    "axes",
    "CLASS",
    "IMAGE_SUBCLASS",
    "INTERLACE_MODE",
)
_ENCODED_SCALING_ATTRIBUTES = tuple(name.encode() for name in SCALING_ATTRIBUTES)


def create_mismatch_error(
    stack_name: str, part: ArrayMetadata, actual: str, first: ArrayMetadata, expected: str
) -> SlabcutError:
    """Return the error for a `part` with the property `actual`, where the `first` part has `expected`."""
    return SlabcutError(f"{stack_name} is not one stack: {part.name} is {actual}, but {first.name} is {expected}.")


def has_scaling_attributes(dataset: h5py.h5d.DatasetID) -> bool:
    """Return True if `dataset` has one of `SCALING_ATTRIBUTES`. This is much faster than reading its conventions."""
    return bool(h5py.h5a.get_num_attrs(dataset)) and any(
        h5py.h5a.exists(dataset, name) for name in _ENCODED_SCALING_ATTRIBUTES
    )


def require_same_scaling_and_layout(stack_name: str, first: ArrayMetadata, part: ArrayMetadata) -> None:
    """Raise SlabcutError for `stack_name` if `part` differs from `first` in scaling or in the role of an axis.

    If they are scaled, their validity rules must also be equal. An axis whose role is unknown matches any role.
    """
    if part.scaling != first.scaling or (first.scaling and part.validity != first.validity):
        raise create_mismatch_error(stack_name, part, "scaled in one way", first, "in another")
    pairs = zip(part.layout.roles, first.layout.roles, strict=False)
    if any(UNKNOWN_LETTER not in pair and pair[0] != pair[1] for pair in pairs):
        raise create_mismatch_error(stack_name, part, escape_text(part.layout), first, escape_text(first.layout))


def compute_common_metadata(stack_name: str, first: ArrayMetadata, others: Sequence[ArrayMetadata]) -> ArrayMetadata:
    """Return `first` without each property, such as the voxel size or coordinates, in which one of `others` differs.

    Raise a `SlabcutError` that names `stack_name` if their scaling or their axis order differs.
    """
    for other in others:
        require_same_scaling_and_layout(stack_name, first, other)
    axes = zip(first.shape, first.axes, *(other.axes for other in others), strict=False)
    return replace(
        first,
        no_data=first.no_data if all(are_values_equal(first.no_data, other.no_data) for other in others) else None,
        element_size=first.element_size if all(first.element_size == other.element_size for other in others) else (),
        axes=tuple(_compute_common_axis(*entry) for entry in axes),
        validity=first.validity if all(first.validity == other.validity for other in others) else Validity(),
        physical_error=_find_physical_error(first, others),
        unit=first.unit if all(first.unit == other.unit for other in others) else "",
    )


def _find_physical_error(first: ArrayMetadata, others: Sequence[ArrayMetadata]) -> str:
    """Return the reason why one rule cannot give the physical values of all the parts, or an empty string."""
    remedy = "Open the parts one at a time, or join them with --stack --values physical"
    if error := next((part.physical_error for part in (first, *others) if part.physical_error), ""):
        return error
    if first.scaling and not first.scaling.is_uniform:
        return f"each part has its own array of factors or offsets. {remedy}"
    if any(other.validity != first.validity for other in others):
        return f"its parts have different missing values or valid ranges. {remedy}"
    return ""


def has_descriptive_metadata(metadata: ArrayMetadata) -> bool:
    """Return True if `metadata` has a layout, voxel size, no-data value or axis that a part could contradict."""
    return bool(metadata.layout or metadata.element_size or any(_get_presence_flags(metadata)))


def require_consistent_metadata(stack_name: str, expected: ArrayMetadata, part: ArrayMetadata) -> None:
    """Raise if `part` contradicts `expected`, which `compute_common_metadata` computed from other parts."""
    common_metadata = compute_common_metadata(stack_name, expected, [part])
    if (
        _get_presence_flags(common_metadata) != _get_presence_flags(expected)
        or common_metadata.element_size != expected.element_size
    ):
        raise SlabcutError(
            f"{stack_name} is not one stack: {part.name} has other coordinates, another voxel size or another no-data "
            f"value than {expected.name}. Leave it out, or list it first to stack the parts without those."
        )


def _get_presence_flags(metadata: ArrayMetadata) -> list[bool]:
    """Return a flag for each optional property of `metadata` and its axes, which is True if it is set."""
    axis_flags = (bool(value) for axis in metadata.axes for value in (axis.name, axis.spacing, axis.coordinates))
    return [metadata.no_data is not None, metadata.validity.follows_cf, *axis_flags]


def _compute_common_axis(extent: int, first: Axis, *others: Axis) -> Axis:
    """Return the axis `first`, of length `extent`, without the properties in which one of `others` differs."""
    if any(other.name != first.name for other in others):
        return Axis(letter=first.letter)
    if any(other.spacing != first.spacing for other in others):
        first = replace(first, spacing=None)
    if first.coordinates and not all(map(partial(_has_same_coordinates, CoordinateIndex(first, extent)), others)):
        return replace(first, coordinates=None)
    return first


def _has_same_coordinates(first: CoordinateIndex, axis: Axis) -> bool:
    """Return True if `axis` has the unit and coordinate values of `first`."""
    other, all_indices = CoordinateIndex(axis, first.extent), range(first.extent)
    try:
        return bool(
            axis.coordinates
            and other.unit == first.unit
            and all(map(are_values_equal, first.iter_value_blocks(all_indices), other.iter_value_blocks(all_indices)))
        )
    except SlabcutError:
        return False


def compute_common_attributes(first: Attributes, others: Iterator[Attributes]) -> Attributes:
    """Return the attributes of `first` that all `others` share. Stop consuming `others` once none is left."""
    common = {key: value for key, value in first.items() if key not in _PER_PART_ATTRIBUTES}
    while common and (other := next(others, None)) is not None:
        common = {key: value for key, value in common.items() if are_values_equal(value, other.get(key))}
    return common
