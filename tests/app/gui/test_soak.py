"""A soak test of random actions, which checks for exceptions, stale images, incorrect exports and resource leaks.

`--hypothesis-profile thorough` enables the long run, and `-s` prints its measurements.
"""

import gc
import random
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import psutil
from PySide6.QtCore import QEvent, QPoint, Qt
from PySide6.QtWidgets import QApplication, QTreeWidgetItem

from slabcut.engine import View
from slabcut.engine.runtime.thread_pool import get_core_count
from support.helpers import (
    DEFLATE,
    SHUFFLE,
    assert_bitwise_equal,
    corrupt_chunk,
    create_filtered_dataset,
    create_sample,
    read_hdf5,
    write_hdf5,
)

LEFT_BUTTON = Qt.MouseButton.LeftButton
SHORT_ROUND_COUNT, LONG_ROUND_COUNT, ACTIONS_PER_ROUND = 3, 60, 100
KEYS = ("Left", "Right", "Right", "Up", "Down", "Home", "End", "PageDown")
COMMANDS = (
    *("Undo", "Redo", "Reset the cut", "Start here", "Stop here", "Snap to chunks", "Move left", "Resize down"),
    *("Zoom in", "Fit to window", "Auto levels", "Log scale", "Table", "Chunk grid", "Orthogonal views"),
    *("Profile along frames", "Reload", "Copy as command", "Play or pause", "Line profile", "Series under the pointer"),
)


def write_files(directory):
    """Write the test files to `directory`, and return the expected values by `(file path, dataset path)`."""
    datasets = {
        "frames": (create_sample((24, 60, 80), "u2", noise=True), (1, 32, 32), [SHUFFLE, DEFLATE]),
        "volume": (create_sample((3, 9, 30, 40), ">f4", 1), (1, 4, 16, 16), [DEFLATE]),
        "color": (create_sample((6, 30, 40, 3), "u1", 2, noise=True), None, []),
        "line": (create_sample((9000,), "i8", 3), (1000,), [DEFLATE]),
        "strings": (create_sample((12, 3), "S3"), None, []),
    }
    expected_values = {}
    for name, step in (("a.h5", 1), ("b.h5", -1)):
        with h5py.File(directory / name, "w") as file:
            for key, (values, chunks, filters) in datasets.items():
                create_filtered_dataset(file, key, values.shape, values.dtype, chunks, filters)[...] = values[::step]
                expected_values[directory / name, f"/{key}"] = file[key][()]
            for index, frame in enumerate(datasets["frames"][0][::step][:4]):
                file[f"parts/{index}"] = expected_values[directory / name, f"/parts/{index}"] = frame
            expected_values[directory / name, "/parts/*"] = np.stack([part[()] for part in file["parts"].values()])
            file["broken"] = h5py.SoftLink("/nowhere")
    path = write_hdf5(directory / "damaged.h5", datasets["frames"][0], (1, 32, 32), [DEFLATE], "FHW")
    expected_values[path, "/data"] = read_hdf5(path)
    corrupt_chunk(path, (0, 32, 32))
    return expected_values


