"""See, cut and export chunked, compressed HDF5 sequences. This package exports the whole API of `slabcut.engine`.

The subpackages are the repository's top-level directories, which pyproject.toml maps into this package.
"""

from typing import TYPE_CHECKING

from slabcut import engine

__version__ = "0.3.0"

if TYPE_CHECKING:
    from slabcut.engine import *  # noqa: F403
else:
    __all__ = engine.__all__

    def __getattr__(name):
        """Return the export `name` of the engine, which imports its module on first use."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(engine, name)

    def __dir__():
        return sorted({*globals(), *__all__})
