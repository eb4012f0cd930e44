"""Converts stored values to displayed ones, selects the valid ones, and computes their levels and statistics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.metadata import Scaling, view_as_unsigned
from slabcut.engine.model.reducers import Accumulator, compute_total, create_reducer
from slabcut.engine.model.validity import Validity, compute_invalid_mask
from slabcut.engine.types import Array, to_slice

COMPLEX_PARTS = {"magnitude": np.abs, "phase": np.angle, "real": np.real, "imaginary": np.imag}
SUMMARY_METHODS = ("sum", "min", "max")
_SAMPLE_EXTENT = 181  # about 32,000 values
_CLIPPED_PERCENT = 0.1


@dataclass(frozen=True)
class ValueTransform:
    """The conversion of stored values to the real numbers that are displayed, which are in physical units."""

    no_data: Any = None
    complex_part: str = "magnitude"
    is_unsigned: bool = False
    """True if the file stores unsigned integers in a signed type."""
    masks_negative_gaps: bool = False
    """True if -1 and -2 mark gaps and bad pixels. See `has_negative_gaps`."""
    validity: Validity | None = None
    scaling: Scaling | None = None
    """Uniform, and never the identity. Per-element scaling needs indices, so it is read through a `PhysicalSource`."""

    @classmethod
    def from_expression(cls, expression: ArrayExpression) -> "ValueTransform":
        """Return the transform that the metadata of the source of `expression` implies after its casts."""
        metadata, no_data = expression.source.metadata, expression.no_data
        scaling, validity = metadata.scaling, None if metadata.physical_error else expression.validity
        if validity and validity.follows_cf and metadata.dtype.itemsize == 1:
            no_data = None  # netCDF gives bytes a storage fill value that does not mean missing
        if metadata.mask and metadata.mask.is_authoritative:
            no_data = None  # it is only a placeholder, which valid values may equal
        is_unsigned = bool(scaling and scaling.is_unsigned and metadata.dtype.kind == "i")
        if any(cast.rule == "scale" or is_unsigned for cast in expression.casts):
            return cls(expression.no_data)
        if is_unsigned:
            no_data = no_data and int(no_data) % 256**expression.dtype.itemsize
        if scaling and (scaling.is_identity or not scaling.is_uniform or metadata.physical_error):
            scaling = None
        return cls(no_data, is_unsigned=is_unsigned, validity=validity, scaling=scaling)

    def reinterpret_unsigned(self, values: Array) -> Array:
        """Return `values` viewed as unsigned integers if `is_unsigned` is set, or else unchanged."""
        return view_as_unsigned(values) if self.is_unsigned else values

    def to_unscaled(self, values: Array) -> Array:
        """Return the stored `values` as real numbers, without scaling them. Applying this again changes nothing."""
        if values.dtype.kind == "c":
            extract_part: Any = COMPLEX_PARTS[self.complex_part]
            return np.asarray(extract_part(values))
        return values.view(np.uint8) if values.dtype.kind == "b" else self.reinterpret_unsigned(values)

    def to_float(self, values: Array) -> Array:
        """Return the stored `values` as float64 in physical units, with NaN for the invalid ones."""
        real_values = self.to_real(values)
        with np.errstate(over="ignore"):
            result: Array = real_values.astype(np.float64)
        if (mask := self.compute_invalid_mask(real_values)) is not None:
            result[mask] = np.nan
        return result

    def to_real(self, values: Array) -> Array:
        """Return `values` as real numbers in physical units. If they are scaled, the invalid ones become NaN."""
        values = self.to_unscaled(values)
        if self.scaling is None:
            return values
        physical = replace(self.scaling, is_unsigned=False).to_physical(values, Validity())
        if (mask := self.find_invalid_stored(values)) is not None:
            physical[mask] = np.nan
        return physical

    def compute_invalid_mask(self, real_values: Array) -> Array | None:
        """Return the mask of the invalid elements of `real_values`, a result of `to_real`, or None for no mask."""
        return compute_invalid_mask(real_values, None) if self.scaling else self.find_invalid_stored(real_values)

    def split_invalid(self, values: Array, mask: Array | None = None) -> tuple[Array, Array | None]:
        """Return the stored `values` as real numbers, and the mask of the invalid ones, or None if there are none.

        Elements are also invalid where `mask`, which broadcasts to `values`, is True.
        """
        real_values = self.to_real(values)
        invalid_mask = self.compute_invalid_mask(real_values)
        if mask is not None and mask.any():
            invalid_mask = np.broadcast_to(mask, values.shape) if invalid_mask is None else invalid_mask | mask
        return real_values, invalid_mask

    def find_invalid_stored(self, stored: Array) -> Array | None:
        """Return the mask of the invalid elements of the unscaled values `stored`, or None for no mask."""
        mask = compute_invalid_mask(stored, self.no_data, self.validity)
        if self.masks_negative_gaps:
            gaps: Array = (stored == -1) | (stored == -2)
            return gaps if mask is None else mask | gaps
        return mask

    def convert_levels_to_stored(self, levels: tuple[float, float]) -> tuple[float, float]:
        """Return the stored values that the physical `levels` correspond to, the lower first."""
        if self.scaling is None:
            return levels
        at_zero, at_one = self.scaling.to_physical(np.array([0.0, 1.0]), Validity()).tolist()
        low, high = sorted((level - at_zero) / ((at_one - at_zero) or 1) for level in levels)
        return low, high

    def select_valid_values(self, values: Array) -> Array:
        """Return the valid elements of the stored `values` as real numbers. The result is 1-D if any are masked."""
        real_values, mask = self.split_invalid(values)
        return real_values if mask is None else real_values[~mask]


def has_negative_gaps(image: Array) -> bool | None:
    """Return whether `image` is a Pilatus frame, which no file declares, or None if it has no counts to judge by.

    Such a frame has int32 counts, whole rows or columns of -1 between its modules, and -2 for bad pixels.
    """
    if image.dtype.str[1:] != "i4" or image.ndim != 2:
        return False
    if min(image.shape) < 2 or image.max() <= 0:
        return None
    gap_mask = image == -1
    return bool(image.min() >= -2 and (gap_mask.all(axis=0).any() or gap_mask.all(axis=1).any()))


def sample_valid_values(image: Array, transform: ValueTransform) -> Array:
    """Return the valid values of a subsample of `image` that is small enough to take for every frame, as float64.

    The result is 1-D, in the units of `transform`.
    """
    rows = image[:: -(-len(image) // _SAMPLE_EXTENT) | 1]
    subsampled = rows[:, :: max(1, rows.shape[0] * rows.shape[1] // _SAMPLE_EXTENT**2) | 1]
    with np.errstate(over="ignore"):
        values = transform.select_valid_values(subsampled).astype(np.float64).ravel()
    return values[np.abs(values) < 1e300]


def compute_auto_levels(image: Array, transform: ValueTransform) -> tuple[float, float] | None:
    """Return the `(low, high)` display levels of `image` without its outliers, or None if it has no contrast."""
    # The largest uint16 marks a saturated pixel or a detector gap.
    saturation_value = transform.to_real(np.array([65535], "u2"))[0] if image.dtype.str[1:] == "u2" else None
    values = sample_valid_values(image, transform)
    if (values := values[values != saturation_value] if saturation_value else values).size:
        low, high = np.percentile(values, (_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT), method="nearest")
        if low < high:
            return float(low), float(high)
    values = transform.select_valid_values(image)  # the sample can miss sparse counts on a constant background
    if (
        saturation_value
        and (unsaturated := values[values != saturation_value]).size
        and unsaturated.min() < unsaturated.max()
    ):
        values = unsaturated
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    return (low, high) if low < high and math.isfinite(high - low) else None


class SummaryStatistics(NamedTuple):
    """Counts, sum and extrema of values. The extrema keep their dtype, so they are exact, as is an integer sum."""

    valid_count: int = 0
    total: Any = 0
    minimum: Any = None
    maximum: Any = None
    invalid_count: int = 0

    @property
    def mean_text(self) -> str:
        """The mean with seven significant digits, or for large integers with all digits before the point."""
        if isinstance(self.total, int) and abs(self.total) >= 10**7 * self.valid_count:
            return str(round(Fraction(self.total, self.valid_count)))
        mean = self.total / self.valid_count
        return f"{mean:.7g}" if math.isfinite(mean) else str(mean)  # a long double may overflow a float

    def merge_with(self, other: "SummaryStatistics") -> "SummaryStatistics":
        """Return the statistics of the union of these values and those of `other`."""
        invalid_count = self.invalid_count + other.invalid_count
        if not (self.valid_count and other.valid_count):
            return (self if self.valid_count else other)._replace(invalid_count=invalid_count)
        extrema = min(self.minimum, other.minimum), max(self.maximum, other.maximum)
        return SummaryStatistics(
            self.valid_count + other.valid_count, self.total + other.total, *extrema, invalid_count
        )


def summarize_values(values: Array, transform: ValueTransform, mask: Array | None = None) -> SummaryStatistics:
    """Return the statistics of the stored `values` after `transform`, except where the broadcast `mask` is True."""
    if not values.size:
        return SummaryStatistics()
    real_values, invalid_mask = transform.split_invalid(values, mask)
    terms, invalid_terms = real_values.ravel(), None if invalid_mask is None else invalid_mask.ravel()
    reducers = (create_reducer(method, terms.dtype, terms.size) for method in SUMMARY_METHODS)
    with np.errstate(all="ignore"):
        accumulators = {reducer.method: reducer.accumulate(terms, invalid_terms, terms.shape) for reducer in reducers}
        return summarize_accumulators(accumulators, terms.size, transform)


def summarize_accumulators(
    accumulators: Mapping[str, Accumulator], element_count: int, transform: ValueTransform
) -> SummaryStatistics:
    """Return the statistics of `element_count` values after `transform`, from `accumulators` of `SUMMARY_METHODS`."""
    sums = accumulators["sum"]
    if not (valid_count := int(np.broadcast_to(sums.valid_count, sums.value.shape).sum())):
        return SummaryStatistics(invalid_count=element_count)
    minimum, maximum = accumulators["min"].value.min(), accumulators["max"].value.max()
    if transform.scaling and minimum.dtype == np.float64:
        # Remove the rounding error of the scaling, as in 283.15000000000003.
        minimum, maximum = (np.float64(f"{extreme:.12g}") for extreme in (minimum, maximum))
    return SummaryStatistics(valid_count, compute_total(sums), minimum, maximum, element_count - valid_count)


class UnreadableRegion(NamedTuple):
    """A region that cannot be read: its index `ranges` on the leading axes, and the `error` that reading raised."""

    ranges: tuple[range, ...]
    error: SlabcutError

    def contains_index(self, *indices: int) -> bool:
        """Return True if the element with `indices` on the leading axes is in this region."""
        return all(index in axis_range for index, axis_range in zip(indices, self.ranges, strict=False))


class Overview(NamedTuple):
    """A whole image, reduced to fewer pixels by `method`. `mask` is None, or has the shape of `values`."""

    values: Array
    mask: Array | None
    method: str


STORED_LEVEL = "level"
"""The `Tile.downsampling` of values from the source's own pyramid, whose writer chose the method."""


