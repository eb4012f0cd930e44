"""Formats sizes, shapes, types and text from files for messages and labels."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

from slabcut.engine.types import DType

_MAX_DISPLAYED_ITEMS = 100


def escape_text(text: str) -> str:
    """Return `text` with control characters and undecodable bytes replaced by backslash escapes."""
    if text.isprintable():
        return text
    with contextlib.suppress(UnicodeEncodeError):  # JSON can hold a surrogate that stands for no byte
        text = text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def truncate_text(text: str, max_length: int = 80) -> str:
    """Return `text` escaped, with an ellipsis in place of its middle if it exceeds `max_length` characters."""
    return escape_text(text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-max_length // 2 :]}")


def decode_text(value: object) -> str:
    """Return `value`, which h5py gives as str or bytes, as str. Invalid UTF-8 becomes surrogate escapes."""
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def format_shape(shape: Iterable[object], separator: str = "x") -> str:
    """Return the extents of `shape` joined by `separator`, as in "4x512x512", or "scalar" if there are none."""
    return separator.join(map(str, shape)) or "scalar"


def format_dtype(dtype: DType) -> str:
    """Return a short description of `dtype`, such as "uint16", "float32 (big-endian)" or "text"."""
    vlen_type = dtype.metadata.get("vlen") if dtype.metadata else None
    if dtype.names:
        return escape_text(f"compound ({', '.join(dtype.names)})")
    if dtype.kind in "SU" or vlen_type in (str, bytes):
        return "text"
    if dtype.kind not in "biufc":
        return escape_text(str(dtype) if vlen_type is None else f"{vlen_type}, variable length")
    return f"{dtype.name} (big-endian)" if dtype.str[0] == ">" else dtype.name


def format_bytes(size_bytes: float) -> str:
    """Return `size_bytes` with a decimal unit and three significant digits, as in "1.05 MB"."""
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if size_bytes < 999.5 or unit == "TB":
            break
        size_bytes /= 1000
    return f"{size_bytes:.3g} {unit}" if size_bytes < 999.5 else f"{size_bytes:,.0f} {unit}"


def format_array(layout: str, shape: Iterable[object], dtype: DType) -> str:
    """Return a description of an array, such as "FHW 4x512x512 uint16"."""
    return f"{escape_text(layout)} {format_shape(shape)} {format_dtype(dtype)}".strip()


def format_value(value: Any, *, show_all: bool = False) -> str:
    """Return `value` as text from which a number parses back exactly to the same value of its type.

    An array is truncated to `_MAX_DISPLAYED_ITEMS` items unless `show_all` is True.
    """
    if isinstance(value, bytes | str):
        return escape_text(decode_text(value))
    if getattr(value, "ndim", 0):
        items = value.flat[: None if show_all else _MAX_DISPLAYED_ITEMS]
        return f"[{', '.join(map(format_value, items))}{', ...' * (len(items) < value.size)}]"
    return escape_text(str(value))


def format_progress(completed_bytes: int, total_bytes: int, elapsed_seconds: float) -> str:
    """Return the percentage, throughput and estimated remaining time, as in "42%, 310 MB/s, 0:07 left"."""
    if not completed_bytes or not elapsed_seconds:
        return "starting"
    remaining_seconds = round((total_bytes - completed_bytes) * elapsed_seconds / completed_bytes)
    return (
        f"{100 * completed_bytes // total_bytes}%, {format_bytes(completed_bytes / elapsed_seconds)}/s, "
        f"{remaining_seconds // 60}:{remaining_seconds % 60:02} left"
    )


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return `count` followed by `noun`, or by `plural` (default: `noun` + "s") unless `count` is 1."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a case-insensitive sort key for `name` that orders "scan2" before "scan10"."""
    parts = re.split(r"([0-9]{1,30})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
