"""Main dataset, axes, voxel size and invalid values under each HDF5 convention."""

import json
import re

import h5py
import numpy as np
import pytest

from slabcut.app.main import main
from slabcut.engine import SlabcutError, open_dataset
from slabcut.engine.formats.hdf5.catalog import listing
from slabcut.engine.model.coordinates import compute_aspect_ratio, preload_coordinates
from support.helpers import CORPUS_DIRECTORY, assert_bitwise_equal, create_sample, requires_corpus

VALUES = create_sample((4, 5, 6))
XML_TEMPLATE = """<?xml version="1.0" encoding="UTF-8"?><SpimData><SequenceDescription><ViewSetups>{}</ViewSetups>
</SequenceDescription></SpimData>"""
SETUP_TEMPLATE = "<ViewSetup><id>{}</id><voxelSize><unit>µm</unit><size>0.5 0.25 2</size></voxelSize></ViewSetup>"


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        yield file


def add_node(file, path, values=None, **attributes):
    """Create a dataset of `values` at `path`, or a group if `values` is None, and return it with `attributes` set."""
    node = file.require_group(path) if values is None else file.create_dataset(path, data=values)
    node.attrs.update(attributes)
    return node


def read_summary(file, path):
    return listing.read_details(file, listing.read_entry(file, path)).dataset_summary


def create_axistags(keys, **resolutions):
    """Return ilastik's JSON for the axis `keys`, with `resolutions` by key."""
    return json.dumps({"axes": [{"key": key, "typeFlags": 2, "resolution": resolutions.get(key, 0)} for key in keys]})


