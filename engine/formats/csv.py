"""The CSV writer. Numbers round-trip exactly, and text is escaped so that no spreadsheet evaluates it."""

import contextlib
import csv
import io
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import h5py
import numpy as np

from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions, MismatchError
from slabcut.engine.formats.description import read_coordinates
from slabcut.engine.formats.fingerprint import ExtendedAttributeWriter
from slabcut.engine.formats.hdf5.paths import encode_path
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formatting import format_dtype, format_shape
from slabcut.engine.model.calendar import Calendar
from slabcut.engine.model.time_units import TimeUnits, format_timestamp
from slabcut.engine.operators.result_axes import ResultAxis, compute_result_axes
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, DType, Slices, get_subview

_MAX_COLUMN_COUNT = 2**20
_CELLS_PER_BATCH = 2**14  # as Python objects, cells take many times their array size
_FORMULA_PREFIXES = frozenset(
    "=+-@\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH COMMERCIAL AT}"
)


class CsvWriter(ExtendedAttributeWriter):
    """Writes a row for each index of the first axis, after a header if the options ask for one or it has fields."""

    summary = "CSV"
    requires_order = True

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Set up blocks of whole rows of `expression`. With `options.header`, each row starts with its coordinate."""
        super().__init__(expression, target, options)
        self.block_unit = (1, *expression.shape[1:])[: expression.ndim]

    @cached_property
    def _axes(self) -> list[ResultAxis]:
        """The axes whose coordinates are written: all of them with `options.header`, and otherwise none."""
        all_axes = compute_result_axes(self.expression) if self.options.header else []
        return [all_axes[axis] for axis in self.expression.axis_order] if all_axes else []

    def _format_header(self) -> str:
        """Return the row of column names, or "". The columns of a second axis are named by its coordinates."""
        expression, names = self.expression, [_escape_formula(axis.name) for axis in self._axes[:1]]
        if expression.dtype.names:
            names += [_escape_formula(name) for name, _ in _iter_columns(np.empty(0, expression.dtype))]
        elif len(self._axes) == 2:
            names += _format_coordinates(self._axes[1], slice(None))
        elif self.options.header:
            names.append(
                _escape_formula(posixpath.basename(expression.source.metadata.name.partition("::")[2]) or "data")
            )
        return _format_rows([names]) if names else ""

    def _iter_texts(self, slices: Slices, values: Array) -> Iterator[str]:
        """Yield the CSV text of the block `values` at `slices`, with the coordinates of its rows if there are any."""
        rows = replace(self._axes[0], indices=self._axes[0].indices[slices[0]]) if self._axes else None
        return _iter_text_batches(values, partial(_format_coordinates, rows) if rows else None)

    def complete_metadata(self, output_metadata: OutputMetadata, context: ExecutionContext | None) -> OutputMetadata:
        """Return `output_metadata` without the coordinates that are written among the dropped. `context` is unused."""
        written_names = {axis.name for axis in self._axes}
        return output_metadata._replace(
            dropped=tuple(name for name in output_metadata.dropped if name not in written_names)
        )

    @staticmethod
    def get_unsupported_reason(expression: ArrayExpression) -> str | None:
        """Return why CSV cannot store `expression` (too many axes or columns, or its dtype), or None if it can."""
        if expression.ndim > (1 if expression.dtype.names else 2):
            supported_shape = "records along one axis" if expression.dtype.names else "at most two axes"
            return f"CSV holds {supported_shape}, and the result is {format_shape(expression.shape)}."
        if max(expression.shape[1:], default=1) > _MAX_COLUMN_COUNT:
            return f"A row of {expression.shape[1]:,} values is too long for CSV."
        if not _is_supported_dtype(expression.dtype):
            return f"CSV holds numbers and text, not {format_dtype(expression.dtype)}."
        return None

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the length of the CSV text of `sample`."""
        return sum(map(len, _iter_text_batches(sample)))

    @contextlib.contextmanager
    def open(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockEncoder]:
        """Write any header to `temporary_path`, and yield an encoder that appends rows. No metadata is stored."""
        with temporary_path.open("w", encoding="utf-8", newline="") as file:
            file.write(self._format_header())
            # Formatting holds the GIL, so it is done serially in the store callback, a few rows at a time.
            yield lambda slices, values: partial(file.writelines, self._iter_texts(slices, values))

    @contextlib.contextmanager
    def open_for_verification(self, temporary_path: Path) -> Iterator[BlockEncoder]:
        """Yield an encoder that compares each block's CSV text with the next text in `temporary_path`.

        Raise `MismatchError` if the header or a block differs, or if text remains at the end.
        """

        def verify_next_texts(texts: Iterable[str], slices: Slices = ()) -> None:
            """Raise `MismatchError` for the block `slices` unless the file continues with `texts`."""
            for text in texts:
                if file.read(len(text)) != text:
                    raise MismatchError(slices)

        with temporary_path.open(encoding="utf-8", newline="") as file:
            verify_next_texts([self._format_header()])
            yield lambda slices, values: partial(verify_next_texts, self._iter_texts(slices, values), slices)
            if file.read(1):
                raise MismatchError


