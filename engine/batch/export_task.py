"""The task of a batch that exports one source to one output."""

import os
import threading
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from slabcut.engine.batch.output_paths import BatchItem
from slabcut.engine.batch.resume import is_output_complete
from slabcut.engine.batch.sources import SourceTransform
from slabcut.engine.config import config
from slabcut.engine.errors import OutputExistsError, SlabcutError
from slabcut.engine.execution.computed import count_input_bytes
from slabcut.engine.export import ProgressCallback, export_expression
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.file_dispatch import open_if_whole_file
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.registry import create_writer
from slabcut.engine.formatting import escape_text, format_shape
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.storage.atomic import remove_path
from slabcut.engine.view import View

if TYPE_CHECKING:
    from slabcut.engine.file_view import FileView


class ExportResult(NamedTuple):
    """The result of a successful `ExportTask`. `summary` describes the exported array."""

    target: OutputSpec
    summary: str
    is_skipped: bool = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ExportTask:
    """The picklable task that exports `item`, to `staged_path` if that is set.

    With `defer_large`, it returns None for a large source, which the caller then exports on all cores.
    """

    item: BatchItem
    transform: SourceTransform
    options: ExportOptions
    staged_path: Path | None
    skip_existing: bool
    dry_run: bool
    defer_large: bool
    progress: ProgressCallback | None = None

    def __call__(self, cancel: threading.Event) -> ExportResult | None:
        """Export the item, or skip it if `skip_existing` is set and its output is complete, and return the result.

        Return None for a large source if `defer_large` is set. Raise `OutputExistsError` if the output may not be
        replaced.
        """
        context = ExecutionContext(self.transform.device, cancel)
        if file_view := open_whole_file(self.transform, self.item):
            with file_view:
                return self.export_whole_file(context, file_view)
        with self.transform.open_transformed(self.item.source, cancel) as view:
            return self.export_view(context, view)

    def export_view(self, context: ExecutionContext, view: View) -> ExportResult | None:
        """Export or skip the item, whose result is `view`, in `context`, as `__call__` does."""
        target, options = self.item.target, self.options
        expression, write = view.expression, partial(export_expression, view.expression, view.recipe)
        if target.format.is_rendered:  # its frames may go into a directory with another name
            target = create_writer(expression, target, options).target
        if self.skip_existing and is_output_complete(expression, view.recipe, self.item.target, options, context):
            return ExportResult(target, expression.summary, is_skipped=True)
        if self.defer_large and not self.dry_run and _is_large(expression):
            return None
        try:
            if self.staged_path:
                if os.path.lexists(target.path):  # the export itself makes the other checks
                    write(self.item.target, options, context, dry_run=True)
                remove_path(self.staged_path)  # a cluster runs a task again if it has lost the result
                report = write(replace(target, path=self.staged_path), options, context, self.progress)
            else:
                report = write(self.item.target, options, context, self.progress, self.dry_run)
        except OutputExistsError:
            raise self._create_exists_error(target) from None
        return ExportResult(target, expression.summary, notes=report.messages)

    def export_whole_file(self, context: ExecutionContext, view: "FileView") -> ExportResult | None:
        """Export or skip the item, whose whole file after the recipe is `view`, in `context`, as `__call__` does."""
        from slabcut.engine.file_export import export_plan, is_file_complete
        from slabcut.engine.wholefile.plan_table import format_summary

        target = self.item.target
        if self.defer_large and not self.dry_run and view.tree.nbytes > config.large_source_bytes:
            return None
        plan = view.plan(cancel=context.cancel)
        main_entry, shape_text = plan.entries.get(plan.main_path), ""
        if main_entry and main_entry.shape is not None and plan.is_written(main_entry.path):
            shape_text = f"{escape_text(main_entry.node.name)} {format_shape(main_entry.shape)}; "
        if self.skip_existing and is_file_complete(plan, target, self.options):
            return ExportResult(target, shape_text + format_summary(plan.entries.values()), is_skipped=True)
        if main_entry and 0 in (main_entry.shape or ()) and 0 not in (main_entry.node.shape or ()):
            raise SlabcutError(f"The result is empty: the recipe selects nothing of {escape_text(plan.main_path)}.")
        try:
            report = export_plan(plan, target, self.options, context, self.progress, self.dry_run)
        except OutputExistsError:
            raise self._create_exists_error(target) from None
        return ExportResult(target, shape_text + report.contents, notes=report.messages)

    def _create_exists_error(self, target: OutputSpec) -> OutputExistsError:
        """Return the error for a `target` that exists and may not be replaced, with the options that would help."""
        reason = "exists, but is incomplete or not provably from this source state, recipe and options"
        advice = "Use overwrite to replace it" + ", or skip-existing to resume" * (not self.skip_existing)
        return OutputExistsError(f"{target} {reason if self.skip_existing else 'exists'}. {advice}.")


def open_whole_file(transform: SourceTransform, item: BatchItem) -> "FileView | None":
    """Return the file of `item` after `transform` if it is exported whole, or else None. Raise its listing error."""
    if item.source.error:
        raise item.source.error
    options = {name: getattr(transform, name) for name in ("device", "allow_missing", "allow_outside")}
    return open_if_whole_file(item.source.file, item.source.dataset, transform.recipe, item.target, **options)


def _is_large(expression: ArrayExpression) -> bool:
    """Return whether `expression`, its input or four of its source chunks exceed `config.large_source_bytes`."""
    return (
        max(expression.nbytes, count_input_bytes(expression), 4 * expression.source.metadata.chunk_bytes)
        > config.large_source_bytes
    )
