"""The jobs of `features.py`, each as a slabcut recipe and as the scripts that an expert would write instead.

Usage: feature_peers.py JOB CONTENDER SOURCE OUTPUT, which prints the seconds that the job takes after its imports.
"""

import contextlib
import importlib
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import h5py
import hdf5plugin  # noqa: F401 - registers the filters
import numpy as np

HIT_THRESHOLD = 50
RESIZED_SIDE, FRAMES_PER_BIN, LEVEL_COUNT = 224, 10, 3
SLAB_BYTES = 2**26


def choose_frames(shape):
    """Return a random tenth of the frames of `shape`, in ascending order."""
    return np.sort(np.random.default_rng(shape).choice(shape[0], shape[0] // 10, replace=False))


def get_resized_side(shape):
    """Return a side to which the frames of `shape` shrink, since OpenCV enlarges by another rule."""
    return min(RESIZED_SIDE, min(shape[1:]) * 2 // 5)


def create_box(shape, start, stop):
    """Return the slices from the fraction `start` to the fraction `stop` of both image axes of `shape`."""
    return tuple(slice(int(extent * start), int(extent * stop)) for extent in shape[1:])


def create_regions(shape):
    """Return the slices of three overlapping regions in the frames of `shape`, by name."""
    return {f"r{index}": create_box(shape, start, start + 0.25) for index, start in enumerate((0.2, 0.35, 0.5))}


def apply_regions(view):
    boxes = create_regions(view.shape).items()
    return view.regions({name: f":, {y.start}:{y.stop}, {x.start}:{x.stop}" for name, (y, x) in boxes})


def crop_center(view):
    return view[:, *create_box(view.shape, 0.25, 0.75)]


@contextlib.contextmanager
def open_npy(path, dtype):
    """Yield a function that appends frames of `dtype` to the .npy file `path`, whose header is written last."""
    shapes = []

    def append_frames(frames):
        shapes.append(frames.shape)
        file.write(np.ascontiguousarray(frames, dtype))

    with open(path, "wb") as file:
        file.seek(128)  # the size of the header for three axes
        yield append_frames
        file.seek(0)
        shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})


def save_slabs(output, slabs):
    """Concatenate the arrays of the iterator `slabs` in the .npy file `output`."""
    first_slab = next(slabs)
    with open_npy(output, first_slab.dtype) as append_frames:
        append_frames(first_slab)
        for slab in slabs:
            append_frames(slab)


def iter_slabs(data, box=(), depth=None):
    """Yield the image region `box` of the h5py dataset `data`, `depth` frames (default: one chunk) at a time."""
    depth = depth or data.chunks[0]
    return (data[start : start + depth, *box] for start in range(0, len(data), depth))


def iter_frames(data):
    return (frame for slab in iter_slabs(data) for frame in slab)


def get_mean_dtype(data):
    return np.promote_types(data.dtype, "f4").newbyteorder("=")


def export_list(data, output):
    frames = choose_frames(data.shape)
    groups = np.split(frames, np.flatnonzero(np.diff(frames // data.chunks[0])) + 1)
    save_slabs(output, (data[group[0] : group[-1] + 1][group - group[0]] for group in groups))


def export_hits(data, output):
    save_slabs(output, (frame[None] for frame in iter_frames(data) if frame.mean(dtype="f8") > HIT_THRESHOLD))


def bin_frame(frame):
    rows = frame[: len(frame) // 2 * 2, : frame.shape[1] // 2 * 2]
    rows = np.add(rows[::2], rows[1::2], dtype=get_mean_dtype(frame))
    return (rows[:, ::2] + rows[:, 1::2]) * 0.25


def export_binned_pixels(data, output):
    save_slabs(output, (bin_frame(frame)[None] for frame in iter_frames(data)))


def export_binned_frames(data, output):
    dtype = {"f": "f8", "i": "i8", "u": "u8" if data.dtype.itemsize > 2 else "u4"}[data.dtype.kind]
    slabs = iter_slabs(data, depth=np.lcm(FRAMES_PER_BIN, data.chunks[0]))
    bins = (slab[: len(slab) // FRAMES_PER_BIN * FRAMES_PER_BIN] for slab in slabs)
    save_slabs(output, (slab.reshape(-1, FRAMES_PER_BIN, *data.shape[1:]).sum(1, dtype) for slab in bins))


def export_resized(data, output):
    import cv2

    def resize_frame(frame):
        has_32_bit_integers = frame.dtype.kind != "f" and frame.itemsize > 2  # which OpenCV cannot resize
        values = frame.astype("f8") if has_32_bit_integers else frame
        result = cv2.resize(values, [get_resized_side(data.shape)] * 2, interpolation=cv2.INTER_AREA)
        return (np.rint(result).astype(frame.dtype) if has_32_bit_integers else result)[None]

    save_slabs(output, map(resize_frame, iter_frames(data)))


def export_projection(method, data, output):
    total = np.zeros(data.shape[1:], data.dtype.newbyteorder("=") if method == "max" else "f8")
    squares = np.zeros_like(total)
    for frame in iter_frames(data):
        (np.maximum if method == "max" else np.add)(total, frame, out=total)
        if method == "std":
            squares += np.square(frame, dtype="f8")
    if method != "max":
        total /= len(data)
    np.save(output, np.sqrt(squares / len(data) - total**2) if method == "std" else total)


def export_projection_with_dask(method, data, output):
    import dask.array as da

    array = da.from_array(data, chunks=(data.chunks[0] * -(-8 // data.chunks[0]), -1, -1))
    np.save(output, (array.max(0) if method == "max" else getattr(array, method)(0, "f8")).compute())


def export_masked_means(data, output):
    masked_indices = np.flatnonzero(data.file["mask"][()])
    sums = [frame.sum(dtype="f8") - frame.take(masked_indices).sum(dtype="f8") for frame in iter_frames(data)]
    np.save(output, np.array(sums) / (data.file["mask"].size - len(masked_indices)))


def export_regions(data, output):
    bounds = create_box(data.shape, 0.2, 0.75)
    with contextlib.ExitStack() as stack:
        writers = [
            (stack.enter_context(open_npy(output.format(region=name), data.dtype)), box)
            for name, box in create_regions(data.shape).items()
        ]
        for slab in iter_slabs(data, bounds):
            for append_frames, (y, x) in writers:
                top, left = bounds[0].start, bounds[1].start
                append_frames(slab[:, y.start - top : y.stop - top, x.start - left : x.stop - left])


def open_tensorstore(path, **options):
    import tensorstore

    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": path}, "context": {"file_io_sync": False}}
    return tensorstore.open(spec | options).result()


def export_zarr(data, output):
    metadata = {
        "shape": data.shape,
        "data_type": data.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": data.chunks}},
        "codecs": [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}],
    }
    array, depth, pending = open_tensorstore(f"{output}/data", metadata=metadata, create=True), get_depth(data), None
    for start, slab in zip(range(0, len(data), depth), iter_slabs(data, depth=depth), strict=True):
        if pending:  # the slab was read while the previous one was compressed
            pending.result()
        pending = array[start : start + len(slab)].write(slab.astype(data.dtype.name, copy=False))
    pending.result()


def export_pyramid(data, output):
    import dask.array as da
    import ngff_zarr

    array = da.from_array(data, chunks=128).astype(data.dtype.name)
    factors = [{"z": 1, "y": 2**level, "x": 2**level} for level in range(1, LEVEL_COUNT)]
    multiscales = ngff_zarr.to_multiscales(
        ngff_zarr.to_ngff_image(array, dims=list("zyx")), factors, ngff_zarr.Methods.ITKWASM_BIN_SHRINK, cache=False
    )
    ngff_zarr.to_ngff_zarr(output, multiscales, version="0.5")


def get_depth(array, chunk_depth=None):
    """Return the number of frames of `array` in about `SLAB_BYTES`, in whole chunks of `chunk_depth` frames."""
    chunk_depth = chunk_depth or array.chunks[0]
    return chunk_depth * max(1, SLAB_BYTES // (chunk_depth * array.shape[1] * array.shape[2] * array.dtype.itemsize))


def crop_zarr(source, output):
    array = open_tensorstore(f"{source}/data")
    frames = np.broadcast_to(np.zeros((), array.dtype.numpy_dtype), array.shape)
    depth, box = get_depth(frames, array.chunk_layout.read_chunk.shape[0]), create_box(array.shape, 0.25, 0.75)
    slabs = (array[start : min(start + depth, len(frames)), *box] for start in range(0, len(frames), depth))
    save_slabs(output, (slab.read().result() for slab in slabs))


def crop_tiff(source, output):
    import tifffile

    with tifffile.TiffFile(source) as file:
        series = file.series[0]
        depth, box = get_depth(series, 1), create_box(series.shape, 0.25, 0.75)
        keys = (range(series.shape[0])[start : start + depth] for start in range(0, series.shape[0], depth))
        slabs = (file.asarray(key, maxworkers=os.cpu_count()).reshape(-1, *series.shape[1:]) for key in keys)
        save_slabs(output, (slab[:, *box] for slab in slabs))


def crop_npy(source, output):
    array = np.load(source, mmap_mode="r")
    save_slabs(output, (frame[None, *create_box(array.shape, 0.25, 0.75)] for frame in array))


class Job(NamedTuple):
    """One job. `apply_recipe` maps a view to the result, and `peers` maps a name in `PEER_MODULES` to a function.

    That function takes the h5py dataset, or the path of a source of another format, and the output path.
    """

    apply_recipe: Callable
    peers: dict[str, Callable]
    output_name: str = "out.npy"
    source_suffix: str = ".h5"


def create_projection_job(method):
    peers = {"h5py": partial(export_projection, method), "Dask": partial(export_projection_with_dask, method)}
    return Job(lambda view: view.reduce(method, 0), peers)


PEER_MODULES = {
    "slabcut": "slabcut.engine.api",
    "h5py": "h5py",
    "NumPy": "numpy",
    "Dask": "dask.array",
    "OpenCV": "cv2",
    "tensorstore": "tensorstore",
    "tifffile": "tifffile",
    "ngff-zarr": "ngff_zarr",
}
JOBS = {
    "list": Job(lambda view: view[choose_frames(view.shape)], {"h5py": export_list}),
    "filter": Job(lambda view: view.filter(f"mean > {HIT_THRESHOLD}"), {"h5py": export_hits}),
    "bin-pixels": Job(lambda view: view.bin(2, axes=[1, 2]), {"h5py": export_binned_pixels}),
    "bin-frames": Job(lambda view: view.bin(FRAMES_PER_BIN, axes=[0], method="sum"), {"h5py": export_binned_frames}),
    "resize": Job(lambda view: view.resize(get_resized_side(view.shape), axes=[1, 2]), {"OpenCV": export_resized}),
    **{method: create_projection_job(method) for method in ("max", "mean", "std")},
    "mask": Job(lambda view: view.mask("/mask").reduce("mean", [1, 2]), {"h5py": export_masked_means}),
    "regions": Job(apply_regions, {"h5py": export_regions}, "{region}.npy"),
    "from-zarr": Job(crop_center, {"tensorstore": crop_zarr}, source_suffix=".zarr"),
    "from-tiff": Job(crop_center, {"tifffile": crop_tiff}, source_suffix=".tif"),
    "from-npy": Job(crop_center, {"NumPy": crop_npy}, source_suffix=".npy"),
    "to-zarr": Job(lambda view: view.with_layout("ZYX"), {"tensorstore": export_zarr}, "out.zarr"),
    "pyramid": Job(lambda view: view.with_layout("ZYX"), {"ngff-zarr": export_pyramid}, "out.ome.zarr"),
}


def run_job(job_name, contender, source, output):
    """Write the result of the job `job_name` on the file `source` to `output`, with `contender`."""
    job = JOBS[job_name]
    if contender == "slabcut":
        from slabcut.engine import open_dataset

        with open_dataset(source, "/data" if job.source_suffix == ".h5" else None, device="cpu") as view:
            job.apply_recipe(view).export(output, pyramid=LEVEL_COUNT if job_name == "pyramid" else None)
    elif job.source_suffix == ".h5":
        with h5py.File(source) as file:
            job.peers[contender](file["data"], output)
    else:
        job.peers[contender](source, output)


if __name__ == "__main__":
    importlib.import_module(PEER_MODULES[sys.argv[2]])
    if sys.argv[2] == "slabcut" and any(path.endswith(".zarr") for path in sys.argv[3:]):
        importlib.import_module("zarr")
    start_time = time.perf_counter()
    run_job(*sys.argv[1:])
    print(time.perf_counter() - start_time)
