"""Selects and describes the data that the statistics and the profile cover."""

from dataclasses import replace

from slabcut.app.gui.controllers.viewer.captions import format_position, format_short_positions
from slabcut.app.gui.controllers.viewer.pane import IMAGE
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.display_settings import OVERLAY
from slabcut.app.gui.models.document import Document
from slabcut.engine.editing.axis_cut import AxisCut
from slabcut.engine.expression import ArrayExpression, PadStage
from slabcut.engine.formatting import escape_text, format_count
from slabcut.engine.indexing.index_list import AxisIndices, to_ascending
from slabcut.engine.operators.scaling import get_physical_error
from slabcut.engine.preview.planes import select_plane
from slabcut.engine.preview.values import ValueTransform
from slabcut.engine.types import count_indices_before


class RegionSelector:
    """Derives expressions for the region of the cut in `document`, on the axes that `viewer` displays."""

    def __init__(self, document: Document, viewer: ViewerController) -> None:
        """Store `document` and `viewer`."""
        self._document, self._viewer = document, viewer

    @property
    def frame_axis(self) -> int | None:
        """The axis of the profile: the filtered one, or else the first stepped axis, if the source pane lacks it."""
        state, displayed = self._document.state, self._viewer.source.expression
        axes = [axis for axis in self._viewer.stepped_axes if displayed and axis not in displayed.axis_order]
        frame_filter = state and state.cut.frame_filter
        return frame_filter.axis if frame_filter and frame_filter.axis in axes else next(iter(axes), None)

    @property
    def axes(self) -> list[int]:
        """The displayed source axes that the statistics aggregate. In an overlay, that excludes the channel axis."""
        state, source = self._document.state, self._viewer.source
        if state is None or source.expression is None:
            return []
        is_overlay = source.kind == IMAGE and self._viewer.channel_mode == OVERLAY
        return [axis for axis in source.expression.axis_order[: 2 if is_overlay else None] if axis < state.base.ndim]

    def get_indices(self, axis: int) -> AxisIndices:
        """Return the indices that the cut selects on `axis`, without padding. A range is made ascending."""
        assert self._document.state is not None
        cut = self._document.state.cut
        indices = cut.get_indices(axis)
        if not (isinstance(indices, range) and indices):
            return indices
        ascending = indices[:: 1 if indices.step > 0 else -1]
        inside = ascending[count_indices_before(ascending, 0) : count_indices_before(ascending, cut.shape[axis])]
        return to_ascending(inside) if inside else range(0)

    def get_expression(self, cut_axes: list[int], whole_axes: list[int]) -> ArrayExpression | None:
        """Return all of `whole_axes` followed by the cut's selection on `cut_axes`, at the playheads of the other axes.

        Return None if no numeric data is displayed.
        """
        base = self._document.resolution.masked_base
        if base is None or not self.axes or base.dtype.kind not in "biufc":
            return None
        expression = self._viewer.apply_coefficients(base.expression)
        ranges = (
            self.get_indices(axis) if axis in cut_axes else range(extent) for axis, extent in enumerate(base.shape)
        )
        return select_plane(replace(expression, ranges=tuple(ranges)), whole_axes + cut_axes, self._document.positions)

    def is_padded(self, frame_axis: int | None) -> bool:
        """Return True if the cut exceeds the data on an axis other than `frame_axis`."""
        state = self._document.state
        return state is not None and any(
            len(self.get_indices(axis)) != len(state.cut.get_indices(axis))
            for axis in range(state.base.ndim)
            if axis != frame_axis
        )

    def get_padded_series(self, frame_axis: int) -> ArrayExpression | None:
        """Return every frame along `frame_axis` of the cut's selection with its padding, or None without a dataset."""
        state, base = self._document.state, self._document.resolution.masked_base
        if state is None or base is None:
            return None
        cut = state.cut.keep_selection().with_axis(frame_axis, AxisCut(base.shape[frame_axis]))
        expression = self._viewer.apply_coefficients(base.apply(cut.recipe).expression)
        axis_order = sorted(expression.axis_order, key=frame_axis.__ne__)
        return expression.select_axes(list(map(expression.axis_order.index, axis_order)))

    def get_request_key(self, expression: ArrayExpression | None) -> object:
        """Return a value that is equal for two expressions if their statistics are the same."""
        return expression and (
            expression.source,
            expression.ranges,
            expression.axis_order,
            [stage.fill_values.tobytes() for stage in expression.stages if isinstance(stage, PadStage)],
            self.get_value_transform(expression),
        )

    def get_value_transform(self, expression: ArrayExpression) -> ValueTransform:
        """Return the transform from the stored values of `expression` to the displayed values."""
        return self._viewer.contrast.get_value_transform(expression)

    def describe_coverage(self, profile_axis: int | None = None, *, is_short: bool = False) -> str:
        """Return text such as "T = 0, Z = 2" for the indices that the statistics cover, except on `profile_axis`.

        With `is_short`, it has no coordinates.
        """
        state, region_axes, channel = self._document.state, self.axes, self._document.axes.channel
        if state is None:
            return ""
        positions = self._document.positions
        parts = [
            format_short_positions(state.cut, [axis], positions)
            if is_short
            else format_position(state.cut, axis, positions[axis])
            for axis, extent in enumerate(state.base.shape)
            if extent > 1 and axis != profile_axis and axis not in region_axes
        ]
        if channel is not None and channel in region_axes:
            channel_count = sum(index in state.cut.get_indices(channel) for index in range(state.base.shape[channel]))
            is_complete = channel_count == state.base.shape[channel]
            parts.append("all channels" if is_complete else f"{format_count(channel_count, 'channel')} of the cut")
        return ", ".join(parts)

    def describe_unit(self) -> str:
        """Return a phrase such as "in K", or an empty string if the unit is unknown."""
        if (state := self._document.state) is None:
            return ""
        metadata = state.base.expression.source.metadata
        if get_physical_error(metadata):
            return "in stored values"
        return (
            f"in {escape_text(metadata.unit)}"
            if metadata.unit
            else "in physical units" * bool(metadata.scaling and not metadata.scaling.is_identity)
        )
