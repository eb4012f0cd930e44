"""Eiger, NXmx, NXdata, DXchange and labeled volumes as whole files."""

import shutil

import h5py
import numpy as np
import pytest

from slabcut import open_dataset, open_file
from support.helpers import CORPUS_DIRECTORY, requires_corpus
from support.whole_files import BEAM_CENTER, DETECTOR, HIT_INDICES, PIXEL_SIZE, write_eiger_run

SPECIFIC = f"{DETECTOR}/detectorSpecific"


def get_pixel_position(file, row, column):
    """Return the laboratory position in millimeters of the center of a pixel, by the module's transformations."""
    module = file[f"{DETECTOR}/module"]
    steps = [
        1000 * module[name][()] * module[name].attrs["vector"]
        for name in ("slow_pixel_direction", "fast_pixel_direction")
    ]
    return module["module_offset"].attrs["offset"] + (row + 0.5) * steps[0] + (column + 0.5) * steps[1]


@pytest.mark.parametrize("is_virtual", [False, True])
def test_eiger_job_keeps_hits_crops_and_sums(tmp_path, is_virtual):
    source_path, frames = write_eiger_run(tmp_path / "run", is_virtual=is_virtual)
    with open_file(source_path) as file:
        file.select("H=2:20, W=8:").filter("mean > 2").bin(F=10, method="sum").export(
            tmp_path / "hits.nxs", verify=True
        )
    shutil.rmtree(source_path.parent)
    name = "data" if is_virtual else "data_000001"
    with h5py.File(tmp_path / "hits.nxs") as output, open_dataset(tmp_path / "hits.nxs") as reopened:
        group = output[output.attrs["default"]][output["entry"].attrs["default"]]
        assert (group.attrs["signal"], [key for key in group if key.startswith("data")]) == (name, [name])
        is_masked = output[f"{SPECIFIC}/pixel_mask"][()] != 0
        assert np.array_equal(is_masked, frames[0, 2:20, 8:] == 65535)
        expected = frames[HIT_INDICES, 2:20, 8:].reshape(2, 10, 18, 24).sum(axis=1)
        np.testing.assert_array_equal(group[name][()][:, ~is_masked], expected[:, ~is_masked])
        assert np.isnan(reopened.with_values("physical").read()[:, is_masked]).all()
        assert group[name].attrs["slabcut_indices_omega" if is_virtual else "slabcut_indices_F"].tolist() == HIT_INDICES
        hits = np.reshape(HIT_INDICES, (2, 10))
        np.testing.assert_allclose(output["entry/monitor/data"], (1000 + hits).sum(axis=1))
        np.testing.assert_allclose(output["entry/sample/transformations/omega"], hits.mean(axis=1) / 10)
        np.testing.assert_allclose(output["entry/sample/transformations/omega_increment_set"], [1, 1])
        names = ("beam_center_x", "beam_center_y", "count_time", "saturation_value", "bit_depth_image")
        assert [output[DETECTOR][key][()] for key in names] == pytest.approx([12.25, 8.5, 0.09, 40_000, 32])
        names = ("nimages", "ntrigger", "x_pixels_in_detector", "y_pixels_in_detector", "number_of_excluded_pixels")
        assert [output[SPECIFIC][key][()] for key in names] == [2, 1, 24, 18, 25]
        assert output[SPECIFIC]["countrate_correction_lookup_table"].shape == (30,)
        assert output["entry/instrument/beam/incident_wavelength"].attrs["units"] == "angstrom"


@pytest.mark.parametrize(
    ("selection", "factor"), [("H=3:21, W=5:", 1), ("H=1::2, W=4::3", 1), ("H=2:, W=1:", 2), ("H=::-1, W=20:3:-2", 2)]
)
def test_each_output_pixel_keeps_its_position_in_the_laboratory(tmp_path, selection, factor):
    source_path, _ = write_eiger_run(tmp_path)
    with h5py.File(source_path, "a") as file:
        for name, indices in zip(("y_pixel_offset", "x_pixel_offset"), np.indices((24, 32), float), strict=True):
            file[f"{DETECTOR}/{name}"] = indices
    with open_file(source_path) as file:
        file.select(selection).bin(H=factor, W=factor).export(tmp_path / "out.h5")
    with h5py.File(source_path) as source, h5py.File(tmp_path / "out.h5") as output:
        detector, shape = output[DETECTOR], output["entry/data/data_000001"].shape[1:]
        assert tuple(detector["module/data_size"]) == detector["detectorSpecific/pixel_mask"].shape == shape
        for pixel in ((0, 0), (2, 3)):
            source_pixel = [detector[f"{letter}_pixel_offset"][pixel] for letter in "yx"]
            position = get_pixel_position(source, *source_pixel)
            np.testing.assert_allclose(get_pixel_position(output, *pixel), position)
            for letter, index, source_index in zip("yx", pixel, source_pixel, strict=True):
                distance = (index + 0.5 - detector[f"beam_center_{letter}"][()]) * detector[f"{letter}_pixel_size"][()]
                assert abs(distance) == pytest.approx(abs(source_index + 0.5 - BEAM_CENTER[letter]) * PIXEL_SIZE)
        offset = detector["module/module_offset"].attrs["offset"]
        np.testing.assert_allclose(1000 * detector["geometry/translation/distances"][()], offset)


