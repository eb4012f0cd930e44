"""Compresses the chunks of a Zarr array, and writes them as files or as shards.

The zarr library does not write them, because its writes continue in the background after a failure, into a directory
that is being removed.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.formats.chunks import is_all_zero, iter_chunk_offsets, split_into_chunks
from slabcut.engine.runtime.blocks import compose_slices, compute_grid_shape, iter_blocks
from slabcut.engine.types import Array, ByteArray, DType, Shape, Slices

_BLOSC_SHUFFLES = {"lz4": (1, "shuffle"), "bitshuffle": (2, "bitshuffle")}  # Zarr has LZ4 only inside Blosc
_BLOSC_LEVEL = 5
_MISSING_CHUNK = 2**64 - 1


@dataclass(frozen=True)
class ChunkFiles:
    """The encoding of the chunk files of one array. It is picklable, so any process can write them."""

    dtype: DType
    chunks: Shape
    shards: Shape | None
    codec: str
    level: int
    skip_zero_chunks: bool
    """Whether a chunk of zeros is left out, because it reads as the fill value."""
    zarr_format: int

    def compress_chunk(self, data: ByteArray) -> Any:
        """Return the bytes `data` of one chunk, compressed as the codecs of `list_compressors` would."""
        import imagecodecs

        from slabcut.engine.codecs.streams import compress_stream

        if self.codec in _BLOSC_SHUFFLES:
            settings = {"shuffle": _BLOSC_SHUFFLES[self.codec][0], "typesize": self.dtype.itemsize}
            return imagecodecs.blosc_encode(data.data, _BLOSC_LEVEL, compressor="lz4", numthreads=1, **settings)
        if self.codec == "gzip":
            return imagecodecs.gzip_encode(data, self.level)
        return compress_stream(Codec.ZSTD, self.level, data) if self.codec == "zstd" else data

    def list_compressors(self) -> list[dict[str, Any]]:
        """Return the configuration of each codec, as `zarr_format` spells it."""
        if self.codec == "none":
            return []
        name, settings = self.codec, dict[str, Any](level=self.level)
        if shuffle := _BLOSC_SHUFFLES.get(self.codec):
            name, settings = "blosc", {"cname": "lz4", "clevel": _BLOSC_LEVEL, "shuffle": shuffle[0]}
            settings |= {"shuffle": shuffle[1], "typesize": self.dtype.itemsize} if self.zarr_format == 3 else {}
        return [{"name": name, "configuration": settings} if self.zarr_format == 3 else {"id": name, **settings}]

    def get_key(self, offset: Shape) -> tuple[str, ...]:
        """Return the path components of the file whose first element has the index `offset`."""
        indices = (str(start // extent) for start, extent in zip(offset, self.shards or self.chunks, strict=True))
        return ("c", *indices) if self.zarr_format == 3 else tuple(indices)

    def write_block(self, directory: Path, slices: Slices, values: Array) -> None:
        """Write the files for the block `values` at `slices` of the array in `directory`.

        `directory` is never created here, since it is removed when the export fails.
        """
        if not self.shards:
            for offset, data in self._iter_compressed_chunks(slices, values):
                with self._create_file(directory, offset) as file:
                    file.write(data)
            return
        for shard_slices in iter_blocks(values.shape, self.shards):
            self._write_shard(directory, compose_slices(slices, shard_slices), values[shard_slices])

    def _iter_compressed_chunks(self, slices: Slices, values: Array) -> Iterator[tuple[Shape, Any]]:
        """Yield the offset and the bytes of each chunk to store of the block `values` at `slices`."""
        if self.skip_zero_chunks and is_all_zero(values):
            return
        chunks = split_into_chunks(values.astype(self.dtype, copy=False), self.chunks)
        for offset, chunk in zip(iter_chunk_offsets(slices, self.chunks), chunks, strict=True):
            if not (self.skip_zero_chunks and is_all_zero(chunk)):
                yield offset, self.compress_chunk(chunk)

    def _write_shard(self, directory: Path, slices: Slices, values: Array) -> None:
        """Write the shard `values` at `slices` under `directory`: its chunks, and then their index with a checksum."""
        from numcodecs.checksum32 import CRC32C

        assert self.shards is not None
        values = np.ascontiguousarray(values)
        if self.skip_zero_chunks and is_all_zero(values):
            return
        index = np.full((*compute_grid_shape(self.shards, self.chunks), 2), _MISSING_CHUNK, "<u8")
        with self._create_file(directory, tuple(axis_slice.start for axis_slice in slices)) as file:
            for offset, data in self._iter_compressed_chunks(slices, values):
                axes = zip(offset, self.shards, self.chunks, strict=True)
                index[tuple(start % shard // chunk for start, shard, chunk in axes)] = file.tell(), file.write(data)
            file.write(CRC32C().encode(index.ravel().view(np.uint8)))

    def _create_file(self, directory: Path, offset: Shape) -> BinaryIO:
        """Open the file for `offset` under `directory` for writing, creating the directories between them."""
        key = self.get_key(offset)
        path = os.path.join(directory, *key)
        with contextlib.suppress(FileNotFoundError):
            return open(path, "wb")
        for depth in range(1, len(key)):
            with contextlib.suppress(FileExistsError):
                os.mkdir(os.path.join(directory, *key[:depth]))
        return open(path, "wb")
