"""TIFF, ImageJ TIFF and OME-TIFF files as sources. tifffile is the oracle."""

import json
import os

import numpy as np
import pytest
import tifffile

from slabcut.engine import DamagedChunkError, MissingDataError, OutsideDataError, SlabcutError, open_dataset, open_file
from slabcut.engine.sources.base import ResolutionLevel
from support.helpers import CORPUS_DIRECTORY, assert_bitwise_equal, capture_read_paths, create_sample, requires_corpus

GRAY, RGB = create_sample((5, 40, 36)), create_sample((2, 40, 36, 3), "u1")
CASES = {
    "contiguous": (GRAY, {}, "strided byte ranges"),
    "big-endian": (GRAY, {"byteorder": ">", "bigtiff": True}, "strided byte ranges"),
    "deflate strips": (GRAY, {"compression": "zlib", "rowsperstrip": 2}, "stream table"),
    "zstd tiles": (RGB, {"compression": "zstd", "tile": (16, 16)}, "stream table"),
    "volume tiles": (GRAY, {"volumetric": True, "tile": (2, 16, 16), "compression": "zlib"}, "stream table"),
    "planar": (
        RGB.transpose(0, 3, 1, 2),
        {"photometric": "rgb", "planarconfig": "separate", "tile": (16, 16)},
        "unfiltered",
    ),
    "short last strip": (GRAY, {"compression": "zlib", "rowsperstrip": 7}, "format library"),
    "predictor": (GRAY, {"compression": "lzw", "predictor": True, "byteorder": ">"}, "format library"),
    "big-endian deflate": (GRAY.astype("f4"), {"compression": "zlib", "byteorder": ">"}, "format library"),
    "jpeg": (RGB, {"compression": "jpeg", "tile": (16, 16)}, "format library"),
    "bilevel": (GRAY % 2 == 0, {}, "format library"),
    "one row": (GRAY[:, :1], {"compression": "zlib", "tile": (16, 16), "photometric": "minisblack"}, "format library"),
    "one axis": (GRAY.ravel(), {"compression": "zlib"}, "per chunk"),
}


@pytest.mark.parametrize("name", CASES)
def test_read_equals_tifffile(tmp_path, name):
    values, options, expected_path = CASES[name]
    tifffile.imwrite(path := tmp_path / "in.tif", values, **options)
    expected = tifffile.imread(path)
    with open_dataset(path) as view, capture_read_paths() as read_paths:
        assert_bitwise_equal(view.read(), expected)
        assert_bitwise_equal(
            view[1:, ..., ::-2].read() if view.ndim > 1 else view[1:].read(),
            expected[1:, ..., ::-2] if view.ndim > 1 else expected[1:],
        )
    assert expected_path in read_paths
    assert ("format library" in read_paths) == (expected_path == "format library")


@requires_corpus
@pytest.mark.parametrize(("name", "layout"), [("imagej_stack.tif", "ZYX"), ("multi-channel.ome.tif", "CYX")])
def test_public_file_equals_tifffile(name, layout):
    with open_dataset(path := CORPUS_DIRECTORY.with_name("samples") / name) as view:
        assert view.layout == layout
        assert_bitwise_equal(view.read(), tifffile.imread(path))


def test_imagej_hyperstack_has_its_calibration_and_channels(tmp_path):
    tables = [np.outer(color, np.arange(256)).astype("u1") for color in ((1, 0, 0), (0, 1, 1))]
    metadata = {"axes": "TZCYX", "unit": "\\u00B5m", "spacing": 3, "finterval": 2, "tunit": "min", "xorigin": -4}
    metadata |= {"LUTs": tables, "Labels": ["actin", "tubulin"] * 6}
    values = create_sample((2, 3, 2, 4, 5))
    tifffile.imwrite(tmp_path / "in.tif", values, imagej=True, resolution=(4, 2), metadata=metadata)
    with open_dataset(tmp_path / "in.tif") as view:
        source_metadata = view.expression.source.metadata
        assert (view.layout, source_metadata.element_size) == ("TZCYX", (3, 0.5, 0.25))
        assert (view.coords["T"].tolist(), view.coord_attrs["T"]["units"], view.coords["X"][0]) == ([0, 2], "min", 1)
        assert source_metadata.axes[2].colors == ("#ff0000", "#00ffff")
        assert_bitwise_equal(view.select("C.value=tubulin").read(), values[:, :, 1])


