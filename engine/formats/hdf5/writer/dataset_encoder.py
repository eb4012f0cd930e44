"""Stores and verifies the values of one HDF5 dataset. Its chunks are compressed outside libhdf5 where possible."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import h5py
import numpy as np

from slabcut.engine.codecs.pipeline import Filter, FilterId, parse_writable_pipeline
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, BlockSink, ExportOptions, encode_identity, require_equal
from slabcut.engine.formats.chunks import (
    compute_default_chunk_shape,
    is_all_zero,
    iter_chunk_offsets,
    resolve_chunk_shape,
    split_into_chunks,
)
from slabcut.engine.formats.compression import create_filters, get_creation_values, inherit_filters
from slabcut.engine.formats.hdf5.properties import load_plugins, read_dataset_filters
from slabcut.engine.formats.hdf5.source import has_numpy_byte_layout
from slabcut.engine.formats.hdf5.writer.full_disk import evict_excess_entries, suspend_evictions
from slabcut.engine.formats.hdf5.writer.passthrough import ChunkPassthroughSource, can_copy_chunks
from slabcut.engine.formatting import format_shape
from slabcut.engine.runtime.blocks import compose_slices, count_blocks, iter_libhdf5_blocks
from slabcut.engine.runtime.watchdog import allow_slow_decoding, allow_slow_encoding
from slabcut.engine.types import Array, DType, Shape, Slices, get_subview


class DatasetEncoder:
    """The storage settings of one output dataset, by default the source's chunk shape and lossless filters.

    Blocks must be read from `expression`, and have shapes that are multiples of `block_unit`.
    """

    def __init__(self, expression: ArrayExpression, options: ExportOptions, *, is_extendable: bool = False) -> None:
        """Choose the chunk shape and filters from `options`, or else from the source of `expression`.

        A dataset that `is_extendable` always has chunks. If stored chunks can be copied without recompression, the
        source is wrapped to retain them.
        """
        itemsize = expression.dtype.itemsize
        if options.compression is None:
            filters = inherit_filters(expression.source.metadata.filters, itemsize)
        else:
            filters = create_filters(options.compression, itemsize)
        if expression.dtype.hasobject:
            filters = []  # a filter would only compress the heap references
        chunks = resolve_chunk_shape(expression, options.chunks)
        is_chunked = expression.ndim and expression.nbytes and (options.chunks or expression.chunks or filters)
        self.chunks = chunks if is_chunked or is_extendable else None
        self.filters = tuple(filters) if self.chunks else ()
        can_copy = expression.nbytes and can_copy_chunks(expression, chunks, self.filters)
        self._passthrough = ChunkPassthroughSource(expression) if can_copy else None
        self.expression = replace(expression, source=self._passthrough or expression.source)
        self.block_unit = self.chunks or compute_default_chunk_shape(expression)
        settings = [*map(str, self.filters), f"chunks {format_shape(chunks)}" if self.chunks else "contiguous"]
        self.summary = f"{', '.join(settings)}{', whole chunks copied' if self._passthrough else ''}"

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the size of `sample` after the output's filters, measured in an in-memory HDF5 file."""
        if not self.filters:
            return sample.nbytes
        with h5py.File.in_memory(rdcc_nbytes=0) as file, allow_slow_encoding(sample.nbytes):
            chunks = tuple(map(min, self.block_unit, sample.shape))
            dataset = file.create_dataset("sample", data=sample, chunks=chunks, dcpl=self.create_properties())
            return float(dataset.id.get_storage_size())

    def create_properties(self) -> h5py.h5p.PropDCID:
        """Return dataset creation properties with the output's filters, after loading the plug-ins that they need."""
        load_plugins(self.filters)
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        for filter_spec in self.filters:
            flags = h5py.h5z.FLAG_MANDATORY if filter_spec.id == FilterId.FLETCHER32 else h5py.h5z.FLAG_OPTIONAL
            properties.set_filter(filter_spec.id, flags, get_creation_values(filter_spec))
        return properties

    def create_sink(self, dataset: h5py.Dataset) -> BlockSink:
        """Return the sink that writes blocks to `dataset`, which has `chunks` and `filters`.

        The sink's `encode` is picklable unless stored chunks are copied.
        """
        filters, chunk_bytes = (
            read_dataset_filters(dataset),
            math.prod(self.block_unit) * self.expression.dtype.itemsize,
        )
        pipeline = parse_writable_pipeline(filters, chunk_bytes)
        if not (self.chunks and pipeline and has_numpy_byte_layout(dataset)):
            return BlockSink(encode_identity, partial(_store_with_libhdf5, dataset))
        if self._passthrough:
            self._passthrough.retained_pipeline = pipeline
        return BlockSink(
            partial(_encode_chunks, self.block_unit, filters, self._passthrough),
            partial(_store_chunks, dataset, self.block_unit),
        )

    def create_encoder(self, dataset: h5py.Dataset) -> BlockEncoder:
        """Return the encoder that writes blocks to `dataset`, which has `chunks` and `filters`."""
        return join_sink(self.create_sink(dataset))

    def create_verifier(self, dataset: h5py.Dataset) -> BlockEncoder:
        """Stop retaining source chunks, and return an encoder that compares blocks with `dataset`."""
        if self._passthrough:
            self._passthrough.retained_pipeline = None

        def verify_block(slices: Slices, values: Array) -> None:
            """Raise `MismatchError` unless the written dataset has `values` at `slices`."""
            for inner_slices in iter_libhdf5_blocks(values.shape, self.chunks):
                dataset_slices = compose_slices(slices, inner_slices)
                with allow_slow_decoding(math.prod(self.block_unit) * values.itemsize):
                    actual = dataset[dataset_slices or ...]
                require_equal(actual, get_subview(values, inner_slices), dataset_slices)

        return verify_block


