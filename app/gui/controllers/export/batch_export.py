"""Controls the batch dialog, which applies the current cut to many sources."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from PySide6.QtCore import QObject
from PySide6.QtWidgets import QFileDialog, QWidget

from slabcut.app.gui.controllers.export import batch_sources
from slabcut.app.gui.controllers.export.batch_job import BatchJob, create_rows, sort_errors_first
from slabcut.app.gui.controllers.export.export_request import build_cut, build_recipe, format_cut_expectation
from slabcut.app.gui.controllers.export.file_planner import FilePlanner, create_scope_defaults, resolve_filter
from slabcut.app.gui.controllers.export.queue import Throttle
from slabcut.app.gui.controllers.export.single_export import ExportController, browse_for_output
from slabcut.app.gui.models.document import Document
from slabcut.app.gui.probing import worker_pool
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine import OutputExistsError, SlabcutError, UsageError
from slabcut.engine.batch.output_paths import find_placeholders
from slabcut.engine.batch.report import BatchReport, ProgressListener
from slabcut.engine.batch.runner import BatchPlan, plan_batch, run_batch
from slabcut.engine.batch.sources import BatchSource, SourceTransform, get_natural_path_key
from slabcut.engine.batch.state import BatchRequest
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.output_spec import FORMATS
from slabcut.engine.formats.registry import requires_value_mode
from slabcut.engine.formatting import escape_text
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.widgets.dialogs.batch_dialog import BatchDialog
from slabcut.widgets.dialogs.plan_panel import PlanDescription
from slabcut.widgets.file_tree import Node

_VALIDATION_TASK = "validate batch"
_DEBOUNCE_SECONDS = 0.1
_MAX_SOURCES_FOR_ONE_WORKER = 100  # starting more workers would take longer than the dry run


class BatchController(QObject):
    """Validates the sources with a dry run as the form is edited, and starts a `BatchJob` for the valid ones."""

    def __init__(
        self,
        window: QWidget,
        document: Document,
        queues: TaskQueues,
        export_controller: ExportController,
        get_selected_nodes: Callable[[], Sequence[Node]],
    ) -> None:
        """Create the controller that applies the cut of `document` to many sources.

        `window` owns the dialog. Validation runs on `queues`. `export_controller` supplies the job queue and the
        default output directory, and `get_selected_nodes` returns the tree selection.
        """
        super().__init__()
        self.dialog: BatchDialog | None = None
        """The dialog while its form is being edited. None once its batch has started."""
        self._window, self._document, self._queues = window, document, queues
        self._export_controller, self._get_selected_nodes = export_controller, get_selected_nodes
        self._selected_sources: list[BatchSource] = []
        """The sources from the tree or the file dialog, which are used unless a pattern is typed."""
        self._suggested_output = ""
        self._file_suffix = ""
        """The suffix that suits a whole file like the displayed one."""
        self._planner = FilePlanner()
        self._last_validation: tuple[BatchPlan, BatchReport] | None = None
        self._last_output: tuple[str, bool] | None = None
        """The last batch's typed output and whether it was a stack, so that the batch can be resumed."""
        document.changed.connect(self._validate_form)

    def show_dialog(self) -> None:
        """Open or raise the dialog. It is not modal, and is validated again whenever the cut changes."""
        is_valid, state, dataset = self._document.commit_input(), self._document.state, self._document.dataset
        if not is_valid or state is None or dataset is None:
            return
        if self.dialog is None:
            is_scaled = state.base.expression.source.metadata.has_physical_values
            is_declined = dataset.file in self._export_controller.single_dataset_files
            scope = create_scope_defaults(dataset, state.cut, is_declined=is_declined)
            if (self._last_output and self._last_output[1]) or (state.cut.whole_file is None and scope.has_demos):
                scope = scope._replace(is_whole_file=False)  # a stack, or the demos of one file
            self.dialog = dialog = BatchDialog(
                self._window, format_cut_expectation(state.cut), scope, is_scaled=is_scaled
            )
            self._file_suffix = scope.suffix
            self._export_controller.connect_scope(dialog, dataset)
            dialog.sources_edit.setText(batch_sources.suggest_pattern(dataset, is_whole_file=scope.is_whole_file))
            self._selected_sources, self._suggested_output = [], ""
            if self._last_output:
                dialog.output_edit.setText(self._last_output[0])
                dialog.output_mode.show_value(self._last_output[1])
            self._suggest_output([])
            dialog.changed.connect(self._validate_form)
            dialog.output_mode.value_selected.connect(self._on_output_mode_changed)
            dialog.scope.value_selected.connect(self._on_scope_selected)
            dialog.confirm_button.clicked.connect(partial(self._validate_form, start_if_valid=True))
            dialog.choose_button.clicked.connect(self._browse_for_sources)
            dialog.browse_button.clicked.connect(partial(browse_for_output, dialog))
            dialog.finished.connect(partial(self._on_dialog_finished, dialog))
        if len(sources := batch_sources.get_tree_sources(self._get_selected_nodes(), dataset)) > 1:
            self._set_sources(sources, "selected in the tree")
        self.dialog.show()
        self.dialog.activateWindow()
        self._validate_form()

    def _on_dialog_finished(self, dialog: BatchDialog, *_: object) -> None:
        """Delete `dialog` and cancel its validation, unless a `BatchJob` has taken it over."""
        if dialog is self.dialog:
            self.dialog = None
            self._stop_validation()
            dialog.deleteLater()

    def _stop_validation(self) -> None:
        """Cancel the validation, and close the file that it planned."""
        self._last_validation = None
        self._queues.scans.submit(_VALIDATION_TASK, lambda *_: self._planner.close())

    def _on_scope_selected(self, is_whole_file: bool) -> None:
        """Adapt the suggested pattern to the scope `is_whole_file`, and leave the stack mode, which holds one array."""
        dialog, dataset = self.dialog, self._document.dataset
        if dialog and dataset:
            if dialog.sources_edit.text() == batch_sources.suggest_pattern(dataset, is_whole_file=not is_whole_file):
                dialog.sources_edit.setText(batch_sources.suggest_pattern(dataset, is_whole_file=is_whole_file))
            if is_whole_file and dialog.output_mode.value:
                dialog.output_mode.show_value(False)
                self._on_output_mode_changed()

    def _set_sources(self, sources: list[BatchSource], description: str) -> None:
        """Use `sources` instead of a pattern. `description` states their origin in the placeholder text."""
        assert self.dialog is not None
        self._selected_sources = sources
        self.dialog.sources_edit.setPlaceholderText(f"the {len(sources):,} {description}; or type a pattern")
        self.dialog.sources_edit.clear()
        self._suggest_output(sources)

    def _browse_for_sources(self) -> None:
        """Ask for files, use them in natural order as the batch's sources, and validate the form again."""
        if self.dialog and (dataset := self._document.dataset):
            files = QFileDialog.getOpenFileNames(self.dialog, "Sources", str(dataset.file.parent))[0]
            if files:
                self._set_sources(
                    batch_sources.get_file_sources(sorted(files, key=get_natural_path_key), dataset), "chosen"
                )
                self._validate_form()

    def _suggest_output(self, sources: Sequence[BatchSource]) -> None:
        """Enter a default output for `sources`, unless the user typed one.

        It is in a subdirectory, so that the source pattern does not match the outputs.
        """
        dialog = self.dialog
        assert dialog is not None
        if dialog.output_edit.text() == self._suggested_output:
            name = "stack" if dialog.output_mode.value else batch_sources.suggest_name_template(sources)
            name += "_{region}" * bool(self._document.recipe.regions and not dialog.output_mode.value)
            directory = self._export_controller.suggest_output_path().parent
            is_new_whole_file = dialog.scope.value and (
                not self._suggested_output or self._suggested_output.endswith(self._file_suffix)
            )
            suffix = self._file_suffix if is_new_whole_file else dialog.form.format.suffixes[0]
            self._suggested_output = str(directory / "cuts" / f"{name}{suffix}")
            dialog.output_edit.setText(self._suggested_output)

    def _on_output_mode_changed(self) -> None:
        """Replace the output if it does not suit the new mode: a stack has no placeholders, and separate files do."""
        assert self.dialog is not None
        if bool(find_placeholders(self.dialog.output_edit.text())) == self.dialog.output_mode.value:
            self._suggested_output = self.dialog.output_edit.text()  # so that it is replaced
        self._suggest_output(self._selected_sources)
        self._validate_form()

    def _validate_form(self, *_: object, start_if_valid: bool = False) -> None:
        """Validate the sources with a background dry run, and list the results. If `start_if_valid`, run the batch."""
        dialog, state, dataset = self.dialog, self._document.state, self._document.dataset
        if dialog is None:
            return
        if state is None or dataset is None:
            dialog.reject()
            return
        form = self._export_controller.resolve_output(dialog.form)
        pattern, selected_sources = dialog.sources_edit.text().strip(), self._selected_sources
        is_whole_file, resolution = form.file_options is not None, self._document.resolution
        last_validation = self._last_validation
        stack, skip_existing = dialog.output_mode.value and not is_whole_file, dialog.skip_checkbox.isChecked()
        is_custom_output = dialog.output_edit.text() != self._suggested_output
        must_choose = not is_whole_file and requires_value_mode(state.base.expression, form.format)
        dialog.update_options(dict.fromkeys(FORMATS), must_choose_values=must_choose)

        def run_dry_run(
            context: ExecutionContext, send_partial: Callable[[Any], None]
        ) -> tuple[BatchPlan, BatchReport]:
            """Return the plan and the report of its dry run.

            Send the sources, the plan of a whole file and the progress as partial results.
            Raise `UsageError` if the form names no sources.
            """
            if context.cancel and not start_if_valid:
                context.cancel.wait(_DEBOUNCE_SECONDS)
            context.raise_if_cancelled()
            if not (pattern or selected_sources):
                raise UsageError("Type a pattern such as run_*.h5, or choose files.")
            sources = batch_sources.find_pattern_sources(pattern, dataset) if pattern else selected_sources
            sources = batch_sources.get_distinct_files(sources) if is_whole_file else sources
            send_partial(sources)
            if is_whole_file:
                # A batch cuts each file of a series by itself.
                cut = build_cut(state, form) if dataset.series else resolve_filter(build_cut(state, form), resolution)
                file_recipe = state.base.recipe + build_recipe(replace(cut, regions=None), form)
                first_file = dataset._replace(series=None)
                file_plan, description = self._planner.get_plan(first_file, file_recipe, form.format, context)
                send_partial(description)
                if file_plan.proposals:
                    raise SlabcutError("Confirm or reject the proposed links first.")
            # The user's opt-ins for the displayed file do not apply to other files.
            is_one_file = {source.file for source in sources} == {os.path.abspath(dataset.file)}
            recipe = state.base.recipe + build_recipe(build_cut(state, form), form)
            transform = SourceTransform(recipe, context.device, **(dataset.options if is_one_file else {}))
            batch = BatchRequest(
                form.output, transform, ExportOptions.from_arguments(**form.to_options()), stack, skip_existing
            )
            plan = plan_batch(batch_sources.shorten_names(sources, dataset), batch, worker_pool)
            # The batch checks each source again, so a dry run that found no failure need not be repeated.
            if start_if_valid and last_validation and last_validation[0] == plan and not last_validation[1].failures:
                return last_validation
            # A small dry run reuses the GUI's probe worker.
            worker_count, pool = (1, worker_pool) if len(sources) <= _MAX_SOURCES_FOR_ONE_WORKER else (None, None)
            dry_run = replace(plan, batch=replace(batch, dry_run=True, workers=worker_count))
            throttle = Throttle()

            def on_progress(_activity: str, done_count: float, total_count: int) -> None:
                """Send the status line for `done_count` of `total_count` sources, if an update is due."""
                if throttle.try_acquire():
                    send_partial(f"Checking {int(done_count):,} of {total_count:,}…")

            return plan, run_batch(dry_run, ProgressListener(on_progress), context.cancel, pool)

        def on_result(validation: tuple[BatchPlan, BatchReport]) -> None:
            """Show `validation` (plan, dry run report), or start the batch if the user confirmed that count."""
            self._last_validation = plan, report = validation
            valid_items = [item for item, result in zip(plan.items, report.outcomes, strict=True) if not result.error]
            confirm_text = _format_confirm_text(plan, report)
            # Start only with the count that the button showed, since a shorter stack would go unnoticed.
            if start_if_valid and confirm_text == dialog.confirm_button.text():
                self.dialog, self._last_output = None, (form.output, stack) if is_custom_output else None
                self._stop_validation()
                self._document.edit_cut(lambda _: build_cut(state, form))
                BatchJob(dialog, self._export_controller.job_queue, replace(plan, items=valid_items), report).start()
                return
            dialog.table.show_rows(sort_errors_first(create_rows(plan, report.outcomes, "invalid")))
            output_exists = any(isinstance(result.error, OutputExistsError) for result in report.outcomes)
            text = "\n".join([_format_validation_summary(report), *report.notes])
            dialog.show_validation(
                text, is_error=bool(report.failures), confirm_text=confirm_text, output_exists=output_exists
            )

        def on_error(error: SlabcutError) -> None:
            """Clear the table, and show `error` as the dialog's validation result."""
            output_exists = isinstance(error, OutputExistsError)
            dialog.table.show_rows([])
            dialog.show_validation(
                f"{escape_text(form.output)} exists already." if output_exists else str(error),
                is_error=True,
                output_exists=output_exists,
            )

        def on_partial(result: str | PlanDescription | Sequence[BatchSource]) -> None:
            """Show `result` if it is a status or a plan, in front with proposals. For sources, suggest an output."""
            if isinstance(result, str):
                dialog.status_label.setText(result)
            elif isinstance(result, PlanDescription):
                dialog.show_plan(result)
                if any(row.proposed_links for row in result.rows):
                    dialog.select_plan_tab()
            else:
                self._suggest_output(result)

        if not start_if_valid:
            dialog.status_label.setText("Checking…")
        self._queues.scans.submit(_VALIDATION_TASK, run_dry_run, on_result, on_error, on_partial)


def _format_validation_summary(report: BatchReport) -> str:
    """Return the status line for the dry run `report`: incompatible sources, existing outputs or the result."""
    source_count, failures = len(report.outcomes), report.failures
    incompatible = [result for result in failures if not isinstance(result.error, OutputExistsError)]
    if incompatible:
        return f"{source_count - len(incompatible):,} of {source_count:,} fit. {incompatible[0]}"
    if failures:
        return f"{len(failures):,} of the outputs exist already."
    return f"Result: {report.stack}" if report.stack else f"{report}."


def _format_confirm_text(plan: BatchPlan, report: BatchReport) -> str:
    """Return the confirm button's text, such as "Export 3 of 4", or an empty string if there is nothing to export."""
    valid_count = sum(result.status == "fits" for result in report.outcomes)
    total_suffix = f" of {len(plan.items):,}" * (valid_count < len(plan.items))
    return f"{'Stack' if plan.batch.stack else 'Export'} {valid_count:,}{total_suffix}" if valid_count else ""
