"""Describes the coordinates that a cut keeps on an axis, as its result has them."""

from slabcut.engine.editing.cut import Cut
from slabcut.engine.indexing.index_list import AxisIndices
from slabcut.engine.indexing.labels import ValueMatches, resolve_value_selector
from slabcut.engine.indexing.parser import ValueSelector
from slabcut.engine.model.metadata import get_compass_directions


def format_kept_coordinates(cut: Cut, axis: int, indices: AxisIndices) -> str:
    """Return a label such as "-9.0 to 39.0 °E" for the source `indices` on `axis` of `cut`, or "" if there is none."""
    coordinates, selector = cut.coordinate_indexes[axis], cut.get_original_selector(axis)
    if isinstance(selector, ValueSelector) and get_compass_directions(coordinates.unit):
        matches = resolve_value_selector(selector, coordinates, range(coordinates.extent))
        if isinstance(matches, ValueMatches) and matches.longitude_origin is not None:
            return coordinates.shift_longitudes(matches.longitude_origin).format_cached_label(indices)
    label = coordinates.format_cached_label(indices)
    has_gaps = label and not isinstance(indices, range) and abs(indices[-1] - indices[0]) >= len(indices)
    return f"{label}, with gaps" if has_gaps else label
