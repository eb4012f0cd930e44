"""Converts between views and xarray's arrays. Importing this module requires xarray."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.named_dimensions import create_layout, to_portable_attributes
from slabcut.engine.formatting import decode_text
from slabcut.engine.model import cf
from slabcut.engine.model.attributes import decode_attributes
from slabcut.engine.model.metadata import Axis
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.types import Array


def read_outer(view: Any, key: tuple[Any, ...]) -> Array:
    """Return the values of `view` at `key`, which has an integer, a slice or a 1-D integer array for each axis."""
    for axis, indexer in enumerate(key):
        if isinstance(indexer, np.ndarray):
            view = view[(*[slice(None)] * axis, indexer if indexer.size else slice(0))]
    values: Array = view[tuple(slice(None) if isinstance(item, np.ndarray) else item for item in key) or ...].read()
    return values


def index_outer(key: Any, shape: tuple[int, ...], read: Callable[[tuple[Any, ...]], Array]) -> Any:
    """Apply any xarray indexer `key` to an array of `shape`, through `read`, which takes keys like `read_outer`."""
    return indexing.explicit_indexing_adapter(key, shape, indexing.IndexingSupport.OUTER, read)


class ViewArray(BackendArray):  # type: ignore[misc]
    """A `View` as an array that xarray indexes lazily."""

    def __init__(self, view: Any) -> None:
        """Wrap `view` without reading it."""
        self._view, self.shape, self.dtype = view, view.shape, view.dtype

    def __getitem__(self, key: Any) -> Any:
        """Read the values at the xarray indexer `key`."""
        return index_outer(key, self.shape, lambda outer_key: read_outer(self._view, outer_key))

    def __dask_tokenize__(self) -> object:
        """Return the view's token."""
        return self._view.__dask_tokenize__()


def create_data_array(view: Any, metadata: OutputMetadata) -> xr.DataArray:
    """Return `view` as a lazy array with the names, coordinates and attributes in its output `metadata`."""
    dimensions, attributes = metadata.dimensions, decode_attributes(metadata.attributes)
    names = {*dimensions, *decode_text(attributes.pop("coordinates", "")).split(), attributes.get("grid_mapping")}
    coordinates = {
        name: xr.Variable(
            variable.dimensions,
            variable.read(tuple(slice(0, extent) for extent in variable.shape)),
            decode_attributes(variable.attributes),
        )
        for name, variable in metadata.variables.items()
        if name in names and variable.read and set(variable.dimensions) <= set(dimensions)
    }
    try:
        decoded = xr.decode_cf(xr.Dataset(coords=coordinates), decode_timedelta=False)
    except ValueError:  # xarray rejects some units of time, such as "months since 2000-01"
        decoded = xr.decode_cf(xr.Dataset(coords=coordinates), decode_times=False)
    data = indexing.MemoryCachedArray(indexing.CopyOnWriteArray(indexing.LazilyIndexedArray(ViewArray(view))))
    name = view.expression.source.metadata.name.partition("::")[2].rpartition("/")[2] or None
    array = xr.DataArray(xr.Variable(dimensions, data, attributes), decoded.coords, name=name)
    if view.chunks:
        array.encoding["preferred_chunks"] = dict(zip(dimensions, view.chunks, strict=True))
    return array


def add_named_axes(metadata: ArrayMetadata, array: xr.DataArray) -> ArrayMetadata:
    """Return `metadata` with the dimension names of `array`, their coordinates, and the layout that those imply."""
    axes = tuple(_create_axis(str(name), array.coords.variables.get(name)) for name in array.dims)
    return replace(metadata, axes=axes, layout=create_layout(axes))


def _create_axis(name: str, variable: xr.Variable | None) -> Axis:
    """Return the axis `name` with the coordinates in `variable`. Dates and durations become numbers with CF units."""
    if variable is None or variable.ndim != 1:
        return cf.create_axis({}, name)
    encoding = {key: variable.encoding[key] for key in ("units", "calendar") if key in variable.encoding}
    # The coders refuse to overwrite attributes, so they get none.
    encoded = xr.Variable(variable.dims, variable.values, encoding=encoding)
    is_missing = encoded.isnull().values
    if not isinstance(next(iter(encoded.values), None), tuple):  # the coders raise for the tuples of a MultiIndex
        encoded = xr.coders.CFTimedeltaCoder().encode(xr.coders.CFDatetimeCoder().encode(encoded))
    values, attributes = encoded.values, to_portable_attributes(variable.attrs | encoded.attrs)
    if values.dtype.kind == "i" and is_missing.any():
        values = np.where(is_missing, np.nan, values)
    elif values.dtype.kind not in "iufS":  # labels, such as strings, Booleans or intervals
        values = np.array(list(map(str, values)), object)
    stored = cf.CoordinateVariable(values.__getitem__, values.dtype, len(values), attributes, None, None)
    return replace(cf.create_axis(attributes, name), coordinates=partial(cf.decode_coordinates, stored, len(values)))
