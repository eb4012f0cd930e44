"""A TIFF series as a source, whose chunks are its strips or tiles."""

import math
import operator
import struct
import sys
import threading
from collections.abc import Set as AbstractSet
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.codecs.pipeline import Codec, CodecPipeline, Filter, FilterId
from slabcut.engine.errors import MissingDataError, SlabcutError
from slabcut.engine.formats.file_chunks import ChunkRange, FileChunkStore
from slabcut.engine.formats.single_file import SingleFile, SingleFileArray
from slabcut.engine.formats.tiff.calibration import read_no_data_value
from slabcut.engine.formatting import escape_text, format_shape
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, ChunkStore
from slabcut.engine.storage.byte_store import Versioned
from slabcut.engine.storage.local_file import LocalFile
from slabcut.engine.types import Array, ByteArray, Selection, Shape, to_slice

_UNCOMPRESSED = 1
_CODEC_BY_COMPRESSION = {_UNCOMPRESSED: Codec.STORED, 8: Codec.ZLIB, 32946: Codec.ZLIB, 50000: Codec.ZSTD}
_CACHED_PAGE_COUNT = 1024
_ROW_DIMENSION = 2
# The tags behind tifffile's `TiffPage.hash`: extents, samples, compression, photometric, predictor, strips and tiles.
_ENCODING_TAGS = frozenset((256, 257, 258, 259, 262, 266, 277, 278, 284, 317, 322, 323, 338, 339, 32997, 32998))

_get_geometry = operator.attrgetter("shaped", "dtype", "rowsperstrip", "tiledepth", "tilelength", "tilewidth")


