"""The with_values operator, which chooses between the stored and the physical values of scaled data."""

from dataclasses import replace
from typing import Any

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.execution.devices.steps import ElementwiseSource, ScalingStep
from slabcut.engine.expression import ArrayExpression, PadStage
from slabcut.engine.model.attributes import PACKING_ATTRIBUTES
from slabcut.engine.model.casting import InexactCastError, convert_values
from slabcut.engine.model.metadata import (
    NO_DATA_ATTRIBUTES,
    SCALING_ATTRIBUTES,
    VALID_RANGE_ATTRIBUTES,
    Attributes,
    Scaling,
    view_as_unsigned,
)
from slabcut.engine.model.validity import Validity
from slabcut.engine.operators.arguments import parse_choice
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, DerivedSource, Source
from slabcut.engine.types import Array, Selection

VALUE_MODES = ("stored", "physical")


def with_values(expression: ArrayExpression, values: Any = None) -> ArrayExpression:
    """Return `expression` with the "stored" or "physical" (scaled, NaN if invalid) `values` of its source.

    Raise SlabcutError if physical values cannot be computed, or would follow a cast.
    """
    metadata = expression.source.metadata
    is_physical = parse_choice(values, VALUE_MODES, "values") == "physical"
    if is_physical and (error := get_physical_error(metadata) or metadata.find_late_physical_error()):
        raise SlabcutError(f"{metadata.name} has no physical values: {error}.")
    if not (is_physical and metadata.has_physical_values):
        return replace(expression, has_explicit_value_mode=True)
    if expression.casts:
        raise SlabcutError("Physical values must be chosen before the type is converted: with_values, then astype.")
    return replace_source(expression, PhysicalSource(expression.source))


def get_physical_error(metadata: ArrayMetadata) -> str:
    """Return the reason why the source that `metadata` describes has no physical values, or an empty string."""
    if metadata.scaling and not metadata.scaling.matches_shape(metadata.shape):  # a stack or packed frames
        return metadata.physical_error or "its array of factors or offsets describes only a part of it"
    return metadata.physical_error


def replace_source(expression: ArrayExpression, source: "PhysicalSource") -> ArrayExpression:
    """Return the selection and padding of `expression`, without its casts, on the physical values of its source."""
    # Scaling is element-wise, so it can move to the front of the chain, before any padding.
    pads = tuple(
        replace(pad, fill_values=source.convert_fill(pad.fill_values))
        for pad in expression.stages
        if isinstance(pad, PadStage)
    )
    metadata = source.metadata
    return replace(
        expression,
        source=source,
        dtype=metadata.dtype,
        no_data=metadata.no_data,
        stages=pads,
        has_explicit_value_mode=True,
    )


class PhysicalSource(DerivedSource, ElementwiseSource):
    """The physical values of `parent_source`: scaled, as floats, and with NaN for invalid values."""

    def __init__(self, parent_source: Source) -> None:
        """Derive the metadata from that of `parent_source`: a float type, NaN for no data, and no further scaling."""
        super().__init__(parent_source)
        # Unscaled values get the narrowest float type that holds them.
        self._scaling = parent_source.metadata.scaling or Scaling(is_single_precision=True)
        self._validity = parent_source.metadata.validity
        dtype = self._scaling.get_physical_dtype(parent_source.metadata.dtype)
        self.metadata = replace(
            parent_source.metadata,
            dtype=dtype,
            no_data=dtype.type(np.nan),
            scaling=None,
            validity=Validity(),
            mask=(mask := parent_source.metadata.mask) and mask._replace(is_authoritative=False),
            read_attributes=self._read_attributes,
        )

    @property
    def store(self) -> ArrayReader:
        """A reader that reads the parent's stored values and converts them to physical values."""
        return ArrayReader("", self._read)

    def split_step(self, expression: ArrayExpression) -> tuple[ArrayExpression, ScalingStep] | None:
        """Return the stored values of `expression` and their scaling, or None if that varies by element."""
        parent = self.parent_source
        stored = replace(expression, source=parent, dtype=parent.metadata.dtype, no_data=parent.metadata.no_data)
        return (
            (stored, ScalingStep(self._scaling, self._validity, expression.dtype)) if self._scaling.is_uniform else None
        )

    def convert_fill(self, stored: Array) -> Array:
        """Return the physical values of the `stored` fill values, or NaN if the coefficients vary by element."""
        if self._scaling.is_uniform:
            return self._scaling.to_physical(stored, self._validity)
        return np.full(stored.shape, np.nan, self.metadata.dtype)

    def _read_attributes(self) -> Attributes:
        """Return the parent's attributes without those that describe the stored values, and with a NaN fill value."""
        scaling_names = SCALING_ATTRIBUTES if self.parent_source.metadata.scaling else PACKING_ATTRIBUTES
        encoding_attributes = (*scaling_names, *NO_DATA_ATTRIBUTES, *VALID_RANGE_ATTRIBUTES)
        attributes = {
            key: value
            for key, value in self.parent_source.metadata.read_attributes().items()
            if key not in encoding_attributes
        }
        return attributes | {"_FillValue": self.metadata.no_data}

    def _read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read the physical values of `selection` into `out`.

        Raise SlabcutError if float64 would round an unscaled 64-bit integer.
        """
        metadata = self.parent_source.metadata
        if error := metadata.find_late_physical_error():  # `bin` and `reduce` do not read it when they are applied
            raise SlabcutError(f"{metadata.name} has no physical values: {error}.")
        stored = reader.read(ArrayExpression.from_source(self.parent_source, selection), context)
        out[...] = self._scaling.to_physical(stored, self._validity, selection)
        if metadata.mask and metadata.mask.is_authoritative:
            np.copyto(out, np.nan, where=metadata.mask.read(selection, context.create_fetch_context()))
        if self._scaling.is_identity and stored.dtype.kind in "iu" and stored.itemsize == 8:
            self._require_exact(stored[~np.isnan(out)])

    def _require_exact(self, integers: Array) -> None:
        """Raise SlabcutError if float64 would round one of the unscaled 64-bit `integers`."""
        try:
            convert_values(
                view_as_unsigned(integers) if self._scaling.is_unsigned else integers, self.metadata.dtype, "exact"
            )
        except InexactCastError as error:
            raise SlabcutError(
                f"{self.metadata.name} has no physical values: NaN for missing values needs float64, which does not "
                f"hold {error.value} exactly. Use the stored values."
            ) from None
