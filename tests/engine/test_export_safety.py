"""Format-specific export failures. `contracts/test_writers.py` has those that apply to every format."""

import os
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest
import zarr

from slabcut.engine import OutputExistsError, SlabcutError, from_array, open_dataset
from slabcut.engine.storage import output_update
from support.helpers import (
    DEFLATE,
    assert_bitwise_equal,
    assert_raises_without_changes,
    create_sample,
    limit_file_size,
    snapshot_directory,
    write_hdf5,
)

VALUES = create_sample((8, 64, 96), noise=True)


@pytest.fixture
def source(tmp_path, monkeypatch, set_config):
    set_config(block_bytes=200, min_write_bytes=8)
    monkeypatch.chdir(tmp_path)
    with open_dataset(write_hdf5(tmp_path / "in.h5", VALUES, (1, 64, 96), [DEFLATE], "ZYX")) as view:
        yield view


@pytest.mark.parametrize("max_file_bytes", range(1024, 9000, 1024))
def test_full_disk_during_hdf5_metadata_changes_nothing(tmp_path, max_file_bytes):
    with h5py.File(write_hdf5(tmp_path / "in.h5", VALUES, (1, 64, 96), [DEFLATE], "ZYX"), "r+") as file:
        file["data"].attrs["element_size_um"] = [2.0, 1.0, 1.0]  # so that the output gets coordinates
    with open_dataset(tmp_path / "in.h5") as view:
        view.export(tmp_path / "out.h5")
        message = "cannot be written: File too large"
        with assert_raises_without_changes(tmp_path, SlabcutError, message), limit_file_size(max_file_bytes):
            view.export(tmp_path / "out.h5", overwrite=True)


def test_export_fails_when_source_is_truncated(source, tmp_path):
    with pytest.raises(SlabcutError):
        source.export("out.h5", progress=lambda *_: os.truncate("in.h5", 50_000))
    assert os.listdir() == ["in.h5"]


@pytest.mark.parametrize("name", ["out.h5", "out.zarr::/new"])
def test_killed_export_leaves_temporary_that_next_export_removes(source, tmp_path, name):
    source[0].export(name.partition("::")[0])
    before = snapshot_directory(tmp_path)
    script = (
        "import os; from slabcut.engine import open_dataset; kill = lambda done, _: done and os.kill(os.getpid(), 9); "
        f"open_dataset('in.h5').export({name!r}, overwrite=True, progress=kill)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    new_entries = tuple(entry for entry in os.listdir() if entry not in before)
    (temporary_name,) = (entry for entry in new_entries if not entry.endswith(".slabcut-lock"))
    assert (temporary_name[0], temporary_name[-5:]) == (".", ".part")
    assert {
        path: data for path, data in snapshot_directory(tmp_path).items() if not path.startswith(new_entries)
    } == before
    source.export(name, overwrite=True)
    assert not any(map(os.path.exists, new_entries))


def test_tifffile_error_is_reported(source, tmp_path, monkeypatch, set_config):
    set_config(tiff_strip_bytes=200)
    monkeypatch.setattr("tifffile.imwrite", lambda *_, **__: os.stat("absent"))
    with assert_raises_without_changes(tmp_path, SlabcutError, "cannot be written"):
        source.export("out.tif", compression="zstd")


@pytest.mark.parametrize("name", ["out.zarr", "out.ome.zarr", "out.zarr::/new", "out.h5"])
def test_directory_that_is_not_a_store_is_never_replaced(source, tmp_path, name):
    directory = tmp_path / name.partition("::")[0]
    directory.mkdir()
    (directory / "thesis.txt").write_text("user data")
    (directory / "zarr.json").write_text("{}")
    with assert_raises_without_changes(
        tmp_path, SlabcutError, "is not a regular file" if name == "out.h5" else "is a directory but not"
    ):
        source.export(name, overwrite=True)


@pytest.mark.parametrize("relative_path", ["notes.txt", "data/c/notes.txt"])
def test_store_with_unrelated_files_is_never_replaced(source, tmp_path, relative_path):
    source.export("out.zarr")
    (tmp_path / "out.zarr" / relative_path).write_text("user data")
    with assert_raises_without_changes(tmp_path, SlabcutError, r"other data, such as notes\.txt"):
        source.export("out.zarr", overwrite=True)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_adding_to_store_keeps_its_other_contents(source, tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(output_update, "_RENAME_EXCHANGE", -1)
    zarr.open_group("out.zarr", attributes={"owner": "me"}).create_array("group/unrelated", data=VALUES[0])
    source[1].export("out.zarr::/group/new")
    with assert_raises_without_changes(tmp_path, OutputExistsError):
        source.export("out.zarr::/group/new")
    for name, message in {
        "": "other data",
        "::/group": "something else",
        "::/group/unrelated/x": "something else",
    }.items():
        with assert_raises_without_changes(tmp_path, SlabcutError, message):
            source.export(f"out.zarr{name}", overwrite=True)
    source[2].export("out.zarr::/group/new", overwrite=True)
    root = zarr.open_group("out.zarr", mode="r")
    assert (root.attrs["owner"], sorted(os.listdir())) == ("me", ["in.h5", "out.zarr"])
    assert root.metadata.consolidated_metadata is None
    assert_bitwise_equal(root["group/unrelated"][...], VALUES[0])
    assert_bitwise_equal(root["group/new"][...], VALUES[2])


def test_output_cannot_be_or_contain_a_linked_source_file(source, tmp_path):
    source.export("store.zarr")
    np.save("store.zarr/inside.npy", VALUES)
    for name, target in {"middle.h5": "in.h5", "outer.h5": "middle.h5"}.items():
        with h5py.File(name, "w") as file:
            file["data"] = h5py.ExternalLink(target, "/data")
    with open_dataset("outer.h5", "data") as view:
        for name in ("outer.h5", "middle.h5", "in.h5"):
            with assert_raises_without_changes(tmp_path, SlabcutError, "is a source"):
                view.export(f"{name}::/new", overwrite=True)
    with assert_raises_without_changes(tmp_path, SlabcutError, "is a source"):
        from_array(np.load("store.zarr/inside.npy", mmap_mode="r")).export("store.zarr::/new")
