"""Measures the input range of a scaling cast in the background, since that reads the whole cut."""

from dataclasses import replace

from PySide6.QtCore import QObject, QTimer, Signal

from slabcut.app.gui.task_queue import TaskQueue
from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression, CastStage, PadStage

_DEBOUNCE_MILLISECONDS = 300


class ScaleRangeScanner(QObject):
    """Supplies a provisional range for the preview until the scan ends. `finished` also follows a failed scan."""

    finished = Signal()

    def __init__(self, queue: TaskQueue, parent: QObject) -> None:
        """Create an idle scanner that measures the input ranges of scaling casts on `queue`."""
        super().__init__(parent)
        self.status = ""
        """The caption text that explains why the preview's scale is provisional."""
        self._queue = queue
        self._pending_expression: ArrayExpression | None = None
        self._provisional: ArrayExpression | None = None
        self._last_range: tuple[float, float] | None = None
        self._debounce_timer = QTimer(self, singleShot=True, interval=_DEBOUNCE_MILLISECONDS)
        self._debounce_timer.timeout.connect(self._start_scan)

    def get_preview_expression(
        self, expression: ArrayExpression, fallback_range: tuple[float, float]
    ) -> tuple[ArrayExpression, bool]:
        """Return the expression to display for `expression`, and whether its scale is provisional.

        If a scaling cast has no range yet, schedule a scan. Until it ends, the cast uses the last measured range, or
        else `fallback_range`.
        """
        if not any(map(_is_range_missing, expression.stages)):
            self._stop_scan()
            self._last_range = next((cast.scale_range for cast in expression.casts if cast.scale_range), None)
            return expression, False
        if expression is not self._pending_expression or self._provisional is None:
            self._stop_scan()
            value_range = self._last_range or fallback_range
            stages = (
                replace(stage, scale_range=value_range)
                if isinstance(stage, CastStage) and _is_range_missing(stage)
                else stage
                for stage in expression.stages
            )
            self._pending_expression, self._provisional = expression, replace(expression, stages=tuple(stages))
            self.status = "provisional scale: reading the cut's range…"
            self._debounce_timer.start()
        return self._provisional, True

    def reset(self) -> None:
        """Stop the scan and forget the last measured range."""
        self._stop_scan()
        self._pending_expression = self._provisional = self._last_range = None

    def cancel_scan(self) -> None:
        """Stop a running scan at the user's request. The preview keeps its provisional scale."""
        if self._queue.is_busy(self):
            self._stop_scan()
            self._report_failure("stopped")

    def _stop_scan(self) -> None:
        """Cancel the scheduled or running scan, without emitting `finished`."""
        self._debounce_timer.stop()
        self._queue.cancel(self)

    def _start_scan(self) -> None:
        """Measure the pending expression's scale ranges in the background, and then emit `finished`."""
        if expression := self._pending_expression:
            self._queue.submit(
                self,
                lambda context, _: reader.measure_scale_ranges(expression, context),
                lambda _: self.finished.emit(),
                self._report_failure,
            )

    def _report_failure(self, reason: object) -> None:
        """Put `reason`, an error or a phrase, in `status` and emit `finished`. The scale stays provisional."""
        self.status = f"provisional scale: {reason}"
        self.finished.emit()


def _is_range_missing(stage: PadStage | CastStage) -> bool:
    """Return True if `stage` is a scaling cast whose input range has not been measured."""
    return isinstance(stage, CastStage) and stage.rule == "scale" and stage.scale_range is None
