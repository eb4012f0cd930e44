"""Parses and edits the grids in HDF-EOS5's structural metadata, which is text in the Object Description Language."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

FIELD_PATTERN = re.compile(r"/HDFEOS/GRIDS/(?P<grid>[^/]+)/Data Fields/(?P<field>[^/]+)")
AXIS_NAMES = ("XDim", "YDim")
_CORNER_KEYS = ("UpperLeftPointMtrs", "LowerRightMtrs")
_Part = TypeVar("_Part")


class GridAxis(NamedTuple):
    """The coordinates of the columns or the rows of a grid: `origin + spacing * index`, in `unit`."""

    extent: int
    origin: float
    spacing: float
    unit: str = ""


class Grid(NamedTuple):
    """The part of the structural metadata that describes one grid."""

    text: str

    def list_dimensions(self, field_name: str) -> list[str]:
        """Return the dimension names of the data field `field_name`, or an empty list if the grid lacks it."""
        description = self.text.partition(f'DataFieldName="{field_name}"')[2]
        return re.findall(r'"([^"]*)"', _find_value(description, "DimList"))

    @property
    def is_geographic(self) -> bool:
        """True if the grid is in longitude and latitude, and not in the meters of a map projection."""
        return _find_value(self.text, "Projection") == "HE5_GCTP_GEO"

    @property
    def _pixel_offset(self) -> float:
        """The position of a coordinate within its pixel, as a fraction of the pixel."""
        return 0.0 if _find_value(self.text, "PixelRegistration") == "HE5_HDFE_CORNER" else 0.5

    def compute_axis(self, name: str) -> GridAxis | None:
        """Return the coordinates of the dimension `name`, or None unless it is in `AXIS_NAMES` and they are certain.

        Raise ValueError if a number is malformed.
        """
        # Readers disagree on the row order for other origins, and these projections give their corners as angles.
        has_usual_origin = _find_value(self.text, "GridOrigin") in ("", "HE5_HDFE_GD_UL")
        has_projected_corners = _find_value(self.text, "Projection") not in ("HE5_GCTP_BCEA", "HE5_GCTP_CEA")
        corners = [_find_value(self.text, key).strip("()").split(",") for key in _CORNER_KEYS]
        if not (name in AXIS_NAMES and has_usual_origin and has_projected_corners and min(map(len, corners)) == 2):
            return None
        index, extent = AXIS_NAMES.index(name), int(_find_value(self.text, name))
        start, stop = (float(corner[index]) for corner in corners)
        if self.is_geographic:
            start, stop = _unpack_degrees(start), _unpack_degrees(stop)
        spacing = (stop - start) / max(extent, 1)
        unit = ("degrees_east", "degrees_north")[index] if self.is_geographic else "m"
        return GridAxis(extent, start + self._pixel_offset * spacing, spacing, unit)

    def with_extent(self, name: str, extent: int) -> "Grid":
        """Return the grid with `extent` as the size of the dimension `name`."""
        pattern = rf'(\b{re.escape(name)}=|DimensionName="{re.escape(name)}"\s+Size=)[0-9]+'
        return Grid(re.sub(pattern, rf"\g<1>{extent}", self.text))

    def with_axis(self, name: str, axis: GridAxis) -> "Grid":
        """Return the grid with the extent and the corners of `axis` for the dimension `name`, one of `AXIS_NAMES`."""
        text, start = self.with_extent(name, axis.extent).text, axis.origin - self._pixel_offset * axis.spacing
        for key, edge in zip(_CORNER_KEYS, (start, start + axis.extent * axis.spacing), strict=True):
            old_value = _find_value(text, key)
            corner = old_value.strip("()").split(",")
            corner[AXIS_NAMES.index(name)] = f"{_pack_degrees(edge) if self.is_geographic else edge:f}"
            text = text.replace(f"{key}={old_value}", f"{key}=({','.join(corner)})")
        return Grid(text)


def list_structure_parts(find_part: Callable[[str], _Part | None]) -> list[_Part]:
    """Return `find_part(path)` for StructMetadata.0 and its continuations .1, .2 and so on, until that is None."""
    parts: list[_Part] = []
    while (part := find_part(f"/HDFEOS INFORMATION/StructMetadata.{len(parts)}")) is not None:
        parts.append(part)
    return parts


def parse_grids(structure: str) -> dict[str, Grid]:
    """Return the grids in the structural metadata `structure` by name. Of several with one name, the first is kept."""
    sections = reversed(re.split(r"GROUP=GRID_[0-9]+", structure))
    return {name[1:-1]: Grid(text) for text in sections if (name := _find_value(text, "GridName"))}


def _find_value(text: str, key: str) -> str:
    """Return the text after the first `key=` that starts a line of `text`, or ""."""
    match = re.search(rf"^[ \t]*{key}=(.*)", text, re.MULTILINE)
    return match[1].strip() if match else ""


def _unpack_degrees(packed: float) -> float:
    """Convert an angle from the packed form DDDMMMSSS.SS to degrees."""
    degrees, remainder = divmod(abs(packed), 1e6)
    minutes, seconds = divmod(remainder, 1e3)
    return math.copysign(degrees + minutes / 60 + seconds / 3600, packed)


def _pack_degrees(angle: float) -> float:
    """Convert `angle` from degrees to the packed form DDDMMMSSS.SS."""
    degrees, remainder = divmod(round(abs(angle) * 3600, 6), 3600)
    minutes, seconds = divmod(remainder, 60)
    return math.copysign(degrees * 1e6 + minutes * 1e3 + seconds, angle)