class RandomActor:
    """Performs random actions through `driver`, and checks the results against `expected_values`."""

    def __init__(self, driver, expected_values, seed):
        self.driver, self.window, self.document = driver, driver.window, driver.document
        self.expected_values = expected_values
        self.random = random.Random(seed)
        self.counts = Counter()
        self.expected_exports = {}

    def perform_action(self):
        """Perform one randomly chosen action, without waiting for its background work."""
        weights = {self.open_source: 5, self.select_item: 6, self.close_file: 2}
        if self.document.state:
            weights |= {self.step_frames: 18, self.drag_slider: 10, self.drag_region: 14}
            weights |= {self.type_text: 18, self.trigger_command: 22, self.start_export: 5}
        (action,) = self.random.choices(list(weights), list(weights.values()))
        self.counts[action.__name__] += 1
        action()
        QApplication.processEvents()

    def open_source(self):
        self.window.browser.open_source("{}::{}".format(*self.random.choice(list(self.expected_values))))

    def select_item(self):
        tree = self.window.tree.tree
        if rows := tree.findItems("", Qt.MatchFlag.MatchContains | Qt.MatchFlag.MatchRecursive):
            tree.scrollToItem(row := self.random.choice(rows))
            self.driver.qtbot.mouseClick(tree.viewport(), LEFT_BUTTON, pos=tree.visualItemRect(row).center())

    def close_file(self):
        self.window.menus.actions["Close file"].trigger()

    def step_frames(self):
        for key in self.random.choices(KEYS, k=3):
            self.driver.qtbot.keyClick(self.driver.viewer_area.source, getattr(Qt.Key, f"Key_{key}"))

    def drag_randomly(self, widget):
        if widget.isVisible():
            points = [QPoint(*map(self.random.randrange, widget.size().toTuple())) for _ in range(4)]
            self.driver.qtbot.mousePress(widget, LEFT_BUTTON, pos=points[0])
            for point in points[1:]:
                self.driver.qtbot.mouseMove(widget, point)
            self.driver.qtbot.mouseRelease(widget, LEFT_BUTTON, pos=points[-1])

    def drag_slider(self):
        self.drag_randomly(self.random.choice(self.driver.panel.rows).slider)

    def drag_region(self):
        self.drag_randomly(self.random.choice([self.driver.canvas, *self.driver.viewer_area.canvases]))

    def type_text(self):
        """Type random valid or invalid text into a random field of the cut panel."""
        panel, choose, shape = self.driver.panel, self.random.choice, self.document.state.base.shape
        row, extent = choose(list(zip(panel.rows, shape, strict=True)))
        bound = choose([self.random.randint(-extent, extent + 2), f"{self.random.randint(0, 100)}%", "", "x"])
        ranges = (choose([":", "1:", "::2", "::-1", "0", f":{extent // 2}"]) for extent in shape)
        field, text = choose(
            [
                *((field, bound) for field in (row.start_field, row.stop_field, row.position_field)),
                (row.step_field, choose([1, 2, -1, 0])),
                (panel.selection_field, ",".join(ranges)),
                (panel.layout_field, "".join(self.random.sample("FDHWC", len(shape)))),
                (panel.order_field, ",".join(map(str, self.random.sample(range(len(shape)), len(shape))))),
            ]
        )
        if field.isVisible() and field.isEnabled():
            field.selectAll()
            self.driver.qtbot.keyClicks(field, f"{text} ")
            self.driver.qtbot.keyClick(field, Qt.Key.Key_Return)

    def trigger_command(self):
        self.window.menus.actions[self.random.choice(COMMANDS)].trigger()

    def start_export(self):
        """Start an export and record its expected values. Some exports are canceled."""
        self.stop_and_wait()
        if self.document.result is None or self.document.has_invalid_input:
            return
        output = Path(f"out{self.counts['start_export']}.h5").absolute()
        expected = self.compute_expected(self.document.result.expression)
        dialog = self.driver.open_export_dialog(output)
        if dialog.confirm_button.isEnabled():
            with self.driver.qtbot.waitSignal(dialog.finished):
                self.driver.qtbot.mouseClick(dialog.confirm_button, LEFT_BUTTON)
            self.expected_exports[output] = expected
            if self.random.random() < 0.4 and self.window.job_bar.isVisible():
                self.counts["cancel"] += 1
                self.driver.qtbot.mouseClick(self.window.job_bar.cancel_button, LEFT_BUTTON)
        else:
            dialog.reject()
        self.window.activateWindow()

    def stop_and_wait(self):
        self.window.playback.stop()
        self.driver.wait_until_idle()

    def compute_expected(self, expression):
        """Return the expected values of `expression` on the current dataset, computed with NumPy."""
        values = self.expected_values[self.document.dataset[:2]]
        selected = values[np.ix_(*expression.ranges)]
        removed_axes = [axis for axis in range(values.ndim) if axis not in expression.axis_order]
        return selected.transpose([*expression.axis_order, *removed_axes]).reshape(expression.shape)

    def check_images(self):
        """Assert that each image has the values of the frame at the playheads, or of the nearest frame in the cut."""
        self.stop_and_wait()
        document, viewer = self.document, self.window.viewer
        assert "Internal error" not in self.window.banner.label.text()
        for controller in viewer.pane_controllers:
            assert controller.kind != "image" or controller.pane.current_page is controller.pane.canvas
            if controller.pane.current_page is not controller.pane.canvas:
                continue
            full_expression = (document.result if controller is viewer.result else document.state.base).expression
            for axis, (displayed_range, selected_range) in enumerate(
                zip(controller.expression.ranges, full_expression.ranges, strict=True)
            ):
                if axis in controller.expression.axis_order:
                    assert displayed_range == selected_range
                else:
                    distances = [abs(index - document.positions[axis]) for index in selected_range]
                    assert distances[selected_range.index(displayed_range[0])] == min(distances)
            (tile,), expected = controller.pane.canvas.tiles, self.compute_expected(controller.expression)
            assert not tile.unreadable_regions or document.dataset.file.name == "damaged.h5"
            for region in tile.unreadable_regions:
                expected[np.ix_(*region.ranges)] = 0
            assert_bitwise_equal(tile.values, expected)
            self.counts["images checked"] += 1
        assert document.state is None or viewer.source.kind or viewer.source.pane.message.text()

    def clean_up(self):
        """Close every file, verify and delete the exports, and return the process's resource usage."""
        self.stop_and_wait()
        while self.window.browser.files:
            self.close_file()
        self.driver.wait_until_idle()
        for output, expected in self.expected_exports.items():
            if output.exists():
                assert_bitwise_equal(read_hdf5(output), expected)
                output.unlink()
                self.counts["exports checked"] += 1
        self.expected_exports = {}
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
        gc.collect()
        process = psutil.Process()
        return {
            "megabytes": round(process.memory_info().rss / 1e6),
            "threads": process.num_threads(),
            "widgets": len(self.window.findChildren(type(self.window.centralWidget()))),
            "rows and views": sum(issubclass(type(instance), QTreeWidgetItem | View) for instance in gc.get_objects()),
            "files": [entry.path for entry in process.open_files() if Path(entry.path).is_relative_to(Path.cwd())],
        }


