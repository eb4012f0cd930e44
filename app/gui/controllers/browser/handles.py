"""The open catalogs of the files in the tree. Use them on worker threads only."""

from collections.abc import Hashable
from pathlib import Path

from slabcut.engine import View
from slabcut.engine.formats.catalog import Catalog
from slabcut.engine.formats.dispatch import open_catalog
from slabcut.engine.sources.identity import FileState, get_file_state


class FileHandleCache:
    """One open catalog for each file path, and the views that are closed with it."""

    def __init__(self) -> None:
        """Create a cache with no open files."""
        self.open_files: dict[Path, Catalog] = {}
        self._states: dict[Path, FileState | None] = {}
        self._views: dict[Path, dict[Hashable, View]] = {}

    def get(self, file: Path) -> Catalog:
        """Return the handle of `file`.

        Reopen it if the file changed, so that it agrees with a newly opened dataset. A Zarr store is always reopened,
        since its directory does not show changes. A file that has no handle yet is opened.
        """
        state = get_file_state(file)
        if file not in self.open_files or (state and (state != self._states[file] or not state.is_regular_file)):
            # A search may still use the old handle, which closes with its last reference.
            self.open_files[file], self._states[file] = open_catalog(file), state
        return self.open_files[file]

    def add_view(self, file: Path, key: Hashable, view: View) -> None:
        """Own `view` of `file` under `key`. libhdf5 sees the changes to a file only once all its handles are closed."""
        self.close_view(file, key)
        self._views.setdefault(file, {})[key] = view

    def close_view(self, file: Path, key: Hashable) -> None:
        """Close and forget the view of `file` under `key`, if there is one."""
        if (view := self._views.get(file, {}).pop(key, None)) is not None:
            view.close()

    def close(self, file: Path) -> None:
        """Close and forget the handle and the views of `file`, if it has any."""
        for view in self._views.pop(file, {}).values():
            view.close()
        self._states.pop(file, None)
        if (handle := self.open_files.pop(file, None)) is not None:
            handle.close()

    def close_all(self) -> None:
        """Close and forget the handle of every open file."""
        for file in {*self.open_files, *self._views}:
            self.close(file)
