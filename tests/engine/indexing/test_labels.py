"""Axes are selected by their coordinates, and by the file's names for them."""

import h5py
import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st

from slabcut.app.main import main
from slabcut.engine import SlabcutError, from_array, open_dataset
from slabcut.engine.indexing.parser import format_selection, parse_selection
from slabcut.engine.model import coordinates
from support.helpers import CORPUS_DIRECTORY, assert_bitwise_equal, create_slice_strategy, read_hdf5, requires_corpus

DAYS = {"units": "days since 2001-01-01"}
NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}


def create_index_view(coordinates, name="v", **attributes):
    """Return a 1-D view whose values are their indices, with the dimension scale `name` holding `coordinates`."""
    file = h5py.File.in_memory()
    scale = file.create_dataset(name, data=coordinates)
    scale.make_scale(name)
    scale.attrs.update(attributes)
    data = file.create_dataset("data", data=np.arange(len(coordinates)))
    data.dims[0].attach_scale(scale)
    return open_dataset(data)


@pytest.fixture
def climate_view(tmp_path):
    coordinates = {"time": np.arange(12) * 30 + 15, "lat": np.arange(80, -81, -20, "f4"), "z": [0.0, 2.5, 10]}
    data = xarray.Dataset({"t": (list(coordinates), np.arange(324).reshape(12, 9, 3))}, coordinates)
    data["time"].attrs.update(DAYS)
    data.to_netcdf(tmp_path / "in.nc", engine="h5netcdf")
    with open_dataset(tmp_path / "in.nc") as view:
        yield view


