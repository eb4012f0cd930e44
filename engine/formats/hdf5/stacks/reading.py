"""Reads the parts of a stack. Sources receive this function as an argument, so that they need not import the reader."""

from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.hdf5.source import Hdf5Array
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayReader
from slabcut.engine.types import Array, Selection


def read_stack_part(values: Hdf5Array, selection: Selection, out: Array, context: ExecutionContext) -> None:
    """Read `selection` of `values`, one part of a stack, into `out`."""
    if isinstance(store := values.store, ArrayReader):
        store.read(selection, out, context)
    else:
        reader.read_into(ArrayExpression.from_source(values, selection), out, context)
