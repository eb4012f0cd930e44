"""Supplies the timeline, and lets it and a pane of curves move the playhead and trim the frames."""

from functools import partial

from PySide6.QtCore import QObject, Signal

from slabcut.app.gui.controllers.cut.frames import FrameSelectionController
from slabcut.app.gui.controllers.linked.links import LinkController
from slabcut.app.gui.controllers.viewer.captions import format_position
from slabcut.app.gui.controllers.viewer.pane import CURVES, PaneController
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.document import Document
from slabcut.app.gui.models.links import OpenLink
from slabcut.app.gui.task_queue import TaskQueue
from slabcut.engine import SlabcutError
from slabcut.engine.preview.curves import CurveTable, find_motion_bounds, normalize_curves, read_curves
from slabcut.engine.preview.planes import find_nearest_index, select_plane
from slabcut.engine.preview.result_indices import find_stored_range, map_positions
from slabcut.engine.preview.values import ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array
from slabcut.widgets.viewer.annotations import Ruler
from slabcut.widgets.viewer.timeline_panel import TimelinePanel

_TIMELINE_HINT = "Drag the yellow bounds to trim, or Ctrl-drag to exclude frames. Each curve has its own scale."


def _format_values(values: Array) -> str:
    """Return the numbers in `values` as text for the readout."""
    return ", ".join(f"{value:.4g}" for value in values.tolist())


class TimelineController(QObject):
    """Plots the linked per-frame datasets in lanes, on the playhead and with the cut of the displayed dataset."""

    readout_changed = Signal(str)

    def __init__(
        self,
        document: Document,
        viewer: ViewerController,
        links: LinkController,
        frames: FrameSelectionController,
        panel: TimelinePanel,
        queue: TaskQueue,
    ) -> None:
        """Plot the curves of `links` in `panel`, read on `queue`. Input edits `document` through `frames`."""
        super().__init__(panel)
        self._document, self._viewer, self._links, self._frames = document, viewer, links, frames
        self._panel, self._queue = panel, queue
        self._request_key: object = None
        self._motion_bounds: tuple[int, int] | None = None
        self._tables: list[tuple[str, Array]] = []
        self._axis: int | None = None
        self._has_plot = False
        viewer.refreshed.connect(self._update_panel)
        panel.trim_button.clicked.connect(self._trim_idle_frames)

    def _update_panel(self) -> None:
        """Read the curves if the links have changed, and show the playhead and the cut. Without links, hide."""
        links, state = self._links.get_links("curves"), self._document.state
        if not (links and state and self._viewer.plot_library.request_load()):
            if self._request_key:
                self._queue.cancel(self)
                self._request_key, self._axis = None, None
                self._show_tables([])
                self._panel.hide()
            return
        # The curves of a stack follow the playhead of its first axis, and are plotted along the second.
        *stack_axes, frame_axis = max(([axis for axis in link.axes if axis is not None] for link in links), key=len)
        plot, self._axis = self._panel.plot, frame_axis
        stack_positions = {axis: self._document.positions[axis] for axis in stack_axes}
        if not self._has_plot:
            self._has_plot = True
            self._frames.connect_plot(plot, lambda: self._axis)
            plot.hovered.connect(self._emit_readout)
        if (key := ([link.view.expression.source for link in links], stack_positions)) != self._request_key:
            self._request_key = key
            self._panel.caption.setText("reading…")
            self._queue.submit(
                self, partial(self._read_tables, links, stack_positions), self._show_tables, self._show_error
            )
            self._panel.show()
        if (axis := self._axis) is not None:
            coordinates = state.cut.coordinate_indexes[axis]
            plot.set_extent(state.base.shape[axis], keep_zoom=True)
            plot.set_ruler(Ruler(coordinates, range(coordinates.extent)))
            self._frames.show_frames(plot, axis)

    def _read_tables(
        self, links: list[OpenLink], stack_positions: dict[int, int], context: ExecutionContext, _: object
    ) -> list[tuple[str, CurveTable, Array]]:
        """Return the name, the values and the normalized values of `links` at `stack_positions`, in `context`."""
        tables = []
        for link in links:
            plotted_axes = [index for index, axis in enumerate(link.axes) if axis not in stack_positions]
            expression = select_plane(link.view.expression, plotted_axes, stack_positions)
            table = read_curves(expression, ValueTransform.from_expression(expression), self._viewer.cache, context)
            tables.append((link.name, table, normalize_curves(table.values)))
        return tables

    def _show_tables(self, tables: list[tuple[str, CurveTable, Array]]) -> None:
        """Plot `tables`, a result of `_read_tables`, and show the first read error in the caption."""
        self._tables = [(name, table.values) for name, table, _ in tables]
        self._panel.plot.show_lanes([(name, normalized) for name, _, normalized in tables])
        self._panel.caption.setText(next((str(table.error) for _, table, _ in tables if table.error), _TIMELINE_HINT))
        values = [table.values for _, table, _ in tables]
        self._motion_bounds = bounds = find_motion_bounds(values)
        has_idle_frames = bounds is not None and bounds != (0, len(values[0]))
        self._panel.trim_button.setText(" Trim idle frames (keep {}:{}) ".format(*bounds) if bounds else "")
        self._panel.trim_button.setVisible(has_idle_frames)

    def _trim_idle_frames(self) -> None:
        """Select the frames from the first to the last motion of the plotted curves."""
        if self._axis is not None and self._motion_bounds:
            self._frames.set_bounds(self._axis, self._motion_bounds)

    def _show_error(self, error: SlabcutError) -> None:
        """Clear the plot, and show `error` in the caption."""
        self._show_tables([])
        self._panel.caption.setText(str(error))

    def _emit_readout(self, frame: int | None) -> None:
        """Emit `readout_changed` with the values of each lane in `frame`, or with no text for None."""
        state, parts = self._document.state, []
        if state and frame is not None and self._axis is not None:
            parts = [
                f"{name} = {_format_values(values[frame])}" for name, values in self._tables if frame < len(values)
            ]
            parts.insert(0, format_position(state.cut, self._axis, frame))
        self.readout_changed.emit("   ".join(parts))


