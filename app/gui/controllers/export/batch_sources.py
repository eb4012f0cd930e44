"""Builds a batch's sources from tree nodes, files or a pattern. `current` is always the displayed dataset."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from slabcut.app.gui.models.document import Dataset
from slabcut.app.gui.probing import worker_pool
from slabcut.engine.batch.sources import BatchSource, find_sources
from slabcut.engine.formats.zarr.nodes import METADATA_FILE_NAMES
from slabcut.widgets.file_tree import Node

_LAST_NUMBER_PATTERN = re.compile(r"[0-9]+(?=[^0-9]*$)")


def get_tree_sources(nodes: Sequence[Node], current: Dataset) -> list[BatchSource]:
    """Return one source for each distinct file, group or dataset in `nodes`.

    The path of a file or group is completed with the deeper components of `current.path`.
    """
    sources = []
    for file, entry in nodes:
        names = [name for name in entry.path.split("/") if name]
        remaining_names = (
            [name for name in current.path.split("/") if name][len(names) :] if entry.kind == "group" else []
        )
        if entry.kind in ("group", "dataset"):
            sources.append(BatchSource(os.path.abspath(file), "/" + "/".join(names + remaining_names), str(file)))
    return list(dict.fromkeys(sources))


def get_file_sources(files: Sequence[str], current: Dataset) -> list[BatchSource]:
    """Return a source for the dataset at `current.path` in each of `files`, or in a metadata file's Zarr store."""
    paths = (os.path.dirname(file) if os.path.basename(file) in METADATA_FILE_NAMES else file for file in files)
    return [BatchSource(os.path.abspath(path), current.path, path) for path in paths]


def find_pattern_sources(pattern: str, current: Dataset) -> list[BatchSource]:
    """Return the sources that match `pattern`, by default at `current.path`. Call this on a worker thread.

    A relative `pattern` starts in the directory of `current.file`.
    """
    sources = find_sources(
        [os.path.join(current.file.parent, os.path.expanduser(pattern))], expand_datasets=True, pool=worker_pool
    )
    return [replace(source, dataset=source.dataset or current.path) for source in sources]


def get_distinct_files(sources: Sequence[BatchSource]) -> list[BatchSource]:
    """Return the first of `sources` for each file, since a whole file is written once."""
    sources_by_file: dict[str, BatchSource] = {}
    for source in sources:
        sources_by_file.setdefault(source.file, source)
    return list(sources_by_file.values())


def suggest_pattern(current: Dataset, *, is_whole_file: bool = False) -> str:
    """Return a pattern for datasets like `current`: in numbered groups (/data/demo_7/cam), or else in other files.

    With `is_whole_file`, it is always for other files.
    """
    group, _, name = current.path.rpartition("/")
    if _LAST_NUMBER_PATTERN.search(group) and not is_whole_file:
        return f"{current.file.name}::{_LAST_NUMBER_PATTERN.sub('*', glob.escape(group))}/{name}"
    stem = glob.escape(current.file.stem)
    return (_LAST_NUMBER_PATTERN.sub("*", stem) if _LAST_NUMBER_PATTERN.search(stem) else "*") + current.file.suffix


def suggest_name_template(sources: Sequence[BatchSource]) -> str:
    """Return an output name template with the placeholders that are needed to distinguish `sources`."""
    files = {Path(source.file) for source in sources}
    placeholders = {
        "{folder}": len({file.stem for file in files}) < len(files),
        "{stem}": len(files) > 1 or len(sources) < 2,
        "{dataset}": len(files) < len(sources),
    }
    return "_".join(name for name, is_required in placeholders.items() if is_required)


def shorten_names(sources: Sequence[BatchSource], current: Dataset) -> list[BatchSource]:
    """Return `sources` with their displayed names relative to the directory of `current.file`, where possible."""
    directory = os.path.join(os.path.abspath(current.file.parent), "")
    return [replace(source, original_path=source.file.removeprefix(directory)) for source in sources]
