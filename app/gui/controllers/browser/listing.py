"""Fills the file tree with the members of groups and with the matches of its filter."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import QObject, Signal

from slabcut.app.gui.controllers.browser.handles import FileHandleCache
from slabcut.app.gui.probing import list_entries, list_member_paths, probe_search
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine import SlabcutError
from slabcut.engine.formats.catalog import Catalog
from slabcut.engine.model.nodes import NodeInfo
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.widgets.file_tree import FileTree, Node

_PAGE_SIZE = 200
_MAX_MATCHES = 200


class TreeLoader(QObject):
    """Answers the tree's requests for group members and filter matches in the background."""

    error_reported = Signal(str)

    def __init__(self, tree: FileTree, handles: FileHandleCache, queues: TaskQueues) -> None:
        """Connect to the member and filter requests of `tree`. Reads run on `queues`, and searches use `handles`."""
        super().__init__()
        self._tree, self._handles, self._queues = tree, handles, queues
        self._cached_members: tuple[object, list[str]] = None, []
        """The key and member paths of the last large group. Sorting 100,000 names for each page takes a second."""
        tree.members_requested.connect(self._request_page)
        tree.member_requested.connect(self._request_member)
        tree.filter_changed.connect(self._request_search)

    def _report_error(self, error: SlabcutError) -> None:
        """Emit `error_reported` with the message of `error`."""
        self.error_reported.emit(str(error))

    def _get_member_paths(self, group: Node, *, refresh: bool = False) -> list[str]:
        """Return the sorted member paths of `group`. The last large group is cached, unless `refresh` is True."""
        cache_key = group.file, group.entry.path
        if self._cached_members[0] == cache_key and not refresh:
            return self._cached_members[1]
        paths = list_member_paths(*cache_key)
        if len(paths) > _PAGE_SIZE:
            self._cached_members = cache_key, paths
        return paths

    def _request_page(self, group: Node, start_index: int) -> None:
        """List up to `_PAGE_SIZE` members of `group` from `start_index` in the background, and add them to the tree."""

        def read_page(*_: object) -> tuple[list[NodeInfo], int]:
            """Return the entries of the requested page, and the total number of members in the group."""
            paths = self._get_member_paths(group, refresh=not start_index)
            return list_entries(group.file, paths[start_index : start_index + _PAGE_SIZE]), len(paths)

        self._queues.files.submit(
            object(), read_page, lambda result: self._tree.show_members(group, start_index, *result), self._report_error
        )

    def _request_member(self, group: Node, path: str) -> None:
        """Add the member `path` of `group` to the tree without listing the pages before it."""

        def read_member(_: ExecutionContext, send_partial: Callable[[Any], None]) -> None:
            """Pass the index and the entry of `path` to `send_partial`, if the group has that member."""
            if path in (paths := self._get_member_paths(group)):
                send_partial((paths.index(path), *list_entries(group.file, [path])))

        self._queues.files.submit(
            "member",
            read_member,
            on_error=self._report_error,
            on_partial=lambda result: self._tree.show_member(group, *result),
        )

    def _request_search(self, text: str) -> None:
        """Cancel the running search and, unless `text` is empty, search the open files for paths that contain it."""

        def start_search(handles: dict[Path, Catalog]) -> None:
            """Submit the search of the open files in `handles` to the search queue."""
            self._queues.search.submit(
                "search", partial(_find_matches, handles, text), self._show_matches, self._report_error
            )

        for queue in (self._queues.files, self._queues.search):
            queue.cancel("search")
        if text:  # the handles are listed after the queued tasks that open or close files
            self._queues.files.submit("search", lambda *_: dict(self._handles.open_files), start_search)

    def _show_matches(self, nodes: list[Node]) -> None:
        """List `nodes` as the filter's matches, with a note if there are none or the limit was reached."""
        truncation_note = "Type more to narrow the search." if len(nodes) == _MAX_MATCHES else ""
        self._tree.show_matches(nodes, truncation_note if nodes else "No matches.")


def _find_matches(
    handles: dict[Path, Catalog], text: str, context: ExecutionContext, _: Callable[[Any], None]
) -> list[Node]:
    """Return up to `_MAX_MATCHES` nodes of the files in `handles` whose paths contain `text`, ignoring case."""
    nodes: list[Node] = []
    for file, handle in handles.items():
        probe_search(file)
        paths = []
        for path in handle.iter_paths():
            context.raise_if_cancelled()
            if text.casefold() in path.casefold():
                paths.append(path)
                if len(nodes) + len(paths) == _MAX_MATCHES:
                    break
        nodes += (Node(file, entry) for entry in list_entries(file, paths))
        if len(nodes) == _MAX_MATCHES:
            break
    return nodes
