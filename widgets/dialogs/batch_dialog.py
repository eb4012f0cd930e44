"""The dialog that configures a batch export and displays its validation results and progress."""

import itertools

from PySide6.QtWidgets import QCheckBox, QLayout, QLineEdit, QTabWidget, QWidget

from slabcut.widgets.controls import ValueComboBox, create_button, create_row
from slabcut.widgets.dialogs.batch_table import BatchTable
from slabcut.widgets.dialogs.export_dialog import ExportDialog, ScopeDefaults


class BatchDialog(ExportDialog):
    """An `ExportDialog` with a source pattern, an output mode and a table with one row per source."""

    def __init__(self, parent: QWidget, expect: str, scope: ScopeDefaults, *, is_scaled: bool) -> None:
        """Create the export form with the source controls and the table.

        `expect` is the Expect field's text. `scope` says whether whole files are preselected. `is_scaled` adds a choice
        of stored or physical values.
        """
        self._tabs: QTabWidget | None = None
        super().__init__(parent, "", expect, scope, is_scaled=is_scaled)
        self.setWindowTitle("Export many")
        self.sources_edit = QLineEdit()
        self.sources_edit.setToolTip("A pattern such as run_*.h5, or run_*.h5::/data/demo_*/cam for other datasets")
        self.choose_button = create_button("Choose files…")
        self.output_mode = ValueComboBox(
            "A stack needs the same shape and type from every source",
            {"one output for each source": False, "one stack, with a new first axis N": True},
        )
        self.output_edit.setToolTip(
            "{stem} is a source's file name without its suffix, {dataset} its path in the file, "
            "{folder} its directory. OUT.h5::/{stem} writes all outputs to one file."
        )
        self.table = BatchTable()
        self.skip_checkbox = QCheckBox("Skip finished outputs")
        self.stop_button = create_button("Stop")
        self.overwrite_checkbox.setText("Replace existing outputs")

        self._form_layout.insertRow(0, "Sources", create_row(self.sources_edit, self.choose_button))
        self._form_layout.insertRow(1, "Write", self.output_mode)
        self._button_layout.insertWidget(0, self.skip_checkbox)
        # Stop must not replace Export in the same position, or a double click would stop the batch.
        self._button_layout.insertWidget(self._button_layout.indexOf(self.cancel_button), self.stop_button)
        self._tabs = QTabWidget(tabBarAutoHide=True, documentMode=True)
        self._tabs.addTab(self.table, "Sources")
        self._main_layout.removeWidget(self.plan_panel)
        self._main_layout.insertWidget(1, self._tabs, 1)
        self._show_plan_panel(self.scope.value)
        self._main_layout.setSizeConstraint(QLayout.SizeConstraint.SetDefaultConstraint)
        self.status_label.setMinimumHeight(0)
        for widget in (self.estimate_label, self.skip_checkbox, self.stop_button):
            widget.hide()
        self._resize_on_screen(130, 48)
        tab_order = [self.sources_edit, self.choose_button, self.output_mode, self.scope, self.output_edit]
        tab_order += [self.browse_button, self.format, self.values, self.compression, self.chunks]
        tab_order += [*self.pyramid.tab_order, self.fps]
        tab_order += [*self.annotation_checkboxes.values(), self.header, self.expect, self.verify]
        for pair in itertools.pairwise(tab_order):
            self.setTabOrder(*pair)

        for signal in (self.sources_edit.textChanged, self.skip_checkbox.toggled):
            signal.connect(lambda: self.changed.emit())

    def _show_plan_panel(self, is_visible: bool) -> None:
        """Offer the plan in a second tab if `is_visible`, and the choice of a stack otherwise."""
        if self._tabs is None:  # the base class is being constructed
            return
        self._form_layout.setRowVisible(self.output_mode, not is_visible)
        if is_visible:
            self._tabs.addTab(self.plan_panel, "Plan for the open file")
        else:
            self._tabs.removeTab(self._tabs.indexOf(self.plan_panel))
            self.plan_panel.hide()

    def select_plan_tab(self) -> None:
        """Bring the plan to the front."""
        if self._tabs:
            self._tabs.setCurrentWidget(self.plan_panel)

    def show_validation(
        self, text: str, *, is_error: bool, confirm_text: str = "", output_exists: bool = False
    ) -> None:
        """Display the validation result `text`.

        `confirm_text` labels the confirm button, which is disabled if it is empty. `output_exists` reveals the skip and
        overwrite check boxes. `is_error` styles `text` as an error.
        """
        self.show_status(text, is_valid=not is_error, output_exists=output_exists)
        self.skip_checkbox.setVisible(output_exists or self.skip_checkbox.isChecked())
        self.confirm_button.setText(confirm_text or "Export")
        self.confirm_button.setEnabled(bool(confirm_text))

    def show_run_status(self, text: str, *, is_running: bool, is_error: bool = False) -> None:
        """Hide the form and display the status `text` of the started batch, which continues if the dialog closes.

        `is_running` shows the Stop button, and `is_error` styles `text` as an error.
        """
        self.show_status(text, is_valid=not is_error)
        self._show_plan_panel(False)
        for index in range(self._form_layout.rowCount()):
            self._form_layout.setRowVisible(index, False)
        for widget in (self.confirm_button, self.skip_checkbox, self.overwrite_checkbox):
            widget.hide()
        self.cancel_button.setText("Close")
        self.stop_button.setVisible(is_running)
