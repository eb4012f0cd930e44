"""`slabcut export`."""

import argparse
import contextlib
import inspect
import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slabcut.app.cli.progress import ProgressLine
from slabcut.app.cli.recipe_format import parse_recipe_options
from slabcut.engine import Recipe, UsageError, View, open_dataset
from slabcut.engine.errors import DeviceWarning
from slabcut.engine.file_dispatch import open_if_whole_file
from slabcut.engine.formats.output_spec import parse_output_spec
from slabcut.engine.formatting import escape_text, format_progress
from slabcut.engine.indexing.index_list import AxisIndices
from slabcut.engine.indexing.list_selector import ListSelector
from slabcut.engine.indexing.text_input import parse_numbers, parse_shape
from slabcut.engine.operators.image_decoding import explain_image_rows
from slabcut.engine.operators.registry import OPERATORS
from slabcut.engine.regions.output_names import expand_region
from slabcut.engine.runtime.watchdog import register_cleanup
from slabcut.engine.storage.atomic import remove_stale_temporaries

if TYPE_CHECKING:
    from slabcut.engine.export import ExportReport
    from slabcut.engine.file_view import FileView


def run_export(options: argparse.Namespace) -> int:
    """Run the export or batch that the parsed `options` describe, and return the exit status.

    Raise `UsageError` if a required output is missing, or is the same file as the recipe to save.
    """
    if options.output is None and not (options.dry_run or options.save_recipe):
        raise UsageError("export needs an output, such as -o cut.h5.")
    if (
        options.save_recipe
        and options.output
        and os.path.realpath(options.save_recipe) == os.path.realpath(options.output)
    ):
        raise UsageError("The recipe and the output need different names.")
    recipe, source = _build_recipe(options), options.sources[0]
    export_options = {
        **{name: getattr(options, name) for name in ("compression", "packed", "fps", "overwrite", "verify", "memory")},
        **{name: getattr(options, name) for name in ("pyramid", "pyramid_method", "shards", "ome_version")},
        "chunks": None if options.chunks is None else parse_shape(options.chunks),
        "annotate": options.annotate,
        **({"header": True} if options.header else {}),
        "levels": None if options.levels is None else parse_numbers(options.levels),
    }
    if recipe.concat_axis is not None:
        _export_series(recipe, export_options, options)
        return 0
    is_batch_requested = options.stack or options.skip_existing or options.scheduler is not None or options.sources[1:]
    # Imports dominate a short export, so the batch modules are imported only if they may be needed.
    if is_batch_requested or "{" in (options.output or "") or set("*?[") & set(source):
        from slabcut.app.cli.commands import batch
        from slabcut.engine.runtime.process_pool import WorkerPool

        with WorkerPool() as worker_pool:
            pool = None if options.workers == 0 else worker_pool
            sources = batch.resolve_cli_sources(options, recipe, pool)
            if is_batch_requested or batch.is_batch(sources, options):
                return batch.run_batch_export(sources, recipe, export_options, options, pool)
        source = sources[0].text
    if options.output is not None:
        register_cleanup(partial(_remove_temporary_files, options.output, list(recipe.regions)))
    _export_single_source(source, recipe, export_options, options)
    return 0


def _remove_temporary_files(output: str, region_names: list[str]) -> None:
    """Remove the temporary files that a dead process left while exporting to `output`, for any of `region_names`."""
    with contextlib.suppress(UsageError):
        template = parse_output_spec(output)
        for target in [expand_region(template, name) for name in region_names] or [template]:
            for path in map(Path, map(os.path.realpath, (target.path, target.frames_directory))):
                remove_stale_temporaries(path.parent, [path.name])


