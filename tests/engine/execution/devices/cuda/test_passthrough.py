"""Whole chunks that the GPU has checked are copied."""

from slabcut.engine import open_dataset
from support.helpers import DEFLATE, SHUFFLE, assert_bitwise_equal, create_sample, read_hdf5, write_hdf5


def test_export_copies_whole_chunks_and_encodes_edge_chunks(gpu, tmp_path):
    values = create_sample((11, 70, 50))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (2, 8, 16), [SHUFFLE, DEFLATE]), device="cuda") as view:
        report = view[2:, 8:].export(tmp_path / "out.h5", verify=True)
    assert ("copied" in report.format, report.decoders) == (True, (f"GPU, {gpu.name}",))
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), values[2:, 8:])
