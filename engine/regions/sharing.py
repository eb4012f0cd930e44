"""Finds the chunks that several regions read. These functions do no I/O."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from slabcut.engine.codecs.pipeline import FilterId
from slabcut.engine.execution.computed import ComputedSource
from slabcut.engine.execution.evaluator import get_source_indices
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.index_list import (
    AxisIndices,
    compute_bounding_range,
    create_indices,
    to_ascending,
    to_index_array,
)
from slabcut.engine.sources.base import ArrayReader, DerivedSource, Source
from slabcut.engine.types import Selection, Shape, count_indices_before

Indices: TypeAlias = tuple[AxisIndices, ...]
"""The indices on each axis of a source, which select their outer product."""

_BITSHUFFLE_FETCH_COST = 0.2  # of fetching a chunk and listing its blocks, relative to decoding all of them


class SharedBox(NamedTuple):
    """A box of whole chunks of `source` that several regions read."""

    source: Source
    bounds: Selection
    indices_by_region: Mapping[str, Indices]
    """The ascending indices that each region reads within `bounds`."""

    @property
    def nbytes(self) -> int:
        """The total size of the regions' values."""
        element_count = sum(math.prod(map(len, indices)) for indices in self.indices_by_region.values())
        return element_count * self.source.metadata.dtype.itemsize

    def create_expression(self) -> ArrayExpression:
        """Return an expression with ascending indices that covers the values of all the regions."""
        axes = zip(*self.indices_by_region.values(), strict=True)
        ranges = tuple(map(_unite_indices, axes, self.source.metadata.chunks or ()))
        return select_indices(self.source, ranges)


def select_indices(source: Source, indices: Sequence[AxisIndices]) -> ArrayExpression:
    """Return the expression for the outer product of `indices` of `source`."""
    metadata = source.metadata
    return ArrayExpression(source, tuple(indices), tuple(range(len(indices))), metadata.layout, metadata.dtype)


def find_shared_boxes(expressions_by_region: Mapping[str, Sequence[ArrayExpression]]) -> list[SharedBox]:
    """Return disjoint boxes that hold the chunks which `expressions_by_region` of more than one region would decode."""
    chains = [
        (name, list(_iter_reads(expression)))
        for name, expressions in expressions_by_region.items()
        for expression in expressions
    ]
    readers: dict[Source, set[str]] = {}
    for name, chain in chains:
        for source, _ in chain:
            readers.setdefault(source, set()).add(name)
    reads: dict[Source, dict[str, Indices]] = {}
    for name, chain in chains:
        if read := next((read for read in chain if len(readers[read[0]]) > 1), None):
            reads.setdefault(read[0], {})[name] = read[1]
    boxes = (box for source, regions in reads.items() if _is_decoded(source) for box in _split_box(source, (), regions))
    return list(filter(_saves_decoding, boxes))


def _saves_decoding(box: SharedBox) -> bool:
    """Return False if the regions of `box` decode less separately, as each decodes only its bitshuffle blocks."""
    metadata = box.source.metadata
    if [item.id for item in metadata.filters] != [FilterId.BITSHUFFLE] or isinstance(box.source, ComputedSource):
        return True
    shared_cost, *region_costs = (
        _BITSHUFFLE_FETCH_COST + _compute_spanned_fraction(indices, metadata.chunks or ())
        for indices in (box.create_expression().ranges, *box.indices_by_region.values())
    )
    return shared_cost < sum(region_costs)


