"""Opens and closes files, and loads the node that is selected in the tree into the inspector and the document."""

import os
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from slabcut.app.gui.controllers.browser.handles import FileHandleCache
from slabcut.app.gui.controllers.browser.listing import TreeLoader
from slabcut.app.gui.controllers.browser.node_loading import LoadedNode, load_node, read_details
from slabcut.app.gui.models.document import CutState, Dataset, Document, NodeLocation
from slabcut.app.gui.models.series import Series
from slabcut.app.gui.probing import (
    find_display_path,
    list_entries,
    list_member_paths,
    probe,
    read_header_entry,
    read_in_worker,
    read_node,
)
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine import Recipe, SlabcutError
from slabcut.engine.editing.named_regions import RegionSet, restore_editor_state
from slabcut.engine.formats.dispatch import split_source
from slabcut.engine.formats.hdf5.paths import to_absolute_path
from slabcut.engine.formats.path_patterns import format_path_list
from slabcut.engine.formats.siblings import find_sibling_stack
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.nodes import NodeDetails, NodeInfo
from slabcut.engine.runtime.process_pool import WorkerError
from slabcut.widgets.file_tree import FileTree, Node
from slabcut.widgets.inspector import Inspector

_MAX_INDEX_DATASETS = 1000
_SELECT_TASK, _OPEN_TASK = "select", "open"


