"""Runs a batch that has one output for each source."""

import contextlib
import itertools
import os
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from slabcut.engine.batch.containers import ContainerMerger
from slabcut.engine.batch.executors.base import iter_results
from slabcut.engine.batch.executors.processes import ProcessExecutor
from slabcut.engine.batch.export_task import ExportResult, ExportTask, open_whole_file
from slabcut.engine.batch.output_paths import BatchItem, ProtectedFiles, format_target
from slabcut.engine.batch.regions import RegionsTask
from slabcut.engine.batch.report import ItemResult
from slabcut.engine.batch.sources import SourceTransform
from slabcut.engine.batch.state import BatchRun
from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.runtime.process_pool import WorkerError, send_event
from slabcut.engine.storage.atomic import create_temporary_path

_Task = ExportTask | RegionsTask


def export_per_source(run: BatchRun) -> None:
    """Export each item of `run`, and record its result.

    Small sources run concurrently. A large one runs alone in one worker on all cores, within one export's memory limit.
    """
    items, batch = run.items, run.batch
    _protect_linked_files(run)
    indices_by_path: dict[Path, list[int]] = {}
    for item_index, item in enumerate(items):
        indices_by_path.setdefault(item.target.path, []).append(item_index)
    shared_outputs = {
        path: item_indices
        for path, item_indices in indices_by_path.items()
        if items[item_indices[0]].target.dataset_path and (len(item_indices) > 1 or os.path.exists(path))
    }

    def create_task(item_index: int) -> ExportTask:
        """Return the task of the item `item_index`. An item of a shared container is staged."""
        target = items[item_index].target
        is_shared = target.path in shared_outputs
        # If a cluster retries a task, an output at a path that was unused is from the first attempt.
        skip_existing = batch.skip_existing or (run.is_remote and not is_shared and _is_target_unused(target))
        staged_path = (
            create_temporary_path(target.path, run.temporary_token) if is_shared and not batch.dry_run else None
        )
        settings = batch.transform, run.options, staged_path, skip_existing, batch.dry_run, run.has_processes
        return ExportTask(items[item_index], *settings)

    def iter_tasks() -> Iterator[tuple[tuple[list[int], _Task], _Task]]:
        """Yield ((item indices, task), task): for each source with all of its regions, or else by output path."""
        if batch.transform.recipe.regions:
            for _, group in itertools.groupby(range(len(items)), lambda index: items[index].source.text):
                item_indices = list(group)
                regions_task = RegionsTask(tuple(map(create_task, item_indices)), run.has_processes)
                yield (item_indices, regions_task), regions_task
            return
        for item_index in itertools.chain(*indices_by_path.values()):
            task = create_task(item_index)
            yield ([item_index], task), task

    # Containers are merged one after another, whereas the regions of a source may go to several.
    merge_order, staged_results = deque(itertools.chain(*shared_outputs.values())), {}
    with ContainerMerger(run, shared_outputs) as containers:
        for (item_indices, task), result in iter_results(
            run.executor, iter_tasks(), run.cancel, in_order=bool(shared_outputs)
        ):
            if result is None:
                assert isinstance(run.executor, ProcessExecutor)
                large_task = replace(task, defer_large=False, progress=send_event)
                result = run.executor.run_exclusively(large_task, run.cancel, run.report_source_progress)
            if isinstance(result, CancelledError):
                raise result
            assert result is not None
            item_tasks = task.tasks if isinstance(task, RegionsTask) else [task]
            results = result if isinstance(result, list) else [result] * len(item_tasks)
            for item_index, item_task, task_result in zip(item_indices, item_tasks, results, strict=True):
                item_result = _create_item_result(run, item_task, task_result)
                if item_task.staged_path:
                    staged_results[item_index] = item_task.staged_path, item_result
                else:
                    run.record_result(item_index, item_result)
            while merge_order and merge_order[0] in staged_results:
                containers.merge_result(merge_order[0], *staged_results.pop(merge_order.popleft()))


def _is_target_unused(target: OutputSpec) -> bool:
    """Return whether neither the path of `target` nor its frames directory exists."""
    return not any(map(os.path.lexists, (target.path, target.frames_directory)))


def _create_item_result(run: BatchRun, task: ExportTask, result: ExportResult | SlabcutError) -> ItemResult:
    """Convert the `result` of `task` to an `ItemResult`, and add its notes to `run`."""
    source, region = str(task.item.source), task.item.region
    if isinstance(result, SlabcutError):
        return ItemResult(source, format_target(task.item.target), "failed", error=result, region=region)
    run.notes += result.notes
    item_result = ItemResult(
        source, format_target(result.target), "fits" if task.dry_run else "written", result.summary, region=region
    )
    return replace(item_result, status="skipped") if result.is_skipped and run.batch.skip_existing else item_result


def _protect_linked_files(run: BatchRun) -> None:
    """Raise if an output of `run` would modify a file that a source reads, such as an external link's target.

    Finding those files opens every source, so it is done only if an existing file would be modified. A source that
    crashes or hangs its worker gets that error in `run.items`.
    """
    modifying_items = [
        item
        for item in run.items
        if (run.options.overwrite or item.target.dataset_path) and os.path.exists(item.target.path)
    ]
    if modifying_items:
        source_paths: set[Path] = set()
        tasks = ((index, partial(_get_source_paths, run.batch.transform, item)) for index, item in enumerate(run.items))
        for done_count, (index, result) in enumerate(iter_results(run.executor, tasks, run.cancel), 1):
            if isinstance(result, WorkerError):  # so that the export does not wait for the same timeout again
                item = run.items[index]
                run.items[index] = item._replace(source=replace(item.source, error=result))
            source_paths |= set() if isinstance(result, SlabcutError) else result
            run.listener.on_progress("checking", done_count, len(run.items))
        protected_files = ProtectedFiles(source_paths)
        for item in modifying_items:
            protected_files.require_unprotected(item)


def _get_source_paths(transform: SourceTransform, item: BatchItem, cancel: threading.Event) -> set[Path]:
    """Return the files that the source of `item` reads after `transform`, or before it if the recipe does not apply."""
    if file_view := open_whole_file(transform, item):
        with file_view:
            with contextlib.suppress(SlabcutError):
                if any(step.op == "mask" for step in transform.recipe.steps):  # a plan would scan the filters
                    return file_view.split_regions().get(item.region, file_view).plan(cancel=cancel).get_files()
            return file_view.tree.get_files()
    with transform.open_source(item.source) as source_view:
        with contextlib.suppress(SlabcutError):
            recipe = transform.recipe.split_regions()[item.region] if item.region else transform.recipe
            return source_view.apply(recipe).resolve(cancel=cancel).expression.source.get_files()
        return source_view.expression.source.get_files()
