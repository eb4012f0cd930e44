"""The thresholds that select a read path or size a unit of work. They never change a result.

Code reads `config.name` when it is used, so that a test can reach any path with small data.
"""


class Config:
    """The default thresholds. A constant that a file format or a library dictates stays beside its code."""

    # Memory and blocks
    block_bytes = 2**23
    """The default size of a block, the unit in which results are streamed."""
    max_block_bytes = 2**27
    """The size to which a block may grow so that it holds whole chunks."""
    min_block_bytes = 2**20
    """The size to which blocks may shrink so that every core gets one."""
    library_overhead_bytes = 216 * 10**6
    """The memory that Python and the libraries use, numba and zarr included."""
    large_chunk_bytes = 2**26
    """A larger chunk is decoded in place, because memory then matters more than speed."""
    max_pooled_buffer_bytes = 2**25
    """A larger scratch buffer is freed after use."""
    gpu_block_bytes = 2**25
    """The size of a block that the GPU decodes and the CPU converts. The GPU needs many streams at once."""
    max_unsplit_read_bytes = 2**21
    """A larger read of unchunked data is split into cancellable blocks."""
    max_unsplit_cast_elements = 2**18
    """A larger cast is done block by block, since it also holds its input."""
    min_optimized_copy_bytes = 2**16
    """A smaller strided copy is left to NumPy."""
    copy_aliasing_stride_bytes = 1024
    """Elements this far apart compete for a few sets of the CPU cache."""

    # Reductions and masks
    max_computation_bytes = 2**30
    """The working memory of all the threads of one reduction, unless an export has a smaller budget."""
    min_matrix_resize_lines = 64
    """Integers are resized by matrix products along an axis if a block has at least this many lines along it."""
    max_cached_mask_bytes = 2**27
    """A larger mask is read part by part, whenever it is needed."""
    progress_interval_seconds = 0.15
    """The time between the partial results of a reduction or a scan."""

    # Byte reads
    max_coalesced_gap_bytes = 4096
    """Chunks with at most this gap between them are read in one call."""
    strided_max_gap_bytes = 2**14
    """The same for spans of uncompressed data. Reading this much takes as long as another call."""
    max_gathered_gap_bytes = 2**17
    """A list of indices on unchunked data is read across gaps up to this size, instead of in separate reads."""
    strided_buffer_bytes = 2**21
    """The size of the buffer through which an uncompressed read with gaps goes."""
    strided_min_block_bytes = 2**22
    """The smallest share of an uncompressed read that one thread gets."""
    min_partial_read_chunk_bytes = 2**19
    """Smaller uncompressed chunks are faster to read whole, many in one call."""
    min_blosc2_chunk_bytes = 2**17
    """libhdf5 reads smaller Blosc2 chunks, since checking each frame costs more than threads gain."""
    min_tiled_chunk_bytes = 2**15
    """The same for Blosc2 chunks with no other filter, many of which are decoded in one call."""
    chunk_index_setup_cost = 400
    """The fixed cost of listing a dataset's chunks, in units of the time that libhdf5 takes to list one."""
    max_open_parts = 48
    """Open parts of one stack. Each takes up to two file descriptors, and macOS allows 256."""
    max_tracked_chunk_files = 1024
    """Up to this many chunk files of a Zarr selection are checked for changes singly, and more as a whole directory."""
    max_small_part_bytes = 2**15
    """Parts of a stack up to this size are read without a source object for each."""
    max_library_variable_bytes = 2**19
    """The xarray backend leaves a variable up to this size to netCDF-C, which reads it before a view opens."""

    # CPU decoding
    max_per_chunk_read_count = 16
    """Up to this many small chunks are decoded without a stream table."""
    max_single_chunk_read_bytes = 2**22
    """One whole chunk up to this size is too."""
    min_batch_bytes = 2**19
    """A smaller batch of chunks does not pay for waking a thread."""
    max_batch_bytes = 3 * 2**23
    """Each batch costs about 0.3 ms of Python, which matters more than staying in the CPU cache."""
    max_streamed_batch_bytes = 2**23
    """The batch limit of a read that has a memory budget."""
    max_transpose_batch_bytes = 2**25
    """A transposing read that needs larger batches is decoded into a shared slab."""
    min_parallel_chunk_bytes = 2**21
    """Several threads share the blocks of a Blosc chunk from this size."""
    min_skipped_unshuffle_bytes = 2**15
    """The saving in each byte plane for which only part of a chunk is unshuffled."""
    min_skipped_blosc_bytes = 2**18
    """The saving for which only some blocks of a Blosc chunk are decoded."""
    in_place_margin_bytes = 2**20
    """The fixed part of the gap between the output and the input of in-place decompression."""
    max_tile_call_bytes = 2**22
    """The most Blosc2 block data that is decoded in one call."""
    tile_header_read_bytes = 2**11
    """The size of the first read of a Blosc2 chunk's header."""
    small_tile_bytes = 2**12
    """A Blosc2 chunk with many blocks under this size is decoded whole."""
    numba_load_bytes = 2**30
    """The decoded bytes after which numba has paid for its loading."""
    numba_preload_bytes = 2**28
    """The window loads numba in the background once it displays a bitshuffled dataset of this size."""
    numba_preload_idle_seconds = 1.0
    """It starts that load once the playheads and the cut have not changed for this long."""

    # GPU selection
    min_gpu_workload_bytes = 2**26
    """`auto` keeps a read that decodes less on the CPU."""
    gpu_startup_seconds = 2.0
    """The estimated saving for which `auto` starts CUDA."""

    # Cache and prefetch
    prefetch_cache_bytes = 2**27
    """The decoded data that Python reads keep, for all sources together."""
    max_prefetch_region_bytes = 2**26
    """The largest region that is prefetched for one source."""
    max_speculative_bytes = 2**23
    """The most data that is prefetched from chunks that no read has touched yet."""
    reads_per_speculative_read = 4
    """With 4, a loop that stops has decoded at most a quarter too much."""
    max_cached_coordinates = 2**20
    """A longer axis has its coordinates read in blocks."""
    coordinate_sample_stride = 2**10
    """The spacing of the samples with which a selection by value searches a long axis."""
    max_full_image_bytes = 2**27
    """The window displays a larger plane as an overview that is refined."""
    max_cached_input_bytes = 2**26
    """A plane that the window computes from more decoded data streams it, instead of loading it into the cache."""
    max_summary_cells = 2**22
    """The cells in the coarse summary from which the window estimates a profile. Each takes at most 8 bytes."""
    max_live_scan_seconds = 0.05
    """An exact profile or projection that takes less follows a drag, and the profile needs no coarse summary."""
    overview_extent = 1536
    """The longest side of that overview, in pixels."""
    overview_band_bytes = 2**26
    """The amount of the plane that is read for each refinement of the overview."""

    # Exports and batches
    default_output_chunk_bytes = 2**21
    """The target size of an output chunk, if the source has no chunks to follow."""
    default_shard_bytes = 2**25
    """The target size of an automatic Zarr shard, which is held in memory whole."""
    max_pyramid_unit_bytes = 2**25
    """A level of a pyramid is computed from the output if larger blocks of the source would fill its chunks."""
    min_write_bytes = 2**16
    """Shorter contiguous runs of an uncompressed output are not written one by one."""
    tiff_strip_bytes = 2**18
    """The target size of a compressed TIFF strip."""
    max_small_dataset_bytes = 2**18
    """A whole-file export reads a dataset of up to this size at once, and cuts it in memory."""
    max_copied_dataset_bytes = 2**24
    """A whole-file export has libhdf5 copy an uncut dataset of up to this stored size, and streams a larger one."""
    max_copied_heap_values = 64
    """The same limit for variable-length values, as a number of elements, since their size is unknown."""
    max_memory_spool_bytes = 2**25
    """More values of regions that share chunks wait for their export in a temporary file instead of in memory."""
    large_source_bytes = 2**26
    """A larger source of a batch is exported alone, with all cores."""
    max_stacked_variable_bytes = 2**18
    """A larger coordinate or auxiliary variable is dropped from a stack if it differs between the sources."""
    max_default_worker_count = 32
    """Each worker process takes about 60 MB, and more would wait for the disk."""

    # Timeouts
    hang_timeout_seconds = 5.0
    """A process hangs if one thread uses this much CPU time with no heartbeat and no completed I/O."""
    throttle_seconds = 0.15
    """Background work keeps to half of the cores for this long after each request for an image."""
    lock_poll_seconds = 0.05
    """The interval at which an export retries the lock on a shared output."""
    reader_timeout_seconds = 10.0
    """How long an in-place update waits for the readers of a file to close it."""


config = Config()
