"""Builds the result of a cut in the background, if its mask or filter needs to read a file."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QObject, Signal

from slabcut.app.gui.models.document import CutState, Document
from slabcut.app.gui.models.resolution import Resolution
from slabcut.app.gui.task_queue import TaskQueue
from slabcut.engine.runtime.context import ExecutionContext

_STOPPED_MESSAGE = "Stopped. Edit the cut, or reload, to evaluate the filter again."


class BackgroundResolver(QObject):
    """Completes each pending `Resolution` of the document on `queue`. A newer cut cancels the older one."""

    progressed = Signal(float)
    """Argument: the fraction of the filter's input that has been read."""

    def __init__(self, document: Document, queue: TaskQueue, parent: QObject) -> None:
        """Resolve the cuts of `document` on `queue`."""
        super().__init__(parent)
        self._document, self._queue = document, queue
        self._submitted_state: CutState | None = None
        document.changed.connect(self._update_task)

    def cancel_resolution(self) -> None:
        """Stop a running resolution at the user's request, which leaves the document without a result."""
        if self._queue.is_busy(self) and self._submitted_state:
            self._queue.cancel(self)
            self._fail(self._submitted_state, _STOPPED_MESSAGE)

    def _update_task(self) -> None:
        """Submit the document's state if its resolution is pending, and otherwise cancel the running task."""
        document, state, resolver = self._document, self._document.state, self._document.resolver
        if state is None or resolver is None or not document.resolution.is_pending:
            self._queue.cancel(self)
            self._submitted_state = None
        elif state is not self._submitted_state:
            self._submitted_state = state

            def resolve(context: ExecutionContext, send_partial: Callable[[float], None]) -> Resolution:
                """Return the resolution of `state`, reading with `context`. Pass the progress to `send_partial`."""
                return resolver.resolve_cut(state.cut, context, send_partial)

            on_result, on_error = partial(document.set_resolution, state), partial(self._fail, state)
            self._queue.submit(self, resolve, on_result, on_error, self.progressed.emit)

    def _fail(self, state: CutState, reason: object) -> None:
        """End the pending resolution of `state` with the error `reason`."""
        self._document.set_resolution(state, self._document.resolution._replace(error_message=str(reason)))
