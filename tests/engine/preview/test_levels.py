"""Overviews from a source's own resolution levels."""

import h5py
import numpy as np
import pytest

from slabcut.engine import from_array, open_dataset
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.levels import LevelReader
from slabcut.engine.preview.planes import select_plane
from slabcut.engine.preview.values import ValueTransform
from slabcut.engine.runtime.context import ExecutionContext


def read_tile(view, rows, columns, coordinates=(), displayed_axes=None):
    image = select_plane(view.expression, displayed_axes or [view.ndim - 2, view.ndim - 1], dict(coordinates))
    reader, transform = LevelReader(PreviewCache()), ValueTransform.from_expression(image)
    return reader.read_overview(image, rows, columns, "mean", transform, ExecutionContext(), lambda _: None)


@pytest.mark.parametrize("suffix", [".ome.zarr", ".ome.tif"])
@pytest.mark.parametrize(("step", "tile_step"), [(1, None), (3, 2), (4, 4), (9, 8)])
def test_tile_has_the_means_of_its_region(tmp_path, suffix, step, tile_step):
    values = np.arange(2 * 64 * 48, dtype="f4").reshape(2, 64, 48)
    from_array(values, "ZYX").export(path := tmp_path / f"in{suffix}", pyramid=3)
    with open_dataset(path) as view:
        tile = read_tile(view, range(16, 48, step), range(8, 48, step), {0: 1})
    if tile_step is None:
        assert tile is None
        return
    assert (tile.rows, tile.columns) == (range(16, 48, tile_step), range(8, 48, tile_step))
    bins = values[1, 16:48, 8:].reshape(-1, tile_step, 40 // tile_step, tile_step)
    np.testing.assert_allclose(tile.values, bins.mean(axis=(1, 3)))


def test_damaged_level_and_cut_plane_are_left_to_the_full_resolution(tmp_path):
    from_array(np.ones((8, 8), "u1")).export(path := tmp_path / "in.ome.zarr", pyramid=2)
    with open_dataset(path) as view:
        assert read_tile(view[2:], range(0, 6, 2), range(0, 8, 2)) is None
    (path / "1/c/0/0").write_bytes(b"damaged")
    with open_dataset(path) as view:
        assert read_tile(view, range(0, 8, 2), range(0, 8, 2)) is None


@pytest.mark.parametrize("convention", ["Imaris", "BigDataViewer"])
def test_level_of_a_stack_has_the_merged_slice(tmp_path, convention):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for level, channel in np.ndindex(2, 2):
            values = (
                np.zeros((4 >> level, 8 >> level, 8 >> level), "i2") + np.arange(4 >> level, dtype="i2")[:, None, None]
            )
            path = f"DataSet/ResolutionLevel {level}/TimePoint 0/Channel {channel}/Data"
            if convention == "BigDataViewer":
                path = f"t00000/s0{channel}/{level}/cells"
                file.require_dataset(f"s0{channel}/resolutions", (2, 3), "f8")[level] = 2**level
            file[path] = values + np.int16(100 * level + 10 * channel)
    with open_dataset(tmp_path / "in.h5") as view:
        tile = read_tile(view, range(0, 8, 2), range(0, 8, 2), {1: 1, 2: 3})
        assert view[0, 0, 3, 0, 0].read() == 3
    np.testing.assert_array_equal(tile.values, np.full((4, 4), 111))
    h5py.File(tmp_path / "in.h5", "w").close()  # fails if a level has kept the file open
