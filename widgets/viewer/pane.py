"""A titled pane that displays an image, a plot, a table or a message."""

from functools import cached_property
from typing import TYPE_CHECKING

from PySide6.QtCore import QSizeF, Qt, QTimer, Signal
from PySide6.QtGui import QAction, QResizeEvent
from PySide6.QtWidgets import QGridLayout, QProgressBar, QSizePolicy, QStackedWidget, QWidget

from slabcut.widgets.controls import (
    STRETCH,
    ElidedLabel,
    create_column,
    create_label,
    create_row,
    create_tool_button,
    set_style_property,
)
from slabcut.widgets.notifications import Banner
from slabcut.widgets.viewer.image_canvas import ImageCanvas
from slabcut.widgets.viewer.table import ValueTable

if TYPE_CHECKING:
    from slabcut.widgets.viewer.curve_view import CurveView
    from slabcut.widgets.viewer.plot import Plot

_BUSY_DELAY_MILLISECONDS = 250
_MIN_CAPTION_DIGITS = 16


class Pane(QWidget):
    """A header with `title` and `controls`, above one page: `canvas`, a plot, curves, a table or a message.

    The pane itself takes the keyboard focus, so the frame keys work on every page.
    """

    cancel_requested = Signal()
    plot_created = Signal()
    curves_created = Signal()

    def __init__(self, title: str, canvas: ImageCanvas, *controls: QWidget) -> None:
        """Create a pane with `title` and `controls` in its header, and `canvas` as its image page."""
        super().__init__()
        self.canvas = canvas
        self.table = ValueTable()
        self.message = create_label(wrap=True)
        self.message.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.message.setMargin(20)
        self.message.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.message.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.title = create_label(title, "heading")
        self.caption = ElidedLabel()
        self.caption.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.stop_button = create_tool_button("Stop reading (Esc)", icon_name="close")
        self.stop_button.clicked.connect(self.cancel_requested)
        self.progress_bar = QProgressBar(maximum=0, textVisible=False)
        self.progress_bar.setFixedWidth(48)
        self._progress_label = create_label(role="muted")
        self.busy_indicator = QWidget()
        self.busy_indicator.setLayout(create_row(self._progress_label, self.progress_bar, self.stop_button, spacing=2))
        self.busy_indicator.hide()
        self._busy_timer = QTimer(self, singleShot=True, interval=_BUSY_DELAY_MILLISECONDS)
        self._busy_timer.timeout.connect(self.busy_indicator.show)

        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.message.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self._stack = QStackedWidget()
        self._stack.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)  # the table is wide
        for page in (self.message, canvas, self.table):
            self._stack.addWidget(page)
        self._header = header = QWidget()
        self._controls = QWidget()
        self._controls.setLayout(create_row(*controls))
        header_layout = create_row(self.title, self.caption, self.busy_indicator, self._controls)
        header_layout.setStretchFactor(self.caption, 1)
        header.setLayout(header_layout)
        header.setFixedHeight(self.fontMetrics().height() + 8)
        header.setProperty("role", "compact")
        # The banner overlays the page, so the image does not shift when the banner appears during stepping.
        self.banner, page_layout = Banner(narrow=True), QGridLayout()
        page_layout.addWidget(self._stack, 0, 0)
        page_layout.addLayout(create_column(STRETCH, self.banner, margin=6), 0, 0)
        self.setLayout(create_column(header, page_layout, spacing=0))

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Hide the header's controls if they would leave no room for the caption, as beside orthogonal panes."""
        caption_width = self.width() - self.title.sizeHint().width() - self._controls.sizeHint().width()
        self._controls.setVisible(caption_width >= self.fontMetrics().horizontalAdvance("0" * _MIN_CAPTION_DIGITS))

    def get_image_padding(self) -> QSizeF:
        """Return how much larger than its fitted image the pane is, at the least."""
        return QSizeF(0, self._header.height()).grownBy(self.canvas.margins)

    @cached_property
    def plot(self) -> "Plot":
        """The plot page.

        It is created on first access, because importing pyqtgraph is slow. Creating it emits `plot_created`.
        """
        from slabcut.widgets.viewer.plot import Plot

        self.__dict__["plot"] = plot = Plot()  # cache it first, because receivers of `plot_created` access it
        plot.view.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self._stack.addWidget(plot)
        self.plot_created.emit()
        return plot

    @cached_property
    def curves(self) -> "CurveView":
        """The page of curves with a legend. It is created on first access, which emits `curves_created`."""
        from slabcut.widgets.viewer.curve_view import CurveView

        self.__dict__["curves"] = view = CurveView()
        self._stack.addWidget(view)
        self.curves_created.emit()
        return view

    @property
    def current_page(self) -> QWidget:
        """The displayed page: the canvas, the plot, the table or the message label."""
        return self._stack.currentWidget() or self.message

    def set_current_page(self, page: QWidget) -> None:
        """Display `page`, which is this pane's canvas, plot, table or message label."""
        self._stack.setCurrentWidget(page)

    def add_shortcut(self, action: QAction) -> None:
        """Activate the shortcut of `action` only while the pane itself has the focus, not its table or header."""
        action.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)
        self.addAction(action)

    def zoom_to_fit(self) -> None:
        """Reset the zoom of the plot if it is displayed, and otherwise that of the image canvas."""
        if self.current_page is self.__dict__.get("curves"):
            self.curves.plot.zoom_to_fit()
        else:
            (self.plot if self.current_page is self.__dict__.get("plot") else self.canvas).zoom_to_fit()

    def show_message(self, text: str, role: str = "muted") -> None:
        """Switch to the message page and display `text`. `role` selects its rule in the style sheet."""
        self.message.setText(text)
        set_style_property(self.message, "role", role)
        self.set_current_page(self.message)

    def set_busy(self, busy: bool) -> None:
        """Show the busy indicator after a delay if `busy`, so that fast reads do not flicker. Otherwise hide it."""
        self._busy_timer.stop()
        if busy:
            self._busy_timer.start()
        else:
            self.busy_indicator.hide()
            self.show_progress(None)

    def show_progress(self, fraction: float | None) -> None:
        """Display the completed `fraction` of the read in the busy indicator at once. None means unknown."""
        self.progress_bar.setMaximum(0 if fraction is None else 100)
        self.progress_bar.setValue(int(100 * (fraction or 0)))
        self._progress_label.setText("" if fraction is None else f"{int(100 * fraction)}% ")
        if fraction is not None:
            self.busy_indicator.show()
