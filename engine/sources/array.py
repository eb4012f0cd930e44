"""An in-memory or memory-mapped array as a source."""

from functools import cached_property
from pathlib import Path

import numpy as np

from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, Source
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.types import Array, Selection, get_subview, to_slice


class ArraySource(Source):
    """A source that reads from `array`, which it neither copies nor closes."""

    def __init__(self, array: Array) -> None:
        """Wrap `array` without copying it. If it is memory-mapped, writes to its file do not count as a change."""
        self._array = array
        self.metadata = ArrayMetadata("the array", array.shape, array.dtype)
        self.identity = SourceIdentity()
        for path in self.get_files():
            self.identity.allow_writes(path)

    @cached_property
    def store(self) -> ArrayReader:
        """A reader that copies selections from the array."""
        return ArrayReader("NumPy", self._read)

    def _read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Copy `selection` of the array to `out`. `context` is unused."""
        out[...] = get_subview(self._array, map(to_slice, selection))

    def get_files(self) -> set[Path]:
        """Return the file that the array or its base is memory-mapped from, or an empty set if there is none."""
        base_array: object = self._array
        while isinstance(base_array, np.ndarray):
            if isinstance(base_array, np.memmap) and base_array.filename:
                return {Path(base_array.filename)}
            base_array = base_array.base
        return set()
