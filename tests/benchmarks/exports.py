"""Time HDF5 exports against an h5py script, check that the outputs are equal, and report the performance goals."""

import subprocess
import sys
from unittest import mock

import h5py
import numpy as np
import peer
from harness import (
    create_cli_runner,
    create_python_runner,
    iter_workloads,
    open_workload,
    parse_options,
    print_header,
    print_row,
    time_contenders,
)
from workloads import write_repeated_dataset

from slabcut.engine.config import config
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from slabcut.engine.indexing.parser import format_index_key
from slabcut.engine.runtime.budget import DEFAULT_MEMORY_BYTES
from slabcut.engine.runtime.thread_pool import get_core_count

CROP_JOB, ALIGNED_JOB = "export the crop, HDF5", "export whole chunks, HDF5"
INFLATE_OPTIONS = ["--chunk-shape", "720,1280", "--chunk-dtype", "uint16", "--chunk-sizes", "/chunk_sizes"]


def get_selection_flags(name, index):
    """Return the `slabcut export` flags that select `index` of the workload `name` on the CPU."""
    return [
        "--device",
        "cpu",
        "--select",
        ", ".join(map(format_index_key, index)),
        *INFLATE_OPTIONS * (name == "packed"),
    ]


def time_export(name, source, directory, round_count, command_line=False, crop=None):
    """Time the export of `crop`, in Python or, if `command_line`, as a child process."""
    crop = crop or peer.CROPS[name]
    outputs = {contender: directory / f"{contender}.h5" for contender in ("slabcut", "peer")}

    def run_slabcut():
        with open_workload(name, source) as view:
            view[crop].export(outputs["slabcut"])

    contenders = {"slabcut": run_slabcut, "peer": lambda: peer.export(name, source, outputs["peer"], crop)}
    if command_line:
        contenders = {
            "slabcut": create_cli_runner(
                "export", f"{source}::/data", "-o", outputs["slabcut"], *get_selection_flags(name, crop)
            ),
            "peer": create_python_runner(peer.__file__, name, source, outputs["peer"]),
        }
    return time_and_compare_exports(name, contenders, outputs, round_count)


def time_and_compare_exports(name, contenders, outputs, round_count):
    """Time `contenders` and assert that their `outputs` are equal. Return the times and the file size ratio."""
    times, _ = time_contenders(
        contenders, round_count, set_up=lambda contender: outputs[contender].unlink(missing_ok=True)
    )
    assert np.array_equal(*map(read_hdf5, outputs.values())), f"{name}: the exports differ"
    return times, f"{outputs['slabcut'].stat().st_size / outputs['peer'].stat().st_size:.3f}"


