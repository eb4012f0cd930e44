"""The recipe step `concat` as an open source sees it. The module `series_api` joins the files."""

from typing import TYPE_CHECKING

from slabcut.engine.errors import UsageError

if TYPE_CHECKING:
    from slabcut.engine.expression import ArrayExpression


def validate_concat_axis(axis: object) -> str | int:
    """Return `axis`. Raise `UsageError` unless it is a name or a letter that is not blank, or a number from 0."""
    if (isinstance(axis, str) and axis.strip()) or (type(axis) is int and axis >= 0):
        return axis
    raise UsageError(f"The `axis` along which to join must be a name, letter or number; got {repr(axis)[:80]}.")


def record_concat(expression: "ArrayExpression", axis: object = None) -> "ArrayExpression":
    """Return `expression`: its files were joined along `axis` when they were opened, and one file needs no joining."""
    validate_concat_axis(axis)
    return expression
