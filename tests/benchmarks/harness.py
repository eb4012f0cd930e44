"""Shared benchmark code: command-line options, workload files, interleaved timing and Markdown tables."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from peer import PACKED_FRAME_SHAPE
from workloads import WORKLOADS, get_workload_path

# A child starts with the peak memory of its parent, so a small process starts the measured command.
_MEASURE_CODE = """import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)"""


class ProcessUsage(NamedTuple):
    """What a command used from start to exit, and the lines that it printed."""

    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    """The peak resident memory of its largest process."""
    output_lines: list[str]


def measure_process(*command):
    """Run `command`, and return its `ProcessUsage`."""
    output = subprocess.check_output([sys.executable, "-c", _MEASURE_CODE, *map(str, command)], text=True)
    *output_lines, usage_line = output.splitlines()
    return ProcessUsage(*map(float, usage_line.split()), output_lines)


def parse_options(description, workloads=tuple(WORKLOADS), **extra_options):
    """Parse the common options. `workloads` lists the choices of `--only`.

    `extra_options` maps the name of each additional option to its `add_argument` keywords.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--directory", type=Path, help="where to keep workloads for reuse (default: temporary)")
    parser.add_argument("--scale", type=float, default=1.0, help="size factor; 1 is about 0.5 GB per workload")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=5, help="number of runs; the fastest is reported")
    parser.add_argument("--only", nargs="+", choices=workloads, default=workloads)
    for name, settings in extra_options.items():
        parser.add_argument(f"--{name}", **settings)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # child processes must cache bytecode, as they do for users
    return parser.parse_args()


def iter_workloads(options):
    """Yield the name, the file path and an empty output directory for each workload in `options.only`."""
    with contextlib.ExitStack() as stack:
        directory = options.directory or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        directory.mkdir(parents=True, exist_ok=True)
        for name in options.only:
            with tempfile.TemporaryDirectory(dir=directory) as outputs:
                yield name, get_workload_path(name, directory, options.scale, options.seed), Path(outputs)


def open_workload(name, source, device="cpu"):
    """Open the file `source` of the workload `name` as a view on `device`. The packed workload is inflated."""
    from slabcut.engine import open_dataset  # imported here, so that peer scripts do not load slabcut

    view = open_dataset(source, "/data", device=device)
    return view.inflate(PACKED_FRAME_SHAPE, "uint16", chunk_sizes="/chunk_sizes") if name == "packed" else view


def time_contenders(contenders, round_count, set_up=lambda name: None, check=None):
    """Time each function in the dict `contenders`. Return the best seconds and the last results, by name.

    The `round_count` rounds are interleaved, so noise affects all contenders equally. `set_up(name)` runs untimed
    before each call. If given, `check(first_result, other_result)` must be true in the last round, and only the first
    contender's result is kept.
    """
    best_seconds, results = dict.fromkeys(contenders, float("inf")), {}
    reference = next(iter(contenders))
    for round_index in range(round_count):
        for name, run in contenders.items():
            set_up(name)
            results[name] = None  # free the previous result outside the timed section
            start_time = time.perf_counter()
            results[name] = run()
            best_seconds[name] = min(best_seconds[name], time.perf_counter() - start_time)
            if check and name != reference:
                if round_index == round_count - 1:
                    assert check(results[reference], results[name]), f"{reference} and {name} differ"
                del results[name]
    return best_seconds, results


def create_python_runner(*arguments):
    """Return a function that runs Python with `arguments` in a child process."""
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def create_cli_runner(*arguments):
    """Return a function that runs `slabcut` with `arguments` in a child process."""
    return create_python_runner("-m", "slabcut", *arguments)


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|" + "---|" * len(cells))
