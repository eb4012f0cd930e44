"""Runs an export: reads and encodes blocks on all cores, and renames the output into place once it is complete."""

import contextlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.execution.computed import count_input_bytes, list_notes
from slabcut.engine.execution.masks import require_unambiguous_no_data
from slabcut.engine.execution.scheduler import BlockConstraints
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions, StoreCallback, Writer
from slabcut.engine.formats.dispatch import require_outside_source_stores
from slabcut.engine.formats.fingerprint import FINGERPRINT_ATTRIBUTE, compute_fingerprint, create_source_snapshot
from slabcut.engine.formats.metadata import OutputMetadata, create_output_metadata
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.registry import create_writer, resolve_format
from slabcut.engine.formatting import escape_text, format_array, format_bytes
from slabcut.engine.model.layout import Layout
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.storage.atomic import (
    create_parent_directory,
    iter_files,
    serialize_updates,
    validate_output_path,
    write_atomically,
)
from slabcut.engine.types import Array, DType, Shape, Slices

ProgressCallback: TypeAlias = Callable[[int, int], None]
"""Called on the exporting thread with the processed and total byte counts. Verification doubles the total."""
OutputWriteFunction: TypeAlias = Callable[[Writer, Path, OutputMetadata, Callable[[int], None]], None]
"""Writes the temporary output in place of this process's threads, and reports each region's size to the callback."""

_MAX_REPORTED_NAMES = 20


@dataclass(frozen=True)
class ExportReport:
    """The description of a finished export or a dry run."""

    output: str
    shape: Shape
    dtype: DType
    layout: Layout
    format: str
    """The format and its settings, for display."""
    stored_bytes: int | None = None
    """The size of the output file or directory, or None after a dry run."""
    seconds: float = 0.0
    decoders: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What the operators dropped or assumed, and why work that was requested on the GPU ran on the CPU."""
    verified: bool = False
    dropped: tuple[str, ...] = ()
    """The names of the source's attributes and variables that the output lacks."""

    @property
    def messages(self) -> tuple[str, ...]:
        """`notes`, and a sentence that names what was `dropped`, if anything was."""
        if not self.dropped:
            return self.notes
        shown_names, other_names = self.dropped[:_MAX_REPORTED_NAMES], self.dropped[_MAX_REPORTED_NAMES:]
        remainder = f" and {len(other_names):,} more" if other_names else ""
        return (
            *self.notes,
            escape_text(f"Metadata that the output does not keep: {', '.join(shown_names)}{remainder}."),
        )

    def __str__(self) -> str:
        """Return a line with the output, array and format and, unless it was a dry run, the stored size and time."""
        size_text = format_bytes(math.prod(self.shape) * self.dtype.itemsize)
        array_text = format_array(self.layout, self.shape, self.dtype)
        text = escape_text(f"{self.output}: {array_text}, {size_text} as {self.format}")
        if self.stored_bytes is None:
            return text
        decoder_text = f" ({' and '.join(self.decoders)})" if self.decoders else ""
        status_text = "written and verified" if self.verified else "written"
        return f"{text}; {format_bytes(self.stored_bytes)} {status_text} in {self.seconds:.2f} s{decoder_text}"


def export_expression(
    expression: ArrayExpression,
    recipe: Recipe,
    target: OutputSpec,
    options: ExportOptions,
    context: ExecutionContext,
    progress: ProgressCallback | None = None,
    dry_run: bool = False,
    write_output: OutputWriteFunction | None = None,
) -> ExportReport:
    """Write the values of `expression` atomically to `target`, and record `recipe` in the output's metadata.

    With `dry_run`, only validate the request. `write_output`, if given, replaces the write pass. Return the report.
    Raise `SlabcutError`, leaving `target` unchanged, if the request is invalid, the source changes, verification fails,
    or the export is canceled.
    """
    writer = create_writer(expression, target, options)
    path, is_directory, overwrite = writer.target.path, writer.is_directory, options.overwrite
    require_outside_source_stores(path, expression.source.get_files)
    needs_lock = target.dataset_path is not None and not dry_run  # other exports may add datasets to the same output
    if needs_lock:
        if options.temporary_token:
            create_parent_directory(path)
        validate_output_path(path, overwrite=True, is_directory=is_directory)
    with serialize_updates(path, context.cancel) if needs_lock else contextlib.nullcontext():
        start_time, is_update = time.perf_counter(), False
        if exists := os.path.exists(path):
            expression.source.metadata.read_auxiliary_variables()  # their files count as sources too
            validate_output_path(
                path, overwrite=True, source_paths=expression.source.get_files(), is_directory=is_directory
            )
            is_update = writer.check_existing_output()
            overwrite = is_update or overwrite
        if exists or options.temporary_token is None:
            validate_output_path(path, overwrite=overwrite, is_directory=is_directory)
        report = ExportReport(str(writer.target), expression.shape, expression.dtype, expression.layout, writer.summary)
        report = replace(report, notes=tuple(list_notes(expression)))
        reader.validate_device_available(context)
        reader.validate_data_available(expression)
        create_metadata = partial(create_output_metadata, expression, recipe, resolve_format(target, options))
        if dry_run:
            return replace(report, dropped=writer.complete_metadata(create_metadata(context.cancel), None).dropped)

        snapshot = create_source_snapshot(expression)
        pass_runner = PassRunner(writer, context, progress)
        with snapshot.report_changes():
            reader.measure_scale_ranges(expression, context, options.memory)
            writer.prepare(context)
            output_metadata = writer.complete_metadata(create_metadata(context.cancel), context)
        if fingerprint := compute_fingerprint(snapshot, expression, recipe, writer.target, options):
            attributes = {**output_metadata.attributes, FINGERPRINT_ATTRIBUTE: fingerprint}
            output_metadata = output_metadata._replace(attributes=attributes)
        if options.temporary_token:
            create_parent_directory(path)
        with write_atomically(
            path,
            overwrite=overwrite,
            is_directory=is_directory,
            temporary_token=options.temporary_token,
            is_update=is_update,
        ) as temporary_path:
            if overwrite and os.path.exists(path):
                writer.check_existing_output()  # the output may have changed while ranges were measured
            with snapshot.report_changes():
                if write_output:
                    write_output(writer, temporary_path, output_metadata, pass_runner.add_progress)
                else:
                    with writer.open(temporary_path, output_metadata) as encode:
                        pass_runner.run_pass(encode)
                if options.verify:
                    pass_runner.verify_output(temporary_path)
            snapshot.check_unchanged()
            if fingerprint:
                writer.attach_fingerprint(temporary_path, fingerprint)
            context.raise_if_cancelled()
            stored_bytes = sum(file.stat().st_size for file in iter_files(temporary_path))
    return replace(
        report,
        format=writer.summary,
        stored_bytes=stored_bytes,
        seconds=time.perf_counter() - start_time,
        decoders=tuple(sorted(context.decoders)),
        notes=(*report.notes, *context.notes),
        verified=options.verify,
        dropped=output_metadata.dropped,
    )


