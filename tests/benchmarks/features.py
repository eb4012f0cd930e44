"""Time lists, filters, reductions, regions, other sources and pyramids beside the fastest peer, and compare results.

Each job is an export in a new process. Python and its peer are timed after their imports, and the command and its peer
from start to exit. With a display, the window is timed while it resolves the recipe, and from the click on Export.
Each job runs on `--sample` of the workloads, which `--seed` selects along with their frame sizes and values.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import zarr
from feature_peers import JOBS, LEVEL_COUNT
from harness import iter_workloads, measure_process, open_workload, parse_options, print_header, print_row
from workloads import HIT_LAYOUTS

from slabcut.engine import open_dataset
from slabcut.engine.storage.atomic import iter_files

PEER_SCRIPT, WINDOW_SCRIPT = (Path(__file__).with_name(name) for name in ("feature_peers.py", "drive_slabcut.py"))
INTERFACES = ("Python", "command", "window")
COMPARED_FRAME_COUNT = 4


def open_output(path):
    """Return the array in the output `path`, or its last level if it is a pyramid."""
    if path.suffix == ".npy":
        return np.load(path, mmap_mode="r")
    if not path.name.endswith(".ome.zarr"):
        return zarr.open_array(path / "data", mode="r")
    group = zarr.open_group(path, mode="r")
    return group[group.attrs["ome"]["multiscales"][0]["datasets"][-1]["path"]]


def sample_outputs(directory):
    """Return the shape and the values of each output in `directory`, which is then deleted. Stacks are sampled."""
    samples = []
    for array in map(open_output, sorted(directory.iterdir())):
        frame_indices = np.unique(np.linspace(0, array.shape[0] - 1, COMPARED_FRAME_COUNT).astype(int))
        samples.append((array.shape, np.array(array[frame_indices] if array.ndim == 3 else array)))
    shutil.rmtree(directory)
    return samples


def assert_samples_equal(job_name, samples, expected_samples):
    """Compare two results of `sample_outputs`. Peers add floats in another order, and may round halves upward."""
    for (shape, values), (expected_shape, expected_values) in zip(samples, expected_samples, strict=True):
        assert shape == expected_shape, f"{job_name}: the shapes are {shape} and {expected_shape}"
        tolerance = {"resize": 1, "pyramid": LEVEL_COUNT - 1}.get(job_name, 0) if values.dtype.kind != "f" else 1e-4
        np.testing.assert_allclose(values, expected_values, 1e-5 * (values.dtype.kind == "f"), tolerance)


def list_commands(job_name, source, recipe_path, output, options):
    """Return the command of each interface and each peer that writes the job `job_name` on `source` to `output`."""
    source_spec = f"{source}::/data" if source.suffix == ".h5" else source
    flags = ["--recipe", recipe_path, *["--pyramid", LEVEL_COUNT] * (job_name == "pyramid")]
    commands = {
        "Python": [sys.executable, PEER_SCRIPT, job_name, "slabcut", source, output],
        "command": [sys.executable, "-m", "slabcut", "export", source_spec, "-o", output, *flags],
        "window": [sys.executable, WINDOW_SCRIPT, source_spec, 0, 0, output, recipe_path],
    }
    commands = {interface: commands[interface] for interface in options.interfaces}
    for peer in list(JOBS[job_name].peers)[: options.peer_count]:
        python = options.ngff_python if peer == "ngff-zarr" else sys.executable
        commands[peer] = [python, PEER_SCRIPT, job_name, peer, source, output]
    return commands


def fill_page_cache(source):
    """Read the file or directory `source`, so that no contender is the first to load it from the disk."""
    for path in iter_files(source):
        with path.open("rb") as file, open(os.devnull, "wb") as sink:
            shutil.copyfileobj(file, sink, 2**20)


def get_job_seconds(contender, usage):
    """Return the seconds that count for the interface or peer `contender`, whose process had `usage`."""
    if contender == "window":
        measurements = json.loads(usage.output_lines[-1])
        return measurements["resolve"] + measurements["export"]
    return usage.seconds if contender == "command" else float(usage.output_lines[-1])


def time_job(job_name, source, directory, options):
    """Return the table cells of the job `job_name` on `source`, whose outputs go into `directory`."""
    job, recipe_path, output_directory = JOBS[job_name], directory / "recipe.json", directory / "outputs"
    with open_dataset(source, "/data" if source.suffix == ".h5" else None) as view:
        job.apply_recipe(view).recipe.save(recipe_path, overwrite=True)
    commands = list_commands(job_name, source, recipe_path, output_directory / job.output_name, options)
    runs, expected_samples = {contender: [] for contender in commands}, None
    for _ in range(options.rounds):
        for contender, command in commands.items():
            output_directory.mkdir()
            fill_page_cache(source)
            usage = measure_process(*command)
            runs[contender].append((get_job_seconds(contender, usage), usage))
            samples = sample_outputs(output_directory)
            assert_samples_equal(job_name, samples, expected_samples := expected_samples or samples)
    best_runs = {contender: min(contender_runs) for contender, contender_runs in runs.items()}
    peers = best_runs.keys() - INTERFACES
    peer = min(peers, key=best_runs.get)
    (peer_seconds, peer_usage), cells = best_runs[peer], []
    for interface in options.interfaces:
        seconds = best_runs[interface][0]
        baseline_seconds = min(best_runs[name][1].seconds for name in peers) if interface == "command" else peer_seconds
        cells.append(f"{seconds * 1e3:.0f} ({baseline_seconds / seconds:.1f})")
    usages = best_runs[options.interfaces[0]][1], peer_usage
    cpu_text = " / ".join(f"{usage.cpu_seconds:.1f}" for usage in usages)
    memory_text = " / ".join(f"{usage.peak_megabytes:.0f}" for usage in usages)
    return peer, f"{peer_seconds * 1e3:.0f}", *cells, cpu_text, memory_text


def convert_workload(name, source, suffix):
    """Return the path of the workload `name` in the format of `suffix`, first converting `source` if there is none."""
    if not (path := source.with_suffix(suffix)).exists():
        with open_workload(name, source) as view:
            view.with_layout("ZYX").export(path, compression=None if suffix == ".npy" else "zstd:1")
    return path


def main():
    options = parse_options(
        __doc__,
        tuple(HIT_LAYOUTS),
        jobs={"nargs": "+", "choices": JOBS, "default": JOBS},
        interfaces={"nargs": "+", "choices": INTERFACES, "default": INTERFACES[: 2 + ("DISPLAY" in os.environ)]},
        sample={"type": int, "default": 1, "help": "the number of workloads for each job"},
        **{"peer-count": {"type": int, "help": "run only this many peers of each job; 1 skips Dask"}},
        **{"ngff-python": {"default": sys.executable, "help": "a Python with ngff-zarr, h5py and hdf5plugin"}},
    )
    print("Milliseconds, and in parentheses the speedup. CPU time and memory are of the first interface / the peer.\n")
    print_header("job", "workload", "peer", "peer, ms", *options.interfaces, "CPU, s", "peak MB")
    for workload_index, (name, source, directory) in enumerate(iter_workloads(options)):
        os.environ["XDG_CONFIG_HOME"] = str(directory)  # do not modify the user's settings
        for job_index, job_name in enumerate(JOBS):
            if (
                job_name in options.jobs
                and (job_index + workload_index + options.seed) % len(options.only) < options.sample
            ):
                job_source = convert_workload(name, source, JOBS[job_name].source_suffix)
                print_row(job_name, name, *time_job(job_name, job_source, directory, options))


if __name__ == "__main__":
    main()
