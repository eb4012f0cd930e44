"""The text of frame filters."""

import numpy as np
import pytest

from slabcut.engine import UsageError
from slabcut.engine.indexing.conditions import Condition, format_conditions, parse_conditions


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mean > 1.5", [("mean", ">", 1.5)]),
        (" MEAN>=\u22121E3\r\n", [("mean", ">=", -1000.0)]),
        ("\u201cstd \u2264 .5\u201d", [("std", "<=", 0.5)]),
        ("max<9 AND\tmin != 0", [("max", "<", 9), ("min", "!=", 0)]),
        ("/entry/image_key = 0", [("/entry/image_key", "==", 0)]),
        ("/darks and flats/Key == True", [("/darks and flats/Key", "==", 1)]),
        ("'/a=b' > 1 and 'mean' < 2", [("/a=b", ">", 1), ("./mean", "<", 2)]),
        (f"sum > {2**63 + 1}", [("sum", ">", 2**63 + 1)]),
    ],
)
def test_condition_text(text, expected):
    assert list(conditions := parse_conditions(text)) == expected
    assert parse_conditions(format_conditions(conditions)) == conditions


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty condition"),
        ("mean", "without a comparison"),
        ("mean > 1 and", "empty condition"),
        ("mean >", "not a finite number"),
        ("mean > 1,5", "not a finite number"),
        ("mean > nan", "not a finite number"),
        ("mean > 1e999", "not a finite number"),
        ("mean > 1 or max > 2", 'with "and"'),
        ("1 < mean < 2", "left side"),
        ("mean => 1", "not one of"),
        ("mean > __import__('os').getpid()", "not a finite number"),
        pytest.param("mean > 1 and " * 1000, "limit", id="long"),
        (None, "must be a string"),
    ],
)
def test_invalid_condition(text, message):
    with pytest.raises(UsageError, match=message):
        parse_conditions(text)


def test_comparisons_are_exact_and_nan_never_passes():
    assert Condition("sum", ">", 2**60).evaluate(np.int64([2**60, 2**60 + 1])).tolist() == [False, True]
    assert Condition("min", ">", -1).evaluate(np.uint8([0])).tolist() == [True]
    assert Condition("/angle", "==", 0.1).evaluate(np.float32([0.1, 0.2])).tolist() == [True, False]
    assert Condition("mean", "!=", 0).evaluate(np.array([np.nan, 1])).tolist() == [False, True]