class _PageLayout(NamedTuple):
    """How the axes of a series map to its pages, and to tifffile's five dimensions of a page.

    These are planar samples, depth, rows, columns and interleaved samples.
    """

    page_grid_shape: Shape
    """The extents of the leading axes, which index the pages."""
    page_shape: Shape
    segment_shape: Shape
    axes: dict[int, int] | None
    """The series axis for each page dimension that is longer than 1, or None if the series reshapes its pages."""

    @classmethod
    def from_series(cls, series: Any, shape: Shape) -> "_PageLayout":
        """Return the layout of `series` as an array of `shape`. Raise ValueError unless trailing axes form a page."""
        page = series.keyframe
        page_shape = tuple(page.shaped)
        rank = next((rank for rank in range(len(shape), -1, -1) if math.prod(shape[rank:]) == page.size), None)
        if rank is None:
            raise ValueError(f"pages of {format_shape(page.shape)} do not divide the shape {format_shape(shape)}")
        segment_shape: Shape
        if page.is_tiled:
            segment_shape = (1, page.tiledepth, page.tilelength, page.tilewidth, page_shape[-1])
        else:
            segment_shape = (1, 1, min(page.rowsperstrip or page.imagelength, page.imagelength), *page_shape[-2:])
        segment_shape = tuple(map(int, segment_shape))  # a damaged tag may have several values
        dimensions = [dimension for dimension, extent in enumerate(page_shape) if extent > 1]
        axes = [axis for axis in range(rank, len(shape)) if shape[axis] > 1]
        is_aligned = [page_shape[dimension] for dimension in dimensions] == [shape[axis] for axis in axes]
        is_aligned = is_aligned and all(segment_shape) and series.transform is None
        return cls(
            shape[:rank], page_shape, segment_shape, dict(zip(dimensions, axes, strict=True)) if is_aligned else None
        )

    def get_page_index(self, coords: list[int] | Shape) -> int:
        """Return the index of the page that holds the element or chunk at `coords`."""
        page_index = 0
        for index, extent in zip(coords, self.page_grid_shape, strict=False):
            page_index = page_index * extent + index
        return page_index

    def get_segment_index(self, chunk_coords: list[int]) -> int:
        """Return the index, within its page, of the strip or tile at `chunk_coords`."""
        segment_index = 0
        for dimension, axis in (self.axes or {}).items():
            count = -(-self.page_shape[dimension] // self.segment_shape[dimension])
            segment_index = segment_index * count + chunk_coords[axis]
        return segment_index


class TiffArray(SingleFileArray):
    """One resolution level of a TIFF series. An uncompressed, contiguous one is read by offset."""

    def __init__(self, file: SingleFile, path: str, series: Any, shape: Shape, lock: threading.RLock) -> None:
        """Describe tifffile's `series` as the array `path` of `shape`. `lock` guards tifffile's file handles."""
        page, dtype = series.keyframe, np.dtype(series.dtype.char)
        self.series, self.lock, self.page_layout = series, lock, _PageLayout.from_series(series, shape)
        page_paths = {item.parent.filehandle.path for item in series if item} if series.is_multifile else set()
        self._files = {file.file_path, *map(file.resolve_path, page_paths | {page.parent.filehandle.path})}
        file.identity.record_files(self._files)
        self._is_contiguous = len(self._files) == 1 and series.transform is None and series.dataoffset is not None
        chunks = [1] * len(self.page_layout.page_grid_shape) + list(shape[len(self.page_layout.page_grid_shape) :])
        for dimension, axis in (self.page_layout.axes or {}).items():
            chunks[axis] = self.page_layout.segment_shape[dimension]
        codec = _CODEC_BY_COMPRESSION.get(page.compression)
        closest_filter = Filter(FilterId.ZSTD, (3,)) if codec is Codec.ZSTD else Filter(FilterId.DEFLATE, (4,))
        metadata = ArrayMetadata(file.format_name(path), shape, dtype)
        if not self._is_contiguous:
            metadata = replace(metadata, chunks=tuple(chunks), filters=(closest_filter,) * (codec is not Codec.STORED))
        self.is_byte_swapped = dtype.itemsize > 1 and (page.parent.byteorder == "<") != (sys.byteorder == "little")
        super().__init__(file, path, metadata, series.dataoffset or 0, self.is_byte_swapped)
        compression_name = str(getattr(page.compression, "name", page.compression)).lower().removeprefix("adobe_")
        self.codec_names = ("predictor",) * (page.predictor != 1) + (compression_name,) * (codec is not Codec.STORED)

    def create_store(self) -> ChunkStore | ArrayReader:
        if self._is_contiguous:
            return super().create_store()
        return ArrayReader("tifffile", self._read_pages) if self.page_layout.axes is None else _SegmentStore(self)

    def load_page(self, page_index: int) -> Any:
        """Return tifffile's page `page_index`, or None if it is not stored and the access policy allows that."""
        self.require_open()
        try:
            with self.lock:
                page = self.series[page_index]
                if page is not None and page.is_frame and not page.is_virtual:
                    page = _verify_frame(page)
        except Exception as error:  # tifffile raises any type of exception for a damaged page
            raise SlabcutError(
                f"{self.metadata.name}: page {page_index} is damaged: {escape_text(str(error))}."
            ) from None
        if page is None and not self.file.access_policy.allow_missing:
            raise MissingDataError(f"{self.metadata.name}: plane {page_index} is not stored, or its file is missing.")
        if page is not None and _get_geometry(page.keyframe) != _get_geometry(self.series.keyframe):
            raise SlabcutError(
                f"{self.metadata.name}: plane {page_index} differs from the first in its shape, dtype, strips or "
                "tiles, which is unsupported."
            )
        return page

    def _read_pages(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` into `out` with tifffile, one whole page at a time, unless `context` is cancelled."""
        rank = len(self.page_layout.page_grid_shape)
        for out_index in np.ndindex(out.shape[:rank]):
            context.raise_if_cancelled()
            page_index = self.page_layout.get_page_index(list(map(range.__getitem__, selection, out_index)))
            if (page := self.load_page(page_index)) is None:
                out[out_index] = 0
                continue
            try:
                with self.lock:
                    values = page.asarray(maxworkers=1)
                values = self.series.transform(values) if self.series.transform else values
                out[out_index] = values.reshape(self.metadata.shape[rank:])[tuple(map(to_slice, selection[rank:]))]
            except Exception as error:  # each codec raises its own exception types
                raise SlabcutError(f"{self.metadata.name} cannot be decoded: {escape_text(str(error))}.") from None

    def get_own_files(self, selection: Selection | None) -> set[Path]:
        return self._files | self.file.metadata_files

    def get_byte_stores(self, selection: Selection) -> AbstractSet[Versioned]:
        return super().get_byte_stores(selection) if len(self._files) == 1 else set()

    def measure_stored_bytes(self) -> int | None:
        if self._is_contiguous:
            return self.metadata.nbytes
        if (page_count := math.prod(self.page_layout.page_grid_shape)) > _CACHED_PAGE_COUNT:
            return None
        return sum(sum(page.databytecounts) for page in map(self.load_page, range(page_count)) if page)


def _verify_frame(frame: Any) -> Any:
    """Return tifffile's `frame`, or its fully parsed page if that is encoded unlike the frame's keyframe.

    A frame has only its offsets parsed. tifffile assumes the rest, such as the compression, from a sample of the pages.
    """
    handle = frame.parent.filehandle
    was_closed = handle.closed  # as are the other files of an OME-TIFF set
    handle.open()
    try:
        keyframe = frame.keyframe
        # An entry may hold the offset of its value, so equal entries prove nothing in another file.
        if keyframe.parent is frame.parent and _read_encoding_entries(frame) == _read_encoding_entries(keyframe):
            return frame
        page = frame.aspage()
    finally:
        if was_closed:
            handle.close()
    return frame if page.hash == frame.hash else page


def _read_encoding_entries(page: Any) -> list[tuple[int, bytes]]:
    """Return the unparsed IFD entries of tifffile's `page` for `_ENCODING_TAGS`. Parsing takes ten times as long."""
    handle, tiff_format = page.parent.filehandle, page.parent.tiff
    handle.seek(page.offset)
    (entry_count,) = struct.unpack(tiff_format.tagnoformat, handle.read(tiff_format.tagnosize))
    data = handle.read(entry_count * tiff_format.tagsize)
    entries = struct.iter_unpack(f"{tiff_format.byteorder}H{tiff_format.tagsize - 2}s", data)
    return [entry for entry in entries if entry[0] in _ENCODING_TAGS]


class _SegmentStore(FileChunkStore[str]):
    """The strips or tiles of a series. One of zero bytes has the no-data value, as in sparse GDAL files."""

    def __init__(self, array: TiffArray) -> None:
        """Serve the strips or tiles of `array`."""
        page, metadata = array.series.keyframe, array.metadata
        super().__init__(array, np.array(read_no_data_value(page) or 0, metadata.dtype))
        self._file, self._layout, self._page = array.file, array.page_layout, page
        self._load_page = lru_cache(_CACHED_PAGE_COUNT)(array.load_page)
        is_plain = page.predictor == page.fillorder == 1 and not (page.is_subsampled or array.is_byte_swapped)
        has_whole_bytes = page.bitspersample == 8 * metadata.dtype.itemsize
        is_whole_segment = math.prod(self.chunk_shape) == math.prod(self._layout.segment_shape)
        if is_plain and has_whole_bytes and is_whole_segment and page.compression in _CODEC_BY_COMPRESSION:
            self.pipeline = CodecPipeline(metadata.chunk_bytes, codec=_CODEC_BY_COMPRESSION[page.compression])

    def locate_ranges(self, chunk_coords: list[list[int]]) -> list[ChunkRange[str] | None]:
        return list(map(self._locate_segment, chunk_coords))

    def _locate_segment(self, chunk_coords: list[int]) -> ChunkRange[str] | None:
        """Return the byte range of the strip or tile at `chunk_coords`, or None if it is not stored."""
        if (page := self._load_page(self._layout.get_page_index(chunk_coords))) is None:
            return None
        index = self._layout.get_segment_index(chunk_coords)
        if index >= min(len(page.dataoffsets), len(page.databytecounts)):
            raise self.create_damage_error(chunk_coords, "has no entry in its page")
        offset, size = int(page.dataoffsets[index]), int(page.databytecounts[index])
        row_axis = (self._layout.axes or {}).get(_ROW_DIMENSION)
        # Unlike a tile, the last strip is not padded.
        is_short_strip = (
            row_axis is not None
            and not self._page.is_tiled
            and (chunk_coords[row_axis] + 1) * self.chunk_shape[row_axis] > self.metadata.shape[row_axis]
        )
        has_padding = self._page.compression == _UNCOMPRESSED and size > self.metadata.chunk_bytes
        is_regular = page.hash == self._page.hash and not (is_short_strip or has_padding)
        return ChunkRange(page.parent.filehandle.path, offset, size, is_regular) if offset and size else None

    def open_file(self, file_key: str) -> LocalFile:
        return self._file.open_member_file(self._file.resolve_path(file_key))

    def decode_chunk(self, chunk_coords: list[int], data: ByteArray) -> Array:
        page, layout = self._load_page(self._layout.get_page_index(chunk_coords)), self._layout
        tables = {"jpegtables": page.jpegtables, "jpegheader": page.keyframe.jpegheader}
        segment = page.keyframe.decode(data.tobytes(), layout.get_segment_index(chunk_coords), **tables)[0][None]
        axes = layout.axes or {}
        chunk = np.zeros(
            [extent if index in axes else 1 for index, extent in enumerate(layout.segment_shape)], segment.dtype
        )
        overlap = tuple(map(slice, map(min, chunk.shape, segment.shape)))
        chunk[overlap] = segment[overlap]
        return chunk.reshape(self.chunk_shape)
