"""Selects the planes that the source, result and orthogonal panes display."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import QObject, QTimer, Signal

from slabcut.app.gui.controllers.viewer import captions
from slabcut.app.gui.controllers.viewer.contrast import ContrastController
from slabcut.app.gui.controllers.viewer.image_setup import ImageSetup
from slabcut.app.gui.controllers.viewer.pane import CURVES, IMAGE, LINE, TABLE, TEXT, PaneController
from slabcut.app.gui.controllers.viewer.plot_library import PlotLibraryLoader
from slabcut.app.gui.controllers.viewer.result_pane import ResultPaneController
from slabcut.app.gui.controllers.viewer.scale_range import ScaleRangeScanner
from slabcut.app.gui.models.contrast_state import ContrastState
from slabcut.app.gui.models.display_settings import (
    RGB,
    SINGLE,
    DisplayOptions,
    ResolvedDisplayOptions,
)
from slabcut.app.gui.models.document import BaseKey, CutState, Document
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import format_shape
from slabcut.engine.model.image_axes import ImageAxes, choose_image_axes
from slabcut.engine.model.links import can_plot_curves
from slabcut.engine.operators.scaling import PhysicalSource, get_physical_error, replace_source
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.display_axes import get_navigation_axes, guess_layout
from slabcut.engine.preview.label_planes import LabelLayer, prefetch_labels
from slabcut.engine.preview.overviews import is_too_large_to_scan
from slabcut.engine.preview.planes import prefetch_planes, select_plane
from slabcut.engine.preview.result_indices import map_positions
from slabcut.widgets.viewer.viewer_area import ViewerArea

_LABELING_OPERATORS = ("with_layout", "expect_axes", "expect")
_PAINT_DELAY_MILLISECONDS = 2  # a timer of 0 ms can fire before the pending paint event


class ViewerController(QObject):
    """Derives each pane's content from the document and the display options, and prefetches the next frames."""

    refreshed = Signal()

    def __init__(self, document: Document, area: ViewerArea, queues: TaskQueues) -> None:
        """Create a controller for each pane of `area`, and refresh them from `document`, reading on `queues`."""
        super().__init__()
        self._document, self._area, self._queues = document, area, queues
        self.cache = PreviewCache()
        self.plot_library = PlotLibraryLoader(queues.prefetch, area)
        self.contrast = ContrastController(area.display, self.plot_library)
        self._scale_scanner = ScaleRangeScanner(queues.scans, area)
        self._scale_scanner.finished.connect(self.refresh)
        self.source = PaneController(area.source, queues.frames, queues, self.cache, self.contrast)
        self.result = ResultPaneController(area.result, document, queues, self.cache, self.contrast)
        self.sections = [
            PaneController(pane, queues.sections, queues, self.cache, self.contrast) for pane in area.sections
        ]
        self.pane_controllers = [self.source, self.result, *self.sections]
        self.linked_panes: list[PaneController] = []
        """The controllers of the panes that display other datasets on the same playheads."""
        self.label_layer: LabelLayer | None = None
        self.planes: dict[PaneController, list[int]] = {}
        """The axes of its expression that each pane displays, without the channel axis."""
        self._options = DisplayOptions()
        self._resolved_cache: tuple[object, ResolvedDisplayOptions] = None, ResolvedDisplayOptions()
        self._distinct_cache: tuple[CutState | None, bool] = None, False
        self._last_move: tuple[int, int] | None = None
        self._physical_source: PhysicalSource | None = None
        self._base_key: BaseKey | None = None
        self._saved_settings: dict[BaseKey, tuple[DisplayOptions, ContrastState]] = {}

        self.after_paint_timer = QTimer(self, singleShot=True, interval=_PAINT_DELAY_MILLISECONDS)
        """Defers the work that would delay the painting of a source image: its histogram, and prefetching."""
        self.after_paint_timer.timeout.connect(self._update_levels_panel)
        self.after_paint_timer.timeout.connect(self._prefetch_frames)

        self.source.measures_levels = True
        for controller in self.pane_controllers[1:]:
            self.contrast.levels_fitted.connect(controller.update_style)
        self.contrast.downsampling_changed.connect(self.refresh)
        document.file_forgotten.connect(self._forget_file)
        self.plot_library.loaded.connect(self.refresh)
        document.base_changed.connect(self._reset_state)
        document.dataset_grew.connect(self.cache.clear)
        document.changed.connect(self.refresh)
        document.resolved.connect(self.refresh)
        document.position_changed.connect(self._on_position_changed)
        self.source.updated.connect(self._on_source_updated)
        self.result.updated.connect(self._on_result_updated)
        area.display.levels_target.value_selected.connect(self._update_levels_panel)
        for canvas in area.canvases:
            canvas.drag_finished.connect(self.move_crosshair_into_region)
        area.row_axis.value_selected.connect(partial(self._set_image_axis, "rows"))
        area.column_axis.value_selected.connect(partial(self._set_image_axis, "columns"))
        area.table_button.toggled.connect(lambda enabled: self._set_options(as_table=enabled))
        area.display.complex_part.value_selected.connect(self.refresh)
        area.display.channel_mode.value_selected.connect(lambda mode: self._set_options(channels=mode))
        area.display.plot_mode.value_selected.connect(lambda as_curves: self._set_options(as_curves=as_curves))
        area.display.pixel_mode.value_selected.connect(lambda shape: self._set_options(pixels=shape))
        area.display.row_direction.value_selected.connect(lambda upwards: self._set_options(upwards=upwards))
        self.refresh()

    @property
    def _resolved_options(self) -> ResolvedDisplayOptions:
        """The display options for the current dataset and image axes, cached between frames."""
        state, axes = self._document.state, self._document.axes
        if (cache_key := (state and state.base.expression, axes, self._options)) != self._resolved_cache[0]:
            options = (
                ResolvedDisplayOptions.from_options(state, axes, self._options) if state else ResolvedDisplayOptions()
            )
            self._resolved_cache = cache_key, options
        return self._resolved_cache[1]

    @property
    def _has_distinct_result(self) -> bool:
        """True if the cut does more than label or check the axes, or if it fails. It is cached between frames."""
        state = self._document.state
        if state is not self._distinct_cache[0]:
            steps = state.cut.recipe.steps if state else ()
            self._distinct_cache = state, any(step.op not in _LABELING_OPERATORS for step in steps)
        return self._distinct_cache[1] or bool(state and self._document.resolution.error_message)

    def get_result_controller(self) -> PaneController:
        """Return the controller that displays the result. That is the source's while the cut changes nothing."""
        return self.result if self._has_distinct_result else self.source

    @property
    def channel_mode(self) -> str:
        """The channel display mode in effect: `SINGLE`, `RGB` or `OVERLAY`."""
        return self._resolved_options.channels

    @property
    def is_loading_frame(self) -> bool:
        """Whether the source pane or a linked pane is still reading its frame."""
        return any(controller.is_loading for controller in (self.source, *self.linked_panes))

    @property
    def _shows_curves(self) -> bool:
        """Whether the source pane plots its columns as curves along its rows, which then have a playhead."""
        state = self._document.state
        return (
            state is not None
            and self._resolved_options.as_curves
            and not self._should_show_table(state.base.expression)
        )

    @property
    def hidden_curves(self) -> frozenset[int]:
        """The indices of the columns whose curves the user has hidden."""
        return self._options.hidden_curves

    def set_hidden_curves(self, indices: frozenset[int]) -> None:
        """Hide the curves of the columns `indices` of this dataset."""
        self._set_options(hidden_curves=indices)

    @property
    def stepped_axes(self) -> list[int]:
        """The source axes that are not displayed and have a playhead, with the frame axis first."""
        state, axes = self._document.state, self._document.axes
        is_rgb = self._resolved_options.channels == RGB and not self._options.as_table
        displayed_axes = [axis for axis in axes if axis is not None] if is_rgb else axes.plane_axes
        stepped_axes = get_navigation_axes(state.base.shape, state.cut.layout, displayed_axes) if state else []
        return axes.plane_axes[:1] + stepped_axes if self._shows_curves else stepped_axes

    @property
    def depth_axis(self) -> int | None:
        """The third axis of the orthogonal views, or None if the dataset has no suitable axis."""
        state, axes = self._document.state, self._document.axes
        candidate_axes = [axis for axis in self.stepped_axes if axis != axes.channel]
        if state is None or axes.rows is None or not candidate_axes or self._shows_curves:
            return None
        roles = (state.cut.layout or guess_layout(state.base.shape, state.cut.coordinate_indexes)).roles
        return next((axis for axis in candidate_axes if roles[axis : axis + 1] in ("D", "H", "W")), candidate_axes[0])

    def apply_coefficients(self, expression: ArrayExpression) -> ArrayExpression:
        """Return `expression` on physical values if its source has factors or offsets per element, else unchanged.

        A `ValueTransform` applies uniform scaling to the stored values, but it does not know their indices.
        """
        metadata = expression.source.metadata
        if metadata.scaling is None or metadata.scaling.is_uniform or get_physical_error(metadata):
            return expression
        if any(cast.rule == "scale" for cast in expression.casts):
            return expression
        if self._physical_source is None or self._physical_source.parent_source is not expression.source:
            self._physical_source = PhysicalSource(expression.source)  # reused, since the cache is keyed by the source
        return replace_source(expression, self._physical_source)

    def set_orthogonal(self, enabled: bool) -> None:
        """Show or hide the orthogonal panes. Showing them moves the crosshair into the region if it is outside."""
        self._set_options(orthogonal=enabled)
        self.move_crosshair_into_region()

    def move_crosshair_into_region(self) -> None:
        """If the orthogonal panes are on, center the crosshair on each image axis on which it is outside the region."""
        document = self._document
        if self._options.orthogonal and document.state:
            for axis in document.axes.plane_axes:
                indices = document.state.cut.get_indices(axis)
                if indices and document.positions[axis] not in indices:
                    document.set_position(axis, indices[len(indices) // 2])

    def _set_options(self, **changes: Any) -> None:
        """Apply `changes` to the fields of the `DisplayOptions`, and refresh the panes."""
        self._options = replace(self._options, **changes)
        self.refresh()

    def reload_panes(self) -> None:
        """Discard the decoded chunks, and read every pane again."""
        self.cache.clear()
        for controller in (*self.pane_controllers, *self.linked_panes):
            controller.show_message("")
        self.refresh()

    def cancel_reads(self) -> None:
        """Stop the running reads of all panes, and the scan for a scaling cast's range."""
        for controller in (*self.pane_controllers, *self.linked_panes):
            controller.cancel_read()
        self._scale_scanner.cancel_scan()

    def _reset_state(self) -> None:
        """Discard the cached data, and switch to the levels and the options of the new base view."""
        self._queues.prefetch.cancel("prefetch")
        self.cache.clear()
        self._scale_scanner.reset()
        self._physical_source = None
        for controller in self.pane_controllers:
            controller.show_message("")
        if self._base_key:
            self._saved_settings[self._base_key] = self._options, self.contrast.state
        if self._base_key == self._document.base_key:  # reloaded, so the values may differ
            self.contrast.state.discard_measurements()
        self._base_key, self._last_move = self._document.base_key, None
        saved_settings = self._base_key and self._saved_settings.get(self._base_key)
        options, contrast_state = saved_settings or (DisplayOptions(), None)
        self._options = replace(options, as_table=self._options.as_table, orthogonal=self._options.orthogonal)
        self.contrast.set_state(contrast_state)

    def _forget_file(self, file: Path) -> None:
        """Discard the levels and the options of the datasets in `file`."""
        self._saved_settings = {key: value for key, value in self._saved_settings.items() if key.location.file != file}

    def _set_image_axis(self, field_name: str, axis: int) -> None:
        """Display `axis` as `field_name` ("rows" or "columns"). If it is the other image axis, swap the two."""
        rows, columns, channel = self._document.axes
        if axis in (rows, columns):
            rows, columns = columns, rows
        else:
            rows, columns = (axis, columns) if field_name == "rows" else (rows, axis)
        if self._document.axes._asdict()[field_name] != axis:
            self._document.set_image_axes(ImageAxes(rows, columns, None if channel == axis else channel))

    def _on_position_changed(self, axis: int, step: int) -> None:
        """Refresh the panes after the playhead of `axis` moved by `step`, and record the move for prefetching."""
        if step and axis not in self._document.axes.plane_axes:
            self._last_move = axis, step
        self.refresh()
        if axis == self._document.axes.channel:
            self.source.update_style()

    def refresh(self) -> None:
        """Update all panes, captions and display controls from the document, then emit `refreshed`."""
        document, state = self._document, self._document.state
        self.planes = {}
        depth = self.depth_axis if self._options.orthogonal else None
        if depth is None:
            self._area.orthogonal_panes.set_volume(None)
        self._area.set_result_visible(self._has_distinct_result)
        if state is None:
            for controller in self.pane_controllers:
                controller.show_message("")
                controller.pane.caption.setText("")
            self._area.show_axes({}, ImageAxes())
            self._area.display.hide()
            self.refreshed.emit()
            return
        self._update_controls(state)
        axes, base = document.axes, state.base.expression
        if base.source.metadata.element_size and state.cut.layout != base.layout:
            base = replace(base, layout=state.cut.layout)  # it determines the axes of the voxel size, for the ticks
        self._update_pane(self.source, base, axes)
        self.source.pane.caption.set_texts(*self._format_captions(state, self.stepped_axes))
        is_plane = len(axes.plane_axes) == 2 and not self._should_show_table(base)
        self._area.display.set_image_controls_visible(is_plane and not self._shows_curves)
        self._area.display.setVisible(bool(axes.plane_axes) and base.dtype.kind in "biufc")
        if not self._area.result.isHidden() or self._has_distinct_result:  # a drag keeps the pane until it ends
            self._show_result(state)
        elif self.result.kind or self.result.pane.message.text():
            self.result.show_message("")
        if depth is not None:
            ImageSetup(document, self._resolved_options).share_scale(self._area, base, depth)
        for controller, section_axes in zip(
            self.sections, (axes._replace(columns=depth), axes._replace(rows=depth)), strict=True
        ):
            if depth is not None:
                self._update_pane(controller, base, section_axes)
                labels = (captions.format_axis_label(state.cut, axis) for axis in section_axes.plane_axes)
                fixed_axes = [axis for axis in axes.plane_axes if axis not in section_axes.plane_axes]
                controller.pane.title.setText(" × ".join(labels))
                controller.pane.caption.set_texts(*self._format_captions(state, fixed_axes))
            elif controller.kind:
                controller.show_message("")
        self.refreshed.emit()

    def _update_controls(self, state: CutState) -> None:
        """Show the image axes and the resolved display options for `state` in the selectors."""
        base, axes, display = state.base, self._document.axes, self._area.display
        self._area.show_axes(captions.get_axis_options(state.cut), axes)
        options = self._resolved_options
        display.channel_mode.set_options({mode: mode for mode in options.channel_options})
        display.channel_mode.show_value(options.channels)
        display.set_row_visible(display.channel_mode, len(options.channel_options) > 1)
        display.set_row_visible(display.complex_part, base.dtype.kind == "c")
        display.pixel_mode.set_options({shape: shape for shape in options.pixel_options})
        display.pixel_mode.show_value(options.pixels)
        display.row_direction.show_value(options.upwards)
        display.plot_mode.show_value(options.as_curves)
        display.set_row_visible(display.plot_mode, options.can_show_curves and not self._options.as_table)

    def _update_pane(self, controller: PaneController, expression: ArrayExpression, axes: ImageAxes) -> None:
        """Display the plane of `expression` along `axes` at the playheads in `controller`'s pane.

        The number of axes, the data type and the table option determine whether it is an image, plot, table or text.
        """
        if not expression.nbytes:
            dataset = self._document.dataset
            is_being_written = controller is self.source and dataset is not None and dataset.is_growing
            controller.show_message(
                f"Empty: its shape is {format_shape(expression.shape)}." + " It is being written." * is_being_written
            )
            return
        positions, displayed_axes = map_positions(expression, self._document.positions), axes.plane_axes
        self.planes[controller], curve_axes = displayed_axes, self._find_curve_axes(expression)
        if not displayed_axes and not expression.dtype.names:
            controller.show_expression(TEXT, select_plane(expression, [], positions))
        elif not displayed_axes or self._should_show_table(expression):
            controller.show_expression(TABLE, select_plane(expression, displayed_axes, positions))
        elif (len(displayed_axes) == 1 or curve_axes) and not self.plot_library.request_load():
            controller.show_message("")
        elif curve_axes:
            controller.show_expression(CURVES, select_plane(self.apply_coefficients(expression), curve_axes, positions))
        elif len(displayed_axes) == 1:
            line = select_plane(self.apply_coefficients(expression), displayed_axes, positions)
            controller.show_expression(LINE, line)
        else:
            setup = ImageSetup(self._document, self._resolved_options)
            upwards = setup.is_bottom_up(expression, displayed_axes[0])
            masked_view = self._document.result if controller is self.result else self._document.resolution.masked_base
            mask = None if masked_view is None else masked_view.expression.source.metadata.mask
            color_spec = setup.get_color_spec(expression, axes.channel)._replace(
                upwards=upwards, mask=mask, labels=self.label_layer
            )
            channel_axes = [axes.channel] if axes.channel is not None and len(color_spec.channels) > 1 else []
            if controller not in self.sections:
                controller.pane.canvas.set_aspect(setup.compute_aspect(expression, displayed_axes))
            image = select_plane(self.apply_coefficients(expression), displayed_axes + channel_axes, positions)
            controller.show_expression(
                IMAGE, image, color_spec._replace(is_too_large_to_scan=is_too_large_to_scan(image))
            )

    def _find_curve_axes(self, expression: ArrayExpression) -> list[int]:
        """Return the frame axis and the value axis of `expression` if it is plotted as curves, or else no axes."""
        source_axes = self._document.axes.plane_axes
        if not self._shows_curves or not set(source_axes) <= set(expression.axis_order):
            return []
        axes = list(map(expression.axis_order.index, source_axes))
        return axes if can_plot_curves(tuple(expression.shape[axis] for axis in axes)) else []

    def _should_show_table(self, expression: ArrayExpression) -> bool:
        """Return True if `expression` is not numeric, or if the user turned the table on."""
        return expression.dtype.kind not in "biufc" or self._options.as_table

    def _format_captions(self, state: CutState, axes: list[int]) -> list[str]:
        """Return the captions for the playheads on `axes` and the cut in `state`, longest first.

        The channel axis is omitted if channels are combined.
        """
        axes = [
            axis for axis in axes if axis != self._document.axes.channel or self._resolved_options.channels == SINGLE
        ]
        return captions.format_source_captions(
            state.cut, axes, self._document.positions, self._document.get_kept_indices
        )

    def _show_result(self, state: CutState) -> None:
        """Display the result of the cut in `state`, along the source's image axes where possible, or its error."""
        document, caption = self._document, self.result.pane.caption
        if document.result is None:
            self.result.show_missing_result()
            return
        style, result = self.source.pane.canvas.display_style, document.result.expression
        is_scaled = result.source.metadata.scaling is not None
        levels = style.transform.convert_levels_to_stored(style.levels[0]) if is_scaled else style.levels[0]
        expression, is_provisional = self._scale_scanner.get_preview_expression(result, levels)
        rows, columns, channel = (
            expression.axis_order.index(axis) if axis in expression.axis_order else None for axis in document.axes
        )
        if rows is None or columns is None:
            default_axes = choose_image_axes(expression.shape, expression.layout)
            rows, columns, channel = default_axes._replace(
                channel=channel if channel not in default_axes.plane_axes else None
            )
        elif not state.cut.layout and (rows < columns) != (
            expression.axis_order[rows] < expression.axis_order[columns]
        ):
            rows, columns = columns, rows  # without labels, the axis order determines rows and columns
        self._update_pane(self.result, expression, ImageAxes(rows, columns, channel))
        channel_axis = channel if self._resolved_options.channels != SINGLE else None
        stepped_axes = [
            axis
            for axis in range(expression.ndim)
            if axis not in (rows, columns, channel_axis) and expression.shape[axis] > 1
        ]
        texts = captions.format_result_captions(
            state.cut,
            expression,
            stepped_axes if expression.nbytes else [],
            document.positions,
            has_labels=self.label_layer is not None,
        )
        status = self._scale_scanner.status * is_provisional
        caption.set_texts(*(", ".join(filter(None, (text, status))) for text in texts))

    def _on_result_updated(self) -> None:
        """Offer the result's levels in the panel while it has its own, and update the panel if it displays them."""
        combo_box, has_own_levels = self._area.display.levels_target, self.result.get_reduction_key() is not None
        was_selected = combo_box.value
        is_waiting = self._has_distinct_result and self.result.kind in ("", IMAGE) and not self.result.pane.canvas.tiles
        if not is_waiting:  # the choice outlasts a blank pane, as while a filter is evaluated
            combo_box.setVisible(has_own_levels)
            combo_box.show_value(was_selected and has_own_levels)
        if was_selected:
            self._update_levels_panel()

    def _update_levels_panel(self) -> None:
        """Show the histogram and the levels of the source image, or of the result if the user selected that."""
        document = self._document
        reduction_key = self.result.get_reduction_key() if self._area.display.levels_target.value else None
        controller = self.source if reduction_key is None else self.result
        canvas = controller.pane.canvas
        if canvas.tiles:
            channel = 0 if document.axes.channel is None else document.positions[document.axes.channel]
            values = canvas.tiles[0].sample_unmasked_values()
            self.contrast.update_panel(controller.color_spec, values, canvas.display_style, channel, reduction_key)

    def _on_source_updated(self) -> None:
        """Detect gaps in the source image, and schedule its histogram and the prefetch."""
        canvas = self.source.pane.canvas
        if self._document.state is None or not canvas.tiles or self.source.expression is None:
            self.contrast.clear_panel()
            return
        if self.contrast.detect_gaps(canvas.tiles[0].readable_values):
            self.contrast.fit_levels()
            self.refresh()
        if not self.after_paint_timer.isActive():
            self.after_paint_timer.start()

    def _prefetch_frames(self) -> None:
        """Decode the frames that follow the source image in the direction of the last move, and prepare the next."""
        document, state = self._document, self._document.state
        if state is None or not self.source.pane.canvas.tiles or self.source.expression is None:
            return
        displayed_axes = list(self.source.expression.axis_order)
        axis, step = self._last_move or (
            next((axis for axis in self.stepped_axes if axis not in displayed_axes), -1),
            1,
        )
        if axis in document.positions and axis not in displayed_axes:
            expression = self.apply_coefficients(state.base.expression)
            prefetch_frames = partial(
                prefetch_planes, expression, displayed_axes, document.positions, axis, step, self.cache
            )
            self._queues.prefetch.submit("prefetch", lambda context, _: prefetch_frames(context), use_grace_period=True)
            if layer := self.label_layer:
                prefetch = partial(prefetch_labels, layer, displayed_axes, document.positions, axis, step, self.cache)
                self._queues.prefetch.submit("labels", lambda context, _: prefetch(context), use_grace_period=True)
            next_positions = document.positions | {axis: document.positions[axis] + step}
            self.source.prepare_image(select_plane(expression, displayed_axes, next_positions))
