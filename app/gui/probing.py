"""Reads metadata in a worker process, since a hang or crash in libhdf5 would take down the GUI.

A read that the GUI process must do itself is probed: the worker does the same read first.
This module needs no Qt, so that the first worker can be forked before Qt is loaded.
"""

import atexit
import contextlib
import threading
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path

import h5py

from slabcut.engine.api import open_dataset
from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.formats.catalog import Catalog
from slabcut.engine.formats.dispatch import open_catalog
from slabcut.engine.formats.file_kind import detect_file_kind
from slabcut.engine.formats.hdf5.catalog.file_catalog import Hdf5Catalog
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.files import get_file_path
from slabcut.engine.formats.hdf5.libhdf5 import Libhdf5Reader
from slabcut.engine.formats.hdf5.paths import encode_path
from slabcut.engine.formats.path_patterns import format_as_single_stack
from slabcut.engine.formats.summaries import add_stack_details
from slabcut.engine.formatting import decode_text, escape_text
from slabcut.engine.model.nodes import NodeInfo
from slabcut.engine.operators.image_decoding import detect_stored_format
from slabcut.engine.runtime.process_pool import Result, WorkerError, WorkerPool

worker_pool = WorkerPool()
atexit.register(worker_pool.close)

_lock = threading.Lock()
"""Short probes run one at a time, since starting a second worker takes far longer than waiting."""
_failures: dict[Hashable, str] = {}
"""The error message of each failed probe, so that an unchanged file does not cause the same timeout again."""
_searchable_files: set[Hashable] = set()


def read_in_worker(file: Path, path: str, read: Callable[..., Result], *arguments: object) -> Result:
    """Return `read(handle, path, *arguments)`, called in a worker process with `handle` open on `file`.

    Raise `WorkerError` if the worker hangs or crashes.
    """
    with _lock:
        return _call_worker(file, path, read, *arguments)


def probe(file: Path, path: str, read: Callable[..., object], *arguments: object) -> None:
    """Run `read(handle, path, *arguments)` on `file` in a worker process, only to detect a hang or crash.

    Raise `WorkerError` for either, or `CancelledError`. Any other `SlabcutError` is ignored, since the caller repeats
    the read and reports it.
    """
    try:
        read_in_worker(file, path, read, *arguments)
    except (WorkerError, CancelledError):
        raise
    except SlabcutError:
        pass


def _call_worker(file: Path, path: str, read: Callable[..., Result], *arguments: object) -> Result:
    """Return `read(handle, path, *arguments)`, called on `file` in a worker process, without taking `_lock`.

    Raise `WorkerError` for a hang or crash, which is remembered and raised again until `file` changes.
    """
    key = file, _get_file_state(file), path, read
    if key not in _failures:
        try:
            return worker_pool.call_function(partial(_read_file, file, path, read, arguments))
        except WorkerError as error:
            name = file.name if path == "/" else f"{file.name}::{path}"
            _failures[key] = f"{escape_text(name)}: {error}"
    raise WorkerError(_failures[key])


def _get_file_state(file: Path) -> Hashable:
    """Return the inode, size and modification time of `file`, or None if they cannot be read."""
    with contextlib.suppress(OSError, ValueError):  # opening the file reports the error
        status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _read_file(file: Path, path: str, read: Callable[..., Result], arguments: tuple[object, ...]) -> Result:
    """Open `file` and return `read(handle, path, *arguments)`. This runs in the worker process."""
    with open_catalog(file) as handle:
        return read(handle, path, *arguments)


def find_display_path(file: Path, path: str) -> str:
    """Return the path of what to display when `path` in `file` is opened. Raise if the file has no such path."""
    try:
        return read_in_worker(file, path, _find_main_path)
    except WorkerError:  # the tree is still useful, provided that the file opens
        read_in_worker(file, path, _require_object)
        return path


def _find_main_path(handle: Catalog, path: str) -> str:
    """Return the stack path if `path` is a pattern or list, and otherwise the default dataset at or under `path`.

    Raise `SlabcutError` if nothing matches `path`.
    """
    if handle.is_pattern_or_list(path):
        handle.find_matching_paths(path)
        return format_as_single_stack(path)
    _require_object(handle, path)
    return handle.find_default_entry(path).path


def _require_object(handle: Catalog, path: str) -> None:
    """Raise `SlabcutError` if `handle` has no object at `path`."""
    handle.is_group(path)


