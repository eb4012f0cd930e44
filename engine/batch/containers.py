"""Merges the outputs of many sources into one container: an HDF5 file or a Zarr store.

Workers export each dataset to a staged output of its own. Those are moved into one copy of the container, which then
replaces the container.
"""

import contextlib
import posixpath
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from slabcut.engine.batch.report import ItemResult
from slabcut.engine.batch.state import BatchRun
from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.formats.base import AddDataset, ExportOptions
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.registry import get_writer_class
from slabcut.engine.storage.atomic import create_write_error, remove_path, serialize_updates, write_atomically


class ContainerMerger(contextlib.AbstractContextManager["ContainerMerger"]):
    """Merges staged outputs into their containers in plan order. After a cancellation, merged datasets are kept.

    `shared_outputs` maps the path of each container to the indices of the items that it receives.
    """

    def __init__(self, run: BatchRun, shared_outputs: dict[Path, list[int]]) -> None:
        """Prepare to merge the items of `run`. `shared_outputs` maps each container's path to its item indices."""
        self._run, self._shared_outputs = run, shared_outputs
        self._exit_stack = contextlib.ExitStack()
        self._add_dataset: AddDataset | None = None
        self._added_results: dict[int, ItemResult] = {}
        self._container_errors: dict[Path, SlabcutError] = {}

    def merge_result(self, item_index: int, staged_path: Path, item_result: ItemResult) -> None:
        """Merge and remove `staged_path` if `item_result` is "written", and record the result for `item_index`.

        A merge error is recorded as "failed"; only `CancelledError` is raised. The container is committed after its
        last item.
        """
        target = self._run.items[item_index].target
        if item_result.status == "written":
            try:
                self._add_staged_output(staged_path, target)
                self._added_results[item_index] = item_result
            except CancelledError:
                raise
            except SlabcutError as error:
                item_result = replace(item_result, status="failed", error=error)
            remove_path(staged_path)
        self._run.record_result(item_index, item_result)
        if item_index == self._shared_outputs[target.path][-1]:
            self._close_container()

    def _add_staged_output(self, staged_path: Path, target: OutputSpec) -> None:
        """Move `staged_path` to `target`, opening its container on first use.

        A write error discards the container, and is raised as `SlabcutError` for this and each later dataset of it.
        """
        if target.path in self._container_errors:
            raise self._container_errors[target.path]
        if self._add_dataset is None:
            targets = [self._run.items[item_index].target for item_index in self._shared_outputs[target.path]]
            self._add_dataset = self._exit_stack.enter_context(
                _open_container(targets, self._run.options, self._run.cancel)
            )
        try:
            self._add_dataset(staged_path, target)
        except OSError as error:
            self._container_errors[target.path] = create_write_error(target.path, error)
            self._close_container(self._container_errors[target.path])
            raise self._container_errors[target.path] from None

    def _close_container(self, failure: BaseException | None = None) -> None:
        """Commit the open container, or discard it if `failure` is given. If it is lost, mark its items as failed."""
        added_results, self._added_results, self._add_dataset = self._added_results, {}, None
        try:
            with self._exit_stack:
                if failure:
                    raise failure
        except SlabcutError as error:
            for item_index, item_result in added_results.items():
                self._run.record_result(item_index, replace(item_result, status="failed", error=error))

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        """Commit the open container if `error` is None or a `SlabcutError`, and otherwise discard it."""
        self._close_container(None if isinstance(error, SlabcutError) else error)


@contextlib.contextmanager
def _open_container(
    targets: Sequence[OutputSpec], options: ExportOptions, cancel: threading.Event
) -> Iterator[AddDataset]:
    """Lock the container that all `targets` share, and yield a function that adds any of them to a copy of it.

    The copy replaces the container if the block succeeds. Setting `cancel` ends the wait for the lock.
    """
    path, writer_class = targets[0].path, get_writer_class(targets[0].format)
    planned_names = defaultdict(list)
    for target in targets:
        group_path, name = posixpath.split(target.dataset_path or "")
        planned_names[group_path].append(name)
    is_directory, token = writer_class.is_directory, options.temporary_token
    with (
        serialize_updates(path, cancel),
        write_atomically(
            path, overwrite=True, is_directory=is_directory, temporary_token=token, is_update=True
        ) as temporary_path,
        writer_class.open_container(path, temporary_path, planned_names, options) as add_dataset,
    ):
        yield add_dataset
