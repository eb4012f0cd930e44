"""Each read path serves the reads that it exists for. A dead fast path gives the right values, so only these fail."""

import h5py
import hdf5plugin
import imagecodecs
import numpy as np
import pytest

from slabcut.engine import from_array, open_dataset
from support.device_reads import read_on_device
from support.helpers import (
    DEFLATE,
    FAST_PIPELINES,
    assert_bitwise_equal,
    capture_read_paths,
    create_sample,
    write_hdf5,
)

VALUES = create_sample((20, 32, 64))
FRAME_CHUNKS = (1, 32, 64)
GZIP = {"chunks": FRAME_CHUNKS, "filters": [DEFLATE]}
DECODE_LOOPS = {"native loop", "compiled loop", "Blosc loop", "per stream"}


def get_read_paths(view, expected):
    """Check that `view` reads as `expected`, and return its read paths without the inner decode loops."""
    with capture_read_paths() as read_paths:
        assert_bitwise_equal(view.on("cpu").read(), expected)
    return read_paths - DECODE_LOOPS


@pytest.mark.parametrize(
    ("options", "thresholds", "index", "expected"),
    [
        (GZIP, {}, np.s_[:], {"stream table"}),
        (GZIP, {}, np.s_[3], {"per chunk"}),
        (GZIP, {"large_chunk_bytes": 1, "max_per_chunk_read_count": 0}, np.s_[3, 1:], {"in place", "stream table"}),
        (GZIP, {"chunk_index_setup_cost": 0}, np.s_[:], {"B-tree listing", "stream table"}),
        ({"chunks": FRAME_CHUNKS}, {}, np.s_[:, 1:], {"unfiltered"}),
        ({}, {}, np.s_[:, 3], {"strided byte ranges"}),
        (
            {"chunks": FRAME_CHUNKS},
            {"min_partial_read_chunk_bytes": 1, "chunk_index_setup_cost": 0},
            np.s_[:, 3],
            {"B-tree listing", "strided byte ranges"},
        ),
        ({"chunks": FRAME_CHUNKS, "scaleoffset": 0}, {}, np.s_[:], {"libhdf5"}),
    ],
    ids=["batch", "one frame", "large chunk", "index", "unfiltered", "contiguous", "large unfiltered", "other filter"],
)
def test_dataset_uses_its_read_path(tmp_path, set_config, options, thresholds, index, expected):
    set_config(**thresholds)
    with open_dataset(write_hdf5(tmp_path / "in.h5", VALUES, **options)) as view:
        assert get_read_paths(view[index], VALUES[index]) == expected


def test_newer_chunk_index_is_listed_by_libhdf5(tmp_path, set_config):
    set_config(chunk_index_setup_cost=0)
    with h5py.File(tmp_path / "in.h5", "w", libver="latest") as file:
        file.create_dataset("data", data=VALUES, chunks=FRAME_CHUNKS, compression="gzip")
    with open_dataset(tmp_path / "in.h5") as view:
        assert get_read_paths(view, VALUES) == {"libhdf5 listing", "stream table"}


def test_frames_that_become_the_last_axis_use_slabs(tmp_path, set_config):
    set_config(max_transpose_batch_bytes=1)
    with open_dataset(write_hdf5(tmp_path / "in.h5", VALUES, **GZIP)) as view:
        actual = get_read_paths(view.transpose([1, 2, 0]), VALUES.transpose(1, 2, 0))
    assert actual == {"transposed slabs", "stream table"}


@pytest.mark.parametrize(
    ("mode", "expected"), [("r", {"B-tree listing", "tile byte ranges", "tiles"}), ("r+", {"tiles"})]
)
def test_blosc2_crop_uses_tiles(tmp_path, mode, expected):
    values = create_sample((1, 1024, 1024))
    with h5py.File(write_hdf5(tmp_path / "in.h5", values, values.shape, **hdf5plugin.Blosc2()), mode) as file:
        assert get_read_paths(open_dataset(file["data"])[:, 5:9, 5:9], values[:, 5:9, 5:9]) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, {"strided byte ranges"}), ({"compression": "gzip"}, set()), ({"scaleoffset": 0}, set())],
    ids=["contiguous", "gzip", "other filter"],
)
def test_small_siblings_need_no_source_object(tmp_path, options, expected):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for index, frame in enumerate(VALUES):
            file.create_dataset(f"frame_{index}", data=frame, **options)
    with open_dataset(tmp_path / "in.h5", "frame_*") as view:
        assert get_read_paths(view, VALUES) == {"homogeneous parts", *expected}


def test_png_frames_are_decoded_as_image_rows():
    rows = np.array([bytes(imagecodecs.png_encode(frame)) for frame in VALUES])
    assert get_read_paths(from_array(rows).inflate(algorithm="png"), VALUES) == {"image rows"}


@pytest.mark.usefixtures("fake_gpu")
def test_cuda_device_decodes_on_the_gpu(tmp_path):
    with open_dataset(write_hdf5(tmp_path / "in.h5", VALUES, FRAME_CHUNKS, FAST_PIPELINES["lz4"])) as view:
        read_on_device("cuda", view)  # the first read runs the device's self-check
        with capture_read_paths() as read_paths:
            assert_bitwise_equal(read_on_device("cuda", view)[0], VALUES)
    assert read_paths == {"CUDA"}
