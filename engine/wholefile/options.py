"""The arguments of the recipe step `whole_file`, and the path patterns in them."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.text_input import normalize_text
from slabcut.engine.operators.recipe import WHOLE_FILE, Recipe, Step
from slabcut.engine.sources.tree import FileTree

AUTO, NONE = "auto", "none"


class LinkRule(NamedTuple):
    """One `links` item. Without a `pattern`, `axes` is "auto" or "none" and decides every proposal."""

    pattern: str
    axes: str


class FileOptions(NamedTuple):
    """The merged arguments of a recipe's `whole_file` steps."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    links: tuple[LinkRule, ...] = ()
    jpeg_quality: int | None = None
    all_demos: bool = False

    def to_step(self) -> Step:
        """Return the `whole_file` step that has these options."""
        links = [f"{rule.pattern}={rule.axes}" if rule.pattern else rule.axes for rule in self.links]
        arguments = {name: value or None for name, value in (self._asdict() | {"links": links}).items()}
        return Step.from_arguments(WHOLE_FILE, **arguments)


def read_options(step: Step | None) -> FileOptions:
    """Return the options of the `whole_file` step `step`, or the defaults if it is None."""
    return split_recipe(Recipe((step,)))[1] if step else FileOptions()


def split_recipe(recipe: Recipe) -> tuple[Recipe, FileOptions]:
    """Return `recipe` without its `whole_file` steps, and their options. Raise `UsageError` if one is invalid."""
    texts: dict[str, list[str]] = {"include": [], "exclude": [], "links": []}
    quality, all_demos = None, False
    for arguments in (step.arguments for step in recipe.steps if step.op == WHOLE_FILE):
        quality = arguments.get("jpeg_quality", quality)
        all_demos = arguments.get("all_demos", all_demos)
        for name, items in texts.items():
            items += _to_texts(arguments.get(name, []), name)
    if quality is not None and (type(quality) is not int or not 1 <= quality <= 100):
        raise UsageError(f"`jpeg_quality` must be an integer from 1 to 100; got {repr(quality)[:80]}.")
    if not isinstance(all_demos, bool):
        raise UsageError(f"`all_demos` must be true or false; got {repr(all_demos)[:80]}.")
    links = tuple(map(_parse_link_rule, texts["links"]))
    options = FileOptions(tuple(texts["include"]), tuple(texts["exclude"]), links, quality, all_demos)
    return Recipe(tuple(step for step in recipe.steps if step.op != WHOLE_FILE)), options


def normalize_recipe(recipe: Recipe) -> Recipe:
    """Return `recipe` with exactly one `whole_file` step, at its end, which merges all that it had."""
    array_recipe, options = split_recipe(recipe)
    return array_recipe + Recipe((options.to_step(),))


def _to_texts(value: Any, name: str) -> list[str]:
    """Return the argument `name`, whose `value` is a string or a list of them, as a list. None may be blank."""
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) and item.strip() for item in items):
        raise UsageError(f"`{name}` must be text that is not blank, or a list of it; got {repr(value)[:80]}.")
    return items


def _parse_link_rule(text: str) -> LinkRule:
    """Parse `text`, which is "auto", "none" or "PATTERN=AXES". Raise `UsageError` for anything else."""
    pattern, _, axes = text.rpartition("=")
    axes = "".join(normalize_text(axes).split())
    axes = axes.lower() if axes.lower() in (AUTO, NONE) else axes
    if not axes or not (pattern.strip() or (axes in (AUTO, NONE) and "=" not in text)):
        raise UsageError(f'A link must be "auto", "none", or PATH=AXES as in "/action=F?"; got {text[:80]!r}.')
    return LinkRule(pattern.strip(), axes)


def match_paths(tree: FileTree, patterns: Iterable[str], option_name: str) -> list[str]:
    """Return the paths in `tree` that match any of the glob `patterns`. Raise `SlabcutError` if one matches none.

    `*` stays within one name, and `**` spans groups. A pattern without a leading slash matches at any depth. The path
    of an object is taken literally. `option_name` identifies the patterns in the error.
    """
    matches: dict[str, None] = {}
    for text in patterns:
        paths = [text] if text in tree.nodes else _match_pattern(tree, text.strip())
        if not paths:
            raise SlabcutError(
                f"The {option_name} pattern {escape_text(text)!r} matches nothing in {tree.name}. "
                "`slabcut info` lists what it holds."
            )
        matches |= dict.fromkeys(paths)
    return list(matches)


def _match_pattern(tree: FileTree, pattern: str) -> list[str]:
    """Return the paths in `tree` that the glob `pattern` matches, following links to groups on the way."""
    names = ["**"] * (not pattern.startswith("/")) + [name for name in pattern.split("/") if name]
    paths = ["/"]
    for name in names:
        groups = list(dict.fromkeys(node.path for node in map(tree.resolve, paths) if node))
        if name == "**":
            reached: dict[str, None] = {}
            for group in groups:
                if group not in reached:
                    reached |= dict.fromkeys([group, *(node.path for node in tree.iter_descendants(group))])
            paths = list(reached)
        else:
            is_match = re.compile(fnmatch.translate(name)).match
            children = (node for group in groups for node in tree.list_children(group))
            paths = [node.path for node in children if node.name == name or is_match(node.name)]
    return paths
