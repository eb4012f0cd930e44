"""Detects a process that hangs or crashes inside libhdf5, which cannot be interrupted from Python.

`start_watchdog` forks. The child does the work, and sends a heartbeat whenever it can acquire both the GIL and h5py's
lock. The parent only monitors it. A hang is measured in CPU time, so a slow disk or a suspended process is never one.
"""

import contextlib
import os
import pickle
import selectors
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from slabcut.engine.runtime.signals import InterruptHandler, get_stop_signals, set_stop_handler

HANG_STATUS = 124

_STOPPING_CPU_TIMEOUT_SECONDS = 0.5
_ORPHAN_TIMEOUT_SECONDS = 5.0
_HEARTBEAT_INTERVAL_SECONDS = 0.2
_SAMPLE_INTERVAL_SECONDS = 0.3
_MIN_DECODE_BYTES_PER_SECOND, _MIN_ENCODE_BYTES_PER_SECOND = 2**21, 2**18
_SIGNAL_STATUS_OFFSET = 128
_PR_SET_PDEATHSIG = 1
_SIGKILL = 9  # the signal module lacks it on Windows
_HEARTBEAT, _CLEANUP = b"H", b"C"
_NO_CHANGE = contextlib.nullcontext()


class _Channel:
    """The child's end of the pipe to the watchdog. A message is one line, and a heartbeat carries the timeout."""

    def __init__(self, descriptor: int, cpu_timeout_seconds: float) -> None:
        """Open the pipe `descriptor` for writing. `cpu_timeout_seconds` is the default timeout of a heartbeat."""
        self.cpu_timeout_seconds = cpu_timeout_seconds
        self._pipe, self._lock = os.fdopen(descriptor, "wb"), threading.RLock()
        self._timeouts = [cpu_timeout_seconds]

    def send_message(self, kind: bytes, text: str) -> None:
        """Send one line that consists of the byte `kind` and `text`."""
        with self._lock:
            self._pipe.write(kind + text.encode() + b"\n")
            self._pipe.flush()

    def send_heartbeat(self) -> None:
        """Tell the watchdog that this process is responsive, and send it the longest timeout in effect."""
        with self._lock:
            self.send_message(_HEARTBEAT, str(max(self._timeouts)))

    def send_heartbeats(self) -> None:
        """Send a heartbeat periodically, each time after acquiring h5py's lock. This never returns."""
        while True:
            time.sleep(_HEARTBEAT_INTERVAL_SECONDS)
            # H5Dread releases the GIL but not h5py's lock, which this call waits for. h5py may not be imported yet.
            if get_version := getattr(sys.modules.get("h5py.h5"), "get_libversion", None):
                get_version()
            self.send_heartbeat()

    @contextlib.contextmanager
    def raise_timeout(self, seconds: float) -> Iterator[None]:
        """Within the block, make the watchdog's timeout at least `seconds`."""
        with self._lock:
            self._timeouts.append(seconds)
        try:
            self.send_heartbeat()
            yield
        finally:
            with self._lock:
                self._timeouts.remove(seconds)
                self.send_heartbeat()


_channel: _Channel | None = None


def allow_slow_decoding(chunk_bytes: int) -> contextlib.AbstractContextManager[None]:
    """Within the block, give the watchdog a timeout long enough for the slowest codec to decode `chunk_bytes`."""
    return _raise_timeout(chunk_bytes / _MIN_DECODE_BYTES_PER_SECOND)


def allow_slow_encoding(chunk_bytes: int) -> contextlib.AbstractContextManager[None]:
    """Within the block, give the watchdog a timeout long enough for the slowest codec to encode `chunk_bytes`."""
    return _raise_timeout(chunk_bytes / _MIN_ENCODE_BYTES_PER_SECOND)


