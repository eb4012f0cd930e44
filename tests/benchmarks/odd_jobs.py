"""Time jobs that read a small part of a large source, or many small parts, against a custom h5py script.

Each `prepare_*` function writes its input, and returns a slabcut function and a peer function to time.
"""

import tempfile
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
from harness import parse_options, print_header, print_row, time_contenders

from slabcut.engine import open_dataset


def prepare_frame_loop(directory, rng, name, mode="r", **flags):
    values, layout = rng.integers(0, 9, (640, 128, 128), "u2"), h5py.VirtualLayout((640, 128, 128), "u2")
    with h5py.File(directory / "in.h5", "w", libver="latest") as file:
        layout[:] = h5py.VirtualSource(file.create_dataset("data", data=values, chunks=(32, 128, 128), compression=4))
        file.create_virtual_dataset("virtual", layout)

    def read_frames(wrap_dataset):
        with h5py.File(directory / "in.h5", mode, **flags) as file:
            return np.stack([np.asarray(frame) for frame in wrap_dataset(file[name])])

    return lambda: read_frames(open_dataset), lambda: read_frames(iter)


def prepare_date_selection(directory, rng):
    with h5py.File(directory / "in.h5", "w") as file:
        time = file.create_dataset("time", data=np.arange(2e6), chunks=(10**5,), compression="gzip")
        time.make_scale("time")
        time.attrs["units"] = "seconds since 2000-01-01"
        file.create_dataset("data", data=rng.random(len(time)), chunks=(10**4,)).dims[0].attach_scale(time)

    def run_slabcut():
        with open_dataset(directory / "in.h5", "data") as view:
            return [view.select(f"time.value=2000-01-{day:02}:2000-01-{day:02}").read() for day in range(1, 11)]

    def run_peer():
        with h5py.File(directory / "in.h5") as file:
            edges = file["time"][:].searchsorted(np.arange(11) * 86400)
            return [file["data"][edges[day] : edges[day + 1]] for day in range(10)]

    return run_slabcut, run_peer


def prepare_sibling_stack(directory, rng):
    with h5py.File(directory / "in.h5", "w") as file:
        for index in range(400):
            file.create_dataset(f"{index}", data=rng.integers(0, 30, (8, 64, 64), "u2"), compression="gzip")

    def run_slabcut():
        with open_dataset(directory / "in.h5", "*") as view:
            return view.read()

    def run_peer():
        with h5py.File(directory / "in.h5") as file:
            return np.stack([file[f"{index}"][:] for index in range(400)])

    return run_slabcut, run_peer


def prepare_master_export(directory, rng):
    with h5py.File(directory / "master.h5", "w") as file:
        group = file.create_group("entry/data")
        group.attrs["NX_class"], file["entry/instrument/detector/detectorSpecific/nimages"] = "NXdata", 5000
        for index in range(1, 1001):
            with h5py.File(directory / f"{index}.h5", "w") as part:
                values = rng.integers(0, 4, (5, 64, 64), "u4")
                data = part.create_dataset("data", data=values, chunks=(1, 64, 64), **hdf5plugin.Bitshuffle())
                data.attrs.update(image_nr_low=5 * index - 4, image_nr_high=5 * index)
            group[f"data_{index:06}"] = h5py.ExternalLink(f"{index}.h5", "data")

    def run_slabcut():
        with open_dataset(directory / "master.h5") as view:
            view[:5].export(directory / "out.npy")
        return np.load(directory / "out.npy")

    def run_peer():
        with h5py.File(directory / "master.h5") as file:
            np.save(directory / "out.npy", file["entry/data/data_000001"][:])
        return np.load(directory / "out.npy")

    return run_slabcut, run_peer


def prepare_sparse_export(directory, rng):
    settings = {"shape": (256, 2048, 2048), "dtype": "u2", "chunks": (64, 64, 64), "compression": "gzip"}
    with h5py.File(directory / "in.h5", "w") as file:
        file.create_dataset("data", **settings)[:64, :256, :256] = rng.integers(0, 99, (64, 256, 256), "u2")

    def read_output_corner():
        with h5py.File(directory / "out.h5") as file:
            return file["data"][:65, :257, :257]

    def run_slabcut():
        with open_dataset(directory / "in.h5") as view:
            view.export(directory / "out.h5")
        return read_output_corner()

    def run_peer():
        with h5py.File(directory / "in.h5") as file, h5py.File(directory / "out.h5", "w") as out:
            source, copy = file["data"], out.create_dataset("data", **settings)
            for index in range(source.id.get_num_chunks()):
                slices = tuple(slice(offset, offset + 64) for offset in source.id.get_chunk_info(index).chunk_offset)
                copy[slices] = source[slices]
        return read_output_corner()

    return run_slabcut, run_peer


CASES = {
    "a frame loop over gzip chunks 32 deep": lambda *args: prepare_frame_loop(*args, "data"),
    "the same through a virtual dataset": lambda *args: prepare_frame_loop(*args, "virtual"),
    "the same in a file that is open for writing": lambda *args: prepare_frame_loop(*args, "data", "r+"),
    "the same in a file that is followed": lambda *args: prepare_frame_loop(*args, "data", swmr=True),
    "10 days by date, of 2 million times": prepare_date_selection,
    "400 gzip siblings of 66 kB": prepare_sibling_stack,
    "export 5 frames of a master with 1,000 files": prepare_master_export,
    "export 2 GB of which 16 chunks are written": prepare_sparse_export,
}


def compare_case(name, directory, options):
    def remove_outputs(_):
        for output in directory.glob("out.*"):
            output.unlink()

    run_slabcut, run_peer = CASES[name](directory, np.random.default_rng(options.seed))
    seconds, peer_seconds = time_contenders(
        {"slabcut": run_slabcut, "h5py": run_peer}, options.rounds, remove_outputs, np.array_equal
    )[0].values()
    print_row(name, f"{seconds * 1e3:.0f}", f"{peer_seconds * 1e3:.0f}", f"{peer_seconds / seconds:.2f}")


def main():
    options = parse_options(__doc__, tuple(CASES))
    print_header("job", "slabcut, ms", "h5py, ms", "times h5py")
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            compare_case(name, Path(directory), options)


if __name__ == "__main__":
    main()
