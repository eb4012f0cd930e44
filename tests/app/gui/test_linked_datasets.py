"""Labels, cameras and curves that are displayed with a dataset, on its playheads."""

import h5py
import imagecodecs
import numpy as np
import pyqtgraph
import pytest
from PySide6.QtCore import QEvent, QPoint, QPointF, Qt
from PySide6.QtGui import QColor, QMouseEvent
from PySide6.QtWidgets import QApplication

from slabcut import open_file
from slabcut.widgets.viewer.label_rendering import compute_label_colors
from support.helpers import read_hdf5
from support.whole_files import CAMERAS, write_aloha_episode, write_robomimic_demos

RIGHT_BUTTON, NO_BUTTON = Qt.MouseButton.RightButton, Qt.MouseButton.NoButton


@pytest.fixture(autouse=True)
def unlimited_mouse_rate(monkeypatch):
    monkeypatch.setitem(pyqtgraph.CONFIG_OPTIONS, "mouseRateLimit", 0)  # synthetic moves arrive at once


@pytest.fixture
def labels():
    values = np.zeros((10, 20, 24), "u2")
    values[:, 2:8, 4:10], values[:, 12:18, 14:22] = np.arange(1, 11)[:, None, None], 300
    return values


@pytest.fixture
def volume_path(tmp_path, labels):
    with h5py.File(tmp_path / "volume.h5", "w") as file:
        file["raw"] = np.indices(labels.shape).sum(0).astype("f4")
        file["label"], file["prediction"] = labels, labels[::-1] > 0
        file["thumbnail"] = np.ones((7, 9), "u1")
    return tmp_path / "volume.h5"


def get_label_color(label):
    return QColor(int(compute_label_colors(np.array([label]))[0])).getRgb()[:3]


def set_opacity(driver, key):
    driver.viewer_area.display.link_panel.opacity.setFocus()
    driver.press_keys(key)
    driver.viewer_area.source.setFocus()


def link_from_tree(driver, action_name, *names):
    item = driver.find_tree_item(*names)
    tree = item.treeWidget()
    driver.qtbot.mouseClick(tree.viewport(), RIGHT_BUTTON, pos=tree.visualItemRect(item).center())
    driver.trigger_action(action_name)
    return item


def get_camera_images(driver):
    panes = driver.viewer_area.camera_grid.panes
    return {pane.title.text(): pane.canvas.tiles[0].values for pane in panes if pane.isVisible()}


def to_plot_point(plot, x):
    view_box = plot.view.getPlotItem().vb
    return plot.view.mapFromScene(view_box.mapViewToScene(QPointF(x, sum(view_box.viewRange()[1]) / 2)))


def drag_on_plot(driver, plot, start, end, modifier=Qt.KeyboardModifier.NoModifier):
    viewport, button = plot.view.viewport(), Qt.MouseButton.LeftButton
    first, last = to_plot_point(plot, start), to_plot_point(plot, end)
    for event_type, point, changed_button, buttons in (
        (QEvent.Type.MouseMove, first, NO_BUTTON, NO_BUTTON),
        (QEvent.Type.MouseButtonPress, first, button, button),
        (QEvent.Type.MouseMove, (first + last) / 2, NO_BUTTON, button),
        (QEvent.Type.MouseMove, last, NO_BUTTON, button),
        (QEvent.Type.MouseButtonRelease, last, button, NO_BUTTON),
    ):
        global_point = viewport.mapToGlobal(point)
        QApplication.sendEvent(
            viewport, QMouseEvent(event_type, point, global_point, changed_button, buttons, modifier)
        )
    driver.wait_until_idle()


