"""Runs the export of a whole file: one atomic output, to which a container writer streams each array in turn."""

import os
import time
from dataclasses import dataclass, replace

import numpy as np

from slabcut.engine.errors import CancelledError, UsageError
from slabcut.engine.execution import reader
from slabcut.engine.execution.computed import count_input_bytes
from slabcut.engine.export import ArrayPass, ExportReport, PassRunner, ProgressCallback, translate_verification_errors
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions
from slabcut.engine.formats.container import ContainerWriter
from slabcut.engine.formats.dispatch import require_outside_source_stores
from slabcut.engine.formats.fingerprint import FINGERPRINT_ATTRIBUTE, compute_file_fingerprint
from slabcut.engine.formats.output_spec import FORMATS, OutputSpec
from slabcut.engine.formats.plan_metadata import add_provenance, describe_losses
from slabcut.engine.formats.registry import import_class, resolve_format
from slabcut.engine.model.layout import Layout
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.storage.atomic import create_parent_directory, iter_files, validate_output_path, write_atomically
from slabcut.engine.types import Shape
from slabcut.engine.wholefile.plan import FilePlan
from slabcut.engine.wholefile.plan_table import format_summary
from slabcut.engine.wholefile.planner import require_no_proposals

_AUXILIARY_DECODERS = {"NumPy", "CPU"}  # those of updated values and small arrays, which would only clutter a report


@dataclass(frozen=True)
class FileExportReport(ExportReport):
    """The description of a finished export of a whole file, or a dry run. The shape and type are the main array's."""

    contents: str = ""
    """The number of datasets that are cut, updated, copied and dropped, for display."""
    losses: tuple[str, ...] = ()
    """Sentences that say what the output lacks, or still takes from other files."""

    @property
    def messages(self) -> tuple[str, ...]:
        """`notes` and `losses`."""
        return (*self.notes, *self.losses)

    def __str__(self) -> str:
        """Return the line of an `ExportReport`, followed by `contents`."""
        return f"{super().__str__()}; {self.contents}"


def create_container_writer(plan: FilePlan, target: OutputSpec, options: ExportOptions) -> ContainerWriter:
    """Return the writer of `plan` for `target`. Raise `SlabcutError` if its format cannot hold the file."""
    format = resolve_format(target, options)
    if not format.container_writer_path:
        suffixes = ", ".join(other.suffixes[0] for other in FORMATS if other.container_writer_path)
        raise UsageError(f"{format.name} holds one array. A whole file needs one of {suffixes}.")
    if target.dataset_path:
        raise UsageError("A whole file keeps its own paths, so its output takes no path after '::'.")
    writer: ContainerWriter = import_class(format.container_writer_path)(plan, target, options)
    return writer


