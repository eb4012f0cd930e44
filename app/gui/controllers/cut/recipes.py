"""Saves and loads the recipe, and copies it to the clipboard as a shell command or Python code."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal
from PySide6.QtWidgets import QApplication, QFileDialog, QWidget

from slabcut.app.cli.recipe_format import format_python_code, format_shell_command
from slabcut.app.gui.controllers.cut.recipe_import import import_recipe
from slabcut.app.gui.models.document import CutState, Document, NodeLocation
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine import Recipe, SlabcutError, View
from slabcut.engine.formats.file_kind import get_default_suffix
from slabcut.engine.formatting import escape_text, truncate_text
from slabcut.engine.operators.recipe import Step
from slabcut.widgets.notifications import Banner

_FILE_FILTER = "Recipes (*.json);;All files (*)"


class RecipeController(QObject):
    """Implements the recipe actions. `suggest_path` returns the default output path for a file name suffix."""

    series_requested = Signal(object)
    """Carries a loaded recipe that joins files, while no series is displayed."""

    def __init__(
        self,
        window: QWidget,
        document: Document,
        queues: TaskQueues,
        banner: Banner,
        suggest_path: Callable[[str], Path],
    ) -> None:
        """Create the recipe actions for `document`.

        `window` owns the dialogs, and `banner` shows the outcomes. File I/O runs on `queues`. `suggest_path` returns
        the default output path for a file name suffix.
        """
        super().__init__(window)
        self._window, self._document, self._queue = window, document, queues.files
        self._banner, self._suggest_path = banner, suggest_path
        self._last_cut: tuple[NodeLocation, View, Recipe] | None = None
        self._offer_text: str | None = None
        self._offer_location: NodeLocation | None = None
        document.changed.connect(self._offer_last_cut)

    def show_load_dialog(self) -> None:
        """Ask for a recipe file, and apply it to the displayed dataset unless the user cancels."""
        directory = str(self._suggest_path("").parent)
        if path := QFileDialog.getOpenFileName(self._window, "Load a recipe", directory, _FILE_FILTER)[0]:
            self.load_recipe(path)

    def load_recipe(self, path: str) -> None:
        """Load the recipe file `path` in the background, and apply it to the displayed dataset as one undo step.

        A recipe that joins files emits `series_requested` unless a series is displayed. The banner shows errors.
        """
        apply_recipe = partial(self._apply_recipe, escape_text(Path(path).name))
        self._queue.submit("recipe", lambda *_: Recipe.load(path), apply_recipe, self._report_error)

    def _apply_recipe(self, name: str, recipe: Recipe) -> None:
        """Apply `recipe` as `load_recipe` describes. `name` identifies it in errors."""
        dataset, state = self._document.dataset, self._document.state
        if recipe.concat_axis is not None and not (dataset and dataset.series):
            self.series_requested.emit(recipe)
            return
        if dataset is None or state is None:
            self._banner.show_error("Open a dataset first, and then load the recipe.")
            return
        cut_recipe = dataset.series.strip_recipe(recipe) if dataset.series else recipe

        def load_state(*_: object) -> CutState:
            """Return the cut state for the recipe. Raise `SlabcutError` if it does not fit."""
            try:
                return CutState(*import_recipe(dataset.view, _prepend_base_steps(state, cut_recipe)))
            except SlabcutError as error:
                raise SlabcutError(f"{name} does not fit this dataset. {error}") from None

        def on_result(loaded_state: CutState) -> None:
            """Apply `loaded_state` as an undo step, or apply the recipe again if the dataset grew or was reopened."""
            if self._document.dataset is dataset:
                self._banner.hide()
                self._document.push_state(loaded_state)
            elif self._document.location == dataset.location:  # the dataset grew or was reopened meanwhile
                self._apply_recipe(name, recipe)

        self._queue.submit("recipe", load_state, on_result, self._report_error)

    def _offer_last_cut(self) -> None:
        """After a switch to an uncut dataset of the same file, shape and layout, offer the previous one's cut."""
        last_cut, location, state = self._last_cut, self._document.location, self._document.state
        recipe = self._document.recipe
        is_cut = state is not None and recipe != state.base.recipe
        self._last_cut = (location, state.base, recipe) if location and state and is_cut else None
        if self._offer_text == self._banner.label.text() and (is_cut or location != self._offer_location):
            self._banner.hide()
        if last_cut and location and state and not is_cut:
            (file, path), base, last_recipe = last_cut
            is_alike = (base.shape, base.layout) == (state.base.shape, state.base.layout)
            if is_alike and file == location.file and path != location.path:
                name = f"The cut of {truncate_text(path)}"
                self._offer_text, self._offer_location = f"{name} also fits this dataset.", location
                self._banner.show_info(self._offer_text, ("Apply it", partial(self._apply_recipe, name, last_recipe)))

    def _get_complete_recipe(self) -> Recipe:
        """Return the document's recipe, after the steps that join the files if it displays a series."""
        series = self._document.dataset and self._document.dataset.joined_series
        return series.complete_recipe(self._document.recipe) if series else self._document.recipe

    def show_save_dialog(self) -> None:
        """Ask for a path, save the document's recipe there in the background, and show the outcome in the banner."""
        default_path = str(self._suggest_path(".json"))
        if path := QFileDialog.getSaveFileName(self._window, "Save the recipe", default_path, _FILE_FILTER)[0]:
            recipe, message = self._get_complete_recipe(), f"Saved the recipe as {escape_text(path)}."
            # The file dialog has already confirmed overwriting.
            self._queue.submit(
                object(),
                lambda *_: recipe.save(path, overwrite=True),
                lambda _: self._banner.show_info(message),
                self._report_error,
            )

    def copy_as_command(self) -> None:
        """Copy the `slabcut export` command for the current cut to the clipboard, and confirm that in the banner."""
        self._copy_to_clipboard(format_shell_command, "command")

    def copy_as_python(self) -> None:
        """Copy a Python script that exports the current cut to the clipboard, and confirm that in the banner."""
        self._copy_to_clipboard(format_python_code, "Python code")

    def _copy_to_clipboard(self, format_recipe: Callable[..., str], description: str) -> None:
        """Copy the export that `format_recipe` generates, and name it as `description` in the banner."""
        if dataset := self._document.dataset:
            recipe, series = self._get_complete_recipe(), dataset.joined_series
            suffix = get_default_suffix(dataset.file_kind, dataset.file.suffix) if recipe.is_whole_file else ".h5"
            series_files = list(map(str, series.files)) if series else []
            output = str(self._suggest_path(("_{region}" if recipe.regions else "_cut") + suffix))
            text = format_recipe(str(dataset.file), dataset.path, recipe, output, dataset.options, series_files)
            QApplication.clipboard().setText(text)
            self._banner.show_info(f"Copied the {description}.")

    def _report_error(self, error: SlabcutError) -> None:
        """Show the message of `error` in the banner."""
        self._banner.show_error(str(error))


def _prepend_base_steps(state: CutState, recipe: Recipe) -> Recipe:
    """Return `recipe` after the inflate step and the user's axis labels in `state`, unless it has such steps.

    Those steps describe the data, so they outlast a change of recipe. A `recipe` that inflates is returned unchanged.
    """
    ops = {step.op for step in recipe.steps}
    if "inflate" in ops:
        return recipe
    is_relabeled = state.cut.layout != state.cut.source_layout
    if is_relabeled and "with_layout" not in ops:
        recipe = Recipe((Step.from_arguments("with_layout", layout=state.cut.layout),)) + recipe
    return state.base.recipe + recipe
