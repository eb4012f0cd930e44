"""The dialogs of the Help menu: the keyboard shortcuts, the manual and About."""

import html
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QAction, QDesktopServices, QImage, QKeySequence, QTextCursor, QTextDocument, QTextTable
from PySide6.QtWidgets import QDialog, QLabel, QMenu, QMenuBar, QTextBrowser, QWidget

from slabcut.widgets.controls import STRETCH, ValueComboBox, create_button, create_column, create_label, create_row
from slabcut.widgets.theme import get_color, load_icon

_PAGE_MARGINS_WIDTH = 80  # pixels: the margins of the manual's dialog and document, and the scroll bar
_MOUSE_GESTURES = {
    "Draw, move or resize the region": "drag",
    "Draw a new region": "Shift+drag",
    "Draw the line of the line profile": "Ctrl+drag",
    "Zoom": "wheel",
    "Pan": "right-drag",
    "Fit to window": "double click",
    "Move the crosshair": "click",
    "Collapse or expand a panel": "double click its edge",
}
_COLUMN_COUNT = 3


class ShortcutsDialog(QDialog):
    """Lists the shortcuts of the actions in a menu bar, and the mouse gestures."""

    def __init__(self, parent: QWidget, menu_bar: QMenuBar) -> None:
        """List the actions of `menu_bar` that have shortcuts, by menu."""
        super().__init__(parent)
        self.setWindowTitle("Keyboard shortcuts")
        menus = menu_bar.findChildren(QMenu, options=Qt.FindChildOption.FindDirectChildrenOnly)
        sections = {menu.title(): dict(map(_describe_action, _iter_shortcut_actions(menu))) for menu in menus}
        sections = {title: rows for title, rows in sections.items() if rows} | {"Mouse": _MOUSE_GESTURES}
        columns: list[list[str]] = [[] for _ in range(_COLUMN_COUNT)]
        for title, rows in sections.items():
            min(columns, key=len).extend(_format_section(title, rows))
        cells = "".join(f"<td><table cellpadding=2>{''.join(rows)}</table></td>" for rows in columns)
        self.browser = QTextBrowser()
        self.browser.setHtml(f"<table width=100% cellpadding=6><tr>{cells}</tr></table>")
        note = create_label("The keys of the Go menu, and those that move the region, need an image to have the focus.")
        self.setLayout(create_column(self.browser, create_row(note, STRETCH, _create_close_button(self)), margin=10))
        self.resize(min(1100, parent.width()), min(720, parent.height()))


def _iter_shortcut_actions(menu: QMenu) -> Iterator[QAction]:
    """Yield the actions of `menu` and of its submenus that have a shortcut, in menu order."""
    submenus = {submenu.menuAction(): submenu for submenu in menu.findChildren(QMenu)}
    for action in menu.actions():
        if action in submenus:
            yield from _iter_shortcut_actions(submenus[action])
        elif action.shortcuts():
            yield action


def _describe_action(action: QAction) -> tuple[str, str]:
    """Return the text of `action` and its shortcuts, without Qt's alternatives on rare keys such as Open and F14."""
    keys = [sequence.toString(QKeySequence.SequenceFormat.NativeText) for sequence in action.shortcuts()]
    common_keys = keys[:1] + [key for key in keys[1:] if re.fullmatch(r"(Ctrl\+|⌘).+|.|F11", key)]
    return action.text().replace("&", "").rstrip("…"), ", ".join(common_keys[:2])


def _format_section(title: str, rows: Mapping[str, str]) -> list[str]:
    """Return the HTML table rows of a heading `title`, followed by the description and the keys in each of `rows`."""
    style = f"color:{get_color('accent').name()}; padding-left:10px"
    return [
        f"<tr><td colspan=2><b>{title.replace('&', '')}</b></td></tr>",
        *(
            f"<tr><td>{html.escape(text)}</td><td style='{style}'>{html.escape(keys)}</td></tr>"
            for text, keys in rows.items()
        ),
        "<tr><td></td></tr>",
    ]


