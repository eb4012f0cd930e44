"""Validates and runs the export of a whole file that the export dialog describes."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from slabcut.app.gui.controllers.export.export_request import describe_regions
from slabcut.app.gui.controllers.export.file_planner import FilePlanner
from slabcut.app.gui.models.document import Dataset
from slabcut.engine import Recipe, SlabcutError
from slabcut.engine.export import ExportReport, ProgressCallback
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.output_spec import parse_output_spec
from slabcut.engine.formatting import format_bytes
from slabcut.engine.regions.output_names import expand_region, validate_region_output
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.storage.atomic import create_temporary_token
from slabcut.widgets.dialogs.export_dialog import ExportForm


class FileExportRequest(NamedTuple):
    """The export of `recipe` on the whole file of `dataset`, as `form` specifies."""

    dataset: Dataset
    recipe: Recipe
    form: ExportForm
    regions_recipe: Recipe | None = None
    """The recipe that is exported if there are named regions. `recipe` is then that of the active one."""

    def validate(
        self, planner: FilePlanner, context: ExecutionContext, send_plan: Callable[[Any], None]
    ) -> tuple[str, str]:
        """Return the summary of the export and a text with its size. Raise `SlabcutError` if it is invalid.

        `send_plan` first receives the description of the plan, which `planner` creates in `context`.
        """
        from slabcut.engine.file_export import export_plan

        plan, description = planner.get_plan(self.dataset, self.recipe, self.form.format, context)
        send_plan(description)
        if plan.proposals:
            raise SlabcutError("Confirm or reject the proposed links first.")
        options = ExportOptions.from_arguments(**self.form.to_options())
        target, region_lines = parse_output_spec(self.form.output), []
        if self.regions_recipe:
            file = planner.apply_recipe(self.regions_recipe)
            region_lines = describe_regions(file.write(target, options, context, dry_run=True))
            target = expand_region(target, next(iter(self.regions_recipe.regions)))
            options = replace(options, temporary_token=create_temporary_token())  # its directory may not exist yet
        else:
            validate_region_output(target, ())
        report = export_plan(plan, target, options, context, dry_run=True)
        size_bytes = sum(
            entry.nbytes if entry.is_selection else plan.get_expression(entry.path).nbytes
            for entry in plan.written_entries
            if not (entry.is_external or entry.node.is_dimension_only)
        )
        summary = "\n".join([*region_lines, f"Result: {report.contents}. Written as {report.format}", *report.losses])
        return (
            summary,
            f"Size before compression: about {format_bytes(size_bytes)}"
            + " for the selected region" * bool(region_lines),
        )

    def run(self, device: str, progress: ProgressCallback, cancel: threading.Event | None) -> ExportReport:
        """Export from a new view of the file on `device`, with `progress` and `cancel`, and return the report."""
        options = ExportOptions.from_arguments(**self.form.to_options())
        with self.dataset.open_whole_file(device) as file:
            recipe, series = self.regions_recipe or self.recipe, self.dataset.series
            view = file.apply(recipe.with_concat_axis(series.concat_axis if series else None))
            context = ExecutionContext(device, cancel)
            return view.write(parse_output_spec(self.form.output), options, context, progress)
