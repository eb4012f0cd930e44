"""The identity of a source: the state of every file that it reads, as it was when the source was opened."""

import contextlib
import hashlib
import os
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from slabcut.engine.errors import CancelledError, SlabcutError, SourceChangedError
from slabcut.engine.formatting import escape_text


class FileState(NamedTuple):
    """The fields of `os.stat` by which a change to a file is detected."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode_metadata: tuple[int, int, int, int]
    """The mode, owner, group and link count."""

    @property
    def is_regular_file(self) -> bool:
        return stat.S_ISREG(self.inode_metadata[0])

    def has_same_content(self, other: "FileState") -> bool:
        """Return True if the inode, size and timestamps show no write or replacement between this state and `other`.

        `ctime_ns` reveals a write whose mtime was restored. It is ignored after a chmod, chown or new hard link.
        """
        is_ctime_explained = self.ctime_ns == other.ctime_ns or self.inode_metadata != other.inode_metadata
        return self[:3] == other[:3] and is_ctime_explained


def get_file_state(path: str | Path) -> FileState | None:
    """Return the state of `path`, following symbolic links, or None if it is missing or inaccessible."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    inode_metadata = status.st_mode, status.st_uid, status.st_gid, status.st_nlink
    return FileState(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, inode_metadata)


def _get_tree_state(directory: Path) -> FileState | None:
    """Return one state for all files below `directory`, or None if it is missing or inaccessible.

    `mtime_ns` is the latest modification time, and `ctime_ns` a checksum of each file's name, size and time.
    """
    if (state := get_file_state(directory)) is None:
        return None
    latest_ns, checksum, pending_directories = state.mtime_ns, 0, [str(directory)]
    prefix_length = len(str(directory))
    while pending_directories:
        with contextlib.suppress(OSError), os.scandir(pending_directories.pop()) as entries:
            for entry in entries:
                try:
                    status = entry.stat()
                except OSError:  # a dangling link
                    continue
                latest_ns = max(latest_ns, status.st_mtime_ns)
                checksum += zlib.crc32(ascii((entry.path[prefix_length:], status.st_size, status.st_mtime_ns)).encode())
                if entry.is_dir(follow_symlinks=False):
                    pending_directories.append(entry.path)
    return FileState(state.inode, 0, latest_ns, checksum, (0, 0, 0, 0))


def _create_change_error(path: Path, change: str) -> SourceChangedError:
    """Return the error for the source file `path`. `change` is a predicate that says how it has changed."""
    error = SourceChangedError(f"The source file {escape_text(str(path))} {change}. Open it again.")
    error.file_name = path.name
    return error


