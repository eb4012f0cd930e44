"""The geometry of drawing, moving and resizing a region of interest, in integer image coordinates."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

Bounds: TypeAlias = tuple[int, int]
Point: TypeAlias = tuple[float, float]
"""A `(row, column)` position in image coordinates."""

BEGIN, MIDDLE, END = -1, 0, 1
"""The parts of a region that can be dragged along one axis."""


class Region(NamedTuple):
    """A rectangle of half-open `(begin, end)` row and column bounds."""

    rows: Bounds
    columns: Bounds


@dataclass(frozen=True)
class DragConstraints:
    """The restrictions on the region that a drag produces."""

    allow_out_of_bounds: bool = False
    lock: str = ""
    """The property to preserve: "size", "aspect", or "" for none."""
    snap: tuple[int, int] = (1, 1)
    """The row and column spacing of the grid that edges snap to."""


@dataclass(frozen=True)
class RegionDrag:
    """A mouse drag that started at `press_point` on `region`, in an image of shape `extent`."""

    region: Region
    handle: tuple[int, int] | None
    """The dragged part (`BEGIN`, `MIDDLE` or `END`) on each axis, or None to draw a new region."""
    press_point: Point
    extent: tuple[int, int]
    constraints: DragConstraints

    def compute_region(self, point: Point) -> Region:
        """Return the region that results from dragging to `point`."""
        if self.constraints.lock == "size" or self.handle == (MIDDLE, MIDDLE):
            return Region(self._translate_bounds(0, point), self._translate_bounds(1, point))
        spans = [self._resize_bounds(axis, point) for axis in (0, 1)]
        if self.constraints.lock == "aspect":
            spans = self._constrain_aspect(spans)
        rows, columns = ((min(span), max(span)) for span in spans)
        return Region(rows, columns)

    @property
    def _max_overshoot(self) -> int:
        """The maximum distance, in pixels, that a drag may extend outside the image. Typed bounds may exceed it."""
        return 2 * max(self.extent) if self.constraints.allow_out_of_bounds else 0

    def _snap_position(self, axis: int, position: float) -> int:
        """Round `position` on `axis` to the nearest grid line or the image's end, within the allowed range."""
        snap, extent = self.constraints.snap[axis], self.extent[axis]
        snapped = round(position / snap) * snap
        if abs(position - extent) < abs(position - snapped):
            return extent
        return min(max(snapped, -self._max_overshoot), extent + self._max_overshoot)

    def _translate_bounds(self, axis: int, point: Point) -> Bounds:
        """Return the bounds on `axis` after moving the region to follow `point`, preserving its size."""
        begin, end = self.region[axis]
        size, snap = end - begin, self.constraints.snap[axis]
        new_begin = point[axis] - size / 2 if self.handle is None else begin + point[axis] - self.press_point[axis]
        begin = round(new_begin / snap) * snap
        begin = max(-self._max_overshoot, min(begin, self.extent[axis] + self._max_overshoot - size))
        return begin, begin + size

    def _resize_bounds(self, axis: int, point: Point) -> Bounds:
        """Return `(fixed edge, moving edge)` on `axis` for a drag to `point`. The pair may be descending."""
        begin, end = self.region[axis]
        if self.handle is None:
            fixed_edge = self._snap_position(axis, self.press_point[axis])
            moving_edge = self._snap_position(axis, point[axis])
        elif self.handle[axis] == MIDDLE:
            return begin, end
        else:
            fixed_edge, dragged_edge = (end, begin) if self.handle[axis] == BEGIN else (begin, end)
            moving_edge = self._snap_position(axis, dragged_edge + point[axis] - self.press_point[axis])
        if moving_edge == fixed_edge:
            snap, extent = self.constraints.snap[axis], self.extent[axis]
            moving_edge = min(fixed_edge + snap, extent) if fixed_edge < extent else (fixed_edge - 1) // snap * snap
        return fixed_edge, moving_edge

    def _constrain_aspect(self, spans: list[Bounds]) -> list[Bounds]:
        """Adjust the moving edges of `spans`, one `(fixed, moving)` pair per axis, to the region's aspect ratio."""
        sizes = [max(1, end - begin) for begin, end in self.region]
        dragged_axes = [axis for axis in (0, 1) if self.handle is None or self.handle[axis] != MIDDLE]
        scale = max(abs(spans[axis][1] - spans[axis][0]) / sizes[axis] for axis in dragged_axes)
        if not self.constraints.allow_out_of_bounds:
            for (fixed_edge, moving_edge), size, extent in zip(spans, sizes, self.extent, strict=True):
                scale = min(scale, (extent - fixed_edge if moving_edge > fixed_edge else fixed_edge) / size)
        return [
            (fixed_edge, fixed_edge + max(1, round(size * scale)) * (1 if moving_edge > fixed_edge else -1))
            for (fixed_edge, moving_edge), size in zip(spans, sizes, strict=True)
        ]
