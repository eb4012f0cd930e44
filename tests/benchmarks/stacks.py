"""Time stacks against an h5py loop over their parts, both read in Python and exported by a command.

Usage of the peer: stacks.py peer KIND DIRECTORY OUTPUT
"""

import io
import sys
import tempfile
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
from harness import create_cli_runner, create_python_runner, parse_options, print_header, print_row, time_contenders
from workloads import create_smooth_field, iter_shifted_frames

SIDE, PART_COUNT = 1024, 6
SOURCES = {
    "Eiger master": "scan_master.h5",
    "virtual dataset": "virtual.h5::/data",
    "siblings, gzip": "siblings.h5::/gzip/frame_*",
    "siblings, contiguous": "siblings.h5::/contiguous/frame_*",
    "JPEG rows": "episode.h5::/camera",
}


def write_sources(directory, rng, scale):
    import imagecodecs

    part_length = max(1, round(20 * scale))
    frames = iter_shifted_frames(
        rng,
        part_length * PART_COUNT,
        lambda: rng.poisson(0.1 + 9 * create_smooth_field(rng, SIDE, SIDE) ** 3).astype("u2"),
    )
    frames = np.stack(list(frames))
    layout = h5py.VirtualLayout(frames.shape, frames.dtype)
    with h5py.File(directory / "scan_master.h5", "w") as master:
        master.create_group("entry/data").attrs["NX_class"] = "NXdata"
        for index, part in enumerate(np.split(frames, PART_COUNT)):
            name = f"scan_data_{index + 1:06}.h5"
            with h5py.File(directory / name, "w") as file:
                file.create_dataset("entry/data/data", data=part, chunks=(1, SIDE, SIDE), **hdf5plugin.Bitshuffle())
            master[f"entry/data/data_{index + 1:06}"] = h5py.ExternalLink(name, "/entry/data/data")
            layout[index * part_length : (index + 1) * part_length] = h5py.VirtualSource(
                name, "/entry/data/data", part.shape
            )
    with h5py.File(directory / "virtual.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    with h5py.File(directory / "siblings.h5", "w") as file:
        for index, frame in enumerate(frames):
            file.create_dataset(f"gzip/frame_{index:04}", data=frame, compression="gzip", shuffle=True)
            file[f"contiguous/frame_{index:04}"] = frame
    scenes = iter_shifted_frames(
        rng,
        len(frames) * 3,
        lambda: (255 * np.dstack([create_smooth_field(rng, 480, 640) for _ in "rgb"])).astype("u1"),
    )
    rows = [np.frombuffer(imagecodecs.jpeg_encode(scene, 80), "u1") for scene in scenes]
    with h5py.File(directory / "episode.h5", "w") as file:
        file["camera"] = [np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows]


def read_with_h5py(kind, directory):
    name, _, dataset_path = SOURCES[kind].partition("::")
    with h5py.File(Path(directory, name)) as file:
        if kind == "virtual dataset":
            return file[dataset_path][()]
        if kind == "JPEG rows":
            from PIL import Image

            return np.stack([Image.open(io.BytesIO(row)) for row in file[dataset_path][()]])
        parts = list(file[dataset_path.rpartition("/")[0] or "/entry/data"].values())
        out = np.empty((len(parts), *parts[0].shape), parts[0].dtype)
        for part, destination in zip(parts, out, strict=True):
            part.read_direct(destination)
        return out.reshape(-1, SIDE, SIDE)


def time_source(kind, directory, round_count):
    """Yield the table cells for the source `kind`: milliseconds and speedup, for a read and for an export."""
    from slabcut.engine import open_dataset

    source, is_jpeg = f"{directory}/{SOURCES[kind]}", kind == "JPEG rows"

    def run_slabcut():
        with open_dataset(source) as view:
            return (view.inflate(algorithm="jpeg") if is_jpeg else view).read()

    outputs = {contender: directory / f"{contender}.npy" for contender in ("slabcut", "peer")}
    reads = time_contenders(
        {"slabcut": run_slabcut, "peer": lambda: read_with_h5py(kind, directory)}, round_count, check=np.array_equal
    )[0]
    commands = {
        "slabcut": create_cli_runner("export", source, "-o", outputs["slabcut"], *["--algorithm", "jpeg"] * is_jpeg),
        "peer": create_python_runner(__file__, "peer", kind, directory, outputs["peer"]),
    }
    exports = time_contenders(
        commands, round_count, set_up=lambda contender: outputs[contender].unlink(missing_ok=True)
    )[0]
    assert np.array_equal(*map(np.load, outputs.values())), f"{kind}: the exports differ"
    for times in (reads, exports):
        yield from (f"{times['slabcut'] * 1e3:.0f}", f"{times['peer'] / times['slabcut']:.2f}")


def main():
    options = parse_options(__doc__)
    print_header("stack", "read, ms", "times h5py", "command to .npy, ms", "times h5py")
    with tempfile.TemporaryDirectory() as name:
        write_sources(Path(name), np.random.default_rng(options.seed), options.scale)
        for kind in SOURCES:
            print_row(kind, *time_source(kind, Path(name), options.rounds))


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        np.save(sys.argv[4], read_with_h5py(*sys.argv[2:4]))
    else:
        main()