def test_binned_mask_is_the_or_of_its_pixels(tmp_path):
    with open_file(write_eiger_run(tmp_path)[0]) as file:
        mask, view = file[f"{SPECIFIC}/pixel_mask"].read(), file.bin(H=6, W=2)
        expected = np.bitwise_or.reduce(mask.reshape(4, 6, 16, 2), axis=(1, 3))
        np.testing.assert_array_equal(view[f"{SPECIFIC}/pixel_mask"].read(), expected)
        assert view.plan().entries[f"{SPECIFIC}/pixel_mask"].method == "any"


def test_geometry_is_dropped_and_reported_if_pixels_are_not_evenly_spaced(tmp_path):
    with open_file(write_eiger_run(tmp_path)[0]) as file:
        report = file.select(W=[1, 2, 9]).export(tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as output:
        assert not {"beam_center_x", "x_pixel_size", "module"} & set(output[DETECTOR])
        assert output[DETECTOR]["beam_center_y"][()] == BEAM_CENTER["y"]
        assert f"{DETECTOR}/beam_center_x" in output.attrs["slabcut_dropped"]
    assert any("not evenly spaced" in loss for loss in report.losses)


@pytest.fixture
def nxdata_path(tmp_path):
    with h5py.File(path := tmp_path / "scan.nxs", "w") as file:
        file.create_group("entry").attrs["NX_class"] = "NXentry"
        group = file.create_group("entry/plot")
        group.update(counts=np.arange(24.0).reshape(4, 6), counts_errors=np.ones((4, 6)), angle=[1.0, 2, 3, 4])
        group.update(energy=10.0 * np.arange(7), encoder=np.arange(6))
        group.attrs.update(
            NX_class="NXdata", signal="counts", axes=["angle", "energy"], angle_indices=0, encoder_indices=1
        )
    return path


@pytest.mark.parametrize(
    ("selection", "factor", "expected"),
    [("1:5", 1, [10, 20, 30, 40, 50]), ("1:", 2, [10, 30, 50]), ("::4", 1, [5, 45])],
)
def test_bin_edges_follow_the_cut(nxdata_path, selection, factor, expected):
    with open_file(nxdata_path) as file:
        assert file.select(f":, {selection}").bin(energy=factor)["/entry/plot/energy"].read().tolist() == expected


def test_reduction_renumbers_the_axes_and_drops_uncertainties(nxdata_path, tmp_path):
    with open_file(nxdata_path) as file:
        report = file.reduce("sum", axes=[0]).export(tmp_path / "out.nxs")
    with h5py.File(tmp_path / "out.nxs") as output:
        group = output["entry/plot"]
        assert (list(group.attrs["axes"]), list(group.attrs["encoder_indices"])) == (["energy"], [0])
        assert ("angle_indices" in group.attrs, "counts_errors" in group, group["angle"][()]) == (False, False, 2.5)
    assert any("/entry/plot/counts_errors" in loss for loss in report.losses)


def test_labels_are_cropped_with_the_raw_image_and_binned_by_their_mode(tmp_path):
    raw, labels = np.arange(2 * 4 * 4, dtype="u1").reshape(2, 4, 4), np.tile(np.int64([[7, 7], [7, 1]]), (2, 2))
    with h5py.File(tmp_path / "cells.h5", "w") as file:
        file.update(raw=raw, label=labels)
        file["label"].attrs["element_size_um"] = [1.0, 0.5, 0.25]
    with open_file(tmp_path / "cells.h5", layout="CYX") as file:
        file.select("X=2:").bin(Y=2, X=2).export(tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as output:
        np.testing.assert_array_equal(output["raw"], raw[..., 2:].reshape(2, 2, 2, 1, 2).mean(axis=(2, 4)))
        assert (output["label"][()].tolist(), output["label"].dtype) == ([[7], [7]], np.int64)
        assert output["label"].attrs["element_size_um"].tolist() == [1, 1, 0.5]


@requires_corpus
@pytest.mark.parametrize(
    ("name", "selection", "keys"),
    [
        (
            "corpus/tooth.h5",
            "F=10:100:2, X=100:300",
            {
                "exchange/data": np.s_[10:100:2, :, 100:300],
                "exchange/data_dark": np.s_[..., 100:300],
                "exchange/data_white": np.s_[..., 100:300],
                "exchange/theta": np.s_[10:100:2],
            },
        ),
        (
            "samples/diad/k11-18014.nxs",
            "20:90:3, 2:9",
            {
                "entry/imaging/data": np.s_[20:90:3, 2:9],
                "entry/instrument/imaging/data": np.s_[20:90:3, 2:9],
                "entry/instrument/imaging/image_key": np.s_[20:90:3],
                "entry/instrument/gts_theta/value": np.s_[20:90:3],
            },
        ),
        (
            "corpus/plant_two_channel_volume.h5",
            ":, 5:9, 10:40, 20:50",
            {"raw": np.s_[:, 5:9, 10:40, 20:50], "label": np.s_[5:9, 10:40, 20:50]},
        ),
    ],
)
def test_public_file_equals_h5py(tmp_path, name, selection, keys):
    with open_file(path := CORPUS_DIRECTORY.parent / name) as file:
        file.select(selection).export(tmp_path / "out.h5")
    with h5py.File(path) as source, h5py.File(tmp_path / "out.h5") as output:
        for dataset, key in keys.items():
            np.testing.assert_array_equal(output[dataset], source[dataset][key])


def test_end_angles_agree_with_the_summed_increments(tmp_path):
    source_path, _ = write_eiger_run(tmp_path / "run")
    with h5py.File(source_path, "r+") as source:
        motions = source["entry/sample/transformations"]
        motions["omega_end"] = motions["omega"][()] + 0.1
    with open_file(source_path) as file:
        cut = file.bin(F=10, method="sum")
        starts, ends = (cut[f"/entry/sample/transformations/{name}"].read() for name in ("omega", "omega_end"))
    np.testing.assert_allclose(ends - starts, 1)


def test_labels_take_their_mode_as_the_main_dataset_too(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as source:
        source["raw"] = source["label"] = np.array([[1, 1], [1, 9]], "u1")
    with open_file(tmp_path / "in.h5", "label") as file:
        cut = file.bin(2, axes=[0, 1])
        assert (cut["/label"].read().item(), cut["/raw"].read().item()) == (1, 3)
        assert cut.plan().entries["/label"].method == "mode"


@pytest.mark.parametrize(("selection", "factor", "expected"), [("F=[7,3,20]", 1, 30.7), ("F=5:", 10, 30.5)])
def test_start_angle_is_that_of_the_first_kept_frame(tmp_path, selection, factor, expected):
    source_path, _ = write_eiger_run(tmp_path)
    with h5py.File(source_path, "a") as file:
        file["entry/sample/transformations/omega_start"] = 30.0
    with open_file(source_path) as file:
        cut = file.select(selection).bin(F=factor, method="sum")
        assert cut["/entry/sample/transformations/omega_start"].read() == pytest.approx(expected)


def test_signal_that_names_no_member_leads_to_the_joined_parts(tmp_path):
    source_path, _ = write_eiger_run(tmp_path)
    with h5py.File(source_path, "a") as file:
        file["entry/data"].attrs["signal"] = "data"
    with open_file(source_path) as file:
        file.select("F=5:").export(tmp_path / "cut.nxs")
    with h5py.File(tmp_path / "cut.nxs") as output:
        assert output[output.attrs["default"]][output["entry"].attrs["default"]].attrs["signal"] == "data_000001"


@pytest.mark.parametrize("depth", [2, 6])  # with 2 slices of 2 channels, the shapes do not tell Z from C
def test_labels_and_voxel_size_follow_a_layout_with_channels_after_depth(tmp_path, depth):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["raw"], file["seg"] = np.ones((3, depth, 2, 8, 10), "u2"), np.ones((3, depth, 8, 10), "u1")
        file["raw"].attrs["element_size_um"] = [1.5, 0.5, 0.5]
    with open_file(tmp_path / "in.h5") as file:
        cut = file.with_layout("TZCYX").select("Z.value=0:1.5, X=2:").bin(Z=2)
        assert bool(cut.plan().proposals) == (depth == 2)
        (cut.link("/seg=TZYX") if depth == 2 else cut).export(tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as output:
        assert output["raw"].shape == (3, 1, 2, 8, 8)
        assert output["seg"].shape == (3, 1, 8, 8)
        assert [axis.label for axis in output["raw"].dims] == list("TZCYX")
        assert output["raw"].attrs["element_size_um"].tolist() == [3, 0.5, 0.5]


@pytest.mark.parametrize("suffix", [".h5", ".nc", ".zarr"])
def test_projected_file_reopens_with_the_given_layout(tmp_path, suffix):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["raw"] = np.ones((3, 4, 2, 8, 10), "u2")
        file["raw"].attrs["element_size_um"] = [1.5, 0.5, 0.25]
    with open_file(tmp_path / "in.h5", layout="TZCYX") as file:
        file.reduce("max", axis_names="Z").export(tmp_path / f"out{suffix}")
    with open_dataset(tmp_path / f"out{suffix}", "/raw") as output:
        assert output.layout == "TCYX"
        assert {name: values[1] for name, values in output.coords.items()} == {"Y": 0.5, "X": 0.25}
