"""Time `slabcut info` on very many datasets, and jobs on a stack of external links, against h5py scripts.

`info` and its peer run as child processes. The last column is the time until slabcut's first line of output.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from harness import create_python_runner, parse_options, print_header, print_row, time_contenders

from slabcut.engine import open_dataset

DATASET_COUNT, LINK_COUNT, FRAME_SHAPE = 100_000, 2000, (64, 64)
LIST_SCRIPT = """import h5py, sys
def print_members(group):
    for name, item in group.items():
        if isinstance(item, h5py.Group):
            print_members(item)
        else:
            print(name, item.shape, item.dtype, item.chunks, item.compression, item.id.get_storage_size())
print_members(h5py.File(sys.argv[1]))"""


def write_tree(directory, options):
    """Return the path of a file in `directory` with one group of `DATASET_COUNT` datasets, writing it if missing."""
    if not (path := directory / f"tree-{options.scale:g}.h5").exists():
        with h5py.File(path, "w") as file:
            file["scan/point_0"] = np.arange(4)
            group = file["scan"].id
            for index in range(1, round(DATASET_COUNT * options.scale)):
                h5py.h5o.copy(group, b"point_0", group, b"point_%d" % index)
    return path


def write_links(directory, options):
    """Return the path of a file in `directory` with `LINK_COUNT` links to one frame each, writing it if missing."""
    if not (path := directory / f"links-{options.scale:g}.h5").exists():
        rng = np.random.default_rng(options.seed)
        with h5py.File(path, "w") as file:
            for index in range(round(LINK_COUNT * options.scale)):
                with h5py.File(directory / f"{path.stem}-{index}.h5", "w") as part:
                    part["data"] = rng.integers(0, 99, FRAME_SHAPE, "u2")
                file[f"frame_{index}"] = h5py.ExternalLink(f"{path.stem}-{index}.h5", "data")
    return path


def run_info(path):
    """Run `slabcut info` on `path` to its end, and return the seconds until its first line."""
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "slabcut", "info", path], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        first_line_seconds = time.perf_counter() - start_time
        process.stdout.read()
    assert process.returncode == 0
    return first_line_seconds


def compare_info(path, round_count):
    contenders = {"slabcut": partial(run_info, path), "h5py": create_python_runner("-c", LIST_SCRIPT, path)}
    seconds, results = time_contenders(contenders, round_count)
    return *seconds.values(), f"{results['slabcut']:.2f}"


def compare_stack_read(path, round_count):
    def run_slabcut():
        with open_dataset(path, "/frame_*", device="cpu") as view:
            return view.read()

    def run_peer():
        with h5py.File(path) as file:
            return np.stack([file[f"frame_{index}"][()] for index in range(len(file))])

    seconds, _ = time_contenders({"slabcut": run_slabcut, "h5py": run_peer}, round_count, check=np.array_equal)
    return *seconds.values(), ""


CASES = {
    "info of datasets": (write_tree, compare_info),
    "info of links": (write_links, compare_info),
    "read a stack of links": (write_links, compare_stack_read),
}


def main():
    options = parse_options(__doc__, tuple(CASES))
    print_header("job", "slabcut, s", "h5py, s", "times as long", "first line, s")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in options.only:
            write_input, compare = CASES[name]
            path = write_input(options.directory or Path(temporary_directory), options)
            seconds, peer_seconds, first_line_text = compare(path, options.rounds)
            print_row(name, f"{seconds:.2f}", f"{peer_seconds:.2f}", f"{seconds / peer_seconds:.2f}", first_line_text)


if __name__ == "__main__":
    main()
