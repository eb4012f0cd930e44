"""Runs work in parallel on all usable cores, with a separate low-priority pool for background work."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

from slabcut.engine.config import config

Item = TypeVar("Item")

# With a much higher niceness, a thread that holds the GIL is starved, which blocks the window.
_FOREGROUND_NICENESS, _BACKGROUND_NICENESS = 3, 7
_throttle_deadline = 0.0
_thread_state = threading.local()
_core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    return _core_count


def set_core_count(core_count: int) -> None:
    """Limit parallel work to `core_count` cores, in a worker process that shares the machine with others."""
    global _core_count
    if core_count != _core_count:
        _core_count = core_count
        _get_thread_pool.cache_clear()  # its threads are sized for the previous count


def lower_thread_priority(niceness: int = _FOREGROUND_NICENESS) -> None:
    """On Linux, give this thread and the threads that it starts `niceness`, and stop them from preempting others."""
    if sys.platform == "linux":  # elsewhere it would slow the whole process
        with contextlib.suppress(OSError):  # the priority is lower already, or a sandbox forbids it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), niceness)


def mark_background_thread() -> None:
    """Give the current thread a low priority, and send its parallel work to the background pool."""
    _thread_state.background = True
    lower_thread_priority(_BACKGROUND_NICENESS)


def is_background_thread() -> bool:
    """Return True if the current thread has called `mark_background_thread`."""
    return getattr(_thread_state, "background", False)


def throttle_background_work() -> None:
    """Limit background work to half of the cores for `config.throttle_seconds`.

    Low priority is not enough: with no idle core, a thread that wakes is queued, even if it holds the GIL.
    """
    global _throttle_deadline
    _throttle_deadline = time.monotonic() + config.throttle_seconds


class _ThreadPool:
    """Accepts a task only while a thread is idle, since a queued task would keep its arrays alive for an export."""

    def __init__(self, is_background: bool) -> None:
        """Create an executor with up to one thread per usable core, at low priority if `is_background` is True."""
        self._is_background, self._core_count = is_background, get_core_count()
        self._executor = ThreadPoolExecutor(
            self._core_count, "slabcut-core", mark_background_thread if is_background else None
        )
        self._lock, self._busy_count = threading.Lock(), 0

    def count_available_threads(self) -> int:
        """Return how many more pool threads may run beside the caller. A negative count means that some should stop."""
        is_throttled = self._is_background and time.monotonic() < _throttle_deadline
        return max(1, self._core_count // (1 + is_throttled)) - 1 - self._busy_count

    def try_submit(self, task: Callable[[], None]) -> Future[None] | None:
        """Start `task` on an idle thread and return its future, or return None if no thread is available."""

        def run_task() -> None:
            """Call `task`, and decrement the count of busy threads even if it raises."""
            try:
                task()
            finally:
                with self._lock:
                    self._busy_count -= 1

        with self._lock:
            if self.count_available_threads() <= 0:
                return None
            self._busy_count += 1
        return self._executor.submit(run_task)


_get_thread_pool = cache(_ThreadPool)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)  # a child inherits the pool but not its threads


def run_parallel(items: Iterable[Item], process_item: Callable[[Item], None], thread_count: int) -> None:
    """Call `process_item` on each of `items`, on the calling thread and up to `thread_count - 1` pool threads.

    The caller processes items too, so calls can nest without deadlock. An error stops the remaining items, and is
    raised once all threads have finished. Of several errors, that of the earliest item is raised.
    """
    if thread_count <= 1:
        for item in items:
            process_item(item)
        return
    pool = _get_thread_pool(is_background_thread())
    queue = enumerate(items)
    lock = threading.Lock()
    stop_event = threading.Event()
    errors: dict[int, Exception] = {}
    futures: list[Future[None]] = []

    # `add_workers` is a parameter, since closures that refer to each other would keep the items' arrays alive.
    def drain_queue(add_workers: Callable[[], None] | None = None) -> None:
        """Process items until none is left, one fails, or this pool thread is throttled. Store an error in `errors`.

        Only the calling thread gets `add_workers`, which it calls before each item. It is never throttled.
        """
        while not stop_event.is_set() and (add_workers or pool.count_available_threads() >= 0):
            with lock:
                entry = next(queue, None)
            if entry is None:
                return
            if add_workers:
                add_workers()
            try:
                process_item(entry[1])
            except Exception as error:
                errors[entry[0]] = error
                stop_event.set()

    def add_workers() -> None:
        """Start idle pool threads on the queue, until `thread_count` threads work on it."""
        if pool.count_available_threads() > 0:
            futures[:] = [future for future in futures if not future.done() or future.exception()]
        while len(futures) < thread_count - 1 and (future := pool.try_submit(drain_queue)):
            futures.append(future)

    try:
        drain_queue(add_workers)
    finally:
        stop_event.set()
        wait(futures)
    for future in futures:
        future.result()
    if errors:
        raise errors[min(errors)]
