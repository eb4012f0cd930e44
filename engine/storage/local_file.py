"""A local file as a `ByteStore`."""

import os
import sys
import threading
import weakref

_MAX_READ_BYTES = 2**30  # macOS rejects a read of 2 GiB


class LocalFile:
    """A read-only `ByteStore` for the file at `path`. Its descriptor is closed when it is garbage collected."""

    def __init__(self, path: str) -> None:
        """Open `path` for unbuffered reading until this object is garbage collected. Raise OSError on failure."""
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._seek_lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def fileno(self) -> int:
        return self._file.fileno()

    def get_size(self) -> int:
        """Return the file's current size in bytes."""
        return os.fstat(self._file.fileno()).st_size

    def get_version(self) -> tuple[int, int]:
        """Return the file's size and modification time."""
        file_stat = os.fstat(self._file.fileno())
        return file_stat.st_size, file_stat.st_mtime_ns

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out` with the bytes at `offset`. Raise OSError if the file ends before `out` is full."""
        while out:
            read_bytes = self._read_partial(offset, out[:_MAX_READ_BYTES])
            if not read_bytes:
                raise OSError("the file ends early")
            offset, out = offset + read_bytes, out[read_bytes:]

    def _read_partial(self, offset: int, out: memoryview) -> int | None:
        """Read from `offset` into `out` with one read call, and return the byte count, which may be short or 0."""
        if sys.platform != "win32":
            return os.preadv(self._file.fileno(), [out], offset)
        with self._seek_lock:
            self._file.seek(offset)
            return self._file.readinto(out)
