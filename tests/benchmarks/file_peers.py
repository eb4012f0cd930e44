"""Scripts that cut whole files without slabcut, with h5py, OpenCV or xarray. Each prints its seconds after imports.

Usage: file_peers.py FUNCTION SOURCE_PATTERN OUTPUT_DIRECTORY [ARGUMENT...]
"""

import glob
import importlib
import json
import sys
import time
from pathlib import Path

import numpy as np

TRIM, JPEG_QUALITY, BIN_FACTOR = slice(6, -6), 90, 10
DETECTOR_CROP = np.s_[200:900, 200:900]
REGION = {"lat": slice(-30, 75), "lon": slice(20, 200)}


def copy_file(source_path, output_path, write_dataset):
    """Copy the groups and attributes of `source_path`, and call `write_dataset(output, name, dataset)` for the rest."""
    import h5py

    with h5py.File(source_path) as source, h5py.File(output_path, "w") as output:

        def copy_object(name, item):
            copy = output.require_group(name) if isinstance(item, h5py.Group) else write_dataset(output, name, item)
            copy.attrs.update(item.attrs)

        output.attrs.update(source.attrs)
        source.visititems(copy_object)


def cut_episodes(paths, output_directory, side=None):
    """Trim each ALOHA or robomimic file of `paths`, and resize its cameras to `side` x `side` if that is given."""
    if side:
        import cv2

    def resize_frame(frame):
        if frame.ndim == 3:
            return cv2.resize(frame, (int(side), int(side)), interpolation=cv2.INTER_AREA)
        image = resize_frame(cv2.imdecode(frame, cv2.IMREAD_COLOR))
        return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]

    def write_dataset(output, name, dataset):
        values = dataset[:, TRIM] if name == "compress_len" else dataset[TRIM]
        if side and "image" in name:
            frames = list(map(resize_frame, values))
            values = np.zeros((len(frames), *max(frame.shape for frame in frames)), "u1")
            for row, frame in zip(values, frames, strict=True):
                row[: len(frame)] = frame
        return output.create_dataset(name, data=values, chunks=dataset.chunks and (1, *values.shape[1:]))

    for path in paths:
        copy_file(path, output_directory / path.name, write_dataset)


def cut_eiger_run(paths, output_directory, mode):
    """Join the parts of a master file. `mode` is "frames" to keep every third, "crop", or "sum" to also bin them."""
    import h5py
    import hdf5plugin

    def write_dataset(output, name, dataset):
        values = dataset[()]
        if values.ndim == 1:
            values = {"frames": values[::3], "crop": values, "sum": values.reshape(-1, BIN_FACTOR).sum(1)}[mode]
        elif values.ndim == 2 and mode != "frames":
            values = values[DETECTOR_CROP]
        return output.create_dataset(name, data=values, compression=dataset.compression)

    copy_file(paths[0], output_path := output_directory / "cut.nxs", write_dataset)
    with h5py.File(paths[0]) as source, h5py.File(output_path, "r+") as output:
        frames = [(part, index) for part in source["entry/data"].values() for index in range(len(part))]
        frames = frames[:: {"frames": 3, "crop": 1, "sum": BIN_FACTOR}[mode]]
        shape = frames[0][0].shape[1:] if mode == "frames" else frames[0][0][0][DETECTOR_CROP].shape
        settings = {"dtype": "u8" if mode == "sum" else "u4", "chunks": (1, *shape), **hdf5plugin.Bitshuffle()}
        data = output.create_dataset("entry/data/data_000001", (len(frames), *shape), **settings)
        for output_index, (part, index) in enumerate(frames):
            if mode == "frames":
                data.id.write_direct_chunk((output_index, 0, 0), part.id.read_direct_chunk((index, 0, 0))[1])
            elif mode == "crop":
                data[output_index] = part[index, *DETECTOR_CROP]
            else:
                data[output_index] = part[index : index + BIN_FACTOR, *DETECTOR_CROP].sum(0, "u8")


def cut_with_xarray(paths, output_directory, mode):
    """Write the `REGION` of the netCDF files `paths` if `mode` is "crop", or else their time mean."""
    import xarray as xr

    options = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}
    with xr.open_mfdataset(paths, **options) if paths[1:] else xr.open_dataset(paths[0]) as dataset:
        result = dataset.sel(REGION) if mode == "crop" else dataset.mean("time")
        result.to_netcdf(output_directory / "cut.nc", unlimited_dims=())


def read_with_xarray(paths, output_directory, mode, engine):
    """Load the netCDF files `paths` with `engine`: the time series at one point if `mode` is "point", or else all."""
    import xarray as xr

    options = {"data_vars": "minimal", "coords": "minimal", "compat": "override", "engine": engine}
    with xr.open_mfdataset(paths, **options) if paths[1:] else xr.open_dataset(paths[0], engine=engine) as dataset:
        values = (dataset.sel(lat=51.5, lon=7, method="nearest") if mode == "point" else dataset).load()
    np.save(output_directory / "sample.npy", values["field_1"].values.ravel()[::101])


if __name__ == "__main__":
    function_name, pattern, directory, *arguments = sys.argv[1:]
    module_names = {
        "cut_episodes": ["h5py", *["cv2"] * bool(arguments)],
        "cut_eiger_run": ["h5py", "hdf5plugin"],
    }.get(function_name, ["xarray", "netCDF4", "dask.array", *["slabcut.engine.api"] * ("slabcut" in arguments)])
    for module_name in module_names:
        importlib.import_module(module_name)
    start_time = time.perf_counter()
    globals()[function_name](sorted(map(Path, glob.glob(pattern))), Path(directory), *arguments)
    print(json.dumps({"job": time.perf_counter() - start_time}))
