"""Parses and formats the lists, shapes and layouts that users type on the command line and in the window."""

import re
from collections.abc import Mapping
from typing import Any

from slabcut.engine.errors import UsageError

_NUMBER_PATTERN = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf)")
_MAX_NUMBER_LENGTH = 64
_ASCII_TRANSLATION = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u2018\u2019\u201a", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"')
    | dict.fromkeys("\ufeff\u200b\u200e\u200f\u2060", "")  # the byte-order mark and zero-width characters
    | dict.fromkeys("\u00a0\u2009\u202f\u3000", " ")
    | {"\N{HORIZONTAL ELLIPSIS}": "..."}
    | {chr(0xFEE0 + code): chr(code) for code in range(0x21, 0x7F)}  # full width, from East Asian keyboards
)


def normalize_text(text: str) -> str:
    """Return `text` stripped, with typographic dashes, quotes, spaces and full-width characters in ASCII."""
    return (text if text.isascii() else text.translate(_ASCII_TRANSLATION)).strip()


def strip_delimiters(text: str) -> str:
    """Return `text` normalized, without a pair of quotes and a pair of brackets that enclose all of it."""
    text = normalize_text(text)
    for delimiter_pairs in (('""', "''"), ("[]", "()")):
        is_two_lists = text[:1] == "[" and text.find("]") < text.find("[", 1)  # as in "[1,2], [3,4]"
        if len(text) > 1 and text[0] + text[-1] in delimiter_pairs and not is_two_lists:
            text = text[1:-1].strip()
    return text


def _split_tokens(text: str, separators: str = ",") -> list[str]:
    """Split `text` into lowercase tokens at any of `separators`, ignoring a trailing one, or else at spaces."""
    text = strip_delimiters(text).lower()
    # Spaces separate only if there is no other separator, so that "1 000, 5" is rejected instead of misread.
    tokens = [token.strip() for token in re.split(f"[{separators}]", text)]
    return tokens[0].split() if len(tokens) == 1 else tokens[: -1 if not tokens[-1] else None]


def _parse_number(token: str) -> int | float:
    """Parse the lowercase `token` as an int if it has only digits and a sign, or else as a float.

    Raise UsageError if it is too long or not a number.
    """
    if len(token) > _MAX_NUMBER_LENGTH or not _NUMBER_PATTERN.fullmatch(token):
        raise UsageError(f"{token[:_MAX_NUMBER_LENGTH]!r} is not a number.")
    return int(token) if token.lstrip("+-").isdigit() else float(token)


def parse_numbers(text: str) -> list[int | float]:
    """Parse a list such as "1, 2.5, nan". Integers stay `int`. Raise UsageError for an item that is not a number."""
    return [_parse_number(token) for token in _split_tokens(text)]


def _parse_extent(token: str) -> int:
    """Parse `token` as an integer of either sign, or raise UsageError."""
    if not isinstance(extent := _parse_number(token), int):
        raise UsageError(f"{token!r} is not an integer.")
    return extent


def parse_shape(text: str) -> list[int]:
    """Parse a shape such as "720,1280" or "720 x 1280". Raise UsageError for an extent that is not an integer."""
    return [_parse_extent(token) for token in _split_tokens(text, ",x×")]


def parse_layout(text: str) -> str:
    """Return the axis letters of `text` in uppercase, without spaces and commas."""
    return re.sub(r"[\s,]", "", strip_delimiters(text)).upper()


def parse_expectation(text: str) -> dict[str, Any]:
    """Parse `text` such as "?,224,224,3:uint8" into a dict with "shape" and "dtype", each only if it is given.

    An extent of "?", "*" or "none" becomes None. Raise UsageError for any other that is not an integer.
    """
    shape, _, dtype = (part.strip() for part in normalize_text(text).strip("\"'").partition(":"))
    if re.fullmatch(r"(?i)(u?int|float|complex|bool)[0-9]*", shape) and not dtype:
        shape, dtype = "", shape
    extents = [None if token in ("?", "*", "none") else _parse_extent(token) for token in _split_tokens(shape, ",x×")]
    return ({"shape": extents} if shape else {}) | ({"dtype": dtype} if dtype else {})


def format_list(value: Any) -> str:
    """Return a list `value` as comma-separated text, with "?" for None and "()" if it is empty; else `str(value)`."""
    if not isinstance(value, list):
        return str(value)
    return ",".join("?" if item is None else str(item) for item in value) or "()"


def format_expectation(arguments: Mapping[str, Any]) -> str:
    """Return the optional "shape" and "dtype" of `arguments` as text such as "?,224,224,3:uint8"."""
    shape = format_list(arguments["shape"]) if "shape" in arguments else ""
    return f"{shape}:{arguments['dtype']}" if "dtype" in arguments else shape
