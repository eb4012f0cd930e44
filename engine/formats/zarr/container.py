"""The Zarr store of an export: a new store, or a staging copy of an existing one that gains or replaces an array."""

import contextlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.base import create_exists_error, create_unrelated_data_error
from slabcut.engine.formats.output_spec import OME_ZARR, OutputSpec
from slabcut.engine.formats.variables import AUXILIARY_VARIABLES_ATTRIBUTE, Variable, VariableGroup
from slabcut.engine.formats.zarr.variables import read_variable
from slabcut.engine.formatting import escape_text

_METADATA_FILE_NAMES = ("zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata")
_LARGE_METADATA_BYTES = 2**16
_CHUNK_KEY_PATTERN = re.compile(r"c|(c\.)?[0-9]+(\.[0-9]+)*")
OME_DIGEST_ATTRIBUTE = "slabcut_ome_digest"


class ZarrOutput:
    """The array at `dataset_path` in the store `target`, and the checks that protect the store's other contents."""

    def __init__(self, target: OutputSpec, dataset_path: str, overwrite: bool) -> None:
        """Refer to the array `dataset_path` in the store `target`, without I/O. `overwrite` allows replacing it."""
        self._target, self._overwrite = target, overwrite
        self.dataset_path = dataset_path.strip("/")
        self._is_update = False
        """Whether the array is written into a staging copy of the existing store."""

    def check_existing_output(self) -> bool:
        """Return True if the export adds to the existing store, and False if it replaces the store.

        Raise `SlabcutError` if the output is not a Zarr store, or must not be modified.
        """
        root, display_name = self._target.path, escape_text(str(self._target.path))
        self._is_update = False
        if not _get_node_kind(root):
            raise SlabcutError(
                f"{display_name} is a directory but not a Zarr store, so it is never replaced. Choose another name."
            )
        if self._target.dataset_path is None:
            replaced_paths = _release_arrays(root / self.dataset_path, create_variable_group(root, ()))
            self._require_only_chunks({root} if _get_node_kind(root) == "array" else replaced_paths)
            if _get_node_kind(root) == "group":
                for entry in sorted(root.iterdir()):
                    if entry.name not in _METADATA_FILE_NAMES and entry not in replaced_paths:
                        raise create_unrelated_data_error(self._target, entry.name)
            self._require_no_root_attributes(root)
            return False
        if read_zarr_metadata(root / "zarr.json").get("node_type") != "group":
            raise SlabcutError(f"{display_name} is not a group in Zarr version 3, so nothing can be added to it.")
        self._require_no_conflict(root)
        self._is_update = True
        return True

    def _require_no_root_attributes(self, root: Path) -> None:
        """Raise if `root` has an attribute, in Zarr version 2 or 3, that an export does not write."""
        attribute_sets = [read_zarr_metadata(root / "zarr.json").get("attributes") or {}]
        try:
            if (root / ".zattrs").exists():
                attribute_sets.append(json.loads((root / ".zattrs").read_bytes()))
            attributes = [item for attribute_set in attribute_sets for item in attribute_set.items()]
        except (OSError, ValueError, RecursionError, AttributeError):
            raise create_unrelated_data_error(self._target, "root attributes that cannot be read") from None
        for key, value in sorted(attributes, key=lambda item: item[0] == "ome"):  # names a foreign attribute first
            is_ome_image = key == "ome" and isinstance(value, dict) and value.keys() <= {"version", "multiscales"}
            if not ((is_ome_image or key == OME_DIGEST_ATTRIBUTE) and self._target.format is OME_ZARR):
                raise create_unrelated_data_error(self._target, f"the root attribute {key[:80]!r}")

    def _require_no_conflict(self, root: Path) -> None:
        """Raise unless `dataset_path` in the store `root` is below groups only, and is free or may be replaced."""
        node_path, display_name = root, escape_text(str(self._target.path))
        for component in self.dataset_path.split("/"):
            node_path /= component
            expected_kind = "array" if node_path == root / self.dataset_path else "group"
            if node_path.is_symlink() or (node_path.exists() and _get_node_kind(node_path) != expected_kind):
                raise SlabcutError(
                    f"{display_name} has something else at /{escape_text(component)}. Choose another path."
                )
        if node_path.exists() and not self._overwrite:
            raise create_exists_error(self._target)
        self._require_only_chunks({node_path})

    def _require_only_chunks(self, array_paths: set[Path]) -> None:
        """Raise if a directory in `array_paths` contains anything other than Zarr metadata and chunks."""
        for array_path in array_paths:
            for name in iter_foreign_names(array_path):
                raise create_unrelated_data_error(self._target, name)

    def remove_replaced_arrays(self, temporary_path: Path, variable_group: VariableGroup) -> None:
        """Remove the array, and the variables that only it uses, from `variable_group` in the store `temporary_path`.

        Raise `SlabcutError` on a path conflict, if `overwrite` is needed, or if unrelated files would be deleted.
        """
        self._require_no_conflict(temporary_path)
        array_path = temporary_path / self.dataset_path
        self._require_only_chunks({array_path.with_name(name) for name in _read_listed_names(array_path)})
        for replaced_path in _release_arrays(array_path, variable_group):
            replaced_path.unlink() if replaced_path.is_symlink() else shutil.rmtree(replaced_path)

    def prepare_staging_copy(self, temporary_path: Path) -> VariableGroup:
        """Copy what is kept of the existing store to `temporary_path`. Return the members of the array's group."""
        if self._is_update:
            create_staging_copy(self._target.path, temporary_path)
        array_path = temporary_path / self.dataset_path
        variable_group = create_variable_group(array_path.parent, [array_path.name])
        self.remove_replaced_arrays(temporary_path, variable_group)
        return variable_group