def read_node(handle: Catalog, path: str, options: dict[str, bool]) -> None:
    """Read all the metadata that loading `path` reads, as a probe. `options` are passed to `open_dataset`."""
    entry = NodeInfo(path, "dataset", is_stack=True) if handle.is_pattern_or_list(path) else handle.read_entry(path)
    details = handle.read_details(entry)
    if entry.kind != "dataset" and not entry.is_stack:
        return
    detect_file_kind(handle, path)
    with open_dataset(handle.file_path, path, device="cpu", **options) as view:  # type: ignore[arg-type]
        if entry.is_stack:
            add_stack_details(details, view.expression.source)
        detect_stored_format(view.expression)
        for coordinate_index in view.expression.source.metadata.create_coordinate_indexes():
            with contextlib.suppress(SlabcutError):
                if coordinate_index.axis.coordinates and coordinate_index.is_text:
                    coordinate_index.coordinates.read(slice(0, coordinate_index.extent, 1))


def read_attributes(handle: Catalog, path: str, options: dict[str, bool]) -> None:
    """Read the attributes that an export of `path` copies, as a probe. For a stack, read those of every part."""
    with open_dataset(handle.file_path, path, device="cpu", **options) as view:  # type: ignore[arg-type]
        view.expression.source.metadata.read_attributes()
        view.expression.source.metadata.read_auxiliary_variables()
        view.expression.source.metadata.read_global_attributes()


def read_tree(handle: Catalog, path: str, options: dict[str, bool]) -> None:
    """List the whole file of `handle` and read all its attributes, as a probe. `path` and `options` open it."""
    from slabcut.engine.file_api import open_file

    with open_file(handle.file_path, path, device="cpu", **options) as file:  # type: ignore[arg-type]
        for node in file.tree.nodes.values():
            if node.kind != "link":
                with contextlib.suppress(SlabcutError):
                    file.tree.read_attributes(node.path)


def list_member_paths(file: Path, path: str) -> list[str]:
    """Return the paths of the members of the group `path` in `file`, in natural sort order."""
    return read_in_worker(file, path, _read_member_paths)


def _read_member_paths(handle: Catalog, path: str) -> list[str]:
    """Return the paths of the members of the group `path` in `handle`."""
    return handle.list_member_paths(path)


def read_header_entry(handle: Catalog, path: str) -> NodeInfo:
    """Return the entry at `path` in `handle`, without reading attribute values."""
    return handle.read_header_entry(path)


def list_entries(file: Path, paths: list[str]) -> list[NodeInfo]:
    """Return the entries at `paths` in `file`. One on which libhdf5 hangs or crashes has the kind "broken"."""
    try:
        return read_in_worker(file, paths[0], _read_entries, paths) if paths else []
    except WorkerError:
        return [_get_header_entry(file, path) for path in paths]


def _read_entries(handle: Catalog, _first_path: str, paths: list[str]) -> list[NodeInfo]:
    """Return the entries at `paths`. `_first_path` is unused here; `read_in_worker` names it in errors."""
    return [handle.read_entry(path) for path in paths]


def _get_header_entry(file: Path, path: str) -> NodeInfo:
    """Return the entry at `path` in `file` without reading attribute values, or a broken entry if that fails too."""
    try:
        return read_in_worker(file, path, read_header_entry)
    except WorkerError as error:
        return NodeInfo(path, "broken", note=str(error))


def probe_search(file: Path) -> None:
    """Probe the traversal of all paths in `file`, once for each version of it, without blocking other probes.

    Raise `WorkerError` if the traversal hangs or crashes the worker process.
    """
    if (key := (file, _get_file_state(file))) not in _searchable_files and file.exists():
        _call_worker(file, "/", _read_all_paths)
        _searchable_files.add(key)


def _read_all_paths(handle: Catalog, _path: str) -> None:
    """Traverse every path in `handle` and discard the results, as a probe for a hang or crash."""
    for _ in handle.iter_paths():
        pass


def enable_value_probes(is_enabled: bool) -> None:
    """Set whether each read of variable-length values is first tried in a worker process, to detect a hang."""
    Libhdf5Reader.probe_values = _probe_values if is_enabled else None


def _probe_values(dataset: h5py.Dataset, index: tuple[slice, ...]) -> None:
    """Probe the read of `dataset[index]`. Raise `WorkerError` if it hangs or crashes."""
    with contextlib.suppress(*H5_ERRORS):  # the dataset was closed, which the caller's read reports
        probe(get_file_path(dataset), decode_text(dataset.name), _read_values, index)


def _read_values(handle: Hdf5Catalog, path: str, index: tuple[slice, ...]) -> None:
    """Read `index` of the dataset at `path` and discard the values, as a probe for a hang or crash."""
    handle.file[encode_path(path)][index]
