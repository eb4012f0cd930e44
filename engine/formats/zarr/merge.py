"""Moves separately exported arrays into one Zarr store, without rewriting their chunks."""

import contextlib
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

import zarr

from slabcut.engine.formats.base import AddDataset, ExportOptions
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.variables import AUXILIARY_VARIABLES_ATTRIBUTE, Variable, VariableGroup
from slabcut.engine.formats.zarr.container import (
    ZarrOutput,
    consolidate_groups,
    create_staging_copy,
    create_variable_group,
    find_groups_to_consolidate,
    read_dimensions,
    translate_metadata_errors,
)
from slabcut.engine.formats.zarr.variables import read_variable, write_variables


@contextlib.contextmanager
def open_container(
    path: Path, temporary_path: Path, planned_names: dict[str, list[str]], options: ExportOptions
) -> Iterator[AddDataset]:
    """Copy the Zarr store `path`, if any, to `temporary_path`, and yield a function that moves staged arrays into it.

    `planned_names` maps each group path to the array names that auxiliary variables must not use. On success, the
    metadata of new or already consolidated groups is consolidated.
    """
    members: dict[str, VariableGroup] = {}
    groups_to_consolidate: set[Path] = set()

    def add_dataset(staged_path: Path, target: OutputSpec) -> None:
        """Move the array `target` and its auxiliary variables from `staged_path`, removing what they replace.

        Missing parent groups are created. Raise `SlabcutError` on a conflict.
        """
        output = ZarrOutput(target, target.dataset_path or "", options.overwrite)
        parent, name = posixpath.split(f"/{output.dataset_path}")
        group_path = temporary_path / parent.strip("/")
        if parent not in members:
            members[parent] = create_variable_group(group_path, planned_names[parent])
        output.remove_replaced_arrays(temporary_path, members[parent])
        groups_to_consolidate.update(find_groups_to_consolidate(temporary_path, output.dataset_path))
        for ancestor in reversed(Path(output.dataset_path).parents):
            if not (temporary_path / ancestor / "zarr.json").exists():
                zarr.create_group(temporary_path / ancestor, zarr_format=3)
        _move_array(staged_path / output.dataset_path, group_path / name, members[parent])

    if path.exists():
        create_staging_copy(path, temporary_path)
    yield add_dataset
    with translate_metadata_errors(path):
        consolidate_groups(groups_to_consolidate)


def _move_array(staged_path: Path, array_path: Path, variable_group: VariableGroup) -> None:
    """Move the array at `staged_path` to `array_path`, and copy the variables that `variable_group` lacks."""
    staged_array, variables = zarr.open_array(staged_path, mode="r"), {}
    attributes, dimensions = dict(staged_array.attrs), tuple(staged_array.metadata.dimension_names or ())
    extents = {name: extent for path in staged_path.parent.iterdir() for name, extent in read_dimensions(path).items()}
    for name in dict.fromkeys([*dimensions, *str(attributes.get(AUXILIARY_VARIABLES_ATTRIBUTE, "")).split()]):
        variable = read_variable(staged_path.with_name(name)) if staged_path.with_name(name).exists() else None
        variables[name] = variable or Variable((name,), (extents[name],))
    new_dimensions, new_attributes = write_variables(array_path, dimensions, attributes, variables, variable_group)
    os.rename(staged_path, array_path)
    if (new_dimensions, new_attributes) != (dimensions, attributes):
        # Dimension names are read-only, so the array's metadata is created again, over the chunks that it keeps.
        (array_path / "zarr.json").unlink()
        zarr.create_array(
            array_path,
            shape=staged_array.shape,
            dtype=staged_array.dtype,
            chunks=staged_array.chunks,
            shards=staged_array.shards,
            compressors=staged_array.compressors,
            fill_value=staged_array.fill_value,
            dimension_names=new_dimensions,
            attributes=new_attributes,
        )
