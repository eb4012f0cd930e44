"""A Zarr store of version 2 or 3 as an `ArrayFile`, with xarray's and OME's conventions.

Consolidated metadata is ignored, since it may be outdated.
"""

import base64
import contextlib
import os
import posixpath
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.array_file import ArrayFile, FileArray
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.image_calibration import (
    AXES_ATTRIBUTE,
    apply_image_axes,
    apply_recorded_axes,
    estimate_level_factors,
)
from slabcut.engine.formats.named_dimensions import (
    apply_attributes,
    describe_variable,
    restore_json_attributes,
    to_portable_attributes,
)
from slabcut.engine.formats.zarr import ngff
from slabcut.engine.formats.zarr.array import ZarrArray
from slabcut.engine.formats.zarr.directory import StoreDirectory, is_valid_key
from slabcut.engine.formats.zarr.encoding import ArrayEncoding
from slabcut.engine.formats.zarr.nodes import is_node
from slabcut.engine.formatting import escape_text, truncate_text
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.model.nodes import NodeInfo
from slabcut.engine.model.validity import add_implicit_gaps
from slabcut.engine.sources.base import ResolutionLevel

_DIMENSIONS_ATTRIBUTE = "_ARRAY_DIMENSIONS"
_OME_CONVENTION = "OME-Zarr"
_MAX_PATH_DEPTH = 64


class _Node(NamedTuple):
    """The parsed metadata of a group or an array."""

    files: list[Path]
    """The metadata files, starting with the one that declares the node."""
    attributes: dict[str, Any]
    encoding: ArrayEncoding | None
    """None for a group."""
    is_version_2: bool


