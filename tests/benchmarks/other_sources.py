"""Time reads of a workload as Zarr, TIFF and netCDF-4 against tensorstore, zarr, tifffile and netCDF4."""

import numpy as np
import tensorstore
import tifffile
import xarray as xr
import zarr
from harness import iter_workloads, open_workload, parse_options, print_header, print_row, time_contenders

from slabcut.engine import open_dataset
from slabcut.engine.runtime.thread_pool import get_core_count
from slabcut.engine.xarray_backend import SlabcutBackendEntrypoint

JOBS = ("zarr", "shards", "tiff", "xarray")


def read_with_slabcut(path, index):
    with open_dataset(path, device="cpu") as view:
        return view[index].read()


def read_with_tensorstore(path, index):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    return tensorstore.open(spec).result()[index].read().result()


def read_with_xarray(path, engine):
    with xr.open_dataset(path, engine=engine) as dataset:
        return dataset["data"].values


def iter_jobs(view, directory, job):
    """Write `view` to `directory` in the format of `job`, and yield each read's name and contenders."""
    if job in ("zarr", "shards"):
        if job == "zarr":
            view.export(directory / "plain.zarr", compression="zstd")
            path = directory / "plain.zarr" / "data"
        else:
            path, shards = directory / "shards.zarr", tuple(4 * extent for extent in view.chunks)
            zarr.create_array(path, data=view.read(), chunks=view.chunks, shards=shards)
        crop = tuple(slice(extent // 4, 3 * extent // 4) for extent in view.shape)
        for name, index in {"whole": np.s_[:,], "crop": crop}.items():
            contenders = {
                "slabcut": lambda index=index: read_with_slabcut(path, index),
                "tensorstore": lambda index=index: read_with_tensorstore(path, index),
                "zarr": lambda index=index: zarr.open_array(path)[index],
            }
            yield f"Zstandard {job}, {name}", contenders
    elif job == "tiff":
        view.export(path := directory / "out.tif", compression="zstd")
        contenders = {
            "slabcut": lambda: read_with_slabcut(path, np.s_[:,]),
            "tifffile": lambda: tifffile.imread(path, maxworkers=get_core_count()),
        }
        yield "Zstandard TIFF, whole", contenders
    else:
        view.export(path := directory / "out.nc", compression="gzip:1")
        contenders = {
            "slabcut": lambda: read_with_xarray(path, SlabcutBackendEntrypoint),
            "netcdf4 engine": lambda: read_with_xarray(path, "netcdf4"),
        }
        yield "gzip netCDF-4 in xarray, whole", contenders


def main():
    options = parse_options(__doc__, ("volume",), jobs={"nargs": "+", "choices": JOBS, "default": JOBS})
    print(f"{get_core_count()} cores, scale {options.scale:g}, best of {options.rounds}\n")
    print_header("workload", "job", "ms", "times each peer")
    for name, source, directory in iter_workloads(options):
        with open_workload(name, source) as view:
            for job in options.jobs:
                for job_name, contenders in iter_jobs(view, directory, job):
                    times = time_contenders(contenders, options.rounds, check=np.array_equal)[0]
                    seconds = times.pop("slabcut")
                    ratios = ", ".join(f"{peer} {peer_seconds / seconds:.2f}" for peer, peer_seconds in times.items())
                    print_row(name, job_name, f"{seconds * 1e3:.0f}", ratios)


if __name__ == "__main__":
    main()
