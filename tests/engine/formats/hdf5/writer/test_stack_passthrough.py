"""Whole chunks of a stack are copied without recompression, like those of a single dataset."""

import h5py
import numpy as np

from slabcut.engine import open_dataset
from support.helpers import DEFLATE, SHUFFLE, assert_bitwise_equal, create_filtered_dataset, create_sample, read_hdf5


def test_whole_chunks_of_a_stack_are_copied_and_others_are_encoded(tmp_path):
    values = create_sample((4, 140, 128))  # libhdf5 reads smaller parts
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for index, filters in enumerate([[SHUFFLE, DEFLATE], [SHUFFLE, DEFLATE], [DEFLATE], [SHUFFLE, DEFLATE]]):
            create_filtered_dataset(file, f"frame_{index}", (140, 128), "u2", (8, 8), filters)[...] = values[index]
        stored_chunk = file["frame_3"].id.read_direct_chunk((8, 16))
    with open_dataset(f"{tmp_path}/in.h5::/frame_*") as view:
        assert "whole chunks copied" in view[np.s_[::-1, 8:]].export(tmp_path / "out.h5").format
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), values[::-1, 8:])
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["data"].id.read_direct_chunk((0, 0, 16)) == stored_chunk
