"""The signals that ask a command to stop: SIGINT, SIGTERM and SIGHUP."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

_DUPLICATE_INTERVAL_SECONDS = 1.0


def get_stop_signals() -> list[signal.Signals]:
    """Return SIGTERM, and SIGINT and SIGHUP unless they are ignored, as in a background job or under nohup."""
    optional_signals = [getattr(signal, name) for name in ("SIGINT", "SIGHUP") if hasattr(signal, name)]
    return [
        signal.SIGTERM,
        *(signal_number for signal_number in optional_signals if signal.getsignal(signal_number) != signal.SIG_IGN),
    ]


class InterruptHandler:
    """A signal handler that raises `KeyboardInterrupt`.

    One event can deliver several signals (from the terminal, the shell and the watchdog). Those that follow within
    `_DUPLICATE_INTERVAL_SECONDS` are dropped, because they would interrupt the cleanup.
    """

    def __init__(self) -> None:
        """Create a handler that raises on its first signal. This does not install it."""
        self._ignore_until = 0.0

    def __call__(self, _signal_number: int, _frame: object) -> None:
        """Raise `KeyboardInterrupt`, unless this handler did so within the last `_DUPLICATE_INTERVAL_SECONDS`."""
        if time.monotonic() >= self._ignore_until:
            self._ignore_until = time.monotonic() + _DUPLICATE_INTERVAL_SECONDS
            raise KeyboardInterrupt


def set_stop_handler(handler: Any) -> dict[signal.Signals, Any]:
    """Install `handler` for every stop signal, and return the previous handlers."""
    return {signal_number: signal.signal(signal_number, handler) for signal_number in get_stop_signals()}


@contextlib.contextmanager
def defer_interrupt(cancel: threading.Event) -> Iterator[None]:
    """Set `cancel` on a signal that would raise `KeyboardInterrupt`, and raise that when the block ends.

    A second SIGINT raises at once. Outside the main thread, this has no effect.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _frame: object) -> None:
        """Record `signal_number` and set `cancel`. On a second SIGINT, raise `KeyboardInterrupt` instead."""
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise KeyboardInterrupt
        received_signals.append(signal_number)
        cancel.set()

    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers: dict[int, Any] = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in (get_stop_signals() if is_main_thread else ())
        if (handler := signal.getsignal(signal_number)) is signal.default_int_handler
        or isinstance(handler, InterruptHandler)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        if received_signals:
            previous_handlers[received_signals[0]](received_signals[0], None)
