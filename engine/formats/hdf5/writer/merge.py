"""Copies separately exported datasets into one HDF5 file, without recompressing their chunks."""

import contextlib
import functools
import posixpath
from collections.abc import Iterator
from pathlib import Path

import h5py

from slabcut.engine.formats.base import AddDataset, ExportOptions
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.files import open_with_defaults
from slabcut.engine.formats.hdf5.paths import encode_path
from slabcut.engine.formats.hdf5.writer.container import Hdf5Output, detach_scales, open_temporary_file
from slabcut.engine.formats.hdf5.writer.full_disk import reserve_space, suspend_evictions
from slabcut.engine.formats.hdf5.writer.metadata import (
    create_variable_group,
    list_scale_names,
    read_companions,
    read_variable,
    write_variables,
)
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.variables import VariableGroup


@contextlib.contextmanager
def open_container(
    path: Path, temporary_path: Path, planned_names: dict[str, list[str]], options: ExportOptions
) -> Iterator[AddDataset]:
    """Copy the HDF5 file `path`, if any, to `temporary_path`, and yield a function that adds staged datasets to it.

    `planned_names` maps each group path to the dataset names that auxiliary variables must not use.
    """

    @functools.cache
    def get_variable_group(group_path: str) -> VariableGroup:
        """Return the members of the existing group `group_path`, which is listed only once."""
        return create_variable_group(file[group_path], planned_names[group_path])

    def add_dataset(staged_path: Path, target: OutputSpec) -> None:
        """Copy the dataset `target` and its auxiliary variables from `staged_path`, removing what they replace.

        Raise `SlabcutError` on a conflict, and `OSError` if libhdf5 fails.
        """
        output = Hdf5Output(target, options)
        parent, name = posixpath.split(output.dataset_path)
        try:
            output.remove_replaced_objects(file, get_variable_group)
            group = file.require_group(parent)
            with open_with_defaults(staged_path, writable=True) as staged_file:
                is_variable_length = h5py.h5d.open(staged_file.id, encode_path(output.dataset_path)).dtype.hasobject
                with reserve_space(file, staged_path.stat().st_size) if is_variable_length else suspend_evictions(file):
                    _copy_dataset(staged_file[parent], group, name, get_variable_group(parent))
                for index_path in output.index_dataset_paths if options.packed else ():
                    file.copy(staged_file[index_path], index_path)
        except H5_ERRORS as error:
            raise OSError(getattr(error, "errno", None), str(error)) from None

    with open_temporary_file(temporary_path, path if h5py.is_hdf5(path) else None) as file:
        yield add_dataset


def _copy_dataset(staged_group: h5py.Group, group: h5py.Group, name: str, variable_group: VariableGroup) -> None:
    """Copy the dataset `name` from `staged_group` to `group`, with the variables that `variable_group` lacks."""
    variables = {
        companion: variable
        for companion in read_companions(staged_group, name)
        if (variable := read_variable(staged_group, companion))
    }
    # Dimension scales are attached by object references, which are invalid in another file.
    dimensions = list_scale_names(staged_group[name]) if variables else ()
    if dimensions:
        detach_scales(staged_group[name])
    group.copy(staged_group[name], name)
    if variables:
        write_variables(group[name], dimensions, variables, variable_group)
