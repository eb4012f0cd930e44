"""The dialog that collects the output path and options of an export, and displays their validation result."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from PySide6.QtCore import QSize, Signal
from PySide6.QtGui import QStandardItemModel
from PySide6.QtWidgets import QCheckBox, QDialog, QFormLayout, QLayout, QLineEdit, QWidget

from slabcut.engine import UsageError
from slabcut.engine.formats.base import COLOR_BAR, SCALE_BAR, TIME
from slabcut.engine.formats.output_spec import CSV, FORMATS, HDF5, MP4, NEXUS, PACKED, OutputFormat, parse_output_spec
from slabcut.engine.formatting import truncate_text
from slabcut.engine.indexing.text_input import parse_numbers, parse_shape
from slabcut.engine.wholefile.options import FileOptions
from slabcut.widgets.controls import (
    STRETCH,
    ValueComboBox,
    create_button,
    create_column,
    create_label,
    create_row,
    escape_tooltip,
    set_style_property,
)
from slabcut.widgets.dialogs.plan_panel import PlanDescription, PlanPanel
from slabcut.widgets.dialogs.pyramid_controls import PyramidControls

_PHYSICAL_OPTION = {"physical, with NaN for missing": "physical"}
_VALUE_OPTIONS_WITH_SCALING = {"stored, with their scaling": None} | _PHYSICAL_OPTION
_VALUE_OPTIONS_WITHOUT_SCALING = {"choose…": None, "stored, without their scaling": "stored"} | _PHYSICAL_OPTION


_MAX_WIDGET_SIZE = QSize(2**24 - 1, 2**24 - 1)  # Qt's default


class ScopeDefaults(NamedTuple):
    """The initial choice between one dataset and its whole file, and what the dialog needs to offer the latter."""

    is_whole_file: bool = False
    options: FileOptions = FileOptions()
    suffix: str = HDF5.suffixes[0]
    """The suffix that suits the whole file."""
    has_demos: bool = False


class ExportForm(NamedTuple):
    """A snapshot of the export dialog's fields. `expect`, `chunks` and `fps` are unparsed text."""

    output: str
    format: OutputFormat
    expect: str
    values: str | None
    compression: str | None
    chunks: str
    fps: str
    overwrite: bool
    verify: bool
    annotate: tuple[str, ...] = ()
    header: bool = False
    file_options: FileOptions | None = None
    """The choices for the whole file, or None if one dataset is exported."""
    pyramid_options: tuple[tuple[str, str], ...] = ()

    def to_options(self) -> dict[str, Any]:
        """Return the writer keyword arguments for `View.export`. Raise if `fps` or `chunks` cannot be parsed."""
        if len(fps := parse_numbers(self.fps)) > 1:
            raise UsageError(f"Frame rate must be a single number; got {truncate_text(self.fps)!r}.")
        return {
            "compression": self.compression,
            "chunks": tuple(parse_shape(self.chunks)) or None,
            **dict(self.pyramid_options),
            "packed": "lz4" if self.format is PACKED else None,
            "fps": fps[0] if fps else None,
            "annotate": self.annotate,
            **({"header": True} if self.header else {}),
            "overwrite": self.overwrite,
            "verify": self.verify,
        }


