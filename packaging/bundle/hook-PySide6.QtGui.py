"""Bundle only the Qt plugins that slabcut uses. The others depend on GTK and on GPL-only parts of Qt."""

import re

from PyInstaller.utils.hooks.qt import add_qt6_dependencies

_USED_PLUGIN_PATTERN = re.compile(
    r"/platforms/libq(xcb|wayland|offscreen)|/platformthemes/libqxdg|/platforminputcontexts/lib(compose|ibus)"
    r"|/iconengines/|/imageformats/libqsvg|/wayland-decoration-client/|/libxdg-shell"
)

hiddenimports, _plugins, datas = add_qt6_dependencies(__file__)
binaries = [(source, directory) for source, directory in _plugins if _USED_PLUGIN_PATTERN.search(source)]
