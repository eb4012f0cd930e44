"""Outputs that other users and other processes also write."""

import errno
import fcntl
import os
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import pytest
import zarr

from slabcut.engine import CancelledError, SlabcutError, export_many, from_array
from slabcut.engine.storage import output_lock, output_update
from support.helpers import assert_bitwise_equal, create_sample, read_hdf5, snapshot_directory, write_hdf5

VALUES = create_sample((3, 200, 200), noise=True)
OWNER, GROUP = 1234, 4321
ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
# Version 2, then (tag, permissions, ID) for the owner, user 777, the group, the mask and others.
ACL = struct.pack("<I" + "HHi" * 5, 2, 1, 7, -1, 2, 7, 777, 4, 5, -1, 16, 7, -1, 32, 0, -1)

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can create another user's files")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, set_config):
    monkeypatch.chdir(tmp_path)
    set_config(lock_poll_seconds=0.002)


def read_dataset(output, name):
    return read_hdf5(output, name) if output.endswith(".h5") else zarr.open_group(output, mode="r")[name][...]


def set_xattr(path, name, value):
    """Set the extended attribute `name` of `path`, or skip the test if the file system does not support it."""
    try:
        os.setxattr(path, name, value)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        pytest.skip(f"the file system does not support {name}")


def get_ownership(path):
    stat = os.stat(path)
    return stat.st_uid, stat.st_gid, stat.st_mode, {name: os.getxattr(path, name) for name in os.listxattr(path)}


def create_foreign_output(output):
    """Create `output` with the dataset /group/old, owned by another user. Return the ownership of each of its paths."""
    from_array(VALUES).export(f"{output}::/group/old")
    paths = [Path(output), *Path(output).rglob("*")]
    for path in paths:
        os.chown(path, OWNER, GROUP)
        set_xattr(path, "user.project", b"beamtime")
        set_xattr(path, ACCESS_ACL, ACL)
    return {path: get_ownership(path) for path in paths}


def deny_chown(monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "chown", raise_permission_error)


@requires_root
@pytest.mark.parametrize("may_chown", [True, False])
@pytest.mark.parametrize("is_batch", [False, True])
@pytest.mark.parametrize("output", ["shared.h5", "shared.zarr"])
def test_adding_keeps_owner_group_and_extended_attributes(monkeypatch, output, is_batch, may_chown):
    expected = create_foreign_output(output)
    write_hdf5("in.h5", VALUES[::-1])
    if not may_chown:
        deny_chown(monkeypatch)
    if is_batch:
        assert not export_many(["in.h5"], output=f"{output}::/group/new", workers=0).failures
    else:
        from_array(VALUES[::-1]).export(f"{output}::/group/new")
    assert_bitwise_equal(read_dataset(output, "group/new"), VALUES[::-1])
    from_array(VALUES[0, :9]).export(f"{output}::/group/new", overwrite=True)
    assert_bitwise_equal(read_dataset(output, "group/new"), VALUES[0, :9])
    assert_bitwise_equal(read_dataset(output, "group/old"), VALUES)
    assert {path: get_ownership(path) for path in expected} == expected
    assert sorted(os.listdir()) == ["in.h5", output]


@requires_root
def test_in_place_update_fails_while_a_reader_holds_the_lock(tmp_path, monkeypatch, set_config):
    create_foreign_output("shared.h5")
    deny_chown(monkeypatch)
    set_config(reader_timeout_seconds=0)
    expected = snapshot_directory(tmp_path)
    with open("shared.h5", "rb") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)  # as libhdf5 in another process does
        with pytest.raises(SlabcutError, match="open elsewhere"):
            from_array(VALUES).export("shared.h5::/new")
    assert snapshot_directory(tmp_path) == expected


@requires_root
def test_in_place_update_changes_nothing_if_a_file_is_read_only(tmp_path, monkeypatch):
    create_foreign_output("shared.zarr")
    deny_chown(monkeypatch)
    monkeypatch.setattr(os, "access", lambda path, _mode: Path(path).name != "zarr.json")
    expected = snapshot_directory(tmp_path)
    with pytest.raises(SlabcutError, match=r"zarr\.json is read-only"):
        from_array(VALUES).export("shared.zarr::/new")
    assert snapshot_directory(tmp_path) == expected


