"""Random datasets and cuts on the GPU, against h5py and NumPy."""

import h5py
import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from slabcut.engine import DamagedChunkError, open_dataset
from support.device_reads import GPU_PIPELINES, assert_gpu_reads, read_on_device
from support.helpers import (
    DTYPES,
    FAST_PIPELINES,
    create_filtered_dataset,
    create_index_strategy,
    create_sample,
    read_hdf5,
    write_hdf5,
)

seeded_settings = settings(
    derandomize=True, max_examples=250, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@seeded_settings
@given(data=st.data())
def test_any_cut_equals_numpy(gpu, tmp_path, monkeypatch, data):
    monkeypatch.setattr(gpu, "batch_bytes", data.draw(st.sampled_from([2**16, 2**20])))
    shape = data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=4).map(tuple))
    chunks = tuple(data.draw(st.integers(1, extent)) for extent in shape)
    values = create_sample(shape, data.draw(st.sampled_from(DTYPES)), noise=data.draw(st.booleans()))
    written = data.draw(
        st.just(()) | create_index_strategy(shape).map(lambda index: tuple(slice(1, None) for _ in index))
    )
    with h5py.File(tmp_path / "in.h5", "w") as file:
        filters = FAST_PIPELINES[data.draw(st.sampled_from(GPU_PIPELINES))]
        create_filtered_dataset(file, "data", shape, values.dtype, chunks, filters)[written] = values[written]
    expected = read_hdf5(tmp_path / "in.h5")
    with open_dataset(tmp_path / "in.h5", "data") as view:
        if values.dtype.kind in "iuf" and data.draw(st.booleans()):
            margins = [data.draw(st.tuples(st.integers(0, 3), st.integers(0, 3))) for _ in shape]
            expected = np.pad(expected, margins, constant_values=5)
            slice_arguments = {
                "axes": range(len(shape)),
                "start": [-before for before, _ in margins],
                "shape": expected.shape,
            }
            view = view.slice(**slice_arguments, out_of_bounds_policy="pad", fill_values=5)
        index = data.draw(create_index_strategy(expected.shape))
        view, expected = view[index], expected[(*index, ...)]
        if expected.ndim:
            order = data.draw(st.permutations(range(expected.ndim)))
            view, expected = view.transpose(order), expected.transpose(order)
        assert_gpu_reads(view, expected)


@seeded_settings
@given(data=st.data())
def test_mutated_chunk_gives_the_same_result_as_on_the_cpu(fake_gpu, tmp_path, data):
    """Never on hardware, where damaged deflate or Zstandard may end the use of the GPU."""
    filters = FAST_PIPELINES[data.draw(st.sampled_from(GPU_PIPELINES))]
    path = write_hdf5(tmp_path / "in.h5", create_sample((2, 603)), (1, 603), filters)
    with h5py.File(path, "r+") as file:
        mask, chunk = file["data"].id.read_direct_chunk((1, 0))
        chunk = bytearray(chunk[: data.draw(st.just(len(chunk)) | st.integers(1, len(chunk)))])
        offset = data.draw(st.integers(-8, 40)) % len(chunk)
        chunk[offset] ^= data.draw(st.integers(1, 255))
        file["data"].id.write_direct_chunk((1, 0), bytes(chunk), mask)

    def read_or_get_error(device):
        try:
            return read_on_device(device, view)[0].tolist()
        except DamagedChunkError as error:
            return str(error)

    with open_dataset(path) as view:
        assert read_or_get_error("cuda") == read_or_get_error("cpu")
