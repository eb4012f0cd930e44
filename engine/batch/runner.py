"""Plans and runs a batch, for the command line, the window and `export_many`."""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slabcut.engine.batch.executors.base import InlineExecutor, TaskExecutor
from slabcut.engine.batch.executors.processes import ProcessExecutor
from slabcut.engine.batch.output_paths import (
    BatchItem,
    create_items,
    exclude_previous_outputs,
    find_placeholders,
    require_distinct_outputs,
)
from slabcut.engine.batch.per_source import export_per_source
from slabcut.engine.batch.report import BatchReport, ProgressListener
from slabcut.engine.batch.sources import BatchSource
from slabcut.engine.batch.stacked import export_regions, export_stack
from slabcut.engine.batch.state import BatchRequest, BatchRun
from slabcut.engine.config import config
from slabcut.engine.errors import UsageError
from slabcut.engine.execution import reader
from slabcut.engine.formats.output_spec import parse_output_spec
from slabcut.engine.formats.registry import resolve_format
from slabcut.engine.regions.output_names import validate_region_output
from slabcut.engine.runtime.context import ExecutionContext, validate_device
from slabcut.engine.runtime.process_pool import WorkerPool
from slabcut.engine.runtime.signals import defer_interrupt
from slabcut.engine.runtime.thread_pool import get_core_count
from slabcut.engine.runtime.watchdog import register_cleanup
from slabcut.engine.storage.atomic import create_temporary_token, remove_stale_temporaries

_MAX_WORKER_COUNT = 1024


@dataclass(frozen=True)
class BatchPlan:
    """A validated request, with an item for each source and notes for the user."""

    batch: BatchRequest
    items: list[BatchItem]
    notes: list[str]


def plan_batch(sources: list[BatchSource], batch: BatchRequest, pool: WorkerPool | None = None) -> BatchPlan:
    """Validate `batch` as a whole and assign an output to each of `sources`. Raise `SlabcutError` if it is invalid.

    A source that is also an output is opened in `pool`, to see whether an earlier run wrote it.
    """
    resolve_format(parse_output_spec(batch.output), batch.options)
    validate_device(batch.transform.device)
    if batch.workers is not None and not (isinstance(batch.workers, int) and 0 <= batch.workers <= _MAX_WORKER_COUNT):
        raise UsageError(f"`workers` must be an integer from 0 to {_MAX_WORKER_COUNT}; got {batch.workers!r}.")
    if batch.workers is not None and batch.scheduler is not None:
        raise UsageError("A cluster has its own workers. Give either `workers` or `scheduler`, not both.")
    if batch.transform.recipe.is_whole_file and (batch.stack or parse_output_spec(batch.output).dataset_path):
        raise UsageError("Each whole file needs an output of its own, with no stack and no path after '::'.")
    if batch.stack and (used_placeholders := find_placeholders(batch.output)):
        raise UsageError(f"A stack is one output, so its name has no {{{min(used_placeholders)}}}.")
    validate_region_output(parse_output_spec(batch.output), regions := batch.transform.recipe.regions)
    if batch.stack and regions:
        raise UsageError("A stack is one array, so its recipe has no regions. Stack each region's outputs afterward.")
    items = create_items(sources, batch.output, regions)
    items, notes = exclude_previous_outputs(items, stack=batch.stack, overwrite=batch.options.overwrite, pool=pool)
    if not batch.stack:
        require_distinct_outputs(items, batch.output)
    return BatchPlan(batch, items, notes)


