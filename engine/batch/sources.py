"""Expands paths and glob patterns into a batch's sources, and opens those sources."""

import contextlib
import glob
import os
import posixpath
import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from slabcut.engine.api import open_dataset
from slabcut.engine.errors import CancelledError, SlabcutError, UsageError
from slabcut.engine.formats.dispatch import open_catalog, split_source
from slabcut.engine.formats.hdf5.paths import to_absolute_path
from slabcut.engine.formats.path_patterns import WILDCARD_PATTERN
from slabcut.engine.formats.zarr.nodes import is_node
from slabcut.engine.formatting import escape_text, format_shape, get_natural_sort_key
from slabcut.engine.operators.image_decoding import explain_image_rows
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.runtime.process_pool import WorkerPool, call_isolated
from slabcut.engine.view import View


@dataclass(frozen=True, slots=True)
class BatchSource:
    """One dataset of a batch, which is not opened yet. `dataset` is None for the file's main dataset."""

    file: str
    """The absolute path, since a worker may have another working directory."""
    dataset: str | None
    original_path: str
    """The path as the user gave it or as their pattern matched it."""
    is_glob_match: bool = False
    """Whether a glob pattern matched the file."""
    error: SlabcutError | None = None
    """The error from listing the file's datasets, which opening the source raises."""

    @property
    def text(self) -> str:
        """The source as `FILE` or `FILE::/path`, with the path as the user gave it, unescaped."""
        return self.original_path if self.dataset is None else f"{self.original_path}::{self.dataset}"

    def __str__(self) -> str:
        """Return `FILE` or `FILE::/path`, escaped for display."""
        return escape_text(self.text)


@dataclass(frozen=True)
class SourceTransform:
    """The recipe and the open options that a batch applies to every source."""

    recipe: Recipe
    device: str = "auto"
    allow_missing: bool = False
    allow_outside: bool = False

    def open_source(self, source: BatchSource) -> View:
        """Open `source` without applying the recipe. Raise `source.error` if it is set."""
        if source.error:
            raise source.error
        permissions = {"allow_missing": self.allow_missing, "allow_outside": self.allow_outside}
        return open_dataset(source.file, source.dataset, layout=None, device=self.device, **permissions)

    @contextlib.contextmanager
    def open_transformed(self, source: BatchSource, cancel: threading.Event) -> Iterator[View]:
        """Yield the recipe's result for `source`, unless `cancel` stops a filter. Raise if only the result is empty."""
        with self.open_source(source) as source_view:
            with explain_image_rows(source_view.expression, self.recipe):
                result = source_view.apply(self.recipe).resolve(cancel=cancel)
            require_elements(result, source_view)
            yield result


def require_elements(result: View, source_view: View) -> None:
    """Raise `SlabcutError` if `result` is empty, although `source_view`, from which it is cut, is not."""
    if not result.size and source_view.size:
        raise SlabcutError(
            f"The result is empty: the recipe selects {format_shape(result.shape)} "
            f"of {format_shape(result.expression.source.metadata.shape)}."
        )


def find_sources(
    patterns: Iterable[str | os.PathLike[str]],
    *,
    expand_datasets: bool,
    resolve_main_dataset: bool = False,
    pool: WorkerPool | None = None,
) -> list[BatchSource]:
    """Return the sources for `patterns`, in their order, and each pattern's matches in natural order.

    Without `expand_datasets`, a dataset list or a pattern within one group stays one source, which opens as a sequence.
    With `resolve_main_dataset`, a file or group is replaced by its main dataset. Files are opened in `pool`. Raise
    `SlabcutError` if a pattern matches nothing, and `UsageError` if `patterns` is empty or has a non-path.
    """
    sources: list[BatchSource] = []
    for text in patterns:
        if not isinstance(text, str | os.PathLike):
            raise UsageError(f"Each of `sources` must be a path or a pattern; got {type(text).__name__}.")
        file_pattern, dataset = split_source(os.fspath(text))
        matches = [
            dataset_source
            for file_source in _expand_file_pattern(file_pattern, dataset)
            for dataset_source in _expand_dataset_pattern(file_source, expand_datasets, resolve_main_dataset, pool)
        ]
        if dataset and WILDCARD_PATTERN.search(dataset) and all(source.error for source in matches):
            raise matches[0].error or AssertionError
        sources += matches
    if not sources:
        raise UsageError("There are no sources.")
    return sources


def get_natural_path_key(path: str) -> tuple[list[list[str | int]], str]:
    """Return a sort key for `path` that compares the numbers in each component by value."""
    return [get_natural_sort_key(component) for component in Path(path).parts], path


def _expand_file_pattern(pattern: Path, dataset: str | None) -> list[BatchSource]:
    """Return a source with `dataset` for each file or Zarr store that matches `pattern`, in natural order.

    An existing path is taken literally. Raise `SlabcutError` if a glob pattern matches nothing.
    """
    if not WILDCARD_PATTERN.search(str(pattern)) or os.path.lexists(pattern):
        return [BatchSource(os.path.abspath(pattern), dataset, str(pattern))]
    # An existing directory is taken literally, since its name may contain "[".
    directory = next((parent for parent in pattern.parents if os.path.isdir(parent)), Path())
    matches = (
        str(directory / name)
        for name in glob.iglob(str(pattern.relative_to(directory)), root_dir=directory, recursive=True)
    )
    files = sorted({name for name in matches if not os.path.isdir(name) or is_node(name)}, key=get_natural_path_key)
    if not files:
        raise SlabcutError(f"No file matches {escape_text(str(pattern))}.")
    return [BatchSource(os.path.abspath(name), dataset, name, is_glob_match=True) for name in files]


def _expand_dataset_pattern(
    source: BatchSource, expand_datasets: bool, resolve_main_dataset: bool, pool: WorkerPool | None
) -> list[BatchSource]:
    """Return a source for each dataset that `source.dataset` matches, listing the file in `pool` if necessary.

    Without `expand_datasets`, only a pattern that spans groups is expanded. With `resolve_main_dataset`, a group is
    replaced by its main dataset. If listing fails, return `source` with its `error` set.
    """
    path = to_absolute_path(source.dataset)
    spans_groups = WILDCARD_PATTERN.search(posixpath.dirname(path)) and "," not in path
    may_match_multiple = re.search(r"[*?[,]", path) if expand_datasets else spans_groups
    if not may_match_multiple and not resolve_main_dataset:
        return [source]
    try:
        return call_isolated(
            pool, partial(_list_datasets, source, path, bool(may_match_multiple), resolve_main_dataset)
        )
    except CancelledError:
        raise
    except SlabcutError as error:
        return [replace(source, error=error.with_traceback(None))]


def _list_datasets(
    source: BatchSource, path: str, may_match_multiple: bool, resolve_main_dataset: bool
) -> list[BatchSource]:
    """Open the file of `source`, and return the sources that the dataset path `path` stands for.

    These are the matches of a pattern or list if `may_match_multiple`, or else a group's main dataset if
    `resolve_main_dataset`, or else `source` itself.
    """
    with open_catalog(Path(source.file)) as catalog:
        if may_match_multiple and catalog.is_pattern_or_list(path):
            return [replace(source, dataset=match) for match in catalog.find_matching_paths(path)]
        if resolve_main_dataset and (main_path := catalog.resolve_group_path(path)):
            return [replace(source, dataset=main_path)]
    return [source]
