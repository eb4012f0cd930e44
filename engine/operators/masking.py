"""The operator `mask`."""

import importlib
import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.execution import reader
from slabcut.engine.execution.computed import ComputedSource, find_computed_source
from slabcut.engine.execution.devices.steps import ElementwiseSource, MaskStep
from slabcut.engine.execution.gather import to_outer_key
from slabcut.engine.execution.masks import create_mask, select_mask
from slabcut.engine.execution.reduction.inputs import ValidatedInput
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import escape_text, format_dtype, format_shape
from slabcut.engine.model.layout import Layout
from slabcut.engine.model.masked_arrays import fill_masked
from slabcut.engine.operators.derived_axes import derive_geometry
from slabcut.engine.operators.derived_values import choose_no_data, derive_values, prepare_input, select_result
from slabcut.engine.operators.mask_text import decode_mask
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.array import ArraySource
from slabcut.engine.sources.base import ArrayMetadata, Mask, Source
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.types import Array, Selection, Shape, Slices, to_slice


class _OpenedMask(NamedTuple):
    """The values of a mask, and the files that they come from."""

    expression: ArrayExpression
    files: set[Path]
    close: Callable[[], object] = lambda: None
    axis_names: tuple[str, ...] = ()


# The window applies its recipe again on every edit, and must not read the mask each time.
_last_masks: weakref.WeakKeyDictionary[SourceIdentity, tuple[str, _OpenedMask]] = weakref.WeakKeyDictionary()