def run_batch(
    plan: BatchPlan,
    listener: ProgressListener = ProgressListener(),  # noqa: B008
    cancel: threading.Event | None = None,
    pool: WorkerPool | None = None,
) -> BatchReport:
    """Run `plan` and return its report, which includes the sources that failed.

    Setting `cancel` or pressing Ctrl+C keeps the complete outputs and raises. Workers are taken from `pool` and
    returned to it; without a `pool`, the batch starts and stops its own. Raise `UsageError` if every source failed with
    the same one.
    """
    batch, items, start_time, temporary_token = plan.batch, plan.items, time.perf_counter(), create_temporary_token()
    cancel = cancel or threading.Event()
    with (
        defer_interrupt(cancel),
        _clean_output_directories(plan, temporary_token),
        _open_executor(plan, temporary_token, cancel, pool) as executor,
    ):
        run = BatchRun(batch, list(items), executor, temporary_token, cancel, listener, notes=list(plan.notes))
        stack_summary, is_one_array = (
            None,
            len(items) == 1 and not (batch.transform.recipe.is_whole_file or items[0].region),
        )
        if batch.stack:
            stack_summary = str(export_stack(run) or "")
        elif run.is_remote and is_one_array and items[0].target.format.is_directory_store:
            export_regions(run)
        else:
            export_per_source(run)
    item_results = tuple(run.item_results[item_index] for item_index in range(len(items)))
    usage_errors = {
        str(item_result.error) if isinstance(item_result.error, UsageError) else None for item_result in item_results
    }
    if len(usage_errors) == 1 and (usage_error := usage_errors.pop()):  # the request is invalid, not the sources
        raise UsageError(usage_error)
    return BatchReport(item_results, time.perf_counter() - start_time, stack_summary, tuple(dict.fromkeys(run.notes)))


@contextlib.contextmanager
def _open_executor(
    plan: BatchPlan, temporary_token: str, cancel: threading.Event, pool: WorkerPool | None
) -> Iterator[TaskExecutor]:
    """Yield the executor that `plan` requests: a Dask cluster, worker processes from `pool`, or this thread.

    A dry run never uses the cluster. Raise `SlabcutError` if the cluster or the requested device is unavailable.
    """
    batch = plan.batch
    # Dask's workers may have a GPU where this machine has none.
    device = batch.transform.device if batch.scheduler is None else "cpu"
    # By default only one process uses the GPU.
    default_count = 1 if batch.transform.device == "cuda" else min(get_core_count(), config.max_default_worker_count)
    source_count = len({item.source.text for item in plan.items} if batch.transform.recipe.regions else plan.items)
    worker_count = min(default_count if batch.workers is None else batch.workers, source_count)
    if batch.scheduler is not None and not batch.dry_run:
        from slabcut.engine.batch.executors.cluster import connect_cluster

        with connect_cluster(batch.scheduler, plan.items[0].target.path, temporary_token) as executor:
            yield executor
    elif worker_count == 0:
        _require_device(device, cancel)
        yield InlineExecutor(cancel)
    else:
        with WorkerPool() as private_pool, ProcessExecutor(worker_count, pool or private_pool) as process_executor:
            if device == "cuda" and (
                error := process_executor.run_exclusively(partial(_require_device, device), cancel)
            ):
                raise error
            yield process_executor


def _require_device(device: str, cancel: threading.Event) -> None:
    """Raise `SlabcutError` if `device` is unavailable in the calling process."""
    reader.validate_device_available(ExecutionContext(device, cancel))


@contextlib.contextmanager
def _clean_output_directories(plan: BatchPlan, temporary_token: str) -> Iterator[None]:
    """Remove stale temporary files: on entry those of killed batches, and on exit those with `temporary_token`."""
    names_by_directory: dict[Path, list[str]] = defaultdict(list)
    for path in () if plan.batch.dry_run else {item.target.path for item in plan.items}:
        for output_path in {path, Path(os.path.realpath(path))} if os.path.islink(path) else [path]:
            names_by_directory[output_path.parent].append(output_path.name)
    for directory, file_names in names_by_directory.items():
        remove_stale_temporaries(directory, file_names)
        register_cleanup(partial(remove_stale_temporaries, directory, (), temporary_token))
    try:
        yield
    finally:
        for directory in names_by_directory:
            remove_stale_temporaries(directory, (), temporary_token)
