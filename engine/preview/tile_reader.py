"""Reads the tile of a whole plane for one pane, and prepares the one that is expected next."""

from typing import NamedTuple

from slabcut.engine.expression import ArrayExpression
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.overviews import add_overview
from slabcut.engine.preview.plane_masks import PlaneMaskReader
from slabcut.engine.preview.planes import read_full_image
from slabcut.engine.preview.values import Tile, ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import Mask


class TileOptions(NamedTuple):
    """What a tile depends on besides its plane: the source's `mask`, and the arguments of `add_overview`."""

    mask: Mask | None
    method: str
    transform: ValueTransform
    screen_shape: tuple[int, int] | None


class TileReader:
    """Reads tiles with their masks and overviews. Its `read_tile` and `prepare_tile` must run on one thread."""

    def __init__(self, cache: PreviewCache, mask_reader: PlaneMaskReader) -> None:
        """Read values through `cache`, and masks with `mask_reader`."""
        self._cache, self._mask_reader = cache, mask_reader
        self._prepared: tuple[object, Tile] | None = None

    def read_tile(self, image: ArrayExpression, options: TileOptions, context: ExecutionContext) -> Tile:
        """Return the tile of all of `image` under `options`. That is the prepared one if it is up to date."""
        if (prepared := self._prepared) and prepared[0] == self._get_key(image, options):
            return prepared[1]
        mask = self._mask_reader.read_mask(image, options.mask, context)
        tile = read_full_image(image, self._cache, context)._replace(mask=mask)
        return add_overview(tile, options.method, options.transform, options.screen_shape)

    def prepare_tile(self, image: ArrayExpression, options: TileOptions, context: ExecutionContext) -> None:
        """Compute the tile of `image` under `options` ahead of its `read_tile`, if its chunks are decoded already."""
        if key := self._get_key(image, options):
            self._prepared = key, self.read_tile(image, options, context)

    def clear(self) -> None:
        """Release the prepared tile."""
        self._prepared = None

    def _get_key(self, image: ArrayExpression, options: TileOptions) -> object:
        """Return what identifies the tile of `image` under `options`, or None if its values are not in the cache.

        The key has the cached region, which is replaced when the source changes.
        """
        region = self._cache.find_loaded_region(image)
        return region and (region, image.ranges, image.axis_order, image.stages, options)
