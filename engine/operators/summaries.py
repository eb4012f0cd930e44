"""Computes the CF and ACDD attributes that summarize values: `actual_range`, a file's extents, and `history`."""

import itertools
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.execution import reader
from slabcut.engine.execution.scheduler import BlockConstraints
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.attributes import extract_strings
from slabcut.engine.model.calendar import Calendar
from slabcut.engine.model.cf import read_cf_encoding, read_string
from slabcut.engine.model.metadata import Attributes, get_compass_directions, view_as_unsigned
from slabcut.engine.model.time_units import TimeUnits, format_timestamp
from slabcut.engine.model.validity import Validity
from slabcut.engine.runtime.budget import DEFAULT_MEMORY_BYTES
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, Slices

_MAX_HISTORY_RECIPE_LENGTH = 1000
_TIME_PREFIX = "time_coverage_"
_LIMIT_NAMES = {
    "geospatial_lat_": ("min", "max"),
    "geospatial_lon_": ("min", "max"),
    "geospatial_vertical_": ("min", "max"),
    _TIME_PREFIX: ("start", "end"),
}
"""For the prefix of each kind of extent, the suffixes of its lower and upper limit."""


def measure_actual_range(
    expression: ArrayExpression, attributes: Attributes, context: ExecutionContext, memory_bytes: int
) -> Array | None:
    """Return the least and greatest valid physical value of `expression`, or None if it has no valid number.

    `attributes` are those that it has in the output. It is read in `context`, within `memory_bytes`.
    """
    if expression.dtype.kind not in "iuf":
        return None
    encoding = read_cf_encoding(attributes, expression.dtype, lambda: True)
    scaling, validity = (encoding and encoding.scaling) or None, (encoding and encoding.validity) or Validity()
    extrema: list[Array] = []

    def record_extrema(_block_index: int, _slices: Slices, block: Array) -> None:
        """Append the least and greatest valid value of `block`, if it has any, to `extrema`."""
        values = view_as_unsigned(block) if scaling and scaling.is_unsigned else block
        if (valid_values := values[~validity.find_invalid(values) & (values == values)]).size:
            extrema.append(np.array([valid_values.min(), valid_values.max()]))

    reader.read_blocks(expression, context, record_extrema, BlockConstraints(memory_bytes=memory_bytes))
    if not extrema:
        return None
    limits = np.array([np.min(extrema), np.max(extrema)])
    return np.sort(scaling.to_physical(limits, Validity())) if scaling else limits


class DescribedCoordinates(NamedTuple):
    """A coordinate variable of an output."""

    attributes: Attributes
    values: ArrayExpression
    bounds: ArrayExpression | None = None
    is_changed: bool = True
    is_reduced: bool = False
    """True if each value stands for several of the source's, so that only `bounds` show the period that they cover."""
    is_cropped: bool = False
    """True if neighboring values are neighbors in the source too."""


def compute_extent_updates(
    global_attributes: Attributes, coordinates: Iterable[DescribedCoordinates], *, is_space_cut: bool
) -> dict[str, Any]:
    """Return new values for the `geospatial_*` and `time_coverage_*` in `global_attributes`, or None for false ones.

    They are computed from those of `coordinates` that changed. With `is_space_cut`, a spatial extent that no coordinate
    gives, as on a projected grid, is false.
    """
    coordinates_by_prefix: dict[str, list[DescribedCoordinates]] = {}
    for item in coordinates:
        coordinates_by_prefix.setdefault(_get_extent_prefix(item.attributes), []).append(item)
    updates: dict[str, Any] = {}
    for prefix, suffixes in _LIMIT_NAMES.items():
        matching = coordinates_by_prefix.get(prefix, [])
        is_changed = any(item.is_changed for item in matching) if matching else is_space_cut and prefix != _TIME_PREFIX
        names = [name for name in global_attributes if name.startswith(prefix)]
        if not is_changed:
            continue
        if prefix in ("geospatial_lat_", "geospatial_lon_"):
            names += (name for name in global_attributes if name == "geospatial_bounds")
        limits = dict(zip(suffixes, _measure_limits(prefix, matching), strict=False)) if names else {}
        for name in names:
            if (suffix := name.removeprefix(prefix)) in limits:
                updates[name] = _match_type(limits[suffix], global_attributes[name])
            elif suffix not in ("units", "positive") and not (suffix == "resolution" and _keeps_spacing(matching)):
                updates[name] = None
    return updates


def _keeps_spacing(coordinates: list[DescribedCoordinates]) -> bool:
    """Return whether there are `coordinates`, and all were only cropped."""
    return bool(coordinates) and all(item.is_cropped for item in coordinates)


def _get_extent_prefix(attributes: Attributes) -> str:
    """Return the key of `_LIMIT_NAMES` for a coordinate with `attributes`, or "" if it has no extent attributes."""
    units = read_string(attributes, "units")
    if directions := get_compass_directions(units):
        return "geospatial_lat_" if directions == "NS" else "geospatial_lon_"
    if " since " in units:
        return _TIME_PREFIX * (read_string(attributes, "standard_name") in ("", "time"))
    is_vertical = "positive" in attributes or read_string(attributes, "axis").upper() == "Z"
    return "geospatial_vertical_" * is_vertical


def _measure_limits(prefix: str, coordinates: list[DescribedCoordinates]) -> list[Any]:
    """Return the lower and upper limit of `coordinates`, of the kind `prefix`, or an empty list if they are unknown."""
    limits = list(itertools.chain.from_iterable(_iter_limits(prefix, item) for item in coordinates))
    is_complete = coordinates and len(limits) == 2 * len(coordinates)
    has_one_unit = (
        prefix != "geospatial_vertical_" or len({read_string(item.attributes, "units") for item in coordinates}) == 1
    )
    return [min(limits), max(limits)] if is_complete and has_one_unit else []


def _iter_limits(prefix: str, coordinates: DescribedCoordinates) -> Iterator[Any]:
    """Yield the two limits of `coordinates` if they are known. Times, told by `prefix`, are ISO 8601 text."""
    is_time = prefix == _TIME_PREFIX
    values = coordinates.bounds if is_time and coordinates.bounds else coordinates.values
    if is_time and coordinates.is_reduced and not coordinates.bounds:
        return
    limits = measure_actual_range(values, coordinates.attributes, ExecutionContext("cpu"), DEFAULT_MEMORY_BYTES)
    if limits is not None and not is_time:
        yield from limits
    elif limits is not None and (calendar := Calendar.from_units(*TimeUnits.from_attributes(coordinates.attributes))):
        yield from (f"{text}Z" for limit in limits.tolist() if (text := format_timestamp(calendar, limit)))


def _match_type(limit: Any, old_value: Any) -> Any:
    """Return `limit` as text if `old_value` is text, and otherwise as a number of its float type, or float64."""
    old_dtype = np.asarray(old_value).dtype
    if isinstance(limit, str) or old_dtype.kind not in "iuf":
        return str(limit)
    return np.array([limit], old_dtype if old_dtype.kind == "f" else "f8")


def extend_history(history: Any, source_name: str, recipe_json: str) -> str:
    """Return the attribute `history`, which may be None, after a first line for `recipe_json` on `source_name`."""
    recipe_text = recipe_json if len(recipe_json) <= _MAX_HISTORY_RECIPE_LENGTH else "in slabcut_recipe"
    line = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}: slabcut export of {source_name} with the recipe {recipe_text}"
    old_lines = [] if getattr(history, "shape", ()) is None else extract_strings(history)
    return "\n".join([line, *filter(None, old_lines)])
