"""Mouse and key input on the range slider."""

import pytest
from PySide6.QtCore import QPoint, Qt

from slabcut.widgets.cut_editor.range_slider import RangeSlider


@pytest.fixture
def slider(show_widget):
    """A slider over 100 indices, with the range 20:60 and the playhead at 30, that applies its own signals."""
    slider = show_widget(RangeSlider(), 620, 22)
    slider.show_state(100, (20, 60), 30)
    slider.bounds_dragged.connect(lambda bounds: slider.show_state(slider.extent, bounds, slider.position))
    slider.position_moved.connect(lambda position: slider.show_state(slider.extent, slider.bounds, position))
    return slider


def get_point(slider, coordinate):
    return QPoint(round(slider.to_pixel_x(coordinate)), slider.height() // 2)


@pytest.mark.parametrize(
    ("start", "end", "expected"), [(20, 5, (5, 60)), (60, 90, (20, 90)), (20, 80, (59, 60)), (60, 0, (20, 21))]
)
def test_dragging_handle_resizes_range_and_keeps_it_nonempty(qtbot, slider, drag_mouse, start, end, expected):
    with qtbot.waitSignal(slider.drag_finished):
        drag_mouse(slider, get_point(slider, start), get_point(slider, end))
    assert (slider.bounds, slider.position) == (expected, 30)


@pytest.mark.parametrize("index", [45, 80])
def test_click_on_track_moves_playhead(qtbot, slider, index):
    qtbot.mouseClick(slider, Qt.MouseButton.LeftButton, pos=get_point(slider, index + 0.5))
    assert (slider.bounds, slider.position) == ((20, 60), index)


@pytest.mark.parametrize(("end", "expected"), [(50, (30, 70)), (100, (60, 100)), (0, (0, 40))])
def test_drag_without_playhead_moves_range_within_axis(slider, drag_mouse, end, expected):
    slider.show_state(100, (20, 60), None)
    drag_mouse(slider, get_point(slider, 40), get_point(slider, end))
    assert slider.bounds == expected


def test_keys_step_playhead_beyond_32_bits_and_stop_at_axis_ends(qtbot, slider):
    extent, positions = 2**40, []
    slider.show_state(extent, (0, extent), 30)
    for key in ("Right", "End", "Right", "Left", "Home", "Left"):
        qtbot.keyClick(slider, getattr(Qt.Key, f"Key_{key}"))
        positions.append(slider.position)
    assert positions == [31, extent - 1, extent - 1, extent - 2, 0, 0]


def test_space_requests_playback(qtbot, slider):
    with qtbot.waitSignal(slider.play_pressed):
        qtbot.keyClick(slider, Qt.Key.Key_Space)
