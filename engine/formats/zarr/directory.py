"""Access to the files of a Zarr store, confined to its directory."""

import json
import os
import stat
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from slabcut.engine.errors import MissingDataError, OutsideDataError, SlabcutError
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formatting import escape_text, format_bytes, truncate_text
from slabcut.engine.sources.identity import get_file_state

_MAX_DOCUMENT_BYTES = 2**28  # consolidated metadata takes about 1 kB for each array


def is_valid_key(key: str) -> bool:
    """Return True if the slash-separated `key` can only name something below the directory that it is relative to."""
    return all(
        name not in ("", ".", "..") and "\0" not in name and os.path.basename(name) == name for name in key.split("/")
    )


def get_file_version(status: os.stat_result) -> Hashable:
    """Return a token from `status` that changes when its file is written or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class StoreDirectory:
    """The directory `access_policy.root_file`. A key is a slash-separated path relative to it.

    A symbolic link that leads out of it is followed only with `allow_outside`.
    """

    def __init__(self, access_policy: AccessPolicy) -> None:
        """Refer to the directory, without reading it."""
        self._access_policy, self.root = access_policy, access_policy.root_file
        self._prefix, self._real_root = os.path.join(self.root, ""), os.path.realpath(self.root)
        self._checked_directories = {""}

    def get_path(self, key: str) -> str:
        """Return the file system path of `key`."""
        return self._prefix + key

    def find_file(self, key: str) -> os.stat_result | None:
        """Return the status of the regular file `key`, or None if there is none.

        Raise `SlabcutError` if it is inaccessible, is of another type, or is behind a link that must not be followed.
        """
        path = self._prefix + key
        try:
            if not self._check_directory(key.rpartition("/")[0]):
                return None
            if stat.S_ISLNK((status := os.lstat(path)).st_mode):
                if not self._check_link(key):
                    return None
                status = os.stat(path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise SlabcutError(f"{self.format_key(key)} cannot be read: {(error.strerror or '').lower()}.") from None
        if not stat.S_ISREG(status.st_mode):
            raise SlabcutError(f"{self.format_key(key)} cannot be read: it is not a regular file.")
        return status

    def _check_directory(self, key: str) -> bool:
        """Check each link on the way to the directory `key`. Return False if a permitted one is dangling."""
        if key not in self._checked_directories:
            if not self._check_directory(key.rpartition("/")[0]):
                return False
            if stat.S_ISLNK(os.lstat(self._prefix + key).st_mode) and not self._check_link(key):
                return False
            self._checked_directories.add(key)
        return True

    def _check_link(self, key: str) -> bool:
        """Return whether the target of the symbolic link `key` exists. Raise unless the access policy permits it."""
        target = os.path.realpath(self._prefix + key)
        description = f"{self.format_key(key)} is a link to {escape_text(target)}"
        if not os.path.exists(target):  # as with git-annex, the data exists elsewhere, so it is not the fill value
            if self._access_policy.allow_missing:
                return False
            raise MissingDataError(f"{description}, which is missing.")
        if not (self._access_policy.allow_outside or Path(target).is_relative_to(self._real_root)):
            raise OutsideDataError(f"{description}, outside the store.")
        if Path(os.path.realpath(os.path.dirname(self._prefix + key))).is_relative_to(target):
            raise SlabcutError(f"{description}, which contains it.")
        return True

    def read_document(self, key: str) -> dict[str, Any] | None:
        """Return the JSON object in the file `key`, or None if there is no such file, and record the file's state.

        Raise `SlabcutError` if it is unreadable or not a JSON object.
        """
        if (status := self.find_file(key)) is None:
            return None
        if status.st_size > _MAX_DOCUMENT_BYTES:
            raise SlabcutError(f"{self.format_key(key)} is over the limit of {format_bytes(_MAX_DOCUMENT_BYTES)}.")
        path = self.root / key
        self._access_policy.identity.record_open_file(path, get_file_state(path))
        try:
            document = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise SlabcutError(f"{self.format_key(key)} is damaged or truncated: {escape_text(str(error))}.") from None
        if not isinstance(document, dict):
            raise SlabcutError(f"{self.format_key(key)} is damaged: it is not a JSON object.")
        return document

    def format_key(self, key: str) -> str:
        """Return the name of `key` for messages."""
        return truncate_text(f"{self.root.name}/{key}", 200)
