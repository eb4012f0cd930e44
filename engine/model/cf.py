"""The Climate and Forecast (CF) conventions in any file format: packed and missing values, and coordinate variables."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import decode_text, escape_text
from slabcut.engine.model.attributes import (
    PACKING_ATTRIBUTES,
    AttributeLookup,
    build_default_validity,
    extract_numbers,
    extract_strings,
    has_unsigned_attribute,
    read_no_data_value,
    read_validity,
)
from slabcut.engine.model.layout import UNKNOWN_LETTER
from slabcut.engine.model.metadata import (
    NO_DATA_ATTRIBUTES,
    SCALING_ATTRIBUTES,
    VALID_RANGE_ATTRIBUTES,
    Attributes,
    Axis,
    Coordinates,
    Scaling,
    get_compass_directions,
    get_layout_letter,
    view_as_unsigned,
)
from slabcut.engine.model.validity import Validity
from slabcut.engine.types import Array, DType

_LETTERS_ATTRIBUTE = "slabcut_letters"


class AttributeContainer(AttributeLookup, Protocol):
    """Attributes that can tell an absent one from one that is unreadable."""

    def __contains__(self, name: str, /) -> bool: ...


class CalibrationError(SlabcutError):
    """A factor or offset exists but cannot be applied. The message is a clause that gives the reason."""


class CfEncoding(NamedTuple):
    """How the stored values of a variable represent its physical values. Empty fields are unknown."""

    scaling: Scaling | None = None
    validity: Validity | None = None
    no_data: Any = None
    physical_error: str = ""
    """The reason why physical values cannot be computed, if the attributes are malformed or ambiguous."""
    unit: str = ""


def read_string(attributes: AttributeLookup, name: str) -> str:
    """Return the first element of the attribute `name` as a stripped string, or "" if it is absent."""
    return next(iter(extract_strings(attributes.get(name))), "").strip()


def read_number(attributes: AttributeContainer, name: str, default: float) -> float:
    """Return the attribute `name`, or `default` if it is absent. Raise `CalibrationError` if it is malformed."""
    if name not in attributes:
        return default
    numbers = extract_numbers(attributes.get(name))
    if len(numbers) != 1 or not math.isfinite(numbers[0]):
        raise CalibrationError(f"its attribute {name} is not one finite number")
    return float(numbers[0])


def read_cf_encoding(
    attributes: AttributeContainer, dtype: DType, is_netcdf: Callable[[], bool] = bool
) -> CfEncoding | None:
    """Return the encoding that the `attributes` of a variable of `dtype` specify, or None if they specify none.

    If `is_netcdf` returns True, netCDF's default fill value is missing even without any attribute.
    """
    if dtype.kind not in "iuf":
        return None
    validity = read_validity(attributes, dtype) or (build_default_validity(dtype) if is_netcdf() else None)
    if dtype.kind != "f" and ("flag_values" in attributes or "flag_masks" in attributes):
        validity = replace(validity or Validity(), has_flags=True)
    try:
        scaling, error = _read_scaling(attributes), ""
    except CalibrationError as calibration_error:
        scaling, error = None, str(calibration_error)
    if not (validity or scaling or error):
        return None
    error = error or _find_ambiguous_range(attributes, dtype, scaling, validity)
    return CfEncoding(scaling, validity, read_no_data_value(attributes, dtype), error, read_string(attributes, "units"))


def _read_scaling(attributes: AttributeContainer) -> Scaling | None:
    """Return the scaling from `scale_factor`, `add_offset` and `_Unsigned`, or None if it changes no value.

    Raise `CalibrationError` if `scale_factor` or `add_offset` is malformed.
    """
    factor, offset = read_number(attributes, "scale_factor", 1.0), read_number(attributes, "add_offset", 0.0)
    is_unsigned = has_unsigned_attribute(attributes)
    if (factor, offset) == (1, 0) and not is_unsigned:
        return None
    number_types = {type(number) for name in PACKING_ATTRIBUTES for number in extract_numbers(attributes.get(name))}
    return Scaling(factor, offset, is_unsigned=is_unsigned, is_single_precision=number_types == {np.float32})


def _find_ambiguous_range(
    attributes: AttributeLookup, dtype: DType, scaling: Scaling | None, validity: Validity | None
) -> str:
    """Return an error clause if the valid range of packed integers of `dtype` appears to be in physical units, else "".

    netCDF4-python applies such a range to the stored integers, which masks nearly all valid data.
    """
    if scaling is None or validity is None:
        return ""
    low, high = validity.minimum, validity.maximum
    if dtype.kind == "f" or low is None or high is None:
        return ""
    bounds = (bound for name in VALID_RANGE_ATTRIBUTES for bound in extract_numbers(attributes.get(name)))
    if not any(isinstance(bound, np.floating) for bound in bounds):
        return ""
    limits = np.iinfo(view_as_unsigned(np.empty(0, dtype)).dtype if scaling.is_unsigned else dtype)
    unpacked, representable = (
        np.sort(scaling.to_physical(np.array(pair, "f8"), Validity()))
        for pair in ((low, high), (limits.min, limits.max))
    )
    if (unpacked[1] < low or high < unpacked[0]) and representable[0] < (low + high) / 2 < representable[1]:
        return f"its valid range, {low} to {high}, appears to be in physical units, but CF applies it to stored values"
    return ""


def create_axis(attributes: AttributeLookup, name: str) -> Axis:
    """Return the axis `name` with the letter and aliases that the `attributes` of its coordinate variable imply."""
    letter, units = read_string(attributes, "axis").upper(), read_string(attributes, "units").lower()
    if directions := get_compass_directions(units):
        default_letter, aliases = ("Y", ["lat", "latitude"]) if directions == "NS" else ("X", ["lon", "longitude"])
    elif " since " in units:
        default_letter, aliases = "T", ["time"]
    else:
        is_vertical = read_string(attributes, "positive").lower() in ("up", "down")
        default_letter, aliases = get_layout_letter(name) or "Z" * is_vertical, []
    return Axis(name, letter if letter in ("T", "Z", "Y", "X") else default_letter, aliases=tuple(aliases))


def format_recorded_letters(
    names: Sequence[str], letters: Sequence[str], attributes: Sequence[Attributes]
) -> Attributes:
    """Return the attribute that records those `letters` that `create_axis` would not derive, or none if it derives all.

    `names` and `attributes` are those of the axes' coordinate variables. Each letter is keyed by its name, as in
    "time=F row=Y", so that it stays true when another program transposes the array.
    """
    items = [
        f"{name}={letter or UNKNOWN_LETTER}"
        for name, letter, variable_attributes in zip(names, letters, attributes, strict=True)
        if letter != create_axis(variable_attributes, name).letter
    ]
    return {_LETTERS_ATTRIBUTE: " ".join(items)} if items and any(letters) else {}


def apply_recorded_letters(axes: Iterable[Axis], attributes: AttributeLookup) -> tuple[Axis, ...]:
    """Return `axes` with the letters that `format_recorded_letters` recorded for their names in `attributes`."""
    items = (item.rpartition("=") for item in read_string(attributes, _LETTERS_ATTRIBUTE).split())
    letters = {name: letter.strip(UNKNOWN_LETTER) for name, _, letter in items if name and len(letter) == 1}
    return tuple(replace(axis, letter=letters[axis.name]) if axis.name in letters else axis for axis in axes)


class CoordinateVariable(NamedTuple):
    """A 1-D array of numbers or text that holds the coordinates of an axis."""

    read_stored: Callable[[slice], Array]
    """Return the stored values at an ascending slice, which may extend beyond `length`."""
    dtype: DType
    length: int
    attributes: Attributes
    scaling: Scaling | None
    validity: Validity | None


def decode_coordinates(variable: CoordinateVariable, extent: int, has_bin_edges: bool = False) -> Coordinates:
    """Return the coordinates in `variable` for an axis of length `extent`, in physical units and NaN where missing.

    If `has_bin_edges` is True, `variable` holds bin edges and the coordinates are the bin centers.
    """
    is_text, attributes = variable.dtype.kind not in "iuf", dict(variable.attributes)
    scaling, validity = None if is_text else variable.scaling, variable.validity or Validity()
    is_converted = bool(scaling) or has_bin_edges or (variable.length < extent and not is_text)
    dtype = np.dtype(object if is_text else "f8" if is_converted else variable.dtype.newbyteorder("="))
    if scaling and scaling.is_single_precision:  # use the shortest decimals, so that steps of 0.1 add up
        terms = cast(tuple[float, float], (scaling.factor, scaling.offset))
        factor, offset = (float(str(np.float32(term))) for term in terms)
        scaling = replace(scaling, factor=factor, offset=offset, is_single_precision=False)
    if is_converted:
        encoding_attributes = (*SCALING_ATTRIBUTES, *NO_DATA_ATTRIBUTES, *VALID_RANGE_ATTRIBUTES)
        attributes = {key: value for key, value in attributes.items() if key not in encoding_attributes}
    if variable.length > extent + has_bin_edges:
        attributes.pop("actual_range", None)
    if scaling is None and dtype.kind == "f" and validity.missing:
        scaling, validity = Scaling(), Validity(validity.missing)

    def read_values(index_slice: slice) -> Array:
        """Read the coordinates at `index_slice`, scaled if needed, with NaN or "" beyond the variable's end."""
        indices, values = range(extent + has_bin_edges)[index_slice], variable.read_stored(index_slice)
        if is_text:
            values = np.array([escape_text(decode_text(value)) for value in values], object)
        values = np.asarray(scaling.to_physical(values, validity, (indices,)) if scaling else values, dtype)
        if len(values) < len(indices):  # records of an unlimited dimension that have no coordinate yet
            values = np.append(values, np.full(len(indices) - len(values), "" if is_text else np.nan, dtype))
        return values

    def read_bin_centers(index_slice: slice) -> Array:
        """Return the midpoint of the two edges of each bin in `index_slice`."""
        upper_slice = slice(index_slice.start + 1, index_slice.stop + 1, index_slice.step)
        return np.asarray((read_values(index_slice) + read_values(upper_slice)) / 2)

    return Coordinates(dtype, read_bin_centers if has_bin_edges else read_values, attributes)
