"""Unreadable data is marked and reported, and the readable data is still displayed."""

import os

import h5py
import numpy as np
import pytest
from PySide6.QtCore import Qt

from slabcut.widgets.theme import get_color
from support.helpers import (
    DEFLATE,
    FLETCHER32,
    assert_bitwise_equal,
    corrupt_chunk,
    create_filtered_dataset,
    create_sample,
    write_hdf5,
)

VALUES = 1000 + np.arange(6 * 40 * 60, dtype="u2").reshape(6, 40, 60)
SCALE_OFFSET = (6, (2, 0))  # a filter that only libhdf5 decodes


def write_damaged_file(tmp_path, filters=(DEFLATE,)):
    """Write `VALUES` with one corrupt chunk at (0, 16, 32), and return the path."""
    path = write_hdf5(tmp_path / "in.h5", VALUES, (1, 16, 16), filters)
    corrupt_chunk(path, (0, 16, 32))
    return path


def is_hatched(driver, row, column, pane="source"):
    return driver.get_pixel_color(row, column, pane) in [
        get_color(name).getRgb()[:3] for name in ("error", "error_background")
    ]


@pytest.mark.parametrize("filters", [[DEFLATE], [SCALE_OFFSET, FLETCHER32]])
def test_damaged_chunk_is_hatched_and_other_chunks_are_displayed(driver, tmp_path, filters):
    driver.open_source(write_damaged_file(tmp_path, filters))
    expected = VALUES[0].copy()
    expected[16:32, 32:48] = 0
    assert_bitwise_equal(driver.get_image(), expected)
    assert "the chunk at (0, 16, 32) is damaged" in driver.notice_text
    assert [is_hatched(driver, *point) for point in ((17, 33), (30, 46), (14, 33), (17, 49))] == [
        True,
        True,
        False,
        False,
    ]
    assert is_hatched(driver, 17, 33, "result")
    assert driver.canvas.display_style.levels[0][0] >= 1000
    assert "unknown. in.h5::/data: the chunk at (0, 16, 32)" in driver.hover_pixel(20, 40)
    assert driver.get_statistics() == ["unreadable"] * 3
    driver.press_keys("Right")
    assert_bitwise_equal(driver.get_image(), VALUES[1])
    assert (driver.notice_text, is_hatched(driver, 17, 33)) == ("", False)


def test_cut_that_excludes_damaged_chunk_exports(driver, tmp_path):
    driver.open_source(write_damaged_file(tmp_path))
    driver.drag_on_image((2, 3), (14, 50))
    assert_bitwise_equal(driver.get_image("result"), VALUES[0, 2:14, 3:50])
    driver.export_to("out.npy")
    assert_bitwise_equal(np.load("out.npy"), VALUES[:, 2:14, 3:50])


def test_table_and_profile_skip_damaged_chunk(driver, tmp_path):
    path = write_hdf5(tmp_path / "in.h5", VALUES, (1, 16, 16), [DEFLATE])
    corrupt_chunk(path, (4, 0, 0))
    driver.open_source(path)
    driver.press_keys("P")
    profile = driver.viewer_area.profile
    driver.qtbot.waitUntil(lambda: "without 1 unreadable frame" in profile.caption.text())
    np.testing.assert_equal(profile.plot.curve.y, np.where(np.arange(6) == 4, np.nan, VALUES.mean(axis=(1, 2))))
    assert profile.caption.text().endswith(f"mean {np.delete(VALUES, 4, 0).mean():.7g}")
    driver.press_keys("End", "Left", "T")
    assert (driver.get_cell_text(15, 15), driver.get_cell_text(15, 16)) == ("(unreadable)", str(VALUES[4, 15, 16]))
    assert "(4, 0, 0) is damaged" in driver.notice_text


def test_line_plot_has_gap_at_damaged_chunk(driver, tmp_path):
    values = create_sample((1000,), "f4")
    corrupt_chunk(write_hdf5(tmp_path / "in.h5", values, (100,), [DEFLATE]), (300,))
    driver.open_source(tmp_path / "in.h5")
    values[300:400] = np.nan
    np.testing.assert_equal(driver.viewer_area.source.plot.curve.y, values)
    assert "(300) is damaged" in driver.notice_text


def test_subsampled_overview_hatches_damaged_chunk(driver, tmp_path, set_config):
    set_config(max_full_image_bytes=10**4, overview_extent=100, overview_band_bytes=10**5)
    corrupt_chunk(write_hdf5(tmp_path / "in.h5", create_sample((600, 600)), (100, 100), [DEFLATE]), (300, 100))
    driver.open_source(tmp_path / "in.h5")
    points = (310, 110), (390, 190), (290, 110), (310, 215)
    assert [is_hatched(driver, *point) for point in points] == [True, True, False, False]


def test_missing_filter_is_reported_and_attributes_are_displayed(driver, tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = create_filtered_dataset(file, "data", (8, 8), "u1", (8, 8), [(40123, ())])
        dataset.id.write_direct_chunk((0, 0), b"opaque")
        dataset.attrs["units"] = "counts"
    driver.open_source(tmp_path / "in.h5")
    assert "filter 40123, which is not installed" in driver.viewer_area.source.message.text()
    assert driver.window.inspector.findItems("counts", Qt.MatchFlag.MatchExactly, 1)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_text("frame,value\n"), "not an HDF5 file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "truncated"),
        (lambda path: path.unlink(), "no such file"),
        (lambda path: (path.unlink(), path.mkdir()), "directory"),
    ],
    ids=["text", "empty", "truncated", "missing", "directory"],
)
def test_open_failure_reports_cause_and_keeps_current_dataset(driver, tmp_path, damage, cause):
    driver.open_source(write_hdf5(tmp_path / "valid.h5", VALUES))
    damage(write_hdf5(tmp_path / "damaged.h5", VALUES))
    driver.open_source(tmp_path / "damaged.h5")
    message = driver.window.banner.label.text()
    assert (driver.window.banner.isVisible(), "damaged.h5" in message, cause in message) == (True, True, True)
    driver.press_keys("Right")
    assert_bitwise_equal(driver.get_image(), VALUES[1])


def test_reload_of_missing_file_reports_error_and_keeps_cut(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", VALUES))
    driver.drag_on_image((2, 3), (14, 50))
    os.rename(tmp_path / "in.h5", tmp_path / "moved.h5")
    driver.press_keys("F5")
    assert "in.h5 cannot be opened" in driver.viewer_area.source.message.text()
    os.rename(tmp_path / "moved.h5", tmp_path / "in.h5")
    driver.press_keys("F5")
    assert_bitwise_equal(driver.get_image("result"), VALUES[0, 2:14, 3:50])
