"""Describes the element-wise steps of an expression as data, so that a device can apply them to the stored values."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from slabcut.engine.expression import ArrayExpression, CastStage
from slabcut.engine.model.metadata import Scaling
from slabcut.engine.model.validity import Validity
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, DType, Slices

GPU_METHODS = ("sum", "mean", "min", "max", "std")
"""The reductions that may follow the steps on the GPU, in the order of `Method` in reduce.cu."""

ReadMask: TypeAlias = Callable[[Slices, ExecutionContext], Array | None]
"""Returns a Boolean array that broadcasts to the given slices and is True where they are masked, or None."""


class ScalingStep(NamedTuple):
    """The conversion to physical values of `dtype` by the uniform `scaling`, with NaN where `validity` rejects one."""

    scaling: Scaling
    validity: Validity
    dtype: DType


class MaskStep(NamedTuple):
    """The replacement of the elements that `read_mask` marks with `fill_value`, a 0-D array of the values' type."""

    read_mask: ReadMask
    fill_value: Array

    @property
    def dtype(self) -> DType:
        return self.fill_value.dtype


Step: TypeAlias = CastStage | ScalingStep | MaskStep


class ElementwiseSource(ABC):
    """A source each of whose values depends only on one element of another source."""

    @abstractmethod
    def split_step(self, expression: ArrayExpression) -> tuple[ArrayExpression, Step] | None:
        """Return the input of `expression`, a selection of this source without stages, and the step that follows it.

        Return None if no `Step` describes it.
        """


def split_steps(expression: ArrayExpression) -> tuple[ArrayExpression, list[Step]]:
    """Return an expression of the same shape as `expression`, and the steps that turn its values into those."""
    steps: list[Step] = []
    while True:
        stages, source = expression.stages, expression.source
        if stages and isinstance(cast := stages[-1], CastStage):
            expression = replace(expression, stages=stages[:-1], dtype=cast.input_expression.dtype)
            steps.insert(0, cast)
        elif not stages and isinstance(source, ElementwiseSource) and (parts := source.split_step(expression)):
            expression = parts[0]
            steps.insert(0, parts[1])
        else:
            return expression, steps
