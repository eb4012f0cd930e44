"""Every data format that slabcut writes reopens with the same values, axes and calibration."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from slabcut.engine import open_dataset
from slabcut.engine.formats.output_spec import CSV, FORMATS, OME_TIFF, OME_ZARR, PACKED, TIFF
from support.helpers import create_sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DATA_FORMATS = [format for format in FORMATS if not format.is_rendered and format is not CSV]
UNITS = {"T": ["s", "days since 2001-01-01"], "Z": ["um"], "Y": ["nm", "um"], "X": ["um", "degrees_east"]}
NAMES = {"T": "time", "C": "channel", "Z": "depth", "Y": "row", "X": "column"}
OME_LETTERS = str.maketrans("FDHW", "TZYX")


@st.composite
def draw_coordinates(draw, letter, extent):
    """Draw the values and the attributes of the coordinates of an axis, or None."""
    kind = draw(st.sampled_from(["none", "uniform", "irregular"]))
    if kind == "none":
        return None
    if letter == "C":
        return np.array([f"dye {index}" for index in range(extent)], h5py.string_dtype()), {}
    steps = np.arange(extent) ** (2 if kind == "irregular" else 1)
    attributes = {"units": draw(st.sampled_from(UNITS[letter]))}
    attributes |= {"calendar": "noleap"} if "since" in attributes["units"] else {}
    return draw(st.sampled_from([0, -7.5])) + draw(st.sampled_from([0.325, -2.0])) * steps, attributes


def write_source(path, data, layout, is_scaled):
    shape = [data.draw(st.integers(1, 5)) for _ in layout]
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("data", data=create_sample(shape, data.draw(st.sampled_from(["u1", "i2", "f4"]))))
        if data.draw(st.booleans()):
            dataset.attrs.update(
                {"missing_value": dataset[(0,) * len(shape)], **({"scale_factor": 0.5} if is_scaled else {})}
            )
        if has_voxel_size := "Z" in layout and data.draw(st.booleans()):
            dataset.attrs["element_size_um"] = [2, 0.5, 0.25]
        for dimension, letter, extent in zip(dataset.dims, layout, shape, strict=True):
            dimension.label, ome_letter = letter, letter.translate(OME_LETTERS)
            if has_voxel_size and ome_letter in "ZYX":
                continue
            if coordinates := data.draw(draw_coordinates(ome_letter, extent)):
                scale = file.create_dataset(NAMES[ome_letter], data=coordinates[0])
                scale.attrs.update(coordinates[1])
                scale.make_scale(NAMES[ome_letter])
                dimension.attach_scale(scale)


@pytest.mark.parametrize("format", DATA_FORMATS, ids=lambda format: format.name)
@settings(max_examples=6, phases=[Phase.generate])  # shrinking would repeat exports for minutes
@given(data=st.data())
def test_export_reopens_unchanged(format, data):
    layouts = ["YX", "FHW", "ZYX", "CYX", "TCZYX", *["FHWC", "TZCYX"] * (format is not OME_ZARR)]
    layout = data.draw(st.sampled_from(layouts))
    options = {"packed": "lz4"} if format is PACKED else {}
    if format.compressions:
        options["compression"] = data.draw(st.sampled_from(format.compressions))
    with tempfile.TemporaryDirectory() as directory:
        write_source(Path(directory, "in.h5"), data, layout, format.supports_scaling)
        with open_dataset(Path(directory, "in.h5"), "data") as source:
            view = source[tuple(data.draw(st.sampled_from([np.s_[:], np.s_[-2:], np.s_[::-2]])) for _ in layout)]
            assume(format is not OME_TIFF or layout[-1] != "C" or view.shape[-1] > 1)
            view.export(output := Path(directory, f"out{format.suffixes[0]}"), **options)
            with open_dataset(output) as reopened:
                if format is TIFF and reopened.layout != view.layout:  # ImageJ has one order of axes
                    assert sorted(reopened.layout) == sorted(view.layout)
                    reopened = reopened.transpose(view.layout)
                assert reopened.dtype == view.dtype
                np.testing.assert_array_equal(reopened.read(), view.read(), strict=True)
                if format.stores_metadata:
                    assert_same_calibration(reopened, view)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_layout_letter_survives_a_name_that_implies_another(tmp_path, suffix):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("data", data=create_sample((2, 3, 4)))
        for dimension, letter in zip(dataset.dims, "CYX", strict=True):
            dimension.label = letter
        scale = file.create_dataset("row", data=np.arange(3.0))
        scale.make_scale("row")
        dataset.dims[1].attach_scale(scale)
    with open_dataset(tmp_path / "in.h5", "data") as view:
        view.export(output := tmp_path / f"out{suffix}")
    with open_dataset(output) as reopened:
        assert (reopened.layout, reopened.dims[1]) == ("CYX", "row")


def assert_same_calibration(actual, expected):
    assert (actual.layout, actual.dims, list(actual.coords)) == (expected.layout, expected.dims, list(expected.coords))
    for name, values in expected.coords.items():
        if values.dtype.hasobject:
            assert list(actual.coords[name]) == list(values)
        else:
            np.testing.assert_allclose(actual.coords[name], values, rtol=1e-11, atol=1e-11)
        for key in ("units", "calendar"):
            assert actual.coord_attrs[name].get(key) == expected.coord_attrs[name].get(key)
    if "element_size_um" in expected.attrs:
        np.testing.assert_allclose(actual.attrs["element_size_um"], expected.attrs["element_size_um"])
    np.testing.assert_array_equal(*(view.with_values("physical").read() for view in (actual, expected)))
