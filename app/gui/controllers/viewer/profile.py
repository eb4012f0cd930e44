"""Computes the profile in the background: a statistic of the region in each frame, or a per-frame dataset."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PySide6.QtCore import QObject, QTimer, Signal

from slabcut.app.gui.controllers.viewer.captions import format_axis_label
from slabcut.app.gui.controllers.viewer.region import RegionSelector
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.document import Document
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine import SlabcutError
from slabcut.engine.config import config
from slabcut.engine.editing.cut import Cut
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import escape_text, format_count
from slabcut.engine.indexing.conditions import STATISTICS
from slabcut.engine.model.ticks import get_tick_unit
from slabcut.engine.operators.filtering import compute_frame_values
from slabcut.engine.preview import statistics
from slabcut.engine.preview.coarse_profile import ESTIMATED_STATISTICS, CoarseSummary, compute_coarse_summary
from slabcut.engine.preview.filter_values import to_filter_values
from slabcut.engine.preview.values import Curve, ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.widgets.viewer.annotations import Ruler
from slabcut.widgets.viewer.display_panel import format_statistics
from slabcut.widgets.viewer.profile_panel import ProfilePanel

_DEBOUNCE_MILLISECONDS = 100
_EMPTY_CURVE = Curve(np.empty(0), np.empty(0))


class ProfileController(QObject):
    """Keeps the profile's curve up to date. During a drag it plots an estimate, which the exact curve then replaces."""

    plot_created = Signal()
    updated = Signal()
    """Emitted while the profile is visible, after its curve or the document changed."""
    stopped = Signal()
    """Emitted when the profile is hidden, or its reads are canceled."""

    def __init__(self, document: Document, viewer: ViewerController, panel: ProfilePanel, queues: TaskQueues) -> None:
        """Update `panel` whenever `viewer` refreshes, reading on `queues`. `document` supplies the cut."""
        super().__init__(panel)
        self.subject = "mean"
        """The plotted statistic, or the path of the plotted dataset."""
        self.exact_curve: Curve | None = None
        """The plotted curve once it is complete and up to date."""
        self._document, self._viewer, self._panel, self._queues = document, viewer, panel, queues
        self._region = RegionSelector(document, viewer)
        self._is_enabled = self._has_plot = self._is_submitted = self._is_estimated = False
        self._dataset_paths: list[str] = []
        self._filter_subjects: list[str] = []
        self._scan_seconds = math.inf
        """How long the last exact curve of a statistic took."""
        self._curve_key: object = None
        self._summary_key: object = None
        self._summary: CoarseSummary | None = None
        self._debounce_timer = QTimer(self, singleShot=True, interval=_DEBOUNCE_MILLISECONDS)
        self._debounce_timer.timeout.connect(self._request_curve)
        viewer.refreshed.connect(self._update_panel)
        document.base_changed.connect(self._reset_state)
        queues.exports.tasks_changed.connect(self._update_summary_task)
        panel.subject.value_selected.connect(self._set_subject)

    @property
    def axis(self) -> int | None:
        """The source axis of the profile, or None if the dataset has no axis to step along."""
        return self._region.frame_axis

    @property
    def matches_filter(self) -> bool:
        """True if the curve has the values that a filter on its subject compares, which cover all of the cut."""
        state, positions, region_axes = self._document.state, self._document.positions, self._region.axes
        if state is None or self.subject not in STATISTICS or self._covers_cut:
            return state is not None
        is_plain = state.base.dtype.kind != "c" and not self._viewer.contrast.state.has_gaps
        return (
            is_plain
            and not self._region.is_padded(self.axis)
            and all(
                state.cut.get_indices(axis) == range(position, position + 1)
                for axis, position in positions.items()
                if axis != self.axis and axis not in region_axes
            )
        )

    @property
    def _covers_cut(self) -> bool:
        """True if a filter tests a statistic along the profile's axis, so the profile covers what the filter does."""
        frame_filter = self._document.state and self._document.state.cut.frame_filter
        if not frame_filter or frame_filter.axis != self.axis:
            return False
        return any(condition.subject in STATISTICS for condition in frame_filter.conditions)

    @property
    def _is_scan_fast(self) -> bool:
        """True if the exact curve is fast enough to follow a drag, as on small data or with the data on a GPU."""
        return self._scan_seconds < config.max_live_scan_seconds

    def set_enabled(self, enabled: bool) -> None:
        """Show or hide the profile, and schedule or cancel its computation."""
        self._is_enabled = enabled
        self._update_panel()

    def set_dataset_paths(self, paths: list[str]) -> None:
        """Offer the per-frame datasets `paths` as subjects."""
        self._dataset_paths = paths
        self._show_subjects()

    def cancel_reads(self) -> None:
        """Stop computing the curve and the coarse summary."""
        self._queues.summaries.cancel(self)
        self.stopped.emit()
        if self._queues.scans.is_busy("profile"):
            self._queues.scans.cancel("profile")
            self._panel.caption.setText("approximate; " * self._is_estimated + "stopped")

    def create_region_scan(
        self, cut: Cut, axes: Sequence[int]
    ) -> tuple[object, Callable[[ExecutionContext], Curve]] | None:
        """Return a key of the curve with the selection of `cut` on `axes`, and the function that computes it.

        Return None unless a statistic is plotted.
        """
        series, subject = self._get_series(), self.subject
        if series is None or subject not in STATISTICS:
            return None
        ranges = (
            cut.get_indices(axis) if axis in axes and axis in series.axis_order[1:] else indices
            for axis, indices in enumerate(series.ranges)
        )
        series = replace(series, ranges=tuple(ranges))
        transform = self._get_transform(series)
        return (
            (subject, self._region.get_request_key(series), transform),
            lambda context: statistics.compute_profile(series, transform, context, lambda _: None, subject).means,
        )

    def _get_transform(self, series: ArrayExpression) -> ValueTransform:
        """Return the transform of the values of `series`. A filter skips only the gaps that the file declares."""
        transform = self._region.get_value_transform(series)
        return replace(transform, masks_negative_gaps=False) if self._covers_cut else transform

    def _reset_state(self) -> None:
        """Forget the datasets and the coarse summary of the previous base view."""
        self._queues.summaries.cancel(self)
        self._dataset_paths, self._summary_key, self._summary, self._scan_seconds = [], None, None, math.inf
        self._queues.scans.cancel("profile")
        self.subject = self.subject if self.subject in STATISTICS else "mean"
        if self._has_plot:
            self._panel.plot.show_curve(_EMPTY_CURVE)

    def _set_subject(self, subject: str) -> None:
        """Plot `subject`, a statistic or the path of a per-frame dataset."""
        self.subject = subject
        self._queues.scans.cancel("profile")
        self._panel.plot.show_curve(_EMPTY_CURVE)
        self._update_panel()

    def _show_subjects(self) -> None:
        """Offer the statistics, the per-frame datasets and the subjects of the filter in the panel's list."""
        subjects = dict.fromkeys((*STATISTICS, *self._dataset_paths, *self._filter_subjects, self.subject))
        self._panel.show_subjects({escape_text(subject): subject for subject in subjects}, self.subject)

    def _follow_filter(self) -> None:
        """Plot a subject of the filter when the filter's subjects change, unless one of them is plotted."""
        frame_filter = self._document.state and self._document.state.cut.frame_filter
        subjects = [condition.subject for condition in frame_filter.conditions] if frame_filter else []
        if subjects != self._filter_subjects and subjects and self.subject not in subjects:
            self.subject = subjects[0]
        self._filter_subjects = subjects

    def _get_series(self, *, whole_planes: bool = False) -> ArrayExpression | None:
        """Return the region in every frame or, if `whole_planes`, the whole image. None if the profile is hidden."""
        state, axis, cut_axes = self._document.state, self.axis, self._region.axes
        if not (state and self._is_enabled and axis is not None and self._viewer.plot_library.request_load()):
            return None
        if self._covers_cut and not whole_planes and self._region.is_padded(axis):
            return self._region.get_padded_series(axis)  # a filter counts the fill values
        if self._covers_cut:
            cut_axes += [
                other
                for other, extent in enumerate(state.base.shape)
                if extent > 1 and other != axis and other not in cut_axes
            ]
        plane_count = 2 * whole_planes
        return self._region.get_expression(cut_axes[plane_count:], [axis, *cut_axes[:plane_count]])

    def _update_panel(self) -> None:
        """Update the panel from the document. If its curve is outdated, plot an estimate and schedule the exact one."""
        self._follow_filter()
        state, axis, series, panel = self._document.state, self.axis, self._get_series(), self._panel
        is_statistic = self.subject in STATISTICS
        input_key = (
            self._region.get_request_key(series),
            self._covers_cut and self._viewer.contrast.state.has_gaps is True,
        )
        curve_key = series and (self.subject, input_key if is_statistic else (series.source, axis))
        panel.setVisible(series is not None)
        if is_outdated := curve_key != self._curve_key:
            self._curve_key, self._is_submitted, self.exact_curve = curve_key, False, None
            if series is None or not self._is_scan_fast:
                self._queues.scans.cancel("profile")
        if state is None or series is None or axis is None:
            self._queues.summaries.cancel(self)
            self._summary_key = self._summary and self._summary_key
            self.stopped.emit()
            return
        if not self._has_plot:
            self._has_plot = True
            self.plot_created.emit()
        coordinates = state.cut.coordinate_indexes[axis]
        axis_label, axis_unit = format_axis_label(state.cut, axis), get_tick_unit(coordinates)
        region_name = f"region {state.cut.regions.active.name}" if state.cut.regions else "the region"
        title = f"of {region_name} " * is_statistic + f"along {axis_label}" + f" ({axis_unit})" * bool(axis_unit)
        panel.title.setText(", ".join(filter(None, (title, self._region.describe_unit() * is_statistic))))
        self._show_subjects()
        panel.plot.set_extent(state.base.shape[axis])
        panel.plot.set_ruler(Ruler(coordinates, range(coordinates.extent)))
        if is_outdated and self._is_scan_fast:
            self._request_curve()
        elif is_outdated:
            self._show_estimate()
        if not self._is_submitted:
            self._debounce_timer.start()
        self.updated.emit()

    def _show_estimate(self) -> None:
        """Plot the curve that the coarse summary gives, if one applies, and mark the plot as not exact."""
        panel, summary_key = self._panel, self._region.get_request_key(self._get_series(whole_planes=True))
        summary = self._summary if summary_key == self._summary_key and self.subject in ESTIMATED_STATISTICS else None
        self._is_estimated = summary is not None
        if summary:
            rows, columns = map(self._region.get_indices, self._region.axes[:2])
            panel.plot.show_curve(summary.estimate_profile(self.subject, rows, columns))
        panel.plot.set_approximate(True)
        panel.save_button.setEnabled(False)
        panel.caption.setText("approximate; " * self._is_estimated + "reading…")

    def _request_curve(self) -> None:
        """Submit the computation of the exact curve, if it is outdated."""
        state, axis, series = self._document.state, self.axis, self._get_series()
        if state is None or series is None or axis is None or self._is_submitted:
            return
        self._is_submitted = True
        if self.subject not in STATISTICS:
            read = partial(_read_dataset_curve, state.base.expression, self.subject, axis)
            self._queues.scans.submit("profile", read, self._show_curve, self._show_error)
            return
        subject, curve_key, transform = self.subject, self._curve_key, self._get_transform(series)

        def scan(context: ExecutionContext, send_partial: Callable[[Any], None]) -> tuple[statistics.Profile, float]:
            """Return the profile, read with `context`, and its duration. Pass partial ones to `send_partial`."""
            start_time = time.monotonic()
            profile = statistics.compute_profile(series, transform, context, send_partial, statistic=subject)
            return profile, time.monotonic() - start_time

        def on_result(result: tuple[statistics.Profile, float]) -> None:
            """Plot the profile in `result`. If a drag has outdated it already, its successor is being computed."""
            profile, self._scan_seconds = result
            if curve_key != self._curve_key:
                self._panel.plot.show_curve(profile.means)
                return
            self._share_with_filter(profile.means, series, transform)
            self._show_profile(profile)

        self._queues.scans.submit(
            "profile", scan, on_result, self._show_error, self._show_partial, use_grace_period=self._is_scan_fast
        )

    def _share_with_filter(self, curve: Curve, series: ArrayExpression, transform: ValueTransform) -> None:
        """Give `curve` of `series` under `transform` to the resolver, if a filter would compute the same values."""
        document, axis = self._document, self.axis
        if document.state is None or document.resolver is None or axis is None or not self.matches_filter:
            return
        cut = document.state.cut
        has_mask = document.resolution.masked_base is not document.state.base
        values = to_filter_values(curve, series, transform, self.subject)
        if values is not None and has_mask == bool(cut.mask) and not self._region.is_padded(axis):
            document.resolver.remember_frame_values(cut, axis, self.subject, range(len(values)), values)

    def _update_summary_task(self) -> None:
        """Request the coarse summary once the exact curve is known. During exports, cancel it to free the cores."""
        if not self._queues.exports.is_busy():
            if self.exact_curve is not None and not self._is_scan_fast:
                self._request_summary()
        elif self._queues.summaries.is_busy(self):
            self._queues.summaries.cancel(self)
            self._summary_key = None

    def _request_summary(self) -> None:
        """Submit the scan for the coarse summary of the whole frames, unless it is up to date or does not apply."""
        series = self._get_series(whole_planes=True) if len(self._region.axes) > 1 else None
        summary_key = self._region.get_request_key(series)
        if series and series.nbytes and summary_key != self._summary_key and self.subject in ESTIMATED_STATISTICS:
            self._summary_key, self._summary = summary_key, None
            self._queues.summaries.submit(
                self, lambda context, _: compute_coarse_summary(series, context), self._set_summary
            )

    def _set_summary(self, summary: CoarseSummary) -> None:
        """Keep `summary` for the estimates."""
        self._summary = summary

    def _show_partial(self, profile: statistics.Profile) -> None:
        """Plot the incomplete `profile`, unless an estimate for all frames is plotted."""
        if not self._is_estimated:
            self._panel.plot.show_curve(profile.means)
            self._panel.plot.set_approximate(True)
            self._panel.caption.setText("reading…")
            self.updated.emit()

    def _show_profile(self, profile: statistics.Profile) -> None:
        """Plot the complete `profile` with its statistics, and start the scan for the coarse summary."""
        unreadable_count = sum(len(region.ranges[0]) for region in profile.means.unreadable_regions)
        coverage, short_coverage = (self._describe_coverage(unreadable_count, is_short=flag) for flag in (False, True))
        description = "{}: min {}, max {}, mean {}".format(coverage, *format_statistics(profile.summary))
        self._show_curve(profile.means, (description, coverage, short_coverage))
        self._update_summary_task()

    def _show_curve(self, curve: Curve, descriptions: Sequence[str] = ("",)) -> None:
        """Plot the exact `curve`, with its peak and the first of `descriptions` that fits in the caption."""
        self.exact_curve, self._is_estimated, panel = curve, False, self._panel
        panel.plot.show_curve(curve)
        panel.plot.set_approximate(False)
        panel.save_button.setEnabled(True)
        peak = f"peak at index {curve.x[np.nanargmax(curve.y)]}" if np.isfinite(curve.y).any() else ""
        panel.caption.set_texts(*("; ".join(filter(None, (peak, text))) for text in descriptions))
        self.updated.emit()

    def _describe_coverage(self, unreadable_count: int, *, is_short: bool) -> str:
        """Return what the statistics cover, such as "over all T for Z = 2", less `unreadable_count` frames.

        With `is_short`, it has no coordinates.
        """
        state, axis = self._document.state, self.axis
        coverage = self._region.describe_coverage(axis, is_short=is_short)
        if unreadable_count:
            extent = f"without {format_count(unreadable_count, 'unreadable frame')}"
        elif state and axis is not None and (coverage or axis == self._document.axes.channel):
            extent = f"over all {format_axis_label(state.cut, axis)}"
        else:
            extent = "over all frames"
        return f"{extent} for {'the whole cut' if self._covers_cut else coverage}" if coverage else extent

    def _show_error(self, error: SlabcutError) -> None:
        """Clear the plot, and show `error` in its caption."""
        self._panel.plot.show_curve(_EMPTY_CURVE)
        self._panel.caption.setText(str(error))
        self.updated.emit()


def _read_dataset_curve(base: ArrayExpression, path: str, axis: int, context: ExecutionContext, _: object) -> Curve:
    """Return the curve of the dataset `path`, which has a value for each index on `axis` of `base`."""
    values = compute_frame_values(base, path, axis, context)
    return Curve(np.arange(len(values)), values.astype(np.float64))
