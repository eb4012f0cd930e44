"""A filter keeps the frames that NumPy's statistics select, and scans them once, on demand."""

import pickle
import threading

import h5py
import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st

from slabcut.app.main import main
from slabcut.engine import CancelledError, SlabcutError, UsageError, export_many, from_array, open_dataset
from slabcut.engine.operators import filtering
from support.helpers import assert_bitwise_equal, read_hdf5

LEVELS = np.array([1, 9, 2, 8, 7, 3, 0, 9])
VALUES = (LEVELS[:, None, None] + np.zeros((4, 6), int)).astype(">u2")
IMAGE_KEYS = np.array([2, 0, 0, 0, 1, 0, 0, 0])


def write_scan(path, values=VALUES):
    """Write `values` with per-frame datasets and a mask of the first row to `path`, and return the dataset's name."""
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("data", data=values, chunks=(2, 4, 3), compression="gzip")
        for axis, label in zip(dataset.dims, "FHW", strict=True):
            axis.label = label
        file.create_dataset("entry/image_key", data=IMAGE_KEYS, fillvalue=0)
        file["monitor"] = np.int16([10, 20, 30, 40, -1, 60, 70, 80])[:, None]
        file["monitor"].attrs.update(scale_factor=0.5, _FillValue=np.int16(-1))
        file["short"], file["mask"] = np.arange(3), np.arange(24).reshape(4, 6) < 6
    return f"{path}::/data"


@pytest.fixture
def view(tmp_path):
    with open_dataset(write_scan(tmp_path / "scan.h5")) as view:
        yield view


@pytest.fixture
def scanned_subjects(monkeypatch):
    """The subject and the frame count of each scan so far."""
    scans, compute_frame_values = [], filtering.compute_frame_values

    def record_scan(expression, subject, axis, context):
        scans.append((subject, expression.shape[axis]))
        return compute_frame_values(expression, subject, axis, context)

    monkeypatch.setattr(filtering, "compute_frame_values", record_scan)
    return scans


@given(
    data=st.data(),
    statistic=st.sampled_from(["mean", "sum", "min", "max", "std"]),
    dtype=st.sampled_from([">i2", "<f4", ">f8"]),
)
def test_statistic_filter_equals_xarray(data, statistic, dtype):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    values, is_invalid = rng.integers(0, 50, (9, 5, 4)).astype(dtype), rng.random((9, 5, 4)) < 0.2
    is_invalid[3] = True
    values[is_invalid] = -1 if dtype == ">i2" else np.nan
    frames = data.draw(st.lists(st.integers(0, 8), min_size=1, max_size=8))
    rows = data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=5))
    array = xarray.DataArray(np.where(is_invalid, np.nan, values), dims=list("FHW")).isel(F=frames, H=rows)
    has_values = array.notnull().any(["H", "W"]).values
    statistics = getattr(array.isel(F=has_values), statistic)(["H", "W"]).values
    threshold = data.draw(st.integers(0, 60)) + 0.12345
    expected_frames = np.array(frames)[has_values][statistics < threshold]
    with h5py.File.in_memory() as file:
        dataset = file.create_dataset("data", data=values, chunks=(2, 3, 4))
        if dtype == ">i2":
            dataset.attrs["_FillValue"] = np.int16(-1)
        view = open_dataset(dataset, layout="FHW").select(F=frames, H=rows).transpose("HFW")
        filtered = view.filter(f"{statistic} < {threshold}").transpose("FHW")
        if expected_frames.size:
            assert_bitwise_equal(filtered.read(), values[expected_frames][:, rows])
            assert np.array_equal(filtered.attrs["slabcut_indices_F"].reshape(-1), expected_frames)
        else:
            with pytest.raises(SlabcutError, match="keeps no frame"):
                filtered.read()


@pytest.mark.parametrize(
    ("selection", "condition", "frames"),
    [
        ("...", "/entry/image_key == 0", [1, 2, 3, 5, 6, 7]),
        ("F=[7,4,0,2]", "entry/image_key == 0", [7, 2]),
        ("F=::-2", "/entry/image_key == 0 and mean > 5", [7, 3, 1]),
        ("...", "/monitor < 25", [0, 1, 2, 3]),
        ("...", "mean >= 2 and mean <= 7", [2, 4, 5]),
    ],
)
def test_conditions_follow_the_selected_frames(view, selection, condition, frames):
    assert_bitwise_equal(view.select(selection).filter(condition).read(), VALUES[frames])


