"""Starts CUDA in the background, and shows the state of the GPU in the status bar."""

from PySide6.QtCore import QObject, QTimer
from PySide6.QtWidgets import QLabel

from slabcut.app.gui.models.document import Document
from slabcut.engine.config import config
from slabcut.engine.execution.devices.cuda import installation, startup
from slabcut.engine.formatting import format_bytes
from slabcut.engine.runtime.context import ExecutionContext

_POLL_MILLISECONDS = 100


class DeviceController(QObject):
    """Starts CUDA once a large compressed dataset is displayed, so that a scan finds it running and no image waits."""

    def __init__(self, document: Document, label: QLabel) -> None:
        """Follow the dataset of `document`, and show the state in `label`, which is hidden until CUDA starts."""
        super().__init__(label)
        self._document, self._label = document, label
        self._poll_timer = QTimer(self, interval=_POLL_MILLISECONDS)
        self._poll_timer.timeout.connect(self._update_label)
        label.hide()

    def handle_finished_task(self, context: ExecutionContext) -> None:
        """Update the label after the task of `context`, and start CUDA if that task was a read under "auto"."""
        dataset = self._document.dataset
        if context.device == "auto" and context.decoders and dataset and startup.can_start():
            metadata = dataset.view.expression.source.metadata
            if metadata.filters and metadata.nbytes >= config.min_gpu_workload_bytes:
                startup.start_gpu_in_background()
        self._update_label()

    def _update_label(self) -> None:
        """Show whether the GPU is starting, ready or unusable, and keep polling while it starts."""
        is_starting, gpu = startup.is_starting(), startup.get_running_gpu()
        if is_starting:
            text, tooltip = "GPU starting…", "The CPU decodes until CUDA has started."
        elif gpu:
            cached_bytes, budget_bytes = gpu.resident_cache.nbytes, gpu.resident_cache.budget_bytes
            text = f"GPU holds {format_bytes(cached_bytes)}" if cached_bytes else "GPU ready"
            tooltip = f"{gpu.name}. It keeps at most {format_bytes(budget_bytes)} of compressed chunks for scans."
        else:
            tooltip = startup.get_unavailable_reason() if installation.has_driver() else ""
            text = tooltip and "GPU unavailable"
        self._label.setText(text)
        self._label.setToolTip(tooltip)
        self._label.setVisible(bool(text))
        if is_starting:
            self._poll_timer.start()
        else:
            self._poll_timer.stop()
