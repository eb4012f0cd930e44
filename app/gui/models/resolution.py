"""Applies a cut to its base view, and remembers the steps that read a file so that later edits need not repeat them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from slabcut.engine import Recipe, SlabcutError, View
from slabcut.engine.editing.cut import Cut
from slabcut.engine.editing.cut_recipe import DEFAULT_METHODS
from slabcut.engine.editing.index_sets import find_positions
from slabcut.engine.errors import CancelledError
from slabcut.engine.execution.computed import count_input_bytes, find_computed_source
from slabcut.engine.indexing.conditions import STATISTICS
from slabcut.engine.indexing.index_list import AxisIndices, take_indices, to_ascending
from slabcut.engine.operators.filtering import compute_frame_values, compute_kept_mask, resolve_filter
from slabcut.engine.operators.recipe import Step
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array

_MAX_REMEMBERED_COUNT = 16


class Resolution(NamedTuple):
    """The outcome of applying a cut. It is pending if that needs a read, which the GUI thread must not do."""

    result: View | None = None
    """The result, in whose recipe each filter is replaced by the list of frames that it keeps."""
    error_message: str = ""
    masked_base: View | None = None
    """The whole base view with the cut's mask, if there is one that applies to it."""
    filtered_indices: AxisIndices | None = None
    """The source indices that the cut's filter keeps, once they are known."""

    @property
    def is_pending(self) -> bool:
        """True if there is neither a result nor an error yet."""
        return self.result is None and not self.error_message

    def replace_filter(self, cut: Cut) -> Cut:
        """Return `cut` with the list of `filtered_indices` in place of its filter, which then needs no other scan.

        Return `cut` itself if those indices are unknown, or if a list cannot express the selection of their axis.
        """
        if cut.frame_filter is None or not self.filtered_indices:
            return cut
        axis, ascending = cut.frame_filter.axis, to_ascending(self.filtered_indices)
        is_padded = ascending[0] < 0 or ascending[-1] >= cut.shape[axis]
        if is_padded or (self.result is not None and axis in self.result.expression.longitude_origins):
            return cut
        return replace(cut.with_axis(axis, cut.axes[axis].with_indices(self.filtered_indices)), frame_filter=None)


class _ReadRequiredError(Exception):
    """A step needs to read a file, and no context was given for that."""


class _FrameValues(NamedTuple):
    """The `values` of a filter's subject at the source `indices`. `key` has everything else that they depend on."""

    key: object
    indices: AxisIndices
    values: Array