@pytest.mark.parametrize(
    ("coordinates", "attributes", "text", "expected"),
    [
        ([10, 20, 30, 40], {}, "20:30", [1, 2]),
        ([10, 20, 30, 40], {}, "10.5:39.5", [1, 2]),
        ([10, 20, 30, 40], {}, ":2e1", [0, 1]),
        ([10, 20, 30, 40], {}, "10:40:2", [0, 2]),
        ([10, 20, 30, 40], {}, "30:10:-1", [2, 1, 0]),
        ([10, 20, 30, 40], {}, "30", 2),
        ([10, 20, 20, 40], {}, "20:20", [1, 2]),
        ([40, 30, 20, 10], {}, "20:30", [1, 2]),
        ([40, 30, 20, 10], {}, "30:20", [1, 2]),
        ([40, 30, 20, 10], {}, "30:", [0, 1]),
        ([3, 1, 2], {}, "1", 1),
        (np.uint8([0, 128, 255]), {}, "-5:1e9", [0, 1, 2]),
        (2**60 + np.arange(4), {}, f"{2**60 + 1}:{2**60 + 2}", [1, 2]),
        (np.float32([0.1, 0.2, 0.3, 0.7]), {}, "0.1:0.3", [0, 1, 2]),
        (np.float32([0.1, 0.2, 0.3, 0.7]), {}, "0.7", 3),
        (np.float32([0.1, 0.2, 0.3, 0.7]), {}, "-1e99:1e99", [0, 1, 2, 3]),
        (np.float32([0.1, 0.2, 0.3, 0.7]).astype("f8"), {}, "0.3:0.7", [2, 3]),
        (np.arange(-1, 1, 0.1), {}, "0:0.3", [10, 11, 12, 13]),
        (5e6 + np.array([0.3, 100.3, 200.3]), {}, "5000000.4:", [1, 2]),
        (np.int16([0, 1, 2, 3000]), {"scale_factor": np.float32(0.1)}, "0.2:300", [2, 3]),
        ([-40, -30, 0, 30, 40], NORTH, "30S:30°N", [1, 2, 3]),
        (np.arange(0, 361, 90), EAST, "0:90", [0, 1]),
        (np.arange(0, 361, 90), EAST, "-10:400", [0, 1, 2, 3, 4]),
        (["DAPI", "GFP", "a, b: c"], {}, "gfp", 1),
        (["DAPI", "GFP", "a, b: c"], {}, "GFP:“a, b: c”", [1, 2]),
        (["a", "A", "10"], {}, "A", 1),
        ([0, 30.5, 31, 58.99999, 59], DAYS, "2001-02:2001-02", [2, 3]),
        ([0, 30.5, 31, 58.99999, 59], DAYS, "Jan:february", [0, 1, 2, 3]),
        ([0, 30.5, 31, 58.99999, 59], DAYS, "2001-01-01:2001-01-31", [0, 1]),
        ([0, 30.5, 31, 58.99999, 59], DAYS, "2001-01-31 12:00:2001-02-01T00:00:00Z", [1, 2]),
        ([0, 30.5, 31, 58.99999, 59], DAYS, "2001-01-31", 1),
        ([0, 30.5, 31, 58.99999, 59], DAYS, "30:31", [1, 2]),
        ([0, 0.041666666, 0.083333333], DAYS, "2001-01-01T01", 1),
        ([58, 59, 60], DAYS | {"calendar": "360_day"}, "2001-02-30", 1),
        ([58, 59, 60], {"units": "days since 2000-01-01", "calendar": "noleap"}, "2000-03-01", 1),
        ([0, 10**9, 2 * 10**9], {"units": "nanoseconds since 2001-01-01"}, "2001-01-01T00:00:01:", [1, 2]),
        ([0, 1, 2], {"units": "hours since 2001-01-01 00:00 +01:00"}, "2001-01:", [1, 2]),
        ([0, 364.9, 365, 2001], DAYS, "2001", [0, 1]),
        ([0, 364.9, 365, 2001], DAYS, "2002", [2]),
        ([0, 364.9, 365, 2001], DAYS, "1990:2002", [0, 1, 2]),
        ([0, 364.9, 365, 2001], DAYS, "2001-12:2002", [1, 2]),
        ([0, 364.9, 365, 2001], DAYS, "2001.0", 3),
        ([0, 364.9, 365, 2001], DAYS, "365:2001", [2, 3]),
        ([0, 364.9, 365, 2001], DAYS, "[2006,2001]", [3, 0, 1]),
        ([0, 30.5, 31, 58.99999, 59], DAYS, "2001-02", [2, 3]),
        ([0, 30.5, 31, 58.99999, 59], DAYS, "[2001-01-31T12:00]", [1]),
        ([0, 31, 59, 365, 396], DAYS, "[feb, JAN]", [0, 1, 3, 4]),
        ([0, 31, 59, 365, 396], DAYS, "~[Jan]", [1, 2, 4]),
        ([0, 31, 59, 365, 396], DAYS, "Feb:Jan:-1", [4, 3, 1, 0]),
        ([31, np.nan, 0, 396], DAYS, "Feb", [0, 3]),
        ([10, 20, 30, 40], {}, "[40, 10, 40]", [3, 0, 3]),
        ([10, 20, 30, 40], {}, "[20:30]", [1, 2]),
        (["DAPI", "GFP", "a, b: c]"], {}, "[gfp,DAPI]", [1, 0]),
        (["DAPI", "GFP", "a, b: c]"], {}, "[ 'a, b: c]' , GFP ]", [2, 1]),
        (["DAPI", "GFP", "a, b: c"], {}, "['a, b: c']", [2]),
        (["DAPI", "GFP", "O'Brien"], {}, "~[GFP,O'Brien]", [0]),
        (np.arange(0, 360, 90), EAST, "90W", 3),
        (np.arange(0, 360, 90), EAST, "[90W,0]", [3, 0]),
    ],
)
def test_value_selection_gives_expected_indices(coordinates, attributes, text, expected):
    view = create_index_view(coordinates, **attributes)
    assert view.select(f"v.value={text}").read().tolist() == expected
    items = parse_selection(f"v.value={text}")
    assert parse_selection(format_selection(items)) == items


