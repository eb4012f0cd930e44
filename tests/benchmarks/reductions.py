"""Time reductions against a plain read and the peers, or with `--repeats` measure their memory on longer data.

`--peer-python` is the interpreter of an environment with hdf5plugin, Dask and LiberTEM.
"""

import json
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
from harness import (
    iter_workloads,
    measure_process,
    open_workload,
    parse_options,
    print_header,
    print_row,
    time_contenders,
)
from reduction_peers import JOBS
from workloads import write_repeated_dataset

from slabcut.engine.codecs.native import jit
from slabcut.engine.config import config

CODECS = {
    "detector": hdf5plugin.Bitshuffle(),
    "climate": {"compression": "gzip", "shuffle": True},
    "volume": hdf5plugin.Zstd(),
}
PEERS = ("h5py loop", "Dask", "LiberTEM")
OPTIONS = {job: ["--reduce", f"{job}:0"] for job in JOBS[:3]} | {
    "frame mean": ["--reduce", "mean:1,2"],
    "bin 2x2": ["--bin", "1=2,2=2"],
}


def run_job(name, source, job):
    with open_workload(name, source) as view:
        if job == "bin 2x2":
            return view.bin(2, axes=[1, 2]).read()
        if job == "frame mean":
            return view.reduce("mean", [1, 2]).read()
        return (view if job == "read" else view.reduce(job, 0)).read()


def time_peers(options, source, job, expected, directory):
    """Return the best seconds of each peer, which also compares its result with `expected`."""
    np.save(directory / "expected.npy", expected)
    script = Path(__file__).with_name("reduction_peers.py")
    command = [options.peer_python, script, source, job, str(options.rounds), directory / "expected.npy"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def compare_speed(options):
    jit.get_kernels(config.numba_load_bytes)  # otherwise it would load during one of the jobs
    print_header("workload", "job", "ms", "times a read", *(f"{peer}, ms" for peer in PEERS), "best peer / slabcut")
    speedups = {job: [] for job in options.jobs}
    for name, source, directory in iter_workloads(options):
        contenders = {job: partial(run_job, name, source, job) for job in ("read", *options.jobs)}
        seconds, results = time_contenders(contenders, options.rounds)
        print_row(name, "read", f"{seconds['read'] * 1e3:.0f}", *[""] * (len(PEERS) + 2))
        for job in options.jobs:
            peers = time_peers(options, source, job, results[job], directory) if options.peer_python else {}
            speedups[job] += [min(peers.values()) / seconds[job]] if peers else []
            peer_cells = [f"{peers[peer] * 1e3:.0f}" if peer in peers else "" for peer in PEERS]
            ratios = f"{seconds[job] / seconds['read']:.2f}", f"{speedups[job][-1]:.2f}" if peers else ""
            print_row(name, job, f"{seconds[job] * 1e3:.0f}", ratios[0], *peer_cells, ratios[1])
    for job, values in speedups.items():
        if values:
            print(f"{job}: geometric mean {statistics.geometric_mean(values):.2f} times the best peer")


def measure_scaling(options):
    print_header("workload", "job", "GB", "seconds", "peak MB")
    for name, source, directory in iter_workloads(options):
        for repeat_count in options.repeats:
            path = write_repeated_dataset(source, directory / "long.h5", repeat_count, CODECS[name])
            with h5py.File(path) as file:
                size_text = f"{file['data'].nbytes / 1e9:.1f}"
            for job in options.jobs:
                command = [sys.executable, "-m", "slabcut", "export", path, *OPTIONS[job], "--overwrite", "-o"]
                usage = measure_process(*command, directory / "out.npy")
                print_row(name, job, size_text, f"{usage.seconds:.2f}", f"{usage.peak_megabytes:.0f}")


if __name__ == "__main__":
    extra_options = {
        "peer-python": {},
        "jobs": {"nargs": "+", "choices": JOBS, "default": JOBS},
        "repeats": {"nargs": "+", "type": int, "help": "export this many copies of each workload, as in 1 10"},
    }
    parsed_options = parse_options(__doc__, tuple(CODECS), **extra_options)
    (measure_scaling if parsed_options.repeats else compare_speed)(parsed_options)
