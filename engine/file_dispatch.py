"""Decides whether an export cuts a whole file or one dataset. It imports the code for whole files only if needed."""

import os
from typing import TYPE_CHECKING, Any

from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.operators.recipe import Recipe

if TYPE_CHECKING:
    from slabcut.engine.file_view import FileView


def open_if_whole_file(
    source: str | os.PathLike[str], dataset: str | None, recipe: Recipe, target: OutputSpec | None, **options: Any
) -> "FileView | None":
    """Return the file `source` after `recipe` if it is to be exported whole to `target`, or else None.

    That is so if `recipe` says so, or if neither `source` nor `dataset` names a dataset, and the file follows the
    convention of the format of `target`. `options` are keywords of `open_file`. The caller closes the view.
    """
    convention = target.format.convention if target and not dataset else ""
    if not (recipe.is_whole_file or convention):
        return None
    from slabcut.engine.file_api import open_file

    view = open_file(source, dataset, **options)
    if recipe.is_whole_file or (not view.tree.is_main_named and view.tree.follows_convention(convention)):
        return view.apply(recipe)
    view.close()
    return None
