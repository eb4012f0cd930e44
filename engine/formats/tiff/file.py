"""A TIFF, ImageJ TIFF or OME-TIFF file as an `ArrayFile`. tifffile finds its series and their pages."""

import contextlib
import logging
import os
import re
import threading
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

from slabcut.engine.errors import MissingDataError, OutsideDataError, SlabcutError
from slabcut.engine.formats.array_file import FileArray
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.image_calibration import (
    ImageAxis,
    apply_image_axes,
    apply_recorded_axes,
    estimate_level_factors,
)
from slabcut.engine.formats.named_dimensions import apply_attributes, restore_json_attributes
from slabcut.engine.formats.single_file import SingleFile
from slabcut.engine.formats.tiff import calibration
from slabcut.engine.formats.tiff.array import TiffArray
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.cf import create_axis
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.model.nodes import NodeInfo
from slabcut.engine.sources.base import ResolutionLevel
from slabcut.engine.types import Shape

_LAYOUT_LETTERS = {"I": "F", "S": "C", **{letter: letter for letter in "TZCYX"}}
_OME_LETTERS = str.maketrans("FDHW", "TZYX")
_CONVENTIONS = {"ome": "OME-TIFF", "imagej": "ImageJ"}
# After these messages, tifffile continues with fewer pages than the file had.
_LOST_PAGES_PATTERN = re.compile("invalid page offset|corrupted (page|tag list|file)|circular reference")


class _Image(NamedTuple):
    """One resolution level of a series."""

    series: Any
    level_index: int
    base_path: str
    shape: Shape
    letters: str
    """tifffile's letter for each axis of `shape`."""
    ome_image: ElementTree.Element | None


