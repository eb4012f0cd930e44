"""The Python API for batches."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from slabcut.engine.batch.output_paths import resolve_sources
from slabcut.engine.batch.report import BatchError, BatchReport, ItemResult, ItemStatus, ProgressListener
from slabcut.engine.batch.runner import plan_batch, run_batch
from slabcut.engine.batch.sources import BatchSource, SourceTransform
from slabcut.engine.batch.state import BatchRequest
from slabcut.engine.errors import UsageError
from slabcut.engine.export_keywords import DatasetExportKeywords, expand_signature, reject_unknown_keywords
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.output_spec import parse_output_spec
from slabcut.engine.formatting import escape_text, format_array
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.runtime.process_pool import WorkerPool


@expand_signature(DatasetExportKeywords)
def export_many(
    sources: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    recipe: Recipe | str | os.PathLike[str] | None = None,
    *,
    stack: bool = False,
    skip_existing: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str = "auto",
    allow_missing: bool = False,
    allow_outside: bool = False,
    dry_run: bool = False,
    progress: Callable[[float, int], None] | None = None,
    cancel: threading.Event | None = None,
    **options: Unpack[DatasetExportKeywords],
) -> BatchReport:
    """Apply a recipe to each source and export the results, as `slabcut export` does.

    Parameters
    ----------
    sources : str, path, or iterable of them
        Files, `FILE::/path` datasets, or glob patterns of either.
    output : str or path
        The output path, whose suffix selects the format. It may contain `{stem}`, `{folder}` and `{dataset}`.
    recipe : Recipe, str or path, optional
        The recipe, or a recipe file. By default the sources are exported unchanged. With a `concat` step, they are
        joined into one output, and any error is raised at once.
    stack : bool
        Write one array with a new first axis, instead of one output for each source.
    skip_existing : bool
        Skip each output that is complete and has the fingerprint of this export.
    workers : int, optional
        The number of worker processes; by default one per core, at most 32. With 0, all runs in this process.
    scheduler : str, optional
        The address of a Dask scheduler whose workers run the batch. It excludes `workers`.
    device, allow_missing, allow_outside
        As for `open_dataset`.
    compression, chunks, packed, levels, fps, annotate, header, overwrite, verify, memory, dry_run, cancel
        As for `View.export`.
    pyramid, pyramid_method, shards, ome_version
        As for `View.export`.
    progress : callable, optional
        Called on this thread with the number of sources written, which may be fractional, and their total.

    Returns
    -------
    BatchReport
        The result for each source.

    Raises
    ------
    BatchError
        If any source failed. It is raised after the other sources are done, and has the report.
    UsageError
        If an argument is invalid, or two sources would have the same output.
    CancelledError
        If `cancel` was set. Complete outputs are kept.
    SlabcutError
        If a pattern matches nothing, or an output would modify a source.
    """
    reject_unknown_keywords("export_many", options, DatasetExportKeywords)
    if not isinstance(recipe, Recipe | str | os.PathLike | None):
        raise UsageError(f"`recipe` must be a Recipe, such as view.recipe, or a path; got {type(recipe).__name__}.")
    if not isinstance(sources, os.PathLike | Iterable):
        raise UsageError(f"`sources` must be paths or patterns; got {type(sources).__name__}.")
    resolved_recipe = recipe if isinstance(recipe, Recipe) else Recipe() if recipe is None else Recipe.load(recipe)
    export_options = ExportOptions.from_arguments(**options)
    transform = SourceTransform(resolved_recipe, device, allow_missing, allow_outside)
    batch = BatchRequest(
        str(parse_output_spec(output)), transform, export_options, stack, skip_existing, dry_run, workers, scheduler
    )
    patterns = [sources] if isinstance(sources, str | os.PathLike) else sources

    if resolved_recipe.concat_axis is not None:
        return _export_series(resolve_sources(patterns, "", stack=False), batch, dict(options), progress, cancel)

    def report_progress(activity: str, done_count: float, total_count: int) -> None:
        """Pass `done_count` and `total_count` to the caller's `progress`, only if `activity` is "writing"."""
        if progress and activity == "writing":
            progress(done_count, total_count)

    with WorkerPool() as worker_pool:
        pool = None if workers == 0 else worker_pool
        plan = plan_batch(resolve_sources(patterns, batch.output, stack=stack, pool=pool), batch, pool)
        report = run_batch(plan, ProgressListener(report_progress), cancel, pool)
    if report.failures:
        raise BatchError.from_report(report)
    return report


def _export_series(
    sources: list[BatchSource],
    batch: BatchRequest,
    options: dict[str, Any],
    progress: Callable[[float, int], None] | None,
    cancel: threading.Event | None,
) -> BatchReport:
    """Join and export `sources` as `batch` says, with the `options`, `progress` and `cancel` of `export_many`."""
    from slabcut.engine.series_export import SeriesExport

    start_time = time.perf_counter()
    series = SeriesExport.from_sources(sources, batch.transform, batch.output, stack=batch.stack)
    paths, notes, summary, export_text = series.request.paths, series.notes, "", None
    status: ItemStatus = "skipped"
    if not (batch.skip_existing and series.is_complete(options)):
        if batch.scheduler is not None and not batch.dry_run:
            report = series.run_on_cluster(batch.scheduler, options, cancel)
        else:
            on_bytes = progress and (lambda done, total: progress(len(paths) * done / max(total, 1), len(paths)))
            report = series.run(options | {"dry_run": batch.dry_run, "progress": on_bytes}, cancel)
        status, notes = "fits" if batch.dry_run else "written", notes + report.messages
        summary, export_text = format_array(report.layout, report.shape, report.dtype), str(report)
    outcomes = tuple(ItemResult(escape_text(str(path)), escape_text(batch.output), status, summary) for path in paths)
    return BatchReport(outcomes, time.perf_counter() - start_time, export_text, notes)
