"""An array of another library, such as Zarr, Dask, xarray or h5py, as a source that reads only what is selected."""

import numbers
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from slabcut.engine.errors import UsageError
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.array import ArraySource
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.types import Array, Selection, Shape, to_slice


def is_lazy_array(array: object) -> bool:
    """Return True if `array` can be sliced and declares chunks, even if they are None. It is not read."""
    array_type = type(array)
    return hasattr(array_type, "__getitem__") and any(hasattr(array, name) for name in ("chunks", "chunk_layout"))


class LazyArraySource(ArraySource):
    """A source that slices `array` through its own library, which it never closes."""

    def __init__(self, array: Any) -> None:
        """Wrap `array`, for which `is_lazy_array` is True. Raise `UsageError` if its shape or dtype is unknown."""
        self._array = array
        try:
            shape, dtype = tuple(map(int, array.shape)), np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))
        except (AttributeError, TypeError, ValueError):
            raise UsageError(f"`array` must have a known shape and a NumPy dtype; got {repr(array)[:200]}.") from None
        dtype = np.dtype(object) if dtype.kind == "T" else dtype
        self.metadata = ArrayMetadata("the array", shape, dtype, chunks=_get_chunk_shape(array, len(shape)))
        self.identity = SourceIdentity()
        for path in self.get_files():
            self.identity.allow_writes(path, getattr(getattr(array, "file", None), "flush", None))

    @cached_property
    def store(self) -> ArrayReader:
        """A reader that slices the array, named after its library."""
        return ArrayReader(type(self._array).__module__.partition(".")[0], self._read)

    def _read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Copy `selection` of the array to `out`. `context` is unused."""
        out[...] = np.asarray(self._array[tuple(map(to_slice, selection))])

    def get_files(self) -> set[Path]:
        """Return the file of an h5py or xarray array or the directory of a Zarr array, if it is on a local disk."""
        array: Any = self._array
        candidates = (
            getattr(getattr(array, "file", None), "filename", None),
            getattr(getattr(array, "store", None), "root", None),
            encoding.get("source") if isinstance(encoding := getattr(array, "encoding", None), dict) else None,
        )
        return {
            Path(os.path.abspath(name)) for name in candidates if isinstance(name, str | Path) and os.path.exists(name)
        }


def _get_chunk_shape(array: Any, rank: int) -> Shape | None:
    """Return the shape of the first chunk of `array`, which has `rank` axes, or None if it has no known chunks."""
    chunks = array.chunks if hasattr(array, "chunks") else array.chunk_layout.read_chunk.shape
    if not isinstance(chunks, tuple | list) or len(chunks) != rank or not rank:
        return None
    extents = (item if isinstance(item, numbers.Integral) else next(iter(item or ()), 1) for item in chunks)  # Dask's
    return tuple(max(1, int(extent)) for extent in extents)
