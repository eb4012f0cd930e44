"""Expands a batch's output paths, and checks before any work that they neither collide nor overwrite a source."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from slabcut.engine.batch.sources import BatchSource, find_sources
from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.formats.output_spec import OutputSpec, parse_output_spec
from slabcut.engine.formats.registry import get_writer_class
from slabcut.engine.formats.zarr.nodes import find_enclosing_nodes, is_node
from slabcut.engine.formatting import escape_text, format_count
from slabcut.engine.regions.output_names import expand_region
from slabcut.engine.runtime.process_pool import WorkerError, WorkerPool, call_isolated

STACK_NAME_PREFIX = "a stack of "
"""The start of the `slabcut_source` attribute of a stack."""

_PLACEHOLDER_PATTERN = re.compile(r"\{\s*(stem|dataset|folder)\s*\}", re.IGNORECASE)
_OME_NAME_PATTERN = re.compile(r"(.+)\.ome\.(tiff?|zarr)", re.IGNORECASE)  # ".ome" is part of the format's suffix
_INVALID_FILE_NAME_PATTERN = re.compile(r'[<>:"/\\|?*\x00-\x1f]')


class BatchItem(NamedTuple):
    """One source of a batch and its output."""

    source: BatchSource
    target: OutputSpec
    """The output, with an absolute path."""
    region: str = ""
    """The name of the region that `target` receives, or "" if the recipe has none."""


def find_placeholders(output: str) -> set[str]:
    """Return the lowercase names of the placeholders, such as "stem", in the template `output`."""
    return {name.lower() for name in _PLACEHOLDER_PATTERN.findall(output)}


def resolve_sources(
    patterns: Iterable[str | os.PathLike[str]], output: str, *, stack: bool, pool: WorkerPool | None = None
) -> list[BatchSource]:
    """Expand `patterns` into sources, with one for each dataset if `stack` is True or `output` has `{dataset}`."""
    resolve_main_dataset = "dataset" in find_placeholders(output)
    return find_sources(
        patterns, expand_datasets=stack or resolve_main_dataset, resolve_main_dataset=resolve_main_dataset, pool=pool
    )


def create_items(sources: Sequence[BatchSource], output: str, region_names: Collection[str] = ()) -> list[BatchItem]:
    """Pair each of `sources` with its expansion of the template `output`, even a source that has a listing error.

    With `region_names`, each source has consecutive items, one for each region.
    """
    template, directory = parse_output_spec(output), Path.cwd()
    templates = {name: expand_region(template, name) for name in region_names} or {"": template}
    return [
        BatchItem(source, _expand_template(region_template, source, directory), name)
        for source in sources
        for name, region_template in templates.items()
    ]


def _expand_template(template: OutputSpec, source: BatchSource, directory: Path) -> OutputSpec:
    """Return `template` with the placeholders filled in from `source`, and its path resolved against `directory`."""
    source_path = Path(source.file)
    stem = match[1] if (match := _OME_NAME_PATTERN.fullmatch(source_path.name)) else source_path.stem
    values = {"stem": stem, "folder": source_path.parent.name, "dataset": (source.dataset or "").strip("/")}
    file_name_values = {
        key: _sanitize_path_component(value, replace_invalid=key == "dataset") for key, value in values.items()
    }
    path = directory / _PLACEHOLDER_PATTERN.sub(lambda match: file_name_values[match[1].lower()], str(template.path))
    if template.dataset_path is None:
        return OutputSpec(path, template.suffix)
    # In a Zarr store, each component of the dataset path is a directory name.
    sanitize = _sanitize_zarr_name if template.format.is_directory_store else _sanitize_path_component
    dataset_path_values = {
        key: "/".join(map(sanitize, map(escape_text, value.split("/")))) for key, value in values.items()
    }
    dataset_path = _PLACEHOLDER_PATTERN.sub(lambda match: dataset_path_values[match[1].lower()], template.dataset_path)
    return OutputSpec(path, template.suffix, dataset_path)


def _sanitize_path_component(text: str, replace_invalid: bool = False) -> str:
    """Return `text` as a path component that cannot be "." or "..".

    With `replace_invalid`, also replace the characters that some file system forbids, for text that is not a file name.
    """
    text = _INVALID_FILE_NAME_PATTERN.sub("_", escape_text(text)) if replace_invalid else text
    return text if text.strip(". ") else "_" * max(1, len(text))


def _sanitize_zarr_name(text: str) -> str:
    """Return `text` as a valid Zarr node name. Zarr reserves the names that start with two underscores."""
    return re.sub(r"^[._]+", "_", _sanitize_path_component(text, replace_invalid=True))


def normalize_name(name: object) -> str:
    """Return `name` case-folded and in Unicode NFC, since Windows and macOS treat such variants as one file name."""
    return unicodedata.normalize("NFC", str(name)).casefold()


def require_distinct_outputs(items: Iterable[BatchItem], output: str) -> None:
    """Raise `UsageError` if two of `items` have the same output. The advice is based on the template `output`."""
    items_by_name: dict[tuple[str, str | None], BatchItem] = {}
    items_by_file: dict[str, BatchItem] = {}
    for item in items:
        if item.source.error:
            continue
        path, dataset = normalize_name(item.target.path), item.target.dataset_path
        other_item = items_by_name.setdefault(
            (path, normalize_name(dataset) if item.target.format.is_directory_store else dataset), item
        )
        if other_item is item and items_by_file.setdefault(path, item).target.path != item.target.path:
            other_item = items_by_file[path]
        if other_item is not item:
            raise _create_collision_error(other_item, item, find_placeholders(output))


def _create_collision_error(first: BatchItem, second: BatchItem, used_placeholders: set[str]) -> UsageError:
    """Return the error for `first` and `second` having one output, suggesting placeholders that tell them apart."""
    source_paths = Path(first.source.file), Path(second.source.file)
    differences = {
        "stem": normalize_name(source_paths[0].stem) != normalize_name(source_paths[1].stem),
        "dataset": first.source.dataset != second.source.dataset,
        "folder": source_paths[0].parent.name != source_paths[1].parent.name,
    }
    suggested_placeholders = [
        f"{{{name}}}" for name, differs in differences.items() if differs and name not in used_placeholders
    ]
    advice = (
        f"Put {' or '.join(suggested_placeholders)} in the output's name"
        if suggested_placeholders
        else "Export them separately"
    )
    case_note = "" if first.target == second.target else " but for letter case"
    return UsageError(
        f"{first.source} and {second.source} would get the same name{case_note}, {format_target(first.target)}. "
        f"{advice}, or use --stack for one array."
    )


def format_target(target: OutputSpec) -> str:
    """Return `target` as display text, relative to the working directory if it is inside that."""
    return escape_text(str(target).removeprefix(os.path.join(os.getcwd(), "")))


class ProtectedFiles:
    """The source `files`, which no output may replace, modify or contain. They are matched by device and inode."""

    def __init__(self, files: Iterable[str | Path]) -> None:
        """Record the device and inode of each of `files` and of all its ancestor directories."""
        self._files_by_id: dict[tuple[int, int] | None, str] = {}
        files_by_directory: dict[str, str] = {}
        for file in set(map(str, files)):
            self._files_by_id[_get_file_id(file)] = file
            files_by_directory[os.path.dirname(os.path.realpath(file))] = file
        for directory, file in files_by_directory.items():
            self._files_by_id.update(
                dict.fromkeys(map(_get_file_id, (Path(directory), *Path(directory).parents)), file)
            )
        self._files_by_id.pop(None, None)
        self._has_stores = any(map(is_node, set(self._files_by_id.values())))

    def find_protected_file(self, path: Path) -> str | None:
        """Return a protected file that `path` is or contains, or None."""
        return self._files_by_id.get(_get_file_id(path))

    def require_unprotected(self, item: BatchItem) -> None:
        """Raise `SlabcutError` if the output of `item` is or contains a protected file, or is in its store."""
        enclosing_stores = map(
            self.find_protected_file, find_enclosing_nodes(item.target.path) if self._has_stores else ()
        )
        if file := self.find_protected_file(item.target.path) or next(filter(None, enclosing_stores), None):
            raise SlabcutError(
                f"The output {format_target(item.target)} of {item.source} would change {escape_text(file)}, which "
                "is a source of this batch, and a source is never changed. Choose other names, or another directory."
            )


def _get_file_id(path: str | Path) -> tuple[int, int] | None:
    """Return the device and inode of `path`, or None if it is inaccessible."""
    try:
        file_stat = os.stat(path)
    except OSError:
        return None
    return file_stat.st_dev, file_stat.st_ino


def exclude_previous_outputs(
    items: list[BatchItem], *, stack: bool, overwrite: bool, pool: WorkerPool | None = None
) -> tuple[list[BatchItem], list[str]]:
    """Return the `items` whose source is not an earlier output of this batch, and a note if any was excluded.

    On a second run, `*.h5` also matches the outputs of the first. A file that the user named explicitly is excluded
    only without `stack` and `overwrite`. Raise `SlabcutError` if an output would modify a remaining source.
    """
    protected_files = ProtectedFiles(item.source.file for item in items)
    excludable_files = {item.source.file for item in items if item.source.is_glob_match or not (stack or overwrite)}
    previous_outputs: set[str] = set()
    for source, target, _ in items:
        file = protected_files.find_protected_file(target.path)
        if file and file in excludable_files and file != source.file and file not in previous_outputs:
            expected_prefix = STACK_NAME_PREFIX if stack else escape_text(f"{os.path.basename(source.file)}::")
            read_source_name = partial(get_writer_class(target.format).read_source_name, target)
            with contextlib.suppress(WorkerError):  # then the file is not known to be an earlier output
                if call_isolated(pool, read_source_name).startswith(expected_prefix):
                    previous_outputs.add(file)
    remaining_items = [item for item in items if item.source.file not in previous_outputs]
    protected_files = (
        ProtectedFiles(item.source.file for item in remaining_items) if previous_outputs else protected_files
    )
    for item in remaining_items:
        protected_files.require_unprotected(item)
    if not previous_outputs:
        return remaining_items, []
    example = escape_text(os.path.basename(min(previous_outputs)))
    return remaining_items, [
        f"Left out of the sources: {format_count(len(previous_outputs), 'earlier output')} of this batch, such as "
        f"{example}."
    ]
