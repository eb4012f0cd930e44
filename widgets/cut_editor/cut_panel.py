"""The panel that edits the cut: one row per axis, the selection text, the axis order and the dtype."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QComboBox, QSizePolicy, QWidget

from slabcut.engine.editing.cut import Cut
from slabcut.engine.indexing.conditions import format_conditions, parse_conditions
from slabcut.engine.indexing.index_list import AxisIndices
from slabcut.engine.indexing.text_input import format_expectation, format_list, parse_layout, parse_numbers
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.layout import Layout
from slabcut.engine.operators.recipe import Step
from slabcut.engine.operators.reduction_text import parse_mask
from slabcut.engine.preview.display_axes import guess_layout, list_compatible_layouts
from slabcut.widgets.controls import (
    DTYPE_NAMES,
    ElidedLabel,
    TextField,
    ValueComboBox,
    create_button,
    create_column,
    create_label,
    create_row,
    create_tool_button,
)
from slabcut.widgets.cut_editor.axis_grid import AxisGrid
from slabcut.widgets.cut_editor.axis_row import AxisRow, format_selection_example
from slabcut.widgets.theme import load_icon

_BOUNDS_POLICIES = {"stop": "error", "trim": "trim_to_shape", "pad": "pad"}
_INDEX_EXAMPLE = "10:200:2, center:224, 25%:75%"


class CutPanel(QWidget):
    """Displays a `Cut` and emits edits to it. The signals have the same arguments as those of `AxisRow`."""

    edited = Signal(object, object)
    dragged = Signal(object)
    drag_finished = Signal()
    position_moved = Signal(int, object)
    play_toggled = Signal(int)

    def __init__(self) -> None:
        """Create the layout, selection, order and cast controls and the Export button. `show_cut` adds the rows."""
        super().__init__()
        self._coordinate_indexes: tuple[CoordinateIndex, ...] | None = None
        self._grid = AxisGrid()
        self.layout_field = TextField("One letter for each axis, such as FHWC or TZCYX")
        self.layout_presets = QComboBox(editable=True, insertPolicy=QComboBox.InsertPolicy.NoInsert)
        self.layout_presets.setLineEdit(self.layout_field)
        self.layout_presets.setCompleter(None)  # type: ignore[arg-type]
        self.layout_presets.setFixedWidth(self.fontMetrics().horizontalAdvance("guess: FDHWC") + 40)
        self.selection_field = TextField(
            "The selection, by NumPy's rules or by letter, as in F=10:200:2, H=center:224, W=25%:75%.\n"
            "Or by coordinate, as in lat.value=-30:30, with both ends included.\n"
            "With pad, a negative position lies before index 0."
        )
        self.selection_field.setMaxLength(2**31 - 1)  # the default would truncate a long list
        self.filter_field = TextField(
            "Keeps the frames whose selected region passes, as in mean > 1.5 and max < 4000.\n"
            "The left side is mean, sum, min, max, std, or a dataset with one value per frame, as in /entry/key == 0.",
            placeholder="none; or mean > 1.5",
        )
        self.mask_field = TextField(
            "A dataset whose nonzero elements mark invalid pixels, as /path or FILE::/path", placeholder="none"
        )
        self.mask_presets = QComboBox(editable=True, insertPolicy=QComboBox.InsertPolicy.NoInsert)
        self.mask_presets.setLineEdit(self.mask_field)
        self.mask_presets.setCompleter(None)  # type: ignore[arg-type]
        self.mask_presets.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.mask_presets.setMinimumWidth(self.fontMetrics().horizontalAdvance("0" * 10))
        self.frame_axis: int | None = None
        """The source axis to which a newly typed filter applies."""
        self.policy = ValueComboBox("How a range that exceeds the data is handled", _BOUNDS_POLICIES)
        self.fill_field = TextField(
            "The out-of-bounds fill value, or one per channel", digit_count=9, placeholder="fill"
        )
        self.order_field = TextField(
            "The order of the result's axes. Another letter, or +, adds an axis of length 1.", digit_count=9
        )
        self.dtype = ValueComboBox("The data type of the result")
        self.cast = ValueComboBox("exact fails if a value would change, clip rounds and saturates, scale maps a range")
        self.cast.set_options({rule: rule for rule in ("exact", "clip", "scale")})
        self.range_field = TextField(
            "The range that is scaled; by default the cut's minimum and maximum", digit_count=9, placeholder="min, max"
        )
        self.extra_steps_label = ElidedLabel()
        self.remove_steps_button = create_tool_button("Remove these steps", icon_name="close")
        self.summary_label = ElidedLabel("heading")
        self.error_label = create_label(role="error", wrap=True)
        self.export_button = create_button("Export…", "primary", "Write the result to a file (Ctrl+E)")

        self.details_button = create_tool_button(
            "Show the layout, bounds, order, type and mask controls", icon_name="expand"
        )
        self.details_button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self.details_button.setCheckable(True)
        self.details_button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self._used_detail_names: list[str] = []

        selection_row = create_row(
            self.details_button,
            create_label("Selection"),
            self.selection_field,
            create_label("Filter"),
            self.filter_field,
            self.extra_steps_label,
            self.remove_steps_button,
            self.summary_label,
            self.export_button,
        )
        selection_row.setStretchFactor(self.selection_field, 5)
        selection_row.setStretchFactor(self.filter_field, 2)
        mask_row = create_row(create_label("Mask"), self.mask_presets)
        mask_row.setStretchFactor(self.mask_presets, 1)
        self._details = QWidget()
        details_row = create_row(
            create_row(create_label("Layout"), self.layout_presets),
            create_row(create_label("Out of bounds"), self.policy, self.fill_field),
            create_row(create_label("Order"), self.order_field),
            create_row(create_label("Type"), self.dtype, self.cast, self.range_field),
            mask_row,
            spacing=12,
        )
        details_row.setStretchFactor(mask_row, 1)
        self._details.setLayout(details_row)
        self.setLayout(create_column(self._grid, selection_row, self._details, self.error_label, spacing=3))
        self.error_label.hide()
        self._details.hide()

        self._grid.rows_created.connect(self._connect_rows)
        self.details_button.clicked.connect(self.set_details_visible)
        self._connect_field(self.layout_field, lambda text, cut: replace(cut, layout=Layout(parse_layout(text))))
        self._connect_field(self.selection_field, _apply_selection)
        self._connect_field(self.filter_field, self._apply_filter)
        self._connect_field(self.mask_field, lambda text, cut: replace(cut, mask=parse_mask(text)))
        self.mask_presets.textActivated.connect(self.mask_field.committed)
        self._connect_field(self.fill_field, _apply_fill_values)
        self._connect_field(self.order_field, _apply_order)
        self._connect_field(self.range_field, lambda _, cut: self._apply_cast(cut))
        self.layout_presets.textActivated.connect(self.layout_field.committed)
        self.policy.value_selected.connect(lambda policy: self.edited.emit(lambda cut: cut.with_policy(policy), None))
        for combo_box in (self.dtype, self.cast):
            combo_box.value_selected.connect(lambda: self.edited.emit(self._apply_cast, None))
        self.remove_steps_button.clicked.connect(
            lambda: self.edited.emit(lambda cut: replace(cut, extra_steps=(), expect=None), None)
        )

    @property
    def rows(self) -> list[AxisRow]:
        """The row of each source axis."""
        return self._grid.rows

    def _connect_field(self, field: TextField, edit: Callable[[str, Cut], Cut]) -> None:
        """Emit `edited` when `field` is committed, with `edit` bound to the field's text."""
        field.committed.connect(lambda text: self.edited.emit(partial(edit, text), field))

    def _apply_filter(self, text: str, cut: Cut) -> Cut:
        """Return `cut` with the filter `text`, on the axis of its current filter or else on `frame_axis`."""
        axis = cut.frame_filter.axis if cut.frame_filter else self.frame_axis
        return cut.with_conditions(axis or 0, parse_conditions(text) if text.strip() else ())

    def _apply_cast(self, cut: Cut) -> Cut:
        """Return `cut` with the `astype` step that the type, cast and range controls specify."""
        dtype, rule = self.dtype.value, self.cast.value
        value_range = parse_numbers(self.range_field.text()) if rule == "scale" else None
        step = Step.from_arguments(
            "astype", dtype=dtype, cast=None if rule == "exact" else rule, range=value_range or None
        )
        return replace(cut, cast=step if dtype else None)

    def show_cut(self, cut: Cut) -> None:
        """Update every control from `cut`, recreating the rows if the number of axes changed."""
        shape = cut.shape
        guessed_layout = guess_layout(shape, cut.coordinate_indexes)
        self._grid.show_cut(cut, guessed_layout)
        self._show_used_details(cut)
        if cut.coordinate_indexes is not self._coordinate_indexes:
            self._coordinate_indexes = cut.coordinate_indexes
            example = next(
                filter(None, map(format_selection_example, reversed(cut.coordinate_indexes))), _INDEX_EXAMPLE
            )
            self.selection_field.setPlaceholderText(f"everything; or, for example, {example}")
        presets = list(map(str, list_compatible_layouts(shape)))
        if presets != [self.layout_presets.itemText(index) for index in range(self.layout_presets.count())]:
            self.layout_presets.clear()
            self.layout_presets.addItems(presets)
        self.layout_presets.setCurrentIndex(self.layout_presets.findText(cut.layout))
        self.layout_field.setPlaceholderText(f"guess: {guessed_layout}" if guessed_layout else "none")
        self.layout_field.show_text(cut.layout)
        self.selection_field.show_text(cut.selection_text)
        self.filter_field.show_text(format_conditions(cut.frame_filter.conditions) if cut.frame_filter else "")
        self.filter_field.setEnabled(bool(shape))
        self.mask_field.show_text(cut.mask)
        self.policy.show_value(cut.policy)
        self.fill_field.setVisible(cut.policy == "pad")
        self.fill_field.show_text(format_list(list(cut.fill_values)) if cut.fill_values else "")
        self.order_field.show_text(cut.order_text)

        cast_arguments = cut.cast.arguments if cut.cast else {}
        self.dtype.set_options(
            {"as stored": None} | {name: name for name in (*DTYPE_NAMES, cast_arguments.get("dtype", "bool"))}
        )
        self.dtype.show_value(cast_arguments.get("dtype"))
        self.cast.show_value(cast_arguments.get("cast", "exact").strip().lower())
        self.cast.setVisible(bool(cast_arguments))
        self.range_field.setVisible(self.cast.value == "scale")
        self.range_field.show_text(format_list(cast_arguments.get("range", "")))
        extra_steps = [step.op for step in cut.extra_steps]
        if cut.expect:
            extra_steps.append(f"expect {format_expectation(cut.expect.arguments)}")
        self.extra_steps_label.setText(f" then {', '.join(extra_steps)}" if extra_steps else "")
        self.remove_steps_button.setVisible(bool(extra_steps))

    def show_kept_indices(self, cut: Cut, kept_indices: Sequence[AxisIndices | None]) -> None:
        """Display the `kept_indices` of each axis of `cut`. None marks an axis whose filter is unresolved."""
        self._grid.show_kept_indices(cut, kept_indices)

    def set_mask_candidates(self, paths: Sequence[str]) -> None:
        """Offer `paths` in the Mask list, and keep the text of its field."""
        text = self.mask_field.text()
        self.mask_presets.clear()
        self.mask_presets.addItems(paths)
        self.mask_presets.setCurrentIndex(-1)
        self.mask_field.setText(text)

    def show_status(self, summary: str, error_message: str, *, can_export: bool) -> None:
        """Display the result's `summary` and `error_message`, and enable the Export button if `can_export`."""
        self.summary_label.setText(summary)
        self.error_label.setText(error_message)
        self.error_label.setVisible(bool(error_message))
        self.export_button.setEnabled(can_export)

    def commit_input(self) -> None:
        """Commit the text that is being typed in a field of this panel, as Enter would."""
        if isinstance(field := self.focusWidget(), TextField) and field.isModified():
            field.editingFinished.emit()

    def set_details_visible(self, visible: bool) -> None:
        """Show the rarely used controls if `visible`, and otherwise hide them."""
        self.details_button.setChecked(visible)
        self.details_button.setIcon(load_icon("down" if visible else "expand"))
        self._details.setVisible(visible)
        for axis_row in self.rows:
            axis_row.set_details_visible(visible)

    def _show_used_details(self, cut: Cut) -> None:
        """Count the hidden settings that `cut` uses on the disclosure button, and reveal one that comes into use."""
        usage_by_name = {
            "percent": any(axis_cut.uses_percent for axis_cut in cut.axes),
            "size": any(axis_cut.stop_is_size for axis_cut in cut.axes),
            "out of bounds": cut.uses_slice_rules,
            "order": bool(cut.axis_order),
            "type": cut.cast is not None,
            "mask": bool(cut.mask),
        }
        used_names = [name for name, is_used in usage_by_name.items() if is_used]
        # A percentage is evident in its field.
        if set(used_names) - {"percent", *self._used_detail_names}:
            self.set_details_visible(True)
        self._used_detail_names = used_names
        self.details_button.setText("More" + f" ({len(used_names)})" * bool(used_names))

    def _connect_rows(self) -> None:
        """Forward the signals of the newly created rows, and set the tab order."""
        for axis_row in self.rows:
            for name in ("edited", "dragged", "drag_finished", "position_moved", "play_toggled"):
                getattr(axis_row, name).connect(getattr(self, name))
        self.set_details_visible(self.details_button.isChecked())
        tab_order = [cell for row in self.rows for cell in row.cells if cell.focusPolicy() & Qt.FocusPolicy.TabFocus]
        tab_order += [self.details_button, self.selection_field, self.filter_field]
        tab_order += [self.remove_steps_button, self.export_button]
        tab_order += [self.layout_presets, self.policy, self.fill_field, self.order_field]
        tab_order += [self.dtype, self.cast, self.range_field, self.mask_presets]
        for first, second in itertools.pairwise(tab_order):
            QWidget.setTabOrder(first, second)


def _apply_selection(text: str, cut: Cut) -> Cut:
    """Return `cut` with the selection `text`. If `text` uses axis letters, an unlabeled cut gets its guessed layout."""
    return _apply_guessed_layout(cut, cut.uses_axis_letters(text)).with_selection(text)


def _apply_fill_values(text: str, cut: Cut) -> Cut:
    """Return `cut` with the fill values in `text`. With several values, an unlabeled cut gets its guessed layout."""
    return replace(_apply_guessed_layout(cut, "," in text), fill_values=tuple(parse_numbers(text)))


def _apply_order(text: str, cut: Cut) -> Cut:
    """Return `cut` with the axis order `text`. If `text` has letters, an unlabeled cut gets its guessed layout."""
    return _apply_guessed_layout(cut, any(map(str.isalpha, text))).with_order(text)


def _apply_guessed_layout(cut: Cut, is_required: bool) -> Cut:
    """Return `cut` with the guessed layout if it has no layout and `is_required` is True."""
    if is_required and not cut.layout:
        return replace(cut, layout=guess_layout(cut.shape, cut.coordinate_indexes))
    return cut
