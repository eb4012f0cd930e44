"""Conversion of array values to colored images."""

import math
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from PySide6.QtGui import QImage

from slabcut.engine.preview.downsampling import NEAREST
from slabcut.engine.preview.values import ValueTransform
from slabcut.engine.types import Array

GRAYSCALE_COLORMAPS = ("grey", "inverted")
COLORMAPS = (*GRAYSCALE_COLORMAPS, "viridis", "inferno", "magma", "cividis", "turbo")
RGB_TINTS = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))
CHANNEL_COLORS = ("#00ff00", "#ff00ff", "#0099ff", "#ffcc00", "#ff0000", "#00ffff", "#ff6600", "#b3b3b3")
_INVALID_COLOR = 0xFF3B4A63


@dataclass(frozen=True)
class DisplayStyle:
    """The settings that map values to colors."""

    levels: tuple[tuple[float, float], ...] = ((0.0, 1.0),)
    """The `(low, high)` display levels: one pair, or one pair per tint."""
    transform: ValueTransform = field(default_factory=ValueTransform)
    log_scale: bool = False
    colormap: str = "grey"
    tints: tuple[tuple[float, float, float], ...] = ()
    """The RGB color of each channel in an overlay. If empty, the channels are red, green, blue and alpha."""
    upwards: bool = False
    """Whether row 0 is at the bottom."""
    downsampling: str = NEAREST
    """How the pixels that share a screen pixel are combined: "max", "mean" or "nearest"."""


@cache
def get_color_table(name: str) -> list[int]:
    """Return 256 ARGB integers: 255 colors of the colormap `name`, then the color of invalid values."""
    if name in GRAYSCALE_COLORMAPS:
        colors = np.linspace(0, 255, 255).round()[:: 1 if name == "grey" else -1, None].repeat(3, 1)
    else:
        import pyqtgraph

        colors = pyqtgraph.colormap.get(name).getLookupTable(nPts=255, alpha=False)
    return [*(0xFF000000 + colors.astype(np.int64) @ (65536, 256, 1)).tolist(), _INVALID_COLOR]


def normalize_values(values: Array, low: float, high: float, log_scale: bool) -> Array:
    """Map `values` from the range `low` to `high` onto 0 to 1, logarithmically if `log_scale`.

    Results are clipped, and NaN becomes 0.
    """
    span = high - low
    use_float32 = values.itemsize <= 2 or (values.itemsize == 4 and 1e-30 < span < 1e30 and abs(low) < 1e4 * span)
    with np.errstate(all="ignore"):
        result: Array = values.astype(np.float32 if use_float32 else np.float64)
        result -= low
        result *= 1 / span
        np.fmin(np.fmax(result, 0, out=result), 1, out=result)
        if log_scale:
            # If `low` is positive this is an exact log scale. Otherwise the scale starts just above `low`.
            ratio = min(1e30, span / low if low > 0 else span if values.dtype.kind != "f" else 1e4)
            result *= ratio
            np.log1p(result, out=result)
            result *= 1 / math.log1p(ratio)
    return result


def render_image(values: Array, style: DisplayStyle, mask: Array | None = None) -> QImage:
    """Render `values`, of shape (rows, columns) or (rows, columns, channels), to an image using `style`.

    `mask` has the shape of `values`. In a single channel its pixels look like invalid values, and otherwise black.
    """
    rows = slice(None, None, -1 if style.upwards else 1)
    real = style.transform.to_real(values[rows])
    height, width = real.shape[:2]
    if real.ndim == 2:
        pixels = _quantize_to_uint8(normalize_values(real, *style.levels[0], style.log_scale), 254)
        for invalid in (style.transform.compute_invalid_mask(real), None if mask is None else mask[rows]):
            if invalid is not None:
                pixels[invalid] = 255
        image = QImage(pixels.data, width, height, width, QImage.Format.Format_Indexed8)
        image.setColorTable(get_color_table(style.colormap))
        return image.convertToFormat(QImage.Format.Format_RGB32)
    if real.dtype == np.uint8 and style.levels == ((0, 255),) and not (style.tints or style.log_scale):
        pixels = real.copy(order="C")  # a photograph
    elif style.tints:
        layers = [
            normalize_values(real[..., index], *levels, style.log_scale) for index, levels in enumerate(style.levels)
        ]
        blended = np.minimum(np.stack(layers, -1, dtype=np.float32) @ np.array(style.tints, np.float32), 1)
        pixels = _quantize_to_uint8(blended, 255)
    else:
        pixels = _quantize_to_uint8(normalize_values(real, *style.levels[0], style.log_scale), 255)
    channel_count = pixels.shape[2]
    if mask is not None:
        pixels[mask[rows].any(axis=2)] = 0
    if channel_count == 4 and real.dtype == np.uint8:
        pixels[..., 3] = real[..., 3]  # the levels do not apply to alpha
    image_format = QImage.Format.Format_RGBA8888 if channel_count == 4 else QImage.Format.Format_RGB888
    image = QImage(pixels.data, width, height, width * channel_count, image_format)
    return image.convertToFormat(QImage.Format.Format_ARGB32)


def _quantize_to_uint8(normalized: Array, max_value: int) -> Array:
    """Scale `normalized` (0 to 1) in place to 0 to `max_value`, and return it rounded to C-contiguous uint8."""
    normalized *= max_value
    normalized += 0.5
    return normalized.astype(np.uint8, order="C")
