"""The choices of a whole-file export: the plan's table, its proposals, and the options for episodes."""

from collections.abc import Sequence
from typing import NamedTuple

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QCheckBox, QFrame, QLineEdit, QSpinBox, QWidget

from slabcut.engine.formatting import format_count
from slabcut.engine.wholefile import choices
from slabcut.engine.wholefile.options import NONE, FileOptions
from slabcut.widgets.controls import STRETCH, create_button, create_column, create_label, create_row
from slabcut.widgets.dialogs.plan_table import PlanRow, PlanTable

_ACTION_ORDER = ("cut", "update", "drop", "copy")


class PlanDescription(NamedTuple):
    """What the panel displays of a plan. `main_axes` has the label and the length of each axis of the main dataset."""

    rows: Sequence[PlanRow]
    main_axes: Sequence[tuple[str, int]]
    decodes_jpeg: bool


class PlanPanel(QWidget):
    """Displays a plan and edits `options`. It emits `changed` after each edit, and then expects a new plan."""

    changed = Signal()

    def __init__(self, options: FileOptions, *, has_demos: bool) -> None:
        """Create the panel with the initial `options`. `has_demos` adds the option for robomimic files."""
        super().__init__()
        self.options = options
        self._rows: list[PlanRow] = []
        self._row_order: dict[str, int] = {}
        """The index of each path, as first sorted. An edit must not move rows from under the pointer."""
        self.table = PlanTable()
        self.filter_edit = QLineEdit(placeholderText="Filter by name or action", clearButtonEnabled=True)
        self.all_demos = QCheckBox("Cut the frames of every demo")
        self.all_demos.setToolTip("Resolve the cut for each demo, so that F=5:-5 trims both ends of every one")
        self.jpeg_quality = QSpinBox(minimum=1, maximum=100, value=90)
        self.jpeg_quality.setAccessibleName("JPEG quality")
        self.jpeg_checkbox = QCheckBox("Encode again after the cut, with the quality")
        self.jpeg_checkbox.setToolTip("Otherwise the cut cameras are written decoded")
        self.jpeg_controls = QWidget()
        """The JPEG controls, which the dialog puts in its form."""
        self.jpeg_controls.setLayout(create_row(self.jpeg_checkbox, self.jpeg_quality, STRETCH))
        self.reset_button = create_button("Reset", tooltip="Include every object, with the links that the file implies")
        self.proposal_label = create_label(wrap=True)
        self.accept_button, self.reject_button = create_button("Cut as proposed"), create_button("Do not cut")
        self.proposal_bar = QFrame()
        self.proposal_bar.setProperty("role", "notice")
        proposal_row = create_row(self.proposal_label, self.accept_button, self.reject_button, margin=5)
        proposal_row.setStretchFactor(self.proposal_label, 1)
        self.proposal_bar.setLayout(proposal_row)
        controls = (self.all_demos, self.reset_button)
        self.setLayout(create_column(create_row(self.filter_edit, *controls), self.proposal_bar, self.table))
        self.proposal_bar.hide()
        self.all_demos.setVisible(has_demos)
        self._show_options()

        self.filter_edit.textChanged.connect(self._show_matching_rows)
        self.table.inclusion_edited.connect(self._set_inclusion)
        self.table.link_edited.connect(
            lambda path, axes: self._set_options(choices.set_links(self.options, {path: axes}))
        )
        self.accept_button.clicked.connect(lambda: self._decide_proposals(is_accepted=True))
        self.reject_button.clicked.connect(lambda: self._decide_proposals(is_accepted=False))
        self.reset_button.clicked.connect(
            lambda: self._set_options(self.options._replace(include=(), exclude=(), links=()))
        )
        for signal in (self.all_demos.clicked, self.jpeg_checkbox.clicked, self.jpeg_quality.valueChanged):
            signal.connect(self._read_controls)

    def show_plan(self, plan: PlanDescription) -> None:
        """Display `plan`. The first time, proposals are sorted first, and then the objects that change."""
        if self._row_order.keys() != {row.path for row in plan.rows}:
            rows = sorted(plan.rows, key=lambda row: (not row.proposed_links, _ACTION_ORDER.index(row.action)))
            self._row_order = {row.path: index for index, row in enumerate(rows)}
        self._rows = sorted(plan.rows, key=lambda row: self._row_order[row.path])
        self.table.main_axes = plan.main_axes
        self._show_matching_rows()
        proposals = [row for row in self._rows if row.proposed_links]
        ambiguous_count = sum(len(row.proposed_links) > 1 for row in proposals)
        self.proposal_label.setText(
            f"Only equal length suggests that the cut applies to {format_count(len(proposals), 'more dataset')}."
            + f" Several links fit {ambiguous_count:,}; choose in the Link column." * bool(ambiguous_count)
        )
        self.accept_button.setEnabled(ambiguous_count < len(proposals))
        self.proposal_bar.setVisible(bool(proposals))

    def _show_matching_rows(self) -> None:
        """Put the rows in the table that have the filter's text in their path, or as their action."""
        text = self.filter_edit.text().strip().casefold()
        self.table.show_rows(
            row
            for row in self._rows
            if text in row.cells[0].casefold() or text == row.action or (text == "proposed" and row.proposed_links)
        )

    def _show_options(self) -> None:
        """Update the controls from `options`."""
        options = self.options
        self.all_demos.setChecked(options.all_demos)
        self.jpeg_checkbox.setChecked(options.jpeg_quality is not None)
        self.jpeg_quality.setEnabled(options.jpeg_quality is not None)
        self.jpeg_quality.setValue(options.jpeg_quality or self.jpeg_quality.value())
        self.reset_button.setEnabled(bool(options.include or options.exclude or options.links))

    def _set_options(self, options: FileOptions) -> None:
        """Adopt `options`, and emit `changed` if they differ."""
        if options != self.options:
            self.options = options
            self._show_options()
            self.changed.emit()

    def _read_controls(self) -> None:
        """Adopt the values of the check boxes and of the JPEG quality."""
        quality = self.jpeg_quality.value() if self.jpeg_checkbox.isChecked() else None
        self._set_options(self.options._replace(jpeg_quality=quality, all_demos=self.all_demos.isChecked()))

    def _set_inclusion(self, paths: list[str], is_included: bool) -> None:
        """Include or exclude the objects `paths`, as `is_included` says, and show that before the new plan arrives."""
        if is_included:
            options = choices.restore_paths(self.options, paths, [row.path for row in self._rows if row.is_excluded])
        else:
            options = choices.exclude_paths(self.options, paths)
        self._rows = [
            row._replace(is_excluded=is_excluded)
            for row, is_excluded in zip(self._rows, self._predict_exclusion(options, is_included), strict=True)
        ]
        self._show_matching_rows()
        self._set_options(options)

    def _predict_exclusion(self, options: FileOptions, is_complete: bool) -> list[bool]:
        """Return whether `options` excludes each row. Unless `is_complete`, excluded rows stay so."""
        excluded = choices.find_members([row.path for row in self._rows], options.exclude)
        return [row.path in excluded or (row.is_excluded and not is_complete) for row in self._rows]

    def _decide_proposals(self, *, is_accepted: bool) -> None:
        """Accept each proposal that has one choice if `is_accepted`, and otherwise reject all."""
        axes_by_path = {
            row.path: row.proposed_links[0] if is_accepted else row.known_link or NONE
            for row in self._rows
            if row.proposed_links and not (is_accepted and len(row.proposed_links) > 1)
        }
        self._set_options(choices.decide_proposals(self.options, axes_by_path, is_accepted=is_accepted))
