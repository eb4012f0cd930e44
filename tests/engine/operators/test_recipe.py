"""Recording, parsing, validating and saving recipes."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import OutputExistsError, Recipe, SlabcutError, from_array
from slabcut.engine.operators.registry import OPERATORS
from support.helpers import assert_bitwise_equal, create_sample

VERSION_1 = """{
  "slabcut_recipe": 1,
  "steps": [
    {"op": "with_layout", "layout": "FCHW"},
    {"op": "select", "selection": "F=50%:"},
    {"op": "slice", "axis_names": "HW", "rel_start": 0.25, "shape": [2, 3]},
    {"op": "squeeze", "axis_names": "C"},
    {"op": "transpose", "layout": "FWH"},
    {"op": "astype", "dtype": "float32"},
    {"op": "expect", "shape": [null, 3, 2]}
  ]
}"""


def test_view_records_its_operators_as_a_recipe():
    view = (
        from_array(create_sample((4, 1, 8, 8)), "FCHW")
        .select(F="50%:")
        .slice(axis_names="HW", rel_start=0.25, shape=(2, 3))
    )
    view = view.squeeze(axis_names="C").transpose("FWH").astype(np.float32).expect((None, 3, 2))
    assert view.recipe.to_json() == VERSION_1


@pytest.mark.parametrize("extent", [8, 20])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_one_recipe_fits_different_sizes(tmp_path, extent, encoding):
    (tmp_path / "r.json").write_text(VERSION_1, encoding, newline="\r\n")
    values, start = create_sample((extent, 1, extent, extent)), extent // 4
    expected = values[extent // 2 :, 0, start : start + 2, start : start + 3].transpose(0, 2, 1).astype("f4")
    assert_bitwise_equal(from_array(values).apply(tmp_path / "r.json").read(), expected)


def test_key_case_and_byte_order_mark_are_ignored():
    text = VERSION_1.replace('"op": "slice"', '"Op": " Slice"').replace("rel_start", "REL_START")
    assert Recipe.from_json("\ufeff" + text) == Recipe.from_json(VERSION_1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1.replace(": 1,", ": 3,"), "version 3"),
        (VERSION_1.replace("rel_start", "rel_begin"), r"step 3 \(slice\) has the unknown key 'rel_begin'"),
        (VERSION_1.replace('"steps"', '"colour": 1, "steps"'), "unknown key 'colour'"),
        (VERSION_1.replace('"squeeze"', '"export"'), "unknown \"op\" 'export'"),
        (VERSION_1.replace('"shape": [2', '"shape": 1, "shape": [2'), "'shape' is given twice"),
        (VERSION_1[:-8], "not valid JSON.*line"),
        (VERSION_1.replace("2]}\n", "2]},\r\n"), "remove the comma before the closing bracket at line 1[01]"),
        (VERSION_1.replace('"FCHW"', "“FCHW”"), "line 4, column 37 has the quote “"),
        (VERSION_1.replace('"FCHW"', "'FCHW'"), "line 4, column 37 has the quote '"),
        (VERSION_1.replace("0.25", "\N{EN DASH}0.25"), "line 6.*en dash"),
        (VERSION_1.replace('"C"},', '"C"}, // one channel'), "line 7.*comment"),
        (VERSION_1.replace("null", "None"), "line 10.*near 'None"),
        (VERSION_1.replace("FWH", "µ").encode("cp1252"), "Save it as UTF-8"),
        ("\r\n", "it is empty"),
        ('{"slabcut_recipe": 1, "steps": [' + ",".join(['{"op": "squeeze_all"}'] * 201) + "]}", "at most 200 steps"),
        ("[]", "not a slabcut recipe"),
        ("[" * 100_000, "nested too deeply"),
        (" " * 2**25, "limit"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_invalid_recipe_error_names_the_cause(text, cause):
    with pytest.raises(SlabcutError, match=cause):
        Recipe.from_json(text)


JSON_VALUES = st.sampled_from(
    [None, True, 0, 1, -1, 2, 2**70, 0.5, 1e300, "", "H", "HW", "pad", "u1", "nan", "1:", "scale", {}]
)


@pytest.mark.parametrize("op", OPERATORS)
@given(data=st.data())
def test_arbitrary_arguments_give_a_view_or_slabcut_error(op, data):
    keys = st.sampled_from(OPERATORS[op].argument_names or ["none"])
    step = {"op": op, **data.draw(st.dictionaries(keys, JSON_VALUES | st.lists(JSON_VALUES, max_size=2), max_size=4))}
    source = from_array(np.zeros(9, "u1")) if op == "inflate" else from_array(create_sample((1, 4)), "HW")
    try:
        view = source.apply(Recipe.from_json(json.dumps({"slabcut_recipe": 1, "steps": [step]})))
        assert view.read().shape == view.shape
    except SlabcutError:
        pass


def test_save_replaces_only_a_recipe_and_only_with_overwrite(tmp_path):
    recipe = Recipe.from_json(VERSION_1)
    Recipe().save(tmp_path / "r.json")
    with pytest.raises(OutputExistsError):
        recipe.save(tmp_path / "r.json")
    recipe.save(tmp_path / "r.json", overwrite=True)
    assert Recipe.load(tmp_path / "r.json") == recipe
    (tmp_path / "data.h5").write_bytes(b"other data")
    with pytest.raises(SlabcutError, match="not a recipe"):
        recipe.save(tmp_path / "data.h5", overwrite=True)
