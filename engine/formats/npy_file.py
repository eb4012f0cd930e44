"""The reader of NumPy's .npy format. It never unpickles."""

import numpy as np

from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.single_file import SingleFile, SingleFileArray
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.model.nodes import NodeInfo
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.storage.strided import read_array
from slabcut.engine.types import Array, Selection

_ARRAY_NAME = "data"
_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


class NpyFile(SingleFile):
    """A .npy file, whose array has the path /data."""

    def __init__(self, access_policy: AccessPolicy) -> None:
        """Read the header. Raise `SlabcutError` if it is damaged, or the values are pickled or truncated."""
        super().__init__(access_policy)
        with self.translate_errors(".npy"), self.file_path.open("rb") as file:
            if (version := np.lib.format.read_magic(file)) not in _HEADER_READERS:
                raise ValueError(f"its format version is {version[0]}.{version[1]}")
            shape, self._is_fortran_order, dtype = _HEADER_READERS[version](file)
            if dtype.hasobject:
                raise self.create_error("it holds pickled Python objects, and unpickling could run any code")
            if dtype.shape or not dtype.itemsize or min(shape, default=0) < 0:
                raise ValueError(f"it declares the dtype {dtype} and the shape {shape}")
            self._entry, self._address = NodeInfo(f"/{_ARRAY_NAME}", "dataset", shape, dtype), file.tell()
            self._metadata = ArrayMetadata(self.format_name(self._entry.path), shape, dtype)
            self.require_size(self._address + self._entry.nbytes)

    def find_entry(self, path: str) -> NodeInfo | None:
        return {"/": NodeInfo("/", "group"), self._entry.path: self._entry}.get(path)

    def list_member_names(self, path: str) -> list[str]:
        return [_ARRAY_NAME] if path == "/" else []

    def read_attributes(self, path: str) -> Attributes:
        return {}

    def find_declared_main_paths(self, path: str) -> tuple[str, list[str]]:
        return "", [self._entry.path]

    def create_array(self, path: str) -> SingleFileArray:
        array_class = _FortranOrderArray if self._is_fortran_order else SingleFileArray
        return array_class(self, path, self._metadata, self._address)


class _FortranOrderArray(SingleFileArray):
    """An uncompressed array whose first axis varies fastest."""

    storage = "contiguous, Fortran order"

    def read_stored(self, selection: Selection, out: Array) -> None:
        read_array(self.read_bytes, 0, self.metadata.shape[::-1], selection[::-1], out.T)