def _compute_spanned_fraction(indices: Sequence[AxisIndices], chunk_shape: Shape) -> float:
    """Return the fraction of a C-order chunk of `chunk_shape` that the ascending `indices` span."""
    span = 0
    for axis_indices, extent in zip(indices, chunk_shape, strict=True):
        first, last = axis_indices[0], axis_indices[-1]
        span = span * extent + (last - first if first // extent == last // extent else extent - 1)
    return (span + 1) / math.prod(chunk_shape)


def _is_decoded(source: Source) -> bool:
    """Return True if reading a part of a chunk of `source` costs the whole chunk, and its values have a fixed size."""
    metadata, store = source.metadata, source.store
    is_direct = isinstance(store, ArrayReader) and store.is_direct
    return bool(metadata.chunks) and not (is_direct or metadata.dtype.hasobject)


def _iter_reads(expression: ArrayExpression) -> Iterator[tuple[Source, Indices]]:
    """Yield the source of `expression` and then each one that it derives from, with the indices that are read."""
    source, indices = expression.source, get_source_indices(expression)
    if not indices:
        return
    yield source, indices
    if isinstance(source, ComputedSource):
        yield from _iter_reads(source.map_selection(tuple(map(compute_bounding_range, indices))))
    elif isinstance(source, DerivedSource) and source.parent_source.metadata.shape == source.metadata.shape:
        yield from _iter_reads(select_indices(source.parent_source, indices))


def _split_box(source: Source, bounds: Selection, regions: Mapping[str, Indices]) -> Iterator[SharedBox]:
    """Yield the boxes of `source` that several of `regions` read. `bounds` are those of the axes split so far."""
    axis, chunks = len(bounds), source.metadata.chunks or ()
    if len(regions) < 2:
        return
    if axis == len(chunks):
        yield SharedBox(source, bounds, regions)
        return
    extent = chunks[axis]
    spans = {
        name: (indices[axis][0] // extent * extent, (indices[axis][-1] // extent + 1) * extent)
        for name, indices in regions.items()
    }
    for start, stop in itertools.pairwise(sorted(set(itertools.chain(*spans.values())))):
        parts = {
            name: (*indices[:axis], part, *indices[axis + 1 :])
            for name, indices in regions.items()
            if spans[name][0] <= start < spans[name][1]
            and (part := indices[axis][find_bounded_slice(indices[axis], range(start, stop))])
        }
        yield from _split_box(source, (*bounds, range(start, stop)), parts)


def _unite_indices(index_sets: Sequence[AxisIndices], chunk_extent: int) -> AxisIndices:
    """Return ascending indices that include the ascending `index_sets`, and touch no further chunk of `chunk_extent`.

    All the sets span the same chunks.
    """
    if all(indices == index_sets[0] for indices in index_sets):
        return to_ascending(index_sets[0])
    ranges = [indices for indices in index_sets if isinstance(indices, range) and indices.step <= chunk_extent]
    if len(ranges) < len(index_sets):
        return create_indices(np.unique(np.concatenate(list(map(to_index_array, index_sets)))))
    start = min(indices[0] for indices in ranges)
    step = math.gcd(*(value for indices in ranges for value in (indices.step, indices[0] - start)))
    return to_ascending(range(start, max(indices[-1] for indices in ranges) + 1, step))


def find_bounded_slice(indices: AxisIndices, bounds: range) -> slice:
    """Return the slice of the ascending `indices` whose values lie within `bounds`."""
    count_before = count_indices_before if isinstance(indices, range) else bisect.bisect_left
    return slice(count_before(indices, bounds.start), count_before(indices, bounds.stop))  # type: ignore[arg-type]


def find_positions(subset: AxisIndices, indices: AxisIndices) -> AxisIndices | None:
    """Return the position in the ascending `indices` of each element of `subset`, or None if one is absent."""
    if isinstance(subset, range) and isinstance(indices, range):
        step, remainder = divmod(subset.step, indices.step) if len(subset) > 1 else (1, 0)
        if remainder or subset[0] not in indices or subset[-1] not in indices:
            return None
        return range(start := indices.index(subset[0]), start + step * len(subset), step)
    values = to_index_array(subset)
    if isinstance(indices, range):
        positions, remainders = np.divmod(values - indices.start, indices.step)
        is_present = not remainders.any() and positions.min() >= 0 and positions.max() < len(indices)
    else:
        positions = indices.array.searchsorted(values)
        is_present = np.array_equal(indices.array.take(positions, mode="clip"), values)
    return create_indices(positions) if is_present else None
