"""Resolves a path in a file to its source: a dataset, a group's main data, or a stack."""

import h5py

from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.hdf5.files import get_file_path, reopen_unshared
from slabcut.engine.formats.hdf5.paths import find_dataset, find_object
from slabcut.engine.formats.hdf5.source import Hdf5Array, Hdf5Source
from slabcut.engine.formats.hdf5.stacks.concatenated import ConcatenatedSource
from slabcut.engine.formats.hdf5.stacks.parts import ReadValues
from slabcut.engine.formats.hdf5.stacks.patterns import find_matching_paths, is_pattern_or_list, normalize_dataset_path
from slabcut.engine.formats.hdf5.stacks.spec import StackSpec
from slabcut.engine.formats.hdf5.stacks.virtual import concatenate_if_strided
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.types import Array, Selection


def _read_with_libhdf5(array: Hdf5Array, selection: Selection, out: Array, context: ExecutionContext) -> None:
    """Read a part on the calling thread. This is the default `ReadValues`, for callers that need mainly metadata."""
    array.libhdf5.read(selection, out)


def open_source(
    file: h5py.File, path: str, access_policy: AccessPolicy | None = None, read_values: ReadValues = _read_with_libhdf5
) -> tuple[Hdf5Source | ConcatenatedSource, str]:
    """Open `path` in `file`. Return the source, which closes `file`, and its path: for a group, that of its main data.

    `read_values` reads the parts of a stack whose chunks no backend can fetch directly.
    """
    access_policy = access_policy or AccessPolicy(get_file_path(file), SourceIdentity())
    path = normalize_dataset_path(file, path)
    target: object
    if is_pattern_or_list(file, path):
        part_paths = tuple(find_matching_paths(file, path))
        target = StackSpec(path, part_paths, (len(part_paths),))
    elif isinstance(target := find_object(file, path), h5py.Group):
        from slabcut.engine.formats.hdf5.catalog.listing import find_main_data  # a named dataset needs no catalog

        target = find_main_data(file, path)
    if isinstance(target, StackSpec):
        from slabcut.engine.formats.hdf5.stacks.builder import open_stack

        return open_stack(file, target, access_policy, read_values), target.path
    path = target if isinstance(target, str) else path
    dataset = target if isinstance(target, h5py.Dataset) else find_dataset(file, path)
    source = concatenate_if_strided(Hdf5Source(dataset, access_policy, file, path), read_values)
    if isinstance(source, Hdf5Source) and source.libhdf5.is_virtual and not source.is_swmr_reader:
        # libhdf5 opens its sources, and may derive its shape from them, so they must not have outdated metadata.
        assert source.libhdf5.external_data
        if (unshared := reopen_unshared(dataset, source.libhdf5.external_data.named_files)) is not dataset:
            dataset.id.close()
            source = Hdf5Source(unshared, access_policy, file, path)
    return source, path
