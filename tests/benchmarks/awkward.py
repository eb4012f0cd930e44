"""Time reads, loops and exports of unusual shapes, dtypes and chunk shapes against h5py, and check the results."""

import tempfile
from functools import partial
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
from harness import parse_options, print_header, print_row, time_contenders

from slabcut.engine import open_dataset

GZIP, LZ4 = {"compression": "gzip", "compression_opts": 1}, dict(hdf5plugin.LZ4())
FRAMES_SHAPE, RECORD = (
    (100, 500, 500),
    np.dtype([("time", "f8"), ("count", "i2"), ("name", "S6"), ("position", "f4", 3)]),
)
# Case name: (shape, dtype, chunks, filter options).
CASES = {
    "1-D, contiguous": ((2 * 10**7,), "f4", None, {}),
    "1-D, gzip": ((10**7,), "i8", (10**4,), {"shuffle": True, **GZIP}),
    "a table, gzip": ((10**6,), RECORD, (4096,), GZIP),
    "a column a chunk, LZ4": ((10**6, 12), "f4", (10**5, 1), LZ4),
    "a row a chunk, LZF": ((10**5, 64), "f4", (1, 64), {"compression": "lzf"}),
    "a series a chunk, LZ4": ((2000, 100, 100), "u2", (2000, 1, 1), LZ4),
    "h5py's own chunks, gzip": (FRAMES_SHAPE, "u2", True, GZIP),
    "h5py's own chunks, no filter": (FRAMES_SHAPE, "u2", True, {}),
    "8 kB frames, LZ4": ((4000, 64, 64), "u2", (1, 64, 64), LZ4),
    "8 axes, LZ4": ((8,) * 8, "u2", (3,) * 8, LZ4),
    "Blosc2": (FRAMES_SHAPE, "u2", (8, 128, 128), dict(hdf5plugin.Blosc2())),
    "szip": (FRAMES_SHAPE, "u2", (1, 500, 500), {"compression": "szip"}),
    "bzip2": ((12, 500, 500), "u2", (1, 250, 250), dict(hdf5plugin.BZip2())),
    "ZFP": ((50, 500, 500), "f4", (4, 128, 128), dict(hdf5plugin.Zfp(reversible=True))),
    "scale-offset, which libhdf5 decodes": (FRAMES_SHAPE, "u2", (1, 500, 500), {"scaleoffset": 0}),
    "noise, LZ4": (FRAMES_SHAPE, "u2", (1, 500, 500), LZ4),
    "sparse, gzip": ((400, 500, 500), "u2", (4, 20, 20), GZIP),
    "one chunk of 400 MB, gzip": ((800, 500, 500), "u2", (800, 500, 500), {"shuffle": True, **GZIP}),
}
MAX_LOOP_FRAMES = 100


def write_case(path, name, rng):
    shape, dtype, chunks, codec = CASES[name]
    with h5py.File(path, "w") as file:
        data = file.create_dataset("data", shape, dtype, chunks=chunks, **codec)
        if name.startswith("sparse"):
            data[::50, 100:140, 100:140] = 5
        else:
            data[...] = rng.integers(0, 2**16 if name.startswith("noise") else 40, shape, "u2").astype(dtype)


def read_selection(open_source, path, index):
    with open_source(path) as file:
        return file[index].read() if open_source is open_view else file["data"][index]


def read_transposed(open_source, path):
    with open_source(path) as file:
        if open_source is open_view:
            return file.transpose([*range(1, file.ndim), 0]).read()
        return np.ascontiguousarray(np.moveaxis(file["data"][...], 0, -1))


def read_frames(open_source, path):
    with open_source(path) as file:
        data = file if open_source is open_view else file["data"]
        return [np.asarray(data[index]) for index in range(min(len(data), MAX_LOOP_FRAMES))]


def export_selection(codec, open_source, path, index):
    output = path.with_name(f"{open_source.__name__}.h5")
    with open_source(path) as file:
        if open_source is open_view:
            file[index].export(output)
        else:
            values, chunks = file["data"][index], file["data"].chunks
            with h5py.File(output, "w") as out:
                out.create_dataset(
                    "data", data=values, chunks=chunks and tuple(map(min, chunks, values.shape)), **codec
                )
    return output


def open_view(path):
    return open_dataset(path, "data", device="cpu")


def are_equal(*results):
    """Return True if two `results`, each an array or the path of an exported file, have equal values."""
    return np.array_equal(
        *(read_selection(h5py.File, result, ()) if isinstance(result, Path) else result for result in results)
    )


def compare_job(job, directory, round_count):
    """Time `job` and return its table cell: the speedup over h5py.

    If slabcut is slower, the cell ends with "*" for less than 2 ms, and otherwise with slabcut's milliseconds.
    """

    def remove_output(open_source):
        (directory / f"{open_source.__name__}.h5").unlink(missing_ok=True)

    times, _ = time_contenders(
        {open_source: partial(job, open_source) for open_source in (open_view, h5py.File)},
        round_count,
        remove_output,
        are_equal,
    )
    seconds, peer_seconds = times.values()
    suffix = "" if seconds <= peer_seconds else "*" if seconds < peer_seconds + 0.002 else f" ({seconds * 1e3:.0f})"
    return f"{peer_seconds / seconds:.1f}{suffix}"


def main():
    options = parse_options(__doc__, tuple(CASES))
    print_header("data", "whole", "crop", "strided", "frame", "plane across", "transposed", "frame loop", "export")
    for name in options.only:
        shape, _, _, codec = CASES[name]
        crop = tuple(slice(extent // 5, extent - extent // 5) for extent in shape)
        selections = [(slice(None),), crop, (slice(None, None, 3),) * len(shape), shape[0] // 2, (..., shape[-1] // 2)]
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            write_case(path := Path(directory, "in.h5"), name, np.random.default_rng(options.seed))
            jobs = [partial(read_selection, path=path, index=index) for index in selections]
            jobs += [partial(job, path=path) for job in (read_transposed, read_frames)]
            jobs += [partial(export_selection, codec, path=path, index=crop)]
            if name.startswith("one chunk"):
                jobs[-2] = None  # h5py would decode the whole chunk for each frame
            print_row(name, *(compare_job(job, path.parent, options.rounds) if job else "" for job in jobs))


if __name__ == "__main__":
    main()
