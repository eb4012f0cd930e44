"""Hypothesis strategies for operator chains and cuts on one small 4-D array."""

import contextlib
from dataclasses import replace

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from slabcut.engine import SlabcutError, from_array
from slabcut.engine.editing.cut import Cut

VALUES = np.arange(1, 1 + 6 * 7 * 9 * 3, dtype="i4").reshape(6, 7, 9, 3)
PAD = {"out_of_bounds_policy": "pad"}
MANY_EXAMPLES = settings(max_examples=max(400, settings().max_examples))
OPERATORS = [
    *(
        lambda view, text=text: view.select(text)
        for text in ("1:", "::-2", "..., ::-1", "..., 1", "2, 25%:", "None", ":, :1", "..., :2", "center:2")
    ),
    lambda view: view.slice(axes=[0, 1], rel_start=0.35, shape=2),
    lambda view: view.slice(axes=1, start=-2, rel_end=1.2, **PAD, fill_values=5),
    lambda view: view.slice(axes=0, start=-1, **PAD, fill_values=[7, 8, 9]),
    lambda view: view.slice(axes=-1, start=1, shape=3, **PAD, fill_values=[7, 8, 9]),
    lambda view: view.slice(axes=2, start=-1, **PAD),
    lambda view: view.slice(axes=2, end=99, out_of_bounds_policy="trim_to_shape"),
    lambda view: view.slice([1], [2], axes=0),
    lambda view: view.squeeze(1),
    lambda view: view.squeeze_all(),
    lambda view: view.expand_dims(1, "N"),
    lambda view: view.expand_dims(0),
    lambda view: view.transpose(list(range(view.ndim))[::-1]),
    lambda view: view.with_layout("FHWC"),
    lambda view: view.with_layout("CHWF"),
    lambda view: view.astype("u1", "scale"),
    lambda view: view.expect([None] * view.ndim),
]


def apply_operators(view, operators):
    """Apply `operators` to `view` in order, skipping those that are invalid for it."""
    for operator in operators:
        with contextlib.suppress(SlabcutError):
            view = operator(view)
    return view


def create_operator_strategy(max_size):
    return st.lists(st.sampled_from(OPERATORS), max_size=max_size)


@st.composite
def draw_cut(draw):
    """Draw a `Cut` of `VALUES`. Return it, its expected values before the transpose, and its axis order."""
    source, policy = from_array(VALUES), draw(st.sampled_from(["error", "pad"]))
    layout = source.with_layout(draw(st.sampled_from(["", "FHWC", "??WW"]))).layout
    cut = replace(Cut.from_metadata(source.expression.source.metadata), layout=layout).with_policy(policy)
    margin = 2 * (policy == "pad")
    expected = np.pad(VALUES, margin)
    for axis, extent in enumerate(VALUES.shape):
        begin = draw(st.integers(-margin, extent - 1))
        end, step = draw(st.integers(begin + 1, extent + margin)), draw(st.sampled_from([1, 2, -1, -3]))
        axis_cut = cut.axes[axis].with_units(
            use_percent=draw(st.booleans()), stop_is_size=draw(st.booleans()), use_slice_rules=cut.uses_slice_rules
        )
        axis_cut = axis_cut.with_step(step, use_slice_rules=cut.uses_slice_rules)
        cut = cut.with_axis(axis, axis_cut).with_bounds(axis, begin, end)
        assert cut.get_bounds(axis) == (begin, end)
        expected = expected.take(np.arange(begin, end)[::step] + margin, axis)
    order = draw(st.permutations(range(4)))
    return cut.with_order(" ".join(map(str, order))), expected, order
