"""The keyword arguments that `View.export`, `FileView.export` and `export_many` share.

The docstring of `View.export` describes them, and `ExportOptions.from_arguments` validates their values.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., object])


class FileExportKeywords(TypedDict, total=False):
    """The options of every export. The default of a Boolean option is False, and that of any other is None."""

    compression: str | None
    chunks: Sequence[int] | None
    pyramid: int | str | None
    pyramid_method: str | None
    shards: Sequence[int] | str | None
    ome_version: str | None
    overwrite: bool
    verify: bool
    memory: int | str | None


class DatasetExportKeywords(FileExportKeywords, total=False):
    """The options of an export of one dataset."""

    packed: str | None
    levels: Sequence[float] | None
    fps: float | None
    annotate: str | Sequence[str] | None
    header: bool


def expand_signature(keywords: type) -> Callable[[_Function], _Function]:
    """Return a decorator that replaces `**options` by the keys of the TypedDict `keywords` in a function's signature.

    Type checkers read `Unpack[keywords]`, but `help`, IPython and the command line use `inspect.signature`.
    """

    def set_signature(function: _Function) -> _Function:
        """Set the `__signature__` of `function`, whose last parameter is `**options`, and return it."""
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())[:-1]
        for name, annotation in keywords.__annotations__.items():
            default = False if annotation is bool else None
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            )
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return set_signature


def reject_unknown_keywords(function_name: str, options: Mapping[str, object], keywords: type) -> None:
    """Raise Python's `TypeError` for `function_name` if `options` has a key that the TypedDict `keywords` lacks."""
    if unknown_names := options.keys() - keywords.__annotations__.keys():
        raise TypeError(f"{function_name}() got an unexpected keyword argument {min(unknown_names)!r}")
