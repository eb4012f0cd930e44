"""Splitters for panels that can be resized and collapsed."""

from typing import NamedTuple

from PySide6.QtCore import QEvent, QObject, Qt, Signal
from PySide6.QtWidgets import QSplitter, QWidget

HANDLE_WIDTH = 5


class PanelState(NamedTuple):
    """The extent of a panel across its handle, and whether it is collapsed."""

    size: float = 0
    """Pixels, or below 1 a fraction of the splitter. With 0 the panel follows its size hint."""
    is_collapsed: bool = False


class PanelSplitter(QSplitter):
    """A `panel` at one edge of a main widget. The panel keeps its size, and the main widget takes the rest.

    The user collapses the panel. That is independent of hiding it, which its controller does while it has no content.
    """

    expanded_changed = Signal(bool)

    def __init__(self, main_widget: QWidget, panel: QWidget, edge: Qt.Edge, default_size: float = 0) -> None:
        """Put `panel` at `edge` of `main_widget`. `default_size` is a `PanelState.size`."""
        is_horizontal = edge in (Qt.Edge.LeftEdge, Qt.Edge.RightEdge)
        super().__init__(Qt.Orientation.Horizontal if is_horizontal else Qt.Orientation.Vertical)
        self.panel = panel
        self.state = self.default_state = PanelState(default_size)
        self._panel_index = int(edge in (Qt.Edge.RightEdge, Qt.Edge.BottomEdge))
        self._fraction_scale = 1.0
        self.addWidget(main_widget)
        self.insertWidget(self._panel_index, panel)
        self.setHandleWidth(HANDLE_WIDTH)
        self.setCollapsible(1 - self._panel_index, False)
        self.setStretchFactor(1 - self._panel_index, 1)
        self.splitterMoved.connect(self._on_handle_moved)
        self._size_before_drag = default_size
        self.handle(1).installEventFilter(self)

    def set_state(self, state: PanelState) -> None:
        """Resize, collapse or expand the panel to `state`. Emit `expanded_changed` if it collapses or expands."""
        old_state, self.state = self.state, state
        self._apply_state()
        if state.is_collapsed != old_state.is_collapsed:
            self.panel.setEnabled(not state.is_collapsed)  # Qt only moves it off screen, where Tab would still reach it
            self.expanded_changed.emit(not state.is_collapsed)

    def set_expanded(self, is_expanded: bool) -> None:
        """Collapse the panel or, if `is_expanded`, give it its previous size."""
        self.set_state(self.state._replace(is_collapsed=not is_expanded))

    def set_fraction_scale(self, scale: float) -> None:
        """Multiply a size that is a fraction by `scale` from now on, without changing `state`."""
        self._fraction_scale = scale
        self._apply_state()

    def _on_handle_moved(self) -> None:
        """Record the size that the user dragged the panel to, in the same terms as the default size."""
        size: float = self.sizes()[self._panel_index]
        if 0 < self.default_state.size < 1:
            size = min(0.99, size / sum(self.sizes()) / self._fraction_scale)
        self.set_state(PanelState(size or self._size_before_drag, is_collapsed=not size))

    def _apply_state(self) -> None:
        """Divide the splitter's extent according to `state`, within the minimum sizes of both widgets."""
        if self.panel.isHidden():
            return
        is_horizontal = self.orientation() == Qt.Orientation.Horizontal
        total = (self.width() if is_horizontal else self.height()) - self.handleWidth()
        size = self.state.size or (self.panel.sizeHint().width() if is_horizontal else self.panel.sizeHint().height())
        size = (
            0 if self.state.is_collapsed else max(1, round(size * self._fraction_scale * total if size < 1 else size))
        )
        sizes = [size, max(1, total - size)][:: -1 if self._panel_index else 1]
        if sizes != self.sizes():
            self.setSizes(sizes)

    def event(self, event: QEvent) -> bool:
        """Handle `event` as `QSplitter` does, and apply `state` again after the size or the size hints changed."""
        is_handled = super().event(event)
        if event.type() in (QEvent.Type.Resize, QEvent.Type.LayoutRequest, QEvent.Type.Show):
            self._apply_state()
        return is_handled

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """Record the size at a press on the handle, and collapse or expand on a double click. Return False."""
        if event.type() == QEvent.Type.MouseButtonPress:
            self._size_before_drag = self.state.size
        elif event.type() == QEvent.Type.MouseButtonDblClick:
            self.set_expanded(self.state.is_collapsed)
        return False


class PanelRow(QSplitter):
    """Panels side by side. The row is hidden while all of them are."""

    def __init__(self, *panels: QWidget) -> None:
        """Create a row of `panels`, which share its width equally."""
        super().__init__(childrenCollapsible=False, handleWidth=HANDLE_WIDTH)
        self._panels = panels
        for panel in panels:
            self.addWidget(panel)
            panel.installEventFilter(self)
        self.setSizes([10_000] * len(panels))
        self.hide()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """Show or hide the row when one of its panels is shown or hidden. Return False."""
        if event.type() in (QEvent.Type.ShowToParent, QEvent.Type.HideToParent):
            self.setVisible(not all(panel.isHidden() for panel in self._panels))
        return False
