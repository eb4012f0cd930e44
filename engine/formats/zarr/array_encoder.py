"""Chooses the storage settings of one Zarr array, and creates it."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.errors import UsageError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions
from slabcut.engine.formats.chunks import resolve_chunk_shape, to_byte_array
from slabcut.engine.formats.compression import parse_compression
from slabcut.engine.formats.zarr.chunk_files import ChunkFiles
from slabcut.engine.formatting import escape_text, format_bytes, format_count, format_shape
from slabcut.engine.operators.casting import cast_exactly
from slabcut.engine.runtime.blocks import compute_grid_shape, count_blocks, grow_block_shape
from slabcut.engine.types import Array, DType, Shape

_INVALID_NAME_CHARACTERS = set('\\<>:"|?*' if sys.platform == "win32" else "\\")  # each name is also a directory name
_TINY_CHUNK_BYTES, _MAX_TINY_CHUNK_COUNT, _MERGED_CHUNK_BYTES = 2**12, 1000, 2**18
_DEFAULT_ZSTD_LEVEL = 1  # on unshuffled images, level 3 takes up to three times as long and saves under 10%
_MEMORY_BYTES_PER_SHARD_BYTE = 4  # a shard is held as values, as chunks and compressed, beside the libraries


def has_zarr_type(dtype: DType) -> bool:
    """Return whether `dtype` is numeric, and has a standard type in Zarr."""
    return dtype.kind in "biufc" and dtype.char not in "gG"


def require_valid_name(name: str) -> None:
    """Raise `UsageError` if `name` cannot be that of a group or an array in a Zarr store."""
    is_reserved = name.startswith((".", "__")) or name == "zarr.json"
    if is_reserved or _INVALID_NAME_CHARACTERS & set(name) or not name.isprintable():
        raise UsageError(f"{escape_text(name)} cannot be a name in a Zarr store.")


class ArrayEncoder:
    """The storage settings of one output array. Blocks must have shapes that are multiples of `block_unit`."""

    def __init__(self, expression: ArrayExpression, options: ExportOptions) -> None:
        """Choose the codec (zstd by default), chunks and shards for `expression` from `options`."""
        self.expression, self.dtype = expression, np.dtype(expression.dtype.newbyteorder("<").str)
        codec, level = parse_compression(options.compression or "zstd", _DEFAULT_ZSTD_LEVEL)
        self._options, self._fill_value = options, cast_exactly(expression.no_data, self.dtype)
        chunks, itemsize = resolve_chunk_shape(expression, options.chunks), self.dtype.itemsize
        is_tiny = options.chunks is None and math.prod(chunks) * itemsize < _TINY_CHUNK_BYTES
        if is_tiny and not options.shards and count_blocks(expression.shape, chunks) > _MAX_TINY_CHUNK_COUNT:
            chunks = grow_block_shape(chunks, expression.shape, itemsize, _MERGED_CHUNK_BYTES)  # each chunk is a file
        shards = _resolve_shard_shape(expression, chunks, options)
        is_zero_filled = self._fill_value is None or not to_byte_array(self._fill_value).any()
        zarr_format = 2 if options.ome_version == "0.4" else 3
        self.files = ChunkFiles(self.dtype, chunks, shards, codec, level, is_zero_filled, zarr_format)
        self.block_unit = shards or chunks
        codec_text = "uncompressed" if codec == "none" else f"{codec} {level or ''}".strip()
        self.summary = f"{codec_text}, chunks {format_shape(chunks)}"
        self.summary += f", shards {format_shape(shards)}" if shards else ""

    def create_level_encoder(self, expression: ArrayExpression, factors: Shape) -> "ArrayEncoder":
        """Return the encoder of `expression`, which is this array downsampled by `factors`.

        It has the same chunks. Its shards shrink with the level, so that one block of this array fills them.
        """
        chunks, shards = self.files.chunks, self.files.shards
        if shards:
            axes = zip(compute_grid_shape(shards, chunks), factors, chunks, strict=True)
            shards = tuple(-(-chunk_count // factor) * extent for chunk_count, factor, extent in axes)
        options = replace(self._options, chunks=chunks, shards=shards)
        return ArrayEncoder(replace(expression, no_data=self.expression.no_data), options)

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the size of `sample` compressed as one chunk."""
        return len(self.files.compress_chunk(to_byte_array(sample)))

    def create_array(self, array_path: Path, dimensions: Sequence[str], attributes: dict[str, Any]) -> None:
        """Create the empty array in the directory `array_path`, with `dimensions` and the JSON `attributes`."""
        import zarr

        files = self.files
        version_settings: dict[str, Any] = (
            {"dimension_names": dimensions, "shards": files.shards}
            if files.zarr_format == 3
            else {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
        )
        zarr.create_array(
            array_path,
            shape=self.expression.shape,
            dtype=self.dtype,
            chunks=files.chunks,
            compressors=files.list_compressors() or None,
            fill_value=self.dtype.type(0) if self._fill_value is None else self._fill_value[0],
            attributes=attributes,
            zarr_format=files.zarr_format,
            **version_settings,
        )

    def create_encoder(self, array_path: Path) -> BlockEncoder:
        """Return the picklable encoder that writes the chunk files of the array in `array_path`."""
        return partial(self.files.write_block, array_path)


def _resolve_shard_shape(expression: ArrayExpression, chunks: Shape, options: ExportOptions) -> Shape | None:
    """Return the shard shape that `options` request for `expression`, in whole `chunks`, or None without shards.

    Raise `UsageError` if it is no multiple of `chunks`, or does not fit in the memory budget.
    """
    shape, itemsize, requested_shape = expression.shape, expression.dtype.itemsize, options.shards
    if requested_shape is None or not (shape and all(shape)):
        return None
    max_bytes = max(options.memory // _MEMORY_BYTES_PER_SHARD_BYTE, math.prod(chunks) * itemsize)
    covering_shape = tuple(-(-extent // chunk) * chunk for extent, chunk in zip(shape, chunks, strict=True))
    if isinstance(requested_shape, str):
        return grow_block_shape(chunks, covering_shape, itemsize, min(config.default_shard_bytes, max_bytes))
    if len(requested_shape) != len(shape):
        raise UsageError(
            f"`shards` must have one extent for each of the result's {format_count(len(shape), 'axis', 'axes')} "
            f"({format_shape(shape)}); got {format_shape(requested_shape)}."
        )
    axes = zip(requested_shape, shape, covering_shape, strict=True)
    shards = tuple(requested if requested < extent else covering for requested, extent, covering in axes)
    if any(shard % chunk for shard, chunk in zip(shards, chunks, strict=True)):
        raise UsageError(
            f"`shards` must be a multiple of the chunk shape {format_shape(chunks)}; "
            f"got {format_shape(requested_shape)}."
        )
    if (shard_bytes := math.prod(shards) * itemsize) > max_bytes:
        raise UsageError(
            f"A shard of {format_shape(shards)} is {format_bytes(shard_bytes)}, and needs a `memory` of "
            f"{_MEMORY_BYTES_PER_SHARD_BYTE} times that. Raise `memory`, or choose smaller `shards`."
        )
    return shards
