"""Loops that sum uint16 values in uint32, for numba. NumPy widens the values in a separate pass, through a buffer."""

import numpy as np

from slabcut.engine.types import Array

_STRIP_LENGTH = 1024


def add_values(values: Array, remainders: Array, totals: Array) -> None:
    """Add the 1-D `values` to the uint16 `remainders`, and carry each overflow into `totals`.

    Photon counts rarely overflow, so most of `totals`, which is twice as large, is never loaded into the CPU cache.
    """
    for start in range(0, len(values), _STRIP_LENGTH):
        terms, sums = values[start : start + _STRIP_LENGTH], remainders[start : start + _STRIP_LENGTH]
        has_carry = False
        for index in range(len(terms)):
            remainder = np.uint16(sums[index] + terms[index])
            has_carry |= remainder < terms[index]
            sums[index] = remainder
        if has_carry:
            carries = totals[start : start + _STRIP_LENGTH]
            for index in range(len(terms)):
                carries[index] += (sums[index] < terms[index]) << 16


def sum_rows(rows: Array, totals: Array) -> None:
    """Write the sum of each of `rows`, which must fit in uint32, to `totals`."""
    for row_index in range(len(rows)):
        row, total = rows[row_index], np.uint32(0)
        for index in range(len(row)):
            total = np.uint32(total + row[index])
        totals[row_index] = total


def sum_2x2_blocks(rows: Array, totals: Array) -> None:
    """Write the sum of each 2 x 2 block of `rows` to the 2-D `totals`."""
    for row_index in range(len(totals)):
        upper, lower, row_totals = rows[2 * row_index], rows[2 * row_index + 1], totals[row_index]
        for index in range(len(row_totals)):
            left = 2 * index
            row_totals[index] = np.uint32(upper[left]) + upper[left + 1] + lower[left] + lower[left + 1]
