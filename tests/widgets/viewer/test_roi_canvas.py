"""Drawing, moving and resizing the region with the mouse."""

import numpy as np
import pytest
from PySide6.QtCore import QPoint, Qt

from slabcut.engine.preview.values import Tile
from slabcut.widgets.viewer.rendering import DisplayStyle
from slabcut.widgets.viewer.roi import DragConstraints, Region
from slabcut.widgets.viewer.roi_canvas import RegionCanvas

REGION = Region((10, 20), (10, 30))


@pytest.fixture(params=[False, True], ids=["downwards", "upwards"])
def canvas(request, show_widget):
    """A canvas with a 40 x 60 image and `REGION`, that applies the regions that it emits."""
    canvas = show_widget(RegionCanvas(), 620, 420)
    canvas.show_tiles((40, 60), [Tile(np.zeros((40, 60)), range(40), range(60))])
    canvas.set_display_style(DisplayStyle(upwards=request.param))
    canvas.region = REGION
    canvas.region_dragged.connect(lambda region: setattr(canvas, "region", region))
    return canvas


def get_points(canvas, *image_points):
    return [canvas.viewport.to_screen(*point).toPoint() for point in image_points]


@pytest.mark.parametrize(
    ("constraints", "start", "end", "expected"),
    [
        pytest.param({}, (35, 50), (25, 40), ((25, 35), (40, 50)), id="draw"),
        pytest.param({}, (15, 20), (18, 25), ((13, 23), (15, 35)), id="move"),
        pytest.param({}, (15, 20), (39, 59), ((30, 40), (40, 60)), id="move to image corner"),
        pytest.param({}, (20, 20), (33, 2), ((10, 33), (10, 30)), id="resize by edge"),
        pytest.param({}, (10, 10), (4, 15), ((4, 20), (15, 30)), id="resize by corner"),
        pytest.param({}, (15, 10), (15, 45), ((10, 20), (30, 45)), id="resize past opposite edge"),
        pytest.param({"lock": "size"}, (20, 30), (23, 34), ((13, 23), (14, 34)), id="size lock"),
        pytest.param({"lock": "aspect"}, (20, 30), (25, 32), ((10, 25), (10, 40)), id="aspect lock"),
        pytest.param({"snap": (16, 16)}, (20, 30), (39, 45), ((10, 40), (10, 48)), id="snap"),
        pytest.param({"allow_out_of_bounds": True}, (10, 10), (-3, -2), ((-3, 20), (-2, 30)), id="out of bounds"),
    ],
)
def test_drag_edits_region(qtbot, canvas, drag_mouse, constraints, start, end, expected):
    canvas.constraints = DragConstraints(**constraints)
    with qtbot.waitSignal(canvas.drag_finished):
        drag_mouse(canvas, *get_points(canvas, start, end))
    assert canvas.region == expected


def test_shift_drag_inside_region_draws_new_region(canvas, drag_mouse):
    drag_mouse(canvas, *get_points(canvas, (15, 20), (18, 25)), modifier=Qt.KeyboardModifier.ShiftModifier)
    assert canvas.region == ((15, 18), (20, 25))


def test_movement_below_drag_threshold_is_click(qtbot, canvas, drag_mouse):
    (point,) = get_points(canvas, (30.5, 45.5))
    with qtbot.waitSignal(canvas.clicked) as signal:
        drag_mouse(canvas, point, point + QPoint(2, 0))
    assert (signal.args, canvas.region) == ([(30, 45)], REGION)


def test_right_drag_pans_without_editing_region(canvas, drag_mouse):
    start, end = get_points(canvas, (15, 20), (18, 25))
    drag_mouse(canvas, start, end, Qt.MouseButton.RightButton)
    assert (get_points(canvas, (15, 20)), canvas.region) == ([end], REGION)
