"""Maps a selection to the chunks that it intersects. Per-chunk and batched reads both build on `find_chunk_runs`."""

import itertools
from collections.abc import Iterator

from slabcut.engine.types import Selection, Shape, Slices, count_indices_before

_FULL_SLICE = slice(None)


def find_chunk_runs(indices: range, chunk_extent: int) -> list[tuple[range, slice, range]]:
    """Project the ascending `indices` of one axis onto chunks of `chunk_extent` elements.

    A run is a series of successive intersected chunks that have the same selection. Each is returned as the chunks'
    indices, that selection, and each chunk's offset in the output (a range whose step is the selection's length).
    """
    runs, out_offset, index_count, step = [], 0, len(indices), indices.step
    while remaining_count := index_count - out_offset:
        chunk_index, start = divmod(indices[out_offset], chunk_extent)
        selected_count = min(remaining_count, (chunk_extent - start - 1) // step + 1)
        # If the next chunk's selection has the same start, so do those of all later chunks.
        chunk_step, start_shift = divmod(selected_count * step, chunk_extent)
        chunk_count = 1 if start_shift else remaining_count // selected_count
        chunk_indices = range(chunk_index, chunk_index + (chunk_count - 1) * chunk_step + 1, chunk_step or 1)
        out_offsets = range(out_offset, out_offset := out_offset + chunk_count * selected_count, selected_count)
        runs.append((chunk_indices, slice(start, start + (selected_count - 1) * step + 1, step), out_offsets))
    return runs


def count_intersecting_chunks(indices: range, chunk_extent: int) -> int:
    """Return the number of chunks of `chunk_extent` elements that contain one of `indices`."""
    return len(indices) if indices.step > chunk_extent else indices[-1] // chunk_extent - indices[0] // chunk_extent + 1


def count_indices_in_chunks(indices: range, chunk_extent: int, chunk_count: int) -> int:
    """Return how many of `indices` are in the first `chunk_count` chunks that they intersect."""
    if indices.step >= chunk_extent:
        return min(chunk_count, len(indices))
    return count_indices_before(indices, (indices[0] // chunk_extent + chunk_count) * chunk_extent)


def iter_chunk_projections(selection: Selection, chunk_shape: Shape) -> Iterator[tuple[Shape, Slices, Slices]]:
    """Yield `(chunk_coords, chunk_selection, out_selection)` for each chunk that `selection` intersects, in C order."""
    for axis_projections in itertools.product(*map(_list_axis_projections, selection, chunk_shape)):
        chunk_coords, chunk_selection, out_selection = zip(*axis_projections, strict=True)
        yield chunk_coords, chunk_selection, out_selection


def _list_axis_projections(indices: range, chunk_extent: int) -> list[tuple[int, slice, slice]]:
    """Return `(chunk_index, chunk_selection, out_selection)` for each chunk that `indices` intersect."""
    chunk_index, start = divmod(indices.start, chunk_extent)
    if (stop := start + indices.stop - indices.start) <= chunk_extent:  # one chunk, as on most axes of a small read
        return [(chunk_index, slice(start, stop, indices.step), _FULL_SLICE)]
    return [
        (chunk_index, chunk_selection, slice(out_offset, out_offset + out_offsets.step))
        for chunk_indices, chunk_selection, out_offsets in find_chunk_runs(indices, chunk_extent)
        for chunk_index, out_offset in zip(chunk_indices, out_offsets, strict=True)
    ]
