"""The executor interface for a batch's tasks, and the loop that submits a bounded number of them at a time."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol, TypeVar

from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.formatting import escape_text
from slabcut.engine.runtime.process_pool import Result, Task, run_task_catching_errors

Key = TypeVar("Key")

_POLL_INTERVAL_SECONDS = 0.1


class TaskExecutor(Protocol):
    """Runs tasks, which are picklable functions of a cancellation event."""

    def get_capacity(self) -> int:
        """Return the number of tasks that run concurrently, or 0 if they run in the calling thread."""

    def submit(self, task: Task[Result]) -> Future[Result | SlabcutError]:
        """Start `task`, and return a future of its result. A failure is a `SlabcutError` result, and is not raised."""


class InlineExecutor:
    """Runs each task in the calling thread when it is submitted, with the event `cancel`."""

    def __init__(self, cancel: threading.Event) -> None:
        """Store `cancel`, the cancellation event that is passed to each task."""
        self._cancel = cancel

    def get_capacity(self) -> int:
        """Return 0, which means that tasks run in the calling thread."""
        return 0

    def submit(self, task: Task[Result]) -> Future[Result | SlabcutError]:
        """Run `task` now, and return a finished future of its result or its `SlabcutError`."""
        future: Future[Result | SlabcutError] = Future()
        future.set_result(run_task_catching_errors(task, self._cancel))
        return future


def iter_results(
    executor: TaskExecutor,
    tasks: Iterable[tuple[Key, Task[Result]]],
    cancel: threading.Event,
    *,
    in_order: bool = False,
    max_pending: int | None = None,
) -> Iterator[tuple[Key, Result | SlabcutError]]:
    """Run the (key, task) pairs `tasks` on `executor`, and yield each key with its result or error.

    Results come in submission order if `in_order`, and otherwise as they complete. `tasks` is consumed lazily, with at
    most `max_pending` in flight, so memory does not grow with their number. Raise `CancelledError` if `cancel` is set.
    """
    keys_by_future: dict[Future[Any], Key] = {}
    task_iterator = iter(tasks)
    while not cancel.is_set():
        pending_limit = max(1, min(4 * executor.get_capacity(), max_pending or 2**31))
        while len(keys_by_future) < pending_limit and (entry := next(task_iterator, None)):
            key, task = entry
            keys_by_future[executor.submit(task)] = key
        if not keys_by_future:
            return
        awaited_futures = [next(iter(keys_by_future))] if in_order else keys_by_future
        for future in wait(awaited_futures, _POLL_INTERVAL_SECONDS, FIRST_COMPLETED).done:
            yield keys_by_future.pop(future), _get_result(future)
    raise CancelledError("Cancelled.")


def _get_result(future: Future[Any]) -> Any:
    """Return the result of the finished `future`, or a `SlabcutError` if its task was dropped or lost."""
    if future.cancelled():
        return SlabcutError("Its task was dropped. The scheduler may have stopped.")
    try:
        return future.result()
    except Exception as error:  # the task was lost, or could not be started
        return SlabcutError(escape_text(f"Its worker failed: {str(error).rstrip('.') or type(error).__name__}."))
