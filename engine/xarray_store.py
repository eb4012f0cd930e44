"""xarray's netCDF4 store, with the values of numeric variables read by slabcut."""

import contextlib
import os
import posixpath
from functools import partial
from typing import Any

import numpy as np
from xarray.backends import BackendArray, NetCDF4DataStore
from xarray.backends.netCDF4_ import NetCDF4ArrayWrapper
from xarray.core import indexing

from slabcut.engine.api import open_dataset
from slabcut.engine.config import config
from slabcut.engine.storage.file_manager import FileManager
from slabcut.engine.view import View
from slabcut.engine.xarray_adapter import index_outer, read_outer

_MAX_OPEN_VARIABLES = 64
_NON_COORDINATE_PREFIX = "_nc4_non_coord_"  # netCDF-4's name for a variable that is only named like a dimension
_UNCHECKED_FILTERS = ("zstd", "bzip2")  # netCDF-C's zstd ignores damage, and its bzip2 hangs on a truncated chunk

_views = FileManager[View](_MAX_OPEN_VARIABLES)


class _VariableArray(BackendArray):  # type: ignore[misc]
    """The stored values of a variable. Its view is opened on first use in each process, and again after a close."""

    def __init__(self, library_array: Any, file_path: str, dataset_path: str, device: str) -> None:
        """Read `dataset_path` in `file_path` on `device`. `library_array` is the netcdf4 engine's array for it."""
        self._library_array, self.shape, self.dtype = library_array, library_array.shape, library_array.dtype
        self._open_view = partial(open_dataset, file_path, dataset_path, device=device)
        self.token = os.urandom(16)
        self.prefers_library = False
        """If True, the view reads only what `library_array` cannot."""

    def __getitem__(self, key: Any) -> Any:
        """Read the values at the xarray indexer `key`."""
        if self.prefers_library:
            with contextlib.suppress(RuntimeError):  # netCDF-C lacks the filter, or a chunk is damaged
                return self._library_array[key]
        view = _views.acquire(self.token, self._open_view)
        if view.shape != self.shape:  # netCDF-C pads a variable to the length of its unlimited dimension
            return self._library_array[key]
        return index_outer(
            key, self.shape, lambda outer_key: read_outer(view, outer_key).astype(self.dtype, copy=False)
        )


class SlabcutDataStore(NetCDF4DataStore):  # type: ignore[misc]
    """One group of a netCDF file. The base class reads all metadata, so that it equals the netcdf4 engine's."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Pass `arguments` and `options` to the base class."""
        super().__init__(*arguments, **options)
        self.device = "auto"
        self._tokens: list[bytes] = []

    def open_store_variable(self, name: str, var: Any) -> Any:
        """Return the variable `name`, which is netCDF4-python's `var`, with lazy values."""
        variable = super().open_store_variable(name, var)
        if isinstance(var.datatype, np.dtype) and var.datatype.kind in "iuf" and all(var.shape):
            group = var.group()
            is_renamed = (
                self.format.startswith("NETCDF4") and name in group.dimensions and var.dimensions[:1] != (name,)
            )
            path = posixpath.join(group.path, _NON_COORDINATE_PREFIX * is_renamed + name)
            array = _VariableArray(NetCDF4ArrayWrapper(name, self), self._filename, path, self.device)
            is_small = variable.nbytes <= config.max_library_variable_bytes
            array.prefers_library = is_small and not any(map(variable.encoding.get, _UNCHECKED_FILTERS))
            self._tokens.append(array.token)
            variable = type(variable)(
                variable.dims, indexing.LazilyIndexedArray(array), variable.attrs, variable.encoding
            )
        return variable

    def close(self, **options: Any) -> None:
        """Close the file, and release the views of its variables, which close when no read uses them."""
        for token in self._tokens:
            _views.evict(token)
        super().close(**options)
