"""Serializes the processes and threads that update one output, through a lock file in the same directory.

The output itself cannot be locked: it may not exist yet, each update replaces its inode, and libhdf5 locks it too.
"""

import contextlib
import errno
import os
import sys
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

from slabcut.engine.config import config
from slabcut.engine.errors import CancelledError

LOCK_SUFFIX = ".slabcut-lock"
_MAX_NAME_LENGTH = 40
_LOCKS_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def lock_output(path: Path, cancel: threading.Event | None) -> Iterator[None]:
    """Hold the lock of the output `path`, waiting until it is free. Raise `CancelledError` if `cancel` is set first."""
    real_path = Path(os.path.realpath(path))
    checksum = zlib.crc32(os.fsencode(real_path.name.casefold()))
    lock_path = real_path.with_name(f".{real_path.name[:_MAX_NAME_LENGTH]}.{checksum:08x}{LOCK_SUFFIX}")
    cancel = cancel or threading.Event()
    while (descriptor := _try_acquire_lock(lock_path)) is None:
        if cancel.wait(config.lock_poll_seconds):
            raise CancelledError("Cancelled.")
    try:
        yield
    finally:
        _release_lock(lock_path, descriptor)


def remove_stale_lock(lock_path: Path) -> None:
    """Remove the lock file `lock_path` unless a live process holds it."""
    with contextlib.suppress(OSError):
        if (descriptor := _try_acquire_lock(lock_path)) is not None:
            _release_lock(lock_path, descriptor)


if sys.platform == "win32":

    def _try_acquire_lock(lock_path: Path) -> int | None:
        """Return the descriptor of a new `lock_path`, which Windows deletes on close, or None if it exists."""
        try:
            return os.open(lock_path, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        except FileExistsError:
            return None

    def _release_lock(lock_path: Path, descriptor: int) -> None:
        """Close `descriptor`, which makes Windows delete the lock file `lock_path`."""
        os.close(descriptor)

else:
    import fcntl

    def try_flock(descriptor: int) -> bool:
        """Lock `descriptor` exclusively without blocking. Return True on success, and False on a conflict.

        On a file system without locks, return True. Raise OSError for any other failure.
        """
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED_ERRNOS:
                raise
        return True

    def _try_acquire_lock(lock_path: Path) -> int | None:
        """Create or open `lock_path`, and return its locked descriptor, or None if the caller must retry."""
        try:
            descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            with contextlib.suppress(OSError):  # FAT and some network file systems have no modes
                os.fchmod(descriptor, 0o666)  # other users must be able to lock it, whatever the umask
        except FileExistsError:
            try:
                descriptor = os.open(lock_path, os.O_RDWR | os.O_NOFOLLOW)
            except (FileNotFoundError, PermissionError):  # its creator has released it, or has yet to set its mode
                return None
        with contextlib.ExitStack() as on_failure, contextlib.suppress(FileNotFoundError):
            on_failure.callback(os.close, descriptor)
            # The previous holder may have unlinked this inode since it was opened.
            if try_flock(descriptor) and os.path.samestat(os.fstat(descriptor), os.stat(lock_path)):
                on_failure.pop_all()
                return descriptor
        return None

    def _release_lock(lock_path: Path, descriptor: int) -> None:
        """Remove the lock file `lock_path` if permitted, and close `descriptor`, which releases the lock."""
        with contextlib.suppress(OSError):  # in a sticky directory only its creator can remove it
            os.remove(lock_path)
        os.close(descriptor)
