"""The section of the display panel that chooses the labels, cameras and curves to display with the dataset."""

from collections.abc import Collection, Hashable, Mapping
from functools import partial

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QComboBox, QFormLayout, QMenu, QSizePolicy, QSlider, QToolButton, QWidget

from slabcut.widgets.controls import ValueComboBox, create_column, create_label

_NO_LABELS = "(none)"


class ChecklistButton(QToolButton):
    """A button that counts the checked items of its menu."""

    item_toggled = Signal(object, bool)
    """Arguments: the value of the item, and whether the user checked it."""

    def __init__(self, tooltip: str) -> None:
        """Create a button with `tooltip` and an empty menu."""
        super().__init__(popupMode=QToolButton.ToolButtonPopupMode.InstantPopup)
        self.setProperty("role", "switch")
        self.setToolTip(tooltip)
        self.setAccessibleName(tooltip)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.item_menu = QMenu(self)
        self.setMenu(self.item_menu)

    def show_items(self, items: Mapping[str, Hashable], checked_values: Collection[Hashable]) -> None:
        """List `items` (text to value), and check those whose value is in `checked_values`."""
        for action in self.item_menu.actions():  # one of them may be emitting its signal
            self.item_menu.removeAction(action)
            action.deleteLater()
        for text, value in items.items():
            action = self.item_menu.addAction(text.replace("&", "&&"))
            action.setCheckable(True)
            action.setChecked(value in checked_values)
            action.toggled.connect(partial(self.item_toggled.emit, value))
        self.setText(f"{sum(value in checked_values for value in items.values())} of {len(items)}")


class LinkPanel(QWidget):
    """A row for each kind of linked dataset that is available. The panel is hidden while there is none."""

    def __init__(self) -> None:
        """Create the hidden panel."""
        super().__init__()
        self.labels = ValueComboBox("The labels that are drawn in color over the image (B)")
        self.labels.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.opacity = QSlider(Qt.Orientation.Horizontal)
        self.opacity.setRange(0, 100)
        self.opacity.setSingleStep(5)
        self.opacity.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.opacity.setToolTip("The opacity of the labels")
        self.opacity.setAccessibleName(self.opacity.toolTip())
        self.cameras = ChecklistButton("The other cameras or datasets that are displayed beside the image")
        self.curves = ChecklistButton("The datasets that are plotted on the timeline")
        self._form = QFormLayout(verticalSpacing=4)
        self._form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        rows = {"Labels": self.labels, "Opacity": self.opacity, "Beside": self.cameras, "Timeline": self.curves}
        for text, widget in rows.items():
            self._form.addRow(create_label(text, "muted"), widget)
        self.setLayout(create_column(create_label("Linked datasets", "heading"), self._form))
        self.hide()

    def show_links(self, options: Mapping[str, Mapping[str, Hashable]], linked_values: Collection[Hashable]) -> None:
        """Offer `options` (text to value) for "labels", "camera" and "curves", and select `linked_values`."""
        current_labels = next((value for value in options["labels"].values() if value in linked_values), None)
        self.labels.set_options({_NO_LABELS: None, **options["labels"]})
        self.labels.show_value(current_labels)
        self.labels.view().setMinimumWidth(self.labels.view().sizeHintForColumn(0) + 24)
        self._form.setRowVisible(self.labels, bool(options["labels"]))
        self._form.setRowVisible(self.opacity, current_labels is not None)
        for button, kind in ((self.cameras, "camera"), (self.curves, "curves")):
            button.show_items(options[kind], linked_values)
            self._form.setRowVisible(button, bool(options[kind]))
        self.setVisible(any(options.values()))
