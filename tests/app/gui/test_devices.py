"""Device selection in the window, using the fake CUDA device."""

import threading

import numpy as np
import pytest

from slabcut.app.gui.main_window import MainWindow
from slabcut.engine.execution.devices.cuda import installation, startup
from support.helpers import (
    DEFLATE,
    SHUFFLE,
    assert_bitwise_equal,
    capture_read_paths,
    create_sample,
    read_hdf5,
    write_hdf5,
)

VALUES = create_sample((6, 40, 60))


@pytest.fixture
def path(tmp_path):
    return write_hdf5(tmp_path / "in.h5", VALUES, (1, 16, 16), [SHUFFLE, DEFLATE])


@pytest.mark.usefixtures("fake_cuda")
def test_device_menu_applies_to_previews_and_exports(driver, path):
    driver.open_source(path)
    assert (driver.window.decoder_label.text()[:3], startup.is_uninitialized()) == ("CPU", True)
    assert not driver.window.gpu_label.isVisible()
    driver.trigger_action("GPU (CUDA)")
    driver.press_keys("Right")
    assert_bitwise_equal(driver.get_image(), VALUES[1])
    assert driver.window.decoder_label.text().startswith("GPU")
    driver.export_to("out.h5")
    assert "(GPU" in driver.window.banner.label.text()
    assert_bitwise_equal(read_hdf5("out.h5"), VALUES)


def test_a_large_dataset_starts_cuda_in_the_background(driver, qtbot, fake_cuda, path, set_config, monkeypatch):
    may_load, load_libraries, label = threading.Event(), startup._load_libraries, driver.window.gpu_label
    monkeypatch.setattr(startup, "_load_libraries", lambda: may_load.wait() and load_libraries())
    set_config(min_gpu_workload_bytes=VALUES.nbytes)
    try:
        driver.open_source(path)
        driver.press_keys("Right")
        assert_bitwise_equal(driver.get_image(), VALUES[1])
        assert (label.isVisible(), label.text()) == (True, "GPU starting…")
    finally:
        may_load.set()
    qtbot.waitUntil(lambda: label.text() == "GPU ready", timeout=30_000)
    assert label.toolTip().startswith("Fake GPU")
    driver.press_keys("Right")
    assert driver.window.decoder_label.text().startswith("CPU")


def project_frames(driver):
    combo_box = driver.panel.rows[0].reduction.method
    combo_box.setCurrentText("project max")
    combo_box.activated.emit(combo_box.currentIndex())
    driver.wait_until_idle()


def test_profile_and_projection_follow_a_drag_from_device_memory(driver, qtbot, fake_gpu, path, set_config):
    set_config(max_live_scan_seconds=60, max_cached_input_bytes=0)
    driver.open_source(path)
    driver.trigger_action("GPU (CUDA)")
    driver.window.profile.set_enabled(True)
    project_frames(driver)
    qtbot.waitUntil(lambda: driver.window.profile.exact_curve is not None)
    driver.wait_until_idle()
    cached_bytes = fake_gpu.resident_cache.nbytes
    with capture_read_paths() as read_paths:
        driver.drag_on_image((5, 3), (25, 40))
    assert {"CUDA reduction", "resident chunks"} <= read_paths
    assert fake_gpu.resident_cache.nbytes == cached_bytes
    assert_bitwise_equal(driver.get_image("result"), VALUES[:, 5:25, 3:40].max(axis=0))
    np.testing.assert_allclose(driver.window.profile.exact_curve.y, VALUES[:, 5:25, 3:40].mean((1, 2)), rtol=1e-6)
    assert driver.window.gpu_label.text().startswith("GPU holds")


def test_a_fast_projection_finishes_while_the_drag_continues(driver, path, set_config, monkeypatch):
    set_config(max_live_scan_seconds=60, max_cached_input_bytes=0)
    driver.open_source(path)
    queue, grace_flags = driver.window.queues.results, []
    submit = queue.submit

    def record_submit(*arguments, use_grace_period=False):
        grace_flags.append(use_grace_period)
        submit(*arguments, use_grace_period=use_grace_period)

    monkeypatch.setattr(queue, "submit", record_submit)
    project_frames(driver)
    driver.drag_on_image((5, 3), (25, 40))
    assert (grace_flags[0], grace_flags[-1]) == (False, True)


def test_selecting_unavailable_gpu_reports_reason(driver, path, monkeypatch):
    monkeypatch.setattr(startup, "_state", startup._StartupState(failure_reason="No NVIDIA driver was found."))
    driver.open_source(path)
    driver.trigger_action("GPU (CUDA)")
    assert "No NVIDIA driver" in driver.viewer_area.source.message.text()
    driver.trigger_action("Automatic")
    assert_bitwise_equal(driver.get_image(), VALUES[0])


def test_missing_gpu_extra_displays_install_hint(qtbot, settings, monkeypatch):
    monkeypatch.setattr(installation, "has_driver", lambda: True)
    monkeypatch.setattr(installation, "has_gpu_extra", lambda: False)
    window = MainWindow(settings)
    qtbot.addWidget(window)
    qtbot.waitUntil(lambda: "pip install '.[gpu]'" in window.banner.label.text())
    window.close()
