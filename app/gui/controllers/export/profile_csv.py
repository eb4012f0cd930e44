"""Saves the profile's curve as a CSV file."""

from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
from PySide6.QtWidgets import QFileDialog, QWidget

from slabcut.app.gui.controllers.viewer.profile import ProfileController
from slabcut.app.gui.models.document import Document
from slabcut.app.gui.task_queue import TaskQueue
from slabcut.engine import from_array
from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.index_list import AxisIndices, create_indices, to_index_array
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.preview.values import Curve
from slabcut.engine.types import Array
from slabcut.widgets.notifications import Banner


class ProfileSaver:
    """Writes the exact curve of `profile`, with the coordinates and the frames that the cut of `document` keeps."""

    def __init__(
        self,
        window: QWidget,
        document: Document,
        profile: ProfileController,
        queue: TaskQueue,
        banner: Banner,
        suggest_path: Callable[[str], Path],
    ) -> None:
        """Write on `queue`. `window` owns the dialog, and `banner` shows the outcome.

        `suggest_path` returns the default output path for a file name suffix.
        """
        self._window, self._document, self._profile, self._queue = window, document, profile, queue
        self._banner, self._suggest_path = banner, suggest_path

    def show_dialog(self) -> None:
        """Ask for a path, and save the curve there in the background. An estimated or partial curve is never saved."""
        state, axis, curve, subject = (
            self._document.state,
            self._profile.axis,
            self._profile.exact_curve,
            self._profile.subject,
        )
        kept_indices = None if axis is None else self._document.get_kept_indices(axis)
        if state is None or axis is None or curve is None or kept_indices is None:
            self._banner.show_error("The profile can be saved once it is displayed and complete.")
            return
        default_path, coordinates = str(self._suggest_path("_profile.csv")), state.cut.coordinate_indexes[axis]
        if not (path := QFileDialog.getSaveFileName(self._window, "Save the profile", default_path, "CSV (*.csv)")[0]):
            return
        if not path.lower().endswith(".csv"):
            self._banner.show_error(
                f"The profile is saved as CSV, so its name must end in .csv; got {escape_text(path)}."
            )
            return
        # The file dialog has already confirmed overwriting.
        self._queue.submit(
            object(),
            lambda *_: from_array(_create_records(curve, subject, coordinates, kept_indices)).export(
                path, overwrite=True
            ),
            lambda _: self._banner.show_info(f"Saved the profile as {escape_text(path)}."),
            lambda error: self._banner.show_error(str(error)),
        )


def _create_records(curve: Curve, subject: str, coordinates: CoordinateIndex, kept_indices: AxisIndices) -> Array:
    """Return a record for each point of `curve`, with its index and any of `coordinates`.

    Its value is named `subject`, and "kept" is True if its index is in `kept_indices`.
    """
    columns = {"index": curve.x}
    if coordinates.has_coordinates and coordinates.is_cached:
        unit = "" if coordinates.calendar else coordinates.unit
        name = (coordinates.name or "coordinate") + f" ({unit})" * bool(unit)
        columns[f"{name} coordinate" if name in ("index", "kept", subject) else name] = (
            np.array([coordinates.format_value(index) for index in curve.x.tolist()], h5py.string_dtype())
            if coordinates.calendar or coordinates.is_text
            else np.concatenate(list(coordinates.iter_value_blocks(create_indices(curve.x))))
        )
    columns[f"./{subject}" if subject in ("index", "kept") else subject] = curve.y
    columns["kept"] = (
        np.array([index in kept_indices for index in curve.x.tolist()])
        if isinstance(kept_indices, range)
        else np.isin(curve.x, to_index_array(kept_indices))
    )
    records = np.empty(len(curve.x), [(name, values.dtype) for name, values in columns.items()])
    for name, values in columns.items():
        records[name] = values
    return records
