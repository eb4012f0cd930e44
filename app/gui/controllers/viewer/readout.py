"""Formats the status bar readout: the position and the exact value under the pointer."""

import operator
from functools import partial
from typing import Any

import numpy as np
from PySide6.QtCore import QObject, Signal

from slabcut.app.gui.controllers.viewer.captions import format_position, get_axis_letter
from slabcut.app.gui.controllers.viewer.pane import IMAGE, LINE, PaneController
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.document import Document
from slabcut.app.gui.task_queue import TaskQueue
from slabcut.engine.execution.computed import find_computed_source
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import format_value
from slabcut.engine.operators.scaling import PhysicalSource
from slabcut.engine.preview.label_planes import add_labels
from slabcut.engine.preview.result_indices import find_stored_range
from slabcut.engine.preview.values import Tile, ValueTransform
from slabcut.engine.runtime.context import ExecutionContext


class ReadoutController(QObject):
    """Emits `changed` with the readout text when the pointer moves over a pane or the pane's data changes."""

    changed = Signal(str)

    def __init__(self, document: Document, viewer: ViewerController, queue: TaskQueue) -> None:
        """Track the pointer over the panes of `viewer`. Values that no pane holds exactly are read on `queue`."""
        super().__init__()
        self._document, self._viewer, self._queue = document, viewer, queue
        document.base_changed.connect(partial(self._update_readout, viewer.source, None))
        for controller in viewer.pane_controllers:
            controller.updated.connect(partial(self._on_pane_updated, controller))
            controller.pane.canvas.hovered.connect(partial(self._update_readout, controller))
            controller.pane.plot_created.connect(partial(self._connect_plot, controller))

    def _connect_plot(self, controller: PaneController) -> None:
        """Update the readout whenever the pointer moves over the plot in `controller`'s pane."""
        controller.pane.plot.hovered.connect(partial(self._update_readout, controller))

    def _on_pane_updated(self, controller: PaneController) -> None:
        """Refresh the readout if the pointer is over `controller`'s image, since its value may have changed."""
        if pointer := controller.pane.canvas.pointer:
            self._update_readout(controller, pointer)

    def _update_readout(self, controller: PaneController, pointer: tuple[int, int] | int | None) -> None:
        """Emit the readout for `pointer` in `controller`'s pane: (row, column), a plot index, or None to clear it.

        A value that the pane does not hold is read in the background, and emitted when it arrives.
        """
        self._queue.cancel(self)
        expression, coords = controller.expression, (pointer,) if isinstance(pointer, int) else pointer or ()
        shape = expression.shape[: {LINE: 1, IMAGE: 2}.get(controller.kind, 0)] if expression else ()
        if expression is None or not coords or len(coords) != len(shape) or any(map(operator.ge, coords, shape)):
            self.changed.emit("")
            return
        show_value = partial(self._emit_text, self._format_position(controller, coords))
        value = controller.pane.canvas.get_value(*coords) if len(coords) == 2 else None
        tile = controller.pane.canvas.tiles[-1] if value is not None else None
        is_masked = tile is not None and tile.full_mask is not None and tile.full_mask[coords].any()
        suffix = " (masked)" * bool(is_masked) + (_describe_label(tile, coords) if tile else "")
        show_value("…" if value is None else _describe_value(expression, value) + suffix)
        # A plot holds only floats, and an overview only a subsample. A projection that is still running is not awaited.
        if value is None and not (controller.is_loading and find_computed_source(expression.source)):
            element, cache = expression.crop(tuple(slice(index, index + 1) for index in coords)), self._viewer.cache
            layer = controller.color_spec.labels if controller.kind == IMAGE else None

            def read_value(context: ExecutionContext, _: object) -> str:
                """Return the value and any label of `element` as text, read in `context`."""
                pixel = Tile(cache.read(element, context), range(1), range(1))
                label_text = _describe_label(add_labels(pixel, element, layer, cache, context), (0, 0))
                return _describe_value(expression, pixel.values[(0,) * len(coords)]) + label_text

            self._queue.submit(self, read_value, show_value, lambda error: show_value(f"unknown. {error}"))

    def _format_position(self, controller: PaneController, coords: tuple[int, ...]) -> list[str]:
        """Return one label such as "H = 12" for each index in `coords`, a position in `controller`'s pane."""
        state, result, expression = self._document.state, self._document.result, controller.expression
        if state is None or expression is None:
            return []
        layout = result.layout if controller is self._viewer.result and result is not None else state.cut.layout
        return [
            format_position(
                state.cut,
                source_axis,
                find_stored_range(expression.source, source_axis, expression.ranges[source_axis][index]),
                letter=get_axis_letter(layout, axis),
                result_index=index,
            )
            for axis, source_axis, index in zip(
                self._viewer.planes.get(controller, ()), expression.axis_order, coords, strict=False
            )
        ]

    def _emit_text(self, position_labels: list[str], value: str) -> None:
        """Emit `changed` with `position_labels` followed by "value = " and `value`."""
        self.changed.emit("   ".join([*position_labels, f"value = {value}"]))


def _describe_label(tile: Tile, coords: tuple[int, ...]) -> str:
    """Return the readout's text for the label at the pixel `coords`, or "" if `tile` has none there."""
    row, column = coords
    if tile.labels is None or row not in tile.rows or column not in tile.columns:
        return ""
    if tile.unreadable_regions and not tile.labels[tile.rows.index(row), tile.columns.index(column)]:
        return ""  # 0 may stand for an unreadable label
    return f"   label = {format_value(tile.labels[tile.rows.index(row), tile.columns.index(column)])}"


def _describe_value(expression: ArrayExpression, value: Any) -> str:
    """Return the element `value` of `expression` as text, with its physical value if the file defines a scaling."""
    stored, transform = np.asarray(value), ValueTransform.from_expression(expression)
    text = format_value(transform.reinterpret_unsigned(stored)[()])
    if isinstance(expression.source, PhysicalSource):
        return f"{text} (physical)"
    if transform.scaling is None or expression.casts:
        return text
    physical = transform.to_real(stored.reshape(-1))
    return f"{text}   physical = {', '.join(f'{element:.7g}' for element in physical.tolist())}"
