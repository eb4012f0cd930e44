"""Creates the command-line options of operators, and parses and validates their text, without NumPy or h5py."""

import re
from collections.abc import Callable
from typing import Any

from slabcut.engine.errors import UsageError
from slabcut.engine.indexing.text_input import (
    parse_layout,
    parse_numbers,
    strip_delimiters,
)
from slabcut.engine.operators.reduction_text import format_axis_values, parse_axis_values
from slabcut.engine.operators.spec import VALUE_SEPARATOR, Arguments, Option


def create_option(name: str, metavar: str, parse: Callable[[str], Any], help: str, argument: str = "") -> Option:
    """Return an option that sets one `argument` to `parse(text)`. The default `argument` is `name` in snake case."""
    argument = argument or name.replace("-", "_")
    return Option(name, metavar, help, (argument,), lambda text: {argument: parse(text)})


def create_repeatable_option(name: str, metavar: str, help: str, argument: str) -> Option:
    """Return an option that can be repeated, and sets `argument` to the list of its values."""
    return Option(
        name,
        metavar,
        help,
        (argument,),
        lambda text: {argument: text.split(VALUE_SEPARATOR)},
        lambda arguments: VALUE_SEPARATOR.join(map(str, arguments[argument])),
        is_repeatable=True,
    )


def _is_integer_list(text: str) -> bool:
    """Return True if `text` is not empty and has only digits, signs, commas, spaces and brackets, quotes aside."""
    return bool(re.fullmatch(r"[-+0-9,\s\[\]()]+", strip_delimiters(text)))


def parse_index(text: str) -> Any:
    """Return the numbers in `text` if it is a list of integers, or else `text` itself, as the path of a dataset."""
    return parse_numbers(text) if _is_integer_list(text) else text


def parse_axes(text: str) -> Any:
    """Parse a list of axis numbers, or else a string of axis letters."""
    return parse_numbers(text) if _is_integer_list(text) else parse_layout(text)


def parse_axes_arguments(text: str) -> Arguments:
    """Return `{"axes": numbers}` if `text` is a list of integers, or else `{"axis_names": letters}`."""
    return {"axes" if _is_integer_list(text) else "axis_names": parse_axes(text)}


def parse_scalar(text: str) -> Any:
    """Parse one number. Several are returned as a list, for the operator to reject."""
    numbers = parse_numbers(text)
    return numbers[0] if len(numbers) == 1 else numbers


def parse_axis(text: str) -> Any:
    """Parse one axis: its number, or else its letter or name."""
    return parse_scalar(text) if _is_integer_list(text) else strip_delimiters(text)


def parse_layouts(text: str) -> list[str]:
    """Split `text` at commas into uppercase layouts, such as ["HWF", "ZYX"]."""
    return [parse_layout(layout) for layout in text.split(",")]


def require_selection(text: str) -> str:
    """Return `text`. Raise UsageError if it is blank, since an unset shell variable would select everything."""
    if not strip_delimiters(text).strip():
        raise UsageError('needs a selection, such as "F=10:20"; "..." selects everything.')
    return text


def parse_bool(text: str) -> bool:
    """Parse "true" or "false", ignoring case and surrounding spaces. Raise UsageError for any other `text`."""
    if (token := text.strip().lower()) not in ("true", "false"):
        raise UsageError(f"{text!r} is not true or false.")
    return token == "true"


def require_condition(option_name: str, arguments: Arguments) -> None:
    """Raise UsageError if the filter `arguments`, the first of which is from `option_name`, lack a valid condition."""
    from slabcut.engine.indexing.conditions import parse_conditions

    if "condition" not in arguments:
        raise UsageError(f"--{option_name} needs --filter.")
    parse_conditions(arguments["condition"])


def require_slice_axes(option_name: str, arguments: Arguments) -> None:
    """Raise UsageError if the slice `arguments` name no axes, which suggests that `--select` was meant."""
    if not {"axes", "axis_names"} & arguments.keys():
        raise UsageError(
            f"--{option_name} belongs to a slice, not to --select. Say which axes with --axis-names or --axes."
        )


def create_axis_values_option(name: str, metavar: str, help: str, argument: str) -> Option:
    """Return an option such as "H=2,W=2", which sets "axes" and the list `argument`."""
    return Option(
        name,
        metavar,
        help,
        ("axes", argument),
        lambda text: dict(zip(("axes", argument), parse_axis_values(text, metavar), strict=True)),
        lambda arguments: format_axis_values(arguments.get("axes"), arguments.get(argument)),
    )


def require_axes(option_name: str, arguments: Arguments) -> None:
    """Raise UsageError if `arguments` have only the method that `option_name`, such as "bin-method", gives."""
    if "axes" not in arguments:
        raise UsageError(f"--{option_name} needs --{option_name.removesuffix('-method')}.")
