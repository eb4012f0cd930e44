"""Controls the export dialog: validates the form as it is edited, and queues the export."""

import itertools
import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import QObject, Qt, QUrl, Signal
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QFileDialog, QWidget

from slabcut.app.gui.controllers.export.dataset_job import export_dataset
from slabcut.app.gui.controllers.export.export_request import (
    DisplayedImage,
    ExportRequest,
    build_cut,
    build_recipe,
    build_request,
    format_cut_expectation,
)
from slabcut.app.gui.controllers.export.file_planner import FilePlanner, create_scope_defaults, resolve_filter
from slabcut.app.gui.controllers.export.file_request import FileExportRequest
from slabcut.app.gui.controllers.export.messages import describe_error, describe_export, describe_outputs
from slabcut.app.gui.controllers.export.queue import BannerAction, JobQueue, QueuedJob, Throttle
from slabcut.app.gui.controllers.linked.links import LinkController
from slabcut.app.gui.controllers.viewer.pane import PaneController
from slabcut.app.gui.models.document import CutState, Dataset, Document, NodeLocation
from slabcut.app.gui.probing import probe, read_attributes
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine import MissingDataError, OutputExistsError, SlabcutError
from slabcut.engine.editing.cut import Cut
from slabcut.engine.export import ExportReport, ProgressCallback
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.output_spec import (
    CSV,
    FORMATS,
    OME_TIFF,
    OME_ZARR,
    OutputFormat,
    OutputSpec,
    parse_output_spec,
)
from slabcut.engine.formats.registry import (
    estimate_output_bytes,
    find_supported_layout,
    get_unsupported_reasons,
    requires_value_mode,
)
from slabcut.engine.formatting import escape_text, format_bytes, format_progress
from slabcut.engine.regions.export import RegionsReport
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.widgets.dialogs.export_dialog import ExportDialog, ExportForm
from slabcut.widgets.notifications import Banner, JobBar

_MAX_OPENED_OUTPUTS = 20

_ExportFunction = Callable[[str, ProgressCallback, threading.Event | None], ExportReport]
"""Runs an export, given the device, the progress callback and the cancel event."""


