"""The light and dark themes, and the icons, which are a gray that is legible in both."""

from string import Template

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QIcon, QPainter, QPalette
from PySide6.QtWidgets import QApplication

from slabcut.resources import RESOURCE_DIRECTORY, THEMES

_Role = QPalette.ColorRole
_PALETTE_ROLES = {
    "window": (_Role.Window, _Role.AlternateBase),
    "base": (_Role.Base,),
    "button": (_Role.Button, _Role.ToolTipBase),
    "canvas": (_Role.Dark,),
    "line": (_Role.Mid,),
    "text": (_Role.WindowText, _Role.Text, _Role.ButtonText, _Role.ToolTipText),
    "muted": (_Role.PlaceholderText,),
    "accent": (_Role.Highlight, _Role.Link),
    "error": (_Role.BrightText,),
    "error_background": (_Role.LinkVisited,),
}


def apply_theme(name: str) -> None:
    """Apply the theme `name` ("light" or "dark") to the application.

    Any other name selects the system's color scheme.
    """
    application = QApplication.instance()
    assert isinstance(application, QApplication)
    if name not in THEMES:
        name = "dark" if application.styleHints().colorScheme() == Qt.ColorScheme.Dark else "light"
    colors = THEMES[name]
    style_sheet = Template((RESOURCE_DIRECTORY / "style.qss").read_text("utf-8")).substitute(
        colors, icons=(RESOURCE_DIRECTORY / "icons").as_posix()
    )
    if style_sheet == application.styleSheet():
        return  # restyling every widget takes a quarter of a second
    palette = QPalette(QColor(colors["button"]), QColor(colors["window"]))
    for key, roles in _PALETTE_ROLES.items():
        for role in roles:
            palette.setColor(role, QColor(colors[key]))
    for role in _PALETTE_ROLES["text"]:
        palette.setColor(QPalette.ColorGroup.Disabled, role, QColor(colors["muted"]))
    palette.setColor(_Role.HighlightedText, QColor("white"))
    if not application.styleSheet():
        application.setStyle("Fusion")
    application.setPalette(palette)
    application.setStyleSheet(style_sheet)


def get_color(name: str) -> QColor:
    """Return the current theme's color for `name`, a key of `_PALETTE_ROLES`."""
    return QApplication.palette().color(_PALETTE_ROLES[name][0])


def load_icon(name: str) -> QIcon:
    """Load the icon `resources/icons/<name>.svg`."""
    return QIcon(str(RESOURCE_DIRECTORY / "icons" / f"{name}.svg"))


def load_action_icon(name: str) -> QIcon:
    """Load the icon `name` with a translucent disabled variant. Qt's own is brighter than the icon in a dark theme."""
    normal_pixmap = load_icon(name).pixmap(36, 36)
    icon, disabled_pixmap = QIcon(normal_pixmap), normal_pixmap.copy()
    with QPainter(disabled_pixmap) as painter:
        painter.setCompositionMode(QPainter.CompositionMode.CompositionMode_DestinationIn)
        painter.fillRect(disabled_pixmap.rect(), QColor(0, 0, 0, 90))
    icon.addPixmap(disabled_pixmap, QIcon.Mode.Disabled)
    return icon


def load_row_icon(name: str) -> QIcon:
    """Load the icon `name` for an item view, with a white variant that matches the text of selected rows."""
    normal_pixmap = load_icon(name).pixmap(32, 32)
    icon, selected_pixmap = QIcon(normal_pixmap), normal_pixmap.copy()
    with QPainter(selected_pixmap) as painter:
        painter.setCompositionMode(QPainter.CompositionMode.CompositionMode_SourceIn)
        painter.fillRect(selected_pixmap.rect(), QColor("white"))
    icon.addPixmap(selected_pixmap, QIcon.Mode.Selected)
    return icon
