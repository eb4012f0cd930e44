"""The panel that plots a statistic of the region, or a per-frame dataset, along the frame axis."""

from functools import cached_property, partial
from typing import TYPE_CHECKING

from PySide6.QtCore import QSize, Qt
from PySide6.QtWidgets import QComboBox, QSizePolicy, QToolButton, QWidget

from slabcut.widgets.controls import ElidedLabel, ValueComboBox, create_column, create_row, create_tool_button

if TYPE_CHECKING:
    from slabcut.widgets.viewer.profile_plot import ProfilePlot

_MAX_SUBJECT_LENGTH = 18
_THRESHOLD_OPERATORS = {"keep all": "", "keep above": ">", "keep below": "<"}


class ProfilePanel(QWidget):
    """The profile's plot, below a header with its subject, its caption and the tools that keep frames."""

    def __init__(self) -> None:
        """Create the hidden panel and its header. The plot is created on first access."""
        super().__init__()
        self.subject = ValueComboBox("A statistic of the region, or a dataset with one value per frame")
        self.subject.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.title = ElidedLabel("heading")
        self.caption = ElidedLabel()
        self.caption.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.threshold_operator = ValueComboBox("Keep the frames on one side of a threshold", _THRESHOLD_OPERATORS)
        self.include_button = create_tool_button(
            "Click or drag on the plot to include frames (or hold Shift)", text="Include"
        )
        self.exclude_button = create_tool_button(
            "Click or drag on the plot to exclude frames (or hold Ctrl)", text="Exclude"
        )
        self.previous_button = create_tool_button("Go to the previous kept frame (Shift+N)", icon_name="previous")
        self.next_button = create_tool_button("Go to the next kept frame (N)", icon_name="expand")
        self.save_button = create_tool_button("Save the curve as CSV", text="CSV…")
        buttons = (self.include_button, self.exclude_button, self.previous_button, self.next_button, self.save_button)
        for button in buttons:
            button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        for button in (self.include_button, self.exclude_button):
            button.setCheckable(True)
            button.clicked.connect(partial(self._select_brush, button))

        header, header_layout = QWidget(), create_row(self.subject, self.title, self.caption, self.threshold_operator)
        header_layout.addLayout(create_row(*buttons, spacing=2))
        header_layout.setStretchFactor(self.caption, 1)
        header.setProperty("role", "compact")
        header.setLayout(header_layout)
        self._main_layout = create_column(header, spacing=2)
        self.setLayout(self._main_layout)
        self.hide()

    def sizeHint(self) -> QSize:
        """Return the height of the header and six lines of plot."""
        return QSize(super().sizeHint().width(), 7 * self.fontMetrics().height() + 12)

    def minimumSizeHint(self) -> QSize:
        """Return the height of the header and a plot that is still legible."""
        return QSize(super().minimumSizeHint().width(), 6 * self.fontMetrics().height())

    @cached_property
    def plot(self) -> "ProfilePlot":
        """The profile's plot. It is created on first access, because importing pyqtgraph is slow."""
        from slabcut.widgets.viewer.profile_plot import ProfilePlot

        plot = ProfilePlot()
        plot.view.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self._main_layout.addWidget(plot, 1)
        return plot

    def show_subjects(self, subjects: dict[str, str], current_subject: str) -> None:
        """Offer `subjects` (label to subject) in a list that is wide enough for them, and select `current_subject`."""
        self.subject.set_options(subjects)
        self.subject.show_value(current_subject)
        self.subject.setMinimumContentsLength(min(len(self.subject.currentText()) + 1, _MAX_SUBJECT_LENGTH))
        self.subject.view().setMinimumWidth(self.subject.view().sizeHintForColumn(0) + 24)

    def _select_brush(self, button: QToolButton) -> None:
        """Set the plot's brush from the clicked `button`, and release the other brush button."""
        is_included = button is self.include_button
        (self.exclude_button if is_included else self.include_button).setChecked(False)
        self.plot.brush_mode = is_included if button.isChecked() else None