class SourceIdentity:
    """The file states that all datasets of one opened source share. The first state recorded for a file is retained."""

    def __init__(self) -> None:
        """Create an identity with an empty label and no recorded files."""
        self.label = ""
        """Distinguishes sources that read the same files, such as two datasets of one file."""
        self._states: dict[Path, FileState | None] = {}
        """None for a file that the source refers to, but that is missing."""
        self._opened_paths: set[Path] = set()
        self._append_checks: dict[Path, dict[str, Callable[[], bool]]] = {}
        self._flushes: dict[Path, Callable[[], None] | None] = {}
        """Has a key for each file that the caller can write through the source's own handle or memory map."""
        self._is_copy = self._is_snapshot = False
        self._directories: set[Path] = set()
        """The directories whose state is that of all the files below them."""
        self._creation_time_ns = time.time_ns()

    def track_directory(self, directory: Path) -> None:
        """Let `directory`, which holds too many files to record on opening, stand for all of them.

        A snapshot then also rejects files whose modification time is later than the creation of this identity.
        """
        self._directories.add(directory)

    def _read_state(self, path: Path) -> FileState | None:
        """Return the current state of the file or tracked directory `path`."""
        return _get_tree_state(path) if path in self._directories else get_file_state(path)

    def record_files(self, paths: Iterable[Path]) -> dict[Path, FileState | None]:
        """Record the current state of each of `paths` that has none yet, and return those new states."""
        return {
            path: self._states.setdefault(path, self._read_state(path)) for path in paths if path not in self._states
        }

    def record_open_file(self, path: Path, state: FileState | None) -> None:
        """Record that the source opened `path`, and its `state` unless one is recorded already.

        An identity from `create_copy` raises SourceChangedError if the file has changed since the original recorded it.
        """
        self._states.setdefault(path, state)
        self._opened_paths.add(path)
        if self._is_copy:
            self.check_unchanged([path])

    def allow_appends(self, path: Path, dataset_path: str, is_intact: Callable[[], bool]) -> None:
        """Let a SWMR writer extend `path`, while the picklable `is_intact` returns True for its dataset."""
        self._append_checks.setdefault(path, {}).setdefault(dataset_path, is_intact)

    def allow_writes(self, path: Path, flush: Callable[[], None] | None = None) -> None:
        """Accept writes to `path`, which the source sees, except during a snapshot. `flush` writes pending data."""
        self._flushes[path] = flush

    def create_copy(self) -> "SourceIdentity":
        """Return the identity with which to reopen the source, such that opening a changed file raises."""
        copy = self._select(path for path in list(self._states) if path not in self._flushes)
        copy._is_copy = True
        return copy

    def create_snapshot(self, paths: set[Path]) -> "SourceIdentity":
        """Return the identity of `paths` alone for the duration of an export, or `self` if it is a snapshot already.

        Record the paths that have no state yet, and flush the caller's pending writes. Raise SourceChangedError if a
        file has changed already.
        """
        snapshot, new_directories = self, set[Path]()
        if not self._is_snapshot:
            new_directories = self.record_files(paths).keys() & self._directories
            if self._directories:
                self._require_older_files(paths)
            snapshot = self._select(paths)
            snapshot._is_snapshot = True
            snapshot._flushes = {path: self._flushes[path] for path in paths & self._flushes.keys()}
            snapshot._states.update({path: self._get_flushed_state(path) for path in snapshot._flushes})
        snapshot.check_unchanged(path for path in list(snapshot._states) if path not in new_directories)
        return snapshot

    def _require_older_files(self, paths: set[Path]) -> None:
        """Raise SourceChangedError if one of the recorded `paths` was written or deleted since this identity exists."""
        for path in paths:
            state = self._states[path] or get_file_state(path.parent)
            if state and self._creation_time_ns < state.mtime_ns <= time.time_ns():
                raise _create_change_error(path, "has changed since it was opened")

    @classmethod
    def merge_snapshots(cls, snapshots: list["SourceIdentity"], names: list[str]) -> "SourceIdentity":
        """Return the snapshot of a stack, from the `snapshots` and `names` of its sources in their order."""
        merged = cls()
        merged.label = ascii((names, [snapshot.compute_digest() for snapshot in snapshots]))
        merged._is_snapshot = True
        for snapshot in reversed(snapshots):
            merged._states |= snapshot._states
            merged._flushes |= snapshot._flushes
            merged._directories |= snapshot._directories
            for path, checks in snapshot._append_checks.items():
                merged._append_checks.setdefault(path, {}).update(checks)
        return merged

    def check_unchanged(self, paths: Iterable[Path] | None = None) -> None:
        """Raise SourceChangedError if one of `paths` has changed. They default to the files that were opened.

        For a snapshot they default to all of its files.
        """
        if paths is None:
            paths = list(self._states if self._is_snapshot else self._opened_paths)
        for path in paths:
            is_tracked = path in self._states and (self._is_snapshot or path not in self._flushes)
            if is_tracked and (change := self._describe_change(path)):
                raise _create_change_error(path, change)

    @contextlib.contextmanager
    def report_changes(self) -> Iterator[None]:
        """Replace an error in the block by SourceChangedError if a file has changed, as that is its likely cause."""
        try:
            yield
        except SlabcutError as error:
            if not isinstance(error, CancelledError | SourceChangedError):
                self.check_unchanged()
            raise

    def compute_digest(self) -> str:
        """Return a SHA-256 digest of the label and of each existing file's real path, size and timestamps.

        Inode numbers are left out, since some file systems assign new ones when they are mounted.
        """
        files = {
            (os.path.realpath(path), state.size, state.mtime_ns, state.ctime_ns)
            for path, state in self._states.items()
            if state
        }
        return hashlib.sha256(ascii((self.label, sorted(files))).encode()).hexdigest()

    @property
    def has_files(self) -> bool:
        """True if at least one recorded file existed when it was recorded."""
        return any(self._states.values())

    def _select(self, paths: Iterable[Path]) -> "SourceIdentity":
        """Return a new identity with the recorded states and append checks of `paths`."""
        selected = SourceIdentity()
        selected.label, selected._creation_time_ns = self.label, self._creation_time_ns
        selected._directories = set(self._directories)
        selected._states = {path: self._states[path] for path in paths}
        appendable_paths = selected._states.keys() & self._append_checks.keys()
        selected._append_checks = {path: dict(self._append_checks[path]) for path in appendable_paths}
        return selected

    def _get_flushed_state(self, path: Path) -> FileState | None:
        """Flush the caller's pending writes to `path`, and return its current state."""
        if flush := self._flushes.get(path):
            flush()
        return self._read_state(path)

    def _describe_change(self, path: Path) -> str | None:
        """Return an error clause that says how `path` has changed, or None if it is unchanged or only appended to.

        Pending writes are flushed first. An append is accepted only where `allow_appends` permits it.
        """
        expected, actual = self._states[path], self._get_flushed_state(path)
        if expected is None:
            return None if actual is None else "has appeared since the data was opened"
        if actual is None:
            return "is missing, but existed when it was opened"
        if expected.has_same_content(actual):
            return None
        is_same_inode, checks = actual.inode == expected.inode, self._append_checks.get(path)
        if is_same_inode and actual.size < expected.size:
            return "has changed since it was opened: it was truncated"
        if is_same_inode and checks and all(is_intact() for is_intact in list(checks.values())):
            return None
        return "has changed since it was opened"

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the flush callbacks, the opened paths and the flag of a copy.

        The containers are copied, since reading threads may add to them.
        """
        state = vars(self._select(list(self._states)))
        return state | {"_flushes": dict.fromkeys(self._flushes), "_is_snapshot": self._is_snapshot}