class TiffFile(SingleFile):
    """A TIFF file. Its series are /image, or /image_0 and so on. Their coarser levels end in _level_1 and so on."""

    _tiff: Any = None

    def __init__(self, access_policy: AccessPolicy) -> None:
        """List the series. Raise `SlabcutError` if the file is damaged."""
        self._lock = threading.RLock()
        super().__init__(access_policy)
        self._open_error: SlabcutError | None = None
        """The reason why the series, which can be listed, must not be opened."""
        self._images: dict[str, _Image] = {}
        with self.translate_errors("TIFF"), _capture_log_messages() as messages:
            self._open_tiff()
            ome_images = self._read_ome_images()
            if not self._tiff.series:
                raise ValueError("it has no image")
            self._record = calibration.read_export_record(self._tiff, next(iter(ome_images), None))
            for series_index, series in enumerate(self._tiff.series):
                path = "/image" if len(self._tiff.series) == 1 else f"/image_{series_index}"
                self._add_series(series, path, _match_ome_image(ome_images, self._tiff.series, series_index))
        if any(map(_LOST_PAGES_PATTERN.search, messages)) and not access_policy.allow_missing:
            name = escape_text(self.file_path.name)
            self._open_error = MissingDataError(f"{name} is truncated or damaged, so some of its pages are missing.")

    def _open_tiff(self, **options: Any) -> None:
        """Open the file, or open it again, with tifffile's `options`."""
        if self._tiff is not None:
            self._tiff.close()
        self._tiff = tifffile.TiffFile(self.file_path, is_ndtiff=False, **options)  # an NDTiff index may name any file
        weakref.finalize(self, self._tiff.close)

    def _read_ome_images(self) -> list[ElementTree.Element]:
        """Return the Image elements of the OME-XML. If it names a file that must not be read, do not use it."""
        try:
            root = ElementTree.fromstring(self._tiff.ome_metadata or "")
        except ElementTree.ParseError:
            return []
        own_uuid = root.get("UUID", "")
        if (pointer := root.find("{*}BinaryOnly")) is not None:
            root = self._load_external_metadata(pointer.get("MetadataFile", ""), own_uuid)
        # tifffile matches only the end of a tag. The text of an element is never "".
        items = (item for item in root.iter() if item.tag.endswith("UUID") and item.text != own_uuid)
        for name in filter(None, {item.get("FileName") for item in items}):
            self._validate_member_file(name, "planes")
        if self._open_error:
            self._open_tiff(is_ome=False, is_mmstack=False)
            return []
        return root.findall("{*}Image")

    def _load_external_metadata(self, name: str, own_uuid: str) -> ElementTree.Element:
        """Reopen this file, which has `own_uuid`, with the OME-XML in the companion or OME-TIFF file `name`.

        Return the root element, which is empty if that file is missing or must not be read.
        """
        path = self._validate_member_file(name, "its metadata")
        if not (self._open_error or path.exists() or self.access_policy.allow_missing):
            description = escape_text(f"{self.file_path.name} has its metadata in {path}")
            self._open_error = MissingDataError(f"{description}, which is missing.")
        if self._open_error or not path.exists():
            return ElementTree.Element("OME")
        self.metadata_files.add(path)
        is_xml = path.suffix.lower() in (".ome", ".xml")
        root = ElementTree.fromstring(path.read_bytes() if is_xml else tifffile.tiffcomment(path) or "")
        root.set("UUID", own_uuid)  # tifffile takes the planes with the root's UUID from this file
        self._open_tiff(omexml=ElementTree.tostring(root, "unicode"))
        return root

    def _validate_member_file(self, name: str, content: str) -> Path:
        """Record and return the path of the file `name`, which has `content`. Set the open error if it is forbidden."""
        path = self.resolve_path(self._tiff.filehandle.dirname, name)
        self.identity.record_files([path])
        description = escape_text(f"{self.file_path.name} has {content} in {path}")
        if not (self.access_policy.allow_outside or self.access_policy.is_path_allowed(path.resolve())):
            self._open_error = OutsideDataError(f"{description}, outside its directory.")
        elif os.path.exists(path) and not os.path.isfile(path):
            self._open_error = SlabcutError(f"{description}, which is not a regular file.")
        return path

    def _add_series(self, series: Any, path: str, ome_image: ElementTree.Element | None) -> None:
        """Add each level of `series`, which `ome_image` describes, under `path`."""
        for level_index, level in enumerate(series.levels):
            shape, letters = _restore_unit_axes(tuple(level.shape), level.axes, self._record.get("axes", []))
            if level_index and level.axes == series.axes and (base := self._images[path]).letters != level.axes:
                # The record describes only the finest level, whose axes of length 1 all levels have.
                extents = dict(zip(level.axes, level.shape, strict=True))
                shape, letters = tuple(extents.get(letter, 1) for letter in base.letters), base.letters
            level_path = f"{path}_level_{level_index}" if level_index else path
            self._images[level_path] = _Image(level, level_index, path, shape, letters, ome_image)

    def find_entry(self, path: str) -> NodeInfo | None:
        if image := self._images.get(path):
            return NodeInfo(path, "dataset", image.shape, np.dtype(image.series.dtype.char))
        return NodeInfo(path, "group") if path == "/" else None

    def list_member_names(self, path: str) -> list[str]:
        return [image_path[1:] for image_path in self._images] if path == "/" else []

    def find_declared_main_paths(self, path: str) -> tuple[str, list[str]]:
        return "TIFF", [image_path for image_path, image in self._images.items() if not image.level_index]

    def read_attributes(self, path: str) -> Attributes:
        """Return the attributes that an export stored, or else the name, no-data value and scaling of `path`."""
        if not (image := self._images.get(path)):
            return {}
        series = image.series
        attributes = {"name": series.name} if series.name else {}
        with self._lock:
            if (no_data := calibration.read_no_data_value(series.keyframe)) is not None:
                attributes["_FillValue"] = no_data
            if series.dtype.kind == "u":
                attributes |= calibration.read_imagej_scaling(self._tiff.imagej_metadata or {})
        return restore_json_attributes(self._record.get("attributes", attributes), series.dtype)

    def create_array(self, path: str) -> TiffArray:
        if self._open_error:
            raise self._open_error
        try:
            with self._lock:
                return TiffArray(self, path, self._images[path].series, self._images[path].shape, self._lock)
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            reason = escape_text(str(error))
            raise SlabcutError(f"{self.format_name(path)} is damaged or unsupported: {reason}.") from None

    def describe_array(self, array: FileArray) -> None:
        image = self._images[array.path]
        base = self._images[image.base_path]
        with self._lock:
            axes = apply_recorded_axes(self._read_image_axes(base), base.shape, self._record.get("axes"))
        if len(image.shape) == len(base.shape):
            axes = list(map(ImageAxis.downsample, axes, self._estimate_factors(base, image)))
        else:
            axes = [ImageAxis(_LAYOUT_LETTERS.get(letter, "")) for letter in image.letters]
        apply_attributes(array)
        array.metadata = apply_image_axes(array.metadata, axes)
        array.convention = _CONVENTIONS.get(base.series.kind, "TIFF")
        array.find_levels = partial(self._find_coarser_levels, image)

    def _read_image_axes(self, image: _Image) -> list[ImageAxis]:
        """Return the axes of the finest level `image`, as the file's OME, ImageJ or TIFF metadata describes them."""
        page = image.series.keyframe
        if image.ome_image is not None:
            axes_by_letter = calibration.read_ome_axes(image.ome_image)
        elif self._tiff.imagej_metadata:
            axes_by_letter = calibration.read_imagej_axes(self._tiff.imagej_metadata, page)
        else:
            axes_by_letter = calibration.read_resolution_axes(page)
        if "C" in image.letters:
            axes_by_letter["S"] = ImageAxis(name="sample")
        return [axes_by_letter.get(letter, ImageAxis(_LAYOUT_LETTERS.get(letter, ""))) for letter in image.letters]

    def _find_coarser_levels(self, image: _Image) -> tuple[ResolutionLevel, ...]:
        """Return the levels of the series of `image` that are coarser than it, relative to it."""
        levels = []
        for path, level in self._images.items():
            is_coarser = level.base_path == image.base_path and level.level_index > image.level_index
            if is_coarser and len(level.shape) == len(image.shape):
                factors = self._estimate_factors(image, level)
                levels.append(ResolutionLevel(path, level.shape, factors, tuple((item - 1) / 2 for item in factors)))
        return tuple(levels)

    def _estimate_factors(self, image: _Image, coarser_image: _Image) -> tuple[float, ...]:
        """Return the downsampling factor of each axis from `image` to `coarser_image`, a level of the same series."""
        level_indices = range(image.level_index, coarser_image.level_index + 1)
        levels = (level for level in self._images.values() if level.base_path == image.base_path)
        shapes = (level.shape for level in levels if level.level_index in level_indices)
        return estimate_level_factors([shape for shape in shapes if len(shape) == len(image.shape)])

    def close(self) -> None:
        super().close()
        if self._tiff is not None:
            self._tiff.close()


