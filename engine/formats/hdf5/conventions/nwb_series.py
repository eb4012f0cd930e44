"""Neurodata Without Borders: the time axis of a series, and the spatial axes of an image series."""

from functools import partial

import h5py

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata, create_uniform_axis
from slabcut.engine.formats.hdf5.conventions.coordinates import can_hold_coordinates, load_coordinates_in_unit
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.files import get_file_path
from slabcut.engine.formats.hdf5.paths import find_dataset
from slabcut.engine.model.attributes import extract_numbers
from slabcut.engine.model.metadata import Axis, Spacing

# The schema orders the axes after time as x, y, and then z or the colors.
_IMAGE_LETTERS = {
    **dict.fromkeys(("ImageSeries", "ImageMaskSeries", "OnePhotonSeries", "TwoPhotonSeries"), "XYZ"),
    "OpticalSeries": "XYC",
}


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the axes of `dataset` if it is the data of a time series."""
    series = dataset.group
    if dataset.name != "data" or not dataset.rank or not _is_series(series):
        return EMPTY_METADATA
    letters = _IMAGE_LETTERS.get(series.get_string("neurodata_type"), "") if dataset.rank in (3, 4) else ""
    inner_axes = _read_image_axes(series, letters) if letters else [Axis()] * dataset.rank
    timestamps = series.open_member("timestamps")
    return ConventionMetadata(
        (_read_time_axis(series, timestamps, dataset.shape[0]), *inner_axes[: dataset.rank - 1]),
        files=frozenset([get_file_path(timestamps.h5py_object)] if timestamps else []),
    )


def find_main_paths(group: Node) -> list[str]:
    """Return the data of the series `group`, or that of each acquired series if `group` is an NWB file's root."""
    acquisition = group.open_member("acquisition") if group.get_string("neurodata_type") == "NWBFile" else None
    candidates = acquisition.open_members(h5py.h5g.GROUP) if acquisition else [group]
    return [series.get_member_path("data") for series in candidates if _is_series(series)]


def _is_series(group: Node) -> bool:
    """Return True if `group` is an NWB object with data and times."""
    has_data = "neurodata_type" in group and group.has_link("data")
    return has_data and (group.has_link("timestamps") or group.has_link("starting_time"))


def _read_time_axis(series: Node, timestamps: Node | None, extent: int) -> Axis:
    """Return the time axis of length `extent`, from `timestamps` or else the starting time and rate of `series`."""
    if timestamps and can_hold_coordinates(timestamps.h5py_object) and timestamps.shape == (extent,):
        open_timestamps = partial(find_dataset, series.h5py_object, "timestamps")
        return Axis("time", "T", partial(load_coordinates_in_unit, open_timestamps, "timestamps", extent, "s"))
    field, start = series.open_member("starting_time"), series.read_scalar_field("starting_time")
    rates = field.get_numbers("rate") if field else []
    if start is None or not (rates and rates[0] > 0):
        return Axis("time", "T")
    return create_uniform_axis("time", "T", Spacing(1 / float(rates[0]), "s"), start)


def _read_image_axes(series: Node, letters: str) -> list[Axis]:
    """Return an axis for each of `letters`, with the grid spacing of the imaging plane of `series` if it has one."""
    field = series.open_member("imaging_plane/grid_spacing")
    unit = (field.get_string("unit") if field else "") or "meters"
    # Converted through text, so that a float32 0.15 stays 0.15.
    sizes = [float(str(size)) for size in extract_numbers(series.read_field("imaging_plane/grid_spacing"))]
    sizes += [0.0] * len(letters)
    return [create_uniform_axis("", letter, Spacing(size, unit)) for letter, size in zip(letters, sizes, strict=False)]
