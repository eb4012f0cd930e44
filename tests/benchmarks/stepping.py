"""Step a viewer through frames from inside its event loop, and measure stalls of that loop."""

import json
import time
import zlib

from PySide6.QtCore import QEventLoop, Qt, QTimer


class Stepper:
    """Collects `measurements`: the time of the first image, the mean step duration and the longest stall."""

    def __init__(self, tick_milliseconds=1):
        self.measurements = {"first_image": time.time(), "stall": 0.0}
        self._last_tick = None
        self._stall_timer = QTimer(
            interval=tick_milliseconds, timerType=Qt.TimerType.PreciseTimer, timeout=self._record_tick
        )

    def _record_tick(self):
        now = time.perf_counter()
        self.measurements["stall"], self._last_tick = max(self.measurements["stall"], now - self._last_tick), now

    def wait_until(self, condition):
        loop = QEventLoop()
        while not condition():
            loop.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)

    def pause_until(self, deadline):
        self.wait_until(lambda: time.perf_counter() >= deadline)

    def start_measuring(self, settle_seconds):
        """Process events for `settle_seconds`, as while a user views the first frame, then reset the longest stall."""
        self._last_tick = time.perf_counter()
        self._stall_timer.start()
        self.pause_until(self._last_tick + settle_seconds)
        self.measurements["stall"] = 0.0

    def step_through(self, step_count, interval_seconds, show_frame, is_painted):
        """Time `step_count` steps, at least `interval_seconds` apart.

        A step lasts from the call of `show_frame(frame)` until `is_painted(frame)` is true.
        """
        total_seconds = 0.0
        for frame in range(1, step_count + 1):
            start_time = time.perf_counter()
            show_frame(frame)
            self.wait_until(lambda frame=frame: is_painted(frame))
            total_seconds += time.perf_counter() - start_time
            self.pause_until(start_time + interval_seconds)
        self.measurements["step"] = total_seconds / max(1, step_count)

    def print_report(self, image):
        """Print the measurements and the checksum of `image` as JSON."""
        print(json.dumps(self.measurements | {"checksum": zlib.crc32(image.tobytes())}), flush=True)
