"""Format-neutral metadata of an array beyond its shape and dtype: axes, coordinates and value scaling."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from slabcut.engine.formatting import escape_text
from slabcut.engine.model.layout import AXIS_DESCRIPTIONS, UNKNOWN_LETTER, Layout
from slabcut.engine.model.units import parse_length_unit
from slabcut.engine.model.validity import Validity
from slabcut.engine.types import Array, DType, Selection, Shape

Attributes: TypeAlias = Mapping[str, Any]

SCALING_ATTRIBUTES = ("scale_factor", "add_offset", "scaling_factor", "offset", "conversion", "_Unsigned")
NO_DATA_ATTRIBUTES = ("_FillValue", "missing_value")
VALID_RANGE_ATTRIBUTES = ("valid_min", "valid_max", "valid_range")
ENCODING_ATTRIBUTES = (*SCALING_ATTRIBUTES, *NO_DATA_ATTRIBUTES, *VALID_RANGE_ATTRIBUTES)
"""The attributes that describe stored values, and so are false for physical ones."""

_MAX_INFERRED_CHANNELS = 4
_LETTER_BY_NAME = {
    **{letter.lower(): letter for letter in AXIS_DESCRIPTIONS},
    **dict.fromkeys(("sample", "samples", "batch"), "N"),
    **dict.fromkeys(("frame", "frames"), "F"),
    **dict.fromkeys(("height", "row", "rows"), "H"),
    **dict.fromkeys(("width", "column", "columns", "col", "cols"), "W"),
    **dict.fromkeys(("channel", "channels", "color", "colour", "rgb"), "C"),
    **dict.fromkeys(("lat", "latitude"), "Y"),
    **dict.fromkeys(("lon", "longitude"), "X"),
    "time": "T",
    "depth": "D",
}


@dataclass(frozen=True)
class Coefficients:
    """Factors or offsets that vary within a dataset, such as per pixel, per frame or per channel."""

    shape: Shape
    """Has the dataset's rank, with 1 for each axis along which the coefficients are constant."""
    read: Callable[[Selection], Array] = field(repr=False, compare=False)
    """Return the coefficients for a selection of the dataset, in a shape that broadcasts to it."""


@dataclass(frozen=True)
class Scaling:
    """The conversion `physical = (stored + pre_offset) * factor + offset`.

    NeXus adds its offset before the multiplication; CF and NWB add theirs after it.
    """

    factor: float | Coefficients = 1.0
    offset: float = 0.0
    pre_offset: float | Coefficients = 0.0
    is_unsigned: bool = False
    """True if the stored signed integers represent unsigned ones, because the file format has no unsigned types."""
    is_single_precision: bool = False
    """True if the file specifies float32 physical values."""

    @property
    def is_uniform(self) -> bool:
        """True if one factor and one offset apply to all elements, so that attributes can describe them."""
        return not (isinstance(self.factor, Coefficients) or isinstance(self.pre_offset, Coefficients))

    @property
    def is_identity(self) -> bool:
        """True if the factor is 1 and both offsets are 0."""
        return (self.factor, self.offset, self.pre_offset) == (1, 0, 0)

    def is_equivalent(self, other: "Scaling") -> bool:
        """Return True if both are uniform and give the same physical values, to float32 precision."""
        if not (self.is_uniform and other.is_uniform):
            return False
        first, second = (scaling.to_physical(np.array([0.0, 1e6]), Validity()) for scaling in (self, other))
        return bool(np.allclose(first, second, rtol=1e-6, atol=0))

    def matches_shape(self, shape: Shape) -> bool:
        """Return True if all per-element coefficients broadcast to `shape`."""
        shapes = [term.shape for term in (self.factor, self.pre_offset) if isinstance(term, Coefficients)]
        return all(
            len(term_shape) == len(shape)
            and all(extent in (1, expected) for extent, expected in zip(term_shape, shape, strict=True))
            for term_shape in shapes
        )

    def get_physical_dtype(self, stored_dtype: DType) -> DType:
        """Return the native-endian float dtype of the physical values for data of `stored_dtype`."""
        return np.promote_types(stored_dtype, "f4" if self.is_single_precision else "f8").newbyteorder("=")

    def to_physical(self, stored: Array, validity: Validity, selection: Selection = ()) -> Array:
        """Return the physical values of `stored`, with NaN where `validity` rejects a value.

        `selection` gives the indices of `stored` in the dataset, and is required unless the scaling is uniform.
        """
        raw_values = view_as_unsigned(stored) if self.is_unsigned else stored
        with np.errstate(all="ignore"):
            values = np.array(raw_values, self.get_physical_dtype(stored.dtype))
            for operation, term in ((np.add, self.pre_offset), (np.multiply, self.factor), (np.add, self.offset)):
                if term != operation.identity:
                    operation(values, term.read(selection) if isinstance(term, Coefficients) else term, out=values)
        if validity.has_rules:
            values[validity.find_invalid(raw_values)] = np.nan
        return values


