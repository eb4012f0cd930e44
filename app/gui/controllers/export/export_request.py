"""Builds the view and the arguments of `View.export` from the export form and the displayed image."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PySide6.QtGui import QImage

from slabcut.app.gui.controllers.viewer.captions import format_channel_name
from slabcut.app.gui.controllers.viewer.pane import IMAGE, PaneController
from slabcut.app.gui.models.document import CutState
from slabcut.engine import Recipe, View
from slabcut.engine.editing.cut import Cut
from slabcut.engine.export import ExportReport
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import ColorBar, RenderSettings
from slabcut.engine.formatting import escape_text, format_count
from slabcut.engine.indexing.text_input import format_expectation, parse_expectation
from slabcut.engine.model.image_axes import ImageAxes
from slabcut.engine.operators.axes import get_result_coordinate_indexes
from slabcut.engine.operators.recipe import Step
from slabcut.engine.operators.scaling import PhysicalSource
from slabcut.engine.preview.values import ValueTransform
from slabcut.engine.regions.export import RegionsReport
from slabcut.engine.types import Array
from slabcut.widgets.dialogs.export_dialog import ExportForm
from slabcut.widgets.viewer.rendering import DisplayStyle, render_image

_MAX_LISTED_OUTPUTS = 4


class DisplayedImage(NamedTuple):
    """The plane and the style of the result pane, which PNG and MP4 exports reproduce."""

    plane: ArrayExpression
    display_style: DisplayStyle
    channel_axis: int | None
    """The channel axis of the source, if it has one."""

    @classmethod
    def from_controller(cls, controller: PaneController, channel_axis: int | None) -> "DisplayedImage | None":
        """Return the image in `controller`'s pane, or None if the pane displays no image."""
        if controller.kind != IMAGE or controller.expression is None:
            return None
        return cls(controller.expression, controller.pane.canvas.display_style, channel_axis)


class ExportRequest(NamedTuple):
    """The view to export, and the keyword arguments for its `export` method."""

    view: View
    options: dict[str, Any]
    create_recipe: Callable[[Cut], Recipe]
    """Returns the steps from the base view that `view` has, for another cut and with all of its named regions."""


def format_cut_expectation(cut: Cut) -> str:
    """Return the expect step of `cut` as text for the Expect field, or an empty string if it has none."""
    return format_expectation(cut.expect.arguments) if cut.expect else ""


def build_cut(state: CutState, form: ExportForm) -> Cut:
    """Return the cut of `state` with the expect step that is typed in `form`, and its choices for the whole file.

    An empty field removes that step. Raise `UsageError` if the text cannot be parsed.
    """
    expectation = parse_expectation(form.expect)
    return replace(
        state.cut,
        expect=Step.from_arguments("expect", **expectation) if expectation else None,
        whole_file=None if form.file_options is None else form.file_options.to_step(),
    )


def build_recipe(cut: Cut, form: ExportForm) -> Recipe:
    """Return the recipe of all the regions of `cut`, with the value mode of `form` before any cast or expect step."""
    steps = cut.regions_recipe.steps
    if form.values:
        index = next((index for index, step in enumerate(steps) if step.op in ("astype", "expect")), len(steps))
        steps = (*steps[:index], Step.from_arguments("with_values", values=form.values), *steps[index:])
    return Recipe((*steps, cut.whole_file) if cut.whole_file else steps)