def test_random_actions_cause_no_errors_or_leaks(driver, tmp_path, thorough_mode):
    actor, usages = RandomActor(driver, write_files(tmp_path), seed=1), []
    for _ in range(LONG_ROUND_COUNT if thorough_mode else SHORT_ROUND_COUNT):
        for _ in range(ACTIONS_PER_ROUND):
            actor.perform_action()
            if actor.random.random() < 0.3:  # otherwise the next action overlaps this one's background work
                actor.check_images()
        usages.append(actor.clean_up())
        assert usages[-1]["files"] == []
    print(dict(actor.counts), *usages, sep="\n")
    assert sorted(path.name for path in tmp_path.glob("*out*")) == []
    assert actor.counts["images checked"] > 10
    assert usages[-1]["rows and views"] <= usages[0]["rows and views"] + 10
    if thorough_mode:  # the first rounds load libraries and fill pools
        warm_usage, final_usage = usages[len(usages) // 4], usages[-1]
        assert final_usage["megabytes"] < warm_usage["megabytes"] + 10
        assert final_usage["widgets"] <= max(usage["widgets"] for usage in usages[: len(usages) // 4])
    assert usages[-1]["threads"] <= usages[0]["threads"] + 2 * get_core_count()


def test_closing_file_releases_tree_items_and_views(driver, tmp_path):
    actor, usages = RandomActor(driver, write_files(tmp_path), seed=1), []
    for _ in range(3):
        driver.open_source("a.h5")
        for _ in range(12):
            actor.select_item()
            driver.wait_until_idle()
        usages.append(actor.clean_up()["rows and views"])
    assert usages[-1] <= usages[0]