def test_ome_tiff_has_its_series_calibration_and_levels(tmp_path):
    values = create_sample((2, 32, 48))
    metadata = {"axes": "CYX", "PhysicalSizeX": 200, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.25}
    metadata["Channel"] = {"Name": ["DAPI", "GFP"], "Color": [0x0000FFFF, -16776961]}
    metadata["Plane"] = {"PositionX": [2, 2], "PositionXUnit": ["\N{MICRO SIGN}m"] * 2}
    with tifffile.TiffWriter(path := tmp_path / "in.ome.tif") as writer:
        writer.write(values, subifds=1, metadata=metadata, tile=(16, 16))
        writer.write(values[:, ::2, ::2], subfiletype=1, tile=(16, 16))
        writer.write(RGB[0])
    with pytest.raises(SlabcutError, match=r"several datasets.*\n  /image_0 .*\n  /image_1 [^\n]*$"):
        open_dataset(path)
    with open_dataset(path, "image_0") as view:
        source = view.expression.source
        assert (list(view.coords["C"]), source.metadata.axes[0].colors) == (["DAPI", "GFP"], ("#0000ff", "#ff0000"))
        assert view.coords["X"][:2] == pytest.approx([2000, 2200])
        assert (view.coord_attrs["X"]["units"], view.coord_attrs["Y"]["units"]) == ("nm", "um")
        assert source.find_resolution_levels() == (
            ResolutionLevel("/image_0_level_1", (2, 16, 24), (1, 2, 2), (0, 0.5, 0.5)),
        )
    with open_dataset(path, "image_0_level_1") as view:
        assert view.coords["Y"][:2].tolist() == [0.125, 0.625]
        assert_bitwise_equal(view.read(), values[:, ::2, ::2])
    with open_dataset(path, "image_1") as view:
        assert (view.layout, view.coords) == ("YXC", {})
    with open_file(path, "image_0") as file:
        file.select("Y=4:").export(tmp_path / "out.h5")
    with open_dataset(tmp_path / "out.h5", "image_0") as view:
        assert (view.layout[1:], list(view.coords.values())[1][0]) == ("YX", 1)
        assert_bitwise_equal(view.read(), values[:, 4:])


def write_ome_file_set(directory, second_name):
    """Write an OME-TIFF whose second plane is in the file `second_name`, and return the path of the first."""
    planes = "".join(
        f'<TiffData FirstZ="{index}" PlaneCount="1"><UUID FileName="{name}">urn:uuid:{index}</UUID></TiffData>'
        for index, name in enumerate(("first.ome.tif", second_name))
    )
    sizes = 'SizeX="36" SizeY="40" SizeZ="2" SizeC="1" SizeT="1"'
    description = (
        '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:0">'
        f'<Image><Pixels DimensionOrder="XYZCT" Type="uint16" {sizes}>{planes}</Pixels></Image></OME>'
    )
    directory.mkdir()
    tifffile.imwrite(directory / "first.ome.tif", GRAY[0], description=description, metadata=None)
    tifffile.imwrite(directory / second_name, GRAY[1])
    return directory / "first.ome.tif"


def test_planes_in_other_files_are_read_protected_and_required(tmp_path):
    path = write_ome_file_set(tmp_path / "set", "second.tif")
    with open_dataset(path) as view:
        assert_bitwise_equal(view.read(), GRAY[:2])
        with pytest.raises(SlabcutError, match="is a source"):
            view.export(path.with_name("second.tif"), overwrite=True)
    path.with_name("second.tif").unlink()
    with open_dataset(path) as view, pytest.raises(MissingDataError, match="plane 1"):
        view.read()
    with open_dataset(path, allow_missing=True) as view:
        assert_bitwise_equal(view.read(), np.stack([GRAY[0], 0 * GRAY[1]]))


def test_planes_outside_the_directory_need_permission(tmp_path):
    path = write_ome_file_set(tmp_path / "set", "../second.tif")
    with pytest.raises(OutsideDataError, match="outside its directory"):
        open_dataset(path)
    with open_dataset(path, allow_outside=True) as view:
        assert_bitwise_equal(view.read(), GRAY[:2])


