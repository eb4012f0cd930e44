"""Decodes the chunks that regions share once, and holds each region's values until its export reads them."""

import contextlib
import io
import math
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.execution import reader
from slabcut.engine.execution.gather import to_outer_key
from slabcut.engine.export import ArrayPass, PassRunner, ProgressCallback
from slabcut.engine.formats.base import ExportOptions, StoreCallback
from slabcut.engine.formats.raw import RawArrayFile
from slabcut.engine.formatting import escape_text, format_bytes
from slabcut.engine.indexing.index_list import AxisIndices, create_indices, take_indices, to_ascending
from slabcut.engine.regions.sharing import Indices, SharedBox, find_bounded_slice, find_positions, select_indices
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import Source
from slabcut.engine.storage.atomic import create_write_error
from slabcut.engine.types import Array, Selection, Slices


class _SpooledPart(NamedTuple):
    """The `array` of one region's values at `indices`, which lie in the box `bounds` of a source."""

    bounds: Selection
    indices: Indices
    array: RawArrayFile


class RegionSpool:
    """The values that regions read from shared chunks, in `file`. Other chunks are still read from their source."""

    def __init__(self, file: IO[bytes]) -> None:
        """Create an empty spool in the empty `file`."""
        self._file, self._size_bytes, self._lock = file, 0, threading.Lock()
        self._parts: dict[str, dict[int, list[_SpooledPart]]] = {}
        """By region, and by the ID of a source's metadata, which the wrappers that writers put around it share."""

    def add_box(self, box: SharedBox, context: ExecutionContext, memory: int, progress: ProgressCallback) -> None:
        """Decode `box` in `context` within `memory` bytes, store each region's values, and report to `progress`."""
        expression, metadata, parts = box.create_expression(), box.source.metadata, []
        for name, indices in box.indices_by_region.items():
            shape = tuple(map(len, indices))
            parts.append(
                _SpooledPart(box.bounds, indices, RawArrayFile(self._file, self._size_bytes, shape, metadata.dtype))
            )
            self._parts.setdefault(name, {}).setdefault(id(metadata), []).append(parts[-1])
            self._size_bytes += math.prod(shape) * metadata.dtype.itemsize

        def split_block(slices: Slices, values: Array) -> StoreCallback:
            """Return the callback that stores each region's share of the block `values` at `slices`."""
            block_indices = [indices[axis_slice] for indices, axis_slice in zip(expression.ranges, slices, strict=True)]
            block_bounds = [range(indices[0], indices[-1] + 1) for indices in block_indices]

            def store_parts() -> None:
                """Write the values of each part that intersects the block."""
                for part in parts:
                    part_slices = tuple(map(find_bounded_slice, part.indices, block_bounds))
                    subsets = [indices[key] for indices, key in zip(part.indices, part_slices, strict=True)]
                    if all(subsets):
                        positions = _find_all_positions(subsets, block_indices)
                        assert positions is not None
                        part.array.encode_block(part_slices, np.ascontiguousarray(values[to_outer_key(positions)]))()

            return store_parts

        block_unit = (1,) * expression.ndim
        PassRunner(ArrayPass(expression, block_unit, ExportOptions(memory=memory)), context, progress).run_pass(
            split_block
        )
        self._file.flush()

    def create_context(self, name: str, context: ExecutionContext) -> ExecutionContext:
        """Return a copy of `context` whose reads take the spooled values of the region `name`."""
        context = replace(context, decoders=set(context.decoders), notes=list(context.notes))
        if parts := self._parts.get(name):
            # The GPU would decode the stored chunks again.
            return replace(context, device="cpu", read_spooled=partial(self._read_source, parts))
        return context

    def _read_source(
        self,
        parts_by_source: dict[int, list[_SpooledPart]],
        source: Source,
        indices: Sequence[AxisIndices],
        out: Array,
        context: ExecutionContext,
    ) -> bool:
        """Read `indices` of `source` into `out` with `context` and return True, if `parts_by_source` has any of it."""
        if not (parts := parts_by_source.get(id(source.metadata))):
            return False
        self._read_parts(parts, source, list(indices), out, replace(context, read_spooled=None))
        return True

    def _read_parts(
        self,
        parts: list[_SpooledPart],
        source: Source,
        indices: list[AxisIndices],
        out: Array,
        context: ExecutionContext,
    ) -> None:
        """Read `indices` into `out`: from the one of `parts` whose box has them, or else from `source` in `context`.

        A request that crosses the border of a box is split there. Borders lie between chunks.
        """
        context.raise_if_cancelled()
        spans = [(ascending[0], ascending[-1]) for ascending in map(to_ascending, indices)]
        parts = [
            part
            for part in parts
            if all(
                low < bounds.stop and high >= bounds.start
                for (low, high), bounds in zip(spans, part.bounds, strict=True)
            )
        ]
        middle_part = parts[len(parts) // 2] if parts else None
        for axis, bounds in enumerate(middle_part.bounds if middle_part else ()):
            for border in (bounds.start, bounds.stop):
                if spans[axis][0] < border <= spans[axis][1]:
                    read_half = partial(self._read_parts, parts, source, context=context)
                    _read_halves(read_half, indices, out, axis, border)
                    return
        if middle_part and (positions := _find_all_positions(indices, middle_part.indices)):
            self._read_array(middle_part.array, positions, out)
        else:
            reader.read_into(select_indices(source, indices), out, context)

    def _read_array(self, array: RawArrayFile, positions: list[AxisIndices], out: Array) -> None:
        """Read the outer product of `positions` of `array` into `out`, through a buffer of at most one block."""
        bounds = [range(ascending[0], ascending[-1] + 1) for ascending in map(to_ascending, positions)]
        if math.prod(map(len, bounds)) > max(1, config.block_bytes // out.itemsize):
            axis = next(axis for axis, axis_bounds in enumerate(bounds) if len(axis_bounds) > 1)
            _read_halves(partial(self._read_array, array), positions, out, axis, bounds[axis][len(bounds[axis]) // 2])
            return
        with self._lock:
            values = array.read_block(tuple(slice(axis_bounds.start, axis_bounds.stop) for axis_bounds in bounds))
        out[...] = values[to_outer_key(_find_all_positions(positions, bounds) or [])]


def _find_all_positions(subsets: Sequence[AxisIndices], indices: Sequence[AxisIndices]) -> list[AxisIndices] | None:
    """Return for each axis the positions of `subsets` in the ascending `indices`, or None if an element is absent."""
    positions = [found for found in map(find_positions, subsets, indices) if found is not None]
    return positions if len(positions) == len(subsets) else None


def _read_halves(
    read: Callable[[list[AxisIndices], Array], None], indices: list[AxisIndices], out: Array, axis: int, border: int
) -> None:
    """Fill `out` by calling `read` for the `indices` that are below `border` on `axis`, and then for the others."""
    axis_indices = indices[axis]
    halves: Sequence[AxisIndices]
    if isinstance(axis_indices, range) and axis_indices.step > 0:
        count = find_bounded_slice(axis_indices, range(border)).stop
        halves = range(count), range(count, len(axis_indices))
    else:
        is_below = np.asarray(axis_indices) < border
        halves = [create_indices(np.flatnonzero(mask)) for mask in (is_below, ~is_below)]
    for positions in halves:
        key = to_outer_key([*map(range, out.shape[:axis]), positions])
        is_view = isinstance(positions, range)
        half = axis_indices[key[-1]] if is_view else take_indices(axis_indices, np.asarray(positions))
        values = out[key]
        read([*indices[:axis], to_ascending(half) if len(half) == 1 else half, *indices[axis + 1 :]], values)
        if not is_view:
            out[key] = values


@contextlib.contextmanager
def open_spool(
    boxes: Sequence[SharedBox], output: Path, context: ExecutionContext, memory: int, progress: ProgressCallback | None
) -> Iterator[RegionSpool]:
    """Decode `boxes` in `context` within `memory` bytes, and yield their spool. `progress` receives the bytes read.

    A large spool is an unnamed file beside `output`. It takes at most half of the free space: boxes that do not fit
    are left to each region's export, and `context` gets a note.
    """
    directory = next(parent for parent in output.absolute().parents if parent.is_dir())
    size_bytes = sum(box.nbytes for box in boxes)
    with contextlib.ExitStack() as stack:
        try:
            file: IO[bytes] = io.BytesIO()
            if size_bytes > config.max_memory_spool_bytes:
                boxes = _select_fitting_boxes(boxes, shutil.disk_usage(directory).free // 2)
                file = stack.enter_context(tempfile.TemporaryFile(dir=directory))
            if sum(box.nbytes for box in boxes) < size_bytes:
                context.add_note(
                    f"{escape_text(str(directory))} has too little free space for {format_bytes(size_bytes)} of "
                    "temporary data, so chunks that regions share were decoded for each of them."
                )
            spool, done_bytes = RegionSpool(file), 0
            box_sizes = [box.create_expression().nbytes for box in boxes]
            for box, box_bytes in zip(boxes, box_sizes, strict=True):
                spool.add_box(box, context, memory, scale_progress(progress, done_bytes, box_bytes, sum(box_sizes)))
                done_bytes += box_bytes
        except OSError as error:
            raise create_write_error(output, error) from None
        yield spool


def _select_fitting_boxes(boxes: Sequence[SharedBox], capacity_bytes: int) -> list[SharedBox]:
    """Return those of `boxes` that fit in `capacity_bytes` together, preferring the earlier ones."""
    selected_boxes = []
    for box in boxes:
        if box.nbytes <= capacity_bytes:
            selected_boxes.append(box)
            capacity_bytes -= box.nbytes
    return selected_boxes


def scale_progress(progress: ProgressCallback | None, start: int, size: int, total: int) -> ProgressCallback:
    """Return a callback that reports its completed fraction to `progress` as `start` to `start + size` of `total`."""

    def report_progress(done_bytes: int, total_bytes: int) -> None:
        """Pass `done_bytes` of `total_bytes` on to `progress`."""
        if progress:
            progress(start + size * done_bytes // max(1, total_bytes), total)

    return report_progress
