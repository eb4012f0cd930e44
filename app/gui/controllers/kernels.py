"""Loads the compiled decoding loops in the background."""

from PySide6.QtCore import QObject, QTimer

from slabcut.app.gui.models.document import Document
from slabcut.app.gui.task_queue import TaskQueue
from slabcut.engine.codecs.native import jit
from slabcut.engine.config import config
from slabcut.engine.runtime.context import ExecutionContext


class KernelPreloader(QObject):
    """Loads numba while a large bitshuffled dataset is displayed, so that the first scan or export need not.

    Loading competes for the GIL for about a second, so it waits until the user has stopped stepping and dragging.
    """

    def __init__(self, document: Document, queue: TaskQueue) -> None:
        """Follow the dataset of `document`, and load on the background `queue`."""
        super().__init__(document)
        self._document, self._queue, self._is_submitted = document, queue, False
        self.idle_timer = QTimer(self, singleShot=True)
        self.idle_timer.timeout.connect(self._submit_load)
        document.changed.connect(self._postpone_load)
        document.position_changed.connect(self._postpone_load)

    def handle_finished_task(self, context: ExecutionContext) -> None:
        """Schedule the load if the task of `context` decoded data, and the dataset is large and bitshuffled."""
        if context.decoders and not self._is_submitted and (dataset := self._document.dataset):
            metadata = dataset.view.expression.source.metadata
            if jit.is_accelerated(metadata.filters) and metadata.nbytes >= config.numba_preload_bytes:
                self.idle_timer.start(round(1000 * config.numba_preload_idle_seconds))

    def _postpone_load(self) -> None:
        if self.idle_timer.isActive():
            self.idle_timer.start()

    def _submit_load(self) -> None:
        self._is_submitted = True
        self._queue.submit("kernels", lambda *_: jit.get_kernels(config.numba_load_bytes))
