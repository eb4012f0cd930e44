"""Value types that describe the objects in a file, for the file tree, the inspector and `slabcut info`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from slabcut.engine.formatting import escape_text, format_bytes, format_dtype, format_shape
from slabcut.engine.model.casting import find_complex_dtype
from slabcut.engine.model.layout import Layout
from slabcut.engine.model.metadata import to_micrometers
from slabcut.engine.types import DType, Shape

LABEL_PATH_PATTERN = re.compile(r"(?i)(?:^|[/_])(?:labels?|seg|segmentations?|instances|gt|ground_?truth)(?:$|[/_0-9])")
"""Occurs in the usual paths of segmentations."""


@dataclass(frozen=True)
class NodeInfo:
    """The path, kind, shape and dtype of one object in a file. `shape` is None for a null dataspace."""

    path: str
    kind: Literal["group", "dataset", "type", "broken"]
    shape: Shape | None = None
    dtype: DType | None = None
    note: str = ""
    """The target of a link, or the reason why the object cannot be opened."""
    is_stack: bool = False
    """True for a group whose datasets a convention concatenates into one array."""

    @property
    def name(self) -> str:
        """The last component of `path`, or "/" for the root group."""
        return self.path.rpartition("/")[2] or "/"

    @property
    def is_numeric(self) -> bool:
        """True for a dataset with a shape and a boolean, integer, float or complex type."""
        if self.shape is None or self.dtype is None:
            return False
        return self.dtype.base.kind in "biufc" or find_complex_dtype(self.dtype) is not None

    @property
    def nbytes(self) -> int:
        """The uncompressed size in bytes, or 0 if the node has no shape or no dtype."""
        return 0 if self.shape is None or self.dtype is None else math.prod(self.shape) * self.dtype.itemsize

    @property
    def summary(self) -> str:
        """The shape and dtype of a dataset as text, or the `note` of any other node."""
        if self.dtype is None:
            return self.note
        return f"{'no data' if self.shape is None else format_shape(self.shape)} {format_dtype(self.dtype)}"


def choose_default_entry(candidates: Sequence[NodeInfo]) -> NodeInfo:
    """Return the first of the non-empty `candidates`, unless it holds labels and a later one is an image without.

    In robomimic, a camera in "obs" precedes its copy in "next_obs".
    """
    current_path = candidates[0].path.replace("/next_obs/", "/obs/")
    candidates = sorted(candidates, key=lambda entry: entry.path != current_path)
    if not LABEL_PATH_PATTERN.search(candidates[0].path):
        return candidates[0]
    images = (entry for entry in candidates if sum(extent > 1 for extent in entry.shape or ()) > 1)
    return next((entry for entry in images if not LABEL_PATH_PATTERN.search(entry.path)), candidates[0])


class AxisDetails(NamedTuple):
    """The display values of one axis."""

    letter: str
    name: str
    unit: str = ""
    coordinates: str = ""
    """The range from the first to the last coordinate, with the unit."""
    spacing: float | None = None
    """The step in `unit`, or None if it is unknown or not uniform."""

    @property
    def summary(self) -> str:
        """The name, coordinate range and step as comma-separated text, omitting those that are unknown."""
        unit, is_time, _ = self.unit.partition(" since ")
        unit = unit.removesuffix("s") if is_time and self.spacing == 1 and len(unit) > 3 else unit  # "1 day", "1 ms"
        step = f"step {self.spacing:.6g} {unit}".rstrip() if self.spacing else ""
        return ", ".join(filter(None, (self.name, self.coordinates, step)))


@dataclass(frozen=True)
class DatasetSummary:
    """The display values of a dataset's convention metadata."""

    layout: str = ""
    layout_sources: tuple[str, ...] = ()
    """The names of the conventions that supplied the layout."""
    axes: tuple[AxisDetails, ...] = ()
    units: str = ""
    no_data: str = ""

    @property
    def voxel_size(self) -> str:
        """The spacings of the spatial axes as text, or "" unless at least two are known.

        If no axis is labeled as spatial, the axes with a unit of length are used.
        """
        spatial_axes = [axis for axis in self.axes if axis.letter and Layout(axis.letter).roles in "DHW"]
        spatial_axes = spatial_axes or [axis for axis in self.axes if to_micrometers(1, axis.unit)]
        spatial_axes = [axis for axis in spatial_axes if axis.spacing]
        if len(spatial_axes) < 2:
            return ""
        sizes, units = [f"{abs(axis.spacing or 0):.6g}" for axis in spatial_axes], [axis.unit for axis in spatial_axes]
        if len(set(units)) == 1:
            return f"{' x '.join(sizes)} {units[0]}".rstrip()
        return " x ".join(f"{size} {unit}".rstrip() for size, unit in zip(sizes, units, strict=True))

    def format_fields(self) -> dict[str, str]:
        """Return the display text of each field by its label. An unknown field has empty text."""
        source_suffix = f", from {' and '.join(self.layout_sources)}" if self.layout_sources else ""
        axes = {
            f"axis {axis_index}" + f" ({axis.letter})" * bool(axis.letter): axis.summary
            for axis_index, axis in enumerate(self.axes)
            if axis.name or axis.coordinates
        }
        layout = self.layout + source_suffix if self.layout else "not given by the file" * (len(self.axes) > 1)
        return {"layout": layout, **axes, "voxel": self.voxel_size, "units": self.units, "no data": self.no_data}


class MainDataset(NamedTuple):
    """The dataset or stack that is opened when a group is opened."""

    path: str
    reason: str
    """The name of the convention that selects it, or another short explanation."""
    is_stack: bool = False

    def __str__(self) -> str:
        """Return the escaped path with the reason in parentheses, followed there by "stack" for a stack."""
        return escape_text(f"{self.path} ({self.reason}{' stack' * self.is_stack})")


@dataclass(frozen=True)
class NodeDetails:
    """A node with its storage properties, its convention metadata and its attributes as display text."""

    node: NodeInfo
    dataset_summary: DatasetSummary = DatasetSummary()
    chunks: Shape | None = None
    filters: tuple[str, ...] = ()
    stored_bytes: int | None = None
    storage: str = ""
    attributes: dict[str, str] = field(default_factory=dict)
    main_dataset: MainDataset | None = None

    @property
    def compression_ratio(self) -> float | None:
        """The uncompressed size divided by the stored size, or None without filters or stored bytes."""
        return self.node.nbytes / self.stored_bytes if self.filters and self.stored_bytes else None

    def format_fields(self) -> dict[str, str]:
        """Return the display text of each field that applies to the node, by its label."""
        node = self.node
        if node.dtype is None:
            return {name: str(text) for name, text in (("main", self.main_dataset), ("note", node.note)) if text}
        fields = {
            "shape": "no data" if node.shape is None else format_shape(node.shape),
            "type": format_dtype(node.dtype),
            "layout": "",
            **self.format_storage_fields(),
            **self.dataset_summary.format_fields(),  # "layout" keeps its position above
            "note": node.note,
        }
        return {name: text for name, text in fields.items() if text}

    def format_storage_fields(self) -> dict[str, str]:
        """Return the display text of each storage field by its label. A field that does not apply has empty text."""
        node, ratio = self.node, self.compression_ratio
        return {
            "size": "" if node.dtype is None or node.dtype.hasobject else format_bytes(node.nbytes),
            "storage": self.storage,
            "chunks": format_shape(self.chunks) if self.chunks else "",
            "codec": ", ".join(self.filters),
            "ratio": f"{ratio:.1f} : 1" if ratio else "",
        }
