"""Computes the statistics of the region in the displayed frame, in the background."""

from functools import partial

from PySide6.QtCore import QObject, QTimer

from slabcut.app.gui.controllers.viewer.playback import PlaybackController
from slabcut.app.gui.controllers.viewer.region import RegionSelector
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.document import Document
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine import SlabcutError
from slabcut.engine.execution.masks import read_mask
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.preview import statistics
from slabcut.engine.preview.planes import is_large_image
from slabcut.engine.preview.values import SummaryStatistics, summarize_values
from slabcut.widgets.viewer.viewer_area import ViewerArea

_DEBOUNCE_MILLISECONDS = 100
_PLAYBACK_INTERVAL_MILLISECONDS = 300


class AnalysisController(QObject):
    """Keeps the region's statistics up to date. Requests are debounced, so scrubbing and drags stay fast."""

    def __init__(
        self,
        document: Document,
        viewer: ViewerController,
        playback: PlaybackController,
        area: ViewerArea,
        queues: TaskQueues,
    ) -> None:
        """Update the statistics in `area` whenever `viewer` refreshes, reading on `queues`.

        `document` supplies the cut and the playheads. During `playback`, they are updated a few times a second.
        """
        super().__init__(area)
        self._viewer, self._display, self._queues = viewer, area.display, queues
        self._region, self._playback = RegionSelector(document, viewer), playback
        self._summary_key: object = None
        self._debounce_timer = QTimer(self, singleShot=True)
        self._debounce_timer.timeout.connect(self._request_summary)
        viewer.refreshed.connect(self._schedule_update)
        area.display.measure_button.clicked.connect(self._request_large_summary)

    def cancel_reads(self) -> None:
        """Stop computing the statistics of a large region."""
        if self._queues.scans.is_busy("summary"):
            self._queues.scans.cancel("summary")
            self._display.show_summary(None)
            self._display.measure_button.show()

    def _get_region(self) -> ArrayExpression | None:
        """Return the region in the displayed frame, or None if no numeric data is displayed."""
        return self._region.get_expression(self._region.axes, [])

    def _schedule_update(self) -> None:
        """Cancel and clear outdated statistics, update the labels, and restart the debounce timer."""
        region = self._get_region()
        if region and self._playback.playing_axis is not None and not is_large_image(region):
            # The last statistics stay, with the label of their own frame.
            if not self._debounce_timer.isActive():
                self._debounce_timer.start(_PLAYBACK_INTERVAL_MILLISECONDS)
            return
        if region is None or self._region.get_request_key(region) != self._summary_key:
            self._display.measure_button.setVisible(region is not None and is_large_image(region))
            self._summary_key = None
            self._queues.prefetch.cancel("summary")
            self._queues.scans.cancel("summary")
            self._display.show_summary(None)
        self._display.show_coverage(self._describe_coverage() if region else "")
        self._debounce_timer.start(_DEBOUNCE_MILLISECONDS)

    def _describe_coverage(self) -> str:
        """Return the indices and the unit of the displayed region's statistics."""
        return ", ".join(filter(None, (self._region.describe_coverage(), self._region.describe_unit())))

    def _show_summary(self, coverage: str, summary: SummaryStatistics) -> None:
        """Display `summary` with `coverage`, which describes the frame that it was computed from."""
        self._display.show_coverage(coverage)
        self._display.show_summary(summary)

    def _request_summary(self) -> None:
        """Submit the summary if it is outdated. A large region waits for the Measure button."""
        region = self._get_region()
        if region and not is_large_image(region) and (key := self._region.get_request_key(region)) != self._summary_key:
            self._summary_key = key
            cache, transform = self._viewer.cache, self._region.get_value_transform(region)
            self._queues.prefetch.submit(
                "summary",
                lambda context, _: summarize_values(cache.read(region, context), transform, read_mask(region, context)),
                partial(self._show_summary, self._describe_coverage()),
                self._on_summary_failed,
            )

    def _request_large_summary(self) -> None:
        """Submit the summary of a region that is too large to be measured automatically."""
        if region := self._get_region():
            self._summary_key = self._region.get_request_key(region)
            transform = self._region.get_value_transform(region)
            self._display.measure_button.hide()
            self._display.show_summary(None, "reading…")
            self._queues.scans.submit(
                "summary",
                lambda context, _: statistics.compute_summary(region, transform, context),
                self._display.show_summary,
                self._on_summary_failed,
            )

    def _on_summary_failed(self, _: SlabcutError) -> None:
        """Mark the statistics as unreadable. The source pane displays the error itself."""
        self._display.show_summary(None, "unreadable")
