"""Print the tables of docs/performance.md, by running each benchmark script with the options that the page states.

The window needs a display, and the netCDF table needs NCO. The other scripts in this directory time rarer jobs.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).parent
CHUNKED_WORKLOADS = ("detector", "microscope", "camera", "climate", "volume")
OPTIONAL_TABLES = ("features", "files")
"""The tables that are printed only if they are named."""


def list_commands(options, directory):
    """Return the script and the arguments of each table by its name, for workloads that are kept in `directory`."""
    common = ("--directory", directory, "--seed", options.seed, "--rounds")
    return {
        "reads": ("reads.py", *common, 3, "--jobs", "whole", "crop", "--only", *CHUNKED_WORKLOADS),
        "exports": ("exports.py", *common, 1, "--no-memory", "--only", *CHUNKED_WORKLOADS),
        "lists": ("lists.py", *common, 2),
        "reductions": ("reductions.py", *common, 2, "--peer-python", options.libertem_python),
        "netcdf": ("netcdf.py", *common, 2, "--only", "crop", "mean"),
        "datasets": ("whole_files.py", *common, 2, "--counts", 2000, "--commands"),
        "sources": ("other_sources.py", *common, 4),
        "pyramids": ("pyramids.py", *common, 1, "--peer", options.ngff_python),
        "batches": ("batch.py", *common, 1, "--codecs", "lz4"),
        "features": ("features.py", *common, 1, "--ngff-python", options.ngff_python),
        "files": ("file_jobs.py", *common, 1),
        "small-jobs": ("small_jobs.py", *common, 3),
        "window": (
            "window.py",
            "--seed",
            options.seed,
            *("--silx-python", options.silx_python) * bool(options.silx_python),
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="only these tables, such as reads or window")
    parser.add_argument("--directory", type=Path, help="where to keep workloads for reuse (default: temporary)")
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--libertem-python", default=sys.executable, help="a Python with LiberTEM, Dask and hdf5plugin")
    parser.add_argument("--ngff-python", default=sys.executable, help="a Python with ngff-zarr, h5py and hdf5plugin")
    parser.add_argument("--silx-python", help="a Python that can run silx view")
    options = parser.parse_args()
    failed_tables = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        commands = list_commands(options, options.directory or temporary_directory)
        if unknown_tables := set(options.tables) - commands.keys():
            parser.error(f"unknown tables {sorted(unknown_tables)}; choose from {list(commands)}")
        for name in options.tables or [name for name in commands if name not in OPTIONAL_TABLES]:
            script, *arguments = commands[name]
            print(f"\n## {name}\n", flush=True)
            if subprocess.run([sys.executable, SCRIPT_DIRECTORY / script, *map(str, arguments)]).returncode:
                failed_tables.append(name)
    sys.exit(f"These benchmarks failed: {', '.join(failed_tables)}." if failed_tables else 0)


if __name__ == "__main__":
    main()
