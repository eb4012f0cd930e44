"""The HDF5 file of an export: a new file, or a staging copy of an existing one that gains or replaces a dataset."""

import contextlib
import posixpath
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.base import DEFAULT_DATASET, ExportOptions, create_exists_error, create_unrelated_data_error
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.files import open_file, open_with_defaults
from slabcut.engine.formats.hdf5.packed_attributes import is_packed
from slabcut.engine.formats.hdf5.writer.metadata import (
    count_scale_users,
    create_variable_group,
    list_scale_names,
    read_companions,
)
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.variables import VariableGroup
from slabcut.engine.formatting import decode_text, escape_text

VariableGroups: TypeAlias = Callable[[str], VariableGroup]
"""Returns the members of the group at an absolute path."""


class Hdf5Output:
    """The dataset that `target` names, and the checks that protect the other contents of its file."""

    def __init__(self, target: OutputSpec, options: ExportOptions) -> None:
        """Derive the paths that an export to `target` writes, with the index datasets if `options.packed`. No I/O."""
        self._target = target
        self._overwrite = options.overwrite
        self._display_name = escape_text(str(target.path))
        self.dataset_path = target.dataset_path or DEFAULT_DATASET
        prefix = (
            self.dataset_path.removesuffix("data") if self.dataset_path.endswith("/data") else f"{self.dataset_path}_"
        )
        self.index_dataset_paths = (f"{prefix}chunk_offsets", f"{prefix}chunk_sizes")
        """The paths of the offsets and sizes datasets of a packed sequence."""
        self._written_paths = {self.dataset_path, *(self.index_dataset_paths if options.packed else ())}
        self._is_update = False
        """Whether the dataset is written into a staging copy of the existing file."""

    def check_existing_output(self) -> bool:
        """Return True if the export adds to the existing file, and False if it replaces the file.

        Raise `SlabcutError` if the file cannot be read, has another writer, or would lose unrelated data.
        """
        self._is_update = False
        if not h5py.is_hdf5(self._target.path):
            return False
        try:
            file = open_file(self._target.path)
        except SlabcutError as error:
            raise SlabcutError(
                f"{error} It may hold other data, so remove it yourself or choose another name."
            ) from None
        with file:
            try:
                if self._target.dataset_path is None:
                    self._require_no_unrelated_data(file)
                    return False
                self._find_replaced_paths(file)
            except H5_ERRORS as error:
                raise SlabcutError(
                    f"{self._display_name} was not modified, since it cannot be listed: {escape_text(str(error))}."
                ) from None
        _require_no_writer(self._target.path, self._display_name)
        self._is_update = True
        return True

    def _require_no_unrelated_data(self, file: h5py.File) -> None:
        """Raise if `file` has a group attribute, or any object but the dataset and its auxiliary variables.

        A file whose root has a recipe was written by one export, so all of it may be replaced.
        """
        if Node(file).get_string("slabcut_recipe"):
            return
        links = _list_links(file)
        exported_paths = {
            self.dataset_path,
            *(self._find_auxiliary_paths(file) if links.get(self.dataset_path) == "dataset" else ()),
        }
        unrelated_objects = [path for path, kind in links.items() if kind != "group" and path not in exported_paths]
        group_paths = (path for path in ("/", *links) if links.get(path, "group") == "group")
        unrelated_objects += [f"the attributes of {path}" for path in group_paths if file[path].attrs]
        if unrelated_objects:
            raise create_unrelated_data_error(self._target, unrelated_objects[0])

    def _find_replaced_paths(self, file: h5py.File) -> set[str]:
        """Return the paths in `file` that the export replaces. Raise on a conflict, or if `overwrite` is needed.

        The rest of the file is not listed, since a batch calls this for each of its datasets.
        """
        replaced_paths: set[str] = set()
        for group_path in map(str, reversed(PurePosixPath(self.dataset_path).parents[:-1])):
            if (kind := _get_object_kind(file, group_path)) is None:
                return replaced_paths
            if kind != "group":
                raise self._create_conflict_error(kind, group_path)
        if _get_object_kind(file, self.dataset_path) == "dataset":
            replaced_paths = {self.dataset_path, *self._find_auxiliary_paths(file)}
        for path in sorted(self._written_paths):
            if (kind := _get_object_kind(file, path)) and not (kind == "dataset" and path in replaced_paths):
                raise self._create_conflict_error(kind, path)
        if replaced_paths and not self._overwrite:
            raise create_exists_error(self._target)
        return replaced_paths

    def _create_conflict_error(self, kind: str, path: str) -> SlabcutError:
        """Return the error that the file already has an object of `kind`, such as "group", at `path`."""
        return SlabcutError(f"{self._display_name} has a {kind} at {escape_text(path)}. Choose another path.")

    def _find_auxiliary_paths(self, file: h5py.File) -> list[str]:
        """Return the paths in `file` of the dataset's auxiliary variables or, if it is packed, its index datasets."""
        group_path, name = posixpath.split(self.dataset_path)
        sibling_paths = (posixpath.join(group_path, sibling) for sibling in read_companions(file[group_path], name))
        paths = self.index_dataset_paths if is_packed(file[self.dataset_path]) else sibling_paths
        return [path for path in paths if _get_object_kind(file, path) == "dataset"]

    def remove_replaced_objects(self, file: h5py.File, variable_groups: VariableGroups) -> None:
        """Delete the dataset that the export replaces in `file`, and the auxiliary variables that only it uses.

        `variable_groups` returns the members of a group of `file`.
        """
        if not (replaced_paths := self._find_replaced_paths(file)):
            return
        group_path, name = posixpath.split(self.dataset_path)
        group = file[group_path]
        if not is_packed(file[self.dataset_path]):
            own_counts = Counter(scale for path in replaced_paths for scale in list_scale_names(file[path]))
            unused_names = variable_groups(group_path).remove_dataset(
                name, lambda sibling: count_scale_users(group[sibling]) > own_counts[sibling]
            )
            replaced_paths &= {posixpath.join(group_path, member) for member in (name, *unused_names)}
        for path in replaced_paths:
            detach_scales(file[path])
        for path in replaced_paths:
            del file[path]

    @contextlib.contextmanager
    def open(self, temporary_path: Path) -> Iterator[h5py.File]:
        """Yield the file at `temporary_path`, open for writing. For an update it has the objects that are kept."""
        with open_temporary_file(temporary_path, self._target.path if self._is_update else None) as file:
            if self._is_update:
                name = posixpath.basename(self.dataset_path)
                self.remove_replaced_objects(file, lambda group_path: create_variable_group(file[group_path], [name]))
            yield file


