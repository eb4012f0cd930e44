"""Draws the time stamp, color bars and scale bar of a rendered frame, in a strip below it that covers no data."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from slabcut.engine.errors import SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import ColorBar
from slabcut.engine.formatting import truncate_text
from slabcut.engine.indexing.index_list import get_step
from slabcut.engine.model.coordinates import CoordinateIndex, preload_coordinates
from slabcut.engine.model.image_axes import get_roles
from slabcut.engine.model.layout import UNKNOWN_LETTER
from slabcut.engine.model.metadata import Spacing
from slabcut.engine.model.ticks import compute_scale_bar, get_pixel_spacing
from slabcut.engine.operators.axes import get_result_coordinate_indexes
from slabcut.engine.types import Array, Shape

_MIN_FONT_SIZE = 11
_PIXELS_PER_FONT_SIZE = 40
_MAX_ENLARGED_EXTENT = 200
_MAX_LABEL_LENGTH = 40
_MEASURED_LABEL_COUNT = 200


def find_column_spacing(expression: ArrayExpression, column_axis: int, *, may_read: bool) -> Spacing | None:
    """Return the distance between the columns of `expression`, or None if that needs a read and not `may_read`.

    Raise `SlabcutError` unless the columns are evenly spaced in a unit that a scale bar can show.
    """
    coordinates = get_result_coordinate_indexes(expression)[column_axis]
    if may_read:
        preload_coordinates([coordinates])
    elif not coordinates.is_cached:
        return None
    step = get_step(expression.ranges[expression.axis_order[column_axis]])
    if step and (spacing := get_pixel_spacing(coordinates, step)):
        return spacing
    raise SlabcutError(
        "A scale bar needs evenly spaced columns with a unit, such as a voxel size. "
        + ("Dates, longitudes and latitudes have none." if coordinates.has_coordinates else "The source gives none.")
    )


class FrameStamper:
    """Formats the source position of each frame of an expression whose first `frame_rank` axes index the frames."""

    def __init__(self, expression: ArrayExpression, frame_rank: int) -> None:
        """Find the source axes that locate a frame, reading nothing. Raise `SlabcutError` if there is none."""
        metadata, image_axes = expression.source.metadata, expression.axis_order[frame_rank:]
        self._expression, self._frame_axes = expression, expression.axis_order[:frame_rank]
        self._letters = dict(enumerate(metadata.layout)) | dict(
            zip(expression.axis_order, expression.layout, strict=False)
        )
        self._roles = dict(enumerate(get_roles(metadata.shape, metadata.layout)))
        self._coordinates = {
            axis: coordinates
            for axis, coordinates in enumerate(metadata.create_coordinate_indexes())
            if axis not in image_axes and (coordinates.extent > 1 or coordinates.axis.coordinates)
        }
        if not self._coordinates:
            raise SlabcutError("A time stamp needs an axis besides those of the image, and the source has none.")

    def list_sample_stamps(self) -> list[str]:
        """Read the coordinates, and return the stamps of frames along the whole result, to measure their width."""
        preload_coordinates(list(self._coordinates.values()))
        grid_shape = self._expression.shape[: len(self._frame_axes)]
        count = min(_MEASURED_LABEL_COUNT, max(grid_shape, default=1))
        return [
            self.format_stamp([(extent - 1) * number // max(1, count - 1) for extent in grid_shape])
            for number in range(count)
        ]

    def format_stamp(self, frame_index: Sequence[int]) -> str:
        """Return text such as "2001-06-15" or "12.5 s, Z = 3" for the frame at `frame_index` of the result."""
        offsets = dict(zip(self._frame_axes, frame_index, strict=True))
        return ", ".join(
            self._format_position(axis, coordinates, int(self._expression.ranges[axis][offsets.get(axis, 0)]))
            for axis, coordinates in self._coordinates.items()
        )

    def _format_position(self, axis: int, coordinates: CoordinateIndex, index: int) -> str:
        """Return the label of the source `index` on `axis`: a time alone, and otherwise after the axis's name."""
        label = truncate_text(coordinates.format_cached_label(index), _MAX_LABEL_LENGTH)
        name = coordinates.name or self._letters.get(axis, "").strip(UNKNOWN_LETTER)
        if label and (not name or coordinates.calendar or (self._roles[axis] == "F" and coordinates.unit)):
            return label
        name = name or ("frame" if len(self._coordinates) == 1 else f"axis {axis}")
        return f"{truncate_text(name, _MAX_LABEL_LENGTH)} = {label or index}"