class CurvePaneController(QObject):
    """Shows the playhead, the cut and the hidden curves in the source and result panes while they display curves."""

    readout_changed = Signal(str)

    def __init__(self, document: Document, viewer: ViewerController, frames: FrameSelectionController) -> None:
        """Follow the panes of `viewer`. Input on the source's curves edits `document` through `frames`."""
        super().__init__(viewer)
        self._document, self._viewer, self._frames = document, viewer, frames
        for controller in (viewer.source, viewer.result):
            controller.pane.curves_created.connect(partial(self._connect_view, controller))
            controller.updated.connect(partial(self._update_view, controller))
            viewer.refreshed.connect(partial(self._update_view, controller))

    def _connect_view(self, controller: PaneController) -> None:
        """Connect the plot and the legend of the curves in `controller`'s pane."""
        view = controller.pane.curves
        view.hidden_changed.connect(self._viewer.set_hidden_curves)
        view.plot.hovered.connect(partial(self._emit_readout, controller))
        if controller is self._viewer.source:
            self._frames.connect_plot(
                view.plot, lambda: self._document.axes.rows if controller.kind == CURVES else None
            )
        else:
            view.legend.hide()  # the source's legend applies to both panes
            view.plot.clicked.connect(lambda index: self._viewer.result.seek_source((index,)))

    def _update_view(self, controller: PaneController) -> None:
        """Update the markers and the legend of `controller`'s pane, if it displays curves."""
        if controller.kind != CURVES or (expression := controller.expression) is None:
            return
        view, axis = controller.pane.curves, expression.axis_order[0]
        frame = find_nearest_index(expression.ranges[axis], map_positions(expression, self._document.positions)[axis])
        view.set_hidden_indices(self._viewer.hidden_curves)
        view.show_frame(frame)
        if controller is self._viewer.source:
            self._frames.show_frames(view.plot, axis)
        else:
            view.plot.show_markers(None, frame)

    def _emit_readout(self, controller: PaneController, frame: int | None) -> None:
        """Emit `readout_changed` with the values in row `frame` of `controller`'s pane, or with no text for None."""
        values = controller.pane.curves.values
        if frame is None or frame >= len(values) or self._document.state is None or controller.expression is None:
            self.readout_changed.emit("")
            return
        expression, axis = controller.expression, controller.expression.axis_order[0]
        indices = find_stored_range(expression.source, axis, expression.ranges[axis][frame])
        position = format_position(self._document.state.cut, axis, indices, result_index=frame)
        self.readout_changed.emit(f"{position}   values = {_format_values(values[frame])}")
