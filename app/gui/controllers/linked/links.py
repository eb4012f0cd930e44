"""Finds, opens and remembers the datasets that are linked to the displayed one."""

import posixpath
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import get_args

from PySide6.QtCore import QObject, Signal

from slabcut.app.gui.controllers.browser.handles import FileHandleCache
from slabcut.app.gui.controllers.linked.opening import MainArray, open_link
from slabcut.app.gui.controllers.viewer.read_errors import ALLOW_MISSING
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.link_search import search_related_arrays
from slabcut.app.gui.models.document import BaseKey, Document, NodeLocation
from slabcut.app.gui.models.links import MAX_NAME_LENGTH, Link, LinkSettings, OpenLink
from slabcut.app.gui.probing import read_in_worker
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine import SlabcutError, View
from slabcut.engine.formatting import escape_text, truncate_text
from slabcut.engine.model.links import AxisMap, LinkKind, RelatedArray
from slabcut.engine.preview.label_planes import LabelLayer
from slabcut.widgets.viewer.viewer_area import ViewerArea

_MAX_CAMERA_COUNT = 11


class LinkController(QObject):
    """Owns the linked datasets, and supplies the labels to the viewer. The search waits for the first frame."""

    changed = Signal()
    """Emitted when a linked dataset was opened or removed."""
    error_reported = Signal(str)

    def __init__(
        self,
        document: Document,
        viewer: ViewerController,
        area: ViewerArea,
        handles: FileHandleCache,
        queues: TaskQueues,
    ) -> None:
        """Link datasets to that of `document` in `viewer` and `area`. They are opened on `queues`, into `handles`."""
        super().__init__(area)
        self._document, self._viewer, self._area, self._handles, self._queues = document, viewer, area, handles, queues
        self._panel = panel = area.display.link_panel
        self._settings = LinkSettings()
        self._saved_settings: dict[BaseKey, LinkSettings] = {}
        self._open_links: dict[Link, OpenLink] = {}
        self._is_started = False
        document.base_changed.connect(self._reset_state)
        document.file_forgotten.connect(self._forget_file)
        viewer.source.updated.connect(self._start_after_first_frame)
        panel.labels.value_selected.connect(self._set_labels)
        panel.opacity.valueChanged.connect(self._set_opacity)
        for button in (panel.cameras, panel.curves):
            button.item_toggled.connect(self.set_linked)

    def get_links(self, kind: LinkKind) -> list[OpenLink]:
        """Return the open links of `kind`, in the order in which they are offered."""
        if not self._open_links:
            return []
        links = (self._open_links.get(link) for link in self._settings.candidates if link.kind == kind)
        return [link for link in links if link is not None]

    def set_linked(self, link: Link, is_linked: bool = True) -> None:
        """Open and display `link`, or remove it unless `is_linked`. New labels replace the displayed ones."""
        settings = self._settings
        if not is_linked:
            self._remove_link(link)
        elif link.kind == "camera" and sum(other.kind == "camera" for other in settings.selected) >= _MAX_CAMERA_COUNT:
            self.error_reported.emit(f"At most {_MAX_CAMERA_COUNT} datasets can be displayed beside the image.")
        elif link not in settings.selected:
            settings.selected.append(link)
            self._request_view(link)
            return
        self._show_links()

    @property
    def has_labels(self) -> bool:
        """Whether any labels are offered for the displayed dataset."""
        return any(link.kind == "labels" for link in self._settings.candidates)

    def toggle_labels(self) -> None:
        """Remove the displayed labels. If there are none, display the last ones, or else the first that are offered."""
        candidates = (link for link in self._settings.candidates if link.kind == "labels")
        is_displayed = any(link.kind == "labels" for link in self._settings.selected)
        self._set_labels(None if is_displayed else self._settings.last_labels or next(candidates, None))

    def _set_labels(self, link: Link | None) -> None:
        """Display the labels `link`, or none."""
        if link:
            self.set_linked(link)
        else:
            self._remove_other_labels(None)
            self._show_links()

    def _remove_other_labels(self, kept_link: Link | None) -> None:
        """Remove all selected labels except `kept_link`."""
        for link in [link for link in self._settings.selected if link.kind == "labels" and link != kept_link]:
            self._remove_link(link)

    def _set_opacity(self, percent: int) -> None:
        """Draw the labels at an opacity of `percent`."""
        self._settings.label_opacity = percent / 100
        self._area.set_label_opacity(percent / 100)

    @property
    def _main_array(self) -> MainArray:
        """The shape and the axes of the displayed dataset, which must exist."""
        assert self._document.state is not None
        return MainArray(
            self._document.state.base.shape, self._document.axes, next(iter(self._viewer.stepped_axes), None)
        )

    def _reset_state(self) -> None:
        """Close the links of the previous base view, and switch to the settings of the new one."""
        self._queues.search.cancel(self)
        for link in self._settings.selected:
            self._close_link(link)
        key = self._document.base_key
        self._settings = self._saved_settings.setdefault(key, LinkSettings()) if key else LinkSettings()
        self._is_started = False
        self._panel.opacity.setValue(round(100 * self._settings.label_opacity))
        self._show_links(refresh=False)  # the document is about to emit `changed`

    def _forget_file(self, file: Path) -> None:
        """Discard the settings of the datasets in the closed `file`, and all links to it."""
        self._saved_settings = {key: value for key, value in self._saved_settings.items() if key.location.file != file}
        for link in [link for link in self._settings.selected if link.location.file == file]:
            self._remove_link(link)
        for settings in self._saved_settings.values():
            settings.candidates = {
                link: axes for link, axes in settings.candidates.items() if link.location.file != file
            }
            settings.selected = [link for link in settings.selected if link.location.file != file]
            settings.last_labels = settings.last_labels if settings.last_labels in settings.candidates else None
        self._show_links()

    def _start_after_first_frame(self) -> None:
        """Once the source pane has read its first content, open the remembered links and search for others."""
        dataset, source = self._document.dataset, self._viewer.source
        if self._is_started or dataset is None or not source.kind or source.is_loading:
            return
        self._is_started = True
        for link in self._settings.selected:
            self._request_view(link)
        main = self._main_array
        if main.image_axes.rows is not None or main.frame_axis is not None:
            series = dataset.joined_series
            joined_axis = series.joined_axes[dataset.path] if series else None
            # A failed search is not reported, since the user did not ask for it.
            self._queues.search.submit(
                self,
                lambda *_: read_in_worker(*dataset.location, search_related_arrays, *main, joined_axis),
                partial(self._add_candidates, dataset.file),
            )

    def _add_candidates(self, file: Path, arrays: list[RelatedArray]) -> None:
        """Offer `arrays` of `file`. The first time, also link the defaults."""
        settings = self._settings
        links = {Link(NodeLocation(file, array.path), array.kind): array for array in arrays}
        settings.candidates |= {link: array.axes for link, array in links.items()}
        if not settings.has_defaults:
            settings.has_defaults, chosen_kinds = bool(arrays), {link.kind for link in settings.selected}
            for link, array in links.items():
                if array.is_default and link.kind not in chosen_kinds:
                    self.set_linked(link)
        if arrays:
            self._show_links()

    def _request_view(self, link: Link) -> None:
        """Open `link` in the background, on the queue that also closes files."""
        axes, main = self._settings.candidates.get(link), self._main_array
        dataset = self._document.dataset
        options = {ALLOW_MISSING: True} if dataset and ALLOW_MISSING in dataset.options else {}
        series = dataset.joined_series if dataset and dataset.file == link.location.file else None
        if link not in self._open_links:
            self._queues.files.submit(
                (self, link),
                lambda *_: open_link(self._handles, link, axes, main, options, series),
                partial(self._on_link_opened, link),
                partial(self._on_link_failed, link),
            )

    def _on_link_opened(self, link: Link, result: tuple[View, AxisMap]) -> None:
        """Display `link` with the view and the axes in `result`."""
        self._settings.candidates.setdefault(link, None)
        name = truncate_text(self._format_names(link.kind)[link], MAX_NAME_LENGTH)
        self._open_links[link] = OpenLink(link, name, *result)
        if link.kind == "labels":
            self._remove_other_labels(link)
            self._settings.last_labels = link
        self._show_links()

    def _on_link_failed(self, link: Link, error: SlabcutError) -> None:
        """Deselect `link`, and emit `error_reported` with `error`."""
        self.set_linked(link, False)
        self.error_reported.emit(str(error))

    def _remove_link(self, link: Link) -> None:
        """Deselect and close `link`."""
        self._settings.selected = [other for other in self._settings.selected if other != link]
        self._close_link(link)

    def _close_link(self, link: Link) -> None:
        """Stop opening `link`, and close its view in the background."""
        self._queues.files.cancel((self, link))
        self._open_links.pop(link, None)
        self._queues.files.submit(object(), lambda *_: self._handles.close_view(link.location.file, link))

    def _format_names(self, kind: LinkKind) -> dict[Link, str]:
        """Return the title of each candidate of `kind`: its name, or its path if the name is not distinct."""
        main_location, names = self._document.location, {}
        links = [link for link in self._settings.candidates if link.kind == kind]
        counts = Counter(posixpath.basename(link.location.path) for link in links)
        counts[posixpath.basename(main_location.path if main_location else "")] += 1
        for link in links:
            (file, path), name = link.location, posixpath.basename(link.location.path)
            last_path = path.rpartition(",/")[2]  # a stack is named after its last part
            name = last_path.removeprefix("/") if counts[name] > 1 or name.isdecimal() else name
            if match := re.fullmatch("/labels/([^/]+)/0", path):  # the finest level of an OME-Zarr label image
                name = match[1]
            is_foreign = main_location is not None and file != main_location.file
            names[link] = f"{name} in {file.parent.name}/{file.name}" if is_foreign else name
        return names

    def _show_links(self, *, refresh: bool = True) -> None:
        """Update the panel and the viewer's labels, and emit `changed`. If `refresh`, update the panes too."""
        options = {
            kind: {escape_text(name): link for link, name in self._format_names(kind).items()}
            for kind in get_args(LinkKind)
        }
        self._panel.show_links(options, self._settings.selected)
        labels = next(iter(self.get_links("labels")), None)
        self._viewer.label_layer = labels and LabelLayer(labels.view.expression, labels.axes)
        self.changed.emit()
        if refresh:
            self._viewer.refresh()