def _match_ome_image(
    ome_images: list[ElementTree.Element], all_series: list[Any], series_index: int
) -> ElementTree.Element | None:
    """Return the element of `ome_images` that describes the series `series_index` of `all_series`, or None."""
    series = all_series[series_index]
    if series.kind != "ome":
        return None
    if len(ome_images) == len(all_series):
        return ome_images[series_index]
    matches = [image for image in ome_images if image.get("Name", "") == series.name]  # tifffile skips empty images
    return matches[0] if len(matches) == 1 else None


def _restore_unit_axes(shape: Shape, letters: str, entries: list[dict[str, Any]]) -> tuple[Shape, str]:
    """Return `shape` and its `letters` with the axes of length 1 that an export recorded in `entries`, if they fit."""
    if len(entries) > len(shape) and not any("size" in entry for entry in entries):
        entries = _infer_sizes(shape, letters, entries)
    sizes = tuple(entry.get("size") for entry in entries)
    long_axes = [(extent, letter) for extent, letter in zip(shape, letters, strict=True) if extent != 1]
    if not all(type(size) is int for size in sizes) or not entries:
        return shape, letters
    if [size for size in sizes if size != 1] != [extent for extent, _ in long_axes]:
        return shape, letters
    remaining_axes = iter(long_axes)
    restored_axes = [
        (1, (str(entry.get("letter")) or "Q")[0].translate(_OME_LETTERS))
        if entry["size"] == 1
        else next(remaining_axes)
        for entry in entries
    ]
    return tuple(extent for extent, _ in restored_axes), "".join(letter for _, letter in restored_axes)


def _infer_sizes(shape: Shape, letters: str, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add a letter and a size to `entries`, which exports of version 0.2.0 recorded without them.

    An entry whose name or unit implies T, Z or C has length 1 if `letters` lack that. The others take `shape` in order.
    """
    extents, completed_entries = iter(shape), []
    for entry in entries:
        letter = create_axis({"units": entry.get("unit")}, str(entry.get("name"))).letter.translate(_OME_LETTERS)
        is_omitted = letter in ("T", "Z", "C") and letter not in letters
        completed_entries.append({"letter": letter, "size": 1 if is_omitted else next(extents, None)})
    return completed_entries


@contextlib.contextmanager
def _capture_log_messages() -> Iterator[list[str]]:
    """Yield a list that receives, in place of the log, what tifffile logs on this thread within the block."""
    messages: list[str] = []
    thread_id = threading.get_ident()

    def filter_record(record: logging.LogRecord) -> bool:
        """Return True if `record` is from another thread, and otherwise retain its message."""
        if threading.get_ident() != thread_id:
            return True
        messages.append(record.getMessage())
        return False

    logger = tifffile.logger()
    logger.addFilter(filter_record)
    try:
        yield messages
    finally:
        logger.removeFilter(filter_record)
