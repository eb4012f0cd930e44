"""Imaris and BigDataViewer: the resolution levels and summaries that no longer match a volume that is cut or moved."""

import re

from slabcut.engine.wholefile.dimensions import DimensionGraph
from slabcut.engine.wholefile.plan import FilePlan

_VOLUME_PATTERNS = (
    re.compile(r"/DataSet/ResolutionLevel (?P<level>[0-9]+)/(?P<time>TimePoint [0-9]+)/(?P<setup>Channel [0-9]+)/Data"),
    re.compile(r"/(?P<time>t[0-9]{5,})/(?P<setup>s[0-9]{2,})/(?P<level>[0-9]+)/cells"),
)
_IMARIS_SUMMARY_PATHS = ("/DataSetInfo/Image", "/DataSetInfo/TimeInfo", "/DataSetTimes", "/Thumbnail")
_IMARIS_VOLUME_ATTRIBUTE_PATTERN = re.compile("ImageSize.*|Histogram.*")


def _list_volumes(graph: DimensionGraph) -> list[re.Match[str]]:
    """Return the match of the path of each volume in the file of `graph`."""
    paths = (path for path in graph.tree.nodes if path.endswith(("/Data", "/cells")))
    return [match for path in paths for pattern in _VOLUME_PATTERNS if (match := pattern.fullmatch(path))]


def link_volumes(graph: DimensionGraph) -> None:
    """Rule out proposals for the other levels of the main array's volumes, and for their summaries."""
    tree, volumes = graph.tree, _list_volumes(graph)
    main_levels = {
        match["level"] for match in volumes if graph.main_path in (match.string, tree.nodes[match.string].merged_into)
    }
    if main_levels and (thumbnail := tree.find_array("/Thumbnail/Data")):
        graph.share(thumbnail.path, ())
    for match in volumes if main_levels else ():
        for node in tree.list_children(tree.nodes[match.string].parent_path):
            if node.shape is not None and (node.path != match.string or match["level"] not in main_levels):
                graph.share(node.path, ())


def drop_stale_levels(plan: FilePlan) -> None:
    """Drop the other levels of each volume that is cut or merged into a stack, and what describes its former grid."""
    nodes, volumes = plan.tree.nodes, _list_volumes(plan.graph)
    changed = {
        match.string: match
        for match in volumes
        if nodes[match.string].merged_into or plan.entries[match.string].action == "cut"
    }
    changed_keys = {(match["time"], match["setup"]) for match in changed.values()}
    for match in volumes:
        node = nodes[match.string]
        if (match["time"], match["setup"]) not in changed_keys:
            continue
        if node.path not in changed:
            _drop_with_empty_groups(plan, node.parent_path, "it is another resolution level of the image")
            continue
        for sibling in plan.tree.list_children(node.parent_path):
            if sibling.name.startswith("Histogram"):
                plan.drop(sibling.path, "it describes the source's volumes")
        if node.merged_into:
            plan.drop(node.path, f"merged into {node.merged_into}")
            _drop_empty_groups(plan, node.parent_path, f"merged into {node.merged_into}")
        for name in plan.tree.read_attributes(node.parent_path):
            if _IMARIS_VOLUME_ATTRIBUTE_PATTERN.fullmatch(name) and plan.is_written(node.parent_path):
                plan.drop_attribute(node.parent_path, name)
    summary_paths = [f"/{setup}" for _, setup in changed_keys] + list(_IMARIS_SUMMARY_PATHS) * bool(changed)
    for path in filter(plan.is_written, summary_paths):
        plan.drop(path, "it describes the source's volumes")
    if stack_path := next(filter(None, (nodes[path].merged_into for path in changed)), ""):
        plan.notes.append(f"The volumes become the one dataset {stack_path}, outside their format's layout.")
        for name in plan.tree.read_attributes("/"):
            if name.startswith("Imaris"):
                plan.drop_attribute("/", name)


def _drop_with_empty_groups(plan: FilePlan, path: str, reason: str) -> None:
    """Drop the object `path` from `plan` for `reason`, and the groups that this leaves empty."""
    plan.drop(path, reason)
    _drop_empty_groups(plan, plan.tree.nodes[path].parent_path, reason)


def _drop_empty_groups(plan: FilePlan, path: str, reason: str) -> None:
    """Drop the group `path` from `plan` for `reason` if it has no members left, and so on for the groups above it."""
    # Members are dropped in order, so the last one usually decides.
    while path != "/" and not any(plan.is_written(node.path) for node in reversed(plan.tree.list_children(path))):
        plan.drop(path, reason)
        path = plan.tree.nodes[path].parent_path
