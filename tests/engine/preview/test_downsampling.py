"""Downsampling for display, and the overviews of large planes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slabcut.engine import open_dataset
from slabcut.engine.model.metadata import Scaling
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.downsampling import choose_method, downsample_image, is_noise
from slabcut.engine.preview.overviews import read_overview
from slabcut.engine.preview.plane_masks import PlaneMaskReader
from slabcut.engine.preview.tile_reader import TileOptions, TileReader
from slabcut.engine.preview.values import ValueTransform, compute_auto_levels
from slabcut.engine.runtime.context import ExecutionContext
from support.helpers import DEFLATE, write_hdf5

EXTENTS = st.integers(1, 12)
RNG = np.random.default_rng(0)
RAMP = np.add.outer(np.arange(64.0), np.arange(64))


@settings(max_examples=60, derandomize=True)
@given(
    st.tuples(EXTENTS, EXTENTS),
    st.tuples(EXTENTS, EXTENTS),
    st.sampled_from(["u1", ">i2", "u4", "f4"]),
    st.sampled_from(["max", "mean"]),
    st.sampled_from([None, 2.0, -2.0]),
    st.booleans(),
)
def test_windows_equal_numpy_and_skip_invalid_values(input_shape, shape, dtype, method, factor, has_mask):
    rng = np.random.default_rng(input_shape)
    values, mask = rng.integers(0, 4, input_shape).astype(dtype), rng.random(input_shape) < 0.4 * has_mask
    transform = ValueTransform(no_data=3, scaling=factor and Scaling(factor))
    result, result_mask = downsample_image(values, shape, method, transform, mask if has_mask else None)
    physical = np.ma.array(values * (factor or 1.0), mask=mask | (values == 3))
    rows, columns = (
        [slice(start := index * extent // count, start - (-extent // count)) for index in range(count)]
        for extent, count in zip(input_shape, result.shape, strict=True)
    )
    assert (result.shape, rows[-1].stop, columns[-1].stop) == (tuple(map(min, shape, input_shape)), *input_shape)
    expected = [[np.ma.filled(getattr(physical[r, c], method)(), np.nan) for c in columns] for r in rows]
    actual = np.where(False if result_mask is None else result_mask, np.nan, transform.to_float(result))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("image", "expected_method", "expected_noise"),
    [
        (RNG.poisson(0.1, (64, 64)), "max", True),
        (RNG.poisson(100, (64, 64)), "max", True),
        (np.kron(RNG.integers(0, 50, (4, 4)), np.ones((16, 16), int)), "nearest", False),
        (RAMP, "mean", False),
        (np.where(RAMP == 0, 1e4, RAMP), "max", False),
        ((250 - (RAMP / 9) ** 2 + RNG.poisson(3, (64, 64))).astype("u2"), "mean", False),
    ],
    ids=["sparse counts", "dark frame", "labels", "field", "field with a peak", "bright field"],
)
def test_method_suits_data(image, expected_method, expected_noise):
    transform = ValueTransform()
    assert choose_method(image, transform, compute_auto_levels(image, transform)) == expected_method
    assert is_noise(image, transform) == expected_noise


@pytest.mark.parametrize(("chunks", "filters"), [((16, 24), [DEFLATE]), ((101, 3), [DEFLATE]), (None, [])])
def test_overview_keeps_every_single_pixel(tmp_path, set_config, chunks, filters):
    set_config(overview_band_bytes=2000)
    values = np.zeros((101, 131), "u2")
    points = [(0, 0), (15, 47), (48, 23), (64, 96), (79, 5), (100, 130)]
    values[tuple(zip(*points, strict=True))] = range(1, 7)
    rows, columns, cache = range(0, 101, 7), range(0, 131, 7), PreviewCache()
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, chunks, filters)) as view:
        arguments = view.expression, rows, columns, "max", ValueTransform(), cache, ExecutionContext()
        tile = read_overview(*arguments, lambda partial_tile: None)
        assert read_overview(*arguments, pytest.fail) is tile
    assert tile.values.shape == (len(rows), len(columns))
    for number, point in enumerate(points, 1):
        offsets = np.argwhere(tile.values == number) - np.array(point) // 7
        assert 0 < len(offsets) <= 4
        assert np.abs(offsets).max() <= 1


def test_prepared_tile_is_used_only_while_its_chunks_and_options_are_current(tmp_path):
    cache, context = PreviewCache(), ExecutionContext()
    reader, options = TileReader(cache, PlaneMaskReader()), TileOptions(None, "max", ValueTransform(), (8, 8))
    with open_dataset(write_hdf5(tmp_path / "in.h5", RAMP, (16, 16), [DEFLATE])) as view:
        image = view.expression
        reader.prepare_tile(image, options, context)
        assert cache.nbytes == 0  # preparing never decodes
        cache.load_region(image, context)
        reader.prepare_tile(image, options, context)
        tile = reader.read_tile(image, options, context)
        assert reader.read_tile(image, options, context) is tile
        assert np.array_equal(tile.overviews[0].values, RAMP[7::8, 7::8])
        assert reader.read_tile(image, options._replace(method="mean"), context) is not tile
        cache.clear()
        assert reader.read_tile(image, options, context) is not tile


@pytest.mark.parametrize("factor", [3, 16, 20])
def test_mean_of_a_photograph_is_rounded_and_does_not_overflow(factor):
    image = RNG.integers(0, 256, (2 * factor, 3 * factor, 3), "u1")
    image[..., 0] = 255
    actual, _ = downsample_image(image, (2, 3), "mean", ValueTransform())
    assert actual.dtype == np.uint8
    np.testing.assert_array_equal(actual, np.floor(image.reshape(2, factor, 3, factor, 3).mean((1, 3)) + 0.5))
