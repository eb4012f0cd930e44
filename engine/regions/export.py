"""Exports each region of a recipe to its own output, after one pass over the chunks that the regions share."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from slabcut.engine.execution.computed import count_input_bytes
from slabcut.engine.export import ExportReport, ProgressCallback, export_expression
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.operators.regions import name_region_in_errors
from slabcut.engine.regions.output_names import expand_region, validate_region_output
from slabcut.engine.regions.sharing import find_shared_boxes
from slabcut.engine.regions.spool import open_spool, scale_progress
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.storage.atomic import create_temporary_token, remove_stale_temporaries


class RegionJob(NamedTuple):
    """The export of one region."""

    expressions: Sequence[ArrayExpression]
    """The arrays that the export streams."""
    export: Callable[[OutputSpec, ExportOptions, ExecutionContext, ProgressCallback | None, bool], ExportReport]
    """Takes the target, the options, the context, the progress callback, and whether it is a dry run."""

    @classmethod
    def from_expression(cls, expression: ArrayExpression, recipe: Recipe) -> "RegionJob":
        """Return the job that exports `expression`, the result of `recipe`."""
        return cls([expression], partial(export_expression, expression, recipe))


@dataclass(frozen=True)
class RegionsReport(ExportReport):
    """The reports of the exports of several regions. Its size and time are totals, and its array is the first one."""

    regions: Mapping[str, ExportReport] = field(default_factory=dict)
    """The report of each region, by name."""

    @property
    def messages(self) -> tuple[str, ...]:
        """The distinct messages of all the regions."""
        messages = (message for report in self.regions.values() for message in report.messages)
        return tuple(dict.fromkeys((*messages, *super().messages)))

    def __str__(self) -> str:
        """Return the line of each region's report."""
        return "\n".join(map(str, self.regions.values()))


@contextlib.contextmanager
def share_chunks(
    expressions_by_region: Mapping[str, Sequence[ArrayExpression]],
    output: Path,
    context: ExecutionContext,
    memory: int,
    progress: ProgressCallback | None,
) -> Iterator[dict[str, tuple[ExecutionContext, ProgressCallback]]]:
    """Decode the chunks that `expressions_by_region` share, and yield each region's context and progress callback.

    The pass runs in `context` within `memory` bytes, and may need disk space beside `output`. `progress` covers the
    pass and then the regions in their order.
    """
    boxes = find_shared_boxes(expressions_by_region)
    sizes = {name: sum(map(count_input_bytes, expressions)) for name, expressions in expressions_by_region.items()}
    done_bytes = sum(box.create_expression().nbytes for box in boxes)
    total_bytes = done_bytes + sum(sizes.values())
    with open_spool(boxes, output, context, memory, scale_progress(progress, 0, done_bytes, total_bytes)) as spool:
        runs = {}
        for name, size_bytes in sizes.items():
            region_progress = scale_progress(progress, done_bytes, size_bytes, total_bytes)
            runs[name] = spool.create_context(name, context), region_progress
            done_bytes += size_bytes
        yield runs


def export_regions(
    jobs: Mapping[str, RegionJob],
    template: OutputSpec,
    options: ExportOptions,
    context: ExecutionContext,
    progress: ProgressCallback | None = None,
    dry_run: bool = False,
) -> RegionsReport:
    """Run `jobs` with `options` in `context`, each to `template` with its name for `{region}`, and return the report.

    All are validated before any is written, and with `dry_run` none is written. Each output is atomic, so after a
    `SlabcutError` or a cancellation only complete ones exist. `progress` covers all of them.
    """
    start_time = time.perf_counter()
    validate_region_output(template, jobs)
    targets = {name: expand_region(template, name) for name in jobs}
    if any(target.path.parent != template.path.parent for target in targets.values()):
        options = replace(options, temporary_token=create_temporary_token())  # so that the directories are created
    reports = {}
    for name, job in jobs.items():
        with name_region_in_errors(name):
            reports[name] = job.export(targets[name], options, context, None, True)
    first_report, first_path = next(iter(reports.values())), next(iter(targets.values())).path
    if not dry_run:
        expressions = {name: job.expressions for name, job in jobs.items()}
        with share_chunks(expressions, first_path, context, options.memory, progress) as runs:
            for name, job in jobs.items():
                if options.temporary_token:
                    remove_stale_temporaries(targets[name].path.parent, [targets[name].path.name])
                with name_region_in_errors(name):
                    reports[name] = job.export(targets[name], options, *runs[name], False)
        first_report = replace(
            next(iter(reports.values())),
            stored_bytes=sum(report.stored_bytes or 0 for report in reports.values()),
            seconds=time.perf_counter() - start_time,
            decoders=tuple(sorted({decoder for report in reports.values() for decoder in report.decoders})),
            notes=tuple(dict.fromkeys(note for report in reports.values() for note in report.notes)),
        )
    values = {item.name: getattr(first_report, item.name) for item in fields(ExportReport)}
    return replace(RegionsReport(**values, regions=reports), output=str(template))
