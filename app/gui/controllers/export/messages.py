"""The texts with which the export dialog and the banner describe an export."""

from slabcut.app.gui.controllers.export.export_request import ExportRequest, describe_regions
from slabcut.engine import SlabcutError, SourceChangedError
from slabcut.engine.export import ExportReport
from slabcut.engine.formats.base import DEFAULT_DATASET
from slabcut.engine.formats.output_spec import parse_output_spec
from slabcut.engine.formatting import escape_text, format_bytes
from slabcut.widgets.dialogs.export_dialog import ExportForm


def describe_export(request: ExportRequest, form: ExportForm, report: ExportReport, *, has_labels: bool) -> str:
    """Return the dialog's summary of a valid export, from the dry run's `report`. `has_labels`: its file has labels."""
    lines = [f"Result: {request.view.expression.summary}", f"Written as {report.format}"]
    if region_lines := describe_regions(report):
        summary = request.view.expression.summary
        lines = [*region_lines, f"The selected region: {summary}", f"Written as {form.format.name}"]
    if has_labels:
        lines.append("Without the labels, which only an export of the whole file includes")
    if rendering := request.options.get("rendering"):
        lines.append(f"With the window's {rendering.description}")
    if form.format.supports_dataset_paths and parse_output_spec(form.output).dataset_path is None:
        lines.append(f"As the dataset {DEFAULT_DATASET}; end the file's name with ::/NAME for another")
    if report.output != str(parse_output_spec(form.output)):
        lines.append(f"Into the directory {escape_text(report.output)}")
    return "\n".join(lines)


def describe_outputs(report: ExportReport) -> str:
    """Return one line for the finished export `report`, even if it has several regions."""
    if not (lines := describe_regions(report, with_directory=True)):
        return str(report)
    status_text = "written and verified" if report.verified else "written"
    return f"{lines[0]}; {format_bytes(report.stored_bytes or 0)} {status_text} in {report.seconds:.2f} s"


def describe_error(error: SlabcutError) -> str:
    """Return the message of `error`, with the window's remedy if a source has changed."""
    if isinstance(error, SourceChangedError):
        return f"{escape_text(error.file_name)} has changed since it was opened. Reload it (F5) first."
    return str(error)