@pytest.mark.parametrize(
    ("coordinates", "attributes", "text", "cause"),
    [
        ([10, 20, 30], {"units": "m"}, "11:19", "matches nothing: v runs from 10 to 30 m"),
        ([10, 20, 30], {"units": "m"}, "19", "nearest is 20 m"),
        ([10, 20, 30], {}, "30:10", "reverse order"),
        ([10, 20, 20], {}, "20", "matches 2 elements"),
        ([3, 1, 2], {}, "1:2", "needs monotonic coordinates"),
        ([1, np.nan, 2], {}, "1:2", "missing"),
        ([10, 20, 30], {}, "10:30:0.5", "integer number of elements"),
        ([10, 20, 30], {}, "10-30", "colon between"),
        ([10, 20, 30], {}, "10:20,5", "comma starts the next axis"),
        ([10, 20, 30], {}, "25%:", "not a coordinate"),
        ([10, 20, 30], {}, "10N:", "not a coordinate"),
        ([10, 20, 30], {}, "2001-06-01", "takes no dates"),
        ([10, 20, 30], {"units": "months since 2001-01-01"}, "2001-06", "takes no dates"),
        (np.arange(0, 60, 10), EAST, "40:10", "reverse order"),
        (np.arange(0, 60, 10), EAST, "120W:60W", "matches nothing"),
        (np.arange(0, 360, 10), EAST, "-12", "nearest is 350"),
        ([10, 20, 30], {}, "[10,25]", "matches nothing for '25'"),
        ([10, 20, 30], {}, "[10,20:30]", "one coordinate"),
        ([10, 20, 30], {}, "[10,,30]", "one coordinate"),
        (["DAPI", "GFP"], {}, "RFP", "among 'DAPI', 'GFP'"),
        (["GFP", "GFP"], {}, "GFP", "ambiguous"),
        ([0, 400, 2500], DAYS, "Jun:Aug", "matches nothing: v runs from 2001-01-01"),
        ([0, 400, 2500], DAYS, "Jun:2003-08", "needs a year"),
        ([0, 400, 2015], DAYS, "2015", "matches nothing"),
        ([0, 1e30], DAYS, "Jun", "beyond"),
        ([0, 400, 2500], DAYS, "2001-02-30:", "no 2001-02-30 in the file's calendar"),
        ([0, 400, 2500], DAYS, "0000-02:", "no 0000-02 in"),
    ],
)
def test_invalid_value_selection_error_names_the_cause(coordinates, attributes, text, cause):
    with pytest.raises(SlabcutError, match=cause):
        create_index_view(coordinates, **attributes).select(f"v.value={text}")


@given(data=st.data(), dtype=st.sampled_from(["f4", "f8", ">f8"]), is_descending=st.booleans())
def test_value_range_after_any_slice_matches_numpy(data, dtype, is_descending, set_config):
    set_config(max_cached_coordinates=data.draw(st.sampled_from([3, 100])))
    set_config(coordinate_sample_stride=data.draw(st.sampled_from([1, 2, 5, 100])))
    tenths = np.array(sorted(data.draw(st.sets(st.integers(-50, 50), min_size=1, max_size=12)), reverse=is_descending))
    first_slice = data.draw(create_slice_strategy(len(tenths)))
    low, high = sorted(data.draw(st.lists(st.integers(-55, 55), min_size=2, max_size=2)))
    view = create_index_view((tenths * 0.1).astype(dtype))[first_slice]
    expected = [index for index in view.read() if low <= tenths[index] <= high]
    if expected:
        assert view.select(f"v.value={low / 10}:{high / 10}").read().tolist() == expected
    else:
        with pytest.raises(SlabcutError, match="matches nothing"):
            view.select(f"v.value={low / 10}:{high / 10}")


@given(
    values=st.lists(st.floats(-1e5, 1e5, width=32).map(lambda value: round(value, 3)), min_size=1, max_size=6),
    dtype=st.sampled_from(["f4", "f8"]),
    attributes=st.sampled_from([{}, DAYS]),
)
def test_formatted_coordinate_selects_its_index(values, dtype, attributes):
    view = create_index_view(np.unique(np.array(values, dtype)), **attributes)
    (axis,) = view.expression.source.metadata.create_coordinate_indexes()
    for index in range(axis.extent):
        assert index in view.select(f"v.value={axis.format_value(index)}:{axis.format_value(index)}").read()


def test_axis_names_resolve_after_other_operators(climate_view):
    values = climate_view.read()
    reordered = climate_view.transpose([2, 0, 1]).select("Z=1:2, lat.index=::-2").squeeze("Z")[None]
    assert_bitwise_equal(
        reordered.select("LAT . Value = -40:40, time.value=2001-03").read(), values[None, 2, 6:1:-2, 1]
    )
    assert_bitwise_equal(climate_view.with_layout("").select("2, z.value=2.5").read(), values[2, :, 1])
    assert_bitwise_equal(climate_view.select("Y.value=0:20, Z=1:, t=3").read(), values[3, 3:5, 1:])
    with pytest.raises(SlabcutError, match="not an axis letter or name: the layout is YZ and the names are lat, z"):
        climate_view[0].select("time.index=0")
    with pytest.raises(SlabcutError, match="twice"):
        climate_view.select("Y=1:, lat.value=0:")
    with pytest.raises(SlabcutError, match="padding of z"):
        climate_view.slice(axes=2, start=-1, out_of_bounds_policy="pad").select("z.value=0:")
    with pytest.raises(SlabcutError, match="no coordinates"):
        from_array(values, "FHW").select("H.value=1:2")


