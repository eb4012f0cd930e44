"""Inspects an existing OME-Zarr output: whether an export wrote all of it, and whether it is complete."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from slabcut.engine.formats.base import create_unrelated_data_error
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.zarr.container import OME_DIGEST_ATTRIBUTE, ZarrOutput, iter_foreign_names
from slabcut.engine.formats.zarr.nodes import METADATA_FILE_NAMES, is_array_node, is_node
from slabcut.engine.storage.atomic import iter_files

CHUNK_COUNT_ATTRIBUTE = "slabcut_chunk_file_count"
"""The number of chunk files in the store. A chunk without a file reads as the fill value, so only this shows a loss."""
OME_KEYS = frozenset(("ome", "multiscales", "omero", "labels", "image-label"))


def add_ome_digest(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return a group's `attributes` with a digest of their OME metadata, which reveals a later edit of it."""
    text = json.dumps({key: attributes[key] for key in OME_KEYS & attributes.keys()}, sort_keys=True)
    return attributes | {OME_DIGEST_ATTRIBUTE: hashlib.sha256(text.encode()).hexdigest()}


def _has_edited_metadata(attributes: dict[str, Any]) -> bool:
    """Return whether a group's `attributes` have a digest that their OME metadata does not match."""
    digest = attributes.get(OME_DIGEST_ATTRIBUTE)
    return digest is not None and add_ome_digest(attributes)[OME_DIGEST_ATTRIBUTE] != digest


def read_node_attributes(directory: Path) -> dict[str, Any]:
    """Return the attributes of the node `directory` in Zarr version 2 or 3. A damaged node may raise any exception."""
    if (directory / "zarr.json").exists():
        return dict(json.loads((directory / "zarr.json").read_bytes()).get("attributes") or {})
    return dict(json.loads((directory / ".zattrs").read_bytes()))


def count_chunk_files(store_path: Path) -> int:
    """Return the number of files in `store_path` that are neither metadata nor empty."""
    return sum(path.name not in METADATA_FILE_NAMES and path.stat().st_size > 0 for path in iter_files(store_path))


def require_replaceable(target: OutputSpec, overwrite: bool) -> None:
    """Raise `SlabcutError` if the existing store `target` has more than an export, or than one plain image."""
    try:
        if is_node(target.path) and _has_edited_metadata(attributes := read_node_attributes(target.path)):
            description = "the root attribute 'ome'" if "ome" in attributes else "its OME metadata"
            raise create_unrelated_data_error(target, f"an edit of {description}")
        is_exported = _is_exported_node(target.path)
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        is_exported = False
    if not is_exported:
        ZarrOutput(target, "0", overwrite).check_existing_output()


def _is_exported_node(directory: Path) -> bool:
    """Return whether `directory` is an array that an export wrote, or an unedited OME group with only such nodes."""
    if not is_node(directory):
        return False
    attributes = read_node_attributes(directory)
    if is_array_node(directory):
        return "slabcut_source" in attributes and not any(iter_foreign_names(directory))
    members = [directory / name for name in os.listdir(directory) if name not in METADATA_FILE_NAMES]
    has_known_attributes = all(key in OME_KEYS or key.startswith("slabcut_") for key in attributes)
    return (
        bool(members)
        and has_known_attributes
        and OME_DIGEST_ATTRIBUTE in attributes
        and not _has_edited_metadata(attributes)
        and all(not path.is_symlink() and _is_exported_node(path) for path in members)
    )
