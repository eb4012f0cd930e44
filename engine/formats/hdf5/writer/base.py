"""The behavior that the writers of HDF5 files share."""

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import DEFAULT_DATASET, ExportOptions, Writer
from slabcut.engine.formats.fingerprint import FINGERPRINT_ATTRIBUTE
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.files import open_file
from slabcut.engine.formats.hdf5.packed_attributes import read_inflate_arguments
from slabcut.engine.formats.hdf5.paths import find_object
from slabcut.engine.formats.hdf5.writer import merge
from slabcut.engine.formats.hdf5.writer.container import Hdf5Output
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.runtime.context import ExecutionContext


class BaseHdf5Writer(Writer):
    """A writer whose output is a dataset in an HDF5 file."""

    open_container = staticmethod(merge.open_container)

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Store the arguments, and create the `Hdf5Output` that checks and opens the file of `target`."""
        super().__init__(expression, target, options)
        self._output = Hdf5Output(target, options)

    def check_existing_output(self) -> bool:
        """Return True if the export adds to the existing file, and False if it replaces the file.

        Raise `SlabcutError` if the file cannot be read, has another writer, or would lose unrelated data.
        """
        return self._output.check_existing_output()

    def matches_fingerprint(self, fingerprint: str, context: ExecutionContext) -> bool:
        """Return whether the existing dataset has `fingerprint` and the expected shape. Raise if it is unreadable."""
        with open_file(self.target.path) as file:  # libhdf5 rejects a truncated file
            dataset: h5py.Dataset = file[self._output.dataset_path]
            shape = dataset.shape
            if packed := read_inflate_arguments(dataset):
                shape = (len(dataset.parent[packed["chunk_sizes"]]), *packed["shape"])
            return shape == self.expression.shape and Node(dataset).get_string(FINGERPRINT_ATTRIBUTE) == fingerprint

    @staticmethod
    def read_source_name(target: OutputSpec) -> str:
        """Return the `slabcut_source` attribute of the dataset or whole file `target`, or "" if it has none."""
        try:
            with open_file(target.path) as file:
                if not target.dataset_path and (name := Node(file).get_string("slabcut_source")):
                    return name
                node = find_object(file, target.dataset_path or DEFAULT_DATASET)
                return Node(node).get_string("slabcut_source") if isinstance(node, h5py.Dataset) else ""
        except SlabcutError:
            return ""
