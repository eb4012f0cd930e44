"""HyperSpy's .hspy files: a signal `data` with one group `axis-N` for each axis."""

import re
from functools import partial

import h5py
import numpy as np

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata, create_uniform_axis
from slabcut.engine.formats.hdf5.conventions.coordinates import can_hold_coordinates, load_coordinates_in_unit
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.paths import find_dataset
from slabcut.engine.model.metadata import Axis, Coordinates, Spacing, get_layout_letter

_DATA_PATTERN = re.compile(r"/Experiments/[^/]+/data")
_UNSET_TEXTS = ("_None_", "<undefined>")


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the axes of `dataset` if it is a HyperSpy signal."""
    if not _DATA_PATTERN.fullmatch(dataset.path):
        return EMPTY_METADATA
    groups = [group for axis in range(dataset.rank) if (group := dataset.group.open_member(f"axis-{axis}"))]
    if len(groups) != dataset.rank:
        return EMPTY_METADATA
    # The image is the signal if that is 2-D, and otherwise the map of a spectrum image.
    navigation_axes = [axis for axis, group in enumerate(groups) if group.get("navigate")]
    signal_axes = [axis for axis in range(dataset.rank) if axis not in navigation_axes]
    image_axes = next((axes for axes in (signal_axes, navigation_axes) if len(axes) == 2), [])
    letters = dict(zip(image_axes, "YX", strict=False))
    return ConventionMetadata(
        tuple(_read_axis(group, dataset.shape[axis], letters.get(axis, "")) for axis, group in enumerate(groups))
    )


def find_main_paths(group: Node) -> list[str]:
    """Return the signals at or below `group`, if it is the root of a HyperSpy file or on the path to a signal."""
    if _DATA_PATTERN.fullmatch(path := group.get_member_path("data")):
        return [path] if group.has_link("axis-0") else []
    experiments = group.open_member("/Experiments") if group.path in ("/", "/Experiments") else None
    signals = experiments.open_members(h5py.h5g.GROUP) if experiments else []
    return [signal.get_member_path("data") for signal in signals if signal.has_link("axis-0")]


def _read_axis(group: Node, extent: int, letter: str) -> Axis:
    """Return the axis of length `extent` that `group` describes. `letter` is its letter as an image axis, or ""."""
    name, unit = ("" if text in _UNSET_TEXTS else text for text in map(group.get_string, ("name", "units")))
    if not letter and name.lower() in ("z", "t", "time"):
        letter = get_layout_letter(name)
    values = group.open_member("axis")
    if values and can_hold_coordinates(values.h5py_object) and values.shape == (extent,):
        open_values = partial(find_dataset, group.h5py_object, "axis")
        return Axis(name, letter, partial(load_coordinates_in_unit, open_values, name, extent, unit))
    if len(numbers := group.get_numbers("axis")) == extent:
        array = np.array(numbers)
        return Axis(name, letter, lambda: Coordinates(array.dtype, array.__getitem__, {"units": unit}))
    scale, offset = group.get_numbers("scale"), group.get_numbers("offset")
    # In a functional axis, these are parameters of its expression.
    if scale and offset and group.get_numbers("size") == [extent] and "expression" not in group:
        return create_uniform_axis(name, letter, Spacing(float(scale[0]), unit), float(offset[0]))
    return Axis(name, letter)
