"""The coarser resolution levels of a stack, which are stacks in the same file."""

from collections.abc import Callable

from slabcut.engine.formats.hdf5.errors import translate_errors
from slabcut.engine.formats.hdf5.stacks.spec import StackSpec
from slabcut.engine.sources.base import ResolutionLevel, Source
from slabcut.engine.types import Shape


class StackLevels:
    """Lists and opens the levels of one stack on demand, and closes them with it."""

    def __init__(self, spec: StackSpec, shape: Shape, open_stack: Callable[[StackSpec], Source]) -> None:
        """Refer to the levels of the stack `spec` of `shape`. `open_stack` opens one without owning the file."""
        self._spec, self._shape, self._open_stack = spec, shape, open_stack
        self._levels: list[tuple[StackSpec, Shape]] | None = None
        self._sources: dict[str, Source] = {}

    def find_levels(self) -> tuple[ResolutionLevel, ...]:
        """Return the levels, finest first. Each covers the same region as the stack."""
        from slabcut.engine.formats.image_calibration import estimate_level_factors

        if self._levels is None:
            with translate_errors("The resolution levels cannot be listed"):
                self._levels = self._spec.find_levels()
        levels: list[ResolutionLevel] = []
        for spec, shape in self._levels:
            factors = estimate_level_factors([self._shape, *(level.shape for level in levels), shape])
            levels.append(ResolutionLevel(spec.path, shape, factors, tuple((factor - 1) / 2 for factor in factors)))
        return tuple(levels)

    def open_level(self, path: str) -> Source | None:
        """Return the source of the level `path`, or None unless `find_levels` has listed it."""
        for spec, _ in self._levels or ():
            if spec.path == path and path not in self._sources:
                self._sources[path] = self._open_stack(spec)
        return self._sources.get(path)

    def close(self) -> None:
        """Close the levels that were opened."""
        for source in self._sources.values():
            source.close()