def test_labels_are_drawn_in_all_panes_and_follow_the_cut(driver, volume_path, labels):
    driver.open_source(volume_path)
    driver.press_keys("Home", "Right", "Right")
    gray = driver.get_pixel_color(10, 12)
    assert len(set(gray)) == 1
    assert len(set(driver.get_pixel_color(4, 6))) > 1
    set_opacity(driver, "End")
    assert [driver.get_pixel_color(*pixel) for pixel in ((4, 6), (15, 16), (10, 12))] == [
        get_label_color(3),
        get_label_color(300),
        gray,
    ]
    assert driver.hover_pixel(4, 6).endswith("value = 12.0   label = 3")

    driver.trigger_action("Orthogonal views")
    row, column = driver.document.positions[1], driver.document.positions[2]
    sections = [pane.canvas.tiles[0].labels for pane in driver.viewer_area.sections]
    np.testing.assert_array_equal(sections[0], labels[:, :, column].T)
    np.testing.assert_array_equal(sections[1], labels[:, row])
    driver.trigger_action("Orthogonal views")

    driver.type_text(driver.panel.selection_field, ":, 3:17, 22:2:-2")
    np.testing.assert_array_equal(driver.viewer_area.result.canvas.tiles[0].labels, labels[2, 3:17, 22:2:-2])
    assert driver.get_pixel_color(0, 8, "result") == get_label_color(3)
    set_opacity(driver, "Home")
    assert len(set(driver.get_pixel_color(0, 8, "result"))) == 1


def test_tree_links_matching_datasets_and_each_dataset_keeps_its_links(driver, volume_path, labels):
    driver.open_source(volume_path)
    panel, position = driver.viewer_area.display.link_panel, driver.document.positions[0]
    link_from_tree(driver, "Overlay as labels", "volume.h5", "thumbnail")
    assert "got 7x9 for 10x20x24" in driver.window.banner.label.text()
    assert panel.labels.currentText() == "label"
    item = link_from_tree(driver, "Overlay as labels", "volume.h5", "prediction")
    assert (driver.document.location.path, panel.labels.currentText()) == ("/raw", "prediction")
    set_opacity(driver, "End")

    driver.select_item(item)
    assert driver.document.location.path == "/prediction"
    driver.select_item(driver.find_tree_item("volume.h5", "raw"))
    np.testing.assert_array_equal(driver.canvas.tiles[0].labels, labels[::-1][position] > 0)
    assert driver.canvas.label_opacity == 1
    driver.press_keys("B")
    assert driver.canvas.tiles[0].labels is None
    driver.trigger_action("Reload")
    assert driver.canvas.tiles[0].labels is None
    driver.press_keys("B")
    assert panel.labels.currentText() == "prediction"

    driver.trigger_action("Close file")
    h5py.File(volume_path, "r+").close()  # fails while any handle is open


@pytest.mark.parametrize("is_compressed", [False, True])
def test_cameras_and_timeline_share_the_playhead_and_the_cut(driver, tmp_path, is_compressed):
    path = write_aloha_episode(tmp_path / "episode.hdf5", is_compressed=is_compressed)
    with h5py.File(path) as file:
        expected = {name: file[f"observations/images/{name}"][()] for name in CAMERAS}
    if is_compressed:
        expected = {name: [imagecodecs.jpeg8_decode(row.tobytes()) for row in rows] for name, rows in expected.items()}
    driver.open_source(f"{path}::/observations/images/{CAMERAS[0]}")
    plot = driver.viewer_area.timeline.plot
    assert len(plot.curves) == 28

    drag_on_plot(driver, plot, 3, 7)
    images = get_camera_images(driver) | {CAMERAS[0]: driver.get_image()}
    assert set(images) == set(CAMERAS)
    for name, image in images.items():
        np.testing.assert_array_equal(image, expected[name][7])

    drag_on_plot(driver, plot, -0.5, 2.5)
    drag_on_plot(driver, plot, 11.5, 9.5)
    assert driver.document.get_kept_indices(0) == range(3, 10)
    drag_on_plot(driver, plot, 5, 6, Qt.KeyboardModifier.ControlModifier)
    assert list(driver.document.get_kept_indices(0)) == [3, 4, 7, 8, 9]

    driver.press_keys("Space", wait=False)
    driver.qtbot.waitUntil(lambda: driver.document.positions[0] == 3)
    driver.press_keys("Space")
    np.testing.assert_array_equal(
        get_camera_images(driver)[CAMERAS[1]], expected[CAMERAS[1]][driver.document.positions[0]]
    )

    panel = driver.viewer_area.display.link_panel
    for button in (panel.cameras, panel.curves):
        while checked_actions := [action for action in button.item_menu.actions() if action.isChecked()]:
            checked_actions[0].trigger()
    assert not get_camera_images(driver)
    assert driver.viewer_area.timeline.isHidden()


