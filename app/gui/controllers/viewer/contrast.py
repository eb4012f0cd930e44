"""Controls the levels, the colormap and the value transform of the displayed images."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QObject, Signal
from PySide6.QtGui import QColor

from slabcut.app.gui.controllers.viewer.plot_library import PlotLibraryLoader
from slabcut.app.gui.models.contrast_state import ContrastState
from slabcut.app.gui.models.display_settings import OVERLAY, RGB, SINGLE
from slabcut.engine.errors import UsageError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.text_input import parse_numbers
from slabcut.engine.preview.downsampling import MAX, MEAN, NEAREST, choose_method, is_noise, widen_levels_for_max
from slabcut.engine.preview.label_planes import LabelLayer
from slabcut.engine.preview.values import (
    STORED_LEVEL,
    Tile,
    ValueTransform,
    compute_auto_levels,
    has_negative_gaps,
    sample_valid_values,
)
from slabcut.engine.sources.base import Mask
from slabcut.engine.types import Array
from slabcut.widgets.controls import TextField
from slabcut.widgets.viewer.display_panel import DisplayPanel
from slabcut.widgets.viewer.rendering import CHANNEL_COLORS, GRAYSCALE_COLORMAPS, RGB_TINTS, DisplayStyle

_RGB_LEVELS_KEY = -1


class ColorSpec(NamedTuple):
    """How an image is mapped to the screen: its channel mode, channels, fixed levels and row direction."""

    mode: str = SINGLE
    channels: tuple[int, ...] = (0,)
    """The source indices of the channels in the image."""
    fixed_levels: tuple[float, float] | None = None
    upwards: bool = False
    file_colors: tuple[str, ...] = ()
    """The `Axis.colors` of the source's channel axis."""
    mask: Mask | None = None
    """The elements of the image's source that are displayed as invalid, whatever their values."""
    is_too_large_to_scan: bool = False
    labels: LabelLayer | None = None
    """The labels that are drawn over the image."""


