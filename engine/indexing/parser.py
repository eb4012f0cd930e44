"""Parses and formats selections such as "10:200:2, 0, -512:" or "F=10:200:2, H=25%:75%". No code is evaluated."""

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Literal, NamedTuple, cast

import numpy as np

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.indexing.list_selector import LIST_PATTERN, ListSelector, parse_list
from slabcut.engine.indexing.positions import (
    INTEGER_PATTERN,
    Percent,
    Position,
    RangeSelector,
    parse_position,
    parse_range_or_position,
)
from slabcut.engine.indexing.text_input import normalize_text, strip_delimiters
from slabcut.engine.model.calendar import DATE_PATTERN
from slabcut.engine.types import MAX_RANK, MAX_RECIPE_BYTES

MAX_SELECTION_LENGTH = 10_000
"""The limit on the characters of a selection, apart from its lists of indices."""
_MAX_VALUE_LIST_LENGTH = 10_000
_MAX_VALUE_TEXT_LENGTH = 30 * _MAX_VALUE_LIST_LENGTH

_QUOTED_PATTERN = re.compile(r""""[^"]*"|'[^']*'""")
_INDEX_LIST_PATTERN = re.compile(r"\[(?:packed:[\w-]*+|[-+0-9:,%.\s]*+)\]")
_BRACKETED_REGEX = rf"\[(?:(?<=[\[,])\s*+(?:{_QUOTED_PATTERN.pattern})|[^\[\]])*+\]"
_ITEM_PATTERN = re.compile(rf"((?:[=:]\s*+(?:{_QUOTED_PATTERN.pattern})|{_BRACKETED_REGEX}|[^,])*+),")
_VALUE_ITEM_PATTERN = re.compile(rf"\s*+({_QUOTED_PATTERN.pattern}|[^,]*+)\s*+,")
_BOUND_PATTERN = re.compile(rf"\s*(?P<end>{_QUOTED_PATTERN.pattern}|{DATE_PATTERN.pattern}|[^:]*)\s*:")
_KEY_PATTERN = re.compile(r"(.*)\.\s*(index|value|nearest)s?", re.IGNORECASE | re.DOTALL)
_NUMPY_ITEM_REGEX = "(?:N|(?:N)?:(?:N)?(?::(?:-?[1-9][0-9]{0,29})?)?)".replace("N", INTEGER_PATTERN.pattern)
_NUMPY_KEY_PATTERN = re.compile(rf"{_NUMPY_ITEM_REGEX}(?:, {_NUMPY_ITEM_REGEX}){{0,{MAX_RANK}}}")


@dataclass(frozen=True)
class CenterSelector:
    """Selects `size` elements from the middle of an axis. If the remainder is odd, the extra element is at the end."""

    size: Position

    def __str__(self) -> str:
        """Return the selection text, such as "center:224"."""
        return f"center:{self.size}"

    def to_range_selector(self, extent: int, axis_name: str) -> RangeSelector:
        """Return the centered range on an axis of `extent`. Raise SlabcutError, naming `axis_name`, if it is larger."""
        size = self.size.to_index(extent) if isinstance(self.size, Percent) else self.size
        if size > extent:
            raise SlabcutError(f"{self} does not fit {axis_name}, which has {extent:,} elements.")
        start = (extent - size) // 2
        return RangeSelector(start, start + size)


@dataclass(frozen=True)
class ValueSelector:
    """Selects on the axis `name` by coordinate.

    `bounds` is the unparsed text of one coordinate, or of the two ends of a range, either of which may be empty, or
    with `is_list` of each item. The `kind` "nearest" takes the nearest coordinate instead of an equal one.
    """

    name: str
    bounds: tuple[str, ...]
    step: int = 1
    kind: Literal["value", "nearest"] = "value"
    is_list: bool = False
    is_complement: bool = False
    """True if every element but the listed ones is selected."""

    def __str__(self) -> str:
        """Return the selection text, such as "lat.value=0:30", with bounds quoted where the parser needs it."""
        if self.is_list:
            items = [
                f'"{bound}"' if ":" in bound and '"' not in bound else _quote_bound(bound) for bound in self.bounds
            ]
            return f"{self.name}.{self.kind}={'~' * self.is_complement}[{','.join(items)}]"
        parts = [*map(_quote_bound, self.bounds), *[str(self.step)] * (self.step != 1)]
        # After an unquoted time, the step would be parsed as minutes or seconds.
        if self.step != 1 and DATE_PATTERN.fullmatch(self.bounds[-1]):
            parts[-2] = f'"{parts[-2]}"' if re.search("[Tt ]", parts[-2]) else parts[-2]
        return f"{self.name}.{self.kind}={':'.join(parts)}"


