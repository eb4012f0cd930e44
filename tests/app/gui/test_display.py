"""What the panes display: small features, annotations, channels, and the settings that each dataset keeps."""

import h5py
import numpy as np
import pytest
from PySide6.QtGui import QColor, QImage
from PySide6.QtWidgets import QColorDialog

from slabcut.widgets.viewer import annotations
from support.helpers import DEFLATE, create_sample, write_hdf5

SPOT_COUNT = 115
RAMP = np.add.outer(np.arange(40), np.arange(60)).astype("u2")


def grab_pixels(canvas):
    image = canvas.grab().toImage().convertToFormat(QImage.Format.Format_RGBA8888)
    return np.array(image.constBits()).reshape(image.height(), image.width(), 4)[..., :3]


def count_visible_spots(canvas, points):
    """Return how many of the image `points` have a screen pixel within 2 that outshines nearly all the background."""
    pixels = grab_pixels(canvas)[..., 0]
    rect = canvas.viewport.to_screen_rect(canvas.full_region).toRect().adjusted(5, 5, -5, -5)
    is_bright = pixels > 200
    assert is_bright[rect.top() : rect.bottom(), rect.left() : rect.right()].sum() <= 6 * len(points)
    positions = (canvas.viewport.to_screen(row + 1, column + 1).toPoint().toTuple() for row, column in points)
    return sum(is_bright[y - 2 : y + 3, x - 2 : x + 3].any() for x, y in positions)


@pytest.mark.parametrize("thresholds", [{}, {"max_full_image_bytes": 2**20}])
def test_all_bragg_spots_stay_visible_after_empty_first_frame(driver, tmp_path, set_config, thresholds):
    set_config(overview_extent=700, **thresholds)
    rng = np.random.default_rng(0)
    frames = np.stack([rng.poisson(2, (1700, 1600)).astype("u4")] * 2)
    frames[:, :, 800:803] = 2**32 - 1  # a gap between modules, which must not hide the spots beside it
    points = [(30 + 14 * index, 798 if index == 0 else int(rng.integers(30, 780))) for index in range(SPOT_COUNT)]
    for row, column in points:
        frames[1, row : row + 2, column : column + 2] = rng.integers(200, 2000)
    driver.open_source(write_hdf5(tmp_path / "in.h5", frames))
    driver.press_keys("Right")
    combo_box = driver.viewer_area.display.downsampling
    assert (combo_box.value, count_visible_spots(driver.canvas, points)) == ("max", SPOT_COUNT)
    assert driver.hover_pixel(*points[5]).split()[-1].isdigit()
    driver.select_option(combo_box, "nearest")
    assert count_visible_spots(driver.canvas, points) < SPOT_COUNT / 2


def test_values_are_written_in_large_pixels(driver, tmp_path, monkeypatch):
    driver.open_source(write_hdf5(tmp_path / "in.h5", RAMP))
    painted_texts, paint = [], annotations.paint_pixel_values
    monkeypatch.setattr(annotations, "paint_pixel_values", lambda *args: painted_texts.append(args[2]) or paint(*args))
    grab_pixels(driver.canvas)
    assert not painted_texts
    driver.canvas.zoom(8)
    with_values, (rows, columns) = grab_pixels(driver.canvas), driver.canvas.get_visible_ranges()
    assert painted_texts[-1] == RAMP[np.ix_(rows, columns)].astype(str).tolist()
    driver.trigger_action("Pixel values")
    assert (grab_pixels(driver.canvas) != with_values).any()


