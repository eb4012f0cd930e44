"""Attaches dimension scales to many datasets at once.

The attributes are written directly, since libhdf5 rewrites a scale's whole list of datasets for each one it attaches.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from slabcut.engine.formats.hdf5.paths import encode_path
from slabcut.engine.types import Array

_REFERENCE_LIST_DTYPE = np.dtype([("dataset", h5py.ref_dtype), ("dimension", np.int32)], align=True)


def attach_scales(file: h5py.File, scales_by_path: Mapping[str, Sequence[Sequence[str]]]) -> None:
    """Attach scales in `file`. `scales_by_path` has, for each dataset that has none yet, their paths for each axis."""
    get_reference = functools.cache(lambda path: h5py.h5r.create(file.id, encode_path(path), h5py.h5r.OBJECT))
    users_by_scale: dict[str, list[tuple[Any, int]]] = {}
    for dataset_path, scale_paths in scales_by_path.items():
        if any(scale_paths):
            dimension_list = np.empty(len(scale_paths), h5py.vlen_dtype(h5py.ref_dtype))
            for axis, paths in enumerate(scale_paths):
                dimension_list[axis] = np.array(list(map(get_reference, paths)), h5py.ref_dtype)
                for path in paths:
                    users_by_scale.setdefault(path, []).append((get_reference(dataset_path), axis))
            _write_attribute(file, dataset_path, b"DIMENSION_LIST", dimension_list)
    for path, users in users_by_scale.items():
        if "REFERENCE_LIST" in (attributes := file[encode_path(path)].attrs):
            users[:0] = attributes.pop("REFERENCE_LIST").tolist()
        _write_attribute(file, path, b"REFERENCE_LIST", np.array(users, _REFERENCE_LIST_DTYPE))


def _write_attribute(file: h5py.File, path: str, name: bytes, values: Array) -> None:
    """Create the attribute `name` of the dataset `path` in `file` with the 1-D array `values`."""
    type_id, space = h5py.h5t.py_create(values.dtype, logical=True), h5py.h5s.create_simple(values.shape)
    h5py.h5a.create(h5py.h5o.open(file.id, encode_path(path)), name, type_id, space).write(values)
