"""Measure how jobs scale: the fraction of time that holds the GIL, and the cost of ten times the data.

The fraction is the proportion of py-spy samples of one thread that hold the GIL. On these paths h5py takes its lock
only with the GIL, so that is included. A fraction s limits the speedup on any number of cores to 1 / s.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import peer
from harness import iter_workloads, open_workload, parse_options, print_header, print_row
from jobs import get_selections
from workloads import CHUNKED_WORKLOADS, write_repeated_dataset

from slabcut.engine.codecs.native import jit
from slabcut.engine.config import config
from slabcut.engine.runtime.thread_pool import set_core_count

SAMPLED_SECONDS, SAMPLES_PER_SECOND = 2, 1000
JOBS = ("read", "read a crop", "export a crop")


def run_job(job, name, source):
    """Run `job` on the workload, and return the size of its in-memory result in bytes."""
    with open_workload(name, source) as view:
        cut = view if job == "read" else view[get_selections(name, view.shape)["crop"]]
        if job.startswith("read"):
            return cut.read().nbytes
        cut.export(Path(source).with_name("scaling-out.h5"), overwrite=True)
        return 0


def repeat_on_one_core(*job):
    """Run `job` until killed. An empty line on stdout signals the end of the warm-up run."""
    set_core_count(1)
    jit.get_kernels(config.numba_load_bytes)  # jobs long enough for scaling to matter load numba
    run_job(*job)
    print(flush=True)
    while True:
        run_job(*job)


def measure_gil_fraction(job, name, source, directory):
    def count_samples(*flags):
        arguments = [
            "-d",
            SAMPLED_SECONDS,
            "-r",
            SAMPLES_PER_SECOND,
            "-f",
            "raw",
            "-o",
            directory / "spy",
            "-p",
            child.pid,
        ]
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--nonblocking", *flags, *map(str, arguments)]
        subprocess.run(spy, check=True, capture_output=True)
        stacks = (line.rpartition(" ") for line in (directory / "spy").read_text().splitlines())
        # Exclude samples in this script, which are the time to free the result.
        return sum(int(count) for stack, _, count in stacks if "scaling.py" not in stack.rpartition(";")[2])

    with subprocess.Popen([sys.executable, __file__, "repeat", job, name, source], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            return count_samples("--gil") / count_samples("--idle")
        finally:
            child.kill()


def measure_once(*job):
    """Run `job`, and print its seconds and the process's peak MB, excluding the result, as JSON."""
    start_time = time.perf_counter()
    result_bytes = run_job(*job)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([time.perf_counter() - start_time, (peak - result_bytes) / 1e6]))


def measure_growth(job, name, sources):
    """Return table cells for the short and the long file in `sources`: the time ratio and the extra MB of each."""

    def measure_best(source):
        arguments = [sys.executable, __file__, "once", job, name, source]
        return min(json.loads(subprocess.check_output(arguments)) for _ in range(3))

    (short_seconds, short_megabytes), (long_seconds, long_megabytes) = map(measure_best, sources)
    return f"{long_seconds / short_seconds:.1f}", f"{short_megabytes:.0f}", f"{long_megabytes:.0f}"


def main():
    options = parse_options(__doc__, (*peer.CROPS, "contiguous", "crumbs"))
    print_header("workload", "job", "under the GIL", "most speed-up", "time at 10 times", "extra MB", "at 10 times")
    for name, source, directory in iter_workloads(options):
        short_path = directory / "short.h5"
        short_path.symlink_to(source.resolve())
        sources = (
            (short_path, write_repeated_dataset(source, directory / "long.h5", 10, peer.CODECS[name]))
            if name in CHUNKED_WORKLOADS
            else None
        )
        for job in JOBS:
            gil_fraction = measure_gil_fraction(job, name, short_path, directory)
            growth_cells = measure_growth(job, name, sources) if sources else ("",) * 3
            print_row(name, job, f"{gil_fraction:.1%}", f"{1 / max(gil_fraction, 0.001):.0f}", *growth_cells)


if __name__ == "__main__":
    {"repeat": repeat_on_one_core, "once": measure_once}.get("".join(sys.argv[1:2]), lambda *_: main())(*sys.argv[2:])
