"""The fast paths for small reads: per-chunk decoding, and NumPy keys that bypass the text parser."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import from_array, open_dataset
from slabcut.engine.execution.devices.cpu import backend
from slabcut.engine.indexing.parser import parse_numpy_key
from support.helpers import FAST_PIPELINES, assert_bitwise_equal, create_index_strategy, create_sample, write_hdf5

BATCH_ONLY_PIPELINES = (
    "shuffle",
    "fletcher32-gzip",
    "fletcher32-shuffle-gzip",
    "bitshuffle",
    "bitshuffle-lz4-small-blocks",
)


@pytest.mark.parametrize("pipeline", [name for name in FAST_PIPELINES if name not in BATCH_ONLY_PIPELINES])
@pytest.mark.parametrize("index_setup_cost", [0, 10**9], ids=["indexed", "unindexed"])
def test_small_reads_are_decoded_per_chunk(tmp_path, monkeypatch, set_config, pipeline, index_setup_cost):
    set_config(chunk_index_setup_cost=index_setup_cost)
    monkeypatch.delattr(backend, "read_batch")
    values = np.arange(5 * 7 * 31, dtype="u2").reshape(5, 7, 31) // 100
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 7, 31), FAST_PIPELINES[pipeline])) as view:
        assert_bitwise_equal(view[3].read(), values[3])
        assert_bitwise_equal(view[::-4, 2:, 5].read(), values[::-4, 2:, 5])


@given(index=create_index_strategy((4, 1, 6)), axis_count=st.integers(1, 3), layout=st.sampled_from(["", "FHW"]))
def test_numpy_key_gives_the_same_expression_as_its_text(index, axis_count, layout):
    view = from_array(create_sample((4, 1, 6)), layout)
    selected = view[index[:axis_count]]
    text = selected.recipe.steps[-1].arguments["selection"]
    assert parse_numpy_key(text) == list(index[:axis_count])
    assert parse_numpy_key(f"{text}, ...") is None
    assert vars(selected.expression) == vars(view.select(f"{text}, ...").expression)
