"""Applies and stores the preferences, and shows their dialog."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import QObject, QSettings, Signal
from PySide6.QtWidgets import QWidget

from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.preferences import (
    CACHE_MEBIBYTES_RANGE,
    DEVICE_OPTIONS,
    THEME_OPTIONS,
    USABLE_CORE_COUNT,
    Preferences,
)
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine.runtime.thread_pool import set_core_count
from slabcut.widgets.theme import apply_theme

if TYPE_CHECKING:
    from slabcut.widgets.dialogs.preferences_dialog import PreferencesDialog


class PreferencesController(QObject):
    """Holds the preferences in `values`, and emits `changed` after one of them was applied."""

    changed = Signal()

    def __init__(self, window: QWidget, settings: QSettings, viewer: ViewerController, queues: TaskQueues) -> None:
        """Apply the preferences in `settings` to the cache of `viewer` and to `queues`.

        `window` owns the dialog, and applies the initial theme.
        """
        super().__init__(window)
        self._window, self._settings, self._viewer, self._queues = window, settings, viewer, queues
        self.values = Preferences.from_settings(settings)
        self._apply_values(Preferences(theme=self.values.theme))

    def set_value(self, name: str, value: Any) -> None:
        """Apply and store `value` as the field `name` of `Preferences`."""
        old_values, self.values = self.values, self.values._replace(**{name: value})
        if self.values != old_values:
            self._settings.setValue(name, value)
            self._apply_values(old_values)
            self.changed.emit()

    def is_annotation_visible(self, name: str) -> bool:
        """Return False if the settings say that the user turned off the field `name` of `Annotations`."""
        return bool(self._settings.value(f"annotations/{name}") != "hidden")

    def save_annotation_visible(self, name: str, visible: bool) -> None:
        """Store whether the field `name` of `Annotations` is `visible`."""
        self._settings.setValue(f"annotations/{name}", "visible" if visible else "hidden")

    def restore_defaults(self) -> None:
        """Apply and store the default of every preference."""
        for name, value in Preferences._field_defaults.items():
            self.set_value(name, value)

    def _apply_values(self, old_values: Preferences) -> None:
        """Apply the preferences that differ from `old_values`."""
        values = self.values
        if values.theme != old_values.theme:
            apply_theme(values.theme)
        if values.thread_count != old_values.thread_count:
            set_core_count(values.thread_count or USABLE_CORE_COUNT)
        self._queues.set_device(values.device)
        self._viewer.cache.budget_bytes = values.cache_mebibytes * 2**20
        if values.device != old_values.device or values.cache_mebibytes < old_values.cache_mebibytes:
            self._viewer.reload_panes()

    @cached_property
    def dialog(self) -> "PreferencesDialog":
        """The dialog, which is created on first access. It offers a cache of up to the machine's memory."""
        import psutil

        from slabcut.widgets.dialogs.preferences_dialog import PreferencesDialog

        max_mebibytes = max(psutil.virtual_memory().total // 2**20, self.values.cache_mebibytes)
        cache_sizes = range(CACHE_MEBIBYTES_RANGE.start, min(max_mebibytes + 1, CACHE_MEBIBYTES_RANGE.stop))
        dialog = PreferencesDialog(self._window, THEME_OPTIONS, DEVICE_OPTIONS, cache_sizes, USABLE_CORE_COUNT)
        dialog.show_values(self.values._asdict())
        dialog.changed.connect(self.set_value)
        dialog.defaults_requested.connect(self.restore_defaults)
        self.changed.connect(lambda: dialog.show_values(self.values._asdict()))
        return dialog

    def show_dialog(self) -> None:
        """Open the preferences dialog."""
        self.dialog.open()
