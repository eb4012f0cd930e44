"""Parses the XML sidecar of a BigDataViewer file: each setup's voxel size and channel, and each view's position."""

import contextlib
from functools import lru_cache, reduce
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from slabcut.engine.formats.hdf5.conventions.base import to_voxel_size
from slabcut.engine.model.metadata import to_micrometers

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_MAX_XML_BYTES = 256 * 2**20
_SCALE_TOLERANCE = 1e-3


class Sidecar(NamedTuple):
    """The calibration at full resolution. Lengths are in micrometers, in the order ZYX."""

    voxel_sizes: dict[int, tuple[float, ...]]
    """By setup ID."""
    channel_names: dict[int, str]
    """By setup ID."""
    origins: dict[tuple[int, int], tuple[float, ...]]
    """The center of the first voxel, by time point and setup ID, of the views that are neither rotated nor sheared."""


def read_sidecar(path: Path) -> Sidecar:
    """Return the calibration in the XML file `path`, which is empty if that is missing or unreadable."""
    if not path.is_file() or (file_stat := path.stat()).st_size > _MAX_XML_BYTES:
        return Sidecar({}, {}, {})
    return _parse_sidecar(path, file_stat.st_size, file_stat.st_mtime_ns)


@lru_cache(maxsize=1)  # called for each volume of a stack
def _parse_sidecar(path: Path, *_state: int) -> Sidecar:
    """Parse the XML file `path`. `_state` is part of the cache key, so that a modified file is parsed again."""
    from xml.etree import ElementTree

    sidecar = Sidecar({}, {}, {})
    with contextlib.suppress(ElementTree.ParseError, OSError, ValueError, LookupError):
        root = ElementTree.parse(path)
        channels = root.iterfind(".//Attributes/Channel")
        channel_names = {channel.findtext("id"): channel.findtext("name", "").strip() for channel in channels}
        for setup in root.iter("ViewSetup"):
            setup_id, unit = int(setup.findtext("id", "")), setup.findtext("voxelSize/unit", "")
            sizes = reversed(setup.findtext("voxelSize/size", "").split())
            sidecar.voxel_sizes[setup_id] = to_voxel_size(to_micrometers(float(size), unit) for size in sizes)
            names = channel_names.get(setup.findtext("attributes/channel"), ""), setup.findtext("name", "").strip()
            # Where the user gave no name, writers repeat an ID.
            sidecar.channel_names[setup_id] = next((name for name in names if name and not name.isdecimal()), "")
        for view in root.iter("ViewRegistration"):
            time_point, setup_id = int(view.attrib["timepoint"]), int(view.attrib["setup"])
            if origin := _compute_origin(view, sidecar.voxel_sizes[setup_id]):
                sidecar.origins[time_point, setup_id] = origin
    return sidecar


def _compute_origin(view: "Element", voxel_size: tuple[float, ...]) -> tuple[float, ...]:
    """Return the ZYX origin of the registration `view`, or () unless it only scales by `voxel_size` and translates.

    The unit of the registration is not recorded. It is often a pixel's width, so `voxel_size` determines it.
    """
    rows = ([*map(float, (affine.text or "").split()), 0, 0, 0, 1] for affine in view.iter("affine"))
    with np.errstate(all="ignore"):
        matrix = reduce(np.matmul, (np.reshape(row, (4, 4)) for row in rows), np.eye(4))  # the last applies first
        if not voxel_size or not np.isfinite(matrix).all() or matrix[0, 0] <= 0:
            return ()
        matrix = matrix[:3] * (voxel_size[-1] / matrix[0, 0])
        is_aligned = np.allclose(matrix[:, :3] / voxel_size[::-1], np.eye(3), rtol=0, atol=_SCALE_TOLERANCE)
    return tuple(float(f"{position:.12g}") for position in matrix[::-1, 3]) if is_aligned else ()
