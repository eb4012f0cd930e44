"""`View`, the operator functions, the command line and the manual agree with each `OperatorSpec`."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

from slabcut import Recipe, View, from_array
from slabcut.app.cli.parser import parse_arguments
from slabcut.app.cli.recipe_format import format_python_code, format_shell_command, parse_recipe_options
from slabcut.engine.indexing.text_input import parse_numbers
from slabcut.engine.operators import axes
from slabcut.engine.operators.recipe import Step
from slabcut.engine.operators.registry import OPERATORS
from slabcut.engine.operators.spec import OperatorSpec, Option, _import_function

DOCS_DIRECTORY = Path(__file__).resolve().parents[3] / "docs"
CONVENIENCE_PARAMETERS = {
    "bin": {"values_by_axis"},
    "resize": {"values_by_axis"},
    "select": {"indexers"},
    "slice": {"dtype", "cast"},
}
"""The parameters of `View` methods that are converted to other arguments or steps."""


@pytest.fixture(params=OPERATORS)
def spec(request):
    return OPERATORS[request.param]


# `open_series` adds concat, `FileView` has whole_file, and the arguments of regions must be valid.
@pytest.mark.parametrize("name", [name for name in OPERATORS if name not in ("concat", "whole_file", "regions")])
def test_view_method_records_exactly_the_declared_arguments(name, monkeypatch):
    spec = OPERATORS[name]
    method = getattr(View, spec.name)
    parameters = set(inspect.signature(method).parameters) - {"self"} - CONVENIENCE_PARAMETERS.get(spec.name, set())
    assert parameters == set(spec.argument_names)

    monkeypatch.setattr(OperatorSpec, "apply", lambda _, expression, arguments: expression)
    monkeypatch.setattr(OperatorSpec, "validate", lambda *_: None)
    arguments = {name: "int8" if name == "dtype" else f"value of {name}" for name in spec.argument_names}
    assert method(from_array([1]), **arguments).recipe == Recipe((Step(spec.name, arguments),))


def test_function_takes_the_declared_arguments(spec):
    signature = inspect.signature(_import_function(spec.function))
    signature.bind("expression", **dict.fromkeys(spec.argument_names))
    signature.bind("expression")  # a missing argument must be a UsageError, not a TypeError
    _, *parameters = signature.parameters.values()
    named_parameters = {parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}
    assert named_parameters <= set(spec.argument_names)


def test_manual_lists_the_declared_arguments_and_options(spec):
    keys = re.search(rf"^\|[^|]*`{spec.name}`[^|]*\|(.*)", (DOCS_DIRECTORY / "recipes.md").read_text("utf-8"), re.M)[1]
    assert set(re.findall(r"`(\w+)`", keys)) - {"null"} == set(spec.argument_names)
    manual = (DOCS_DIRECTORY / "command-line.md").read_text("utf-8")
    assert [option.name for option in spec.options if f"`--{option.name}`" not in manual] == []


def test_one_declaration_adds_an_operator_to_recipes_options_and_generated_code(monkeypatch):
    def reverse(expression, axis=0):
        return expression.crop([*[slice(None)] * (axis % expression.ndim), slice(None, None, -1)])

    option = Option("reverse", "AXIS", "reverse 100% of it", ("axis",), lambda text: {"axis": parse_numbers(text)[0]})
    monkeypatch.setattr(axes, "reverse", reverse, raising=False)
    monkeypatch.setitem(OPERATORS, "reverse", OperatorSpec("reverse", "axes.reverse", "reverse", (option,)))

    recipe = parse_recipe_options(vars(parse_arguments(["export", "in.h5", "--reverse", "-1"])))
    assert recipe == Recipe.from_json('{"slabcut_recipe": 1, "steps": [{"op": "reverse", "axis": -1}]}')
    assert from_array(np.arange(4).reshape(2, 2)).apply(recipe).read().tolist() == [[1, 0], [3, 2]]
    assert " --reverse " in format_shell_command("in.h5", "/data", recipe, "out.h5")
    assert "cut = cut.reverse(-1)" in format_python_code("in.h5", "/data", recipe, "out.h5")
