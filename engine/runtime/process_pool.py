"""Worker processes, each under a watchdog, so that a hang or crash of libhdf5 fails only one task.

multiprocessing is not used: it would run the user's script again, and one crash would break its whole pool.
"""

import contextlib
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any, NoReturn, Self, TypeAlias, TypeVar

from slabcut.engine.config import config
from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.formatting import escape_text
from slabcut.engine.runtime import watchdog
from slabcut.engine.runtime.thread_pool import get_core_count, set_core_count

Result = TypeVar("Result")
Task: TypeAlias = Callable[[threading.Event], Result]
"""A picklable function whose argument is the event that cancels it."""

_CANCEL_TIMEOUT_SECONDS = 0.5
_TERMINATE_TIMEOUT_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.002
_REPLY_PIPE_BYTES = 2**20  # with the default of 64 KiB, a worker waits for the parent many times in each reply
_WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for each core
    # glibc would give each source's buffers back to the system, and the next source would fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**24),
    "MALLOC_TRIM_THRESHOLD_": str(2**25),
}


class WorkerError(SlabcutError):
    """The worker process hung or crashed during a task."""


def run_task_catching_errors(task: Task[Result], cancel: threading.Event) -> Result | SlabcutError:
    """Return the result of `task(cancel)`, or its exception as a `SlabcutError`, so that other tasks continue."""
    try:
        return task(cancel)
    except SlabcutError as error:
        return type(error)(str(error))  # without the traceback, which keeps arrays alive
    except Exception as error:  # libraries raise many exception types for a damaged file
        return SlabcutError(escape_text(f"Unexpected {type(error).__name__}: {error}"))


if sys.platform == "linux":

    class _ForkedProcess:
        """A worker forked from this process, with the part of `subprocess.Popen`'s interface that `Worker` uses."""

        def __init__(self) -> None:
            """Fork a child that serves tasks in its own process group, with `stdin` and `stdout` as pipes to it."""
            (request_reader, request_writer), (reply_reader, reply_writer) = os.pipe(), os.pipe()
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    os.setpgid(0, 0)
                    os.close(request_writer)
                    os.close(reply_reader)
                    _serve_tasks(request_reader, reply_writer, config.hang_timeout_seconds)
                finally:
                    os._exit(1)
            os.close(request_reader)
            os.close(reply_writer)
            self.stdin, self.stdout = os.fdopen(request_writer, "wb"), os.fdopen(reply_reader, "rb")
            self.returncode: int | None = None

        def poll(self) -> int | None:
            """Return the exit status, negative for a signal, or None if the process is running. Never blocks."""
            if self.returncode is None and (result := os.waitpid(self.pid, os.WNOHANG))[0]:
                self.returncode = os.waitstatus_to_exitcode(result[1])
            return self.returncode

        def terminate(self) -> None:
            """Send SIGTERM to the process."""
            os.kill(self.pid, signal.SIGTERM)

        def kill(self) -> None:
            """Send SIGKILL to the process."""
            os.kill(self.pid, signal.SIGKILL)

    _Process: TypeAlias = subprocess.Popen[bytes] | _ForkedProcess
else:
    _Process: TypeAlias = subprocess.Popen[bytes]


def _spawn_process() -> subprocess.Popen[bytes]:
    """Start a new interpreter that calls `serve`, with pipes as its stdin and stdout."""
    environment, timeout_milliseconds = os.environ | _WORKER_ENVIRONMENT, round(config.hang_timeout_seconds * 1000)
    if getattr(sys, "frozen", False):
        command = [sys.executable, "--batch-worker", str(timeout_milliseconds)]
    else:
        command = [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve({timeout_milliseconds})"]
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    # A separate process group makes Ctrl+C reach only the parent, which then stops its workers cleanly.
    options: dict[str, Any] = {"process_group": 0}
    if sys.platform == "win32":
        options = {"creationflags": subprocess.CREATE_NO_WINDOW}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, **options)


