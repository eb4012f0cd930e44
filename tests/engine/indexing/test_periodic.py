"""Longitudes are selected across the seam, and months in every year."""

import cftime
import h5py
import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import SlabcutError, open_dataset


def create_index_view(coordinates, **attributes):
    """Return a 1-D view whose values are their indices, on the axis "v" with `coordinates` and their `attributes`."""
    file = h5py.File.in_memory()
    file["v"], file["data"] = coordinates, np.arange(len(coordinates))
    file["v"].make_scale("v")
    file["v"].attrs.update(attributes)
    file["data"].dims[0].attach_scale(file["v"])
    return open_dataset(file["data"])


@pytest.mark.parametrize(
    ("grid", "text", "expected"),
    [
        (range(0, 360, 10), "-10:40", range(-10, 41, 10)),
        (range(0, 360, 10), "350:40", range(-10, 41, 10)),
        (range(0, 360, 10), "10W:40E", range(-10, 41, 10)),
        (range(0, 360, 10), "350:400", range(350, 401, 10)),
        (range(0, 360, 10), "120W:60W", range(240, 301, 10)),
        (range(0, 360, 10), "170E:170W", range(170, 191, 10)),
        (range(0, 360, 10), "-180:180", range(-170, 181, 10)),
        (range(0, 360, 10), "0:360", range(0, 360, 10)),
        (range(0, 360, 10), "40:10", range(40, 371, 10)),
        (range(0, 360, 10), "-20:40:2", range(-20, 41, 20)),
        (range(0, 360, 10), "20:-20:-1", range(20, -21, -10)),
        (range(0, 361, 10), "-10:10", range(-10, 11, 10)),
        (range(0, 361, 10), "350:10", range(-10, 11, 10)),
        (range(350, -1, -10), "-10:20", range(20, -11, -10)),
        (range(-180, 180, 10), "350:40", range(-10, 41, 10)),
        (range(-180, 180, 10), "240:300", range(-120, -59, 10)),
        (range(-180, 180, 10), "170E:170W", range(170, 191, 10)),
        (range(-180, 181, 10), "170:190", range(170, 191, 10)),
        (range(-20, 60, 10), "350:40", range(-10, 41, 10)),
        (range(20, 380, 10), "10W:40E", range(-10, 41, 10)),
    ],
)
def test_longitude_range(grid, text, expected):
    view = create_index_view(np.float32(grid), units="degrees_east").select(f"v.value={text}")
    assert view.coords["v"].tolist() == list(expected)
    assert np.array_equal(np.array(grid)[view.read()] % 360, np.array(expected) % 360)


@given(
    start=st.sampled_from([0, -180, 20.3]),
    west=st.integers(-400, 400),
    width=st.integers(8, 359),
    dtype=st.sampled_from(["f4", ">f8"]),
)
def test_longitude_range_equals_modular_arithmetic(start, west, width, dtype):
    grid = start + 7.5 * np.arange(48)
    view = create_index_view(grid.astype(dtype), units="degrees_east").select(f"v.value={west}:{west + width}")
    offsets = (grid - west) % 360
    assert view.read().tolist() == [index for index in offsets.argsort() if offsets[index] <= width]
    assert np.allclose(np.diff(view.coords["v"]), 7.5, atol=1e-3)


def test_shifted_longitudes_compose_and_are_exported(tmp_path):
    view = create_index_view(np.arange(0, 360, 10, "u2"), units="degrees_east").select("v.value=-30:30")
    assert view[:2].coords["v"].tolist() == [-30, -20]
    assert view.select("v.value=340:10").coords["v"].tolist() == [-20, -10, 0, 10]
    assert view.select("v.value=-20").attrs["v_coordinate"] == -20
    view.export(tmp_path / "out.h5")
    with xarray.open_dataset(tmp_path / "out.h5", engine="h5netcdf") as dataset:
        assert dataset["data"].sel(v=slice(-10, 0)).values.tolist() == [35, 0]
    with pytest.raises(SlabcutError, match="matches nothing"):
        view.select("v.value=100:120")


@pytest.mark.parametrize("calendar", ["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"])
@pytest.mark.parametrize(
    ("unit", "values"), [("days", np.arange(0, 1500, 0.5, "f4")), ("hours", np.arange(0, 36000, 12))]
)
def test_months_and_years_equal_cftime(set_config, calendar, unit, values):
    set_config(max_cached_coordinates=1000)
    units = f"{unit} since 1581-03-01"
    view = create_index_view(values, units=units, calendar=calendar)
    years, months = np.array([(date.year, date.month) for date in cftime.num2date(values, units, calendar)]).T
    for text, mask in {
        "Dec:Feb": np.isin(months, [12, 1, 2]),
        "DJF": np.isin(months, [12, 1, 2]),
        "[jjas,Jan]": np.isin(months, [1, 6, 7, 8, 9]),
        "october": months == 10,
        "Nov:": months >= 11,
        "1582": years == 1582,
    }.items():
        assert np.array_equal(view.select(f"v.value={text}").read(), np.flatnonzero(mask))