def time_series_export(source, directory, round_count):
    """Time a transposing export. Return its times and size ratio, and the actual and minimum decodes per chunk."""
    outputs = {contender: directory / f"{contender}.h5" for contender in ("slabcut", "peer")}

    def run_slabcut():
        with open_workload("detector", source) as view:
            chunks = (peer.SERIES_CHUNK_SIDE, peer.SERIES_CHUNK_SIDE, len(view))
            view.transpose([1, 2, 0]).export(outputs["slabcut"], chunks=chunks)

    contenders = {"slabcut": run_slabcut, "peer": lambda: peer.export_time_series(source, outputs["peer"])}
    with mock.patch.object(
        Hdf5ChunkStore, "prepare_read", autospec=True, side_effect=Hdf5ChunkStore.prepare_read
    ) as prepare:
        result = time_and_compare_exports("detector", contenders, outputs, round_count)
    with open_workload("detector", source) as view:
        decodes = sum(call.args[1] for call in prepare.call_args_list) / round_count / len(view)
        return result, decodes, -(-view.nbytes // (DEFAULT_MEMORY_BYTES - config.library_overhead_bytes))


def measure_peak_megabytes(arguments):
    """Return the peak resident memory of `slabcut` run with `arguments`.

    A small intermediate process starts it, because a direct child would inherit this process's peak.
    """
    code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", code, sys.executable, "-m", "slabcut", *arguments]))
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def iter_memory_goals(source, directory):
    """Yield the peak memory goals, in the format of `iter_goals`, for `source` at 1 and 10 times its length."""
    for repeat_count in (1, 10):
        with h5py.File(
            write_repeated_dataset(source, directory / "long.h5", repeat_count, peer.CODECS["detector"])
        ) as file:
            frame_count, size_bytes = len(file["data"]), file["data"].nbytes
        for job, (output, *options) in {
            "crop to gzip": ["out.h5", "--select", ":, 1:, 1:", "--compression", "gzip:1"],
            "frames to time series": ["out.h5", "--transpose", "1,2,0", "--chunks", f"16,16,{frame_count}"],
            "to TIFF, verified": ["out.tif", "--verify"],
        }.items():
            peak = measure_peak_megabytes(
                ["export", f"{directory}/long.h5", "-o", directory / output, "--device", "cpu", *options]
            )
            (directory / output).unlink()
            yield f"peak memory at {size_bytes / 1e9:.1f} GB, {job}", "under 512 MB", f"{peak:.0f} MB", peak < 512


def measure_large_chunk_goal(source, directory):
    """Return the peak memory goal, in the format of `iter_goals`, for a source with one chunk of 400 MB."""
    with h5py.File(source) as file, h5py.File(directory / "large_chunk.h5", "w") as out:
        frames = file["data"][:]
        frames = frames.reshape(-1, *frames.shape[-2:])[: 4 * 10**8 // frames[0, 0].nbytes]
        out.create_dataset("data", data=frames, chunks=frames.shape, shuffle=True, compression=1)
    peak = measure_peak_megabytes(
        ["export", f"{directory}/large_chunk.h5", "--select", ":, 1:, 1:", "-o", directory / "large_chunk.npy"]
    )
    return f"peak memory, one chunk of {frames.nbytes / 1e6:.0f} MB", "under 512 MB", f"{peak:.0f} MB", peak < 512


def iter_goals(name, source, directory, results, options):
    """Yield `(goal, target, measured value, is_met)` for the workload `name`. Extra jobs are added to `results`."""
    if name in peer.CHUNK_ALIGNED_CROPS:
        for goal, job, min_ratio in (
            ("a crop, gzip to gzip", CROP_JOB, 6),
            ("whole chunks, checked and copied", ALIGNED_JOB, 15),
        ):
            times = results[job][0]
            ratio = times["peer"] / times["slabcut"]
            yield goal, f"at least {min_ratio} times faster", f"{ratio:.1f} times", ratio >= min_ratio
        size_ratio = results[CROP_JOB][1]
        yield "the size of that crop", "at most 1.05 times", f"{size_ratio} times", float(size_ratio) <= 1.05
    if name == "microscope" and not options.no_memory:
        yield measure_large_chunk_goal(source, directory)
    if name == "detector":
        results["frames to time series"], decodes, min_decodes = time_series_export(source, directory, options.rounds)
        target = f"the {min_decodes} that fit if buffers took no memory, or one more"
        yield "decodes of each chunk, frames to time series", target, f"{decodes:.1f}", decodes <= min_decodes + 1
        if not options.no_memory:
            yield from iter_memory_goals(source, directory)


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["data"][()]


def iter_job_results(name, source, directory, round_count):
    yield CROP_JOB, time_export(name, source, directory, round_count)
    yield "export the crop, HDF5, as a command", time_export(name, source, directory, round_count, command_line=True)
    if name in peer.CHUNK_ALIGNED_CROPS:
        yield ALIGNED_JOB, time_export(name, source, directory, round_count, crop=peer.CHUNK_ALIGNED_CROPS[name])


def main():
    options = parse_options(
        __doc__, tuple(peer.CROPS), **{"no-memory": {"action": "store_true", "help": "skip the 0.5 and 5 GB exports"}}
    )
    goal_results = []
    print(f"{get_core_count()} cores, h5py {h5py.__version__}, scale {options.scale:g}, best of {options.rounds}\n")
    print_header("workload", "job", "slabcut, ms", "h5py, ms", "times faster", "file size ratio")
    for name, source, directory in iter_workloads(options):
        results = dict(iter_job_results(name, source, directory, options.rounds))
        goal_results += [(name, *goal) for goal in iter_goals(name, source, directory, results, options)]
        for job, (times, size_ratio) in results.items():
            seconds, peer_seconds = times["slabcut"], times["peer"]
            print_row(
                name,
                job,
                f"{seconds * 1e3:.0f}",
                f"{peer_seconds * 1e3:.0f}",
                f"{peer_seconds / seconds:.1f}",
                size_ratio,
            )
    print()
    print_header("workload", "goal", "target", "measured", "met")
    for *cells, is_met in goal_results:
        print_row(*cells, "yes" if is_met else "NO")


if __name__ == "__main__":
    main()
