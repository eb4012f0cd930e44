"""Reads the overview of a large plane from a coarser level of the source's own pyramid."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.overviews import read_overview
from slabcut.engine.preview.values import STORED_LEVEL, Tile, ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import ResolutionLevel, Source
from slabcut.engine.types import Shape


class LevelReader:
    """Reads overviews from stored levels, and keeps those of the last source open."""

    def __init__(self, cache: PreviewCache) -> None:
        """Create a reader that decodes through `cache`."""
        self._cache = cache
        self._last: tuple[Source | None, dict[str, Source]] = None, {}

    def read_overview(
        self,
        image: ArrayExpression,
        rows: range,
        columns: range,
        method: str,
        transform: ValueTransform,
        context: ExecutionContext,
        on_progress: Callable[[Tile], None],
    ) -> Tile | None:
        """Return a tile that covers `rows` and `columns` of `image` at their steps or finer, from the coarsest level.

        `method` combines, under `transform`, the pixels of a level that is still too fine. `on_progress` receives the
        unfinished tile. Return None if no level fits or can be read, so that the caller reads `image` itself.
        """
        try:
            if not (found := self._find_level_image(image, (rows.step, columns.step))):
                return None
            level_image, factors = found
            level_rows, level_columns = map(_scale_down, (rows, columns), factors, level_image.shape)
            if not (level_rows and level_columns):
                return None

            def to_image_tile(tile: Tile) -> Tile:
                """Return `tile` of the level with the indices of `image`."""
                image_rows, image_columns = map(_scale_up, (tile.rows, tile.columns), factors)
                return tile._replace(rows=image_rows, columns=image_columns, downsampling=STORED_LEVEL)

            tile = read_overview(
                level_image,
                level_rows,
                level_columns,
                method,
                transform,
                self._cache,
                context,
                lambda partial_tile: on_progress(to_image_tile(partial_tile)),
            )
        except CancelledError:
            raise
        except SlabcutError:
            return None
        if tile.unreadable_regions:
            return None
        record_read_path("resolution level")
        return to_image_tile(tile)

    def _find_level_image(self, image: ArrayExpression, steps: Shape) -> tuple[ArrayExpression, Shape] | None:
        """Return the plane `image` in the coarsest level whose factors are within `steps`, and those factors."""
        source, plane_axes = image.source, image.axis_order[:2]
        shape = source.metadata.shape
        if (
            image.stages
            or len(image.ranges) != len(shape)
            or any(image.ranges[axis] != range(shape[axis]) for axis in plane_axes)
        ):
            return None
        for level in reversed(source.find_resolution_levels()):
            if not (factors := _get_whole_factors(level, shape)):
                continue
            plane_factors = tuple(factors[axis] for axis in plane_axes)
            if max(plane_factors) == 1 or any(factor > step for factor, step in zip(plane_factors, steps, strict=True)):
                continue
            ranges, roles = list(image.ranges), source.metadata.layout.resize(len(shape)).roles
            for axis, (indices, factor) in enumerate(zip(image.ranges, factors, strict=True)):
                if axis in plane_axes:
                    ranges[axis] = range(level.shape[axis])
                elif factor > 1:
                    # A level may merge adjacent slices of a volume, but not time points or channels.
                    is_slice = len(indices) == 1 and roles[axis] in "DHW" and factor <= max(plane_factors)
                    ranges[axis] = range(level.shape[axis])[indices[0] // factor :][:is_slice]
            if all(ranges):
                with contextlib.suppress(SlabcutError):
                    level_source = self._open_level(source, level.path)
                    if (level_source.metadata.shape, level_source.metadata.dtype) == (level.shape, image.dtype):
                        return replace(image, source=level_source, ranges=tuple(ranges)), plane_factors
        return None

    def _open_level(self, source: Source, path: str) -> Source:
        """Return the level `path` of `source`. Decoded chunks are cached by source, so it is opened only once."""
        last_source, level_sources = self._last
        if last_source is not source:
            self._last = source, (level_sources := {})
        if path not in level_sources:
            level_sources[path] = source.open_related_dataset(path)
        return level_sources[path]


def _get_whole_factors(level: ResolutionLevel, shape: Shape) -> Shape:
    """Return the factors of `level` as integers, or () unless it then covers `shape` to within one of its pixels."""
    if not all(map(math.isfinite, (*level.factors, *level.offsets))):
        return ()
    factors = tuple(max(1, round(factor)) for factor in level.factors)
    for extent, level_extent, factor, offset in zip(shape, level.shape, factors, level.offsets, strict=True):
        if abs(extent - level_extent * factor) >= factor or abs(offset - (factor - 1) / 2) > factor / 2:
            return ()
    return factors


def _scale_down(indices: range, factor: int, extent: int) -> range:
    """Return the indices in a level of `extent`, downsampled by `factor`, that cover `indices` as densely."""
    return range(indices.start // factor, min(extent, -(-indices.stop // factor)), indices.step // factor)


def _scale_up(indices: range, factor: int) -> range:
    """Return the index at full resolution at which each of `indices`, in a level downsampled by `factor`, starts."""
    return range(indices.start * factor, indices[-1] * factor + 1, indices.step * factor)
