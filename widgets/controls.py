"""Basic controls and layout helpers. Text from files and users is always displayed as plain text."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from PySide6.QtCore import QEvent, QSize, Qt, Signal
from PySide6.QtGui import QFocusEvent, QKeyEvent, QKeySequence, QMouseEvent, QPainter, QPaintEvent
from PySide6.QtWidgets import (
    QBoxLayout,
    QComboBox,
    QHBoxLayout,
    QLabel,
    QLayout,
    QLineEdit,
    QPushButton,
    QToolButton,
    QVBoxLayout,
    QWidget,
)

from slabcut.widgets.theme import load_icon

_Box = TypeVar("_Box", bound=QBoxLayout)

STRETCH = None
"""The item that adds stretchable space in `create_row` and `create_column`."""
DTYPE_NAMES = (
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "bool"),
)
_WINDOW_SHORTCUT_KEYS = (Qt.Key.Key_E, Qt.Key.Key_K)  # X11 line edits bind Ctrl+E and Ctrl+K


def escape_tooltip(text: str) -> str:
    """Return a tooltip that displays `text` literally. Qt would otherwise interpret HTML tags in it."""
    return f"<p style='white-space:pre-wrap'>{html.escape(text)}</p>" if text else ""


def set_style_property(widget: QWidget, name: str, value: object) -> None:
    """Set the dynamic property `name`, which style sheet selectors match, and restyle `widget` if it changed."""
    if widget.property(name) != value:
        widget.setProperty(name, value)
        widget.style().polish(widget)


def create_label(text: str = "", role: str = "", *, wrap: bool = False) -> QLabel:
    """Create a plain-text label. `role` selects its rule in the style sheet."""
    widget = QLabel(text, textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
    widget.setProperty("role", role)
    return widget


def create_button(text: str, role: str = "", tooltip: str = "") -> QPushButton:
    """Create a push button that a click does not focus. `role` selects its rule in the style sheet."""
    widget = QPushButton(text, autoDefault=False)
    widget.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    widget.setProperty("role", role)
    widget.setToolTip(tooltip)
    return widget


def create_tool_button(tooltip: str, *, text: str = "", icon_name: str = "") -> QToolButton:
    """Create a tool button that displays the icon `icon_name`, or `text` if there is no icon."""
    widget = QToolButton()
    widget.setToolTip(tooltip)
    widget.setAccessibleName(tooltip)
    if icon_name:
        widget.setIcon(load_icon(icon_name))
    else:
        widget.setText(text)
        widget.setProperty("role", "switch")
    return widget


def _populate_layout(layout: _Box, items: Iterable[QWidget | QLayout | None], margin: int, spacing: int) -> _Box:
    """Add `items` (widgets, layouts or `STRETCH`) to `layout`, set its margin and spacing, and return it."""
    layout.setContentsMargins(margin, margin, margin, margin)
    layout.setSpacing(spacing)
    for item in items:
        if item is STRETCH:
            layout.addStretch(1)
        elif isinstance(item, QLayout):
            layout.addLayout(item)
        else:
            layout.addWidget(item)
    return layout


def create_row(*items: QWidget | QLayout | None, margin: int = 0, spacing: int = 6) -> QHBoxLayout:
    """Create a horizontal layout of `items`: widgets, layouts or `STRETCH`."""
    return _populate_layout(QHBoxLayout(), items, margin, spacing)


def create_column(*items: QWidget | QLayout | None, margin: int = 0, spacing: int = 6) -> QVBoxLayout:
    """Create a vertical layout of `items`: widgets, layouts or `STRETCH`."""
    return _populate_layout(QVBoxLayout(), items, margin, spacing)


class ElidedLabel(QLabel):
    """A single-line label that elides its text instead of widening the window. Its tooltip has the full text."""

    def __init__(self, role: str = "muted", elide_mode: Qt.TextElideMode = Qt.TextElideMode.ElideRight) -> None:
        """Create an empty label with the style sheet `role`. `elide_mode` sets where long text is shortened."""
        super().__init__(textFormat=Qt.TextFormat.PlainText)
        self._elide_mode = elide_mode
        self._short_texts: Sequence[str] = ()
        self.setProperty("role", role)

    def setText(self, text: str) -> None:
        """Display `text`, and make the full text the tooltip."""
        self.set_texts(text)

    def set_texts(self, text: str, *short_texts: str) -> None:
        """Display `text`, or else the first of `short_texts` that fits. If none does, the last one is elided."""
        if (text, short_texts) != (self.text(), self._short_texts):
            self._short_texts = short_texts
            super().setText(text)
            self.setToolTip(escape_tooltip(text))
            self.update()

    def get_displayed_text(self) -> str:
        """Return the text that is painted at the current width."""
        metrics, texts = self.fontMetrics(), (self.text(), *self._short_texts)
        fitting_texts = (text for text in texts if metrics.horizontalAdvance(text) <= self.width())
        return next(fitting_texts, None) or metrics.elidedText(texts[-1], self._elide_mode, self.width())

    def minimumSizeHint(self) -> QSize:
        """Return zero width and one line's height, so that long text never widens the window."""
        return QSize(0, self.fontMetrics().height())

    def paintEvent(self, event: QPaintEvent) -> None:
        """Draw the text that fits the label's width."""
        with QPainter(self) as painter:
            painter.drawText(self.rect(), self.alignment(), self.get_displayed_text())