@pytest.mark.parametrize(
    "replacements",
    [{"<UUID": "<xUUID", "</UUID": "</xUUID"}, {' UUID="urn:uuid:0"': "", "urn:uuid:1": ""}],
    ids=["prefixed tag", "no UUID"],
)
def test_unusual_uuid_elements_do_not_lead_outside(tmp_path, replacements):
    path = write_ome_file_set(tmp_path / "set", "../second.tif")
    for old, new in replacements.items():
        tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace(old, new))
    with pytest.raises(OutsideDataError):
        open_dataset(path)


@pytest.mark.parametrize("name", ["set.companion.ome", "first.ome.tif", "../outside.companion.ome"])
def test_metadata_in_another_file_describes_the_set(tmp_path, name):
    first_path = write_ome_file_set(tmp_path / "set", "second.tif")
    description = tifffile.tiffcomment(first_path).replace("<Pixels", '<Pixels PhysicalSizeX="0.5"')
    metadata_path, path = first_path.parent / name, first_path.with_name("second.tif")
    if metadata_path.suffix == ".ome":
        metadata_path.write_text(description.replace('UUID="urn:uuid:0"', 'UUID="urn:uuid:9"'))
    else:
        tifffile.tiffcomment(metadata_path, description)
    tifffile.tiffcomment(path, f'<?xml version="1.0"?><OME UUID="urn:uuid:1"><BinaryOnly MetadataFile="{name}"/></OME>')
    if is_outside := name.startswith(".."):
        with pytest.raises(OutsideDataError, match="its metadata"):
            open_dataset(path)
    with open_dataset(path, allow_outside=is_outside) as view:
        assert_bitwise_equal(view.read(), GRAY[:2])
        assert (view.layout, view.coords["X"][1]) == ("ZYX", 0.5)
    metadata_path.unlink()
    with pytest.raises(MissingDataError, match="its metadata"):
        open_dataset(path, allow_outside=is_outside)
    with open_dataset(path, allow_outside=is_outside, allow_missing=True) as view:
        assert_bitwise_equal(view.read(), GRAY[1])


def write_pages(path, pages, options, unusual_options):
    """Write `pages` with `options`, except for one with `unusual_options` that tifffile does not sample."""
    with tifffile.TiffWriter(path) as writer:
        for index, page in enumerate(pages):
            writer.write(page, metadata=None, **(unusual_options if index == 5 else options))


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}])
def test_each_page_is_decoded_with_its_own_codec(tmp_path, options):
    values = create_sample((12, 8, 6), noise=True)
    write_pages(path := tmp_path / "in.tif", values, options, {"compression": "zlib", "predictor": True})
    with open_dataset(path) as view:
        assert_bitwise_equal(view.read(), values)


def test_page_of_another_dtype_raises(tmp_path):
    pages = [np.ones((8, 6), "f4" if index == 5 else "u4") for index in range(12)]
    write_pages(path := tmp_path / "in.tif", pages, {}, {})
    with open_dataset(path) as view, pytest.raises(SlabcutError, match="plane 5 differs"):
        view.read()


@pytest.mark.parametrize(
    ("letter", "metadata", "values", "expected"),
    [
        ("Z", {"PhysicalSizeZ": 2}, [10, 8.1, 6, 4, 2], [10, 8, 6, 4, 2]),
        ("Z", {"PhysicalSizeZ": 2}, [10] * 5, [10, 12, 14, 16, 18]),
        ("Z", {}, [0, 1, 3, 7, 8], [0, 1, 3, 7, 8]),
        ("T", {"TimeIncrement": 1}, [0, 1, 2, 30, 31], [0, 1, 2, 30, 31]),
        ("T", {"TimeIncrement": 1}, [5, 6.1, 7, 8, 9.1], [5, 6, 7, 8, 9]),
        ("T", {"TimeIncrement": 1}, [0] * 5, [0, 1, 2, 3, 4]),
    ],
)
def test_plane_positions_correct_the_nominal_spacing(tmp_path, letter, metadata, values, expected):
    planes = {"DeltaT": values} if letter == "T" else {"PositionZ": values, "PositionZUnit": ["\N{MICRO SIGN}m"] * 5}
    tifffile.imwrite(
        path := tmp_path / "in.ome.tif", GRAY, metadata={"axes": f"{letter}YX", "Plane": planes, **metadata}
    )
    with open_dataset(path) as view:
        assert view.coords[letter].tolist() == expected