def _export_single_source(
    source: str, recipe: Recipe, export_options: dict[str, Any], options: argparse.Namespace
) -> None:
    """Export `recipe` of `source`, and print the report.

    `export_options` are keywords of `View.export`. The recipe is saved first if `options.save_recipe` is set. A dry run
    prints the resolved selection and writes no output. Without an output, only the result's summary is printed.
    """
    permissions = {"allow_missing": options.allow_missing, "allow_outside": options.allow_outside}
    target = None if options.output is None else parse_output_spec(options.output)
    if file_view := open_if_whole_file(source, None, recipe, target, device=options.device, **permissions):
        with file_view:
            _export_whole_file(file_view, recipe, export_options, options)
        return
    with open_dataset(source, device=options.device, **permissions) as source_view:
        _export_dataset(source_view, recipe, export_options, options)


def _export_series(recipe: Recipe, export_options: dict[str, Any], options: argparse.Namespace) -> None:
    """Export `recipe` of the sources in `options`, joined along one axis, with the keywords `export_options`."""
    from slabcut.app.cli.commands.batch import resolve_cli_sources
    from slabcut.engine.batch.sources import SourceTransform
    from slabcut.engine.series_export import SeriesExport

    sources = resolve_cli_sources(options, recipe, None)
    transform = SourceTransform(recipe, options.device, options.allow_missing, options.allow_outside)
    series = SeriesExport.from_sources(sources, transform, options.output, stack=options.stack)
    for note in series.notes:
        print(f"slabcut: {note}", file=sys.stderr)
    if options.skip_existing and series.is_complete(export_options):
        print(f"{escape_text(options.output)}: skipped as done")
        return
    is_remote = options.scheduler is not None and options.output is not None and not options.dry_run
    if options.output is not None:
        register_cleanup(partial(_remove_temporary_files, options.output, list(recipe.regions)))
    if is_remote:
        if options.save_recipe:
            recipe.save(options.save_recipe, overwrite=options.overwrite)
        _run_and_report(lambda progress: series.run_on_cluster(options.scheduler, export_options))
        return
    with series.open_source() as source:
        if isinstance(source, View):
            _export_dataset(source, recipe, export_options, options)
        else:
            _export_whole_file(source.apply(recipe), recipe, export_options, options)


def _export_dataset(
    source_view: View, recipe: Recipe, export_options: dict[str, Any], options: argparse.Namespace
) -> None:
    """Export `recipe` of `source_view` with the keywords `export_options`, as the parsed `options` say."""
    with explain_image_rows(source_view.expression, recipe):
        view = source_view.apply(recipe)
    results = {f"region {name}": item for name, item in view.split_regions().items()} or {"result": view}
    for label, result in results.items():
        if source_view.size and not result.size:
            subject, summaries = "cut" if result is view else label, (source_view, result)
            change = " became ".join(item.expression.summary for item in summaries)
            print(f"slabcut: The {subject} is empty: {change}.", file=sys.stderr)
    export_view = partial(view.export, options.output, **export_options)
    if options.save_recipe:
        if options.output is not None:
            export_view(dry_run=True)  # an invalid export must not save the recipe
        recipe.save(options.save_recipe, overwrite=options.overwrite)
    for label, result in results.items():
        if options.dry_run:
            print(f"{label}\n" * (result is not view) + _format_resolved_selection(result))
        if options.output is None:
            print(f"{label}: {result.expression.summary}")
    if options.output is None:
        return
    _run_and_report(partial(export_view, dry_run=options.dry_run))


def _export_whole_file(
    view: "FileView", recipe: Recipe, export_options: dict[str, Any], options: argparse.Namespace
) -> None:
    """Export `view`, the whole file after `recipe`, and print the report. Without writing, print the plan too.

    `export_options` are keywords of `View.export`. The recipe is saved first if `options.save_recipe` is set.
    """
    export_options = {name: value for name, value in export_options.items() if value is not None}
    if names := export_options.keys() - inspect.signature(view.export).parameters.keys():
        raise UsageError(f"--{min(names).replace('_', '-')} applies to one dataset, not to a whole file.")
    if options.dry_run or options.output is None:
        for name, region_view in (view.split_regions() or {"": view}).items():
            print(f"region {name}\n" * bool(name) + str(region_view.plan()), flush=True)
    export_view = partial(view.export, options.output, **export_options)
    if options.save_recipe:
        if options.output is not None:
            export_view(dry_run=True)  # an invalid export must not save the recipe
        recipe.save(options.save_recipe, overwrite=options.overwrite)
    if options.output is not None:
        _run_and_report(partial(export_view, dry_run=options.dry_run))


