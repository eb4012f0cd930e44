"""Builds the metadata from which tifffile writes OME-XML: the voxel size, the channels, and each plane's position."""

from typing import Any

import numpy as np

from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.ome import find_ome_grid, list_channels, parse_ome_unit
from slabcut.engine.operators.result_axes import ResultAxis


def create_ome_metadata(expression: ArrayExpression, output_metadata: OutputMetadata, axes: str) -> dict[str, Any]:
    """Return tifffile's `metadata` for `expression` and its `output_metadata`. `axes` are tifffile's letters."""
    metadata: dict[str, Any] = {"axes": axes, "Description": output_metadata.to_json()}
    page_shape, plane_fields = expression.shape[: axes.index("Y")], dict[str, Any]()
    for axis_index, (letter, axis) in enumerate(zip(axes, output_metadata.axes, strict=True)):
        if letter not in "TZYX" or not (unit := parse_ome_unit(axis.unit, letter)):
            continue
        if grid := find_ome_grid(axis, letter):
            key = "TimeIncrement" if letter == "T" else f"PhysicalSize{letter}"
            metadata |= {key: abs(grid.spacing), f"{key}Unit": unit.symbol}
        # Each plane gets an element only if the spacing does not imply the position.
        is_implied = axis.grid and axis.grid.origin == 0 and axis.grid.spacing > 0
        if not is_implied and (positions := _read_positions(axis, axis_index, page_shape)):
            key = "DeltaT" if letter == "T" else f"Position{letter}"
            plane_fields |= {key: positions, f"{key}Unit": [unit.symbol] * len(positions)}
    if plane_fields:
        metadata["Plane"] = plane_fields
    if "S" not in axes and (channels := list_channels(expression)):
        metadata["Channel"] = [
            ({"Name": name} if name else {}) | ({"Color": _encode_color(color)} if color else {})
            for name, color in channels
        ]
    return metadata


def _read_positions(axis: ResultAxis, axis_index: int, page_shape: tuple[int, ...]) -> list[float]:
    """Return the coordinate on `axis` of the first pixel of each plane, or [] unless all of them are finite numbers.

    `axis` has the index `axis_index` in the result, whose axes before Y have `page_shape`.
    """
    if axis.source is None or axis.dtype.kind not in "iuf":
        return []
    values = np.concatenate([values for _, values in axis.iter_coordinate_blocks()]).astype("f8")
    values = values.reshape(-1, *[1] * len(page_shape[axis_index + 1 :])) if axis_index < len(page_shape) else values[0]
    return np.broadcast_to(values, page_shape).ravel().tolist() if np.isfinite(values).all() else []


def _encode_color(color: str) -> int:
    """Return the opaque `color`, given as "#rrggbb", as OME's signed 32-bit RGBA."""
    return int.from_bytes(bytes.fromhex(f"{color[1:]}ff"), "big", signed=True)
