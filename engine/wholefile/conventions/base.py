"""The interface of a convention for whole files, and helpers that several conventions share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.types import Array
from slabcut.engine.wholefile.dimensions import DimensionGraph
from slabcut.engine.wholefile.plan import FilePlan

_MAX_FIELD_SIZE = 2**20


class FileConvention(NamedTuple):
    """The functions that implement one convention. They run on every file, so they return early on other kinds."""

    name: str
    """The label of its links in a plan."""
    link: Callable[[DimensionGraph], None] = lambda _: None
    """Share dimensions, and set roles, peers and companions."""
    update: Callable[[FilePlan], None] = lambda _: None
    """Update the values and attributes that the cut makes false. Dropped entries ignore updates."""


def list_arrays(tree: FileTree, group_path: str) -> dict[str, TreeNode]:
    """Return the arrays that the members of the group `group_path` lead to, by member name."""
    group = tree.resolve(group_path)
    members = tree.list_children(group.path) if group else []
    return {member.name: array for member in members if (array := tree.find_array(member.path))}


def read_field(plan: FilePlan, node: TreeNode | None) -> Array | None:
    """Return the source values of `node` as float64, or None unless it is a small, written array of real numbers."""
    if node is None or node.shape is None or node.dtype is None or not plan.is_written(node.path):
        return None
    is_small = 0 < math.prod(node.shape) <= _MAX_FIELD_SIZE and not node.is_indirect
    return plan.read_source_values(node.path).astype(float) if is_small and node.dtype.kind in "iuf" else None


def update_field(plan: FilePlan, node: TreeNode | None, compute: Callable[[Array], Any]) -> None:
    """Replace the output values of `node`, a small array of real numbers or None, by the result of `compute` on them.

    The shape is kept, and so is the type if it can hold the result. Nothing changes if the values stay the same.
    """
    if node is None or read_field(plan, node) is None:
        return
    old_values = plan.read_values(node.path)
    values = np.broadcast_to(np.asarray(compute(old_values.astype(float)), float), old_values.shape)
    if not np.array_equal(values, old_values, equal_nan=True):
        with np.errstate(invalid="ignore"):
            candidates = [values.astype(dtype) for dtype in (old_values.dtype, np.int64)]
        fitting = (array for array in candidates if array.dtype.kind == "f" or np.array_equal(array, values))
        new_values = next(fitting, values)
        reason = f"was {old_values.ravel()[0]:.10g}, is {new_values.ravel()[0]:.10g}" * (values.size == 1)
        plan.set_values(node.path, new_values, reason)


def update_number_attribute(plan: FilePlan, path: str, name: str, value: int) -> None:
    """Set the attribute `name` of `path` to `value` in its source type, if the source has it as a number."""
    old_value = np.asarray(plan.tree.get_attribute(path, name))
    if old_value.dtype.kind in "iuf" and not np.array_equal(old_value, np.full(old_value.shape, value)):
        dtype = old_value.dtype if np.can_cast(np.min_scalar_type(value), old_value.dtype) else np.int64
        plan.set_attribute(path, name, np.full(old_value.shape, value, dtype)[()])
