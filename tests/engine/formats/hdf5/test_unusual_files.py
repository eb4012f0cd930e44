"""Huge, unusual and damaged files, and the public corpus."""

import contextlib
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import tifffile
import zarr

from slabcut.app.main import main
from slabcut.engine import MissingDataError, SlabcutError, open_dataset
from slabcut.engine.formats.hdf5.catalog import listing
from slabcut.engine.formats.hdf5.properties import load_plugins
from slabcut.engine.formatting import format_value
from support.helpers import (
    CORPUS_DIRECTORY,
    DEFLATE,
    assert_bitwise_equal,
    create_sample,
    read_hdf5,
    requires_corpus,
    write_hdf5,
)

EDGE_CASE_VALUES = {
    "big-endian": np.array([1, 258, 65535, 2**15], ">u2"),
    "big-endian float": np.array([0.1, 1e-310, -0.0, 1 / 3], ">f8"),
    "float16": np.array([0.1, 65504, 6e-8, -2.5], "f2"),
    "long double": np.array([1, 2, 4, 5], "g") / 3,
    "int64": np.array([2**53 + 1, -(2**63), 2**63 - 1, 0], "i8"),
    "uint64": np.array([2**53 + 1, 2**64 - 1, 1, 0], ">u8"),
}
READERS = {
    "h5": lambda path, _: read_hdf5(path),
    "npy": lambda path, _: np.load(path),
    "zarr": lambda path, _: zarr.open_array(path / "data")[...],
    "tif": lambda path, _: tifffile.imread(path),
    "csv": lambda path, dtype: np.array(list(map(dtype.type, path.read_text().replace(",", " ").split()[-4:]))),
}


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("kind", EDGE_CASE_VALUES)
def test_every_export_is_exact(tmp_path, kind, suffix):
    values, output = EDGE_CASE_VALUES[kind], tmp_path / f"out.{suffix}"
    with open_dataset(write_hdf5(tmp_path / "in.h5", values.reshape(2, 2), (1, 2), [DEFLATE])) as view:
        assert [values.dtype.type(format_value(value)) for value in view.read().flat] == list(values)
        if values.itemsize > 8 and suffix in ("zarr", "tif"):  # these formats have no such type
            with pytest.raises(SlabcutError, match="float128"):
                view.export(output)
            return
        view.export(output)
    assert list(READERS[suffix](output, values.dtype).flat) == list(values)


@pytest.mark.parametrize(
    ("shape", "chunks", "is_allocated"),
    [
        ((10**6, 3), (1, 3), True),
        ((10**6, 3000), (100, 100), False),
        ((10**9,), (1000,), False),
        ((10**9,), None, False),
    ],
    ids=["a million chunks", "unwritten table", "long 1-D", "long contiguous 1-D"],
)
def test_small_read_of_a_huge_dataset_builds_no_index(tmp_path, shape, chunks, is_allocated):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if is_allocated:
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with h5py.File(tmp_path / "in.h5", "w", libver="latest") as file:
        fill = {"fill_time": "never"} if is_allocated else {"fillvalue": 5}
        dataset = file.create_dataset("data", shape, "u1", chunks=chunks, dcpl=properties, **fill)
        if is_allocated:
            dataset[-100:] = 5
    with open_dataset(tmp_path / "in.h5") as view:
        view[-1:].read()  # so that the libraries are loaded
        tracemalloc.start()
        try:
            assert (view[-100:].read() == 5).all()
            assert tracemalloc.get_traced_memory()[1] < 8e6  # an index takes 24 bytes a chunk
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("chunks", [None, (4, 3)])
def test_zero_length_dataset_reads_and_exports(tmp_path, chunks):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for name in "ab":
            file.create_dataset(name, (0, 3), "i2", chunks=chunks, maxshape=chunks and (None, 3))
    for path, shape in (("a", (0, 3)), ("*", (2, 0, 3))):
        with open_dataset(tmp_path / "in.h5", path) as view:
            assert_bitwise_equal(view.read(), np.zeros(shape, "i2"))
            view.export(tmp_path / "out.h5", overwrite=True)
        assert read_hdf5(tmp_path / "out.h5").shape == shape


