"""Lists the paths in a file without opening its datasets, which is many times faster than `iter_entries`."""

import contextlib
import os
from collections.abc import Iterator

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.catalog.listing import list_member_paths
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.paths import encode_path, find_object


def iter_paths(file: h5py.File) -> Iterator[str]:
    """Yield every path in `file`, depth first.

    A group that has several links is entered once, and the members of a group that cannot be listed are skipped.
    """
    visited_groups = set()
    pending = ["/"]
    while pending:
        yield (path := pending.pop())
        with contextlib.suppress(SlabcutError, *H5_ERRORS):
            object_info = h5py.h5g.get_objinfo(file.id, encode_path(path))
            if object_info.type == h5py.h5g.GROUP:
                # Keyed by file name, because a linked file gets a new file number each time it is opened.
                identity = os.path.realpath(find_object(file, path).file.filename), object_info.objno
                if identity not in visited_groups:
                    visited_groups.add(identity)
                    pending += reversed(list_member_paths(file, path))
