"""Parses the export options for pyramids, shards and OME-Zarr's version, as Python values or as typed text."""

import contextlib
import operator
import re
from typing import Any, Literal

from slabcut.engine.errors import UsageError
from slabcut.engine.formatting import truncate_text
from slabcut.engine.indexing.text_input import normalize_text, parse_shape
from slabcut.engine.types import Shape

PYRAMID_METHODS = ("mean", "mode")
OME_VERSIONS = ("0.5", "0.4")


def _normalize_option(value: Any) -> Any:
    """Return `value` in lowercase and without outer spaces if it is text, and otherwise unchanged."""
    return normalize_text(value).strip().lower() if isinstance(value, str) else value


def parse_pyramid(pyramid: Any) -> int | Literal["auto"] | None:
    """Return `pyramid` as None, "auto" or a number of levels. Raise `UsageError` if it is none of them."""
    if (value := _normalize_option(pyramid)) is None:
        return None
    if isinstance(value, str) and value == "auto":
        return "auto"
    with contextlib.suppress(TypeError):
        is_number_text = isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value)
        if not isinstance(value, bool) and (level_count := int(value) if is_number_text else operator.index(value)) > 0:
            return level_count
    raise UsageError(f"`pyramid` must be auto or a number of levels, at least 1; got {truncate_text(repr(pyramid))}.")


def parse_shards(shards: Any) -> Shape | Literal["auto"] | None:
    """Return `shards` as None, "auto" or a shape. Raise `UsageError` if it is none of them."""
    if (value := _normalize_option(shards)) is None:
        return None
    if isinstance(value, str) and value == "auto":
        return "auto"
    with contextlib.suppress(TypeError, UsageError):
        shape = tuple(map(operator.index, parse_shape(value) if isinstance(value, str) else value))
        if min(shape, default=0) > 0:
            return shape
    raise UsageError(f"`shards` must be auto, or a positive extent for each axis; got {truncate_text(repr(shards))}.")


def parse_optional_choice(value: Any, choices: tuple[str, ...], name: str) -> str | None:
    """Return None, or the member of `choices` that `value` spells. Raise `UsageError`, naming the option `name`."""
    if value is None:
        return None
    if (choice := str(_normalize_option(value))) not in choices:
        raise UsageError(f"`{name}` must be {' or '.join(choices)}; got {truncate_text(repr(value))}.")
    return choice