def test_missing_filter_leaves_the_metadata_browsable(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("data", (4,), "u1", chunks=(4,), compression=4711, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"abcd")
        dataset.attrs["note"] = np.bytes_(b"<b>caf\xe9\n")
        details = listing.read_details(file, listing.read_entry(file, "/data"))
    assert (details.filters, details.attributes) == (("filter 4711",), {"note": r"<b>caf\xe9\n"})
    with open_dataset(tmp_path / "in.h5", "d*") as view, pytest.raises(SlabcutError, match="filter 4711"):
        view.read()


def test_excessive_rank_and_size_raise(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w", libver="latest") as file:
        file.create_dataset("deep", (1,) * 32, "u1")
        file.create_dataset("deeper", (1,) * 32, "(2,)u1")
        file.create_dataset("vast", (2**30, 2**30), "u1", chunks=(1024, 1024))
    for path in ("deeper", "dee[p]"):
        with pytest.raises(SlabcutError, match="more than 32 axes"):
            open_dataset(tmp_path / "in.h5", path)
    for path in ("vast", "v*"):
        with open_dataset(tmp_path / "in.h5", path) as view, pytest.raises(SlabcutError, match="use export"):
            view.read()


@pytest.mark.parametrize("chunks", [None, (1, 64, 64)])
def test_file_truncated_while_open_raises(tmp_path, chunks):
    path = write_hdf5(tmp_path / "in.h5", create_sample((8, 64, 64), noise=True), chunks, [DEFLATE] * bool(chunks))
    with open_dataset(path) as view:
        view.read()
        with path.open("r+b") as file:
            file.truncate(20_000)
        with pytest.raises(SlabcutError, match=r"in\.h5"):
            view.read()


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 8)}, {"shuffle": True}, {"scaleoffset": 0}])
def test_deleting_the_last_dataset_leaves_the_others_readable(tmp_path, options):
    path, values = tmp_path / "in.h5", np.arange(48, dtype="u2").reshape(6, 8)
    with h5py.File(path, "w") as file:
        file.create_dataset("retained", data=values, **options)
        file["text"] = ["a", "b"]
        file.flush()
        file["deleted"] = np.ones(10**4)
    with (
        open_dataset(path, "retained") as retained,
        open_dataset(path, "text") as text,
        open_dataset(path, "deleted") as deleted,
    ):
        subprocess.run([sys.executable, "-c", f"import h5py; del h5py.File({str(path)!r}, 'a')['deleted']"], check=True)
        assert_bitwise_equal(retained.read(), values)
        assert text.read().tolist() == [b"a", b"b"]
        with pytest.raises(SlabcutError, match="ends early"):
            deleted.read()


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"scaleoffset": 0}])
@pytest.mark.parametrize("index", [np.s_[:4], np.s_[:], 2, 6], ids=str)
def test_read_beyond_a_shrunk_dataset_raises(tmp_path, options, index):
    values = create_sample((8, 4, 4))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        view = open_dataset(file.create_dataset("data", data=values, chunks=(4, 4, 4), **options))
        file["data"].resize(1, 0)
        assert_bitwise_equal(view[0].read(), values[0])
        with pytest.raises(SlabcutError, match="has shrunk to 1x4x4"):
            view[index].read()


def list_public_files():
    return [path for path in sorted(CORPUS_DIRECTORY.rglob("*.*")) if h5py.is_hdf5(path)]


@requires_corpus
@pytest.mark.parametrize("path", list_public_files(), ids=lambda path: path.name)
def test_every_public_dataset_equals_h5py(path, tmp_path):
    """This includes linked and virtual datasets. Of like datasets without attributes, only one is exported."""
    load_plugins(None)
    exported_signatures = set()
    with h5py.File(path) as file:
        for entry_index, entry in enumerate(entry for entry in listing.iter_entries(file) if entry.is_numeric):
            dataset = file[entry.path.encode("utf-8", "surrogateescape")]
            with open_dataset(path, entry.path) as view:
                if dataset.nbytes > 2**30:  # its data files are not public
                    with pytest.raises(MissingDataError):
                        view[0].read()
                    continue
                try:
                    expected = dataset[...]
                except OSError:
                    with pytest.raises(SlabcutError):
                        view.read()
                    continue
                if dataset.external:
                    with pytest.raises(SlabcutError, match="raw data"):
                        view.read()
                    continue
                index = (slice(1, None, 2),) * expected.ndim
                assert_bitwise_equal(view[index].read(), expected[(*index, ...)])
                assert_bitwise_equal(view.read(), expected)
                signature = (expected.shape, expected.dtype, dataset.chunks, *dataset.filter_ids)
                if signature in exported_signatures and not dataset.attrs:
                    continue
                exported_signatures.add(signature)
                view.export(tmp_path / f"{entry_index}.h5", values="stored")
            np.testing.assert_array_equal(read_hdf5(tmp_path / f"{entry_index}.h5"), expected)


def test_damaged_group_listing_raises(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", create_sample(4))
    path.write_bytes(path.read_bytes().replace(b"SNOD", b"SNUD"))
    for dataset_path in ("/data", "/d*"):
        with pytest.raises(SlabcutError, match=r"in\.h5"):
            open_dataset(path, dataset_path)


def test_damaged_root_group_raises_or_reads_correctly(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w", libver="earliest") as file:
        file["data"] = [1]
        header = h5py.h5o.get_info(file["/"].id).addr
    content = (tmp_path / "in.h5").read_bytes()
    for offset in range(header, header + 40):
        (tmp_path / "in.h5").write_bytes(content[:offset] + bytes([content[offset] ^ 0x13]) + content[offset + 1 :])
        with contextlib.suppress(SlabcutError), open_dataset(tmp_path / "in.h5") as view:
            assert view.read().tolist() == [1]


def test_unsigned_attribute_applies_to_a_fill_value_of_a_wider_type(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", data=np.array([-1, -2], "i1")).attrs.update(_Unsigned="true", _FillValue=-1)
    with open_dataset(tmp_path / "in.h5") as view:
        assert_bitwise_equal(view.with_values("physical").read(), np.array([np.nan, 254]))


def test_info_ignores_spaces_after_a_path(tmp_path, capsys):
    assert main(["info", f"{write_hdf5(tmp_path / 'in.h5', create_sample((2, 3)))}::/data \r"]) == 0
    assert "2x3" in capsys.readouterr().out
