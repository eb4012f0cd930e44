"""Time reads at random indices of an open dataset, as a data loader does, against h5py with its chunk cache."""

import tempfile
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
from harness import parse_options, print_header, print_row, time_contenders

from slabcut.engine import open_dataset

SMALL_SHAPE, LARGE_SHAPE, GZIP = (3000, 84, 84, 3), (300, 480, 640, 3), {"compression": "gzip"}
CASES = {
    "14 numbers, contiguous": ((3000, 14), None, {}),
    "21 kB frames, contiguous": (SMALL_SHAPE, None, {}),
    "21 kB frames, LZ4": (SMALL_SHAPE, 1, dict(hdf5plugin.LZ4())),
    "21 kB frames, bitshuffle + LZ4": (SMALL_SHAPE, 1, dict(hdf5plugin.Bitshuffle())),
    "21 kB frames, gzip": (SMALL_SHAPE, 1, GZIP),
    "the same, chunks 16 deep": (SMALL_SHAPE, 16, GZIP),
    "0.9 MB frames, LZ4": (LARGE_SHAPE, 1, dict(hdf5plugin.LZ4())),
    "0.9 MB frames, gzip": (LARGE_SHAPE, 1, GZIP),
}
CLIP_LENGTH = 16
JOBS = {
    "a frame": (lambda view, i: view[i].read(), lambda data, i: data[i]),
    "as float32": (lambda view, i: view[i].astype("f4").read(), lambda data, i: data[i].astype("f4")),
    f"{CLIP_LENGTH} frames": (
        lambda view, i: view[i : i + CLIP_LENGTH].read(),
        lambda data, i: data[i : i + CLIP_LENGTH],
    ),
}


def write_case(path, name, rng):
    shape, depth, codec = CASES[name]
    values = rng.integers(0, 3, shape, "u1") + np.arange(shape[1], dtype="u1").reshape(-1, *[1] * (len(shape) - 2))
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=values, chunks=depth and (depth, *shape[1:]), **codec)


def measure_microseconds(path, read_view, read_dataset, round_count, seed):
    """Return the microseconds per call of `read_view` and of `read_dataset`.

    Each round draws new indices, because the caches would otherwise contain all of them.
    """
    with open_dataset(path, "data", device="cpu") as view, h5py.File(path) as file:
        read_count = len(view) // 10

        def create_read_loop(read, data):
            rng = np.random.default_rng(seed)
            return lambda: sum(
                int(read(data, i).flat[-1]) for i in rng.integers(0, len(view) - CLIP_LENGTH, read_count).tolist()
            )

        assert np.array_equal(read_view(view, 7), read_dataset(file["data"], 7))
        times, _ = time_contenders(
            {"slabcut": create_read_loop(read_view, view), "h5py": create_read_loop(read_dataset, file["data"])},
            round_count,
            check=int.__eq__,
        )
    return [seconds / read_count * 1e6 for seconds in times.values()]


def main():
    options = parse_options(__doc__, tuple(CASES))
    print_header("data", *(f"{job}: slabcut / h5py, µs" for job in JOBS))
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            write_case(path := Path(directory, "in.h5"), name, np.random.default_rng(options.seed))
            times = (measure_microseconds(path, *job, options.rounds, options.seed) for job in JOBS.values())
            print_row(name, *(f"{slabcut_time:,.0f} / {peer_time:,.0f}" for slabcut_time, peer_time in times))


if __name__ == "__main__":
    main()
