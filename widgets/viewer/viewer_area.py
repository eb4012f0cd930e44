"""The central area of the window, which lays out the panes, the display panel and the profile."""

from typing import TYPE_CHECKING

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from slabcut.engine.model.image_axes import ImageAxes
from slabcut.widgets.controls import (
    ValueComboBox,
    create_column,
    create_label,
    create_row,
    create_tool_button,
)
from slabcut.widgets.panel_splitter import PanelRow, PanelSplitter
from slabcut.widgets.viewer.camera_grid import CameraGrid
from slabcut.widgets.viewer.display_panel import DisplayPanel
from slabcut.widgets.viewer.image_canvas import ImageCanvas
from slabcut.widgets.viewer.orthogonal_panes import OrthogonalPanes
from slabcut.widgets.viewer.pane import Pane
from slabcut.widgets.viewer.probe_panel import ProbePanel
from slabcut.widgets.viewer.profile_panel import ProfilePanel
from slabcut.widgets.viewer.roi_canvas import RegionCanvas
from slabcut.widgets.viewer.timeline_panel import TimelinePanel

if TYPE_CHECKING:
    from slabcut.widgets.viewer.plot import Plot


class ViewerArea(QWidget):
    """The source and result panes, two orthogonal section panes, the display panel and the plots."""

    def __init__(self) -> None:
        """Create and lay out the panes, the axis selectors and the panels, with only the source pane displayed."""
        super().__init__()
        initial_options = {"0: W": 0}  # a combo box never shrinks, and an empty one is wide
        self.row_axis = ValueComboBox("The vertical axis of the image", initial_options)
        self.column_axis = ValueComboBox("The horizontal axis of the image", initial_options)
        self.table_button = create_tool_button("Show the values as a table (T)", icon_name="table")
        self.table_button.setCheckable(True)
        self._axis_controls = QWidget()
        row_label, column_label = create_label("↓", "muted"), create_label("→", "muted")
        self._axis_controls.setLayout(create_row(row_label, self.row_axis, column_label, self.column_axis, spacing=3))
        self.canvases = [RegionCanvas() for _ in range(3)]
        self.source = Pane("Source", self.canvases[0], self._axis_controls, self.table_button)
        self.sections = [Pane("", canvas) for canvas in self.canvases[1:]]
        for pane in self.sections:
            pane.canvas.set_annotations(scale_bar=False)  # it would cover a thin section, and the source has one
        self.result = Pane("Result", ImageCanvas())
        self.display = DisplayPanel()
        self.profile = ProfilePanel()

        self.result.hide()
        self.orthogonal_panes = OrthogonalPanes(self.source, self.sections)
        self.line_profile, self.series = ProbePanel(), ProbePanel()
        self.camera_grid, self.timeline = CameraGrid(self.orthogonal_panes, self.source), TimelinePanel()
        self.plots = PanelRow(self.timeline, self.profile, self.line_profile, self.series)
        line_height, digit_width = self.fontMetrics().height(), self.fontMetrics().horizontalAdvance("0")
        result_splitter = PanelSplitter(self.camera_grid, self.result, Qt.Edge.RightEdge, 0.4)
        plots_height = max(8 * line_height + 8, round(0.15 * self.screen().size().height()))
        plots_splitter = PanelSplitter(result_splitter, self.plots, Qt.Edge.BottomEdge, plots_height)
        display_splitter = PanelSplitter(plots_splitter, self.display, Qt.Edge.RightEdge, 25 * digit_width)
        self.splitters = {"result": result_splitter, "plots": plots_splitter, "display": display_splitter}
        self.setLayout(create_column(display_splitter))
        self.orthogonal_panes.sections_toggled.connect(self._narrow_result)
        self.camera_grid.cameras_toggled.connect(self._narrow_result)

        self._is_result_requested = self._is_dragging = False
        for canvas in self.canvases:
            canvas.region_dragged.connect(self._begin_drag)
            canvas.drag_finished.connect(self._finish_drag)
        self.source.plot_created.connect(lambda: self._track_drags(self.source.plot))
        self.source.curves_created.connect(lambda: self._track_drags(self.source.curves.plot))

    def _narrow_result(self) -> None:
        """Give the result pane a smaller share of the width beside sections or cameras, as one of many panes."""
        scale_without_sections = 0.8 if self.camera_grid.has_cameras else 1
        self.splitters["result"].set_fraction_scale(scale_without_sections if self.sections[0].isHidden() else 0.5)

    def _track_drags(self, plot: "Plot") -> None:
        """Track the drags of the bounds in `plot`, which is in the source pane."""
        plot.bounds_dragged.connect(self._begin_drag)
        plot.drag_finished.connect(self._finish_drag)

    def set_result_visible(self, visible: bool) -> None:
        """Show or hide the result pane. During a drag that waits, since it moves the source under the pointer."""
        self._is_result_requested = visible
        if not self._is_dragging and visible == self.result.isHidden():
            self.result.setVisible(visible)

    def _begin_drag(self) -> None:
        """Keep the panes in place until `_finish_drag`."""
        self._is_dragging = True

    def _finish_drag(self) -> None:
        """Apply a `set_result_visible` that was called during the drag."""
        self._is_dragging = False
        self.set_result_visible(self._is_result_requested)

    def set_annotation_visible(self, name: str, visible: bool) -> None:
        """Turn the field `name` of `Annotations` on or off in every pane. The sections have no scale bar."""
        for canvas in (*self.canvases[: 1 if name == "scale_bar" else None], self.result.canvas):
            canvas.set_annotations(**{name: visible})

    def set_label_opacity(self, opacity: float) -> None:
        """Draw the labels in the source, result and section panes at `opacity`, from 0 to 1."""
        for canvas in (*self.canvases, self.result.canvas):
            canvas.set_label_opacity(opacity)

    def zoom_to_fit(self) -> None:
        """Reset the zoom of the source, result, section and camera panes."""
        for pane in (self.source, self.result, *self.sections, *self.camera_grid.panes):
            pane.zoom_to_fit()

    def zoom(self, notches: float) -> None:
        """Zoom the result pane if it has the focus, else the source pane, by `notches` wheel steps."""
        (self.result if self.result.hasFocus() else self.source).canvas.zoom(notches)

    def show_axes(self, options: dict[str, int], axes: ImageAxes) -> None:
        """Fill the row and column selectors with `options` (label to axis), and select those of `axes`.

        Hide the axis controls if `axes.rows` is None, and show them otherwise.
        """
        self._axis_controls.setVisible(axes.rows is not None)
        for combo_box, axis in ((self.row_axis, axes.rows), (self.column_axis, axes.columns)):
            combo_box.set_options(options)
            combo_box.show_value(axis)