class Tile(NamedTuple):
    """Part of an image: `values[i, j]` is the element at `rows[i]`, `columns[j]`, with channels on a third axis."""

    values: Array
    rows: range
    columns: range
    unreadable_regions: tuple[UnreadableRegion, ...] = ()
    """The regions are indices into `values`, which is zero there."""
    mask: Array | None = None
    """True for the masked pixels, in a shape that broadcasts to `values`. They are displayed like invalid values."""
    downsampling: str = ""
    """The method, "max" or "mean", by which each value combines the elements up to the next row and column, if any."""
    overviews: tuple[Overview, ...] = ()
    """Ever smaller copies of a tile that holds a whole image, which are faster to draw."""
    labels: Array | None = None
    """The linked label of each pixel of `values`, which is drawn over it. 0 is the background."""

    @property
    def full_mask(self) -> Array | None:
        """`mask` in the shape of `values`, or None."""
        return None if self.mask is None else np.broadcast_to(self.mask, self.values.shape)

    def sample_unmasked_values(self) -> Array:
        """Return `readable_values`, or if there is a mask, a single row with a sample of the pixels outside it."""
        if (mask := self.full_mask) is None or self.unreadable_regions:
            return self.readable_values
        sample = tuple(slice(None, None, -(-extent // _SAMPLE_EXTENT)) for extent in mask.shape[:2])
        values: Array = self.values[sample][~np.atleast_3d(mask[sample]).any(axis=2)][None]
        return values

    def fill_masked_values(self) -> Array:
        """Return `readable_values` with a typical value in the masked pixels, so that they do not affect the levels."""
        if self.mask is None or self.unreadable_regions or not (sample := self.sample_unmasked_values()[0]).size:
            return self.readable_values
        return np.where(self.mask, np.sort(sample, axis=0)[len(sample) // 2], self.values)

    @property
    def readable_values(self) -> Array:
        """`values`, or if there are unreadable regions, a single row of the values outside them."""
        if not self.unreadable_regions:
            return self.values
        readable_mask = np.ones(self.values.shape[:2], bool)
        for region in self.unreadable_regions:
            readable_mask[tuple(map(to_slice, region.ranges))] = False
        values: Array = self.values[readable_mask][None]
        return values


class Curve(NamedTuple):
    """The points of a line plot, and the regions of the plotted axis that could not be read."""

    x: Array
    y: Array
    unreadable_regions: tuple[UnreadableRegion, ...] = ()