def build_request(base: View, cut: Cut, form: ExportForm, image: DisplayedImage | None) -> ExportRequest:
    """Return the request that exports `cut` of `base`, or its active region, as `form` specifies.

    For PNG and MP4, it renders with the axes, channel and style of `image`, if the result has those axes.
    """
    is_physical, final_steps = False, Recipe()

    def create_recipe(other_cut: Cut) -> Recipe:
        """Return the recipe of `other_cut`, with the changes that rendering needs."""
        if is_physical:
            other_cut = replace(other_cut, cast=None, expect=None)
        return build_recipe(other_cut, form._replace(values="physical") if is_physical else form) + final_steps

    cut = replace(cut, regions=None)
    view = base.apply(create_recipe(cut))
    if not (form.format.is_rendered and image and set(image.plane.axis_order) <= set(view.expression.axis_order)):
        return ExportRequest(view, form.to_options(), create_recipe)
    if isinstance(image.plane.source, PhysicalSource) and not isinstance(view.expression.source, PhysicalSource):
        # The levels are physical, and the renderer cannot apply factors or offsets per element.
        is_physical = True
        view = base.apply(create_recipe(cut))
    plane, channel, expression = image.plane, image.channel_axis, view.expression
    if channel is not None and channel in expression.axis_order and channel not in plane.axis_order:
        # Only one channel is displayed, so only that channel is exported.
        channel_index = expression.ranges[channel].index(plane.ranges[channel][0])
        view = view[(*[slice(None)] * expression.axis_order.index(channel), channel_index)]
        final_steps = Recipe(view.recipe.steps[-1:])
    axes = ImageAxes(*map(view.expression.axis_order.index, plane.axis_order))
    rendering = RenderSettings(
        axes,
        partial(_render_frame, image.display_style),
        _describe_style(image.display_style, plane.ndim == 2),
        _create_color_bars(plane, image.display_style),
    )
    return ExportRequest(view, form.to_options() | {"rendering": rendering}, create_recipe)


def describe_regions(report: ExportReport, *, with_directory: bool = False) -> list[str]:
    """Return a line that names the outputs of regions in `report`, if any, and their directory if `with_directory`."""
    if not isinstance(report, RegionsReport):
        return []
    directory = os.path.commonpath(
        [os.path.dirname(item.output.partition("::")[0]) for item in report.regions.values()]
    )
    names = [item.output.removeprefix(os.path.join(directory, "")) for item in report.regions.values()]
    text = ", ".join(names[:_MAX_LISTED_OUTPUTS]) + ", …" * (len(names) > _MAX_LISTED_OUTPUTS)
    return [
        escape_text(f"{format_count(len(names), 'region')} in one pass: {text}" + f" in {directory}" * with_directory)
    ]


def _render_frame(style: DisplayStyle, values: Array) -> Array:
    """Return `values` rendered with `style` as a uint8 array of shape (height, width, 3 or 4)."""
    channel_count = 4 if values.shape[2:] == (4,) and not style.tints else 3
    image_format = QImage.Format.Format_RGBA8888 if channel_count == 4 else QImage.Format.Format_RGB888
    image = render_image(values, style).convertToFormat(image_format)
    scanlines = np.frombuffer(image.constBits(), np.uint8).reshape(image.height(), -1)
    return scanlines[:, : image.width() * channel_count].reshape(image.height(), -1, channel_count).copy()


def _create_color_bars(plane: ArrayExpression, style: DisplayStyle) -> tuple[ColorBar, ...]:
    """Return the color bar of `plane` in `style` or, for an overlay, that of each visible channel."""
    metadata = plane.source.metadata
    is_physical = not (metadata.physical_error or any(cast.rule == "scale" for cast in plane.casts))
    unit, bars = escape_text(metadata.unit) * is_physical, []
    for index, levels in enumerate(style.levels):
        ramp, tints, name = np.linspace(*levels, 256)[None], style.tints[index : index + 1], ""
        if tints:
            coordinates, channels = get_result_coordinate_indexes(plane)[2], plane.ranges[plane.axis_order[2]]
            name = format_channel_name(coordinates, channels[index])
        if not tints or any(tints[0]):
            colormap = style.colormap if plane.ndim == 2 else "grey"
            ramp_style = replace(style, levels=(levels,), tints=tints, colormap=colormap, transform=ValueTransform())
            bars.append(ColorBar(_render_frame(ramp_style, ramp[..., None] if tints else ramp)[0], levels, unit, name))
    return tuple(bars)


def _describe_style(style: DisplayStyle, uses_colormap: bool) -> str:
    """Return text such as "levels 0 to 255" for `style`, with the colormap's name if `uses_colormap`."""
    levels = " and ".join(f"{low:g} to {high:g}" for low, high in style.levels)
    return f"{'logarithmic ' * style.log_scale}levels {levels}" + f" and the colormap {style.colormap}" * uses_colormap
