"""Axis ticks and scale bars."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slabcut.engine.model.coordinates import CoordinateIndex, preload_coordinates
from slabcut.engine.model.metadata import Axis, Coordinates, Spacing
from slabcut.engine.model.ticks import compute_scale_bar, compute_ticks, get_pixel_spacing, get_tick_unit


def create_index(values, **attributes):
    values = np.asarray(values)
    index = CoordinateIndex(
        Axis("x", "", lambda: Coordinates(values.dtype, values.__getitem__, attributes)), len(values)
    )
    preload_coordinates([index])
    return index


def measure_text(text):
    return 7 * len(text)


def get_ticks(index, pixel_length=400):
    ticks = compute_ticks(index, -0.5, index.extent - 0.5, pixel_length, measure_text)
    return {label: position for position, label in ticks}


def test_axis_without_cached_coordinates_has_index_ticks():
    unread_index = CoordinateIndex(Axis("x", "", lambda: pytest.fail("the coordinates were read")), 1000)
    assert get_ticks(unread_index) == {str(index): index for index in range(0, 1000, 200)}
    assert get_tick_unit(unread_index) == ""


def test_descending_latitudes_have_round_ticks_between_elements():
    index = create_index(np.arange(89.0, -90, -2), units="degrees_north")
    assert get_ticks(index) == {"50": 19.5, "0": 44.5, "-50": 69.5}
    assert (get_tick_unit(index), get_pixel_spacing(index)) == ("°N", None)


@pytest.mark.parametrize(
    ("values", "units", "calendar", "expected"),
    [
        (np.arange(1000), "days since 2000-01-01", "360_day", {"2000-01": 0, "2000-07": 180, "2001-01": 360}),
        (np.arange(0, 7300, 10), "days since 1990-01-01", "noleap", {"1990": 0, "1995": 182.5}),
        (np.arange(100), "hours since 2024-02-28 12:00", "", {"2024-02-29": 12, "2024-03-01": 36}),
        (np.arange(180), "minutes since 2024-01-01 08:30", "", {"2024-01-01 09:00": 30, "10:00": 90}),
        ([14, 45, 73], "days since 2001-01-01", "", {"2001-01-15": 0, "2001-02-15": 1}),
    ],
)
def test_time_axis_has_date_ticks(values, units, calendar, expected):
    assert get_ticks(create_index(values, units=units, calendar=calendar)).items() >= expected.items()


def test_text_and_unordered_coordinates_label_elements():
    assert get_ticks(create_index(np.array(["DAPI", "GFP"], object))) == {"DAPI": 0, "GFP": 1}
    assert get_ticks(create_index(np.arange(100) % 30), 200) == {"0": 0, "20": 50}


@settings(max_examples=40, derandomize=True)
@given(st.lists(st.floats(), min_size=1, max_size=40), st.booleans(), st.sampled_from(["m", "days since 0-1-1"]))
def test_labels_never_overlap(values, is_sorted, units):
    index = create_index(np.sort(values) if is_sorted else values, units=units)
    ticks = compute_ticks(index, -0.5, index.extent - 0.5, 300, measure_text)
    assert ticks
    for first, second in itertools.pairwise(ticks):
        distance = (second.position - first.position) * 300 / index.extent
        assert distance > (measure_text(first.label) + measure_text(second.label)) / 2


@pytest.mark.parametrize(
    ("spacing", "expected"),
    [
        (Spacing(0.25, "um"), (80, "20 µm")),
        (Spacing(2e-9, "m"), (100, "200 nm")),
        (Spacing(0.3, "eV"), (200 / 3, "20 eV")),
    ],
)
def test_scale_bar_has_round_length(spacing, expected):
    length, label = compute_scale_bar(spacing, 110)
    assert (length, label) == (pytest.approx(expected[0]), expected[1])


@pytest.mark.parametrize("years", [(-0.1, 1), (-0.001, 0), (9000, 9999), (9990, 21000)])
def test_years_without_four_digits_get_ticks_on_elements(years):
    index = create_index(np.linspace(*years, 224) * 365, units="days since 0000-01-01", calendar="noleap")
    assert len(get_ticks(index, 600)) > 1
