import numpy as np
import pytest

from slabcut.engine.model.image_axes import choose_image_axes
from slabcut.engine.model.layout import Layout
from slabcut.engine.preview.curves import normalize_curves, prefers_curves


@pytest.mark.parametrize(
    ("shape", "letters", "expected"),
    [
        ((12, 14), "F?", True),
        ((400, 14), "", True),
        ((100, 14), "", False),
        ((400, 14), "HW", False),
        ((400, 14), "FW", False),
        ((5, 400, 14), "", False),
        ((400, 500), "F?", False),
        ((2**22, 14), "F?", False),
    ],
)
def test_only_frames_by_few_values_default_to_curves(shape, letters, expected):
    layout = Layout(letters)
    assert prefers_curves(shape, layout, choose_image_axes(shape, layout)) == expected


def test_normalization_keeps_noise_flat_and_skips_invalid_values():
    values = np.array([[0, 0, 5, 7, np.nan], [np.nan, 1, 5.01, 7, np.nan], [100, 2, 5, 7, np.nan]])
    expected = [[-0.5, -0.5, -0.0025, 0, np.nan], [np.nan, 0, 0.0025, 0, np.nan], [0.5, 0.5, -0.0025, 0, np.nan]]
    np.testing.assert_allclose(normalize_curves(values), expected)
