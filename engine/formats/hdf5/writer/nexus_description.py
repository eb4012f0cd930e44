"""What describes one dataset of a NeXus file: uncertainties, more coordinates, instrument, sample, monitors."""

import posixpath
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from slabcut.engine.config import config
from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.files import open_file
from slabcut.engine.formats.hdf5.paths import encode_path
from slabcut.engine.formats.hdf5.source import Hdf5Source
from slabcut.engine.formats.hdf5.stacks.reading import read_stack_part
from slabcut.engine.formats.hdf5.tree import Hdf5Tree
from slabcut.engine.formats.hdf5.writer.dataset_encoder import has_references
from slabcut.engine.formats.hdf5.writer.object_copier import write_attribute
from slabcut.engine.formats.plan_metadata import update_array_attributes
from slabcut.engine.formatting import decode_text
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.runtime.blocks import grow_block_shape, iter_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import DerivedSource
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.wholefile.conventions.nxdata import get_class, iter_data_groups
from slabcut.engine.wholefile.plan import FilePlan
from slabcut.engine.wholefile.planner import create_plan

_DESCRIBING_CLASSES = ("NXinstrument", "NXsample", "NXmonitor")
_MAX_DESCRIBING_RANK = 2  # more axes mean the frames of another detector
_PATH_NAMES = ("depends_on", "target")


def open_nexus_tree(expression: ArrayExpression) -> FileTree | None:
    """Return the file of `expression` with its dataset as the main one, or None unless that is in an NXentry."""
    source = expression.source
    while isinstance(source, DerivedSource):
        source = source.parent_source
    if not isinstance(source, Hdf5Source) or not source.libhdf5.access_policy.root_file.is_file():
        return None
    path, access = source.identity.label, source.libhdf5.access_policy._replace(identity=SourceIdentity())
    file = open_file(access.root_file)
    try:
        entry = Node(file, "/").open_member(_get_entry_path(path))
        if entry and entry.get_string("NX_class") == "NXentry":
            return Hdf5Tree(file, path, access, read_stack_part)
    except BaseException:
        file.close()
        raise
    file.close()
    return None


def _get_entry_path(path: str) -> str:
    """Return the path of the root's member that contains `path`."""
    return "/".join(path.split("/")[:2])


def _is_readable(plan: FilePlan, path: str) -> bool:
    """Return False if the array `path` of `plan` cannot be opened, or lacks one of its files."""
    try:
        reader.validate_data_available(plan.get_expression(path))
    except SlabcutError:
        return False
    return True


