"""OME-Zarr images, labels and plates as sources."""

import numpy as np
import pytest
import tifffile
import zarr

from slabcut.engine import SlabcutError, open_dataset, open_file
from slabcut.engine.sources.base import ResolutionLevel
from support.array_files import set_ome_metadata, write_labeled_image, write_ome_image
from support.helpers import CORPUS_DIRECTORY, assert_bitwise_equal, create_sample, read_hdf5, requires_corpus

VALUES = create_sample((2, 3, 8, 10))


@pytest.fixture(params=[2, 3], ids=["0.4", "0.5"])
def zarr_format(request):
    return request.param


@pytest.mark.parametrize("edit", ["label", "translation", "unitless scale"])
def test_edited_metadata_of_an_export_overrides_its_record(tmp_path, edit):
    metadata = {"axes": "CZYX", "PhysicalSizeX": 0.5, "Channel": {"Name": ["a", "b"]}}
    tifffile.imwrite(path := tmp_path / "in.ome.tif", VALUES, metadata=metadata)
    with open_dataset(path) as view:
        view[..., 2:].export(output := tmp_path / "out.ome.zarr")
    group = zarr.open_group(output)
    ome = group.attrs["ome"]
    scale, translation = ome["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    if edit == "label":
        ome["omero"]["channels"][0]["label"] = "DAPI"
    elif edit == "translation":
        translation["translation"][-1] = 0
    else:
        scale["scale"][-1] = 3
        del ome["multiscales"][0]["axes"][-1]["unit"]
    group.attrs["ome"] = ome
    with open_dataset(output) as view:
        assert list(view.coords[view.dims[0]]) == ["DAPI" if edit == "label" else "a", "b"]
        expected = {"label": [1, 1.5], "translation": [0, 0.5], "unitless scale": [1, 4]}[edit]
        assert view.coords[view.dims[-1]][:2].tolist() == expected
    with open_dataset(path) as view, pytest.raises(SlabcutError, match="root attribute 'ome'"):
        view.export(output, overwrite=True)


def test_image_has_its_calibration_channels_levels_and_labels(tmp_path, zarr_format):
    path = write_labeled_image(tmp_path / "in.ome.zarr", VALUES, zarr_format)
    with open_dataset(path) as view:
        source = view.expression.source
        assert (view.layout, source.metadata.element_size) == ("CZYX", (2, 0.5, 0.5))
        assert (list(view.coords["c"]), source.metadata.axes[0].colors) == (["DAPI", "GFP"], ("#0000ff", "#00ff00"))
        assert_bitwise_equal(view.select("C.value=GFP, x.value=11:12").read(), VALUES[1, ..., 2:5])
        assert source.find_resolution_levels() == (ResolutionLevel("/1", (2, 3, 4, 5), (1, 1, 2, 2), (0, 0, 0.5, 0.5)),)
    with open_dataset(path, "1") as view:
        assert view.coords["x"].tolist() == [10.25, 11.25, 12.25, 13.25, 14.25]
    with open_dataset(path, "labels") as view:
        assert view.layout == "ZYX"
        np.testing.assert_array_equal(view.read(), VALUES[0] % 3)


def test_plate_lists_its_fields_and_opens_wells_and_stacks(tmp_path, zarr_format):
    root = zarr.open_group(path := tmp_path / "plate.zarr", zarr_format=zarr_format)
    set_ome_metadata(root, plate={"wells": [{"path": "A/1"}, {"path": "A/2"}]})
    for index in (1, 2):
        set_ome_metadata(well := root.create_group(f"A/{index}"), well={"images": [{"path": "0"}]})
        write_ome_image(well.create_group("0"), VALUES + index)
    with pytest.raises(SlabcutError, match=r"several datasets.*\n  /A/1/0/0 .*\n  /A/2/0/0 [^\n]*$"):
        open_dataset(path)
    with open_dataset(path, "A/2") as view:
        assert_bitwise_equal(view.read(), VALUES + 2)
    with open_dataset(path, "A/*/0/0") as view:
        assert (view.layout, view.coords["x"][0]) == ("FCZYX", 10)
        assert_bitwise_equal(view.read(), np.stack([VALUES + 1, VALUES + 2]))
    with open_file(path) as file:
        file.select("X=2:4").export(tmp_path / "out.h5")
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5", "A/2/0/0"), VALUES[..., 2:4] + 2)


@pytest.mark.parametrize(
    "multiscale",
    [
        {"axes": 7},
        {"axes": [{"name": "x"}]},
        {
            "axes": list("czyx"),
            "datasets": [{"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1]}]}],
        },
    ],
)
def test_malformed_calibration_does_not_prevent_opening(tmp_path, multiscale):
    root = zarr.open_group(tmp_path / "in.zarr")
    root.create_array("0", data=VALUES)
    set_ome_metadata(root, multiscales=[{"datasets": [{"path": "0"}], **multiscale}], omero={"channels": 3})
    with open_dataset(tmp_path / "in.zarr") as view:
        assert not view.coords
        assert_bitwise_equal(view.read(), VALUES)


def test_whole_file_cut_follows_into_the_labels(tmp_path, zarr_format):
    with open_file(write_labeled_image(tmp_path / "in.ome.zarr", VALUES, zarr_format)) as file:
        report = file.select("C=1:, X=2:8").export(tmp_path / "out.h5")
        file.select("C=1:, X=2:8").bin(X=2).export(tmp_path / "out.zarr")
    with open_dataset(tmp_path / "out.h5", "0") as view:
        assert (list(view.coords["c"]), view.coords["x"][0]) == (["GFP"], 11)
    for path in ("/", "labels"):
        with open_dataset(tmp_path / "out.zarr", path) as view:
            assert (view.expression.source.convention, view.coords["x"].tolist()) == ("OME-Zarr", [11.25, 12.25, 13.25])
            assert list(view.coords.get("c", ["GFP"])) == ["GFP"]
    ome_zarr_models = pytest.importorskip("ome_zarr_models.v05")
    assert ome_zarr_models.Image.from_zarr(zarr.open_group(tmp_path / "out.zarr")).labels
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5", "0"), VALUES[1:, ..., 2:8])
    np.testing.assert_array_equal(read_hdf5(tmp_path / "out.h5", "labels/cells/0"), VALUES[0, ..., 2:8] % 3)
    assert "coarser level" in " ".join(report.losses)


@requires_corpus
def test_public_store_equals_the_public_ome_tiff():
    directory = CORPUS_DIRECTORY.with_name("samples")
    with (
        open_dataset(directory / "bioformats2raw_v2.zarr") as view,
        open_dataset(directory / "multi-channel.ome.tif") as tiff,
    ):
        assert (view.layout, tiff.layout) == ("TCZYX", "CYX")
        assert_bitwise_equal(view.squeeze_all().read(), tiff.read())
