"""The B-tree reader's chunk listing, compared with libhdf5's."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import SlabcutError, open_dataset
from slabcut.engine.formats.hdf5 import btree
from slabcut.engine.formats.hdf5.raw_file import get_raw_file
from support.helpers import CORPUS_DIRECTORY, assert_bitwise_equal, create_sample, requires_corpus


def list_with_libhdf5(dataset):
    rows = []
    dataset.id.chunk_iter(lambda info: rows.append([*info.chunk_offset, info.byte_offset, info.size, info.filter_mask]))
    return rows


def list_with_btree_reader(dataset):
    return btree.list_chunks(get_raw_file(dataset), dataset).tolist()


@given(data=st.data())
def test_listing_equals_libhdf5(tmp_path, data):
    shape = data.draw(st.sampled_from([(5,), (9000,), (70, 70), (4, 3, 50, 9)]))
    chunk_shape = data.draw(st.tuples(*(st.integers(1, 3) for _ in shape)))
    written = data.draw(st.tuples(*(st.builds(slice, st.integers(0, 2), st.none(), st.integers(1, 4)) for _ in shape)))
    options = {"track_times": data.draw(st.booleans()), "track_order": data.draw(st.booleans())}
    file_options = {"libver": data.draw(st.sampled_from([("earliest", "v108"), ("v108", "v108")]))}
    file_options["userblock_size"] = data.draw(st.sampled_from([0, 512]))
    with h5py.File(tmp_path / "in.h5", "w", **file_options) as file:
        maxshape = (*shape[:-1], None)
        dataset = file.create_dataset(
            "data", shape, "u2", chunks=chunk_shape, maxshape=maxshape, compression=1, **options
        )
        if data.draw(st.integers(0, 9)):
            dataset[written] = 7
        dataset.attrs.update({f"note {index}": np.arange(40) for index in range(data.draw(st.integers(0, 12)))})
        dataset.resize(data.draw(st.integers(1, shape[-1])), len(shape) - 1)
    with h5py.File(tmp_path / "in.h5") as file:
        assert list_with_btree_reader(file["data"]) == list_with_libhdf5(file["data"])


def test_layout_message_is_found_in_continuation_block(tmp_path, monkeypatch):
    values = np.arange(120, dtype="u2").view([("a" * 40, "u2"), ("b" * 40, "u2")])
    with h5py.File(path := tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("data", (60,), values.dtype, chunks=(7,))
        file["next_object"] = 1  # keeps the object header from growing in place
        dataset.attrs.update(flag=np.ones(1, "u1"), note="text", table=np.ones(300))
        dataset[...] = values
    with h5py.File(path) as file:
        assert list_with_btree_reader(file["data"]) == list_with_libhdf5(file["data"])
        monkeypatch.setattr(btree, "_MAX_HEADER_BLOCKS", 1)
        with pytest.raises(ValueError, match="has no layout"):
            list_with_btree_reader(file["data"])


@pytest.mark.parametrize("maxshape", [(900, 4), (None, 4), (None, None)])
def test_newer_index_is_listed_by_libhdf5(tmp_path, maxshape):
    with h5py.File(tmp_path / "in.h5", "w", libver="latest") as file:
        file.create_dataset(
            "data", data=(values := create_sample((900, 4))), chunks=(1, 3), maxshape=maxshape, compression=1
        )
    with h5py.File(tmp_path / "in.h5") as file, pytest.raises(ValueError, match="is unsupported"):
        list_with_btree_reader(file["data"])
    with open_dataset(tmp_path / "in.h5") as view:
        assert_bitwise_equal(view.read(), values)
        assert view.expression.source.store.index


@pytest.mark.parametrize(
    ("byte_offset", "value"),
    [(0, 0), (4, 0), (5, 1), (5, 200), (6, 65), (24 + 8, 3), (24 + 40 * 5 + 8, 0), (24 + 40 * 5 + 16, 1)],
    ids=["signature", "type", "level", "depth", "count", "order", "duplicate", "unaligned"],
)
def test_damaged_leaf_raises_or_equals_h5py(tmp_path, set_config, byte_offset, value):
    set_config(chunk_index_setup_cost=0)
    with h5py.File(path := tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", data=create_sample((200, 4)), chunks=(1, 4), compression=1)
    content = bytearray(path.read_bytes())
    content[content.index(b"TREE\1\0") + byte_offset] = value
    path.write_bytes(content)
    with h5py.File(path) as file:
        try:
            expected = file["data"][...]
        except OSError:
            expected = None
    with open_dataset(path) as view:
        if expected is None:
            with pytest.raises(SlabcutError):
                view.read()
        else:
            assert_bitwise_equal(view.read(), expected)


@requires_corpus
def test_listing_of_public_files_equals_libhdf5():
    listed_count = 0
    for path in filter(h5py.is_hdf5, filter(lambda path: path.is_file(), CORPUS_DIRECTORY.iterdir())):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            for dataset in (file[name] for name in names if getattr(file[name], "chunks", None)):
                try:
                    rows = list_with_btree_reader(dataset)
                except ValueError as error:
                    assert "is unsupported" in str(error)  # noqa: PT017
                else:
                    assert rows == list_with_libhdf5(dataset), dataset
                    listed_count += 1
    assert listed_count > 50
