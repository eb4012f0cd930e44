"""Reads from a view whose file another program has changed in place."""

import shutil

import h5py
import numpy as np
import pytest

from slabcut.engine import SourceChangedError, open_dataset
from support.helpers import assert_bitwise_equal, create_sample

VALUES = create_sample((4, 6, 8))


@pytest.mark.parametrize("chunks", [None, (1, 6, 8)])
def test_read_fails_after_a_rewrite_moves_the_dataset(tmp_path, chunks):
    for name in ("in.h5", "new.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            if name == "new.h5":
                file["other"] = np.arange(5000)
            file.create_dataset("data", data=VALUES, chunks=chunks)
    with open_dataset(tmp_path / "in.h5", "data") as view:
        view.read()
        shutil.copyfile(tmp_path / "new.h5", tmp_path / "in.h5")
        with pytest.raises(SourceChangedError, match="rewritten"):
            view[1].read()
        with pytest.raises(SourceChangedError, match="rewritten"):
            list(view.batches(2))


@pytest.mark.parametrize("is_replaced", [False, True])
def test_read_continues_after_an_append_or_a_replacement(tmp_path, is_replaced):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", data=VALUES, chunks=(1, 6, 8), maxshape=(None, 6, 8), compression="gzip")
    shutil.copyfile(tmp_path / "in.h5", tmp_path / "new.h5")
    with h5py.File(tmp_path / "new.h5", "r+") as file:
        file["data"].resize(6, axis=0)
        file["data"][4:] = 1
        file["other"] = np.arange(5000)
    with open_dataset(tmp_path / "in.h5", "data") as view:
        (shutil.move if is_replaced else shutil.copyfile)(tmp_path / "new.h5", tmp_path / "in.h5")
        assert_bitwise_equal(view.read(), VALUES)


def write_stack(directory, settings, *, is_shifted):
    """Write two parts to in.h5 and one to last.h5, and virtual datasets. If `is_shifted`, only the first part stays."""
    directory.mkdir()
    with h5py.File(directory / "in.h5", "w") as file, h5py.File(directory / "last.h5", "w") as last_file:
        parts = [file.create_dataset("part0", data=VALUES, **settings)]
        for part_file in (file, last_file):
            for name in ("other", "part1") if is_shifted else ("part1", "other"):
                part_file.create_dataset(name, data=VALUES + (name == "other"), **settings)
        file["linked0"], file["linked1"] = parts[0], h5py.ExternalLink("last.h5", "part1")
    with h5py.File(directory / "virtual.h5", "w") as file:
        for name, indices in (("strided", (0, 1)), ("overlapping", (0, 1, 1))):
            layout = h5py.VirtualLayout((2, *VALUES.shape), VALUES.dtype)
            for index in indices:
                layout[index] = h5py.VirtualSource(("in.h5", "last.h5")[index], f"part{index}", VALUES.shape)
            file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize("max_small_part_bytes", [0, 2**15])
@pytest.mark.parametrize("chunks", [None, (1, 6, 8)])
@pytest.mark.parametrize(
    ("name", "path", "rewritten_name"),
    [
        ("in.h5", "part*", "in.h5"),
        ("in.h5", "linked*", "last.h5"),
        ("virtual.h5", "strided", "last.h5"),
        ("virtual.h5", "overlapping", "last.h5"),
    ],
)
def test_read_fails_after_a_rewrite_moves_a_later_part(
    tmp_path, set_config, name, path, rewritten_name, chunks, max_small_part_bytes
):
    set_config(max_small_part_bytes=max_small_part_bytes)
    write_stack(tmp_path / "old", {"chunks": chunks}, is_shifted=False)
    write_stack(tmp_path / "new", {"chunks": chunks}, is_shifted=True)
    with open_dataset(tmp_path / "old" / name, path) as view:
        assert_bitwise_equal(view.read(), np.stack([VALUES] * 2))
        shutil.copyfile(tmp_path / "new" / rewritten_name, tmp_path / "old" / rewritten_name)
        assert_bitwise_equal(view[0].read(), VALUES)
        for frame_index in range(len(VALUES)):
            with pytest.raises(SourceChangedError, match=rewritten_name):
                view[1, frame_index].read()


@pytest.mark.parametrize("chunks", [None, (1, 6, 8)])
def test_stack_reads_the_opened_file_after_a_replacement(tmp_path, chunks):
    write_stack(tmp_path / "old", {"chunks": chunks}, is_shifted=False)
    write_stack(tmp_path / "new", {"chunks": chunks}, is_shifted=True)
    with open_dataset(tmp_path / "old" / "in.h5", "part*") as view:
        shutil.move(tmp_path / "new" / "in.h5", tmp_path / "old" / "in.h5")
        assert_bitwise_equal(view.read(), np.stack([VALUES] * 2))
