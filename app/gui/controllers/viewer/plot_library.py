"""Loads pyqtgraph, for plots and colormaps, on first use."""

import importlib
import itertools

from PySide6 import QtCore, QtGui, QtWidgets
from PySide6.QtCore import QObject, QTimer, Signal

from slabcut.app.gui.task_queue import TaskQueue

_CLASS_BATCH_SIZE = 20


class PlotLibraryLoader(QObject):
    """Imports pyqtgraph on a worker thread, since the import would block the event loop for half a second."""

    loaded = Signal()

    def __init__(self, queue: TaskQueue, parent: QObject) -> None:
        """Prepare to import pyqtgraph on `queue`. Nothing is loaded until `request_load` is called."""
        super().__init__(parent)
        self._queue = queue
        self._is_loaded = self.is_loading = False
        self._pending_classes = ((module, name) for module in (QtCore, QtGui, QtWidgets) for name in dir(module))

    def request_load(self) -> bool:
        """Return True if pyqtgraph is loaded. Otherwise start loading it, and emit `loaded` when that finishes."""
        if not (self._is_loaded or self.is_loading):
            self.is_loading = True
            self._preload_qt_classes()
        return self._is_loaded

    def _preload_qt_classes(self) -> None:
        """Access one batch of Qt classes per event loop iteration, then start the import on the worker thread.

        PySide creates each class on first access without a lock, and pyqtgraph accesses all of them.
        """
        classes = [getattr(module, name) for module, name in itertools.islice(self._pending_classes, _CLASS_BATCH_SIZE)]
        if classes:
            QTimer.singleShot(0, self, self._preload_qt_classes)
        else:
            self._queue.submit(self, lambda *_: importlib.import_module("pyqtgraph"), self._on_imported)

    def _on_imported(self, _: object) -> None:
        """Record that pyqtgraph is loaded, and emit `loaded`."""
        self._is_loaded, self.is_loading = True, False
        self.loaded.emit()
