"""Opens several files as one series, which is joined along an axis that the user chooses in a dialog."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from slabcut.app.gui.controllers.browser.browser import BrowserController
from slabcut.app.gui.models.document import Document, NodeLocation
from slabcut.app.gui.models.series import PHYSICAL_VALUES_STEP, Series
from slabcut.app.gui.probing import find_display_path, probe, read_tree
from slabcut.app.gui.task_queue import TaskQueue
from slabcut.engine import Recipe, SlabcutError, UsageError, open_dataset
from slabcut.engine.batch.sources import find_sources, get_natural_path_key
from slabcut.engine.formats.hdf5.paths import to_absolute_path
from slabcut.engine.formatting import escape_text, format_shape
from slabcut.engine.indexing.dimensions import find_axis
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.widgets.dialogs.series_dialog import SeriesDialog
from slabcut.widgets.notifications import Banner

_VALIDATION_TASK = "validate series"


class _Candidate(NamedTuple):
    """The `files` of a possible series, the dataset `path` to display, the axes that it has, and a `recipe` for it."""

    files: tuple[Path, ...]
    path: str
    axis_names: list[str]
    axis_labels: list[str]
    default_axis: int
    concat_axes: list[str | int]
    """Each axis as a recipe stores it."""
    recipe: Recipe | None = None


class SeriesOpener:
    """Shows the series dialog, validates its choice in the background, and passes the series to `browser`."""

    def __init__(
        self, window: QWidget, document: Document, browser: BrowserController, queue: TaskQueue, banner: Banner
    ) -> None:
        """Create the controller. `window` owns the dialog, files are read on `queue`, and `banner` shows errors.

        If `document` displays one of the files, the series opens on its dataset and with its cut.
        """
        self._document = document
        self.dialog: SeriesDialog | None = None
        self._window, self._browser, self._queue, self._banner = window, browser, queue, banner

    def open_separately(self, paths: Sequence[str]) -> None:
        """Open each of the files `paths`. If several have one suffix, offer in the banner to join them."""
        for path in paths:
            self._browser.open_source(path)
        if len(paths) > 1 and len({Path(path).suffix.lower() for path in paths}) == 1:
            action = "Open as a series…", partial(self.open_series, paths)
            self._banner.show_info(f"If these {len(paths):,} files continue each other, they can be joined.", action)

    def open_series(self, sources: Sequence[str], axis: str | None = None) -> None:
        """Ask for the axis along which to join `sources`, which may be patterns. A valid `axis` needs no answer."""
        self._request_candidate(sources, axis, None, open_if_valid=axis is not None)

    def open_with_recipe(self, recipe: Recipe, ask_for_files: Callable[[], Sequence[str]]) -> None:
        """Offer to join files as the `concat` step of `recipe` says, and to cut them with its other steps.

        They are the open files beside the last opened one if there are several, or else come from `ask_for_files`.
        """
        files = self._browser.files
        siblings = [str(file) for file in files if (file.parent, file.suffix) == (files[-1].parent, files[-1].suffix)]
        if sources := siblings if len(siblings) > 1 else ask_for_files():
            self._request_candidate(sources, str(recipe.concat_axis), recipe, open_if_valid=len(siblings) < 2)

    def _request_candidate(
        self, sources: Sequence[str], axis: str | None, recipe: Recipe | None, *, open_if_valid: bool
    ) -> None:
        """Read the first of `sources`, and show the dialog for `axis` and `recipe` with `open_if_valid`."""
        location, displayed_recipe, state = self._document.location, self._document.recipe, self._document.state
        has_frames = state is not None and state.base.ndim > 2  # a coordinate or a map may lack the joined axis

        def find_candidate(*_: object) -> _Candidate:
            """Return the candidate with `recipe`, or else with the cut of its dataset if that is displayed."""
            candidate = _find_candidate(sources, axis, location if has_frames else None, recipe or Recipe())
            is_displayed = location and location.file in candidate.files and location.path == candidate.path
            return candidate._replace(recipe=recipe or (displayed_recipe if is_displayed else None))

        self._queue.submit(
            _VALIDATION_TASK,
            find_candidate,
            partial(self._show_dialog, open_if_valid),
            lambda error: self._banner.show_error(str(error)),
        )

    def _show_dialog(self, open_if_valid: bool, candidate: _Candidate) -> None:
        """Open the dialog for `candidate`, and validate it. With `open_if_valid`, it stays open only for an error."""
        if self.dialog:
            self.dialog.reject()
        self.dialog = dialog = SeriesDialog(self._window, [escape_text(file.name) for file in candidate.files])
        dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        dialog.show_axes({label: axis for axis, label in enumerate(candidate.axis_labels)}, candidate.default_axis)
        dialog.physical.setChecked(bool(candidate.recipe and PHYSICAL_VALUES_STEP in candidate.recipe.steps))
        dialog.changed.connect(partial(self._validate_form, dialog, candidate, open_if_valid=False))
        dialog.confirm_button.clicked.connect(lambda: self._validate_form(dialog, candidate, open_if_valid=True))
        dialog.finished.connect(self._on_dialog_finished)
        dialog.open()
        self._validate_form(dialog, candidate, open_if_valid=open_if_valid)

    def _on_dialog_finished(self) -> None:
        """Forget the closed dialog, and cancel its validation."""
        self.dialog = None
        self._queue.cancel(_VALIDATION_TASK)

    def _validate_form(self, dialog: SeriesDialog, candidate: _Candidate, *, open_if_valid: bool) -> None:
        """Join `candidate` as `dialog` says in the background, and show the outcome. If `open_if_valid`, display it."""

        def on_result(result: tuple[Series, str]) -> None:
            """Show the summary in `result`, and open its series if `open_if_valid`."""
            series, summary = result
            dialog.show_files([escape_text(file.name) for file in series.files])
            dialog.show_status(summary, is_valid=True)
            if open_if_valid:
                dialog.accept()
                self._banner.hide()
                self._browser.open_series(
                    series, candidate.path, candidate.recipe and series.strip_recipe(candidate.recipe)
                )

        def on_error(error: SlabcutError) -> None:
            """Show `error`, which names the dialog's check box instead of the command line's option."""
            dialog.show_status(str(error).replace("with --values physical", "as physical values"), is_valid=False)

        dialog.show_status("Checking…", is_valid=True)
        join_files = partial(_join_files, candidate, dialog.axis.value, dialog.physical.isChecked())
        self._queue.submit(_VALIDATION_TASK, join_files, on_result, on_error)


def _find_candidate(
    sources: Sequence[str], axis: str | None, displayed: NodeLocation | None, recipe: Recipe
) -> _Candidate:
    """Return the files of `sources` with the axes of the first one's dataset, of which `axis` is the default.

    Unless `sources` name the dataset, it is the `displayed` one if that is in the files. `recipe` may label its axes.
    """
    matches = find_sources(sources, expand_datasets=False)
    files = tuple(map(Path, sorted({os.path.abspath(match.file) for match in matches}, key=get_natural_path_key)))
    dataset_paths = {to_absolute_path(match.dataset) for match in matches if match.dataset} - {"/"}
    dataset_paths = dataset_paths or {displayed.path if displayed and displayed.file in files else "/"}
    if len(dataset_paths) > 1:
        raise UsageError(f"The sources must name one dataset; got {escape_text(', '.join(sorted(dataset_paths)))}.")
    path = find_display_path(files[0], dataset_paths.pop())
    probe(files[0], path, read_tree, {})
    with open_dataset(files[0], path) as view:
        label_steps = [step for step in recipe.steps if step.op == "with_layout"][:1]
        is_inflated = any(step.op == "inflate" for step in recipe.steps)
        layout = (view if is_inflated else view.apply(Recipe(tuple(label_steps)))).layout
        indexes = view.expression.source.metadata.create_coordinate_indexes()
        names = [index.name or layout[number : number + 1].strip("?") for number, index in enumerate(indexes)]
        if not names:
            raise SlabcutError(f"{view.expression.source.metadata.name} has no axis along which to join.")
        default_axis = next((layout.index(letter) for letter in "TF" if letter in layout), 0)
        if axis is not None:
            is_number = axis.strip() in map(str, range(view.ndim))
            default_axis = int(axis) if is_number else find_axis(axis.strip(), layout, indexes)[0]
        labels = [
            escape_text(f"axis {number}{f': {name}' * bool(name)}, {size:,} in the first file")
            for number, (name, size) in enumerate(zip(names, view.shape, strict=True))
        ]
    axis_names = [name or f"axis {number}" for number, name in enumerate(names)]
    concat_axes = [index.axis.name or number for number, index in enumerate(indexes)]
    return _Candidate(files, path, axis_names, labels, default_axis, concat_axes)


def _join_files(
    candidate: _Candidate, axis: int, is_physical: bool, context: ExecutionContext, _send_partial: Callable[[Any], None]
) -> tuple[Series, str]:
    """Return the series of `candidate` along `axis`, and its summary. Raise `SlabcutError` if it cannot be joined.

    `is_physical` permits converting the values. `context` can cancel this.
    """
    for file in candidate.files:
        context.raise_if_cancelled()
        probe(file, candidate.path, read_tree, {})
    series = Series(candidate.files, candidate.axis_names[axis], {candidate.path: axis}, is_physical, member_cache={})
    with closing(series.create_request(candidate.path, {}).open_tree(SourceIdentity())) as tree:
        axes = tree.joined_axes
        link_axes = {path: axes[node.target] for path, node in tree.nodes.items() if node.target in axes}
        shapes = {path: shape for path in axes if (shape := tree.nodes[path].shape)}
        summary = f"{escape_text(candidate.path)} becomes {format_shape(shapes[tree.main_path])}, in {tree.name}."
        summary += "".join(f"\n{error}" for error in list(tree.errors.values())[:3])
        return series._replace(
            files=tree.member_paths,
            joined_axes={**axes, **link_axes, candidate.path: axis},
            shapes=shapes,
            concat_axis=candidate.concat_axes[axis],
        ), summary
