"""`bin`, `reduce` and `resize`: types, invalid values, metadata, errors, and every way of running them."""

import io
import threading

import h5py
import numpy as np
import pytest
import xarray as xr
from PIL import Image

from slabcut import CancelledError, Recipe, SlabcutError, from_array, open_dataset
from slabcut.app.cli.recipe_format import format_shell_command, parse_recipe_options
from slabcut.app.main import main
from slabcut.engine.execution import reader
from slabcut.engine.execution.reduction.progressive import read_progressively
from slabcut.engine.runtime.context import ExecutionContext
from support.helpers import assert_bitwise_equal, create_sample, read_hdf5, write_hdf5
from support.reduction_oracle import assert_matches, resize_masked, use_small_tiles


@pytest.fixture
def climate_path(tmp_path):
    """A netCDF file with packed temperatures, some of them missing."""
    values = 250 + create_sample((10, 6, 8), "f8")
    values[:, 0, 0] = values[3, 2:4] = np.nan
    coordinates = {"time": np.arange(10) * 2, "lat": np.linspace(50, 25, 6), "lon": np.arange(8) ** 2.0}
    array = xr.DataArray(
        values, coordinates, attrs={"cell_methods": "area: mean", "units": "K", "actual_range": [0, 1]}
    )
    encoding = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 200.0, "_FillValue": -9, "chunksizes": (3, 4, 3)}
    array.to_dataset(name="tas").to_netcdf(path := tmp_path / "tas.nc", engine="h5netcdf", encoding={"tas": encoding})
    return path


@pytest.mark.parametrize(
    ("dtype", "count", "expected_dtype"),
    [
        ("u2", 65537, "u4"),
        ("u2", 65538, "u8"),
        ("i2", 65536, "i4"),
        ("i2", 65537, "i8"),
        (">u4", 3, "u8"),
        ("?", 300, "u4"),
    ],
)
def test_integer_sum_is_exact_in_the_narrowest_type(dtype, count, expected_dtype):
    value = True if dtype == "?" else np.iinfo(dtype).min or np.iinfo(dtype).max
    result = from_array(np.full(count, value, dtype)).reduce("sum", 0).read()
    assert (result.dtype, result.item()) == (expected_dtype, value * count)


def test_sum_of_64_bit_integers_is_exact_or_an_error(monkeypatch):
    use_small_tiles(monkeypatch, 16, 2)
    view = from_array(np.array([2**63 - 1, 2**63 - 1, -(2**63), -(2**62) + 1, 5]))
    assert view.reduce("sum", 0).read() == 2**62 + 4
    assert view[:2].reduce("mean", 0).read() == 2.0**63
    with pytest.raises(SlabcutError, match="exceeds the range of int64"):
        view[:2].reduce("sum", 0).read()


def test_infinities_count_and_complex_values_have_a_mean():
    view = from_array(np.array([[1, np.inf, np.nan, 3]], "f4"))
    assert (view.reduce("max", 1).read(), view.reduce("min", 1).read()) == (np.inf, 1)
    assert view.resize(3, axes=1).read().tolist() == [[np.inf, np.inf, 3]]
    assert_bitwise_equal(from_array(np.array([1j, 3, np.nan], "c8")).reduce("mean", 0).read(), np.complex64(1.5 + 0.5j))


def test_any_is_the_bitwise_or_of_every_value(tmp_path):
    with open_dataset(write_hdf5(tmp_path / "mask.h5", np.array([[1, 4, 0, 0, 0, 2**32 - 1]], "u4"))) as view:
        assert view.bin(2, axes=1, method="any").read().tolist() == [[5, 0, 2**32 - 1]]
        assert view.resize(4, axes=1, method="any").read().tolist() == [[5, 4, 0, 2**32 - 1]]


@pytest.mark.parametrize("method", ["mean", "sum", "std"])
def test_float_results_have_the_same_bits_for_any_threads_and_region(tmp_path, monkeypatch, method):
    use_small_tiles(monkeypatch, 1024, 40)
    values = np.random.default_rng(0).lognormal(0, 9, (70, 9, 21))
    values[5, 3, 4] = np.nan
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (4, 5, 8))) as view:
        for result in (
            view[1:].reduce(method, 0),
            view.reduce(method, [0, 2]),
            view.bin([33, 10], axes=[0, 2], method=method),
        ):
            expected = reader.read(result.expression, ExecutionContext("cpu", thread_count=1))
            assert_bitwise_equal(reader.read(result.expression, ExecutionContext("cpu", thread_count=5)), expected)
            assert_bitwise_equal(result[..., 1].read(), expected[..., 1])
            assert_bitwise_equal(result[1::3].read(), expected[1::3])
        result.export(tmp_path / "out.h5", verify=True, memory="256MB", chunks=(1, 2, 1))
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), expected)


