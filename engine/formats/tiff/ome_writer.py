"""The OME-TIFF writer. A pyramid is tiled, and has its coarser levels in the SubIFDs of each plane."""

import contextlib
import math
import tempfile
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile

from slabcut.engine.config import config
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions, MismatchError, create_verifier
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.ome import format_axis_order_error, get_ome_letters, get_unsupported_layout_reason
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.pyramid import LevelReader, Pyramid, PyramidSchedule, create_pass_function
from slabcut.engine.formats.raw import RawArrayFile
from slabcut.engine.formats.tiff.ome_metadata import create_ome_metadata
from slabcut.engine.formats.tiff.writer import (
    MAX_CLASSIC_TIFF_BYTES,
    TiffWriter,
    get_samples_per_pixel,
    start_writer_thread,
)
from slabcut.engine.formatting import format_dtype
from slabcut.engine.runtime.blocks import count_blocks, grow_block_shape, iter_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, DType, Shape, Slices

_OME_TYPES = ("i1", "i2", "i4", "u1", "u2", "u4", "f4", "f8", "c8", "c16")
_TILE_EXTENT = 256
_TILE_EXTENT_MULTIPLE = 16  # as TIFF requires
_MAX_TILE_OVERHEAD_BYTES = 1024  # its table entries, and the header and OME-XML of its plane


class OmeTiffWriter(TiffWriter):
    """Writes an OME-TIFF with the axes in the order of the result."""

    axis_order = "TZCYX"

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Choose the codec, BigTIFF and the levels that `options` request for `expression`."""
        super().__init__(expression, target, options)
        self._pyramid = Pyramid.from_expression(expression, options)
        self._context = ExecutionContext()
        if len(shapes := self._pyramid.shapes) > 1:
            tile_shapes = list(map(self._get_tile_shape, shapes))
            units = [tuple(map(min, tile_shapes[0], shapes[0])), *[(1,) * expression.ndim] * len(shapes[1:])]
            self._schedule = PyramidSchedule(self._pyramid, units, 0)  # tiles must arrive in the order of the file
            self.block_unit, self.requires_order = self._schedule.block_unit, True
            max_bytes = sum(
                count_blocks(shape, tile) * (math.prod(tile) * self._dtype.itemsize * 1.01 + _MAX_TILE_OVERHEAD_BYTES)
                for shape, tile in zip(shapes, tile_shapes, strict=True)
            )
            self._is_bigtiff = max_bytes > MAX_CLASSIC_TIFF_BYTES
        if options.pyramid:
            self.summary = self._format_summary(self._pyramid.summary)

    @staticmethod
    def get_unsupported_reason(expression: ArrayExpression) -> str | None:
        """Return why OME-TIFF cannot store `expression` (its dtype, shape, axes or their order), or None if it can."""
        if expression.dtype.str[1:] not in _OME_TYPES:
            return f"OME-TIFF has no type for {format_dtype(expression.dtype)}."
        reason = TiffWriter.get_unsupported_reason(expression) or get_unsupported_layout_reason(expression, "OME-TIFF")
        if reason:
            return reason
        is_supported_order = get_ome_letters(expression).endswith("YX") or get_samples_per_pixel(expression) > 1
        return None if is_supported_order else format_axis_order_error(expression, "OME-TIFF", OmeTiffWriter.axis_order)

    @staticmethod
    def _get_permutation(expression: ArrayExpression) -> list[int] | None:
        """Return None, since OME-TIFF keeps the axis order of `expression`."""
        return None

    def _get_effective_rank(self) -> int:
        """Return the full rank of the expression, since OME-TIFF keeps trailing axes of length 1."""
        return self.expression.ndim

    def _get_metadata_settings(self, output_metadata: OutputMetadata, axes: str) -> dict[str, Any]:
        """Return the `tifffile.imwrite` arguments that store `output_metadata` and the letters `axes` as OME-XML."""
        return {"ome": True, "metadata": create_ome_metadata(self.expression, output_metadata, axes)}

    def _get_tile_shape(self, shape: Shape) -> Shape:
        """Return the shape of a tile of a level of `shape`, with an extent for each of its axes."""
        plane_extents = shape[self._row_axis : self._row_axis + 2]
        extents = (min(_TILE_EXTENT, extent + -extent % _TILE_EXTENT_MULTIPLE) for extent in plane_extents)
        return (*[1] * self._row_axis, *extents, *shape[self._row_axis + 2 :])

    def prepare(self, context: ExecutionContext) -> None:
        """Keep `context`, whose cancel event also stops the writing of the coarser levels."""
        self._context = context

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the approximate size of `sample` in the output, with its share of the coarser levels."""
        return super().estimate_stored_bytes(sample) * self._pyramid.size_ratio

    @contextlib.contextmanager
    def open(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockEncoder]:
        """Create the file with `output_metadata` at `temporary_path`, and yield the encoder for its blocks."""
        open_file = self._open_pyramid if len(self._pyramid.shapes) > 1 else super().open
        with open_file(temporary_path, output_metadata) as encode:
            yield encode

    @contextlib.contextmanager
    def _open_pyramid(self, path: Path, output_metadata: OutputMetadata) -> Iterator[BlockEncoder]:
        """Do what `open` does for several levels.

        tifffile writes one level after another, so the coarser ones wait in unnamed files in the directory of `path`.
        """
        shapes, metadata = self._pyramid.shapes, create_ome_metadata(self.expression, output_metadata, self._axes)
        with contextlib.ExitStack() as stack:
            tiff = stack.enter_context(tifffile.TiffWriter(path, bigtiff=self._is_bigtiff, byteorder="<", ome=True))
            spools = [
                _LevelSpool(stack.enter_context(tempfile.TemporaryFile(dir=path.parent)), shape, self._dtype)
                for shape in shapes[1:]
            ]
            write = partial(self._write_level, tiff, shapes[0], subifds=len(spools), metadata=metadata)
            with start_writer_thread(write) as push_tiles:
                encoders: list[BlockEncoder] = [lambda _, values: partial(push_tiles, self._encode_tiles(values))]
                encoders += (spool.write_block for spool in spools)
                yield self._schedule.create_encoder(encoders)
            run_pass = create_pass_function(self._context, self.options.memory)
            self._schedule.run_later_passes(encoders, lambda level: spools[level - 1].read_block, run_pass)
            for shape, spool in zip(shapes[1:], spools, strict=True):
                self._write_level(tiff, shape, self._iter_spooled_tiles(spool, shape), subfiletype=1, metadata=None)

    def _write_level(self, tiff: Any, shape: Shape, tiles: Iterator[Any], **settings: Any) -> None:
        """Write a level of `shape` from its `tiles` to `tiff`, with the tifffile arguments `settings`."""
        tiff.write(
            tiles,
            tile=self._get_tile_shape(shape)[self._row_axis : self._row_axis + 2],
            compressionargs={"level": self._level} if self._level else None,
            maxworkers=self._context.thread_count,
            buffersize=config.block_bytes,
            **self._get_page_settings(shape),
            **settings,
        )

    def _encode_tiles(self, values: Array) -> list[bytes]:
        """Return the stored bytes of the tiles of the block `values` of the finest level, padded with zeros."""
        tile_shape, tiles = self._get_tile_shape(self.expression.shape), []
        for slices in iter_blocks(values.shape, tile_shape):
            tile = np.zeros(tile_shape, self._dtype)
            tile[tuple(map(slice, values[slices].shape))] = values[slices]
            tiles.append(tile.tobytes() if self._codec == "none" else self._compress_strip(tile))
        return tiles

    def _iter_spooled_tiles(self, spool: "_LevelSpool", shape: Shape) -> Iterator[Array]:
        """Yield the tiles of the level of `shape` in `spool`, in file order."""
        tile_shape = self._get_tile_shape(shape)
        for slices in iter_blocks(shape, grow_block_shape(tile_shape, shape, self._dtype.itemsize, config.block_bytes)):
            self._context.raise_if_cancelled()
            values = spool.read_block(slices)
            for tile_slices in iter_blocks(values.shape, tile_shape):
                yield values[tile_slices][(0,) * self._row_axis]

    @contextlib.contextmanager
    def open_for_verification(self, temporary_path: Path) -> Iterator[BlockEncoder]:
        """Yield an encoder that compares blocks with every level in `temporary_path`, as tifffile reads them."""
        open_file = self._open_pyramid_verifier if len(self._pyramid.shapes) > 1 else super().open_for_verification
        with open_file(temporary_path) as encode:
            yield encode

    @contextlib.contextmanager
    def _open_pyramid_verifier(self, path: Path) -> Iterator[BlockEncoder]:
        """Do what `open_for_verification` does for several levels."""
        with tifffile.TiffFile(path) as tiff:
            if not self._has_all_levels(tiff):
                raise MismatchError
            readers = [_open_level(tiff.series[0], level, shape) for level, shape in enumerate(self._pyramid.shapes)]
            verifiers = list(map(create_verifier, readers))
            yield self._schedule.create_encoder(verifiers)
            run_pass = create_pass_function(self._context, self.options.memory)
            self._schedule.run_later_passes(verifiers, readers.__getitem__, run_pass)

    def _has_all_levels(self, tiff: Any) -> bool:
        """Return whether the open `tiff` has levels of the expected sizes, the last of which is not truncated."""
        levels = tiff.series[0].levels
        last_page = levels[-1][-1]
        data_end = last_page.dataoffsets[-1] + last_page.databytecounts[-1]
        sizes = [level.size for level in levels]
        return sizes == list(map(math.prod, self._pyramid.shapes)) and data_end <= tiff.filehandle.size

    def matches_fingerprint(self, fingerprint: str, context: ExecutionContext) -> bool:
        """Return whether the existing file records `fingerprint`, and has all of its levels."""
        if not super().matches_fingerprint(fingerprint, context):
            return False
        with tifffile.TiffFile(self.target.path) as tiff:
            return self._has_all_levels(tiff)


