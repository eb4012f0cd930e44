"""The results and the progress of a batch."""

import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import format_count

ItemStatus: TypeAlias = Literal["written", "skipped", "fits", "failed"]
""""fits" means validated but not written: in a dry run, or in a stack that another source made fail."""

_STATUS_LABELS: dict[ItemStatus, str] = {
    "written": "written",
    "fits": "fit",
    "skipped": "skipped as done",
    "failed": "failed",
}
_MAX_REPORTED_FAILURES = 5


@dataclass(frozen=True, slots=True)
class ItemResult:
    """The result of a batch for one source.

    Attributes
    ----------
    source, output : str
        The source and its output, as display text.
    status : {"written", "skipped", "fits", "failed"}
        "fits" means that the source was validated but not written.
    result : str
        The layout, shape, dtype and size of the exported array.
    error : SlabcutError or None
        The cause of a failure.
    region : str
        The name of the region, or "" if the recipe has none. Each region of a source has its own result.
    """

    source: str
    output: str
    status: ItemStatus
    result: str = ""
    error: SlabcutError | None = None
    region: str = ""

    @property
    def reason(self) -> str:
        """The message of `error`, without a leading source name."""
        prefix, separator, message = str(self.error).partition(": ")
        names_source = separator and os.path.basename(self.source.partition("::")[0]) == prefix.partition("::")[0]
        return message if names_source else str(self.error)

    def __str__(self) -> str:
        """Return "SOURCE: REASON" for a failure, and otherwise "SOURCE -> OUTPUT: RESULT"."""
        region_text = f", region {self.region}" * bool(self.region)
        return (
            f"{self.source}{region_text}: {self.reason}"
            if self.error
            else f"{self.source} -> {self.output}: {self.result}"
        )


@dataclass(frozen=True)
class BatchReport:
    """The result of a batch.

    Attributes
    ----------
    outcomes : tuple of ItemResult
        The result for each source, in source order.
    seconds : float
        The elapsed time.
    stack : str or None
        The export summary of a stack or a series, "" if the stack was not written, or None if none was requested.
    notes : tuple of str
        Messages for the user, such as why work ran on the CPU.
    """

    outcomes: tuple[ItemResult, ...]
    seconds: float
    stack: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def failures(self) -> tuple[ItemResult, ...]:
        """The `outcomes` that have an error."""
        return tuple(item_result for item_result in self.outcomes if item_result.error)

    def __str__(self) -> str:
        """Return a one-line summary: that of the written stack, or else the number of sources with each status."""
        counts = Counter(item_result.status for item_result in self.outcomes)
        counts_text = ", ".join(
            f"{counts[status]:,} {label}" for status, label in _STATUS_LABELS.items() if counts[status]
        )
        region_count = len({item_result.region for item_result in self.outcomes} - {""})
        sources = {item_result.source for item_result in self.outcomes} if region_count else self.outcomes
        sources_text = format_count(len(sources), "source")
        sources_text += f" with {format_count(region_count, 'region')}" * bool(region_count)
        if self.stack:
            return f"{self.stack}, from {sources_text}"
        if self.stack is not None and counts["failed"]:
            return f"{sources_text}: {counts_text}; the stack is not written"
        return f"{sources_text}: {counts_text}" + f" in {self.seconds:.2f} s" * bool(counts["written"])


class BatchError(SlabcutError):
    """Some sources of a batch failed. The others were still processed.

    Attributes
    ----------
    report : BatchReport
        The results for all sources.
    """

    report: BatchReport

    @classmethod
    def from_report(cls, report: BatchReport) -> "BatchError":
        """Create the error for `report`, with a message that lists its first failures."""
        error = cls("\n".join(map(str, (report, *report.failures[:_MAX_REPORTED_FAILURES]))))
        error.report = report
        return error


@dataclass(frozen=True)
class ProgressListener:
    """The callbacks of a batch, which are called on the thread that runs it."""

    on_progress: Callable[[str, float, int], None] = lambda activity, done, total: None
    """Receives the activity ("checking" or "writing"), the number of sources done, and their total."""
    on_result: Callable[[int, ItemResult], None] = lambda item_index, item_result: None
    """Receives a source's index in the plan and its result. A later call for that index replaces the earlier one."""


class ProgressFormatter:
    """Formats a batch's progress as text. The caller keeps `failure_count` up to date."""

    def __init__(self) -> None:
        """Start with no failures and no activity. `format_progress` starts timing at each new activity."""
        self.failure_count = 0
        self._activity, self._start_time, self._initial_done_count = "", 0.0, 0.0

    def format_progress(self, activity: str, done_count: float, total_count: int) -> str:
        """Return a status line, with the remaining time estimated from the rate since `activity` began."""
        now = time.monotonic()
        if activity != self._activity:
            self._activity, self._start_time, self._initial_done_count = activity, now, done_count
        text = (
            f"{activity} {int(done_count):,} of {total_count:,}" if total_count > 1 else f"{activity}, {done_count:.0%}"
        )
        text += f", {self.failure_count:,} failed" * bool(self.failure_count)
        if done_count <= self._initial_done_count:
            return text
        remaining_seconds = round(
            (total_count - done_count) * (now - self._start_time) / (done_count - self._initial_done_count)
        )
        return f"{text}, {remaining_seconds // 60}:{remaining_seconds % 60:02} left"
