"""The syntax of a pattern such as `/frames/frame_*`, and of a list such as `/a,/b`, in a file of any format."""

import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.paths import to_absolute_path
from slabcut.engine.formatting import escape_text

MAX_PARTS = 1_000_000
WILDCARD_PATTERN = re.compile(r"[*?[]")
RECURSIVE_WILDCARD = "**"

_SEPARATOR_PATTERN = re.compile(r"\s*,\s*(?=/|$)")

HasLink: TypeAlias = Callable[[str], bool]
"""Returns True if a file has an object or a dangling link at an absolute path."""


def is_pattern_or_list(has_link: HasLink, path: str) -> bool:
    """Return True if `path` is a pattern or a list. A name that exists literally, by `has_link`, is neither."""
    return bool(WILDCARD_PATTERN.search(path) or _SEPARATOR_PATTERN.search(path)) and not has_link(path)


def normalize_dataset_path(has_link: HasLink, path: str) -> str:
    """Return `path` without surrounding whitespace, unless `has_link` finds exactly that name."""
    stripped_path = to_absolute_path(path.strip("/").strip())
    return path if stripped_path == path or has_link(path) else stripped_path


def find_matching_paths(
    has_link: HasLink, expand_pattern: Callable[[str], list[str]], file_name: str, text: str
) -> list[str]:
    """Return the paths of the datasets in `file_name` that the path, pattern or list `text` names.

    `expand_pattern` returns the matches of one pattern. Raise `SlabcutError` if an item of `text` names no dataset.
    """
    paths: list[str] = []
    for item in [text] if has_link(text) else filter(None, _SEPARATOR_PATTERN.split(text.strip())):
        path = normalize_dataset_path(has_link, to_absolute_path(item))
        matched_paths = expand_pattern(path) if WILDCARD_PATTERN.search(path) and not has_link(path) else [path]
        if not matched_paths or not has_link(matched_paths[0]):
            raise SlabcutError(escape_text(f"No dataset in {file_name} matches {path}. `slabcut info` lists them."))
        paths += matched_paths
        validate_path_count(paths, text)
    return paths


def format_path_list(paths: Sequence[str]) -> str:
    """Return the list text that names exactly `paths`, in their order, as a stack."""
    return ",".join(_escape_path(to_absolute_path(path)) for path in paths) + "," * (len(paths) == 1)


def _escape_path(path: str) -> str:
    """Return `path` as a list item: a literal pattern if it has a separator or surrounding whitespace."""
    if not _SEPARATOR_PATTERN.search(path) and path == path.strip():
        return path
    return re.sub(r"[*?[,]|\s$|(?<=^/)\s", r"[\g<0>]", path)


def format_as_single_stack(text: str) -> str:
    """Return `text` with a trailing comma if it has a wildcard in a group, which the command line reads as a batch."""
    return text + "," if re.search(r"[*?[].*/", text) and "," not in text else text


def validate_path_count(paths: list[str], text: str) -> None:
    """Raise if there are more than `MAX_PARTS` `paths`. `text` is the pattern that the error quotes."""
    if len(paths) > MAX_PARTS:
        raise SlabcutError(escape_text(f"{text[:200]} names more than {MAX_PARTS:,} datasets, which is the limit."))
