"""The `pixel_mask` of a NeXus or Eiger detector, which marks gaps and defective pixels in its frames."""

import posixpath
import re
import threading
from functools import cache, partial

import numpy as np

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.node import Node, is_self_contained
from slabcut.engine.formats.hdf5.errors import translate_errors
from slabcut.engine.formats.hdf5.paths import find_dataset
from slabcut.engine.formats.hdf5.stream_validation import read_validated
from slabcut.engine.model.attributes import extract_strings
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import Mask
from slabcut.engine.types import Array, Selection, Shape, Slices, to_slice

_FRAMES_NAME_PATTERN = re.compile(r"data(_[0-9]{6})?")


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the mask if `dataset` holds the frames of a detector that has one with the shape of its last axes."""
    if dataset.rank < 2 or not _FRAMES_NAME_PATTERN.fullmatch(dataset.name):
        return EMPTY_METADATA
    group_path = posixpath.dirname(dataset.path)
    if posixpath.basename(group_path) == "data":
        group_path = posixpath.join(posixpath.dirname(group_path), "instrument/detector")
    if dataset.rank == 4 and (channel_mask := _create_channel_mask(dataset, group_path)):
        return ConventionMetadata(mask=channel_mask)
    for name in ("pixel_mask", "detectorSpecific/pixel_mask") * bool(group_path.strip("/")):
        field = dataset.group.open_member(path := f"{group_path}/{name}")
        if field is None or field.is_group or field.rank < 2 or field.dtype.kind not in "biu":
            continue
        # The parts of a stack have one mask, so theirs cannot vary by frame.
        is_aligned = field.shape == dataset.shape[-field.rank :] and (field.rank == 2 or dataset.name == "data")
        if is_aligned and is_self_contained(field.h5py_object):
            return ConventionMetadata(mask=_create_mask(dataset.group, path, field.shape, dataset.rank))
    return EMPTY_METADATA


def _create_channel_mask(dataset: Node, detector_path: str) -> Mask | None:
    """Return the mask of the FCHW frames `dataset` if each channel has one in its group `NAME_channel`, or None."""
    names = extract_strings(dataset.group.read_field("channel"))
    paths, image_shape = [f"{detector_path}/{name}_channel/pixel_mask" for name in names], dataset.shape[2:]
    fields = list(map(dataset.group.open_member, paths))
    are_usable = (field and field.shape == image_shape and is_self_contained(field.h5py_object) for field in fields)
    if not names or len(names) != dataset.shape[1] or not all(are_usable):
        return None
    masks = [_create_mask(dataset.group, path, image_shape, dataset.rank) for path in paths]

    def read_selection(selection: Selection, context: ExecutionContext) -> Array:
        """Return the masks of the channels in `selection`, stacked."""
        return np.stack([masks[channel].read(selection, context) for channel in selection[1]])

    return Mask((1, *dataset.shape[1:]), read_selection)


def _create_mask(group: Node, path: str, field_shape: Shape, rank: int) -> Mask:
    """Return the mask for data with `rank` axes from the field `path` of `group`. One image is read only once."""
    lock = threading.Lock()

    def read_field(slices: Slices) -> Array:
        """Return True where `slices` of the field are not zero."""
        with translate_errors("The detector's pixel_mask cannot be read"):
            return np.asarray(read_validated(find_dataset(group.h5py_object, path), "pixel_mask", slices) != 0)

    read_image = cache(partial(read_field, (slice(None), slice(None))))

    def read_selection(selection: Selection, _context: ExecutionContext) -> Array:
        """Return the mask at `selection` of the data."""
        slices = tuple(map(to_slice, selection[-len(field_shape) :]))
        with lock:
            return read_image()[slices] if len(field_shape) == 2 else read_field(slices)

    return Mask((1,) * (rank - len(field_shape)) + field_shape, read_selection)
