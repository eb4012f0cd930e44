"""A series of files that the window displays as one, joined along an axis."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from slabcut.engine import Recipe, SlabcutError
from slabcut.engine.formatting import escape_text
from slabcut.engine.operators.recipe import Step
from slabcut.engine.types import Shape

if TYPE_CHECKING:
    from slabcut.engine.series_api import MemberCache, SeriesRequest

PHYSICAL_VALUES_STEP = Step.from_arguments("with_values", values="physical")


class Series(NamedTuple):
    """The `files`, joined in that order along the axis `axis_name`. The tree displays the first of them."""

    files: tuple[Path, ...]
    axis_name: str
    joined_axes: Mapping[str, int]
    """The number of the joined axis in each dataset that has it."""
    is_physical: bool = False
    """True if the values are converted, so that files which are packed differently can be joined."""
    shapes: Mapping[str, Shape] = MappingProxyType({})
    """The joined shapes, for the tree."""
    concat_axis: str | int = 0
    """The joined axis as a recipe stores it: its name in the files, or else its number."""
    member_cache: "MemberCache | None" = None
    """Shared by the requests, since the window joins the files again for each dialog and export."""

    def create_request(self, path: str, options: Mapping[str, bool]) -> "SeriesRequest":
        """Return the request for the dataset `path` with the opt-ins `options`. Raise if it lacks the joined axis."""
        from slabcut.engine.series_api import SeriesRequest

        if path not in self.joined_axes:
            raise SlabcutError(
                escape_text(
                    f"{path} lacks the joined axis, {self.axis_name}. Choose a dataset that has it in the tree."
                )
            )
        permissions = (options.get(name, False) for name in ("allow_missing", "allow_outside"))
        request = SeriesRequest(self.files, path, self.joined_axes[path], self.is_physical, None, *permissions)
        return replace(request, member_cache=self.member_cache)

    def complete_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` after the steps that open this series: `concat`, and physical values if it needs them."""
        if self.is_physical and not any(step.op == "with_values" for step in recipe.steps):
            recipe = Recipe((PHYSICAL_VALUES_STEP, *recipe.steps))
        return recipe.with_concat_axis(self.concat_axis)

    def strip_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` without the steps that `complete_recipe` adds, since the open series has applied them."""
        steps = recipe.with_concat_axis(None).steps
        return Recipe(tuple(step for step in steps if not (self.is_physical and step == PHYSICAL_VALUES_STEP)))