class ContrastController(QObject):
    """Keeps the levels and the color of each channel in `state`.

    The levels come from the first source image that shows more than noise, and then stay fixed.
    """

    changed = Signal()
    levels_fitted = Signal()
    """Emitted when the source image has supplied levels that the other panes must adopt."""
    levels_discarded = Signal()
    downsampling_changed = Signal()

    def __init__(self, panel: DisplayPanel, plot_library: PlotLibraryLoader) -> None:
        """Connect to the level and colormap controls of `panel`. `plot_library` loads pyqtgraph's colormaps."""
        super().__init__()
        self._panel, self._plot_library = panel, plot_library
        self.state = ContrastState()
        self._active_key = 0
        self._active_reduction_key: object = None
        self._active_levels = (0.0, 1.0)
        plot_library.loaded.connect(lambda: self.set_colormap(panel.colormap.value))
        panel.downsampling.value_selected.connect(self._set_downsampling)
        panel.log_checkbox.toggled.connect(self._set_log_scale)
        panel.colormap.value_selected.connect(self.set_colormap)
        panel.complex_part.value_selected.connect(self._set_complex_part)
        panel.auto_button.clicked.connect(lambda: self.fit_panel_levels())
        panel.histogram.levels_dragged.connect(self._set_levels)
        panel.low_field.committed.connect(lambda text: self._on_level_committed(panel.low_field, text))
        panel.high_field.committed.connect(lambda text: self._on_level_committed(panel.high_field, text))

    def set_state(self, state: ContrastState | None) -> None:
        """Switch to the `state` of another dataset. None starts a new one, with the current colormap and scale."""
        old_state, panel = self.state, self._panel
        self.state = state or ContrastState(old_state.colormap, old_state.log_scale, old_state.complex_part)
        if self.state.colormap != old_state.colormap:
            panel.colormap.show_value(self.state.colormap)
        panel.complex_part.show_value(self.state.complex_part)
        panel.log_checkbox.setChecked(self.state.log_scale)

    def set_colormap(self, name: str) -> None:
        """Select the colormap `name`.

        One that needs pyqtgraph takes effect once that is loaded. Emit `changed` when it takes effect.
        """
        self._panel.colormap.show_value(name)
        if name in GRAYSCALE_COLORMAPS or self._plot_library.request_load():
            self.state.colormap = name
            self.changed.emit()

    def _set_log_scale(self, enabled: bool) -> None:
        """Turn the logarithmic color scale on or off, and emit `changed`."""
        self.state.log_scale = enabled
        self.changed.emit()

    def _set_complex_part(self, part: str) -> None:
        """Display `part` of complex values, such as "magnitude" or "phase", and fit the levels again."""
        self.state.complex_part = part
        self.fit_levels()

    def _set_downsampling(self, method: str) -> None:
        """Downsample the images of this dataset by `method`. Emit `changed` and `downsampling_changed`."""
        self.state.downsampling = method
        self.changed.emit()
        self.downsampling_changed.emit()

    def get_downsampling(self, color_spec: ColorSpec) -> str:
        """Return the downsampling method for an image with `color_spec`: the user's, or one that suits the data."""
        default = MEAN if color_spec.mode == RGB else self.state.automatic_downsampling or MAX
        return self.state.downsampling or (NEAREST if color_spec.is_too_large_to_scan else default)

    @property
    def allows_stored_levels(self) -> bool:
        """Whether overviews may come from a source's own pyramid: unless the user asks for maxima or exact samples."""
        return self.state.downsampling not in (MAX, NEAREST)

    def get_channel_color(self, channel: int, file_colors: tuple[str, ...]) -> str:
        """Return the "#rrggbb" color of `channel` in an overlay: the user's, that in `file_colors`, or a default."""
        file_color = file_colors[channel] if 0 <= channel < len(file_colors) else ""
        return self.state.channel_colors.get(channel) or file_color or CHANNEL_COLORS[channel % len(CHANNEL_COLORS)]

    def set_channel_color(self, channel: int, color: str) -> None:
        """Give `channel` the "#rrggbb" `color` in an overlay, and emit `changed`."""
        self.state.channel_colors[channel] = color
        self.changed.emit()

    def set_channel_visible(self, channel: int, visible: bool) -> None:
        """Include `channel` in the overlay if `visible`, and otherwise leave it out. Emit `changed`."""
        (self.state.hidden_channels.discard if visible else self.state.hidden_channels.add)(channel)
        self.changed.emit()

    def get_value_transform(self, expression: ArrayExpression) -> ValueTransform:
        """Return the transform from the stored values of `expression` to the real values that are displayed."""
        return replace(
            ValueTransform.from_expression(expression),
            complex_part=self.state.complex_part,
            masks_negative_gaps=bool(self.state.has_gaps),
        )

    def detect_gaps(self, image: Array) -> bool:
        """Check `image` for detector gaps (rows or columns of -1), and record the result for the dataset.

        Return True only from the call that finds them. Once an image has settled the question, return False.
        """
        if self.state.has_gaps is not None:
            return False
        self.state.has_gaps = has_negative_gaps(image)
        return bool(self.state.has_gaps)

    def fit_levels(self) -> None:
        """Discard the levels and emit `changed`, so that they are computed again from the displayed image."""
        self.state.levels, self.state.manual_keys, self.state.noise_keys = {}, set(), set()
        self.state.result_levels = {}
        self.levels_discarded.emit()
        self.changed.emit()

    def fit_panel_levels(self) -> None:
        """Discard the result's levels if the panel edits those, and otherwise all levels. Emit `changed`."""
        if self._active_reduction_key is None:
            self.fit_levels()
            return
        self.state.result_levels.pop(self._active_reduction_key, None)
        self.levels_discarded.emit()
        self.changed.emit()

    def apply_result_levels(
        self, color_spec: ColorSpec, reduction_key: object, levels: tuple[tuple[float, float], ...]
    ) -> tuple[tuple[float, float], ...]:
        """Return the `levels` of each channel in `color_spec`, or those that the user set for `reduction_key`."""
        manual_levels = self.state.result_levels.get(reduction_key, {})
        return tuple(map(manual_levels.get, _get_level_keys(color_spec), levels))

    def measure_image(self, color_spec: ColorSpec, tile: Tile, transform: ValueTransform) -> None:
        """Store the levels that are missing or come from noise, from the complete source image in `tile`.

        The first levels also settle the downsampling method. Emit `levels_fitted` if any were stored.
        """
        state, is_fitted = self.state, False
        for key, index in {key: index for index, key in enumerate(_get_level_keys(color_spec))}.items():
            if key in state.levels and (
                key not in state.noise_keys or is_noise(_get_layer(tile.readable_values, color_spec, index), transform)
            ):
                continue
            layer = _get_layer(tile.fill_masked_values(), color_spec, index)
            if (levels := _compute_levels(key, layer, transform)) is None:
                continue
            has_only_noise = key != _RGB_LEVELS_KEY and is_noise(layer, transform)
            # Changing the method of an overview would read its whole plane again.
            is_cheap = tile.downsampling in ("", STORED_LEVEL)
            is_method_open = is_cheap and (not state.automatic_downsampling or key in state.noise_keys)
            if key != _RGB_LEVELS_KEY and is_method_open:
                method = choose_method(layer, transform, levels)
                # A stored level has lost the maxima, so "max" would misdescribe the picture.
                state.automatic_downsampling = MEAN if tile.downsampling and method == MAX else method
            if self.get_downsampling(color_spec) == MAX and key != _RGB_LEVELS_KEY:
                levels = widen_levels_for_max(layer, transform, levels)
            state.levels[key], is_fitted = levels, True
            (state.noise_keys.add if has_only_noise else state.noise_keys.discard)(key)
        if is_fitted:
            self.levels_fitted.emit()

    def compute_levels(
        self, color_spec: ColorSpec, tile: Tile, transform: ValueTransform
    ) -> tuple[tuple[float, float], ...]:
        """Return automatic levels for each channel of `color_spec` in `tile` under `transform`. None is stored."""
        values, levels = tile.fill_masked_values(), []
        for index, key in enumerate(_get_level_keys(color_spec)):
            layer = _get_layer(values, color_spec, index)
            levels.append(_compute_temporary_levels(key, layer, transform))
            if self.get_downsampling(color_spec) == MAX and key != _RGB_LEVELS_KEY:
                levels[-1] = widen_levels_for_max(layer, transform, levels[-1])
        return tuple(levels)

    def compute_style(self, color_spec: ColorSpec, tile: Tile, transform: ValueTransform) -> DisplayStyle:
        """Return the style for the image in `tile`, with levels in the units of `transform`."""
        state, keys = self.state, _get_level_keys(color_spec)
        style = DisplayStyle(
            transform=ValueTransform() if color_spec.fixed_levels else transform,
            log_scale=state.log_scale and not color_spec.fixed_levels,
            colormap=state.colormap,
            upwards=color_spec.upwards,
            downsampling=self.get_downsampling(color_spec),
        )
        levels = tuple(
            color_spec.fixed_levels
            or state.levels.get(key)
            or _compute_temporary_levels(key, _get_layer(tile.fill_masked_values(), color_spec, index), transform)
            for index, key in enumerate(keys)
        )
        if tile.values.ndim == 2 or (color_spec.mode == RGB and len(keys) in (3, 4)):
            return replace(style, levels=levels[:1])
        return replace(style, levels=levels, tints=tuple(self._get_tint(color_spec, c) for c in color_spec.channels))

    def _get_tint(self, color_spec: ColorSpec, channel: int) -> tuple[float, float, float]:
        """Return the red, green and blue that `channel` adds to an image with `color_spec`, which are 0 if hidden."""
        if color_spec.mode == RGB:
            return RGB_TINTS[channel % len(RGB_TINTS)]
        is_hidden = channel in self.state.hidden_channels
        color = QColor("black" if is_hidden else self.get_channel_color(channel, color_spec.file_colors))
        return color.redF(), color.greenF(), color.blueF()

    def update_panel(
        self, color_spec: ColorSpec, values: Array, style: DisplayStyle, channel: int, reduction_key: object = None
    ) -> None:
        """Show the histogram of the image `values` and its levels in `style`. In an overlay, show those of `channel`.

        `reduction_key` is None for the source image, and otherwise the result's key in `ContrastState.result_levels`.
        """
        self._active_reduction_key = reduction_key
        index = (
            color_spec.channels.index(channel) if color_spec.mode == OVERLAY and channel in color_spec.channels else 0
        )
        self._active_key = _RGB_LEVELS_KEY if color_spec.mode == RGB else color_spec.channels[index]
        self._active_levels = low, high = style.levels[index]
        panel = self._panel
        histogram_style = replace(
            style,
            levels=((low, high),),
            colormap=style.colormap if values.ndim == 2 else "grey",
            transform=ValueTransform(),
        )
        panel.histogram.show_values(
            sample_valid_values(_get_layer(values, color_spec, index), style.transform), histogram_style
        )
        panel.title.setText(f"Levels, C {channel}" if color_spec.mode == OVERLAY else "Levels")
        panel.low_field.show_text(f"{low:.6g}")
        panel.high_field.show_text(f"{high:.6g}")
        panel.downsampling.show_value(style.downsampling)
        panel.set_row_visible(panel.colormap, values.ndim == 2)

    def clear_panel(self) -> None:
        """Empty the histogram and the two level fields."""
        self._panel.histogram.show_values(np.empty(0), DisplayStyle())
        for field in (self._panel.low_field, self._panel.high_field):
            field.show_text("")

    def _set_levels(self, levels: tuple[float, float]) -> None:
        """Set the (low, high) `levels` of the channel that the panel shows, and emit `changed`."""
        if self._active_reduction_key is None:
            self.state.levels[self._active_key] = levels
            self.state.manual_keys.add(self._active_key)
            self.state.noise_keys.discard(self._active_key)
        else:
            self.state.result_levels.setdefault(self._active_reduction_key, {})[self._active_key] = levels
        self.changed.emit()

    def _on_level_committed(self, field: TextField, text: str) -> None:
        """Apply `text` as the level that `field` edits. Mark `field` invalid unless low < high and both are finite."""
        low, high = self._active_levels
        try:
            (value,) = map(float, parse_numbers(text))
        except (UsageError, ValueError):
            value = np.nan
        low, high = (value, high) if field is self._panel.low_field else (low, value)
        if low < high and np.isfinite(high - low):
            self._set_levels((low, high))
        else:
            field.mark_invalid()


