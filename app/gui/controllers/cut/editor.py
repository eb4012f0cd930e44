"""Connects the cut panel, and the regions that are drawn on the panes, to the document."""

from functools import partial

from PySide6.QtCore import QObject

from slabcut.app.gui.controllers.viewer.pane import LINE, PaneController
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.document import Document
from slabcut.engine import SlabcutError
from slabcut.engine.editing.cut import Cut
from slabcut.engine.editing.index_sets import IndexSet
from slabcut.engine.preview.planes import find_nearest_index
from slabcut.widgets.controls import TextField
from slabcut.widgets.cut_editor.axis_row import CutEdit
from slabcut.widgets.cut_editor.cut_panel import CutPanel
from slabcut.widgets.viewer.roi import END, MIDDLE, DragConstraints, Region, RegionDrag
from slabcut.widgets.viewer.viewer_area import ViewerArea


class CutController(QObject):
    """Applies edits from the cut panel and the canvases to the document, and displays the cut in both."""

    def __init__(self, document: Document, viewer: ViewerController, area: ViewerArea, panel: CutPanel) -> None:
        """Connect the edits in `panel` and on the canvases of `area` to `document`, and display its cut in both.

        `viewer` supplies the axes that each pane displays.
        """
        super().__init__()
        self._document, self._viewer, self._area, self._panel = document, viewer, area, panel
        self._canvases = dict(zip((viewer.source, *viewer.sections), area.canvases, strict=True))
        self._overlay_keys: dict[PaneController, object] = {}
        self._is_grid_visible = self._is_snap_enabled = False
        document.base_changed.connect(self._show_cut)  # so that the rows exist when the panes refresh
        document.changed.connect(self._show_cut)
        document.resolved.connect(self._show_resolution)
        document.commit_requested.connect(panel.commit_input)
        viewer.refreshed.connect(self._show_regions)
        panel.edited.connect(self.apply_edit)
        panel.dragged.connect(self.apply_drag)
        panel.drag_finished.connect(document.finish_drag)
        panel.position_moved.connect(document.set_position)
        area.display.region_lock.value_selected.connect(self._show_regions)
        area.source.plot_created.connect(self._connect_plot)
        for controller, canvas in self._canvases.items():
            canvas.region_dragged.connect(partial(self._on_region_dragged, controller))
            canvas.drag_finished.connect(document.finish_drag)
            canvas.clicked.connect(partial(self._move_crosshair, controller))

    def apply_edit(self, change: CutEdit, field: TextField | None = None, *, dragging: bool = False) -> None:
        """Apply `change` to the cut, or show its error. `field` is the text field that the edit came from, if any.

        Consecutive edits with `dragging` form one undo step.
        """
        old_state = self._document.state
        try:
            self._document.edit_cut(change, dragging=dragging)
        except SlabcutError as error:
            if field is None:
                self._document.changed.emit()  # revert the control to the current cut
            else:
                field.mark_invalid()
                self._document.reject_input()
            self._show_status(str(error))
        else:
            if old_state and field is not None:
                self._move_playheads_into_cut(old_state.cut)

    def _move_playheads_into_cut(self, old_cut: Cut) -> None:
        """Move the playhead to the nearest kept index on each stepped axis that differs from `old_cut`.

        Both panes then display the same frame. Drags skip this, since the user may be aligning a bound to the playhead.
        """
        state, positions = self._document.state, self._document.positions
        for axis in self._viewer.stepped_axes:
            if state and (indices := state.cut.get_indices(axis)) != old_cut.get_indices(axis) and indices:
                self._document.set_position(axis, indices[find_nearest_index(indices, positions[axis])])

    def apply_drag(self, change: CutEdit) -> None:
        """Apply `change` as part of the current drag, which is one undo step."""
        self.apply_edit(change, dragging=True)

    def set_grid_visible(self, visible: bool) -> None:
        """Show or hide the chunk grid on the panes. It stays visible while snapping is enabled."""
        self._is_grid_visible = visible
        self._show_regions()

    def set_snap_to_chunks(self, enabled: bool) -> None:
        """Set whether drags snap to the chunk grid. Enabling it also expands the region to whole chunks."""
        self._is_snap_enabled = enabled
        self._show_regions()
        canvas, source = self._area.canvases[0], self._viewer.source
        if enabled and len(self._viewer.planes.get(source, ())) == 2:
            rows, columns = (
                (begin // snap * snap, min(-(-end // snap) * snap, max(end, extent)))
                for (begin, end), snap, extent in zip(
                    canvas.region, canvas.constraints.snap, canvas.extent, strict=True
                )
            )
            self.apply_edit(partial(self._apply_region, source, Region(rows, columns)))

    def nudge_region(self, row_delta: int, column_delta: int, *, resize: bool) -> None:
        """Move the region on the focused pane or, if `resize`, move its end. The default pane is the source.

        `row_delta` and `column_delta` count pixels, or chunks when snapping. A positive `row_delta` is down on the
        screen.
        """
        controller, canvas = next(
            (pair for pair in self._canvases.items() if pair[0].pane.hasFocus()), next(iter(self._canvases.items()))
        )
        if canvas.tiles and len(self._viewer.planes.get(controller, ())) == 2:
            row_delta = -row_delta if canvas.display_style.upwards else row_delta
            handle = (END if row_delta else MIDDLE, END if column_delta else MIDDLE) if resize else (MIDDLE, MIDDLE)
            snap = canvas.constraints.snap
            drag = RegionDrag(canvas.region, handle, (0, 0), canvas.extent, canvas.constraints)
            region = drag.compute_region((row_delta * snap[0], column_delta * snap[1]))
            self.apply_edit(partial(self._apply_region, controller, region))

    def set_bound_at_playhead(self, axis: int, *, start: bool) -> None:
        """Make the playhead of `axis` the first (if `start`) or last index of the cut.

        If the range would be empty, the opposite bound moves to the edge of the axis.
        """
        position = self._document.positions[axis]

        def set_bound(cut: Cut) -> Cut:
            """Return `cut` with the start or the stop of `axis` moved to the playhead."""
            begin, end = cut.get_bounds(axis)
            if start:
                return cut.with_bounds(axis, position, end if end > position else cut.axes[axis].extent)
            return cut.with_bounds(axis, begin if begin <= position else 0, position + 1)

        self.apply_edit(set_bound)

    def _apply_region(self, controller: PaneController, region: Region, cut: Cut) -> Cut:
        """Return `cut` with the bounds of `region` on the axes that `controller`'s pane displays."""
        for axis, bounds in zip(self._viewer.planes.get(controller, ()), region, strict=False):
            cut = cut.with_bounds(axis, *bounds)
        return cut

    def _on_region_dragged(self, controller: PaneController, region: Region) -> None:
        """Apply `region` to the cut on the axes of `controller`'s pane, as part of the current drag's undo step."""
        self.apply_drag(partial(self._apply_region, controller, region))

    def _move_crosshair(self, controller: PaneController, pixel: tuple[int, int]) -> None:
        """Move the playheads of the axes that `controller`'s pane displays to `pixel` (row, column)."""
        for axis, position in zip(self._viewer.planes.get(controller, ()), pixel, strict=False):
            self._document.set_position(axis, position)

    def _connect_plot(self) -> None:
        """Let drags of the bounds in the source pane's plot edit the cut of a one-dimensional dataset."""
        plot = self._area.source.plot
        plot.bounds_dragged.connect(lambda bounds: self._on_region_dragged(self._viewer.source, Region(bounds, bounds)))
        plot.drag_finished.connect(self._document.finish_drag)

    def _show_cut(self) -> None:
        """Show the document's cut in the cut panel, or hide the panel if no dataset is open."""
        state = self._document.state
        self._panel.setVisible(state is not None)
        if state:
            self._panel.show_cut(state.cut)
            self._show_resolution()

    def _show_resolution(self) -> None:
        """Show the kept indices and the result's summary or error in the cut panel."""
        if state := self._document.state:
            self._panel.show_kept_indices(state.cut, list(map(self._document.get_kept_indices, range(state.base.ndim))))
            if not self._document.has_invalid_input:
                self._show_status(self._document.resolution.error_message)

    def _show_status(self, error_message: str) -> None:
        """Show the result's layout, shape and type in the cut panel, with `error_message` if it is not empty."""
        state, resolution = self._document.state, self._document.resolution
        if resolution.is_pending and state and not (state.cut.frame_filter or error_message):
            return  # a mask takes only a moment, so the controls do not flicker
        result = None if self._document.has_invalid_input else resolution.result
        summary = "" if result is None else result.expression.summary
        self._panel.show_status(summary, error_message, can_export=result is not None)

    def _show_regions(self) -> None:
        """Update the region, drag constraints, chunk grid and crosshair of the source and orthogonal panes."""
        state, planes = self._document.state, self._viewer.planes
        if state is None:
            self._overlay_keys.clear()
            return
        cut, chunks = state.cut, state.base.expression.chunks
        axes = (*self._viewer.stepped_axes, *range(state.base.ndim))
        self._panel.frame_axis = next((axis for axis in axes if not cut.axes[axis].is_removed), None)
        for controller, canvas in self._canvases.items():
            if controller.kind == LINE:
                controller.pane.plot.show_markers(cut.get_bounds(planes[controller][0]))
            elif len(planes.get(controller, ())) == 2:
                rows, columns = planes[controller]
                grid_spacing = (chunks[rows], chunks[columns]) if chunks else None
                has_crosshair = self._viewer.sections[0] in planes
                canvas.region = Region(cut.get_bounds(rows), cut.get_bounds(columns))
                canvas.listed_indices = tuple(
                    IndexSet(cut.get_indices(axis)) if cut.axes[axis].index_list else None for axis in (rows, columns)
                )
                canvas.constraints = DragConstraints(
                    cut.policy == "pad",
                    self._area.display.region_lock.value,
                    (self._is_snap_enabled and grid_spacing) or (1, 1),
                )
                canvas.grid_spacing = grid_spacing if self._is_grid_visible or self._is_snap_enabled else None
                canvas.crosshair = (
                    (self._document.positions[rows], self._document.positions[columns]) if has_crosshair else None
                )
                # Stepping changes none of these, and should paint only once, when its frame arrives.
                overlay_key = cut, rows, columns, canvas.constraints, canvas.grid_spacing, canvas.crosshair
                if overlay_key != self._overlay_keys.get(controller):
                    self._overlay_keys[controller] = overlay_key
                    canvas.update()
