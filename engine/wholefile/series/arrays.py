"""One array of a series: how the values of each member are converted, and the source that joins them."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.attributes import are_values_equal, get_default_fill_value
from slabcut.engine.model.cf import CfEncoding, read_cf_encoding
from slabcut.engine.model.metadata import (
    ENCODING_ATTRIBUTES,
    Attributes,
    Scaling,
)
from slabcut.engine.model.time_units import TimeUnits, rebase_times
from slabcut.engine.operators.scaling import with_values
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, Source
from slabcut.engine.sources.tree import FileTree
from slabcut.engine.types import Array, DType, Selection, count_indices_before


class ArrayPart(NamedTuple):
    """The share of one member in a joined array."""

    extent: int
    """The length along the joined axis."""
    dtype: DType
    attributes: Attributes
    units: TimeUnits
    """The part's own units or, for bounds, those of their coordinate."""
    open_source: Callable[[], Source]

    def has_same_encoding(self, other: "ArrayPart") -> bool:
        """Return whether a stored value means the same in `other`, apart from the units."""
        names = () if self.attributes is other.attributes else ENCODING_ATTRIBUTES
        return self.dtype.newbyteorder("=") == other.dtype.newbyteorder("=") and all(
            are_values_equal(self.attributes.get(name), other.attributes.get(name)) for name in names
        )


def compute_decoded_dtype(parts: Sequence[ArrayPart]) -> DType:
    """Return the type that holds the physical values of the numeric `parts`, in the units of the first.

    Unscaled integer times stay integers if their conversion allows it.
    """
    scalings = [(read_cf_encoding(part.attributes, part.dtype) or CfEncoding()).scaling for part in parts]
    if any(part.units != parts[0].units for part in parts):
        samples = [rebase_times(np.arange(2, dtype=part.dtype), part.units, parts[0].units) for part in parts]
        is_integral = all(sample is not None and sample.dtype.kind in "iu" for sample in samples)
        return np.dtype("i8" if is_integral and not any(scalings) else "f8")
    return np.result_type(
        *(
            (scaling or Scaling(is_single_precision=True)).get_physical_dtype(part.dtype)
            for scaling, part in zip(scalings, parts, strict=True)
        )
    )


def get_decoded_fill_value(dtype: DType) -> np.generic:
    """Return the value that marks invalid elements in a decoded array of `dtype`."""
    fill_value: np.generic = dtype.type(np.nan if dtype.kind == "f" else get_default_fill_value(dtype))
    return fill_value


class JoinedSource(Source):
    """The `parts` of one array of the series `tree`, end to end along `axis`.

    With `is_decoded`, it has their physical values in the units of the first, and otherwise their stored values.
    """

    has_parts = True

    def __init__(
        self, tree: FileTree, metadata: ArrayMetadata, parts: Sequence[ArrayPart], axis: int, *, is_decoded: bool
    ) -> None:
        """Store the arguments. `metadata` describes the joined array."""
        self.metadata, self.identity = metadata, tree.identity
        self._tree, self._parts, self._axis, self._is_decoded = tree, parts, axis, is_decoded
        self._starts = list(itertools.accumulate((part.extent for part in parts), initial=0))

    @property
    def store(self) -> ArrayReader:
        """A reader that reads each selected part from its own file."""
        return ArrayReader("", self._read)

    def _read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` into `out` in `context`, one part at a time."""
        axis, indices = self._axis, selection[self._axis]
        first_part, last_part = (bisect.bisect_right(self._starts, index) - 1 for index in (indices[0], indices[-1]))
        for part_index in range(first_part, last_part + 1):
            start, stop = self._starts[part_index : part_index + 2]
            positions = slice(count_indices_before(indices, start), count_indices_before(indices, stop))
            if selected := indices[positions]:
                part_indices = range(selected.start - start, selected[-1] + 1 - start, selected.step)
                part_selection = (*selection[:axis], part_indices, *selection[axis + 1 :])
                self._read_part(
                    self._parts[part_index], part_selection, out[(*[slice(None)] * axis, positions)], context
                )

    def _read_part(self, part: ArrayPart, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` of `part` into `out` in `context`, decoding the values if this source does."""
        expression = ArrayExpression.from_source(part.open_source(), selection)
        if not self._is_decoded and expression.dtype == out.dtype and out.flags.c_contiguous:
            reader.read_into(expression, out, context)
        elif not self._is_decoded:
            out[...] = reader.read(expression, context)
        else:
            values = reader.read(with_values(expression, "physical" if out.dtype.kind == "f" else "stored"), context)
            is_invalid = out.dtype.kind != "f" and expression.validity.find_invalid(values)
            out[...] = rebase_times(np.where(is_invalid, 0, values), part.units, self._parts[0].units)
            np.copyto(out, get_decoded_fill_value(out.dtype), where=is_invalid)

    def open_related_dataset(self, path: str) -> Source:
        """Open the array `path` of the series, which is absolute or relative to this array's group."""
        node = self._tree.find_array(path, self.metadata.name.partition("::")[2].rpartition("/")[0] or "/")
        if node is None or node.is_dimension_only:
            raise SlabcutError(f"{self._tree.name} has no dataset {path!r}.")
        return self._tree.open_source(node.path)

    def get_files(self) -> set[Path]:
        """Return the files of all members."""
        return self._tree.get_files()

    def close(self) -> None:
        """Close the whole series."""
        self._tree.close()
