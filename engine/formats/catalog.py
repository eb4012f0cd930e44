"""The interface through which `info`, the file tree and batches list the objects of a file in any format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats import path_patterns
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.nodes import MainDataset, NodeDetails, NodeInfo
from slabcut.engine.sources.base import Source

MAX_SEARCHED_ENTRIES = 1000
_MAX_CANDIDATES_IN_ERROR = 8


class Catalog(ABC):
    """An open file or store as a tree of groups and datasets. Every `path` is absolute within it."""

    file_path: Path

    @abstractmethod
    def close(self) -> None:
        """Release the file."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def has_link(self, path: str) -> bool:
        """Return True if there is an object at `path`, even a broken one."""

    @abstractmethod
    def is_group(self, path: str) -> bool:
        """Return True if the object at `path` is a group. Raise `SlabcutError` if it cannot be opened."""

    @abstractmethod
    def list_member_paths(self, path: str) -> list[str]:
        """Return the paths of the members of the group `path`, in natural sort order."""

    def count_members(self, path: str) -> int:
        """Return the number of members of the group `path`, without listing them if the format allows that."""
        return len(self.list_member_paths(path))

    @abstractmethod
    def iter_paths(self) -> Iterator[str]:
        """Yield every path, depth first, without opening the datasets."""

    @abstractmethod
    def expand_pattern(self, pattern: str) -> list[str]:
        """Return the paths of the datasets that match the one `pattern`, in natural order."""

    @abstractmethod
    def read_entry(self, path: str) -> NodeInfo:
        """Return the entry at `path`, which has the kind "broken" if it cannot be opened."""

    def read_header_entry(self, path: str) -> NodeInfo:
        """Return the entry at `path`, without reading the value of any attribute if the format allows that."""
        return self.read_entry(path)

    @abstractmethod
    def read_details(self, entry: NodeInfo) -> NodeDetails:
        """Return all details of `entry`. For a group, they include the main dataset that a convention declares."""

    @abstractmethod
    def iter_details(self, path: str, *, detailed: bool) -> Iterator[NodeDetails]:
        """Yield the details of each entry at and below `path`, with attributes and coordinates if `detailed`."""

    @abstractmethod
    def describe_main_data(self, path: str) -> MainDataset | None:
        """Return the main dataset of the group `path`, or None unless there is exactly one candidate."""

    @abstractmethod
    def find_default_entry(self, path: str) -> NodeInfo:
        """Return the entry to display first for `path`: for a group its main or largest dataset, if it has one."""

    @abstractmethod
    def resolve_group_path(self, path: str) -> str | None:
        """Return the path of the main dataset of the group `path`, `path` if that is a stack, or None for a non-group.

        Raise `SlabcutError` if `path` is missing, or the group does not have exactly one candidate.
        """

    @abstractmethod
    def open_stack(self, path: str) -> Source:
        """Open the stack that the group, pattern or list `path` names, for its metadata. The caller closes it."""

    def is_pattern_or_list(self, path: str) -> bool:
        """Return True if `path` is a pattern or a list. A name that exists literally is neither."""
        return path_patterns.is_pattern_or_list(self.has_link, path)

    def normalize_dataset_path(self, path: str) -> str:
        """Return `path` without surrounding whitespace, unless an object has exactly that name."""
        return path_patterns.normalize_dataset_path(self.has_link, path)

    def find_matching_paths(self, text: str) -> list[str]:
        """Return the paths of the datasets that the path, pattern or list `text` names. Raise if an item names none."""
        return path_patterns.find_matching_paths(self.has_link, self.expand_pattern, self.file_path.name, text)


def create_main_data_error(file_name: str, path: str, candidates: Sequence[tuple[str, str]]) -> SlabcutError:
    """Return the error for the group `path`, which has no main dataset. A candidate is a path and its summary."""
    name = escape_text(file_name + ("" if path == "/" else f"::{path}"))
    if not candidates:
        return SlabcutError(f"{name} holds no numeric dataset. `slabcut info` lists its contents.")
    lines = [f"  {escape_text(path)}  {summary}" for path, summary in candidates[:_MAX_CANDIDATES_IN_ERROR]]
    if len(candidates) > len(lines):
        remainder = "many" if len(candidates) == MAX_SEARCHED_ENTRIES else f"{len(candidates) - len(lines):,}"
        lines.append(f"  and {remainder} more")
    return SlabcutError("\n".join([f"{name} holds several datasets. Name one, as in FILE::/path:", *lines]))
