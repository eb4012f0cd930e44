"""Writes small sources in the formats other than HDF5."""

import io
import warnings

import numpy as np
import zarr

with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # netCDF4 was built for another NumPy
    import netCDF4


def encode_npy(values):
    buffer = io.BytesIO()
    np.save(buffer, values)
    return buffer.getvalue()


def write_netcdf3(path, values, file_format="NETCDF3_CLASSIC"):
    """Write `values` as the record variable "data", whose records alternate with those of "time"."""
    with netCDF4.Dataset(path, "w", format=file_format) as dataset:
        dataset.title = "sample"
        for name, size in zip(("time", "lat", "lon"), (None, *values.shape[1:]), strict=True):
            dataset.createDimension(name, size)
        dataset.createVariable("time", "f8", ["time"]).units = "days since 2001-01-01"
        dataset.createVariable("lat", "f4", ["lat"]).units = "degrees_north"
        dataset["time"][:], dataset["lat"][:] = np.arange(len(values)), 10 * np.arange(values.shape[1])
        dataset.createVariable("data", values.dtype, ["time", "lat", "lon"])[:] = values
    return path


def write_ome_image(group, values, names="czyx", **metadata):
    """Write `values` to `group` as an OME-Zarr image with two levels, in the version that suits the group's format."""
    is_version_2 = group.metadata.zarr_format == 2
    datasets = []
    for level in range(2):
        factor = 2**level
        dimension_names = None if is_version_2 else list(names)
        group.create_array(str(level), data=values[..., ::factor, ::factor], dimension_names=dimension_names)
        scale, translation = [1, 2, 0.5 * factor, 0.5 * factor], [0, 0, 0.25 * (factor - 1), 10 + 0.25 * (factor - 1)]
        transformations = [
            {"type": "scale", "scale": scale[-len(names) :]},
            {"type": "translation", "translation": translation[-len(names) :]},
        ]
        datasets.append({"path": str(level), "coordinateTransformations": transformations})
    axes = [
        {"name": name, "type": "channel"} if name == "c" else {"name": name, "type": "space", "unit": "micrometer"}
        for name in names
    ]
    multiscale = {"axes": axes, "datasets": datasets} | ({"version": "0.4"} if is_version_2 else {})
    set_ome_metadata(group, multiscales=[multiscale], **metadata)


def set_ome_metadata(group, **metadata):
    group.attrs.update(metadata if group.metadata.zarr_format == 2 else {"ome": {"version": "0.5", **metadata}})


def write_labeled_image(path, values, zarr_format=3):
    """Write the CZYX `values` as an OME-Zarr image with named channels, and a label image without a channel axis."""
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    window = {"start": 0, "end": 255, "min": 0, "max": 255}
    channels = [
        {"label": "DAPI", "color": "0000FF", "window": window},
        {"label": "GFP", "color": "00FF00", "window": window},
    ]
    write_ome_image(root, values, omero={"channels": channels})
    set_ome_metadata(labels := root.create_group("labels"), labels=["cells"])
    write_ome_image(labels.create_group("cells"), (values[0] % 3).astype("u1"), "zyx", **{"image-label": {}})
    return path
