"""The calibration of Imaris, BigDataViewer and OME sources in OME-Zarr and OME-TIFF outputs."""

from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
import tifffile
import zarr

from slabcut.engine import open_dataset, open_file
from slabcut.engine.model.metadata import to_micrometers
from slabcut.engine.model.units import LENGTH_UNITS

SUFFIXES = [".ome.zarr", ".ome.tif"]
BIGDATAVIEWER_XML = """<SpimData><SequenceDescription><ViewSetups>{setups}<Attributes name="channel">
<Channel><id>0</id><name>DAPI</name></Channel><Channel><id>1</id><name>GFP</name></Channel>
</Attributes></ViewSetups></SequenceDescription><ViewRegistrations>{views}</ViewRegistrations></SpimData>"""
SETUP_XML = """<ViewSetup><id>{0}</id><name>{0}</name><voxelSize><unit>nm</unit><size>500 500 2000</size></voxelSize>
<attributes><channel>{0}</channel></attributes></ViewSetup>"""
VIEW_XML = """<ViewRegistration timepoint="0" setup="{0}"><ViewTransform><affine>{1}</affine></ViewTransform>
<ViewTransform><affine>1 0 0 0 0 1 0 0 0 0 4 0</affine></ViewTransform></ViewRegistration>"""
TRANSLATION = "1 0 0 200 0 1 0 -40 0 0 1 8"


def set_text_attributes(group, **attributes):
    for name, value in attributes.items():
        group.attrs[name] = np.frombuffer(str(value).encode(), "S1")


def write_imaris(path, seconds=("00", "20", "40")):
    with h5py.File(path, "w") as file:
        for level, time, channel in np.ndindex(2, 3, 2):
            group = file.create_group(f"DataSet/ResolutionLevel {level}/TimePoint {time}/Channel {channel}")
            group["Data"] = np.arange(256, dtype="u2").reshape(4, 8, 8) + 1000 * channel
            set_text_attributes(group, ImageSizeX=8 >> level, ImageSizeY=8 >> level, ImageSizeZ=4)
        extents = {"ExtMin0": 1000, "ExtMax0": 1004, "ExtMin1": -4, "ExtMax1": 0, "ExtMin2": 0, "ExtMax2": 8}
        set_text_attributes(file.create_group("DataSetInfo/Image"), Unit="um", **extents)
        set_text_attributes(file.create_group("DataSetInfo/Channel 0"), Name="DAPI <&>", Color="0 0 1")
        set_text_attributes(file.create_group("DataSetInfo/Channel 1"), Name="GFP", Color="1.000 0.2 0")
        times = {f"TimePoint{index}": f"2020-01-01 00:00:{text}" for index, text in enumerate(seconds, 1)}
        set_text_attributes(file.create_group("DataSetInfo/TimeInfo"), **times)
    return path


def write_bigdataviewer(path, affines):
    with h5py.File(path, "w") as file:
        for setup in ("s00", "s01"):
            file[f"{setup}/resolutions"] = [[1.0, 1, 1], [4, 4, 2]]
            file[f"t00000/{setup}/0/cells"] = np.ones((4, 8, 8), "i2")
            file[f"t00000/{setup}/1/cells"] = np.ones((2, 2, 2), "i2")
    setups, views = "".join(map(SETUP_XML.format, range(2))), "".join(map(VIEW_XML.format, range(2), affines))
    path.with_suffix(".xml").write_text(BIGDATAVIEWER_XML.format(setups=setups, views=views))
    return path


def export_source(path, suffix, dataset=None, selection=":"):
    with open_dataset(path, dataset) as view:
        view.select(selection).export(output := path.with_name(f"out{suffix}"))
    return output


def read_pixels(path):
    with tifffile.TiffFile(path) as tiff:
        return ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels")


def read_grid(path):
    """Return the (spacing, origin) of each axis by letter, from the format's own fields."""
    if path.suffix == ".zarr":
        image = zarr.open_group(path).attrs["ome"]["multiscales"][0]
        scale, translation = image["datasets"][0]["coordinateTransformations"]
        letters = [axis["name"].upper() for axis in image["axes"]]
        return dict(zip(letters, zip(scale["scale"], translation["translation"], strict=True), strict=True))
    pixels = read_pixels(path)
    fields = pixels.attrib | next((plane.attrib for plane in pixels.iterfind("{*}Plane")), {})
    keys = {"T": ("TimeIncrement", "DeltaT"), **{axis: (f"PhysicalSize{axis}", f"Position{axis}") for axis in "ZYX"}}
    return {letter: tuple(float(fields.get(key, 0)) for key in pair) for letter, pair in keys.items()}


