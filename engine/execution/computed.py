"""The base of the sources that operators compute from an expression: reduced, resized and masked values."""

import copy
from abc import abstractmethod
from collections.abc import Set as AbstractSet
from dataclasses import replace
from pathlib import Path
from typing import Self

from slabcut.engine.execution.evaluator import get_source_indices, get_source_selection
from slabcut.engine.expression import ArrayExpression, CastStage
from slabcut.engine.indexing.index_list import map_covering_selections
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, DerivedSource, Source
from slabcut.engine.storage.byte_store import Versioned
from slabcut.engine.types import Array, Selection


class ComputedSource(DerivedSource):
    """A source whose values are computed from `input_expression`, and that has the same axes in the same order.

    `input_expression` has one axis for each of its `ranges`, so an axis keeps its source number through any chain.
    """

    notes: tuple[str, ...] = ()
    """What this step drops or assumes, for the report of an export."""

    def __init__(self, input_expression: ArrayExpression, metadata: ArrayMetadata, changed_axes: list[int]) -> None:
        """Store the arguments. Along an axis that is not in `changed_axes`, the indices are those of the input."""
        super().__init__(input_expression.source)
        self.input_expression, self.changed_axes = input_expression, changed_axes
        self.metadata = replace(metadata, validate_before_read=self._validate_input)
        self.protected_files: set[Path] = set()
        """The files that an argument was copied from. An export does not depend on them, but must not replace them."""

    @property
    def store(self) -> ArrayReader:
        """A reader that computes the values."""
        return ArrayReader("", self.read_selection, splits_reads=True)

    @abstractmethod
    def map_selection(self, selection: Selection) -> ArrayExpression:
        """Return the part of `input_expression` that the values of `selection` are computed from."""

    @abstractmethod
    def read_selection(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Compute `selection`, which may have any size, into `out`, with `working_bytes` of memory for each thread."""

    def with_input(self, input_expression: ArrayExpression) -> Self:
        """Return a copy that reads `input_expression`, which has the values of the current input, as a cache does."""
        source = copy.copy(self)
        source.input_expression = input_expression
        return source

    def _validate_input(self, selection: Selection) -> None:
        """Raise SlabcutError if a file that `selection` is computed from is missing or forbidden."""
        if indices := get_source_indices(self.map_selection(selection)):
            map_covering_selections(self.parent_source.metadata.validate_before_read, indices)

    def get_files(self) -> set[Path]:
        """Return the files of the input, and `protected_files`."""
        return super().get_files() | self.protected_files

    def get_selected_files(self, selection: Selection) -> set[Path]:
        """Return the files that contain or describe the input of `selection`."""
        if indices := get_source_indices(self.map_selection(selection)):
            return set().union(*map_covering_selections(self.parent_source.get_selected_files, indices))
        return self.parent_source.get_files()

    def get_byte_stores(self, selection: Selection) -> AbstractSet[Versioned]:
        """Return the byte stores of the input of `selection`, or an empty set if the input has parts."""
        input_selection = get_source_selection(self.map_selection(selection))
        is_monitored = input_selection and not self.parent_source.has_parts
        return self.parent_source.get_byte_stores(input_selection) if input_selection and is_monitored else set()


def find_computed_source(source: Source) -> ComputedSource | None:
    """Return `source` if it is computed, or else the nearest computed source that it is derived from, or None."""
    while isinstance(source, DerivedSource) and not isinstance(source, ComputedSource):
        if source.parent_source.metadata.shape != source.metadata.shape:
            return None
        source = source.parent_source
    return source if isinstance(source, ComputedSource) else None


def list_computed_sources(expression: ArrayExpression) -> list[ComputedSource]:
    """Return the computed sources under `expression`, in the order in which they apply."""
    source = find_computed_source(expression.source)
    return [*list_computed_sources(source.input_expression), source] if source else []


def list_all_casts(expression: ArrayExpression) -> list[CastStage]:
    """Return the casts of the inputs of the computed sources under `expression`, and then its own."""
    inputs = [source.input_expression for source in list_computed_sources(expression)]
    return [cast for stage in (*inputs, expression) for cast in stage.casts]


def list_notes(expression: ArrayExpression) -> list[str]:
    """Return what the computed sources under `expression` drop or assume."""
    return [note for source in list_computed_sources(expression) for note in source.notes]


def count_input_bytes(expression: ArrayExpression) -> int:
    """Return the size of the values that `expression` is computed from, which is its own size if it only selects."""
    source = find_computed_source(expression.source)
    selection = source and get_source_selection(expression)
    return count_input_bytes(source.map_selection(selection)) if source and selection else expression.nbytes


def find_original_index(source: Source, axis: int, index: int) -> int | None:
    """Return the index in the stored data of `index` on `axis` of `source`, or None if it has several or none."""
    while computed := find_computed_source(source):
        indices = computed.input_expression.ranges[axis] if axis < len(computed.metadata.shape) else range(1)
        if axis in computed.changed_axes or not 0 <= index < len(indices):
            return None
        source, index = computed.input_expression.source, indices[index]
    return index
