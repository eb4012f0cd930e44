"""Unusual dtypes, names and links, and very large groups and datasets."""

import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
from PySide6.QtCore import Qt

from support.helpers import DEFLATE, assert_bitwise_equal, create_sample, write_hdf5

RAMP = np.arange(20 * 30).reshape(20, 30)


@pytest.mark.parametrize(
    "values",
    [
        (RAMP + 2**62 + 1).astype(">i8"),
        RAMP.astype("u8") + np.uint64(2**64 - 1000),
        (RAMP / 7).astype(">f8"),
        (RAMP / 7).astype(">f4"),
        (RAMP * 100.1).astype("f2"),
        1 + RAMP * np.finfo(np.longdouble).eps,
    ],
    ids=lambda values: values.dtype.str,
)
def test_readout_statistics_and_table_are_exact(driver, tmp_path, values):
    driver.open_source(write_hdf5(tmp_path / "in.h5", values, (8, 8), [DEFLATE]))
    parse_value = values.dtype.type
    assert parse_value(driver.hover_pixel(3, 11).rpartition(" ")[2]) == values[3, 11]
    minimum, maximum, mean = driver.get_statistics()
    assert (parse_value(minimum), parse_value(maximum)) == (values.min(), values.max())
    if values.dtype.kind == "f":
        assert float(mean) == pytest.approx(values.astype(float).mean(), rel=1e-6)
    else:
        assert int(mean) - int(values.min()) in (299, 300)
    driver.press_keys("T")
    assert parse_value(driver.get_cell_text(3, 11)) == values[3, 11]


