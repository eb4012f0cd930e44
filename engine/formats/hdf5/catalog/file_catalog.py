"""An HDF5 file as a `Catalog`."""

from collections.abc import Iterator

import h5py

from slabcut.engine.formats.catalog import Catalog
from slabcut.engine.formats.hdf5.catalog import listing, name_search
from slabcut.engine.formats.hdf5.errors import translate_errors
from slabcut.engine.formats.hdf5.files import get_file_path, open_file
from slabcut.engine.formats.hdf5.paths import find_object
from slabcut.engine.formats.hdf5.stacks import patterns
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.nodes import MainDataset, NodeDetails, NodeInfo
from slabcut.engine.sources.base import Source


class Hdf5Catalog(Catalog):
    """The objects of the open `file`, which `close` closes. `Catalog` documents the methods."""

    def __init__(self, file: h5py.File) -> None:
        """Wrap the open `file`."""
        self.file, self.file_path = file, get_file_path(file)

    def close(self) -> None:
        self.file.close()

    def has_link(self, path: str) -> bool:
        return patterns.has_link(self.file, path)

    def is_group(self, path: str) -> bool:
        return isinstance(find_object(self.file, path), h5py.Group)

    def list_member_paths(self, path: str) -> list[str]:
        return listing.list_member_paths(self.file, path)

    def count_members(self, path: str) -> int:
        with translate_errors(f"{escape_text(path)} cannot be listed"):
            return len(find_object(self.file, path))

    def iter_paths(self) -> Iterator[str]:
        return name_search.iter_paths(self.file)

    def expand_pattern(self, pattern: str) -> list[str]:
        return patterns.expand_pattern(self.file, pattern)

    def read_entry(self, path: str) -> NodeInfo:
        return listing.read_entry(self.file, path)

    def read_header_entry(self, path: str) -> NodeInfo:
        return listing.get_header_entry(self.file, path)

    def read_details(self, entry: NodeInfo) -> NodeDetails:
        return listing.read_details(self.file, entry)

    def iter_details(self, path: str, *, detailed: bool) -> Iterator[NodeDetails]:
        return listing.iter_details(self.file, path, detailed=detailed)

    def describe_main_data(self, path: str) -> MainDataset | None:
        return listing.describe_main_data(self.file, path, search=True)

    def find_default_entry(self, path: str) -> NodeInfo:
        return listing.find_default_entry(self.file, path)

    def resolve_group_path(self, path: str) -> str | None:
        return listing.resolve_group_path(self.file, path)

    def open_stack(self, path: str) -> Source:
        from slabcut.engine.formats.hdf5.resolver import open_source  # `info` rarely needs the stack modules

        return open_source(open_file(self.file_path), path)[0]
