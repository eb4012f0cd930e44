"""Connects the list of named regions, and their outlines on the images, to the document."""

from functools import partial

from PySide6.QtCore import QObject

from slabcut.app.gui.controllers.cut.editor import CutController
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.document import Document
from slabcut.engine.editing import named_regions
from slabcut.engine.editing.cut import Cut
from slabcut.resources import get_region_color
from slabcut.widgets.cut_editor.axis_row import CutEdit
from slabcut.widgets.viewer.roi import Region
from slabcut.widgets.viewer.roi_canvas import RegionOutline
from slabcut.widgets.viewer.viewer_area import ViewerArea


class NamedRegionController(QObject):
    """Adds, selects, renames, hides and deletes named regions, each as an undo step, and displays them."""

    def __init__(self, document: Document, viewer: ViewerController, area: ViewerArea, editor: CutController) -> None:
        """Send the edits from the list and the canvases of `area` to `editor`, and display the cut of `document`.

        `viewer` supplies the axes that each pane displays.
        """
        super().__init__()
        self._document, self._viewer, self._area, self._editor = document, viewer, area, editor
        self._list = region_list = area.display.region_list
        self._canvases = dict(zip((viewer.source, *viewer.sections), area.canvases, strict=True))
        viewer.refreshed.connect(self._show_regions)
        document.changed.connect(self._show_regions)
        document.commit_requested.connect(region_list.commit_input)
        region_list.add_button.clicked.connect(self.add_region)
        region_list.selected.connect(self._select_region)
        region_list.renamed.connect(self._rename_region)
        region_list.visibility_changed.connect(
            lambda index, is_visible: self._apply_edit(partial(named_regions.set_region_visible, index, is_visible))
        )
        region_list.delete_requested.connect(
            lambda index: self._apply_edit(partial(named_regions.remove_region, index))
        )
        for canvas in self._canvases.values():
            canvas.outline_pressed.connect(self._select_region)
            canvas.new_region_started.connect(lambda: editor.apply_drag(lambda cut: named_regions.add_region(cut, ())))

    @property
    def _displayed_axes(self) -> list[int]:
        """The source axes that the source pane and the orthogonal panes display."""
        return sorted({axis for controller in self._canvases for axis in self._viewer.planes.get(controller, ())[:2]})

    def add_region(self) -> None:
        """Name the current region or, if it has a name, add a copy of it that is shifted along the image's columns."""
        plane_axes = self._viewer.planes.get(self._viewer.source, [])[:2]

        def add_shifted_region(cut: Cut) -> Cut:
            """Return `cut` with one more region, which is active."""
            new_cut, axis = named_regions.add_region(cut, self._displayed_axes), plane_axes[-1]
            if cut.regions is None or axis not in cut.regions.axes:
                return new_cut
            (begin, end), extent = cut.get_bounds(axis), cut.shape[axis]
            shift = min(end - begin, extent - end) or -min(end - begin, begin)
            return new_cut.with_bounds(axis, begin + shift, end + shift)

        if plane_axes:
            self._apply_edit(add_shifted_region)

    def select_next_region(self) -> None:
        """Make the next region of the list active, or the first after the last."""
        if (state := self._document.state) and (regions := state.cut.regions):
            self._select_region((regions.active_index + 1) % len(regions.items))

    def _select_region(self, index: int) -> None:
        """Make the region `index` active, and have the orthogonal panes pass through it."""
        self._apply_edit(partial(named_regions.select_region, index))
        self._viewer.move_crosshair_into_region()

    def _apply_edit(self, change: CutEdit) -> None:
        """Apply the text that is being typed, which belongs to the regions as they are, and then `change`."""
        self._document.commit_input()
        self._editor.apply_edit(change)

    def _rename_region(self, index: int, text: str) -> None:
        """Give the region `index` the name `text`, and return the keyboard to the image unless it is rejected."""
        field, state = self._list.rows[index].name_field, self._document.state
        if state and state.cut.regions and index < len(state.cut.regions.items):
            self._editor.apply_edit(partial(named_regions.rename_region, index, text), field)
            if field.hasFocus() and not self._document.has_invalid_input:
                self._area.source.setFocus()

    def _show_regions(self) -> None:
        """Update the list, and the outlines on the source pane and the orthogonal panes."""
        state = self._document.state
        regions = state.cut.regions if state else None
        self._list.setVisible(bool(regions or self._displayed_axes))
        if not self._document.has_invalid_input:
            self._list.show_regions(regions)
        cuts = named_regions.list_region_cuts(state.cut) if state and regions else []
        for controller, canvas in self._canvases.items():
            axes = self._viewer.planes.get(controller, [])
            outlines = [
                RegionOutline(
                    item.name, get_region_color(item.color_index), Region(*map(cut.get_bounds, axes)), item.is_visible
                )
                for item, cut in zip(regions.items if regions else (), cuts, strict=True)
                if len(axes) == 2 and max(axes) < len(cut.axes)
            ]
            canvas.show_outlines(outlines, regions.active_index if regions else 0)
