"""A series of files as one `FileTree`."""

import functools
import posixpath
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import escape_text, format_count, format_shape
from slabcut.engine.model.attributes import are_values_equal, extract_numbers
from slabcut.engine.model.metadata import (
    ENCODING_ATTRIBUTES,
    NO_DATA_ATTRIBUTES,
    VALID_RANGE_ATTRIBUTES,
    Attributes,
    Axis,
    Coordinates,
)
from slabcut.engine.model.references import BOUNDS_ATTRIBUTES
from slabcut.engine.model.time_units import TimeUnits, rebase_times
from slabcut.engine.model.validity import Validity
from slabcut.engine.runtime.blocks import grow_block_shape, iter_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.auxiliary import collect_auxiliary_sources
from slabcut.engine.sources.base import Source
from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.wholefile.conventions.cf import iter_references
from slabcut.engine.wholefile.series.arrays import (
    ArrayPart,
    JoinedSource,
    compute_decoded_dtype,
    get_decoded_fill_value,
)
from slabcut.engine.wholefile.series.members import SeriesMember, create_units_error, merge_attributes

SERIES_NAME_PREFIX = "a series of "

_MAX_OPEN_PARTS = 64
_MAX_OPEN_INDIRECT_PARTS = 3  # each keeps up to `config.max_open_parts` files open


