"""Loading numba in the background."""

import pytest
from PySide6.QtCore import Qt

from slabcut.engine.codecs.native import jit
from support.helpers import FAST_PIPELINES, create_sample, write_hdf5

VALUES = create_sample((6, 40, 60))


@pytest.mark.usefixtures("unloaded_kernels")
def test_only_a_large_bitshuffled_dataset_loads_numba(driver, qtbot, tmp_path, set_config):
    set_config(numba_preload_bytes=VALUES.nbytes, numba_preload_idle_seconds=0)
    for name, values, filters, expected in (
        ("small.h5", VALUES[:2], FAST_PIPELINES["bitshuffle-lz4"], False),
        ("unfiltered.h5", VALUES, [], False),
        ("large.h5", VALUES, FAST_PIPELINES["bitshuffle-lz4"], True),
    ):
        driver.open_source(write_hdf5(tmp_path / name, values, (1, 40, 60), filters))
        qtbot.waitUntil(lambda: not driver.window.kernel_preloader.idle_timer.isActive())
        driver.wait_until_idle()
        assert (jit.get_kernels() is not None) == expected


@pytest.mark.usefixtures("unloaded_kernels")
def test_stepping_postpones_loading_numba(driver, qtbot, tmp_path, set_config):
    set_config(numba_preload_bytes=VALUES.nbytes, numba_preload_idle_seconds=600)
    driver.open_source(write_hdf5(tmp_path / "large.h5", VALUES, (6, 40, 60), FAST_PIPELINES["bitshuffle-lz4"]))
    timer = driver.window.kernel_preloader.idle_timer
    timer_id = timer.timerId()
    with qtbot.waitSignal(driver.window.document.position_changed):
        qtbot.keyClick(driver.window.viewer_area.source, Qt.Key.Key_Right)
    assert timer.isActive()
    assert timer.timerId() != timer_id  # Qt gives a restarted timer a new ID
    assert jit.get_kernels() is None
