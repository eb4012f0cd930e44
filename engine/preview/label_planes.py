"""Reads the labels that lie under the pixels of a displayed image, which may be cropped, padded or binned."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from slabcut.engine.execution.computed import ComputedSource, find_computed_source
from slabcut.engine.execution.reduction.source import ReducedSource
from slabcut.engine.expression import ArrayExpression, PadStage
from slabcut.engine.indexing.index_list import AxisIndices, create_indices, to_index_array
from slabcut.engine.model.links import AxisMap
from slabcut.engine.operators.reductions import MAX_MODE_BIN_SIZE, bin_axes
from slabcut.engine.operators.resizing import resize_axes
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.computed_planes import read_computed_plane
from slabcut.engine.preview.partial_read import read_partially
from slabcut.engine.preview.planes import prefetch_planes
from slabcut.engine.preview.values import Tile, UnreadableRegion
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import IntArray, to_slice


class LabelLayer(NamedTuple):
    """All of an array of labels, with the source axis of the labeled data that each of its `axes` follows."""

    expression: ArrayExpression
    axes: AxisMap


# The preview cache is keyed by the source, so each computed source keeps one reduction of its labels.
_reduced_layers: WeakKeyDictionary[ComputedSource, tuple[LabelLayer, LabelLayer | None]] = WeakKeyDictionary()


def add_labels(
    tile: Tile, image: ArrayExpression, layer: LabelLayer | None, cache: PreviewCache, context: ExecutionContext
) -> Tile:
    """Return `tile` of `image` with the labels of `layer`, and with their unreadable regions added to its own.

    As in a whole-file export, a bin or a projection gets the mode of its labels, and a resized pixel the nearest label.
    Padding gets 0.
    """
    if layer is None or (layer := _reduce_labels(image, layer)) is None:
        return tile
    sampled = image.crop((to_slice(tile.rows), to_slice(tile.columns)))
    plane_axes, labels = sampled.axis_order[:2], np.zeros(sampled.shape[:2], layer.expression.dtype)
    ranges: list[AxisIndices] = []
    positions = [np.arange(extent) for extent in labels.shape]
    for axis, extent in zip(layer.axes, layer.expression.shape, strict=True):
        indices = np.zeros(1, np.int64) if axis is None else _get_unpadded_indices(sampled, axis)
        indices = indices if axis in plane_axes else indices[:1]
        inside = np.flatnonzero((indices >= 0) & (indices < extent))
        if not inside.size:
            return tile._replace(labels=labels)
        if axis is not None and axis in plane_axes:
            positions[plane_axes.index(axis)] = inside
        ranges.append(create_indices(indices[inside]))
    plane = replace(layer.expression, ranges=tuple(ranges))
    plane = plane.select_axes([layer.axes.index(axis) for axis in plane_axes if axis in layer.axes])
    regions: tuple[UnreadableRegion, ...] = ()
    if find_computed_source(plane.source):
        values = read_computed_plane(plane, cache, context, lambda *_: None)
    else:
        values, regions = read_partially(plane, cache, context)
    absent_axes = tuple(index for index, axis in enumerate(plane_axes) if axis not in layer.axes)
    rows, columns = (range(int(indices[0]), int(indices[-1]) + 1) for indices in positions)  # padding is at the edges
    labels[to_slice(rows), to_slice(columns)] = np.expand_dims(values, absent_axes)
    tile_regions = (
        UnreadableRegion(
            (rows, columns) if absent_axes else (rows[to_slice(ranges[0])], columns[to_slice(ranges[1])]), error
        )
        for ranges, error in regions
    )
    return tile._replace(labels=labels, unreadable_regions=(*tile.unreadable_regions, *tile_regions))


def prefetch_labels(
    layer: LabelLayer,
    displayed_axes: Sequence[int],
    positions: Mapping[int, int],
    axis: int,
    step: int,
    cache: PreviewCache,
    context: ExecutionContext,
) -> None:
    """Call `prefetch_planes` on the labels of `layer`. The other arguments refer to the axes of the labeled data."""
    if axis in layer.axes:
        label_axes = [layer.axes.index(other) for other in displayed_axes if other in layer.axes]
        label_positions = {index: 0 if other is None else positions[other] for index, other in enumerate(layer.axes)}
        prefetch_planes(layer.expression, label_axes, label_positions, layer.axes.index(axis), step, cache, context)


def _reduce_labels(image: ArrayExpression, layer: LabelLayer) -> LabelLayer | None:
    """Return `layer` with the indices of the source of `image`, or None if an export could not reduce it like that."""
    if (source := find_computed_source(image.source)) is None:
        return layer
    original_layer, reduced_layer = _reduced_layers.get(source, (None, None))
    if original_layer is not layer:
        input_layer = _reduce_labels(source.input_expression, layer)
        reduced_layer = input_layer and _apply_step(source, input_layer)
        _reduced_layers[source] = layer, reduced_layer
    return reduced_layer


def _apply_step(source: ComputedSource, layer: LabelLayer) -> LabelLayer | None:
    """Return `layer`, which labels the parent of `source`, selected and reduced like `source`, or else None."""
    data, labels = source.input_expression, layer.expression
    axes = {index: axis for index, axis in enumerate(layer.axes) if axis is not None}
    if any(labels.shape[index] != data.source.metadata.shape[axis] for index, axis in axes.items()):
        return None  # one of the two is still being written
    pads = (
        PadStage(
            {index: stage.valid_ranges[axis] for index, axis in axes.items() if axis in stage.valid_ranges},
            np.zeros(1, labels.dtype),
        )
        for stage in data.stages
        if isinstance(stage, PadStage)
    )
    ranges = tuple(range(1) if axis is None else data.ranges[axis] for axis in layer.axes)
    labels = replace(labels, ranges=ranges, stages=(*labels.stages, *(pad for pad in pads if pad.valid_ranges)))
    if not isinstance(source, ReducedSource):
        sizes = [source.metadata.shape[axis] for axis in axes.values()]
        return layer._replace(expression=resize_axes(labels, list(axes), sizes, "nearest"))
    factors = [source.factors[axis] for axis in axes.values()]
    if math.prod(factors) > MAX_MODE_BIN_SIZE:
        return None
    return layer._replace(expression=bin_axes(labels, list(axes), factors, "mode"))


def _get_unpadded_indices(image: ArrayExpression, axis: int) -> IntArray:
    """Return the index of each element of `image` on its source `axis`, or -1 for padding."""
    indices = to_index_array(image.ranges[axis])
    is_valid = np.ones(len(indices), bool)
    for stage in image.stages:
        if isinstance(stage, PadStage) and (valid := stage.valid_ranges.get(axis)) is not None:
            low, high = sorted((valid[0], valid[-1])) if valid else (0, -1)
            is_valid &= (indices >= low) & (indices <= high)
    return np.where(is_valid, indices, -1)