@pytest.mark.parametrize(
    ("shape", "attributes", "layout", "convention_names"),
    [
        ((4, 5, 3), {"CLASS": "IMAGE", "IMAGE_SUBCLASS": "IMAGE_TRUECOLOR"}, "HWC", "HDF5 image"),
        (
            (3, 4, 5),
            {"CLASS": np.bytes_("IMAGE"), "IMAGE_SUBCLASS": "IMAGE_TRUECOLOR", "INTERLACE_MODE": ["INTERLACE_PLANE"]},
            "CHW",
            "HDF5 image",
        ),
        ((4, 5), {"CLASS": "IMAGE"}, "HW", "HDF5 image"),
        ((4, 5, 6), {"CLASS": "IMAGE"}, "", ""),
        ((4, 5, 6), {"axistags": create_axistags("txy")}, "TXY", "ilastik axistags"),
        ((4, 5, 6), {"axistags": create_axistags("txy"), "DIMENSION_LABELS": list("ZYX")}, "ZYX", "dimension labels"),
        (
            (4, 5, 6),
            {"axistags": create_axistags("txy"), "DIMENSION_LABELS": ["x", "", ""]},
            "X?Y",
            "dimension labels ilastik axistags",
        ),
        *(
            ((4, 5), {"axistags": text}, "", "")
            for text in (create_axistags("txy"), "{", "[]", '{"axes": [1, 2]}', "[" * 50_000)
        ),
        ((4, 5), {"MATLAB_class": "double"}, "WH", "MATLAB"),
        ((3, 4, 5), {"MATLAB_class": "uint8"}, "CWH", "MATLAB"),
        ((6, 4, 5), {"MATLAB_class": "single"}, "?WH", "MATLAB"),
        ((6, 3, 4, 5), {"MATLAB_class": "uint8"}, "FCWH", "MATLAB"),
        ((1, 5), {"MATLAB_class": "double"}, "", ""),
        ((4, 5), {"MATLAB_class": "char"}, "", ""),
        ((4, 5, 6), {"interpretation": "image"}, "FHW", "NeXus"),
        ((4, 5, 3), {"interpretation": "rgb-image"}, "HWC", "NeXus"),
        ((4, 5, 6), {"interpretation": "image", "axes": "time:y:x"}, "TYX", "NeXus"),
        ((2, 3, 4, 5), {"interpretation": "image", "axes": "y:x:.:."}, "??HW", "NeXus"),
        ((4, 5), {"interpretation": "spectrum"}, "", ""),
        ((4,), {"interpretation": "image"}, "", ""),
        ((4, 5, 6), {"image_nr_low": 1}, "FHW", "Eiger/NXmx"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_attributes_determine_layout(file, shape, attributes, layout, convention_names):
    values = create_sample(shape)
    view = open_dataset(add_node(file, "data", values, **attributes))
    assert (view.layout, " ".join(read_summary(file, "/data").layout_sources)) == (layout, convention_names)
    assert_bitwise_equal(view.read(), values)
    assert open_dataset(file["data"], layout="ABCD"[: len(shape)]).layout == "ABCD"[: len(shape)]


def add_nexus_entry(file, entry="entry", **attributes):
    """Add the NXentry `entry` with a larger decoy dataset, and return its NXdata group, which has `attributes`."""
    add_node(file, entry, NX_class="NXentry")
    add_node(file, f"{entry}/larger", np.zeros(999))
    add_node(file, f"{entry}/plot/counts", VALUES)
    return add_node(file, f"{entry}/plot", NX_class="NXdata", **attributes)


def test_nexus_defaults_are_followed_without_a_search(file, monkeypatch):
    monkeypatch.delattr(listing, "_iter_entries_with_nodes")
    add_nexus_entry(file, "one", signal="counts")
    assert listing.find_main_data(file) == "/one/plot/counts"
    add_nexus_entry(file, "two")["counts"].attrs["signal"] = np.int32(1)
    with pytest.raises(SlabcutError, match=r"(?s)several.*/one/plot/counts.*/two/plot/counts"):
        listing.find_main_data(file)
    assert listing.find_default_entry(file).path == "/one/plot/counts"
    file.attrs["default"] = np.bytes_("two")
    assert (listing.find_main_data(file), listing.find_main_data(file, "/one")) == (
        "/two/plot/counts",
        "/one/plot/counts",
    )


@pytest.mark.parametrize("default", ["gone", ".", "/", "loop", "note", 5])
def test_invalid_nexus_default_is_ignored(file, default):
    file["loop"], file["note"], file["data"] = h5py.SoftLink("/loop"), "text", VALUES
    file.attrs.update(default=default, signal="note")
    assert listing.find_main_data(file) == "/data"


def test_dangling_signal_link_raises_instead_of_opening_an_axis(file):
    add_node(file, "entry", NX_class="NXentry")
    add_node(file, "entry/data", NX_class="NXdata", signal="data").update(
        data=h5py.ExternalLink("gone.h5", "/x"), x=[1, 2]
    )
    with pytest.raises(SlabcutError, match=r"link to gone\.h5"):
        open_dataset(file.filename)


def test_nexus_axis_names_from_axes_indices_and_legacy_attributes(file):
    group = add_nexus_entry(file, signal="counts", axes="angle")
    group.update(angle=np.arange(4.0), tof=np.arange(7), other=np.arange(6))

    def get_axis_names():
        return [axis.name for axis in read_summary(file, "/entry/plot/counts").axes]

    assert get_axis_names() == ["angle", "", ""]
    group.attrs.update(axes=["tof", "angle"], tof_indices="2", angle_indices=[0])
    assert get_axis_names() == ["angle", "", "tof"]
    del group.attrs["signal"], group.attrs["axes"]
    group["counts"].attrs.update(signal="1", offset=[1.0, 0, 0])
    group["other"].attrs.update(axis=1)
    group["tof"].attrs.update(axis=1, primary=1)
    assert get_axis_names() == ["", "", "tof"]
    assert open_dataset(group["counts"]).expression.source.metadata.scaling is None


def test_field_with_external_storage_is_not_read(file, tmp_path):
    (tmp_path / "private").write_bytes(np.float64([2, 3, 4, 5]).tobytes())
    group = add_nexus_entry(file, signal="counts", axes=["angle", ".", "."])
    for name, count in (("scaling_factor", 1), ("angle", 4)):
        group.create_dataset(name, (count,), "f8", external=[(tmp_path / "private", 0, 8 * count)])
    metadata = open_dataset(group["counts"]).expression.source.metadata
    assert (metadata.scaling, metadata.axes[0].coordinates) == (None, None)


def test_dxchange_axes_and_theta_coordinates(file):
    file.update(
        {"exchange/data": VALUES, "exchange/data_white": np.zeros((9, 5, 6)), "exchange/theta": [0, 45, 90, 135]}
    )
    view = open_dataset(file.filename)
    assert view.layout == "FYX"
    assert_bitwise_equal(view.select("theta.value=45:90").read(), VALUES[1:3])
    assert read_summary(file, "/exchange/data_white").axes[0].name == "theta_white"
    file["exchange/data"].attrs["axes"] = "y:theta:x"
    assert read_summary(file, "/exchange/data").layout == "YFX"


def test_auxiliary_datasets_are_not_main_candidates(file):
    add_node(file, "g/t2m", VALUES, coordinates="lat", ancillary_variables="flags", cell_measures="area: cell")
    add_node(file, "g/time", np.arange(4), bounds="time_bounds").make_scale()
    file.update({f"g/{name}": np.zeros(999) for name in ("lat", "flags", "cell", "time_bounds")})
    add_node(file, "palette", np.zeros((256, 3)), CLASS="PALETTE")
    add_node(file, "title", np.zeros((999, 1), "u2"), MATLAB_class="char")
    add_node(file, "nothing", np.uint64([0, 0]), MATLAB_class="double", MATLAB_empty=1)
    assert listing.find_main_data(file) == "/g/t2m"


def test_float64_missing_value_matches_float32_data(file):
    add_node(file, "data", np.float32([1, -9999.9]), missing_value=-9999.9, scale_factor=2.0)
    view = open_dataset(file["data"])
    assert view.expression.no_data == view.read()[1]
    np.testing.assert_array_equal(view.with_values("physical").read(), [2, np.nan])


def test_spacing_from_uniform_coordinates_or_axistags(file):
    data = add_node(file, "data", VALUES)
    for axis, (name, values, unit) in enumerate(
        [("z", [0, 1, 2, 9], "um"), ("y", np.arange(5, dtype="f4") * -0.2, "mm"), ("x", np.arange(6) * 100, "microns")]
    ):
        add_node(file, name, values, units=unit).make_scale(name)
        data.dims[axis].attach_scale(file[name])
    assert read_summary(file, "/data").voxel_size == "0.2 mm x 100 microns"
    depth, rows, columns = coordinate_indexes = open_dataset(
        data
    ).expression.source.metadata.create_coordinate_indexes()
    assert compute_aspect_ratio(rows, columns) is None
    preload_coordinates(coordinate_indexes)
    assert (compute_aspect_ratio(rows, columns), compute_aspect_ratio(depth, columns)) == (pytest.approx(2), None)
    tagged = open_dataset(add_node(file, "tagged", VALUES[0], axistags=create_axistags("yx", y=3, x=2)))
    assert compute_aspect_ratio(*tagged.expression.source.metadata.create_coordinate_indexes()) == 1.5


def write_eiger_files(directory, **fields):
    """Write `VALUES` as two Eiger data files, and return the path of a master with the detector `fields`."""
    with h5py.File(directory / "run_master.h5", "w") as file:
        data = add_node(file, "entry/data", NX_class="NXdata", signal="data_000001")
        for part_number, frames in enumerate((VALUES[:3], VALUES[3:]), 1):
            with h5py.File(directory / f"run_data_{part_number:06}.h5", "w") as part:
                part.create_dataset("entry/data/data", data=frames, chunks=(1, 5, 6), compression="gzip")
            data[f"data_{part_number:06}"] = h5py.ExternalLink(f"run_data_{part_number:06}.h5", "/entry/data/data")
        detector = add_node(file, "entry/instrument/detector")
        detector.update({"detectorSpecific/nimages": 2, "detectorSpecific/ntrigger": 2, **fields})
        for name in "xy":
            add_node(detector, f"{name}_pixel_size", 75e-6, units="m")
    return directory / "run_master.h5"


@pytest.mark.parametrize(
    ("fields", "no_data"),
    [
        ({"pixel_mask_applied": 1}, 65535),
        ({"bit_depth_image": 16}, 65535),
        ({"pixel_mask_applied": False}, None),
        ({}, None),
    ],
)
def test_eiger_master_opens_as_stack_with_no_data_value(tmp_path, capsys, fields, no_data):
    path = write_eiger_files(tmp_path, **fields)
    for dataset_path, expected in ((None, VALUES), ("/entry/data", VALUES), ("/entry/data/data_000002", VALUES[3:])):
        with open_dataset(path, dataset_path) as view:
            assert (view.layout, view.expression.no_data) == ("FHW", no_data)
            assert_bitwise_equal(view.read(), expected)
    assert main(["info", str(path)]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "main: /entry/data (Eiger/NXmx stack) shape 4x5x6 type uint16 layout FHW, from Eiger/NXmx" in output
    assert "voxel 75 x 75 um" in output
    assert main(["info", f"{path}::/entry/data/data_*"]) == 0
    assert re.search(r"(?s)/data_000002  FHW  1x5x6.*is not one stack", capsys.readouterr().out)
    assert main(["info", f"{path}::/entry/data/data_*1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["stack"]["shape"] == [1, 3, 5, 6]


def test_imaris_level_opens_as_unpadded_stack(file):
    def to_byte_attributes(**texts):
        return {name: np.frombuffer(str(text).encode(), "S1") for name, text in texts.items()}

    volumes = create_sample((11, 2, 3, 4, 6))
    for level, values in enumerate((volumes, volumes[..., ::2, ::2])):
        for time, channel in np.ndindex(volumes.shape[:2]):
            size = dict(zip(("ImageSizeZ", "ImageSizeY", "ImageSizeX"), values.shape[2:], strict=True))
            group = add_node(
                file,
                f"DataSet/ResolutionLevel {level}/TimePoint {time}/Channel {channel}",
                **to_byte_attributes(**size),
            )
            group["Data"] = np.pad(values[time, channel], (0, 2))
    extents = {f"ExtMin{axis}": -1 for axis in range(3)} | {"ExtMax0": 2, "ExtMax1": 0, "ExtMax2": 5.0}
    add_node(file, "DataSetInfo/Image", **to_byte_attributes(Unit="mm", **extents))
    for channel, name in enumerate(("DAPI", "β-tubulin")):
        add_node(file, f"DataSetInfo/Channel {channel}", **to_byte_attributes(Name=name))
    view = open_dataset(file.filename)
    assert (view.layout, view.expression.source.metadata.element_size) == ("TCZYX", (2000, 250, 500))
    assert_bitwise_equal(view.read(), volumes)
    assert_bitwise_equal(view.select("channel.value=β-tubulin").read(), volumes[:, 1])
    level_1 = open_dataset(file.filename, "DataSet/ResolutionLevel 1")
    assert level_1.expression.source.metadata.element_size == (2000, 500, 1000)
    assert_bitwise_equal(level_1.read(), volumes[..., ::2, ::2])
    single_volume = open_dataset(file.filename, "DataSet/ResolutionLevel 0/TimePoint 10/Channel 1/Data")
    assert (single_volume.layout, single_volume.expression.source.metadata.element_size) == ("ZYX", (2000, 250, 500))
    assert_bitwise_equal(single_volume.read(), np.pad(volumes[10, 1], (0, 2)))


def test_bigdataviewer_setups_open_as_unsigned_channels(file, tmp_path):
    volumes = create_sample((2, 2, 3, 4, 6), noise=True)
    for time, setup in np.ndindex(volumes.shape[:2]):
        file[f"t{time:05}/s{setup:02}/0/cells"] = volumes[time, setup].view("i2")
        file[f"t{time:05}/s{setup:02}/1/cells"] = volumes[time, setup, :, :, ::2].view("i2")
    file["s00/resolutions"] = file["s01/resolutions"] = [[1.0, 1, 1], [2, 1, 1]]
    assert open_dataset(file.filename).expression.source.metadata.element_size == ()
    (tmp_path / "in.xml").write_text(XML_TEMPLATE.format(SETUP_TEMPLATE.format(0) + SETUP_TEMPLATE.format(1)), "utf-8")
    view = open_dataset(file.filename)
    assert (view.layout, view.expression.source.metadata.element_size) == ("TCZYX", (2, 0.25, 0.5))
    assert_bitwise_equal(view.read(), volumes)
    single_volume = open_dataset(file.filename, "t00001/s00/1/cells")
    assert (single_volume.layout, single_volume.expression.source.metadata.element_size) == ("ZYX", (2, 0.25, 1))
    assert_bitwise_equal(single_volume.read(), volumes[1, 0, :, :, ::2].view("i2"))

    file["s01"].attrs["dataType"] = "int16"
    with pytest.raises(SlabcutError, match=r"(?s)several.*/s00.*/s01"):
        open_dataset(file.filename)
    assert_bitwise_equal(open_dataset(file.filename, "s01").read(), volumes[:, 1:].view("i2"))


def test_info_reports_convention_metadata(file, capsys):
    group = add_nexus_entry(file, signal="counts", axes=["time", "y", "x"])
    add_node(group, "time", [0, 1, 2, 4], units="days since 2001-01-01")
    group["counts"].attrs.update(units="<b>photons</b>", element_size_um=[1, 0.5, 0.25])
    assert main(["info", file.filename]) == 0
    output = " ".join(capsys.readouterr().out.split())
    for expected in (
        "main: /entry/plot/counts (NeXus)",
        "layout TYX, from NeXus",
        "axis 0 (T) time, 2001-01-01 to 2001-01-05",
        "voxel 0.5 x 0.25 um",
        "units <b>photons</b>",
    ):
        assert expected in output
    assert main(["info", file.filename, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (counts,) = (entry for entry in report["objects"] if entry["path"] == report["main"])
    assert (counts["layout_from"], [axis["spacing"] for axis in counts["axes"]]) == (["NeXus"], [None, 0.5, 0.25])


@requires_corpus
@pytest.mark.parametrize(
    ("source", "shape", "layout"),
    [
        ("aps_saxs_stack.hdf5", (10, 195, 487), ""),
        ("arina/test_00_master.h5", (16, 192, 192), "FHW"),
        ("Therm_6_2.nxs", (488, 4362, 4148), "FHW"),
        ("lrcs3701.nx5::/Histogram2", (148, 35), ""),
        ("tooth.h5", (181, 2, 640), "FYX"),
        ("mitocheck_small_2D+t.h5", (9, 99, 105, 1, 1), "TXYZC"),
        ("hdfview_sample.h5::/images/plane interlace", (3, 149, 227), "CHW"),
        ("matlab_testfile4.mat::/Res/HRV/TimeVar/tvPSD", (175, 601), "WH"),
    ],
)
def test_corpus_files_have_expected_shape_and_layout(source, shape, layout):
    with open_dataset(f"{CORPUS_DIRECTORY}/{source}") as view:
        assert (view.shape, view.layout) == (shape, layout)


def test_search_for_default_entry_counts_duplicate_links(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_SEARCHED_ENTRIES", 4)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["a0"], file["larger"] = VALUES[0], VALUES
        assert listing.find_default_entry(file).path == "/larger"
        for name in ("a1", "a2"):
            file[name] = file["a0"]
        assert listing.find_default_entry(file).path == "/a0"
