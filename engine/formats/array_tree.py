"""A Zarr store, or a TIFF, netCDF-3 or .npy file, as a `FileTree`."""

import posixpath
from collections.abc import Collection
from pathlib import Path

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.array_file import ArrayFile, FileArray
from slabcut.engine.formats.variables import Variable, VariableSource
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.metadata import Attributes, Coordinates
from slabcut.engine.operators.result_axes import compute_result_axes
from slabcut.engine.sources.base import Source
from slabcut.engine.sources.tree import FileTree, TreeNode

_ROOT_ARRAY_PATH = "/data"  # for a Zarr store that is one array, since an output's root is a group


class ArrayFileTree(FileTree):
    """The groups and arrays of an `ArrayFile`.

    Coordinates that a format keeps in its metadata, as OME and ImageJ do, appear as arrays, so that outputs have them.
    """

    def __init__(self, file: ArrayFile, path: str, listed_paths: Collection[str] | None = None) -> None:
        """List `file`, which the tree then owns. `path` names the main array, or a group in which to look for it.

        Only `listed_paths` become nodes, unless that is None. Raise `SlabcutError` if `path` is missing or unreadable,
        or is a pattern.
        """
        self._file, self.name, self.identity = file, escape_text(file.file_path.name), file.identity
        self.identity.label = path = file.normalize_dataset_path(path)
        if file.is_pattern_or_list(path):
            raise SlabcutError(f"A whole-file cut of {self.name} needs one main dataset; got {escape_text(path)}.")
        self.is_main_named = path != "/"
        self._sources: dict[str, Source] = {}
        self._dimension_sizes: dict[str, int] = {}
        node_paths = file.iter_paths() if listed_paths is None else sorted(listed_paths)
        self.nodes = {node.path: node for node in map(self._create_node, node_paths)}
        if "/" not in self.nodes:
            self.nodes, path = {"/": TreeNode("/", "group"), **self.nodes}, _ROOT_ARRAY_PATH
        elif file.is_group(path):
            path = next(iter(file.find_declared_main_paths(path)[1]), "") or self.find_largest_array(path)
        arrays = {key: source for key, source in self._sources.items() if isinstance(source, FileArray)}
        if path and path not in arrays:
            file.open_array(path)  # raises the reason why it is unreadable
        coarser_paths = {level.path for array in arrays.values() for level in array.find_resolution_levels()}
        if path in coarser_paths:
            raise SlabcutError(f"{file.format_name(path)} is a coarser level. A whole-file cut needs the finest one.")
        for node_path, array in arrays.items():
            if node_path not in coarser_paths:
                self._declare_dimensions(self.nodes[node_path], array)
        self.main_path = path

    def _create_node(self, path: str) -> TreeNode:
        """Return the node at `path`, and open it if it is an array. An unreadable one gets an `error`."""
        try:
            if self._file.is_group(path):
                return TreeNode(path, "group")
            array = self._file.open_array(path)
        except SlabcutError as error:
            return TreeNode(path, "link", error=str(error).rstrip("."))
        self._sources[path := _ROOT_ARRAY_PATH if path == "/" else path] = array
        return TreeNode(path, "array", array.metadata.shape, array.metadata.dtype)

    def _declare_dimensions(self, node: TreeNode, array: FileArray) -> None:
        """Set the dimensions of `node` from the declared names of its `array`, or else from its labeled axes."""
        metadata = array.metadata
        if names := self._file.get_dimension_names(array.path):
            paths = [name and posixpath.join(node.parent_path, name.replace("/", "_")) for name in names]
            node.dimensions = tuple(map(self._reserve_dimension, paths, metadata.shape))
            node.unlimited_axes = tuple(
                axis for axis, name in enumerate(names) if name in metadata.unlimited_dimensions
            )
        elif metadata.layout:
            prefix = f"{node.path}_" if len(self._file.find_declared_main_paths("/")[1]) > 1 else "/"
            axes = compute_result_axes(ArrayExpression.from_source(array))
            node.dimensions = tuple(prefix + axis.name for axis in axes)
        for path, axis, extent in zip(node.dimensions, metadata.axes, metadata.shape, strict=False):
            if path and axis.coordinates and path not in self.nodes:
                self._add_coordinates(path, axis.coordinates(), extent, axis.letter)

    def _add_coordinates(self, path: str, coordinates: Coordinates, extent: int, letter: str) -> None:
        """Add the array `path` with the `coordinates` of an axis that has `extent` and `letter`."""
        dtype = h5py.string_dtype() if coordinates.dtype.hasobject else coordinates.dtype
        attributes = {**coordinates.attributes, **({"axis": letter} if letter in {*"TZYX"} else {})}
        variable = Variable(
            (posixpath.basename(path),), (extent,), dtype, attributes, lambda slices: coordinates.read(slices[0])
        )
        self._sources[path] = VariableSource(self._file.format_name(path), variable)
        self.nodes[path] = TreeNode(path, "array", (extent,), dtype, (path,))

    def _reserve_dimension(self, path: str, size: int) -> str:
        """Return the dimension `path` for an axis of `size`. In Zarr, one name may have several sizes."""
        return path if not path or self._dimension_sizes.setdefault(path, size) == size else f"{path}_{size}"

    def read_attributes(self, path: str) -> Attributes:
        if source := self._sources.get(path):
            return source.metadata.read_attributes()
        is_stored_group = self.nodes[path].kind == "group" and self._file.is_group(path)
        return self._file.read_attributes(path) if is_stored_group else {}

    def open_source(self, path: str) -> Source:
        return self._sources.get(path) or self._file.open_array(path)

    def get_files(self) -> set[Path]:
        return {path for source in self._sources.values() for path in source.get_files()} | self._file.get_group_files()

    def close(self) -> None:
        self._file.close()
