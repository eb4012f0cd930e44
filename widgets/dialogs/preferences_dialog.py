"""The dialog that edits the preferences."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QDialog, QFormLayout, QSpinBox, QWidget

from slabcut.widgets.controls import STRETCH, ValueComboBox, create_button, create_column, create_label, create_row


class PreferencesDialog(QDialog):
    """Controls for the theme, device, cache size and thread count. Each change applies at once."""

    changed = Signal(str, object)
    """Arguments: the name of a preference, and its new value."""
    defaults_requested = Signal()

    def __init__(
        self,
        parent: QWidget,
        themes: Mapping[str, str],
        devices: Mapping[str, str],
        cache_sizes: range,
        core_count: int,
    ) -> None:
        """Offer `themes` and `devices` (label to value), `cache_sizes` in MiB, and up to `core_count` threads."""
        super().__init__(parent)
        self.setWindowTitle("Preferences")
        self.theme, self.device = ValueComboBox("Theme", themes), ValueComboBox("The device that decodes", devices)
        self.cache_size = QSpinBox(minimum=cache_sizes[0], maximum=cache_sizes[-1], singleStep=256, suffix=" MiB")
        self.thread_count = QSpinBox(maximum=core_count)
        self.thread_count.setSpecialValueText(f"one for each core ({core_count})")
        self.defaults_button, close_button = create_button("Restore defaults"), create_button("Close", "primary")
        form = QFormLayout()
        form.setVerticalSpacing(10)
        for label, control, description in (
            ("Theme", self.theme, "System follows the desktop's color scheme."),
            ("Device", self.device, "Automatic uses a GPU for the reads that it speeds up."),
            ("Cache size", self.cache_size, "The decoded chunks that are kept for viewing."),
            ("Threads", self.thread_count, "For viewing, scans and exports."),
        ):
            control.setAccessibleName(label)
            form.addRow(label, create_column(control, create_label(description, "muted"), spacing=2))
        buttons = create_row(self.defaults_button, STRETCH, close_button)
        self.setLayout(create_column(form, STRETCH, buttons, margin=16, spacing=12))

        self.theme.value_selected.connect(partial(self.changed.emit, "theme"))
        self.device.value_selected.connect(partial(self.changed.emit, "device"))
        for name, spin_box in (("cache_mebibytes", self.cache_size), ("thread_count", self.thread_count)):
            spin_box.setKeyboardTracking(False)
            spin_box.valueChanged.connect(partial(self.changed.emit, name))
        self.defaults_button.clicked.connect(self.defaults_requested)
        close_button.clicked.connect(self.accept)

    def show_values(self, values: Mapping[str, Any]) -> None:
        """Display the preferences in `values`, by name."""
        self.theme.show_value(values["theme"])
        self.device.show_value(values["device"])
        self.cache_size.setValue(values["cache_mebibytes"])
        self.thread_count.setValue(values["thread_count"])
