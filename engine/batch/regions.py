"""The task of a batch that exports all the regions of one source in one pass."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from slabcut.engine.batch.export_task import ExportResult, ExportTask, open_whole_file
from slabcut.engine.batch.sources import require_elements
from slabcut.engine.config import config
from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.export import ProgressCallback
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.operators.regions import REGIONS
from slabcut.engine.regions.export import share_chunks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.view import View

_RunTask = Callable[[ExportTask, ExecutionContext], ExportResult | None]


@dataclass(frozen=True)
class RegionsTask:
    """The picklable task that runs `tasks`, one for each region of the same source.

    With `defer_large`, it returns None for a large source, which the caller then exports on all cores.
    """

    tasks: tuple[ExportTask, ...]
    defer_large: bool
    progress: ProgressCallback | None = None

    def __call__(self, cancel: threading.Event) -> list[ExportResult | SlabcutError] | None:
        """Return the result or the error of each of `tasks`, unless `cancel` is set. Complete regions are not read."""
        first_task = self.tasks[0]
        results: dict[str, Any] = {}
        transform, context = first_task.transform, ExecutionContext(first_task.transform.device, cancel)
        file_view = open_whole_file(transform, first_task.item)
        with file_view or transform.open_source(first_task.item.source) as source:
            source_bytes = source.nbytes if isinstance(source, View) else source.tree.nbytes
            if self.defer_large and not first_task.dry_run and source_bytes > config.large_source_bytes:
                return None
            views = file_view.split_regions() if file_view else {}
            recipes, shared_count = (
                transform.recipe.split_regions(),
                [op for op, _ in transform.recipe.steps].index(REGIONS),
            )
            if isinstance(source, View):  # the regions must have one source object, even after a step such as inflate
                shared_view = source.apply(Recipe(transform.recipe.steps[:shared_count]))
            pending: dict[str, tuple[ExportTask, _RunTask]] = {}
            expressions: dict[str, list[ArrayExpression]] = {}
            for task in self.tasks:
                name, task = task.item.region, replace(task, defer_large=False)
                with _record_error(results, name):
                    if isinstance(source, View):
                        view = shared_view.apply(Recipe(recipes[name].steps[shared_count:])).resolve(cancel=cancel)
                        require_elements(view, source)
                        run: _RunTask = partial(ExportTask.export_view, view=view)
                    else:
                        run = partial(ExportTask.export_whole_file, view=views[name])
                    results[name] = result = run(replace(task, dry_run=True, staged_path=None), context)
                    if result and not (result.is_skipped or task.dry_run):
                        expressions[name] = views[name].plan().list_cut_arrays() if views else [view.expression]
                        pending[name] = replace(task, skip_existing=False), run
            output, memory = first_task.item.target.path, first_task.options.memory
            try:
                with share_chunks(expressions, output, context, memory, self.progress) as runs:
                    for name, (task, run) in pending.items():
                        with _record_error(results, name):
                            results[name] = run(replace(task, progress=runs[name][1]), runs[name][0])
            except CancelledError:
                raise
            except SlabcutError as error:  # of the shared pass, which precedes every write
                results |= dict.fromkeys(pending, error)
        return [results[task.item.region] for task in self.tasks]


@contextlib.contextmanager
def _record_error(results: dict[str, Any], name: str) -> Iterator[None]:
    """Store a `SlabcutError` of the block in `results` under `name`. A cancellation propagates."""
    try:
        yield
    except CancelledError:
        raise
    except SlabcutError as error:
        results[name] = error