class ArrayPass(NamedTuple):
    """What a `PassRunner` needs of a `Writer`, for one array of an output that has several."""

    expression: ArrayExpression
    block_unit: Shape
    options: ExportOptions
    requires_order: bool = False


@contextlib.contextmanager
def translate_verification_errors() -> Iterator[None]:
    """Convert any error from reading an output back in the block to a `SlabcutError`."""
    try:
        yield
    except SlabcutError:
        raise
    except Exception as error:  # each library raises its own exception types for a damaged file
        raise SlabcutError(escape_text(f"The output cannot be read back, so it was not kept: {error}.")) from error


class PassRunner:
    """Streams the blocks of `writer.expression`, once to write and once to verify, and reports progress over both."""

    def __init__(
        self, writer: Writer | ArrayPass, context: ExecutionContext, progress: ProgressCallback | None = None
    ) -> None:
        """Prepare to read the blocks of `writer` in `context`. `progress` receives the processed and total bytes."""
        self._writer, self._context = writer, context
        self._progress = progress or (lambda done_bytes, total_bytes: None)
        self._done_bytes = self._read_input_bytes = 0
        self._input_bytes = count_input_bytes(writer.expression)

    def _report_progress(self) -> None:
        """Call the progress callback with bytes of input, since a reduction reads for long before it has a block."""
        total_bytes = self._input_bytes * (1 + self._writer.options.verify)
        finished_bytes = self._done_bytes * self._input_bytes // max(1, self._writer.expression.nbytes)
        self._progress(min(total_bytes, max(finished_bytes, self._read_input_bytes)), total_bytes)

    def add_progress(self, size_bytes: int) -> None:
        """Add `size_bytes` to the processed byte count, and call the progress callback."""
        self._done_bytes += size_bytes
        self._report_progress()

    def run_pass(self, encode: BlockEncoder) -> None:
        """Call `encode` on every block in parallel, and run the store callbacks that it returns one at a time.

        The callbacks run in block order if the writer requires that. Progress is reported on the calling thread.
        """
        writer, calling_thread, lock = self._writer, threading.current_thread(), threading.Lock()
        pending_stores: dict[int, tuple[StoreCallback | None, int]] = {}
        arrival_counter, next_index = itertools.count(), 0
        checks_no_data = isinstance(writer, ArrayPass) or writer.target.format.declares_no_data

        def process_block(block_index: int, slices: Slices, values: Array) -> None:
            """Encode one block, run the store callbacks that are due, and report progress if on the calling thread."""
            nonlocal next_index
            if checks_no_data:
                require_unambiguous_no_data(writer.expression, slices, values, self._context)
            entry = (encode(slices, values), values.nbytes)
            with lock:
                pending_stores[block_index if writer.requires_order else next(arrival_counter)] = entry
                while next_index in pending_stores:
                    store, size_bytes = pending_stores.pop(next_index)
                    if store:
                        store()
                    next_index, self._done_bytes = next_index + 1, self._done_bytes + size_bytes
            if threading.current_thread() is calling_thread:
                self._report_progress()

        def add_input(size_bytes: int) -> None:
            """Count `size_bytes` that a computed source has read, and report progress if on the calling thread."""
            with lock:
                self._read_input_bytes += size_bytes
            if threading.current_thread() is calling_thread:
                self._report_progress()

        self._report_progress()
        context = replace(self._context, on_input_read=add_input)
        constraints = BlockConstraints(writer.block_unit, writer.requires_order, writer.options.memory)
        reader.read_blocks(writer.expression, context, process_block, constraints)
        self._report_progress()

    def verify_output(self, path: Path) -> None:
        """Compare the output at `path` with the source. Raise `SlabcutError` if it differs or is unreadable."""
        assert isinstance(self._writer, Writer)
        self._context = replace(self._context, read_spooled=None)  # a copy of the source would prove less
        with translate_verification_errors(), self._writer.open_for_verification(path) as verify_block:
            self.run_pass(verify_block)
