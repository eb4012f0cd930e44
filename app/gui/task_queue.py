"""The worker threads on which the GUI does all I/O and decoding. A new task replaces older ones with its key."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from PySide6.QtCore import QObject, Qt, Signal

from slabcut.app.gui.probing import worker_pool
from slabcut.engine.errors import SlabcutError
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.thread_pool import lower_thread_priority, mark_background_thread

TaskFunction: TypeAlias = Callable[[ExecutionContext, Callable[[Any], None]], Any]
"""Runs on a worker thread. Its second argument sends a partial result to the GUI thread."""

_GRACE_PERIOD_SECONDS = 0.5


def _ignore_result(_: object) -> None:
    pass


@dataclass(eq=False)
class _Task:
    """A submitted function with its callbacks. `start_time` is the monotonic time at which it started running."""

    key: Hashable
    function: TaskFunction
    on_result: Callable[[Any], None]
    on_error: Callable[[SlabcutError], None]
    on_partial: Callable[[Any], None]
    cancel_event: threading.Event = field(default_factory=threading.Event)
    start_time: float | None = None


class TaskQueue(QObject):
    """Runs tasks in order on one worker thread. The public methods and all callbacks run on the GUI thread.

    The thread of a `background` queue is throttled while the panes are reading.
    """

    task_finished = Signal(object)
    """Carries the `ExecutionContext` of the task."""
    tasks_changed = Signal()
    """Emitted after a task was submitted, was canceled or has finished."""
    _reply_posted = Signal(object)

    def __init__(self, name: str, *, background: bool = False) -> None:
        """Start the worker thread "slabcut-`name`". A `background` thread is throttled while the panes are reading."""
        super().__init__()
        self.device = "auto"
        self._pending_tasks: list[_Task] = []
        """The queued and running tasks, and those whose reply has not been delivered yet."""
        self._queued_tasks: dict[Hashable, _Task] = {}
        self._condition = threading.Condition()
        self._is_stopped = False
        self._reply_posted.connect(self._on_reply, Qt.ConnectionType.QueuedConnection)
        self._thread = threading.Thread(
            target=self._run_worker, args=(background,), name=f"slabcut-{name}", daemon=True
        )
        self._thread.start()

    def submit(
        self,
        key: Hashable,
        function: TaskFunction,
        on_result: Callable[[Any], None] = _ignore_result,
        on_error: Callable[[SlabcutError], None] = _ignore_result,
        on_partial: Callable[[Any], None] = _ignore_result,
        *,
        use_grace_period: bool = False,
    ) -> None:
        """Queue `function`, and cancel the earlier tasks with the same `key`, whose callbacks are then not called.

        `on_result` receives the return value, `on_error` the exception and `on_partial` each partial result. If
        `use_grace_period` is True, a task that started within `_GRACE_PERIOD_SECONDS` is not canceled. Otherwise fast
        scrubbing would cancel every frame and display none.
        """
        task = _Task(key, function, on_result, on_error, on_partial)
        with self._condition:
            self.cancel(key, grace_start_time=time.monotonic() - _GRACE_PERIOD_SECONDS if use_grace_period else None)
            if not self._is_stopped:
                self._pending_tasks.append(task)
                self._queued_tasks[key] = task
                self._condition.notify()
        self.tasks_changed.emit()

    def cancel(self, key: Hashable, grace_start_time: float | None = None) -> None:
        """Cancel the tasks with `key`, except one that started at or after the monotonic time `grace_start_time`."""
        with self._condition:
            for task in [task for task in self._pending_tasks if task.key == key]:
                if grace_start_time is None or task.start_time is None or task.start_time < grace_start_time:
                    task.cancel_event.set()
                    self._pending_tasks.remove(task)
                    self.tasks_changed.emit()

    def is_busy(self, key: Hashable = None) -> bool:
        """Return True if a task with `key` has not delivered its result yet. A `key` of None matches every task."""
        return any(key is None or task.key == key for task in self._pending_tasks)

    def stop(self) -> None:
        """Cancel all tasks and reject new ones. `join` then returns once the running task has cleaned up."""
        with self._condition:
            self._is_stopped = True
            for task in list(self._pending_tasks):
                self.cancel(task.key)
            self._condition.notify()

    def join(self) -> None:
        """Block until the worker thread exits, which requires an earlier `stop`."""
        self._thread.join()

    def _run_worker(self, background: bool) -> None:
        """Set the worker thread's priority according to `background`, then run tasks until `stop` is called."""
        if background:
            mark_background_thread()
        else:
            lower_thread_priority()
        while self._run_next_task():
            pass

    def _run_next_task(self) -> bool:
        """Wait for a task, run it and post its reply to the GUI thread. Return False once the queue is stopped."""
        with self._condition:
            self._condition.wait_for(lambda: self._queued_tasks or self._is_stopped)
            if self._is_stopped:
                self._queued_tasks.clear()
                return False
            task = self._queued_tasks.pop(next(iter(self._queued_tasks)))
            task.start_time = time.monotonic()
        context = ExecutionContext(self.device, task.cancel_event)
        try:
            context.raise_if_cancelled()
            result = task.function(
                context, lambda partial_result: self._reply_posted.emit((task, None, partial_result, None))
            )
        except Exception as error:
            self._reply_posted.emit((task, context, None, error))
        else:
            self._reply_posted.emit((task, context, result, None))
        return True

    def _on_reply(self, reply: tuple[_Task, ExecutionContext | None, Any, Exception | None]) -> None:
        """Pass `reply` (task, context, value, error) to the matching callback, unless the task was canceled.

        A partial result has no context. An error that is not a `SlabcutError` is reported and then raised again. A
        final reply also emits `task_finished`.
        """
        task, context, value, error = reply
        if task.cancel_event.is_set():
            return
        if context is None:
            task.on_partial(value)
            return
        self._pending_tasks.remove(task)
        self.tasks_changed.emit()
        self.task_finished.emit(context)
        if error is None:
            task.on_result(value)
        elif isinstance(error, SlabcutError):
            task.on_error(error)
        else:
            task.on_error(SlabcutError(f"Internal error in slabcut: {error!r}"))
            raise error


class TaskQueues:
    """One task queue for each kind of work, so that a slow task never delays a frame."""

    def __init__(self) -> None:
        """Start the queues. `results` computes reductions and filters, and `summaries` scans for the live profile."""
        self.files, self.frames, self.prefetch = TaskQueue("files"), TaskQueue("frames"), TaskQueue("prefetch")
        self.sections, self.search = TaskQueue("sections"), TaskQueue("search", background=True)
        self.scans, self.exports = TaskQueue("scans", background=True), TaskQueue("exports", background=True)
        self.results, self.summaries = TaskQueue("results", background=True), TaskQueue("summaries", background=True)
        self.series = TaskQueue("series", background=True)
        background_queues = self.series, self.scans, self.search, self.exports, self.results, self.summaries
        self.all = (self.files, self.frames, self.prefetch, self.sections, *background_queues)

    def set_device(self, device: str) -> None:
        """Set the decoding `device` ("auto", "cpu" or "cuda") for the tasks that start from now on, in every queue."""
        for queue in self.all:
            queue.device = device

    def shutdown(self) -> None:
        """Cancel the tasks of all queues, and wait for the worker threads to exit."""
        for queue in self.all:
            queue.stop()
        worker_pool.cancel_tasks()  # a worker thread may be waiting for a probe that hangs
        for queue in self.all:
            queue.join()
