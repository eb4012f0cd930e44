"""Reads an array expression in the background, and displays it in one pane as an image, plot, table or text."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QObject, QTimer, Signal
from PySide6.QtWidgets import QApplication

from slabcut.app.gui.controllers.viewer.captions import format_curve_name
from slabcut.app.gui.controllers.viewer.contrast import ColorSpec, ContrastController
from slabcut.app.gui.task_queue import TaskFunction, TaskQueue, TaskQueues
from slabcut.engine import SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import format_count, format_value
from slabcut.engine.model.layout import Layout
from slabcut.engine.operators.axes import get_result_coordinate_indexes
from slabcut.engine.preview import overviews, planes, statistics
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.curves import CurveTable, read_curves
from slabcut.engine.preview.label_planes import add_labels
from slabcut.engine.preview.levels import LevelReader
from slabcut.engine.preview.partial_read import read_partially
from slabcut.engine.preview.plane_masks import PlaneMaskReader
from slabcut.engine.preview.tile_reader import TileOptions, TileReader
from slabcut.engine.preview.values import Curve, Tile, UnreadableRegion, ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.thread_pool import throttle_background_work
from slabcut.engine.types import Array, to_slice
from slabcut.widgets.viewer.annotations import Ruler
from slabcut.widgets.viewer.pane import Pane
from slabcut.widgets.viewer.rendering import DisplayStyle
from slabcut.widgets.viewer.table import format_tsv

_DEBOUNCE_MILLISECONDS = 80
_MAX_COPIED_CELLS = 1_000_000
_INITIAL_POINT_COUNT = 1_000_000
_MAX_TEXT_LENGTH = 10_000
IMAGE, LINE, CURVES, TABLE, TEXT = "image", "line", "curves", "table", "text"


class PaneController(QObject):
    """Supplies one `pane` with data. Fast reads run on `queue`, and slow reads on `queues.sections`."""

    updated = Signal()
    error_reported = Signal(str)
    _uses_stored_levels = True

    def __init__(
        self, pane: Pane, queue: TaskQueue, queues: TaskQueues, cache: PreviewCache, contrast: ContrastController
    ) -> None:
        """Supply `pane` with data that is read through `cache` and styled by `contrast`.

        Fast reads run on `queue`, and slow reads on `queues.sections`.
        """
        super().__init__(pane)
        self.pane = pane
        self.kind = ""
        """`IMAGE`, `LINE`, `CURVES`, `TABLE` or `TEXT`, or an empty string while the pane shows a message."""
        self.expression: ArrayExpression | None = None
        """The most recently requested expression, which may still be loading."""
        self.color_spec = ColorSpec()
        """The color specification of the displayed image."""
        self.error: SlabcutError | None = None
        """The reason why all or part of the displayed data could not be read."""
        self.measures_levels = False
        """Whether this pane's images supply the automatic levels of all panes."""
        self._queue, self._fast_queue, self._slow_queue = queue, queue, queues.sections
        self._cache, self._contrast = cache, contrast
        self._mask_reader = PlaneMaskReader()
        self._level_reader = LevelReader(cache)
        self._tile_reader = TileReader(cache, self._mask_reader)
        self._request_key: object = None
        self._is_complete = True
        self._displayed_image: ArrayExpression | None = None
        self._overview_image: ArrayExpression | None = None
        self._ruler_cache: tuple[object, tuple[Ruler, ...]] = None, ()
        self._debounce_timer = QTimer(self, singleShot=True, interval=_DEBOUNCE_MILLISECONDS)
        self._debounce_timer.timeout.connect(self._read_visible_detail)
        contrast.changed.connect(self.update_style)
        pane.cancel_requested.connect(self.cancel_read)
        pane.canvas.viewport_changed.connect(self._debounce_timer.start)
        pane.plot_created.connect(lambda: pane.plot.range_changed.connect(self._debounce_timer.start))
        pane.table.page_requested.connect(self._read_page)
        pane.table.copy_requested.connect(self._copy_cells)

    @property
    def is_loading(self) -> bool:
        """Whether a read for this pane is queued or running."""
        return self._queue.is_busy(self)

    def show_message(self, text: str, role: str = "muted", error: SlabcutError | None = None) -> None:
        """Cancel the read, and replace the pane's content with `text` in the style `role`. `error` is the cause."""
        self._queue.cancel(self)
        self.kind, self.expression, self._request_key, self.error = "", None, None, error
        self._displayed_image = self._overview_image = None
        self._ruler_cache, self.pane.canvas.rulers = (None, ()), ()
        self._fast_queue.cancel(self._tile_reader)
        self._tile_reader.clear()
        self.pane.set_busy(False)
        self.pane.canvas.show_tiles(self.pane.canvas.extent, [])
        self.pane.show_message(text, role)
        self.updated.emit()

    def cancel_read(self) -> None:
        """Stop a running read at the user's request, and say so in the pane."""
        if self.is_loading:
            self.show_message("Stopped. Step to another frame, or reload, to read again.")

    def show_expression(self, kind: str, expression: ArrayExpression, color_spec: ColorSpec = ColorSpec()) -> None:  # noqa: B008
        """Read `expression` and display it as `kind`, unless the request is the same as the last one.

        `IMAGE` needs two axes, or three with the channels of `color_spec`; `LINE` one; `CURVES` frames and values;
        `TABLE` up to two; `TEXT` none.
        """
        request_key = (
            kind,
            expression.source,
            expression.ranges,
            expression.axis_order,
            expression.stages,
            expression.layout,
            color_spec,
            self._contrast.get_value_transform(expression),
            kind == IMAGE
            and planes.is_large_image(expression)
            and (self._contrast.get_downsampling(color_spec), self._contrast.allows_stored_levels),
        )
        if request_key == self._request_key:
            return
        old_axis_order = None if self.expression is None else self.expression.axis_order
        has_same_axes = (self.kind, old_axis_order) == (kind, expression.axis_order)
        if not has_same_axes:
            self.show_message("")
        self.kind, self.expression, self._request_key = kind, expression, request_key
        if kind == IMAGE:
            self._read_image(expression, color_spec)
        elif kind == LINE:
            # A large line is read in full only if the user zooms out, since it may be 50 GB of packed frames.
            visible_count = _INITIAL_POINT_COUNT if planes.is_large_image(expression) else None
            self.pane.plot.set_extent(expression.shape[0], visible_count, keep_zoom=has_same_axes)
            self._read_line(expression)
        elif kind == CURVES:
            read = partial(read_curves, expression, self._contrast.get_value_transform(expression), self._cache)
            self._submit_read(lambda context, _: read(context), partial(self._show_curves, expression))
        elif kind == TABLE:
            self.expression = expression = expression.insert_axes(list(range(expression.ndim, 2)), Layout())
            is_wide = expression.dtype.itemsize > 4 or expression.dtype.kind not in "biuf"
            shape, field_names = (expression.shape[0], expression.shape[1]), expression.dtype.names or ()
            self.pane.table.set_shape(shape, field_names, is_wide=is_wide, keep_scroll=has_same_axes)
            self.pane.set_current_page(self.pane.table)
        else:
            self._submit_read(lambda context, _: self._read_exact(expression, context)[()], self._show_text)

    def _read_exact(self, expression: ArrayExpression, context: ExecutionContext) -> Array:
        """Return the unscaled values of `expression`, as unsigned integers if the file marks them `_Unsigned`."""
        return ValueTransform.from_expression(expression).reinterpret_unsigned(self._cache.read(expression, context))

    def _submit_read(self, function: TaskFunction, on_result: Callable[..., None], *, slow: bool = False) -> None:
        """Run `function` in place of the pane's previous read. If `slow`, use the queue that does not delay frames.

        `on_result` receives the result, and each partial result with `complete=False`.
        """
        queue, use_grace_period = self._choose_queue(slow=slow)
        if queue is not self._queue:
            self._queue.cancel(self)
        if not self.is_loading:
            self.pane.set_busy(True)
        self._queue = queue
        if queue in (self._fast_queue, self._slow_queue):  # another queue is itself background work
            throttle_background_work()

        def on_finished(value: object) -> None:
            """Update the pane's busy indicator, and pass the final `value` to `on_result`."""
            self.pane.set_busy(self.is_loading)
            on_result(value)

        on_partial = partial(on_result, complete=False)
        queue.submit(self, function, on_finished, self._on_read_failed, on_partial, use_grace_period=use_grace_period)

    def _choose_queue(self, *, slow: bool) -> tuple[TaskQueue, bool]:
        """Return the queue for a read that is `slow` or not, and whether the previous read may finish first."""
        return self._slow_queue if slow else self._fast_queue, not slow

    def _on_read_failed(self, error: SlabcutError) -> None:
        """Display `error`, unless a newer read is pending."""
        if not self.is_loading:
            self.show_message(str(error), "error", error)

    # Images

    def _read_image(self, image: ArrayExpression, color_spec: ColorSpec) -> None:
        """Start reading `image`: in full or, if it is large, as a downsampled overview."""
        on_result = partial(self._show_tile, image, color_spec, [])
        if planes.is_large_image(image):
            ranges = planes.compute_overview_ranges(image.shape)
            self._submit_read(self._create_banded_read(image, color_spec, *ranges), on_result, slow=True)
            return
        options = self._get_tile_options(image, color_spec)

        def read_tile(context: ExecutionContext, _: object) -> Tile:
            """Return all of `image` with its labels, read in `context`."""
            tile = self._tile_reader.read_tile(image, options, context)
            return add_labels(tile, image, color_spec.labels, self._cache, context)

        self._submit_read(read_tile, on_result)

    def _get_tile_options(self, image: ArrayExpression, color_spec: ColorSpec) -> TileOptions:
        """Return the options for the tile of `image` with `color_spec`. A new shape has no screen shape yet."""
        canvas, contrast = self.pane.canvas, self._contrast
        screen_shape = canvas.get_screen_shape() if canvas.extent == image.shape[:2] else None
        return TileOptions(
            color_spec.mask, contrast.get_downsampling(color_spec), contrast.get_value_transform(image), screen_shape
        )

    def prepare_image(self, image: ArrayExpression) -> None:
        """Downsample `image`, the expected next frame, while the pane waits for the user, so that stepping is fast."""
        options = self._get_tile_options(image, self.color_spec)
        if options.screen_shape and options.screen_shape < image.shape[:2] and not self.is_loading:
            prepare_tile = partial(self._tile_reader.prepare_tile, image, options)
            self._fast_queue.submit(self._tile_reader, lambda context, _: prepare_tile(context))

    def _create_banded_read(
        self, image: ArrayExpression, color_spec: ColorSpec, rows: range, columns: range
    ) -> TaskFunction:
        """Return a task function that reads `image` at `rows` and `columns`, downsampled as `color_spec` implies."""
        method, transform = self._contrast.get_downsampling(color_spec), self._contrast.get_value_transform(image)
        uses_levels = self._uses_stored_levels and self._contrast.allows_stored_levels

        def read_tile(context: ExecutionContext, send_partial: Callable[[Tile], None]) -> Tile:
            """Return the tile with its mask, read with `context`, and pass the partial tiles to `send_partial`."""
            arguments = image, rows, columns, method, transform
            tile = self._level_reader.read_overview(*arguments, context, send_partial) if uses_levels else None
            tile = tile or overviews.read_overview(*arguments, self._cache, context, send_partial, color_spec.mask)
            tile = add_labels(tile, image, color_spec.labels, self._cache, context)
            if tile.mask is not None:
                return tile
            sampled = image.crop((to_slice(tile.rows), to_slice(tile.columns)))
            return tile._replace(mask=self._mask_reader.read_mask(sampled, color_spec.mask, context))

        return read_tile

    def _show_tile(
        self, image: ArrayExpression, color_spec: ColorSpec, base_tiles: list[Tile], tile: Tile, complete: bool = True
    ) -> None:
        """Display `tile` of `image` over `base_tiles`, which hold the overview if `tile` is a zoomed detail.

        `complete` is False while more bands of `tile` are being read. A completed overview of a large image starts the
        read of the visible detail.
        """
        self.color_spec, self._is_complete = color_spec, complete or bool(base_tiles)
        self._displayed_image, self.error = image, _get_first_error((base_tiles or [tile])[0].unreadable_regions)
        self.pane.canvas.show_tiles((image.shape[0], image.shape[1]), [*base_tiles, tile])
        self.pane.canvas.rulers = self._create_rulers(image)
        self.pane.set_current_page(self.pane.canvas)
        self.update_style()
        if complete and not base_tiles and planes.is_large_image(image):
            self._overview_image = image
            self._read_visible_detail()

    def _create_rulers(self, image: ArrayExpression) -> tuple[Ruler, ...]:
        """Return the rulers of the rows and the columns of `image`. An inserted axis has no coordinates."""
        indices = [image.ranges[axis] for axis in image.axis_order[:2]]
        key = image.source, image.axis_order, image.layout, indices, image.longitude_origins
        if key != self._ruler_cache[0]:  # each ruler caches its spacing and its calendar
            self._ruler_cache = key, tuple(map(Ruler.from_indices, get_result_coordinate_indexes(image), indices))
        return self._ruler_cache[1]

    def update_style(self) -> None:
        """Recompute the levels and colors of the displayed image without reading it again.

        Emit `updated`. Do nothing if no image is displayed.
        """
        canvas = self.pane.canvas
        if canvas.tiles and self._displayed_image:
            transform = self._contrast.get_value_transform(self._displayed_image)
            if self.measures_levels and self._is_complete:
                self._contrast.measure_image(self.color_spec, canvas.tiles[0], transform)
            canvas.set_display_style(self._compute_style(canvas.tiles[0], transform))
            self.updated.emit()

    def _compute_style(self, tile: Tile, transform: ValueTransform) -> DisplayStyle:
        """Return the style of the displayed `tile`, with levels in the units of `transform`."""
        return self._contrast.compute_style(self.color_spec, tile, transform)

    def _read_visible_detail(self) -> None:
        """Read the visible part of a long line, or of a large image if the zoom needs more than its overview."""
        expression, canvas = self.expression, self.pane.canvas
        if expression and self.kind == LINE and expression.shape[0] > statistics.MAX_POINT_COUNT:
            self._read_line(expression)
        elif expression and expression is self._overview_image and self.kind == IMAGE:
            overview_tile, (rows, columns) = canvas.tiles[0], canvas.get_visible_ranges()
            if rows and columns and (rows.step < overview_tile.rows.step or columns.step < overview_tile.columns.step):
                on_result = partial(self._show_tile, expression, self.color_spec, [overview_tile])
                self._submit_read(self._create_banded_read(expression, self.color_spec, rows, columns), on_result)

    # Lines

    def _read_line(self, line: ArrayExpression) -> None:
        """Start reading the curve of `line`. For a long line, read only the envelope of the visible range."""
        is_long = line.shape[0] > statistics.MAX_POINT_COUNT
        indices = self.pane.plot.visible_range if is_long else range(line.shape[0])
        if indices:
            transform = self._contrast.get_value_transform(line)
            self._submit_read(
                partial(statistics.compute_envelope, line, indices, transform), self._show_curve, slow=is_long
            )

    def _show_curve(self, curve: Curve, complete: bool = True) -> None:
        """Plot `curve`. `complete` is unused, since a partial curve is drawn like a final one."""
        self.error = _get_first_error(curve.unreadable_regions)
        self.pane.plot.set_ruler(self._create_rulers(self.expression)[0] if self.expression else None)
        self.pane.plot.show_curve(curve)
        self.pane.set_current_page(self.pane.plot)
        self.updated.emit()

    def _show_curves(self, expression: ArrayExpression, table: CurveTable) -> None:
        """Plot `table`, the values of `expression`, with a curve and an entry in the legend for each column."""
        view, (frame_ruler, value_ruler) = self.pane.curves, self._create_rulers(expression)
        self.error, indices = table.error, expression.ranges[expression.axis_order[1]]
        view.plot.set_ruler(frame_ruler)
        view.show_values(
            table.values, [(index, format_curve_name(value_ruler.coordinates, index)) for index in indices]
        )
        self.pane.set_current_page(view)
        self.updated.emit()

    # Tables and text

    def _read_page(self, rows: range, columns: range) -> None:
        """Read the cells in `rows` and `columns` in the background, and show them in the table."""
        if self.kind == TABLE and (expression := self.expression):

            def read_tile(context: ExecutionContext, _: object) -> Tile:
                """Return the cells in `rows` and `columns` as a tile of unscaled values and unreadable regions."""
                values, unreadable_regions = read_partially(
                    expression.crop((to_slice(rows), to_slice(columns))), self._cache, context
                )
                return Tile(
                    ValueTransform.from_expression(expression).reinterpret_unsigned(values),
                    rows,
                    columns,
                    unreadable_regions,
                )

            def on_result(page: Tile) -> None:
                """Show `page`, record its read error and emit `updated`, unless the expression has changed."""
                if expression is self.expression:
                    self.error = _get_first_error(page.unreadable_regions)
                    self.pane.table.show_page(page)
                    self.updated.emit()

            self._submit_read(read_tile, on_result)

    def _copy_cells(self, rows: range, columns: range, field_slice: slice) -> None:
        """Copy the cells in `rows` and `columns` to the clipboard as TSV.

        `field_slice` selects compound fields. The cells are read in the background. More than `_MAX_COPIED_CELLS`, or a
        failed read, emits `error_reported`.
        """
        if (cell_count := len(rows) * len(columns)) > _MAX_COPIED_CELLS:
            limit = format_count(_MAX_COPIED_CELLS, "cell")
            self.error_reported.emit(f"Only {limit} can be copied at once; got {cell_count:,}. Export them instead.")
        elif self.kind == TABLE and self.expression:
            cells = self.expression.crop((to_slice(rows), to_slice(columns)))
            self._slow_queue.submit(
                "copy",
                lambda context, _: format_tsv(self._read_exact(cells, context), field_slice),
                QApplication.clipboard().setText,
                lambda error: self.error_reported.emit(str(error)),
            )

    def _show_text(self, value: object) -> None:
        """Display the scalar `value`. A string is truncated to `_MAX_TEXT_LENGTH`."""
        if isinstance(value, bytes | str):  # a scalar string is often a multi-line document
            lines = value[:_MAX_TEXT_LENGTH].splitlines()
            text = "\n".join(map(format_value, lines)) + "…" * (len(value) > _MAX_TEXT_LENGTH)
        else:
            text = format_value(value)
        self.pane.show_message(text or "(empty text)", "")
        self.updated.emit()


def _get_first_error(unreadable_regions: tuple[UnreadableRegion, ...]) -> SlabcutError | None:
    """Return the error of the first of `unreadable_regions`, or None if there are none."""
    return unreadable_regions[0].error if unreadable_regions else None
