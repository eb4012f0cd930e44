"""The text and Python forms of index lists."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import Recipe, SlabcutError, from_array
from slabcut.engine.indexing.list_selector import ListSelector, parse_list
from slabcut.engine.operators.axis_selection import apply_axis_selections, get_axis_selections

VALUES = np.arange(10 * 4 * 5).reshape(10, 4, 5)
VIEW = from_array(VALUES, layout="FHW")


@pytest.mark.parametrize(
    ("text", "frames"),
    [
        ("F=[7,2,3]", [7, 2, 3]),
        ("F=[7]", [7]),
        ("F=[001,002,009]", [1, 2, 9]),
        pytest.param("F=[" + "7, -1,\n0," * 200 + " ]", [7, 9, 0] * 200, id="long"),
        ("F=[]", []),
        ("F=[0:2,8:]", [0, 1, 8, 9]),
        ("F=[0:400]", list(range(10))),
        ("F=[-1,::-4,50%,1,1]", [9, 9, 5, 1, 5, 1, 1]),
        ("F=~[0,2:9]", [1, 9]),
        ("F=~[2:9]", [0, 1, 9]),
        (" f = ~ [ 0 ,\r\n 2 : 9 , ] ", [1, 9]),
        ("F=\uff3b7\uff0c2\uff0c\u22121\uff3d", [7, 2, 9]),
        ("'F.index=[7, 2, 3]'", [7, 2, 3]),
        ("[7,2,3], :", [7, 2, 3]),
        ("[[7,2,3]]", [7, 2, 3]),
        ("[7,2,3], [0:4]", [7, 2, 3]),
        ("~[1:9]", [0, 9]),
    ],
)
def test_list_text(text, frames):
    assert np.array_equal(VIEW.select(text).read(), VALUES[frames])


def test_brackets_around_a_whole_selection_are_a_numpy_subscript():
    assert VIEW.select("[7, 2, 3]").read() == VALUES[7, 2, 3]


def test_lists_select_their_outer_product():
    mask = np.array([True, False, True, True])
    view = VIEW.select(F=np.uint8([7, 2, 3]), H=mask, W=(4, 0, 1))
    assert np.array_equal(view.read(), VALUES[np.ix_([7, 2, 3], mask, [4, 0, 1])])


@pytest.mark.parametrize(
    "key",
    [
        np.s_[[7, 2]],
        np.s_[[]],
        np.s_[1, [3, 0, 1]],
        np.s_[1, :, [3, 0, 1]],
        np.s_[1, ..., [3, 0, 1]],
        np.s_[None, :, [3, 0, 1], None, 2],
        np.s_[..., 1, [3, 0, 1]],
        np.s_[[3, 0, 1], :, 2],
        np.s_[np.arange(10) % 3 == 1, ::-1],
        np.s_[range(2, 5)],
    ],
)
def test_subscript_keeps_numpy_rules(key):
    assert np.array_equal(VIEW[key].read(), VALUES[key])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (np.s_[[1, 2], [0, 1]], "takes one list"),
        ([8, 9, 10], "outside axis 0"),
        ([-11], "outside axis 0"),
        ([True, False], "mask has 2 elements"),
        ([[1, 2]], "one axis"),
        ([[1, 2], 3], "flat"),
        ([1.5], "integers or Booleans"),
        (np.uint64([2**64 - 1]), "limit"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
        ("F=[1 2]", "comma"),
        ("F=[1,,2]", "empty part"),
        ("F=[1-3]", "colon"),
        ("F=[1,000]", "leading zero"),
        ("F=[1,2", "square brackets"),
        ("F=~3", "square brackets"),
        ("F=[0,5:2]", "reverse order"),
        ("F=[0,5:11]", "outside axis 0"),
        ("F=[packed:AAAA]", "damaged"),
        ("F=[1], F=[2]", "twice"),
        ("F=7,2,3", "Write a list"),
        pytest.param("F=[" + ":," * 200_000 + "]", "limit is 100,000", id="long"),
    ],
)
def test_invalid_list(key, message):
    with pytest.raises(SlabcutError, match=message):
        VIEW[key]


@given(st.lists(st.integers(-20, 19), max_size=30), st.booleans())
def test_text_round_trip(indices, is_complement):
    selector = ListSelector.from_indices(sorted(indices[:15]) + indices[15:], is_complement)
    expected = np.arange(20)[sorted(indices[:15]) + indices[15:]]
    assert parse_list(str(selector)) == selector
    assert np.array_equal(
        selector.to_indices(20, "F"), np.setdiff1d(range(20), expected) if is_complement else expected
    )


def test_long_list_has_a_compact_recipe(tmp_path):
    mask = np.random.default_rng(0).random(200_000) < 0.5
    view = from_array(np.arange(len(mask)))
    view[mask].recipe.save(tmp_path / "recipe.json")
    assert (tmp_path / "recipe.json").stat().st_size < len(mask) // 3
    assert np.array_equal(view.apply(Recipe.load(tmp_path / "recipe.json")).read(), np.flatnonzero(mask))


def test_oversized_list_is_refused():
    with pytest.raises(SlabcutError, match="limit is 16,777,216"):
        from_array(np.broadcast_to(np.uint8(0), (2**40,))).select("~[3,4]")


def test_axis_selections_transfer_to_another_array():
    selections = get_axis_selections(VIEW.select("F=[7,2,3], H=1, W=::-2").expression)
    other = from_array(VALUES.T)
    expression = apply_axis_selections(other.expression, {2 - axis: value for axis, value in selections.items()})
    assert np.array_equal(type(other)(expression).read(), VALUES[[7, 2, 3], 1, ::-2].T)
    with pytest.raises(SlabcutError, match="outside axis 0"):
        apply_axis_selections(other.expression, {0: selections[0]})