class BrowserController(QObject):
    """Owns the open files, and remembers the recipe and the open options of each dataset in them."""

    file_opened = Signal(object)
    file_closed = Signal()
    open_started = Signal()
    dataset_opened = Signal()
    """Emitted when a dataset was opened explicitly, but not when it was only selected in the tree."""
    placeholder_requested = Signal(str)
    """Carries the text for the source pane while no dataset is displayed."""
    error_reported = Signal(str)

    def __init__(self, document: Document, tree: FileTree, inspector: Inspector, queues: TaskQueues) -> None:
        """Load the nodes that are selected in `tree` into `inspector` and `document`, reading on `queues`."""
        super().__init__()
        self.files: list[Path] = []
        self.handles = FileHandleCache()
        self._document, self._tree, self._inspector, self._queue = document, tree, inspector, queues.files
        self._current_location: NodeLocation | None = None
        self._saved_recipes: dict[NodeLocation, Recipe] = {}  # so that switching datasets loses no edits
        self._saved_regions: dict[NodeLocation, RegionSet | None] = {}  # for what a recipe does not store
        self._open_options: dict[NodeLocation, dict[str, bool]] = {}
        self._series_by_file: dict[Path, Series] = {}
        """Each open series by its first file, which stands for it in the tree."""
        self._tree_loader = TreeLoader(tree, self.handles, queues)
        self._tree_loader.error_reported.connect(self.error_reported)
        tree.node_selected.connect(self._on_node_selected)
        document.dataset_grew.connect(self._on_dataset_grew)

    @property
    def selected_sources(self) -> list[str]:
        """The files, groups and datasets that are selected in the tree, in command-line syntax."""
        return [node.source for node in self._tree.selected_nodes if node.entry.kind in ("group", "dataset")]

    def open_source(self, text: str) -> None:
        """Open the file in `text` and display `FILE::/path`, or the main dataset if `text` is only `FILE`.

        This runs in the background, reopens a file that is already open, and emits `error_reported` on failure.
        """
        closed_datasets: list[Dataset] = []

        def resolve_source(*_: object) -> NodeLocation:
            """Reopen the file in `text` and return the location to display. Close its displayed dataset first."""
            file_name, object_path = split_source(text)
            file = Path(os.path.abspath(file_name))
            # The file may have changed, and libhdf5 caches its metadata while any handle is open.
            self.handles.close(file)
            if (current_dataset := self._document.dataset) and current_dataset.file == file:
                current_dataset.view.close()
                closed_datasets.append(current_dataset)
            try:
                path = find_display_path(file, to_absolute_path(object_path))
                self.handles.get(file)
                return NodeLocation(file, path)
            except SlabcutError:
                if file not in self.files:
                    self.handles.close(file)
                raise

        def on_error(error: SlabcutError) -> None:
            """Emit `error_reported`, and reload if the displayed dataset was closed for the failed attempt."""
            self._report_error(error)
            if any(dataset is self._document.dataset for dataset in closed_datasets):
                self.reload()

        self.open_started.emit()
        self._queue.submit(("find", text), resolve_source, self._on_source_resolved, on_error)

    def open_series(self, series: Series, path: str, recipe: Recipe | None) -> None:
        """Display the dataset `path` of `series` with any `recipe`. Its row in the tree replaces those of its files."""
        location = NodeLocation(series.files[0], path)
        if self._document.dataset and self._document.dataset.file in series.files:
            self._show_dataset(None)  # so that its cut does not replace `recipe`
        for file in set(series.files[1:]) & set(self.files):
            self._close_file(file)
        self._saved_recipes |= {} if recipe is None else {location: recipe}
        self._on_source_resolved(location, series)

    @property
    def can_stack(self) -> bool:
        """Whether the tree selection is one group, or any number of datasets of one file that are not stacks."""
        nodes = self._tree.selected_nodes
        are_parts = all(node.entry.kind in ("dataset", "broken") and not node.entry.is_stack for node in nodes)
        is_group = len(nodes) == 1 and nodes[0].entry.kind == "group"
        return len({node.file for node in nodes}) == 1 and (are_parts or is_group)

    def open_as_stack(self) -> None:
        """Display the selected datasets as a stack. For a single selected node, stack its siblings or members."""
        file, paths = self._tree.selected_nodes[0].file, [node.entry.path for node in self._tree.selected_nodes]

        def find_stack_path(*_: object) -> str:
            """Return the stack's path: the list of the selected paths, or the stack found for a single path."""
            return format_path_list(paths) if len(paths) > 1 else read_in_worker(file, paths[0], find_sibling_stack)

        self.open_started.emit()
        self._queue.submit(
            _SELECT_TASK,
            find_stack_path,
            lambda path: self._open_location(NodeLocation(file, path)),
            self._report_error,
        )

    def set_open_option(self, keyword: str, enabled: bool = True) -> None:
        """Reopen the displayed dataset with the `open_dataset` option `keyword` set to `enabled`."""
        if location := self._document.location:
            options = {**self._open_options.get(location, {}), keyword: enabled}
            self._open_options[location] = {name: True for name, allowed in options.items() if allowed}
            self._open_location(location)

    def reload(self) -> None:
        """Discard all handles and decoded chunks, and read the files again. The recipe is kept if it still applies."""
        if dataset := self._document.dataset:
            self._queue.submit(object(), lambda *_: dataset.view.close())
        self._queue.submit(object(), lambda *_: self.handles.close_all())
        for file in self.files:
            self._queue.submit(object(), partial(self._reopen_handle, file))
            self._discard_file_state(file)
            self._add_to_tree(file)
        if location := self._document.location or self._current_location:
            self._tree.reveal_path(*location)
            self._open_location(location, take_focus=False)

    def _reopen_handle(self, file: Path, *_: object) -> None:
        """Reopen `file` for the tree's filter, which searches the open handles. Call this on a worker thread."""
        probe(file, "/", read_header_entry)
        self.handles.get(file)

    def close_file(self) -> None:
        """Close the file of the current tree node, or else the most recently opened file.

        Discard its tree rows, saved recipes, open options and displayed dataset, and emit `file_closed`.
        """
        nodes = self._tree.selected_nodes  # a right click selects a row without loading it
        current = nodes[0] if len(nodes) == 1 else self._current_location
        if self.files:
            self._close_file(current.file if current else self.files[-1])

    def _close_file(self, file: Path) -> None:
        """Close `file` as `close_file` describes."""
        self._current_location = None
        self._series_by_file.pop(file, None)
        self.files.remove(file)
        self._saved_recipes = {
            location: recipe for location, recipe in self._saved_recipes.items() if location.file != file
        }
        self._saved_regions = {key: regions for key, regions in self._saved_regions.items() if key.file != file}
        for key in (_SELECT_TASK, _OPEN_TASK):
            self._queue.cancel(key)
        self._discard_file_state(file)
        self._inspector.clear()
        if self._document.dataset and self._document.dataset.file == file:
            self._show_dataset(None)
        self._document.forget_file(file)
        self._queue.submit(("close", file), lambda *_: self.handles.close(file))
        if self.files and self._document.dataset is None:
            self.placeholder_requested.emit("Choose a dataset in the tree.")
        self.file_closed.emit()

    def find_index_datasets(self, dataset: Dataset) -> list[str]:
        """Return the names of the 1-D numeric siblings of `dataset`, which may hold its frame offsets or sizes.

        Call this on a worker thread.
        """
        group_path = dataset.path.rpartition("/")[0] or "/"
        paths = list_member_paths(dataset.file, group_path)[:_MAX_INDEX_DATASETS]
        entries = list_entries(dataset.file, [path for path in paths if path != dataset.path])
        return [entry.name for entry in entries if entry.is_numeric and len(entry.shape or ()) == 1]

    def _discard_file_state(self, file: Path) -> None:
        """Remove `file` from the tree and forget its open options.

        Once it is read again, it may refer to other external files than those that the user allowed.
        """
        self._tree.remove_file(file)
        self._open_options = {
            location: options for location, options in self._open_options.items() if location.file != file
        }

    def _report_error(self, error: SlabcutError) -> None:
        """Emit `error_reported` with the message of `error`."""
        self.error_reported.emit(str(error))

    def _add_to_tree(self, file: Path) -> None:
        """Add the row of `file` to the tree, with the joined shapes if it stands for a series."""
        series = self._series_by_file.get(file)
        self._tree.add_file(file, len(series.files) if series else 1)
        for path, shape in series.shapes.items() if series else ():
            self._tree.show_shape(file, path, shape)

    def _on_source_resolved(self, location: NodeLocation, series: Series | None = None) -> None:
        """Add the file of `location` to the tree, replacing an earlier entry, and display `location`.

        The file stands for `series`, if that is given. Emit `file_opened`.
        """
        self._series_by_file.pop(location.file, None)
        self._series_by_file |= {location.file: series} if series else {}
        if location.file in self.files:
            self._discard_file_state(location.file)
        else:
            self.files.append(location.file)
        self._open_location(location)  # queued before the tree's listing, so the image appears first
        self._add_to_tree(location.file)
        self._tree.reveal_path(*location)
        self.file_opened.emit(location.file)

    def _on_node_selected(self, node: Node) -> None:
        """Load `node`. If it is displayed already, only refresh the inspector."""
        self._current_location = location = NodeLocation(node.file, node.entry.path)
        dataset = self._document.dataset
        if dataset and location == self._document.location and not self._queue.is_busy(_OPEN_TASK):
            self._queue.submit(
                _SELECT_TASK,
                lambda *_: read_details(self.handles, location, dataset),
                self._inspector.show_details,
            )
        else:
            self._request_node(_SELECT_TASK, location, take_focus=False)

    def _open_location(self, location: NodeLocation, *, take_focus: bool = True) -> None:
        """Load `location`, even if it is displayed already. If `take_focus`, the source pane then gets the focus.

        A click in the tree does not cancel this task, since the displayed dataset may have been closed already.
        """
        self._current_location = location
        self._queue.cancel(_SELECT_TASK)
        self._request_node(_OPEN_TASK, location, take_focus=take_focus)

    def _request_node(self, key: str, location: NodeLocation, *, take_focus: bool) -> None:
        """Submit a task with `key` that probes and loads `location` with its remembered recipe and open options."""
        recipe = self._document.recipe if location == self._document.location else self._saved_recipes.get(location)
        options, series = self._open_options.get(location, {}), self._series_by_file.get(location.file)

        def probe_and_load(*_: object) -> LoadedNode:
            """Load `location`, or return a "broken" node if reading it hangs or crashes a worker process."""
            try:
                probe(*location, read_node, options)
            except WorkerError as error:
                details = NodeDetails(NodeInfo(location.path, "broken", note=str(error)))
                return LoadedNode(details, error_message=str(error))
            return load_node(self.handles, location, recipe, options, series)

        self._queue.submit(key, probe_and_load, partial(self._on_node_loaded, take_focus), self._on_load_failed)

    def _on_dataset_grew(self) -> None:
        """Update the dataset's shape in the tree and in the inspector."""
        if dataset := self._document.dataset:
            location = dataset.location
            self._tree.show_shape(*location, dataset.view.expression.source.metadata.shape)
            self._queue.submit(
                "describe",
                lambda *_: read_details(self.handles, location, dataset),
                partial(self._update_details, location),
            )

    def _update_details(self, location: NodeLocation, details: NodeDetails) -> None:
        """Show `details` in the inspector, keeping its scroll position, if `location` is still the current node."""
        if location == self._current_location:
            scroll_bar = self._inspector.verticalScrollBar()
            position = scroll_bar.value()
            self._inspector.show_details(details)
            scroll_bar.setValue(position)

    def _on_load_failed(self, error: SlabcutError) -> None:
        """Close the displayed dataset, and request the message of `error` as the source pane's placeholder."""
        self._show_dataset(None)
        self.placeholder_requested.emit(str(error))

    def _on_node_loaded(self, take_focus: bool, result: LoadedNode) -> None:
        """Show `result` in the inspector, and display its dataset or the reason why it has none.

        If `take_focus`, emit `dataset_opened` for a dataset. Otherwise a selected group keeps the current dataset
        displayed.
        """
        details, dataset, state, error_message = result
        self._inspector.show_details(details)
        if dataset:
            if details.node.is_stack and details.node.kind == "dataset":
                self._tree.add_stack(Node(dataset.file, details.node))
            elif details.node.is_stack:
                self._tree.show_shape(*dataset.location, dataset.view.expression.source.metadata.shape)
            self._show_dataset(dataset, state)
            if error_message:
                self.error_reported.emit(error_message)
            if take_focus:
                self.dataset_opened.emit()
        elif error_message or take_focus:  # selecting a group keeps the current dataset displayed
            self._show_dataset(None)
            self.placeholder_requested.emit(
                error_message or f"{escape_text(details.node.path)} has no image to show. Choose a dataset in the tree."
            )

    def _show_dataset(self, dataset: Dataset | None, state: CutState | None = None) -> None:
        """Put `dataset` and `state` in the document. Remember the previous dataset's recipe, and close its view."""
        old_dataset, location = self._document.dataset, self._document.location
        if location and location.file in self.files:
            self._saved_recipes[location] = self._document.recipe
            self._saved_regions[location] = self._document.state and self._document.state.cut.regions
        if dataset and state:
            state = state._replace(cut=restore_editor_state(state.cut, self._saved_regions.get(dataset.location)))
        self._document.set_dataset(dataset, state)
        if old_dataset:
            self._queue.submit(object(), lambda *_: old_dataset.view.close())
