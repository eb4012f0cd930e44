"""Searches the neighborhood of a dataset for arrays to link. It runs in a worker process, so it must not import Qt."""

import contextlib
import posixpath
import re
from collections import deque

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.catalog import Catalog
from slabcut.engine.formats.path_patterns import format_path_list
from slabcut.engine.model.image_axes import ImageAxes
from slabcut.engine.model.links import RelatedArray
from slabcut.engine.model.nodes import LABEL_PATH_PATTERN
from slabcut.engine.types import Shape

_MAX_NEARBY_PATH_COUNT = 250
_MASK_OR_EPISODE_PATTERN = re.compile(r"(?i)mask|/(?:actions?|states)$")


def search_related_arrays(
    catalog: Catalog, path: str, shape: Shape, image_axes: ImageAxes, frame_axis: int | None, joined_axis: int | None
) -> list[RelatedArray]:
    """Return the arrays near the dataset or stack `path` of `catalog` that can be linked to it.

    `shape`, `image_axes` and `frame_axis` describe it as it is displayed, which is joined with other files along
    `joined_axis` unless that is None.
    """
    if catalog.is_pattern_or_list(path):
        return _search_related_stacks(catalog, catalog.find_matching_paths(path), shape, image_axes, frame_axis)
    if catalog.is_group(path) and catalog.read_entry(path).is_stack:
        return []
    path = catalog.resolve_group_path(path) or path
    paths = _list_nearby_paths(catalog, path)
    # Most files have nothing to link, and need neither the conventions nor their attributes.
    if not any(LABEL_PATH_PATTERN.search(other) or _MASK_OR_EPISODE_PATTERN.search(other) for other in paths):
        return []

    from slabcut.engine.file_api import open_tree
    from slabcut.engine.formats.hdf5.external import AccessPolicy
    from slabcut.engine.sources.identity import SourceIdentity
    from slabcut.engine.wholefile.conventions import create_graph
    from slabcut.engine.wholefile.relations import find_related_arrays

    access = AccessPolicy(catalog.file_path, SourceIdentity(), False, False)
    with contextlib.closing(open_tree(catalog.file_path, path, access, paths)) as tree:
        graph = create_graph(tree)
        stored_shape = graph.get_shape(tree.main_path) if tree.main_path else ()
        is_displayed = len(stored_shape) == len(shape) and all(
            axis == joined_axis or extent == shape[axis] for axis, extent in enumerate(stored_shape)
        )
        return find_related_arrays(graph, tree.main_path, image_axes, frame_axis) if is_displayed else []


def _search_related_stacks(
    catalog: Catalog, part_paths: list[str], shape: Shape, image_axes: ImageAxes, frame_axis: int | None
) -> list[RelatedArray]:
    """Return what can be linked to the stack of `part_paths`. The other arguments are `search_related_arrays`'s.

    An array that is related to the first part becomes a stack if every other part has a counterpart of it. The
    counterpart of /a/label for the parts /a/raw and /b/raw is /b/label.
    """
    if 0 in image_axes:
        return []
    part_image_axes = ImageAxes(*(None if axis is None else axis - 1 for axis in image_axes))
    part_frame_axis = frame_axis - 1 if frame_axis else None
    first_names = part_paths[0].split("/")
    renamings = [
        {old: new for old, new in zip(first_names, path.split("/"), strict=False) if old != new} for path in part_paths
    ]
    related = []
    for array in search_related_arrays(catalog, part_paths[0], shape[1:], part_image_axes, part_frame_axis, None):
        paths = ["/".join(renaming.get(name, name) for name in array.path.split("/")) for renaming in renamings]
        axes = tuple(None if axis is None else axis + 1 for axis in array.axes)
        if len(set(paths)) == len(set(part_paths)) and all(map(catalog.has_link, paths)):
            related.append(array._replace(path=format_path_list(paths), axes=(0, *axes)))
        elif array.kind == "labels" and len(set(paths)) == 1:  # one mask for all parts
            related.append(array._replace(axes=axes))
    return related


def _list_nearby_paths(catalog: Catalog, path: str) -> set[str]:
    """Return `path`, its ancestors, and everything in the highest of those that has few enough objects in `catalog`."""
    paths, is_within_limit = {path}, True
    while path != "/":
        child_path, path = path, posixpath.dirname(path)
        limit = _MAX_NEARBY_PATH_COUNT - len(paths)
        descendants = _list_descendants(catalog, path, child_path, limit) if is_within_limit else None
        is_within_limit = descendants is not None
        paths.update([path], descendants or ())
    return paths


def _list_descendants(catalog: Catalog, group_path: str, skipped_path: str, limit: int) -> list[str] | None:
    """Return the paths below `group_path` in `catalog` outside `skipped_path`, or None if they exceed `limit`."""
    paths, pending = list[str](), deque([group_path])
    while pending:
        with contextlib.suppress(SlabcutError):  # a broken link
            if catalog.is_group(path := pending.popleft()):
                if len(paths) + catalog.count_members(path) > limit:
                    return None
                members = [member for member in catalog.list_member_paths(path) if member != skipped_path]
                paths += members
                pending += members
    return paths
