"""Time reads of virtual datasets with many mappings or with strided mappings against h5py."""

import tempfile
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
from harness import parse_options, print_header, print_row, time_contenders

from slabcut.engine import open_dataset

# Case name: (frame count, frame side, interleaved file count, one mapping per frame, filter options).
CASES = {
    "4 gzip files, strided": (2000, 256, 4, False, {"compression": "gzip"}),
    "4 gzip files, a mapping a frame": (2000, 256, 4, True, {"compression": "gzip"}),
    "4 LZ4 files, a mapping a frame": (10_000, 128, 4, True, dict(hdf5plugin.LZ4())),
    "4 contiguous files, a mapping a frame": (10_000, 16, 4, True, {}),
    "a contiguous file a frame": (500, 64, 500, False, {}),
}


def write_case(directory, name, rng):
    frame_count, side, file_count, has_mapping_per_frame, codec = CASES[name]
    layout, shape = h5py.VirtualLayout((frame_count, side, side), "u2"), (frame_count // file_count, side, side)
    for file_index in range(file_count):
        with h5py.File(directory / f"{file_index}.h5", "w") as file:
            chunks = (1, side, side) if codec else None
            file.create_dataset("data", data=rng.integers(0, 4, shape, "u2"), chunks=chunks, **codec)
        source = h5py.VirtualSource(f"{file_index}.h5", "data", shape)
        if has_mapping_per_frame:
            for frame_index in range(shape[0]):
                layout[file_index + frame_index * file_count] = source[frame_index]
        else:
            layout[file_index::file_count] = source
    with h5py.File(directory / "virtual.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    return directory / "virtual.h5"


def compare_read(path, index, round_count):
    def run_slabcut():
        with open_dataset(path, "data", device="cpu") as view:
            return view[index].read()

    def run_peer():
        with h5py.File(path) as file:
            return file["data"][index]

    seconds, peer_seconds = time_contenders(
        {"slabcut": run_slabcut, "h5py": run_peer}, round_count, check=np.array_equal
    )[0].values()
    return f"{peer_seconds / seconds:.2f} ({seconds * 1e3:.0f})"


def main():
    options = parse_options(__doc__, tuple(CASES))
    print_header("sources", "whole: times h5py (ms)", "crop", "one frame")
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            path = write_case(Path(directory), name, np.random.default_rng(options.seed))
            print_row(
                name, *(compare_read(path, index, options.rounds) for index in (np.s_[:], np.s_[:, 4:12, 4:12], 5))
            )


if __name__ == "__main__":
    main()
