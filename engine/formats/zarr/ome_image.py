"""One multiscale image of an OME-Zarr output: its levels, its axes and its channels."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions, MismatchError, create_verifier
from slabcut.engine.formats.chunks import resolve_chunk_shape
from slabcut.engine.formats.image_options import OME_VERSIONS
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.ome import Channel, find_ome_grid, get_ome_letters, list_channels, parse_ome_unit
from slabcut.engine.formats.pyramid import LevelReader, PassFunction, Pyramid, PyramidSchedule
from slabcut.engine.formats.zarr.array_encoder import ArrayEncoder
from slabcut.engine.formats.zarr.ome_store import add_ome_digest
from slabcut.engine.formats.zarr.variables import encode_xarray_attributes
from slabcut.engine.model.reducers import get_value_limits
from slabcut.engine.model.validity import compute_invalid_mask
from slabcut.engine.operators.result_axes import ResultAxis, UniformGrid
from slabcut.engine.runtime.blocks import grow_block_shape
from slabcut.engine.types import Shape

_AXIS_TYPES = {"T": "time", "C": "channel"}
_DEFAULT_COLORS = ("#ff0000", "#00ff00", "#0000ff", "#ff00ff", "#00ffff", "#ffff00")
_MIN_TILE_EXTENT, _DEFAULT_TILE_EXTENT, _MAX_TILE_EXTENT = 32, 512, 1024
_WINDOW_SAMPLE_BYTES = 2**22
_MEMORY_BYTES_PER_UNIT_BYTE = 15


class OmeImage:
    """The arrays "0", "1" and so on of one group, for `expression`, whose axes are in the order TCZYX."""

    def __init__(self, expression: ArrayExpression, options: ExportOptions) -> None:
        """Choose the levels and their storage settings from `options`. Raise `SlabcutError` if one is invalid."""
        self.expression, self.version = expression, options.ome_version or OME_VERSIONS[0]
        self.pyramid = pyramid = Pyramid.from_expression(expression, options)
        if len(pyramid.shapes) > 1 and options.chunks is None:
            options = replace(options, chunks=_choose_pyramid_chunks(expression))
        self.encoders = [base := ArrayEncoder(expression, options)]
        for level in range(1, len(pyramid.shapes)):
            self.encoders.append(
                base.create_level_encoder(pyramid.create_expression(level), pyramid.get_factors(level))
            )
        max_unit_bytes = min(config.max_pyramid_unit_bytes, options.memory // _MEMORY_BYTES_PER_UNIT_BYTE)
        self.schedule = PyramidSchedule(pyramid, [encoder.block_unit for encoder in self.encoders], max_unit_bytes)
        settings = [f"version {self.version}"] * bool(options.ome_version) + [base.summary]
        self.summary = ", ".join(settings + [pyramid.summary] * bool(options.pyramid))

    def create_arrays(self, directory: Path, output_metadata: OutputMetadata) -> None:
        """Create the empty levels in the group `directory`. The finest has the attributes of `output_metadata`."""
        attributes = encode_xarray_attributes(output_metadata.attributes, self.encoders[0].dtype)
        level_keys = ("slabcut_source", "units", "_FillValue", "missing_value")
        level_attributes = {key: attributes[key] for key in level_keys if key in attributes}
        attributes["slabcut_axes"] = output_metadata.serialize_axes()
        dimensions = list(get_ome_letters(self.expression).lower())
        for level, encoder in enumerate(self.encoders):
            encoder.create_array(directory / str(level), dimensions, level_attributes if level else attributes)

    def create_encoders(self, directory: Path) -> list[BlockEncoder]:
        """Return the picklable encoder that writes each level in the group `directory`."""
        return [encoder.create_encoder(directory / str(level)) for level, encoder in enumerate(self.encoders)]

    def create_verifiers(self, directory: Path) -> list[BlockEncoder]:
        """Return the encoder that compares blocks with each level in the group `directory`, as zarr reads it."""
        return [create_verifier(self._open_level(directory, level)) for level in range(len(self.encoders))]

    def run_later_passes(self, directory: Path, encoders: Sequence[BlockEncoder], run_pass: PassFunction) -> None:
        """Pass the levels that are computed from the output in `directory` to their `encoders`, with `run_pass`."""
        self.schedule.run_later_passes(encoders, lambda level: self._open_level(directory, level), run_pass)

    def _open_level(self, directory: Path, level: int) -> LevelReader:
        """Return the reader of `level` in the group `directory`. Raise `MismatchError` if it has another shape."""
        import zarr

        array = zarr.open_array(directory / str(level), mode="r")
        if array.shape != self.pyramid.shapes[level]:
            raise MismatchError
        return lambda slices: np.asarray(array[slices])

    def create_group(self, directory: Path, ome: dict[str, Any], attributes: dict[str, Any] | None = None) -> None:
        """Create the group `directory` with the OME metadata `ome` and other `attributes`, in this image's version."""
        import zarr

        zarr_format = 2 if self.version == "0.4" else 3
        ome_attributes = ome if zarr_format == 2 else {"ome": {"version": self.version, **ome}}
        all_attributes = add_ome_digest((attributes or {}) | ome_attributes)
        zarr.create_group(directory, attributes=all_attributes, zarr_format=zarr_format)

    def add_version(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """Return the part `metadata` of the OME metadata, with the version if each part states it, as in 0.4."""
        return metadata | ({"version": self.version} if self.version == "0.4" else {})

    def describe_multiscales(self, name: str, axes: Sequence[ResultAxis]) -> dict[str, Any]:
        """Return the "multiscales" metadata with the image's `name` and `axes`, whose coordinates are voxel centers."""
        letters = get_ome_letters(self.expression)
        axis_entries, grids = zip(*map(_describe_axis, axes, letters), strict=True)
        datasets = []
        for level in range(len(self.encoders)):
            pairs = list(zip(grids, self.pyramid.get_factors(level), strict=True))
            scale = [float(grid.spacing * factor) for grid, factor in pairs]
            translation = [grid.origin + grid.spacing * (factor - 1) / 2 for grid, factor in pairs]
            transformations = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]
            datasets.append({"path": str(level), "coordinateTransformations": transformations})
        image: dict[str, Any] = {"name": name, "axes": list(axis_entries), "datasets": datasets}
        if len(datasets) > 1:
            description = f"Each level is the {self.pyramid.method} of 2 x 2 pixels of the one before."
            image |= {"type": self.pyramid.method, "metadata": {"description": description}}
        return {"multiscales": [self.add_version(image)]}

    def describe_channels(self, directory: Path) -> dict[str, Any]:
        """Return the "omero" metadata of the written image in `directory`, or {} if it has too many unnamed channels.

        Unnamed channels need it for the display range, which napari otherwise measures on a few slices.
        """
        channel_count = dict(zip(get_ome_letters(self.expression), self.expression.shape, strict=True)).get("C", 1)
        unnamed_channels = [Channel("", "")] * channel_count if channel_count <= len(_DEFAULT_COLORS) else []
        if not (channels := list_channels(self.expression) or unnamed_channels) or not self.expression.nbytes:
            return {}
        default_colors = itertools.cycle(_DEFAULT_COLORS if len(channels) > 1 else ["#ffffff"])
        entries = [
            ({"label": name} if name else {})
            | {"color": (color or default_color)[1:].upper(), "active": True, "window": window}
            for (name, color), default_color, window in zip(
                channels, default_colors, self._measure_windows(directory), strict=False
            )
        ]
        return {"omero": self.add_version({"channels": entries, "rdefs": {"model": "color"}})}

    def _measure_windows(self, directory: Path) -> list[dict[str, float]]:
        """Return each channel's display range, from the center of the coarsest level in the group `directory`.

        The format requires a range, and viewers use it as the initial contrast, so that of the type would look black.
        """
        shape, dtype, channel_axis = (
            self.pyramid.shapes[-1],
            self.expression.dtype,
            get_ome_letters(self.expression).find("C"),
        )
        sample_bytes = min(_WINDOW_SAMPLE_BYTES, config.block_bytes)
        channel_count = shape[channel_axis] if channel_axis >= 0 else 1
        plane_extent = max(1, math.isqrt(sample_bytes // dtype.itemsize // channel_count))
        unit = [extent if axis == channel_axis else 1 for axis, extent in enumerate(shape[:-2])] + [plane_extent] * 2
        sample_shape = grow_block_shape(tuple(unit), shape, dtype.itemsize, sample_bytes)
        slices = tuple(
            slice((size - length) // 2, (size + length) // 2) for size, length in zip(shape, sample_shape, strict=True)
        )
        sample = self._open_level(directory, len(self.encoders) - 1)(slices)
        windows = []
        for values in np.moveaxis(sample, channel_axis, 0) if channel_axis >= 0 else [sample]:
            values = np.abs(values) if dtype.kind == "c" else values
            invalid_mask = compute_invalid_mask(values, self.expression.no_data, self.pyramid.validity)
            values = values if invalid_mask is None else values[~invalid_mask]
            start, end = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
            end = end if end > start else start + 1
            low, high = get_value_limits(dtype) if dtype.kind in "iu" else (start, end)
            windows.append({"min": float(low), "max": max(float(high), end), "start": start, "end": end})
        return windows


def _choose_pyramid_chunks(expression: ArrayExpression) -> Shape:
    """Return chunks for viewers: one time point and channel of `expression`, and tiles instead of strips or planes."""
    letters, source_chunks = get_ome_letters(expression), resolve_chunk_shape(expression, None)
    chunks = tuple(1 if letter in "TC" else extent for letter, extent in zip(letters, source_chunks, strict=True))
    plane_axes = zip(chunks[-2:], expression.shape[-2:], strict=True)
    if all(min(size, _MIN_TILE_EXTENT) <= extent <= _MAX_TILE_EXTENT for extent, size in plane_axes):
        return chunks
    tile = (*[1] * (expression.ndim - 2), _DEFAULT_TILE_EXTENT, _DEFAULT_TILE_EXTENT)
    itemsize, target_shape = expression.dtype.itemsize, (*chunks[:-2], *tile[-2:])
    return grow_block_shape(tile, expression.shape, itemsize, config.default_output_chunk_bytes, target_shape)


def _describe_axis(axis: ResultAxis, letter: str) -> tuple[dict[str, str], UniformGrid]:
    """Return the "axes" entry and the grid of `axis`, whose OME letter is `letter`."""
    entry, indices = {"name": letter.lower(), "type": _AXIS_TYPES.get(letter, "space")}, axis.indices
    if not (grid := find_ome_grid(axis, letter)):
        # The source indices give the translation and scale, unless they are a list.
        indices = indices if letter != "C" and isinstance(indices, range) else range(1)
        return entry, UniformGrid(indices.start, indices.step)
    if not (unit := parse_ome_unit(axis.unit, letter)):
        return entry, grid
    if unit.is_in_ome_zarr:
        return entry | {"unit": unit.name}, grid
    si_grid = UniformGrid(grid.origin * unit.si_factor, grid.spacing * unit.si_factor)
    return entry | {"unit": "second" if letter == "T" else "meter"}, si_grid
