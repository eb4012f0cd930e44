"""Opens a linked dataset, and checks that it fits the main one. Call these functions on a worker thread."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from slabcut.app.gui.controllers.browser.handles import FileHandleCache
from slabcut.app.gui.models.links import Link
from slabcut.app.gui.models.series import Series
from slabcut.app.gui.probing import probe, read_node
from slabcut.engine import SlabcutError, View, open_dataset
from slabcut.engine.formatting import escape_text, format_shape
from slabcut.engine.model.image_axes import ImageAxes, choose_image_axes
from slabcut.engine.model.links import (
    MAX_CURVE_COUNT,
    MAX_CURVE_VALUE_COUNT,
    AxisMap,
    can_plot_curves,
    match_label_axes,
)
from slabcut.engine.operators.image_decoding import detect_stored_format
from slabcut.engine.types import Shape


class MainArray(NamedTuple):
    """The shape and the axes of the displayed dataset."""

    shape: Shape
    image_axes: ImageAxes
    frame_axis: int | None


def open_link(
    handles: FileHandleCache,
    link: Link,
    axes: AxisMap | None,
    main: MainArray,
    options: Mapping[str, Any],
    series: Series | None,
) -> tuple[View, AxisMap]:
    """Return the view of `link`, which `handles` then owns, and the axes of `main` that it follows.

    Those are `axes` if they still fit. `options` are passed to `open_dataset`. A dataset that has the axis of
    `series` is joined. Raise `SlabcutError` if the dataset cannot be displayed as `link.kind`.
    """
    probe(*link.location, read_node, options)
    if series and link.location.path in series.joined_axes:
        view = series.create_request(link.location.path, options).open_dataset("auto")
    else:
        view = open_dataset(*link.location, **options)
    try:
        if link.kind == "camera" and (algorithm := detect_stored_format(view.expression)):
            view = view.inflate(algorithm=algorithm)
        if link.kind == "labels":
            axes = _find_label_axes(view, axes, main)
        elif not (axes and _is_stack_of_parts(view, axes, main)):
            axes = _find_camera_axes(view, main) if link.kind == "camera" else _find_curve_axes(view, main)
    except SlabcutError as error:
        view.close()
        raise SlabcutError(f"{escape_text(link.location.path)} cannot be linked. {error}") from error
    handles.add_view(link.location.file, link, view)
    return view, axes


def _is_stack_of_parts(view: View, axes: AxisMap, main: MainArray) -> bool:
    """Return whether `axes` pair the stack axis and the frame axis of `view` with those of `main`, at equal lengths."""
    return len(axes) == view.ndim and axes[:2] == (0, 1) and view.shape[:2] == main.shape[:2]


def _find_label_axes(view: View, axes: AxisMap | None, main: MainArray) -> AxisMap:
    """Return `axes` if they pair equal lengths of the labels `view` and of `main`, or else a match by length."""
    if view.dtype.kind not in "biu":
        raise SlabcutError(f"Labels must be integers or Booleans; got {view.dtype.name}.")
    if axes and view.shape == tuple(1 if axis is None else main.shape[axis] for axis in axes):
        return axes
    if (axes := match_label_axes(main.shape, main.image_axes, view.shape)) is None:
        raise SlabcutError(
            f"Labels must have the image's axes, and no axis that the image lacks; got {format_shape(view.shape)} "
            f"for {format_shape(main.shape)}."
        )
    return axes


def _find_camera_axes(view: View, main: MainArray) -> AxisMap:
    """Return the axes of `main` that the images in `view` follow: all for an equal shape, or else the frame axis."""
    image_axes = choose_image_axes(view.shape, view.layout)
    if view.dtype.kind not in "biufc" or image_axes.rows is None or not all(view.shape):
        raise SlabcutError(f"It must hold numeric images; got {view.expression.summary}.")
    if view.shape == main.shape:
        return tuple(range(view.ndim))
    if 0 in image_axes:
        raise SlabcutError(f"Its first axis must hold the frames; got {view.expression.summary}.")
    return _map_frame_axis(view, main)


def _find_curve_axes(view: View, main: MainArray) -> AxisMap:
    """Return the axis map in which the rows of the per-frame values `view` follow the frames of `main`."""
    if view.dtype.kind not in "biuf" or not can_plot_curves(view.shape):
        raise SlabcutError(
            f"Curves need up to {MAX_CURVE_COUNT} real numbers per frame, and {MAX_CURVE_VALUE_COUNT:,} in all; "
            f"got {view.expression.summary}."
        )
    return _map_frame_axis(view, main)


def _map_frame_axis(view: View, main: MainArray) -> AxisMap:
    """Return the axis map in which the first axis of `view` follows the frames of `main`. Raise if lengths differ."""
    if main.frame_axis is None:
        raise SlabcutError("The displayed dataset has no frames.")
    if view.shape[0] != (frame_count := main.shape[main.frame_axis]):
        raise SlabcutError(f"Its first axis must have one element per frame, {frame_count:,}; got {view.shape[0]:,}.")
    return main.frame_axis, *[None] * (view.ndim - 1)
