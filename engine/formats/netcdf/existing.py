"""Inspects an existing netCDF output before it is skipped or replaced."""

import contextlib
from pathlib import Path

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.base import ExportOptions, create_unrelated_data_error
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.files import open_file
from slabcut.engine.formats.hdf5.writer.container import Hdf5Output
from slabcut.engine.formats.output_spec import OutputSpec

_CLASSIC_SIGNATURE = b"CDF"


def read_global_string(path: Path, name: str) -> str:
    """Return the global attribute `name` of the netCDF-4 file `path`, or "". Raise `SlabcutError` if it is damaged."""
    with open_file(path) as file:
        return Node(file).get_string(name)


def require_replaceable(target: OutputSpec) -> None:
    """Raise `SlabcutError` if `target` is an HDF5 or netCDF file that is unreadable, or that no export wrote."""
    with contextlib.suppress(SlabcutError):
        if read_global_string(target.path, "slabcut_recipe"):
            return
    with contextlib.suppress(OSError), target.path.open("rb") as file:
        if file.read(len(_CLASSIC_SIGNATURE)) == _CLASSIC_SIGNATURE:
            raise create_unrelated_data_error(target, "variables that slabcut did not write")
    Hdf5Output(target, ExportOptions()).check_existing_output()
