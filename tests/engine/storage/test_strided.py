"""Partial reads of contiguous data and of large uncompressed chunks, which bypass libhdf5."""

import os
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import SlabcutError, open_dataset
from slabcut.engine.storage import local_file
from support.helpers import (
    DTYPES,
    assert_bitwise_equal,
    create_index_strategy,
    create_sample,
    read_hdf5,
    read_with_decoders,
    write_hdf5,
)


@pytest.fixture
def read_sizes(monkeypatch):
    """A list that collects the size of each read from a local file."""
    sizes, read_into = [], local_file.LocalFile.read_into
    monkeypatch.setattr(
        local_file.LocalFile,
        "read_into",
        lambda self, offset, out: sizes.append(len(out)) or read_into(self, offset, out),
    )
    return sizes


@pytest.mark.parametrize("is_chunked", [False, True])
@given(data=st.data())
def test_any_selection_equals_h5py(tmp_path, monkeypatch, set_config, is_chunked, data):
    shape = data.draw(st.lists(st.integers(1, 12), min_size=is_chunked, max_size=4).map(tuple))
    chunks = data.draw(st.tuples(*(st.integers(1, extent) for extent in shape))) if is_chunked else None
    values = create_sample(shape, data.draw(st.sampled_from(DTYPES)), noise=True)
    set_config(min_partial_read_chunk_bytes=1)
    set_config(block_bytes=data.draw(st.sampled_from([100, 2**23])))
    for threshold_name in ("strided_max_gap_bytes", "strided_buffer_bytes", "strided_min_block_bytes"):
        set_config(**{threshold_name: data.draw(st.sampled_from([1, 40, 500, 2**20]), label=threshold_name)})
    written_selection = data.draw(
        st.just(...) | st.tuples(*(st.builds(slice, st.integers(0, extent)) for extent in shape))
    )
    with h5py.File(tmp_path / "in.h5", "w", userblock_size=data.draw(st.sampled_from([0, 512]))) as file:
        fill_value = data.draw(st.sampled_from([None, values.flat[-1]]))
        file.create_dataset("data", shape, values.dtype, chunks=chunks, fillvalue=fill_value)[written_selection] = (
            values[written_selection]
        )
    expected, index = np.asarray(read_hdf5(tmp_path / "in.h5"), values.dtype), data.draw(create_index_strategy(shape))
    order = data.draw(st.permutations(range(len(shape))))
    with open_dataset(tmp_path / "in.h5", "data") as view:
        assert read_with_decoders(view)[1] == {"CPU"}
        assert_bitwise_equal(view[index].read(), expected[(*index, ...)])
        if shape:
            assert_bitwise_equal(view.transpose(order).read(), expected.transpose(order))


@pytest.mark.parametrize("chunks", [None, (1, 512, 512)])
def test_only_selected_bytes_are_read(tmp_path, read_sizes, chunks):
    values = create_sample((6, 512, 512))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, chunks)) as view:
        view.read()  # which also reads the index
        for index, expected in ((np.s_[:, 7, 9], 6 * 2), (np.s_[:, 100:200], 6 * 100 * 1024), ((), values.nbytes)):
            read_sizes.clear()
            assert_bitwise_equal(view[index].read(), values[index])
            assert sum(read_sizes) == expected


def test_chunk_with_unexpected_size_falls_back_to_libhdf5(tmp_path):
    values = create_sample((6, 512, 512))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("data", data=values, chunks=(1, 512, 512))
        dataset.id.write_direct_chunk((3, 0, 0), values[0].tobytes() + bytes(64))
    with open_dataset(tmp_path / "in.h5") as view:
        assert_bitwise_equal(view.read(), read_hdf5(tmp_path / "in.h5"))


def test_read_fails_when_file_is_truncated_after_opening(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", create_sample((64, 512)))
    with open_dataset(path) as view:
        os.truncate(path, 20_000)
        with pytest.raises(SlabcutError, match=r"in\.h5::/data cannot be read: the file ends early"):
            view.read()


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be replaced")
@pytest.mark.parametrize("chunks", [None, (4, 512)])
def test_view_reads_original_file_after_it_is_replaced(tmp_path, chunks):
    values = create_sample((64, 512))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, chunks)) as view:
        write_hdf5(tmp_path / "new.h5", values + 1, chunks).replace(tmp_path / "in.h5")
        assert_bitwise_equal(view.read(), values)


def test_view_holds_no_lock_after_caller_closes_file(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", create_sample((64, 512)))
    with h5py.File(path) as file:
        view = open_dataset(file["data"])
        view.read()
    with h5py.File(path, "r+") as file:
        assert file.mode == "r+"
    view.close()


@pytest.mark.parametrize("chunks", [None, (4, 512)])
def test_reads_work_without_preadv_as_on_windows(tmp_path, monkeypatch, read_sizes, chunks):
    monkeypatch.setattr(local_file, "sys", type("sys", (), {"platform": "win32"}))
    monkeypatch.delattr(os, "preadv", raising=False)
    values = create_sample((4096, 512))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, chunks)) as view:
        assert_bitwise_equal(view.read(), values)
    assert sum(read_sizes) >= values.nbytes