@pytest.mark.parametrize("method", ["mean", "min", "max"])
def test_scaled_values_and_coordinates_agree_with_xarray(climate_path, tmp_path, method):
    with open_dataset(climate_path, "tas") as view, xr.open_dataset(climate_path, engine="h5netcdf") as dataset:
        view.select("lon.index=1:").bin(time=3, lon=2, method=method).export(tmp_path / "out.h5", verify=True)
        expected = getattr(dataset.tas[..., 1:].coarsen(time=3, lon=2, boundary="trim"), method)()
        projection = view.reduce("std", axis_names="time")
        np.testing.assert_allclose(projection.read()[1:], dataset.tas[:, 1:].std("time"))
        assert np.isnan(projection.read()[0, 0])
        assert projection.attrs["time_coordinate"] == 9
        assert "time_index" not in projection.attrs
        assert view[4].reduce("sum", "lat").attrs["time_index"] == 4
        assert projection.reduce("max", "lat, lon").attrs["cell_methods"] == (
            "area: mean time: standard_deviation lat: lon: maximum"
        )
    with xr.open_dataset(tmp_path / "out.h5", engine="h5netcdf") as output:
        xr.testing.assert_allclose(output.data, expected)
        assert output.data.attrs["units"] == "K"
        assert "actual_range" not in output.data.attrs


def test_resize_keeps_the_scaling_and_moves_the_coordinates(climate_path):
    with open_dataset(climate_path, "tas") as view:
        resized = view.resize(lat=12, time=5)
        assert (resized.dtype, resized.attrs["scale_factor"], resized.attrs["_FillValue"]) == ("i2", 0.5, -9)
        np.testing.assert_allclose(resized.coords["lat"], 51.25 - 2.5 * np.arange(12))
        np.testing.assert_allclose(resized.coords["time"], 1 + 4 * np.arange(5))
        assert view.with_values("stored").reduce("max", 0).dtype == "i2"


def test_voxel_size_and_origin_follow(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", create_sample((2, 4, 8, 12)))
    with h5py.File(path, "a") as file:
        file["data"].attrs["element_size_um"] = [2.0, 0.5, 0.25]
    with open_dataset(path, layout="TZYX") as view:
        result = view[1, :, 2:, ::2].bin(Y=2, X=3).resize(Z=8)
        assert result.attrs["element_size_um"].tolist() == [1.0, 1.0, 1.5]
        assert [values[0] for values in result.coords.values()] == [-0.5, 1.25, 0.5]


def test_integer_result_declares_its_no_data_value(tmp_path):
    values = np.array([[[65535, 65534]], [[65535, 1]]], "u2")
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, fillvalue=65535)) as view:
        view.reduce("sum", 0).export(tmp_path / "sum.h5")
    with open_dataset(tmp_path / "sum.h5") as view:
        assert (view.read().tolist(), view.attrs["_FillValue"]) == ([[2**32 - 1, 65535]], 2**32 - 1)


