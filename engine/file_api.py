"""Opens a whole file as a view."""

import os
from collections.abc import Collection
from pathlib import Path

from slabcut.engine.errors import UsageError
from slabcut.engine.file_view import FileView
from slabcut.engine.formats.array_file import ArrayFile
from slabcut.engine.formats.array_tree import ArrayFileTree
from slabcut.engine.formats.dispatch import open_any_file, split_source
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.hdf5.paths import to_absolute_path
from slabcut.engine.formats.hdf5.stacks.reading import read_stack_part
from slabcut.engine.formats.hdf5.tree import Hdf5Tree
from slabcut.engine.runtime.context import validate_device
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.sources.tree import FileTree


def open_file(
    source: str | os.PathLike[str],
    dataset: str | None = None,
    *,
    layout: str | None = None,
    device: str = "auto",
    allow_missing: bool = False,
    allow_outside: bool = False,
) -> FileView:
    """Open a whole file read-only as a lazy view, to cut all of its datasets together.

    Parameters
    ----------
    source : str or path-like
        "FILE", or "FILE::/path" to name the main dataset, to which axis letters refer.
    dataset : str, optional
        The path of the main dataset. By default it is the one that the file's convention declares, or the largest.
    layout, device, allow_missing, allow_outside
        As for `open_dataset`.

    Returns
    -------
    FileView
        The whole file. Close it, or use it as a context manager.

    Raises
    ------
    UsageError
        If an argument is invalid.
    SlabcutError
        If the file cannot be opened or listed, or has no such dataset.
    """
    validate_device(device)
    if not isinstance(source, str | os.PathLike) or not isinstance(dataset, str | None):
        raise UsageError(f"`source` and `dataset` must be paths; got {repr(source)[:80]} and {repr(dataset)[:80]}.")
    path, embedded_path = split_source(os.fspath(source))
    if embedded_path and dataset:
        raise UsageError(f"The dataset is named twice: as {embedded_path!r} and as {dataset!r}.")
    access = AccessPolicy(Path(os.path.abspath(path)), SourceIdentity(), allow_missing, allow_outside)
    view = FileView(open_tree(path, to_absolute_path(dataset or embedded_path), access), device)
    return view if layout is None else view.with_layout(layout)


def open_tree(
    path: Path, main_path: str, access: AccessPolicy, listed_paths: Collection[str] | None = None
) -> FileTree:
    """Return the tree of the file `path` under `access`. `main_path` is its main array, or a group that holds that.

    `listed_paths`, which includes the ancestors of each path, limits the tree to a part of the file.
    """
    file = open_any_file(path, access)
    try:
        if isinstance(file, ArrayFile):
            return ArrayFileTree(file, main_path, listed_paths)
        return Hdf5Tree(file, main_path, access, read_stack_part, listed_paths)
    except BaseException:
        file.close()
        raise
