"""Plans a read without I/O: which chunks it needs, in which batches, and where their elements go.

A batch is a rectangle of the chunk grid. Its chunks are decoded into an array of shape `(*grid_shape, *chunk_shape)`,
from which a few strided copies move the selected elements into the output.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from slabcut.engine.indexing.projection import count_indices_in_chunks, count_intersecting_chunks, find_chunk_runs
from slabcut.engine.types import Array, IntArray, Selection, Shape, Slices, get_subview

Item = TypeVar("Item")

_MAX_CHUNKS_PER_BATCH = 2**14


class ChunkRun(NamedTuple):
    """Successive chunks along one axis of a batch that have the same selection."""

    slots: slice
    """The positions of the chunks along this axis of the batch."""
    chunk_selection: slice
    """The elements that are selected from each chunk."""
    out_selection: slice
    """The destination of those elements, relative to the batch's part of the output."""


class AxisProjection(NamedTuple):
    """The mapping between chunks and output along one axis of a batch."""

    chunk_indices: Sequence[int]
    """The indices of the batch's chunks in the chunk grid."""
    indices: range
    """The source indices that are selected from those chunks."""
    out_selection: slice
    """The destination of those elements in the output."""
    runs: tuple[ChunkRun, ...]


class ChunkBatch(NamedTuple):
    """A rectangle of intersected chunks that are fetched and decoded together, with one projection per axis."""

    projections: tuple[AxisProjection, ...]
    chunk_shape: Shape

    @property
    def grid_shape(self) -> Shape:
        """The number of the batch's chunks along each axis."""
        return tuple(len(projection.chunk_indices) for projection in self.projections)

    @property
    def out_selection(self) -> Slices:
        """The batch's part of the output."""
        return tuple(projection.out_selection for projection in self.projections)

    @property
    def selection(self) -> Selection:
        """The source indices that the batch supplies."""
        return tuple(projection.indices for projection in self.projections)

    @property
    def is_in_output_order(self) -> bool:
        """True if concatenating the decoded chunks gives their elements in the C order of the output."""
        return all(extent == 1 for extent in self.chunk_shape[: find_last_split_axis(self.grid_shape)])

    def compute_chunk_coords(self) -> IntArray:
        """Return the chunk-grid coordinates of the chunks, one row per chunk, in C order."""
        grid_shape = self.grid_shape
        chunk_coords = np.empty((*grid_shape, len(grid_shape)), np.int64)
        for axis, projection in enumerate(self.projections):
            chunk_coords[..., axis].swapaxes(axis, -1)[...] = projection.chunk_indices
        return chunk_coords.reshape(math.prod(grid_shape), len(grid_shape))

    def iter_copy_pairs(self, decoded: Array, destination: Array) -> Iterator[tuple[Array, Array]]:
        """Yield the equally shaped `(source, target)` views that copy the selection from `decoded` to `destination`.

        `decoded` holds the batch's chunks in C order, and `destination` is the batch's part of the output.
        """
        rank = len(self.projections)
        interleaved = decoded.reshape(self.grid_shape + self.chunk_shape).transpose(
            [*_interleave_items(range(rank), range(rank, 2 * rank))]
        )
        for runs in itertools.product(*(projection.runs for projection in self.projections)):
            slots, chunk_selections = [run.slots for run in runs], [run.chunk_selection for run in runs]
            source = get_subview(interleaved, _interleave_items(slots, chunk_selections))
            # Splitting each axis in two never needs a copy, so this stays a view of `destination`.
            yield source, get_subview(destination, (run.out_selection for run in runs)).reshape(source.shape)

    def compute_byte_range(self, itemsize: int) -> range:
        """Return the byte range within a decoded chunk that covers the selected elements of every chunk."""
        first_index = last_index = 0
        for projection, extent in zip(self.projections, self.chunk_shape, strict=True):
            first_index = first_index * extent + min(run.chunk_selection.start for run in projection.runs)
            last_index = last_index * extent + max(run.chunk_selection.stop for run in projection.runs) - 1
        return range(first_index * itemsize, (last_index + 1) * itemsize)


