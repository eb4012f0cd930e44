"""Times the playback of an ALOHA episode with four cameras of 480 x 640 pixels and the timeline, raw and as JPEG.

This needs a display. A frame counts once every camera has loaded it.
"""

import os
import tempfile
import time
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
from PySide6.QtCore import QEventLoop, Qt, QTimer
from stepping import Stepper
from workloads import create_smooth_field

from slabcut.app.gui.application import run_application
from slabcut.app.gui.main_window import MainWindow

FRAME_COUNT, CAMERA_COUNT, SECONDS = 100, 4, 2


def write_episode(path, *, is_compressed):
    rng = np.random.default_rng(7)
    with h5py.File(path, "w") as file:
        for name in ("action", "observations/qpos"):
            file[name] = rng.normal(size=(FRAME_COUNT, 14)).cumsum(0)
        for camera in range(CAMERA_COUNT):
            image = np.stack([create_smooth_field(rng, 480, 640) * 255 for _ in range(3)], -1).astype("u1")
            frames = [np.roll(image, 4 * index, 1) for index in range(FRAME_COUNT)]
            if is_compressed:
                rows = [imagecodecs.jpeg8_encode(frame, level=50) for frame in frames]
                frames = [np.frombuffer(row.ljust(max(map(len, rows)), b"\0"), "u1") for row in rows]
            file.create_dataset(f"observations/images/cam_{camera}", data=frames, chunks=(1, *frames[0].shape))
    return path


def run_event_loop(seconds):
    loop = QEventLoop()
    QTimer.singleShot(round(1000 * seconds), loop.quit)
    loop.exec()


def measure_playback(window, path):
    """Open `path` in `window`, play it at 30 and 60 frames per second, and print the rates that it reaches."""
    stepper, steps = Stepper(), []
    window.browser.open_source(str(path))
    stepper.wait_until(lambda: window.document.location and window.document.location.file == path)
    stepper.wait_until(window.viewer_area.timeline.isVisible)
    window.document.position_changed.connect(lambda *_: steps.append(None))
    for frame_rate in (30, 60):
        run_event_loop(0.5)
        steps.clear()
        window.playback.set_frame_rate(frame_rate)
        window.playback.toggle()
        start_time = time.process_time()
        run_event_loop(SECONDS)
        cpu_milliseconds = 1000 * (time.process_time() - start_time) / len(steps)
        window.playback.toggle()
        print(f"{path.stem} at {frame_rate} fps: {len(steps) / SECONDS:.0f} fps, {cpu_milliseconds:.0f} ms CPU a frame")


def main():
    original_show = MainWindow.show
    with tempfile.TemporaryDirectory() as directory:
        paths = [
            write_episode(Path(directory, f"{name}.hdf5"), is_compressed=name == "jpeg") for name in ("raw", "jpeg")
        ]

        def show_and_measure(window):
            window.setWindowState(Qt.WindowState.WindowNoState)
            window.resize(1366, 768)
            original_show(window)
            QTimer.singleShot(0, lambda: ([measure_playback(window, path) for path in paths], window.close()))

        MainWindow.show = show_and_measure
        os.environ["XDG_CONFIG_HOME"] = directory  # the default layout, and the user's stays unchanged
        run_application([], demo=False)


if __name__ == "__main__":
    main()
