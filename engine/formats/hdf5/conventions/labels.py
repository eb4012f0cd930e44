"""HDF5's dimension labels."""

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.model.metadata import Axis, get_layout_letter


def read_letters(dataset: Node) -> ConventionMetadata:
    """Return the layout letters that the dimension labels of `dataset` imply."""
    axes = tuple(Axis(letter=get_layout_letter(label)) for label in dataset.get_strings("DIMENSION_LABELS"))
    return ConventionMetadata(axes) if axes else EMPTY_METADATA


def read_names(dataset: Node) -> ConventionMetadata:
    """Return the dimension labels of `dataset` as axis names, except those that are only a layout letter.

    This is separate from `read_letters` so that the axis names of other conventions take precedence.
    """
    names = [
        "" if label == get_layout_letter(label) else label.strip() for label in dataset.get_strings("DIMENSION_LABELS")
    ]
    return ConventionMetadata(tuple(map(Axis, names))) if any(names) else EMPTY_METADATA