class MaskedSource(ComputedSource, ElementwiseSource):
    """`input_expression` with its no-data value wherever `applied_mask` is True."""

    def __init__(
        self, input_expression: ArrayExpression, metadata: ArrayMetadata, applied_mask: Mask, opened_mask: _OpenedMask
    ) -> None:
        """Store the arguments. `opened_mask` is what `applied_mask` is read from."""
        super().__init__(input_expression, metadata, [])
        self.applied_mask, self._opened_mask = applied_mask, opened_mask

    @property
    def mask_rank(self) -> int:
        """The number of axes that the mask has as it is stored."""
        return self._opened_mask.expression.ndim

    def map_selection(self, selection: Selection) -> ArrayExpression:
        """Return `selection` of `input_expression`."""
        return self.input_expression.crop(map(to_slice, selection))

    def read_selection(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` into `out`, and replace its masked elements."""
        reader.read_into(self.map_selection(selection), out, context)
        is_masked = self.applied_mask.read(selection, context.create_fetch_context())
        fill_masked(out, is_masked, self.metadata.no_data or 0)
        if context.on_input_read and not find_computed_source(self.parent_source):
            context.on_input_read(out.nbytes)

    def split_step(self, expression: ArrayExpression) -> tuple[ArrayExpression, MaskStep] | None:
        """Return the unmasked values of `expression` and the step that masks them, or None if it inserts axes."""
        if len(expression.ranges) > self.input_expression.ndim:
            return None
        unmasked = self.input_expression
        for axis, indices in enumerate(expression.ranges):
            if isinstance(indices, range):
                unmasked = unmasked.crop((*[slice(None)] * axis, *to_outer_key([indices])))
            else:
                unmasked = unmasked.take(axis, indices.array)

        def read_mask(slices: Slices, context: ExecutionContext) -> Array:
            """Return the mask at `slices` of `expression`."""
            return reader.read(select_mask(expression.crop(slices), self.applied_mask), context.create_fetch_context())

        step = MaskStep(read_mask, np.array(self.metadata.no_data or 0, expression.dtype))
        return unmasked.select_axes(list(expression.axis_order)), step

    def get_files(self) -> set[Path]:
        """Return the files of the input and of the mask."""
        return super().get_files() | self._opened_mask.files

    def get_selected_files(self, selection: Selection) -> set[Path]:
        """Return the files that contain or describe `selection`, and those of the mask."""
        return super().get_selected_files(selection) | self._opened_mask.files

    def close(self) -> None:
        """Close the input and the mask."""
        self._opened_mask.close()
        super().close()


def apply_mask(expression: ArrayExpression, source: Any = None) -> ArrayExpression:
    """Return `expression` with no-data values where the mask that the text `source` names is not zero.

    Raise SlabcutError if the mask cannot be read, or if its shape fits neither `expression` nor its uncut source.
    """
    if not isinstance(source, str) or not source.strip():
        raise UsageError(f'mask needs a `source`, such as "/entry/mask" or "FILE::/path"; got {repr(source)[:80]}.')
    input_expression = prepare_input(expression, "mask", keeps_scaling=True)
    values = decode_mask(source)
    opened = _open_mask(expression.source, source) if values is None else _OpenedMask(_wrap_array(values), set())
    # A dataset describes the stored data, and an array what the caller sees. That decides only if both shapes fit.
    align_with_source = partial(_align_with_source, axis_names=opened.axis_names)
    aligners = (align_with_source, _align_with_result) if values is None else (_align_with_result, align_with_source)
    aligned = next(filter(None, (align(opened.expression, expression) for align in aligners)), None)
    if aligned is None:
        shapes = map(format_shape, dict.fromkeys((expression.source.metadata.shape, expression.shape)))
        raise SlabcutError(
            f"The mask{f' {escape_text(source)}' if values is None else ''} has the shape "
            f"{format_shape(opened.expression.shape)}, which matches neither the image nor the last axes of the data "
            f"({', cut to '.join(shapes)})."
        )
    return select_result(_create_masked_source(input_expression, aligned, opened), expression)


def reapply_mask(expression: ArrayExpression) -> ArrayExpression:
    """Return `expression`, which is masked and then cast, with the no-data value of its new type where it is masked."""
    input_expression = prepare_input(expression, "astype", keeps_scaling=True)
    assert input_expression.source.metadata.mask
    mask = select_mask(input_expression, input_expression.source.metadata.mask)
    return select_result(_create_masked_source(input_expression, mask, _OpenedMask(mask, set())), expression)


def _create_masked_source(
    input_expression: ArrayExpression, aligned: ArrayExpression, opened: _OpenedMask
) -> MaskedSource:
    """Return `input_expression` masked by `aligned`, which has its axes and is read from `opened`."""
    input_mask = input_expression.source.metadata.mask
    masks = [aligned, select_mask(input_expression, input_mask)] if input_mask else [aligned]
    validated_input, dtype = ValidatedInput.from_expression(input_expression), input_expression.dtype
    no_data, is_ambiguous = choose_no_data(validated_input, dtype, has_mask=True)
    geometry = derive_geometry(input_expression, input_expression.shape, [1] * input_expression.ndim)
    metadata = derive_values(geometry, validated_input, dtype, no_data, keeps_range=True, keeps_scaling=True)
    metadata = replace(metadata, mask=create_mask(*masks, is_authoritative=is_ambiguous))
    # After a cast, the elements that an earlier step has masked hold another value than the new no-data value.
    applied_mask = create_mask(*masks) if input_mask and input_mask.is_authoritative else create_mask(aligned)
    return MaskedSource(input_expression, metadata, applied_mask, opened)


def _wrap_array(values: Array) -> ArrayExpression:
    """Return the expression for all of `values`."""
    return ArrayExpression.from_source(ArraySource(values))


def _open_mask(source: Source, text: str) -> _OpenedMask:
    """Open the mask `text`, a path in the file of `source` or "FILE::/path", and read it unless it is large.

    Its files become part of the identity of `source`. Raise SlabcutError if one of them has changed since then.
    """
    last_text, opened = _last_masks.get(source.identity, ("", None))
    if opened is None or last_text != text:
        if "::" in text:  # the layer that opens files of any format is above this one
            expression = importlib.import_module("slabcut.engine.api").open_dataset(text).expression
        else:
            expression = ArrayExpression.from_source(source.open_related_dataset(text))
        axis_names = tuple(axis.name for axis in expression.source.metadata.axes)
        opened = _OpenedMask(expression, expression.source.get_files(), axis_names=axis_names)
        if "::" in text:
            opened = opened._replace(close=weakref.finalize(source.identity, expression.source.close))
        if expression.dtype.kind not in "biuf":
            raise SlabcutError(f"The mask {escape_text(text)} has type {format_dtype(expression.dtype)}, not numbers.")
        source.identity.record_files(opened.files)
        if expression.nbytes <= config.max_cached_mask_bytes:
            values = reader.read(expression, ExecutionContext("cpu"))
            opened = opened._replace(expression=_wrap_array(np.asarray(values != 0)))
            _last_masks[source.identity] = text, opened
            opened.close()
    source.identity.check_unchanged(opened.files)
    return opened


def _match_axes(mask_shape: Shape, shape: Shape, layout: Layout) -> list[int] | None:
    """Return the axis of `shape` for each axis of `mask_shape`, or None if the extents do not match.

    The row and column axes of `layout` are tried first for a 2-D mask, then the last axes. A mask extent of 1 is
    broadcast, except that a mask with a single element matches only axes of extent 1.
    """
    image_axes = [layout.roles.find(role) for role in "HW"]
    candidates = [sorted(image_axes)] * (len(mask_shape) == 2 and min(image_axes) >= 0)
    candidates += [list(range(len(shape) - len(mask_shape), len(shape)))] * (0 < len(mask_shape) <= len(shape))
    for axes in candidates:
        is_match = all(extent in (1, shape[axis]) for extent, axis in zip(mask_shape, axes, strict=True))
        if is_match and (math.prod(mask_shape) > 1 or all(shape[axis] == 1 for axis in axes)):
            return axes
    return None


def _move_axes(mask: ArrayExpression, target_axes: list[int], rank: int) -> ArrayExpression:
    """Return `mask` with `rank` axes, among which its own are at `target_axes`. The others have length 1."""
    mask = mask.select_axes(sorted(range(mask.ndim), key=target_axes.__getitem__))
    return mask.insert_axes([axis for axis in range(rank) if axis not in target_axes], Layout())


def _align_with_result(mask: ArrayExpression, expression: ArrayExpression) -> ArrayExpression | None:
    """Return `mask` on the source axes of `expression` if it has the shape of its result, or else None."""
    if (axes := _match_axes(mask.shape, expression.shape, expression.layout)) is None:
        return None
    return _move_axes(mask, [expression.axis_order[axis] for axis in axes], len(expression.ranges))


def _match_axis_names(mask_shape: Shape, axis_names: tuple[str, ...], metadata: ArrayMetadata) -> list[int] | None:
    """Return the axes of `metadata` that have the mask's `axis_names` and `mask_shape`, or None unless all do."""
    names = [axis.name for axis in metadata.axes]
    if not axis_names or any(not name or (names.count(name), axis_names.count(name)) != (1, 1) for name in axis_names):
        return None
    axes = list(map(names.index, axis_names))
    return axes if mask_shape == tuple(metadata.shape[axis] for axis in axes) else None


def _align_with_source(
    mask: ArrayExpression, expression: ArrayExpression, axis_names: tuple[str, ...] = ()
) -> ArrayExpression | None:
    """Return the part of `mask` under `expression`, on its source axes, or None unless it fits the uncut source.

    The mask's `axis_names` take precedence over the positions of its axes.
    """
    metadata, computed = expression.source.metadata, find_computed_source(expression.source)
    expression = replace(expression, axis_order=tuple(range(len(expression.ranges))), layout=Layout())
    is_same_grid = computed and not computed.changed_axes
    aligned = _align_with_source(mask, computed.input_expression, axis_names) if computed and is_same_grid else None
    axes = _match_axis_names(mask.shape, axis_names, metadata) or _match_axes(
        mask.shape, metadata.shape, metadata.layout
    )
    if aligned is None and axes is not None:
        aligned = _move_axes(mask, axes, len(metadata.shape))
    return aligned and select_mask(expression, create_mask(aligned))
