"""The axistags of ilastik and vigra."""

import contextlib
import json
import math

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.model.attributes import METADATA_ERRORS
from slabcut.engine.model.metadata import Axis, Spacing

_MAX_AXISTAGS_LENGTH = 100_000


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the axis letters and spacings in the JSON attributes `axistags` and `axis_units` of `dataset`."""
    text = dataset.get_string("axistags")
    if not 0 < len(text) <= _MAX_AXISTAGS_LENGTH:
        return EMPTY_METADATA
    units = {}
    with contextlib.suppress(*METADATA_ERRORS):  # the letters do not depend on the units
        units = dict(json.loads(dataset.get_string("axis_units")[:_MAX_AXISTAGS_LENGTH]))
    axes = tuple(_parse_axis_tag(dict(tag), units) for tag in json.loads(text)["axes"])
    if all(axis.spacing in (None, Spacing(1)) for axis in axes):  # writers store 1 for an unknown resolution
        axes = tuple(Axis(letter=axis.letter) for axis in axes)
    return ConventionMetadata(axes)


def _parse_axis_tag(tag: dict[str, object], units: dict[str, object]) -> Axis:
    """Return the axis for one `tag` of the "axes" list, given the `units` by key. Invalid entries are ignored."""
    key, resolution, unit = str(tag["key"]).upper(), tag.get("resolution"), units.get(str(tag["key"]))
    spacing = None
    if isinstance(resolution, int | float) and 0 < resolution < math.inf:
        spacing = Spacing(resolution, unit.strip() if isinstance(unit, str) else "")
    return Axis(letter=key if key in ("T", "Z", "Y", "X", "C") else "", spacing=spacing)