def iter_foreign_names(array_path: Path) -> Iterator[str]:
    """Yield the name of each file and directory under `array_path` that is neither Zarr metadata nor a chunk."""
    for _, directory_names, file_names in os.walk(array_path):
        for name in (*directory_names, *file_names):
            if name not in _METADATA_FILE_NAMES and not _CHUNK_KEY_PATTERN.fullmatch(name):
                yield name


def create_variable_group(group_path: Path, reserved_names: Iterable[str]) -> VariableGroup:
    """Return the arrays and dimensions of the group at `group_path`, to which `reserved_names` may be added.

    A dimension counts as a member, since xarray requires one length for each dimension name in a group.
    """
    member_paths = sorted(group_path.glob("*"))
    listed_names = {name for path in member_paths for name in _read_listed_names(path)}
    dimensions = {name: extent for path in member_paths for name, extent in read_dimensions(path).items()}

    def read_member(name: str) -> Variable | None:
        """Return the array `name`, or else the dimension `name` of the first array that has it, or None."""
        if (group_path / name).exists():
            return read_variable(group_path / name)
        extents = (read_dimensions(path).get(name) for path in group_path.glob("*"))
        extent = next((extent for extent in extents if extent is not None), None)
        return None if extent is None else Variable((name,), (extent,))

    def read_companions(name: str) -> list[str]:
        """Return the variables and dimensions that the array `name` uses, unless it is an auxiliary variable itself."""
        path = group_path / name
        return [] if name in listed_names else list(dict.fromkeys([*_read_listed_names(path), *read_dimensions(path)]))

    member_names = [*(path.name for path in member_paths), *dimensions, *listed_names]
    return VariableGroup(member_names, reserved_names, read_member, read_companions)


def _release_arrays(array_path: Path, variable_group: VariableGroup) -> set[Path]:
    """Remove the array at `array_path` from `variable_group`. Return its path and those of its unshared variables."""
    if _get_node_kind(array_path) != "array":
        return set()
    listed_names = _read_listed_names(array_path)
    unused_names = variable_group.remove_dataset(
        array_path.name, lambda name: name not in listed_names and array_path.with_name(name).exists()
    )
    return {path for path in (array_path, *map(array_path.with_name, unused_names)) if _get_node_kind(path) == "array"}


