"""Damaged chunks are errors where libhdf5 decodes them with a filter that does not report damage."""

import h5py
import hdf5plugin
import numpy as np
import pytest

from slabcut.engine import DamagedChunkError, open_dataset
from support.helpers import assert_bitwise_equal


def create_stored_type(kind):
    """Return an HDF5 type that libhdf5 has to convert."""
    if kind == "null-terminated":
        stored_type = h5py.h5t.C_S1.copy()
        stored_type.set_size(4)
    else:
        stored_type = h5py.h5t.STD_U16LE.copy()
        stored_type.set_precision(12)
    return stored_type


@pytest.mark.parametrize("kind", ["null-terminated", "12-bit"])
@pytest.mark.parametrize("filter_id", [hdf5plugin.ZSTD_ID, h5py.h5z.FILTER_LZF])
def test_a_truncated_chunk_of_a_converted_type_is_an_error(tmp_path, kind, filter_id):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((1, 2000))
    properties.set_filter(filter_id, h5py.h5z.FLAG_OPTIONAL, ())
    with h5py.File(tmp_path / "in.h5", "w") as file:
        space = h5py.h5s.create_simple((4, 2000))
        dataset = h5py.Dataset(h5py.h5d.create(file.id, b"data", create_stored_type(kind), space, properties))
        dataset[:3] = (np.arange(6000).reshape(3, 2000) // 7 % 100).astype(dataset.dtype)
        expected = dataset[...]
    with h5py.File(tmp_path / "in.h5", "r+") as file:
        _, chunk = file["data"].id.read_direct_chunk((1, 0))
        file["data"].id.write_direct_chunk((1, 0), chunk[: len(chunk) // 2])
    with open_dataset(tmp_path / "in.h5", "data") as view:
        assert_bitwise_equal(view[::2].read(), expected[::2])
        assert_bitwise_equal(view[2:].read(), expected[2:])
        with pytest.raises(DamagedChunkError, match=r"\(1, 0\)"):
            view.export(tmp_path / "out.npy")


@pytest.mark.parametrize("compression", [hdf5plugin.Zstd(), "lzf"])
def test_intact_chunks_of_unknown_decoded_size_are_read(tmp_path, compression):
    text, numbers = np.array(["a", "bc"] * 3000, object), np.arange(6000, dtype="i4") % 5
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("text", data=text, dtype=h5py.string_dtype(), chunks=(4000,), compression=compression)
        file.create_dataset("numbers", data=numbers, chunks=(4000,), scaleoffset=0, compression=compression)
    with open_dataset(tmp_path / "in.h5", "text") as view:
        assert view.read().tolist() == [b"a", b"bc"] * 3000
    with open_dataset(tmp_path / "in.h5", "numbers") as view:
        assert_bitwise_equal(view.read(), numbers)


VALUES = (np.arange(8 * 6 * 400).reshape(8, 6, 400) // 7 % 100).astype("u2")
UNLIMITED = h5py.h5s.UNLIMITED


def truncate_chunk(dataset, offset):
    _, chunk = dataset.id.read_direct_chunk(offset)
    dataset.id.write_direct_chunk(offset, chunk[: len(chunk) // 2])


@pytest.fixture(params=[hdf5plugin.Zstd(), "lzf"], ids=["zstd", "lzf"])
def compression(request):
    return request.param


def create_virtual_dataset(file, name, source, shape, virtual_index, source_index):
    """Map `source_index` of `source` to `virtual_index` twice, since libhdf5 reads mappings that overlap."""
    layout = h5py.VirtualLayout(shape, "u2", maxshape=(None, *shape[1:]))
    for _ in range(2):
        layout[virtual_index] = source if source_index is None else source[source_index]
    file.create_virtual_dataset(name, layout, fillvalue=1)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "virtual_index", "source_index"),
    [
        ((8, 6, 400), np.s_[:], None),
        ((12, 1, 3, 400), np.s_[1::3], np.s_[1::2, 2:5]),
        ((48, 400), np.s_[:], None),
        ((2, 4, 2400), np.s_[:], None),
        ((12, 6, 400), h5py.MultiBlockSlice(0, 3, 4, 2), None),
        ((7, 6, 400), np.s_[0:UNLIMITED], np.s_[1:UNLIMITED]),
    ],
    ids=["whole", "strided", "flattened", "reshaped", "blocks", "unlimited"],
)
def test_virtual_rows_fail_only_if_they_need_the_damaged_chunk(
    tmp_path, compression, shape, virtual_index, source_index, is_nested
):
    values = VALUES.copy()
    values[5, 3:] = 999
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file.create_dataset("data", data=values, chunks=(1, 3, 400), maxshape=(None, 6, 400), compression=compression)
        source = h5py.VirtualSource(file["data"])
    with h5py.File(tmp_path / "in.h5", "w") as file:
        create_virtual_dataset(file, "inner", source, shape, virtual_index, source_index)
        create_virtual_dataset(file, "outer", h5py.VirtualSource(".", "inner", shape), shape, np.s_[:], None)
    with h5py.File(tmp_path / "in.h5") as file:
        expected = np.ones(shape, "u2")  # libhdf5 may not fill the gaps between overlapping mappings
        file["inner"].read_direct(expected)
    with h5py.File(tmp_path / "source.h5", "r+") as file:
        truncate_chunk(file["data"], (5, 3, 0))
    with open_dataset(tmp_path / "in.h5", "outer" if is_nested else "inner") as view:
        for index, row in enumerate(expected):
            if 999 in row:
                with pytest.raises(DamagedChunkError, match=r"source\.h5::/data: the chunk at \(5, 3, 0\)"):
                    view[index].read()
            else:
                assert_bitwise_equal(view[index].read(), row)
        with pytest.raises(DamagedChunkError):
            view.export(tmp_path / "out.npy", verify=True)


def test_a_damaged_numbered_source_is_an_error(tmp_path, compression):
    properties, space = (
        h5py.h5p.create(h5py.h5p.DATASET_CREATE),
        h5py.h5s.create_simple((8, 6, 400), (UNLIMITED, 6, 400)),
    )
    space.select_hyperslab((0, 0, 0), (UNLIMITED, 1, 1), (4, 1, 1), (4, 6, 400))
    properties.set_virtual(space, b".", b"part%b", h5py.h5s.create_simple((4, 6, 400)))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for index, values in enumerate(np.split(VALUES, 2)):
            part = file.create_dataset(f"part{index}", data=values, chunks=(1, 6, 400), compression=compression)
        truncate_chunk(part, (2, 0, 0))
        h5py.h5d.create(file.id, b"data", h5py.h5t.STD_U16LE, space, properties)
    with open_dataset(tmp_path / "in.h5", "data") as view:
        assert_bitwise_equal(view[:6].read(), VALUES[:6])
        with pytest.raises(DamagedChunkError, match="part1"):
            view[6].read()


@pytest.mark.parametrize("path", ["narrowed", "part*"])
def test_a_damaged_part_that_libhdf5_converts_is_an_error(tmp_path, compression, path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for name in ("wide", "part0", "part1"):
            dtype = "u2" if name == "wide" else h5py.Datatype(create_stored_type("12-bit"))
            file.create_dataset(name, (6, 400), dtype, chunks=(6, 400), compression=compression)[...] = VALUES[0]
        layout = h5py.VirtualLayout((6, 400), "u1")
        layout[:] = h5py.VirtualSource(file["wide"])
        file.create_virtual_dataset("narrowed", layout)
        for name in ("wide", "part1"):
            truncate_chunk(file[name], (0, 0))
    with open_dataset(tmp_path / "in.h5", path) as view, pytest.raises(DamagedChunkError):
        view.read()


@pytest.mark.parametrize("chunk_rows", [1, 8])
def test_a_damaged_chunk_of_a_writable_file_is_an_error(tmp_path, compression, chunk_rows):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        stored_type = h5py.Datatype(create_stored_type("12-bit"))
        dataset = file.create_dataset(
            "data", VALUES.shape, stored_type, chunks=(chunk_rows, 6, 400), compression=compression
        )
        dataset[...] = VALUES
        view = open_dataset(dataset)
        assert_bitwise_equal(view.read(), VALUES)
        truncate_chunk(dataset, (0, 0, 0))
        with pytest.raises(DamagedChunkError):
            view.read()


@pytest.mark.parametrize("name", ["x", "data_scaling_factor"])
def test_damaged_coordinates_and_factors_are_errors(tmp_path, compression, name):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.attrs.update(NX_class="NXdata", signal="data", axes=["x"])
        file["data"] = np.ones(6000, "u2")
        truncate_chunk(
            file.create_dataset(name, data=np.arange(6000.0), chunks=(3000,), compression=compression), (3000,)
        )
    with open_dataset(tmp_path / "in.h5", "data") as stored_view:
        view = stored_view.with_values("physical")
        view[:3000].export(tmp_path / "intact.h5")
        with pytest.raises(DamagedChunkError, match=name):
            view.export(tmp_path / "out.h5")
