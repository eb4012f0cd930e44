"""Runs a batch in the export queue, and shows the status of each source in the batch dialog."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from slabcut.app.gui.controllers.export.queue import JobQueue, QueuedJob, Throttle
from slabcut.app.gui.controllers.export.single_export import open_with_desktop
from slabcut.engine import OutputExistsError, SlabcutError
from slabcut.engine.batch.report import BatchReport, ItemResult, ProgressFormatter, ProgressListener
from slabcut.engine.batch.runner import BatchPlan, run_batch
from slabcut.engine.formatting import format_count
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.widgets.dialogs.batch_dialog import BatchDialog
from slabcut.widgets.dialogs.batch_table import BatchRow


class _ProgressUpdate(NamedTuple):
    """The progress of a batch. `results` holds the items that finished since the last update, by index."""

    text: str
    fraction: float
    results: dict[int, ItemResult]


class BatchJob:
    """One queued batch. `plan` has only the valid sources, and `dry_run_report` also has the excluded ones."""

    def __init__(self, dialog: BatchDialog, queue: JobQueue, plan: BatchPlan, dry_run_report: BatchReport) -> None:
        """Prepare to run `plan` on `queue` and to show its status in `dialog`.

        Nothing runs until `start`. The sources that failed in `dry_run_report` are listed as excluded.
        """
        self._dialog, self._queue, self._plan = dialog, queue, plan
        self._excluded_rows = create_rows(plan, dry_run_report.failures, "excluded")
        self._valid_rows = create_rows(plan, (result for result in dry_run_report.outcomes if not result.error))
        self._job = QueuedJob(format_count(len(plan.items), "source"), self._on_cancelled)

    def start(self) -> None:
        """Switch the dialog to its progress view, and add the batch to the queue."""
        self._dialog.table.show_rows(
            [*(row._replace(state="waiting") for row in self._valid_rows), *self._excluded_rows]
        )
        self._dialog.show_run_status("Starting…", is_running=True)
        self._dialog.stop_button.clicked.connect(partial(self._queue.cancel_job, self._job))
        self._queue.add_job(self._job, self._run_batch, self._on_result, self._on_error, self._on_progress)

    def _run_batch(self, context: ExecutionContext, send_partial: Callable[[Any], None]) -> BatchReport:
        """Run the plan on the worker thread, and pass throttled `_ProgressUpdate` objects to `send_partial`.

        Return the batch's report.
        """
        formatter, throttle, results = ProgressFormatter(), Throttle(), dict[int, ItemResult]()

        def on_progress(activity: str, completed: float, total: int) -> None:
            """Send the progress and the results since the last update to the GUI thread, if an update is due."""
            text = formatter.format_progress(activity, completed, total)
            if throttle.try_acquire():
                send_partial(_ProgressUpdate(text, completed / total, results.copy()))
                results.clear()

        def on_item_finished(index: int, result: ItemResult) -> None:
            """Keep `result` of item `index` for the next progress update, and count it if it failed."""
            formatter.failure_count += bool(result.error)
            results[index] = result

        return run_batch(self._plan, ProgressListener(on_progress, on_item_finished), context.cancel)

    def _on_progress(self, update: _ProgressUpdate) -> None:
        """Show `update` in the job bar, in the dialog's status line and in the rows of the finished sources."""
        self._queue.show_progress(update.text, update.fraction)
        self._dialog.table.update_rows(
            zip(update.results, create_rows(self._plan, update.results.values()), strict=True)
        )
        self._dialog.status_label.setText(update.text.capitalize())

    def _on_result(self, report: BatchReport) -> None:
        """List the outcomes in `report` with the errors first, and finish the job with its summary."""
        self._dialog.table.show_rows(
            sort_errors_first([*create_rows(self._plan, report.outcomes), *self._excluded_rows])
        )
        excluded_count = len(self._excluded_rows)
        source_count = len(report.outcomes) + excluded_count
        text = f"{report}" + f"; {excluded_count:,} of the {source_count:,} excluded" * bool(excluded_count)
        self._finish_job("\n".join([text, *map(str, report.failures[:1]), *report.notes]), bool(report.failures))

    def _on_error(self, error: SlabcutError) -> None:
        """Finish the job as failed, and show `error` in the dialog and the banner."""
        self._finish_job(str(error), is_failure=True)

    def _finish_job(self, text: str, is_failure: bool) -> None:
        """Show `text` in the dialog and the banner, whose button opens the directory or, if `is_failure`, the list.

        This removes the job from the queue.
        """
        self._dialog.show_run_status(text, is_running=False, is_error=is_failure)
        directory_action = ("Show directory", partial(open_with_desktop, _find_common_directory(self._plan)))
        action = ("Show the list", self._dialog.show) if is_failure else directory_action
        self._queue.finish_job(self._job, text, action, is_failure=is_failure)

    def _on_cancelled(self) -> None:
        """Mark the waiting rows as stopped, and show in the dialog that the batch was stopped."""
        resume_note = "" if self._plan.batch.stack else " Finished outputs are kept, and can be skipped the next time."
        rows = self._dialog.table.rows
        self._dialog.table.show_rows(row._replace(state="stopped") if row.state == "waiting" else row for row in rows)
        self._dialog.show_run_status(f"Stopped.{resume_note}", is_running=False)


def create_rows(plan: BatchPlan, results: Iterable[ItemResult], failure_label: str = "failed") -> list[BatchRow]:
    """Return a table row for each of `results`, with `failure_label` as the state of a failed one.

    Output paths are relative to the common output directory of `plan`. They start with its name if they would
    otherwise look like their sources.
    """
    output_directory, first_item = _find_common_directory(plan), plan.items[0]
    has_source_name = first_item.target.path == output_directory / os.path.basename(first_item.source.file)
    directory = os.path.join(output_directory.parent if has_source_name else output_directory, "")
    rows = []
    for result in results:
        state = failure_label if result.status == "failed" else result.status
        result_text = result.reason if result.error else result.result
        if isinstance(result.error, OutputExistsError):
            state = "exists"
            result_text = "The output exists" + ", and may be from another export" * plan.batch.skip_existing + "."
        output = os.path.join(os.getcwd(), result.output).removeprefix(directory)
        source = result.source.partition("::/")[0] if plan.batch.transform.recipe.is_whole_file else result.source
        rows.append(BatchRow(source, output, state, result_text, bool(result.error)))
    return rows


def sort_errors_first(rows: Iterable[BatchRow]) -> list[BatchRow]:
    """Return `rows` with the error rows first, and otherwise in their original order."""
    return sorted(rows, key=lambda row: not row.is_error)


def _find_common_directory(plan: BatchPlan) -> Path:
    """Return the deepest directory that contains both the first and the last output of `plan`."""
    first_path, last_path = plan.items[0].target.path, plan.items[-1].target.path
    return next((directory for directory in first_path.parents if directory in last_path.parents), first_path.parent)
