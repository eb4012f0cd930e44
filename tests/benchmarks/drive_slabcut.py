"""Run the `slabcut` window and step through frames.

Usage: drive_slabcut.py FILE STEP_COUNT INTERVAL_SECONDS [OUTPUT [SELECTION]]

An OUTPUT that contains {stem} exports a batch of the files named like FILE. SELECTION may be a recipe file. An
OUTPUT that ends in .ome.zarr gets three levels. BENCHMARK_DEVICE selects the device.
"""

import os
import sys
import time

import slabcut.engine.api  # noqa: F401 - before Qt, as the command does

# isort: split
from PySide6.QtCore import Qt, QTimer

from slabcut.app.gui import main_window
from slabcut.app.main import main
from slabcut.engine.execution.devices.cuda import startup
from slabcut.widgets.viewer.image_canvas import ImageCanvas

path, step_count, interval_seconds, *output = sys.argv[1:]
painted_tiles, windows = {}, []
original_paint, original_init = ImageCanvas.paintEvent, main_window.MainWindow.__init__


def record_paint(canvas, event):
    original_paint(canvas, event)
    if canvas.tiles:
        if not painted_tiles:
            QTimer.singleShot(0, run_benchmark)
        painted_tiles[canvas] = canvas.tiles[0]


def record_window(window, settings):
    original_init(window, settings)
    windows.append(window)


def run_benchmark():
    from stepping import Stepper

    # Each tick takes the GIL from an export, so ticks are frequent only if steps are timed.
    (window,), stepper = windows, Stepper(tick_milliseconds=1 if int(step_count) else 10)
    from PySide6.QtTest import QTest

    canvases, previous_tiles = (window.viewer_area.source.canvas, window.viewer_area.result.canvas), []
    if device := os.environ.get("BENCHMARK_DEVICE"):
        window.preferences.set_value("device", device)
        stepper.start_measuring(0.1)
        stepper.wait_until(lambda: device != "cuda" or not startup.is_uninitialized())
    stepper.start_measuring(0.5 if int(step_count) or output else 0)
    if output:
        is_batch = "{stem}" in output[0]
        controller = window.batch_controller if is_batch else window.export_controller
        crop = ":, 4:-4, 4:-4" if is_batch else ":, 512:1536, 512:1536"
        selection, previous_state = output[1] if output[1:] else crop, window.document.state
        start_time = time.perf_counter()
        if selection.endswith(".json"):
            window.recipe_controller.load_recipe(selection)
            stepper.wait_until(lambda: window.document.state is not previous_state)
        else:
            window.cut_controller.apply_edit(lambda cut: cut.with_selection(selection))
        stepper.wait_until(lambda: window.document.result is not None)  # a filter scans the frames
        stepper.measurements["resolve"] = time.perf_counter() - start_time
        controller.show_dialog()
        controller.dialog.output_edit.setText(output[0])
        if output[0].endswith(".ome.zarr"):
            controller.dialog.pyramid.levels.show_value("3")
        stepper.start_measuring(0.5)
        stepper.wait_until(controller.dialog.confirm_button.isEnabled)
        stepper.wait_until(lambda: not (window.queues.scans.is_busy() or window.queues.results.is_busy()))
        stepper.start_measuring(0.3)
        start_time = time.perf_counter()
        controller.dialog.confirm_button.click()
        stepper.wait_until(window.queues.exports.is_busy)

    if int(step_count):  # keys need the focus, which a display without a window manager does not assign
        window.activateWindow()
        stepper.wait_until(window.viewer_area.source.hasFocus)

    def show_frame(_):
        previous_tiles[:] = [painted_tiles.get(canvas) for canvas in canvases]
        QTest.keyClick(window.viewer_area.source, Qt.Key.Key_Right)

    def is_painted(_):
        pairs = zip(canvases, previous_tiles, strict=True)
        return all(painted_tiles.get(canvas) is not old for canvas, old in pairs if canvas.isVisible())

    stepper.step_through(int(step_count), float(interval_seconds), show_frame, is_painted)
    if output:
        stepper.wait_until(lambda: not window.queues.exports.is_busy())
        stepper.measurements["export"] = time.perf_counter() - start_time
    stepper.print_report(canvases[0].tiles[0].values)
    window.close()


ImageCanvas.paintEvent, main_window.MainWindow.__init__ = record_paint, record_window
raise SystemExit(main([path]))
