"""Key input on the text field."""

import pytest
from PySide6.QtCore import Qt

from slabcut.widgets.controls import TextField


@pytest.fixture
def field(show_widget):
    field = show_widget(TextField("tooltip"), 100, 24)
    field.show_text("25%")
    return field


@pytest.mark.parametrize(("key", "expected"), [(Qt.Key.Key_Up, "26%"), (Qt.Key.Key_Down, "24%")])
def test_arrow_key_steps_and_commits_number(qtbot, field, key, expected):
    with qtbot.waitSignal(field.committed) as signal:
        qtbot.keyClick(field, key)
    assert signal.args == [expected]


def test_model_update_does_not_overwrite_edit_and_escape_reverts_to_it(qtbot, field):
    field.selectAll()
    with qtbot.assertNotEmitted(field.committed):
        qtbot.keyClicks(field, "7")
        field.show_text("30%")
        assert field.text() == "7"
        qtbot.keyClick(field, Qt.Key.Key_Escape)
    assert field.text() == "30%"
