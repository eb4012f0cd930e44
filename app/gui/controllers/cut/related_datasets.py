"""Finds the datasets of the open file that can serve as a per-frame curve or as a mask."""

import itertools
from pathlib import Path

from PySide6.QtCore import QObject

from slabcut.app.gui.controllers.viewer.profile import ProfileController
from slabcut.app.gui.models.document import Document
from slabcut.app.gui.probing import read_in_worker
from slabcut.app.gui.task_queue import TaskQueue
from slabcut.engine.formats.catalog import MAX_SEARCHED_ENTRIES, Catalog
from slabcut.engine.model.nodes import NodeInfo
from slabcut.engine.types import Shape
from slabcut.widgets.cut_editor.cut_panel import CutPanel


class RelatedDatasetFinder(QObject):
    """Fills the profile's list of subjects and the Mask list. The file is searched once one of them is displayed."""

    def __init__(self, document: Document, profile: ProfileController, panel: CutPanel, queue: TaskQueue) -> None:
        """Search the file of `document` on `queue`, and offer the matches in `profile` and `panel`."""
        super().__init__(panel)
        self._document, self._profile, self._panel, self._queue = document, profile, panel, queue
        self._searched_file: Path | None = None
        self._entries: list[NodeInfo] = []
        self._offered_key: object = None
        document.base_changed.connect(self._reset_state)
        document.changed.connect(self._update_masks)
        panel.details_button.toggled.connect(self._update_masks)
        profile.updated.connect(self._update_lists)

    def _reset_state(self) -> None:
        """Forget the search, since the new base view may be of another file or of a newer version."""
        self._queue.cancel(self)
        self._searched_file = None
        self._set_entries([])

    def _update_masks(self) -> None:
        """Update the lists if the Mask list is displayed."""
        if self._panel.details_button.isChecked():
            self._update_lists()

    def _update_lists(self) -> None:
        """Start the search unless it has run, and offer its matches for the current axes."""
        dataset = self._document.dataset
        if dataset and dataset.file != self._searched_file:
            self._searched_file = dataset.file
            self._queue.submit(self, lambda *_: read_in_worker(dataset.file, "/", _list_entries), self._set_entries)
        if (self._profile.axis, self._document.axes) != self._offered_key:
            self._set_entries(self._entries)

    def _set_entries(self, entries: list[NodeInfo]) -> None:
        """Offer those of `entries` that have one number per frame, or an integer for each pixel of the image."""
        document, axis = self._document, self._profile.axis
        self._entries, self._offered_key = entries, (axis, document.axes)
        shape = document.state.base.shape if document.state else ()

        def find_paths(expected_shape: Shape, kinds: str) -> list[str]:
            """Return the paths of the other datasets that have `expected_shape`, and a dtype of one of `kinds`."""
            return [
                entry.path
                for entry in entries
                if entry.shape == expected_shape
                and entry.dtype is not None
                and entry.dtype.kind in kinds
                and not (document.dataset and entry.path == document.dataset.path)
            ]

        self._profile.set_dataset_paths([] if axis is None else find_paths(shape[axis : axis + 1], "biuf"))
        image_shape = tuple(extent for index, extent in enumerate(shape) if index in document.axes.plane_axes)
        self._panel.set_mask_candidates(find_paths(image_shape, "biu"))


def _list_entries(catalog: Catalog, _path: str) -> list[NodeInfo]:
    """Return the numeric datasets with one or two axes among the first objects of `catalog`."""
    entries = map(catalog.read_header_entry, itertools.islice(catalog.iter_paths(), MAX_SEARCHED_ENTRIES))
    return [entry for entry in entries if entry.is_numeric and len(entry.shape or ()) in (1, 2)]
