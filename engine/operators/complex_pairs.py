"""Presents the compound types in which MATLAB and Velox store complex numbers as complex numbers."""

from dataclasses import replace

from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayReader, DerivedSource, Source
from slabcut.engine.types import Array, DType, Selection


class ComplexSource(DerivedSource):
    """The values of `parent_source`, pairs of real and imaginary parts, as the complex `dtype` of the same bytes."""

    def __init__(self, parent_source: Source, dtype: DType) -> None:
        """Derive the metadata from that of `parent_source`, with `dtype`."""
        super().__init__(parent_source)
        self.metadata = replace(parent_source.metadata, dtype=dtype)

    @property
    def store(self) -> ArrayReader:
        """A reader that has the parent decode straight into the complex array."""
        return ArrayReader("", self._read)

    def _read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` of the parent into `out`, viewed as the parent's type."""
        parent = self.parent_source
        reader.read_into(ArrayExpression.from_source(parent, selection), out.view(parent.metadata.dtype), context)
