"""The voxel size that Fiji's HDF5 plugin writes."""

from slabcut.engine.formats.hdf5.conventions import ilastik, labels
from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata, to_voxel_size
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.model.image_axes import choose_image_axes
from slabcut.engine.model.metadata import Axis, Spacing

ELEMENT_SIZE_ATTRIBUTE = "element_size_um"


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the voxel size, or the pixel size of an image, in the `element_size_um` attribute of `dataset`."""
    # Converted through text, so that a float32 0.15 stays 0.15.
    sizes = [float(str(size)) for size in dataset.get_numbers(ELEMENT_SIZE_ATTRIBUTE)]
    if voxel_size := to_voxel_size(sizes):
        return ConventionMetadata(element_size=voxel_size)
    if len(sizes) != 2 or not to_voxel_size([1, *sizes]):
        return EMPTY_METADATA
    layout = labels.read_letters(dataset).get_layout() or ilastik.read_metadata(dataset).get_layout()
    plane_axes = sorted(choose_image_axes(dataset.shape, layout).plane_axes)
    spacings = {axis: Spacing(size, "um") for axis, size in zip(plane_axes, sizes, strict=True)}
    return ConventionMetadata(tuple(Axis(spacing=spacings.get(axis)) for axis in range(dataset.rank)))
