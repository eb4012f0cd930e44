"""Importing a recipe into the cut controls preserves its result."""

import numpy as np
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from slabcut.app.gui.controllers.cut.recipe_import import import_recipe
from slabcut.app.gui.models.resolution import CutResolver
from slabcut.engine import SlabcutError, from_array
from slabcut.engine.runtime.context import ExecutionContext
from support.cut_strategies import MANY_EXAMPLES, OPERATORS, VALUES, apply_operators, create_operator_strategy, draw_cut
from support.helpers import assert_bitwise_equal


@MANY_EXAMPLES
@given(operators=create_operator_strategy(max_size=6), layout=st.sampled_from(["", "FHWC"]))
def test_imported_recipe_produces_same_result(operators, layout):
    source = from_array(VALUES)
    view = apply_operators(source.with_layout(layout), operators)
    base, cut = import_recipe(source, view.recipe)
    imported_view = base.apply(cut.recipe)
    assert imported_view.layout == view.layout
    assert_bitwise_equal(imported_view.read(), view.read())
    assert cut.with_selection(cut.selection_text) == cut


@MANY_EXAMPLES
@given(cut_case=draw_cut())
def test_recipe_of_cut_imports_without_extra_steps(cut_case):
    cut, _, _ = cut_case
    assert import_recipe(from_array(VALUES), cut.recipe)[1].extra_steps == ()


REDUCING_OPERATORS = [
    lambda view: view.select("[4,0,0,3]"),
    lambda view: view.select(":, ~[2]"),
    lambda view: view.filter("max > 400"),
    lambda view: view.filter("min > 30", axis=1),
    lambda view: view.mask(np.eye(9, 3)),
    lambda view: view.bin(2, axes=[0], method="max"),
    lambda view: view.bin(2, axes=[1, 2]),
    lambda view: view.resize([5], axes=[1]),
    lambda view: view.reduce("std", axes=[0]),
    lambda view: view.reduce("max", axes=[1]),
    lambda view: view.reduce("sum", axes=[-2, -1]),
]


@settings(max_examples=max(120, settings().max_examples))
@given(
    operators=st.lists(st.sampled_from(REDUCING_OPERATORS) | st.sampled_from(OPERATORS), max_size=4),
    layout=st.sampled_from(["", "FHWC"]),
)
def test_recipe_with_reductions_resolves_to_same_result(operators, layout):
    source = from_array(VALUES)
    view = apply_operators(source.with_layout(layout), operators)
    try:
        expected = view.read()
    except SlabcutError:  # a filter keeps nothing, or a cast fails
        reject()
    base, cut = import_recipe(source, view.recipe)
    resolution = CutResolver(base).resolve_cut(cut, ExecutionContext())
    for result in (resolution.result, base.apply(cut.recipe), base.apply(resolution.replace_filter(cut).recipe)):
        assert result.layout == view.layout
        assert_bitwise_equal(result.read(), expected)
    assert len(import_recipe(source, cut.recipe)[1].extra_steps) <= len(cut.extra_steps)
