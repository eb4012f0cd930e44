"""The plan of a whole-file export: what becomes of each object. Conventions edit it, and writers execute it."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.execution import reader
from slabcut.engine.execution.computed import list_computed_sources
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array
from slabcut.engine.wholefile.arrays import create_values_expression
from slabcut.engine.wholefile.dimensions import Dimension, DimensionGraph
from slabcut.engine.wholefile.entry import PROPOSED, PlanEntry
from slabcut.engine.wholefile.plan_table import format_plan
from slabcut.engine.wholefile.steps import AxisMapping, compute_axis_mapping


class FilePlan:
    """The result of `recipe` on the file of `graph`. `str(plan)` is a table of its entries. Paths are canonical."""

    def __init__(
        self, graph: DimensionGraph, recipe: Recipe, create_expression: Callable[[PlanEntry], ArrayExpression]
    ) -> None:
        """Create a plan that copies every object. `create_expression` returns the values of an entry on demand."""
        self.graph, self.tree, self.recipe = graph, graph.tree, recipe
        self.main_path = graph.main_path
        self.entries = {
            path: PlanEntry(
                node, shape=node.shape, kept_axes=tuple(range(len(node.shape or ()))), dimensions=node.dimensions
            )
            for path, node in self.tree.nodes.items()
        }
        for entry in self.entries.values():
            is_linked = entry.node.link is not None and entry.node.link.kind == "external"
            entry.is_external = is_linked or self.entries[entry.node.parent_path].is_external
        self.excluded_entries: dict[str, PlanEntry] = {}
        """The plans of excluded arrays that have other hard links, under which they are still written."""
        self.leader_expressions: dict[str, ArrayExpression] = {}
        """The result of the recipe for the main array and its peers, with image rows decoded."""
        self.longitude_origins: dict[Dimension, float] = {}
        """For each dimension that is selected across the seam, the start of the 360 degrees of its coordinates."""
        self.jpeg_quality: int | None = None
        """The quality with which decoded image rows are encoded again, or None if they stay decoded."""
        self.preparations: list[Callable[[ExecutionContext, int], None]] = []
        """Edits that read a whole array, given a context and a memory budget. A dry run does not run them."""
        self.notes: list[str] = []
        """Sentences for the user, besides the reasons of the entries."""
        self.dropped_attributes: dict[str, list[str]] = {}
        """By path, the attributes that the cut makes false and that no convention can update."""
        self.protected_files: frozenset[Path] = frozenset()
        """The files that an argument was copied from. An export does not depend on them, but must not replace them."""
        self._create_expression = create_expression
        self._expressions: dict[str, ArrayExpression] = {}

    @property
    def proposals(self) -> list[PlanEntry]:
        """The arrays that match a cut dimension by length alone. An export requires that there are none."""
        return [entry for entry in self.entries.values() if entry.link_origin == PROPOSED and entry.action != "drop"]

    @property
    def written_entries(self) -> list[PlanEntry]:
        """The entries that are not dropped, each group before its members."""
        return [entry for entry in self.entries.values() if entry.action != "drop"]

    def is_written(self, path: str) -> bool:
        """Return True if the plan has an entry for `path` that is not dropped."""
        return path in self.entries and self.entries[path].action != "drop"

    def get_main_layout(self) -> str:
        """Return the recipe's layout of the main array, or "" unless that is written with those axes."""
        path, expression = self.main_path, self.leader_expressions.get(self.main_path)
        if expression is None or not self.is_written(path) or path in self.graph.image_rows:
            return ""
        return expression.layout if len(expression.layout) == len(self.entries[path].shape or ()) else ""

    def get_files(self) -> set[Path]:
        """Return the files that the output is computed from: those of the tree, and those of the masks."""
        computed = (expression for expression in self.leader_expressions.values() if list_computed_sources(expression))
        return self.tree.get_files().union(*(expression.source.get_files() for expression in computed))

    def get_expression(self, path: str) -> ArrayExpression:
        """Return the output values of the array `path`, whatever its action, as a lazy expression."""
        return self._expressions.get(path) or self._create_expression(self.entries[path])

    def list_cut_arrays(self) -> list[ArrayExpression]:
        """Return the expressions of the cut arrays, except those that are small enough to be cut in memory."""
        return [
            self.get_expression(entry.path)
            for entry in self.written_entries
            if entry.action == "cut" and entry.node.dtype is not None and not entry.node.is_dimension_only
            if math.prod(entry.node.shape or ()) * entry.node.dtype.itemsize > config.max_small_dataset_bytes
        ]

    def get_attributes(self, path: str) -> Attributes:
        """Return the output attributes of the object `path`. One that only the source's format can hold is None."""
        updates = self.entries[path].attribute_updates
        attributes = {**(self.tree.read_attributes(path) if path in self.tree.nodes else {}), **updates}
        return {name: value for name, value in attributes.items() if updates.get(name, True) is not None}

    def read_values(self, path: str) -> Array:
        """Read the output values of the array `path` into memory."""
        return reader.read(self.get_expression(path), ExecutionContext("cpu"))

    def read_source_values(self, path: str) -> Array:
        """Read all source values of the array `path` into memory."""
        return reader.read(ArrayExpression.from_source(self.tree.open_source(path)), ExecutionContext("cpu"))

    def get_axis_cut(self, path: str, axis: int) -> AxisMapping:
        """Return the effect of the cut on the source `axis` of the array `path`."""
        return compute_axis_mapping(self.entries[path].steps, axis, self.graph.get_shape(path)[axis])

    @property
    def cached_expression_count(self) -> int:
        """The number of arrays for which `get_expression` creates no new expression."""
        return len(self._expressions)

    def cache_expression(self, path: str, expression: ArrayExpression) -> None:
        """Keep `expression`, which is the result of the steps of the array `path`, for `get_expression`."""
        self._expressions[path] = expression

    def set_expression(self, path: str, expression: ArrayExpression, reason: str = "") -> None:
        """Make `expression` the output values of the array `path`. `reason`, if given, is shown in the plan."""
        entry = self.entries[path]
        if entry.action != "drop":
            self._expressions[path] = expression
            entry.shape, entry.reason = expression.shape, reason or entry.reason
            entry.action, entry.is_selection = "cut" if entry.action == "cut" else "update", False
            self.embed(path)

    def set_values(self, path: str, values: Any, reason: str = "") -> None:
        """Make the array `values` the output values of the array `path`. `reason`, if given, is shown in the plan."""
        self.set_expression(path, create_values_expression(np.asarray(values), f"{self.tree.name}::{path}"), reason)

    def set_attribute(self, path: str, name: str, value: Any) -> None:
        """Set the attribute `name` of the object `path` to `value` in the output, or delete it if `value` is None."""
        self.entries[path].attribute_updates[name] = value
        self.embed(path)

    def drop_attribute(self, path: str, name: str) -> None:
        """Delete the attribute `name` of the object `path` from the output, and have that reported."""
        self.set_attribute(path, name, None)
        self.dropped_attributes.setdefault(path, []).append(name)

    def drop(self, path: str, reason: str) -> None:
        """Leave the object `path` and its members out of the output. `reason` is a clause for the report."""
        for node in (self.entries[path].node, *self.tree.iter_descendants(path)):
            if (entry := self.entries[node.path]).action != "drop":
                entry.action, entry.shape, entry.reason = "drop", None, reason

    def embed(self, path: str) -> None:
        """Have the object `path` written into the output, even if the source reaches it through an external link."""
        entry = self.entries[path]
        while entry.is_external:
            entry.is_external = False
            if entry.node.link:  # a linked group comes with all of its members
                for node in self.tree.iter_descendants(entry.path):
                    self.entries[node.path].is_external = False
            entry = self.entries[entry.node.parent_path]

    def __str__(self) -> str:
        """Return a table with the action, shapes, link and method of each object that is not a plain group."""
        return format_plan(self.entries.values())
