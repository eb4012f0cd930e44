"""Time the window against silx view: frame steps, event loop stalls, launch, exports and a batch.

This needs a display. Install silx in a separate environment:

pip install silx matplotlib qtawesome PySide6-Essentials
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import batch
import h5py
import numpy as np
from format_peers import FORMATS
from harness import create_python_runner, print_header, print_row, time_contenders
from workloads import create_smooth_field, iter_shifted_frames

from slabcut.engine import from_array

SCRIPT_DIRECTORY = Path(__file__).parent
FRAME_COUNT, SIDE = 96, 2048
KEY_REPEAT_SECONDS = 1 / 30
MEMBER_COUNT, EPISODE_COUNT = 20_000, 300
OTHER_FORMATS = {kind: (FORMATS[kind][0], *FORMATS[kind][2:]) for kind in ("NumPy", "Zarr", "TIFF")}


def write_stacks(directory, seed):
    rng = np.random.default_rng(seed)
    frames = iter_shifted_frames(
        rng, FRAME_COUNT, lambda: (100 + rng.poisson(5 + 600 * create_smooth_field(rng, SIDE, SIDE) ** 3)).astype("u2")
    )
    stack = from_array(np.stack(list(frames)))
    paths = {"one frame a chunk": directory / "flat.h5", "chunks 16 frames deep": directory / "deep.h5"}
    for path, chunks in zip(paths.values(), [(1, SIDE, SIDE), (16, 256, 256)], strict=True):
        stack.export(path, compression="gzip", chunks=chunks)
    return paths


def run_driver(python, driver, *arguments):
    """Run the script `driver` with the interpreter `python`.

    Return its measurements, with the seconds to the first image as "launch".
    """
    start_time = time.time()
    arguments = [python, SCRIPT_DIRECTORY / driver, *map(str, arguments)]
    process = subprocess.run(arguments, stdout=subprocess.PIPE, check=True, timeout=120)
    measurements = json.loads(process.stdout.splitlines()[-1])
    return measurements | {"launch": measurements["first_image"] - start_time}


def measure_import_seconds():
    code = "import time, h5py, PySide6.QtWidgets, pyqtgraph; print(time.time())"
    start_time = time.time()
    return float(subprocess.check_output([sys.executable, "-c", code])) - start_time


def print_comparison(job, seconds, peer_seconds, peer):
    print_row(
        job,
        f"{seconds * 1e3:.1f}",
        *((f"{peer_seconds * 1e3:.1f}", peer, f"{peer_seconds / seconds:.1f}") if peer_seconds else ("", "", "")),
    )


def time_launches(directory, stack_path, silx_python):
    with h5py.File(directory / "tree.h5", "w") as file, h5py.File(stack_path) as stack:
        file["data"] = stack["data"][:2, :64, :64]
        for index in range(MEMBER_COUNT):
            file[f"point_{index}"] = np.arange(4)
    with h5py.File(directory / "tiny.h5", "w") as file:
        file["data"] = np.arange(2 * 64 * 64, dtype="u2").reshape(2, 64, 64)
    print_comparison(
        "launch to first image",
        measure_launch_seconds(stack_path),
        min(measure_import_seconds() for _ in range(7)),
        "the bare imports",
    )
    for name, path in {
        "the stack": stack_path,
        "a tiny file": "tiny.h5",
        f"{MEMBER_COUNT:,} datasets": "tree.h5",
    }.items():
        peer_seconds = silx_python and min(
            run_driver(silx_python, "drive_silx.py", directory / path, 0, 0)["launch"] for _ in range(3)
        )
        print_comparison(
            f"launch to first image, {name}",
            measure_launch_seconds(f"{directory / path}::/data"),
            peer_seconds,
            "silx view",
        )


def measure_launch_seconds(source):
    return min(run_driver(sys.executable, "drive_slabcut.py", source, 0, 0)["launch"] for _ in range(5))


def time_steps(name, path, silx_python):
    with h5py.File(path) as file:
        expected = zlib.crc32(file["data"][FRAME_COUNT - 1])
    for step_mode, interval_seconds in (("30 keys a second", KEY_REPEAT_SECONDS), ("no pause", 0)):
        measurements = run_driver(sys.executable, "drive_slabcut.py", path, FRAME_COUNT - 1, interval_seconds)
        peer_measurements = (
            run_driver(silx_python, "drive_silx.py", path, FRAME_COUNT - 1, interval_seconds)
            if silx_python
            else {"step": 0, "checksum": expected}
        )
        assert measurements["checksum"] == peer_measurements["checksum"] == expected, "the last frames differ"
        print_comparison(
            f"mean frame step, {name}, {step_mode}", measurements["step"], peer_measurements["step"], "silx view"
        )
        if interval_seconds:
            print_comparison(
                f"longest stall, {name}", measurements["stall"], peer_measurements.get("stall"), "silx view"
            )


def time_exports(directory, stack_path):
    measurements = run_driver(
        sys.executable, "drive_slabcut.py", stack_path, FRAME_COUNT - 1, KEY_REPEAT_SECONDS, directory / "busy.h5"
    )
    print_comparison("mean frame step during an export", measurements["step"], 0, "")
    print_comparison("longest stall during an export", measurements["stall"], 0, "")
    for kind, (suffix, write, read) in {"HDF5": (".h5", write_hdf5, read_hdf5), **OTHER_FORMATS}.items():
        outputs = [directory / f"{contender}{suffix}" for contender in ("slabcut", "peer")]
        measurements = run_driver(sys.executable, "drive_slabcut.py", stack_path, 0, 0, outputs[0])
        start_time = time.perf_counter()
        with h5py.File(stack_path) as file:
            write(file["data"][:, 512:1536, 512:1536], outputs[1], (1, 1024, 1024))
        seconds = time.perf_counter() - start_time
        assert np.array_equal(*map(read, outputs)), f"the {kind} files differ"
        print_comparison(
            f"export a 1024 x 1024 crop to {kind}", measurements["export"], seconds, "h5py and its library"
        )


def write_hdf5(values, output, chunks):
    with h5py.File(output, "w") as file:
        file.create_dataset("data", data=values, chunks=chunks, compression="gzip", shuffle=True)


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["data"][()]


def time_batch(directory, seed):
    sources, output_directory, peer_directory = directory / "episodes", directory / "cuts", directory / "peer"
    batch.write_episodes(sources, EPISODE_COUNT, (50, 84, 84), "gzip", seed)
    measurements = run_driver(
        sys.executable, "drive_slabcut.py", sources / "ep_0.h5", 0, 0, output_directory / "{stem}.h5"
    )
    loop = create_python_runner(
        "-c", batch.H5PY_LOOP.format(codec=batch.CODECS["gzip"]), "a file each", sources, peer_directory, EPISODE_COUNT
    )
    seconds = time_contenders({"loop": loop}, 1)[0]["loop"]
    batch.assert_outputs_equal(output_directory, peer_directory)
    print_comparison(f"crop {EPISODE_COUNT} episodes", measurements["export"], seconds, "h5py loop")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--silx-python", help="a Python that has silx")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_CONFIG_HOME"] = name  # do not modify the user's settings
        directory = Path(name)
        paths = write_stacks(directory, options.seed)
        stack_path = next(iter(paths.values()))
        print_header("job", "slabcut, ms", "peer, ms", "peer", "times faster")
        time_launches(directory, stack_path, options.silx_python)
        for kind, path in paths.items():
            time_steps(kind, path, options.silx_python)
        time_exports(directory, stack_path)
        time_batch(directory, options.seed)


if __name__ == "__main__":
    main()