class ReadPlan:
    """The chunks of `chunk_shape` that `selection` intersects, and their division into batches."""

    def __init__(self, selection: Selection, chunk_shape: Shape) -> None:
        """Count the chunks of `chunk_shape` that `selection` intersects, along each axis and in total."""
        self.selection, self.chunk_shape = selection, chunk_shape
        self.grid_shape = tuple(map(count_intersecting_chunks, selection, chunk_shape))
        """The number of intersected chunks along each axis."""
        self.chunk_count = math.prod(self.grid_shape)

    def to_single_batch(self) -> ChunkBatch:
        """Return one batch that contains all intersected chunks."""
        axes = zip(self.selection, self.chunk_shape, strict=True)
        projections = [_project_axis(indices, extent, 0, len(indices)) for indices, extent in axes]
        return ChunkBatch(tuple(projections), self.chunk_shape)

    def compute_batch_size(
        self, thread_count: int, round_count: int, max_batch_size: int, priority_axis: int | None = None
    ) -> int:
        """Return the number of chunks per batch that gives each of `thread_count` threads `round_count` batches.

        There are more rounds if a batch would exceed `max_batch_size` chunks. Batches grow along `priority_axis` first.
        """
        round_count = max(round_count, -(-self.chunk_count // (thread_count * max_batch_size)))
        if round_count > 1:
            return -(-self.chunk_count // (thread_count * round_count))
        # Batches are rectangles, so an even share can yield one batch more than threads, doubling the time.
        batch_size = self.chunk_count
        for axis in reversed(self._get_growth_order(priority_axis)):
            batch_size = batch_size // self.grid_shape[axis] * -(-self.grid_shape[axis] // thread_count)
            thread_count = max(1, thread_count // self.grid_shape[axis])
        return min(batch_size, max_batch_size)

    def iter_batches(self, chunks_per_batch: int, priority_axis: int | None = None) -> Iterator[ChunkBatch]:
        """Return batches of at most `chunks_per_batch` chunks that contain each intersected chunk once.

        A batch grows along `priority_axis` first, and then from the last axis to the first.
        """
        capacity = min(max(1, chunks_per_batch), _MAX_CHUNKS_PER_BATCH)
        if self.chunk_count <= capacity:
            return iter([self.to_single_batch()])
        projections: list[list[AxisProjection]] = [[] for _ in self.grid_shape]
        for axis in self._get_growth_order(priority_axis):
            indices, extent, chunk_count = self.selection[axis], self.chunk_shape[axis], self.grid_shape[axis]
            split_count = -(-chunk_count // capacity)
            width = -(-chunk_count // split_count)
            bounds = (count_indices_in_chunks(indices, extent, count) for count in range(0, chunk_count + width, width))
            projections[axis] = [_project_axis(indices, extent, *pair) for pair in itertools.pairwise(bounds)]
            capacity //= width
        return (ChunkBatch(combination, self.chunk_shape) for combination in itertools.product(*projections))

    def _get_growth_order(self, priority_axis: int | None) -> list[int]:
        """Return the axes in the order in which a batch grows: `priority_axis`, then the last to the first."""
        return sorted(range(len(self.grid_shape)), key=lambda axis: (axis != priority_axis, -axis))


def find_last_split_axis(grid_shape: Shape) -> int:
    """Return the last axis along which `grid_shape` has more than one chunk, or 0 if there is none."""
    return max((axis for axis, chunk_count in enumerate(grid_shape) if chunk_count > 1), default=0)


def _project_axis(indices: range, chunk_extent: int, out_start: int, out_stop: int) -> AxisProjection:
    """Return the projection of `indices[out_start:out_stop]` onto chunks of `chunk_extent` elements."""
    batch_indices, runs = indices[out_start:out_stop], []
    chunk_indices: list[int] = []
    for run_chunk_indices, chunk_selection, out_offsets in find_chunk_runs(batch_indices, chunk_extent):
        slots = slice(len(chunk_indices), len(chunk_indices) + len(run_chunk_indices))
        runs.append(ChunkRun(slots, chunk_selection, slice(out_offsets.start, out_offsets.stop)))
        chunk_indices += run_chunk_indices
    return AxisProjection(chunk_indices, batch_indices, slice(out_start, out_stop), tuple(runs))


def _interleave_items(first: Sequence[Item], second: Sequence[Item]) -> Iterator[Item]:
    """Return an iterator over `first[0]`, `second[0]`, `first[1]`, `second[1]` and so on."""
    return itertools.chain.from_iterable(zip(first, second, strict=True))
