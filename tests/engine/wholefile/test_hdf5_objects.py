"""Every kind of HDF5 object survives the cut of a whole file."""

import shutil

import h5py
import numpy as np
import pytest

from slabcut import SlabcutError, open_file

FRAMES = np.arange(10 * 6 * 4, dtype="u2").reshape(10, 6, 4)
COMPOUND = np.dtype([("index", "i2"), ("position", ">f4", (2,))])


@pytest.fixture
def source_path(tmp_path):
    (tmp_path / "source").mkdir()
    with h5py.File(tmp_path / "source" / "other.h5", "w") as file:
        file["monitor"], file["notes/text"] = np.arange(10.0), "unrelated"
    with h5py.File(path := tmp_path / "source" / "scan.h5", "w", track_order=True) as file:
        frames = file.create_dataset(
            "z/frames", data=FRAMES, chunks=(2, 6, 4), compression="gzip", maxshape=(None, 6, 4)
        )
        frames.attrs.update({"gain": np.float16(2), "max": 239, "unit": np.bytes_("counts")})
        file["time"] = np.arange(10) / 2
        file["time"].make_scale("time")
        frames.dims[0].attach_scale(file["time"])
        file["named_type"] = COMPOUND
        file.create_dataset(
            "table", data=np.array([(i, (i, -i)) for i in range(10)], COMPOUND), dtype=file["named_type"]
        )
        file["names"] = np.array([f"fr\u00e4me {i}" for i in range(10)], h5py.string_dtype())
        ragged = file.create_dataset("ragged", (10,), h5py.vlen_dtype("i4"))
        for index in range(10):
            ragged[index] = np.arange(index)
        file["empty"], file["scalar"] = h5py.Empty("f4"), 1.5
        file["z/loop"], file["hard"] = file["z"], frames
        file["soft"], file["dangling"] = h5py.SoftLink("z/loop/frames"), h5py.SoftLink("/absent")
        file["monitor"], file["notes"] = (h5py.ExternalLink("other.h5", name) for name in ("/monitor", "/notes"))
        file["missing"] = h5py.ExternalLink("absent.h5", "/data")
        file["references"] = np.array([frames.ref, file["scalar"].ref], h5py.ref_dtype)
        regions = {"inside": frames.regionref[1:5, 1], "outside": frames.regionref[9], "group": file["z"].ref}
        file["scalar"].attrs.update(regions)
        file.attrs.update({"large": np.arange(20_000.0), "none": h5py.Empty("i1"), "words": ["a", "bc"]})
    return path


def export_frames(source_path, output_path, *exclusions):
    with open_file(source_path, "/z/frames") as file:
        return file.select("2:8:2").link("auto").exclude(*exclusions).export(output_path, verify=True)


def test_values_types_and_attributes_survive(source_path, tmp_path):
    report = export_frames(source_path, tmp_path / "out.h5")
    with h5py.File(source_path) as source, h5py.File(tmp_path / "out.h5") as output:
        assert set(output) == set(source)
        for path in ("z/frames", "time", "table", "names", "monitor"):
            np.testing.assert_array_equal(output[path], source[path][2:8:2])
            assert output[path].id.get_type() == source[path].id.get_type()
        assert [row.tolist() for row in output["ragged"]] == [list(range(count)) for count in (2, 4, 6)]
        assert h5py.Datatype(output["table"].id.get_type()) == output["named_type"]
        assert (output["empty"].shape, output["scalar"][()]) == (None, 1.5)
        frames = output["z/frames"]
        assert (frames.compression, frames.chunks, frames.maxshape) == ("gzip", (2, 6, 4), (None, 6, 4))
        assert frames.dims[0][0] == output["time"]
        assert h5py.h5ds.is_attached(frames.id, output["time"].id, 0)
        assert (frames.attrs["gain"].dtype, frames.attrs["unit"]) == (np.float16, b"counts")
        assert list(output.attrs)[:3] == ["large", "none", "words"]
        np.testing.assert_array_equal(output.attrs["large"], source.attrs["large"])
        assert "max" not in frames.attrs
        assert output.attrs["slabcut_dropped"] == "/z/frames@max"
    assert "Dropped attributes that the cut makes false: /z/frames@max." in report.losses


def test_links_survive_and_cut_external_data_is_embedded(source_path, tmp_path):
    report = export_frames(source_path, tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as output:
        assert output["hard"] == output["soft"] == output["z/frames"]
        assert output["z/loop"] == output["z"]
        links = {name: output.get(name, getlink=True) for name in output}
        assert (links["soft"].path, links["dangling"].path) == ("z/loop/frames", "/absent")
        assert isinstance(links["monitor"], h5py.HardLink)
        assert (links["notes"].filename, links["missing"].filename) == ("source/other.h5", "absent.h5")
        assert output["notes/text"][()] == b"unrelated"
    assert "Links that still lead to other files: /notes." in report.losses
    assert "Links that are broken, as in the source: /dangling, /missing." in report.losses


def test_references_point_into_the_output(source_path, tmp_path):
    report = export_frames(source_path, tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as output:
        assert [output[reference] for reference in output["references"]] == [output["hard"], output["scalar"]]
        attributes = output["scalar"].attrs
        assert output[attributes["group"]] == output["z"]
        np.testing.assert_array_equal(output["hard"][attributes["inside"]].ravel(), FRAMES[[2, 4], 1].ravel())
        assert not attributes["outside"]
    assert any("outside of /scalar, 1 of the references became null" in loss for loss in report.losses)


def test_excluded_object_keeps_its_other_hard_link_and_loses_its_soft_links(source_path, tmp_path):
    export_frames(source_path, tmp_path / "out.h5", "/z", "time")
    with h5py.File(tmp_path / "out.h5") as output:
        assert not {"z", "time", "soft"} & set(output)
        np.testing.assert_array_equal(output["hard"], FRAMES[2:8:2])
        assert "DIMENSION_LIST" not in output["hard"].attrs


def test_integer_index_removes_the_axis_and_its_scale(source_path, tmp_path):
    with open_file(source_path, "/z/frames") as file:
        file.select("3").link("auto").export(tmp_path / "out.h5", verify=True)
    with h5py.File(tmp_path / "out.h5") as output:
        np.testing.assert_array_equal(output["hard"], FRAMES[3])
        assert (output["time"][()], output["names"][()].decode()) == (1.5, "fr\u00e4me 3")
        assert not output["time"].is_scale


def test_virtual_dataset_becomes_real_data(source_path, tmp_path):
    layout = h5py.VirtualLayout(FRAMES.shape, FRAMES.dtype)
    layout[:] = h5py.VirtualSource("scan.h5", "/hard", FRAMES.shape)
    with h5py.File(path := source_path.with_name("virtual.h5"), "w") as file:
        file.create_virtual_dataset("data", layout).attrs["note"] = "kept"
    with open_file(path) as file:
        with pytest.raises(SlabcutError, match="source"):
            file.export(source_path, overwrite=True)
        file.select(":, 1:3").export(tmp_path / "out.h5")
    shutil.rmtree(source_path.parent)
    with h5py.File(tmp_path / "out.h5") as output:
        np.testing.assert_array_equal(output["data"], FRAMES[:, 1:3])
        assert (output["data"].is_virtual, output["data"].attrs["note"]) == (False, "kept")
