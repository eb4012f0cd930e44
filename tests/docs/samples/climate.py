"""A year of monthly means on a grid of two degrees."""

import numpy as np
import xarray


def write_climate(directory):
    coordinates = {
        "time": ("time", np.arange(12) * 30 + 15, {"units": "days since 2001-01-01"}),
        "lat": ("lat", np.arange(-89.0, 90, 2), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(1.0, 360, 2), {"units": "degrees_east"}),
    }
    data = xarray.Dataset({"sst": (list(coordinates), np.zeros((12, 90, 180), "f4"))}, coordinates)
    data.to_netcdf(directory / "climate.nc", engine="h5netcdf")


SAMPLES = {"climate.nc": write_climate}