class Footer:
    """The strip below each frame. Its items fill rows from the left, and a narrow frame is widened to hold them."""

    def __init__(
        self, image_shape: Shape, stamper: FrameStamper | None, color_bars: Sequence[ColorBar], spacing: Spacing | None
    ) -> None:
        """Lay out the stamp of `stamper`, `color_bars` and a scale bar for `spacing` below images of `image_shape`."""
        self._stamper = stamper
        self._zoom = zoom = max(1, _MAX_ENLARGED_EXTENT // max(image_shape[:2]))  # or the text would dwarf the image
        image_shape = image_shape[0] * zoom, image_shape[1] * zoom
        spacing = spacing and spacing._replace(size=spacing.size / zoom)
        self._unit = unit = max(_MIN_FONT_SIZE, image_shape[1] // _PIXELS_PER_FONT_SIZE)
        self._font = ImageFont.load_default(unit)
        items = [self._draw_bar(bar.colors, 7 * unit, *_format_limits(bar)) for bar in color_bars]
        if spacing:
            length, label = compute_scale_bar(spacing, max(1, image_shape[1] / 4))
            items.append(self._draw_bar(np.full((1, 3), 255, np.uint8), max(1, round(length)), "", label, 4))
        if stamper:
            stamp_width = max(self._font.getlength(_to_drawable(stamp)) for stamp in stamper.list_sample_stamps())
            items.insert(0, Image.new("RGB", (round(stamp_width) + unit, 2 * unit)))
        margin = unit // 2
        width, corners, x, y = max(image_shape[1], *(item.width + 2 * margin for item in items)), [], margin, 0
        for item in items:
            x, y = (margin, y + item.height) if x + item.width + margin > width else (x, y)
            corners.append((x, y))
            x += item.width + 2 * unit
        self._background = Image.new("RGB", (width, y + 2 * unit))
        for item, corner in zip(items, corners, strict=True):
            self._background.paste(item, corner)
        self.frame_shape = image_shape[0] + self._background.height, width

    def _draw_bar(self, colors: Array, length: int, left_text: str, right_text: str, thinning: int = 1) -> Image.Image:
        """Return a bar of `length` pixels in `colors` between two texts. `thinning` divides its height."""
        unit, (left_text, right_text) = self._unit, map(_to_drawable, (left_text, right_text))
        left_width, right_width = (
            round(self._font.getlength(f"{text} ")) if text else 0 for text in (left_text, right_text)
        )
        item, height = Image.new("RGB", (left_width + length + right_width + 4, 2 * unit)), max(3, unit // thinning)
        bar = Image.fromarray(colors[None]).resize((length, height), Image.Resampling.NEAREST)
        item.paste(bar, (left_width + 1, unit - height // 2))
        draw = ImageDraw.Draw(item)
        if len(colors) > 1:  # the outline shows where a bar that starts in black begins
            draw.rectangle(
                (left_width, unit - height // 2 - 1, left_width + length + 1, unit - height // 2 + height),
                outline="gray",
            )
        draw.text((0, unit), left_text, "white", self._font, "lm")
        draw.text((item.width, unit), right_text, "white", self._font, "rm")
        return item

    def attach_to(self, pixels: Array, frame_index: Sequence[int]) -> Array:
        """Return the gray, RGB or RGBA uint8 `pixels` of the frame at `frame_index` with the footer, as RGB or RGBA."""
        strip = self._background.copy()
        if self._stamper:
            stamp = _to_drawable(self._stamper.format_stamp(frame_index))
            ImageDraw.Draw(strip).text((self._unit // 2, self._unit), stamp, "white", self._font, "lm")
        if self._zoom > 1:
            pixels = pixels.repeat(self._zoom, 0).repeat(self._zoom, 1)
        height, width, channel_count = np.atleast_3d(pixels).shape
        frame = np.zeros((*self.frame_shape, max(3, channel_count)), np.uint8)
        frame[height:] = np.asarray(strip.convert("RGBA" if channel_count == 4 else "RGB"))
        frame[:height, :width] = np.atleast_3d(pixels)
        return frame


def _format_limits(bar: ColorBar) -> tuple[str, str]:
    """Return the texts before and after `bar`: its name and its lower level, and its upper level and its unit."""
    low, high = bar.levels
    digit_count = next((count for count in range(5, 17) if f"{low:.{count}g}" != f"{high:.{count}g}"), 17)
    name, unit = (truncate_text(text, _MAX_LABEL_LENGTH) for text in (bar.name, bar.unit))
    return f"{name}  {low:.{digit_count}g}".strip(), f"{high:.{digit_count}g} {unit}".strip()


def _to_drawable(text: str) -> str:
    """Return `text` in the characters of Pillow's built-in font, which are ASCII and the degree sign."""
    letters = (
        unicodedata.normalize("NFKD", text).replace("\N{GREEK SMALL LETTER MU}", "u").replace("\N{MINUS SIGN}", "-")
    )
    return "".join(c if c.isascii() or c == "°" else "?" for c in letters if not unicodedata.combining(c))