class Worker:
    """One process that runs one task at a time."""

    def __init__(self, process: _Process) -> None:
        """Wrap the running `process`, whose stdin pipe takes requests and whose stdout pipe gives replies."""
        assert process.stdin is not None
        assert process.stdout is not None
        self._process, self._requests, self._replies = process, process.stdin, process.stdout
        self._stop_lock = threading.Lock()
        self.is_stopped = False
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(PermissionError):  # the user's pipes have reached their total size limit
                fcntl.fcntl(self._replies, fcntl.F_SETPIPE_SZ, _REPLY_PIPE_BYTES)

    def run_task(
        self, task: Task[Result], core_count: int, handle_event: Callable[[tuple[Any, ...]], object] | None = None
    ) -> Result | SlabcutError:
        """Run `task` on `core_count` cores, and return its result or error.

        `handle_event` is called with the arguments of each `send_event` call that the task makes. A hang or crash is
        returned as `WorkerError`, and a requested stop as `CancelledError`. Any other exception in this process stops
        the worker and is raised.
        """
        try:
            _send_message((task, core_count), self._requests)
            while True:
                is_result, value = pickle.load(self._replies)
                if is_result:
                    result: Result | SlabcutError = value
                    return result
                assert handle_event is not None
                handle_event(value)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError):
            if self.is_stopped:
                return CancelledError("Cancelled.")
            return WorkerError(watchdog.describe_failure(self.stop()))
        except BaseException:  # the pending reply would be mistaken for that of the next task
            self.stop()
            raise

    def is_alive(self) -> bool:
        """Return True if the process is running and has not been asked to stop."""
        return not self.is_stopped and self._process.poll() is None

    def request_stop(self) -> None:
        """Mark the worker stopped and close its request pipe, which cancels its task and makes it exit. Do not wait."""
        self.is_stopped = True
        with contextlib.suppress(OSError):
            self._requests.close()

    def stop(self) -> int:
        """End the process, by force if necessary, and return its exit status."""
        self.request_stop()
        with self._stop_lock:
            # On Windows, `terminate` leaves no time for cleanup.
            if not self._wait_for_exit(_CANCEL_TIMEOUT_SECONDS) and sys.platform != "win32":
                self._process.terminate()
            while not self._wait_for_exit(_TERMINATE_TIMEOUT_SECONDS):
                self._process.kill()
            self._replies.close()
        status = self._process.poll()
        assert status is not None
        return status

    def _wait_for_exit(self, timeout_seconds: float) -> bool:
        """Return True once the process has exited, or False after `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
        return self._process.poll() is not None


def stop_workers(workers: Iterable[Worker]) -> None:
    """Stop `workers` concurrently, so that their timeouts do not add up."""
    threads = [threading.Thread(target=worker.stop) for worker in workers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


class WorkerPool:
    """A thread-safe pool that starts workers on demand and reuses idle ones. Leaving its `with` stops them all."""

    def __init__(self) -> None:
        """Create an empty pool. No process is started yet."""
        self._lock = threading.Lock()
        self._workers: list[Worker] = []
        self._busy_workers: set[Worker] = set()

    def fork_worker(self) -> None:
        """On Linux, add a worker that need not repeat this process's imports. Call before any thread or open file."""
        if sys.platform == "linux":
            self._workers.append(Worker(_ForkedProcess()))

    @contextlib.contextmanager
    def acquire_worker(self) -> Iterator[Worker]:
        """Reserve and yield the oldest idle worker, or a new one, for the block. Dead workers found are discarded."""
        with self._lock:
            while worker := next((worker for worker in self._workers if worker not in self._busy_workers), None):
                if worker.is_alive():
                    break
                worker.stop()
                self._workers.remove(worker)
            else:
                self._workers.append(worker := Worker(_spawn_process()))
            self._busy_workers.add(worker)
        try:
            yield worker
        finally:
            with self._lock:
                self._busy_workers.remove(worker)

    def call_function(self, function: Callable[[], Result]) -> Result:
        """Return what the picklable `function` returns in a worker. Raise its error, or `WorkerError`."""
        with self.acquire_worker() as worker:
            result = worker.run_task(partial(_call_without_cancel, function), get_core_count())
        if isinstance(result, SlabcutError):
            raise result
        return result

    def cancel_tasks(self) -> None:
        """Stop the busy workers. Their tasks end with `CancelledError`."""
        with self._lock:
            workers = list(self._busy_workers)
        stop_workers(workers)

    def close(self) -> None:
        """Stop all workers, and wait for them to exit."""
        with self._lock:
            workers, self._workers = self._workers, []
        for worker in workers:
            worker.request_stop()
        for worker in workers:
            worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stop all workers, and wait for them to exit."""
        self.close()


def call_isolated(pool: WorkerPool | None, function: Callable[[], Result]) -> Result:
    """Return `function()`, called in a worker of `pool`, or in this process if `pool` is None.

    Its error is raised, and so is `WorkerError` if the worker hangs or crashes.
    """
    return function() if pool is None else pool.call_function(function)


def _call_without_cancel(function: Callable[[], Result], _cancel: threading.Event) -> Result:
    """Return `function()`, ignoring `_cancel`. This adapts `function` to the signature of a `Task`."""
    return function()


def _send_message(message: object, pipe: IO[bytes]) -> None:
    """Pickle `message` to `pipe`, and flush it."""
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


_reply_pipe: IO[bytes]
_reply_lock = threading.Lock()


def send_event(*arguments: object) -> None:
    """In a worker, pass `arguments` to the caller of the running task."""
    with _reply_lock:
        _send_message((False, arguments), _reply_pipe)


def serve(cpu_timeout_milliseconds: int) -> NoReturn:
    """Run tasks from stdin and write their results to stdout, under a watchdog with `cpu_timeout_milliseconds`."""
    _serve_tasks(os.dup(0), os.dup(1), cpu_timeout_milliseconds / 1000)


def _serve_tasks(request_descriptor: int, reply_descriptor: int, cpu_timeout_seconds: float) -> NoReturn:
    """Run the tasks that arrive on `request_descriptor`, reply on `reply_descriptor`, and exit at end of file.

    End of file also cancels the running task, so a killed parent stops its workers. On Linux, a watchdog kills the
    worker once a thread has used `cpu_timeout_seconds` of CPU time with no heartbeat and no I/O.
    """
    global _reply_pipe
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, 1} - {request_descriptor, reply_descriptor}:  # so that no library uses the pipes
        os.dup2(null_descriptor, descriptor)
    gc.freeze()  # otherwise each full collection traverses all objects created by imports
    requests, _reply_pipe = os.fdopen(request_descriptor, "rb"), os.fdopen(reply_descriptor, "wb")
    messages: queue.SimpleQueue[tuple[Task[Any], int] | None] = queue.SimpleQueue()
    cancel = threading.Event()

    def receive_requests() -> None:
        """Queue each unpickled request in `messages`. When the pipe ends or fails, set `cancel` and queue None."""
        try:
            with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
                while True:
                    messages.put(pickle.load(requests))
        finally:
            cancel.set()
            messages.put(None)

    with contextlib.suppress(OSError, KeyboardInterrupt):
        watchdog.start_watchdog(cpu_timeout_seconds, exit_with_parent=True)
        threading.Thread(target=receive_requests, daemon=True).start()
        while message := messages.get():
            set_core_count(message[1])
            _send_message((True, run_task_catching_errors(message[0], cancel)), _reply_pipe)
    os._exit(0 if cancel.is_set() else 1)  # nothing is left open, and the parent need not wait for Python's shutdown