def test_unsigned_attribute_displays_signed_dtype_as_unsigned(driver, tmp_path):
    values = (RAMP // 3 + 40).astype("u1")
    values[0] = 255
    with h5py.File(write_hdf5(tmp_path / "in.h5", values.view("i1")), "r+") as file:
        file["data"].attrs.update(_Unsigned="true", _FillValue=np.int8(-1), scale_factor=0.5)
    driver.open_source(tmp_path / "in.h5")
    assert driver.hover_pixel(19, 0).endswith("value = 230   physical = 115")
    assert driver.get_statistics()[:2] == ["25.0", "119.5"]
    assert driver.get_pixel_color(18, 5) > driver.get_pixel_color(8, 5) > driver.get_pixel_color(2, 5)
    driver.press_keys("T")
    assert driver.get_cell_text(19, 0) == "230"
    driver.export_to("out.h5")
    with h5py.File("out.h5") as file:
        assert_bitwise_equal(file["data"][()], values.view("i1"))


def test_pilatus_gap_values_are_invalid_unless_data_has_lower_values(driver, tmp_path):
    values = (RAMP + 1000).astype("i4")
    values[8:11], values[15, 4] = -1, -2
    driver.open_source(write_hdf5(tmp_path / "pilatus.h5", values))
    assert driver.canvas.display_style.levels[0][0] >= 1000
    assert driver.get_pixel_color(9, 5) == driver.get_pixel_color(15, 4) != driver.get_pixel_color(0, 2)
    driver.drag_on_image((12, 2), (18, 10))
    assert driver.get_statistics()[0] == "1362"
    assert driver.hover_pixel(9, 5).endswith("value = -1")
    values[0, 0] = -3
    driver.open_source(write_hdf5(tmp_path / "difference.h5", values))
    assert driver.get_statistics()[0] == "-3"
    assert driver.viewer_area.display.excluded_label.text() == ""


def test_frames_without_valid_values_do_not_set_levels(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", np.stack([RAMP * np.nan, RAMP + np.inf, RAMP * 1.0])))
    for _ in range(2):
        assert driver.get_statistics() == ["no data"] * 3
        driver.press_keys("Right")
    assert driver.canvas.display_style.levels[0] == pytest.approx((0, 599), abs=2)


def test_names_are_displayed_as_plain_text(driver, tmp_path):
    with h5py.File(tmp_path / "<i>in.h5", "w") as file:
        file[b"caf\xe9"], file["<b>bold&amp;\n"] = RAMP, -RAMP
        file[b"caf\xe9"].attrs["units"] = np.array([b"\xb5m", b"<u>s"])
        file[b"caf\xe9"].dims[0].label = "<h1>"
    driver.open_source(tmp_path / "<i>in.h5")
    driver.select_item(row := driver.find_tree_item("<i>in.h5", r"<b>bold&amp;\n"))
    assert_bitwise_equal(driver.get_image(), -RAMP)
    assert "&lt;b&gt;bold&amp;amp;" in row.toolTip(0)
    driver.select_item(driver.find_tree_item("<i>in.h5", r"caf\xe9"))
    assert_bitwise_equal(driver.get_image(), RAMP)
    assert r"/caf\xe9" in driver.window.windowTitle()
    assert driver.window.inspector.findItems(r"[\xb5m, <u>s]", Qt.MatchFlag.MatchExactly, 1)
    driver.export_to("out.npy")
    assert_bitwise_equal(np.load("out.npy"), RAMP)


def test_open_file_can_be_modified_by_other_process_and_reloaded(driver, tmp_path):
    path = write_hdf5(tmp_path / "in.h5", np.stack([RAMP] * 8), (1, 20, 30), [DEFLATE])
    driver.open_source(path)
    driver.press_keys("Right", "Right", "Left")
    script = "import h5py\nwith h5py.File('in.h5', 'r+') as file: file['data'][...] *= -3; file['new'] = 1"
    subprocess.run([sys.executable, "-c", script], check=True)
    driver.press_keys("F5")
    assert_bitwise_equal(driver.get_image(), RAMP * -3)
    driver.press_keys("Right")
    assert_bitwise_equal(driver.get_image(), RAMP * -3)
    assert driver.find_tree_item("in.h5", "new")


def search_tree(driver, text):
    """Type `text` into the tree's filter, and return the paths of the matches."""
    tree = driver.window.tree
    with driver.qtbot.waitSignal(tree.filter_changed):
        driver.type_text(tree.filter_edit, text, press_enter=False)
    driver.wait_until_idle()
    return [tree.match_list.topLevelItem(index).text(0) for index in range(tree.match_list.topLevelItemCount())]


@pytest.fixture
def low_file_descriptor_limit():
    """Limit the process to 256 open file descriptors."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(256, limits[0]), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_2000_external_links_are_listed_and_searched(driver, tmp_path, low_file_descriptor_limit):
    contents = write_hdf5(tmp_path / "part.h5", RAMP).read_bytes()
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for index in range(2000):
            (tmp_path / f"{index}.h5").write_bytes(contents)
            file[f"link{index}"] = h5py.ExternalLink(f"{index}.h5", "/data")
    driver.open_source(tmp_path / "in.h5")
    root = driver.find_tree_item("in.h5")
    while (last_item := root.child(root.childCount() - 1)).text(0).endswith("more…"):
        driver.select_item(last_item)
    assert [root.child(index).text(1) for index in range(root.childCount())] == ["20x30"] * 2000
    driver.select_item(last_item)
    assert_bitwise_equal(driver.get_image(), RAMP)
    assert search_tree(driver, "link1999") == ["/link1999"]


def test_link_cycles_are_browsable_and_broken_links_are_reported(driver, tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["group/data"], file["group/up"] = RAMP, file["/"]
        file["itself"], file["outer"] = h5py.SoftLink("/itself"), h5py.ExternalLink("in.h5", "/")
        file["absent"] = h5py.ExternalLink("absent.h5", "/data")
    driver.open_source(tmp_path / "in.h5")
    assert_bitwise_equal(driver.get_image(), RAMP)
    for name, reason in (("itself", "link to /itself"), ("absent", "link to absent.h5::/data")):
        driver.select_item(row := driver.find_tree_item("in.h5", name))
        assert (reason in driver.viewer_area.source.message.text(), reason in row.toolTip(0)) == (True, True)
    driver.select_item(driver.find_tree_item("in.h5", "group", "up", "outer", "group", "data"))
    assert_bitwise_equal(driver.get_image(), RAMP)
    assert search_tree(driver, "data") == ["/group/data"]


def test_group_with_100_000_members_is_paged(driver, tmp_path, thorough_mode):
    with h5py.File(tmp_path / "in.h5", "w", libver="latest") as file:
        file["frame0"] = RAMP
        for index in range(1, 100_000):
            file.id.links.create_hard(b"frame%d" % index, file.id, b"frame0")
    driver.open_source(tmp_path / "in.h5")
    assert_bitwise_equal(driver.get_image(), RAMP)
    root = driver.find_tree_item("in.h5")
    assert [root.child(index).text(0) for index in (199, 200)] == ["frame199", "99,800 more…"]
    if thorough_mode:
        assert search_tree(driver, "frame9999") == ["/frame9999", *(f"/frame9999{digit}" for digit in range(10))]


@pytest.fixture
def get_peak_megabytes(driver, tmp_path):
    """A function that returns the peak Python and NumPy allocation in MB, after a warm-up with an image and a plot."""
    for name, shape in (("image.h5", (9, 9)), ("line.h5", (9,))):
        driver.open_source(write_hdf5(tmp_path / name, create_sample(shape), shape, [DEFLATE]))
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()


@pytest.fixture
def million_chunk_path(tmp_path):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with h5py.File(tmp_path / "in.h5", "w", libver="latest") as file:
        dataset = file.create_dataset("data", (250_000, 4, 4), "u1", chunks=(1, 2, 2), dcpl=properties)
        dataset[0], dataset[-1] = RAMP[:4, :4], RAMP[1:5, :4]
    return tmp_path / "in.h5"


def test_displaying_frame_does_not_load_whole_chunk_index(driver, million_chunk_path, get_peak_megabytes):
    driver.open_source(million_chunk_path)
    assert driver.get_image().tolist() == RAMP[:4, :4].tolist()
    driver.press_keys("End")
    assert driver.get_image().tolist() == RAMP[1:5, :4].tolist()
    assert get_peak_megabytes() < 8  # the chunk addresses alone would take 8 MB


@pytest.mark.parametrize("chunks", [None, (100, 3000)])
def test_unallocated_24_gigabyte_plane_is_displayed_in_bounded_memory(driver, tmp_path, get_peak_megabytes, chunks):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", (1_000_000, 3000), "f8", chunks=chunks, fillvalue=7)
    driver.open_source(tmp_path / "in.h5")
    assert (driver.get_image() == 7).all()
    assert driver.hover_pixel(500_000, 1500).endswith("value = 7.0")
    driver.drag_on_image((100_000, 300), (800_000, 2000))
    assert (driver.get_image("result") == 7).all()
    assert get_peak_megabytes() < 400


def test_billion_element_line_is_plotted_in_bounded_memory(driver, tmp_path, get_peak_megabytes):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        line = file.create_dataset("data", (10**9,), "f4", chunks=(2**16,), compression="gzip")
        line[1234], line[999_999_000] = 5, 9
    driver.open_source(tmp_path / "in.h5")
    plot = driver.viewer_area.source.plot
    assert plot.curve.y.max() == 5
    plot.view.setXRange(999_998_000, 10**9)
    driver.qtbot.waitUntil(lambda: plot.curve.y.max() == 9)
    assert get_peak_megabytes() < 100