def _get_level_keys(color_spec: ColorSpec) -> list[int]:
    """Return the key of the levels of each channel in `color_spec`: its index, or `_RGB_LEVELS_KEY`."""
    return [_RGB_LEVELS_KEY if color_spec.mode == RGB else channel for channel in color_spec.channels]


def _compute_levels(key: int, layer: Array, transform: ValueTransform) -> tuple[float, float] | None:
    """Return the automatic levels for `key` from `layer` under `transform`, or None if it has no contrast."""
    is_photograph = key == _RGB_LEVELS_KEY and layer.dtype == np.uint8 and transform.scaling is None
    return (0.0, 255.0) if is_photograph else compute_auto_levels(layer, transform)


def _compute_temporary_levels(key: int, layer: Array, transform: ValueTransform) -> tuple[float, float]:
    """Return the result of `_compute_levels` or, for a constant `layer`, levels that include its value."""
    constant_value = float(next(iter(sample_valid_values(layer[:1, :1], transform)), 0))
    return _compute_levels(key, layer, transform) or (min(constant_value, 0.0), max(abs(constant_value), 1.0))


def _get_layer(values: Array, color_spec: ColorSpec, index: int) -> Array:
    """Return the part of `values` that shares one pair of levels: channel `index`, or the three RGB channels."""
    if values.ndim == 2:
        return values
    return values[..., :3] if color_spec.mode == RGB else values[..., index]
