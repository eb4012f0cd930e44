"""Time whole files, series, batches of whole files and the xarray backend, through each interface, beside peers.

`--scale` multiplies the number of frames, days, variables, demos or files: 0.1 is a small input, 1 a usual one, and 10
takes up to 3 GB. The peers are NCO, CDO, xarray, and h5py with OpenCV. The window needs a display.
"""

import fnmatch
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import file_workloads as workloads
import h5py
import hdf5plugin  # noqa: F401
import imagecodecs
import netCDF4
import numpy as np
from export_timing import INTERFACES, OUTPUT, ExportJob, compare_export, print_comparison_header
from file_peers import BIN_FACTOR, JPEG_QUALITY
from harness import parse_options

NETCDF_OUTPUT, NEXUS_OUTPUT = f"{OUTPUT}/cut.nc", f"{OUTPUT}/cut.nxs"
MAX_COMPARED_COUNT = 20


def create_peer_command(function_name, pattern, *arguments):
    return [sys.executable, Path(__file__).with_name("file_peers.py"), function_name, pattern, OUTPUT, *arguments]


def sample_items(items):
    """Return about `MAX_COMPARED_COUNT` evenly spaced elements of the sequence `items`."""
    return items[:: max(1, len(items) // MAX_COMPARED_COUNT) | 1]


def assert_frames_equal(actual, expected, tolerance):
    """Assert that a sample of the rows of two datasets differs by at most `tolerance`, or on average if it is JPEG."""
    assert len(actual) == len(expected), actual.name
    for index in sample_items(range(len(expected))):
        rows = actual[index], expected[index]
        if tolerance and expected.ndim == 2:
            assert np.abs(np.subtract(*map(imagecodecs.jpeg8_decode, rows), dtype=int)).mean() <= tolerance, actual.name
        else:
            is_valid = rows[1] < 2**32 - 1  # the peer sums a detector's gaps
            np.testing.assert_allclose(rows[0][is_valid], rows[1][is_valid].astype(float), 1e-12, tolerance)


def assert_hdf5_equal(actual_directory, expected_directory, tolerance=0):
    """Assert that a sample of the arrays in both directories is equal. Images may differ by `tolerance`."""
    for path in sample_items(sorted(expected_directory.iterdir())):
        with h5py.File(actual_directory / path.name) as actual, h5py.File(path) as expected:
            expected.visit((names := []).append)
            for name in sample_items(names):
                if getattr(expected[name], "ndim", 0) and not (tolerance and name == "compress_len"):
                    assert_frames_equal(actual[name], expected[name], tolerance * ("image" in name))


def assert_signals_equal(actual_directory, expected_directory):
    with h5py.File(actual_directory / "cut.nxs") as actual, h5py.File(expected_directory / "cut.nxs") as expected:
        assert_frames_equal(actual["entry/data/data"], expected["entry/data/data_000001"], 0)


def assert_netcdf_equal(actual_directory, expected_directory):
    """Assert that a sample of the fields agrees, apart from the time axis of length 1 that `ncra` keeps."""
    with netCDF4.Dataset(actual_directory / "cut.nc") as actual, netCDF4.Dataset(expected_directory / "cut.nc") as peer:
        for name in sample_items(fnmatch.filter(peer.variables, "field_*")):
            tolerance = getattr(peer[name], "scale_factor", 0)  # ncra packs its mean again
            np.testing.assert_allclose(actual[name][:], np.squeeze(peer[name][:]), 1e-6, tolerance)


def assert_samples_equal(*directories):
    np.testing.assert_array_equal(*(np.load(directory / "sample.npy") for directory in directories))


def create_episode_job(directory, side=None, is_jpeg=False):
    """Return the job that trims the files in `directory`, and resizes their cameras to `side` if that is given."""
    paths = list(directory.iterdir())
    source, name = (directory / "*.hdf5", "{stem}.hdf5") if paths[1:] else (paths[0], paths[0].name)
    flags = ["--resize", f"H={side},W={side}", *("--jpeg-quality", JPEG_QUALITY) * is_jpeg] if side else []
    flags += ["--all-demos"] * (name == "demos.hdf5")  # the window names a dataset of one demo
    return ExportJob(
        [source, "--whole-file", "--select", "F=6:-6", *flags, "-o", f"{OUTPUT}/{name}"],
        {"h5py + OpenCV" if side else "h5py": create_peer_command("cut_episodes", source, *[side] * bool(side))},
        partial(assert_hdf5_equal, tolerance=2 * bool(side)),
    )


def create_eiger_job(directory, mode):
    """Return the job for a `mode` of `cut_eiger_run`. A crop writes only the frames, as NXdata."""
    source, crop = directory / "run_master.h5", ["--select", "H=200:900, W=200:900"]
    arguments = {
        "frames": [source, "--whole-file", "--select", "F=::3"],
        "crop": [f"{source}::/entry/data", *crop],
        "sum": [source, "--whole-file", *crop, "--bin", f"F={BIN_FACTOR}", "--bin-method", "sum"],
    }[mode]
    peers = {"h5py": create_peer_command("cut_eiger_run", source, mode)}
    return ExportJob(
        [*arguments, "-o", NEXUS_OUTPUT], peers, assert_signals_equal if mode == "crop" else assert_hdf5_equal
    )


def create_netcdf_job(directory, mode):
    """Return the job that joins the files in `directory`, and takes the "crop" or the time "mean", as `mode` says."""
    paths, pattern = sorted(directory.iterdir()), directory / "*.nc"
    with netCDF4.Dataset(paths[0]) as file:
        level = (file["field_0"].filters() or {}).get("complevel")
    if mode == "crop":
        flags, operator = ["--select", "lat.value=-30:75, lon.value=20:200"], "-sellonlatbox,20,200,-30,75"
        nco_command = ["ncrcat" if paths[1:] else "ncks", "-d", "lat,-30.,75.", "-d", "lon,20.,200."]
    else:
        flags, operator = ["--reduce", "mean:T"], "-timmean"
        nco_command = ["ncwa", "-a", "time"] if "contiguous" in directory.name else ["ncra"]
    cdo_options = ["-s", "-w", *("-z", f"zip_{level}") * bool(level)]
    peers = {
        nco_command[0]: [*nco_command, *paths, NETCDF_OUTPUT],
        "CDO": ["cdo", *cdo_options, operator, *["-cat"] * bool(paths[1:]), *paths, NETCDF_OUTPUT],
        "xarray": create_peer_command("cut_with_xarray", pattern, mode),
    }
    if "columns" in directory.name:  # it would decode every chunk once for each time step
        peers.pop("ncra", None)
    sources = [pattern, "--concat", "time"] if paths[1:] else paths
    return ExportJob([*sources, "--whole-file", *flags, "-o", NETCDF_OUTPUT], peers, assert_netcdf_equal)


def create_xarray_job(directory, mode):
    """Return the job that reads the files in `directory` with xarray, for a `mode` of `read_with_xarray`."""
    create_command = partial(create_peer_command, "read_with_xarray", directory / "*.nc", mode)
    return ExportJob([], {"netcdf4": create_command("netcdf4")}, assert_samples_equal, create_command("slabcut"))


WORKLOADS = {
    "eiger": workloads.write_eiger_run,
    "aloha-raw": workloads.write_raw_episode,
    "aloha-jpeg": workloads.write_jpeg_episode,
    "episodes": workloads.write_jpeg_episodes,
    "robomimic": workloads.write_demos,
    **{
        name: partial(workloads.write_model_output, storage=name)
        for name in workloads.NETCDF_STORAGE
        if name != "steps"
    },
    "variables": workloads.write_many_variables,
    "monthly": partial(workloads.write_series, storage="steps", file_count=12, step_count=10),
    "daily": partial(workloads.write_series, storage="packed", file_count=36.5, step_count=1),
}
JOBS = {
    **{f"eiger:{mode}": partial(create_eiger_job, mode=mode) for mode in ("frames", "crop", "sum")},
    **{f"{name}:trim": create_episode_job for name in ("aloha-raw", "aloha-jpeg", "episodes", "robomimic")},
    "aloha-raw:resize": partial(create_episode_job, side=224),
    **{f"{name}:resize": partial(create_episode_job, side=224, is_jpeg=True) for name in ("aloha-jpeg", "episodes")},
    "robomimic:resize": partial(create_episode_job, side=32),
    **{
        f"{name}:{mode}": partial(create_netcdf_job, mode=mode)
        for name in ("packed", "contiguous", "classic", "columns", "tiny", "variables", "monthly", "daily")
        for mode in ("crop", "mean")
    },
    **{
        f"{name}:xarray-{mode}": partial(create_xarray_job, mode=mode)
        for name, mode in (
            ("packed", "load"),
            ("classic", "load"),
            ("tiny", "point"),
            ("variables", "load"),
            ("daily", "load"),
        )
    },
}
"""The function that creates each job from the directory of its workload, by the name WORKLOAD:JOB."""


def prepare_workload(name, parent_directory, scale, seed):
    """Return the directory of the workload `name` in `parent_directory`, first writing it if it does not exist."""
    if not (directory := parent_directory / f"{name}-{scale:g}-{seed}").exists():
        shutil.rmtree(temporary_directory := parent_directory / f"{directory.name}.part", ignore_errors=True)
        temporary_directory.mkdir(parents=True)
        WORKLOADS[name](temporary_directory, np.random.default_rng(seed), scale)
        temporary_directory.rename(directory)
    return directory


def main():
    options = parse_options(
        __doc__,
        tuple(JOBS),
        interfaces={"nargs": "+", "choices": INTERFACES, "default": INTERFACES},
        skip={"nargs": "+", "default": (), "help": "peers to leave out, such as xarray"},
    )
    print_comparison_header("job", "scale")
    with tempfile.TemporaryDirectory() as temporary_directory:
        parent_directory = options.directory or Path(temporary_directory)
        for name in options.only:
            directory = prepare_workload(name.partition(":")[0], parent_directory, options.scale, options.seed)
            labels, job = (name, f"{options.scale:g}"), JOBS[name](directory)
            job = job._replace(peers={peer: command for peer, command in job.peers.items() if peer not in options.skip})
            compare_export(labels, job, Path(temporary_directory), options.rounds, options.interfaces)


if __name__ == "__main__":
    main()