def _quote_bound(bound: str) -> str:
    """Return the coordinate text `bound`, in quotes if the parser would otherwise misread it."""
    if (
        not bound
        or DATE_PATTERN.fullmatch(bound)
        or not (re.search(r"""[,:=\[\]]|^["'(~]|^\s|\s$""", bound) or bound.lower() == "none")
    ):
        return bound
    return f"'{bound}'" if '"' in bound else f'"{bound}"'


class SelectionItem(NamedTuple):
    """One comma-separated part of a selection. A `selector` of None inserts an axis; `name` is empty if positional."""

    selector: RangeSelector | Position | CenterSelector | ListSelector | ValueSelector | EllipsisType | None
    name: str = ""
    unqualified_text: str | None = None
    """The text after a name that has neither `.index` nor `.value`."""
    error_message: str = ""
    """Why `unqualified_text` is not an index. It may be a valid coordinate, so `assign_axes` chooses the error."""

    def __str__(self) -> str:
        """Return the item as selection text, such as "10:20", "F=5", "..." or "None"."""
        text = "..." if self.selector is ... else str(self.selector)
        return f"{self.name}={text}" if self.name and not isinstance(self.selector, ValueSelector) else text


def format_selection(items: Iterable[SelectionItem]) -> str:
    """Return the selection text for `items`, in which positional items must precede named ones."""
    return join_selection_parts(list(map(str, items)))


def join_selection_parts(parts: list[str]) -> str:
    """Return the selection text that has `parts`, the texts of its items."""
    text = ", ".join(parts)
    # Brackets around a whole selection mean NumPy's `data[7, 23]`, so a list that stands alone needs another part.
    return f"{text}, ..." if len(parts) == 1 and text[:1] + text[-1:] == "[]" else text


def parse_numpy_key(text: object) -> list[slice | int] | None:
    """Parse `text` if it has only integers and slices as `format_index_key` writes them, or else return None.

    This is the fast path for loops over frames, for which `parse_selection` is too slow.
    """
    if not (isinstance(text, str) and _NUMPY_KEY_PATTERN.fullmatch(text)):
        return None
    return [
        slice(*[int(bound) if bound else None for bound in part.split(":")]) if ":" in part else int(part)
        for part in text.split(", ")
    ]


def parse_selection(text: str) -> list[SelectionItem]:
    """Return the items of the selection `text`, or raise UsageError. Axis names are not resolved."""
    if not isinstance(text, str):
        raise UsageError(f"`selection` must be a string such as 'F=10:20'; got {repr(text)[:80]}.")
    if len(text) > MAX_RECIPE_BYTES:
        raise UsageError(f"The selection has {len(text):,} characters; the limit is {MAX_RECIPE_BYTES:,}.")
    if len(text) > MAX_SELECTION_LENGTH and (length := _count_unlisted_characters(text)) > MAX_SELECTION_LENGTH:
        raise UsageError(f"The selection has {length:,} characters; the limit is {MAX_SELECTION_LENGTH:,}.")
    parts = _ITEM_PATTERN.findall(strip_delimiters(text) + ",")
    if not parts[-1].strip():
        parts.pop()
    if len(parts) > 2 * MAX_RANK:
        raise UsageError(f"The selection has {len(parts):,} parts, but there can be at most {MAX_RANK} axes.")
    items = [_parse_item(part.strip()) for part in parts]
    for previous_item, item, part in zip(items, items[1:], parts[1:], strict=False):
        is_in_number = isinstance(previous_item.selector, ValueSelector) or (
            previous_item.name and re.match("[0-9]{3}(?![0-9])", part)
        )
        if is_in_number and not item.name and item.selector not in (None, ...):
            raise UsageError(
                f"In the selection, a comma starts the next axis, so {part.strip()!r} stands alone. Write numbers "
                "as 1000.5, and put positions before names."
            )
    return items


