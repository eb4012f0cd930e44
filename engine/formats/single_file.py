"""Formats whose arrays are byte ranges of ordinary files, and the reader of an uncompressed array in such a file."""

import contextlib
import os
from collections.abc import Iterator
from collections.abc import Set as AbstractSet
from pathlib import Path

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.array_file import ArrayFile, FileArray
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.hdf5.files import create_open_error
from slabcut.engine.formatting import escape_text
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, ChunkStore
from slabcut.engine.sources.identity import get_file_state
from slabcut.engine.storage.byte_store import Versioned
from slabcut.engine.storage.local_file import LocalFile
from slabcut.engine.storage.strided import read_array
from slabcut.engine.types import Array, Selection


class SingleFile(ArrayFile):
    """An `ArrayFile` that is one ordinary file, which stays open."""

    def __init__(self, access_policy: AccessPolicy) -> None:
        """Open `access_policy.root_file`, and record its state. Raise `SlabcutError` if that fails."""
        super().__init__(access_policy)
        self.identity.record_open_file(self.file_path, get_file_state(self.file_path))
        try:
            local_file = LocalFile(str(self.file_path))
        except OSError as error:
            raise create_open_error(self.file_path, error) from None
        self._local_file: LocalFile | None = local_file
        self.metadata_files = {self.file_path}
        """This file, and any other that describes its arrays."""
        self._version, self._real_path = local_file.get_version(), os.path.realpath(self.file_path)

    @property
    def local_file(self) -> LocalFile:
        """The open file. Raises `SlabcutError` once it is closed."""
        if (local_file := self._local_file) is None:
            raise SlabcutError(f"{escape_text(self.file_path.name)} is closed. Read it before it is closed.")
        return local_file

    def resolve_path(self, *components: str) -> Path:
        """Return the joined `components` as a path, which is `file_path` if they name this file."""
        path = os.path.abspath(os.path.join(*components))
        return self.file_path if path == self._real_path else Path(path)

    def open_member_file(self, path: Path) -> LocalFile:
        """Return `path`, which is this file or another of its set, open for reading. Raise if that has changed."""
        if path == self.file_path:
            return self.local_file
        self.identity.check_unchanged([path])
        return LocalFile(str(path))

    def require_unchanged(self) -> None:
        """Raise `SourceChangedError` if the open file was written, since its arrays may have moved."""
        if self.local_file.get_version() != self._version:
            self.identity.check_unchanged()

    def create_error(self, reason: str) -> SlabcutError:
        """Return the error for a file that cannot be opened. `reason` is a clause, such as "it is truncated"."""
        return SlabcutError(escape_text(f"{self.file_path} cannot be opened: {reason.rstrip('.')}."))

    def require_size(self, size_bytes: int) -> None:
        """Raise `SlabcutError` if the file is shorter than `size_bytes`."""
        if self.local_file.get_size() < size_bytes:
            raise self.create_error("it is truncated; the copy may be incomplete")

    @contextlib.contextmanager
    def translate_errors(self, format_name: str) -> Iterator[None]:
        """Close the file if the block fails, and report a library's error as damage to a file of `format_name`."""
        try:
            yield
        except Exception as error:  # a parser raises any type of exception for a damaged file
            self.close()
            if isinstance(error, SlabcutError):
                raise
            reason = str(error)[:200] or type(error).__name__
            raise self.create_error(f"it is a damaged or unsupported {format_name} file: {reason}") from None

    def close(self) -> None:
        super().close()
        self._local_file = None  # it closes when the running reads have ended


class SingleFileArray(FileArray):
    """An array of a `SingleFile`. By default it is uncompressed and in C order."""

    file: SingleFile

    def __init__(
        self, file: SingleFile, path: str, metadata: ArrayMetadata, address: int, is_byte_swapped: bool = False
    ) -> None:
        """Describe the array at the byte offset `address`.

        With `is_byte_swapped`, it is stored in the opposite byte order to that of `metadata.dtype`.
        """
        super().__init__(file, path, metadata)
        self._address, self._is_byte_swapped = address, is_byte_swapped

    def create_store(self) -> ChunkStore | ArrayReader:
        return ArrayReader("CPU", self._read, is_direct=True)

    def _read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` into `out`. `context` is unused. Raise `SlabcutError` if the file is truncated."""
        with self.identity.report_changes():
            try:
                self.read_stored(selection, out)
            except OSError as error:
                raise SlabcutError(f"{self.metadata.name} cannot be read: {escape_text(str(error))}.") from None
        if self._is_byte_swapped:
            out.byteswap(inplace=True)

    def read_stored(self, selection: Selection, out: Array) -> None:
        """Copy the stored bytes of `selection` to `out`. Raise OSError if the file ends early."""
        read_array(self.read_bytes, 0, self.metadata.shape, selection, out)

    def read_bytes(self, offset: int, out: memoryview) -> None:
        """Fill `out` with the bytes at `offset` within the array."""
        self.file.local_file.read_into(self._address + offset, out)

    def require_valid_addresses(self) -> None:
        """Raise `SourceChangedError` if the file was written since it was opened."""
        self.file.require_unchanged()

    def get_own_files(self, selection: Selection | None) -> set[Path]:
        return {self.file.file_path}

    def get_byte_stores(self, selection: Selection) -> AbstractSet[Versioned]:
        return {self.file.local_file}