def _run_and_report(export: "Callable[..., ExportReport]") -> None:
    """Call `export` with a progress callback, and print its messages and its report."""
    with warnings.catch_warnings(action="ignore", category=DeviceWarning), ProgressLine() as progress_line:
        report = export(progress=partial(_show_progress, progress_line, time.monotonic()))
    for note in report.messages:
        print(f"slabcut: {note}", file=sys.stderr)
    print(report)


def _show_progress(progress_line: ProgressLine, start_time: float, done_bytes: int, total_bytes: int) -> None:
    """Draw the progress of an export that began at the monotonic `start_time`, if a refresh is due."""
    if progress_line.is_refresh_due:
        progress_line.show_text(format_progress(done_bytes, total_bytes, time.monotonic() - start_time))


def _build_recipe(options: argparse.Namespace) -> Recipe:
    """Return the steps of the operator `options`, with those of `--recipe` after the ones that describe the source."""
    steps = parse_recipe_options(vars(options)).steps
    if options.recipe is None:
        return Recipe(steps)
    is_json = options.recipe.lstrip().startswith("{") and '"' in options.recipe
    loaded_recipe = Recipe.from_json(options.recipe) if is_json else Recipe.load(options.recipe)
    prefix_step_count = sum(OPERATORS[step.op].precedes_recipe for step in steps)
    recipe = Recipe(steps[:prefix_step_count] + loaded_recipe.steps + steps[prefix_step_count:])
    return recipe.with_concat_axis(recipe.concat_axis)  # --concat replaces the loaded step


def _format_resolved_selection(view: View) -> str:
    """Return, for `--dry-run`, the indices and coordinates that `view` selects on each axis of its source."""
    from slabcut.engine.execution.computed import list_computed_sources

    expression = view.expression
    if computed_sources := list_computed_sources(expression):  # the later steps have indices of their own
        expression = computed_sources[0].input_expression
    lines = [f"source: {expression.source.metadata.name}"]
    for axis, coordinate_index in enumerate(expression.source.metadata.create_coordinate_indexes()):
        axis_range, extent = expression.ranges[axis], coordinate_index.extent
        if (origin := expression.longitude_origins.get(axis)) is not None:
            coordinate_index = coordinate_index.shift_longitudes(origin)
        label = coordinate_index.format_label(axis_range)
        coordinates = "; " + f"{coordinate_index.name} {label}".lstrip() if label else ""
        if axis not in expression.axis_order:
            lines.append(f"  axis {axis}: index {axis_range[0]} of {extent:,}, squeezed{coordinates}")
            continue
        letter = escape_text(expression.layout[expression.axis_order.index(axis)]) if expression.layout else ""
        name = f"axis {axis} ({letter})" if letter else f"axis {axis}"
        lines.append(f"  {name}: {_format_indices(axis_range)} of {extent:,}, giving {len(axis_range):,}{coordinates}")
    return "\n".join(lines)


def _format_indices(indices: AxisIndices) -> str:
    """Return `indices` as a range or a list, which is abbreviated if it is long."""
    if isinstance(indices, range):
        stop = "" if indices.stop < 0 and indices.step < 0 else indices.stop
        return f"{indices.start}:{stop}" + f":{indices.step}" * (indices.step != 1)
    if len(text := str(ListSelector.from_indices(indices))) <= 80 and "packed" not in text:
        return text
    return f"[{','.join(map(str, indices[:8]))},...,{indices[-1]}]"
