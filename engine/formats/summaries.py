"""Summarizes the metadata of a dataset in any format as display text."""

from dataclasses import replace

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import escape_text, format_dtype, format_value
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.layout import UNKNOWN_LETTER
from slabcut.engine.model.nodes import AxisDetails, DatasetSummary, NodeDetails
from slabcut.engine.sources.base import ArrayMetadata, DerivedSource, Source

_MAX_ATTRIBUTE_TEXT_LENGTH = 2000


def add_stack_details(details: NodeDetails, source: Source) -> NodeDetails:
    """Return the `details` of a group or pattern, extended with those of its stack `source`. Reads coordinates."""
    layout_conventions = (details.main_dataset.reason if details.main_dataset else "its parts",)
    # The unit comes from the first part, since the attributes of the stack would require opening every part.
    metadata = source.metadata
    first_source = source.parent_source if isinstance(source, DerivedSource) and source.has_parts else source
    units = first_source.metadata.read_attributes().get("units")
    return replace(
        details,
        node=replace(details.node, shape=metadata.shape, dtype=metadata.dtype),
        dataset_summary=create_summary(
            metadata, layout_conventions, "" if units is None else format_attribute_value(units)
        ),
        chunks=metadata.chunks,
        filters=tuple(map(str, metadata.filters)),
        storage="stack of datasets",
    )


def create_summary(metadata: ArrayMetadata, layout_conventions: tuple[str, ...], units: str) -> DatasetSummary:
    """Return the layout, axes and no-data value of `metadata`, with `units`, as escaped text. Reads coordinates.

    `layout_conventions` names the conventions that supplied the layout.
    """
    letters = metadata.layout.resize(len(metadata.shape))
    axes = tuple(map(_create_axis_details, letters, metadata.create_coordinate_indexes()))
    no_data_text = "" if metadata.no_data is None else format_value(metadata.no_data)
    return DatasetSummary(escape_text(metadata.layout), layout_conventions, axes, escape_text(units), no_data_text)


def _create_axis_details(letter: str, coordinate_index: CoordinateIndex) -> AxisDetails:
    """Return the display values of the axis with `letter` and `coordinate_index`. A read error becomes a note."""
    details = AxisDetails(escape_text(letter.strip(UNKNOWN_LETTER)), coordinate_index.name)
    try:
        spacing = coordinate_index.spacing
        coordinates = (
            coordinate_index.format_label(range(coordinate_index.extent), rounded=True)
            if coordinate_index.axis.coordinates
            else ""
        )
        return details._replace(
            unit=coordinate_index.unit, coordinates=coordinates, spacing=spacing.size if spacing else None
        )
    except SlabcutError:
        return details._replace(coordinates="unreadable coordinates")


def format_attribute_value(value: object) -> str:
    """Return the attribute `value` as display text, truncated to `_MAX_ATTRIBUTE_TEXT_LENGTH` characters."""
    if isinstance(value, h5py.Empty):
        return f"(empty {format_dtype(value.dtype)})"
    text = format_value(value.flat[0] if isinstance(value, np.ndarray) and value.size == 1 else value)
    return text[:_MAX_ATTRIBUTE_TEXT_LENGTH] + "..." * (len(text) > _MAX_ATTRIBUTE_TEXT_LENGTH)