class NexusDescription:
    """The objects that describe the main dataset of `tree`, cut as that is. `close` closes `tree`."""

    def __init__(self, tree: FileTree, recipe: Recipe, expression: ArrayExpression, context: ExecutionContext) -> None:
        """Plan `recipe`, whose result is `expression`, in `context`. Nothing is kept if others cannot follow it."""
        self._tree, self._context, self._entry_path = tree, context, _get_entry_path(tree.main_path)
        self._plan = self._create_plan(recipe, expression)
        self._data_fields = dict(self._iter_data_fields())
        self._nodes: list[TreeNode] = []
        self.dropped_paths = [name for name, node in self._data_fields.items() if not self._is_kept(node)]
        """The describing objects that `write` leaves out. A field of the NXdata group appears by its name."""
        pending = [node for node in reversed(tree.list_children(self._entry_path)) if self._is_describing(node)]
        while pending:
            if self._is_kept(node := pending.pop()):
                self._nodes.append(node)
                pending += reversed(tree.list_children(node.path))
            elif not (node.merged_into or tree.main_path in (node.path, node.target)):
                self.dropped_paths.append(node.path)

    def close(self) -> None:
        """Close the source file."""
        self._tree.close()

    def _create_plan(self, recipe: Recipe, expression: ArrayExpression) -> FilePlan | None:
        """Return the plan for `recipe`, or None unless it gives the main dataset the shape of `expression`."""
        try:
            plan = create_plan(self._tree, recipe, self._context, {})
            update_array_attributes(plan)
            return plan if plan.get_expression(self._tree.main_path).shape == expression.shape else None
        except CancelledError:
            raise
        except SlabcutError:  # such as for a transposition, after which the geometry would be false
            return None

    def _is_describing(self, node: TreeNode) -> bool:
        """Return True if `node`, a member of the entry, is a describing group or a field such as the title."""
        if node.kind == "group":
            return get_class(self._tree, node.path) in _DESCRIBING_CLASSES and node.name != "data"
        # The output does not follow the source's application definition.
        return node.shape in ((), (1,)) and node.name not in ("definition", "data")

    def _iter_data_fields(self) -> Iterator[tuple[str, TreeNode]]:
        """Yield the uncertainties, the mask and the coordinates of the main dataset, by their names in the output."""
        for group in iter_data_groups(self._tree):
            if group.signal.path == self._tree.main_path:
                names = {name: name for name in group.axes_by_name if name not in (group.signal_name, "data")}
                names |= {"errors": "data_errors"}
                names |= {f"{group.signal_name}_{kind}": f"data_{kind}" for kind in ("errors", "mask")}
                yield from ((new_name, group.fields[name]) for name, new_name in names.items() if name in group.fields)
                return

    def _is_kept(self, node: TreeNode) -> bool:
        """Return True if `node`, or the array to which it links, certainly matches the cut and is not other data."""
        array = self._tree.find_array(node.path)
        if self._plan is None or not self._plan.is_written(node.path) or (node.kind != "group" and array is None):
            return False
        if array is None:
            return True
        is_field = array in self._data_fields.values()
        return (
            array.path != self._tree.main_path
            and self._plan.is_written(array.path)
            and not (self._plan.entries[array.path].proposed_links or self._plan.entries[array.path].is_external)
            and (is_field or len(array.shape or ()) <= _MAX_DESCRIBING_RANK)
            and not (array.dtype is None or has_references(array.dtype))
            and _is_readable(self._plan, array.path)
        )

    def write(self, signal: h5py.Dataset) -> None:
        """Write the objects into the NXdata group and the NXentry that contain `signal`."""
        if (plan := self._plan) is None:
            return
        data_group, datasets = signal.parent, dict[str, h5py.Dataset]()

        def write_array(group: h5py.Group, name: str, node: TreeNode) -> None:
            """Write the array that `node` is or links to as `name` in `group`, as a hard link if it is written."""
            if (path := node.target or node.path) in datasets:
                group[encode_path(name)] = datasets[path]
            else:
                datasets[path] = self._write_array(plan, path, group, name)

        for name, node in self._data_fields.items():
            if self._is_kept(node) and name not in data_group:
                write_array(data_group, name, node)
                main_dimensions, dimensions = (
                    self._list_dimensions(plan, path) for path in (self._tree.main_path, node.path)
                )
                axes = [main_dimensions.index(dimension) for dimension in dimensions if dimension in main_dimensions]
                if name not in ("data_errors", "data_mask") and axes and len(axes) == len(dimensions):
                    data_group.attrs[f"{name}_indices"] = np.array(axes, np.int32).squeeze()
        for node in self._nodes:
            name = posixpath.relpath(node.path, self._entry_path)
            if node.kind == "group":
                self._write_attributes(plan, node.path, data_group.parent.create_group(encode_path(name)))
            else:
                write_array(data_group.parent, name, node)

    @staticmethod
    def _list_dimensions(plan: FilePlan, path: str) -> list[object]:
        """Return the dimension of each axis that the array `path` has in the output of `plan`."""
        dimensions = plan.graph.get_dimensions(path)
        return [dimensions[axis] for axis in plan.entries[path].kept_axes]

    def _write_array(self, plan: FilePlan, path: str, group: h5py.Group, name: str) -> h5py.Dataset:
        """Create the dataset `name` in `group` with the values and attributes of the array `path` in `plan`."""
        expression = plan.get_expression(path)
        shape, dtype = expression.shape, expression.dtype
        if posixpath.basename(path) in _PATH_NAMES and dtype.kind in "OS" and shape in ((), (1,)):
            dataset = group.create_dataset(encode_path(name), data=self._rebase_path(plan.read_values(path).item()))
        else:
            dataset = group.create_dataset(encode_path(name), shape, dtype)
            block_shape = grow_block_shape((1,) * len(shape), shape, dtype.itemsize, config.block_bytes)
            for slices in iter_blocks(shape, block_shape):
                dataset[slices] = reader.read(expression.crop(slices), self._context)
        self._write_attributes(plan, path, dataset)
        return dataset

    def _write_attributes(self, plan: FilePlan, path: str, member: h5py.Group | h5py.Dataset) -> None:
        """Give `member` the attributes that the object `path` has in `plan`."""
        for name, value in plan.get_attributes(path).items():
            if name in _PATH_NAMES and (text := self._tree.get_string(path, name)):
                value = self._rebase_path(text)
            if value is not None:
                write_attribute(member.id, name, value)

    def _rebase_path(self, value: Any) -> str:
        """Return the path in the text `value`, moved to the output's entry if it is in the source's."""
        path, prefix = decode_text(value), f"{self._entry_path}/"
        return f"/entry/{path.removeprefix(prefix)}" if path.startswith(prefix) else path
