"""Compares the coordinates and auxiliary variables of a stack's sources, and stacks those that differ."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.formats.metadata import OutputMetadata, to_json_value
from slabcut.engine.formats.variables import Variable
from slabcut.engine.indexing.list_selector import ListSelector
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.model.references import BOUNDS_ATTRIBUTES, list_referenced_names
from slabcut.engine.model.time_units import TimeUnits, narrow_if_exact, rebase_times
from slabcut.engine.types import Array, get_subview

STACK_DIMENSION = "source"

_MAX_INDEX_TABLE_SIZE = 4096  # an HDF5 object header holds attributes of up to 64 KiB


class VariableSummary(NamedTuple):
    """The picklable description of one source's variable."""

    digest: bytes
    """Covers the variable together with its bounds, or with the coordinate that it bounds."""
    encoding_digest: bytes
    """Covers what must be equal for values to be stacked."""
    units: TimeUnits
    """The variable's units, or those of the coordinate that it bounds."""
    values: Array | None
    """None if they exceed `config.max_stacked_variable_bytes`."""


def hash_value(value: Any) -> "hashlib.blake2b":
    """Return a hash object that is initialized with the JSON form of `value`."""
    return hashlib.blake2b(json.dumps(to_json_value(value), sort_keys=True).encode(), digest_size=16)


def summarize_variables(variables: Mapping[str, Variable]) -> dict[str, VariableSummary]:
    """Read each of `variables` that has values, and return its summary by name."""
    summaries = {name: _summarize_variable(variable) for name, variable in variables.items() if variable.read}
    for name in list(summaries):
        for bounds_name in list_referenced_names(variables[name].attributes, BOUNDS_ATTRIBUTES):
            coordinate, bounds = summaries[name], summaries[bounds_name]
            digest = coordinate.digest + bounds.digest
            summaries[name] = coordinate._replace(digest=digest)
            summaries[bounds_name] = bounds._replace(digest=digest, units=coordinate.units)
    return summaries


def _summarize_variable(variable: Variable) -> VariableSummary:
    """Read `variable`, and return its summary without regard to its bounds."""
    digest = hash_value([variable.dimensions, variable.attributes])
    for _, block in variable.iter_blocks():
        digest.update(repr(block.tolist()).encode() if block.dtype.hasobject else block.tobytes())
    encoding = [variable.attributes.get(key) for key in ("scale_factor", "add_offset", "_FillValue", "missing_value")]
    is_small = variable.nbytes <= config.max_stacked_variable_bytes
    return VariableSummary(
        digest.digest(),
        hash_value([variable.dimensions, variable.shape, variable.dtype.kind in "iuf", encoding]).digest(),
        TimeUnits.from_attributes(variable.attributes),
        variable.read(tuple(slice(0, extent) for extent in variable.shape)) if variable.read and is_small else None,
    )


def create_stacked_index_attributes(rows: Sequence[Attributes]) -> Attributes:
    """Return "slabcut_stacked_indices_NAME" for each attribute "slabcut_indices_NAME" in `rows`, one for each source.

    It is an array with a row for each source, padded with -1. If that is too large, it is text with a line for each.
    """
    attributes: dict[str, Array | str] = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        name, lists = key.replace("_indices_", "_stacked_indices_", 1), [row.get(key, "") for row in rows]
        width = max(map(len, lists))
        if any(isinstance(item, str) for item in lists) or width * len(rows) > _MAX_INDEX_TABLE_SIZE:
            lines = (item if isinstance(item, str) else str(ListSelector.from_indices(item)) for item in lists)
            attributes[name] = "\n".join(lines)
        else:
            attributes[name] = np.array([np.pad(item, (0, width - len(item)), constant_values=-1) for item in lists])
    return attributes


class VariableStacker:
    """Collects the variables of a stack's sources in order, retaining values only where they differ from the first."""

    def __init__(self) -> None:
        """Start with no source."""
        self._rows: list[dict[str, VariableSummary]] = []
        self._retained_bytes = 0
        self.differing_names: set[str] = set()

    def add_source(self, summaries: dict[str, VariableSummary]) -> None:
        """Add the variable `summaries` of the next source."""
        first_summaries = self._rows[0] if self._rows else summaries
        self.differing_names |= first_summaries.keys() ^ summaries.keys()
        row = {}
        for name, summary in summaries.items():
            if name in first_summaries and summary.digest == first_summaries[name].digest:
                row[name] = first_summaries[name]
                continue
            self.differing_names.add(name)
            self._retained_bytes += 0 if summary.values is None else summary.values.nbytes
            row[name] = summary._replace(values=None) if self._retained_bytes > config.large_source_bytes else summary
        self._rows.append(row)

    def stack_variables(self, first: OutputMetadata) -> tuple[dict[str, Variable], dict[str, str | None]]:
        """Return the stack's auxiliary variables, given the metadata of the `first` source, and attributes to set.

        Coordinates of an axis that differ become an auxiliary coordinate, such as "source_time". Each variable that
        cannot be stacked gets an attribute of None.
        """
        source_names = {axis.name: axis.long_name for axis in first.axes}
        variables: dict[str, Variable] = {}
        attributes: dict[str, str | None] = {}
        coordinate_names = list_referenced_names(first.attributes, ["coordinates"])
        for name, first_variable in first.variables.items():
            is_axis, is_differing = name in source_names, name in self.differing_names
            if first_variable.read is None or (is_axis and not is_differing):
                continue
            variable = self._stack_variable(name, first_variable) if is_differing else first_variable
            if variable is None or not source_names.get(name, name):
                attributes[name] = None
                continue
            new_name = f"{STACK_DIMENSION}_{name}" if is_axis else name
            dimensions = tuple(source_names.get(dimension, dimension) for dimension in variable.dimensions)
            variables[new_name] = replace(variable, dimensions=dimensions)
            coordinate_names += [new_name] * is_axis
        return variables, attributes | ({"coordinates": " ".join(coordinate_names)} if coordinate_names else {})

    def _stack_variable(self, name: str, first_variable: Variable) -> Variable | None:
        """Return the variable `name` with a leading axis for the sources, and times in the first source's units.

        Return None if a source lacks it, has it in another shape or encoding, or if it is too large.
        """
        first, blocks = self._rows[0][name], []
        is_packed = not {"scale_factor", "add_offset"}.isdisjoint(first_variable.attributes)
        for summary in (row.get(name) for row in self._rows):
            if summary is None or summary.values is None or summary.encoding_digest != first.encoding_digest:
                return None
            values = rebase_times(summary.values, summary.units, first.units)
            if values is None or (is_packed and values is not summary.values):
                return None
            blocks.append(values)
        stacked = np.stack(blocks)
        stacked = narrow_if_exact(stacked, first_variable.dtype) if stacked.dtype.kind in "iuf" else stacked
        attributes = {key: value for key, value in first_variable.attributes.items() if key != "actual_range"}
        dimensions = (STACK_DIMENSION, *first_variable.dimensions)
        return Variable(dimensions, stacked.shape, stacked.dtype, attributes, partial(get_subview, stacked))
