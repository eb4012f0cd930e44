"""The positions and ranges of a selection: integers, percentages and `start:stop:step`."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.indexing.text_input import normalize_text

INTEGER_PATTERN = re.compile(r"[+-]?[0-9]{1,30}")
_PERCENT_PATTERN = re.compile(r"[+-]?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})\s*%")
_DEFAULT_HINT = "Write an index or start:stop:step, such as 5, 10:200:2 or 25%:75%."
_HINT_BY_PATTERN = {
    r"[;\n]|[0-9%]\s+[\w-]": "Put a comma between axes, and nothing inside a number.",
    r"^[\[(~{]|[\])}]$": "Write a list in square brackets, as in F=[7,23,40:50] or F=~[3,4].",
    r"[0-9](\s*-\s*|\.\.+)[0-9]": "Put a colon between the ends of a range, as in 10:200.",
    r"[0-9]\.[0-9]": "Write a fraction as in 25%, and a coordinate as in lat.value=-30.5:30.5.",
}


@dataclass(frozen=True)
class Percent:
    """A position or size as a percentage of an axis's extent."""

    value: Decimal

    def __str__(self) -> str:
        """Return the selection text, such as "25%"."""
        return f"{self.value:f}%"

    def to_index(self, extent: int) -> int:
        """Return the nearest index on an axis of `extent`, rounding halves up. A negative value counts from the end."""
        index = math.floor(abs(Fraction(self.value)) * extent / 100 + Fraction(1, 2))
        return max(0, extent - index) if self.value < 0 else index


Position: TypeAlias = int | Percent


class RangeSelector(NamedTuple):
    """A `start:stop:step` range with NumPy's rules, whose bounds may be percentages."""

    start: Position | None = None
    stop: Position | None = None
    step: int = 1

    def __str__(self) -> str:
        """Return "start:stop:step", omitting a bound that is None and a step of 1."""
        bounds_text = ":".join("" if bound is None else str(bound) for bound in (self.start, self.stop))
        return bounds_text if self.step == 1 else f"{bounds_text}:{self.step}"

    def to_slice(self, extent: int) -> slice:
        """Return the slice for an axis of `extent` elements."""
        start, stop = (
            bound.to_index(extent) if isinstance(bound, Percent) else bound for bound in (self.start, self.stop)
        )
        return slice(start, stop, self.step)


def parse_position(text: str) -> Position:
    """Parse an integer or a percentage. Otherwise raise UsageError with a hint at the likely mistake."""
    text = normalize_text(text)
    if INTEGER_PATTERN.fullmatch(text):
        return int(text)
    if _PERCENT_PATTERN.fullmatch(text):
        return Percent(Decimal(text[:-1]))
    hint = next((hint for pattern, hint in _HINT_BY_PATTERN.items() if re.search(pattern, text)), _DEFAULT_HINT)
    raise UsageError(f"{text[:80]!r} is not an integer or a percentage. {hint}")


def parse_range_or_position(text: str) -> RangeSelector | Position:
    """Parse an index or a `start:stop:step` range. Raise UsageError for other `text`, or a step of 0."""
    bounds = [parse_position(bound) if bound.strip().lower() not in ("", "none") else None for bound in text.split(":")]
    match bounds:
        case [int() | Percent() as index]:
            return index
        case [start, stop] | [start, stop, None]:
            return RangeSelector(start, stop)
        case [start, stop, int(step)] if step:
            return RangeSelector(start, stop, step)
        case [_, _, _]:
            raise UsageError(f"In the selection, the step of {text[:80]!r} must be a non-zero integer.")
    raise UsageError(f"The selection has {f'the part {text[:80]!r}' if text else 'an empty part'}. {_DEFAULT_HINT}")


def resolve_index(index: Position, extent: int, axis_name: str) -> int:
    """Return `index`, which may be negative or a percentage, as a non-negative integer below `extent`.

    Raise SlabcutError, naming `axis_name`, if it is out of bounds.
    """
    if isinstance(index, Percent):
        resolved_index = min(index.to_index(extent), extent - 1) if abs(index.value) <= 100 else extent
    else:
        resolved_index = index
    if not -extent <= resolved_index < extent:
        raise SlabcutError(f"Index {index} is outside {axis_name}, which has {extent:,} elements.")
    return resolved_index % extent
