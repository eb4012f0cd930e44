"""Fitting, zooming and panning the image canvas's viewport."""

import numpy as np
import pytest
from PySide6.QtCore import QPoint, QPointF, QRectF, Qt
from PySide6.QtGui import QWheelEvent
from PySide6.QtWidgets import QApplication

from slabcut.engine.preview.values import Tile
from slabcut.widgets.viewer.image_canvas import ImageCanvas


@pytest.fixture
def canvas(show_widget):
    """A canvas on which a 40 x 60 image fits at 10 screen pixels per image pixel."""
    canvas = show_widget(ImageCanvas(), 610, 410)
    canvas.set_annotations(ticks=False)
    canvas.show_tiles((40, 60), [Tile(np.zeros((40, 60)), range(40), range(60))])
    return canvas


def scroll_wheel(canvas, point, notches):
    modifiers = Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier, Qt.ScrollPhase.NoScrollPhase
    event = QWheelEvent(point, canvas.mapToGlobal(point), QPoint(), QPoint(0, 120 * notches), *modifiers, False)
    QApplication.sendEvent(canvas, event)


@pytest.mark.parametrize(
    ("aspect", "expected"), [(1.0, (5, 5, 600, 400)), (2.0, (155, 5, 300, 400)), (0.5, (5, 105, 600, 200))]
)
def test_fitted_image_is_centered_with_pixel_aspect(canvas, aspect, expected):
    canvas.set_aspect(aspect)
    assert canvas.viewport.to_screen_rect(canvas.full_region) == QRectF(*expected)


def test_wheel_zooms_around_pointer(canvas):
    point = QPointF(105, 305)
    scroll_wheel(canvas, point, 2)
    assert canvas.viewport.scale == pytest.approx((15.625, 15.625))
    assert canvas.viewport.to_data(point) == pytest.approx((30, 10))
    assert canvas.get_visible_ranges() == (range(10, 37), range(3, 43))


@pytest.mark.parametrize(("notches", "expected_scale"), [(1, 400), (-1, 10 / 1.25**6)])
def test_wheel_zoom_is_limited(canvas, notches, expected_scale):
    for _ in range(30):
        scroll_wheel(canvas, QPointF(310, 210), notches)
    assert canvas.viewport.scale[1] == pytest.approx(expected_scale)


def test_drag_pans_and_double_click_fits(qtbot, canvas, drag_mouse):
    fitted_viewport = canvas.viewport
    drag_mouse(canvas, QPoint(100, 100), QPoint(160, 80))
    assert canvas.viewport.center == pytest.approx((22, 24))
    qtbot.mouseDClick(canvas, Qt.MouseButton.LeftButton)
    assert canvas.viewport == fitted_viewport


def test_hover_reports_pixel_only_inside_image(qtbot, canvas):
    qtbot.mouseMove(canvas, QPoint(1, 1))  # Qt sends no move event if the pointer is already at the position
    for point, expected in ((QPoint(120, 40), (3, 11)), (QPoint(2, 45), None)):
        with qtbot.waitSignal(canvas.hovered) as signal:
            qtbot.mouseMove(canvas, point)
        assert signal.args == [expected]
