"""Gives an existing output the content of a finished staging copy, where a plain rename cannot.

A rename cannot replace a directory that is not empty. It would also make whoever adds to a shared file its owner, since
only root can give a file to another user.
"""

import ctypes
import filecmp
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import escape_text
from slabcut.engine.storage import output_lock

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_BLOCK_BYTES = 2**16


class _Change(NamedTuple):
    """One deferred file system operation, performed by `apply(source, destination)`."""

    apply: Callable[[Path, Path], object]
    source: Path
    destination: Path


def exchange_directories(new_path: Path, old_path: Path) -> None:
    """Swap the directories `new_path` and `old_path`, atomically if the system supports it."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    new_name, old_name = os.fsencode(new_path), os.fsencode(old_path)
    if renameat2 and renameat2(_AT_FDCWD, new_name, _AT_FDCWD, old_name, _RENAME_EXCHANGE) == 0:
        return
    # The name is not hidden, so that the user finds the backup if this process is killed between the renames.
    backup_path = old_path.with_name(f"{old_path.name}.{os.urandom(4).hex()}.old")
    try:
        old_path.rename(backup_path)
        new_path.rename(old_path)
    finally:
        if backup_path.exists():
            backup_path.rename(new_path if old_path.exists() else old_path)


def update_in_place(staging_path: Path, original_path: Path) -> None:
    """Give `original_path` the content of `staging_path`, keeping the inodes of the entries that exist in both.

    `staging_path` is consumed. Raise `SlabcutError`, before any change, if an affected path is read-only.
    """
    changes = list(_plan_changes(staging_path, original_path))
    for _, source, destination in changes:  # validate all first, so that a failure changes nothing
        for path in (source, destination, destination.parent):
            if path.is_relative_to(original_path) and path.exists() and not os.access(path, os.W_OK):
                raise SlabcutError(f"{escape_text(str(path))} is read-only, so nothing was added.")
    # Signal handlers run on the main thread, so Ctrl-C cannot interrupt a worker thread between two writes.
    with ThreadPoolExecutor(1, "slabcut-update") as executor:
        executor.submit(_apply_changes, changes).result()


def _apply_changes(changes: list[_Change]) -> None:
    """Perform each of the file system operations `changes`, in order."""
    for apply, source, destination in changes:
        apply(source, destination)


def _plan_changes(staging_path: Path, original_path: Path) -> Iterator[_Change]:
    """Yield the changes that make `original_path` equal to `staging_path`.

    Subdirectories come first, so that no metadata file lists an array that is absent.
    """
    if staging_path.is_file():
        yield _Change(_update_file, staging_path, original_path)
        return
    for entry in sorted(staging_path.iterdir(), key=Path.is_file):
        destination = original_path / entry.name
        if not os.path.lexists(destination):
            yield _Change(os.rename, entry, destination)
        elif entry.is_symlink() or (entry.is_file() and filecmp.cmp(entry, destination)):
            continue
        elif entry.is_file() or _has_retained_file(entry, destination):
            yield from _plan_changes(entry, destination)
        elif any(entry.iterdir()) or any(destination.iterdir()):  # a replaced array, whose chunks must change at once
            yield _Change(exchange_directories, entry, destination)
    for name in set(os.listdir(original_path)).difference(os.listdir(staging_path)):
        yield _Change(os.rename, original_path / name, staging_path / name)


def _has_retained_file(staging_path: Path, original_path: Path) -> bool:
    """Return True if a file below `staging_path` has the same mtime as its counterpart below `original_path`.

    Such a file is a hard link or an unmodified copy, so the directory was edited and not replaced.
    """
    pairs = (
        (entry, original_path / entry.relative_to(staging_path)) for entry in staging_path.rglob("*") if entry.is_file()
    )
    return any(
        counterpart.is_file() and entry.stat().st_mtime_ns == counterpart.stat().st_mtime_ns
        for entry, counterpart in pairs
    )


def _update_file(staging_path: Path, original_path: Path) -> None:
    """Give the file `original_path` the content of `staging_path`, writing only the blocks that differ.

    The new tail, which HDF5 readers ignore, is appended first, so a full disk leaves the original intact.
    `staging_path` is consumed. Raise `SlabcutError` if the original is locked or modified by another program, or if
    overwriting fails, which leaves a ".recovery" copy.
    """
    with original_path.open("rb+") as destination:
        original_stat = original_path.stat()
        original_size = original_stat.st_size
        with staging_path.open("rb") as source:
            changed_offsets = [
                offset
                for offset in range(0, original_size, _BLOCK_BYTES)
                if destination.read(size := min(_BLOCK_BYTES, original_size - offset)) != source.read(size)
            ]
            _wait_for_lock(destination, original_path)
            if original_path.stat().st_mtime_ns != original_stat.st_mtime_ns:
                display_name = escape_text(str(original_path))
                raise SlabcutError(f"Another program wrote {display_name} during the export, so it was not updated.")
            try:
                with original_path.open("ab") as tail:
                    shutil.copyfileobj(source, tail)
                    tail.flush()
                    os.fsync(tail.fileno())
            except OSError:
                destination.truncate(original_size)
                raise
        # Keep the complete copy under a visible name that no cleanup removes, in case the next writes are interrupted.
        recovery_name = f"{original_path.name[:200]}.{os.urandom(4).hex()}.recovery"
        recovery_path = staging_path.rename(original_path.with_name(recovery_name))
        try:
            _copy_blocks(recovery_path, destination, changed_offsets)
        except OSError as error:
            message = (
                f"{original_path} is partly updated: {error.strerror}. Its complete content is in {recovery_path}."
            )
            raise SlabcutError(escape_text(message)) from None
        recovery_path.unlink()


def _copy_blocks(source_path: Path, destination: BinaryIO, offsets: list[int]) -> None:
    """Copy the blocks at `offsets` from `source_path` to `destination`, and truncate it to the same size.

    The blocks are written in reverse order, so that the HDF5 superblock is last.
    """
    with source_path.open("rb") as source:
        for offset in reversed(offsets):
            source.seek(offset)
            destination.seek(offset)
            destination.write(source.read(_BLOCK_BYTES))
    destination.truncate(source_path.stat().st_size)
    os.fsync(destination.fileno())


def _wait_for_lock(file: BinaryIO, path: Path) -> None:
    """Lock `file` as libhdf5 does for writing, which excludes other libhdf5 readers and writers of `path`.

    Raise `SlabcutError` after `config.reader_timeout_seconds`.
    """
    if sys.platform != "win32":
        deadline = time.monotonic() + config.reader_timeout_seconds
        while not output_lock.try_flock(file.fileno()):
            if time.monotonic() >= deadline:
                raise SlabcutError(
                    f"{escape_text(str(path))} must be updated in place to keep its owner, but is open elsewhere. "
                    "Close it there, or choose another file."
                )
            time.sleep(config.lock_poll_seconds)