def view_as_unsigned(values: Array) -> Array:
    """Reinterpret signed integers as unsigned ones of the same size. Other types are returned unchanged."""
    return values.view(values.dtype.str.replace("i", "u")) if values.dtype.kind == "i" else values


@dataclass(frozen=True)
class Coordinates:
    """A reader of the coordinate value at each index of an axis."""

    dtype: DType
    read: Callable[[slice], Array]
    """Return the values for an ascending slice within the axis. Text values are `str` objects."""
    attributes: Attributes = field(default_factory=dict)


def create_text_coordinates(labels: list[str]) -> Coordinates:
    """Return in-memory coordinates whose values are the escaped `labels`."""
    return Coordinates(np.dtype(object), np.array(list(map(escape_text, labels)), object).__getitem__)


class Spacing(NamedTuple):
    """The distance between consecutive elements of an axis."""

    size: float
    unit: str = ""


@dataclass(frozen=True)
class Axis:
    """The name, layout letter and coordinates of one axis. Empty fields are unknown."""

    name: str = ""
    """The name in the file, such as "time" or "lat"."""
    letter: str = ""
    coordinates: Callable[[], Coordinates] | None = None
    """A function that opens the coordinates. Calling it reads the file."""
    aliases: tuple[str, ...] = ()
    """Other names that a selection may use, such as "lat" for any axis in degrees north."""
    spacing: Spacing | None = None
    """The pixel size of an axis that has no stored coordinates."""
    colors: tuple[str, ...] = ()
    """For a channel axis, the display color of each index as "#rrggbb", or "" where the file gives none."""
    coordinate_cache: dict[int, Coordinates] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The coordinates, by the axis's extent, once a `CoordinateIndex` has read them into memory."""
    order_cache: dict[object, object] = field(default_factory=dict, init=False, repr=False, compare=False)
    """What searches by value have learned about the order of the coordinates, by the indices that they covered."""

    def merge_missing_fields(self, other: "Axis") -> "Axis":
        """Return a copy whose empty fields are filled from `other`."""
        return Axis(
            self.name or other.name,
            self.letter or other.letter,
            self.coordinates or other.coordinates,
            self.aliases or other.aliases,
            self.spacing or other.spacing,
            self.colors or other.colors,
        )


def to_micrometers(size: float, unit: str) -> float | None:
    """Convert `size` from `unit` to micrometers. Return None unless `unit` is a length."""
    length_unit = parse_length_unit(unit)
    return float(f"{size * length_unit.si_factor * 1e6:.12g}") if length_unit else None


def get_compass_directions(unit: str) -> str:
    """Return "NS" if `unit` is a unit of latitude, "EW" if it is one of longitude, and otherwise ""."""
    match = re.fullmatch(r"degrees?[_ ]?(?:(n|north)|e|east)", unit.lower())
    return "" if not match else "NS" if match[1] else "EW"


def get_layout_letter(name: str) -> str:
    """Return the layout letter for the axis `name`, such as "T" for "time", or "" if it is not recognized."""
    name = name.strip()
    return _LETTER_BY_NAME.get(name.lower(), name if len(name) == 1 and name != UNKNOWN_LETTER else "")


def find_spatial_axes(letters: str, shape: Shape) -> list[int]:
    """Return the ascending indices of the spatial axes, at most three, to which a voxel size applies.

    Axes that the layout `letters` labels as spatial take precedence, and the last unlabeled axes of `shape` follow. A
    short trailing axis is taken to hold color channels if there are three other candidates. So is a short axis after a
    longer one in the middle of five, as in TZCYX.
    """
    roles = Layout(letters or UNKNOWN_LETTER * len(shape)).roles
    labeled_axes = [axis for axis, role in enumerate(roles) if role in "DHW"]
    unlabeled_axes = [axis for axis, role in enumerate(roles) if role == UNKNOWN_LETTER]
    if (
        len(labeled_axes) + len(unlabeled_axes) > 3
        and unlabeled_axes
        and unlabeled_axes[-1] == len(shape) - 1
        and shape[-1] <= _MAX_INFERRED_CHANNELS
    ):
        unlabeled_axes.pop()
    elif len(unlabeled_axes) == len(shape) == 5 and shape[2] <= _MAX_INFERRED_CHANNELS < shape[1]:
        unlabeled_axes.remove(2)
    return sorted([*labeled_axes, *reversed(unlabeled_axes)][:3])
