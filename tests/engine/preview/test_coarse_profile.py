"""The coarse summary has a bounded size, and its estimates are exact for regions of whole cells."""

import numpy as np
import pytest

from slabcut.engine import from_array
from slabcut.engine.indexing.index_list import create_indices
from slabcut.engine.preview.coarse_profile import compute_coarse_summary
from slabcut.engine.runtime.context import ExecutionContext

VALUES = np.random.default_rng(0).random((5, 24, 36, 3))


def summarize(values):
    return compute_coarse_summary(from_array(values).expression, ExecutionContext())


@pytest.mark.parametrize("statistic", ["mean", "sum"])
def test_estimate_of_whole_cells_matches_numpy(set_config, statistic):
    set_config(max_summary_cells=5 * 4 * 6)
    values = VALUES.copy()
    values[1, 6:12, :6] = np.nan
    summary, columns = summarize(values), np.r_[30:36, 0:12]
    assert summary.means.shape == (5, 4, 6)
    estimate = summary.estimate_profile(statistic, range(6, 18), create_indices(columns))
    expected = getattr(np, f"nan{statistic}")(values[:, 6:18][:, :, columns], (1, 2, 3))
    np.testing.assert_allclose(estimate.y, expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(3, 1, 997), (3, 997, 1), (7, 31, 37), (200_000, 2, 2)])
def test_summary_is_bounded_and_covers_leftover_elements(set_config, shape):
    set_config(max_summary_cells=(cell_count := max(60, shape[0] // 2)))
    summary = summarize(np.full(shape, 7, "u1"))
    assert summary.means.size <= cell_count
    last_row, last_column = (range(extent - 1, extent) for extent in shape[1:])
    np.testing.assert_allclose(summary.estimate_profile("mean", last_row, last_column).y, 7)
