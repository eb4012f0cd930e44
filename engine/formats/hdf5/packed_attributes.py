"""The attributes by which a packed sequence describes itself. They hold the arguments of `View.inflate`."""

from typing import Any

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.properties import read_attribute
from slabcut.engine.model.attributes import extract_strings
from slabcut.engine.model.layout import Layout
from slabcut.engine.types import DType, Shape

VERSION = 1
_VERSION_KEY = "slabcut_packed"
_ARGUMENT_BY_ATTRIBUTE = {
    "chunk_dtype": "dtype",
    "chunk_layout": "layout",
    "sequence_axis_name": "sequence_axis_name",
    "algorithm": "algorithm",
    "chunk_offsets": "chunk_offsets",
    "chunk_sizes": "chunk_sizes",
}


def write_packed_attributes(
    blob: h5py.Dataset, shape: Shape, dtype: DType, layout: Layout, offsets_name: str, sizes_name: str
) -> None:
    """Mark the dataset `blob` as packed LZ4 frames. `shape` and `layout` include the sequence axis.

    `offsets_name` and `sizes_name` name datasets in the group of `blob`.
    """
    blob.attrs[_VERSION_KEY] = VERSION
    blob.attrs["chunk_shape"] = np.array(shape[1:], np.int64)
    texts = (dtype.name, layout[1:], layout[:1] or "F", "lz4", offsets_name, sizes_name)
    blob.attrs.update(zip(_ARGUMENT_BY_ATTRIBUTE, texts, strict=True))


def read_inflate_arguments(blob: h5py.Dataset) -> dict[str, Any] | None:
    """Return the keyword arguments of `View.inflate` that `blob` stores, or None if it is not a packed sequence.

    Raise `SlabcutError` if its format version is unsupported.
    """
    version = read_attribute(blob, _VERSION_KEY)
    if version is None:
        return None
    if np.ravel(version).tolist() != [VERSION]:
        raise SlabcutError(
            f"The packed sequence has version {version}, and this slabcut reads {VERSION}. Upgrade slabcut."
        )
    values_by_argument = {
        argument: extract_strings(read_attribute(blob, key)) for key, argument in _ARGUMENT_BY_ATTRIBUTE.items()
    }
    texts = {argument: values[0] for argument, values in values_by_argument.items() if values}
    return {"shape": read_attribute(blob, "chunk_shape"), **texts}


def is_packed(blob: h5py.Dataset) -> bool:
    """Return True if `blob` is marked as a packed sequence."""
    return read_attribute(blob, _VERSION_KEY) is not None
