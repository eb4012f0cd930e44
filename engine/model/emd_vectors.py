"""The names of the `dimN` vectors that hold the coordinates in a data group of Berkeley EMD."""

import re
from collections.abc import Callable

TYPE_ATTRIBUTE = "emd_group_type"
VECTOR_PATTERN = re.compile(r"dim[0-9]+")


def has_vectors(has_member: Callable[[str], object]) -> bool:
    """Return whether a group has a first vector. `has_member` tests a name in that group."""
    return bool(has_member("dim0") or has_member("dim1"))


def list_vector_names(rank: int, has_member: Callable[[str], object]) -> list[str]:
    """Return the vector name for each axis of an array of `rank` axes. `has_member` tests a name in its group."""
    first_number = 0 if has_member("dim0") else 1  # version 1.0 counts from 0
    return [f"dim{first_number + axis}" for axis in range(rank)]
