import numpy as np
import pytest

from slabcut import from_array
from slabcut.engine.model.image_axes import ImageAxes
from slabcut.engine.model.links import match_label_axes
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.label_planes import LabelLayer, add_labels
from slabcut.engine.preview.planes import select_plane
from slabcut.engine.preview.values import Tile
from slabcut.engine.runtime.context import ExecutionContext

LABELS = np.arange(1, 1 + 4 * 6 * 9).reshape(4, 6, 9)


def read_labels(view, displayed_axes, step=1):
    image = select_plane(view.expression, displayed_axes, {1: 2})
    tile = Tile(np.empty(0), *(range(0, extent, step) for extent in image.shape))
    layer = LabelLayer(from_array(LABELS).expression, (1, 2, 3))
    return add_labels(tile, image, layer, PreviewCache(), ExecutionContext("cpu")).labels


@pytest.fixture
def raw():
    return from_array(np.zeros((2, *LABELS.shape)), layout="CDHW")


def test_labels_follow_lists_subsamples_and_transposed_axes(raw):
    np.testing.assert_array_equal(read_labels(raw.select("H=[4,0,1], W=::-1"), [2, 3]), LABELS[2, [4, 0, 1], ::-1])
    np.testing.assert_array_equal(read_labels(raw, [3, 2], step=2), LABELS[2, ::2, ::2].T)


def test_labels_repeat_along_an_axis_that_they_lack(raw):
    np.testing.assert_array_equal(read_labels(raw, [0, 3]), LABELS[[2, 2], 0])


def test_padding_has_no_label(raw):
    padded = raw.select("H=1:4").slice(start=(-1, 0), end=(5, 11), axis_names="HW", out_of_bounds_policy="pad")
    np.testing.assert_array_equal(read_labels(padded, [2, 3]), np.pad(LABELS[2, 1:4], ((1, 2), (0, 2))))


@pytest.mark.parametrize(
    "apply_cut",
    [
        lambda view, method, _: view.select("H=[5,0,1,2], W=8:0:-1").bin(D=2, H=2, W=3, method=method).select("W=1:"),
        lambda view, method, _: view.select("D=1:").reduce(method, axis_names="D"),
        lambda view, method, resize_method: view.bin(W=2, method=method).resize(H=4, W=7, method=resize_method),
        lambda view, method, _: view.slice(start=(-3,), end=(7,), axis_names="H", out_of_bounds_policy="pad").bin(
            H=2, method=method
        ),
    ],
)
def test_reduced_image_gets_the_mode_or_the_nearest_label(raw, apply_cut):
    labels = from_array(np.random.default_rng(0).integers(1, 4, LABELS.shape), layout="DHW")
    view, expected = apply_cut(raw, "max", "linear"), apply_cut(labels, "mode", "nearest").read()
    image = select_plane(view.expression, [view.ndim - 2, view.ndim - 1], {1: 0})
    tile, layer = Tile(np.empty(0), *map(range, image.shape)), LabelLayer(labels.expression, (1, 2, 3))
    tile = add_labels(tile, image, layer, PreviewCache(), ExecutionContext("cpu"))
    np.testing.assert_array_equal(tile.labels, expected[0] if expected.ndim == 3 else expected)


def test_labels_outlast_a_mask_and_a_projection_of_another_axis(raw):
    view = raw.select("H=1:").mask(np.eye(5, 9)).reduce("max", axis_names="C")
    np.testing.assert_array_equal(read_labels(view, [1, 2]), LABELS[2, 1:])


@pytest.mark.parametrize(
    ("shape", "image_axes", "label_shape", "expected"),
    [
        ((2, 75, 75, 75), ImageAxes(2, 3), (75, 75, 75), (1, 2, 3)),
        ((5, 3, 8, 9), ImageAxes(2, 3, 1), (5, 1, 8, 9), (0, None, 2, 3)),
        ((3, 3, 3, 3), ImageAxes(1, 2, 3), (3, 3, 3), (0, 1, 2)),
        ((5, 8, 9), ImageAxes(1, 2), (8, 9), (1, 2)),
        ((5, 8, 9), ImageAxes(1, 2), (5, 9), None),
        ((5, 8, 9), ImageAxes(1, 2), (4, 8, 9), None),
    ],
)
def test_label_axes_are_matched_by_length(shape, image_axes, label_shape, expected):
    assert match_label_axes(shape, image_axes, label_shape) == expected
