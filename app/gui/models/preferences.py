"""The user's preferences, which persist in the settings."""

import contextlib
from typing import Any, NamedTuple

from PySide6.QtCore import QSettings

from slabcut.engine.runtime.thread_pool import get_core_count

THEME_OPTIONS = {"System": "system", "Light": "light", "Dark": "dark"}
DEVICE_OPTIONS = {"Automatic": "auto", "CPU": "cpu", "GPU (CUDA)": "cuda"}
CACHE_MEBIBYTES_RANGE = range(64, 2**20 + 1)
USABLE_CORE_COUNT = get_core_count()  # read before a preference lowers it


class Preferences(NamedTuple):
    """The preferences. Each field is stored under its name."""

    theme: str = "system"
    device: str = "auto"
    cache_mebibytes: int = 1024
    thread_count: int = 0
    """The threads that decode and encode, or 0 for one on each usable core."""

    @classmethod
    def from_settings(cls, settings: QSettings) -> "Preferences":
        """Read the preferences from `settings`. One that is missing or invalid gets its default."""
        valid_values = (
            THEME_OPTIONS.values(),
            DEVICE_OPTIONS.values(),
            CACHE_MEBIBYTES_RANGE,
            range(USABLE_CORE_COUNT + 1),
        )
        values: dict[str, Any] = {}
        for (name, default), options in zip(cls._field_defaults.items(), valid_values, strict=True):
            with contextlib.suppress(TypeError, ValueError):
                if (value := type(default)(settings.value(name, default))) in options:
                    values[name] = value
        return cls(**values)
