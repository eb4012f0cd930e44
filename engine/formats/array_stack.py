"""Arrays of one `ArrayFile`, stacked along a new leading axis."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.array_file import ArrayFile, FileArray
from slabcut.engine.formats.hdf5.stacks.common_metadata import (
    compute_common_attributes,
    compute_common_metadata,
    create_mismatch_error,
)
from slabcut.engine.formatting import format_array, truncate_text
from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.model.metadata import Attributes, Axis
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.auxiliary import select_grid_mappings
from slabcut.engine.sources.base import ArrayReader, DerivedSource
from slabcut.engine.types import MAX_RANK, Array, Selection


class ArrayStack(DerivedSource):
    """A stack of arrays that have one shape and dtype. `parent_source` is the first."""

    parent_source: FileArray
    has_parts = True

    def __init__(self, file: ArrayFile, path: str, part_paths: list[str]) -> None:
        """Stack the arrays `part_paths` of `file` under the name `path`. Raise `SlabcutError` if they differ."""
        self._parts = list(map(file.open_array, part_paths))
        super().__init__(self._parts[0])
        name, (first, *others) = file.format_name(truncate_text(path, 120)), [part.metadata for part in self._parts]
        if len(first.shape) >= MAX_RANK:
            raise SlabcutError(f"{name} would have more than {MAX_RANK} axes.")
        for other in others:
            if other.shape != first.shape or not np.can_cast(other.dtype, first.dtype, "equiv"):
                actual, expected = (format_array("", part.shape, part.dtype) for part in (other, first))
                raise create_mismatch_error(name, other, actual, first, expected)
        common = compute_common_metadata(name, first, others)
        letters = common.layout.resize(len(first.shape))
        new_letter = next((letter for letter in "FN" if letter not in letters.roles), UNKNOWN_LETTER)

        def read_common_attributes() -> Attributes:
            """Return the attributes that all parts share."""
            return compute_common_attributes(first.read_attributes(), (other.read_attributes() for other in others))

        self.metadata = replace(
            common,
            name=name,
            shape=(len(part_paths), *first.shape),
            layout=Layout(new_letter + letters),
            chunks=first.chunks and (1, *first.chunks),
            axes=(Axis(letter=new_letter.strip(UNKNOWN_LETTER)), *common.axes),
            read_attributes=cache(read_common_attributes),
            read_auxiliary_variables=partial(select_grid_mappings, first),
            validate_before_read=self._validate_parts,
        )

    @property
    def store(self) -> ArrayReader:
        """A reader that delegates to the parts."""
        self.require_open()
        return ArrayReader("", self._read)

    def _read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` into `out` part by part, with `context`."""
        for out_index, part_index in enumerate(selection[0]):
            part = self._parts[part_index]
            expression, destination = ArrayExpression.from_source(part, selection[1:]), out[out_index, ...]
            if part.metadata.dtype == out.dtype:
                reader.read_into(expression, destination, context)
            else:
                destination[...] = reader.read(expression, context)
            part.require_valid_addresses()

    def _validate_parts(self, selection: Selection) -> None:
        """Raise if a file that `selection` needs is missing or must not be read."""
        for part_index in selection[0]:
            self._parts[part_index].metadata.validate_before_read(selection[1:])

    def get_files(self) -> set[Path]:
        """Return the files of all parts."""
        return {path for part in self._parts for path in part.get_files()}

    def get_selected_files(self, selection: Selection) -> set[Path]:
        """Return the files that hold or describe `selection`."""
        return {path for index in selection[0] for path in self._parts[index].get_selected_files(selection[1:])}
