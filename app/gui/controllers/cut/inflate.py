"""Controls the "Inflate as sequence" dialog, which decodes a byte dataset as packed frames."""

import re
from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QObject, Qt
from PySide6.QtWidgets import QWidget

from slabcut.app.gui.models.document import CutState, Dataset, Document
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine import Recipe, SlabcutError, View
from slabcut.engine.execution import reader
from slabcut.engine.model.image_axes import choose_image_axes
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.planes import compute_overview_ranges, read_in_bands, select_plane
from slabcut.engine.preview.values import Tile, ValueTransform, compute_auto_levels
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.packed import ALGORITHMS, PackedSource
from slabcut.widgets.dialogs.inflate_dialog import InflateDialog
from slabcut.widgets.viewer.rendering import DisplayStyle


class InflateController(QObject):
    """Previews the first frame while the form is edited, and makes the sequence the base view on confirmation."""

    def __init__(
        self,
        window: QWidget,
        document: Document,
        queues: TaskQueues,
        find_index_datasets: Callable[[Dataset], list[str]],
    ) -> None:
        """Create the controller for `document`, with `window` as the dialog's parent and reads on `queues`.

        `find_index_datasets` returns the names of the datasets that may hold a dataset's frame offsets or sizes.
        """
        super().__init__()
        self.dialog: InflateDialog | None = None
        self._window, self._document, self._queue = window, document, queues.files
        self._find_index_datasets = find_index_datasets
        document.base_changed.connect(self._close_dialog)

    @property
    def is_available(self) -> bool:
        """Whether the dataset is a 1-D array of bytes or of byte rows, or is a packed source already."""
        if self._document.dataset is None:
            return False
        view = self._document.dataset.view
        element_dtype = view.dtype.metadata.get("vlen") if view.dtype.metadata else view.dtype
        return isinstance(view.expression.source, PackedSource) or (view.ndim == 1 and element_dtype == "uint8")

    def show_dialog(self) -> None:
        """Find the candidate offset and size datasets in the background, then open the dialog."""
        if self.dialog is None and (dataset := self._document.dataset):
            is_vlen = dataset.view.dtype.hasobject
            self._queue.submit(
                "inflate", lambda *_: [] if is_vlen else self._find_index_datasets(dataset), self._open_dialog
            )

    def _open_dialog(self, index_datasets: list[str]) -> None:
        """Open the dialog, offering the names in `index_datasets` for the frame offsets or sizes."""
        dataset = self._document.dataset
        assert dataset is not None  # a change of dataset cancels the request
        self.dialog = dialog = InflateDialog(self._window, index_datasets, list(ALGORITHMS))
        dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        dialog.changed.connect(partial(self._request_preview, dataset.view, dialog))
        dialog.confirm_button.clicked.connect(
            lambda: self._request_preview(dataset.view, dialog, apply_on_success=True)
        )
        dialog.finished.connect(self._on_dialog_finished)
        dialog.open()
        self._request_preview(dataset.view, dialog)

    def _close_dialog(self) -> None:
        """Cancel the pending inflate task, and reject the dialog if it is open."""
        self._queue.cancel("inflate")
        if self.dialog:
            self.dialog.reject()

    def _on_dialog_finished(self) -> None:
        """Forget the closed dialog, and cancel its pending preview."""
        self.dialog = None
        self._queue.cancel("inflate")

    def _request_preview(self, view: View, dialog: InflateDialog, *, apply_on_success: bool = False) -> None:
        """Inflate the first frame of `view` with the settings in `dialog`, and show the frame or the error there.

        If `apply_on_success`, a successful read also closes `dialog` and puts the sequence in the document.
        """

        def on_error(error: SlabcutError) -> None:
            """Clear the preview and show `error`, or the decoded size as a hint if no shape is typed yet."""
            dialog.canvas.show_tiles((1, 1), [])
            # Until a shape is typed, show the decoded size as a hint instead of the error.
            size_match = None if dialog.shape.text() else re.search(r"decompresses to [0-9,]+ bytes", str(error))
            dialog.show_status(
                f"Frame 0 {size_match[0]}. Type its shape." if size_match else str(error), is_valid=False
            )

        def on_result(result: tuple[View, Tile | None]) -> None:
            """Preview `result` (sequence, first frame). If `apply_on_success`, accept it as an undo step."""
            sequence, tile = result
            dialog.show_status(sequence.expression.summary, is_valid=True)
            dialog.canvas.show_tiles((tile.rows.stop, tile.columns.stop) if tile else (1, 1), [tile] if tile else [])
            if tile:
                dialog.canvas.set_display_style(
                    DisplayStyle((compute_auto_levels(tile.values, ValueTransform()) or (0, 1),))
                )
            if apply_on_success:
                dialog.accept()
                self._document.push_state(CutState.from_view(sequence))

        try:
            recipe = Recipe((dialog.build_step(),))
        except SlabcutError as error:
            self._queue.cancel("inflate")
            on_error(error)
        else:
            self._queue.submit(
                "inflate", lambda context, _: _read_first_frame(view.apply(recipe), context), on_result, on_error
            )


def _read_first_frame(sequence: View, context: ExecutionContext) -> tuple[View, Tile | None]:
    """Decode the first frame of `sequence`, and return `sequence` with an overview tile of that frame.

    The tile is None if the frame is not an image. Raise `SlabcutError` if the frame cannot be decoded.
    """
    expression = sequence.expression
    frame = expression.crop(tuple(map(slice, expression.chunks or ())))
    axes = choose_image_axes(frame.shape, frame.layout)
    if axes.rows is None or not frame.nbytes:
        reader.read(frame, context)
        return sequence, None
    is_color = axes.channel is not None and frame.shape[axes.channel] in (3, 4)
    image = select_plane(frame, [axis for axis in axes[: 3 if is_color else 2] if axis is not None], {})
    return sequence, read_in_bands(
        image, *compute_overview_ranges(image.shape), PreviewCache(0), context, lambda _: None
    )