@requires_root
def test_failed_in_place_update_leaves_a_recovery_file(monkeypatch):
    def raise_io_error(*_):
        raise OSError(errno.EIO, "Input/output error")

    create_foreign_output("shared.h5")
    deny_chown(monkeypatch)
    monkeypatch.setattr(output_update, "_copy_blocks", raise_io_error)
    with pytest.raises(SlabcutError, match=r"complete content is in .*\.recovery"):
        from_array(VALUES[0]).export("shared.h5::/new")
    (recovery_path,) = Path().glob("*.recovery")
    assert_bitwise_equal(read_hdf5(recovery_path, "group/old"), VALUES)
    assert_bitwise_equal(read_hdf5(recovery_path, "new"), VALUES[0])


def test_adding_does_not_grant_the_default_acl_of_the_directory():
    from_array(VALUES).export("private.h5")
    expected = get_ownership("private.h5")
    set_xattr(".", DEFAULT_ACL, ACL)
    from_array(VALUES).export("private.h5::/new")
    assert get_ownership("private.h5") == expected


@pytest.mark.parametrize("output", ["shared.h5", "shared.zarr"])
def test_concurrent_updates_all_succeed(output):
    write_hdf5("in.h5", VALUES)
    barrier = threading.Barrier(4)

    def add_dataset(index):
        barrier.wait()
        if index < len(VALUES):
            from_array(VALUES[index]).export(f"{output}::/frame_{index}")
        else:
            assert not export_many(["in.h5"], output=f"{output}::/all", workers=0).failures

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(add_dataset, range(4)))
    for index, frame in enumerate(VALUES):
        assert_bitwise_equal(read_dataset(output, f"frame_{index}"), frame)
    assert_bitwise_equal(read_dataset(output, "all"), VALUES)
    assert sorted(os.listdir()) == ["in.h5", output]


class CancelOnWait(threading.Event):
    """A cancel flag that sets itself on the first call to `wait`."""

    def wait(self, timeout=None):
        self.set()
        return True


def test_update_waiting_for_the_lock_can_be_cancelled(tmp_path):
    from_array(VALUES).export("shared.h5")
    write_hdf5("in.h5", VALUES)
    os.symlink("shared.h5", "alias.h5")
    with output_lock.lock_output(Path("alias.h5"), None):
        expected = snapshot_directory(tmp_path)
        with pytest.raises(CancelledError):
            from_array(VALUES).export("shared.h5::/new", cancel=CancelOnWait())
        with pytest.raises(CancelledError):
            export_many("in.h5", "shared.h5::/new", workers=0, cancel=CancelOnWait())
        assert snapshot_directory(tmp_path) == expected
        from_array(VALUES).export("other.h5::/new", cancel=CancelOnWait())
    with h5py.File("shared.h5") as file:
        assert list(file) == ["data"]


@pytest.mark.parametrize(
    ("output", "attributes"),
    [
        ("out.zarr", {"annotations": "notes"}),
        ("out.ome.zarr", {"annotations": "notes"}),
        ("out.ome.zarr", {"ome": {"version": "0.5", "multiscales": [], "omero": {}}}),
    ],
)
def test_overwrite_rejects_a_store_with_root_attributes(tmp_path, output, attributes):
    view = from_array(VALUES, "ZYX")
    view.export(output)
    view.export(output, overwrite=True)
    zarr.open_group(output, mode="a").attrs.update(attributes)
    expected = snapshot_directory(tmp_path)
    with pytest.raises(SlabcutError, match=f"root attribute '{next(iter(attributes))}'"):
        view.export(output, overwrite=True)
    assert snapshot_directory(tmp_path) == expected


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("is_array", [False, True])
def test_overwrite_rejects_root_attributes_in_any_zarr_format(zarr_format, is_array):
    settings = {"zarr_format": zarr_format, "attributes": {"annotations": "notes"}}
    if is_array:
        zarr.create_array("out.zarr", shape=2, dtype="u1", **settings)
    else:
        zarr.create_group("out.zarr", **settings)
    with pytest.raises(SlabcutError, match="root attribute 'annotations'"):
        from_array(VALUES).export("out.zarr", overwrite=True)
    assert dict(zarr.open("out.zarr", mode="r").attrs) == {"annotations": "notes"}