@pytest.mark.parametrize(("resolution", "is_calibrated"), [(28.35, False), (37.79, False), (1, False), (5000, True)])
def test_placeholder_resolution_in_centimeters_is_ignored(tmp_path, resolution, is_calibrated):
    tifffile.imwrite(path := tmp_path / "in.tif", GRAY[0], resolution=(resolution,) * 2, resolutionunit="CENTIMETER")
    with open_dataset(path) as view:
        assert bool(view.coords) == is_calibrated


@pytest.mark.parametrize(
    ("dtype", "text", "value", "is_missing"),
    [
        ("f4", "-3.4028234663852886e+38", np.finfo("f4").min, True),
        ("i2", "-9999.0", -9999, True),
        ("i2", "255", 255, True),
        ("u1", "-9999", 241, False),
        ("u1", "nan", 1, False),
    ],
)
def test_no_data_tag_masks_only_its_value(tmp_path, dtype, text, value, is_missing):
    tifffile.imwrite(path := tmp_path / "in.tif", np.array([[0, value]], dtype), extratags=[(42113, "s", 0, text)])
    with open_dataset(path) as view:
        assert np.isnan(view.with_values("physical").read()).tolist() == [[False, is_missing]]


def test_imagej_calibration_of_values_and_time(tmp_path):
    metadata = {"axes": "TYX", "cf": 0, "c0": -32768, "c1": 2, "vunit": "HU", "finterval": 500, "tunit": "msec"}
    tifffile.imwrite(path := tmp_path / "in.tif", GRAY, imagej=True, metadata=metadata)
    with open_dataset(path) as view:
        assert_bitwise_equal(view.read(), GRAY)
        np.testing.assert_array_equal(view.with_values("physical").read(), 2.0 * GRAY - 32768)
        assert (view.attrs["units"], view.coord_attrs["T"]["units"]) == ("HU", "ms")


def test_levels_of_odd_extents_have_their_factors(tmp_path):
    metadata = {"PhysicalSizeY": 1, "PhysicalSizeX": 1}
    tifffile.imwrite(path := tmp_path / "in.ome.tif", create_sample((47, 13)), metadata=metadata)
    with open_dataset(path) as view:
        view.export(output := tmp_path / "out.ome.tif", pyramid=5)
    with open_dataset(output, "image_level_4") as level:
        assert (level.coords["Y"].tolist(), level.coords["X"].tolist()) == ([7.5, 23.5], [3.5])


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}, {"compression": "zlib", "metadata": None}])
@pytest.mark.parametrize("fraction", [0.001, 0.5])
def test_truncated_file_raises(tmp_path, options, fraction):
    tifffile.imwrite(path := tmp_path / "in.tif", create_sample((5, 40, 36), noise=True), **options)
    os.truncate(path, int(path.stat().st_size * fraction))
    with pytest.raises(SlabcutError, match=r"in\.tif.*(truncated|damaged|ends early)"), open_dataset(path) as view:
        view.read()


def test_damaged_strip_is_named(tmp_path):
    tifffile.imwrite(path := tmp_path / "in.tif", GRAY, compression="zlib", rowsperstrip=8)
    with tifffile.TiffFile(path) as tiff, path.open("rb+") as file:
        file.seek(tiff.pages[2].dataoffsets[1] + 4)
        file.write(bytes(8))
    with open_dataset(path) as view, pytest.raises(DamagedChunkError, match=r"chunk at \(2, 8, 0\)"):
        view.read()


def test_export_record_without_sizes_restores_an_axis_of_length_1(tmp_path):
    time_entry = {"name": "time", "unit": "days since 2001-01-01", "origin": 3.0, "spacing": 1.0}
    record = {"axes": [time_entry, *({"name": name, "unit": ""} for name in "ZYX")], "attributes": {}}
    metadata = {"axes": "TZYX", "Description": json.dumps(record)}
    tifffile.imwrite(path := tmp_path / "in.ome.tif", GRAY[:, None], software="slabcut", metadata=metadata)
    with open_dataset(path) as view:
        assert (view.layout, view.coords["time"].tolist()) == ("TZYX", [3, 4, 5, 6, 7])
        assert_bitwise_equal(view.read(), GRAY[:, None])
