"""Guessing the layout of unlabeled axes."""

import pytest

from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.metadata import Axis, Spacing
from slabcut.engine.preview.display_axes import guess_layout


@pytest.mark.parametrize(
    ("shape", "units", "expected"),
    [
        ((6, 7, 20, 30), ("", "", "", ""), "FDHW"),
        ((6, 20, 30), ("mm", "", ""), "DHW"),
        ((6, 20, 30), ("deg", "um", "um"), "FHW"),
        ((6, 7, 20, 30), ("um", "", "", ""), "DFHW"),
        ((6, 7, 20, 30), ("", "ms", "", ""), "DFHW"),
        ((6, 7, 20, 30), ("days since 2001-01-01", "eV", "", ""), "F?HW"),
        ((6, 7, 20, 30), ("um", "um", "", ""), "?DHW"),
        ((6, 2, 7, 20, 30), ("", "", "um", "um", "um"), "F?DHW"),
        ((20, 30), ("s", "um"), "FW"),
        ((20, 30, 3), ("um", "um", "s"), "HWF"),
        ((6, 20, 30), ("", "s", ""), "D?W"),
    ],
)
def test_guessed_layout_follows_units(shape, units, expected):
    indexes = [CoordinateIndex(Axis(), extent, Spacing(1, unit)) for extent, unit in zip(shape, units, strict=True)]
    assert guess_layout(shape, indexes) == expected
