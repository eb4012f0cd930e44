"""Defers the steps of a view from its first filter on, since a filter must read values to find its shape."""

import os
from typing import NamedTuple

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.operators.recipe import Step
from slabcut.engine.operators.registry import OPERATORS

# If one of these fails on all frames, it fails on any subset of them too, and its result has the same axes.
_MONOTONIC_OPERATORS = ("bin", "resize", "reduce", "transpose", "expand_dims", "with_layout", "with_values", "astype")


class UnfilteredResult(NamedTuple):
    """What a deferred chain would give if its filters kept every frame, for finding errors before any value is read."""

    expression: ArrayExpression | None
    """None after a step whose result depends on the number of frames."""
    pid: int
    """The process that can use `expression`."""

    def apply_step(self, step: Step) -> "UnfilteredResult":
        """Return the result after `step`. Raise SlabcutError if `step` would fail whichever frames are kept."""
        spec, expression = OPERATORS[step.op], self.expression
        if expression is None or self.pid != os.getpid():
            return self
        if spec.resolve_function:
            spec.validate(expression, step.arguments)
            return self
        try:
            result = spec.apply(expression, step.arguments)
        except SlabcutError as error:
            if isinstance(error, UsageError) or step.op in _MONOTONIC_OPERATORS:
                raise
            result = None
        return self._replace(expression=result if step.op in _MONOTONIC_OPERATORS else None)
