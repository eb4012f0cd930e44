"""Writes a file or directory under a temporary name, and renames it only when it is complete."""

import contextlib
import os
import platform
import re
import shutil
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from slabcut.engine.errors import OutputExistsError, SlabcutError
from slabcut.engine.formatting import escape_text
from slabcut.engine.storage.output_lock import LOCK_SUFFIX, lock_output, remove_stale_lock
from slabcut.engine.storage.output_update import exchange_directories, update_in_place
from slabcut.engine.storage.ownership import copy_access_rights, copy_ownership

_MAX_NAME_LENGTH = 40
_TEMPORARY_NAME_PATTERN = re.compile(
    r"\.(?P<name>.*)\.(?P<host>[0-9a-f]{8})-(?P<process>[0-9]{1,9})-[0-9a-f]{8,16}\.part", re.DOTALL
)


def validate_output_path(
    path: str | os.PathLike[str], *, overwrite: bool, source_paths: Iterable[Path] = (), is_directory: bool = False
) -> Path:
    """Return `path` with symbolic links resolved, or raise `SlabcutError` if it must not be written.

    An existing output requires `overwrite`, must be writable, must be a directory exactly if `is_directory` is True,
    and must not be or contain one of `source_paths`.
    """
    display_name, real_path = escape_text(os.fspath(path)), Path(os.path.realpath(path))
    if not os.path.isdir(real_path.parent):
        raise SlabcutError(
            f"{display_name} cannot be written: the directory {escape_text(str(real_path.parent))} does not exist."
        )
    if not os.path.exists(real_path):
        return real_path
    for source_path in filter(Path.exists, source_paths):
        if any(map(real_path.samefile, (source_path, *source_path.resolve().parents))):
            raise SlabcutError(
                f"{display_name} is a source of this data, and a source is never changed. Choose another name."
            )
    if not (real_path.is_dir() if is_directory else real_path.is_file()):
        raise SlabcutError(
            f"{display_name} is not a {'directory' if is_directory else 'regular file'}. Choose another name."
        )
    if not overwrite:
        raise OutputExistsError(f"{display_name} exists. Use overwrite to replace it, or choose another name.")
    if not os.access(real_path, os.W_OK):
        raise SlabcutError(f"{display_name} is read-only.")
    return real_path


@contextlib.contextmanager
def serialize_updates(path: Path, cancel: threading.Event | None) -> Iterator[None]:
    """Hold the lock that serializes updates of the output `path` for the duration of the `with` block.

    Raise `CancelledError` if `cancel` is set while waiting for the lock. Raise `SlabcutError` if the lock file cannot
    be created. A temporary `path` is not locked.
    """
    with contextlib.ExitStack() as stack:
        if not _TEMPORARY_NAME_PATTERN.fullmatch(path.name):  # a temporary file has only one writer
            try:
                stack.enter_context(lock_output(path, cancel))
            except OSError as error:
                raise create_write_error(path, error) from None
        yield


@contextlib.contextmanager
def write_atomically(
    path: str | os.PathLike[str],
    *,
    overwrite: bool,
    is_directory: bool = False,
    temporary_token: str | None = None,
    is_update: bool = False,
) -> Iterator[Path]:
    """Yield an empty temporary file, or directory if `is_directory` is True, that replaces `path` on success.

    On failure the temporary is removed and `path` is unchanged. The caller must check that a directory it overwrites
    contains nothing to keep. A caller that passes `temporary_token` must also call `remove_stale_temporaries`, once for
    all of its outputs.

    The result gets the owner, group, mode and extended attributes of the output that it replaces. If this user may not
    set them and `is_update` is True, which means that the result is a modified copy of `path`, the original is updated
    in place instead. Raise `SlabcutError` if `path` exists without `overwrite`, cannot be written, or is changed by
    another program meanwhile.
    """
    display_name = escape_text(os.fspath(path))
    real_path = validate_output_path(path, overwrite=overwrite, is_directory=is_directory)
    temporary_path = create_temporary_path(real_path, temporary_token or create_temporary_token())
    try:
        if temporary_token is None:
            remove_stale_temporaries(real_path.parent, [real_path.name])
        old_fingerprint = compute_path_fingerprint(real_path)
        temporary_path.mkdir() if is_directory else temporary_path.touch(exist_ok=False)
        if old_fingerprint:
            copy_access_rights(real_path, temporary_path)
        yield temporary_path
        for file_path in iter_files(temporary_path) if old_fingerprint else ():
            with file_path.open("rb+" if sys.platform == "win32" else "rb") as file:
                os.fsync(file.fileno())  # so that a power failure cannot lose both the old and the new data
        if compute_path_fingerprint(real_path) != old_fingerprint:
            raise SlabcutError(f"Another program wrote {display_name} during the export, so it was not replaced.")
        if old_fingerprint and not copy_ownership(real_path, temporary_path) and is_update:
            update_in_place(temporary_path, real_path)
            return
        try:
            (exchange_directories if is_directory and old_fingerprint else os.replace)(temporary_path, real_path)
        except PermissionError:  # Windows cannot replace an open file
            raise SlabcutError(f"{display_name} cannot be replaced. If it is open in any program, close it.") from None
    except OSError as error:
        raise create_write_error(path, error) from None
    finally:
        remove_path(temporary_path)


