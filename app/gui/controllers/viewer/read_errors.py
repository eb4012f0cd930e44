"""Reports unreadable source data in the source pane's banner."""

from collections.abc import Callable
from functools import partial

from slabcut.app.gui.controllers.viewer.pane import PaneController
from slabcut.app.gui.models.document import Document
from slabcut.engine import MissingDataError, OutsideDataError

ALLOW_MISSING, ALLOW_OUTSIDE = "allow_missing", "allow_outside"
_ERROR_ACTIONS = {MissingDataError: ("Use fill values", ALLOW_MISSING), OutsideDataError: ("Allow it", ALLOW_OUTSIDE)}
_FILL_VALUE_NOTICE = "Missing parts read as the fill value, here and in exports."


class ReadErrorNotifier:
    """Shows the read error of the `source` pane, with a button for the open option that resolves it, if any."""

    def __init__(
        self, document: Document, source: PaneController, set_open_option: Callable[[str, bool], None]
    ) -> None:
        """Update the banner of the `source` pane whenever it displays new data of `document`.

        The banner's button calls `set_open_option` with a keyword of `open_dataset` and its new value.
        """
        self._document, self._source, self._set_open_option = document, source, set_open_option
        self._last_message = ""
        source.updated.connect(self._update_banner)

    def _update_banner(self) -> None:
        """Show the current read error, or else the notice that fill values are in use, or hide the banner."""
        error, dataset, banner = self._source.error, self._document.dataset, self._source.pane.banner
        action = next((action for error_type, action in _ERROR_ACTIONS.items() if isinstance(error, error_type)), None)
        uses_fill_values = bool(self._source.kind) and dataset is not None and ALLOW_MISSING in dataset.options
        # A pane without data displays the error itself, so the banner is then needed only for its button.
        text = str(error) if error and (action or self._source.kind) else _FILL_VALUE_NOTICE * uses_fill_values
        if not text:
            banner.hide()
        elif text == self._last_message:  # the user may have dismissed the banner
            return
        elif error:
            banner.show_error(text, action and (action[0], partial(self._set_open_option, action[1], True)))
        else:
            banner.show_info(text, ("Stop", partial(self._set_open_option, ALLOW_MISSING, False)))
        self._last_message = text
