"""Links arrays to the main array's axes as the user asks, and proposes links between axes of equal length."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import escape_text, format_count, format_shape
from slabcut.engine.indexing.dimensions import find_axis
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.wholefile.dimensions import Dimension, DimensionGraph
from slabcut.engine.wholefile.options import AUTO, NONE, LinkRule, match_paths

_MAX_MATCHINGS = 10_000


class Leader(NamedTuple):
    """An array on which the recipe is resolved, with the `layout` and names by which links refer to its axes."""

    path: str
    layout: Layout
    coordinate_indexes: Sequence[CoordinateIndex]

    def get_label(self, axis: int) -> str:
        """Return the letter of `axis`, or else its name, or else its number."""
        letter = self.layout[axis : axis + 1].strip(UNKNOWN_LETTER)
        return letter or self.coordinate_indexes[axis].axis.name or str(axis)


class Linker:
    """Edits `graph` in terms of the axes of `leaders`, the first of which is the main array."""

    def __init__(self, graph: DimensionGraph, leaders: list[Leader]) -> None:
        """Index `leaders` by the groups that contain them."""
        self._graph, self._leaders = graph, leaders
        self._leader_by_group: dict[str, Leader] = {}
        for leader in leaders:
            for group_path in _iter_group_paths(leader.path):
                self._leader_by_group.setdefault(group_path, leader)
        self.automatic_paths: set[str] = set()
        """The arrays whose proposals the user has accepted by name."""

    def _find_leader(self, path: str) -> Leader:
        """Return the leader that is nearest to the array `path` in the hierarchy, such as that of its own episode."""
        return next(filter(None, map(self._leader_by_group.get, _iter_group_paths(path))))

    def apply_rule(self, rule: LinkRule) -> None:
        """Link the arrays that `rule.pattern` matches, or that a matching group contains, to `rule.axes`."""
        graph, tree = self._graph, self._graph.tree
        matches = filter(None, map(tree.resolve, match_paths(tree, [rule.pattern], "link")))
        nodes = (node for match in matches for node in (match, *tree.iter_descendants(match.path)))
        arrays = filter(None, (tree.find_array(node.path) for node in nodes))
        for path in dict.fromkeys(node.path for node in arrays if node.shape):
            if rule.axes == AUTO:
                self.automatic_paths.add(path)
            elif path == self._leaders[0].path:
                if path == rule.pattern and rule.axes == NONE:
                    raise SlabcutError(f"{escape_text(path)} is the main dataset, to which the links refer.")
            elif rule.axes == NONE:
                graph.override(path, [None] * len(graph.get_shape(path)))
            else:
                graph.override(path, self._parse_axes(path, rule.axes))

    def _parse_axes(self, path: str, text: str) -> list[Dimension | None]:
        """Return the dimension that `text` gives each axis of the array `path`. Raise if it does not fit the array."""
        graph, leader = self._graph, self._find_leader(path)
        shape, leader_shape = graph.get_shape(path), graph.get_shape(leader.path)
        tokens = text.split(",") if "," in text or len(text) != len(shape) else list(text)
        prefix = escape_text(f"The link {path}={text}")
        if len(tokens) != len(shape):
            raise SlabcutError(
                f"{prefix} needs one letter, name, number or ? for each of the dataset's "
                f"{format_count(len(shape), 'axis', 'axes')} ({format_shape(shape)})."
            )
        dimensions: list[Dimension | None] = []
        for size, token in zip(shape, tokens, strict=True):
            if token == UNKNOWN_LETTER:
                dimensions.append(None)
                continue
            try:
                is_number = token.isdecimal() and len(token) < 3 and int(token) < len(leader_shape)
                axis = int(token) if is_number else find_axis(token, leader.layout, leader.coordinate_indexes)[0]
            except SlabcutError:
                labels = ", ".join(map(leader.get_label, range(len(leader_shape))))
                raise SlabcutError(escape_text(f"{prefix} names {token}, but {leader.path} has {labels}.")) from None
            if size != leader_shape[axis]:
                raise SlabcutError(
                    f"{prefix} pairs {size:,} elements with the {leader_shape[axis]:,} of "
                    f"{escape_text(f'{token} in {leader.path}')}."
                )
            dimensions.append(graph.get_dimensions(leader.path)[axis])
        return dimensions

    def get_labels(self) -> dict[Dimension, str]:
        """Return the label of each dimension of the leaders."""
        return {
            dimension: leader.get_label(axis)
            for leader in reversed(self._leaders)
            for axis, dimension in enumerate(self._graph.get_dimensions(leader.path))
        }

    def propose_links(
        self, path: str, linked_dimensions: Collection[Dimension], cut_dimensions: Collection[Dimension]
    ) -> list[tuple[Dimension | None, ...]]:
        """Return the best ways to pair the undecided axes of the array `path` with its leader's axes by length.

        An axis is undecided unless it is known, or in `linked_dimensions`. The axes keep their order, and as many as
        possible are paired. Return an empty list if none would be paired with one of `cut_dimensions`.
        """
        graph, leader_path = self._graph, self._find_leader(path).path
        shape, leader_shape = graph.get_shape(path), graph.get_shape(leader_path)
        if set(shape).isdisjoint(leader_shape):
            return []
        own_dimensions, leader_dimensions = graph.get_dimensions(path), graph.get_dimensions(leader_path)
        axes = [
            axis
            for axis, dimension in enumerate(own_dimensions)
            if (path, axis) not in graph.known_axes
            and dimension not in linked_dimensions
            and shape[axis] in leader_shape
        ]
        free_axes = [
            axis
            for axis, dimension in enumerate(leader_dimensions)
            if dimension not in own_dimensions and leader_shape[axis] in shape
        ]
        for count in range(min(len(axes), len(free_axes)), 0, -1):
            pairings = (
                dict(zip(own_axes, leader_axes, strict=True))
                for own_axes in itertools.combinations(axes, count)
                for leader_axes in itertools.combinations(free_axes, count)
            )
            if links := [
                tuple(leader_dimensions[pairs[axis]] if axis in pairs else None for axis in range(len(shape)))
                for pairs in itertools.islice(pairings, _MAX_MATCHINGS)
                if all(shape[axis] == leader_shape[leader_axis] for axis, leader_axis in pairs.items())
            ]:
                is_cut = any(dimension in cut_dimensions for link in links for dimension in link)
                return links if is_cut else []
        return []


def _iter_group_paths(path: str) -> Iterator[str]:
    """Yield the paths of the groups that contain `path`, innermost first. The root is ""."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def format_link(labels: Sequence[str]) -> str:
    """Return the `labels` of an array's axes as a link's text, such as "F?" or "time,?", or "" if all are "?"."""
    if all(label == UNKNOWN_LETTER for label in labels):
        return ""
    return ("" if all(len(label) == 1 and not label.isdecimal() for label in labels) else ",").join(labels)
