"""szip, bzip2 and ZFP, checked against h5py."""

import contextlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from slabcut.engine import DamagedChunkError, open_dataset
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from support.helpers import (
    assert_bitwise_equal,
    create_index_strategy,
    create_sample,
    read_hdf5,
    read_with_decoders,
    write_hdf5,
)

pytestmark = pytest.mark.usefixtures("read_mode")

EXTRA_FILTERS = st.fixed_dictionaries({"shuffle": st.booleans(), "fletcher32": st.booleans()})
SZIP_OPTIONS = st.fixed_dictionaries(
    {
        "compression": st.just("szip"),
        "compression_opts": st.tuples(st.sampled_from(["ec", "nn"]), st.sampled_from([2, 8, 10, 16, 32])),
    }
)
ZFP_MODES = st.sampled_from([{"rate": 3}, {"rate": 21.5}, {"precision": 14}, {"accuracy": 0.1}, {"reversible": True}])
CODECS = {"szip": {"compression": "szip"}, "bzip2": hdf5plugin.BZip2(), "zfp": hdf5plugin.Zfp(reversible=True)}


def assert_random_dataset_matches_h5py(directory, data, dtypes, options):
    """Draw a dataset with one of `dtypes` and the filter `options`, and compare reads of it with h5py."""
    shape = data.draw(
        st.lists(st.sampled_from([1, 3, 14, 41]), min_size=1, max_size=3).map(lambda extents: (*extents, 37))
    )
    chunks = data.draw(st.tuples(*(st.integers(max(1, extent // 3), extent) for extent in shape)))
    assume(np.prod(chunks) >= 32 and np.prod(shape) < 10**5)  # szip needs a whole block
    values = create_sample(shape, data.draw(st.sampled_from(dtypes)), noise=data.draw(st.booleans()))
    path, index = write_hdf5(directory / "in.h5", values, chunks, **options), data.draw(create_index_strategy(shape))
    with open_dataset(path, "data") as view:
        assert read_with_decoders(view)[1] == {"CPU"}
        assert_bitwise_equal(view.read(), read_hdf5(path))
        assert_bitwise_equal(view[index].read(), read_hdf5(path)[(*index, ...)])


@given(options=SZIP_OPTIONS, extra_filters=EXTRA_FILTERS, data=st.data())
def test_szip_equals_h5py(tmp_path, options, extra_filters, data):
    assert_random_dataset_matches_h5py(
        tmp_path, data, ["u1", "<u2", ">i2", "<f4", ">i4", ">f8", "<i8", "<f2"], options | extra_filters
    )


@given(level=st.integers(1, 9), extra_filters=EXTRA_FILTERS, data=st.data())
def test_bzip2_equals_h5py(tmp_path, level, extra_filters, data):
    assert_random_dataset_matches_h5py(
        tmp_path, data, ["u1", ">i2", "<f4", "S3"], {**hdf5plugin.BZip2(level), **extra_filters}
    )


@given(mode=ZFP_MODES, data=st.data())
def test_zfp_equals_h5py(tmp_path, mode, data):
    assert_random_dataset_matches_h5py(
        tmp_path, data, ["f4", "f8"] + ["i4", "u4", "i8"] * ("accuracy" not in mode), hdf5plugin.Zfp(**mode)
    )


@pytest.mark.parametrize("codec", CODECS)
def test_codec_is_decoded_without_libhdf5(tmp_path, monkeypatch, codec):
    values = create_sample((9, 101, 203), "f4")
    path = write_hdf5(tmp_path / "in.h5", values, (2, 50, 203), **CODECS[codec])
    monkeypatch.delattr(Hdf5ChunkStore, "_decode_with_libhdf5")
    with open_dataset(path) as view:
        assert_bitwise_equal(view.read(), values)


def write_damaged_file(path, codec, damage):
    """Write three `codec` chunks to `path`, replace the second by `damage(chunk)`, and return the original values."""
    values = create_sample((3, 32, 64), "f4")
    with h5py.File(write_hdf5(path, values, (1, 32, 64), **CODECS[codec]), "r+") as file:
        file["data"].id.write_direct_chunk((1, 0, 0), damage(file["data"].id.read_direct_chunk((1, 0, 0))[1]))
    return values


@pytest.mark.parametrize("codec", ["szip", "bzip2"])
@pytest.mark.parametrize(
    "damage",
    [lambda chunk: chunk[:3], lambda chunk: chunk[: len(chunk) // 2], lambda chunk: b"\1" + chunk[1:]],
    ids=["nearly empty", "truncated", "wrong header"],
)
def test_error_names_the_damaged_chunk(tmp_path, codec, damage):
    write_damaged_file(tmp_path / "in.h5", codec, damage)
    with open_dataset(tmp_path / "in.h5") as view, pytest.raises(DamagedChunkError, match=r"\(1, 0, 0\)"):
        view.read()


@pytest.mark.parametrize("codec", CODECS)
@given(garbage=st.binary(min_size=1, max_size=40), intact_bytes=st.integers(0, 300))
def test_damaged_chunk_does_not_affect_other_chunks(tmp_path, codec, garbage, intact_bytes):
    values = write_damaged_file(tmp_path / "in.h5", codec, lambda chunk: chunk[:intact_bytes] + garbage)
    with open_dataset(tmp_path / "in.h5") as view:
        with contextlib.suppress(DamagedChunkError):
            assert_bitwise_equal(view.read()[::2], values[::2])
        assert_bitwise_equal(view[::2].read(), values[::2])


def test_bzip2_export_is_readable_by_h5py(tmp_path):
    values = create_sample((5, 60, 70))
    values[2] = create_sample((60, 70), noise=True)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 60, 70), shuffle=True, **hdf5plugin.BZip2(3))) as view:
        view[:, 1:].export(tmp_path / "out.h5")
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), values[:, 1:])
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["data"].id.read_direct_chunk((0, 0, 0))[1][:4] == b"BZh3"
