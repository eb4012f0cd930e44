"""Determines the frame count of each data file of a detector, without opening thousands, even if some are missing."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import h5py
import numpy as np

from slabcut.engine.formats.hdf5.properties import read_attribute

_MAX_EAGERLY_OPENED_PARTS = 32


class _PartInfo(NamedTuple):
    """The index and frame count of a part that exists."""

    part_index: int
    length: int
    start: int | None
    """The index of its first frame in the stack, if the part declares one."""


def compute_part_lengths(
    part_count: int, open_dataset: Callable[[int], h5py.Dataset | None], total_length: int | None
) -> list[int]:
    """Return the frame count of each of `part_count` parts, estimated for missing ones. At least one must exist.

    `open_dataset` opens a part by index, or returns None. `total_length` is the declared total, if there is one.
    """

    def iter_present_parts(part_indices: Iterable[int]) -> Iterator[_PartInfo]:
        """Open each of `part_indices`, and yield the index, length and declared first frame of those that exist."""
        return (
            _PartInfo(part_index, (dataset.shape or (0,))[0], read_first_frame_index(dataset))
            for part_index in part_indices
            if (dataset := open_dataset(part_index)) is not None
        )

    first_part = next(iter_present_parts(range(part_count)))
    last_part = next(iter_present_parts(reversed(range(part_count))))
    is_uniform = all(part.start == part.part_index * first_part.length for part in (first_part, last_part))
    known_parts = list(
        dict.fromkeys([first_part, last_part])
        if is_uniform and part_count > _MAX_EAGERLY_OPENED_PARTS
        else iter_present_parts(range(part_count))
    )
    default_length = max(part.length for part in known_parts)
    lengths: list[int] = []
    frame_offset = 0
    for part in known_parts:
        if lengths and part.part_index == len(lengths) and part.start is not None:
            # The previous file may have been truncated. It keeps its full length in the stack.
            missing_count = part.start - frame_offset
            if 0 < missing_count <= default_length - lengths[-1]:
                lengths[-1] += missing_count
                frame_offset += missing_count
        gap_lengths = _estimate_gap_lengths(
            None if part.start is None else part.start - frame_offset, part.part_index - len(lengths), default_length
        )
        lengths += [*gap_lengths, part.length]
        frame_offset += sum(gap_lengths) + part.length
    return lengths + _estimate_trailing_lengths(
        None if total_length is None else total_length - frame_offset, part_count - len(lengths), default_length
    )


def read_first_frame_index(dataset: h5py.Dataset) -> int | None:
    """Return the zero-based index that `dataset` declares for its first frame in `image_nr_low`, or None."""
    image_nr_low = np.ravel(read_attribute(dataset, "image_nr_low"))
    is_valid = image_nr_low.size == 1 and image_nr_low.dtype.kind in "iu" and image_nr_low[0] < 2**48
    return int(image_nr_low[0]) - 1 if is_valid else None


def _estimate_gap_lengths(frame_count: int | None, part_count: int, default_length: int) -> list[int]:
    """Divide `frame_count` evenly among `part_count` missing parts, or give each `default_length` if that fails."""
    if frame_count is None or not 0 < part_count <= frame_count:
        return [default_length] * part_count
    base_length, remainder = divmod(frame_count, part_count)
    return [base_length + (part_index < remainder) for part_index in range(part_count)]


def _estimate_trailing_lengths(frame_count: int | None, part_count: int, default_length: int) -> list[int]:
    """Return the lengths of the `part_count` missing parts at the end of a stack: `default_length` each.

    The last is shorter if that alone makes the sum equal `frame_count`, which is None if it is unknown.
    """
    last_length = 0 if frame_count is None else frame_count - (part_count - 1) * default_length
    if not part_count or not 0 < last_length <= default_length:
        return [default_length] * part_count
    return [default_length] * (part_count - 1) + [last_length]
