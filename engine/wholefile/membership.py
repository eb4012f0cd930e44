"""Decides which objects of a file an export keeps, and keeps links consistent with that."""

import posixpath
from dataclasses import replace

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import escape_text
from slabcut.engine.wholefile.entry import EXCLUDED, NOT_INCLUDED
from slabcut.engine.wholefile.options import FileOptions, match_paths
from slabcut.engine.wholefile.plan import FilePlan


def apply_patterns(plan: FilePlan, options: FileOptions) -> None:
    """Drop the objects of `plan` that `options.include` does not match, or that `options.exclude` does."""
    tree = plan.tree
    if options.include:
        included_paths = _collect_included_paths(plan, match_paths(tree, options.include, "include"))
        for path in tree.nodes:
            if path not in included_paths and plan.is_written(path):
                plan.drop(path, NOT_INCLUDED)
    aliased_paths = {node.target for node in tree.nodes.values() if node.link and node.link.kind != "soft"}
    for path in match_paths(tree, options.exclude, "exclude"):
        if path == "/":
            raise SlabcutError("An exclude pattern matches the root group, so nothing would be written.")
        for node in (tree.nodes[path], *tree.iter_descendants(path)):
            if node.path in aliased_paths and node.shape is not None and plan.is_written(node.path):
                plan.excluded_entries[node.path] = replace(plan.entries[node.path], attribute_updates={})
        plan.drop(path, EXCLUDED)


def _collect_included_paths(plan: FilePlan, paths: list[str]) -> set[str]:
    """Return `paths` with their members, their companions, the targets of their links, and all their groups."""
    tree, included_paths = plan.tree, set()
    while paths:
        if (path := paths.pop()) not in included_paths and (node := tree.nodes.get(path)):
            included_paths.add(path)
            paths += [node.target, node.merged_into, *plan.graph.companions.get(path, ())]
            paths += (child.path for child in tree.list_children(path))
    for path in list(included_paths):
        while (path := tree.nodes[path].parent_path) not in included_paths:
            included_paths.add(path)
    return included_paths | {"/"}


def resolve_links(plan: FilePlan) -> None:
    """Drop each link of `plan` whose target is dropped, and note the links that lead out of the output.

    An excluded array that has another hard link is written under that name instead.
    """
    new_paths: dict[str, str] = {}
    for entry in plan.written_entries:
        node = entry.node
        if node.merged_into:
            plan.drop(node.path, f"merged into {node.merged_into}")
            if posixpath.dirname(node.merged_into) != node.parent_path:
                note = f"The parts of the stack leave their groups, and become the one dataset {node.merged_into}."
                plan.notes.append(escape_text(note))
        elif node.error:
            raise SlabcutError(escape_text(f"{node.path} cannot be copied, since {node.error}. Exclude it."))
        elif node.kind != "link":
            continue
        elif not node.link:
            plan.drop(node.path, "a user-defined link, which only its own program can read")
        elif not node.target:
            entry.reason = "broken, as in the source"
        elif node.target in new_paths and node.link.kind != "soft":
            entry.node = replace(node, target=new_paths[node.target])
        elif not plan.is_written(node.target):
            if node.link.kind != "soft" and (target_entry := plan.excluded_entries.get(node.target)):
                new_node = replace(target_entry.node, path=node.path, link=None)
                plan.entries[node.path] = replace(target_entry, node=new_node, is_external=False)
                plan.graph.add_alias(new_paths.setdefault(node.target, node.path), node.target)
            else:
                plan.drop(node.path, f"its target {node.target} is dropped")
    for entry in plan.written_entries:
        if entry.is_external and entry.node.link and not plan.entries[entry.node.parent_path].is_external:
            entry.reason = f"stays a link to {entry.node.link.file}"
