"""Runs the export of one dataset on the export queue's thread."""

import threading
import time

from slabcut.app.gui.controllers.export.export_request import ExportRequest
from slabcut.app.gui.models.document import Dataset
from slabcut.app.gui.probing import probe, read_attributes, read_tree
from slabcut.engine import Recipe
from slabcut.engine.export import ExportReport, ProgressCallback
from slabcut.engine.formats.output_spec import NEXUS
from slabcut.widgets.dialogs.export_dialog import ExportForm

_LARGE_EXPORT_BYTES = 2**27
_DIALOG_CLOSE_DELAY_SECONDS = 0.03


def export_dataset(
    dataset: Dataset,
    request: ExportRequest,
    recipe: Recipe,
    form: ExportForm,
    device: str,
    progress: ProgressCallback,
    cancel: threading.Event | None,
) -> ExportReport:
    """Export `recipe` of `dataset` as `request` and `form` say, on `device` and with `progress` and `cancel`."""
    if request.view.nbytes > _LARGE_EXPORT_BYTES:  # leave the GIL to the closing dialog; the delay is negligible
        time.sleep(_DIALOG_CLOSE_DELAY_SECONDS)
    probe(*dataset.location, read_attributes, dict(dataset.options))
    if form.format is NEXUS:  # its writer reads the rest of the entry
        probe(*dataset.location, read_tree, dict(dataset.options))
    if series := dataset.joined_series:
        recipe = recipe.with_concat_axis(series.concat_axis)
    # A separate view lets the user switch datasets during the export.
    with dataset.open_new_view(device) as source:
        return source.apply(recipe).export(form.output, progress=progress, cancel=cancel, **request.options)
