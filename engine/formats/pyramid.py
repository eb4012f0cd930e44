"""The resolution levels of an OME image, and the encoders that compute them from the blocks of the finest level.

Each level halves Y and X of the one before. A block of the source becomes a block of as many levels as fit in memory
in whole storage units. Any further level is computed from the output, so the source is read once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.execution.decoded_region import create_proxy_source
from slabcut.engine.execution.reduction.inputs import InputTile, ValidatedInput
from slabcut.engine.execution.reduction.tiling import BLOCK_ELEMENT_COUNT
from slabcut.engine.execution.scheduler import BlockConstraints
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions, StoreCallback
from slabcut.engine.formats.ome import get_ome_letters
from slabcut.engine.formatting import format_count, format_shape
from slabcut.engine.model.reducers import create_reducer, get_mean_dtype
from slabcut.engine.model.validity import Validity
from slabcut.engine.operators.resizing import has_labels
from slabcut.engine.runtime.blocks import compose_slices, grow_block_shape, iter_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader
from slabcut.engine.types import Array, DType, Selection, Shape, Slices, to_slice

AUTO_PLANE_EXTENT = 512
"""The option "auto" adds levels until neither Y nor X is longer than this."""

LevelReader: TypeAlias = Callable[[Slices], Array]
"""Returns a block of a level that is already in the output."""
PassFunction: TypeAlias = Callable[[ArrayExpression, Shape, BlockEncoder], None]
"""Passes the blocks of an expression, in multiples of the given shape, to an encoder."""


@dataclass(frozen=True)
class Pyramid:
    """The `shapes` of the levels of an image, finest first, and the rule that gives each from the one before."""

    shapes: tuple[Shape, ...]
    dtype: DType
    method: str
    """Either "mean" or "mode"."""
    validity: Validity | None
    """The values that a mean skips, besides NaN, or None if every value counts."""

    @classmethod
    def from_expression(cls, expression: ArrayExpression, options: ExportOptions) -> "Pyramid":
        """Return the levels that `options` request for `expression`. Raise `SlabcutError` if it cannot have them."""
        plane_axes = [get_ome_letters(expression).index(letter) for letter in "YX"]
        shapes, final_extent = [expression.shape], AUTO_PLANE_EXTENT if options.pyramid == "auto" else 1
        while len(shapes) != (options.pyramid or 1) and max(shapes[-1][axis] for axis in plane_axes) > final_extent:
            shapes.append(tuple(size >> (axis in plane_axes and size > 1) for axis, size in enumerate(shapes[-1])))
        if isinstance(options.pyramid, int) and len(shapes) < options.pyramid:
            plane_shape = format_shape([expression.shape[axis] for axis in plane_axes])
            raise SlabcutError(
                f"`pyramid` is {options.pyramid:,}, but a plane of {plane_shape} has at most "
                f"{format_count(len(shapes), 'level')}."
            )
        method = options.pyramid_method or ("mode" if has_labels(expression) else "mean")
        if method == "mode" and expression.dtype.kind == "c":
            raise SlabcutError("Complex values have no mode, so `pyramid_method` must be mean.")
        validity = ValidatedInput.from_expression(expression).validity if method == "mean" else None
        return cls(tuple(shapes), expression.dtype, method, validity)

    @property
    def summary(self) -> str:
        """The number of levels and the method, for display."""
        return f"{len(self.shapes)} levels by {self.method}" if len(self.shapes) > 1 else "1 level"

    @property
    def size_ratio(self) -> float:
        """The size of all levels divided by that of the finest."""
        return sum(map(math.prod, self.shapes)) / max(1, math.prod(self.shapes[0]))

    def get_factors(self, level: int, base_level: int = 0) -> Shape:
        """Return the number of elements of `base_level` that one element of `level` covers along each axis."""
        extents_by_axis = zip(*self.shapes[base_level : level + 1], strict=True)
        return tuple(2 ** (len(set(extents)) - 1) for extents in extents_by_axis)

    def downsample(self, level: int, values: Array) -> Array:
        """Return the block of `level` for the block `values` of the level before. An incomplete last bin is dropped."""
        factors = self.get_factors(level, level - 1)
        result = np.empty([extent // factor for extent, factor in zip(values.shape, factors, strict=True)], self.dtype)
        reducer, tile = (
            create_reducer(self.method, self.dtype, math.prod(factors)),
            InputTile(values, self.validity, None),
        )
        is_rounded = self.method == "mean" and self.dtype.kind in "biu"
        # The temporary arrays of a small piece stay in the CPU cache.
        piece_shape = grow_block_shape((1,) * result.ndim, result.shape, math.prod(factors), BLOCK_ELEMENT_COUNT)
        with np.errstate(all="ignore"):
            for slices in iter_blocks(result.shape, piece_shape):
                piece, invalid_mask = tile.get_block(_scale_slices(slices, factors))
                accumulator, out = reducer.accumulate(piece, invalid_mask, factors), result[slices]
                reduced = np.empty(out.shape, get_mean_dtype(self.dtype)) if is_rounded else out
                reducer.finalize(accumulator, reduced, None)
                if is_rounded:
                    _round_into(reduced, out)
                if invalid_mask is not None:  # a bin with no valid value keeps its first, which is invalid too
                    first_values = piece[tuple(slice(None, None, factor) for factor in factors)]
                    np.copyto(out, first_values, where=accumulator.valid_count == 0)
        return result

    def create_expression(self, level: int, read_level: LevelReader | None = None, unit: Shape = ()) -> ArrayExpression:
        """Return the values of `level`, computed from the level before, which `read_level` reads in blocks of `unit`.

        Without `read_level`, the expression only describes the level.
        """

        def read_selection(selection: Selection, out: Array, context: ExecutionContext) -> None:
            """Write the contiguous `selection` of the level to `out`."""
            assert read_level is not None
            factors = self.get_factors(level, level - 1)
            piece_unit = tuple(-(-extent // factor) for extent, factor in zip(unit, factors, strict=True))
            bin_bytes = self.dtype.itemsize * math.prod(factors)
            for slices in iter_blocks(
                out.shape, grow_block_shape(piece_unit, out.shape, bin_bytes, config.block_bytes)
            ):
                context.raise_if_cancelled()
                level_slices = compose_slices(tuple(map(to_slice, selection)), slices)
                out[slices] = self.downsample(level, read_level(_scale_slices(level_slices, factors)))

        metadata = ArrayMetadata(f"level {level}", self.shapes[level], self.dtype)
        return ArrayExpression.from_source(create_proxy_source(metadata, ArrayReader("NumPy", read_selection)))


class PyramidSchedule:
    """Groups the levels of a pyramid into passes. Only the first pass reads the source."""

    def __init__(self, pyramid: Pyramid, units: Sequence[Shape], max_unit_bytes: int) -> None:
        """Plan for levels that are stored in blocks of `units`. A pass gains levels while its unit fits the limit."""
        self.pyramid, self._units = pyramid, units
        self._passes: list[tuple[range, Shape]] = []
        """The levels of each pass, and its block unit in the elements of the first of them."""
        for level, unit in enumerate(units):
            if self._passes:
                levels, pass_unit = self._passes[-1]
                axes = zip(
                    pass_unit, unit, pyramid.get_factors(level, levels[0]), pyramid.shapes[levels[0]], strict=True
                )
                common_unit = tuple(min(size, math.lcm(old, new * factor)) for old, new, factor, size in axes)
                if math.prod(common_unit) <= max(math.prod(pass_unit), max_unit_bytes // pyramid.dtype.itemsize):
                    self._passes[-1] = range(levels[0], level + 1), common_unit
                    continue
            self._passes.append((range(level, level + 1), unit))
        self.block_unit = self._passes[0][1]
        """The unit of the blocks of the source."""

    def create_encoder(self, encoders: Sequence[BlockEncoder]) -> BlockEncoder:
        """Return the encoder of the first pass, given those of the levels. It is picklable if the `encoders` are."""
        return partial(_encode_levels, self.pyramid, self._passes[0][0], encoders)

    def run_later_passes(
        self, encoders: Sequence[BlockEncoder], open_level: Callable[[int], LevelReader], run_pass: PassFunction
    ) -> None:
        """Pass the levels that the first pass lacks to their `encoders`, reading the output with `open_level`."""
        for levels, unit in self._passes[1:]:
            previous = levels[0] - 1
            expression = self.pyramid.create_expression(levels[0], open_level(previous), self._units[previous])
            run_pass(expression, unit, partial(_encode_levels, self.pyramid, levels, encoders))


def create_pass_function(context: ExecutionContext, memory_bytes: int) -> PassFunction:
    """Return a `PassFunction` that `context` cancels, and that runs store callbacks on any thread."""

    def run_pass(expression: ArrayExpression, unit: Shape, encode: BlockEncoder) -> None:
        """Call `encode` and its store callback on each block of `expression`, in multiples of `unit`."""

        def process_block(_block_index: int, slices: Slices, values: Array) -> None:
            """Encode and store the block `values` at `slices`."""
            if store := encode(slices, values):
                store()

        constraints = BlockConstraints(unit, memory_bytes=memory_bytes)
        reader.read_blocks(expression, context.create_fetch_context(), process_block, constraints)

    return run_pass


def _encode_levels(
    pyramid: Pyramid, levels: range, encoders: Sequence[BlockEncoder], slices: Slices, values: Array
) -> StoreCallback | None:
    """Encode the block `values` at `slices` of the first of `levels`, and what it becomes in the other `levels`."""
    stores = [encoders[levels[0]](slices, values)]
    for level in levels[1:]:
        axes = zip(slices, pyramid.get_factors(level, level - 1), strict=True)
        slices = tuple(slice(axis_slice.start // factor, axis_slice.stop // factor) for axis_slice, factor in axes)
        if not (values := pyramid.downsample(level, values)).size:
            break
        stores.append(encoders[level](slices, values))

    def store_levels() -> None:
        """Run the store callback of each level that has one."""
        for store in filter(None, stores):
            store()

    return store_levels if any(stores) else None


def _scale_slices(slices: Slices, factors: Shape) -> Slices:
    """Return the slices of the elements that the bins `slices`, each of the shape `factors`, cover."""
    return tuple(slice(bins.start * factor, bins.stop * factor) for bins, factor in zip(slices, factors, strict=True))


def _round_into(means: Array, out: Array) -> None:
    """Write `means` to the integer array `out`, rounding halves to even so that levels do not grow brighter."""
    if out.itemsize == 8:  # float64 rounds the largest values of the type to one beyond it
        np.minimum(means, np.nextafter(float(np.iinfo(out.dtype).max), 0), out=means)
    np.rint(means, out=out, casting="unsafe")
