"""`slabcut export` with many sources, or on a cluster."""

import argparse
import locale
import logging
import sys
from typing import Any

from slabcut.app.cli.hints import format_flag_hint
from slabcut.app.cli.progress import ProgressLine
from slabcut.engine import Recipe, UsageError
from slabcut.engine.batch.output_paths import find_placeholders, resolve_sources
from slabcut.engine.batch.report import ItemResult, ProgressFormatter, ProgressListener
from slabcut.engine.batch.runner import plan_batch, run_batch
from slabcut.engine.batch.sources import BatchSource, SourceTransform, get_natural_path_key
from slabcut.engine.batch.state import BatchRequest
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.dispatch import is_source_path, split_source
from slabcut.engine.runtime.process_pool import WorkerPool


def resolve_cli_sources(options: argparse.Namespace, recipe: Recipe, pool: WorkerPool | None) -> list[BatchSource]:
    """Expand the patterns in `options.sources` for `recipe`. Workers of `pool` list the files if there are several."""
    is_joined = options.stack or recipe.concat_axis is not None
    patterns = _restore_natural_order(options.sources) if is_joined and not options.keep_order else options.sources
    # With one file, the command's watchdog reports a failure, and no other source is lost.
    is_one_file = len(patterns) == 1 and is_source_path(split_source(patterns[0])[0])
    return resolve_sources(patterns, options.output or "", stack=options.stack, pool=None if is_one_file else pool)


def _restore_natural_order(patterns: list[str]) -> list[str]:
    """Return `patterns` in natural order if they are files in a shell's sort order, or else unchanged.

    A shell expands `run_*` to run_1, run_10, run_2, and a stack must not depend on whether the pattern was quoted.
    Reordering prints a notice to standard error.
    """
    naturally_sorted = sorted(patterns, key=get_natural_path_key)
    if len(patterns) < 3 or patterns == naturally_sorted or not all(map(is_source_path, patterns)):
        return patterns
    previous_locale = locale.setlocale(locale.LC_COLLATE)
    try:
        locale.setlocale(locale.LC_COLLATE, "")
        is_shell_order = patterns in (sorted(patterns), sorted(patterns, key=locale.strxfrm))
    except (locale.Error, ValueError):
        is_shell_order = patterns == sorted(patterns)
    finally:
        locale.setlocale(locale.LC_COLLATE, previous_locale)
    if is_shell_order:
        print(
            "slabcut: The files are stacked in natural order, 2 before 10. --keep-order keeps yours.", file=sys.stderr
        )
    return naturally_sorted if is_shell_order else patterns


def is_batch(sources: list[BatchSource], options: argparse.Namespace) -> bool:
    """Return True if there are several `sources`, or the output name has a placeholder such as {stem}."""
    return len(sources) > 1 or bool(find_placeholders(options.output or ""))


def run_batch_export(
    sources: list[BatchSource],
    recipe: Recipe,
    export_options: dict[str, Any],
    options: argparse.Namespace,
    pool: WorkerPool | None,
) -> int:
    """Export `recipe` of each of `sources`, print the progress and the report, and return the exit status.

    `export_options` are the keywords of `ExportOptions.from_arguments`, and `options` is the parsed command line. The
    status is 1 if any source failed. The recipe is saved if `--save-recipe` is given. Raise `UsageError` if there is no
    output.
    """
    if options.output is None:
        raise UsageError("A batch needs an output, such as -o 'cuts/{stem}.h5', or -o all.h5 with --stack.")
    transform = SourceTransform(recipe, options.device, options.allow_missing, options.allow_outside)
    batch_options = {
        name: getattr(options, name) for name in ("stack", "skip_existing", "dry_run", "workers", "scheduler")
    }
    request = BatchRequest(options.output, transform, ExportOptions.from_arguments(**export_options), **batch_options)
    plan = plan_batch(sources, request, pool)
    if options.save_recipe:
        recipe.save(options.save_recipe, overwrite=options.overwrite)
    if options.scheduler is not None:
        # Dask would log tracebacks for errors that the report already names.
        logging.getLogger("distributed.client").disabled = True
    progress_line, formatter = ProgressLine(), ProgressFormatter()

    def show_progress(activity: str, done_count: float, total_count: int) -> None:
        """Format the progress of `activity`, and draw it on the progress line if a refresh is due."""
        text = formatter.format_progress(activity, done_count, total_count)
        if progress_line.is_refresh_due:
            progress_line.show_text(text)

    def count_failure(_item_index: int, item_result: ItemResult) -> None:
        """Increment the failure count in the progress text if `item_result` has an error."""
        formatter.failure_count += bool(item_result.error)

    with progress_line:
        report = run_batch(plan, ProgressListener(show_progress, count_failure), pool=pool)
    for item_result in report.outcomes if plan.batch.dry_run else ():
        if not item_result.error:
            print(f"{item_result}{', done already' * (item_result.status == 'skipped')}")
    sys.stdout.flush()
    for text in (*report.notes, *(f"{failure}{format_flag_hint(failure.error)}" for failure in report.failures)):
        print(f"slabcut: {text}", file=sys.stderr)
    print(report)
    return 1 if report.failures else 0
