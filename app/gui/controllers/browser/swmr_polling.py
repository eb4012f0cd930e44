"""Polls a dataset that is being written with SWMR, and extends the document when it grows."""

from functools import partial

from PySide6.QtCore import QObject, QTimer
from PySide6.QtWidgets import QApplication

from slabcut.app.gui.controllers.cut.recipe_import import import_recipe
from slabcut.app.gui.models.document import CutState, Dataset, Document
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine import View, grown

_POLL_INTERVAL_MILLISECONDS = 300


class GrowthMonitor(QObject):
    """Checks the displayed dataset for appended data on a timer, while it is enabled and the dataset can grow."""

    def __init__(self, document: Document, queues: TaskQueues) -> None:
        """Poll the dataset of `document` on `queues` whenever it is being written. Polling starts enabled."""
        super().__init__(document)
        self._document, self._queues = document, queues
        self._is_enabled = True
        self._poll_timer = QTimer(self, interval=_POLL_INTERVAL_MILLISECONDS)
        self._poll_timer.timeout.connect(self._poll_dataset)
        document.base_changed.connect(self._update_timer)

    @property
    def is_available(self) -> bool:
        """Whether the displayed dataset is being written with SWMR."""
        return self._document.dataset is not None and self._document.dataset.is_growing

    def set_enabled(self, enabled: bool) -> None:
        """Turn polling for appended data on or off. It runs only while the dataset is being written."""
        self._is_enabled = enabled
        self._update_timer()

    def _update_timer(self) -> None:
        """Run the poll timer if polling is enabled and the dataset is being written, and stop it otherwise."""
        if self._is_enabled and self.is_available:
            self._poll_timer.start()
        else:
            self._poll_timer.stop()

    @property
    def _is_user_interacting(self) -> bool:
        """Whether a modal dialog is open or a mouse button is down. The data must not change during either."""
        return QApplication.activeModalWidget() is not None or bool(QApplication.mouseButtons().value)

    def _poll_dataset(self) -> None:
        """Check for growth in the background, unless a read is running or the user is interacting."""
        dataset, state, queues = self._document.dataset, self._document.state, self._queues
        # Growth restarts every read, so a slow read would never finish.
        is_busy = any(queue.is_busy() for queue in (queues.files, queues.sections, queues.scans, queues.results))
        if dataset and state and not is_busy and not self._is_user_interacting:
            queues.files.submit(
                self, lambda *_: _refresh_dataset(dataset, state), partial(self._apply_growth, state.base)
            )

    def _apply_growth(self, base: View, refreshed: tuple[View, CutState] | None) -> None:
        """Extend the document with `refreshed` if `base` is still displayed and polling is allowed.

        Close the view that is no longer needed: the old one, or else the refreshed one.
        """
        if refreshed is None:
            return
        dataset, state, unused_view = self._document.dataset, self._document.state, refreshed[0]
        if dataset and state and state.base is base and self._poll_timer.isActive() and not self._is_user_interacting:
            self._document.extend_dataset(*refreshed)
            unused_view = dataset.view
        self._queues.files.submit(object(), lambda *_: unused_view.close())


def _refresh_dataset(dataset: Dataset, state: CutState) -> tuple[View, CutState] | None:
    """Return the grown view of `dataset` and its uncut state, inflated like `state`. Return None if it did not grow."""
    view = grown(dataset.view)
    return None if view is None else (view, CutState(*import_recipe(view, state.base.recipe)))
