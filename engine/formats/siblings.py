"""Finds the datasets that form a sequence with a given one, such as frame_0001, frame_0002 and so on."""

import contextlib
import glob
import posixpath
import re
from collections.abc import Iterator

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.catalog import Catalog
from slabcut.engine.formats.path_patterns import format_as_single_stack, format_path_list
from slabcut.engine.formatting import escape_text

_MAX_COMPARED_MEMBERS = 1000
_NUMBER_PATTERN = re.compile("[0-9]+")


def find_sibling_stack(catalog: Catalog, path: str) -> str:
    """Return the pattern or list that stacks the dataset `path` with its siblings, or the members of the group `path`.

    Siblings differ by one number in their paths. If there are none, they share a group, a shape and a type. Raise
    `SlabcutError` if fewer than two datasets qualify.
    """
    reference_entry = catalog.find_default_entry(path)
    number_matches = (
        reversed(list(_NUMBER_PATTERN.finditer(path)))
        if reference_entry.path == path
        else _iter_number_matches(catalog, path, reference_entry.path)
    )
    for number_match in number_matches:
        prefix, suffix = number_match.string[: number_match.start()], number_match.string[number_match.end() :]
        pattern = f"{glob.escape(prefix)}[0-9]*{glob.escape(suffix)}"
        with contextlib.suppress(SlabcutError):
            matches = catalog.find_matching_paths(pattern)
            numbered_paths = [match for match in matches if match.removeprefix(prefix).removesuffix(suffix).isdecimal()]
            if len(numbered_paths) > 1:
                return (
                    format_as_single_stack(pattern) if numbered_paths == matches else format_path_list(numbered_paths)
                )
    members = (
        catalog.list_member_paths(posixpath.dirname(reference_entry.path)) if reference_entry.kind == "dataset" else []
    )
    entries = (catalog.read_entry(member) for member in members if len(members) <= _MAX_COMPARED_MEMBERS)
    compatible_paths = [
        entry.path for entry in entries if (entry.shape, entry.dtype) == (reference_entry.shape, reference_entry.dtype)
    ]
    if len(compatible_paths) < 2:
        raise SlabcutError(
            escape_text(
                f"No datasets at {path} in {catalog.file_path.name} are numbered, or share a shape. "
                "Select those to stack with Ctrl or Shift."
            )
        )
    return format_path_list(compatible_paths)


def _iter_number_matches(catalog: Catalog, group_path: str, main_path: str) -> Iterator[re.Match[str]]:
    """Yield the numbers after `group_path` in `main_path`, then in the main dataset of its first numbered member."""
    yield from _NUMBER_PATTERN.finditer(main_path, len(group_path))
    if member_path := next(
        (path for path in catalog.list_member_paths(group_path) if _NUMBER_PATTERN.search(path, len(group_path))),
        None,
    ):
        yield from _NUMBER_PATTERN.finditer(catalog.find_default_entry(member_path).path, len(group_path))
