"""Reads the mask under the displayed plane, which is usually the same for every frame."""

from slabcut.engine.execution import reader
from slabcut.engine.execution.masks import select_mask
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import Mask
from slabcut.engine.types import Array


class PlaneMaskReader:
    """Reads masks, and keeps the last one."""

    def __init__(self) -> None:
        """Create a reader that has read nothing."""
        self._last: tuple[object, Array | None] = None, None

    def read_mask(self, plane: ArrayExpression, mask: Mask | None, context: ExecutionContext) -> Array | None:
        """Return the part of `mask` under `plane` in a shape that broadcasts to it, or None if nothing is masked.

        `mask` has the axes of the source of `plane`, and is read with `context`.
        """
        if mask is None:
            return None
        expression = select_mask(plane, mask)
        last_key, values = self._last
        if (key := (mask, expression.ranges, expression.axis_order, plane.stages)) != last_key:
            values = reader.read(expression, context.create_fetch_context())
            self._last = key, (values := values if values.any() else None)
        return values
