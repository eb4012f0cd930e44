"""Describes an array of an `ArrayFile` by its named dimensions, its coordinate variables and its CF attributes."""

import contextlib
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.array_file import FileArray
from slabcut.engine.formats.hdf5.conventions.base import to_voxel_size
from slabcut.engine.formats.hdf5.conventions.fiji import ELEMENT_SIZE_ATTRIBUTE
from slabcut.engine.formatting import escape_text
from slabcut.engine.model import cf
from slabcut.engine.model.attributes import encode_json_attribute, extract_numbers
from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.model.metadata import NO_DATA_ATTRIBUTES, Attributes, Axis, Coordinates
from slabcut.engine.model.validity import Validity
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, DType

_TIME_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
}


def create_layout(axes: Sequence[Axis]) -> Layout:
    """Return the letters of `axes`, or the empty layout if none has one."""
    letters = "".join(axis.letter or UNKNOWN_LETTER for axis in axes)
    return Layout(letters if letters.strip(UNKNOWN_LETTER) else "")


def apply_attributes(array: FileArray, *, is_netcdf: bool = False) -> None:
    """Add the scaling, missing values, unit and voxel size in the attributes of `array` to its metadata.

    With `is_netcdf`, netCDF's default fill value is missing even without any attribute.
    """
    sizes = extract_numbers(array.metadata.read_attributes().get(ELEMENT_SIZE_ATTRIBUTE))
    array.metadata = metadata = replace(array.metadata, element_size=to_voxel_size(map(float, sizes)))
    if encoding := cf.read_cf_encoding(metadata.read_attributes(), metadata.dtype, lambda: is_netcdf):
        array.metadata = replace(
            metadata,
            scaling=encoding.scaling,
            validity=encoding.validity or Validity(),
            no_data=metadata.no_data if encoding.no_data is None else encoding.no_data,
            physical_error=encoding.physical_error,
            unit=encoding.unit,
        )


def describe_variable(array: FileArray, *, is_netcdf: bool = False) -> None:
    """Add the CF encoding of `array`, and an axis for each named dimension, to its metadata.

    The coordinates of a dimension are the 1-D array of the same name in the same group. With `is_netcdf`, netCDF's
    default fill value is missing even without any attribute.
    """
    apply_attributes(array, is_netcdf=is_netcdf)
    names, shape = array.file.get_dimension_names(array.path), array.metadata.shape
    if any(names):
        axes = tuple(_read_axis(array, name, extent, is_netcdf) for name, extent in zip(names, shape, strict=True))
        axes = cf.apply_recorded_letters(axes, array.metadata.read_attributes())
        array.metadata, array.convention = replace(array.metadata, axes=axes, layout=create_layout(axes)), "dimensions"


def _read_axis(array: FileArray, name: str, extent: int, is_netcdf: bool) -> Axis:
    """Return the axis of `array` for the dimension `name` of length `extent`. Its coordinates are read on demand."""
    file, path = array.file, posixpath.join(posixpath.dirname(array.path), name)
    if name and "/" not in name:
        with contextlib.suppress(SlabcutError):  # unreadable coordinates must not prevent opening the data
            entry = file.find_entry(path)
            is_coordinate = entry and entry.shape == (extent,) and file.get_dimension_names(path) in ((name,), ())
            if is_coordinate and (variable := file.create_array(path)).metadata.dtype.kind in "iufMmSUO":
                apply_attributes(variable, is_netcdf=is_netcdf)
                array.related_arrays[path] = variable
                axis = cf.create_axis(variable.metadata.read_attributes(), name)
                letter = "T" if variable.metadata.dtype.kind == "M" else axis.letter
                return replace(axis, letter=letter, coordinates=partial(_load_coordinates, variable))
    return cf.create_axis({}, name)


def _load_coordinates(variable: FileArray) -> Coordinates:
    """Return the coordinates in the 1-D array `variable`. NumPy's dates and durations become numbers with a unit."""
    metadata, attributes = variable.metadata, variable.metadata.read_attributes()
    dtype, time_dtype = metadata.dtype, None
    if dtype.kind in "Mm":
        stored_unit = np.datetime_data(dtype)[0]
        unit = stored_unit if stored_unit in _TIME_UNITS else "D" if stored_unit in "YMW" else "us"
        time_dtype, dtype = np.dtype(f"{dtype.kind}8[{unit}]"), np.dtype("f8")
        epoch = " since 1970-01-01" * (time_dtype.kind == "M")
        attributes = {**attributes, "units": _TIME_UNITS[unit] + epoch}
        attributes |= {"calendar": "proleptic_gregorian"} if epoch else {}

    def read_stored(index_slice: slice) -> Array:
        """Read the values of `variable` at `index_slice`."""
        indices = range(metadata.shape[0])[index_slice]
        values = reader.read(ArrayExpression.from_source(variable, (indices,)), ExecutionContext("cpu"))
        variable.require_valid_addresses()
        return np.where(np.isnat(values), np.nan, values.astype(time_dtype).view("i8")) if time_dtype else values

    length = metadata.shape[0]
    stored = cf.CoordinateVariable(read_stored, dtype, length, attributes, metadata.scaling, metadata.validity)
    return cf.decode_coordinates(stored, length)


def to_portable_attributes(attributes: Mapping[str, Any]) -> Attributes:
    """Return `attributes`, which are JSON or NumPy values, as values that h5py can write."""
    return {escape_text(name): _to_portable_value(value) for name, value in attributes.items() if name}


def restore_json_attributes(attributes: Mapping[str, Any], dtype: DType) -> Attributes:
    """Return the JSON `attributes` of an array of `dtype` as portable values, with no-data values of that type."""
    restored = dict(to_portable_attributes(attributes))
    for name in NO_DATA_ATTRIBUTES if dtype.kind in "iuf" else ():
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
            values = np.array(attributes[name], dtype.newbyteorder("="))  # this parses "NaN"
            if attributes[name] is not None and (dtype.kind == "f" or np.array_equal(values, attributes[name])):
                restored[name] = values[()]
    return restored


def _to_portable_value(value: Any) -> Any:
    """Return the attribute `value` as a string, bytes, a NumPy scalar or a NumPy array.

    Strings lose their NUL characters, and surrogates are escaped. A flat list of strings or a rectangular list of
    numbers becomes an array. Any other JSON value, such as a dict or an empty list, is encoded as JSON text.
    """
    if isinstance(value, str):
        return value.replace("\0", "").encode("utf-8", "backslashreplace").decode()
    if isinstance(value, np.ndarray | np.generic | bytes):
        return value
    if value and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return np.array(list(map(_to_portable_value, value)), h5py.string_dtype())
    with contextlib.suppress(ValueError):
        if (numbers := np.array(value)).dtype.kind in "biuf" and value != []:
            return numbers[()]
    return encode_json_attribute(value)
