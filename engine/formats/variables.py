"""The dimensions and variables that are written beside a dataset, and their sharing between datasets of one group."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.model.attributes import AttributeLookup, are_values_equal
from slabcut.engine.model.metadata import Attributes, Axis
from slabcut.engine.model.references import REFERENCE_ATTRIBUTES, list_referenced_names, rename_references
from slabcut.engine.operators.result_axes import NameAllocator
from slabcut.engine.runtime.blocks import grow_block_shape, iter_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, Source
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.types import Array, DType, Selection, Shape, Slices, get_subview

AUXILIARY_VARIABLES_ATTRIBUTE = "slabcut_companions"
"""The attribute that lists the variables written beside a dataset. They are removed with the last one to list them."""

_MAX_SHARING_CANDIDATES = 8


@dataclass(frozen=True)
class Variable:
    """A variable as netCDF defines it or, if `read` is None, a dimension that has no coordinates.

    Coordinates and dimensions have their own name as their only entry in `dimensions`.
    """

    dimensions: tuple[str, ...]
    shape: Shape
    dtype: DType = np.dtype("f4")  # noqa: RUF009 - it is immutable
    attributes: Attributes = field(default_factory=dict)
    read: Callable[[Slices], Array] | None = None
    """Returns the values at the given slices, which have explicit bounds and no step."""

    @property
    def nbytes(self) -> int:
        """The decoded size of the values, counting a reference for each variable-length element."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def block_shape(self) -> Shape:
        """The shape of the blocks that `iter_blocks` yields, which also suits as a chunk shape."""
        unit_shape = (1,) * len(self.shape)
        return grow_block_shape(unit_shape, self.shape, self.dtype.itemsize, config.default_output_chunk_bytes)

    def iter_blocks(self) -> Iterator[tuple[Slices, Array]]:
        """Yield the slices and values of each block in C order, or nothing for a dimension without coordinates."""
        if self.read:
            for slices in iter_blocks(self.shape, self.block_shape):
                yield slices, self.read(slices)

    def rename(self, new_names: Mapping[str, str]) -> "Variable":
        """Return a copy in which `new_names` is applied to the dimensions and the reference attributes."""
        attributes = {**self.attributes, **rename_references(self.attributes, new_names)}
        return replace(self, dimensions=tuple(new_names[name] for name in self.dimensions), attributes=attributes)


class VariableSource(Source):
    """The values of `variable` as a source called `name`, which is read by the variable's own function."""

    def __init__(self, name: str, variable: Variable) -> None:
        """Take the metadata from `variable`, with its dimensions as the axis names."""
        axes = tuple(map(Axis, variable.dimensions))
        self.metadata = ArrayMetadata(
            name, variable.shape, variable.dtype, axes=axes, read_attributes=lambda: variable.attributes
        )
        self.identity, self._variable = SourceIdentity(), variable

    @property
    def store(self) -> ArrayReader:
        """A reader that calls the variable's function."""
        return ArrayReader("", self._read)

    def _read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read the block that bounds `selection`, and copy the selected values to `out`. `context` is unused."""
        assert self._variable.read
        block = self._variable.read(tuple(slice(indices.start, indices[-1] + 1) for indices in selection))
        out[...] = get_subview(block, (slice(None, None, indices.step) for indices in selection))

    def get_files(self) -> set[Path]:
        """Return an empty set, since the owner of the variable accounts for its files."""
        return set()


def decode_strings(values: Array) -> Array:
    """Return the text `values` as an object array of `str`. Invalid UTF-8 becomes escape sequences."""
    strings = [item.decode("utf-8", "backslashreplace") if isinstance(item, bytes) else item for item in values.flat]
    return np.array(strings, object).reshape(values.shape)


def join_characters(characters: Array) -> Array:
    """Return the strings that the last axis of the single-byte `characters` holds, as an object array of `str`."""
    if not characters.shape[-1]:
        return np.full(characters.shape[:-1], "", object)
    return decode_strings(np.ascontiguousarray(characters).view(f"S{characters.shape[-1]}")[..., 0])


class AddedVariables(NamedTuple):
    """What a group needs in order to describe one more dataset."""

    variables: dict[str, Variable]
    """The variables and dimensions to create, by their final names."""
    dimensions: tuple[str, ...]
    """The final names of the dataset's dimensions."""
    attributes: dict[str, str]
    """The attributes of the dataset that name variables."""
    requested_names: dict[str, str]
    """The original name for each final name."""