def test_ticks_and_scale_bar_follow_voxel_size_and_cut(driver, tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", np.zeros((2, 400, 400), "u1")), "a") as file:
        file["data"].attrs["element_size_um"] = [2, 0.5, 0.5]
    driver.open_source(tmp_path / "in.h5")
    driver.type_text(driver.panel.selection_field, ":, ::2, 399:100:-2")
    canvas = driver.viewer_area.result.canvas
    rect = canvas.viewport.to_screen_rect(canvas.full_region)
    column_ticks = annotations.compute_visible_ticks(canvas.viewport, canvas.rulers, rect, canvas.font())[1]
    assert {label: position for position, label in column_ticks}["100"] == pytest.approx((399 - 200) / 2 + 0.5)
    assert column_ticks[-1].label.endswith(" µm")
    bar_length = (grab_pixels(canvas)[round(rect.bottom()) - 15] == 255).all(axis=1).sum()
    assert bar_length == pytest.approx(20 * canvas.viewport.scale[1], abs=1.5)  # 20 µm, at 1 µm a column


def test_channels_start_from_file_and_have_own_color_and_visibility(driver, tmp_path, monkeypatch):
    with h5py.File(tmp_path / "in.ims", "w") as file:
        for index, (name, color) in enumerate([("DAPI", "0.000 0.000 1.000"), ("R&D", "1.000 0.000 0.000")]):
            file[f"DataSet/ResolutionLevel 0/TimePoint 0/Channel {index}/Data"] = (RAMP[None] > 30) * np.uint8(
                9 + index
            )
            file.create_group(f"DataSetInfo/Channel {index}").attrs.update(Name=name, Color=color)
    driver.open_source(tmp_path / "in.ims")
    display = driver.viewer_area.display
    rows = display.channel_list.rows
    assert ([row.name_button.text() for row in rows], driver.get_pixel_color(30, 30)) == (
        ["DAPI", "R&&D"],
        (255, 0, 255),
    )
    monkeypatch.setattr(QColorDialog, "getColor", lambda *_: QColor("#00ff00"))
    driver.click_widget(rows[1].color_button)
    driver.click_widget(rows[1].name_button)
    driver.type_text(display.high_field, "50")
    assert driver.get_pixel_color(30, 30) == (0, 51, 255)
    driver.click_widget(rows[0].checkbox)
    assert driver.get_pixel_color(30, 30) == (0, 51, 0)


def test_dataset_keeps_position_levels_and_overlay_until_its_file_closes(driver, tmp_path):
    path = write_hdf5(tmp_path / "in.h5", create_sample((5, 2, 40, 60)), labels="TCYX")
    with h5py.File(path, "a") as file:
        file["other"] = RAMP
    display = driver.viewer_area.display
    driver.open_source(path)
    driver.press_keys("Right", "Right")
    driver.select_option(display.channel_mode, "overlay")
    driver.type_text(display.high_field, "77")
    driver.click_widget(display.channel_list.rows[1].checkbox)
    style = driver.canvas.display_style
    driver.select_item(driver.find_tree_item("in.h5", "other"))
    driver.press_keys("L")
    assert driver.canvas.display_style.levels[0][1] > 90
    driver.select_item(driver.find_tree_item("in.h5", "data"))
    assert (driver.document.positions[0], driver.canvas.display_style) == (2, style)
    driver.trigger_action("Close file")
    driver.open_source(path)
    assert (driver.document.positions[0], display.channel_mode.value) == (0, "one at a time")


def test_volume_opens_in_middle_and_levels_from_noise_are_replaced_once(driver, tmp_path):
    values = np.random.default_rng(0).poisson(10, (9, 40, 60)) + RAMP * np.array([0] * 6 + [10, 20, 0])[:, None, None]
    driver.open_source(write_hdf5(tmp_path / "in.h5", values, labels="ZYX"))
    assert driver.document.positions[0] == 4
    upper_levels = []
    for _ in range(4):
        upper_levels.append(driver.canvas.display_style.levels[0][1])
        driver.press_keys("Right")
    assert upper_levels[0] == upper_levels[1] < 30
    assert upper_levels[2] == upper_levels[3] == pytest.approx(980, abs=30)


def test_only_source_pane_sets_levels(driver, tmp_path):
    values = RAMP * np.arange(1, 10, dtype="u2")[:, None, None]
    driver.open_source(write_hdf5(tmp_path / "in.h5", values, (1, 40, 60), [DEFLATE], labels="ZYX"))
    expected = driver.canvas.display_style.levels
    driver.press_keys("V")
    viewer = driver.window.viewer
    viewer.contrast.state.discard_measurements()
    for controller in (*viewer.sections, viewer.source):  # as if the sections had finished reading first
        controller.update_style()
    assert [canvas.display_style.levels for canvas in driver.viewer_area.canvases] == [expected] * 3


def test_files_of_one_name_are_labeled_with_their_directories(driver, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name / "raw").mkdir(parents=True)
        driver.open_source(write_hdf5(tmp_path / name / "raw" / "in.h5", RAMP))
    tree = driver.window.tree.tree
    assert [tree.topLevelItem(index).text(0) for index in (0, 1)] == ["a/raw/in.h5", "b/raw/in.h5"]
    assert driver.window.windowTitle().startswith("b/raw/in.h5")
    driver.trigger_action("Close file")
    assert tree.topLevelItem(0).text(0) == "in.h5"


def test_file_opens_on_images_instead_of_labels_or_broken_default(driver, tmp_path):
    with h5py.File(tmp_path / "labels.h5", "w") as file:
        file["label"], file["raw"] = RAMP, RAMP.astype("u1")
    with h5py.File(tmp_path / "scan.nxs", "w") as file:
        file.create_group("entry").attrs.update(NX_class="NXentry", default="motors")
        for name, data in {"motors": h5py.ExternalLink("missing.h5", "/data"), "imaging": RAMP}.items():
            file.create_group(f"entry/{name}").attrs.update(NX_class="NXdata", signal="data")
            file[f"entry/{name}/data"] = data
    for name, expected in (("labels.h5", "/raw"), ("scan.nxs", "/entry/imaging/data")):
        driver.open_source(tmp_path / name)
        assert driver.document.dataset.path == expected
