"""Opens a series of files that are joined along an existing axis."""

import contextlib
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

import h5py

from slabcut.engine.api import open_dataset
from slabcut.engine.batch.sources import BatchSource, find_sources
from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.file_api import open_tree
from slabcut.engine.file_view import FileView
from slabcut.engine.formats.array_tree import ArrayFileTree
from slabcut.engine.formats.dispatch import open_any_file
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.hdf5.paths import find_dataset, to_absolute_path
from slabcut.engine.formats.hdf5.source import Hdf5Array
from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.dimensions import find_axis
from slabcut.engine.indexing.text_input import normalize_text
from slabcut.engine.model.casting import find_complex_dtype
from slabcut.engine.operators.arguments import parse_choice
from slabcut.engine.operators.complex_pairs import ComplexSource
from slabcut.engine.operators.recipe import Recipe, Step
from slabcut.engine.operators.scaling import VALUE_MODES
from slabcut.engine.operators.series import validate_concat_axis
from slabcut.engine.runtime.context import validate_device
from slabcut.engine.sources.base import Source
from slabcut.engine.sources.identity import FileState, SourceIdentity, get_file_state
from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.view import View
from slabcut.engine.wholefile.conventions import create_graph
from slabcut.engine.wholefile.series.members import SeriesMember, sort_members, summarize_member
from slabcut.engine.wholefile.series.tree import SeriesTree

SeriesSources: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
MemberCache: TypeAlias = dict[Hashable, tuple[list[FileState | None], list[SeriesMember]]]
"""The states of the files of a series, and their members, for each request."""


def open_series(
    sources: SeriesSources,
    axis: str | int,
    dataset: str | None = None,
    *,
    values: str | None = None,
    layout: str | None = None,
    device: str = "auto",
    allow_missing: bool = False,
    allow_outside: bool = False,
) -> View:
    """Open one dataset of several files as a lazy view, joined along an existing axis.

    The files are put in the order of that axis's coordinates, if it has any. Times get the units of the first file.

    Parameters
    ----------
    sources : str, path-like, or iterable of them
        "FILE", "FILE::/path", or glob patterns of either.
    axis : str or int
        The name, letter or number of the axis.
    dataset : str, optional
        The path in each file. By default it is the main dataset of the first.
    values : {"stored", "physical"}, optional
        Apply `View.with_values`. Files that are packed differently can be joined only as "physical".
    layout, device, allow_missing, allow_outside
        As for `open_dataset`.

    Returns
    -------
    View
        The joined dataset. Close it, or use it as a context manager.

    Raises
    ------
    UsageError
        If an argument is invalid.
    SlabcutError
        If a file cannot be opened, two overlap, or their other coordinates, units or packing disagree.
    """
    request = create_series_request(_find_files(sources), axis, dataset, values, layout, allow_missing, allow_outside)
    view = request.open_dataset(device).apply(Recipe().with_concat_axis(axis))
    view = view if layout is None else view.with_layout(layout)
    return view if values is None else view.with_values(values)


def open_file_series(
    sources: SeriesSources,
    axis: str | int,
    dataset: str | None = None,
    *,
    values: str | None = None,
    layout: str | None = None,
    device: str = "auto",
    allow_missing: bool = False,
    allow_outside: bool = False,
) -> FileView:
    """Open several whole files as one lazy view, with every dataset that has an axis joined along it.

    A dataset that lacks the axis must be the same in all files. Attributes that differ are dropped.

    Parameters
    ----------
    sources, axis, values, layout, device, allow_missing, allow_outside
        As for `open_series`.
    dataset : str, optional
        The main dataset, as for `open_file`. `axis` is one of its axes.

    Returns
    -------
    FileView
        The joined file. Close it, or use it as a context manager.

    Raises
    ------
    UsageError
        If an argument is invalid.
    SlabcutError
        As for `open_series`, for the main dataset. Any other raises when it is read or exported.
    """
    request = create_series_request(_find_files(sources), axis, dataset, values, layout, allow_missing, allow_outside)
    view = request.open_file(device).apply(Recipe().with_concat_axis(axis))
    view = view if layout is None else view.with_layout(layout)
    return view if values is None else view.apply(Recipe((Step.from_arguments("with_values", values=values),)))


