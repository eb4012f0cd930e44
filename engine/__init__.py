"""The engine: lazy views of HDF5 datasets, packed sequences and arrays. It does not import Qt."""

import importlib
from typing import TYPE_CHECKING

from slabcut.engine.errors import (
    CancelledError,
    DamagedChunkError,
    DeviceError,
    DeviceWarning,
    MissingDataError,
    OutputExistsError,
    OutsideDataError,
    SlabcutError,
    SourceChangedError,
    UsageError,
)

if TYPE_CHECKING:
    from slabcut.engine.api import from_array, grown, open_dataset
    from slabcut.engine.batch.report import BatchError, BatchReport
    from slabcut.engine.batch_api import export_many
    from slabcut.engine.file_api import open_file
    from slabcut.engine.file_view import FileView
    from slabcut.engine.model.layout import Layout
    from slabcut.engine.operators.recipe import Recipe
    from slabcut.engine.series_api import open_file_series, open_series
    from slabcut.engine.view import View

__all__ = [
    "BatchError",
    "BatchReport",
    "CancelledError",
    "DamagedChunkError",
    "DeviceError",
    "DeviceWarning",
    "FileView",
    "Layout",
    "MissingDataError",
    "OutputExistsError",
    "OutsideDataError",
    "Recipe",
    "SlabcutError",
    "SourceChangedError",
    "UsageError",
    "View",
    "export_many",
    "from_array",
    "grown",
    "open_dataset",
    "open_file",
    "open_file_series",
    "open_series",
]

# The module of each lazy export. `slabcut --help` and the window must not wait for the import of h5py.
_MODULES = {
    "BatchError": "batch.report",
    "BatchReport": "batch.report",
    "FileView": "file_view",
    "Layout": "model.layout",
    "Recipe": "operators.recipe",
    "View": "view",
    "export_many": "batch_api",
    "from_array": "api",
    "grown": "api",
    "open_dataset": "api",
    "open_file": "file_api",
    "open_file_series": "series_api",
    "open_series": "series_api",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        """Return the export `name`, importing its module on first use. Raise `AttributeError` for an unknown `name`."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
