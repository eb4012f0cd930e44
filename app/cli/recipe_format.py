"""Converts command-line options to a recipe, and a recipe to a shell command or Python code."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from slabcut.engine.errors import UsageError
from slabcut.engine.operators.recipe import Recipe, Step
from slabcut.engine.operators.registry import OPERATORS
from slabcut.engine.operators.spec import VALUE_SEPARATOR

_REDUCING_OPERATORS = ("bin", "resize", "reduce")


def parse_recipe_options(option_texts: Mapping[str, str | None]) -> Recipe:
    """Return the recipe for `option_texts`, which maps each operator option's name to its text, or None if absent.

    Raise `UsageError`, naming the option, if a text is invalid.
    """
    steps = []
    for spec in OPERATORS.values():
        present_options = [
            (option, text) for option in spec.options if (text := option_texts.get(option.name)) is not None
        ]
        arguments: dict[str, Any] = {}
        for option, text in present_options:
            try:
                arguments |= option.parse(text)
            except UsageError as error:
                raise UsageError(f"--{option.name}: {error}") from None
        if present_options:
            if spec.validate_options:
                spec.validate_options(present_options[0][0].name, arguments)
            steps.append(Step.from_arguments(spec.name, **arguments))
    # A reduction computes physical values, after which the stored ones no longer exist.
    stored_step = Step.from_arguments("with_values", values="stored")
    first_reduction = next((index for index, step in enumerate(steps) if step.op in _REDUCING_OPERATORS), None)
    if first_reduction is not None and str(option_texts.get("values")).strip().lower() == "stored":
        steps = [step for step in steps if step.op != stored_step.op]
        steps.insert(first_reduction, stored_step)
    return Recipe(tuple(steps))


def _format_recipe_options(recipe: Recipe) -> list[str]:
    """Return the command-line tokens for `recipe`: operator options if they parse back to it, or else `--recipe`."""
    option_texts, tokens = {}, []
    for op, arguments in recipe.steps:
        for option in OPERATORS[op].options:
            option_arguments = {name: arguments[name] for name in option.argument_names if name in arguments}
            if option_arguments or not option.argument_names:
                option_texts[option.name] = text = option.format(option_arguments)
                for value in text.split(VALUE_SEPARATOR):
                    tokens += [f"--{option.name}", value] if option.metavar else [f"--{option.name}"]
    with contextlib.suppress(UsageError):
        if parse_recipe_options(option_texts) == recipe and not any(
            value.startswith("--") for text in option_texts.values() for value in text.split(VALUE_SEPARATOR)
        ):
            return tokens
    return ["--recipe", recipe.to_json(one_line=True)]


def format_shell_command(
    file: str,
    dataset: str,
    recipe: Recipe,
    output: str,
    permissions: Iterable[str] = (),
    series_files: Sequence[str] = (),
) -> str:
    """Return the command that exports `recipe` of `file`::`dataset` to `output`, for a POSIX shell or PowerShell.

    `permissions` are the keywords of `open_dataset` to enable, such as "allow_missing". `series_files` replace `file`
    for a `recipe` that joins files.
    """
    tokens = [
        "slabcut",
        "export",
        *(f"{os.path.abspath(path)}::{dataset}" for path in series_files or [file]),
        *(f"--{keyword.replace('_', '-')}" for keyword in permissions),
        *_format_recipe_options(recipe),
        "-o",
        os.path.abspath(output),
    ]
    return " ".join(map(quote_for_powershell if sys.platform == "win32" else _quote_for_posix, tokens))


def quote_for_powershell(token: str) -> str:
    """Return `token` quoted so that PowerShell passes it on as one unchanged argument."""
    if re.fullmatch("-{0,2}[A-Za-z][A-Za-z-]*", token):
        return token
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", token) + "'"  # curly quotes also end a string


def _quote_for_posix(token: str) -> str:
    """Return `token` quoted for a POSIX shell. Bytes that are not UTF-8, which a clipboard loses, use `printf`."""
    parts = re.split("([\udc80-\udcff])", token)
    return "".join(
        f"\"$(printf '\\{ord(part) & 255:o}')\"" if index % 2 else shlex.quote(part) for index, part in enumerate(parts)
    )


def format_python_code(
    file: str,
    dataset: str,
    recipe: Recipe,
    output: str,
    permissions: Iterable[str] = (),
    series_files: Sequence[str] = (),
) -> str:
    """Return a Python script that opens `dataset` in `file`, applies `recipe` and exports to `output`.

    `permissions` are the keywords of `open_dataset` to enable, such as "allow_missing". `series_files` replace `file`
    for a `recipe` that joins files.
    """
    function_name = "open_file" if recipe.is_whole_file else "open_dataset"
    open_arguments = [repr(os.path.abspath(file)), repr(dataset), *(f"{keyword}=True" for keyword in permissions)]
    if (axis := recipe.concat_axis) is not None:
        recipe = recipe.with_concat_axis(None)  # opening the series adds the step
        function_name = "open_file_series" if recipe.is_whole_file else "open_series"
        open_arguments[:1] = repr(list(map(os.path.abspath, series_files or [file]))), repr(axis)
        if Step.from_arguments("with_values", values="physical") in recipe.steps:
            open_arguments.append("values='physical'")
    open_call = f"{function_name}({', '.join(open_arguments)})"
    if recipe.is_whole_file:
        return (
            f"from slabcut import Recipe, {function_name}\n\n"
            f"recipe = Recipe.from_json({recipe.to_json(one_line=True)!r})\n"
            f"with {open_call} as file:\n"
            f"    file.apply(recipe).export({os.path.abspath(output)!r})\n"
        )
    lines = [
        f"from slabcut import {function_name}",
        "",
        f"with {open_call} as cut:",
    ]
    for op, arguments in recipe.steps:
        argument_texts = [f"{key}={value!r}" for key, value in arguments.items()]
        if len(OPERATORS[op].argument_names) == 1:  # a sole argument needs no keyword
            argument_texts = list(map(repr, arguments.values()))
        lines.append(f"    cut = cut.{op}({', '.join(argument_texts)})")
    return "\n".join([*lines, f"    cut.export({os.path.abspath(output)!r})", ""])
