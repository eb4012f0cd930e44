"""Finds the variables that the CF attributes of a source refer to: bounds, auxiliary coordinates and the like."""

import contextlib
import posixpath
from collections import deque
from collections.abc import Callable

from slabcut.engine.errors import SlabcutError
from slabcut.engine.model.references import iter_search_paths, list_referenced_names, list_references
from slabcut.engine.sources.base import ArrayMetadata, Source

_MAX_REFERENCE_COUNT = 1000


def collect_auxiliary_sources(
    metadata: ArrayMetadata, path: str, open_variable: Callable[[str], Source]
) -> dict[str, Source]:
    """Return, by name, the variables that the array `metadata` at `path` and its coordinates refer to, transitively.

    `open_variable` opens an absolute path in the same file. A variable for which it raises `SlabcutError` is left out,
    as are the axes' own coordinates and references beyond the first `_MAX_REFERENCE_COUNT`.
    """
    axis_attributes = [axis.coordinates().attributes for axis in metadata.axes if axis.coordinates]
    pending = deque(
        (reference, path)
        for attributes in (metadata.read_attributes(), *axis_attributes)
        for reference in list_references(attributes)
    )
    excluded_names = {posixpath.basename(path), *(axis.name for axis in metadata.axes if axis.coordinates)}
    sources: dict[str, Source] = {}
    for _ in range(_MAX_REFERENCE_COUNT):
        if not pending:
            break
        reference, referrer_path = pending.popleft()
        name = posixpath.basename(reference)
        for search_path in () if name in excluded_names else iter_search_paths(reference, referrer_path):
            with contextlib.suppress(SlabcutError):
                source = open_variable(search_path)
                pending += ((item, search_path) for item in list_references(source.metadata.read_attributes()))
                sources[name] = source
                break
        excluded_names.add(name)
    return sources


def select_grid_mappings(metadata: ArrayMetadata) -> dict[str, Source]:
    """Return the auxiliary variables of `metadata` that are map projections, which hold for any data on its grid."""
    names = list_referenced_names(metadata.read_attributes(), ["grid_mapping"])
    variables = metadata.read_auxiliary_variables()
    return {name: source for name, source in variables.items() if name in names and not source.metadata.shape}