def join_sink(sink: BlockSink) -> BlockEncoder:
    """Return the encoder that runs both functions of `sink` in this process."""
    encode, store = sink
    assert store
    return lambda slices, values: partial(store, slices, encode(slices, values))


def _encode_chunks(
    chunk_shape: Shape,
    filters: tuple[Filter, ...],
    passthrough: ChunkPassthroughSource | None,
    slices: Slices,
    values: Array,
) -> list[Any]:
    """Return the stored bytes of each chunk of the block `values` at `slices`, in C order.

    Chunks that `passthrough` retained are reused, and the others are encoded with `filters`.
    """
    from slabcut.engine.codecs.encode import encode_chunks

    chunks: list[Any] = (
        passthrough.pop_chunks(slices) if passthrough else [None] * count_blocks(values.shape, chunk_shape)
    )
    if not (missing_indices := [chunk_index for chunk_index, chunk in enumerate(chunks) if chunk is None]):
        return chunks
    chunk_bytes = math.prod(chunk_shape) * values.itemsize
    with allow_slow_encoding(chunk_bytes):  # another thread may meanwhile wait for the disk inside libhdf5
        if is_all_zero(values):
            encoded = encode_chunks(np.zeros((1, chunk_bytes), np.uint8), filters) * len(missing_indices)
        else:
            rows = split_into_chunks(values, chunk_shape)
            encoded = encode_chunks(rows if len(missing_indices) == len(rows) else rows[missing_indices], filters)
    for chunk_index, chunk in zip(missing_indices, encoded, strict=True):
        chunks[chunk_index] = chunk
    return chunks


def _store_chunks(dataset: h5py.Dataset, chunk_shape: Shape, slices: Slices, chunks: Sequence[Any]) -> None:
    """Write the encoded `chunks` of the block `slices` into `dataset`, bypassing libhdf5's filter pipeline."""
    write_chunk = dataset.id.write_direct_chunk
    for chunk_offset, chunk in zip(iter_chunk_offsets(slices, chunk_shape), chunks, strict=True):
        write_chunk(chunk_offset, chunk)


def _store_with_libhdf5(dataset: h5py.Dataset, slices: Slices, values: Array) -> None:
    """Write `values` to `dataset[slices]` through libhdf5's type conversion and filter pipeline."""
    if values.dtype.hasobject:
        with suspend_evictions(dataset.file):
            dataset.write_direct(values, None, slices or None)
        evict_excess_entries(dataset)
    else:
        with allow_slow_encoding(math.prod(dataset.chunks or (0,)) * values.itemsize):
            dataset.write_direct(values, None, slices or None)


def has_references(dtype: DType) -> bool:
    """Return whether `dtype` or any nested field is an HDF5 object or region reference."""
    fields = (dtype.fields or {}).values()
    return bool(h5py.check_ref_dtype(dtype)) or any(has_references(field[0].base) for field in fields)
