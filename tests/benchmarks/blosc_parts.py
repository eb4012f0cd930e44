"""Time reads of Blosc and Blosc2 chunks against h5py, and against b2h5py, which also decodes individual blocks."""

import tempfile
from functools import partial
from pathlib import Path

import b2h5py
import h5py
import hdf5plugin
import numpy as np
from harness import parse_options, print_header, print_row, time_contenders
from jobs import get_selections

from slabcut.engine import open_dataset

FRAMES_SHAPE, CUBE_SHAPE = (32, 2048, 2048), (256, 512, 512)
CASES = {
    "Blosc2, LZ4, 8 MB frames": (
        FRAMES_SHAPE,
        (1, 2048, 2048),
        hdf5plugin.Blosc2("lz4", 5, hdf5plugin.Blosc2.BITSHUFFLE),
    ),
    "Blosc2, Zstandard, 8 MB boxes": (CUBE_SHAPE, (64, 256, 256), hdf5plugin.Blosc2("zstd", 1)),
    "Blosc2, Zstandard, 33 kB tiles": (CUBE_SHAPE, (1, 128, 128), hdf5plugin.Blosc2("zstd", 1)),
    "Blosc, LZ4, 8 MB frames": (FRAMES_SHAPE, (1, 2048, 2048), hdf5plugin.Blosc("lz4", 5, hdf5plugin.Blosc.BITSHUFFLE)),
}


def compare_read(path, index, round_count, is_blosc2):
    """Time reading `index`, and return the table cell: the speedup over each peer, then slabcut's milliseconds."""

    def run_slabcut():
        with open_dataset(path, "data", device="cpu") as view:
            return view[index].read()

    def run_peer(wrap):
        with h5py.File(path) as file:
            return wrap(file["data"])[index]

    contenders = {"slabcut": run_slabcut, "h5py": partial(run_peer, lambda dataset: dataset)}
    contenders |= {"b2h5py": partial(run_peer, b2h5py.B2Dataset)} if is_blosc2 else {}
    seconds, *peer_times = time_contenders(contenders, round_count, check=np.array_equal)[0].values()
    return " / ".join(f"{peer_seconds / seconds:.1f}" for peer_seconds in peer_times) + f" ({seconds * 1e3:.0f})"


def main():
    options = parse_options(__doc__, tuple(CASES))
    print_header("data: times h5py / b2h5py (ms)", *get_selections("", CUBE_SHAPE))
    for name in options.only:
        shape, chunks, codec = CASES[name]
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            with h5py.File(path := Path(directory, "in.h5"), "w") as file:
                values = np.random.default_rng(options.seed).poisson(3, shape).astype("u2")
                file.create_dataset("data", data=values, chunks=chunks, **codec)
            selections = get_selections("", shape).values()
            print_row(
                name, *(compare_read(path, index, options.rounds, name.startswith("Blosc2")) for index in selections)
            )


if __name__ == "__main__":
    main()
