"""The queue of exports and batches, which run one at a time in the background."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from slabcut.app.gui.task_queue import TaskFunction, TaskQueue
from slabcut.engine import SlabcutError
from slabcut.widgets.dialogs.queued_jobs import QueuedJobsButton
from slabcut.widgets.notifications import Banner, JobBar

BannerAction: TypeAlias = tuple[str, Callable[[], Any]]
"""The text and the callback of a banner button."""

_PROGRESS_INTERVAL_SECONDS = 0.1


@dataclass(eq=False)
class QueuedJob:
    """The handle of a queued export or batch, with the `name` that the job bar displays."""

    name: str
    on_cancelled: Callable[[], None] = lambda: None


class Throttle:
    """Limits the progress updates of a worker thread to one per `_PROGRESS_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        """Start the first interval now, so that an immediate `try_acquire` returns False."""
        self._last_time = time.monotonic()

    def try_acquire(self) -> bool:
        """Return True, and restart the interval, if the interval has elapsed."""
        if is_due := time.monotonic() - self._last_time > _PROGRESS_INTERVAL_SECONDS:
            self._last_time = time.monotonic()
        return is_due


class JobQueue:
    """Runs jobs in order on `task_queue`. It shows their progress in `job_bar` and their outcomes in `banner`."""

    def __init__(self, task_queue: TaskQueue, banner: Banner, job_bar: JobBar) -> None:
        """Run jobs on `task_queue`, with their outcomes in `banner` and their progress in `job_bar`.

        This adds the queued jobs button to `job_bar`, and connects its cancel button.
        """
        self._task_queue, self._banner, self._job_bar = task_queue, banner, job_bar
        self._jobs: list[QueuedJob] = []
        self._failures: list[str] = []
        self._running_job: QueuedJob | None = None
        self.queued_jobs_button = QueuedJobsButton()
        if layout := job_bar.layout():
            layout.addWidget(self.queued_jobs_button)
        job_bar.cancel_button.clicked.connect(lambda: self._cancel_job_at(0))
        self.queued_jobs_button.cancel_requested.connect(self._cancel_job_at)

    def add_job(
        self,
        job: QueuedJob,
        function: TaskFunction,
        on_result: Callable[[Any], None],
        on_error: Callable[[SlabcutError], None],
        on_partial: Callable[[Any], None],
    ) -> None:
        """Queue `function` as `job`, and update the job bar.

        The first job of an empty queue hides the banner. `on_result` receives the return value and `on_error` the
        exception, and both must call `finish_job`. `on_partial` receives each partial result.
        """
        if not self._jobs:
            self._failures = []
            self._banner.hide()
        self._jobs.append(job)
        self._task_queue.submit(job, function, on_result, on_error, on_partial)
        self._update_job_bar()

    def show_progress(self, text: str, fraction: float) -> None:
        """Show `text` and the completed `fraction` (0 to 1) for the running job."""
        self._running_job = self._jobs[0]
        self._job_bar.show_progress(f"{self._running_job.name}: {text}", fraction)

    def cancel_job(self, job: QueuedJob) -> None:
        """Cancel and remove the queued or running `job`, report that in the banner, and call its `on_cancelled`."""
        self._task_queue.cancel(job)
        self.finish_job(job, f"The export of {job.name} was cancelled.")
        job.on_cancelled()

    def finish_job(
        self, job: QueuedJob, message: str, action: BannerAction | None = None, *, is_failure: bool = False
    ) -> None:
        """Remove `job`, and show `message` with the button `action`.

        Earlier failures stay in the banner. With `is_failure`, `message` is shown as an error and is kept as one of
        those failures.
        """
        self._jobs.remove(job)
        if is_failure:
            self._failures.append(message)
            self._banner.show_error("\n".join(self._failures), action)
        elif self._failures:  # a later success must not hide the failures
            self._banner.show_error("\n".join([*self._failures, message]))
        else:
            self._banner.show_info(message, action)
        self._update_job_bar()

    def _cancel_job_at(self, index: int) -> None:
        """Cancel the job at `index` in the queue, if there is one. Index 0 is the running job."""
        for job in self._jobs[index : index + 1]:
            self.cancel_job(job)

    def _update_job_bar(self) -> None:
        """List the waiting jobs, and show a new first job as starting. Hide the job bar if the queue is empty."""
        self.queued_jobs_button.show_jobs([job.name for job in self._jobs[1:]])
        if not self._jobs:
            self._job_bar.hide()
        elif self._running_job is not self._jobs[0]:
            self.show_progress("starting", 0)