class _PageBrowser(QTextBrowser):
    """A text browser that scales down the images that are wider than its window."""

    def loadResource(self, resource_type: int, name: QUrl | str) -> object:
        """Return the resource `name` of `resource_type`. An image is scaled to fit beside the margins."""
        resource = super().loadResource(resource_type, name)
        if resource_type != QTextDocument.ResourceType.ImageResource:
            return resource
        image, pixel_ratio = QImage.fromData(resource), self.devicePixelRatioF()
        width = min(image.width(), self.window().width() - _PAGE_MARGINS_WIDTH)
        image = image.scaledToWidth(round(width * pixel_ratio), Qt.TransformationMode.SmoothTransformation)
        image.setDevicePixelRatio(pixel_ratio)
        return image


class ManualDialog(QDialog):
    """Displays the Markdown pages of a directory, and follows the links between them."""

    def __init__(self, parent: QWidget, directory: Path, first_page: str) -> None:
        """List the pages of `directory` by their first heading, and display the file `first_page`."""
        super().__init__(parent)
        self.setWindowTitle("slabcut manual")
        self._directory = directory
        titles = {path.read_text("utf-8").partition("\n")[0].lstrip("# "): path.name for path in directory.glob("*.md")}
        self.page_selector = ValueComboBox("The page of the manual", dict(sorted(titles.items())))
        self.browser = _PageBrowser(openLinks=False)
        self.browser.setSearchPaths([str(directory)])
        self.browser.document().setDocumentMargin(16)
        self.browser.anchorClicked.connect(self._follow_link)
        self.page_selector.value_selected.connect(self.show_page)
        header = create_row(self.page_selector, STRETCH, _create_close_button(self))
        self.setLayout(create_column(header, self.browser, margin=10))
        self.resize(min(940, parent.width()), min(860, parent.height()))
        self.show_page(first_page)

    def show_page(self, name: str, anchor: str = "") -> None:
        """Display the page in the file `name`, scrolled to the heading whose link is `anchor`."""
        self.page_selector.show_value(name)
        self.browser.setMarkdown((self._directory / name).read_text("utf-8"))
        document = self.browser.document()
        _pad_tables(document)
        block = document.begin()
        while block.isValid():
            if block.blockFormat().headingLevel():
                cursor, block_format = QTextCursor(block), block.blockFormat()
                block_format.setTopMargin(18)
                cursor.setBlockFormat(block_format)
                if anchor == "".join(c for c in block.text().lower().replace(" ", "-") if c.isalnum() or c in "-_"):
                    self.browser.moveCursor(QTextCursor.MoveOperation.End)  # so that the heading ends up at the top
                    self.browser.setTextCursor(cursor)
                    anchor = ""
            block = block.next()

    def _follow_link(self, url: QUrl) -> None:
        """Display the page and the heading that `url` names, or open a web address in the browser."""
        name = url.path() or self.page_selector.value
        if url.scheme() in ("http", "https"):
            QDesktopServices.openUrl(url)
        elif name.endswith(".md") and (self._directory / name).is_file():
            self.show_page(name, url.fragment())


def _pad_tables(document: QTextDocument) -> None:
    """Give the tables of `document` padded cells instead of borders."""
    for table in document.rootFrame().childFrames():
        if isinstance(table, QTextTable):
            table_format = table.format()
            table_format.setCellPadding(4)
            table_format.setBorder(0)
            table.setFormat(table_format)


class AboutDialog(QDialog):
    """The name, version and license of slabcut, with the versions of its libraries."""

    def __init__(self, parent: QWidget, version: str, library_versions: Mapping[str, str]) -> None:
        """Display the `version` of slabcut, and the `library_versions` by name as text that can be copied."""
        super().__init__(parent)
        self.setWindowTitle("About slabcut")
        self.versions_label = create_label(", ".join(map(" ".join, library_versions.items())), "muted", wrap=True)
        self.versions_label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        labels = [
            QLabel(pixmap=load_icon("slabcut").pixmap(72, 72)),
            create_label(f"slabcut {version}", "title"),
            create_label("See, cut and export chunked, compressed arrays.\nFree software under the MIT license."),
            self.versions_label,
        ]
        for label in labels:
            label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        buttons = create_row(STRETCH, _create_close_button(self), STRETCH)
        self.setLayout(create_column(*labels, buttons, margin=24, spacing=12))


def _create_close_button(dialog: QDialog) -> QWidget:
    """Create a button that closes `dialog`."""
    button = create_button("Close")
    button.clicked.connect(dialog.accept)
    return button
