"""The result of a reduction as a source."""

from collections.abc import Callable

from slabcut.engine.execution.computed import ComputedSource
from slabcut.engine.execution.reduction.gpu import reduce_on_gpu
from slabcut.engine.execution.reduction.inputs import ValidatedInput
from slabcut.engine.execution.reduction.runner import Reduction, run_reduction
from slabcut.engine.execution.reduction.tiling import compute_tiling
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.reducers import Reducer
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.types import Array, Selection, Shape, to_slice


class ReducedSource(ComputedSource):
    """One element for each whole bin of `input_expression`. Index i on an axis with the factor f covers i*f:(i+1)*f."""

    def __init__(self, reduction_input: ValidatedInput, factors: Shape, reducer: Reducer, metadata: ArrayMetadata):
        """Reduce the bins of the shape `factors` of `reduction_input` with `reducer`. `metadata` is the result's."""
        changed_axes = [axis for axis, factor in enumerate(factors) if factor > 1]
        super().__init__(reduction_input.expression, metadata, changed_axes)
        self.factors, self.reducer, self.input_validity = factors, reducer, reduction_input.validity
        self._tiling = compute_tiling(reduction_input.expression, factors, reducer)

    @property
    def reduction(self) -> Reduction:
        """Everything that determines the values."""
        reduction_input = ValidatedInput(self.input_expression, self.input_validity)
        return Reduction(reduction_input, self.factors, self.reducer, self.metadata.no_data, self._tiling)

    @property
    def working_bytes(self) -> int:
        """The memory that each thread of a read needs."""
        return self.reduction.working_bytes

    def map_selection(self, selection: Selection) -> ArrayExpression:
        """Return the part of `input_expression` from the first to the last bin of `selection`."""
        return self.input_expression.crop(
            to_slice(bins) if factor == 1 else slice(bins[0] * factor, (bins[-1] + 1) * factor)
            for bins, factor in zip(selection, self.factors, strict=True)
        )

    def read_selection(
        self,
        selection: Selection,
        out: Array,
        context: ExecutionContext,
        is_update_due: Callable[[], bool] | None = None,
    ) -> None:
        """Compute `selection` into `out`. Whenever `is_update_due` returns True, partial results are written too."""
        if not reduce_on_gpu(self, selection, out, context, is_update_due):
            record_read_path("reduction")
            run_reduction(self.reduction, selection, out, context, is_update_due)
