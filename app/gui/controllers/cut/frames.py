"""Turns the thresholds and brush strokes on the profile into edits of the cut, and steps through the kept frames."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from PySide6.QtCore import QObject

from slabcut.app.gui.controllers.cut.editor import CutController
from slabcut.app.gui.controllers.viewer.profile import ProfileController
from slabcut.app.gui.models.document import Document
from slabcut.engine.editing.cut import Cut
from slabcut.engine.editing.index_sets import IndexSet
from slabcut.engine.errors import UsageError
from slabcut.engine.indexing.conditions import Condition
from slabcut.engine.indexing.index_list import AxisIndices
from slabcut.widgets.viewer.profile_panel import ProfilePanel

if TYPE_CHECKING:
    from slabcut.widgets.viewer.profile_plot import ProfilePlot


class FrameSelectionController(QObject):
    """Edits which frames the cut keeps along the profile's axis, and displays them on the profile."""

    def __init__(
        self, document: Document, editor: CutController, profile: ProfileController, panel: ProfilePanel
    ) -> None:
        """Apply the input on `panel`, whose curve `profile` supplies, to `document` through `editor`."""
        super().__init__(panel)
        self._document, self._editor, self._profile, self._panel = document, editor, profile, panel
        self._axis_getters: list[Callable[[], int | None]] = [lambda: profile.axis]
        self._shaded_indices: dict[ProfilePlot, AxisIndices] = {}
        profile.plot_created.connect(self._connect_plot)
        profile.updated.connect(self._show_selection)
        panel.threshold_operator.value_selected.connect(self._set_operator)
        panel.next_button.clicked.connect(lambda: self.seek_kept_frame(1))
        panel.previous_button.clicked.connect(lambda: self.seek_kept_frame(-1))

    @property
    def _frame_axis(self) -> int | None:
        """The axis of the profile or, if the source pane plots the frames itself, that of a connected plot."""
        return next((axis for get_axis in self._axis_getters if (axis := get_axis()) is not None), None)

    def seek_kept_frame(self, direction: int) -> None:
        """Move the playhead to the next kept frame if `direction` is positive, and otherwise to the previous one."""
        axis = self._frame_axis
        if axis is not None and (kept_indices := self._document.get_kept_indices(axis)):
            position = IndexSet(kept_indices).find_neighbor(self._document.positions[axis], direction)
            if position is not None:
                self._document.set_position(axis, position)

    def toggle_frame(self) -> None:
        """Exclude the displayed frame if the cut keeps it, and otherwise include it."""
        if (axis := self._frame_axis) is not None:
            position = self._document.positions[axis]
            is_kept = position in (self._document.get_kept_indices(axis) or ())
            self._apply_brush(axis, range(position, position + 1), not is_kept)

    def _connect_plot(self) -> None:
        """Connect the signals of the profile's plot, which cannot be created before pyqtgraph is loaded."""
        plot = self._panel.plot
        self.connect_plot(plot, lambda: self._profile.axis)
        plot.threshold_dragged.connect(self._drag_threshold)

    def connect_plot(self, plot: "ProfilePlot", get_axis: Callable[[], int | None]) -> None:
        """Let `plot` move the playhead, drag the bounds and brush the frames on the axis that `get_axis` returns."""
        self._axis_getters.append(get_axis)
        plot.clicked.connect(lambda position: self._move_playhead(get_axis(), position))
        plot.bounds_dragged.connect(lambda bounds: self._drag_bounds(get_axis(), bounds))
        plot.brushed.connect(lambda frames, include: self._apply_brush(get_axis(), frames, include))
        plot.drag_finished.connect(self._document.finish_drag)

    def show_frames(self, plot: "ProfilePlot", axis: int) -> None:
        """Display the bounds, the playhead and the kept frames of `axis` on `plot`."""
        if state := self._document.state:
            plot.show_markers(state.cut.get_bounds(axis), self._document.positions[axis])
            kept_indices = self._document.get_kept_indices(axis)
            is_shaded = kept_indices != range(state.base.shape[axis])
            shaded_indices = kept_indices if kept_indices and is_shaded else range(0)
            if shaded_indices != self._shaded_indices.get(plot):  # shading repaints the whole plot, unlike a step
                self._shaded_indices[plot] = shaded_indices
                plot.show_kept_frames(IndexSet(shaded_indices))

    def _get_conditions(self, cut: Cut) -> list[Condition]:
        """Return the conditions of the filter of `cut`, if it applies to the profile's axis."""
        frame_filter = cut.frame_filter
        return list(frame_filter.conditions) if frame_filter and frame_filter.axis == self._profile.axis else []

    def _show_selection(self) -> None:
        """Display the bounds, the playhead, the kept frames and the thresholds of the plotted subject."""
        state, axis, plot = self._document.state, self._profile.axis, self._panel.plot
        if state is None or axis is None:
            return
        conditions = [item for item in self._get_conditions(state.cut) if item.subject == self._profile.subject]
        self.show_frames(plot, axis)
        plot.show_thresholds(conditions, has_handle=self._profile.matches_filter)
        self._panel.threshold_operator.show_value(conditions[0].operator[0] if conditions else "")

    def _move_playhead(self, axis: int | None, position: int) -> None:
        """Move the playhead of `axis`, unless that is None, to the clicked index `position`."""
        if axis is not None:
            self._document.set_position(axis, position)

    def _drag_bounds(self, axis: int | None, bounds: tuple[int, int]) -> None:
        """Select `bounds` (begin, end) on `axis`, unless that is None, as part of the current drag."""
        if axis is not None:
            self._editor.apply_drag(lambda cut: cut.with_bounds(axis, *bounds))

    def set_bounds(self, axis: int, bounds: tuple[int, int]) -> None:
        """Select `bounds` (begin, end) on `axis` as one undo step."""
        self._editor.apply_edit(lambda cut: cut.with_bounds(axis, *bounds))

    def _drag_threshold(self, line_index: int, threshold: float) -> None:
        """Set the plotted subject's condition `line_index` to `threshold`, as part of the current drag."""
        self._editor.apply_drag(partial(self._set_condition, line_index, None, threshold))

    def _set_operator(self, operator: str) -> None:
        """Keep the frames on the side `operator` (">" or "<") of the threshold. With "", remove the thresholds."""
        if operator:
            self._editor.apply_edit(partial(self._set_condition, 0, operator, None))
        elif (axis := self._profile.axis) is not None:
            subject = self._profile.subject
            self._editor.apply_edit(
                lambda cut: cut.with_conditions(
                    axis, [item for item in self._get_conditions(cut) if item.subject != subject]
                )
            )

    def _set_condition(self, line_index: int, operator: str | None, threshold: float | None, cut: Cut) -> Cut:
        """Return `cut` with `operator` and `threshold`, unless None, in the plotted subject's condition `line_index`.

        Without such a condition, add one that keeps the frames above the middle of the curve.
        """
        axis, subject, conditions = self._profile.axis, self._profile.subject, self._get_conditions(cut)
        if axis is None:
            return cut
        indices = [index for index, item in enumerate(conditions) if item.subject == subject]
        if line_index >= len(indices):
            indices.append(len(conditions))
            conditions.append(Condition(subject, ">", self._panel.plot.compute_middle_value()))
        index = indices[min(line_index, len(indices) - 1)]
        old = conditions[index]
        conditions[index] = Condition(
            subject, operator or old.operator, old.threshold if threshold is None else threshold
        )
        return cut.with_conditions(axis, conditions)

    def _apply_brush(self, axis: int | None, frames: range, include: bool) -> None:
        """Include `frames` of `axis` in the cut if `include`, and otherwise exclude them, as one undo step."""
        if axis is None:
            return

        def edit_frames(cut: Cut) -> Cut:
            """Return `cut` with `frames` included or excluded. Raise `UsageError` if the filter is pending."""
            kept_indices = self._document.get_kept_indices(axis)
            if kept_indices is None and include:
                raise UsageError("Frames can be included once the filter has been evaluated.")
            return cut.with_frames(axis, kept_indices or range(0), frames, include=include)

        self._editor.apply_edit(edit_frames)
