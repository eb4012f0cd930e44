"""Plots the profile of each named region in its color."""

from collections.abc import Callable
from typing import Any

from PySide6.QtCore import QObject

from slabcut.app.gui.controllers.viewer.profile import ProfileController
from slabcut.app.gui.models.document import Document
from slabcut.app.gui.task_queue import TaskQueue
from slabcut.engine.editing.named_regions import list_region_cuts
from slabcut.engine.preview.values import Curve
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.resources import get_region_color
from slabcut.widgets.viewer.profile_panel import ProfilePanel


class RegionCurveController(QObject):
    """Adds the exact curves of the inactive regions to the profile, whose own curve is that of the active one."""

    def __init__(self, document: Document, profile: ProfileController, panel: ProfilePanel, queue: TaskQueue) -> None:
        """Update the plot in `panel` whenever `profile` is updated, for the regions in `document`. Scan on `queue`."""
        super().__init__(panel)
        self._document, self._profile, self._panel, self._queue = document, profile, panel, queue
        self._curves: list[tuple[object, Curve]] = []
        """The curves of the current regions, with their keys, which are not hashable."""
        self._pending_key: object = None
        profile.updated.connect(self._update_curves)
        profile.stopped.connect(self._cancel_scan)
        document.base_changed.connect(self._curves.clear)

    def _cancel_scan(self) -> None:
        """Stop the running scan, until the profile is next updated."""
        self._pending_key = None
        self._queue.cancel(self)

    def _update_curves(self) -> None:
        """Plot the curves that are known, and scan for the next missing one once the active region's is exact."""
        state, plot, exact_curve = self._document.state, self._panel.plot, self._profile.exact_curve
        regions, curves, colored_curves, missing_scans = state and state.cut.regions, [], [], []
        if not (state and regions):
            self._cancel_scan()
            plot.show_region_curves(None, [])
            return
        for item, cut in zip(regions.items, list_region_cuts(state.cut), strict=True):
            if not (scan := self._profile.create_region_scan(cut, regions.axes)):
                continue
            is_active = item is regions.active
            curve = exact_curve if is_active else next((curve for key, curve in self._curves if key == scan[0]), None)
            if curve is not None:
                curves.append((scan[0], curve))
            if item.is_visible and not is_active:
                colored_curves += [(get_region_color(item.color_index), curve)] if curve is not None else []
                missing_scans += [scan] if curve is None else []
        self._curves[:] = curves
        color = get_region_color(regions.active.color_index) if curves or missing_scans else None
        plot.show_region_curves(color, colored_curves, is_own_visible=regions.active.is_visible or color is None)
        if not missing_scans or exact_curve is None:
            self._cancel_scan()
        elif missing_scans[0][0] != self._pending_key:
            self._submit_scan(*missing_scans[0])

    def _submit_scan(self, key: object, compute_curve: Callable[[ExecutionContext], Curve]) -> None:
        """Run `compute_curve` in the background, and keep its result under `key`."""

        def on_result(curve: Any) -> None:
            """Plot `curve`, and go on with the next region."""
            self._curves.append((key, curve))
            self._pending_key = None
            self._update_curves()

        self._pending_key = key
        self._queue.submit(
            self,
            lambda context, _: compute_curve(context),
            on_result,
            lambda error: self._panel.caption.setText(str(error)),
        )
