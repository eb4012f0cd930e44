"""Recipes: chains of operators as versioned JSON. Loading a recipe evaluates no code."""

import json
import math
import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.text_input import normalize_text
from slabcut.engine.operators.regions import REGIONS, read_regions
from slabcut.engine.operators.registry import OPERATORS
from slabcut.engine.operators.series import validate_concat_axis
from slabcut.engine.storage.atomic import write_atomically
from slabcut.engine.types import MAX_RECIPE_BYTES, MAX_RECIPE_STEPS

VERSION = 2
"""The newest version, which only a recipe with regions has."""
CONCAT, WHOLE_FILE = "concat", "whole_file"
_VERSION_KEY = "slabcut_recipe"


class Step(NamedTuple):
    """One operator of a recipe: its name `op`, and its `arguments` as JSON values."""

    op: str
    arguments: Mapping[str, Any]

    @classmethod
    def from_arguments(cls, op: str, /, **arguments: object) -> "Step":
        """Return the step `op` with `arguments` converted to JSON values. Arguments that are None are omitted."""
        return cls(op, {key: _to_json_value(value, key) for key, value in arguments.items() if value is not None})


def _to_json_value(value: Any, key: str, depth: int = 0) -> Any:
    """Convert `value`, the argument `key`, to a JSON scalar or a flat list. `depth` is 1 inside a list.

    A dtype or a non-finite float becomes a string. Raise UsageError for a nested list or an unsupported type.
    """
    if isinstance(value, np.dtype):
        return value.name if value.isnative else value.str
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.floating | float):
        return float(value) if math.isfinite(value) else str(float(value))  # JSON has no NaN
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, list | tuple | range) and not depth:
        return [_to_json_value(item, key, 1) for item in value]
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind in "biuf" and array.ndim + depth <= 1:
        return _to_json_value(array.astype(float).tolist(), key) if array.dtype.kind == "f" else array.tolist()
    raise UsageError(f"`{key}` must be a value or a flat list of values; got {repr(value)[:80]}.")