def read_channels(path):
    if path.suffix == ".zarr":
        return [(item["label"], item["color"]) for item in zarr.open_group(path).attrs["ome"]["omero"]["channels"]]
    channels = read_pixels(path).findall("{*}Channel")
    return [(item.get("Name"), f"{int(item.get('Color', 0)) >> 8 & 0xFFFFFF:06X}") for item in channels]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_imaris_keeps_its_channels_interval_and_origin_through_two_exports(tmp_path, suffix):
    output = export_source(write_imaris(tmp_path / "in.ims"), suffix, selection="T=1:, C=[1,0], X=2:")
    for path in (output, export_source(output, SUFFIXES[suffix == ".ome.zarr"])):
        assert [read_grid(path)[letter] for letter in "TZYX"] == [(20, 20), (2, 1), (0.5, -3.75), (0.5, 1001.25)]
        assert read_channels(path) == [("GFP", "FF3300"), ("DAPI <&>", "0000FF")]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_coarser_imaris_level_has_its_offset_and_one_channel_keeps_its_name(tmp_path, suffix):
    path = export_source(write_imaris(tmp_path / "in.ims"), suffix, "DataSet/ResolutionLevel 1", "C=1")
    assert read_grid(path)["X"] == (1, 1000.5)
    assert read_channels(path) == [("GFP", "FF3300")]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_jittering_time_stamps_give_their_mean_interval_and_reopen_exactly(tmp_path, suffix):
    path = export_source(write_imaris(tmp_path / "in.ims", ("00.000", "20.250", "40.000")), suffix)
    assert read_grid(path)["T"] == (20, 0)
    with open_dataset(path) as view:
        assert view.to_xarray()["T"].values.tolist() == [0, 20.25, 40]


def test_whole_imaris_file_keeps_its_calibration_and_drops_its_old_levels(tmp_path):
    with open_file(write_imaris(tmp_path / "in.ims")) as view:
        report = view.select("Z=1:, X=2:").export(path := tmp_path / "out.ome.zarr")
    assert (read_grid(path)["X"], read_channels(path)[0]) == ((0.5, 1001.25), ("DAPI <&>", "0000FF"))
    assert any("coarser level" in sentence for sentence in report.losses)


def test_ome_tiff_has_the_time_and_depth_of_each_plane(tmp_path):
    path = export_source(write_imaris(tmp_path / "in.ims", ("00", "05", "50")), ".ome.tif")
    planes = [plane.attrib for plane in read_pixels(path).iterfind("{*}Plane")]
    assert {(plane["TheT"], float(plane["DeltaT"])) for plane in planes} == {("0", 0), ("1", 5), ("2", 50)}
    assert all(float(plane["PositionZ"]) == 2 * int(plane["TheZ"]) + 1 for plane in planes)


def test_display_range_of_each_channel_follows_its_values(tmp_path):
    path = export_source(write_imaris(tmp_path / "in.ims"), ".ome.zarr")
    assert [channel["window"] for channel in zarr.open_group(path).attrs["ome"]["omero"]["channels"]] == [
        {"min": 0, "max": 65535, "start": start, "end": start + 255} for start in (0, 1000)
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_bigdataviewer_keeps_its_channels_and_origin(tmp_path, suffix):
    path = export_source(write_bigdataviewer(tmp_path / "in.h5", [TRANSLATION] * 2), suffix)
    assert [read_grid(path)[letter] for letter in "ZYX"] == [(2, 4), (0.5, -20), (0.5, 100)]
    assert [name for name, _ in read_channels(path)] == ["DAPI", "GFP"]


@pytest.mark.parametrize(
    ("dataset", "grid"), [(None, (0.5, 0)), ("s00", (0.5, 100)), ("s01", (0.5, 0)), ("t00000/s00/1/cells", (2, 100.75))]
)
def test_bigdataviewer_origin_belongs_to_a_view_that_is_not_rotated(tmp_path, dataset, grid):
    source = write_bigdataviewer(tmp_path / "in.h5", [TRANSLATION, "0.8 0.6 0 7 -0.6 0.8 0 7 0 0 1 7"])
    assert read_grid(export_source(source, ".ome.zarr", dataset))["X"] == grid


@pytest.mark.parametrize(
    ("text", "micrometers"),
    [
        ("pm", 1e-6),
        ("Å", 1e-4),
        ("Angstroms", 1e-4),
        ("MM", 1e3),
        ("Mm", 1e12),
        (" Microns", 1),
        ("in", 25400),
        ("thou", 25.4),
        ("nanometres", 1e-3),
        ("dam", 1e7),
        ("ms", None),
        ("", None),
        ("points", None),
        ("A", None),
        ("PM", None),
    ],
)
def test_length_units(text, micrometers):
    assert to_micrometers(1, text) == micrometers


@pytest.mark.parametrize("unit", [unit for unit in LENGTH_UNITS if unit.symbol in ("pm", "dm", "ft", "pt", "Å")])
def test_length_unit_reaches_both_formats(tmp_path, unit):
    metadata = {"axes": "YX", "PhysicalSizeX": 3, "PhysicalSizeXUnit": unit.symbol}
    tifffile.imwrite(source := tmp_path / "in.ome.tif", np.ones((4, 5), "u1"), metadata=metadata)
    assert read_pixels(export_source(source, ".ome.tif")).get("PhysicalSizeXUnit") == unit.symbol
    path = export_source(source, ".ome.zarr")
    unit_name = zarr.open_group(path).attrs["ome"]["multiscales"][0]["axes"][1]["unit"]
    assert (unit_name, read_grid(path)["X"][0]) == (
        (unit.name, 3) if unit.is_in_ome_zarr else ("meter", 3 * unit.si_factor)
    )