class TextField(QLineEdit):
    """A line edit that emits `committed` with the edited text on Enter or on focus loss.

    Up and Down increment and decrement an integer or percentage. Escape reverts to the model's text.
    """

    committed = Signal(str)

    def __init__(self, tooltip: str, *, digit_count: int = 0, placeholder: str = "") -> None:
        """Create a field with `tooltip` as its tooltip and accessible name, and `placeholder` while it is empty.

        A nonzero `digit_count` fixes the width to that many digits.
        """
        super().__init__(placeholderText=placeholder)
        self._model_text = ""
        self._is_numeric = self._selects_on_release = False
        self.setToolTip(tooltip)
        self.setAccessibleName(tooltip)
        if digit_count:
            self.set_digit_count(digit_count)
        self.editingFinished.connect(self._commit_text)

    def set_digit_count(self, digit_count: int) -> None:
        """Set a fixed width that fits `digit_count` digits. A click then selects the whole text."""
        self._is_numeric = True
        self.setFixedWidth(self.fontMetrics().horizontalAdvance("0" * digit_count) + 16)

    def show_text(self, text: str) -> None:
        """Record `text` as the model's value and display it, unless the user is editing the field."""
        self._model_text = text
        if not (self.hasFocus() and self.isModified()):
            set_style_property(self, "invalid", False)
            if text != self.text():
                self.setText(text)

    def mark_invalid(self) -> None:
        """Highlight the field as invalid until the next `show_text`."""
        set_style_property(self, "invalid", True)

    def _commit_text(self) -> None:
        """Emit `committed` if the text differs from the model's text or is marked invalid."""
        self.setModified(False)
        if self.text() != self._model_text or self.property("invalid"):
            self.committed.emit(self.text())

    def event(self, event: QEvent) -> bool:
        """Route shortcut keys to the field or the window.

        Return True if `event` was handled. The field takes Escape, Undo and Redo only while it has an uncommitted edit,
        and never Ctrl+E or Ctrl+K. Other events get the default handling.
        """
        if event.type() == QEvent.Type.ShortcutOverride and isinstance(event, QKeyEvent):
            # The field handles Escape, Undo and Redo only while it has an edit. Otherwise the window does.
            undo_redo_keys = (QKeySequence.StandardKey.Undo, QKeySequence.StandardKey.Redo)
            if event.key() == Qt.Key.Key_Escape or any(map(event.matches, undo_redo_keys)):
                event.setAccepted(self.text() != self._model_text)
                return True
            if event.modifiers() == Qt.KeyboardModifier.ControlModifier and event.key() in _WINDOW_SHORTCUT_KEYS:
                event.ignore()
                return True
        return super().event(event)

    def focusInEvent(self, event: QFocusEvent) -> None:
        """Record whether `event` comes from a click on a numeric field."""
        super().focusInEvent(event)
        self._selects_on_release = self._is_numeric and event.reason() == Qt.FocusReason.MouseFocusReason

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        """Select the number after the click that focused the field, so that typing replaces it."""
        super().mouseReleaseEvent(event)
        if self._selects_on_release and not self.hasSelectedText():
            self.selectAll()
        self._selects_on_release = False

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Step an integer or percentage by 1 and commit it on Up or Down, and revert an edit on Escape."""
        step = {int(Qt.Key.Key_Up): 1, int(Qt.Key.Key_Down): -1}.get(event.key())
        if step and (match := re.fullmatch(r"(-?[0-9]{1,20})(%?)", self.text())):
            self.setText(f"{int(match[1]) + step}{match[2]}")
            self._commit_text()
        elif event.key() == Qt.Key.Key_Escape and self.text() != self._model_text:
            self.setText(self._model_text)
            self._commit_text()
        else:
            super().keyPressEvent(event)


class ValueComboBox(QComboBox):
    """A combo box whose `options` map labels to values. Only user input emits `value_selected`."""

    value_selected = Signal(object)

    def __init__(self, tooltip: str, options: Mapping[str, Any] | None = None) -> None:
        """Create a combo box of `options` (label to value), with `tooltip` as its tooltip and accessible name."""
        super().__init__(sizeAdjustPolicy=QComboBox.SizeAdjustPolicy.AdjustToContents)
        self._options: dict[str, Any] = {}
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setToolTip(tooltip)
        self.setAccessibleName(tooltip)
        self.set_options(options or {})
        self.activated.connect(self._on_activated)

    @property
    def value(self) -> Any:
        """The value of the current label, or None if no label is selected."""
        return self._options.get(self.currentText())

    def set_options(self, options: Mapping[str, Any]) -> None:
        """Replace the items with `options`, a mapping from label to value, if they differ."""
        if list(options.items()) != list(self._options.items()):
            self._options = dict(options)
            self.clear()
            self.addItems(list(options))

    def show_value(self, value: Any) -> None:
        """Select the label of `value`, or none if it is not an option, without emitting `value_selected`."""
        values = list(self._options.values())
        self.setCurrentIndex(values.index(value) if value in values else -1)

    def _on_activated(self) -> None:
        """Emit `value_selected` with the value that the user chose."""
        self.value_selected.emit(self.value)