@dataclass(frozen=True)
class Recipe:
    """An immutable chain of operators that names no source. `a + b` runs the steps of `a`, then those of `b`.

    Parameters
    ----------
    steps : tuple of Step, optional
        The operators, in the order in which they apply.
    """

    steps: tuple[Step, ...] = ()

    @property
    def is_whole_file(self) -> bool:
        """True if the recipe has a `whole_file` step, and so is for `open_file`."""
        return any(step.op == WHOLE_FILE for step in self.steps)

    @property
    def concat_axis(self) -> str | int | None:
        """The axis of the first `concat` step, along which the sources are joined, or None if there is no such step."""
        return next(
            (validate_concat_axis(step.arguments.get("axis")) for step in self.steps if step.op == CONCAT), None
        )

    def with_concat_axis(self, axis: str | int | None) -> "Recipe":
        """Replace the `concat` steps.

        Parameters
        ----------
        axis : str, int or None
            The axis along which the sources are joined, or None to cut each source by itself.

        Returns
        -------
        Recipe
        """
        first_steps = () if axis is None else (Step.from_arguments(CONCAT, axis=validate_concat_axis(axis)),)
        return Recipe((*first_steps, *(step for step in self.steps if step.op != CONCAT)))

    @property
    def regions(self) -> dict[str, str]:
        """The selection of each named region, by name. An invalid or second `regions` step raises `UsageError`."""
        steps = [step for step in self.steps if step.op == REGIONS]
        if len(steps) > 1:
            raise UsageError("A recipe can have only one set of regions.")
        return read_regions(steps[0].arguments) if steps else {}

    def split_regions(self) -> dict[str, "Recipe"]:
        """Separate the named regions.

        Returns
        -------
        dict of str to Recipe
            For each region, this recipe with that region's `select` in place of the `regions` step.
        """
        return {
            name: Recipe(
                tuple(Step("select", {"selection": text}) if step.op == REGIONS else step for step in self.steps)
            )
            for name, text in self.regions.items()
        }

    def __add__(self, other: "Recipe") -> "Recipe":
        """Return a recipe with the steps of this one, followed by those of `other`."""
        return Recipe(self.steps + other.steps)

    def to_json(self, *, one_line: bool = False) -> str:
        """Serialize the recipe.

        Parameters
        ----------
        one_line : bool, default False
            Write one line instead of one line for each step.

        Returns
        -------
        str
            ASCII JSON.
        """
        steps = [json.dumps({"op": op, **arguments}) for op, arguments in self.steps]
        version = VERSION if any(step.op == REGIONS for step in self.steps) else 1
        if one_line or not steps:
            return f'{{"{_VERSION_KEY}": {version}, "steps": [{", ".join(steps)}]}}'
        lines = ",\n    ".join(steps)
        return f'{{\n  "{_VERSION_KEY}": {version},\n  "steps": [\n    {lines}\n  ]\n}}'

    @classmethod
    def from_json(cls, text: str | bytes, name: str = "The recipe") -> "Recipe":
        """Parse a recipe.

        Parameters
        ----------
        text : str or bytes
            The JSON. Bytes are UTF-8, UTF-16 or UTF-32.
        name : str, optional
            The name of the recipe in error messages.

        Returns
        -------
        Recipe

        Raises
        ------
        SlabcutError
            If `text` is too large or not valid JSON, or has an unknown version, operator or key.
        """
        if len(text) > MAX_RECIPE_BYTES:
            raise SlabcutError(f"{name} is larger than {MAX_RECIPE_BYTES // 2**20} MiB, the limit for a recipe.")
        try:
            text = text.removeprefix("\ufeff") if isinstance(text, str) else text
            recipe = cls(_parse_steps(json.loads(text, object_pairs_hook=_to_unique_key_dict)))
            _ = recipe.regions, recipe.concat_axis  # raise for an invalid name or axis
            return recipe
        except json.JSONDecodeError as error:
            raise SlabcutError(f"{name} is not valid JSON: {_describe_json_error(error)}.") from None
        except UnicodeDecodeError as error:
            raise SlabcutError(f"{name} is not UTF-8 text: see byte {error.start:,}. Save it as UTF-8.") from None
        except RecursionError:
            raise SlabcutError(f"{name} cannot be used: it is nested too deeply.") from None
        except (ValueError, UsageError) as error:
            raise SlabcutError(f"{name} cannot be used: {str(error).rstrip('.')}.") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        """Read a recipe from a file.

        Parameters
        ----------
        path : str or path-like
            The JSON file.

        Returns
        -------
        Recipe

        Raises
        ------
        SlabcutError
            If the file cannot be read or is not a valid recipe.
        """
        name = escape_text(os.fspath(path))
        try:
            with open(path, "rb") as file:
                return cls.from_json(file.read(MAX_RECIPE_BYTES + 1), name)
        except OSError as error:
            raise SlabcutError(f"{name} cannot be read: {error.strerror}.") from None

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the recipe to a file atomically. A file that has an equal recipe is left unchanged.

        Parameters
        ----------
        path : str or path-like
            The JSON file.
        overwrite : bool, default False
            Replace a different recipe at `path`.

        Raises
        ------
        OutputExistsError
            If `path` has a different recipe and `overwrite` is False.
        SlabcutError
            If `path` has other content than a recipe, or cannot be written.
        """
        if os.path.isfile(path) and os.path.getsize(path):
            try:
                if Recipe.load(path) == self:
                    return
            except SlabcutError:
                name = escape_text(os.fspath(path))
                raise SlabcutError(
                    f"{name} exists and is not a recipe that slabcut reads. Choose another name."
                ) from None
        with write_atomically(path, overwrite=overwrite) as temporary_path:
            temporary_path.write_text(self.to_json() + "\n", "ascii")


def to_recipe(recipe: Recipe | str | os.PathLike[str]) -> Recipe:
    """Return `recipe`, or load it if it is a path. Raise `UsageError` if it has any other type."""
    if not isinstance(recipe, Recipe | str | os.PathLike):
        raise UsageError(f"`recipe` must be a Recipe or the path of one; got {type(recipe).__name__}.")
    return recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)


def _describe_json_error(error: json.JSONDecodeError) -> str:
    """Describe `error` with its line and column, recognizing the common mistakes of manual editing."""
    text, location = error.doc, f"line {error.lineno}, column {error.colno}"
    if not text.strip():
        return "it is empty"
    character, excerpt_lines = text[error.pos : error.pos + 1], text[error.pos : error.pos + 30].splitlines()
    if re.match(r"\s*,\s*[]}]", text[max(0, len(text[: error.pos + 1].rstrip("]}").rstrip()) - 1) :][:1000]):
        return f"remove the comma before the closing bracket at {location}"
    if not character:
        return f"it ends at {location}, before its last closing bracket"
    if normalize_text(character) in ("'", '"') and character != '"':
        return f'{location} has the quote {character}, and JSON takes only the straight "'
    if character in "#/":
        return f"{location} starts a comment, and JSON has none"
    if not character.isascii():
        return (
            f"{location} has a {unicodedata.name(character, 'character').lower()} (U+{ord(character):04X}); "
            "type it again"
        )
    return f"{error.msg.removesuffix(' at').lower()} at {location}, near {excerpt_lines[0]!r}"


def _to_unique_key_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the JSON object `pairs` as a dict with stripped, lowercase keys. Raise ValueError for a duplicate."""
    result: dict[str, Any] = {}
    for raw_key, value in pairs:
        if (key := raw_key.strip().lower()) in result:
            raise ValueError(f"the key {key[:80]!r} is given twice")
        result[key] = value
    return result