class ExportController(QObject):
    """Exports the document's result. The displayed result supplies the levels and colors for PNG and MP4."""

    open_requested = Signal(str)
    allow_missing_requested = Signal()

    def __init__(
        self,
        window: QWidget,
        document: Document,
        queues: TaskQueues,
        banner: Banner,
        job_bar: JobBar,
        get_result_controller: Callable[[], PaneController],
        links: LinkController,
    ) -> None:
        """Create the controller that exports the result of `document` on `queues`.

        `window` owns the dialog. `job_bar` shows the progress and `banner` the outcomes.
        `get_result_controller` returns the pane that supplies the levels and colors for PNG and MP4, and `links`
        the displayed labels.
        """
        super().__init__()
        self.dialog: ExportDialog | None = None
        self._probed_dialog: ExportDialog | None = None
        self.output_directories: dict[Path, Path] = {}
        """By the directory of a source, the preferred directory for its outputs: that of its last export."""
        self._window, self._document, self._queues = window, document, queues
        self._get_result_controller, self._links = get_result_controller, links
        self.job_queue = JobQueue(queues.exports, banner, job_bar)
        self._dialog_location: NodeLocation | None = None
        self._planner = FilePlanner()
        self.single_dataset_files: set[Path] = set()
        """The files for which the user has chosen to export one dataset, so that this stays the default."""
        self._quick_fix: Callable[[], None] = self.allow_missing_requested.emit
        document.base_changed.connect(self._on_base_changed)
        document.changed.connect(self._validate_form)

    def suggest_output_path(self, suffix: str = "_cut.h5") -> Path:
        """Return a path named after the source file plus `suffix`, in the first writable default directory.

        The candidates are that in `output_directories`, the source's directory and the working directory. The last
        resort is the home directory.
        """
        source_path = self._document.dataset.file if self._document.dataset else Path.cwd() / "data"
        directories = (
            directory
            for directory in (self.output_directories.get(source_path.parent), source_path.parent, Path.cwd())
            if directory and _is_writable(directory)
        )
        series = self._document.dataset and self._document.dataset.series
        stem = _join_stems(source_path.stem, series.files[-1].stem) if series else source_path.stem
        return next(directories, Path.home()) / f"{stem}{suffix}"

    def _find_unused_output_path(self, suffix: str) -> Path:
        """Return the first suggested path with `suffix` (`_cut.h5`, `_{region}_2.h5`) that does not exist yet."""
        names = self._document.recipe.regions
        label = "_{region}" if names else "_cut"
        suffixes = (f"{label}{f'_{counter}' * (counter > 1)}{suffix}" for counter in itertools.count(1))
        return next(
            path
            for path in map(self.suggest_output_path, suffixes)
            if not any(os.path.lexists(str(path).replace("{region}", name)) for name in names or [""])
        )

    @property
    def _has_labels(self) -> bool:
        """Whether labels from the dataset's own file are displayed over it."""
        file = self._document.dataset and self._document.dataset.file
        return any(item.link.location.file == file for item in self._links.get_links("labels"))

    def show_dialog(self) -> None:
        """Open the export dialog with an unused output path, and validate it.

        Do nothing if it is already open, there is no dataset, or a field of the cut has invalid text.
        """
        if not self._document.commit_input() or (state := self._document.state) is None or self.dialog is not None:
            return
        dataset = self._document.dataset
        assert dataset is not None
        is_scaled = (self._document.result or state.base).expression.source.metadata.has_physical_values
        is_scaled &= not (dataset.series and dataset.series.is_physical)
        scope = create_scope_defaults(
            dataset, state.cut, is_declined=dataset.file in self.single_dataset_files, has_labels=self._has_labels
        )
        output = self._find_unused_output_path(scope.suffix if scope.is_whole_file else ".h5")
        self.dialog = dialog = ExportDialog(
            self._window, str(output), format_cut_expectation(state.cut), scope, is_scaled=is_scaled
        )
        self.connect_scope(dialog, dataset)
        dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        dialog.changed.connect(self._validate_form)
        dialog.confirm_button.clicked.connect(partial(self._validate_form, start_if_valid=True))
        dialog.browse_button.clicked.connect(partial(browse_for_output, dialog))
        dialog.quick_fix_button.clicked.connect(lambda: self._quick_fix())
        dialog.finished.connect(self._on_dialog_finished)
        self._dialog_location = self._document.location
        dialog.open()
        self._validate_form()

    def connect_scope(self, dialog: ExportDialog, dataset: Dataset) -> None:
        """Put each choice that is made in `dialog` for the file of `dataset` into the recipe, as an undo step."""

        def adopt_choices() -> None:
            """Update the cut's `whole_file` step, and remember a choice of one dataset."""
            options, files = dialog.form.file_options, self.single_dataset_files
            (files.discard if dialog.prefers_whole_file else files.add)(dataset.file)
            self._document.edit_cut(lambda cut: replace(cut, whole_file=None if options is None else options.to_step()))

        dialog.scope.value_selected.connect(adopt_choices)
        dialog.plan_panel.changed.connect(adopt_choices)

    def _on_base_changed(self) -> None:
        """Close the dialog if the dataset changed. Reopening the same dataset, as an opt-in does, keeps the form."""
        if self.dialog and self._document.location != self._dialog_location:
            self.dialog.reject()

    def _on_dialog_finished(self) -> None:
        """Forget the closed dialog, cancel its validation and size estimate, and close the file that it planned."""
        self.dialog = self._probed_dialog = None
        self._queues.files.submit("validate export", lambda *_: self._planner.close())
        self._queues.scans.cancel("estimate export")

    def resolve_output(self, form: ExportForm) -> ExportForm:
        """Return `form` with a relative output resolved in the suggested directory, and a missing suffix added."""
        suffix = "" if "." in os.path.basename(form.output) or "::" in form.output else form.format.suffixes[0]
        name = os.path.expanduser(form.output + suffix * bool(form.output))
        if self._document.dataset and (series := self._document.dataset.series) and series.is_physical:
            form = form._replace(values=None if form.format.is_rendered else "physical")
        return form._replace(output=os.path.join(self.suggest_output_path().parent, name))

    def _validate_form(self, *_: object, start_if_valid: bool = False) -> None:
        """Validate the form with a background dry run, and show the outcome. If `start_if_valid`, then export."""
        dialog, state = self.dialog, self._document.state
        if dialog is None or state is None:
            return
        form = self.resolve_output(dialog.form)
        if form.file_options is not None:
            self._validate_whole_file(dialog, state, form, start_if_valid)
            return
        image = DisplayedImage.from_controller(self._get_result_controller(), self._document.axes.channel)
        suggested_order, resolution, dataset = "", self._document.resolution, self._document.dataset

        def run_dry_run(
            context: ExecutionContext, send_partial: Callable[[Any], None]
        ) -> tuple[ExportRequest, Cut, ExportReport]:
            """Return the request, the cut and the dry run's report.

            Send the format constraints as a partial result. Raise `SlabcutError` if the export is invalid, or if stored
            or physical values must still be chosen.
            """
            cut = build_cut(state, form)
            resolved_cut = resolution.replace_filter(cut)
            request = build_request(state.base, resolved_cut, form, image)
            cut_expression = state.base.apply(replace(resolved_cut, expect=None).recipe).expression
            must_choose = requires_value_mode(cut_expression, form.format)
            expression = request.view.expression
            orders = {format: order for format in FORMATS if (order := find_supported_layout(expression, format))}
            send_partial(
                (get_unsupported_reasons(expression) | dict.fromkeys(orders), must_choose, orders.get(form.format))
            )
            if must_choose and not form.values:
                raise SlabcutError(
                    "The file holds scaled integers, and their scaling would be lost. Choose the values."
                )
            # A dry run reads attributes, and a damaged one can crash libhdf5.
            if dataset and self._probed_dialog is not dialog:
                probe(*dataset.location, read_attributes, dict(dataset.options))
                self._probed_dialog = dialog
            view = state.base.apply(request.create_recipe(resolved_cut)) if cut.regions else request.view
            return request, cut, view.on(context.device).export(form.output, dry_run=True, **request.options)

        def on_result(validation: tuple[ExportRequest, Cut, ExportReport]) -> None:
            """Show the valid export's summary. Start it if `start_if_valid`, and otherwise estimate its size."""
            request, cut, report = validation
            dialog.show_status(describe_export(request, form, report, has_labels=self._has_labels), is_valid=True)
            if start_if_valid and dataset:
                dialog.accept()
                self._document.edit_cut(lambda _: cut)
                # Each named region has its own filter result, so the displayed list of frames does not apply.
                recipe = state.base.recipe + request.create_recipe(cut) if cut.regions else request.view.recipe
                self._start_export(partial(export_dataset, dataset, request, recipe, form), form)
            else:
                self._request_size_estimate(dialog, request, form)

        def on_error(error: SlabcutError) -> None:
            """Show `error` in the dialog, with a button to reorder the axes or use fill values if that helps."""
            self._show_error(dialog, form, error)
            if suggested_order:
                self._quick_fix = partial(self._document.edit_cut, lambda cut: cut.with_order(suggested_order))
                dialog.show_quick_fix(f"Reorder to {suggested_order}")

        def on_partial(constraints: tuple[dict[OutputFormat, str | None], bool, str | None]) -> None:
            """Apply `constraints`: why each format is unsupported, whether values must be chosen, and a valid order."""
            nonlocal suggested_order
            dialog.update_options(constraints[0], must_choose_values=constraints[1])
            # Extra steps run after the transpose, and may reorder the axes again.
            suggested_order = "" if state.cut.extra_steps else constraints[2] or ""

        self._queues.scans.cancel("estimate export")
        self._queues.files.submit("validate export", run_dry_run, on_result, on_error, on_partial)

    def _validate_whole_file(
        self, dialog: ExportDialog, state: CutState, form: ExportForm, start_if_valid: bool
    ) -> None:
        """Plan `form` for the cut in `state` in the background, and show that in `dialog`, as `_validate_form` does."""
        dataset, resolution = self._document.dataset, self._document.resolution
        assert dataset is not None

        def run_dry_run(
            context: ExecutionContext, send_partial: Callable[[Any], None]
        ) -> tuple[FileExportRequest, tuple[str, str]]:
            """Return the request with its summary and size, and send the plan as a partial result."""
            cut = build_cut(state, form)
            recipe = state.base.recipe + build_recipe(replace(resolve_filter(cut, resolution), regions=None), form)
            request = FileExportRequest(
                dataset, recipe, form, cut.regions and state.base.recipe + build_recipe(cut, form)
            )
            return request, request.validate(self._planner, context, send_partial)

        def on_result(validation: tuple[FileExportRequest, tuple[str, str]]) -> None:
            """Show the summary in `validation`, and start its request if `start_if_valid`."""
            request, (summary, size_text) = validation
            dialog.show_status(summary, is_valid=True)
            dialog.estimate_label.setText(size_text)
            if start_if_valid:
                dialog.accept()
                self._document.edit_cut(lambda _: build_cut(state, form))
                self._start_export(request.run, form)

        def on_error(error: SlabcutError) -> None:
            """Show `error` in the dialog, with a button to undo a transposition, which a whole file cannot follow."""
            self._show_error(dialog, form, error)
            if any(step.op == "transpose" for step in state.cut.recipe.steps) and state.cut.axis_order:
                self._quick_fix = partial(self._document.edit_cut, lambda cut: replace(cut, axis_order=()))
                dialog.show_quick_fix("Keep the source's axis order")

        dialog.update_options(dict.fromkeys(FORMATS), must_choose_values=False)
        dialog.estimate_label.setText("Planning…")
        self._queues.scans.cancel("estimate export")
        self._queues.files.submit("validate export", run_dry_run, on_result, on_error, dialog.show_plan)

    def _show_error(self, dialog: ExportDialog, form: ExportForm, error: SlabcutError) -> None:
        """Show in `dialog` the `error` that makes `form` invalid, with a button to use fill values if that helps."""
        output_exists = isinstance(error, OutputExistsError)
        text = f"{escape_text(form.output)} exists already." if output_exists else describe_error(error)
        state = self._document.state
        if form.format in (OME_TIFF, OME_ZARR) and state and not state.cut.layout and state.base.ndim > 2:
            text += " Cancel, and type the letters down the Axis column."
        dialog.show_status(text, is_valid=False, output_exists=output_exists)
        if isinstance(error, MissingDataError):
            self._quick_fix = self.allow_missing_requested.emit
            dialog.show_quick_fix("Use fill values")

    def _request_size_estimate(self, dialog: ExportDialog, request: ExportRequest, form: ExportForm) -> None:
        """Show the estimated output size of `request`. That decodes data, so it runs separately from validation."""
        scope = " for the selected region" * bool(self._document.state and self._document.state.cut.regions)
        self._queues.scans.submit(
            "estimate export",
            lambda context, _: estimate_output_bytes(
                request.view.expression, form.output, ExportOptions.from_arguments(**request.options), context
            ),
            lambda size_bytes: dialog.estimate_label.setText(f"Estimated size: {format_bytes(size_bytes)}{scope}"),
            lambda error: dialog.estimate_label.setText(
                "The size cannot be estimated: a part of the data cannot be read."
            ),
        )

    def _start_export(self, export: _ExportFunction, form: ExportForm) -> None:
        """Queue `export`, which writes the output in `form`, and show its outcome in the banner."""
        output_spec = parse_output_spec(form.output)
        queued_job = QueuedJob(escape_text(output_spec.path.name))
        if dataset := self._document.dataset:
            self.output_directories[dataset.file.parent] = output_spec.path.parent

        def run_export(context: ExecutionContext, send_partial: Callable[[Any], None]) -> Any:
            """Run the export, pass its progress to `send_partial`, and return the report."""
            start_time, throttle = time.monotonic(), Throttle()

            def on_progress(completed: int, total: int) -> None:
                """Send the progress text and fraction for `completed` of `total` bytes, if an update is due."""
                if throttle.try_acquire():
                    text = format_progress(completed, total, time.monotonic() - start_time)
                    send_partial((text, completed / max(1, total)))

            report = export(context.device, on_progress, context.cancel)
            context.decoders.update(report.decoders)
            return report

        def on_result(report: ExportReport) -> None:
            """Finish the job, and show `report` in the banner with a button that opens the output."""
            message = "\n".join([f"Exported {describe_outputs(report)}", *report.messages])
            self.job_queue.finish_job(queued_job, message, self._create_open_action(output_spec, report))

        def on_error(error: SlabcutError) -> None:
            """Finish the job as failed, and show in the banner why the output was not written."""
            reason = describe_error(error)
            self.job_queue.finish_job(queued_job, f"{queued_job.name} was not written. {reason}", is_failure=True)

        self.job_queue.add_job(
            queued_job, run_export, on_result, on_error, lambda update: self.job_queue.show_progress(*update)
        )

    def _create_open_action(self, output_spec: OutputSpec, report: ExportReport) -> BannerAction:
        """Return the banner button for a finished export.

        PNG or MP4 opens in the desktop's viewer, and CSV in its directory. Any other format opens in this window.
        """
        if isinstance(report, RegionsReport):
            outputs = [item.output for item in report.regions.values()]
            if output_spec.format.is_rendered or output_spec.format is CSV or len(outputs) > _MAX_OPENED_OUTPUTS:
                return "Show directory", partial(open_with_desktop, Path(outputs[0].partition("::")[0]).parent)
            return "Open them", lambda: list(map(self.open_requested.emit, outputs))
        if output_spec.format.is_rendered:
            return "Open it", partial(open_with_desktop, report.output)
        if output_spec.format is CSV:
            return "Show directory", partial(open_with_desktop, output_spec.path.parent)
        return "Open it", partial(self.open_requested.emit, str(output_spec))


