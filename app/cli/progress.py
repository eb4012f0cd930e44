"""The progress line on a terminal."""

import contextlib
import sys
import time
from typing import Self

_REFRESH_INTERVAL_SECONDS = 0.2


def _write_text(text: str) -> None:
    """Write `text` to standard error at once, with no newline."""
    with contextlib.suppress(OSError):  # a closed terminal must not fail the job
        print(text, end="", file=sys.stderr, flush=True)


class ProgressLine:
    """A line of standard error that is overwritten in place. As a context manager, it is cleared on exit."""

    def __init__(self) -> None:
        """Start with an empty line. A refresh is never due unless standard error is a terminal."""
        self._is_enabled = sys.stderr.isatty()
        self._last_draw_time = time.monotonic()
        self._width = 0

    @property
    def is_refresh_due(self) -> bool:
        """True if standard error is a terminal and `_REFRESH_INTERVAL_SECONDS` have passed since the last draw."""
        return self._is_enabled and time.monotonic() - self._last_draw_time >= _REFRESH_INTERVAL_SECONDS

    def show_text(self, text: str) -> None:
        """Replace the line with `text`."""
        # Spaces erase the old text, because the classic Windows console would print an escape code.
        _write_text(f"\r{text:<{self._width}}")
        self._last_draw_time, self._width = time.monotonic(), len(text)

    def clear(self) -> None:
        """Erase the line, if any text was drawn."""
        if self._width:
            _write_text(f"\r{'':<{self._width}}\r")
            self._width = 0

    def __enter__(self) -> Self:
        """Return this line, which is erased when the `with` block ends."""
        return self

    def __exit__(self, *_: object) -> None:
        """Erase the line. Exceptions propagate."""
        self.clear()