class ExportDialog(QDialog):
    """The export form. It emits `changed` when a field that needs validation is edited.

    `output` and `expect` are the initial texts of their fields. `is_scaled` adds a choice of stored or physical values.
    """

    changed = Signal()

    def __init__(self, parent: QWidget, output: str, expect: str, scope: ScopeDefaults, *, is_scaled: bool) -> None:
        """Create the form, with `output` and `expect` as the initial texts of the File and Expect fields.

        `scope` says whether the whole file is preselected. `is_scaled` adds a choice of stored or physical values.
        """
        super().__init__(parent)
        self.setWindowTitle("Export")
        self._is_scaled, self._file_suffix = is_scaled, scope.suffix
        self.prefers_whole_file = scope.is_whole_file
        """True if the whole file is exported whenever the output can hold it."""
        self.scope = ValueComboBox(
            "For the whole file, every dataset that shares a cut axis follows the cut, and the rest is copied",
            {"this dataset": False, "whole file": True},
        )
        self.plan_panel = PlanPanel(scope.options, has_demos=scope.has_demos)
        self._is_plan_displayed: bool | None = None
        self.output_edit = QLineEdit(output)
        self.output_edit.setToolTip("OUT.h5::/path or OUT.zarr::/path adds a dataset to an existing file")
        self.output_edit.setMinimumWidth(self.fontMetrics().horizontalAdvance("0" * 56))
        self.browse_button = create_button("Browse…")
        formats_by_name = {format.name: format for format in FORMATS}
        self.format = ValueComboBox("Hover over a disabled format to see why it is unsupported", formats_by_name)
        self.values = ValueComboBox(
            "Physical values are scaled by the file's attributes, with NaN where missing", _VALUE_OPTIONS_WITH_SCALING
        )
        self.compression = ValueComboBox("The codec. All are lossless.")
        self.chunks = QLineEdit(placeholderText="the source's, clipped to the result")
        self.pyramid = PyramidControls(self)
        self.fps = QLineEdit(placeholderText="25 frames per second")
        labels = {TIME: "Time stamp", COLOR_BAR: "Color bar", SCALE_BAR: "Scale bar"}
        self.annotation_checkboxes = {name: QCheckBox(label) for name, label in labels.items()}
        self.annotate = QWidget(toolTip="These are drawn in a strip below the image")
        self.annotate.setLayout(create_row(*self.annotation_checkboxes.values(), STRETCH, spacing=14))
        self.header = QCheckBox("Column names, and the coordinates of the rows")
        self.expect = QLineEdit(expect, placeholderText="optional, such as ?,224,224,3:uint8")
        self.expect.setToolTip(
            "Reject any other shape or type. ? matches any extent; axes of length 1 are dropped to fit."
        )
        self.verify = QCheckBox("Read the output back and compare")
        self.overwrite_checkbox = QCheckBox("Replace the existing output")
        self.overwrite_checkbox.hide()
        self.quick_fix_button = create_button("")
        self.quick_fix_button.hide()
        self.status_label, self.estimate_label = create_label(wrap=True), create_label(role="muted")
        self.status_label.setMinimumHeight(3 * self.fontMetrics().lineSpacing())
        self.confirm_button, self.cancel_button = create_button("Export", "primary"), create_button("Cancel")
        self.confirm_button.setDefault(True)

        self._form_layout = QFormLayout()
        self._form_layout.addRow("Export", self.scope)
        self._form_layout.addRow("File", create_row(self.output_edit, self.browse_button))
        for name in ("format", "values", "compression", "chunks", "fps", "annotate", "header", "expect", "verify"):
            self._form_layout.addRow("Frame rate" if name == "fps" else name.title(), getattr(self, name))
        self.pyramid.add_rows(self._form_layout, self.chunks)
        self._form_layout.insertRow(self._form_layout.rowCount() - 1, "JPEG rows", self.plan_panel.jpeg_controls)
        self._button_layout = create_row(
            self.overwrite_checkbox, self.quick_fix_button, STRETCH, self.cancel_button, self.confirm_button
        )
        self._main_layout = create_column(
            self._form_layout, self.status_label, self.estimate_label, self._button_layout, margin=14, spacing=10
        )
        self._main_layout.insertWidget(1, self.plan_panel, 1)
        self.setLayout(self._main_layout)

        self.output_edit.textChanged.connect(self._on_output_changed)
        self.format.value_selected.connect(self._on_format_selected)
        self.scope.value_selected.connect(self._on_scope_selected)
        self.plan_panel.changed.connect(self.changed)
        signals = [field.textChanged for field in (self.chunks, self.fps, self.expect)]
        signals += [self.values.value_selected, self.compression.value_selected, self.overwrite_checkbox.toggled]
        signals += [checkbox.toggled for checkbox in (*self.annotation_checkboxes.values(), self.header)]
        for signal in (*signals, self.pyramid.changed):
            signal.connect(lambda: self.changed.emit())
        self.cancel_button.clicked.connect(self.reject)
        self._on_output_changed()
        self.output_edit.setFocus()
        self.output_edit.selectAll()

    @property
    def form(self) -> ExportForm:
        """The current field values, omitting those that do not apply to the selected format."""
        format: OutputFormat = self.format.value
        return ExportForm(
            self.output_edit.text().strip(),
            format,
            self.expect.text(),
            None if format.is_rendered else self.values.value,
            self.compression.value,
            self.chunks.text() if format.supports_chunks else "",
            self.fps.text() if format is MP4 else "",
            self.overwrite_checkbox.isChecked(),
            self.verify.isChecked(),
            tuple(name for name, box in self.annotation_checkboxes.items() if box.isChecked() and format.is_rendered),
            self.header.isChecked() and format is CSV,
            self.plan_panel.options if self.scope.value else None,
            self.pyramid.get_options(format),
        )

    def update_options(
        self, unsupported_reasons: Mapping[OutputFormat, str | None], *, must_choose_values: bool
    ) -> None:
        """Disable each format that has a reason in `unsupported_reasons`, and use that reason as its tooltip.

        If `must_choose_values` is True, the output cannot store the scaling, so Values has no default.
        """
        model = self.format.model()
        assert isinstance(model, QStandardItemModel)
        for index, format in enumerate(FORMATS):
            model.item(index).setEnabled(unsupported_reasons[format] is None)
            model.item(index).setToolTip(escape_tooltip(unsupported_reasons[format] or ""))
        _replace_options(
            self.values, _VALUE_OPTIONS_WITHOUT_SCALING if must_choose_values else _VALUE_OPTIONS_WITH_SCALING
        )

    def show_status(self, text: str, *, is_valid: bool, output_exists: bool = False) -> None:
        """Display the validation result `text`, and enable Export if `is_valid`.

        `output_exists` reveals the overwrite check box. Invalid `text` is styled as an error. This also hides the quick
        fix button and resets the size estimate.
        """
        self.status_label.setText(text)
        self.quick_fix_button.hide()
        set_style_property(self.status_label, "role", "" if is_valid else "error")
        self.estimate_label.setText("Estimating the size…" if is_valid else "")
        self.confirm_button.setEnabled(is_valid)
        self.overwrite_checkbox.setVisible(output_exists or self.overwrite_checkbox.isChecked())

    def show_plan(self, plan: PlanDescription) -> None:
        """Display `plan`, and the JPEG quality if its cut decodes JPEG rows."""
        self.plan_panel.show_plan(plan)
        self._form_layout.setRowVisible(self.plan_panel.jpeg_controls, plan.decodes_jpeg)

    def show_quick_fix(self, text: str) -> None:
        """Display a button labeled `text` that fixes the current error. The next `show_status` hides it."""
        self.quick_fix_button.setText(text)
        self.quick_fix_button.show()

    def _on_output_changed(self) -> None:
        """Select the format that the output's suffix implies, display only its options, and emit `changed`.

        The overwrite check box is cleared, since it applied to the previous path.
        """
        self.overwrite_checkbox.setChecked(False)  # the confirmation applied to the previous path
        try:
            path_format = parse_output_spec(self.output_edit.text().strip()).format
        except UsageError:
            path_format = self.format.value
        if not (path_format is HDF5 and self.format.value is PACKED):
            self.format.show_value(path_format)
        format: OutputFormat = self.format.value
        is_whole_file = self.prefers_whole_file and self._can_hold_whole_file()
        if is_whole_file != self._is_plan_displayed:
            self._is_plan_displayed = is_whole_file
            self._form_layout.setRowVisible(self.plan_panel.jpeg_controls, False)
            self._show_plan_panel(is_whole_file)
        self.scope.show_value(is_whole_file)
        default_option = {format.default_compression: None}
        other_options = {name: name for name in format.compressions if name not in default_option}
        _replace_options(self.compression, default_option | other_options)
        for control, is_applicable in (
            (self.values, self._is_scaled and not format.is_rendered),
            (self.compression, bool(format.compressions)),
            (self.chunks, format.supports_chunks),
            (self.fps, format is MP4),
            (self.annotate, format.is_rendered),
            (self.header, format is CSV),
            (self.expect, not is_whole_file or bool(self.expect.text())),
        ):
            self._form_layout.setRowVisible(control, is_applicable)
        self.pyramid.show_format(format)
        self.changed.emit()

    def _can_hold_whole_file(self) -> bool:
        """Return True if the output names no dataset, and has a format for this file. Only NeXus becomes NeXus."""
        format: OutputFormat = self.format.value
        is_foreign = format is NEXUS and self._file_suffix not in NEXUS.suffixes
        return bool(format.container_writer_path) and not is_foreign and "::" not in self.output_edit.text()

    def _show_plan_panel(self, is_visible: bool) -> None:
        """Show the plan in a large, resizable dialog if `is_visible`, and otherwise fit the dialog to the form."""
        self.plan_panel.setVisible(is_visible)
        constraint = QLayout.SizeConstraint
        self._main_layout.setSizeConstraint(constraint.SetMinimumSize if is_visible else constraint.SetFixedSize)
        if is_visible:
            self.setMaximumSize(_MAX_WIDGET_SIZE)
            self._resize_on_screen(146, 48)

    def _resize_on_screen(self, digit_count: int, line_count: int) -> None:
        """Resize the dialog to `digit_count` by `line_count` characters, as far as it stays within the screen."""
        metrics, screen = self.fontMetrics(), self.screen().availableGeometry().adjusted(10, 40, -10, -10)
        size = QSize(metrics.horizontalAdvance("0" * digit_count), line_count * metrics.lineSpacing())
        self.resize(size := size.boundedTo(screen.size()))
        if self.isVisible():
            left, top = screen.right() - size.width(), screen.bottom() - size.height()
            self.setGeometry(min(self.geometry().x(), left), min(self.geometry().y(), top), size.width(), size.height())

    def _on_scope_selected(self, is_whole_file: bool) -> None:
        """Adopt the scope `is_whole_file`. For the whole file, give the output a suffix that can hold it."""
        self.prefers_whole_file = is_whole_file
        if is_whole_file and not self._can_hold_whole_file():
            text = self.output_edit.text().strip()
            with contextlib.suppress(UsageError):
                output_spec = parse_output_spec(text)
                text = str(output_spec.path)[: -len(output_spec.suffix)]
            self.format.show_value(HDF5)
            self.output_edit.setText(text.partition("::")[0] + self._file_suffix)
        self._on_output_changed()

    def _on_format_selected(self, selected_format: OutputFormat) -> None:
        """Give the output path a suffix of `selected_format`, keeping its dataset path if the format has one."""
        text = self.output_edit.text().strip()
        try:
            output_spec = parse_output_spec(text)
        except UsageError:
            self.output_edit.setText(text + selected_format.suffixes[0])
        else:
            suffixes = selected_format.suffixes
            suffix = output_spec.suffix if output_spec.suffix in suffixes else suffixes[0]
            if output_spec.dataset_path and selected_format.supports_dataset_paths:
                suffix += f"::{output_spec.dataset_path}"
            self.output_edit.setText(str(output_spec.path)[: -len(output_spec.suffix)] + suffix)
        self._on_output_changed()


def _replace_options(combo_box: ValueComboBox, options: Mapping[str, Any]) -> None:
    """Set the `options` of `combo_box`, keeping the selected value if it is still an option, else selecting None."""
    selected_value = combo_box.value
    combo_box.set_options(options)
    combo_box.show_value(selected_value if selected_value in options.values() else None)
