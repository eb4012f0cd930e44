"""Displays the linked cameras beside the source, at the same frame."""

import posixpath
from dataclasses import replace
from functools import partial

from PySide6.QtCore import QObject, Signal

from slabcut.app.gui.controllers.linked.links import LinkController
from slabcut.app.gui.controllers.viewer.contrast import ColorSpec
from slabcut.app.gui.controllers.viewer.pane import CURVES, IMAGE, PaneController
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.display_settings import RGB, SINGLE
from slabcut.app.gui.models.document import Document
from slabcut.app.gui.models.links import MAX_NAME_LENGTH, OpenLink
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine.formatting import format_value, truncate_text
from slabcut.engine.model.image_axes import ImageAxes, choose_image_axes
from slabcut.engine.preview.planes import prefetch_planes, select_plane
from slabcut.engine.preview.values import Tile, ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.widgets.viewer.camera_grid import CameraGrid
from slabcut.widgets.viewer.rendering import DisplayStyle


class _CameraPaneController(PaneController):
    """A `PaneController` whose levels come from its own first image that is not constant."""

    levels: tuple[tuple[float, float], ...] = ()
    link: OpenLink | None = None

    def _compute_style(self, tile: Tile, transform: ValueTransform) -> DisplayStyle:
        """Return the style of `tile` under `transform`, with this pane's `levels`."""
        levels = self.levels or self._contrast.compute_levels(self.color_spec, tile, transform)
        if not self.levels and self._is_complete and (tile.values != tile.values[0, 0]).any():
            self.levels = levels
        spec = self.color_spec._replace(fixed_levels=levels[0])
        style = self._contrast.compute_style(spec, tile, transform)
        return replace(style, transform=transform, log_scale=self._contrast.state.log_scale)

    def discard_levels(self) -> None:
        """Forget `levels`, so that they are computed again."""
        self.levels = ()


class CameraController(QObject):
    """Gives each linked camera a pane that follows the playheads, and prefetches its next frames."""

    readout_changed = Signal(str)

    def __init__(
        self, document: Document, viewer: ViewerController, links: LinkController, grid: CameraGrid, queues: TaskQueues
    ) -> None:
        """Show the cameras of `links` in `grid` at the playheads of `document`, reading on `queues` for `viewer`."""
        super().__init__(grid)
        self._document, self._viewer, self._links, self._grid, self._queues = document, viewer, links, grid, queues
        self._controllers: list[_CameraPaneController] = []
        self._direction = 1
        document.position_changed.connect(self._record_direction)
        viewer.refreshed.connect(self._update_panes)

    def _record_direction(self, _axis: int, step: int) -> None:
        """Remember the sign of `step`, the last move of a playhead, for prefetching."""
        self._direction = -1 if step < 0 else 1

    def _add_controller(self) -> None:
        """Create another pane and its controller."""
        viewer, pane = self._viewer, self._grid.add_pane()
        controller = _CameraPaneController(pane, self._queues.frames, self._queues, viewer.cache, viewer.contrast)
        viewer.contrast.levels_discarded.connect(controller.discard_levels)
        pane.canvas.hovered.connect(partial(self._emit_readout, controller))
        controller.updated.connect(partial(self._on_pane_updated, controller))
        self._controllers.append(controller)
        viewer.linked_panes.append(controller)

    def _update_panes(self) -> None:
        """Display each linked camera at the playheads, and release the panes that are not needed."""
        links = self._links.get_links("camera")
        if not (links or self._controllers):
            return
        while len(self._controllers) < len(links):
            self._add_controller()
        aspects = []
        for index, controller in enumerate(self._controllers):
            link = links[index] if index < len(links) else None
            if link is not controller.link:
                self._queues.prefetch.cancel(controller)
                controller.link, controller.levels = link, ()
                controller.show_message("")
                controller.pane.title.setText(link.name if link else "")
            if link:
                axes = self._get_image_axes(link)
                self._show_frame(controller, link, axes)
                rows, columns = (link.view.shape[axis] for axis in axes.plane_axes)
                aspects.append(rows / columns)
        source, location = self._viewer.source, self._document.location
        name = truncate_text(posixpath.basename(location.path), MAX_NAME_LENGTH) if links and location else ""
        source.pane.title.setText(name or "Source")
        self._grid.set_cameras(aspects, is_main_wide=source.kind == CURVES)

    def _get_image_axes(self, link: OpenLink) -> ImageAxes:
        """Return the axes of the image of `link`, which are the source's if it follows all of the source's axes."""
        if None not in link.axes and self._document.axes.rows is not None:
            return self._document.axes
        return choose_image_axes(link.view.shape, link.view.layout)

    def _get_positions(self, link: OpenLink) -> dict[int, int]:
        """Return the index to display on each axis of `link`."""
        return {index: 0 if axis is None else self._document.positions[axis] for index, axis in enumerate(link.axes)}

    def _show_frame(self, controller: PaneController, link: OpenLink, axes: ImageAxes) -> None:
        """Display the image along `axes` of `link` at the playheads in `controller`'s pane."""
        expression, positions = link.view.expression, self._get_positions(link)
        if any(position >= expression.shape[axis] for axis, position in positions.items()):
            controller.show_message("It had no such frame when it was linked. Reload to read the new frames.")
            return
        channel_count = 1 if axes.channel is None else expression.shape[axes.channel]
        is_rgb = channel_count in (3, 4) and (None in link.axes or self._viewer.channel_mode == RGB)
        displayed_axes = axes.plane_axes + ([axes.channel] if is_rgb and axes.channel is not None else [])
        is_bottom_up = None not in link.axes and self._viewer.source.color_spec.upwards
        color_spec = ColorSpec(RGB, tuple(range(channel_count))) if is_rgb else ColorSpec(SINGLE)
        image = select_plane(expression, displayed_axes, positions)
        controller.show_expression(IMAGE, image, color_spec._replace(upwards=is_bottom_up))

    def _on_pane_updated(self, controller: _CameraPaneController) -> None:
        """Show any read error of `controller` in its caption, update the readout, and prefetch its next frames."""
        link, image, pane = controller.link, controller.expression, controller.pane
        pane.caption.setText(str(controller.error) if controller.error and image else "")
        if pane.canvas.pointer:
            self._emit_readout(controller, pane.canvas.pointer)
        frame_axis = next(iter(self._viewer.stepped_axes), None)
        if link is None or image is None or frame_axis is None or frame_axis not in link.axes:
            return
        axis, positions, direction = link.axes.index(frame_axis), self._get_positions(link), self._direction

        def prefetch_frames(context: ExecutionContext, _: object) -> None:
            """Load the frames that follow the displayed one into the cache, in `context`."""
            cache = self._viewer.cache
            prefetch_planes(link.view.expression, image.axis_order, positions, axis, direction, cache, context)

        if axis not in image.axis_order:
            self._queues.prefetch.submit(controller, prefetch_frames, use_grace_period=True)
            next_positions = positions | {axis: positions[axis] + direction}
            controller.prepare_image(select_plane(link.view.expression, image.axis_order, next_positions))

    def _emit_readout(self, controller: _CameraPaneController, pixel: tuple[int, int] | None) -> None:
        """Emit `readout_changed` with the stored value at `pixel` of `controller`'s pane, or with no text for None."""
        if pixel is None or controller.link is None:
            self.readout_changed.emit("")
            return
        value = controller.pane.canvas.get_value(*pixel)
        value_text = "" if value is None else f"   value = {format_value(value)}"
        self.readout_changed.emit(f"{controller.link.name}   row = {pixel[0]}   column = {pixel[1]}{value_text}")
