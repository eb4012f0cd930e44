"""The tree of open files. It requests a group's members lazily, one page at a time."""

from pathlib import Path
from typing import NamedTuple

import shiboken6
from PySide6.QtCore import QItemSelectionModel, QPoint, Qt, QTimer, Signal
from PySide6.QtWidgets import QApplication, QLineEdit, QTreeWidget, QTreeWidgetItem, QWidget

from slabcut.engine.formatting import escape_text, format_shape, truncate_text
from slabcut.engine.model.nodes import NodeInfo
from slabcut.engine.types import Shape
from slabcut.widgets.controls import create_column, escape_tooltip
from slabcut.widgets.name_delegate import NameDelegate
from slabcut.widgets.theme import load_row_icon

_FILTER_DELAY_MILLISECONDS = 150
_ICON_NAMES = ("file", "folder", "broken", "table", "line", "image", "stack")


class Node(NamedTuple):
    """An HDF5 object or stack (`entry`) and the `file` that contains it."""

    file: Path
    entry: NodeInfo

    @property
    def source(self) -> str:
        """The source string for the command line: `FILE::/path`, or `FILE` for the root group."""
        return str(self.file) if self.entry.path == "/" else f"{self.file}::{self.entry.path}"


class _Item(QTreeWidgetItem):
    """A tree row for `node`, or the "more…" row of that group if `next_page_start` is not None."""

    def __init__(self, node: Node, text: str, next_page_start: int | None = None) -> None:
        """Create a row labeled `text` for `node`.

        With `next_page_start`, it is the group's "more…" row. `next_page_start` is the index of the first member that
        is not listed yet.
        """
        super().__init__([escape_text(text)])
        self.node = node
        self.next_page_start = next_page_start
        """For a "more…" row, the index of the first member that is not listed yet."""
        self.is_requested = False
        self.member_index = 0
        """The index among the parent group's members. Set only for rows beyond the loaded pages."""
        self.loaded_count = 0
        """The number of members in loaded pages. The "more…" row follows them, then individually loaded rows."""


def _get_icon_name(entry: NodeInfo) -> str:
    """Return the icon name for `entry`, from its kind and its number of axes longer than 1."""
    if entry.is_stack:
        return "stack"
    if entry.kind != "dataset":
        return {"group": "folder", "broken": "broken"}.get(entry.kind, "table")
    nonsingleton_count = sum(extent > 1 for extent in entry.shape or ()) if entry.is_numeric else 0
    return ("table", "line", "image")[min(nonsingleton_count, 2)]


