"""Reads Blosc2 chunks tile by tile. A tile is a Blosc2 block, which partitions a chunk as chunks do a dataset.

Only the selected tiles are decoded, and those of many chunks in one library call.
"""

import itertools
import math

import numpy as np

from slabcut.engine.codecs.pipeline import CodecPipeline
from slabcut.engine.config import config
from slabcut.engine.execution.devices.cpu.decode import should_decode_partially
from slabcut.engine.execution.devices.cpu.tile_index import TileIndex
from slabcut.engine.indexing.chunk_grid import AxisProjection, ChunkBatch, ChunkRun, ReadPlan
from slabcut.engine.runtime.buffer_pool import acquire_scratch
from slabcut.engine.runtime.copying import copy_array, find_transposed_inner_axis
from slabcut.engine.runtime.thread_pool import run_parallel
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import ChunkLocations
from slabcut.engine.types import Array, IntArray, get_subview

_MIN_CALL_BYTES = 2**18


def should_decode_tiles(pipeline: CodecPipeline, chunk_count: int, selected_bytes: int, thread_count: int) -> bool:
    """Return True if `pipeline` has tiles, and decoding `selected_bytes` by tile should beat decoding whole chunks."""
    chunk_bytes = pipeline.chunk_bytes
    return pipeline.may_be_tiled and (
        chunk_bytes < _MIN_CALL_BYTES // 2
        or (chunk_count < thread_count and chunk_bytes >= config.min_parallel_chunk_bytes)
        or should_decode_partially(chunk_bytes, selected_bytes // chunk_count)
    )


def read_tiles(locations: ChunkLocations, batch: ChunkBatch, destination: Array, thread_count: int) -> None:
    """Fill `destination` by reading and decoding only the tiles that `batch` selects from the chunks at `locations`.

    Raise one of `TILE_ERRORS` if a chunk is irregular or damaged.
    """
    tiles = TileIndex(locations, batch.chunk_shape, destination.itemsize)
    chunk_indices, rank = np.arange(math.prod(batch.grid_shape)).reshape(batch.grid_shape), len(batch.projections)
    for runs in itertools.product(*map(_compute_tile_runs, batch.projections, batch.chunk_shape, tiles.block_shape)):
        chunk_selection = [
            range(run.chunk_selection.start, run.chunk_selection.stop, run.chunk_selection.step) for run in runs
        ]
        slots = [range(run.slots.start, run.slots.stop) for run in runs]
        interleaved_shape = [len(indices) for pair in zip(slots, chunk_selection, strict=True) for indices in pair]
        out = get_subview(destination, (run.out_selection for run in runs)).reshape(interleaved_shape)
        out = out.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
        plan = ReadPlan((*slots, *chunk_selection), (1,) * rank + tiles.block_shape)
        _read_tile_plan(tiles, chunk_indices, plan, out, thread_count)
    record_read_path("tiles")


def _compute_tile_runs(projection: AxisProjection, chunk_extent: int, block_extent: int) -> tuple[ChunkRun, ...]:
    """Return the chunk runs of `projection`, merged into one if the tile grid continues evenly across chunks."""
    indices, start = projection.indices, projection.chunk_indices[0] * chunk_extent
    if chunk_extent % block_extent or indices.step > chunk_extent:
        return projection.runs
    return (ChunkRun(slice(0, 1), slice(indices[0] - start, indices[-1] + 1 - start, indices.step), slice(None)),)


def _read_tile_plan(tiles: TileIndex, chunk_indices: IntArray, plan: ReadPlan, out: Array, thread_count: int) -> None:
    """Decode the tiles of `plan` into `out`. Both have the axes of `chunk_indices`, then the axes within a chunk."""
    rank, block_bytes = chunk_indices.ndim, math.prod(tiles.block_shape) * out.itemsize
    bytes_per_call = min(
        max(_MIN_CALL_BYTES, plan.chunk_count * block_bytes / thread_count), config.max_tile_call_bytes
    )
    blocks_per_batch = math.ceil(bytes_per_call / block_bytes)

    def read_batch(batch: ChunkBatch) -> None:
        """Decode the tiles of `batch` into a scratch buffer, and copy their selected elements to `out`."""
        grid_coords = batch.compute_chunk_coords()
        chunk_shifts, block_coords = np.divmod(grid_coords[:, rank:], tiles.grid_shape)
        with acquire_scratch() as scratch:
            blocks = scratch("decoded", len(grid_coords) * block_bytes).reshape(-1, block_bytes)
            tiles.decode_blocks(
                chunk_indices[tuple((grid_coords[:, :rank] + chunk_shifts).T)], block_coords, blocks, scratch
            )
            for source, destination in batch.iter_copy_pairs(
                blocks.view(out.dtype), get_subview(out, batch.out_selection)
            ):
                copy_array(source, destination)

    thread_count = min(thread_count, math.ceil(plan.chunk_count / blocks_per_batch))
    run_parallel(plan.iter_batches(blocks_per_batch, find_transposed_inner_axis(out)), read_batch, thread_count)
