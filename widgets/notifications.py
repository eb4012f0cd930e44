"""Non-modal messages: the banner, the export progress bar and the welcome page."""

from collections.abc import Callable

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame, QLabel, QProgressBar, QWidget

from slabcut.widgets.controls import (
    STRETCH,
    ElidedLabel,
    create_button,
    create_column,
    create_label,
    create_row,
    create_tool_button,
    set_style_property,
)
from slabcut.widgets.theme import load_icon


class Banner(QFrame):
    """A dismissible message with an optional action button, which is below the text if `narrow` is True."""

    def __init__(self, *, narrow: bool = False) -> None:
        """Create a hidden banner. If `narrow`, the action button is below the text instead of beside it."""

        super().__init__()
        self.label = create_label(wrap=True)
        self.label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.label.setMinimumWidth(1)
        self.action_button = create_button("")
        self.dismiss_button = create_tool_button("Dismiss", icon_name="close")
        self._action_callback: Callable[[], None] = self.hide
        body = (
            create_column(self.label, create_row(self.action_button, STRETCH), spacing=4)
            if narrow
            else create_row(self.label, self.action_button)
        )
        body.setStretchFactor(self.label, 1)
        layout = create_row(body, self.dismiss_button)
        layout.setContentsMargins(10, 4, 4, 4)
        layout.setStretchFactor(body, 1)
        self.setLayout(layout)
        self.dismiss_button.clicked.connect(self.hide)
        self.action_button.clicked.connect(self._run_action)
        self.hide()

    def show_info(self, text: str, action: tuple[str, Callable[[], None]] | None = None) -> None:
        """Display the message `text`. `action` is the label and the callback of an optional button."""
        set_style_property(self, "role", "notice")
        self.label.setText(text)
        self.action_button.setVisible(action is not None)
        if action:
            self.action_button.setText(action[0])
            self._action_callback = action[1]
        self.show()

    def show_error(self, text: str, action: tuple[str, Callable[[], None]] | None = None) -> None:
        """Display `text` styled as an error. `action` is the label and the callback of an optional button."""
        self.show_info(text, action)
        set_style_property(self, "role", "error")

    def _run_action(self) -> None:
        """Hide the banner, and call the callback of its action button."""
        self.hide()
        self._action_callback()


class JobBar(QWidget):
    """The description, progress bar and cancel button of the running export."""

    def __init__(self) -> None:
        """Create the label, progress bar and cancel button, hidden until `show_progress` is called."""
        super().__init__()
        self.label = ElidedLabel("")
        self.progress_bar = QProgressBar(maximum=1000, textVisible=False)
        self.progress_bar.setFixedWidth(120)
        self.cancel_button = create_tool_button("Cancel this export", icon_name="close")
        self.setLayout(create_row(self.label, self.progress_bar, self.cancel_button))
        self.hide()

    def show_progress(self, text: str, fraction: float) -> None:
        """Display `text` and the completed `fraction`, from 0 to 1."""
        self.label.setText(text)
        self.progress_bar.setValue(round(1000 * fraction))
        self.show()


class WelcomePage(QWidget):
    """The page that is displayed while no file is open."""

    def __init__(self) -> None:
        """Create the logo, the hint and the buttons that open a file or the demo."""
        super().__init__()
        logo = QLabel(pixmap=load_icon("slabcut").pixmap(88, 88))
        self.open_button = create_button("Open a file…", "primary")
        self.demo_button = create_button("Try the demo")
        labels = [
            logo,
            create_label("slabcut", "title"),
            create_label("Drop an HDF5, netCDF, Zarr or TIFF file here. Draw a region, and export it.", "muted"),
        ]
        for widget in labels:
            widget.setAlignment(Qt.AlignmentFlag.AlignCenter)
        button_row = create_row(STRETCH, self.open_button, self.demo_button, STRETCH)
        self.setLayout(create_column(STRETCH, *labels, button_row, STRETCH, spacing=14))
