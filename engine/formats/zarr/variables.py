"""Reads and writes the coordinates and auxiliary variables of a Zarr group, in xarray's conventions."""

import base64
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slabcut.engine.formats.metadata import to_json_value
from slabcut.engine.formats.variables import (
    AUXILIARY_VARIABLES_ATTRIBUTE,
    Variable,
    VariableGroup,
    decode_strings,
    join_characters,
)
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.types import DType


def encode_xarray_attributes(attributes: Attributes, dtype: DType) -> dict[str, Any]:
    """Return `attributes` as JSON for an array of `dtype`.

    xarray accepts `_FillValue` only in its own encoding, and `missing_value` only as numbers.
    """
    encoded: dict[str, Any] = to_json_value(attributes)
    if isinstance(encoded.get("missing_value"), str):
        del encoded["missing_value"]  # NaN as text; xarray treats NaN as missing anyway
    fill_values = np.ravel(attributes.get("_FillValue", ()))
    encoded.pop("_FillValue", None)
    if fill_values.size and fill_values.dtype.kind in "iuf":
        if dtype.kind == "f":
            encoded["_FillValue"] = base64.standard_b64encode(struct.pack("<d", fill_values[0])).decode()
        elif dtype.kind in "iu" and np.isfinite(fill_values[0]):
            encoded["_FillValue"] = int(fill_values[0])
    return encoded


def encode_variable(variable: Variable, has_character_axis: bool) -> Variable:
    """Return `variable` with the type and attributes that it has in Zarr. All text becomes variable-length.

    With `has_character_axis`, the last axis of an array of single characters is joined into strings.
    """
    encoded = replace(variable, attributes=encode_xarray_attributes(variable.attributes, variable.dtype))
    if (read := variable.read) is None or variable.dtype.kind != "S":
        return replace(encoded, dtype=np.dtype("f8")) if variable.dtype.char == "g" else encoded
    # With `_Encoding`, xarray would try to decode the strings again.
    attributes = {name: value for name, value in encoded.attributes.items() if name != "_Encoding"}
    encoded = replace(
        encoded, dtype=np.dtype(object), attributes=attributes, read=lambda slices: decode_strings(read(slices))
    )
    if variable.dtype.itemsize > 1 or not (variable.shape and has_character_axis):
        return encoded
    return replace(
        encoded,
        dimensions=variable.dimensions[:-1],
        shape=variable.shape[:-1],
        read=lambda slices: join_characters(read((*slices, slice(0, variable.shape[-1])))),
    )


def write_variable(array_path: Path, variable: Variable) -> None:
    """Create the array at `array_path` with the values of `variable`, which `encode_variable` has returned."""
    import zarr

    array = zarr.create_array(
        array_path,
        shape=variable.shape,
        dtype=str if variable.dtype.hasobject else variable.dtype.newbyteorder("<").str,
        chunks=variable.block_shape,
        dimension_names=variable.dimensions,
        attributes=dict(variable.attributes),
        zarr_format=3,
    )
    for slices, values in variable.iter_blocks():
        array[slices] = values


def write_variables(
    array_path: Path,
    dimensions: tuple[str, ...],
    attributes: Attributes,
    variables: Mapping[str, Variable],
    variable_group: VariableGroup,
) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Write those of the encoded `variables` that `variable_group`, the group of `array_path`, lacks.

    Return the `dimensions` and `attributes` of the array at `array_path`, with the names that the variables have there.
    """
    added = variable_group.add_dataset(array_path.name, dimensions, attributes, variables)
    for name, variable in added.variables.items():
        if variable.read:
            write_variable(array_path.with_name(name), variable)
    new_attributes = {**attributes, **added.attributes}
    if not any(variable.read for variable in variables.values()):
        new_attributes.pop(AUXILIARY_VARIABLES_ATTRIBUTE, None)
    return added.dimensions, new_attributes


def read_variable(array_path: Path) -> Variable | None:
    """Return the array at `array_path` as a variable, or None if it is invalid or a dimension has no name."""
    import zarr

    try:
        array = zarr.open_array(array_path, mode="r", zarr_format=3)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    dimensions = tuple(filter(None, array.metadata.dimension_names or ()))
    dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype
    variable = Variable(dimensions, array.shape, dtype, dict(array.attrs), lambda key: np.asarray(array[key], dtype))
    return variable if len(dimensions) == array.ndim else None
