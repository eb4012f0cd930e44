"""Copies the owner, group, mode and extended attributes of an output to the file or directory that replaces it."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

FINGERPRINT_XATTR = "user.slabcut.fingerprint"

_CONTENT_HASH_XATTRS = ("security.ima", "security.evm", FINGERPRINT_XATTR)  # valid only for the original content


def copy_access_rights(original_path: Path, replacement_path: Path) -> None:
    """Give the still empty `replacement_path` the group, mode and ACLs of `original_path`, as far as this user may.

    The owner is left for `copy_ownership`: in a sticky directory not even root can reopen another user's file.
    """
    _copy_inode_metadata(original_path, replacement_path, include_owner=False)


def copy_ownership(original_path: Path, replacement_path: Path) -> bool:
    """Copy the owner, group, mode and extended attributes of `original_path` to `replacement_path`.

    Entries that exist below both are handled recursively. Return False if this user may not set them all.
    """
    if replacement_path.is_symlink() or original_path.is_symlink():
        return True
    if original_path.is_dir() != replacement_path.is_dir() or replacement_path.samefile(original_path):
        return True
    names = set(os.listdir(original_path)).intersection(os.listdir(replacement_path)) if original_path.is_dir() else ()
    results = [copy_ownership(original_path / name, replacement_path / name) for name in names]
    return _copy_inode_metadata(original_path, replacement_path, include_owner=True) and all(results)


def _copy_inode_metadata(original_path: Path, replacement_path: Path, *, include_owner: bool) -> bool:
    """Copy the group, mode, extended attributes and, if `include_owner` is True, the owner of one inode.

    Every permitted change is made. Return True if all were permitted.
    """
    changes: list[Callable[[], object]] = []
    if sys.platform != "win32":
        expected, actual = original_path.stat(), replacement_path.stat()
        if actual.st_gid != expected.st_gid:
            changes.append(partial(os.chown, replacement_path, -1, expected.st_gid))
        if include_owner and actual.st_uid != expected.st_uid:
            changes.append(partial(os.chown, replacement_path, expected.st_uid, -1))
    if sys.platform == "linux":
        expected_names, actual_names = _list_xattrs(original_path), _list_xattrs(replacement_path)
        # These include an ACL that `replacement_path` has inherited from its directory.
        changes += [partial(os.removexattr, replacement_path, name) for name in actual_names - expected_names]
        changes += [partial(_copy_xattr, original_path, replacement_path, name) for name in expected_names]
    changes.append(partial(shutil.copymode, original_path, replacement_path))  # last, since chown clears the setgid bit
    is_complete = True
    for change in changes:
        try:
            change()
        except OSError as error:
            # EINVAL is for an ID that the user namespace does not map.
            if error.errno not in (errno.EPERM, errno.EACCES, errno.EINVAL, errno.EOPNOTSUPP):
                raise
            is_complete = False
    return is_complete


if sys.platform == "linux":

    def _list_xattrs(path: Path) -> set[str]:
        """Return the names of the extended attributes of `path`, except content hashes."""
        try:
            return set(os.listxattr(path)).difference(_CONTENT_HASH_XATTRS)
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            return set()

    def _copy_xattr(original_path: Path, replacement_path: Path, name: str) -> None:
        """Copy the extended attribute `name` from `original_path` to `replacement_path`, unless it is equal already."""
        value = os.getxattr(original_path, name)
        with contextlib.suppress(OSError):
            if os.getxattr(replacement_path, name) == value:  # setting even an equal SELinux label may be denied
                return
        os.setxattr(replacement_path, name, value)
