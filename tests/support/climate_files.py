"""Small CF files, as netCDF-C writes them, and the readers that judge outputs made from them."""

import shutil
import subprocess

import netCDF4
import numpy as np
import pytest
import xarray

from slabcut.engine import open_file
from support.helpers import CORPUS_DIRECTORY

SAMPLES_DIRECTORY = CORPUS_DIRECTORY.with_name("samples")
LATITUDES = np.array([-60.0, -20, 20, 40, 55, 80])
LONGITUDES = np.arange(0.0, 360, 30)
DAYS_PER_FILE = 4

requires_nco = pytest.mark.skipif(shutil.which("ncks") is None, reason="needs NCO")


def add_variable(group, name, dimensions, values, attributes=(), **options):
    """Create the variable `name` in the netCDF4 `group`, and store `values` without scaling or masking them."""
    values = np.asarray(values)
    variable = group.createVariable(name, str if values.dtype.kind in "OU" else values.dtype, dimensions, **options)
    variable.set_auto_maskandscale(False)
    variable.setncatts(dict(attributes))
    variable[...] = values.astype(object) if values.dtype.kind == "U" else values
    return variable


def write_model_output(path, month=1, scale_factor=0.01):
    """Write days of `month` in 2001, counted from its start, on a 0 to 360 grid with hybrid levels. Return `path`."""
    rng, shape = np.random.default_rng(month), (DAYS_PER_FILE, len(LATITUDES), len(LONGITUDES))
    days, grid = np.arange(DAYS_PER_FILE, dtype="f8"), ("time", "lat", "lon")
    with netCDF4.Dataset(path, "w") as file:
        file.setncatts({"Conventions": "CF-1.8", "title": "Modèle", "history": "created", "realization": np.int32(1)})
        file.setncatts({"geospatial_lat_min": -60.0, "geospatial_lat_max": 80.0})
        file.setncatts({"geospatial_lon_min": 0.0, "geospatial_lon_max": 330.0})
        file.time_coverage_start = f"2001-{month:02}-01T00:00:00Z"
        for name, extent in {"time": None, "lev": 2, "lat": shape[1], "lon": shape[2], "bnds": 2}.items():
            file.createDimension(name, extent)
        for name, values, half_width, attributes in (
            ("time", days + 0.5, 0.5, {"units": f"days since 2001-{month:02}-01", "calendar": "standard"}),
            ("lat", LATITUDES, 5, {"units": "degrees_north", "actual_range": LATITUDES[[0, -1]]}),
            ("lon", LONGITUDES, 15, {"units": "degrees_east"}),
        ):
            add_variable(file, name, [name], values, {**attributes, "bounds": f"{name}_bnds"})
            add_variable(file, f"{name}_bnds", [name, "bnds"], values[:, None] + [-half_width, half_width])
        add_variable(file, "lev", ["lev"], [0.9, 0.5], {"positive": "down", "formula_terms": "b: b ps: ps"})
        add_variable(file, "b", ["lev"], [0.8, 0.3])
        add_variable(file, "height", [], 2.0, {"units": "m"})
        add_variable(file, "ps", grid, rng.normal(1e5, 100, shape).astype("f4"), {"units": "Pa"})
        tas = rng.normal(280, 5, shape).astype("f4")
        attributes = {"units": "K", "coordinates": "height", "actual_range": np.array([tas.min(), tas.max()])}
        add_variable(file, "tas", grid, tas, attributes, compression="zlib", chunksizes=(1, 3, 4), fill_value=1e20)
        pr = rng.integers(0, 500, shape, "i2")
        pr[0, 3, 0] = -1
        add_variable(file, "pr", grid, pr, {"scale_factor": scale_factor, "units": "mm"}, fill_value=-1)
        ozone = rng.random((shape[0], 2, *shape[1:]), "f4")
        add_variable(file, "o3", ("time", "lev", "lat", "lon"), ozone, compression="zlib")
    return path


def write_ocean_output(path):
    """Write a curvilinear grid with labels of both text types, and a group on the same dimensions. Return `path`."""
    rng = np.random.default_rng(0)
    latitudes, longitudes = np.mgrid[10:50:5j, 0:50:6j] + rng.random((2, 5, 6))
    with netCDF4.Dataset(path, "w") as file:
        for name, extent in {"member": 3, "y": 5, "x": 6, "vertex": 4, "length": 5}.items():
            file.createDimension(name, extent)
        add_variable(file, "lat", ("y", "x"), latitudes, {"units": "degrees_north", "bounds": "lat_vertices"})
        add_variable(file, "lon", ("y", "x"), longitudes, {"units": "degrees_east"})
        add_variable(file, "lat_vertices", ("y", "x", "vertex"), latitudes[..., None] + [-1, -1, 1, 1])
        add_variable(file, "label", ["member"], ["first", "deuxième", ""])
        add_variable(file, "code", ("member", "length"), np.array(["r1", "r2i10", "r3"], "S5").view("S1").reshape(3, 5))
        add_variable(file, "quality", ("member", "y", "x"), rng.integers(0, 3, (3, 5, 6), "i1"))
        attributes = {"coordinates": "lat lon label code", "ancillary_variables": "quality"}
        add_variable(file, "sst", ("member", "y", "x"), rng.random((3, 5, 6), "f4"), attributes)
        ice = file.createGroup("ice")
        ice.source = "sea ice model"
        add_variable(ice, "thickness", ("y", "x"), rng.random((5, 6)), {"coordinates": "lat lon"})
    return path


def load_dataset(path, **options):
    """Return the group at the root of `path`, or `options["group"]`, as xarray loads it with netCDF-C or zarr."""
    return xarray.load_dataset(path, engine="zarr" if str(path).endswith(".zarr") else "netcdf4", **options)


def run_nco(*arguments):
    """Run an NCO command, and fail with its output if it does not succeed."""
    process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def export_file(source, selection, output, **options):
    """Export the text `selection` of the whole file `source`, and return the report."""
    with open_file(source) as file:
        return file.select(selection).export(output, **options)
