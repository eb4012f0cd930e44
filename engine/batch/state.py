"""The request for a batch, and its state while it runs."""

import threading
from dataclasses import dataclass, field, replace

from slabcut.engine.batch.executors.base import TaskExecutor
from slabcut.engine.batch.output_paths import BatchItem
from slabcut.engine.batch.report import ItemResult, ItemStatus, ProgressListener
from slabcut.engine.batch.sources import SourceTransform
from slabcut.engine.formats.base import ExportOptions


@dataclass(frozen=True)
class BatchRequest:
    """The settings of a batch, as `export_many` documents them. `output` is a path template."""

    output: str
    transform: SourceTransform
    options: ExportOptions = field(default_factory=ExportOptions)
    stack: bool = False
    skip_existing: bool = False
    dry_run: bool = False
    workers: int | None = None
    """The number of local worker processes. With 0, everything runs in this process."""
    scheduler: str | None = None


@dataclass
class BatchRun:
    """The mutable state of a running batch."""

    batch: BatchRequest
    items: list[BatchItem]
    executor: TaskExecutor
    temporary_token: str
    cancel: threading.Event
    listener: ProgressListener
    item_results: dict[int, ItemResult] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def options(self) -> ExportOptions:
        """The export options of the request, with this run's temporary token."""
        return replace(self.batch.options, temporary_token=self.temporary_token)

    @property
    def is_remote(self) -> bool:
        """Whether tasks run on a Dask cluster."""
        return self.batch.scheduler is not None and not self.batch.dry_run

    @property
    def has_processes(self) -> bool:
        """Whether tasks run in local worker processes."""
        return not self.is_remote and self.executor.get_capacity() > 0

    def record_result(self, item_index: int, item_result: ItemResult) -> None:
        """Store `item_result` for `item_index` and notify the listener. An item's first result counts as progress."""
        is_new = item_index not in self.item_results
        self.item_results[item_index] = item_result
        self.listener.on_result(item_index, item_result)
        if is_new:
            is_check = self.batch.dry_run or self.batch.stack or item_result.status == "fits"
            self.listener.on_progress("checking" if is_check else "writing", len(self.item_results), len(self.items))

    def set_all_statuses(self, status: ItemStatus) -> None:
        """Change the status of every recorded result to `status`, and notify the listener of each."""
        for item_index, item_result in self.item_results.items():
            self.record_result(item_index, replace(item_result, status=status))

    def report_source_progress(self, done_bytes: int, total_bytes: int) -> None:
        """Report the byte progress of the one source that is being written, as a fractional source count."""
        self.listener.on_progress("writing", len(self.item_results) + done_bytes / max(1, total_bytes), len(self.items))

    def report_total_progress(self, done_bytes: int, total_bytes: int) -> None:
        """Report the byte progress of an output that all sources share, as a fractional source count."""
        self.listener.on_progress("writing", len(self.items) * done_bytes / max(1, total_bytes), len(self.items))
