"""Time the export of a three-level OME-Zarr pyramid against one level, and against ngff-zarr, as whole commands."""

import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import zarr
from harness import create_cli_runner, iter_workloads, parse_options, print_header, print_row, time_contenders

PEER_SCRIPT = """import sys, dask.array, h5py, hdf5plugin, ngff_zarr
source_path, output_path, method = sys.argv[1:]
with h5py.File(source_path) as file:
    image = ngff_zarr.to_ngff_image(dask.array.from_array(file["data"], chunks=128), dims=list("zyx"))
    if method == "default":
        multiscales = ngff_zarr.to_multiscales(image, [2, 4])
    else:
        factors = [{"z": 1, "y": factor, "x": factor} for factor in (2, 4)]
        multiscales = ngff_zarr.to_multiscales(image, factors, method=ngff_zarr.Methods.ITKWASM_BIN_SHRINK, cache=False)
    ngff_zarr.to_ngff_zarr(output_path, multiscales, version="0.5")"""


def read_last_level(path):
    group = zarr.open_group(path, mode="r")
    return group[group.attrs["ome"]["multiscales"][0]["datasets"][-1]["path"]][...].astype("i4")


def main():
    options = parse_options(
        __doc__,
        ("volume",),
        peer={"default": sys.executable, "help": "a Python that has ngff-zarr, h5py and hdf5plugin"},
        method={
            "choices": ("mean", "default"),
            "default": "mean",
            "help": "the peer's downsampling: the same 2 x 2 mean, or its default, a Gaussian along Z, Y and X",
        },
    )
    print_header("workload", "3 levels (s)", "1 level (s)", "ngff-zarr (s)", "times one level", "times faster")
    for name, source, directory in iter_workloads(options):
        paths = {contender: directory / f"{contender}.ome.zarr" for contender in ("pyramid", "single", "peer")}
        arguments = "export", source, "--layout", "ZYX", "-o"
        peer_command = [options.peer, "-c", PEER_SCRIPT, source, paths["peer"], options.method]
        contenders = {
            "pyramid": create_cli_runner(*arguments, paths["pyramid"], "--pyramid", "3"),
            "single": create_cli_runner(*arguments, paths["single"]),
            "peer": partial(subprocess.run, peer_command, check=True),
        }
        set_up = partial(lambda paths, contender: shutil.rmtree(paths[contender], ignore_errors=True), paths)
        pyramid, single, peer = time_contenders(contenders, options.rounds, set_up)[0].values()
        if options.method == "mean":  # each of the two levels may round a half in the other direction
            assert np.abs(read_last_level(paths["pyramid"]) - read_last_level(paths["peer"])).max() <= 2
        print_row(name, *(f"{value:.2f}" for value in (pyramid, single, peer, pyramid / single, peer / pyramid)))


if __name__ == "__main__":
    main()
