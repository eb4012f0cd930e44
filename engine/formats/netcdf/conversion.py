"""Converts types and attributes to those that netCDF-4 has, without loss, or says why that is impossible."""

from typing import Any

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.execution.scheduler import compute_chunk_extents
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import escape_text, format_dtype
from slabcut.engine.model.attributes import extract_numbers, extract_strings, get_default_fill_value
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.operators.casting import cast_exactly
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, DerivedSource
from slabcut.engine.types import Array, DType, Selection, to_slice

_STRING_DTYPE: DType = h5py.string_dtype()
_RESERVED_ATTRIBUTES = frozenset(
    [
        "CLASS",
        "NAME",
        "DIMENSION_LIST",
        "DIMENSION_LABELS",
        "REFERENCE_LIST",
        "_NCProperties",
        "_Netcdf4Coordinates",
        "_Netcdf4Dimid",
        "_nc3_strict",
    ]
)


def get_netcdf_dtype(dtype: DType) -> DType | None:
    """Return the netCDF type that holds every value of `dtype`, or None if there is none."""
    if dtype.kind == "b":
        return np.dtype("i1")
    if dtype.char == "e":
        return np.dtype("f4")
    if dtype.kind == "S" and dtype.itemsize > 1:
        return _STRING_DTYPE
    element_dtype = h5py.check_vlen_dtype(dtype)
    if element_dtype is not None:
        return dtype if element_dtype in (str, bytes) or _is_atomic(np.dtype(element_dtype)) else None
    if dtype.names:
        return dtype if all(_is_atomic(dtype[name].base) for name in dtype.names) else None
    return dtype if _is_atomic(dtype) or dtype.char in "FD" or h5py.check_enum_dtype(dtype) else None


def _is_atomic(dtype: DType) -> bool:
    """Return whether `dtype` is a fixed-size atomic type of netCDF: an integer, float32, float64 or a character."""
    is_character = dtype.kind == "S" and dtype.itemsize == 1
    return (dtype.kind in "iu" or dtype.char in "fd" or is_character) and not h5py.check_enum_dtype(dtype)


def get_unsupported_reason(expression: ArrayExpression) -> str | None:
    """Return a message if netCDF has no type that holds the values of `expression`, and otherwise None."""
    is_supported = get_netcdf_dtype(expression.dtype) is not None
    return None if is_supported else f"netCDF has no type for {format_dtype(expression.dtype)}."


def convert_expression(expression: ArrayExpression) -> ArrayExpression:
    """Return the values of `expression` in a type that netCDF has, which `get_unsupported_reason` must have found."""
    dtype = get_netcdf_dtype(expression.dtype)
    assert dtype is not None
    return expression if dtype == expression.dtype else ArrayExpression.from_source(_WidenedSource(expression, dtype))


class _WidenedSource(DerivedSource):
    """The values of `expression` in `dtype`, which holds them exactly."""

    def __init__(self, expression: ArrayExpression, dtype: DType) -> None:
        """Derive the metadata from `expression`, keeping its chunks and filters."""
        super().__init__(expression.source)
        self._expression = expression
        self.metadata = ArrayMetadata(
            expression.source.metadata.name,
            expression.shape,
            dtype,
            expression.layout,
            compute_chunk_extents(expression),
            expression.source.metadata.filters,
            expression.no_data,
        )

    @property
    def store(self) -> ArrayReader:
        """A reader that reads the expression and converts its values."""
        return ArrayReader("", self._read)

    def _read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` into `out`. Raise `SlabcutError` for text with a null byte, which would end the string."""
        values = reader.read(self._expression.crop(map(to_slice, selection)), context)
        if values.dtype.kind == "S" and any(b"\0" in text for text in values.flat):
            raise SlabcutError(f"{self.metadata.name} has text with a null byte, which a netCDF string cannot hold.")
        out[...] = values


def convert_attributes(attributes: Attributes, owner_name: str, dtype: DType | None = None) -> dict[str, Any]:
    """Return `attributes` as netCDF-C would store them, on a group or on a variable whose source has `dtype`.

    An attribute with several axes is flattened, and gains a companion with the suffix "_shape". Raise `SlabcutError`,
    naming `owner_name`, if netCDF has no type for one. None values and the library's own attributes are omitted.
    """
    converted: dict[str, Any] = {}
    for name, value in attributes.items():
        if value is None or name in _RESERVED_ATTRIBUTES:
            continue
        converted[name] = _convert_attribute(value)
        if converted[name] is None:
            raise SlabcutError(
                f"netCDF has no type for the attribute {escape_text(name)} of {escape_text(owner_name)}, which is "
                f"{format_dtype(np.asarray(value).dtype)}. An output in .h5 keeps it."
            )
        if np.ndim(value) > 1 and np.size(value) > 1:
            converted[f"{name}_shape"] = np.array(np.shape(value), "i4")
    if dtype is not None and dtype.kind == "b":
        converted["dtype"] = _convert_attribute("bool")  # xarray restores the type from this
    if dtype is not None and dtype.kind in "iuf" and "_FillValue" in converted:
        converted |= _convert_fill_value(converted.pop("_FillValue"), dtype)
    return converted


def _convert_attribute(value: Any) -> Any:
    """Return the attribute `value` as text of the type char, or as a 1-D array, or None if it has no netCDF type."""
    if isinstance(value, h5py.Empty):
        return value if _is_atomic(value.dtype) else h5py.Empty("S1")
    if isinstance(value, str | bytes):
        data = value.encode("utf-8", "backslashreplace") if isinstance(value, str) else bytes(value)
        return np.array(data, h5py.string_dtype("ascii" if data.isascii() else "utf-8", max(1, len(data))))
    values = np.ravel(value)
    if values.dtype.kind in "SUO":
        return np.array([text.encode("utf-8", "backslashreplace") for text in extract_strings(value)], _STRING_DTYPE)
    dtype = get_netcdf_dtype(values.dtype)
    return values.astype(dtype.str) if dtype is not None and dtype.kind in "iuf" else None


def _convert_fill_value(value: Any, source_dtype: DType) -> Attributes:
    """Return `value` as a `_FillValue`, which must have the variable's type, or else under another name."""
    numbers, dtype = extract_numbers(value), get_netcdf_dtype(source_dtype)
    assert dtype is not None
    with np.errstate(over="ignore"):  # a float64 -9999.9 means the float32 nearest to it
        fill_value = (
            np.array(numbers, source_dtype) if dtype.kind == "f" else cast_exactly(next(iter(numbers), None), dtype)
        )
    is_valid = len(numbers) == 1 and fill_value is not None
    return (
        {"_FillValue": np.asarray(fill_value, dtype.newbyteorder("="))} if is_valid else {"original_FillValue": value}
    )


def choose_fill_value(expression: ArrayExpression, attributes: Attributes) -> Array | None:
    """Return the value of unwritten elements for the converted `expression` and `attributes`, or None for zeros.

    netCDF-C relies on it when a record is appended to only some variables.
    """
    dtype = expression.dtype
    if not _is_atomic(dtype) or dtype.kind == "S":
        return None
    candidates = (*extract_numbers(attributes.get("_FillValue")), expression.no_data, get_default_fill_value(dtype))
    return next((value for value in (cast_exactly(item, dtype) for item in candidates) if value is not None), None)