@dataclass(frozen=True)
class SeriesRequest:
    """The picklable arguments from which a series is opened. `paths` are absolute."""

    paths: tuple[Path, ...]
    main_path: str
    axis: str | int
    may_decode: bool
    layout: str | None
    allow_missing: bool
    allow_outside: bool
    member_cache: MemberCache | None = field(default=None, compare=False, repr=False, kw_only=True)
    """If given, files that have not changed since an earlier request with this cache are not summarized again."""

    def _open_array(self, path: Path, dataset_path: str) -> View:
        """Open `dataset_path` in the file `path`."""
        return open_dataset(path, dataset_path, allow_missing=self.allow_missing, allow_outside=self.allow_outside)

    def _open_part(self, path: Path, node: TreeNode, needs_conventions: bool) -> Source:
        """Return the array `node` of the file `path` as a source, which is closed when it is no longer referenced.

        Unless it `needs_conventions`, it may have only storage metadata, which takes a fraction of the time.
        """
        access = AccessPolicy(path, SourceIdentity(), self.allow_missing, self.allow_outside)
        if node.is_indirect:  # only the tree knows whether its path stands for a stack
            return open_tree(path, self.main_path, access).open_source(node.path)
        if not isinstance(file := open_any_file(path, access), h5py.File):
            # Only the tree has a path for a root array, and for the coordinates in OME or ImageJ metadata.
            if not file.has_link(node.path):
                return ArrayFileTree(file, self.main_path).open_source(node.path)
            return file.open_source(node.path)[0]
        if needs_conventions:
            return self._open_array(path, node.path).expression.source
        return Hdf5Array(find_dataset(file, node.path), escape_text(f"{path.name}::{node.path}"), access)

    def _open_member(self, path: Path, main_path: str, identity: SourceIdentity) -> "contextlib.closing[FileTree]":
        """Open the file `path` as a tree whose main array is `main_path`, recording its state in `identity`."""
        access = AccessPolicy(path, identity, self.allow_missing, self.allow_outside)
        return contextlib.closing(open_tree(path, main_path, access))

    def is_bare_file_of(self, convention: str) -> bool:
        """Return whether no dataset is named, and the first file follows `convention`, such as "netCDF"."""
        with self._open_member(self.paths[0], self.main_path, SourceIdentity()) as tree:
            return not tree.is_main_named and tree.follows_convention(convention)

    def open_dataset(self, device: str) -> View:
        """Open the main dataset for `device`. Raise `SlabcutError` if the first file has several candidates."""
        validate_device(device)
        with self._open_array(self.paths[0], self.main_path) as view:
            request = replace(self, main_path=view.expression.source.identity.label)
        return _open_main_array(request, SourceIdentity()).on(device)

    def open_file(self, device: str) -> FileView:
        """Open the whole files for `device`."""
        validate_device(device)
        return FileView(self.open_tree(SourceIdentity()), device)

    def open_tree(self, identity: SourceIdentity) -> SeriesTree:
        """Open each file in turn, recording its state in `identity`, and return the joined tree."""
        with self._open_member(self.paths[0], self.main_path, identity) as tree:
            graph = create_graph(tree)
            main_path, is_main_named = graph.main_path, tree.is_main_named
            # A stack has the path of its first part, which would open that part alone.
            is_stack = any(node.merged_into == main_path for node in tree.nodes.values())
            request = self if is_stack else replace(self, main_path=main_path)
            axis, axis_name = self._find_axis(tree, main_path)
            dimension = graph.get_dimensions(main_path)[axis]
            dimensions = {path: graph.get_dimensions(path) for path, node in tree.nodes.items() if node.shape}
        joined_axes = {path: items.index(dimension) for path, items in dimensions.items() if dimension in items}
        members = request._summarize_members(main_path, len(dimensions[main_path]), joined_axes, identity)
        members = sort_members(members, axis_name)
        with contextlib.ExitStack() as exit_stack:
            first_tree = exit_stack.enter_context(self._open_member(members[0].path, request.main_path, identity))
            series = SeriesTree(first_tree, members, joined_axes, request._open_part, may_decode=self.may_decode)
            series.is_main_named = is_main_named
            identity.label = repr((main_path, axis, [member.name for member in members]))
            series.require_common_coordinates()
            exit_stack.pop_all()
        return series

    def _summarize_members(
        self, main_path: str, rank: int, joined_axes: dict[str, int], identity: SourceIdentity
    ) -> list[SeriesMember]:
        """Return the member of each file, whose array `main_path` must have `rank`, and record it in `identity`.

        `joined_axes` has the joined axis of each array.
        """
        cache = {} if self.member_cache is None else self.member_cache
        key, states = replace(self, member_cache=None), list(map(get_file_state, self.paths))
        if key in cache and cache[key][0] == states:
            for path, state in zip(self.paths, states, strict=True):
                identity.record_open_file(path, state)
            return cache[key][1]
        members: list[SeriesMember] = []
        for path in self.paths:
            with self._open_member(path, self.main_path, identity) as tree:
                if tree.main_path != main_path or len(tree.nodes[main_path].shape or ()) != rank:
                    raise SlabcutError(
                        f"{escape_text(main_path)} has other axes in {tree.name} than in the first file."
                    )
                members.append(summarize_member(path, tree, joined_axes, next(iter(members), None)))
        if all(member.files == {member.path} for member in members):  # `states` covers no linked file
            cache[key] = states, members
        return members

    def _find_axis(self, tree: FileTree, main_path: str) -> tuple[int, str]:
        """Return the number of the joined axis in the array `main_path` of `tree`, and its name for messages."""
        if not main_path:
            raise SlabcutError(f"{tree.name} holds no numeric dataset to join.")
        if "slabcut_packed" in tree.read_attributes(main_path):  # its stored axis has bytes, and not frames
            raise SlabcutError(f"{tree.name} has packed frames, which cannot be joined. Export them unpacked first.")
        view = View(ArrayExpression.from_source(tree.open_source(main_path)))
        layout = (view if self.layout is None else view.with_layout(self.layout)).layout
        coordinate_indexes, text = (
            view.expression.source.metadata.create_coordinate_indexes(),
            normalize_text(str(self.axis)).strip(),
        )
        try:
            axis = int(text) if text.isdecimal() else find_axis(text, layout, coordinate_indexes)[0]
        except SlabcutError as error:
            error.args = (str(error).replace("In the selection,", "The files cannot be joined, since"),)
            raise
        if axis >= view.ndim:
            raise SlabcutError(f"{view.expression.source.metadata.name} has no axis {axis}; it has {view.ndim} axes.")
        return axis, coordinate_indexes[axis].name or f"axis {axis}"


