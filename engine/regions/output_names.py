"""Expands the placeholder `{region}` in the name of an output."""

import re
from collections.abc import Collection
from pathlib import Path

from slabcut.engine.errors import UsageError
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formatting import escape_text

_PLACEHOLDER_PATTERN = re.compile(r"\{\s*region\s*\}", re.IGNORECASE)


def has_region_placeholder(output: object) -> bool:
    """Return True if the text of `output` has `{region}`."""
    return bool(_PLACEHOLDER_PATTERN.search(str(output)))


def validate_region_output(template: OutputSpec, names: Collection[str]) -> None:
    """Raise `UsageError` if `template` lacks `{region}` although there are several `names`, or has it without any."""
    if has_region_placeholder(template):
        if not names:
            raise UsageError(f"{escape_text(str(template))} has {{region}}, but the recipe has no regions.")
    elif len(names) > 1:
        name = template.path.name
        example = f"{name[: -len(template.suffix)]}_{{region}}{name[-len(template.suffix) :]}"
        raise UsageError(
            f"The recipe has {len(names)} regions, so the output's name needs {{region}}, as in {escape_text(example)}."
        )


def expand_region(template: OutputSpec, name: str) -> OutputSpec:
    """Return `template` with the validated region `name` in place of each `{region}`."""
    path = Path(_PLACEHOLDER_PATTERN.sub(lambda _: name, str(template.path)))
    dataset_path = template.dataset_path and _PLACEHOLDER_PATTERN.sub(lambda _: name, template.dataset_path)
    return OutputSpec(path, template.suffix, dataset_path)