@contextlib.contextmanager
def translate_write_errors() -> Iterator[None]:
    """Convert the `RuntimeError` that h5py raises for some failed writes to an `OSError`."""
    try:
        yield
    except RuntimeError as error:
        errno_match = re.search(r"errno = ([0-9]+)", str(error))
        raise (OSError(int(errno_match[1]), str(error)) if errno_match else OSError(str(error))) from None


@contextlib.contextmanager
def open_temporary_file(temporary_path: Path, original_path: Path | None) -> Iterator[h5py.File]:
    """Yield the file at `temporary_path`, open for writing: a copy of `original_path`, or empty if that is None.

    A failed write is raised as `OSError`.
    """
    if original_path:
        shutil.copyfile(original_path, temporary_path)
    # libhdf5 initializes an empty file. Opening with truncation would make ext4 flush the whole file on close.
    file = open_with_defaults(temporary_path, writable=True)
    try:
        with translate_write_errors():
            yield file
            file.close()
    finally:
        with contextlib.suppress(*H5_ERRORS):  # after a failure the file is discarded
            file.close()


def detach_scales(dataset: h5py.Dataset) -> None:
    """Detach all dimension scales from `dataset`, so that they keep no dangling reference once it is deleted."""
    with contextlib.suppress(*H5_ERRORS):
        for dimension in dataset.dims:
            for scale in dimension.values():
                dimension.detach_scale(scale)


def _get_object_kind(file: h5py.File, path: str) -> str | None:
    """Return "group", "dataset", "link" or None for `path`, whose parent groups must exist in `file`."""
    name = path.encode("utf-8", "surrogateescape")
    if not file.id.links.exists(name):
        return None
    if file.id.links.get_info(name).type != h5py.h5l.TYPE_HARD:
        return "link"
    return "group" if isinstance(file[name], h5py.Group) else "dataset"


def _list_links(file: h5py.File) -> dict[str, str | None]:
    """Map every path in `file` to its kind: "group", "dataset", or "link" for a soft or external link."""
    names: list[bytes] = []
    file.id.links.visit(names.append)
    return {path: _get_object_kind(file, path) for path in (f"/{decode_text(name)}" for name in names)}


def _require_no_writer(path: Path, display_name: str) -> None:
    """Raise if `path` is open for writing, since that writer would keep writing to the replaced file."""
    try:
        with h5py.File(path, "r") as file:
            if file.mode == "r":
                return
    except H5_ERRORS:
        pass
    raise SlabcutError(f"{display_name} is open for writing elsewhere. Close it there, or choose another file.")
