"""Plans the whole-file export of the displayed dataset's file, for the export and batch dialogs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from slabcut.app.gui.models.document import Dataset
from slabcut.app.gui.models.resolution import Resolution
from slabcut.engine import Recipe, View
from slabcut.engine.editing.cut import Cut
from slabcut.engine.formats.file_kind import FileKind, get_default_suffix
from slabcut.engine.formats.output_spec import OutputFormat
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.wholefile.entry import EXCLUDED, NOT_INCLUDED, PlanEntry
from slabcut.engine.wholefile.options import read_options
from slabcut.engine.wholefile.plan_table import format_entry
from slabcut.widgets.dialogs.export_dialog import ScopeDefaults
from slabcut.widgets.dialogs.plan_panel import PlanDescription
from slabcut.widgets.dialogs.plan_table import PlanRow

if TYPE_CHECKING:
    from slabcut.engine.file_view import FileView
    from slabcut.engine.wholefile.plan import FilePlan


class FilePlanner:
    """Keeps one file open, with its last plan, while a dialog is being edited. Use it on one worker thread."""

    def __init__(self) -> None:
        """Create a planner with no open file."""
        self._view: View | None = None
        """The displayed view for which the file was opened."""
        self._file: FileView | None = None
        self._cached_plan: tuple[object, FilePlan, PlanDescription] | None = None

    def get_plan(
        self, dataset: Dataset, recipe: Recipe, format: OutputFormat, context: ExecutionContext
    ) -> tuple[FilePlan, PlanDescription]:
        """Return the plan for `recipe` on the file of `dataset`, and its description. `context` can cancel it.

        A writer may edit a plan, so each output `format` gets its own.
        """
        if self._file is None or dataset.view is not self._view:
            self.close()
            self._view, self._file = dataset.view, dataset.open_whole_file(context.device)
        if self._cached_plan is None or self._cached_plan[0] != (recipe, format):
            plan = self._file.apply(recipe).plan(cancel=context.cancel)
            self._cached_plan = (recipe, format), plan, _describe_plan(plan)
        return self._cached_plan[1:]

    def apply_recipe(self, recipe: Recipe) -> FileView:
        """Return the file that `get_plan` last planned, after `recipe`."""
        assert self._file is not None
        return self._file.apply(recipe)

    def close(self) -> None:
        """Close the file, if one is open, and forget its plan."""
        if self._file is not None:
            self._file.close()
        self._view = self._file = self._cached_plan = None


def create_scope_defaults(
    dataset: Dataset, cut: Cut, *, is_declined: bool = False, has_labels: bool = False
) -> ScopeDefaults:
    """Return the initial scope for `cut` of `dataset`: the whole file if the cut says so, or if its users expect that.

    `is_declined` says that the user has chosen one dataset for this file before. `has_labels` says that labels from
    the same file are displayed over it.
    """
    # The other datasets of a file cannot follow a cut that reorders, adds or pads axes.
    can_follow = cut.policy != "pad" and not any(step.op in ("transpose", "expand_dims") for step in cut.recipe.steps)
    is_expected = (
        bool(dataset.file_kind or dataset.series or has_labels)
        and can_follow
        and not (is_declined or dataset.is_growing)
    )
    return ScopeDefaults(
        is_whole_file=cut.whole_file is not None or is_expected,
        options=read_options(cut.whole_file),
        suffix=get_default_suffix(dataset.file_kind, dataset.file.suffix),
        has_demos=dataset.file_kind is FileKind.ROBOMIMIC,
    )


def resolve_filter(cut: Cut, resolution: Resolution) -> Cut:
    """Return `cut` with the frames of `resolution` in place of its filter, unless each demo is filtered by itself."""
    return cut if read_options(cut.whole_file).all_demos else resolution.replace_filter(cut)


def _describe_plan(plan: FilePlan) -> PlanDescription:
    """Return the rows of `plan`, with the axes of its main dataset."""
    entries = [entry for entry in plan.entries.values() if entry.path != "/"]
    main_shape = plan.graph.get_shape(plan.main_path) if plan.main_path else ()
    main_link = plan.entries[plan.main_path].link if plan.main_path else ""
    labels = main_link.split(",") if "," in main_link or len(main_link) != len(main_shape) else list(main_link)
    decodes_jpeg = any(
        algorithm == "jpeg" and plan.is_written(path) and not plan.entries[path].is_selection
        for path, algorithm in plan.graph.image_rows.items()
    )
    rows = [_create_row(plan, entry) for entry in entries]
    return PlanDescription(rows, list(zip(labels, main_shape, strict=False)), decodes_jpeg)


def _create_row(plan: FilePlan, entry: PlanEntry) -> PlanRow:
    """Return the table row for `entry` of `plan`."""
    action, path, source, output, link, method, note = format_entry(entry)
    is_dropped, is_main = entry.action == "drop", entry.path == plan.main_path
    is_linkable = bool(entry.node.shape) and not (is_dropped or is_main)
    if entry.node.merged_into:
        action = "merge"
    return PlanRow(
        entry.path,
        (path, action, source, output, link, method, note),
        entry.action,
        is_excluded=is_dropped and entry.reason in (EXCLUDED, NOT_INCLUDED),
        linkable_shape=plan.graph.get_shape(entry.path) if is_linkable else (),
        link=entry.link,
        proposed_links=() if is_dropped else entry.proposed_links,
        known_link=entry.known_link,
    )