def test_labels_are_resized_by_the_nearest_element(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["cell_labels"] = file["relabeled_raw"] = np.array([1, 1, 9, 9, 9, 5], "u2")
    with (
        open_dataset(tmp_path / "in.h5", "cell_labels") as labels,
        open_dataset(tmp_path / "in.h5", "relabeled_raw") as raw,
    ):
        assert labels.resize(2, axes=0).read().tolist() == [1, 9]
        assert "nearest" in labels.resize(2, axes=0).export(tmp_path / "out.h5").notes[0]
        assert (
            raw.resize(2, axes=0).read().tolist() == labels.resize(2, axes=0, method="linear").read().tolist() == [4, 8]
        )


def test_jpeg_rows_are_resized_after_decoding(tmp_path):
    with h5py.File(tmp_path / "episode.h5", "w") as file:
        rows = file.create_dataset("data", (3,), h5py.vlen_dtype("u1"))
        for index, frame in enumerate(create_sample((3, 24, 32, 3), "u1", noise=True)):
            Image.fromarray(frame).save(buffer := io.BytesIO(), "jpeg")
            rows[index] = np.frombuffer(buffer.getvalue(), "u1")
    with open_dataset(tmp_path / "episode.h5", "data") as view:
        frames = view.inflate(algorithm="jpeg")
        assert_matches(frames.resize(H=14, W=40), resize_masked(np.ma.array(frames.read()), (3, 14, 40, 3), "linear"))


@pytest.mark.parametrize(
    ("apply_operator", "message"),
    [
        (lambda view: view.bin(H=0), "at least 1; got 0"),
        (lambda view: view.bin(H=1.5), "must be integers"),
        (lambda view: view.bin(H=5), r"factor 5 exceeds the 4 elements of axis 1 \(H\)"),
        (lambda view: view.bin(Z=2), "no axis 'Z'"),
        (lambda view: view.bin(H=2, Y=2), "twice"),
        (lambda view: view.bin(2), "at least one axis"),
        (lambda view: view.bin([2, 2], axes=0), "2 values for 1 axis"),
        (lambda view: view.bin(2, H=2), "not both"),
        (lambda view: view.bin(H=2, method="median"), "one of mean, sum"),
        (lambda view: view.reduce("max", "height"), "In reduce, 'height' is not an axis"),
        (lambda view: view.reduce("max", 3), "no axis 3"),
        (lambda view: view[:0].reduce("max", 0), "it is empty"),
        (lambda view: view.astype("c8").reduce("max", 0), "Complex"),
        (lambda view: view.resize(W=2**31), "resize needs 1 to"),
        (lambda view: from_array(np.array([b"a"])).reduce("max", 0), "needs numbers"),
    ],
)
def test_bad_argument_is_an_error_when_the_step_is_applied(apply_operator, message):
    with pytest.raises(SlabcutError, match=message):
        apply_operator(from_array(create_sample((3, 4, 5)), layout="FHW"))


@pytest.mark.parametrize(
    "text", ["H=2,W=3", " H = 2 , W = 3 ", "H=2 W=3", "h=2;w=3,", "1=2, -1=3", "\u201cH=2,W=3\u201d"]
)
def test_typed_factors_give_the_same_result(text):
    view = from_array(create_sample((3, 4, 6)), layout="FHW")
    recipe = parse_recipe_options({"bin": text, "bin-method": " Sum", "reduce": " MAX : f "})
    assert_bitwise_equal(view.apply(recipe).read(), view.bin(H=2, W=3, method="sum").reduce("max", "F").read())
    assert "--recipe" not in format_shell_command("in.h5", "/data", Recipe.from_json(recipe.to_json()), "out.h5")


@pytest.mark.parametrize(
    "options", [{"bin": "2"}, {"bin": "H=2.5"}, {"resize": ""}, {"reduce": "max"}, {"bin-method": "sum"}]
)
def test_malformed_option_is_an_error(options):
    with pytest.raises(SlabcutError, match=f"^--{next(iter(options))}"):
        parse_recipe_options(options)


def test_command_applies_the_steps_in_order_and_reports_a_dropped_block(tmp_path, capsys):
    values = create_sample((7, 4, 6))
    for name in "ab":
        write_hdf5(tmp_path / f"{name}.h5", values, (2, 3, 3), labels="FHW")
    options = ["--reduce", "max:W", "--bin", "F=3", "--bin-method", "sum", "--select", "H=1:", "--verify"]
    expected = values[:6, 1:].reshape(2, 3, 3, 6).sum(1, dtype="u4").max(2)
    for sources, output in ((["a.h5"], "one.h5"), (["a.h5", "b.h5"], "{stem}_sum.h5")):
        assert (
            main(["export", *(str(tmp_path / name) for name in sources), "-o", str(tmp_path / output), *options]) == 0
        )
        assert "Binning axis 0 (F) by 3 drops an incomplete last block: 1 of 7 elements." in capsys.readouterr().err
    assert_bitwise_equal(read_hdf5(tmp_path / "one.h5"), expected)
    assert_bitwise_equal(read_hdf5(tmp_path / "b_sum.h5"), expected)


def test_progress_follows_the_input_and_cancellation_stops_the_read(tmp_path, monkeypatch):
    use_small_tiles(monkeypatch, 256)
    values, reports, cancel = create_sample((200, 8, 8)), [], threading.Event()
    projection = from_array(values).bin(2, axes=1).reduce("mean", 0)
    projection.export(tmp_path / "out.npy", progress=lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert reports[-1] == (values.nbytes, values.nbytes)
    assert len(set(reports)) > 3
    with pytest.raises(CancelledError):
        projection.export(tmp_path / "other.npy", progress=lambda done, _: done and cancel.set(), cancel=cancel)
    assert not (tmp_path / "other.npy").exists()


def test_progressive_read_reports_partial_values_and_ends_with_those_of_an_export(monkeypatch, set_config):
    use_small_tiles(monkeypatch, 1024, 64)
    set_config(progress_interval_seconds=0)
    values, reports = np.arange(100.0)[:, None, None] + np.zeros((4, 6)), []
    view = from_array(values).reduce("max", 0)[::-1, 1:].transpose([1, 0]).astype("u1")
    context = ExecutionContext("cpu", thread_count=1)
    result = read_progressively(view.expression, context, lambda *report: reports.append(report))
    assert_bitwise_equal(result, view.read())
    assert len({partial[0, 0] for partial, _ in reports}) > 3
    assert all(partial.shape == view.shape and partial.max() <= 100 * fraction for partial, fraction in reports)


def test_dry_run_shows_the_selected_source_indices(tmp_path, capsys):
    path = write_hdf5(tmp_path / "in.h5", create_sample((7, 4, 6)), labels="FHW")
    assert main(["export", str(path), "--select", "F=1:", "--bin", "F=3", "--dry-run"]) == 0
    output = capsys.readouterr().out
    assert "axis 0 (F): 1:7 of 7, giving 6" in output
    assert "FHW 2x4x6 float32" in output


def test_longest_chain_reads_and_a_longer_one_is_an_error():
    view = from_array(np.ones((2, 3), "u1"))
    for _ in range(15):  # the first cast is a step too, since it applies the mask in the wider type
        view = view.mask([0, 1, 0]).bin(1, axes=0, method="max").astype("u2")
    view = view.mask([0, 1, 0])
    assert view.read().tolist() == [[1, 65535, 1]] * 2
    with pytest.raises(SlabcutError, match="at most 32"):
        view.reduce("sum", 0)