def test_frames_by_few_values_open_as_curves_with_a_legend(driver, tmp_path):
    path = write_aloha_episode(tmp_path / "episode.hdf5", is_compressed=False)
    with h5py.File(path) as file:
        qpos = file["observations/qpos"][()]
    driver.open_source(f"{path}::/observations/qpos")
    view = driver.viewer_area.source.curves
    assert driver.viewer_area.source.current_page is view
    np.testing.assert_array_equal([curve.y for curve in view.plot.curves], qpos.T)
    assert set(get_camera_images(driver)) == set(CAMERAS)

    driver.press_keys("Right", "Right")
    item = view.legend.topLevelItem(1)
    assert (item.text(0), item.text(1)) == ("1", f"{qpos[2, 1]:.4g}")
    driver.click_widget(view.legend.viewport(), QPoint(8, view.legend.visualItemRect(item).center().y()))
    np.testing.assert_array_equal([curve.y for curve in view.plot.curves], np.delete(qpos, 1, axis=1).T)

    drag_on_plot(driver, view.plot, -0.5, 3.5)
    np.testing.assert_array_equal(driver.viewer_area.result.curves.values, qpos[4:])
    driver.click_widget(view.plot.view.viewport(), to_plot_point(view.plot, 6))
    driver.press_keys("X")
    np.testing.assert_array_equal(driver.viewer_area.result.curves.values, qpos[[4, 5, *range(7, 12)]])
    driver.select_option(driver.viewer_area.display.plot_mode, "image")
    np.testing.assert_array_equal(driver.get_image(), qpos)


def test_robomimic_opens_on_the_current_observations_of_one_demo(driver, tmp_path):
    driver.open_source(write_robomimic_demos(tmp_path / "demos.hdf5"))
    assert driver.document.location.path == "/data/demo_1/obs/front_image"
    assert list(get_camera_images(driver)) == ["wrist_image"]
    assert [link.name for link in driver.window.links.get_links("curves")] == ["actions", "states"]


def test_labels_cover_the_overview_and_the_detail_of_a_large_plane(driver, tmp_path, set_config):
    set_config(max_full_image_bytes=1000, overview_extent=20)
    labels = np.arange(80 * 100, dtype="u2").reshape(80, 100)
    with h5py.File(tmp_path / "plane.h5", "w") as file:
        file["raw"], file["label"] = np.ones(labels.shape), labels
    driver.open_source(tmp_path / "plane.h5")
    set_opacity(driver, "End")
    np.testing.assert_array_equal(driver.canvas.tiles[0].labels, labels[::4, ::5])
    assert driver.get_pixel_color(41, 52) == get_label_color(4152)
    assert driver.hover_pixel(41, 52).endswith("label = 4152")


