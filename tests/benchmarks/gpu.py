"""Times jobs on each device, from a warm file: reads to the device and to the host, exports, profiles and projections.

Each run opens the file anew, except in the rows marked "again", which repeat a scan on an open dataset.
It runs from a plain checkout, and checks that each result equals h5py's. `taskset` limits the core count.
"""

import contextlib
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "packaging" / "typecheck"))

import h5py
import numpy as np
import peer
from harness import iter_workloads, open_workload, parse_options, print_header, print_row, time_contenders

from slabcut.engine.codecs.native import jit
from slabcut.engine.config import config
from slabcut.engine.execution import reader
from slabcut.engine.execution.devices.cuda import startup
from slabcut.engine.preview import statistics
from slabcut.engine.preview.values import ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.thread_pool import get_core_count

DEVICES = ("cuda", "cpu", "auto")


def read_to_device(view, device, output):
    job = ExecutionContext(device)
    return reader.read_to_device(view.expression, job), job.decoders, job.notes


def read_to_host(view, device, output):
    job = ExecutionContext(device)
    return reader.read(view.expression, job), job.decoders, job.notes


def export_hdf5(view, device, output):
    report = view.on(device).export(output)
    return output, report.decoders, report.notes


def compute_profile(view, device, output):
    job = ExecutionContext(device)
    return (
        statistics.compute_profile(view.expression, ValueTransform(), job, lambda _: None).means.y,
        job.decoders,
        job.notes,
    )


def compute_projection(view, device, output):
    return read_to_host(view.reduce("max", axes=[0]), device, output)


SCAN_JOBS = {"profile": compute_profile, "projection": compute_projection}
JOBS = {"device": read_to_device, "host": read_to_host, "export": export_hdf5, **SCAN_JOBS}


def scan_with_h5py(job_name, name, source, index):
    """Compute the profile or the projection in a loop over slabs that are one chunk deep."""
    with h5py.File(source) as file:
        data = peer.PackedFrames(file) if name == "packed" else file["data"]
        depth = data.chunks[0]
        slabs = (data[(slice(start, start + depth), *index[1:])] for start in range(0, data.shape[0], depth))
        if job_name == "profile":
            return np.concatenate([slab.reshape(len(slab), -1).mean(axis=1, dtype="f8") for slab in slabs])
        projection = next(slabs).max(axis=0)
        for slab in slabs:
            np.maximum(projection, slab[0] if len(slab) == 1 else slab.max(axis=0), out=projection)
        return projection


def run_peer(job_name, name, source, index, output):
    import cupy

    if job_name == "export":
        return peer.export(name, source, output, index)
    if job_name in SCAN_JOBS:
        return scan_with_h5py(job_name, name, source, index)
    values = peer.read(name, source, index)
    if job_name == "device":
        values = cupy.asarray(values)
        cupy.cuda.get_current_stream().synchronize()
    return values


def check_result(job_name, actual, expected):
    if job_name == "profile":
        return np.allclose(actual, expected.reshape(len(expected), -1).mean(axis=1, dtype="f8"), rtol=2e-7)  # float32
    if job_name == "projection":
        expected = expected.max(axis=0)
    if job_name == "export":
        with h5py.File(actual) as file:
            actual = file["data"][()]
    return np.array_equal(actual.get() if job_name == "device" else actual, expected)


def time_job(job_name, name, source, index, expected, output_directory, options, open_view=None):
    """Return each contender's best time, and the kinds of decoder that each device used.

    With `open_view`, every run uses that view of `source` instead of opening it.
    """
    decoder_kinds = {}

    def get_output(contender):
        return output_directory / f"{contender}.h5"

    def run_slabcut(device):
        with contextlib.nullcontext(open_view) if open_view is not None else open_workload(name, source) as view:
            result, decoders, notes = JOBS[job_name](view[index], device, get_output(device))
        decoder_kinds[device] = " and ".join(sorted({decoder.split(",")[0] for decoder in decoders}))
        for note in notes:
            print(f"{name} on {device}: {note}", file=sys.stderr)
        return result

    def remove_output(contender):
        get_output(contender).unlink(missing_ok=True)

    contenders = {device: lambda device=device: run_slabcut(device) for device in DEVICES}
    times, results = time_contenders(contenders, options.rounds, remove_output)
    for device in DEVICES:
        assert check_result(job_name, results[device], expected), f"{name}: {device} differs from h5py"
    if options.peer_rounds and open_view is None:
        contenders = {"h5py": lambda: run_peer(job_name, name, source, index, get_output("h5py"))}
        times |= time_contenders(contenders, options.peer_rounds, remove_output)[0]
    return times, decoder_kinds


def format_cells(times, decoder_kinds):
    gpu, cpu, auto = (times[device] for device in DEVICES)
    return (
        f"{times['h5py'] * 1e3:.0f}" if "h5py" in times else "",
        f"{gpu * 1e3:.1f} ({decoder_kinds['cuda']})",
        f"{cpu * 1e3:.1f}",
        f"{cpu / gpu:.1f}",
        f"{auto * 1e3:.1f} ({decoder_kinds['auto']})",
        f"{auto / min(cpu, gpu) - 1:+.0%}",
    )


def main():
    extra_options = {
        "jobs": {"nargs": "+", "choices": tuple(JOBS), "default": tuple(JOBS)},
        "peer-rounds": {"type": int, "default": 1, "help": "rounds for h5py, which is slow; 0 leaves it out"},
    }
    options = parse_options(__doc__, tuple(peer.CROPS), **extra_options)
    started = time.perf_counter()
    gpu = startup.start_gpu()
    if gpu is None:
        print(f"Skipped. {startup.get_unavailable_reason()}")
        return
    print(f"{gpu.name}, {get_core_count()} cores, scale {options.scale:g}, best of {options.rounds}")
    print(f"Start-up and self-check took {time.perf_counter() - started:.2f} s, and are not in the table.\n")
    jit.get_kernels(config.numba_load_bytes)  # as in any process that has read a gigabyte
    columns = ("h5py, ms", "cuda, ms", "cpu, ms", "cpu / cuda", "auto, ms", "auto behind the better")
    print_header("workload", "job", "selection", *columns)
    for name, source, output_directory in iter_workloads(options):
        for selection, index in (("all", np.s_[:,]), ("crop", peer.CROPS[name])):
            expected = peer.read(name, source, index)
            for job_name in options.jobs:
                if job_name != "export" or selection == "crop":  # an export of all would only copy chunks
                    timing = time_job(job_name, name, source, index, expected, output_directory, options)
                    print_row(name, job_name, selection, *format_cells(*timing))
                if job_name in SCAN_JOBS:
                    with open_workload(name, source) as view:
                        JOBS[job_name](view, "cuda", None)
                        timing = time_job(job_name, name, source, index, expected, output_directory, options, view)
                    print_row(name, f"{job_name} again", selection, *format_cells(*timing))


if __name__ == "__main__":
    main()