def _find_files(sources: SeriesSources) -> list[BatchSource]:
    """Return the files that the paths and patterns `sources` name."""
    patterns = sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    return find_sources(patterns, expand_datasets=False)


def create_series_request(
    matches: Sequence[BatchSource],
    axis: str | int,
    dataset: str | None,
    values: str | None,
    layout: str | None,
    allow_missing: bool,
    allow_outside: bool,
) -> SeriesRequest:
    """Return the request for the files `matches`. The other arguments are those of `open_series`."""
    if not matches:
        raise UsageError("There are no sources.")
    validate_concat_axis(axis)
    if not isinstance(dataset, str | None):
        raise UsageError(f"`dataset` must be a path; got {dataset!r}.")
    dataset_paths = {to_absolute_path(path) for path in (dataset, *(match.dataset for match in matches)) if path}
    if len(dataset_paths) > 1:
        raise UsageError(f"The sources must name one dataset; got {escape_text(', '.join(sorted(dataset_paths)))}.")
    paths = tuple(Path(match.file) for match in matches)
    may_decode = values is not None and parse_choice(values, VALUE_MODES, "values") == "physical"
    return SeriesRequest(paths, next(iter(dataset_paths), "/"), axis, may_decode, layout, allow_missing, allow_outside)


def _open_main_array(request: SeriesRequest, identity: SourceIdentity) -> View:
    """Return the main array of the series `request`. Raise `SourceChangedError` if `identity` has outdated states."""
    tree = request.open_tree(identity.create_copy() if identity.has_files else identity)
    tree.identity.check_unchanged()
    source = tree.open_source(tree.main_path)
    complex_dtype = find_complex_dtype(source.metadata.dtype)
    expression = ArrayExpression.from_source(source if complex_dtype is None else ComplexSource(source, complex_dtype))
    return View(expression, reopen=partial(_open_main_array, request, tree.identity))