def _count_unlisted_characters(text: str) -> int:
    """Return the length of the selection `text` without the content of its lists of indices."""
    return len(_INDEX_LIST_PATTERN.sub("[]", text))


def _parse_item(text: str) -> SelectionItem:
    """Parse one comma-separated part of a selection, such as "10:20", "F=5" or "lat.value=0:30".

    Raise UsageError if it is malformed, except after a name without `.index` or `.value`: that error is stored in the
    item's `error_message`.
    """
    key, separator, value = (part.strip() for part in text.partition("="))
    if not separator:
        special_items = {"...": SelectionItem(...), "none": SelectionItem(None)}
        return special_items.get(text.lower()) or SelectionItem(_parse_indices(text))
    key_match = _KEY_PATTERN.fullmatch(key)
    name, qualifier = (key_match[1].strip(), key_match[2].lower()) if key_match else (key, "")
    if not name:
        raise UsageError(f"In the selection, {text!r} names no axis. Write it as in F=10:200.")
    # Brackets around one range are that range, and not a list.
    if value[:1] + value[-1:] in ("[]", "()") and ":" in value and not _is_list(value):
        value = value[1:-1].strip()
    if qualifier in ("value", "nearest") and len(value) > _MAX_VALUE_TEXT_LENGTH:
        raise UsageError(f"{name}.{qualifier} has {len(value):,} characters; the limit is {_MAX_VALUE_TEXT_LENGTH:,}.")
    if qualifier == "value":
        return SelectionItem(_parse_value_list(name, value) or _parse_values(name, value), name)
    if qualifier == "nearest":
        selector = _parse_value_list(name, value) or _parse_values(name, value)
        if len(selector.bounds) > 1 and not selector.is_list:
            raise UsageError(
                f"In the selection, {name}.nearest takes a coordinate or a list, not {value[:80]!r}. "
                f"For a range, write {name}.value."
            )
        return SelectionItem(replace(selector, kind="nearest"), name)
    if qualifier:
        return SelectionItem(_parse_indices(value), name)
    try:
        return SelectionItem(_parse_indices(value), name, value)
    except UsageError as error:
        return SelectionItem(RangeSelector(), name, value, str(error))


def _is_list(text: str) -> bool:
    """Return True if the bracketed `text`, which has a colon, holds several items, a packed list or one coordinate."""
    content = text[1:-1].strip()
    if _QUOTED_PATTERN.fullmatch(content) or DATE_PATTERN.fullmatch(content) or content.startswith("packed:"):
        return text[0] == "["
    return "," in _QUOTED_PATTERN.sub("", content)


def _parse_indices(text: str) -> RangeSelector | Position | CenterSelector | ListSelector:
    """Parse an index, a `start:stop:step` range, a list or `center:size`. Raise UsageError for other `text`."""
    if list_selector := parse_list(text):
        return list_selector
    keyword, _, size = text.partition(":")
    if keyword.strip().lower() in ("center", "centre"):
        if ":" in size or not normalize_text(size)[:1].isdecimal():
            raise UsageError(f"In the selection, write {text!r} with just a size, as in center:224 or center:50%.")
        return CenterSelector(parse_position(size))
    return parse_range_or_position(text)


