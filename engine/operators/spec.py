"""The types that declare an operator and its command-line options. This module imports neither NumPy nor h5py."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from slabcut.engine.indexing.text_input import (
    format_list,
)

if TYPE_CHECKING:
    from slabcut.engine.expression import ArrayExpression
    from slabcut.engine.operators.recipe import Step
    from slabcut.engine.runtime.context import ExecutionContext

Arguments: TypeAlias = Mapping[str, Any]
"""The arguments of an operator by name, as JSON values."""

VALUE_SEPARATOR = "\0"
"""Joins the values of a repeated option. No command-line argument can contain it."""


class Option(NamedTuple):
    """A command-line option that sets arguments of an operator."""

    name: str
    """Without the leading "--"."""
    metavar: str | None
    """None for an option that takes no value."""
    help: str
    argument_names: tuple[str, ...]
    parse: Callable[[str], Arguments]
    """Converts the option's text to arguments."""
    format: Callable[[Arguments], str] = lambda arguments: ",".join(map(format_list, arguments.values()))
    """The inverse of `parse`."""
    is_repeatable: bool = False
    """True if the option may be given several times. Its text then has the values, joined by `VALUE_SEPARATOR`."""


class OperatorSpec(NamedTuple):
    """The declaration of one operator."""

    name: str
    """The "op" of a recipe step, and the name of the `View` method, except for "whole_file"."""
    function: str
    """The implementation, as "module.function" in this package. It takes an `ArrayExpression` and the arguments as
    keywords, validates them, and returns a new `ArrayExpression`."""
    help_section: str
    """The heading of its options in `slabcut export --help`."""
    options: tuple[Option, ...]
    """Together, the options name every argument of the operator."""
    precedes_recipe: bool = False
    """True if the options describe the source, and therefore apply before `--recipe`."""
    validate_options: Callable[[str, Arguments], None] | None = None
    """Takes the name of the first option given and the parsed arguments. Raises UsageError if they are incomplete."""
    validate_function: str = ""
    """Only for an operator that reads values to find its shape: a function like `function` that reads none, and only
    raises for invalid arguments. A `View` calls it instead, and defers `resolve_function` until it needs the result."""
    resolve_function: str = ""
    """Takes the expression, an `ExecutionContext` and the arguments. Returns an equal step that reads no values."""

    @property
    def argument_names(self) -> tuple[str, ...]:
        """The keys that a recipe step may have besides "op"."""
        return tuple(name for option in self.options for name in option.argument_names)

    def apply(self, expression: "ArrayExpression", arguments: Arguments) -> "ArrayExpression":
        """Return the result of this operator on `expression`, with `arguments` as its keyword arguments."""
        result: ArrayExpression = _import_function(self.function)(expression, **arguments)
        return result

    def validate(self, expression: "ArrayExpression", arguments: Arguments) -> None:
        """Raise SlabcutError if `arguments` of this deferred operator do not fit `expression`."""
        _import_function(self.validate_function)(expression, **arguments)

    def resolve(self, expression: "ArrayExpression", context: "ExecutionContext", arguments: Arguments) -> "Step":
        """Read `expression` with `context`, and return the step that equals this deferred operator with `arguments`."""
        step: Step = _import_function(self.resolve_function)(expression, context, **arguments)
        return step


@functools.cache
def _import_function(qualified_name: str) -> Callable[..., Any]:
    """Import and return the function that `qualified_name` gives as "module.function"."""
    module_name, function_name = qualified_name.split(".")
    return getattr(importlib.import_module(f"{__package__}.{module_name}"), function_name)  # type: ignore[no-any-return]
