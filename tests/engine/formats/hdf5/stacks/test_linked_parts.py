"""Stacks and virtual datasets with a small file for each frame, which are read without a source object for each."""

import h5py
import numpy as np
import pytest

from slabcut.engine import MissingDataError, SlabcutError, SourceChangedError, open_dataset
from support.helpers import assert_bitwise_equal, capture_read_paths, create_sample

VALUES = create_sample((6, 4, 5))
FRAME_INDICES = {"links": int, "virtual": int, "virtual with a leading axis": lambda index: slice(index, index + 1)}


@pytest.fixture(params=FRAME_INDICES)
def kind(request, set_config):
    set_config(max_open_parts=2)
    return request.param


def write_frame(directory, kind, index, values=VALUES, **options):
    with h5py.File(directory / f"{index}.h5", "w") as file:
        return file.create_dataset("data", data=values[FRAME_INDICES[kind](index)], **options).shape


def write_source(directory, kind, **options):
    """Write a file for each frame of `VALUES`, and a file of `kind` that joins them. Return its source text."""
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    with h5py.File(directory / "in.h5", "w") as file:
        for index in range(len(VALUES)):
            shape = write_frame(directory, kind, index, **options)
            layout[index] = h5py.VirtualSource(f"{index}.h5", "data", shape)
            file[f"frame_{index}"] = h5py.ExternalLink(f"{index}.h5", "data")
        file.create_virtual_dataset("data", layout)
    return f"{directory / 'in.h5'}::{'/frame_*' if kind == 'links' else '/data'}"


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=["contiguous", "gzip"])
def test_reads_equal_numpy(tmp_path, kind, options):
    source = write_source(tmp_path, kind, **options)
    write_frame(tmp_path, kind, 3, compression="lzf")  # the general reader takes this one
    with open_dataset(source) as view, capture_read_paths() as read_paths:
        for index in (np.s_[:], np.s_[4], np.s_[::-2, 1:, ::2], np.s_[:, 2, 3]):
            assert_bitwise_equal(view[index].read(), VALUES[index])
    assert "homogeneous parts" in read_paths


def test_missing_file_fails_only_its_frame(tmp_path, kind):
    source = write_source(tmp_path, kind)
    (tmp_path / "4.h5").unlink()
    with open_dataset(source) as view:
        assert_bitwise_equal(view[:4].read(), VALUES[:4])
        with pytest.raises(MissingDataError, match=r"4\.h5"):
            view.read()


def test_export_neither_replaces_a_part_nor_accepts_a_changed_one(tmp_path, kind):
    with open_dataset(write_source(tmp_path, kind)) as view:
        with pytest.raises(SlabcutError, match="is a source"):
            view.export(tmp_path / "4.h5", overwrite=True)
        (tmp_path / "4.h5").rename(tmp_path / "old.h5")
        write_frame(tmp_path, kind, 4, VALUES + 1)
        with pytest.raises(SourceChangedError, match=r"4\.h5"):
            view.export(tmp_path / "out.npy")