@pytest.mark.parametrize(("name", "text"), [("lat", "10:50"), ("lat", "-30.5:30"), ("z", "0:2"), ("time", "2001-06")])
def test_name_with_coordinates_requires_index_or_value_qualifier(climate_view, name, text):
    with pytest.raises(SlabcutError, match=f"{name}.index={text} .* {name}.value={text} "):
        climate_view.select(f"{name}={text}")


def test_a_name_without_coordinates_selects_by_index_and_a_voxel_size_by_value():
    with h5py.File.in_memory() as file:
        data = file.create_dataset("data", data=np.arange(120).reshape(4, 5, 6))
        data.attrs.update(DIMENSION_LABELS=["slice", "y", "x"], element_size_um=[2, 0.1, 0.1])
        assert_bitwise_equal(open_dataset(data).select("slice=1:3, x.value=0.1:0.3").read(), data[1:3, :, 1:4])


def test_a_recipe_is_resolved_for_each_source(tmp_path):
    create_index_view([0, 10, 20, 30]).select("v.value=10:20").recipe.save(tmp_path / "r.json")
    assert create_index_view([25, 20, 15, 10, 5]).apply(tmp_path / "r.json").read().tolist() == [1, 2, 3]


@requires_corpus
@pytest.mark.parametrize(
    "text", ["lat.value=-30:30, time.value=Jun:Aug", "COADSY.value=30S:30N, TIME.value=0000-06-01:0000-08-31"]
)
def test_public_climatology_is_selected_by_latitude_and_month(tmp_path, text):
    path = CORPUS_DIRECTORY / "coads_climatology.nc4"
    assert main(["export", f"{path}::/SST", "--select", text, "-o", str(tmp_path / "out.h5")]) == 0
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), read_hdf5(path, "SST")[5:8, 30:60])


def test_uncached_coordinates_are_scanned_once(monkeypatch, set_config):
    set_config(max_cached_coordinates=5000)
    view, lengths, iter_blocks = (
        create_index_view(np.arange(50_000) / 4),
        [],
        coordinates.CoordinateIndex.iter_value_blocks,
    )
    monkeypatch.setattr(
        coordinates.CoordinateIndex,
        "iter_value_blocks",
        lambda self, indices: lengths.append(len(indices)) or iter_blocks(self, indices),
    )
    for start in range(0, 12_000, 1500):
        assert view.select(f"v.value={start}:{start}.5").read().tolist() == [4 * start + offset for offset in range(3)]
        assert view.select(f"v.value={start}.25").read() == 4 * start + 1
    assert [length for length in lengths if length > 1024] == [50_000]


@pytest.mark.parametrize(
    ("coordinates", "attributes", "text", "expected"),
    [
        ([40, 50, 52, 60], NORTH, "51.5", 2),
        ([60, 52, 50, 40], NORTH, "51N", 1),
        ([40, 50, 52, 60], NORTH, "[90,0,51]", [3, 0, 2]),
        ([60, 52, 50, 40], NORTH, "[90,0]", [0, 3]),
        ([52, np.nan, 60, 50], {}, "50.5", 3),
        (2**60 + np.arange(0, 12, 3), {}, str(2**60 + 4), 1),
        (np.arange(0, 360, 10), EAST, "2W", 0),
        (np.arange(0, 360, 10), EAST, "-8", 35),
        ([0, 31, 59], DAYS, "2001-02-10", 1),
    ],
)
def test_nearest_selection(coordinates, attributes, text, expected):
    assert create_index_view(coordinates, **attributes).select(f"v.nearest={text}").read().tolist() == expected
    items = parse_selection(f"v.nearest={text}")
    assert parse_selection(format_selection(items)) == items


def test_nearest_refuses_ranges_and_labels():
    with pytest.raises(SlabcutError, match="For a range"):
        create_index_view([1, 2]).select("v.nearest=1:2")
    with pytest.raises(SlabcutError, match="has labels"):
        create_index_view(["a", "b"]).select("v.nearest=a")


def test_python_lists_select_by_label_value_or_mask():
    assert create_index_view(["DAPI", "a, b", "GFP"]).select(v=["GFP", "a, b"]).read().tolist() == [2, 1]
    view = create_index_view([0.5, 1.5, 2.5])
    assert view.select(**{"v.value": np.float32([2.5, 0.5])}).read().tolist() == [2, 0]
    assert view.select(**{"v.nearest": 1.4}).read() == 1
    assert create_index_view([0.5, 1.5, 2.5], "depth").select(depth=[False, True, True]).read().tolist() == [1, 2]
    with pytest.raises(SlabcutError, match="say which is meant"):
        create_index_view([0.5, 1.5, 2.5], "depth").select(depth=[0, 2])
