"""Parses, formats and applies the conditions of a frame filter, such as "mean > 1.5". No code is evaluated."""

import math
import operator
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from slabcut.engine.errors import UsageError
from slabcut.engine.indexing.text_input import normalize_text
from slabcut.engine.model.layout import Layout
from slabcut.engine.types import Array

STATISTICS = ("mean", "sum", "min", "max", "std")
MAX_FILTER_LENGTH = 4000

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_OPERATOR_TRANSLATION = str.maketrans({"\u2264": "<=", "\u2265": ">=", "\u2260": "!="})
_SUBJECT_PATTERN = re.compile(r"""\s*+("[^"]*"|'[^']*'|[^<>=!]*+)\s*+([<>=!]*+)""")
_NUMBER_PATTERN = re.compile(r"[+-]?(?:[0-9]{1,40}\.?[0-9]{0,400}|\.[0-9]{1,400})(?:e[+-]?[0-9]{1,3})?")
_CONJUNCTION_PATTERN = re.compile(r"(?<!\S)and(?!\S)|\Z", re.IGNORECASE)
_EXAMPLE = 'as in "mean > 1.5" or "/entry/image_key == 0"'


class Condition(NamedTuple):
    """The comparison `subject operator threshold`. `subject` is one of `STATISTICS`, or the path of a dataset."""

    subject: str
    operator: str
    threshold: int | float

    def __str__(self) -> str:
        """Return the filter text, such as "mean > 1.5", with the path in quotes if the parser needs them."""
        subject = self.subject
        if re.search(r"""[<>=!]|^["'\s]|\s$""", subject) or _NUMBER_PATTERN.fullmatch(subject):
            subject = f"'{subject}'" if '"' in subject else f'"{subject}"'
        return f"{subject} {self.operator} {self.threshold}"

    def evaluate(self, values: Array) -> Array:
        """Return the mask of the `values` of the subject that pass. NaN never does, not even with "!="."""
        values = values.astype(np.uint8) if values.dtype.kind == "b" else values
        with np.errstate(over="ignore"):  # as in NumPy, the threshold is rounded to a narrower float type
            return np.asarray(_COMPARISONS[self.operator](values, self.threshold) & ~np.isnan(values))


def find_frame_axis(layout: Layout) -> int:
    """Return the axis that a filter applies to by default: F in `layout`, or else T, or else the first."""
    return next((layout.index(letter) for letter in "FT" if letter in layout), 0)


def format_conditions(conditions: Iterable[Condition]) -> str:
    """Return the filter text that requires all of `conditions`."""
    return " and ".join(map(str, conditions))


def parse_conditions(text: object) -> tuple[Condition, ...]:
    """Return the conditions of the filter `text`, which are joined by "and". Raise UsageError if it is malformed."""
    if not isinstance(text, str):
        raise UsageError(f"A filter's `condition` must be a string, {_EXAMPLE}; got {repr(text)[:80]}.")
    if len(text) > MAX_FILTER_LENGTH:
        raise UsageError(f"The filter has {len(text):,} characters; the limit is {MAX_FILTER_LENGTH:,}.")
    text = normalize_text(text).translate(_OPERATOR_TRANSLATION)
    if re.fullmatch(r""""[^"]*"|'[^']*'""", text):
        text = text[1:-1]
    conditions, position = [], 0
    while True:
        subject_match = _SUBJECT_PATTERN.match(text, position)
        conjunction_match = subject_match and _CONJUNCTION_PATTERN.search(text, subject_match.end())
        assert subject_match
        assert conjunction_match
        threshold_text = text[subject_match.end() : conjunction_match.start()].strip()
        conditions.append(_parse_condition(subject_match[1].strip(), subject_match[2], threshold_text))
        if not conjunction_match[0]:
            return tuple(conditions)
        position = conjunction_match.end()


def _parse_condition(subject: str, operator_text: str, threshold_text: str) -> Condition:
    """Return the condition with the texts of its `subject`, operator and threshold. Raise UsageError for a bad one."""
    if not operator_text:
        description = f"has {subject[:80]!r} without a comparison" if subject else "has an empty condition"
        raise UsageError(f"The filter {description}. Write it {_EXAMPLE}.")
    if not subject.strip("\"'") or _NUMBER_PATTERN.fullmatch(subject):
        raise UsageError(
            f"In the filter, the left side of {operator_text} must be {', '.join(STATISTICS)} or the path of a "
            f'dataset; got {subject[:80]!r}. Write two limits as "mean > 1 and mean < 2".'
        )
    if (operator_text := "==" if operator_text == "=" else operator_text) not in _COMPARISONS:
        raise UsageError(f"In the filter, {operator_text[:20]!r} is not one of {' '.join(_COMPARISONS)}.")
    if re.fullmatch(r""""[^"]*"|'[^']*'""", subject):
        subject = f"./{subject[1:-1]}" if subject[1:-1].lower() in STATISTICS else subject[1:-1]
    elif subject.lower() in STATISTICS:
        subject = subject.lower()
    return Condition(subject, operator_text, _parse_threshold(threshold_text))


def _parse_threshold(text: str) -> int | float:
    """Parse the finite number `text`, "true" or "false". An integer stays exact. Raise UsageError for other text."""
    token = {"true": "1", "false": "0"}.get(text.lower(), text.lower())
    if _NUMBER_PATTERN.fullmatch(token) and math.isfinite(float(token)):
        return int(token) if token.lstrip("+-").isdigit() else float(token)
    has_other_condition = re.search(r"[<>=]|\bor\b", token)
    hint = 'Join conditions with "and".' if has_other_condition else "Write it as in 1500 or 1.5e3."
    raise UsageError(f"In the filter, the threshold {text[:80]!r} is not a finite number. {hint}")
