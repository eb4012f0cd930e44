"""Times how fast the profile follows a drag of the region on a large stack, and stepping during a projection.

Usage: live_profile.py DIRECTORY [--gigabytes 5] [--side 2162]

The stack is written to DIRECTORY once. A move lasts from the mouse event until the new curve has been painted.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
from PySide6.QtCore import QEvent, QObject, QPoint, Qt, QTimer
from PySide6.QtTest import QTest
from stepping import Stepper
from workloads import create_smooth_field

from slabcut.app.gui.application import run_application
from slabcut.app.gui.main_window import MainWindow
from slabcut.engine.editing.axis_reduction import AxisReduction

MOVE_COUNT = 40


class PaintRecorder(QObject):
    """Records in `curve` the curve that `plot` last painted."""

    def __init__(self, plot):
        super().__init__(plot)
        self.curve = plot.curve
        plot.view.viewport().installEventFilter(self)

    def eventFilter(self, _viewport, event):
        if event.type() == QEvent.Type.Paint:
            self.curve = self.parent().curve
        return False


def write_stack(path, frame_count, side):
    """Write `frame_count` frames of photon counts with bitshuffle + LZ4, by repeating the chunks of 16 frames."""
    rng = np.random.default_rng(7)
    field = create_smooth_field(rng, side, side) ** 4
    with h5py.File(path, "w") as file:
        data = file.create_dataset(
            "data", (frame_count, side, side), "u2", chunks=(1, side, side), **hdf5plugin.Bitshuffle()
        )
        for index in range(16):
            data[index] = rng.poisson(np.roll(field, index * side // 16, 1) * (1 + index % 5))
        for index in range(16, frame_count):
            data.id.write_direct_chunk((index, 0, 0), data.id.read_direct_chunk((int(rng.integers(16)), 0, 0))[1])


def measure_drag(window, path):
    """Open `path` in `window`, scan it, drag the region, and print the timings and the estimate's error."""
    stepper, canvas = Stepper(), window.viewer_area.source.canvas
    stepper.start_measuring(0)
    window.browser.open_source(str(path))
    stepper.wait_until(lambda: canvas.tiles)
    side, start_time = canvas.extent[0], time.perf_counter()
    window.cut_controller.apply_edit(
        lambda cut: cut.with_selection(f":, {side // 5}:{side // 2}, {side // 9}:{side // 2}")
    )
    window.menus.actions["Profile along frames"].trigger()
    stepper.wait_until(lambda: window.profile.exact_curve)
    exact_time = time.perf_counter()
    stepper.wait_until(lambda: not window.queues.summaries.is_busy())
    print(f"first exact curve {exact_time - start_time:.2f} s, summary scan {time.perf_counter() - exact_time:.2f} s")

    plot, durations = window.viewer_area.profile.plot, []
    recorder = PaintRecorder(plot)
    point = canvas.viewport.to_screen(side * 0.35, side * 0.3).toPoint()
    QTest.mousePress(canvas, Qt.MouseButton.LeftButton, pos=point)
    for move in range(1, MOVE_COUNT + 1):
        old_curve, start_time = recorder.curve, time.perf_counter()
        QTest.mouseMove(canvas, point + QPoint(2 * move + 4, move))
        stepper.wait_until(lambda old_curve=old_curve: recorder.curve is not old_curve)
        durations.append(1000 * (time.perf_counter() - start_time))
        stepper.pause_until(start_time + 1 / 30)
    estimate = plot.curve
    QTest.mouseRelease(canvas, Qt.MouseButton.LeftButton, pos=point)
    stepper.wait_until(lambda: window.profile.exact_curve)
    exact = np.interp(estimate.x, plot.curve.x, plot.curve.y)
    print(f"{MOVE_COUNT} moves: median {statistics.median(durations):.1f} ms, longest {max(durations):.1f} ms")
    print(f"largest error of the estimate: {np.abs(estimate.y - exact).max() / np.ptp(exact):.2%} of the curve's range")


def measure_steps(window):
    """Print the time of a step and the longest stall in `window`, at rest and while all frames are projected."""
    canvas, previous_tiles = window.viewer_area.source.canvas, []

    def show_frame(_):
        previous_tiles[:] = canvas.tiles
        window.playback.step_frames(1)

    window.menus.actions["Profile along frames"].trigger()
    window.document.reset_cut()
    for name, reduction in (("at rest", None), ("during a maximum projection", AxisReduction("reduce", "max"))):
        window.cut_controller.apply_edit(lambda cut, reduction=reduction: cut.with_reduction(0, reduction))
        stepper = Stepper()
        stepper.start_measuring(0.3)
        stepper.step_through(15, 0.1, show_frame, lambda _: canvas.tiles[0] is not previous_tiles[0])
        step, stall = (1000 * stepper.measurements[key] for key in ("step", "stall"))
        print(f"{name}: step {step:.1f} ms, longest stall {stall:.1f} ms")
    if not window.viewer.result.is_loading:
        print("the projection ended before the steps did; use a larger stack")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--side", type=int, default=2162, help="the height and width of a frame")
    arguments = parser.parse_args()
    frame_count = round(arguments.gigabytes * 1e9 / (2 * arguments.side**2))
    path = arguments.directory / f"live-profile-{frame_count}x{arguments.side}.h5"
    if not path.exists():
        write_stack(path, frame_count, arguments.side)
    print(f"{frame_count:,} frames of {arguments.side} x {arguments.side} uint16")
    original_show = MainWindow.show

    def show_and_measure(window):
        window.setWindowState(Qt.WindowState.WindowNoState)
        window.resize(1366, 768)
        original_show(window)
        QTimer.singleShot(0, lambda: (measure_drag(window, path), measure_steps(window), window.close()))

    MainWindow.show = show_and_measure
    with tempfile.TemporaryDirectory() as settings_directory:
        os.environ["XDG_CONFIG_HOME"] = settings_directory  # the default layout, and the user's stays unchanged
        run_application([], demo=False)


if __name__ == "__main__":
    main()
