"""Recognizes the format of a source by its content, and opens it. A format's library is imported only for its files."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.hdf5.files import open_file
from slabcut.engine.formats.zarr.nodes import METADATA_FILE_NAMES, find_enclosing_nodes, is_array_node, is_node
from slabcut.engine.formatting import escape_text
from slabcut.engine.sources.identity import SourceIdentity

if TYPE_CHECKING:
    from slabcut.engine.formats.array_file import ArrayFile
    from slabcut.engine.formats.catalog import Catalog

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NETCDF3_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_NPY_SIGNATURE = b"\x93NUMPY"


def is_source_path(path: str | Path) -> bool:
    """Return True if `path` is a regular file, or the directory of a Zarr group or array."""
    return os.path.isfile(path) or is_node(path)


def split_source(text: str) -> tuple[Path, str | None]:
    """Split `text`, which is `FILE` or `FILE::/path`, into the file and the dataset path. Either may contain "::".

    A Zarr metadata file stands for its directory. The directory of a Zarr array in a group is split into the outermost
    group and the array's path, since groups hold its axes and coordinates.
    """
    ends = [len(text), *(index for index in range(len(text)) if text.startswith("::", index))]
    # Spaces and quotes around a pasted name are ignored, unless the file name contains them.
    candidates = [
        (os.path.expanduser(text[:end].strip(strip_characters)), end)
        for strip_characters in ("", " \t\r\n\"'")
        for end in ends
    ]
    is_file = False
    for name, end in candidates:  # noqa: B007
        if (is_file := os.path.isfile(name)) or is_node(name):
            break
    else:
        name, end = candidates[len(ends) - 1]
    path, dataset_path = Path(name), text[end + 2 :]
    dataset_path = dataset_path.lstrip() if dataset_path.lstrip()[:1] in "/" else dataset_path
    if is_file and path.name in METADATA_FILE_NAMES:
        path, is_file = path.parent, False
    if not (is_file or dataset_path.strip("/")) and is_array_node(path):
        array_path = root = Path(os.path.abspath(path))
        while root.parent != root and is_node(root.parent):
            root = root.parent
        if root != array_path:
            return root, f"/{array_path.relative_to(root).as_posix()}"
    return path, dataset_path or None


def open_any_file(path: Path, access_policy: AccessPolicy) -> "h5py.File | ArrayFile":
    """Open the file or store `path`, which is `access_policy.root_file`. Raise `SlabcutError` if no format fits."""
    try:
        return open_file(path)  # first, so that HDF5 files pay nothing for the other formats
    except SlabcutError:
        if (file_class := _find_array_file_class(path)) is None:
            raise
    return file_class(access_policy)


def open_catalog(path: Path) -> "Catalog":
    """Open the file or store `path` to list its objects. Raise `SlabcutError` if it cannot be opened."""
    from slabcut.engine.formats.hdf5.catalog.file_catalog import Hdf5Catalog

    # A catalog only displays metadata, so it describes what is present, and follows the links in a Zarr store.
    access_policy = AccessPolicy(Path(os.path.abspath(path)), SourceIdentity(), True, os.path.isdir(path))
    file = open_any_file(path, access_policy)
    return Hdf5Catalog(file) if isinstance(file, h5py.File) else file


def _find_array_file_class(path: Path) -> "Callable[[AccessPolicy], ArrayFile] | None":
    """Return the class that reads `path`, or None if it is in none of the formats other than HDF5."""
    if is_node(path):
        from slabcut.engine.formats.zarr.file import ZarrFile

        return ZarrFile
    signature = b""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            signature = file.read(len(_NPY_SIGNATURE))
    if signature.startswith(_TIFF_SIGNATURES):
        from slabcut.engine.formats.tiff.file import TiffFile

        return TiffFile
    if signature.startswith(_NETCDF3_SIGNATURES):
        from slabcut.engine.formats.netcdf3.file import Netcdf3File

        return Netcdf3File
    if signature == _NPY_SIGNATURE:
        from slabcut.engine.formats.npy_file import NpyFile

        return NpyFile
    return None


def read_exported_source_name(path: Path, dataset_path: str) -> str:
    """Return the `slabcut_source` attribute of `dataset_path`, or of its main array, in the non-HDF5 file `path`.

    Return "" if there is none, or the file cannot be read.
    """
    if file_class := _find_array_file_class(path):
        access_policy = AccessPolicy(Path(os.path.abspath(path)), SourceIdentity())
        with contextlib.suppress(SlabcutError), file_class(access_policy) as file:
            name = file.read_attributes(dataset_path).get("slabcut_source")
            return str(
                name or file.read_attributes(file.find_default_entry(dataset_path).path).get("slabcut_source", "")
            )
    return ""


def require_outside_source_stores(output_path: Path, get_source_files: Callable[[], Iterable[Path]]) -> None:
    """Raise `SlabcutError` if `output_path` is inside a Zarr store that holds one of the source's files.

    `get_source_files` is called only if `output_path` is inside a store, since it may open every part of a stack.
    """
    if not (stores := find_enclosing_nodes(output_path)):
        return
    for source_path in get_source_files():
        if Path(os.path.realpath(source_path)).is_relative_to(stores[-1]):
            raise SlabcutError(
                f"{escape_text(str(output_path))} is inside {escape_text(stores[-1].name)}, which is a source of this "
                "data, and a source is never changed. Choose another directory."
            )