def _is_supported_dtype(dtype: DType) -> bool:
    """Return whether `dtype`, or each of its fields, is numeric or text."""
    if dtype.names:
        return all(_is_supported_dtype(dtype[name].base) for name in dtype.names)
    return dtype.kind in "biufcSU" or h5py.check_string_dtype(dtype) is not None


def _format_rows(rows: Iterable[Sequence[str]]) -> str:
    """Return `rows` as CSV text, with cells quoted where necessary."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()


def _format_coordinates(axis: ResultAxis, index_slice: slice) -> list[str]:
    """Return the cell for each coordinate at `index_slice` of `axis`: a date, a value, or else the source index."""
    if axis.source is None:
        return list(map(str, axis.indices[index_slice]))
    coordinates = read_coordinates(axis, index_slice)
    if not coordinates.dtype.hasobject and (
        calendar := Calendar.from_units(*TimeUnits.from_attributes(axis.source.attributes))
    ):
        return [format_timestamp(calendar, value) for value in coordinates.tolist()]
    return _format_cells(coordinates)


def _iter_text_batches(values: Array, format_labels: Callable[[slice], list[str]] | None = None) -> Iterator[str]:
    """Yield the CSV text of `values` in pieces of whole rows, about `_CELLS_PER_BATCH` cells each.

    `format_labels`, if given, returns the first cell of each row in a slice of `values`.
    """
    values = np.atleast_1d(values)
    column_count = values[:1].size
    rows_per_batch = max(1, _CELLS_PER_BATCH // column_count)
    for start in range(0, len(values), rows_per_batch):
        batch = values[start : start + rows_per_batch]
        if batch.dtype.names:
            columns = [column for _, column in _iter_columns(batch)]
            rows = zip(*map(_format_cells, columns), strict=True)
        else:
            columns = [batch.reshape(-1)]
            rows = zip(*[iter(_format_cells(columns[0]))] * column_count, strict=True)
        if format_labels:
            labels = format_labels(slice(start, start + len(batch)))
            rows = zip(*[labels, *zip(*rows, strict=True)], strict=True)
        # Numbers need no quoting, and the csv module's check for it takes as long as formatting them.
        is_numeric = not format_labels and all(column.dtype.kind in "biufc" for column in columns)
        yield "\r\n".join([*map(",".join, rows), ""]) if is_numeric else _format_rows(rows)


def _iter_columns(values: Array, name: str = "") -> Iterator[tuple[str, Array]]:
    """Yield the name and values of each scalar column of the records `values`, as in "position.x" and "color[0]".

    `name` is the prefix of the column names.
    """
    if values.ndim > 1:
        for index in itertools.product(*map(range, values.shape[1:])):
            yield from _iter_columns(
                get_subview(values, (slice(None), *index)), name + "".join(f"[{axis_index}]" for axis_index in index)
            )
    elif values.dtype.names:
        for field in values.dtype.names:
            yield from _iter_columns(values[field], f"{name}.{field}" if name else field)
    else:
        yield name, values


def _format_cells(values: Array) -> list[str]:
    """Return the cell text of each element of the one-dimensional `values`."""
    if values.dtype.kind not in "biufc":
        return list(map(_escape_formula, values.tolist()))
    values = values.astype("u1" if values.dtype.kind == "b" else values.dtype.newbyteorder("="))
    if values.itemsize > 4:
        return _format_numbers(values)
    # Measured values repeat, so each is formatted once. Comparing bits distinguishes 0.0 from -0.0.
    unique_values, inverse_indices = np.unique(values.view(f"u{values.itemsize}"), return_inverse=True)
    cells: list[str] = np.array(_format_numbers(unique_values.view(values.dtype)), object)[inverse_indices].tolist()
    return cells


def _format_numbers(numbers: Array) -> list[str]:
    """Return the shortest text for each of `numbers` that parses to the same value of its dtype."""
    return list(map(str, numbers.tolist() if numbers.dtype.kind in "iu" else numbers))


def _escape_formula(value: str | bytes) -> str:
    """Return `value` as text, with a leading apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    text = (value if isinstance(value, bytes) else encode_path(str(value))).decode("utf-8", "backslashreplace")
    return f"'{text}" if text.lstrip()[:1] in _FORMULA_PREFIXES or text[:1] in ("\t", "\r", "'") else text
