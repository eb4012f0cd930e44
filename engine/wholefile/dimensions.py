"""Records which axes of a file's arrays are the same dimension, and how that is known."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from slabcut.engine.expression import ArrayExpression
from slabcut.engine.sources.tree import FileTree

Dimension: TypeAlias = tuple[str, int]
"""A set of axes that are cut alike, identified by the path and axis number of one of them."""
Role: TypeAlias = Literal["data", "coordinate", "mask", "label", "width"]
"""The meaning of an array's values, which selects its method under a reduction. Widths of intervals add up."""

DECLARED = "declared"
_DECLARATION_AXIS = -1


class DimensionGraph:
    """The shared dimensions of the arrays in `tree`. Every path is canonical, as `FileTree.resolve` returns it."""

    def __init__(self, tree: FileTree) -> None:
        """Link the axes that have the same declared dimension in `tree`, and the same length."""
        self.tree = tree
        self.main_path = tree.main_path
        """The array to which axis letters refer. A convention may choose another unless `tree.is_main_named`."""
        self.cuts_all_demos = not tree.is_main_named
        """True if the recipe is resolved on each episode of a file that holds several."""
        self.origin = DECLARED
        """The label that `share` records: "declared", "user", or the name of the convention that is being applied."""
        self.origins: dict[str, str] = {}
        """The first label under which each array was linked."""
        self.known_axes: set[tuple[str, int]] = set()
        """The path and number of each axis whose dimension is certain, so that no other is proposed for it."""
        self.roles: dict[str, Role] = {}
        self.episode_paths: set[str] = set()
        """The groups that each have their own frames, if the recipe is resolved for all of them."""
        self.peers: dict[str, None] = {}
        """The arrays, in order, on which the recipe is resolved for the dimensions that the main array lacks."""
        self.companions: dict[str, list[str]] = {}
        """For each array, the objects that describe it."""
        self.conflicts: dict[str, list[Dimension]] = {}
        """For each array, the dimensions that it declares although it has another length."""
        self.image_rows: dict[str, str] = {}
        """The format, "jpeg" or "png", of each array that holds one encoded image in each row."""
        self.decoded_frames: dict[str, ArrayExpression] = {}
        """The decoded values of each array in `image_rows`."""
        self._parents: dict[Dimension, Dimension] = {}
        self._sizes: dict[Dimension, int] = {}
        self._detached_axes: set[Dimension] = set()
        self._shapes = {path: node.shape for path, node in tree.nodes.items() if node.shape is not None}
        self._link_declared_dimensions()

    def _link_declared_dimensions(self) -> None:
        """Share the dimensions in each `TreeNode.dimensions`. A dimension has the length of its longest axis."""
        nodes = [node for node in self.tree.nodes.values() if any(node.dimensions)]
        for node in nodes:
            for name, size in zip(node.dimensions, node.shape or (), strict=False):
                self._sizes[name, _DECLARATION_AXIS] = max(size, self._sizes.get((name, _DECLARATION_AXIS), 0))
        for node in nodes:
            dimensions = [(name, _DECLARATION_AXIS) if name else None for name in node.dimensions]
            # netCDF extends each variable separately along an unlimited dimension, and reads the rest as missing.
            self._shapes[node.path] = tuple(
                self._sizes[dimension]
                if dimension and (node.is_dimension_only or axis in node.unlimited_axes)
                else size
                for axis, (size, dimension) in enumerate(itertools.zip_longest(node.shape or (), dimensions))
            )
            if rejected_dimensions := self.share(node.path, dimensions, is_complete=False):
                self.conflicts[node.path] = rejected_dimensions
            self.known_axes.update((node.path, axis) for axis, name in enumerate(node.dimensions) if name)
            for name in filter(self._shapes.__contains__, itertools.chain(node.dimensions, *node.scale_paths)):
                self.roles[name] = "coordinate"
                self.add_companion(node.path, name)

    def get_shape(self, path: str) -> tuple[int, ...]:
        """Return the length of each dimension of the array `path`."""
        return self._shapes[path]

    def get_size(self, dimension: Dimension) -> int:
        """Return the length of `dimension`."""
        path, axis = dimension
        return self._sizes[dimension] if axis < 0 else self._shapes[path][axis]

    def find_dimension(self, dimension: Dimension) -> Dimension:
        """Return the current identifier of `dimension`, which later calls of `share` may change."""
        root = dimension
        while root in self._parents:
            root = self._parents[root]
        while dimension != root:
            self._parents[dimension], dimension = root, self._parents[dimension]
        return root

    def get_dimensions(self, path: str) -> tuple[Dimension, ...]:
        """Return the dimension of each axis of the array `path`."""
        return tuple(
            self._get_private_dimension(path, axis)
            if (path, axis) in self._detached_axes
            else self.find_dimension((path, axis))
            for axis in range(len(self._shapes[path]))
        )

    def _get_private_dimension(self, path: str, axis: int) -> Dimension:
        """Return a dimension that only `axis` of the array `path` has."""
        dimension = (path, _DECLARATION_AXIS - 1 - axis)
        self._sizes[dimension] = self._shapes[path][axis]
        return dimension

    def share(self, path: str, dimensions: Sequence[Dimension | None], *, is_complete: bool = True) -> list[Dimension]:
        """Make the leading axes of the array `path` the given `dimensions`. None leaves an axis as it is.

        With `is_complete`, the array has no other shared dimension, so none is proposed for it. Return the dimensions
        that were rejected because their length differs from that of the axis.
        """
        self.origins.setdefault(path, self.origin)
        if is_complete:
            self.known_axes.update((path, axis) for axis in range(len(self._shapes[path])))
        rejected_dimensions = []
        for axis, (size, dimension) in enumerate(zip(self._shapes[path], dimensions, strict=False)):
            if dimension is None:
                continue
            if size != self.get_size(dimension):
                rejected_dimensions.append(dimension)
            elif (root := self.find_dimension((path, axis))) != (other_root := self.find_dimension(dimension)):
                self._parents[root] = other_root
        return rejected_dimensions

    def override(self, path: str, dimensions: Iterable[Dimension | None]) -> None:
        """Give the array `path` exactly `dimensions`, one for each axis. None detaches an axis from all others."""
        dimensions = list(dimensions)
        self.conflicts.pop(path, None)
        self.origins[path] = self.origin
        self.share(path, dimensions)
        for axis, dimension in enumerate(dimensions):
            (self._detached_axes.discard if dimension else self._detached_axes.add)((path, axis))

    def add_alias(self, path: str, canonical_path: str) -> None:
        """Give `path`, another name under which the array `canonical_path` is written, the same dimensions."""
        self._shapes[path] = self._shapes[canonical_path]
        self.share(path, self.get_dimensions(canonical_path))

    def is_detached(self, path: str, axis: int) -> bool:
        """Return True if `override` has detached `axis` of the array `path` from the dimension that it declares."""
        return (path, axis) in self._detached_axes

    def set_role(self, path: str, role: Role) -> None:
        """Record the `role` of the array `path`. The default is "data"."""
        self.roles[path] = role

    def find_episode(self, path: str) -> str:
        """Return the one of `episode_paths` that contains the object `path`, or ""."""
        while path and path not in self.episode_paths:
            path = path.rpartition("/")[0]
        return path

    def add_peer(self, path: str) -> None:
        """Have the recipe resolved on the array `path` too, as for each episode of a file with unequal lengths."""
        self.origins.setdefault(path, self.origin)
        self.peers[path] = None

    def add_companion(self, path: str, companion_path: str) -> None:
        """Record that the object `companion_path` describes `path`, so that including `path` includes it too."""
        self.companions.setdefault(path, []).append(companion_path)

    def add_image_rows(self, path: str, image_format: str, frames: ArrayExpression) -> None:
        """Give the array `path`, whose rows are images in `image_format`, the axes of its decoded `frames`."""
        self.image_rows[path], self.decoded_frames[path] = image_format, frames
        self._shapes[path] = (self._shapes[path][0], *frames.shape[1:])
