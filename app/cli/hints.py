"""Names the command-line option that overrides an error."""

from slabcut.engine.errors import MissingDataError, OutsideDataError, SlabcutError

_FLAGS_BY_ERROR_TYPE = {MissingDataError: "--allow-missing", OutsideDataError: "--allow-outside"}


def format_flag_hint(error: SlabcutError | None) -> str:
    """Return a sentence to append to `error` that names the option that overrides it, or "" if there is none."""
    for error_type, flag in _FLAGS_BY_ERROR_TYPE.items():
        if isinstance(error, error_type):
            return f" The option is {flag}."
    return ""
