"""Starts the Qt application."""

import gc
import os
import sys
import warnings

from slabcut.app.gui.probing import worker_pool
from slabcut.engine.codecs.native import jit
from slabcut.engine.errors import DeviceWarning, SlabcutError
from slabcut.engine.runtime.signals import set_stop_handler

_GIL_SWITCH_SECONDS = 0.0005  # the event loop acquires the GIL many times per frame, and waits this long each time


def run_application(sources: list[str], demo: bool, concat_axis: str | None = None) -> int:
    """Open `sources`, and the demo if `demo`, in a new window. With `concat_axis`, the sources are joined along it.

    Return the exit status once the window closes. Raise `SlabcutError` if there is no display, or if Qt cannot be
    loaded.
    """
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))):
        raise SlabcutError("There is no display for the window. `slabcut info` and `slabcut export` need none.")
    worker_pool.fork_worker()  # before Qt starts its threads
    gc.disable()  # collections during the imports and the construction would find nothing to free
    try:
        from PySide6.QtCore import QSettings, QTimer
        from PySide6.QtWidgets import QApplication
    except ImportError as error:
        gc.enable()
        raise SlabcutError(
            f"Qt cannot be loaded: {error}. docs/install.md lists the system libraries that it needs."
        ) from None
    from slabcut.app.gui.main_window import MainWindow
    from slabcut.widgets.theme import apply_theme

    warnings.simplefilter("ignore", DeviceWarning)  # the banner displays these warnings
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    jit.restrict_loading_to_background()
    application = QApplication(["slabcut"])
    window = MainWindow(QSettings("slabcut", "slabcut"))
    application.styleHints().colorSchemeChanged.connect(lambda: apply_theme(window.preferences.values.theme))
    if concat_axis is None:
        window.series_opener.open_separately(sources)
    else:
        window.series_opener.open_series(sources, concat_axis)
    if demo:
        window.open_demo()
    window.show()
    gc.freeze()  # a full collection over everything imported so far would stall the event loop
    gc.enable()

    set_stop_handler(lambda *_: QTimer.singleShot(0, application.closeAllWindows))
    signal_timer = QTimer(interval=200)  # signal handlers run only while Python code executes
    signal_timer.timeout.connect(lambda: None)
    signal_timer.start()
    return application.exec()
