"""Opens a dataset, a stack of datasets or an array as a view."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import h5py
import numpy as np

from slabcut.engine.errors import UsageError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.dispatch import open_any_file, split_source
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.hdf5.files import get_file_path, open_file
from slabcut.engine.formats.hdf5.packed_attributes import read_inflate_arguments
from slabcut.engine.formats.hdf5.paths import to_absolute_path
from slabcut.engine.formats.hdf5.resolver import open_source
from slabcut.engine.formats.hdf5.source import Hdf5Source
from slabcut.engine.formats.hdf5.stacks.concatenated import ConcatenatedSource
from slabcut.engine.formats.hdf5.stacks.reading import read_stack_part
from slabcut.engine.formats.hdf5.stacks.virtual import concatenate_if_strided
from slabcut.engine.formats.path_patterns import format_path_list
from slabcut.engine.formatting import decode_text
from slabcut.engine.model.casting import find_complex_dtype
from slabcut.engine.operators.complex_pairs import ComplexSource
from slabcut.engine.reopening import ReopenFunction
from slabcut.engine.runtime.context import validate_device
from slabcut.engine.sources.array import ArraySource
from slabcut.engine.sources.base import DerivedSource, Source
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.sources.lazy_array import LazyArraySource, is_lazy_array
from slabcut.engine.sources.packed import PackedSource
from slabcut.engine.types import MAX_RANK
from slabcut.engine.view import View

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from slabcut.engine.formats.array_file import ArrayFile, FileArray


def open_dataset(
    source: "str | os.PathLike[str] | h5py.Dataset",
    dataset: str | Sequence[str] | None = None,
    *,
    layout: str | None = None,
    device: str = "auto",
    allow_missing: bool = False,
    allow_outside: bool = False,
) -> View:
    """Open a dataset, or a stack of datasets, read-only as a lazy view.

    Parameters
    ----------
    source : str, path-like or h5py.Dataset
        "FILE", "FILE::/path", or an open dataset, which the caller must close. FILE is an HDF5, TIFF, netCDF-3 or .npy
        file, or the directory of a Zarr store.
    dataset : str or sequence of str, optional
        The path in the file. No path, or that of a group, opens the main dataset there. A pattern or a list of paths
        opens a stack.
    layout : str, optional
        One letter for each axis, replacing the file's labels.
    device : {"auto", "cpu", "cuda"}, default "auto"
        The device that decodes.
    allow_missing : bool, default False
        Read parts in missing files as the fill value.
    allow_outside : bool, default False
        Read raw storage, planes of an OME-TIFF, and link targets of a Zarr store outside the source's directory.

    Returns
    -------
    View
        The whole dataset. Close it, or use it as a context manager.

    Raises
    ------
    UsageError
        If an argument is invalid.
    SlabcutError
        If the file or dataset cannot be opened, or `layout` does not fit it.
    """
    validate_device(device)
    if isinstance(source, h5py.Dataset):
        if not source.id.valid:
            raise UsageError("`source` is an h5py.Dataset that is closed.")
        view = _wrap_dataset(
            source, AccessPolicy(get_file_path(source), SourceIdentity(), allow_missing, allow_outside), device
        )
    elif isinstance(source, str | os.PathLike):
        path, embedded_path = split_source(os.fspath(source))
        dataset_path = _format_dataset_path(dataset)
        if embedded_path and dataset_path:
            raise UsageError(f"The dataset is named twice: as {embedded_path!r} and as {dataset!r}.")
        access = AccessPolicy(Path(os.path.abspath(path)), SourceIdentity(), allow_missing, allow_outside)
        view = _open_path(path, to_absolute_path(dataset_path or embedded_path), access, device)
    else:
        raise UsageError(f"`source` must be a path or an h5py.Dataset; got {type(source).__name__}.")
    with _close_on_error(view):
        return view if layout is None else view.with_layout(layout)


@contextmanager
def _close_on_error(resource: "View | Source | h5py.File | ArrayFile") -> Iterator[None]:
    """Close `resource` if the block raises, and otherwise leave it open."""
    try:
        yield
    except BaseException:
        resource.close()
        raise


def _format_dataset_path(dataset: object) -> str | None:
    """Return the `dataset` argument of `open_dataset` as one string, in which a list of paths names a stack.

    None stays None. Raise `UsageError` for anything but a string or a nonempty list or tuple of strings.
    """
    if isinstance(dataset, str | None):
        return dataset
    if isinstance(dataset, list | tuple) and dataset and all(isinstance(path, str) for path in dataset):
        return format_path_list(dataset)
    raise UsageError(f"`dataset` must be a path such as '/entry/data', or a list of paths; got {dataset!r}.")


def _wrap_dataset(dataset: h5py.Dataset, access: AccessPolicy, device: str) -> View:
    """Return a view of the caller's open `dataset`. It can be pickled only if the dataset has a path on disk."""
    source = concatenate_if_strided(Hdf5Source(dataset, access_policy=access), read_stack_part)
    access.identity.label = decode_text(dataset.name or "")
    is_on_disk = dataset.name is not None and os.path.isfile(access.root_file)
    return _create_view(
        source, device, partial(_reopen_dataset, access, decode_text(dataset.name)) if is_on_disk else None
    )


def _reopen_dataset(access: AccessPolicy, path: str) -> View:
    """Open the dataset `path` in `access.root_file` again.

    Raise SourceChangedError, now or when a part is opened, if a file differs from its state in `access.identity`.
    """
    identity = access.identity.create_copy()
    identity.check_unchanged([access.root_file])
    return _open_path(access.root_file, path, access._replace(identity=identity), "auto")


