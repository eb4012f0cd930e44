"""Time reading a random 5% of the frames as an index list, against a range of as many frames and against h5py.

Where a chunk spans several frames, the list decodes more chunks than the range, so the time to read as many chunks as
the list touches is given too. `--repeat N` also exports a list from a virtual dataset of N copies of each workload,
and reports the peak memory.
"""

import os
import subprocess
import sys
import time

import h5py
import hdf5plugin  # noqa: F401 - registers the filters
import numpy as np
from harness import iter_workloads, open_workload, parse_options, print_header, print_row, time_contenders

FRAME_FRACTION = 0.05


def choose_frames(frame_count, seed):
    """Return `FRAME_FRACTION` of `frame_count` frames, at random and in ascending order."""
    return np.sort(np.random.default_rng(seed).choice(frame_count, round(frame_count * FRAME_FRACTION), replace=False))


def time_reads(name, source, options):
    """Print the row of read times for the workload `name` in the file `source`."""
    with h5py.File(source) as file:
        frames, depth = choose_frames(len(file["data"]), options.seed), file["data"].chunks[0]
    touched_frame_count = len(set(frames // depth)) * depth

    def read_with_slabcut(key):
        with open_workload(name, source) as view:
            return view[key].read()

    def read_with_h5py():
        with h5py.File(source) as file:
            return file["data"][frames]

    seconds, results = time_contenders(
        {
            "list": lambda: read_with_slabcut(frames),
            "range": lambda: read_with_slabcut(slice(len(frames))),
            "touched": lambda: read_with_slabcut(slice(touched_frame_count)).shape,
            "h5py": read_with_h5py,
        },
        options.rounds,
    )
    assert np.array_equal(results["list"], results["h5py"], equal_nan=True)
    print_row(
        name,
        f"{len(frames)} in {touched_frame_count // depth} chunk layers of {depth}",
        *(f"{value * 1000:.1f}" for value in seconds.values()),
        *(f"{seconds['list'] / seconds[reference]:.2f}" for reference in ("range", "touched", "h5py")),
    )


def measure_export(name, source, directory, options):
    """Return the row of time and peak memory for exporting a list from `options.repeat` copies of `source`."""
    with h5py.File(source) as file, h5py.File(directory / "stack.h5", "w") as stack:
        part = h5py.VirtualSource(file["data"])
        layout = h5py.VirtualLayout((part.shape[0] * options.repeat, *part.shape[1:]), part.dtype)
        for start in range(0, layout.shape[0], part.shape[0]):
            layout[start : start + part.shape[0]] = part
        source_bytes = stack.create_virtual_dataset("data", layout).nbytes
    selection = f"{choose_frames(layout.shape[0], options.seed).tolist()}, ..."
    arguments = ["export", directory / "stack.h5", "--allow-outside", "--select", selection, "-o", directory / "out.h5"]
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "slabcut", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0
    return name, f"{source_bytes / 1e9:.1f}", f"{time.perf_counter() - start_time:.2f}", round(usage.ru_maxrss / 976.6)


def main():
    options = parse_options(__doc__, ("detector", "climate", "volume"), repeat={"type": int, "default": 0})
    # Exports come first, since a child process starts with the peak memory of its parent.
    if options.repeat:
        print_header("Workload", "Source, GB", "Export, s", "Peak memory, MB")
        for name, source, directory in iter_workloads(options):
            print_row(*measure_export(name, source, directory, options))
        print()
    print_header("Workload", "Frames", "List, ms", "Range", "Touched chunks", "h5py", "/ range", "/ touched", "/ h5py")
    for name, source, _ in iter_workloads(options):
        time_reads(name, source, options)


if __name__ == "__main__":
    main()
