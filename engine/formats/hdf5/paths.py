"""Finds objects in an HDF5 file by their paths, through links of any kind."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.errors import H5_ERRORS, TooManyFilesError, translate_errors
from slabcut.engine.formats.hdf5.files import get_file_path, is_writable, open_file
from slabcut.engine.formatting import decode_text, escape_text

_MAX_LINK_DEPTH = 16  # as in libhdf5
_LINK_PREFIX_VARIABLE = "HDF5_EXT_PREFIX"


def to_absolute_path(path: str | None) -> str:
    """Return `path` with one leading slash and no trailing one. None means the root group."""
    return "/" + (path or "").strip("/")


def get_relative_name(name: str) -> str:
    """Return what libhdf5 appends to each directory in which it searches for the linked or mapped file `name`."""
    return os.path.basename(name) if os.path.isabs(name) else name


def iter_search_paths(name: str, referring_file: Path, prefix_variable: str) -> Iterator[Path]:
    """Yield the paths at which to search for the file `name` of a link or virtual mapping in `referring_file`.

    `prefix_variable` is the environment variable that lists extra directories. The order is libhdf5's, without the
    working directory, which libhdf5 tries before the last path. A file of that name there may belong to any other data.
    `referring_file` must be absolute, and so are the results.
    """
    directory, relative_name = referring_file.parent, get_relative_name(name)
    if relative_name != name:
        yield Path(name)
    for prefix in filter(None, os.environ.get(prefix_variable, "").split(os.pathsep)):
        yield Path(prefix.replace("${ORIGIN}", str(directory)), relative_name).absolute()
    yield directory / relative_name
    yield Path(os.path.realpath(referring_file)).parent / relative_name


def resolve_linked_file(name: str, referring_file: Path, prefix_variable: str) -> Path | None:
    """Return the first existing file that the link or mapping `name` in `referring_file` can mean, or None.

    The search order is libhdf5's, with the directories in the environment variable `prefix_variable`, and without the
    working directory.
    """
    return next(filter(os.path.isfile, iter_search_paths(name, referring_file, prefix_variable)), None)


def find_candidate_files(name: str, referring_file: Path, prefix_variable: str) -> set[Path]:
    """Return the file that `name` in `referring_file` refers to or, if it is missing, every path where it could appear.

    `prefix_variable` is the environment variable that lists extra directories to search.
    """
    if located := resolve_linked_file(name, referring_file, prefix_variable):
        return {located}
    return set(iter_search_paths(name, referring_file, prefix_variable))


def is_in_same_file(first: Any, second: Any) -> bool:
    """Return True if the low-level objects `first` and `second` are in one file. Comparing file numbers is slower."""
    return bool(h5py.h5f.get_name(first) == h5py.h5f.get_name(second))


def encode_path(path: str) -> bytes:
    """Return the bytes by which a file stores `path`, even if they are not valid UTF-8."""
    return path.encode("utf-8", "surrogateescape")


def get_object_type(group: h5py.h5g.GroupID, path: str) -> int | None:
    """Return the `h5py.h5g` type of the object at `path` in `group`, or None if it cannot be reached."""
    try:
        return int(h5py.h5g.get_objinfo(group, encode_path(path)).type)
    except H5_ERRORS:
        return None


def list_link_names(group: h5py.h5g.GroupID) -> list[str]:
    """Return the member names of `group` without opening the members."""
    names: list[bytes] = []
    group.links.iterate(names.append)
    return list(map(decode_text, names))


def find_object(group: h5py.Group, path: str) -> Any:
    """Return the object at `path` in `group`, or raise SlabcutError.

    External links are resolved here, since libhdf5 searches the working directory and may use outdated metadata.
    """
    try:
        if not is_external_link(group.id, path):
            member = _open_object(group, encode_path(path))
            if is_in_same_file(member.id, group.id):
                return member
            del member  # which closes its file
    except H5_ERRORS:
        pass
    return _resolve_path(group, path, set())


def is_external_link(group: h5py.h5g.GroupID, path: str) -> bool:
    """Return True if the last link of `path` in `group` is external. libhdf5 raises an error if there is no link."""
    is_link = path.rpartition("/")[2] not in ("", ".")
    return is_link and bool(group.links.get_info(encode_path(path)).type == h5py.h5l.TYPE_EXTERNAL)


def _open_object(group: h5py.Group, path: bytes) -> Any:
    """Return `group[path]`, without the `h5py.File` that h5py creates for each dataset to find its access mode."""
    object_id = h5py.h5o.open(group.id, path)
    if isinstance(object_id, h5py.h5d.DatasetID):
        return h5py.Dataset(object_id, readonly=not is_writable(object_id))
    return h5py.Group(object_id) if isinstance(object_id, h5py.h5g.GroupID) else h5py.Datatype(object_id)


def iter_linked_files(file: h5py.File, paths: Iterable[str]) -> Iterator[Path]:
    """Yield the candidate files of the first external link in each of the absolute `paths`, without opening any."""
    links, referring_file = file.id.links, get_file_path(file)

    @cache
    def find_file_name(path: bytes) -> str | None:
        """Return the target file of the first external link in `path`, or None."""
        if not path:
            return None
        if name := find_file_name(path.rpartition(b"/")[0]):
            return name
        with contextlib.suppress(*H5_ERRORS):
            if links.get_info(path).type == h5py.h5l.TYPE_EXTERNAL:
                return os.fsdecode(links.get_val(path)[0])
        return None

    for name in set(filter(None, map(find_file_name, map(encode_path, paths)))):
        yield from find_candidate_files(name, referring_file, _LINK_PREFIX_VARIABLE)


def find_linking_files(group: h5py.Group, path: str) -> set[Path]:
    """Return the files whose links lead from `group` toward `path`, and the candidates for a missing one."""
    files, names = {get_file_path(group)}, encode_path(path).split(b"/")
    with contextlib.suppress(*H5_ERRORS):  # usually all are hard links, so nothing needs to be opened
        prefixes = (b"/".join(names[: index + 1]) for index, name in enumerate(names) if name)
        if all(group.id.links.get_info(prefix).type == h5py.h5l.TYPE_HARD for prefix in prefixes):
            return files
    try:
        _resolve_path(group, path, files)
    except TooManyFilesError:
        raise
    except SlabcutError:
        pass
    return files


def _resolve_path(start_group: h5py.Group, path: str, files: set[Path], depth: int = 0) -> Any:
    """Return the object at `path` in `start_group`, adding each linked file to `files`. `depth` counts links followed.

    Resolving link by link identifies a broken one, and reaches files that are being written, which libhdf5 does not.
    Raise `SlabcutError` if the object is missing or a link is broken.
    """
    location = escape_text(f"{path} in {get_file_path(start_group).name}")
    current_object: Any = start_group
    prefix = b"/" * path.startswith("/")  # the hard links after `current_object`, whose groups need not be opened
    with translate_errors(f"{location} cannot be opened"):
        for name in (name for name in encode_path(path).split(b"/") if name not in (b"", b".")):
            if (link_type := _get_link_type(current_object, prefix, name)) is None:
                raise SlabcutError(f"There is no {location}. `slabcut info` lists what the file holds.")
            if link_type == h5py.h5l.TYPE_HARD:
                prefix += name + b"/"
                continue
            target = current_object.id.links.get_val(prefix + name)
            parent = current_object[prefix] if prefix and link_type == h5py.h5l.TYPE_SOFT else current_object
            current_object, prefix = _resolve_link(parent, target, location, files, depth + 1), b""
        return _open_object(current_object, prefix) if prefix else current_object


def _get_link_type(start: Any, prefix: bytes, name: bytes) -> int | None:
    """Return the type of the link `name` in the group `prefix` of `start`, or None if there is no such link."""
    if not isinstance(start, h5py.Group):
        return None
    try:
        return int(start.id.links.get_info(prefix + name).type)
    except H5_ERRORS:
        parent = start[prefix or b"."]
        if isinstance(parent, h5py.Group) and parent.id.links.exists(name):
            raise
        return None


def _resolve_link(group: h5py.Group, target: Any, location: str, files: set[Path], depth: int) -> Any:
    """Return the object to which a link in `group` leads. Raise `SlabcutError` if it is broken or forms a cycle.

    `target` is the path of a soft link, or the file name and path of an external one. `location` describes the
    requested path in errors, `files` receives each linked file, and `depth` counts the links followed.
    """
    name, path = (
        (None, decode_text(target)) if isinstance(target, bytes) else (os.fsdecode(target[0]), decode_text(target[1]))
    )
    link_description = f"{location} is a link to {escape_text(path if name is None else f'{name}::{path}')}"
    if depth > _MAX_LINK_DEPTH:
        raise SlabcutError(f"{link_description}, and the links form a cycle.")
    if name is not None:
        if (linked_path := resolve_linked_file(name, get_file_path(group), _LINK_PREFIX_VARIABLE)) is None:
            files |= find_candidate_files(name, get_file_path(group), _LINK_PREFIX_VARIABLE)
            raise SlabcutError(f"{link_description}, which cannot be opened: the file is missing.")
        files.add(linked_path)
        group = open_file(linked_path)  # it stays open for as long as anything in it does
    try:
        return _resolve_path(group, path, files, depth)
    except TooManyFilesError:
        raise
    except SlabcutError as error:
        raise (
            error if "is a link to" in str(error) else SlabcutError(f"{link_description}, which cannot be opened.")
        ) from None


def find_dataset(group: h5py.Group, path: str, linked_files: set[Path] | None = None) -> h5py.Dataset:
    """Return the dataset at `path` in `group`. Raise SlabcutError if it is missing or not a dataset.

    `linked_files`, if given, receives each linked file on the way, or the candidates for a missing one.
    """
    member = find_object(group, path) if linked_files is None else _resolve_path(group, path, linked_files)
    if not isinstance(member, h5py.Dataset):
        raise SlabcutError(escape_text(f"{path} in {get_file_path(group).name} is not a dataset."))
    return member
