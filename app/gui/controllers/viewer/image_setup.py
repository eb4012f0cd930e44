"""Derives the channels, the row direction and the pixel shape of the panes' images."""

import numpy as np

from slabcut.app.gui.controllers.viewer.contrast import ColorSpec
from slabcut.app.gui.models.display_settings import SINGLE, STRETCHED, VOXEL, ResolvedDisplayOptions
from slabcut.app.gui.models.document import Document
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.coordinates import compute_aspect_ratio
from slabcut.engine.preview.display_axes import MAX_CHANNELS
from slabcut.engine.preview.planes import find_nearest_index
from slabcut.engine.preview.result_indices import compute_stored_step, find_stored_indices, map_positions
from slabcut.widgets.viewer.viewer_area import ViewerArea

_MAX_RELATIVE_DEPTH = 3
_STRETCHED_VOLUME = 3.0, 6.0, 1.5


class ImageSetup:
    """Applies the display options to expressions of the document's dataset."""

    def __init__(self, document: Document, options: ResolvedDisplayOptions) -> None:
        """Use the image axes and the playheads of `document`, and the resolved `options`."""
        self._document, self._options = document, options

    def get_color_spec(self, expression: ArrayExpression, channel: int | None) -> ColorSpec:
        """Return the channels of `expression` to display, and fixed levels if it has a scaling cast.

        `channel` is the channel axis of `expression`, or None.
        """
        mode, source_axis = self._options.channels, self._document.axes.channel
        channels = range(1) if source_axis is None else expression.ranges[source_axis]
        if channel is None or mode == SINGLE or len(channels) > MAX_CHANNELS:
            positions = map_positions(expression, self._document.positions)
            index = find_nearest_index(channels, 0 if source_axis is None else positions[source_axis])
            channels = channels[index : index + 1]
        stored_channels = (
            index if source_axis is None else find_stored_indices(expression.source, source_axis, index)[0]
            for index in channels
        )
        scale_cast = next((cast for cast in expression.casts if cast.rule == "scale"), None)
        levels = None
        if scale_cast:  # use the full range of the type, as a viewer of the exported file would
            info = np.iinfo(scale_cast.dtype) if scale_cast.dtype.kind in "iu" else None
            levels = (float(info.min), float(info.max)) if info else (0.0, 1.0)
        state = self._document.state
        file_colors = state.cut.coordinate_indexes[source_axis].axis.colors if state and source_axis is not None else ()
        return ColorSpec(mode, tuple(stored_channels), levels, file_colors=file_colors)

    def compute_aspect(self, expression: ArrayExpression, displayed_axes: list[int]) -> float | None:
        """Return the pixel height over width for `displayed_axes` of `expression`, or None to stretch the image."""
        state, pixel_mode = self._document.state, self._options.pixels
        if pixel_mode == STRETCHED or state is None:
            return None
        rows, columns = (expression.axis_order[axis] for axis in displayed_axes)
        if pixel_mode != VOXEL or max(rows, columns) >= state.base.ndim:
            return 1.0
        ratio = compute_aspect_ratio(state.cut.coordinate_indexes[rows], state.cut.coordinate_indexes[columns])
        row_step, column_step = (compute_stored_step(expression, axis) for axis in (rows, columns))
        return ratio * abs(row_step / column_step) if ratio else 1.0

    def is_bottom_up(self, expression: ArrayExpression, row_axis: int) -> bool:
        """Return True if `row_axis` of `expression` is drawn upward, which only the source's row axis can be.

        If the cut reverses that axis, it is drawn downward, so that a map keeps north at the top.
        """
        source_axis = expression.axis_order[row_axis]
        return (
            self._options.upwards
            and source_axis == self._document.axes.rows
            and compute_stored_step(expression, source_axis) > 0
        )

    def share_scale(self, area: ViewerArea, base: ArrayExpression, depth: int) -> None:
        """Give the source pane of `area` and its sections of `base` along the axis `depth` one scale."""
        rows, columns = self._document.axes.plane_axes
        height, thickness = (self.compute_aspect(base, [axis, columns]) for axis in (rows, depth))
        if height is None or thickness is None:
            area.orthogonal_panes.set_volume(_STRETCHED_VOLUME)
            for pane in area.sections:
                pane.canvas.set_aspect(None)
            return
        extents = base.shape[rows] * height, base.shape[columns]
        if base.shape[depth] * thickness > _MAX_RELATIVE_DEPTH * max(extents):
            thickness = max(extents) / base.shape[depth]  # a long series would leave the source a few pixels
        area.orthogonal_panes.set_volume((*extents, base.shape[depth] * thickness))
        area.sections[0].canvas.set_aspect(height / thickness, thickness)
        area.sections[1].canvas.set_aspect(thickness)