class CutResolver:
    """Resolves cuts of one `base` view, on the GUI thread and on one worker thread at once."""

    def __init__(self, base: View) -> None:
        """Create a resolver for cuts of `base`, which remembers nothing yet."""
        self.base = base
        # The lists are replaced and never modified, so that they need no lock.
        self._views: list[tuple[tuple[Step, ...], View]] = []
        self._frame_values: list[_FrameValues] = []
        self._masked_base = "", base

    def resolve_cut(
        self, cut: Cut, context: ExecutionContext | None = None, on_progress: Callable[[float], None] = lambda _: None
    ) -> Resolution:
        """Return the resolution of `cut`. Without a `context` nothing is read, so that it may be pending.

        `on_progress` receives the fraction of a filter's input that has been read.
        """
        resolution = Resolution(masked_base=self.base)
        try:
            resolution = resolution._replace(masked_base=self._get_masked_base(cut, context))
            view, steps = self.base, cut.recipe.steps
            filter_index = next((index for index, step in enumerate(steps) if step.op == "filter"), 0)
            if cut.frame_filter:
                view, steps = self._apply_steps(view, steps[:filter_index], context), steps[filter_index + 1 :]
                resolution = resolution._replace(filtered_indices=range(0))
                is_kept = self._evaluate_filter(cut, view, context, on_progress)
                kept_indices = take_indices(cut.get_indices(cut.frame_filter.axis), np.flatnonzero(is_kept))
                resolution = resolution._replace(filtered_indices=kept_indices)
                view = view[(*[slice(None)] * view.expression.axis_order.index(cut.frame_filter.axis), is_kept)]
            return resolution._replace(result=self._apply_steps(view, steps, context))
        except _ReadRequiredError:
            return resolution._replace(filtered_indices=resolution.filtered_indices or None)
        except CancelledError:
            raise
        except SlabcutError as error:
            return resolution._replace(error_message=str(error))

    def _get_masked_base(self, cut: Cut, context: ExecutionContext | None) -> View:
        """Return the base view with the mask of `cut`, or without it if the mask fits only the selection."""
        mask, masked_base = self._masked_base
        if not cut.mask or mask == cut.mask:
            return masked_base if cut.mask else self.base
        if context is None:
            raise _ReadRequiredError
        try:
            masked_base = self.base.apply(Recipe((Step.from_arguments("mask", source=cut.mask),)))
        except SlabcutError:  # the cut's own mask step reports an invalid mask
            masked_base = self.base
        self._masked_base = cut.mask, masked_base
        return masked_base

    def _apply_steps(self, view: View, steps: tuple[Step, ...], context: ExecutionContext | None) -> View:
        """Return `view` after `steps`, of which those that read a file need `context`.

        A mask or a reduction that was applied before gives the same view again, whose planes may still be cached.
        """
        key = view.recipe.steps
        for step in steps:
            key = (*key, step)
            if remembered_views := [other for other_key, other in self._views if other_key == key]:
                view = remembered_views[0]
                continue
            # A selection by value reads the coordinates of a computed source when it is applied.
            is_computed = find_computed_source(view.expression.source) is not None
            is_read = step.op in ("mask", "filter") or (step.op == "select" and is_computed)
            if is_read and context is None:
                raise _ReadRequiredError
            if context and step.op == "filter":
                view = view.apply(Recipe((resolve_filter(view.expression, context, **step.arguments),)))
            else:
                view = view.apply(Recipe((step,)))
            if is_read or step.op in DEFAULT_METHODS:
                self._views = [(key, view), *self._views[:_MAX_REMEMBERED_COUNT]]
        return view

    def _evaluate_filter(
        self, cut: Cut, view: View, context: ExecutionContext | None, on_progress: Callable[[float], None]
    ) -> Array:
        """Return the mask of the frames of `view` that pass the filter of `cut`. Raise `SlabcutError` if none does.

        Values that are not remembered are read with `context`, and `on_progress` receives the fraction of each scan.
        """
        assert cut.frame_filter is not None
        axis, conditions = cut.frame_filter
        indices, values_by_subject = cut.get_indices(axis), {}
        for subject in dict.fromkeys(condition.subject for condition in conditions):
            key = _create_key(cut, axis, subject)
            values = self._find_frame_values(key, indices)
            if values is None:
                if context is None:
                    raise _ReadRequiredError
                counter = _ProgressCounter(count_input_bytes(view.expression), on_progress)
                values = compute_frame_values(
                    view.expression,
                    subject,
                    view.expression.axis_order.index(axis),
                    replace(context, on_input_read=counter.add_bytes),
                )
                self.remember_frame_values(cut, axis, subject, indices, values)
            values_by_subject[subject] = values
        return compute_kept_mask(conditions, values_by_subject)

    def remember_frame_values(self, cut: Cut, axis: int, subject: str, indices: AxisIndices, values: Array) -> None:
        """Remember the `values` that a filter on `subject` compares in `cut`, at the source `indices` of `axis`."""
        entry = _FrameValues(_create_key(cut, axis, subject), indices, values)
        self._frame_values = [entry, *self._frame_values[:_MAX_REMEMBERED_COUNT]]

    def _find_frame_values(self, key: object, indices: AxisIndices) -> Array | None:
        """Return the remembered values with `key` at the source `indices`, or None unless all of those are known."""
        for entry in self._frame_values:
            if entry.key == key and (positions := find_positions(entry.indices, indices)) is not None:
                return entry.values[positions]
        return None


def _create_key(cut: Cut, axis: int, subject: str) -> object:
    """Return a value that is equal for two cuts like `cut` if `subject` has the same values along `axis` in both."""
    region = cut.mask, cut.fill_values, [cut.get_indices(other) for other in range(len(cut.axes)) if other != axis]
    return subject, axis, region if subject in STATISTICS else None


class _ProgressCounter:
    """Calls `on_progress` with the fraction of `total_bytes` that has been read, at each whole percent."""

    def __init__(self, total_bytes: int, on_progress: Callable[[float], None]) -> None:
        """Start counting at 0."""
        self._total_bytes, self._on_progress, self._read_bytes = max(1, total_bytes), on_progress, 0

    def add_bytes(self, size_bytes: int) -> None:
        """Count `size_bytes` more."""
        old_percent = 100 * self._read_bytes // self._total_bytes
        self._read_bytes += size_bytes
        if 100 * self._read_bytes // self._total_bytes > old_percent:
            self._on_progress(min(1.0, self._read_bytes / self._total_bytes))
