"""A file that another process is writing with SWMR."""

import subprocess
import sys

import numpy as np
import pytest
from PySide6.QtCore import Qt

from support.helpers import assert_bitwise_equal, read_hdf5

WRITER_SCRIPT = """
import sys, h5py, numpy
with h5py.File("live.h5", "w", libver="latest") as file:
    data = file.create_dataset("data", (0, 20, 30), "u2", chunks=(1, 20, 30), maxshape=(None, 20, 30), compression=1)
    log = file.create_dataset("log", (0,), "i8", chunks=(64,), maxshape=(None,))
    file.swmr_mode = True
    for line in sys.stdin:
        old, new = len(data), int(line)
        data.resize(new, 0)
        data[old:] = numpy.arange(old * 600, new * 600).reshape(-1, 20, 30)
        data.flush()
        log.resize(100 * new, 0)
        log[100 * old :] = numpy.arange(100 * old, 100 * new)
        log.flush()
        print(flush=True)
"""
FRAMES = np.arange(9 * 600, dtype="u2").reshape(9, 20, 30)


@pytest.fixture
def write_frames(tmp_path):
    """A function that makes a SWMR writer process extend live.h5 to `frame_count` frames."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT], cwd=tmp_path, text=True, **pipes) as writer:

        def extend_file(frame_count):
            print(frame_count, file=writer.stdin, flush=True)
            assert writer.stdout.readline()

        yield extend_file


def test_window_follows_growing_dataset_and_preserves_cut(driver, tmp_path, write_frames):
    def grow_dataset(frame_count):
        write_frames(frame_count)
        driver.qtbot.waitUntil(lambda: driver.document.state.base.shape[0] == frame_count, timeout=20_000)
        driver.wait_until_idle()

    write_frames(0)
    driver.open_source(tmp_path / "live.h5")
    grow_dataset(2)
    assert_bitwise_equal(driver.get_image(), FRAMES[1])
    driver.drag_on_image((2, 3), (12, 20))
    driver.type_text(driver.viewer_area.display.high_field, "9000")
    grow_dataset(4)
    assert_bitwise_equal(driver.get_image("result"), FRAMES[3, 2:12, 3:20])
    assert driver.canvas.display_style.levels[0][1] == 9000
    assert driver.find_tree_item("live.h5", "data").text(1) == "4x20x30"
    assert driver.window.inspector.findItems("4x20x30", Qt.MatchFlag.MatchExactly, 1)
    driver.viewer_area.source.setFocus()
    driver.press_keys("Left")
    grow_dataset(6)
    assert_bitwise_equal(driver.get_image(), FRAMES[2])
    driver.export_to("out.h5")
    assert_bitwise_equal(read_hdf5("out.h5"), FRAMES[:6, 2:12, 3:20])
    driver.trigger_action("Undo")
    assert driver.document.result.shape == (6, 20, 30)

    driver.trigger_action("Follow the file as it grows")
    write_frames(9)
    driver.qtbot.wait(500)
    assert driver.document.result.shape[0] == 6
    driver.export_to("paused.h5")
    assert_bitwise_equal(read_hdf5("paused.h5"), FRAMES[:6])
    driver.trigger_action("Follow the file as it grows")
    grow_dataset(9)


def test_growing_line_preserves_zoom_and_table_scroll_position(driver, tmp_path, write_frames):
    write_frames(2)
    driver.open_source(f"{tmp_path}/live.h5::/log")
    plot, view = driver.viewer_area.source.plot, driver.viewer_area.source.table.view
    plot.view.setXRange(50, 60, padding=0)
    write_frames(3)
    driver.qtbot.waitUntil(lambda: plot.curve.y.tolist() == list(range(300)), timeout=20_000)
    assert plot.visible_range == range(50, 61)
    driver.press_keys("T")
    driver.get_cell_text(0, 0)
    view.verticalScrollBar().setValue(150)
    write_frames(4)
    driver.qtbot.waitUntil(lambda: view.model().rowCount() == 400, timeout=20_000)
    assert (driver.get_cell_text(150, 0), view.rowAt(0)) == ("150", 150)
