"""The row of controls that edits one axis of the cut."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from PySide6.QtCore import QObject, QSize, Qt, Signal
from PySide6.QtWidgets import QCheckBox, QWidget

from slabcut.engine.editing.axis_cut import AxisCut
from slabcut.engine.editing.cut import Cut
from slabcut.engine.editing.index_sets import IndexSet
from slabcut.engine.editing.kept_coordinates import format_kept_coordinates
from slabcut.engine.errors import UsageError
from slabcut.engine.formatting import truncate_text
from slabcut.engine.indexing.index_list import AxisIndices
from slabcut.engine.indexing.parser import ValueSelector
from slabcut.engine.indexing.positions import Percent, Position, parse_position
from slabcut.engine.indexing.text_input import parse_layout
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.layout import AXIS_DESCRIPTIONS, UNKNOWN_LETTER, Layout
from slabcut.engine.preview.display_axes import guess_layout
from slabcut.widgets.controls import ElidedLabel, TextField, create_label, create_tool_button
from slabcut.widgets.cut_editor.range_slider import RangeSlider
from slabcut.widgets.cut_editor.reduction_controls import ReductionControls
from slabcut.widgets.theme import load_icon

CutEdit: TypeAlias = Callable[[Cut], Cut]
"""A function that applies a user's edit to a cut. It raises SlabcutError if the edit is invalid."""

COLUMN_HEADERS = ("Axis", "", "Length", "", "At", "", "Start", "Stop", "Step", "", "", "Reduce", "", "Keeps", "Squeeze")


class _SummaryLabel(ElidedLabel):
    """A label whose width is independent of its text. It is narrower than requested only if the row lacks space."""

    def set_preferred_width(self, width: int) -> None:
        """Take `width` pixels, or fewer if the other controls of the row are at their minimum."""
        self.setMaximumWidth(width)
        self.updateGeometry()

    def sizeHint(self) -> QSize:
        """Return the preferred width, and the height of one line."""
        return QSize(self.maximumWidth(), self.fontMetrics().height())


