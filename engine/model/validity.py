"""Identifies stored values that are not measurements: fill values, detector gaps and out-of-range values."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabcut.engine.types import Array, DType


@dataclass(frozen=True)
class Validity:
    """The stored values that become NaN in physical values. For `_Unsigned` data they are given as unsigned."""

    missing: tuple[Any, ...] = ()
    minimum: Any = None
    maximum: Any = None
    gaps: tuple[int, ...] = ()
    """The values of a detector's gaps and masked pixels. A cast to a float type also replaces these with NaN."""
    follows_cf: bool = False
    """True for a CF or netCDF variable, where only the values that the conventions name are invalid."""
    has_flags: bool = False
    """True if CF's `flag_values` or `flag_masks` declare the valid values to be codes, which have no mean."""

    @property
    def has_rules(self) -> bool:
        """True if a missing value, a gap value, a minimum or a maximum is set."""
        return bool(self.missing or self.gaps) or self.minimum is not None or self.maximum is not None

    def find_invalid(self, values: Array) -> Array:
        """Return a boolean mask of the `values` that are missing, gaps or outside the valid range."""
        mask = np.zeros(values.shape, bool)
        with np.errstate(over="ignore"):
            for sentinel in {*self.missing, *self.gaps}:
                mask |= values == sentinel
            if self.minimum is not None:
                mask |= values < self.minimum
            if self.maximum is not None:
                mask |= values > self.maximum
        return mask

    def accepts_range_of(self, values: Array) -> bool:
        """Return True if all numbers from the minimum to the maximum of `values` are valid, and none of them is NaN.

        This is about twice as fast as `find_invalid`, since it allocates no mask.
        """
        if values.dtype.kind not in "iuf" or values.dtype == np.float16 or not values.size:
            return False
        extrema = np.array([values.min(), values.max()])
        with np.errstate(over="ignore"):
            if any(extrema[0] <= sentinel <= extrema[1] for sentinel in (*self.missing, *self.gaps)):
                return False
        return not (np.isnan(extrema).any() or self.find_invalid(extrema).any())


def add_implicit_gaps(validity: Validity, dtype: DType, rank: int, fill_value: Any = None) -> Validity:
    """Add the largest unsigned value of `dtype` to the gaps of an image, since many detector files do not declare it.

    In uint16 that value is more often a saturated pixel, so it counts only if it is the storage's `fill_value`. Return
    `validity` unchanged for signed, float or 8-bit data, for a `rank` below 2, and for a CF variable unless it is wider
    than 16 bits and declares that value missing.
    """
    if dtype.kind != "u" or dtype.itemsize == 1 or rank < 2:
        return validity
    max_value = 256**dtype.itemsize - 1
    if dtype.itemsize == 2:
        is_gap = not validity.follows_cf and fill_value == max_value
    else:
        is_gap = not validity.follows_cf or max_value in validity.missing
    return (
        replace(validity, gaps=(*validity.gaps, max_value)) if is_gap and max_value not in validity.gaps else validity
    )


def compute_invalid_mask(values: Array, no_data: Any, validity: Validity | None = None) -> Array | None:
    """Return a mask of the `values` that are invalid, or None if all are valid.

    A value is invalid if it is not finite, equals `no_data`, is rejected by `validity`, or is the maximum of uint32 or
    uint64, which marks a detector gap. 65535 in uint16 is valid, since it is more often a saturated pixel.
    """
    sentinels = [] if no_data is None else [no_data]
    if values.dtype.kind == "u" and values.itemsize > 2:
        sentinels.append(np.iinfo(values.dtype).max)
    mask = ~np.isfinite(values) if values.dtype.kind == "f" else None
    for sentinel in sentinels:
        mask = values == sentinel if mask is None else mask | (values == sentinel)
    if validity and validity.has_rules:
        mask = validity.find_invalid(values) if mask is None else mask | validity.find_invalid(values)
    return mask if mask is not None and mask.any() else None
