"""Compression levels in `encode_chunks`."""

from unittest.mock import Mock

import h5py
import hdf5plugin
import numpy as np
import pytest

from slabcut.engine.codecs import encode
from slabcut.engine.codecs.encode import encode_chunks
from slabcut.engine.codecs.pipeline import Filter, FilterId


@pytest.mark.parametrize("level", [-20, -1, 1, 9])
def test_zstd_level_gives_the_size_that_libhdf5_gives(level):
    if level < 0 and hdf5plugin.version_info < (7,):
        pytest.skip("the filter of hdf5plugin 6 ignores negative levels, so it is no oracle")
    values = np.random.default_rng(0).poisson(3, (1, 2**15)).astype("u2")
    filter_values = (level % 2**32,)
    with h5py.File.in_memory() as file:
        options = {"compression": hdf5plugin.ZSTD_ID, "compression_opts": filter_values}
        dataset = file.create_dataset("data", data=values, chunks=values.shape, **options)
        expected = dataset.id.get_storage_size()
        (chunk,) = encode_chunks(values.view("u1"), [Filter(FilterId.ZSTD, filter_values)])
        assert len(chunk) == pytest.approx(expected, rel=0.01)
        dataset.id.write_direct_chunk((0, 0), chunk)
        np.testing.assert_array_equal(dataset[()], values)


def test_noisy_low_bytes_and_smooth_high_bytes_use_both_deflate_encoders(monkeypatch):
    rows, columns = np.ogrid[:512, :1024]
    noise = np.random.default_rng(0).normal(0, 0.2, (512, 1024))
    values = (np.round((270 + 20 * np.sin(rows / 90) * np.cos(columns / 70) + noise) * 64) / 64).astype("<f4")
    split_encoder = Mock(wraps=encode._deflate_shuffled_halves)
    monkeypatch.setattr(encode, "_deflate_shuffled_halves", split_encoder)
    filters = [Filter(FilterId.SHUFFLE, (4,)), Filter(FilterId.DEFLATE, (4,))]
    (chunk,) = encode_chunks(values.reshape(1, -1).view("u1"), filters)
    assert len(split_encoder.call_args.args[1]) == values.nbytes
    with h5py.File.in_memory() as file:
        dataset = file.create_dataset("data", data=values, chunks=values.shape, shuffle=True, compression=4)
        assert len(chunk) <= 1.04 * dataset.id.get_storage_size()
        dataset.id.write_direct_chunk((0, 0), chunk)
        np.testing.assert_array_equal(dataset[()], values)
