"""The recipe step `whole_file` as one dataset sees it. The package `wholefile` implements it."""

from typing import Any

from slabcut.engine.errors import UsageError
from slabcut.engine.expression import ArrayExpression


def reject_single_dataset(expression: ArrayExpression, **_arguments: Any) -> ArrayExpression:
    """Raise `UsageError`, since the one array `expression` cannot follow a step for whole files."""
    raise UsageError(
        f"The recipe cuts whole files, so it does not apply to {expression.source.metadata.name} alone. Use it with "
        "`slabcut export` or `open_file`, or remove its step whole_file."
    )
