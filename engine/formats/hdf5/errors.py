"""Translates libhdf5's failures into slabcut's errors."""

import contextlib
from collections.abc import Iterator

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import escape_text

H5_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError)
"""The exception types to which h5py maps libhdf5's failures."""


class TooManyFilesError(SlabcutError):
    """The process has reached its limit of open files, so the requested file may well be valid."""


@contextlib.contextmanager
def translate_errors(error_prefix: str) -> Iterator[None]:
    """Convert `H5_ERRORS` to a SlabcutError that starts with `error_prefix`, such as "x cannot be read"."""
    try:
        yield
    except H5_ERRORS as error:
        raise SlabcutError(f"{error_prefix}: {escape_text(str(error))}.") from None