def reopen_source(view: View) -> View:
    """Open the source of `view`, which may be closed, with no operator applied. Raise if the source has changed."""
    source = view.expression.source
    while isinstance(source, DerivedSource):
        source = source.parent_source
    access = (
        source.libhdf5.access_policy if isinstance(source, Hdf5Source) else cast("FileArray", source).file.access_policy
    )
    return _reopen_dataset(access, source.identity.label)


def _open_path(file_path: Path, path: str, access: AccessPolicy, device: str) -> View:
    """Return a view of `path` in the file or store `file_path`, which is `access.root_file` and may have any format."""
    file = open_any_file(file_path, access)
    if isinstance(file, h5py.File):
        return _open_in_file(file, path, access, device)
    with _close_on_error(file):
        source, access.identity.label = file.open_source(path)
        reopen = partial(_reopen_dataset, access, access.identity.label)
        return View(ArrayExpression.from_source(source), device, reopen=reopen)


def _open_in_file(file: h5py.File, path: str, access: AccessPolicy, device: str) -> View:
    """Return a view of `path` in `file`. The view owns `file`, which is closed if opening fails."""
    with _close_on_error(file):
        source, path = open_source(file, path, access, read_stack_part)
    access.identity.label = path
    with _close_on_error(source):
        return _create_view(source, device, partial(_reopen_dataset, access, path))


def _create_view(source: Hdf5Source | ConcatenatedSource, device: str, reopen: ReopenFunction | None) -> View:
    """Return a view of all of `source`, or of its frames if its attributes describe a packed sequence.

    Pairs of real and imaginary parts become complex numbers.
    """
    complex_dtype = find_complex_dtype(source.metadata.dtype)
    expression = ArrayExpression.from_source(source if complex_dtype is None else ComplexSource(source, complex_dtype))
    hdf5_source = source if isinstance(source, Hdf5Source) else source.parent_source
    is_one_dataset = hdf5_source.metadata.name == source.metadata.name
    if is_one_dataset and (packed_arguments := read_inflate_arguments(hdf5_source.dataset)):
        # This inflate belongs to the source, so it is not a step of the recipe.
        expression = View(expression).inflate(**packed_arguments).expression
        if isinstance(expression.source, PackedSource):
            from slabcut.engine.formats.image_calibration import apply_axes_attribute

            expression.source.is_self_described = True
            expression.source.metadata = apply_axes_attribute(expression.source.metadata)
    return View(expression, device, reopen=reopen)


def _find_swmr_source(view: View) -> Hdf5Source | None:
    """Return the HDF5 dataset under `view` if it is open as a SWMR reader, or else None."""
    source = view.expression.source
    while isinstance(source, DerivedSource) and not source.has_parts:
        source = source.parent_source
    return source if isinstance(source, Hdf5Source) and source.is_swmr_reader else None


def is_being_written(view: View) -> bool:
    """Return True if `view` is of one dataset in a file that is being written with SWMR, and so may grow."""
    return _find_swmr_source(view) is not None


def grown(view: View) -> View | None:
    """Open a dataset that is being written with SWMR again, if it has grown.

    Parameters
    ----------
    view : View
        A view of the dataset. It stays open and unchanged.

    Returns
    -------
    View or None
        A new view with the same recipe and device, or None if the dataset has not grown.

    Raises
    ------
    SlabcutError
        If the dataset cannot be opened again, or the recipe no longer fits it.
    """
    source = _find_swmr_source(view)
    if source is None or not source.has_grown():
        return None
    access = source.libhdf5.access_policy._replace(identity=SourceIdentity())
    if source.is_borrowed:
        refreshed_view = _wrap_dataset(source.dataset, access, "auto")
    else:
        refreshed_view = _open_in_file(open_file(access.root_file), source.path, access, "auto")
    with _close_on_error(refreshed_view):
        return refreshed_view.on(view.device).apply(view.recipe)


def from_array(array: "ArrayLike", layout: str = "", *, device: str = "auto") -> View:
    """Wrap an array in a view, without copying it.

    Parameters
    ----------
    array : array-like or bytes
        The values. Bytes become a 1-D uint8 array. An array with chunks, as of Zarr, Dask, xarray, h5py or
        TensorStore, stays lazy: its library reads only what is selected. A `DataArray` keeps its `dims`, and the
        coordinates of those.
    layout : str, optional
        One letter for each axis.
    device : {"auto", "cpu", "cuda"}, default "auto"
        The device that decodes, after `inflate`.

    Returns
    -------
    View

    Raises
    ------
    UsageError
        If `array` cannot be converted to an array of at most 32 axes, or `device` is invalid.
    SlabcutError
        If `layout` does not fit the array.
    """
    source: ArraySource
    if is_lazy_array(array):
        source = LazyArraySource(array)
        if (xarray := sys.modules.get("xarray")) and isinstance(array, xarray.DataArray):
            from slabcut.engine.xarray_adapter import add_named_axes

            source.metadata = add_named_axes(source.metadata, array)
    else:
        try:
            array = np.frombuffer(array, np.uint8) if isinstance(array, bytes) else np.asarray(array)
        except ValueError as error:
            raise UsageError(f"`array` cannot be converted to an array: {error}") from None
        source = ArraySource(array)
    if (rank := len(source.metadata.shape)) > MAX_RANK:
        raise UsageError(f"`array` must have at most {MAX_RANK} axes; got {rank}.")
    view = View(ArrayExpression.from_source(source), validate_device(device), reopen=partial(from_array, array))
    return view.with_layout(layout) if layout else view
