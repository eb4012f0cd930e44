"""Recognizes the directories of Zarr groups and arrays, without importing zarr."""

import json
import os
from pathlib import Path

METADATA_FILE_NAMES = ("zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata")
NODE_FILE_NAMES = METADATA_FILE_NAMES[:3]


def is_node(directory: str | Path) -> bool:
    """Return True if `directory` has the metadata file of a group or an array in Zarr version 2 or 3."""
    return os.path.isdir(directory) and any(os.path.lexists(os.path.join(directory, name)) for name in NODE_FILE_NAMES)


def is_array_node(directory: Path) -> bool:
    """Return True if `directory` is an array in Zarr version 2 or 3."""
    if not os.path.isfile(document_path := directory / "zarr.json"):
        return os.path.isfile(directory / ".zarray")
    try:
        return bool(json.loads(document_path.read_bytes())["node_type"] == "array")
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        return False


def find_enclosing_nodes(path: Path) -> list[Path]:
    """Return the real paths of the Zarr groups and arrays that contain `path`, innermost first."""
    return list(filter(is_node, Path(os.path.realpath(path)).parents))