class VariableGroup:
    """The members of an output group, listed once for any number of datasets that are added to it.

    `read_variable` returns a member, or None if it is not a variable or dimension. `read_companions` returns the names
    of the variables that a member uses. `reserved_names` are those of datasets that may be added later.
    """

    def __init__(
        self,
        member_names: Iterable[str],
        reserved_names: Iterable[str],
        read_variable: Callable[[str], Variable | None],
        read_companions: Callable[[str], list[str]],
    ) -> None:
        """Mark `member_names` and `reserved_names` as used. The two functions are called only when needed."""
        self._member_names, self._reserved_names = dict.fromkeys(member_names), set(reserved_names)
        self._name_allocator = NameAllocator([*self._member_names, *self._reserved_names])
        self._read_variable, self._read_companions = functools.cache(read_variable), read_companions
        self._user_counts: Counter[str] | None = None

    def add_dataset(
        self,
        dataset_name: str,
        dimensions: tuple[str, ...],
        attributes: AttributeLookup,
        variables: Mapping[str, Variable],
    ) -> AddedVariables:
        """Name the `variables` of a dataset with `dimensions` and `attributes`, reusing identical members.

        A name that is in use gets `dataset_name` as a prefix.
        """
        shared_names = self._find_shared_names(dimensions, variables)
        new_names = {
            name: shared_names.get(name) or self._name_allocator.allocate_name(name, f"{dataset_name}_")
            for name in variables
        }
        self._member_names |= dict.fromkeys([dataset_name, *new_names.values()])
        if self._user_counts is not None:
            self._user_counts.update(new_names.values())
        companions = {AUXILIARY_VARIABLES_ATTRIBUTE: " ".join(new_names.values())} if new_names else {}
        return AddedVariables(
            {new_names[name]: variables[name].rename(new_names) for name in variables if name not in shared_names},
            tuple(new_names.get(name, name) for name in dimensions),
            rename_references(attributes, new_names) | companions,
            {new_name: name for name, new_name in new_names.items()},
        )

    def remove_dataset(self, dataset_name: str, is_used_elsewhere: Callable[[str], bool]) -> list[str]:
        """Forget the existing dataset `dataset_name`, and return the names of its variables that become unused.

        Call it before deleting the dataset. `is_used_elsewhere` tells whether an object that lists no companions uses a
        variable.
        """
        if not (companions := [name for name in self._read_companions(dataset_name) if name in self._member_names]):
            return []
        if self._user_counts is None:
            self._user_counts = Counter(name for member in self._member_names for name in self._read_companions(member))
        self._user_counts.subtract(companions)
        unused_names = [name for name in companions if self._user_counts[name] <= 0 and not is_used_elsewhere(name)]
        self._read_variable.cache_clear()
        for name in unused_names:
            del self._member_names[name]
            if name not in self._reserved_names:
                self._name_allocator.release_name(name)
        return unused_names

    def _find_shared_names(self, dimensions: tuple[str, ...], variables: Mapping[str, Variable]) -> dict[str, str]:
        """Map each of `variables` that is identical to a member to the name of that member.

        One of `dimensions` that has no coordinates is located by the variables along it, so it is shared only through
        one of those, unless there is none.
        """
        located_dimensions = {
            name for key, variable in variables.items() for name in variable.dimensions if name != key
        } & set(dimensions)
        shared_names: dict[str, str] = {}
        for name, variable in variables.items():
            if name in shared_names or (variable.read is None and name in located_dimensions):
                continue
            prefixed_names = (member for member in self._member_names if member.endswith(f"_{name}"))
            candidates = itertools.chain([name], itertools.islice(prefixed_names, _MAX_SHARING_CANDIDATES))
            matches = (self._match(variables, name, candidate, shared_names) for candidate in candidates)
            shared_names = next(filter(None, matches), shared_names)
        return shared_names

    def _match(
        self, variables: Mapping[str, Variable], name: str, member_name: str, shared_names: dict[str, str]
    ) -> dict[str, str] | None:
        """Return `shared_names` with `name`, its dimensions and its references mapped to those of `member_name`.

        Return None if one of these `variables` differs from its counterpart.
        """
        matched_names, pending_pairs, compared_pairs = dict(shared_names), [(name, member_name)], []
        while pending_pairs:
            name, member_name = pending_pairs.pop()
            if matched_names.get(name) == member_name:
                continue
            is_free = name not in matched_names and member_name not in matched_names.values()
            is_eligible = member_name in self._member_names and member_name not in self._reserved_names
            member = self._read_variable(member_name) if is_free and is_eligible else None
            if member is None or not _has_same_description(variables[name], member):
                return None
            matched_names[name] = member_name
            pending_pairs += zip(_list_dependencies(variables[name]), _list_dependencies(member), strict=True)
            compared_pairs.append((variables[name], member))
        return matched_names if all(itertools.starmap(_has_same_values, compared_pairs)) else None


def _list_dependencies(variable: Variable) -> list[str]:
    """Return the names of the dimensions of `variable`, and of the variables that it refers to."""
    return [*variable.dimensions, *list_referenced_names(variable.attributes)]


def _has_same_description(first: Variable, second: Variable) -> bool:
    """Return whether `first` and `second` have the same shape, type and attributes, apart from names of variables."""

    def describe_structure(variable: Variable) -> tuple[object, ...]:
        """Return what must be equal about `variable`, other than attribute values."""
        dtype = variable.dtype.newbyteorder("=").str if variable.read else None
        return variable.shape, dtype, set(variable.attributes), len(_list_dependencies(variable))

    return describe_structure(first) == describe_structure(second) and all(
        are_values_equal(value, second.attributes[key])
        for key, value in first.attributes.items()
        if key not in REFERENCE_ATTRIBUTES
    )


def _has_same_values(first: Variable, second: Variable) -> bool:
    """Return whether `first` and `second`, which have the same shape, have equal values or both have none."""
    read = second.read
    return read is None or all(are_values_equal(values, read(slices)) for slices, values in first.iter_blocks())
