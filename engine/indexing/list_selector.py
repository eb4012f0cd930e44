"""Parses and formats lists of indices, such as "[7,23,40:50]" and "~[40,41]"."""

import base64
import re
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.indexing.index_list import MAX_LIST_LENGTH, IndexList, to_index_array
from slabcut.engine.indexing.positions import Position, RangeSelector, parse_range_or_position, resolve_index
from slabcut.engine.types import MAX_EXTENT, IntArray

LIST_PATTERN = re.compile(r"(~?)\s*\[(.*)\](?:\s*of\s*([0-9]{1,18}))?", re.DOTALL | re.IGNORECASE)

_INTEGER_LIST_PATTERN = re.compile(r"(?:\s*+-?(?:0|[1-9][0-9]{0,17})\s*+(?:,|\Z))*+\s*+")
_MAX_TYPED_ITEM_COUNT = 100_000
_MAX_UNPACKED_ITEM_COUNT = 500
_MIN_RUN_LENGTH = 3
_PACKED_PREFIX = "packed:"


@dataclass(frozen=True)
class ListSelector:
    """Selects the concatenation of `items` in order, or with `is_complement` every other index. The axis remains."""

    items: tuple[Position | RangeSelector | IndexList, ...]
    """An `IndexList` is a long list, which is formatted as compressed text."""
    is_complement: bool = False
    extent: int | None = None
    """The extent that the axis must have, for a list that was made from a Boolean mask."""

    @classmethod
    def from_indices(cls, indices: Any, is_complement: bool = False) -> "ListSelector":
        """Return the selector for `indices`, a 1-D array-like of integers or Booleans. Otherwise raise UsageError."""
        try:
            array = np.asarray(indices)
        except ValueError:
            raise UsageError("A list of indices must be flat; got nested lists.") from None
        if array.ndim != 1:
            raise UsageError(f"A list of indices must have one axis; got the shape {array.shape}.")
        if array.size and array.dtype.kind not in "biu":
            raise UsageError(f"A list of indices must hold 64-bit integers or Booleans; got {array.dtype}.")
        if np.ma.is_masked(indices):
            raise UsageError("A list of indices has masked elements. Replace them first, as with `filled(False)`.")
        extent = len(array) if array.dtype.kind == "b" else None
        array = array if extent is None else np.flatnonzero(array)
        _validate_length(len(array))
        if array.size and (magnitude := max(int(array.max()), -int(array.min()))) >= MAX_EXTENT:
            raise UsageError(f"A list has an index of magnitude {magnitude}; the limit is {MAX_EXTENT:,}.")
        return cls(_compress_runs(array.astype(np.int64)), is_complement, extent)

    def __str__(self) -> str:
        """Return the selection text, such as "[7,23:40]", "~[40,41]" or "[7,23] of 100"."""
        text = ",".join(_pack_indices(item.array) if isinstance(item, IndexList) else str(item) for item in self.items)
        # Without the comma, brackets around one range are that range, which is clipped to the axis.
        text += "," * (len(self.items) == 1 and isinstance(self.items[0], RangeSelector) and not self.is_complement)
        return f"{'~' * self.is_complement}[{text}]" + ("" if self.extent is None else f" of {self.extent}")

    def to_indices(self, extent: int, axis_name: str) -> IntArray:
        """Return the non-negative indices that are selected on an axis of `extent` elements.

        Raise SlabcutError, naming `axis_name`, if an item is out of bounds or the result exceeds `MAX_LIST_LENGTH`.
        """
        if self.extent not in (None, extent):
            raise SlabcutError(f"The Boolean mask has {self.extent:,} elements, but {axis_name} has {extent:,}.")
        parts, length = [np.empty(0, np.int64)], 0
        for item in self.items:
            indices = _resolve_item(item, extent, axis_name)
            _validate_length(length := length + len(indices))
            parts.append(to_index_array(indices))
        listed = np.concatenate(parts)
        if not self.is_complement:
            return listed
        _validate_length(extent - len(listed))
        return np.delete(np.arange(extent), listed)


