"""Chooses the axes that form the default image of an array."""

from typing import NamedTuple

from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.types import Shape


class ImageAxes(NamedTuple):
    """The axis indices of an image. If `rows` is None the data is a line; if `columns` is None too, a scalar."""

    rows: int | None = None
    columns: int | None = None
    channel: int | None = None

    @property
    def plane_axes(self) -> list[int]:
        """The row axis and the column axis, omitting each that is None."""
        return [axis for axis in (self.rows, self.columns) if axis is not None]


def get_roles(shape: Shape, layout: Layout) -> str:
    """Return the role letter of each axis of `shape`, which is "?" throughout if `layout` is empty."""
    return layout.roles or UNKNOWN_LETTER * len(shape)


def choose_image_axes(shape: Shape, layout: Layout) -> ImageAxes:
    """Return the axes with the roles H, W and C in `layout`, or else the last axes of `shape` longer than 1.

    An unlabeled last axis of 2 to 4 elements is taken as the channel axis if the two axes before it are longer than 4.
    """
    roles = get_roles(shape, layout)
    rows, columns, channel = (roles.index(role) if role in roles else None for role in "HWC")
    unassigned = [axis for axis, extent in enumerate(shape) if extent != 1 and axis not in (rows, columns, channel)]
    is_last_unlabeled = len(unassigned) >= 3 and roles[unassigned[-1]] == UNKNOWN_LETTER
    if (
        channel is None
        and is_last_unlabeled
        and shape[unassigned[-1]] in (2, 3, 4)
        and min(shape[unassigned[-2]], shape[unassigned[-3]]) > 4
    ):
        channel = unassigned.pop()
    unassigned.sort(key=lambda axis: roles[axis] not in "NF")
    if channel is not None and shape[channel] != 1 and len(unassigned) < (rows is None) + (columns is None):
        unassigned, channel = sorted([*unassigned, channel]), None
    if rows is None and columns is None:
        columns, rows = (*sorted(unassigned[-2:], reverse=True), None, None)[:2]
    elif columns is None:
        rows, columns = (rows, unassigned[-1]) if unassigned else (None, rows)
    elif rows is None and unassigned:
        rows = unassigned[-1]
    return ImageAxes(rows, columns, channel)