class ZarrFile(ArrayFile):
    """A Zarr store in a directory. Each node's metadata is read once, on first use."""

    def __init__(self, access_policy: AccessPolicy) -> None:
        """Read the metadata of the root node. Raise `SlabcutError` if it is damaged or unsupported."""
        super().__init__(access_policy)
        self._directory = StoreDirectory(access_policy)
        self._nodes: dict[str, _Node | None] = {}
        self.require_entry("/")

    def _find_node(self, path: str) -> _Node | None:
        """Return the node at `path`, or None if there is none. Raise `SlabcutError` if its metadata is invalid."""
        if path not in self._nodes:
            is_valid = path == "/" or (is_valid_key(path[1:]) and path.count("/") <= _MAX_PATH_DEPTH)
            is_present = is_valid and is_node(self._directory.get_path(path[1:]))
            self._nodes[path] = self._read_node(path) if is_present else None
        return self._nodes[path]

    def _read_node(self, path: str) -> _Node | None:
        """Read the metadata files in the directory of `path`."""
        read_document, prefix = self._directory.read_document, f"{path}/".lstrip("/")
        for name in ("zarr.json", ".zarray", ".zgroup"):
            if (document := read_document(prefix + name)) is not None:
                break
        else:
            return None
        files, is_version_2 = [self.file_path / prefix / name], name != "zarr.json"
        attributes = read_document(f"{prefix}.zattrs") if is_version_2 else document.get("attributes")
        files += [self.file_path / prefix / ".zattrs"] * is_version_2
        try:
            if (version := document.get("zarr_format")) != 3 - is_version_2:
                raise ValueError(f"its {name} has the format version {version!r}")
            is_group = name == ".zgroup" if is_version_2 else document["node_type"] == "group"
            return _Node(files, dict(attributes or {}), None if is_group else ArrayEncoding(document), is_version_2)
        except Exception as error:  # zarr and each codec raise their own exception types
            reason = f"its metadata has no {error}" if isinstance(error, KeyError) else str(error)
            reason = truncate_text(reason.rstrip("."), 300)
            raise SlabcutError(f"{self.format_name(path)} is damaged or unsupported: {reason}.") from None

    def _get_node(self, path: str) -> _Node:
        """Return the node at `path`. Raise `SlabcutError` if it is missing or invalid."""
        self.require_entry(path)
        node = self._find_node(path)
        assert node is not None
        return node

    def find_entry(self, path: str) -> NodeInfo | None:
        if not (node := self._find_node(path)):
            return None
        encoding = node.encoding
        return NodeInfo(path, "dataset", encoding.shape, encoding.dtype) if encoding else NodeInfo(path, "group")

    def list_member_names(self, path: str) -> list[str]:
        if self._get_node(path).encoding:
            return []
        try:
            with os.scandir(self._directory.get_path(path[1:])) as entries:
                return [entry.name for entry in entries if is_node(entry.path)]
        except OSError as error:
            raise SlabcutError(f"{self.format_name(path)} cannot be listed: {escape_text(str(error))}.") from None

    def read_json_attributes(self, path: str) -> dict[str, Any]:
        """Return the attributes of the node `path` as they are stored."""
        return self._get_node(path).attributes

    def read_attributes(self, path: str) -> Attributes:
        """Return the attributes of `path`, with the `_FillValue` that xarray encodes or keeps as the fill value."""
        node = self._get_node(path)
        attributes = {name: value for name, value in node.attributes.items() if name != _DIMENSIONS_ATTRIBUTE}
        if not (encoding := node.encoding) or encoding.dtype.kind not in "iuf":
            return to_portable_attributes(attributes)
        if isinstance(fill_value := attributes.get("_FillValue"), str):
            with contextlib.suppress(ValueError, struct.error):
                (attributes["_FillValue"],) = struct.unpack("<d", base64.standard_b64decode(fill_value))
        elif node.is_version_2 and _DIMENSIONS_ATTRIBUTE in node.attributes and encoding.has_fill_value:  # noqa: SIM102
            if not self.find_image(path):
                attributes.setdefault("_FillValue", encoding.fill_value[()])
        return restore_json_attributes(attributes, encoding.dtype)

    def read_global_attributes(self) -> Attributes:
        """Return the attributes of the root group, or none if the root is an array or describes OME images."""
        is_plain_group = self.is_group("/") and not ngff.has_ome_metadata(self.read_json_attributes("/"))
        return self.read_attributes("/") if is_plain_group else {}

    def get_group_files(self) -> set[Path]:
        return {path for node in list(self._nodes.values()) if node for path in node.files}

    def get_dimension_names(self, path: str) -> tuple[str, ...]:
        node = self._get_node(path)
        names = node.encoding and (node.encoding.dimension_names or node.attributes.get(_DIMENSIONS_ATTRIBUTE))
        if not names and (image := self.find_image(path)):
            names = [axis.name for axis in image[1][0].axes]
        if not (node.encoding and isinstance(names, list | tuple) and len(names) == len(node.encoding.shape)):
            return ()
        return tuple(name if isinstance(name, str) else "" for name in names)

    def create_array(self, path: str) -> ZarrArray:
        node = self._get_node(path)
        assert node.encoding is not None
        array = ZarrArray(self, path, self._directory, node.encoding, node.files[0])
        array.metadata_files.update(node.files)
        return array

    def describe_array(self, array: FileArray) -> None:
        assert isinstance(array, ZarrArray)
        metadata, fill_value = array.metadata, array.encoding.fill_value[()]
        # As in HDF5, zero is only a default.
        declared_fill = fill_value if metadata.dtype.kind in "iuf" and fill_value else None
        array.metadata = replace(metadata, no_data=declared_fill)
        if image := self.find_image(array.path):
            self._describe_level(array, *image)
        else:
            describe_variable(array)
        validity = add_implicit_gaps(array.metadata.validity, metadata.dtype, len(metadata.shape), declared_fill)
        array.metadata = replace(array.metadata, validity=validity)

    def find_image(self, path: str) -> tuple[str, list[ngff.Level]] | None:
        """Return the OME image group that lists the array `path`, and its levels from that one on, or None."""
        group_path = path
        while group_path != "/":
            group_path = posixpath.dirname(group_path)
            with contextlib.suppress(SlabcutError):
                for levels in ngff.parse_images(self.read_json_attributes(group_path)):
                    paths = [posixpath.join(group_path, level.path) for level in levels]
                    if path in paths:
                        return group_path, levels[paths.index(path) :]
        return None

    def _describe_level(self, array: ZarrArray, group_path: str, levels: list[ngff.Level]) -> None:
        """Add the axes of the first of `levels`, of the image `group_path`, to the metadata of its `array`."""
        apply_attributes(array)
        array.metadata_files.update(self._get_node(group_path).files)
        if len(levels[0].axes) == len(shape := array.metadata.shape):
            axes = list(map(ngff.drop_placeholder_grid, levels[0].axes))
            recorded_entries = self.read_json_attributes(array.path).get(AXES_ATTRIBUTE)
            axes = apply_recorded_axes(axes, shape, recorded_entries, stores_grids=True)
            array.metadata = apply_image_axes(array.metadata, axes)
            array.convention = _OME_CONVENTION
        array.find_levels = partial(self._find_coarser_levels, group_path, levels)

    def _find_coarser_levels(self, group_path: str, levels: list[ngff.Level]) -> tuple[ResolutionLevel, ...]:
        """Return those `levels` of the image `group_path` that follow the first and can be read, relative to it."""
        base_entry, *entries = (self.read_entry(posixpath.join(group_path, level.path)) for level in levels)
        base_shape, coarser_levels = base_entry.shape or (), list[ResolutionLevel]()
        for level, entry in zip(levels[1:], entries, strict=True):
            if entry.shape is None or len(entry.shape) != len(base_shape) or entry.dtype != base_entry.dtype:
                continue
            factors = estimate_level_factors([base_shape, *(coarser.shape for coarser in coarser_levels), entry.shape])
            offsets = tuple((factor - 1) / 2 for factor in factors)
            pairs = list(zip(levels[0].axes, level.axes, strict=False))
            if len(pairs) == len(base_shape) and all(base.spacing and axis.spacing for base, axis in pairs):
                factors = tuple((axis.spacing or 1) / (base.spacing or 1) for base, axis in pairs)
                offsets = tuple((axis.origin - base.origin) / (base.spacing or 1) for base, axis in pairs)
            coarser_levels.append(ResolutionLevel(entry.path, entry.shape, factors, offsets))
        return tuple(coarser_levels)

    def find_declared_main_paths(self, path: str) -> tuple[str, list[str]]:
        paths = list(self._iter_image_paths(path, set()))
        return _OME_CONVENTION * bool(paths), paths

    def _iter_image_paths(self, path: str, visited_paths: set[str]) -> Iterator[str]:
        """Yield the finest level of each OME image at or below the group `path`, unless it is in `visited_paths`."""
        if path in visited_paths or self.read_entry(path).kind != "group":
            return
        visited_paths.add(path)
        attributes = self.read_json_attributes(path)
        if images := ngff.parse_images(attributes):
            yield self._join_declared_path(path, images[0][0].path)
        elif "bioformats2raw.layout" in (ome := ngff.get_ome_attributes(attributes)) and "plate" not in ome:
            for member_path in self.list_member_paths(path):
                yield from self._iter_image_paths(member_path, visited_paths)
        else:
            for name in ngff.list_child_paths(attributes):
                yield from self._iter_image_paths(self._join_declared_path(path, name), visited_paths)

    def _join_declared_path(self, group_path: str, name: str) -> str:
        """Return the path of `name` in the metadata of `group_path`. Raise `SlabcutError` unless it is below it."""
        if not is_valid_key(name):
            raise SlabcutError(
                f"The OME metadata of {self.format_name(group_path)} names the path {truncate_text(repr(name))}, "
                "which is not inside that group."
            )
        return posixpath.join(group_path, name)
