"""Whole files as an OME-Zarr image with labels."""

import h5py
import numpy as np
import pytest
import zarr

from slabcut.engine import SlabcutError, export_many, open_dataset, open_file

RAW = np.random.default_rng(0).integers(0, 200, (2, 4, 12, 16)).astype("u2")
LABEL = np.kron(np.arange(12).reshape(1, 3, 4), np.ones((4, 4, 4))).astype("u4") * 7


@pytest.fixture
def source(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["raw"], file["label"], file["notes"] = RAW, LABEL, np.arange(5)
        file["raw"].attrs["element_size_um"], file.attrs["operator"] = [2.0, 0.5, 0.5], "unknown"
    with open_file(tmp_path / "in.h5") as view:
        yield view.with_layout("CZYX")


def read_metadata(path):
    attributes = zarr.open_group(path, mode="r").attrs
    return attributes.get("ome", attributes)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_labels_share_the_cut_the_levels_and_the_calibration(source, tmp_path, version):
    path = tmp_path / "out.ome.zarr"
    report = source.select("Y=4:, X=4:").export(path, pyramid=2, ome_version=version, verify=True)
    assert read_metadata(path / "labels")["labels"] == ["label"]
    image, label = read_metadata(path), read_metadata(path / "labels/label")
    assert label["image-label"]["source"] == {"image": "../../"}
    assert [item["multiscales"][0]["name"] for item in (image, label)] == ["out", "label"]
    # napari aligns layers by their last axes, after it has split the image's channels.
    assert label["multiscales"][0]["axes"] == image["multiscales"][0]["axes"][1:]
    assert label["multiscales"][0]["datasets"][1]["coordinateTransformations"] == [
        {"type": "scale", "scale": [2, 1, 1]},
        {"type": "translation", "translation": [0, 2.25, 2.25]},
    ]
    assert image["multiscales"][0]["datasets"][1]["coordinateTransformations"] == [
        {"type": "scale", "scale": [1, 2, 1, 1]},
        {"type": "translation", "translation": [0, 0, 2.25, 2.25]},
    ]
    np.testing.assert_array_equal(zarr.open_array(path / "0"), RAW[..., 4:, 4:])
    np.testing.assert_array_equal(zarr.open_array(path / "labels/label/1"), LABEL[:, 4::2, 4::2])
    assert "/notes" in report.losses[0]
    assert "operator" in report.losses[1]


def test_projection_reopens_and_is_cut_again(source, tmp_path):
    report = source.reduce("max", axis_names="Z").export(path := tmp_path / "out.ome.zarr", pyramid=3)
    assert any("The labels /label are projected by their mode" in loss for loss in report.losses)
    with open_file(path) as view:
        view.select("X=8:").export(second_path := tmp_path / "second.ome.zarr", pyramid=2, shards="auto", verify=True)
    with open_dataset(second_path) as image, open_dataset(second_path, "labels/label") as label:
        np.testing.assert_array_equal(image.read(), RAW.max(1)[..., 8:])
        np.testing.assert_array_equal(label.read(), LABEL[0, :, 8:])
        assert [level.shape for level in label.expression.source.find_resolution_levels()] == [(6, 4)]


def test_unnamed_channels_have_their_display_range(source, tmp_path):
    source.export(path := tmp_path / "out.ome.zarr")
    channels = read_metadata(path)["omero"]["channels"]
    assert [(item["window"]["start"], item["window"]["end"]) for item in channels] == [
        (values.min(), values.max()) for values in RAW
    ]
    assert not any("label" in item for item in channels)


def test_axes_are_reordered(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["raw"], file["label"] = np.moveaxis(RAW, 0, -1), LABEL
    with open_file(tmp_path / "in.h5") as view:
        report = view.with_layout("ZYXC").export(path := tmp_path / "out.ome.zarr", chunks=(4, 6, 8, 1))
    assert "reordered to CZYX" in report.format
    np.testing.assert_array_equal(zarr.open_array(path / "0"), RAW)
    assert zarr.open_array(path / "labels/label/0").chunks == (4, 6, 8)


def test_batch_resumes_unless_a_label_chunk_is_lost(source, tmp_path):
    def export_once():
        settings = {"skip_existing": True, "overwrite": True, "workers": 0, "pyramid": 2}
        recipe = source.include("*").recipe
        return export_many(tmp_path / "in.h5", tmp_path / "{stem}.ome.zarr", recipe, **settings).outcomes[0].status

    assert [export_once(), export_once()] == ["written", "skipped"]
    (tmp_path / "in.ome.zarr/labels/label/1/c/0/0/0").unlink()
    assert export_once() == "written"


def test_main_array_must_be_an_image(source, tmp_path):
    with pytest.raises(SlabcutError, match="needs the axes Y and X"):
        source.reduce("max", axis_names="Y").export(tmp_path / "out.ome.zarr")
