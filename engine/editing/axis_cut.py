"""The selection on one axis, in the units that the user chose: elements or percent, and end or size."""

from __future__ import annotations

from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.indexing.bounds import compute_named_bounds
from slabcut.engine.indexing.index_list import (
    MAX_LIST_LENGTH,
    AxisIndices,
    create_indices,
    to_ascending,
    to_index_array,
)
from slabcut.engine.indexing.list_selector import ListSelector
from slabcut.engine.indexing.parser import CenterSelector, ValueSelector
from slabcut.engine.indexing.positions import Percent, Position, RangeSelector, resolve_index

_MAX_PERCENT_DECIMALS = 12

IndexSelector: TypeAlias = RangeSelector | Position | ListSelector


@dataclass(frozen=True)
class AxisCut:
    """The range, list or index that is selected on an axis of `extent` elements. `with_` methods return a copy."""

    extent: int
    start: Position | None = None
    stop: Position | None = None
    """The end, or the size if `stop_is_size`."""
    step: int = 1
    uses_slice_rules: bool = False
    """True if `start` and `stop` follow the `slice` operator, and so may be out of bounds, instead of NumPy."""
    stop_is_size: bool = False
    index: Position | None = None
    """If set, this element is selected and the axis is removed. The range applies again when it is unset."""
    squeeze: bool = False
    """True if the range has one element and the axis is removed."""
    original_input: tuple[ValueSelector | CenterSelector, IndexSelector] | None = None
    """The value or center selector that the user typed, and the indices that it resolved to."""
    index_list: ListSelector | None = None
    """If set, these indices are selected instead of the range."""

    @property
    def selector(self) -> IndexSelector:
        """The index, list or range as the `select` operator takes it."""
        if self.index is not None:
            return self.index
        return self.index_list or RangeSelector(self.start, self.stop, self.step)

    @cached_property
    def listed_indices(self) -> AxisIndices | None:
        """The indices of `index_list`, or None if a range or an index is selected instead."""
        if self.index_list is None or self.index is not None:
            return None
        # The `select` step reports a Boolean mask of another length, as after the axis grew.
        return create_indices(replace(self.index_list, extent=None).to_indices(self.extent, "the axis"))

    @property
    def original_selector(self) -> ValueSelector | CenterSelector | None:
        """The value or center selector that the user typed, or None once the indices have been edited."""
        if self.original_input is None or (self.uses_slice_rules and self.index is None):
            return None
        return self.original_input[0] if self.original_input[1] == self.selector else None

    def with_selector(
        self, selector: IndexSelector, original_selector: ValueSelector | CenterSelector | None = None
    ) -> AxisCut:
        """Return a copy that selects `selector`, which was resolved from `original_selector` if that is given."""
        if isinstance(selector, RangeSelector):
            axis_cut = AxisCut(self.extent, *selector)
        elif isinstance(selector, ListSelector):
            axis_cut = AxisCut(self.extent, index_list=selector)
        else:
            axis_cut = replace(self, index=selector, squeeze=False)
        return replace(axis_cut, original_input=(original_selector, selector) if original_selector else None)

    def with_indices(self, indices: AxisIndices) -> AxisCut:
        """Return a copy that selects the non-empty, in-bounds `indices`, as a range if they are consecutive.

        After the whole axis or a complement, ascending indices become a complement, so the recipe names the exclusions.
        """
        if isinstance(indices, range) and indices.step == 1:
            return AxisCut(self.extent).with_bounds(indices.start, indices.stop)
        is_complement = self.is_full_range or bool(self.index_list and self.index_list.is_complement)
        if is_complement and self.extent < 2 * len(indices) and indices == to_ascending(indices):
            excluded = np.delete(np.arange(self.extent), to_index_array(indices))
            return self.with_selector(ListSelector.from_indices(excluded, is_complement=True))
        return self.with_selector(ListSelector.from_indices(to_index_array(indices)))

    @property
    def is_full_range(self) -> bool:
        """True if no start, stop, list or index is set and the step is 1, so that the whole axis is selected."""
        return self.selector == RangeSelector()

    @property
    def is_removed(self) -> bool:
        """True if the result lacks this axis, because it is indexed or squeezed."""
        return self.squeeze or self.index is not None

    @property
    def uses_percent(self) -> bool:
        """True if `start` or `stop` is a percentage."""
        return isinstance(self.start, Percent) or isinstance(self.stop, Percent)

    @property
    def slice_arguments(self) -> dict[str, float]:
        """`start` and `stop` as arguments of the `slice` operator, such as {"rel_start": 0.25, "shape": 64}."""
        arguments: dict[str, float] = {}
        for name, value in (("start", self.start), ("shape" if self.stop_is_size else "end", self.stop)):
            if isinstance(value, Percent):
                arguments[f"rel_{name}"] = float(value.value / 100)
            elif value is not None:
                arguments[name] = value
        return arguments

    @property
    def bounds(self) -> tuple[int, int]:
        """The begin and exclusive end in elements, before the step and the out-of-bounds policy apply."""
        if self.index is not None:
            index = resolve_index(self.index, self.extent, "the axis")
            return index, index + 1
        if (indices := self.listed_indices) is not None:
            return (to_ascending(indices)[0], to_ascending(indices)[-1] + 1) if indices else (0, 0)
        if self.uses_slice_rules:
            return compute_named_bounds(self.extent, "the axis", self.slice_arguments)
        indices = range(self.extent)[RangeSelector(self.start, self.stop, self.step).to_slice(self.extent)]
        begin, end = (indices.start, indices.stop) if self.step > 0 else (indices.stop + 1, indices.start + 1)
        return begin, max(begin, end)

    def with_bounds(self, begin: int, end: int, *, use_slice_rules: bool = False) -> AxisCut:
        """Return a copy that selects the indices `begin:end`. A bound that is a `Percent` remains one.

        With `use_slice_rules`, the bounds may lie outside the axis. A single `index` moves to `begin` if `begin:end`
        has one element. An ascending index list becomes `begin:end` without the indices that it skipped, so it can
        grow. Any other list is replaced by the range.
        """
        if self.index is not None and end - begin == 1 and 0 <= begin < self.extent:
            return replace(self, index=begin)
        if (listed := self.listed_indices) and listed == to_ascending(listed) and end - begin <= MAX_LIST_LENGTH:
            gaps = np.setdiff1d(np.arange(*self.bounds), to_index_array(listed), assume_unique=True)
            indices = create_indices(np.setdiff1d(np.arange(begin, end), gaps, assume_unique=True))
            if 0 < len(indices) < end - begin and begin >= 0 and end <= self.extent:
                return self.with_indices(indices)
        use_slice_rules = use_slice_rules or self.stop_is_size or self.step < 0
        is_full_range = (begin, end) == (0, self.extent) and not self.stop_is_size
        start, stop = begin, end - begin if self.stop_is_size else end
        axis_cut = AxisCut(self.extent, start, stop, self.step, use_slice_rules, self.stop_is_size)
        if isinstance(self.start, Percent):
            axis_cut = axis_cut._with_percent_bound("start", start)
        elif is_full_range or not (begin or use_slice_rules):
            axis_cut = replace(axis_cut, start=None)
        if isinstance(self.stop, Percent):
            axis_cut = axis_cut._with_percent_bound("stop", stop)
        elif is_full_range or (end == self.extent and not use_slice_rules):
            axis_cut = replace(axis_cut, stop=None)
        return replace(axis_cut, squeeze=self.squeeze and len(range(begin, end)[:: self.step]) == 1)

    def _with_percent_bound(self, bound_name: Literal["start", "stop"], element_count: int) -> AxisCut:
        """Return a copy with `bound_name`, now `element_count`, as the shortest percentage that gives the same bounds.

        Return `self` if there is no such percentage.
        """
        for decimal_count in range(_MAX_PERCENT_DECIMALS if self.extent else 0):
            percent = Percent(round(Decimal(100 * element_count) / self.extent, decimal_count))
            axis_cut = replace(self, start=percent) if bound_name == "start" else replace(self, stop=percent)
            try:
                if axis_cut.bounds == self.bounds:
                    return axis_cut
            except SlabcutError:  # the rounded bound crosses the other bound
                continue
        return self

    def with_units(self, *, use_percent: bool, stop_is_size: bool, use_slice_rules: bool = False) -> AxisCut:
        """Return a copy with the same bounds, in percent or elements, and with `stop` as a size or an end."""
        unit = Percent(Decimal(0)) if use_percent else None
        return replace(self, start=unit, stop=unit, stop_is_size=stop_is_size).with_bounds(
            *self.bounds, use_slice_rules=use_slice_rules
        )

    def with_step(self, step: int, *, use_slice_rules: bool = False) -> AxisCut:
        """Return a copy with the same bounds and the given `step`."""
        return replace(self, step=step).with_bounds(*self.bounds, use_slice_rules=use_slice_rules)