def parse_list(text: str) -> ListSelector | None:
    """Parse `text` if it is a list in square brackets, or else return None. Raise UsageError for a malformed item."""
    if not (list_match := LIST_PATTERN.fullmatch(text)):
        return None
    is_complement, extent = bool(list_match[1]), int(list_match[3]) if list_match[3] else None
    item_count = list_match[2].count(",")
    if item_count > _MAX_UNPACKED_ITEM_COUNT and _INTEGER_LIST_PATTERN.fullmatch(list_match[2]):
        indices = np.array(list_match[2].rstrip().removesuffix(",").split(","), np.int64)
        return ListSelector((IndexList(indices),), is_complement, extent)
    if item_count > _MAX_TYPED_ITEM_COUNT:
        raise UsageError(
            f"A list has {item_count:,} items that are not all plain integers; the limit is {_MAX_TYPED_ITEM_COUNT:,}."
        )
    tokens = [token.strip() for token in list_match[2].split(",")]
    if not tokens[-1]:
        tokens.pop()
    items: list[Position | RangeSelector | IndexList] = []
    unpacked_count = 0
    for previous_token, token in zip(["", *tokens], tokens, strict=False):
        if re.search(r"[;\n]|[0-9%]\s+[\w-]", token):
            raise UsageError(f"In a list, {token[:80]!r} is not one index or range. Put a comma between the items.")
        if re.fullmatch("0[0-9]{2}", token) and re.fullmatch("[1-9][0-9]{0,2}", previous_token):
            raise UsageError(f"In a list, {token!r} has a leading zero. Write 1,000 as 1000.")
        if token.startswith(_PACKED_PREFIX):
            items.append(index_list := _unpack_indices(token))
            _validate_length(unpacked_count := unpacked_count + len(index_list))
        else:
            items.append(parse_range_or_position(token))
    return ListSelector(tuple(items), is_complement, extent)


def _validate_length(length: int) -> None:
    """Raise SlabcutError if a list of `length` indices exceeds `MAX_LIST_LENGTH`."""
    if length > MAX_LIST_LENGTH:
        raise SlabcutError(f"A list selects at least {length:,} indices; the limit is {MAX_LIST_LENGTH:,}.")


def _resolve_item(item: Position | RangeSelector | IndexList, extent: int, axis_name: str) -> range | IndexList:
    """Return the non-negative indices of `item` on an axis of `extent` elements.

    Raise SlabcutError, naming `axis_name`, for an index that is out of bounds, or a range that is clipped or reversed.
    """
    if isinstance(item, IndexList):
        for index in (item.array.min(), item.array.max()):
            resolve_index(int(index), extent, axis_name)
        return IndexList(item.array % extent)
    if not isinstance(item, RangeSelector):
        return range(index := resolve_index(item, extent, axis_name), index + 1)
    key = item.to_slice(extent)
    if any(bound is not None and abs(bound) > extent for bound in (key.start, key.stop)):
        raise SlabcutError(
            f"The range {item} of the list is outside {axis_name}, which has {extent:,} elements. "
            "Omit a bound to reach the end."
        )
    indices = range(extent)[key]
    if not indices and indices.start != indices.stop:
        raise SlabcutError(f"The range {item} of the list has its bounds in reverse order on {axis_name}.")
    return indices if len(indices) > 1 else range(indices.start, indices.start + len(indices))


def _compress_runs(indices: IntArray) -> tuple[int | RangeSelector | IndexList, ...]:
    """Return `indices` as items, with a range for each run of consecutive ones, or as one `IndexList` if too many."""
    # A run of negative indices could end at -1, whose exclusive stop of 0 means the start of the axis.
    starts = np.flatnonzero((np.diff(indices, prepend=-2) != 1) | (indices <= 0))
    if len(starts) > _MAX_UNPACKED_ITEM_COUNT:
        return (IndexList(indices),)
    items: list[int | RangeSelector] = []
    for first, length in zip(indices[starts].tolist(), np.diff(starts, append=len(indices)).tolist(), strict=True):
        items += [RangeSelector(first, first + length)] if length >= _MIN_RUN_LENGTH else range(first, first + length)
    return tuple(items)


def _pack_indices(indices: IntArray) -> str:
    """Return the packed item for `indices`: their int64 differences, byte-shuffled, compressed by zlib, in Base64."""
    byte_planes = np.diff(indices, prepend=0).astype("<i8").view(np.uint8).reshape(-1, 8).T
    return _PACKED_PREFIX + base64.urlsafe_b64encode(zlib.compress(byte_planes.tobytes(), 4)).decode().rstrip("=")


def _unpack_indices(token: str) -> IndexList:
    """Return the indices of the packed item `token`. Raise UsageError if it is damaged or exceeds the length limit."""
    decompressor = zlib.decompressobj()
    try:
        compressed = base64.urlsafe_b64decode(token.removeprefix(_PACKED_PREFIX) + "==")
        data = decompressor.decompress(compressed, 8 * MAX_LIST_LENGTH + 1)
    except (ValueError, zlib.error):
        data = b""
    if not data or not decompressor.eof or len(data) % 8:
        raise UsageError(f"The packed list {token[:40]!r} is damaged, or has over {MAX_LIST_LENGTH:,} indices.")
    differences = np.frombuffer(data, np.uint8).reshape(8, -1).T.copy().view("<i8")[:, 0]
    return IndexList(differences.cumsum(dtype=np.int64))