def test_filter_on_another_axis_and_on_a_vector():
    assert from_array(VALUES.T).filter("max > 7", axis=-1).shape == (6, 4, 3)
    assert from_array(LEVELS).filter("mean > 7").read().tolist() == [9, 8, 9]


def test_scan_is_deferred_and_runs_once(view, scanned_subjects):
    filtered = view.filter("mean > 5 and /entry/image_key == 0")
    first, binned = filtered[0], filtered.bin(H=2).on("cpu")
    assert not scanned_subjects
    assert (first.shape, binned.shape, len(filtered)) == ((4, 6), (3, 2, 6), 3)
    assert_bitwise_equal(pickle.loads(pickle.dumps(filtered))[1:].read(), VALUES[[3, 7]])
    assert scanned_subjects == [("/entry/image_key", 8), ("mean", 6)]
    assert [step.op for step in binned.recipe.steps] == ["filter", "bin"]
    assert_bitwise_equal(view.apply(binned.resolved_recipe).read(), binned.read())


def test_later_step_that_needs_the_frame_count(view):
    assert_bitwise_equal(view.filter("mean == 8").squeeze("F").read(), VALUES[3])
    assert_bitwise_equal(view.filter("mean > 7").select(F=[False, True, False]).read(), VALUES[[3]])


def test_scan_is_cancellable_and_can_be_repeated(view, tmp_path):
    filtered, cancel = view.filter("mean > 5"), threading.Event()
    cancel.set()
    for run in (filtered.read, filtered.resolve, lambda cancel: filtered.export(tmp_path / "out.h5", cancel=cancel)):
        with pytest.raises(CancelledError):
            run(cancel=cancel)
    assert len(filtered) == 4


@pytest.mark.parametrize(
    ("create_view", "message"),
    [
        (lambda view: view.filter("maen > 1"), "'maen' is neither"),
        (lambda view: view.filter("/short > 1"), "each of the 8 stored"),
        (lambda view: view.filter("/mask > 1"), "each of the 8 stored"),
        (lambda view: view.filter("mean > 1", "Q"), "Q"),
        (lambda view: view.filter("mean >"), "finite number"),
        (lambda view: view.bin(F=2).filter("/monitor > 1"), "before that step"),
        (lambda view: view[0, 0, 0].filter("mean > 1"), "scalar"),
        (lambda view: view.filter("mean > 1").bin(H=5), "exceeds"),
        (lambda view: view.filter("mean > 1").select("F=[1,"), "square brackets"),
    ],
)
def test_invalid_filter_fails_before_any_scan(view, scanned_subjects, create_view, message):
    with pytest.raises(SlabcutError, match=message):
        create_view(view)
    assert not scanned_subjects


def test_filter_that_keeps_nothing_gives_the_range(view):
    with pytest.raises(SlabcutError, match=r"keeps no frame: max runs from 0 to 9 in 8 frames") as error:
        view.filter("max > 9").read()
    assert not isinstance(error.value, UsageError)


def test_command_line_masks_then_filters_then_bins(tmp_path):
    values = VALUES.copy()
    values[:, 0] = 1000
    options = ["--bin", "F=2", "--filter", "max < 8 and min > 0", "--mask", "/mask", "--select", "F=~[0]"]
    values[[1, 3], 1:] = 5
    assert main(["export", write_scan(tmp_path / "in.h5", values), *options, "-o", str(tmp_path / "out.h5")]) == 0
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["data"][:, 1, 0].tolist() == [3.5, 6]
        assert file["data"].attrs["slabcut_indices_F"].tolist() == [1, 2, 3, 4]  # the bin drops frame 5


def test_batch_resolves_the_filter_for_each_source(view, tmp_path, scanned_subjects):
    sources = [write_scan(tmp_path / "a.h5"), write_scan(tmp_path / "b.h5", VALUES[::-1])]
    recipe = view.filter("mean > 7").recipe
    export_many(sources, str(tmp_path / "{stem}_out.h5"), recipe, workers=0)
    with h5py.File(tmp_path / "b_out.h5") as file:
        assert file["data"].attrs["slabcut_indices_F"].tolist() == [0, 4, 6]
    export_many(sources, tmp_path / "stack.h5", recipe, stack=True, workers=0)
    assert_bitwise_equal(read_hdf5(tmp_path / "stack.h5"), np.stack([VALUES[[1, 3, 7]]] * 2).astype(">u2"))
    assert len(scanned_subjects) == 4
