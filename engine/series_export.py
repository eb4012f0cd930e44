"""Exports sources with a recipe that joins them, locally or as one task of a cluster."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from slabcut.engine.batch.executors.base import iter_results
from slabcut.engine.batch.output_paths import find_placeholders
from slabcut.engine.batch.resume import is_output_complete
from slabcut.engine.batch.sources import BatchSource, SourceTransform
from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.export import ExportReport
from slabcut.engine.file_export import is_file_complete
from slabcut.engine.file_view import FileView
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.output_spec import OutputSpec, parse_output_spec
from slabcut.engine.formats.registry import get_writer_class
from slabcut.engine.formatting import escape_text
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.regions.output_names import expand_region
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.signals import defer_interrupt
from slabcut.engine.series_api import SeriesRequest, create_series_request
from slabcut.engine.storage.atomic import create_temporary_token
from slabcut.engine.view import View
from slabcut.engine.wholefile.series.tree import SERIES_NAME_PREFIX


@dataclass(frozen=True)
class SeriesExport:
    """The picklable export of `recipe` on the series `request` to `target`, which is None if nothing is written."""

    request: SeriesRequest
    recipe: Recipe
    target: OutputSpec | None
    device: str
    notes: tuple[str, ...] = ()
    """Messages for the user about the sources."""

    @classmethod
    def from_sources(
        cls, sources: Sequence[BatchSource], transform: SourceTransform, output: str | None, *, stack: bool
    ) -> "SeriesExport":
        """Return the export of `sources` to `output`. The recipe of `transform` must have a `concat` step.

        Raise `UsageError` if `stack` is set, or if `output` has a placeholder for each source.
        """
        recipe, axis = transform.recipe, transform.recipe.concat_axis
        assert axis is not None
        if stack:
            raise UsageError("concat joins along an existing axis, and stack along a new one. Choose one.")
        if placeholders := find_placeholders(output or ""):
            raise UsageError(
                f"concat writes one output, so its name has no {{{min(placeholders)}}}. To cut each source by itself, "
                "remove that option or recipe step."
            )
        target = None if output is None else parse_output_spec(output)
        members = [source for source in sources if not (target and _is_previous_output(source.file, target))]
        arguments = {step.op: step.arguments for step in reversed(recipe.steps)}
        request = create_series_request(
            members,
            axis,
            None,
            arguments.get("with_values", {}).get("values"),
            arguments.get("with_layout", {}).get("layout"),
            transform.allow_missing,
            transform.allow_outside,
        )
        note = f"Left out of the sources: the earlier output {escape_text(target.path.name if target else '')}."
        return cls(request, recipe, target, transform.device, (note,) * (len(members) < len(sources)))

    def open_source(self) -> View | FileView:
        """Open the series without the recipe: whole if the recipe or the output's suffix says so."""
        convention = self.target.format.convention if self.target else ""
        if self.recipe.is_whole_file or self.request.is_bare_file_of(convention):
            return self.request.open_file(self.device)
        return self.request.open_dataset(self.device)

    def is_complete(self, export_options: dict[str, Any]) -> bool:
        """Return whether the output exists as an export with the keywords `export_options` would write it."""
        if self.target is None:
            return False
        options = ExportOptions.from_arguments(**export_options)
        with self.open_source() as source:
            result, context = source.apply(self.recipe), ExecutionContext(self.device)
            regions: Mapping[str, View | FileView] = result.split_regions()
            outputs = [(view, expand_region(self.target, name)) for name, view in regions.items()]
            return all(
                is_file_complete(view.plan(), target, options)
                if isinstance(view, FileView)
                else is_output_complete(view.expression, view.recipe, target, options, context)
                for view, target in outputs or [(result, self.target)]
            )

    def run_on_cluster(
        self, scheduler: str, export_options: dict[str, Any], cancel: threading.Event | None = None
    ) -> ExportReport:
        """Run the export with the keywords `export_options` as one task of the Dask `scheduler`, until `cancel`."""
        from slabcut.engine.batch.executors.cluster import connect_cluster

        assert self.target
        target, cancel = replace(self.target, path=self.target.path.absolute()), cancel or threading.Event()
        task = partial(replace(self, target=target).run, export_options)
        with defer_interrupt(cancel), connect_cluster(scheduler, target.path, create_temporary_token()) as executor:
            [(_, result)] = iter_results(executor, [(0, task)], cancel)
        if isinstance(result, SlabcutError):
            raise result
        return result

    def run(self, export_options: dict[str, Any], cancel: threading.Event | None) -> ExportReport:
        """Export the series with the keywords `export_options` until `cancel` is set, and return the report."""
        keywords = {name: value for name, value in export_options.items() if value is not None}
        with self.open_source() as source:
            return source.apply(self.recipe).export(str(self.target), cancel=cancel, **keywords)


def _is_previous_output(file: str, target: OutputSpec) -> bool:
    """Return whether the source `file` is `target` as an export of a series wrote it, which a pattern may match."""
    is_target = os.path.realpath(file) == os.path.realpath(target.path)
    return is_target and get_writer_class(target.format).read_source_name(target).startswith(SERIES_NAME_PREFIX)
