"""Time whole-file commands on gzip netCDF-4 against NCO: a crop against `ncks`, and a time mean against `ncra`.

The file has four float32 variables on a quarter-degree grid. `--chunks` chooses netCDF's default of one time step in
each chunk, or the tiles of the workload "climate". All outputs use the source's gzip level, and their values are
compared. The job "series" joins the same data from one file for each eight steps.
"""

import sys
import tempfile
from pathlib import Path

import netCDF4
import numpy as np
from harness import create_cli_runner, measure_process, parse_options, print_header, print_row
from workloads import create_smooth_field

VARIABLES = ("tas", "pr", "uas", "vas")
GZIP_LEVEL, STEPS_PER_PART, GRID_SHAPE = 4, 8, (721, 1440)
CHUNK_SHAPES = {"steps": (1, *GRID_SHAPE), "tiles": (STEPS_PER_PART, 32, 64)}


def write_model_output(path, step_count, chunk_shape, seed):
    """Write `step_count` days of `VARIABLES`, which are smooth fields with noise, to `path` in `chunk_shape`."""
    rng = np.random.default_rng(seed)
    with netCDF4.Dataset(path, "w") as file:
        for name, units, values in (
            ("time", "days since 2001-01-01", np.arange(step_count) + 0.5),
            ("lat", "degrees_north", np.linspace(-90, 90, GRID_SHAPE[0])),
            ("lon", "degrees_east", np.arange(GRID_SHAPE[1]) / 4),
        ):
            file.createDimension(name, None if name == "time" else len(values))
            file.createVariable(name, "f8", [name])[:] = values
            file[name].units = units
        for name in VARIABLES:
            settings = {"compression": "zlib", "complevel": GZIP_LEVEL, "chunksizes": chunk_shape}
            variable = file.createVariable(name, "f4", ("time", "lat", "lon"), fill_value=1e20, **settings)
            variable.set_var_chunk_cache(0)
            field = 230 + 80 * create_smooth_field(rng, *GRID_SHAPE)
            for start in range(0, step_count, chunk_shape[0]):
                steps = range(start, start + chunk_shape[0])
                fields = (np.roll(field, 3 * step, 1) + rng.normal(0, 0.2, GRID_SHAPE) for step in steps)
                variable[start : steps.stop] = np.stack([(np.round(item * 64) / 64).astype("f4") for item in fields])


def prepare_sources(directory, options):
    """Return the workload file in `directory` and the files of its parts, writing those that are missing."""
    part_count = max(1, round(4 * options.scale))
    path = directory / f"netcdf-{options.chunks}-{options.scale:g}-{options.seed}.nc"
    if not path.exists():
        arguments = (path.with_suffix(".part"), part_count * STEPS_PER_PART, CHUNK_SHAPES[options.chunks], options.seed)
        write_model_output(*arguments)
        path.with_suffix(".part").rename(path)
    part_paths = [path.with_name(f"{path.stem}-{index:03}.nc") for index in range(part_count)]
    for index, part_path in enumerate(part_paths):
        if not part_path.exists():
            selection = f"T={index * STEPS_PER_PART}:{(index + 1) * STEPS_PER_PART}"
            create_cli_runner("export", path, "--select", selection, "-o", part_path)()
    return path, part_paths


def assert_same_values(actual_path, expected_path):
    """Assert that `VARIABLES` agree in both files, apart from the time axis of length 1 that `ncra` keeps."""
    with netCDF4.Dataset(actual_path) as actual, netCDF4.Dataset(expected_path) as expected:
        for name in VARIABLES:
            np.testing.assert_allclose(actual[name][:], np.squeeze(expected[name][:]), rtol=1e-6)


def main():
    options = parse_options(__doc__, ("crop", "mean", "series"), chunks={"choices": CHUNK_SHAPES, "default": "steps"})
    with tempfile.TemporaryDirectory() as temporary_directory:
        actual_path, expected_path = (Path(temporary_directory, name) for name in ("slabcut.nc", "nco.nc"))
        source, parts = prepare_sources(options.directory or Path(temporary_directory), options)
        jobs = {
            "crop": (
                [source, "--select", "lat.value=-30:75, lon.value=20:200"],
                ["ncks", "-d", "lat,-30.,75.", "-d", "lon,20.,200.", source],
            ),
            "mean": ([source, "--reduce", "mean:T"], ["ncra", source]),
            "series": ([*parts, "--concat", "time", "--reduce", "mean:T"], ["ncra", *parts]),
        }
        print_header("Job", "slabcut, s", "NCO, s", "Ratio", "Peak memory, MB", "Output, MB", "NCO's output, MB")
        for name in options.only:
            arguments, (program, *nco_arguments) = jobs[name]
            commands = (
                [sys.executable, "-m", "slabcut", "export", *arguments, "--overwrite", "-o", actual_path],
                [program, "-O", "-L", str(GZIP_LEVEL), *nco_arguments, expected_path],
            )
            rounds = [[measure_process(*command) for command in commands] for _ in range(options.rounds)]
            own_runs, nco_runs = zip(*rounds, strict=True)
            seconds, nco_seconds = min(own_runs)[0], min(nco_runs)[0]
            assert_same_values(actual_path, expected_path)
            print_row(
                f"{name} ({program})",
                *(f"{value:.2f}" for value in (seconds, nco_seconds, nco_seconds / seconds)),
                round(max(run.peak_megabytes for run in own_runs)),
                *(f"{path.stat().st_size / 1e6:.1f}" for path in (actual_path, expected_path)),
            )


if __name__ == "__main__":
    main()
