"""Runs a batch's tasks in worker processes on this machine. Threads would contend for h5py's lock and the GIL."""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.runtime.process_pool import Result, Task, Worker, WorkerPool, stop_workers
from slabcut.engine.runtime.thread_pool import get_core_count

_POLL_INTERVAL_SECONDS = 0.1


class ProcessExecutor(contextlib.AbstractContextManager["ProcessExecutor"]):
    """A `TaskExecutor` on up to `worker_count` workers of `pool`. Leaving its `with` block stops the running tasks."""

    def __init__(self, worker_count: int, pool: WorkerPool) -> None:
        """Prepare to run up to `worker_count` tasks at once, each in a worker process from `pool`."""
        self._worker_count, self._pool = worker_count, pool
        self._thread_pool = ThreadPoolExecutor(worker_count, "slabcut-batch")
        self._lock = threading.Lock()
        self._busy_workers: set[Worker] = set()
        self._pending_futures: set[Future[Any]] = set()
        self._is_closed = False

    def get_capacity(self) -> int:
        """Return the number of worker processes that run tasks concurrently."""
        return self._worker_count

    def submit(self, task: Task[Result]) -> Future[Result | SlabcutError]:
        """Queue `task` for a worker with an equal share of the cores. Return a future of its result or error."""
        future = self._thread_pool.submit(self._run_task, task, max(1, get_core_count() // self._worker_count))
        self._pending_futures.add(future)
        future.add_done_callback(self._pending_futures.discard)
        return future

    def run_exclusively(
        self, task: Task[Result], cancel: threading.Event, handle_event: Callable[..., object] = lambda *_: None
    ) -> Result | SlabcutError:
        """Run `task` on all cores once the submitted tasks are done, and return its result or error.

        `handle_event` is called on this thread for each of the task's `send_event` calls. Raise `CancelledError` if
        `cancel` is set.
        """
        # With no other task running, the pool gives the same worker each time, which has its GPU and JIT code loaded.
        while not cancel.is_set() and wait(self._pending_futures.copy(), _POLL_INTERVAL_SECONDS).not_done:
            pass
        events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        future: Future[Result | SlabcutError] = self._thread_pool.submit(
            self._run_task, task, get_core_count(), events.put
        )
        future.add_done_callback(events.put)
        while not cancel.is_set():
            try:
                event = events.get(timeout=_POLL_INTERVAL_SECONDS)
            except queue.Empty:
                continue
            if not isinstance(event, tuple):  # the done callback has put the future itself
                return future.result()
            handle_event(*event)
        raise CancelledError("Cancelled.")

    def _run_task(self, task: Task[Any], core_count: int, handle_event: Callable[[Any], object] | None = None) -> Any:
        """Run `task` with `core_count` threads in a worker from the pool, passing its events to `handle_event`.

        Return the task's result or error, or a `CancelledError` if the executor is closed.
        """
        with contextlib.ExitStack() as stack:
            with self._lock:
                if self._is_closed:
                    return CancelledError("Cancelled.")
                worker = stack.enter_context(self._pool.acquire_worker())
                self._busy_workers.add(worker)
            try:
                return worker.run_task(task, core_count, handle_event)
            finally:
                with self._lock:
                    self._busy_workers.remove(worker)

    def __exit__(self, *_: object) -> None:
        """Stop the busy workers, cancel the queued tasks, and wait for the dispatching threads to end."""
        with self._lock:
            self._is_closed, workers = True, list(self._busy_workers)
            for worker in workers:
                worker.is_stopped = True  # before the pool can give it to another caller
        stop_workers(workers)
        self._thread_pool.shutdown(cancel_futures=True)