class FileTree(QWidget):
    """The tree of open files, with a filter field that replaces the tree with a list of matches."""

    members_requested = Signal(object, int)
    """Arguments: a group's node, and the index of the first member of the requested page."""
    member_requested = Signal(object, str)
    """Arguments: a group's node, and the path of a member that may be beyond the loaded pages."""
    node_selected = Signal(object)
    """Argument: the node that became the only selected one. Extending the selection does not emit this."""
    selection_changed = Signal()
    menu_requested = Signal(QPoint)
    """Argument: the global position for the context menu."""
    clicked = Signal()
    """Emitted for a click that leaves one dataset or stack selected, even if it was already selected."""
    filter_changed = Signal(str)

    def __init__(self) -> None:
        """Create the filter field, the empty tree and the hidden list of matches."""
        super().__init__()
        self.filter_edit = QLineEdit(placeholderText="Filter by name", clearButtonEnabled=True)
        self.tree, self.match_list = self._create_tree(), self._create_tree()
        self.match_list.setRootIsDecorated(False)
        self.match_list.setTextElideMode(Qt.TextElideMode.ElideLeft)
        self.match_list.hide()
        self.setLayout(create_column(self.filter_edit, self.tree, self.match_list, spacing=4))
        self._deferred_item: QTreeWidgetItem | None = None
        self._items: dict[tuple[Path, str], _Item] = {}
        self._shapes: dict[tuple[Path, str], Shape] = {}
        """Shapes that override the listing: that of a group's stack, or of a dataset that has grown."""
        self._series_lengths: dict[Path, int] = {}
        """The number of files in the series that a file stands for."""
        self._pending_reveal: tuple[Path, str] | None = None
        self._icons = {name: load_row_icon(name) for name in _ICON_NAMES}
        self._filter_timer = QTimer(self, singleShot=True, interval=_FILTER_DELAY_MILLISECONDS)
        self._filter_timer.timeout.connect(self._apply_filter)
        self.filter_edit.textChanged.connect(lambda: self._filter_timer.start())
        self.tree.itemExpanded.connect(self._request_members)

    def _create_tree(self) -> QTreeWidget:
        """Create a tree widget whose rows display a name and a shape, connected to this widget's slots."""
        tree = QTreeWidget(columnCount=2)
        tree.setHeaderHidden(True)
        tree.setUniformRowHeights(True)
        tree.setIndentation(12)
        tree.hideColumn(1)  # the delegate draws the shape in the room that the name leaves
        tree.setItemDelegate(NameDelegate(tree))
        tree.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        tree.setSelectionMode(QTreeWidget.SelectionMode.ExtendedSelection)
        tree.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        tree.itemSelectionChanged.connect(self._on_selection_changed)
        tree.itemClicked.connect(self._on_item_clicked)
        tree.customContextMenuRequested.connect(self._on_menu_requested)
        return tree

    @property
    def _visible_tree(self) -> QTreeWidget:
        """The list of matches while a filter is applied, and the file tree otherwise."""
        return self.tree if self.match_list.isHidden() else self.match_list

    @property
    def selected_nodes(self) -> list[Node]:
        """The selected nodes from top to bottom, regardless of the order of selection."""
        selected_items = self._visible_tree.selectedItems()
        items = (item for item in selected_items if isinstance(item, _Item) and item.next_page_start is None)
        return [item.node for item in sorted(items, key=self._get_index_path)]

    def _get_index_path(self, item: QTreeWidgetItem) -> list[int]:
        """Return the row indices from the top level down to `item`, which sort in display order."""
        parent = item.parent()
        if parent is None:
            return [self._visible_tree.indexOfTopLevelItem(item)]
        return [*self._get_index_path(parent), parent.indexOfChild(item)]

    def _create_item(self, node: Node, text: str) -> _Item:
        """Create a detached row labeled `text`, with the icon, tooltip and shape of `node`."""
        item, entry = _Item(node, text), node.entry
        item.setIcon(0, self._icons[_get_icon_name(entry)])
        item.setToolTip(0, escape_tooltip(f"{truncate_text(entry.path, 1000)}\n{entry.summary}".strip()))
        if shape := self._shapes.get((node.file, entry.path), entry.shape):
            item.setText(1, format_shape(shape))
        return item

    def _insert_item(self, parent: QTreeWidgetItem | None, index: int, node: Node, text: str) -> _Item:
        """Create and register a row for `node` at `index` under `parent`, or at the top level if that is None."""
        item = self._items[node.file, node.entry.path] = self._create_item(node, text)
        if node.entry.kind == "group":
            item.setChildIndicatorPolicy(QTreeWidgetItem.ChildIndicatorPolicy.ShowIndicator)
        if parent is None:  # PySide would never free a child that is added to the invisible root item
            self.tree.insertTopLevelItem(index, item)
        else:
            parent.insertChild(index, item)
        return item

    def add_file(self, file: Path, series_length: int = 1) -> None:
        """Add an expanded top-level row for `file`, the first of `series_length` joined files, unless it has one."""
        if (file, "/") not in self._items:
            self._series_lengths[file] = series_length
            item = self._insert_item(None, self.tree.topLevelItemCount(), Node(file, NodeInfo("/", "group")), file.name)
            item.setIcon(0, self._icons["file"])
            item.setToolTip(0, escape_tooltip(escape_text(str(file))))
            item.setExpanded(True)
            self._update_file_labels()
            self._apply_filter()

    def get_file_label(self, file: Path) -> str:
        """Return the name of `file`, after the directory that tells it from each other open file of that name.

        The label of a series also counts its other files.
        """
        other_count = self._series_lengths.get(file, 1) - 1
        return self._get_distinct_name(file) + f" + {other_count:,} more" * bool(other_count)

    def _get_distinct_name(self, file: Path) -> str:
        """Return the shortest end of the path `file` that no other open file has."""
        namesakes = [other for other in self._list_files() if other.name == file.name and other != file]
        if not namesakes:
            return file.name
        lengths = range(2, len(file.parts))
        length = next((n for n in lengths if all(other.parts[-n:] != file.parts[-n:] for other in namesakes)), 0)
        return str(Path(*file.parts[-length:]))

    def _list_files(self) -> list[Path]:
        """Return the files that have a row."""
        items = map(self.tree.topLevelItem, range(self.tree.topLevelItemCount()))
        return [item.node.file for item in items if isinstance(item, _Item) and item.node.entry.path == "/"]

    def _update_file_labels(self) -> None:
        """Label the row of each file with the result of `get_file_label`."""
        for file in self._list_files():
            self._items[file, "/"].setText(0, escape_text(self.get_file_label(file)))

    def add_stack(self, node: Node) -> None:
        """Select the top-level row of the user-defined stack `node`, first adding it above its file if necessary."""
        key = node.file, node.entry.path
        if key not in self._items:
            self._items[key] = self._create_item(node, truncate_text(node.entry.path))
            self.tree.insertTopLevelItem(self.tree.indexOfTopLevelItem(self._items[node.file, "/"]), self._items[key])
        self._select_item(self._items[key])

    def show_shape(self, file: Path, path: str, shape: Shape) -> None:
        """Display `shape` for the object at `path` in `file`, overriding the shape from the listing."""
        self._shapes[file, path] = shape
        if item := self._items.get((file, path)):
            item.setText(1, format_shape(shape))
            self.tree.viewport().update()

    def remove_file(self, file: Path) -> None:
        """Delete the rows of `file` and of its stacks."""
        roots = [item for key, item in self._items.items() if key[0] == file and item.parent() is None]
        self._items = {key: item for key, item in self._items.items() if key[0] != file}
        self._shapes = {key: shape for key, shape in self._shapes.items() if key[0] != file}
        for root in roots:
            self.tree.selectionModel().clear()  # otherwise Qt would select an adjacent row
            shiboken6.delete(root)  # PySide keeps a removed item alive as long as the tree
        self._update_file_labels()
        self._apply_filter()

    def show_members(self, group: Node, start_index: int, entries: list[NodeInfo], member_count: int) -> None:
        """Add `entries`, the page of the members of `group` from `start_index`.

        A "more…" row follows if fewer than `member_count` members are loaded.
        """
        parent = self._items.get((group.file, group.entry.path))
        if parent is None or parent.loaded_count != start_index:
            return  # the file was closed or reloaded after the request
        parent.takeChild(start_index)
        for index, entry in enumerate(entries, start_index):
            if (group.file, entry.path) not in self._items:
                self._insert_item(parent, index, Node(group.file, entry), entry.name)
        parent.loaded_count = loaded_count = start_index + len(entries)
        if loaded_count < member_count:
            more_item = _Item(group, f"{member_count - loaded_count:,} more…", loaded_count)
            parent.insertChild(loaded_count, more_item)
        parent.setChildIndicatorPolicy(QTreeWidgetItem.ChildIndicatorPolicy.DontShowIndicatorWhenChildless)
        self._continue_reveal()

    def show_member(self, group: Node, member_index: int, entry: NodeInfo) -> None:
        """Add a row for `entry`, member `member_index` of `group`, without loading the pages before it."""
        parent = self._items.get((group.file, group.entry.path))
        if parent is None or not 0 < parent.loaded_count <= member_index or (group.file, entry.path) in self._items:
            return
        unpaged_items = map(parent.child, range(parent.loaded_count + 1, parent.childCount()))
        preceding_count = sum(isinstance(item, _Item) and item.member_index < member_index for item in unpaged_items)
        index = parent.loaded_count + 1 + preceding_count
        self._insert_item(parent, index, Node(group.file, entry), entry.name).member_index = member_index
        self._continue_reveal()

    def show_matches(self, nodes: list[Node], note: str) -> None:
        """Replace the filter's results with `nodes`, followed by a row with the text `note` unless it is empty."""
        self.match_list.clear()
        items = [self._create_item(node, node.entry.path) for node in nodes]
        if len(files := {node.file for node in nodes}) > 1:
            labels = {file: escape_text(self.get_file_label(file)) for file in files}
            for item in items:
                item.setText(1, labels[item.node.file])
        self.match_list.addTopLevelItems(items)
        if note:
            self.match_list.addTopLevelItem(QTreeWidgetItem([note]))

    def reveal_path(self, file: Path, path: str) -> None:
        """Expand the ancestors of `path` in `file` as their members are loaded, then select its row."""
        self._pending_reveal = file, path
        parts = path.split("/")
        for depth in range(1, len(parts)):
            if group := self._items.get((file, "/".join(parts[:depth]) or "/")):
                group.setExpanded(True)
                member = "/".join(parts[: depth + 1])
                if 0 < group.loaded_count < group.childCount() and (file, member) not in self._items:
                    self.member_requested.emit(group.node, member)
        if item := self._items.get((file, path)):
            self._select_item(item)

    def _continue_reveal(self) -> None:
        """Resume an unfinished `reveal_path` after rows were added."""
        if self._pending_reveal:
            self.reveal_path(*self._pending_reveal)

    def _select_item(self, item: _Item) -> None:
        """Make `item` the only selected row, without emitting `node_selected`.

        This ends a pending `reveal_path` and emits `selection_changed`.
        """
        self._pending_reveal = None
        self.tree.blockSignals(True)
        self.tree.setCurrentItem(
            item, 0, QItemSelectionModel.SelectionFlag.ClearAndSelect | QItemSelectionModel.SelectionFlag.Rows
        )
        self.tree.blockSignals(False)
        self.selection_changed.emit()

    def _request_members(self, item: _Item) -> None:
        """Emit `members_requested` once for `item`: a group's first page, or the page of a "more…" row."""
        if not item.is_requested:
            item.is_requested = True
            self.members_requested.emit(item.node, item.next_page_start or 0)

    def _on_selection_changed(self) -> None:
        """Emit `selection_changed`. For a single row, first emit `node_selected` or request the next page."""
        items, self._deferred_item = self._visible_tree.selectedItems(), None
        if len(items) == 1 and isinstance(item := items[0], _Item):
            if self._is_deferred(item):
                self._deferred_item = item
            elif item.next_page_start is None:
                self._pending_reveal = None
                if item.treeWidget() is self.match_list:  # keep it selected after the filter is cleared
                    self.reveal_path(item.node.file, item.node.entry.path)
                self.node_selected.emit(item.node)
            else:
                self._request_members(item)
        self.selection_changed.emit()

    def _is_deferred(self, item: _Item) -> bool:
        """Return True if the right button selects the dataset `item`, whose menu may link it to the displayed one."""
        return item.node.entry.kind == "dataset" and QApplication.mouseButtons() == Qt.MouseButton.RightButton

    def _on_item_clicked(self, item: QTreeWidgetItem) -> None:
        """Emit `clicked` if `item` is a dataset or stack and is the only selected row.

        A row that only the right button has selected is loaded now.
        """
        if item is self._deferred_item:
            self._on_selection_changed()
        has_data = isinstance(item, _Item) and (item.node.entry.kind == "dataset" or item.node.entry.is_stack)
        if has_data and self._visible_tree.selectedItems() == [item]:
            self.clicked.emit()

    def _on_menu_requested(self, point: QPoint) -> None:
        """Emit `menu_requested` with the viewport position `point` in global coordinates, if a node is selected."""
        if self.selected_nodes:
            self.menu_requested.emit(self._visible_tree.viewport().mapToGlobal(point))

    def _apply_filter(self) -> None:
        """Display the match list if the filter has text, else the tree, and emit `filter_changed`."""
        text = self.filter_edit.text().strip()
        self.tree.setVisible(not text)
        self.match_list.setVisible(bool(text))
        self.show_matches([], "Searching…")
        self.filter_changed.emit(text)
        self.selection_changed.emit()
