"""Reads the mask of an expression: the elements that are invalid because of their position."""

import functools
from dataclasses import replace

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.execution.decoded_region import create_proxy_source
from slabcut.engine.expression import ArrayExpression, PadStage
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, Mask
from slabcut.engine.types import Array, Selection, Slices, to_slice

_BOOL = np.dtype(bool)


def select_mask(expression: ArrayExpression, mask: Mask) -> ArrayExpression:
    """Return the Boolean expression for the part of `mask` under `expression`. `mask` describes its source.

    An axis along which the mask is constant has length 1. Padding is masked if it holds the no-data value.
    """
    metadata = expression.source.metadata
    stages = tuple(
        PadStage(stage.valid_ranges, np.array([np.all(stage.fill_values == metadata.no_data)]))
        for stage in expression.stages
        if isinstance(stage, PadStage)
    )
    padded_axes = {axis for stage in stages for axis in stage.valid_ranges}
    ranges = tuple(
        range(1) if mask.shape[axis : axis + 1] in ((), (1,)) and axis not in padded_axes else indices
        for axis, indices in enumerate(expression.ranges)
    )

    def read_selection(selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Write the mask at `selection` of the source to `out`."""
        out[...] = mask.read(selection, context)

    source = create_proxy_source(ArrayMetadata(metadata.name, metadata.shape, _BOOL), ArrayReader("", read_selection))
    return replace(expression, source=source, ranges=ranges, dtype=_BOOL, no_data=None, stages=stages)


def read_mask(expression: ArrayExpression, context: ExecutionContext) -> Array | None:
    """Return a Boolean array that broadcasts to `expression` and is True where it is masked, or None without a mask.

    It covers a detector's pixel mask and the `mask` steps, but not values such as NaN that are invalid by themselves.
    """
    mask = expression.source.metadata.mask
    if mask is None or not all(expression.shape):
        return None
    return reader.read(select_mask(expression, mask), context.create_fetch_context())


def require_unambiguous_no_data(
    expression: ArrayExpression, slices: Slices, values: Array, context: ExecutionContext
) -> None:
    """Raise SlabcutError if one of the `values` at `slices` of `expression` is valid but equals its no-data value.

    Only the mask tells such an element from a masked one, and an output stores no mask. It is read in `context`.
    """
    mask, no_data = expression.source.metadata.mask, expression.no_data
    if mask is None or not mask.is_authoritative or no_data is None or values.dtype.kind not in "iu":
        return
    is_masked = read_mask(expression.crop(slices), context)
    if is_masked is not None and ((values == no_data) & ~is_masked).any():
        wider_dtype = f"{'u' * (values.dtype.kind == 'u')}int{16 * values.itemsize}"
        raise SlabcutError(
            f"Masked elements are written as {no_data}, but a valid element has that value too, so it would read as "
            f"missing. Convert to a wider type, as with --dtype {wider_dtype if values.itemsize < 8 else 'float64'}."
        )


def create_mask(*expressions: ArrayExpression, is_authoritative: bool = False) -> Mask:
    """Return the mask that is True where one of `expressions` is not zero. They have one rank, and broadcast."""

    def read_selection(selection: Selection, context: ExecutionContext) -> Array:
        """Return the mask at `selection`, with length 1 on the axes along which it is constant."""
        parts = []
        for expression in expressions:
            axes = zip(selection, expression.shape, strict=True)
            slices = (slice(None) if extent == 1 else to_slice(indices) for indices, extent in axes)
            parts.append(reader.read(expression.crop(slices), context).astype(bool, copy=False))
        return functools.reduce(np.logical_or, parts)

    return Mask(
        np.broadcast_shapes(*(expression.shape for expression in expressions)), read_selection, is_authoritative
    )
