"""Reads the details of a tree node and opens its data. Call these functions on a worker thread."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from slabcut.app.gui.controllers.browser.handles import FileHandleCache
from slabcut.app.gui.controllers.cut.recipe_import import import_recipe
from slabcut.app.gui.models.document import CutState, Dataset, NodeLocation
from slabcut.app.gui.models.series import Series
from slabcut.engine import Recipe, SlabcutError, View, open_dataset
from slabcut.engine.api import is_being_written
from slabcut.engine.formats.file_kind import detect_file_kind
from slabcut.engine.formats.summaries import add_stack_details, create_summary
from slabcut.engine.formatting import format_count
from slabcut.engine.model.nodes import NodeDetails, NodeInfo
from slabcut.engine.operators.image_decoding import detect_stored_format
from slabcut.engine.operators.recipe import Step


class LoadedNode(NamedTuple):
    """The details of a node and, if it could be opened, its dataset and initial cut."""

    details: NodeDetails
    dataset: Dataset | None = None
    state: CutState | None = None
    error_message: str = ""
    """The reason why `dataset` is None or, if there is a dataset, why its recipe was discarded."""


def read_details(handles: FileHandleCache, location: NodeLocation, dataset: Dataset | None = None) -> NodeDetails:
    """Return the inspector's details for `location`. Those of a stack or a series come from its open `dataset`."""
    handle = handles.get(location.file)
    if handle.is_pattern_or_list(location.path):
        details = NodeDetails(NodeInfo(location.path, "dataset", is_stack=True))
    else:
        details = handle.read_details(handle.read_entry(location.path))
    if dataset is None:
        return details
    source = dataset.view.expression.source
    if series := dataset.joined_series:
        summary = create_summary(source.metadata, ("the first file",), "")
        return replace(
            details,
            node=replace(details.node, shape=source.metadata.shape, dtype=source.metadata.dtype),
            dataset_summary=replace(details.dataset_summary, axes=summary.axes),
            stored_bytes=None,
            storage=f"series of {format_count(len(series.files), 'file')}",
        )
    return add_stack_details(details, source) if details.node.is_stack else details


def load_node(
    handles: FileHandleCache,
    location: NodeLocation,
    recipe: Recipe | None,
    options: Mapping[str, Any],
    series: Series | None = None,
) -> LoadedNode:
    """Read the details of `location`. Open a dataset or stack with `options`, and import `recipe` as its cut.

    A `recipe` of None selects the default recipe. An error in opening or importing is returned in `error_message`.
    A dataset that has the axis of `series` is joined from all of its files.
    """
    details = read_details(handles, location)
    if details.node.kind != "dataset" and not details.node.is_stack:
        return LoadedNode(details, error_message=details.node.note)
    try:
        if series and location.path in series.joined_axes:
            view = series.create_request(location.path, options).open_dataset("auto")
        else:
            view = open_dataset(*location, **options)
    except SlabcutError as error:
        return LoadedNode(details, error_message=str(error))
    file_kind = detect_file_kind(handles.get(location.file), location.path)
    dataset = Dataset(*location, view, options, is_being_written(view), file_kind, series)
    details = read_details(handles, location, dataset) if details.node.is_stack or series else details
    try:
        state = CutState(*import_recipe(view, _get_default_recipe(view) if recipe is None else recipe))
    except SlabcutError as error:
        prefix = "The stored bytes are displayed." if recipe is None else "The recipe no longer fits, so it was reset."
        return LoadedNode(details, dataset, error_message=f"{prefix} {error}")
    return LoadedNode(details, dataset, state)


def _get_default_recipe(view: View) -> Recipe:
    """Return a recipe that inflates `view` if it holds JPEG or PNG files, and an empty recipe otherwise."""
    algorithm = detect_stored_format(view.expression)
    return Recipe((Step.from_arguments("inflate", algorithm=algorithm),) if algorithm else ())