class _LevelSpool:
    """An uncompressed level in a temporary file, which any thread can write and read."""

    def __init__(self, file: IO[bytes], shape: Shape, dtype: DType) -> None:
        """Store an array of `shape` and `dtype` in the empty `file`."""
        self._array, self._lock = RawArrayFile(file, 0, shape, dtype), threading.Lock()

    def write_block(self, slices: Slices, values: Array) -> None:
        """Write `values` at `slices`."""
        with self._lock:
            self._array.encode_block(slices, values)()

    def read_block(self, slices: Slices) -> Array:
        """Return the values at `slices`."""
        with self._lock:
            return self._array.read_block(slices)


def _open_level(series: Any, level: int, shape: Sequence[int]) -> LevelReader:
    """Return a reader of the `level` of tifffile's `series`, whose `shape` has extra axes of length 1."""
    import zarr

    array = zarr.open_array(series.levels[level].aszarr(level=0), mode="r")

    def read_block(slices: Slices) -> Array:
        """Return the values at `slices`."""
        long_axis_slices = (axis_slice for axis_slice, extent in zip(slices, shape, strict=True) if extent > 1)
        values = array[tuple(next(long_axis_slices) if extent > 1 else 0 for extent in array.shape)]
        return np.reshape(values, [axis_slice.stop - axis_slice.start for axis_slice in slices])

    return read_block