def _raise_timeout(seconds: float) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that raises the timeout to `seconds`, if there is a watchdog with a shorter one."""
    return _channel.raise_timeout(seconds) if _channel and seconds > _channel.cpu_timeout_seconds else _NO_CHANGE


def register_cleanup(cleanup: Callable[[], None]) -> None:
    """Have the watchdog, if there is one, call the picklable `cleanup` after a hang or crash of this process."""
    if _channel is not None:
        _channel.send_message(_CLEANUP, pickle.dumps(cleanup).hex())


def describe_failure(status: int) -> str:
    """Return the explanation for a supervised process that ended with exit `status`."""
    if status == HANG_STATUS:
        return "libhdf5 hung, and was stopped. The file is probably damaged."
    signal_number = -status if status < 0 else status - _SIGNAL_STATUS_OFFSET
    names = {member.value: member.name for member in signal.Signals}
    exit_description = (
        f"was terminated by {names[signal_number]}" if signal_number in names else f"stopped with status {status}"
    )
    return f"The process that read it {exit_description}. The file may be damaged, or memory may have run out."


def start_watchdog(
    cpu_timeout_seconds: float,
    report_failure: Callable[[int], int] = lambda status: status,
    *,
    exit_with_parent: bool = False,
) -> None:
    """Continue in a supervised child process, where stop signals raise `KeyboardInterrupt`. Call before any thread.

    The calling process exits with the child's status. After a hang or crash it exits with what `report_failure` returns
    for `HANG_STATUS`, or for 128 plus the signal number; that signal is SIGINT if a stop was requested. With
    `exit_with_parent`, the child is stopped when the caller's parent dies. Only Linux has a watchdog.
    """
    global _channel
    if sys.platform == "linux":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an inherited SIG_IGN would discard the child's status
        signal.pthread_sigmask(signal.SIG_BLOCK, get_stop_signals())  # until each process has its handlers
        parent_pid, watchdog_pid, (read_end, write_end) = os.getppid(), os.getpid(), os.pipe()
        if child_pid := os.fork():
            os.close(write_end)
            watchdog = _Watchdog(child_pid, cpu_timeout_seconds, parent_pid if exit_with_parent else None)
            set_stop_handler(watchdog.handle_stop_signal)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, get_stop_signals())
            os._exit(watchdog.wait_for_exit(read_end, report_failure))
        import ctypes

        os.close(read_end)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
        if os.getppid() != watchdog_pid:  # it died before prctl
            os._exit(1)
        _channel = _Channel(write_end, cpu_timeout_seconds)
        threading.Thread(target=_channel.send_heartbeats, name="heartbeat", daemon=True).start()
    set_stop_handler(InterruptHandler())
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, get_stop_signals())


class _Watchdog:
    """Monitors the process `child_pid`, and stops it if `parent_pid` is given and is no longer this one's parent."""

    def __init__(self, child_pid: int, cpu_timeout_seconds: float, parent_pid: int | None) -> None:
        """Prepare to monitor `child_pid`, which is hung after `cpu_timeout_seconds` of CPU time without progress.

        If `parent_pid` is given, the child is stopped when that process is no longer this one's parent.
        """
        self._child_pid, self._cpu_timeout_seconds, self._parent_pid = child_pid, cpu_timeout_seconds, parent_pid
        self._stop_signals: list[int] = []
        self._cleanups: list[bytes] = []
        self._baseline: tuple[object, dict[int, float]] | None = None
        """The child's I/O counters and each thread's CPU time, at the first sample since it made progress."""
        self._orphan_deadline: float | None = None
        self._is_killed = False

    def handle_stop_signal(self, signal_number: int, _frame: object) -> None:
        """Record `signal_number`, and forward it to the child as SIGTERM. A second SIGINT kills the child."""
        if signal_number == signal.SIGINT and signal_number in self._stop_signals:
            self._kill_child()
        else:
            self._stop_signals.append(signal_number)
            self._signal_child(signal.SIGTERM)

    def _signal_child(self, signal_number: int) -> None:
        """Send `signal_number` to the child, unless it no longer exists."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._child_pid, signal_number)

    def _kill_child(self) -> None:
        """Send SIGKILL to the child, and record that the watchdog ended it."""
        self._is_killed = True
        self._signal_child(_SIGKILL)

    def wait_for_exit(self, descriptor: int, report_failure: Callable[[int], int]) -> int:
        """Read the child's messages from `descriptor` until it exits, and kill it if it hangs. Return its exit status.

        If a signal ended it, run its registered cleanups and return `report_failure(status)` instead. That status is
        `HANG_STATUS` for a hang, or else 128 plus the signal number, which is SIGINT if a stop was requested.
        """
        selector, partial_line = selectors.DefaultSelector(), b""
        selector.register(descriptor, selectors.EVENT_READ)
        while True:
            if selector.select(_SAMPLE_INTERVAL_SECONDS):
                if not (data := os.read(descriptor, 2**16)):
                    break
                *lines, partial_line = (partial_line + data).split(b"\n")
                for line in lines:
                    self._handle_message(line[:1], line[1:])
            elif self._is_child_hung():
                self._kill_child()
            self._check_parent()
        status = os.waitstatus_to_exitcode(os.waitpid(self._child_pid, 0)[1])
        if status >= 0:
            return status
        for cleanup in self._cleanups:
            pickle.loads(bytes.fromhex(cleanup.decode()))()
        if self._stop_signals:
            return report_failure(_SIGNAL_STATUS_OFFSET + signal.SIGINT)
        return report_failure(HANG_STATUS if self._is_killed else _SIGNAL_STATUS_OFFSET - status)

    def _handle_message(self, kind: bytes, text: bytes) -> None:
        """Store a pickled cleanup function, or for a heartbeat adopt its timeout and restart hang detection."""
        if kind == _CLEANUP:
            self._cleanups.append(text)
        else:
            self._cpu_timeout_seconds, self._baseline = float(text), None

    def _check_parent(self) -> None:
        """Once the parent has died, ask the child to stop, and kill it after `_ORPHAN_TIMEOUT_SECONDS`."""
        if self._orphan_deadline is None and self._parent_pid not in (None, os.getppid()):
            self._orphan_deadline = time.monotonic() + _ORPHAN_TIMEOUT_SECONDS
            self.handle_stop_signal(signal.SIGTERM, None)
        elif self._orphan_deadline is not None and time.monotonic() > self._orphan_deadline:
            self._kill_child()

    def _is_child_hung(self) -> bool:
        """Return True if a thread of the child has exceeded the CPU timeout since the last heartbeat or I/O.

        The first call after such progress records the baseline. After a stop signal, a shorter timeout applies.
        """
        import psutil  # only once a heartbeat is late, because the import takes longer than the fork

        try:
            child = psutil.Process(self._child_pid)
            cpu_seconds = {thread.id: thread.user_time for thread in child.threads()}
            io_counters = child.io_counters() if hasattr(child, "io_counters") else None  # a kernel option
        except (psutil.Error, OSError):  # it is exiting
            return False
        if self._baseline is None or self._baseline[0] != io_counters:
            self._baseline = io_counters, cpu_seconds
        timeout_seconds = _STOPPING_CPU_TIMEOUT_SECONDS if self._stop_signals else self._cpu_timeout_seconds
        baseline_seconds = self._baseline[1]
        return any(
            seconds - baseline_seconds.get(thread_id, 0) > timeout_seconds for thread_id, seconds in cpu_seconds.items()
        )