def export_plan(
    plan: FilePlan,
    target: OutputSpec,
    options: ExportOptions,
    context: ExecutionContext,
    progress: ProgressCallback | None = None,
    dry_run: bool = False,
) -> FileExportReport:
    """Write `plan`, which this may edit, atomically to `target`, and return the report.

    With `dry_run`, only validate the request. Raise `SlabcutError`, leaving `target` unchanged, if the request is
    invalid, a proposed link is undecided, the source changes, verification fails, or the export is canceled.
    """
    start_time, writer = time.perf_counter(), create_container_writer(plan, target, options)
    require_no_proposals(plan)
    path, is_directory, source_paths = target.path, writer.is_directory, plan.get_files()
    require_outside_source_stores(path, lambda: source_paths)
    if exists := os.path.exists(path):
        protected_paths = source_paths | plan.protected_files
        validate_output_path(path, overwrite=True, source_paths=protected_paths, is_directory=is_directory)
        writer.check_existing_output()
    if exists or options.temporary_token is None:
        validate_output_path(path, overwrite=options.overwrite, is_directory=is_directory)
    reader.validate_device_available(context)
    for entry in plan.written_entries:
        if entry.node.is_indirect and not entry.is_external:
            reader.validate_data_available(plan.get_expression(entry.path))
    if dry_run:
        return _create_report(writer)

    snapshot = plan.tree.identity.create_snapshot(source_paths)
    if plan.preparations:
        with snapshot.report_changes():
            for prepare in plan.preparations:
                prepare(context, options.memory)
        writer = create_container_writer(plan, target, options)
    add_provenance(plan)
    if fingerprint := compute_file_fingerprint(snapshot, plan.recipe, target, options):
        plan.set_attribute("/", FINGERPRINT_ATTRIBUTE, fingerprint)
    if options.temporary_token:
        create_parent_directory(path)
    total_bytes = (1 + options.verify) * sum(
        entry.nbytes if entry.is_selection else count_input_bytes(plan.get_expression(entry.path))
        for entry in plan.written_entries
        if not (entry.is_external or entry.node.is_dimension_only)
    )
    stream = _ArrayStream(context, options.memory, progress, total_bytes)
    with write_atomically(
        path, overwrite=options.overwrite, is_directory=is_directory, temporary_token=options.temporary_token
    ) as temporary_path:
        with snapshot.report_changes():
            writer.write(temporary_path, stream)
            if options.verify:
                stream.context = replace(context, read_spooled=None)  # a copy of the source would prove less
                with translate_verification_errors():
                    writer.verify(temporary_path, stream)
        snapshot.check_unchanged()
        stream.advance(total_bytes)
        stored_bytes = sum(file.stat().st_size for file in iter_files(temporary_path))
    return replace(
        _create_report(writer),
        stored_bytes=stored_bytes,
        seconds=time.perf_counter() - start_time,
        decoders=tuple(sorted(context.decoders - _AUXILIARY_DECODERS)),
        notes=tuple(context.notes),
        verified=options.verify,
    )


def is_file_complete(plan: FilePlan, target: OutputSpec, options: ExportOptions) -> bool:
    """Return whether `target` exists, is complete, and has the fingerprint that `export_plan` would give it."""
    writer = create_container_writer(plan, target, options)
    if not os.path.exists(target.path):
        return False
    snapshot = plan.tree.identity.create_snapshot(plan.get_files())
    fingerprint = compute_file_fingerprint(snapshot, plan.recipe, target, options)
    try:
        return bool(fingerprint) and writer.read_fingerprint() == fingerprint
    except CancelledError:
        raise
    except Exception:  # each library raises its own exception types for a damaged file
        return False


def _create_report(writer: ContainerWriter) -> FileExportReport:
    """Return the report of a dry run of `writer`. Its array is the main one, or else the first that is cut."""
    plan = writer.plan
    cut_paths = (
        entry.path for entry in plan.written_entries if entry.action == "cut" and not entry.node.is_dimension_only
    )
    main_path = plan.main_path if plan.is_written(plan.main_path) else next(cut_paths, "")
    main = plan.get_expression(main_path) if main_path else None
    return FileExportReport(
        str(writer.target),
        main.shape if main else (),
        main.dtype if main else np.dtype("u1"),
        main.layout if main else Layout(),
        writer.summary,
        contents=format_summary(plan.entries.values()),
        losses=tuple(describe_losses(plan)),
    )


@dataclass
class _ArrayStream:
    """The `ArrayStream` of one export. `total_bytes` is an estimate, which the reported progress never exceeds."""

    context: ExecutionContext
    memory: int
    progress: ProgressCallback | None
    total_bytes: int
    done_bytes: int = 0

    def run(self, expression: ArrayExpression, block_unit: Shape, encode: BlockEncoder) -> None:
        """Call `encode` in parallel on blocks of `expression` whose shapes are multiples of `block_unit`."""
        reader.measure_scale_ranges(expression, self.context, self.memory)
        array_pass, start_bytes = ArrayPass(expression, block_unit, ExportOptions(memory=self.memory)), self.done_bytes
        runner = PassRunner(
            array_pass, self.context, lambda done, _: self.advance(start_bytes + done - self.done_bytes)
        )
        runner.run_pass(encode)

    def advance(self, size_bytes: int) -> None:
        """Add `size_bytes` to the progress, and report it. Raise `CancelledError` if the export is canceled."""
        self.context.raise_if_cancelled()
        self.done_bytes = min(self.done_bytes + size_bytes, self.total_bytes)
        if self.progress:
            self.progress(self.done_bytes, self.total_bytes)