def open_with_desktop(path: str | Path) -> None:
    """Open the file or directory `path` with the desktop's default application."""
    QDesktopServices.openUrl(QUrl.fromLocalFile(str(path)))


def browse_for_output(dialog: ExportDialog) -> None:
    """Ask for an output path in a file dialog, and enter it in `dialog`, with the format's suffix if it has none."""
    # The export dialog's checkbox confirms overwriting, since only the engine knows what a file contains.
    dialog_options, format = QFileDialog.Option.DontConfirmOverwrite, dialog.form.format
    file_filter = f"{format.name} ({' '.join(f'*{suffix}' for suffix in format.suffixes)});;All files (*)"
    path, _ = QFileDialog.getSaveFileName(
        dialog, "Export to", dialog.output_edit.text(), file_filter, options=dialog_options
    )
    if path:
        dialog.output_edit.setText(path if Path(path).suffix else path + format.suffixes[0])


def _join_stems(first: str, last: str) -> str:
    """Return a name for the files from `first` to `last`, such as "day_200101-200112", with common words once."""
    prefixes = (last[: separator.end()] for separator in re.finditer(r"[\W_]", last))
    common_words = max(filter(first.startswith, prefixes), key=len, default="")
    return f"{first}-{last.removeprefix(common_words)}"


def _is_writable(directory: Path) -> bool:
    """Return True if `directory` is writable. Its mode bits are checked too, since `os.access` always allows root."""
    return os.access(directory, os.W_OK) and bool(directory.stat().st_mode & 0o222)
