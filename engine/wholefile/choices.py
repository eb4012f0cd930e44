"""Edits the options of a whole-file export one object at a time, as the window's plan table does."""

from collections.abc import Collection, Iterable, Mapping

from slabcut.engine.wholefile.options import AUTO, NONE, FileOptions, LinkRule

_MAX_EXPLICIT_RULES = 50


def _iter_lineage(path: str) -> Iterable[str]:
    """Yield `path` and then each group that contains it, without the root."""
    while path.strip("/"):
        yield path
        path = path.rpartition("/")[0]


def _find_roots(paths: Collection[str]) -> tuple[str, ...]:
    """Return those of `paths` that are in no group that is one of `paths`."""
    path_set = set(paths)
    return tuple(path for path in paths if path_set.isdisjoint(_iter_lineage(path.rpartition("/")[0])))


def find_members(paths: Iterable[str], roots: Iterable[str]) -> set[str]:
    """Return those of `paths` that are one of `roots`, or are in a group that is."""
    root_set = set(roots)
    return {path for path in paths if not root_set.isdisjoint(_iter_lineage(path))}


def exclude_paths(options: FileOptions, paths: Iterable[str]) -> FileOptions:
    """Return `options` with the objects `paths` excluded too."""
    return options._replace(exclude=_find_roots(dict.fromkeys([*options.exclude, *paths])))


def restore_paths(options: FileOptions, paths: Collection[str], excluded_paths: Collection[str]) -> FileOptions:
    """Return `options` such that the objects `paths` are written, with their members and their groups.

    `excluded_paths` are all objects that `options` leaves out. They replace its patterns, which have no exceptions.
    """
    restored = find_members(excluded_paths, paths) | {group for path in paths for group in _iter_lineage(path)}
    remaining = [path for path in excluded_paths if path not in restored]
    return options._replace(include=(), exclude=_find_roots(remaining))


def set_links(options: FileOptions, axes_by_path: Mapping[str, str]) -> FileOptions:
    """Return `options` with the link of each array in `axes_by_path`. An empty text removes the array's rule."""
    kept_rules = (rule for rule in options.links if rule.pattern not in axes_by_path)
    return options._replace(links=(*kept_rules, *(LinkRule(*item) for item in axes_by_path.items() if item[1])))


def decide_proposals(options: FileOptions, axes_by_path: Mapping[str, str], *, is_accepted: bool) -> FileOptions:
    """Return `options` with the links `axes_by_path`, which accept or reject proposals as `is_accepted` says.

    A rule for each array leaves later proposals undecided. Many are replaced by one rule, to keep commands short.
    """
    return set_links(
        options, {"": AUTO if is_accepted else NONE} if len(axes_by_path) > _MAX_EXPLICIT_RULES else axes_by_path
    )
