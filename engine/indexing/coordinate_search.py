"""Searches the coordinates of one axis for labels, intervals of numbers and nearest values."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.index_list import AxisIndices, create_indices
from slabcut.engine.indexing.parser import ValueSelector
from slabcut.engine.indexing.text_input import normalize_text
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.types import Array, IntArray

_MAX_LABELS_IN_ERROR = 8
_MAX_CACHED_ORDERS = 16


class ValueInterval(NamedTuple):
    """The coordinates that one bound denotes: the number `begin`, or a date's period up to `exclusive_end`."""

    begin: Fraction
    exclusive_end: Fraction | None = None


class MonotonicOrder(NamedTuple):
    """The direction of monotonic coordinates, and a sparse index for searching them."""

    is_descending: bool
    samples: Array
    """Every `config.coordinate_sample_stride`-th coordinate."""


class CoordinateSearch:
    """Searches the coordinates at the source `indices` for `selector`. Results are positions within `indices`."""

    def __init__(self, selector: ValueSelector, coordinate_index: CoordinateIndex, indices: AxisIndices) -> None:
        """Prepare to search for `selector` among the coordinates at `indices` of `coordinate_index`, reading none."""
        self.selector, self.coordinates, self.indices = selector, coordinate_index, indices
        self.axis_name = escape_text(selector.name)

    def create_error(self, message: str) -> SlabcutError:
        """Return an error whose text is the selector followed by `message`."""
        text = escape_text(str(self.selector))
        return SlabcutError(f"{text if len(text) <= 200 else text[:200] + '...'} {message}")

    def get_value(self, position: int) -> Any:
        """Return the coordinate at `position`."""
        return self.coordinates.get_value(self.indices[position])

    def find_matches(self, predicate: Callable[[Array], Any]) -> IntArray:
        """Scan all coordinates, and return the positions that satisfy `predicate`, which maps a block to a mask."""
        return np.flatnonzero(np.concatenate([*map(predicate, self.coordinates.iter_value_blocks(self.indices))]))

    @cached_property
    def _positions_by_label(self) -> dict[str, list[int]]:
        """The positions of the text coordinates, by their normalized and case-folded text."""
        positions = defaultdict(list)
        labels = (label for block in self.coordinates.iter_value_blocks(self.indices) for label in block)
        for position, label in enumerate(labels):
            positions[normalize_text(label).casefold()].append(position)
        return positions

    def find_label(self, text: str) -> int:
        """Return the position of the one label equal to `text`. Case is ignored if there is no exact match.

        Raise SlabcutError if no label or several match.
        """
        label = normalize_text(text)
        positions = self._positions_by_label.get(label.casefold(), [])
        positions = [
            position for position in positions if normalize_text(self.get_value(position)) == label
        ] or positions
        if len(positions) == 1:
            return positions[0]
        if positions:
            raise self.create_error(
                f"is ambiguous: {len(positions):,} elements are called {text!r}. Use {self.axis_name}.index."
            )
        example_labels = next(self.coordinates.iter_value_blocks(self.indices[:_MAX_LABELS_IN_ERROR]))
        ellipsis_suffix = ", ..." * (len(self.indices) > len(example_labels))
        raise self.create_error(
            f"matches nothing: there is no {text!r} among {', '.join(map(repr, example_labels))}{ellipsis_suffix}."
        )

    @cached_property
    def monotonic_order(self) -> MonotonicOrder | None:
        """The order of the coordinates, or None if they are not monotonic. The axis caches it for later searches."""
        cache, key = self.coordinates.axis.order_cache, (self.indices, config.coordinate_sample_stride)
        with contextlib.suppress(KeyError):
            return cast("MonotonicOrder | None", cache[key])
        if len(cache) >= _MAX_CACHED_ORDERS:
            cache.clear()
        order = cache[key] = self._scan_order()
        return order

    def _scan_order(self) -> MonotonicOrder | None:
        """Read all coordinates, and return their order, or None if they are not monotonic."""
        is_ascending = is_descending = True
        previous_value, samples, offset = np.empty(0, self.coordinates.coordinates.dtype), [], 0
        for block in self.coordinates.iter_value_blocks(self.indices):
            values, previous_value = np.concatenate([previous_value, block]), block[-1:]
            is_ascending &= bool(np.all(values[1:] >= values[:-1]))
            is_descending &= bool(np.all(values[1:] <= values[:-1]))
            if not (is_ascending or is_descending):
                return None
            samples.append(block[-offset % config.coordinate_sample_stride :: config.coordinate_sample_stride].copy())
            offset += len(block)
        return MonotonicOrder(not is_ascending, np.concatenate(samples))

    def find_in_range(self, low: ValueInterval | None, high: ValueInterval | None) -> AxisIndices:
        """Return the ascending positions of the coordinates from `low` to `high`, inclusive. None is unbounded."""

        def is_above_low(values: Array) -> Array:
            """Return the mask of the `values` at or above `low`. It is all True if `low` is None."""
            return self._is_at_least(values, low.begin) if low else np.ones(len(values), bool)

        def is_below_high(values: Array) -> Array:
            """Return the mask of the `values` up to `high` and through its period. All are True without `high`."""
            if high is None:
                return np.ones(len(values), bool)
            is_before_end = high.exclusive_end is not None and ~self._is_at_least(values, high.exclusive_end)
            return self._is_at_most(values, high.begin) | is_before_end

        if (order := self.monotonic_order) is None:
            return create_indices(self.find_matches(lambda values: is_above_low(values) & is_below_high(values)))
        low_range, high_range = (
            self._find_matching_range(order, predicate) for predicate in (is_above_low, is_below_high)
        )
        return range(max(low_range.start, high_range.start), min(low_range.stop, high_range.stop))

    def _find_matching_range(self, order: MonotonicOrder, predicate: Callable[[Array], Array]) -> range:
        """Return the positions that satisfy `predicate`, whose result changes at most once along the axis.

        The samples in `order` locate the change, so only the coordinates between two samples are read.
        """
        sample_mask = predicate(order.samples)
        start = (np.count_nonzero(sample_mask == sample_mask[0]) - 1) * config.coordinate_sample_stride
        window_values = np.concatenate(
            [*self.coordinates.iter_value_blocks(self.indices[start : start + config.coordinate_sample_stride])]
        )
        transition_index = int(start + np.count_nonzero(predicate(window_values) == sample_mask[0]))
        return range(transition_index) if sample_mask[0] else range(transition_index, len(self.indices))

    def _is_at_least(self, values: Array, bound: Fraction) -> Array:
        """Return the mask of `values >= bound`, allowing for the rounding error of floats."""
        if values.dtype.kind != "f":
            return values >= math.ceil(bound)
        with np.errstate(over="ignore"):
            rounded_bound = values.dtype.type(float(bound))
        return np.asarray(
            (values >= rounded_bound) | (values + self.coordinates.compute_tolerance(values) >= float(bound))
        )

    def _is_at_most(self, values: Array, bound: Fraction) -> Array:
        """Return the mask of `values <= bound`, allowing for the rounding error of floats."""
        return self._is_at_least(-values, -bound) if values.dtype.kind == "f" else values <= math.floor(bound)

    def find_nearest(self, target: Fraction, period: int | None = None) -> int:
        """Return the position of the coordinate nearest to `target`, modulo `period` if given. A tie takes the larger.

        Raise SlabcutError if no coordinate is finite.
        """

        def compute_offset(value: Any, origin: Any) -> Any:
            """Return `value - origin`, reduced to within half of `period`."""
            return value - origin if period is None else (value - origin + period // 2) % period - period // 2

        if period is None and self.monotonic_order:
            above = self.find_in_range(ValueInterval(target), None) or range(len(self.indices))
            neighbors = {above[0] - 1, above[0], above[-1], above[-1] + 1}
            candidates = [position for position in sorted(neighbors) if 0 <= position < len(self.indices)]
        else:
            candidates, start = [], 0
            for block in self.coordinates.iter_value_blocks(self.indices):
                with np.errstate(invalid="ignore"):
                    offsets = compute_offset(block.astype("f8"), float(target))
                for distances in (np.where(offsets >= 0, offsets, np.inf), np.where(offsets < 0, -offsets, np.inf)):
                    candidates.append(start + int(distances.argmin()))
                start += len(block)
        exact_offsets = {
            position: compute_offset(Fraction(float(value) if value.dtype.kind == "f" else int(value)), target)
            for position in candidates
            if np.isfinite(value := self.get_value(position))
        }
        if not exact_offsets:
            raise self.create_error(f"matches nothing: all coordinates of {self.axis_name} are missing.")
        return min(exact_offsets, key=lambda position: (abs(exact_offsets[position]), -exact_offsets[position]))
