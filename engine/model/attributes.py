"""Interprets attribute values, and the CF attributes that mark missing values, independently of the file format."""

import json
import math
from typing import Any, Protocol

import numpy as np

from slabcut.engine.formatting import decode_text
from slabcut.engine.model.metadata import NO_DATA_ATTRIBUTES, VALID_RANGE_ATTRIBUTES, Attributes, view_as_unsigned
from slabcut.engine.model.validity import Validity
from slabcut.engine.types import DType

METADATA_ERRORS = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
"""What parsing malformed JSON or XML metadata raises. Such metadata must not prevent opening the values."""
# "vlen" makes h5py write it as a string.
_JSON_DTYPE = np.dtype(object, metadata={"vlen": str, "json": True})
PACKING_ATTRIBUTES = ("scale_factor", "add_offset")
# The values of NC_FILL_* in netcdf.h. Byte types are absent: readers do not treat their default as missing.
_DEFAULT_FILL_VALUES = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


class AttributeLookup(Protocol):
    """A mapping of attributes, or an object that reads them from its file on demand."""

    def get(self, name: str, /) -> Any: ...


def extract_numbers(value: Any) -> list[Any]:
    """Return the numbers in the attribute `value` as NumPy scalars, or an empty list if it is not real-valued."""
    return [] if value is None or np.asarray(value).dtype.kind not in "iuf" else list(np.ravel(value))


def extract_strings(value: Any) -> list[str]:
    """Return the elements of the scalar or array attribute `value` as strings, or an empty list if it is None."""
    return [] if value is None else [decode_text(item) for item in np.ravel(np.asarray(value, object))]


def are_values_equal(first: Any, second: Any) -> bool:
    """Return True if `first` and `second` are equal as arrays, with NaN equal to NaN. Their dtypes may be any."""
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape:
        return False
    if first.dtype == second.dtype and first.size == 1 and first.tobytes() == second.tobytes():  # 10 times faster
        return True
    # `np.array_equal` raises for mismatched compound or opaque dtypes, and for variable-length sequences.
    if names := first.dtype.names:
        return names == second.dtype.names and all(are_values_equal(first[name], second[name]) for name in names)
    if "V" in (first.dtype.kind, second.dtype.kind):
        return bool(first.dtype == second.dtype and first.tobytes() == second.tobytes())
    if first.size and any(isinstance(values.flat[0], np.ndarray) for values in (first, second)):
        return all(map(are_values_equal, first.flat, second.flat))
    return bool(np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f"))


def decode_attributes(attributes: Attributes) -> dict[str, Any]:
    """Return a copy of `attributes` as netCDF readers give them: text as str, and one-element arrays as scalars."""
    decoded = {}
    for key, value in attributes.items():
        if isinstance(value, np.ndarray):
            value = value.flat[0] if value.size == 1 else value.copy()
        elif getattr(value, "shape", ()) is None:  # h5py.Empty
            value = np.empty(0, value.dtype) if value.dtype.kind in "biufc" else ""
        decoded[key] = decode_text(value) if isinstance(value, bytes) else value
    return decoded


def encode_json_attribute(value: Any) -> Any:
    """Return the JSON `value` as an attribute: marked text, which a format with JSON attributes restores."""
    return np.array(json.dumps(value), _JSON_DTYPE)


def is_json_attribute(value: Any) -> bool:
    """Return True if the attribute `value` is from `encode_json_attribute`."""
    return isinstance(value, np.ndarray) and "json" in (value.dtype.metadata or ())


def decode_json_attribute(value: Any) -> Any:
    """Return the attribute `value` with plain Python types, parsed if it is from `encode_json_attribute`."""
    if is_json_attribute(value):
        return json.loads(value.item())
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def has_unsigned_attribute(attributes: AttributeLookup) -> bool:
    """Return True if `attributes` mark signed integers as holding unsigned values."""
    return [text.strip().lower() for text in extract_strings(attributes.get("_Unsigned"))] == ["true"]


def get_default_fill_value(dtype: DType) -> Any:
    """Return netCDF's default fill value for `dtype`, or None if readers do not treat it as missing."""
    return _DEFAULT_FILL_VALUES.get(dtype.str[1:])


def build_default_validity(dtype: DType) -> Validity:
    """Return the validity of a netCDF variable that has no attribute about missing values."""
    fill_value = get_default_fill_value(dtype)
    return Validity(() if fill_value is None else (fill_value,), follows_cf=True)


def read_validity(attributes: AttributeLookup, dtype: DType) -> Validity | None:
    """Return the values that netCDF4-python masks in a variable of `dtype`, or None if it has no CF attribute."""
    names: tuple[str, ...] = (*NO_DATA_ATTRIBUTES, *VALID_RANGE_ATTRIBUTES, "_Unsigned")
    # An export of NeXus or NWB data repeats its scaling in CF's attributes, but has no default fill value.
    if attributes.get("scaling_factor") is None and attributes.get("conversion") is None:
        names += PACKING_ATTRIBUTES
    if dtype.kind not in "iuf" or all(attributes.get(name) is None for name in names):
        return None
    is_unsigned = has_unsigned_attribute(attributes)

    def to_stored_values(value: Any, *, may_round: bool = False) -> list[Any]:
        """Return the numbers in `value` as stored values, or an empty list if `dtype` does not hold them all."""
        numbers = np.array(extract_numbers(value))
        with np.errstate(all="ignore"):
            stored = numbers.astype(dtype)
        if not (may_round and dtype.kind == "f") and not np.array_equal(stored, numbers, equal_nan=True):
            return []
        return list(stored if dtype.kind == "f" else (view_as_unsigned(stored) if is_unsigned else stored).tolist())

    # A float64 -9999.9 on float32 data means the nearest float32.
    fill_values, missing_values = (
        to_stored_values(attributes.get(name), may_round=True) for name in NO_DATA_ATTRIBUTES
    )
    missing = (fill_values or to_stored_values(get_default_fill_value(dtype))) + missing_values
    bounds = to_stored_values(attributes.get("valid_range"))
    if len(bounds) != 2:
        bounds = [next(iter(to_stored_values(attributes.get(name))), None) for name in ("valid_min", "valid_max")]
    unique_values = dict.fromkeys(value for value in missing if not math.isnan(value))
    return Validity(tuple(unique_values), bounds[0], bounds[1], follows_cf=True)


def read_no_data_value(attributes: AttributeLookup, dtype: DType) -> np.generic | None:
    """Return the first number in `_FillValue` or else `missing_value`, rounded to a float `dtype`, or None."""
    values = (value for name in NO_DATA_ATTRIBUTES for value in extract_numbers(attributes.get(name)))
    with np.errstate(over="ignore"):  # a float64 -9999.9 means the float32 nearest to it
        return next(map(dtype.type, values) if dtype.kind == "f" else values, None)
