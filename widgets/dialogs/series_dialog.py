"""The dialog that asks along which axis several files are joined."""

from collections.abc import Mapping, Sequence

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QCheckBox, QDialog, QFormLayout, QListWidget, QWidget

from slabcut.widgets.controls import (
    STRETCH,
    ValueComboBox,
    create_button,
    create_column,
    create_label,
    create_row,
    set_style_property,
)


class SeriesDialog(QDialog):
    """The form for a series of files. It emits `changed` when a field is edited."""

    changed = Signal()

    def __init__(self, parent: QWidget, file_names: Sequence[str]) -> None:
        """Create the form, owned by `parent`, for the files with the escaped `file_names`."""
        super().__init__(parent)
        self.setWindowTitle("Open as a series")
        self.file_list = QListWidget()
        self.file_list.setSelectionMode(QListWidget.SelectionMode.NoSelection)
        self.show_files(file_names)
        self.file_list.setMinimumWidth(self.fontMetrics().horizontalAdvance("0" * 56))
        self.axis = ValueComboBox("The files are put in the order of this axis's coordinates, or else of their names")
        self.physical = QCheckBox("Convert to physical values, for files that are packed differently")
        self.status_label = create_label(wrap=True)
        self.status_label.setMinimumHeight(3 * self.fontMetrics().lineSpacing())
        self.confirm_button, cancel_button = create_button("Join", "primary"), create_button("Cancel")
        self.confirm_button.setDefault(True)

        form = QFormLayout()
        form.addRow("Files", self.file_list)
        form.addRow("Join along", self.axis)
        form.addRow("Values", self.physical)
        button_row = create_row(STRETCH, cancel_button, self.confirm_button)
        self.setLayout(create_column(form, self.status_label, button_row, margin=14, spacing=10))
        for signal in (self.axis.value_selected, self.physical.clicked):
            signal.connect(lambda: self.changed.emit())
        cancel_button.clicked.connect(self.reject)
        self.axis.setFocus()

    def show_files(self, file_names: Sequence[str]) -> None:
        """List the escaped `file_names` in that order."""
        self.file_list.clear()
        self.file_list.addItems(file_names)

    def show_axes(self, axes_by_label: Mapping[str, int], selected_axis: int) -> None:
        """Offer the axes in `axes_by_label`, and select `selected_axis`."""
        self.axis.set_options(axes_by_label)
        self.axis.show_value(selected_axis)

    def show_status(self, text: str, *, is_valid: bool) -> None:
        """Display `text`, as an error unless `is_valid`, which enables Join."""
        self.status_label.setText(text)
        set_style_property(self.status_label, "role", "" if is_valid else "error")
        self.confirm_button.setEnabled(is_valid)
