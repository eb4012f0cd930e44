"""The edits that the cut panel emits."""

from dataclasses import replace

import numpy as np
import pytest
from PySide6.QtCore import Qt

from slabcut.engine import UsageError
from slabcut.engine.editing.cut import Cut
from slabcut.engine.model.layout import Layout
from slabcut.engine.operators.recipe import Step
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.widgets.cut_editor.cut_panel import CutPanel

CUT = Cut.from_metadata(ArrayMetadata("frames", (6, 40, 60), np.dtype("u1"), Layout("FHW")))


@pytest.fixture
def panel(show_widget):
    panel = CutPanel()
    panel.show_cut(CUT)
    return show_widget(panel, 1200, 250)


def test_remove_steps_button_clears_extra_steps(qtbot, panel):
    cut = replace(CUT, extra_steps=(Step.from_arguments("select", selection="1:"),))
    panel.show_cut(cut)
    assert panel.remove_steps_button.isVisible()
    with qtbot.waitSignal(panel.edited) as signal:
        qtbot.mouseClick(panel.remove_steps_button, Qt.MouseButton.LeftButton)
    assert signal.args[0](cut) == CUT


@pytest.mark.parametrize(
    ("field_name", "text", "message"),
    [
        ("start_field", "x", "Start and Stop must be .*; got 'x'"),
        ("stop_field", "0", "Start must be less than Stop"),
        ("step_field", "0", "Step must be .*; got '0'"),
    ],
)
def test_invalid_text_raises_error_that_names_field(qtbot, panel, field_name, text, message):
    field = getattr(panel.rows[1], field_name)
    field.selectAll()
    with qtbot.waitSignal(panel.edited) as signal:
        qtbot.keyClicks(field, text)
        qtbot.keyClick(field, Qt.Key.Key_Return)
    edit, edited_field = signal.args
    assert edited_field is field
    with pytest.raises(UsageError, match=message):
        edit(CUT)