def create_write_error(path: str | os.PathLike[str], error: OSError) -> SlabcutError:
    """Return the user-facing error for the `error` that occurred while writing `path`."""
    cause = os.strerror(error.errno) if error.errno else str(error)
    return SlabcutError(escape_text(f"{os.fspath(path)} cannot be written: {cause}."))


def create_parent_directory(path: Path) -> None:
    """Create the missing ancestor directories of `path`. Raise `SlabcutError` on failure."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise create_write_error(path, error) from None


def create_temporary_token() -> str:
    """Return a "host-pid-random" token that marks the temporaries of one job, whichever process writes them."""
    return f"{_compute_host_hash()}-{os.getpid()}-{os.urandom(4).hex()}"


def create_temporary_path(path: Path, temporary_token: str) -> Path:
    """Return a unique hidden sibling of `path` whose name contains `temporary_token`."""
    return path.with_name(f".{path.name[:_MAX_NAME_LENGTH]}.{temporary_token}{os.urandom(4).hex()}.part")


def _compute_host_hash() -> str:
    """Return the CRC-32 of this machine's host name as 8 hexadecimal digits."""
    return f"{zlib.crc32(platform.node().encode()):08x}"


def iter_files(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, or else all files below it, skipping symbolic links."""
    if path.is_file():
        yield path
        return
    for directory, _, names in os.walk(path):
        yield from (Path(directory, name) for name in names if not os.path.islink(os.path.join(directory, name)))


def remove_path(path: Path) -> None:
    """Remove the file or directory tree `path`, ignoring errors."""
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove_stale_temporaries(directory: Path, output_names: Iterable[str], temporary_token: str | None = None) -> None:
    """Remove unused lock files and stale temporaries from `directory`.

    A temporary is stale if it has `temporary_token`, or if a process on this host that has exited created it for one of
    `output_names`.
    """
    name_prefixes = {name[:_MAX_NAME_LENGTH] for name in output_names}
    with contextlib.suppress(OSError):
        entry_names = os.listdir(directory)
        for lock_name in (name for name in entry_names if name.endswith(LOCK_SUFFIX)):
            remove_stale_lock(directory / lock_name)
        for match in filter(None, map(_TEMPORARY_NAME_PATTERN.fullmatch, entry_names)):
            is_local_output = match["name"] in name_prefixes and match["host"] == _compute_host_hash()
            if (temporary_token and temporary_token in match[0]) or (
                is_local_output and _has_process_exited(int(match["process"]))
            ):
                remove_path(directory / match[0])


def _has_process_exited(pid: int) -> bool:
    """Return True if the process `pid` is known to have exited or to be a zombie. Always False on Windows."""
    try:
        if sys.platform != "win32":  # on Windows, signal 0 would interrupt the process
            os.kill(pid, 0)  # only checks that the process exists
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    with contextlib.suppress(OSError):  # a killed command's child stays a zombie in a container with no init process
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].startswith(b" Z")
    return False


def compute_path_fingerprint(path: Path) -> tuple[int, int] | None:
    """Return a fingerprint of the inodes, sizes and mtimes of the files at or below `path`, or None if it is absent."""
    if not path.exists():
        return None
    file_stats = map(Path.stat, iter_files(path))
    return path.stat().st_ino, sum(hash((stat.st_ino, stat.st_size, stat.st_mtime_ns)) for stat in file_stats)