def _parse_value_list(name: str, text: str) -> ValueSelector | None:
    """Parse the `text` after "`name`.value=" if it is a list of coordinates, or else return None.

    Raise UsageError if an item is empty or a range, or there are over `_MAX_VALUE_LIST_LENGTH`.
    """
    if not (list_match := LIST_PATTERN.fullmatch(text)) or list_match[3]:
        return None
    tokens = [token.strip() for token in _VALUE_ITEM_PATTERN.findall(list_match[2] + ",")]
    if not tokens[-1]:
        tokens.pop()
    if len(tokens) > _MAX_VALUE_LIST_LENGTH:
        raise UsageError(f"A list of coordinates has {len(tokens):,} items; the limit is {_MAX_VALUE_LIST_LENGTH:,}.")
    items = [_parse_values(name, token).bounds if token else () for token in tokens]
    if (
        token := next((token for token, bounds in zip(tokens, items, strict=True) if len(bounds) != 1), None)
    ) is not None:
        raise UsageError(
            f"In the selection, each item of the list for {name} must be one coordinate; got {token[:80]!r}."
        )
    return ValueSelector(name, tuple(bounds[0] for bounds in items), is_list=True, is_complement=bool(list_match[1]))


def _parse_values(name: str, text: str) -> ValueSelector:
    """Parse the `text` after "`name`.value=": one coordinate, `low:high` or `low:high:step`.

    The bounds stay text, without their quotes. Raise UsageError for any other form, or a step that is not a non-zero
    integer.
    """
    tokens = [bound_match["end"].strip() for bound_match in _BOUND_PATTERN.finditer(text + ":")]
    bounds = [
        token[1:-1] if _QUOTED_PATTERN.fullmatch(token) else "" if token.lower() == "none" else token
        for token in tokens
    ]
    match bounds:
        case [value] if value:
            return ValueSelector(name, (value,))
        case [start, stop] | [start, stop, ""]:
            return ValueSelector(name, (start, stop))
        case [start, stop, step] if INTEGER_PATTERN.fullmatch(step) and int(step):
            return ValueSelector(name, (start, stop), int(step))
    raise UsageError(
        f"In the selection, {name}.value takes a coordinate, low:high or low:high:step, not {text[:80]!r}. "
        "The step is an integer number of elements."
    )


def format_index_key(key: object) -> str:
    """Return the selection text for `key`, one element of a `view[...]` subscript.

    A string is returned unchanged. Raise UsageError unless `key` is that, an integer (not a bool), a slice, `...`,
    None, or a 1-D list or array of integers or Booleans.
    """
    if type(key) is int:
        return str(key)
    if isinstance(key, slice):
        return ":".join(["" if bound is None else format_index_key(bound) for bound in (key.start, key.stop, key.step)])
    if key is ... or key is None:
        return str(SelectionItem(key))
    if isinstance(key, str):
        return key
    if is_index_array(key):
        return str(ListSelector.from_indices(key))
    try:
        if not isinstance(key, bool | np.bool_):
            return str(operator.index(key))  # type: ignore[arg-type]
    except TypeError:
        pass
    raise UsageError(f"A view is indexed by integers, slices, lists, ... and None, not by {type(key).__name__}.")


def format_named_indexer(name: str, indexer: object) -> str:
    """Return the selection text for the keyword argument `name=indexer`. Raise UsageError for an unsupported type.

    A list of strings selects by label, as does any list or float after a `name` that ends in ".value" or ".nearest".
    """
    key_match = _KEY_PATTERN.fullmatch(name)
    kind = key_match[2].lower() if key_match else ""
    if kind in ("value", "nearest") and isinstance(indexer, float | np.floating):
        return f"{name}={indexer!s}"
    if kind != "index" and is_index_array(indexer):
        items = cast("Sequence[object]", indexer)
        if kind or (len(items) and all(isinstance(item, str) for item in items)):
            selector = ValueSelector(key_match[1] if key_match else name, tuple(map(str, items)), is_list=True)
            return str(replace(selector, kind="nearest") if kind == "nearest" else selector)
    return f"{name}={format_index_key(indexer)}"


def is_index_array(key: object) -> bool:
    """Return True if `key`, one element of a subscript, is a sequence or an array with at least one axis."""
    return isinstance(key, list | tuple | range) or bool(hasattr(key, "__array__") and getattr(key, "ndim", 0))
