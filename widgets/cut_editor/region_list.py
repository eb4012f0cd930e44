"""The list of the named regions, with the visibility, the color and the name of each."""

from functools import partial

from PySide6.QtCore import QEvent, QObject, Qt, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QCheckBox, QWidget

from slabcut.engine.editing.named_regions import NamedRegion, RegionSet
from slabcut.resources import get_region_color
from slabcut.widgets.controls import (
    STRETCH,
    TextField,
    create_button,
    create_column,
    create_label,
    create_row,
    create_tool_button,
)


class RegionRow(QWidget):
    """The visibility checkbox, which has the region's color, the name and the delete button of a region."""

    selected = Signal()

    def __init__(self) -> None:
        """Create the controls without content."""
        super().__init__()
        self.checkbox = QCheckBox()
        self.checkbox.setToolTip("Show this region and its curve. A hidden region is exported too.")
        self.checkbox.setAccessibleName("Show this region")
        self.name_field = TextField("Click to select this region, and double-click to rename it")
        self.name_field.installEventFilter(self)
        self.delete_button = create_tool_button("Delete this region", icon_name="close")
        for control in (self.checkbox, self.name_field, self.delete_button):
            control.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setLayout(create_row(self.checkbox, self.name_field, self.delete_button, spacing=2))
        self._style: tuple[int, bool] | None = None

    def eventFilter(self, _watched: QObject, event: QEvent) -> bool:
        """Select the region if `event` is a click on its name or Enter in it, and start renaming on a double click.

        Return True for those clicks. A single one leaves the keyboard with the image.
        """
        field = self.name_field
        if isinstance(event, QKeyEvent) and event.type() == QEvent.Type.KeyPress and event.text() == "\r":
            if not field.isModified():
                self.selected.emit()
        elif not field.hasFocus() and event.type() == QEvent.Type.MouseButtonPress:
            self.selected.emit()
            return True
        elif not field.hasFocus() and event.type() == QEvent.Type.MouseButtonDblClick:
            field.setFocus()
            field.selectAll()
            return True
        return False

    def show_region(self, region: NamedRegion, *, is_active: bool) -> None:
        """Display `region`, with its name highlighted if `is_active`."""
        self.checkbox.setChecked(region.is_visible)
        self.name_field.show_text(region.name)
        if self._style != (region.color_index, is_active):
            self._style, color = (region.color_index, is_active), get_region_color(region.color_index)
            name_style = (
                f"border-color: {color}; font-weight: 600"
                if is_active
                else "border-color: transparent; background: transparent"
            )
            self.setStyleSheet(
                f"QCheckBox::indicator {{ border-color: {color} }}"
                f"QCheckBox::indicator:checked {{ background: {color} }}"
                f"QLineEdit:!focus {{ {name_style} }} QLineEdit {{ font-weight: {600 if is_active else 400} }}"
            )


class RegionList(QWidget):
    """A heading with an Add button, and a row for each region. The first argument of a signal is the region's index."""

    selected = Signal(int)
    renamed = Signal(int, str)
    visibility_changed = Signal(int, bool)
    delete_requested = Signal(int)

    def __init__(self) -> None:
        """Create the list without rows."""
        super().__init__()
        self.rows: list[RegionRow] = []
        self.add_button = create_button("Add", tooltip="Name the region, so that several can be cut at once (R)")
        self.add_button.setStyleSheet("padding: 2px 8px")
        self._hint_label = create_label("Drag to draw another", "muted", wrap=True)
        self._hint_label.hide()
        self._rows_layout = create_column(spacing=1)
        heading = create_row(create_label("Named regions", "heading"), STRETCH, self.add_button)
        self.setLayout(create_column(heading, self._rows_layout, self._hint_label, spacing=2))
        self.setProperty("role", "compact")

    def show_regions(self, regions: RegionSet | None) -> None:
        """Display `regions`, or only the heading if that is None."""
        items = regions.items if regions else ()
        for index in range(len(self.rows), len(items)):
            self.rows.append(row := RegionRow())
            self._rows_layout.addWidget(row)
            row.selected.connect(partial(self.selected.emit, index))
            row.name_field.committed.connect(partial(self.renamed.emit, index))
            row.checkbox.clicked.connect(
                lambda is_checked=False, index=index: self.visibility_changed.emit(
                    index, self.rows[index].checkbox.isChecked()
                )
            )
            row.delete_button.clicked.connect(lambda _=False, index=index: self.delete_requested.emit(index))
        for index, row in enumerate(self.rows):
            if regions and index < len(items):
                row.show_region(items[index], is_active=index == regions.active_index)
            else:
                row.name_field.setModified(False)
                row.name_field.show_text("")  # so that losing the focus renames nothing
            row.setVisible(index < len(items))
        self._hint_label.setVisible(len(items) == 1)

    def commit_input(self) -> None:
        """Commit the name that is being typed, as Enter would."""
        if isinstance(field := self.focusWidget(), TextField) and field.isModified():
            field.editingFinished.emit()