def _read_listed_names(array_path: Path) -> list[str]:
    """Return the names of the auxiliary variables that the array at `array_path` lists."""
    attributes = read_zarr_metadata(array_path / "zarr.json").get("attributes")
    text = str(attributes.get(AUXILIARY_VARIABLES_ATTRIBUTE, "")) if isinstance(attributes, dict) else ""
    return list(filter(_is_member_name, text.split()))


def _is_member_name(name: object) -> bool:
    """Return whether `name` is text that names an entry of a group's directory, and no other path."""
    return isinstance(name, str) and re.fullmatch(r"[^./\\\0][^/\\\0]*", name) is not None


def create_staging_copy(store_path: Path, temporary_path: Path) -> None:
    """Copy the store at `store_path` into `temporary_path`, with hard links for its chunks where possible."""
    shutil.copytree(store_path, temporary_path, symlinks=True, copy_function=_link_or_copy, dirs_exist_ok=True)


@contextlib.contextmanager
def translate_metadata_errors(output: Path | OutputSpec) -> Iterator[None]:
    """Convert the errors that zarr raises for invalid metadata in the existing store `output` to `SlabcutError`."""
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise SlabcutError(escape_text(f"{output} cannot be written: {error}")) from None


def consolidate_groups(group_paths: Iterable[Path]) -> None:
    """Write the consolidated metadata of each group in `group_paths`."""
    import zarr

    # xarray warns if consolidated metadata is missing, and zarr warns that it is not yet standardized.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for group_path in group_paths:
            zarr.consolidate_metadata(group_path)


def find_groups_to_consolidate(store_path: Path, dataset_path: str) -> list[Path]:
    """Return the ancestor groups of `dataset_path` in `store_path` that are new or have consolidated metadata."""
    group_paths = (store_path / parent for parent in Path(dataset_path).parents)
    return [
        group_path
        for group_path in group_paths
        if not _get_node_kind(group_path) or read_zarr_metadata(group_path / "zarr.json").get("consolidated_metadata")
    ]


def _link_or_copy(source: str, destination: str) -> None:
    """Hard-link `source` to `destination`, or copy it if that fails. Metadata is always copied, as it may be edited."""
    try:
        (shutil.copy2 if os.path.basename(source) in _METADATA_FILE_NAMES else os.link)(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def read_zarr_metadata(path: Path) -> Mapping[str, Any]:
    """Return the Zarr metadata document in the file `path`, or an empty mapping if it is missing or invalid."""
    try:
        file_stat = path.stat()
        parse = _parse_json_file_cached if file_stat.st_size > _LARGE_METADATA_BYTES else _parse_json_file
        document = parse(path, file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns)
    except (OSError, ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) and "zarr_format" in document else {}


def _parse_json_file(path: Path, *_state: int) -> Any:
    """Parse the JSON file `path`. `_state` only serves as a part of the cache key."""
    return json.loads(path.read_bytes())


# The consolidated metadata of a group with thousands of members is read again for each added array.
_parse_json_file_cached = lru_cache(4)(_parse_json_file)


def _get_node_kind(directory: Path) -> str | None:
    """Return "array" or "group" if `directory` is a node in Zarr version 2 or 3, and otherwise None."""
    v2_kind = next((kind for kind in ("array", "group") if read_zarr_metadata(directory / f".z{kind}")), None)
    kind = read_zarr_metadata(directory / "zarr.json").get("node_type", v2_kind)
    return kind if kind in ("array", "group") else None


def read_dimensions(array_path: Path) -> dict[str, int]:
    """Return the length of each named dimension in the `zarr.json` of `array_path`."""
    metadata = read_zarr_metadata(array_path / "zarr.json")
    names, shape = metadata.get("dimension_names"), metadata.get("shape")
    pairs = zip(names, shape, strict=False) if isinstance(names, list) and isinstance(shape, list) else ()
    return {name: extent for name, extent in pairs if _is_member_name(name)}