class SeriesTree(FileTree):
    """The sorted `members` of a series as one file. An array that lacks the joined axis must be the same in all.

    An array that cannot be joined raises its error when it is opened, so a cut can exclude it.
    """

    def __init__(
        self,
        first_tree: FileTree,
        members: Sequence[SeriesMember],
        joined_axes: dict[str, int],
        open_part: Callable[[Path, TreeNode, bool], Source],
        *,
        may_decode: bool,
    ) -> None:
        """Join `members`, of which the first is open as `first_tree`, which this tree then owns.

        `joined_axes` has the joined axis of each array that has it. `open_part` opens an array of a member's file, with
        its conventions if the last argument is True. With `may_decode`, an array that is packed differently in the
        members gets physical values.
        """
        self._first_tree, self._members, self.joined_axes = first_tree, members, joined_axes
        self._open_part = functools.lru_cache(_MAX_OPEN_PARTS)(open_part)
        self._open_indirect_part = functools.lru_cache(_MAX_OPEN_INDIRECT_PARTS)(open_part)
        self._may_decode, self._lock, self._is_closed = may_decode, threading.RLock(), False
        self._sources: dict[str, Source] = {}
        self.name = (
            f"{SERIES_NAME_PREFIX}{format_count(len(members), 'file')}, from {members[0].name} to {members[-1].name}"
        )
        self.identity, self.main_path = first_tree.identity, first_tree.main_path
        self.is_main_named = first_tree.is_main_named
        self._bounds_owners = {
            bounds_path: path
            for path in first_tree.nodes
            for _, bounds_path in iter_references(first_tree, path, BOUNDS_ATTRIBUTES)
        }
        self.errors: dict[str, SlabcutError] = {}
        """By path, why an array cannot be joined."""
        self._attributes: dict[str, Attributes] = {}
        self._decoded_paths: set[str] = set()
        nodes = {path: node for member in reversed(members) for path, node in member.nodes.items()}
        paths = dict.fromkeys(path for member in members for path in member.nodes)
        self.nodes = {path: self._join_node(nodes[path]) for path in paths}

    @property
    def member_paths(self) -> tuple[Path, ...]:
        """The paths of the files, in the order in which they are joined."""
        return tuple(member.path for member in self._members)

    def _join_node(self, first_node: TreeNode) -> TreeNode:
        """Return the node of the series for `first_node`, and record the error if it is an array that is unjoinable."""
        node = replace(first_node, attribute_names=None, link=first_node.link if first_node.kind == "link" else None)
        if node.shape is None or node.dtype is None:
            return node
        axis = self.joined_axes.get(node.path)
        if node.is_dimension_only:
            return node if axis is None else replace(node, shape=(sum(map(self._get_extent, self._members)),))
        try:
            parts = self._list_parts(node)
            if axis is not None:
                shape = (*node.shape[:axis], sum(part.extent for part in parts), *node.shape[axis + 1 :])
                node = replace(node, shape=shape)
                if self._requires_decoding(node.path, parts):
                    self._decoded_paths.add(node.path)
                    node = replace(node, dtype=compute_decoded_dtype(parts))
        except SlabcutError as error:
            self.errors[node.path] = error
        return node

    def _get_extent(self, member: SeriesMember) -> int:
        """Return the length of the joined axis in `member`."""
        return (member.nodes[self.main_path].shape or ())[self.joined_axes[self.main_path]]

    def _list_parts(self, node: TreeNode) -> list[ArrayPart]:
        """Return the part of the array `node` in each member. Raise `SlabcutError` if one is absent or misshapen."""
        path, axis, parts = node.path, self.joined_axes.get(node.path), []
        for member in self._members:
            member_node, extent = member.nodes.get(path), self._get_extent(member)
            if member_node is None or member_node.shape is None or member_node.dtype is None:
                raise SlabcutError(f"{member.name} lacks {escape_text(path)}, which another file has. Exclude it.")
            expected_shape = tuple(extent if index == axis else size for index, size in enumerate(node.shape or ()))
            if (member_node.shape, member_node.dimensions) != (expected_shape, node.dimensions):
                actual, expected = (
                    " ".join([format_shape(shape), *map(posixpath.basename, dimensions)]).strip()
                    for shape, dimensions in (
                        (member_node.shape, member_node.dimensions),
                        (expected_shape, node.dimensions),
                    )
                )
                raise SlabcutError(
                    escape_text(f"{path} is {actual} in {member.name}; to be joined it must be {expected}.")
                )
            units = TimeUnits.from_attributes(member.attributes.get(self._bounds_owners.get(path, path), {}))
            open_source = functools.partial(self._open_member_array, member, path)
            parts.append(ArrayPart(extent, member_node.dtype, member.attributes[path], units, open_source))
        return parts

    def _requires_decoding(self, path: str, parts: list[ArrayPart]) -> bool:
        """Return whether stored values differ in meaning between the `parts` of `path`, or raise `SlabcutError`."""
        first, first_name = parts[0], self._members[0].name
        is_numeric = all(part.dtype.kind in "iuf" for part in parts)
        for part, member in zip(parts, self._members, strict=True):
            if rebase_times(np.zeros(0, "f8" if is_numeric else "S1"), part.units, first.units) is None:
                raise create_units_error(path, first_name, first.units, member.name, part.units)
        if any(part.units != first.units for part in parts):
            return True
        for part, member in zip(parts, self._members, strict=True):
            if part.has_same_encoding(first):
                continue
            if self._may_decode and is_numeric:
                return True
            problem = "is packed differently" if is_numeric else "has different types"
            advice = " Join them with --values physical." * is_numeric
            raise SlabcutError(f"{escape_text(path)} {problem} in {first_name} and {member.name}.{advice}")
        return False

    def _open_member_array(self, member: SeriesMember, path: str) -> Source:
        """Return the array `path` of `member`. Raise `SlabcutError` if the series is closed or the file has changed."""
        if self._is_closed:
            raise SlabcutError(f"{self.name} is closed. Read it before it is closed.")
        self.identity.check_unchanged([member.path])
        open_part = self._open_indirect_part if member.nodes[path].is_indirect else self._open_part
        return open_part(member.path, member.nodes[path], path in self._decoded_paths)

    def read_attributes(self, path: str) -> Attributes:
        """Return the attributes of `path` that hold for all members, with None for each of the others."""
        if path not in self._attributes:
            attribute_sets = [member.attributes[path] for member in self._members if path in member.attributes]
            attributes = merge_attributes(attribute_sets)
            if path in self._decoded_paths:
                attributes = self._describe_decoded_values(path, attributes)
            self._attributes[path] = attributes
        return self._attributes[path]

    def list_lost_attributes(self) -> list[tuple[str, str]]:
        """Return the path and name of each attribute that differs between the members, or holds a reference."""
        paths = (path for path, node in self.nodes.items() if node.kind != "link" and path not in self.errors)
        return [(path, name) for path in paths for name, value in self.read_attributes(path).items() if value is None]

    def _describe_decoded_values(self, path: str, attributes: Attributes) -> dict[str, Any]:
        """Return the merged `attributes` of the decoded array `path` without those that describe its stored values."""
        node, parts = self.nodes[path], self._list_parts(self._first_tree.nodes[path])
        decoded = {name: value for name, value in attributes.items() if name not in ENCODING_ATTRIBUTES}
        if node.dtype is not None and not attributes.keys().isdisjoint(NO_DATA_ATTRIBUTES):
            decoded["_FillValue"] = get_decoded_fill_value(node.dtype)
        if "actual_range" in decoded:
            ranges = (np.array(extract_numbers(part.attributes.get("actual_range")), "f8") for part in parts)
            limits = [
                rebase_times(values, part.units, parts[0].units) for values, part in zip(ranges, parts, strict=True)
            ]
            decoded |= merge_attributes([{"actual_range": values} for values in limits])
        return decoded

    def open_source(self, path: str) -> Source:
        """Return the array `path` of the series. Raise `SlabcutError` if the members' arrays cannot be joined."""
        with self._lock:
            if path in self.errors:
                raise self.errors[path]
            if path not in self._sources:
                parts = self._list_parts(self._first_tree.nodes[path])
                is_joined = path in self.joined_axes
                self._sources[path] = (
                    self._join_parts(path, parts) if is_joined else self._open_common_array(path, parts)
                )
            return self._sources[path]

    def require_common_coordinates(self) -> None:
        """Raise `SlabcutError` if the main array, or a coordinate that describes it, cannot be joined."""
        pending_paths, seen_paths = [self.main_path], set()
        while pending_paths:
            if (node := self.find_array(pending_paths.pop())) and not node.is_dimension_only and node not in seen_paths:
                seen_paths.add(node)
                self.open_source(node.path)
                pending_paths += filter(None, node.dimensions)
                pending_paths += (
                    path for _, path in iter_references(self, node.path, ("coordinates", *BOUNDS_ATTRIBUTES))
                )

    def _open_common_array(self, path: str, parts: list[ArrayPart]) -> Source:
        """Return the array `path` of the first member. Raise `SlabcutError` unless all `parts` equal it."""
        source = self._first_tree.open_source(path)
        for part, member in zip(parts[1:], self._members[1:], strict=True):
            is_comparable = part.has_same_encoding(parts[0]) and part.units == parts[0].units
            is_known_equal = path in member.common_values and path in self._members[0].common_values
            if not (is_comparable and (is_known_equal or _has_same_values(source, part.open_source()))):
                raise SlabcutError(
                    f"{escape_text(path)} differs between {self._members[0].name} and {member.name}, and lacks the "
                    "joined axis. Files can be joined only if such coordinates and variables agree."
                )
        return source

    def _join_parts(self, path: str, parts: list[ArrayPart]) -> JoinedSource:
        """Return the source that joins the `parts` of the array `path`."""
        first, node, axis = self._first_tree.open_source(path).metadata, self.nodes[path], self.joined_axes[path]
        assert node.shape is not None
        assert node.dtype is not None
        axes = [*first.axes, *[Axis()] * (len(node.shape) - len(first.axes))]
        if axes[axis].coordinates:
            axes[axis] = replace(axes[axis], coordinates=functools.partial(self._open_coordinates, axes[axis]))
        is_mask_shared = first.mask is not None and first.mask.shape[axis] == 1
        metadata = replace(
            first,
            name=f"{self.name}::{escape_text(path)}",
            shape=node.shape,
            dtype=node.dtype,
            axes=tuple(axes),
            mask=first.mask if is_mask_shared else None,
            validate_before_read=lambda _: None,
            validate_after_read=lambda _: None,
            read_attributes=functools.partial(self.read_attributes, path),
            read_global_attributes=functools.partial(self.read_attributes, "/"),
        )
        if is_decoded := path in self._decoded_paths:
            fill_value = get_decoded_fill_value(node.dtype)
            validity = Validity((fill_value,) * (node.dtype.kind != "f"), follows_cf=True)
            metadata = replace(metadata, no_data=fill_value, scaling=None, validity=validity, physical_error="")
        source = JoinedSource(self, metadata, parts, axis, is_decoded=is_decoded)
        collect = functools.partial(collect_auxiliary_sources, metadata, path, source.open_related_dataset)
        source.metadata = replace(metadata, read_auxiliary_variables=functools.cache(collect))
        return source

    def _open_coordinates(self, first_axis: Axis) -> Coordinates:
        """Return the coordinates of the joined axis, which is `first_axis` in the first member, in that one's units."""
        assert first_axis.coordinates
        units, attributes = self._members[0].units, dict(first_axis.coordinates().attributes)
        blocks = [
            rebase_times(member.coordinates, member.units, units)
            for member in self._members
            if member.coordinates is not None
        ]
        values = np.concatenate([block for block in blocks if block is not None])
        if "actual_range" in attributes and not values.dtype.hasobject:
            attributes["actual_range"] = np.array([values.min(), values.max()])
        attributes = {name: value for name, value in attributes.items() if name not in VALID_RANGE_ATTRIBUTES}
        return Coordinates(values.dtype, values.__getitem__, attributes)

    def get_files(self) -> set[Path]:
        """Return the files of all members, and those that they refer to."""
        return set().union(*(member.files for member in self._members))

    def close(self) -> None:
        """Close the first member, and release the arrays of the others."""
        self._is_closed = True
        self._open_part.cache_clear()
        self._open_indirect_part.cache_clear()
        self._first_tree.close()


def _has_same_values(first: Source, second: Source) -> bool:
    """Return whether the sources `first` and `second`, which have the same shape, have equal values."""
    shape, itemsize = first.metadata.shape, first.metadata.dtype.itemsize
    block_shape = grow_block_shape(first.metadata.chunks or (1,) * len(shape), shape, itemsize, config.block_bytes)
    expressions = [ArrayExpression.from_source(source) for source in (first, second)]
    return all(
        are_values_equal(*(reader.read(expression.crop(slices), ExecutionContext("cpu")) for expression in expressions))
        for slices in iter_blocks(shape, block_shape)
    )