@pytest.mark.parametrize(("axis", "reduction"), [(0, "project max"), (2, "bin mean"), (1, "resize")])
def test_result_displays_the_labels_that_a_whole_file_export_writes(driver, tmp_path, axis, reduction):
    labels = np.random.default_rng(0).integers(0, 4, (5, 20, 24), "u2")
    with h5py.File(tmp_path / "volume.h5", "w") as file:
        file["raw"], file["label"] = np.ones(labels.shape, "f4"), labels
    driver.open_source(tmp_path / "volume.h5")
    driver.press_keys("Home")
    driver.type_text(driver.panel.selection_field, ":, 3:17, 1:")
    driver.choose_option(driver.panel.rows[axis].reduction.method, reduction)
    with open_file(tmp_path / "volume.h5") as file:
        expected = file.apply(driver.document.recipe)["/label"].read()
    displayed = driver.viewer_area.result.canvas.tiles[0].labels
    np.testing.assert_array_equal(displayed, expected[0] if axis else expected)


def test_series_links_the_joined_cameras_and_curves(driver):
    paths = [write_aloha_episode(f"episode_{count}.hdf5", is_compressed=False, frame_count=count) for count in (3, 5)]
    driver.window.series_opener.open_series(paths, "F")
    driver.wait_until_idle()
    driver.window.activateWindow()
    driver.qtbot.waitUntil(driver.viewer_area.source.hasFocus)
    driver.press_keys("End")
    expected = read_hdf5(paths[1], f"observations/images/{CAMERAS[0]}")[-1]
    np.testing.assert_array_equal(get_camera_images(driver)[CAMERAS[0]], expected)
    assert [len(curve.y) for curve in driver.viewer_area.timeline.plot.curves] == [8] * 28


def test_stack_of_demos_links_the_cameras_and_curves_of_the_displayed_demo(driver):
    path = write_robomimic_demos("demos.hdf5", lengths=(6, 6))
    driver.open_source(f"{path}::/data/demo_*/obs/front_image")
    driver.press_keys("Right", "Up")
    assert driver.document.positions[0] == driver.document.positions[1] == 1
    expected = read_hdf5(path, "data/demo_1/obs/wrist_image")[1]
    np.testing.assert_array_equal(get_camera_images(driver)["wrist_image"], expected)
    curve, actions = driver.viewer_area.timeline.plot.curves[0], read_hdf5(path, "data/demo_1/actions")
    np.testing.assert_array_equal(np.argsort(curve.y), np.argsort(actions[:, 0]))


def test_stack_of_time_points_is_overlaid_with_their_labels(driver, labels):
    with h5py.File("points.h5", "w") as file:
        for index in range(3):
            file[f"t{index}/raw"], file[f"t{index}/label"] = labels[index].astype("f4"), labels[index]
    driver.open_source("points.h5::/t*/raw")
    driver.press_keys("End")
    np.testing.assert_array_equal(driver.canvas.tiles[0].labels, labels[2])


def test_timeline_trims_the_idle_frames_and_clears_its_readout(driver):
    path = write_aloha_episode("episode.hdf5", is_compressed=False)
    with h5py.File(path, "r+") as file:
        for name in ("action", "observations/qpos"):
            file[name][...] = np.clip(np.arange(12), 2, 8)[:, None] + file[name][()] / 1000
    driver.open_source(path)
    timeline = driver.viewer_area.timeline
    driver.click_widget(timeline.trim_button)
    assert driver.panel.selection_field.text() == "F=2:9"
    drag_on_plot(driver, timeline.plot, 4, 5)
    assert "action = " in driver.window.readout_label.text()
    QApplication.sendEvent(timeline.plot, QEvent(QEvent.Type.Leave))
    assert not driver.window.readout_label.text()


def test_statistics_stay_with_their_frame_during_playback(driver):
    with h5py.File("ramp.h5", "w") as file:
        file["data"] = np.broadcast_to(np.arange(200)[:, None, None], (200, 8, 8))
    driver.open_source("ramp.h5")
    display = driver.viewer_area.display
    assert driver.get_statistics()[0] == "0"
    driver.press_keys("Space", wait=False)
    minimum_label = next(iter(display.statistics.values()))
    driver.qtbot.waitUntil(lambda: minimum_label.text() != "0")
    assert driver.window.playback.playing_axis == 0
    assert display.coverage.text() == f"F = {minimum_label.text()}"
