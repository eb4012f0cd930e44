"""The HDF5 image specification."""

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata, create_axes
from slabcut.engine.formats.hdf5.conventions.node import Node


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the axes HW, HWC or CHW if `dataset` has the class IMAGE."""
    if dataset.get_string("CLASS") != "IMAGE":
        return EMPTY_METADATA
    if dataset.get_string("IMAGE_SUBCLASS") != "IMAGE_TRUECOLOR":
        return ConventionMetadata(create_axes("HW"))
    is_planar = dataset.get_string("INTERLACE_MODE") == "INTERLACE_PLANE"
    return ConventionMetadata(create_axes("CHW" if is_planar else "HWC"))


def is_palette(dataset: Node) -> bool:
    """Return True if the `CLASS` attribute of `dataset` is "PALETTE", which marks an image's color table."""
    return dataset.get_string("CLASS") == "PALETTE"
