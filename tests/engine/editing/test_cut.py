"""A cut's recipe and selection text select the values that its bounds, steps and order specify."""

from hypothesis import given

from slabcut.engine import from_array
from support.cut_strategies import MANY_EXAMPLES, VALUES, draw_cut
from support.helpers import assert_bitwise_equal


@MANY_EXAMPLES
@given(cut_case=draw_cut())
def test_recipe_and_selection_text_match_numpy(cut_case):
    cut, expected, order = cut_case
    source = from_array(VALUES)
    assert_bitwise_equal(source.apply(cut.recipe).read(), expected.transpose(order))
    if cut.policy == "error":
        assert_bitwise_equal(source.with_layout(cut.layout).select(cut.selection_text).read(), expected)
