"""The document model: the displayed dataset, its cut with the undo history, and the playhead positions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from PySide6.QtCore import QObject, Signal

from slabcut.app.gui.models.resolution import CutResolver, Resolution
from slabcut.app.gui.models.series import Series
from slabcut.app.gui.probing import probe, read_tree
from slabcut.engine import Recipe, View
from slabcut.engine.api import reopen_source
from slabcut.engine.editing.cut import Cut
from slabcut.engine.editing.named_regions import get_axis_cuts
from slabcut.engine.formats.file_kind import FileKind
from slabcut.engine.indexing.index_list import AxisIndices
from slabcut.engine.model.image_axes import ImageAxes, choose_image_axes
from slabcut.engine.preview.display_axes import get_initial_positions

if TYPE_CHECKING:
    from slabcut.engine.file_view import FileView

_MAX_UNDO_STEPS = 500


class NodeLocation(NamedTuple):
    """The address of a group, dataset or stack in an HDF5 file."""

    file: Path
    path: str
    """The path of an object, or the pattern or path list that names a stack."""


class BaseKey(NamedTuple):
    """Identifies a base view across reopening, so that its display settings can be restored."""

    location: NodeLocation
    rank: int
    dtype_name: str


class Dataset(NamedTuple):
    """An open dataset or stack. `is_growing` is True if it was opened while a SWMR writer had the file open."""

    file: Path
    path: str
    view: View
    options: Mapping[str, Any] = MappingProxyType({})
    """The keyword arguments of `open_dataset` that the user opted in to, such as `allow_missing`."""
    is_growing: bool = False
    file_kind: FileKind | None = None
    series: Series | None = None
    """The series of which `file` is the first file. `view` is joined unless the dataset lacks the series' axis."""

    @property
    def joined_series(self) -> Series | None:
        """`series` if `view` is joined from all of its files, and otherwise None."""
        return self.series if self.series and self.path in self.series.joined_axes else None

    @property
    def location(self) -> NodeLocation:
        """The file and the path of this dataset."""
        return NodeLocation(self.file, self.path)

    def open_new_view(self, device: str) -> View:
        """Return a new view of this dataset on `device`, which the caller closes. Call this on a worker thread.

        The new view can outlive the displayed one. It has the same source identity, so it raises `SourceChangedError`
        instead of reading different data.
        """
        if series := self.joined_series:
            self.view.expression.source.identity.check_unchanged(series.files)
            return series.create_request(self.path, self.options).open_dataset(device)
        view, shape = reopen_source(self.view).on(device), self.view.shape
        # Frames that were appended since would change the meaning of negative indices and percentages.
        return view[tuple(map(slice, shape))] if self.is_growing and view.shape != shape else view

    def open_whole_file(self, device: str) -> "FileView":
        """Return a new view of the whole file or series on `device`, which the caller closes. Use a worker thread.

        Raise `SourceChangedError` if a file has changed since this dataset was opened.
        """
        from slabcut.engine.file_api import open_file

        files = self.series.files if self.series else (self.file,)
        self.view.expression.source.identity.check_unchanged(self.joined_series and files)
        for file in () if self.joined_series else files:  # joining the files has already listed each of them
            probe(file, self.path, read_tree, dict(self.options))
        if self.series:
            return self.series.create_request(self.path, self.options).open_file(device)
        return open_file(self.file, self.path, device=device, **self.options)


class CutState(NamedTuple):
    """One entry of the undo history: a base view and the cut of it."""

    base: View
    """The input of the cut: the dataset, or the sequence inflated from it."""
    cut: Cut

    @classmethod
    def from_view(cls, base: View) -> "CutState":
        """Return the state whose cut keeps all of `base`."""
        return cls(base, Cut.from_metadata(base.expression.source.metadata))


def _resize_cut(cut: Cut, full_cut: Cut) -> Cut:
    """Return `cut` with the axis extents and the coordinates of `full_cut`."""
    axes = (replace(axis_cut, extent=extent) for axis_cut, extent in zip(cut.axes, full_cut.shape, strict=True))
    return replace(cut, axes=tuple(axes), get_coordinate_indexes=full_cut.get_coordinate_indexes)