class AxisRow(QObject):
    """The controls of one axis. `cells` lists the widgets of its grid row, in the order of `COLUMN_HEADERS`."""

    edited = Signal(object, object)
    """Arguments: a `CutEdit`, and the field to mark invalid if the edit fails, or None."""
    dragged = Signal(object)
    """Argument: a `CutEdit` for one mouse move of a drag."""
    drag_finished = Signal()
    position_moved = Signal(int, object)
    """Arguments: the axis and the index to display."""
    play_toggled = Signal(int)

    def __init__(self, axis: int) -> None:
        """Create the fields, slider and buttons for the source axis `axis`, and connect them to the row's signals."""
        super().__init__()
        self._axis = axis
        self._position = 0
        self._is_playing = False
        self.letter_field = TextField(
            "The axis letter: F or T frame, D or Z depth, H or Y height, W or X width, C channel", digit_count=2
        )
        self.letter_field.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.name_label = ElidedLabel()
        self.extent_label = create_label()
        self.play_button = create_tool_button("Play along this axis", icon_name="play")
        self.position_field = TextField("The displayed index")
        self.slider = RangeSlider()
        self.start_field = TextField("The first selected index, or a percentage such as 25%")
        self.stop_field = TextField("One past the last selected index, or the size; either can be a percentage")
        self.step_field = TextField("Select every n-th element; a negative step reverses the axis", digit_count=3)
        self.unit_button = create_tool_button(
            "Switch between pixels and percent. Percentages are relative to the size of each source.", text="px"
        )
        self.mode_button = create_tool_button("Switch Stop between the end and the size", text="size")
        self.reduction = ReductionControls(axis, self)
        self.reduction.edited.connect(self.edited)
        self.summary_label = _SummaryLabel()
        self.squeeze_checkbox = QCheckBox()
        self.squeeze_checkbox.setAccessibleName("Squeeze")
        self.squeeze_checkbox.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.cells: list[QWidget] = [
            self.letter_field,
            self.name_label,
            self.extent_label,
            self.play_button,
            self.position_field,
            self.slider,
            self.start_field,
            self.stop_field,
            self.step_field,
            self.unit_button,
            self.mode_button,
            self.reduction.method,
            self.reduction.size_field,
            self.summary_label,
            self.squeeze_checkbox,
        ]
        for toggle_button in (self.unit_button, self.mode_button):
            toggle_button.setFixedWidth(toggle_button.fontMetrics().horizontalAdvance(toggle_button.text()) + 14)
        for control in (self.play_button, self.position_field):
            # The sliders must not move when the displayed axes change.
            size_policy = control.sizePolicy()
            size_policy.setRetainSizeWhenHidden(True)
            control.setSizePolicy(size_policy)
        for field in (self.position_field, self.start_field, self.stop_field, self.step_field, self.extent_label):
            field.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)

        self.letter_field.textEdited.connect(self._on_letter_edited)
        for field, edit in (
            (self.start_field, self._apply_start),
            (self.stop_field, self._apply_stop),
            (self.step_field, self._apply_step),
        ):
            field.committed.connect(lambda text, field=field, edit=edit: self.edited.emit(partial(edit, text), field))
        self.unit_button.clicked.connect(lambda: self.edited.emit(partial(self._apply_toggle, "unit"), None))
        self.mode_button.clicked.connect(lambda: self.edited.emit(partial(self._apply_toggle, "mode"), None))
        self.squeeze_checkbox.clicked.connect(lambda state: self.edited.emit(partial(self._apply_squeeze, state), None))
        self.slider.bounds_dragged.connect(lambda bounds: self.dragged.emit(lambda cut: cut.with_bounds(axis, *bounds)))
        self.slider.drag_finished.connect(self.drag_finished)
        self.slider.position_moved.connect(lambda position: self.position_moved.emit(axis, position))
        self.position_field.committed.connect(self._on_position_committed)
        for signal in (self.play_button.clicked, self.slider.play_pressed):
            signal.connect(lambda: self.play_toggled.emit(axis))

    def show_cut(self, cut: Cut, guessed_letter: str) -> None:
        """Update the controls from this axis of `cut`. `guessed_letter` is the placeholder if `cut` has no layout."""
        axis_cut, (begin, end) = cut.axes[self._axis], cut.get_bounds(self._axis)
        letter = cut.layout[self._axis : self._axis + 1].strip(UNKNOWN_LETTER)
        guessed_letter = "" if cut.layout else guessed_letter.strip(UNKNOWN_LETTER)
        self.letter_field.show_text(letter)
        self.letter_field.setPlaceholderText(guessed_letter)
        coordinate_index = cut.coordinate_indexes[self._axis]
        guessed_name = f"{AXIS_DESCRIPTIONS[guessed_letter]}?" if guessed_letter else ""
        self.name_label.setText(coordinate_index.name or guessed_name or AXIS_DESCRIPTIONS.get(letter.upper(), ""))
        self.extent_label.setText(f"{axis_cut.extent:,}")
        for field in (self.position_field, self.start_field, self.stop_field):
            field.set_digit_count(max(4 if field is self.position_field else 5, len(str(axis_cut.extent)) + 1))

        is_range = axis_cut.index is None
        self.start_field.show_text(str(axis_cut.start if is_range and isinstance(axis_cut.start, Percent) else begin))
        stop = end - begin if axis_cut.stop_is_size else end
        self.stop_field.show_text(str(axis_cut.stop if is_range and isinstance(axis_cut.stop, Percent) else stop))
        self.step_field.show_text(str(axis_cut.step))
        self.unit_button.setText("%" if axis_cut.uses_percent else "px")
        self.mode_button.setText("size" if axis_cut.stop_is_size else "end")
        self.stop_field.setEnabled(is_range)
        for control in (self.step_field, self.unit_button, self.mode_button):
            control.setEnabled(is_range and not axis_cut.index_list)
        self.reduction.show_cut(cut)
        self.squeeze_checkbox.setChecked(axis_cut.is_removed)
        self.squeeze_checkbox.setEnabled(axis_cut.extent > 0 and not cut.is_projected(self._axis))
        can_squeeze = len(cut.get_indices(self._axis)) == 1
        self.squeeze_checkbox.setToolTip(
            "Remove this axis from the result" if can_squeeze else "Keep only the displayed index, and remove this axis"
        )
        self.slider.show_state(axis_cut.extent, (begin, end), self.slider.position)

    def show_kept_indices(self, cut: Cut, indices: AxisIndices | None) -> None:
        """Display the source `indices` that `cut` keeps on this axis, or with None, that its filter is unresolved."""
        axis_cut, reduction = cut.axes[self._axis], cut.get_reduction(self._axis)
        selected = cut.get_indices(self._axis)
        displayed = selected if indices is None else indices
        self.slider.show_kept_indices(IndexSet(displayed) if axis_cut.index_list or displayed != selected else None)
        if indices is None:
            self.summary_label.setText(f"? of {len(selected):,}")
            return
        bounds_text = "{}:{}".format(*cut.get_bounds(self._axis)) * (axis_cut.uses_percent or axis_cut.stop_is_size)
        label = format_kept_coordinates(cut, self._axis, indices)
        details = ", ".join(filter(None, (bounds_text, label)))
        count_text = f"{len(indices):,}" + (f" → {reduction.compute_extent(len(indices)):,}" if reduction else "")
        self.summary_label.setText(count_text + f"  ({details})" * bool(details))

    def set_details_visible(self, visible: bool) -> None:
        """Show the unit and mode buttons if `visible`, and otherwise hide them."""
        self.unit_button.setVisible(visible)
        self.mode_button.setVisible(visible)

    def show_position(self, position: int, *, is_stepped: bool, is_playing: bool) -> None:
        """Display the playhead at index `position`.

        `is_stepped` is False for an axis that the image displays whole, which has no playhead.
        """
        self._position = position
        self.slider.show_state(self.slider.extent, self.slider.bounds, position if is_stepped else None)
        self.position_field.show_text(str(position))
        self.position_field.setVisible(is_stepped)
        self.play_button.setVisible(is_stepped)
        if is_playing != self._is_playing:
            self._is_playing = is_playing
            self.play_button.setIcon(load_icon("pause" if is_playing else "play"))

    def _on_letter_edited(self, text: str) -> None:
        """Emit an edit that sets this axis's letter to the character of `text` that was just typed."""
        cursor_position = self.letter_field.cursorPosition()
        letter = parse_layout(text[max(0, cursor_position - 1) : cursor_position])[:1]

        def set_letter(cut: Cut) -> Cut:
            """Return `cut` with `letter` on this axis. Without a layout, the other axes get their guessed letters."""
            # The other rows display the guessed letters, so keep them, except one with the same role as `letter`.
            guessed_layout = guess_layout(cut.shape, cut.coordinate_indexes).replace(
                Layout(letter or UNKNOWN_LETTER).roles, UNKNOWN_LETTER
            )
            old_layout = (cut.layout or Layout(guessed_layout if letter else "")).resize(len(cut.axes))
            letters = old_layout[: self._axis] + (letter or UNKNOWN_LETTER) + old_layout[self._axis + 1 :]
            return replace(cut, layout=Layout(letters if letters.strip(UNKNOWN_LETTER) else ""))

        self.letter_field.setText(letter)
        self.edited.emit(set_letter, self.letter_field)

    def _on_position_committed(self, text: str) -> None:
        """Emit `position_moved` with the index in `text`, or with the current index if `text` is not one."""
        digits = text.strip()[:20]
        self.position_moved.emit(self._axis, int(digits) if digits.isdecimal() else self._position)

    def _get_displayed_axis_cut(self, cut: Cut) -> AxisCut:
        """Return this axis of `cut` with both bounds resolved as the fields display them, so one can be replaced."""
        axis_cut = replace(cut.axes[self._axis], index_list=None)
        return axis_cut.with_bounds(
            *cut.get_bounds(self._axis), use_slice_rules=cut.uses_slice_rules or axis_cut.uses_slice_rules
        )

    def _apply_start(self, text: str, cut: Cut) -> Cut:
        """Return `cut` with this axis's start, or its index if it is indexed, parsed from `text`.

        Raise `SlabcutError` if `text` is invalid or the range would be empty.
        """
        axis_cut = cut.axes[self._axis]
        if axis_cut.index is not None:
            return cut.with_axis(self._axis, replace(axis_cut, index=parse_position(text)))
        return self._apply_axis_cut(cut, replace(self._get_displayed_axis_cut(cut), start=self._parse_bound(text, cut)))

    def _apply_stop(self, text: str, cut: Cut) -> Cut:
        """Return `cut` with this axis's stop (an end or a size) parsed from `text`.

        Raise `SlabcutError` if `text` is invalid or the range would be empty.
        """
        axis_cut, stop = self._get_displayed_axis_cut(cut), self._parse_bound(text, cut)
        return self._apply_axis_cut(
            cut, replace(axis_cut, stop=stop, stop_is_size=axis_cut.stop_is_size and stop is not None)
        )

    def _parse_bound(self, text: str, cut: Cut) -> Position | None:
        """Parse `text` as an index or a percentage, or None if blank.

        `cut` supplies the error message's example. Raise `UsageError` for any other text.
        """
        try:
            return _parse_optional_position(text)
        except UsageError:
            example = format_selection_example(cut.coordinate_indexes[self._axis])
            raise UsageError(
                f"Start and Stop must be an index or a percentage such as 25%; got {truncate_text(text)!r}."
                + f" Enter coordinates in Selection, as in {example}." * bool(example)
            ) from None

    def _apply_axis_cut(self, cut: Cut, axis_cut: AxisCut) -> Cut:
        """Return `cut` with `axis_cut` on this axis, squeezed only if it selects one index. Raise if it is empty."""
        begin, end = axis_cut.bounds
        if begin == end and axis_cut.extent:
            raise UsageError("The range would be empty: Start must be less than Stop.")
        if cut.axes[self._axis].index_list:
            return cut.with_bounds(self._axis, begin, end)
        return cut.with_axis(
            self._axis, replace(axis_cut, squeeze=axis_cut.squeeze and len(range(begin, end)[:: axis_cut.step]) == 1)
        )

    def _apply_step(self, text: str, cut: Cut) -> Cut:
        """Return `cut` with this axis's step parsed from `text`.

        Blank text means 1. Raise `UsageError` unless it is a nonzero integer.
        """
        step = _parse_optional_position(text)
        if step == 0 or isinstance(step, Percent):
            raise UsageError(f"Step must be a nonzero integer; got {truncate_text(text)!r}.")
        axis_cut = cut.axes[self._axis].with_step(step or 1, use_slice_rules=cut.uses_slice_rules)
        return cut.with_axis(self._axis, axis_cut)

    def _apply_toggle(self, toggle_name: str, cut: Cut) -> Cut:
        """Return `cut` with this axis toggled: pixels or percent if `toggle_name` is "unit", end or size if "mode"."""
        axis_cut = cut.axes[self._axis]
        use_percent = axis_cut.uses_percent != (toggle_name == "unit")
        is_size = axis_cut.stop_is_size != (toggle_name == "mode")
        return cut.with_axis(
            self._axis,
            axis_cut.with_units(use_percent=use_percent, stop_is_size=is_size, use_slice_rules=cut.uses_slice_rules),
        )

    def _apply_squeeze(self, checked: bool, cut: Cut) -> Cut:
        """Return `cut` with this axis removed if `checked`, or restored if not.

        A range of several indices is reduced to the displayed index.
        """
        axis_cut = replace(cut.axes[self._axis], index=None, squeeze=False)
        indices = cut.get_indices(self._axis)
        if checked and len(indices) == 1:
            axis_cut = replace(axis_cut, squeeze=True)
        elif checked:
            # An image axis has no visible playhead, so choose an index inside the selected range.
            use_center = self.slider.position is None and indices and self._position not in indices
            index = min(max(indices[len(indices) // 2], 0), axis_cut.extent - 1) if use_center else self._position
            axis_cut = replace(axis_cut, index=index)
        return cut.with_axis(self._axis, axis_cut)


def format_selection_example(coordinate_index: CoordinateIndex) -> str:
    """Return an example selection by coordinate value for the axis of `coordinate_index`, or "" if none works."""
    has_values = coordinate_index.axis.coordinates and coordinate_index.is_cached and coordinate_index.extent
    if not (has_values and coordinate_index.name.isidentifier()):
        return ""
    bounds = (coordinate_index.format_value(coordinate_index.extent * quarters // 4) for quarters in (1, 3))
    return str(ValueSelector(next(iter(coordinate_index.axis.aliases), coordinate_index.name), tuple(bounds)))


def _parse_optional_position(text: str) -> Position | None:
    """Return the index or percentage in `text`, or None if it is blank. Raise `UsageError` for other text."""
    return parse_position(text) if text.strip() else None