def _parse_steps(document: Any) -> tuple[Step, ...]:
    """Return the steps of the parsed JSON `document`. Raise ValueError for an unknown version, operator or key."""
    version = document.get(_VERSION_KEY) if isinstance(document, dict) else None
    if version is None:
        raise ValueError(f'it is not a slabcut recipe, which starts with "{_VERSION_KEY}": 1')
    if type(version) is not int or version < 1:
        raise ValueError(f'"{_VERSION_KEY}" must be an integer such as 1; got {repr(version)[:80]}')
    if version > VERSION:
        raise ValueError(f"it has version {version}, and this slabcut reads up to {VERSION}. Upgrade slabcut")
    _validate_keys(document, (_VERSION_KEY, "steps"), "it")
    entries = document.get("steps")
    if not isinstance(entries, list) or len(entries) > MAX_RECIPE_STEPS:
        raise ValueError(f'"steps" must be a list of at most {MAX_RECIPE_STEPS} steps')
    steps = []
    for step_number, entry in enumerate(entries, 1):
        op = entry.pop("op", None) if isinstance(entry, dict) else None
        op = op.strip().lower() if isinstance(op, str) else op
        if not isinstance(op, str) or op not in OPERATORS:
            raise ValueError(
                f'step {step_number} has the unknown "op" {repr(op)[:80]}. Known are: {", ".join(OPERATORS)}'
            )
        _validate_keys(entry, OPERATORS[op].argument_names, f"step {step_number} ({op})")
        steps.append(Step.from_arguments(op, **entry))
    return tuple(steps)


def _validate_keys(entry: Mapping[str, Any], allowed_keys: tuple[str, ...], entry_description: str) -> None:
    """Raise ValueError, naming `entry_description`, if `entry` has a key that is not in `allowed_keys`."""
    for key in entry:
        if key not in allowed_keys:
            raise ValueError(
                f"{entry_description} has the unknown key {key[:80]!r}. Known are: {', '.join(allowed_keys) or 'none'}"
            )