class Document(QObject):
    """The state that all controllers share. It signals each change and does no I/O."""

    base_changed = Signal()
    """Emitted before `changed` when the base view is replaced, so that per-dataset state can be reset."""
    dataset_grew = Signal()
    """Emitted before `changed` when data was appended to the dataset."""
    changed = Signal()
    position_changed = Signal(int, object)
    """Carries the axis and the signed distance that its playhead moved."""
    file_forgotten = Signal(object)
    """Carries the path of a closed file, whose remembered display settings must be discarded."""
    commit_requested = Signal()
    """Asks the editors to apply any text that is being typed."""
    input_rejected = Signal()
    resolved = Signal()
    """Emitted when a pending `resolution` is replaced by the final one."""

    def __init__(self) -> None:
        """Create a document with no dataset and an empty undo history."""
        super().__init__()
        self.dataset: Dataset | None = None
        self.state: CutState | None = None
        self.resolver: CutResolver | None = None
        self.resolution = Resolution()
        self.has_invalid_input = False
        """True while a field displays text that was rejected, so that the cut is not what the user asked for."""
        self.positions: dict[int, int] = {}
        """The playhead index of each axis of the base view."""
        self.axes = ImageAxes()
        self.base_key: BaseKey | None = None
        self._saved_views: dict[BaseKey, tuple[dict[int, int], ImageAxes]] = {}
        """The playheads and the image axes of the base views that were displayed earlier."""
        self._undo_stack: list[CutState] = []
        self._redo_stack: list[CutState] = []
        self._is_dragging = False
        self.changed.connect(self._clear_invalid_input)  # the fields revert to the cut on each change

    @property
    def result(self) -> View | None:
        """The cut applied to the base view, or None if that failed or its `resolution` is pending."""
        return self.resolution.result

    def get_kept_indices(self, axis: int) -> AxisIndices | None:
        """Return the source indices on `axis` that pass the selection and the filter, or None if they are unknown."""
        if self.state is None:
            return None
        frame_filter = self.state.cut.frame_filter
        is_filtered = frame_filter is not None and frame_filter.axis == axis
        return self.resolution.filtered_indices if is_filtered else self.state.cut.get_indices(axis)

    def set_resolution(self, state: CutState, resolution: Resolution) -> None:
        """Adopt `resolution` and emit `resolved`, if `state`, which it is for, is still current."""
        if state is self.state:
            self.resolution = resolution
            self.resolved.emit()

    @property
    def recipe(self) -> Recipe:
        """The steps from the dataset to the result, including any inflate step and any `whole_file` step."""
        if self.state is None:
            return Recipe()
        base, cut = self.state
        return base.recipe + cut.regions_recipe + Recipe((cut.whole_file,) if cut.whole_file else ())

    @property
    def location(self) -> NodeLocation | None:
        """The location of the dataset. Unlike `dataset`, it is unchanged by reopening or growth."""
        return self.dataset and self.dataset.location

    @property
    def can_undo(self) -> bool:
        return bool(self._undo_stack)

    @property
    def can_redo(self) -> bool:
        return bool(self._redo_stack)

    def set_dataset(self, dataset: Dataset | None, state: CutState | None = None) -> None:
        """Display `dataset` with `state` (by default uncut), and clear the undo history.

        A dataset that was displayed before gets its playheads and image axes back.
        """
        self.dataset, self._undo_stack, self._redo_stack = dataset, [], []
        self._set_state(state or (dataset and CutState.from_view(dataset.view)))

    def forget_file(self, file: Path) -> None:
        """Discard the remembered playheads of the datasets in the closed `file`, and emit `file_forgotten`."""
        self._saved_views = {key: view for key, view in self._saved_views.items() if key.location.file != file}
        self.file_forgotten.emit(file)

    def extend_dataset(self, view: View, full_state: CutState) -> None:
        """Switch to `view`, a grown version of the dataset, whose uncut state is `full_state`.

        The cut and its undo history are kept, and a playhead at the end of an axis moves to the new end. Emit
        `dataset_grew` and then `changed`.
        """
        assert self.dataset is not None
        assert self.state is not None
        old_state, shape = self.state, full_state.base.shape

        def resize_states(states: list[CutState]) -> list[CutState]:
            """Return `states` rebased onto the grown view, without those that have another base view."""
            return [
                CutState(full_state.base, _resize_cut(cut, full_state.cut))
                for base, cut in states
                if base is old_state.base
            ]

        self.dataset = self.dataset._replace(view=view)
        self._undo_stack, self._redo_stack = resize_states(self._undo_stack), resize_states(self._redo_stack)
        (self.state,) = resize_states([old_state])
        if self.axes == choose_image_axes(old_state.base.shape, old_state.cut.layout):
            self.axes = choose_image_axes(shape, old_state.cut.layout)
        axes_at_end = (axis for axis, position in self.positions.items() if position >= old_state.base.shape[axis] - 1)
        self.positions = self.positions | {axis: max(0, shape[axis] - 1) for axis in axes_at_end}
        self.dataset_grew.emit()
        self._set_state(self.state)

    def edit_cut(self, change: Callable[[Cut], Cut], *, dragging: bool = False) -> None:
        """Replace the cut with `change(cut)` as an undo step. Raise `SlabcutError` if the new cut is invalid.

        Consecutive edits with `dragging` form one undo step, until `finish_drag` is called.
        """
        if self.state is None:
            return
        base, cut = self.state.base, change(self.state.cut)
        if cut != self.state.cut:
            cut.validate_filter_axis()
            if cut.regions:
                get_axis_cuts(cut, cut.regions.axes)  # raises if a named region cannot have this selection
            # A later step that no longer applies, such as a cast or a bin, shows an error but allows the edit.
            base.apply(cut.keep_selection().recipe)
            self.push_state(CutState(base, cut), merge=dragging and self._is_dragging)
            self._is_dragging = dragging
        elif not dragging:
            self.changed.emit()  # so that the fields reformat the typed text

    def reject_input(self) -> None:
        """Set `has_invalid_input` until the next change, and emit `input_rejected`."""
        self.has_invalid_input = True
        self.input_rejected.emit()

    def _clear_invalid_input(self) -> None:
        """Reset `has_invalid_input`."""
        self.has_invalid_input = False

    def commit_input(self) -> bool:
        """Apply the text that is being typed, and return True unless a field has invalid text."""
        self.commit_requested.emit()
        return not self.has_invalid_input

    def finish_drag(self) -> None:
        """End the current drag, so that the next edit starts a new undo step."""
        self._is_dragging = False

    def push_state(self, state: CutState, *, merge: bool = False) -> None:
        """Make `state` current as a new undo step or, if `merge`, as part of the last one.

        Clear the redo history, and emit `changed`.
        """
        if self.state and not merge:
            self._undo_stack = [*self._undo_stack[-_MAX_UNDO_STEPS:], self.state]
        self._redo_stack = []
        self._set_state(state)

    def reset_cut(self) -> None:
        """Reset the cut to the whole base view. The axis labels are kept, since they describe the data."""
        if self.state:
            full_cut = CutState.from_view(self.state.base).cut
            self.edit_cut(lambda cut: replace(full_cut, layout=cut.layout))

    def undo(self) -> None:
        """Restore the previous cut state and emit `changed`, if there is one. `redo` reverses this."""
        self._restore_state(self._undo_stack, self._redo_stack)

    def redo(self) -> None:
        """Restore the most recently undone cut state and emit `changed`, if there is one."""
        self._restore_state(self._redo_stack, self._undo_stack)

    def _restore_state(self, source_stack: list[CutState], destination_stack: list[CutState]) -> None:
        """Push the current state onto `destination_stack`, and make the top of `source_stack` current."""
        if source_stack and self.state:
            destination_stack.append(self.state)
            self._is_dragging = False
            self._set_state(source_stack.pop())

    def set_position(self, axis: int, position: int) -> None:
        """Move the playhead of `axis` to `position`, clamped to the axis.

        Emit `position_changed`. Do nothing if no dataset is open.
        """
        if self.state:
            position = max(0, min(position, self.state.base.shape[axis] - 1))
            step, self.positions = position - self.positions[axis], {**self.positions, axis: position}
            self.position_changed.emit(axis, step)

    def set_image_axes(self, axes: ImageAxes) -> None:
        """Display `axes` as the image's rows, columns and channel, and emit `changed`. This is not an undo step."""
        self.axes = axes
        self.changed.emit()

    def _switch_base(self, state: CutState | None) -> None:
        """Remember the playheads and the image axes, and set those of the new base view in `state`."""
        if self.base_key:
            self._saved_views[self.base_key] = self.positions, self.axes
        self.base_key = None
        if state and self.location:
            shape, layout = state.base.shape, state.cut.layout
            self.base_key, axes = (
                BaseKey(self.location, len(shape), state.base.dtype.str),
                choose_image_axes(shape, layout),
            )
            default_view = get_initial_positions(shape, layout, state.cut.coordinate_indexes), axes
            positions, saved_axes = self._saved_views.get(self.base_key, default_view)
            # A dataset that has changed may have gained or lost its image.
            self.axes = saved_axes if len(saved_axes.plane_axes) == len(axes.plane_axes) else axes
            self.positions = {axis: max(0, min(position, shape[axis] - 1)) for axis, position in positions.items()}

    def _set_state(self, state: CutState | None) -> None:
        """Make `state` current, update the image axes, playheads and result, and emit the change signals."""
        old_state, self.state = self.state, state
        is_new_base = old_state is None or state is None or old_state.base is not state.base
        if is_new_base:
            self._switch_base(state)
        elif old_state and state and old_state.cut.layout != state.cut.layout:
            self.axes = choose_image_axes(state.base.shape, state.cut.layout)
        if self.resolver is None or state is None or self.resolver.base is not state.base:
            self.resolver = state and CutResolver(state.base)
        self.resolution = self.resolver.resolve_cut(state.cut) if self.resolver and state else Resolution()
        if is_new_base:
            self.base_changed.emit()
        self.changed.emit()
