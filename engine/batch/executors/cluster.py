"""Runs a batch's tasks on a Dask cluster that shares this machine's file system."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import escape_text
from slabcut.engine.runtime.process_pool import Result, Task, run_task_catching_errors
from slabcut.engine.storage.atomic import create_temporary_path, create_write_error, remove_path

_CONNECT_TIMEOUT_SECONDS = 15
_SHUTDOWN_TIMEOUT_SECONDS = 15
_POLL_INTERVAL_SECONDS = 0.5


class _ClusterExecutor:
    """A `TaskExecutor` on the Dask `client`. Its tasks run for as long as the file `marker_path` exists."""

    def __init__(self, client: Any, marker_path: Path) -> None:
        """Submit tasks through the Dask `client`. Removing the file `marker_path` cancels them."""
        self._client, self._marker_path = client, marker_path
        self._executor = client.get_executor(pure=False)
        self._thread_count, self._last_poll_time = 1, -_POLL_INTERVAL_SECONDS
        self.pending_futures: set[Future[Any]] = set()

    def get_capacity(self) -> int:
        """Return the cluster's thread count, at least 1. Raise `SlabcutError` if the scheduler is unreachable.

        The count is polled at intervals, since workers may join or leave during a batch.
        """
        if time.monotonic() - self._last_poll_time > _POLL_INTERVAL_SECONDS:
            try:
                self._thread_count = max(1, sum(self._client.nthreads().values()))
            except Exception as error:  # Dask raises many exception types once its scheduler is gone
                raise SlabcutError(escape_text(f"The connection to the Dask scheduler was lost: {error}")) from None
            self._last_poll_time = time.monotonic()
        return self._thread_count

    def submit(self, task: Task[Result]) -> Future[Result | SlabcutError]:
        """Send `task` to the cluster, and return its future, which is in `pending_futures` until it is done."""
        future: Future[Result | SlabcutError] = self._executor.submit(
            slabcut_task, _RemoteTask(task, self._marker_path)
        )
        self.pending_futures.add(future)
        future.add_done_callback(self.pending_futures.discard)
        return future


class _RemoteTask(threading.Event):
    """Wraps `task` so that Dask does not traverse it, and serves as its cancellation event.

    The event is set once `marker_path` is removed.
    """

    def __init__(self, task: Task[Any], marker_path: Path) -> None:
        """Wrap `task` in an unset cancellation event, which is set once the file `marker_path` is removed."""
        super().__init__()
        self.task, self.marker_path, self._last_poll_time = task, marker_path, time.monotonic()

    def is_set(self) -> bool:
        """Return whether the task is canceled. Set the event if the marker file, polled at intervals, is gone."""
        if time.monotonic() - self._last_poll_time > _POLL_INTERVAL_SECONDS:
            self._last_poll_time = time.monotonic()
            if not self.marker_path.exists():
                self.set()
        return super().is_set()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the task and the marker path, since an event's lock cannot be pickled."""
        return _RemoteTask, (self.task, self.marker_path)


def slabcut_task(remote_task: _RemoteTask) -> Any:
    """Run `remote_task` on a Dask worker, and return its result or its `SlabcutError`.

    The result is an error if the worker cannot see the marker file. Dask's dashboard displays this function's name.
    """
    if not remote_task.marker_path.exists():
        directory = escape_text(str(remote_task.marker_path.parent))
        return SlabcutError(
            f"A worker cannot access {directory}. All workers need the same files under the same paths."
        )
    return run_task_catching_errors(remote_task.task, remote_task)


@contextlib.contextmanager
def connect_cluster(address: str, output_path: Path, temporary_token: str) -> Iterator[_ClusterExecutor]:
    """Yield an executor on the Dask scheduler at `address`, with a marker file beside `output_path`.

    On exit, cancel the tasks and wait up to `_SHUTDOWN_TIMEOUT_SECONDS` for those that are running. Raise
    `SlabcutError` if Dask is missing, the scheduler is unreachable, or the marker cannot be created.
    """
    try:
        from distributed import Client
    except ImportError:
        raise SlabcutError("A scheduler needs Dask. Install slabcut with its extra `cluster`.") from None
    if not address.strip():  # Dask would start a cluster of its own
        raise SlabcutError("`scheduler` is empty. It must be an address such as tcp://HOST:8786.")
    try:
        client = Client(address.strip(), timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SlabcutError(escape_text(f"The Dask scheduler at {address} cannot be reached: {error}.")) from None
    marker_path = create_temporary_path(
        next(filter(os.path.isdir, output_path.parents)) / output_path.name, temporary_token
    )
    executor = _ClusterExecutor(client, marker_path)
    try:
        try:
            marker_path.touch()
        except OSError as error:
            raise create_write_error(output_path, error) from None
        yield executor
    finally:
        remove_path(marker_path)
        wait(executor.pending_futures.copy(), _SHUTDOWN_TIMEOUT_SECONDS)
        client.close()
