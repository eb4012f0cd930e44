"""The format-neutral interfaces through which the engine reads data: sources, chunk stores and array readers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from slabcut.engine.codecs.framing import ChunkDecodeError, EncodedChunks
from slabcut.engine.codecs.pipeline import CodecPipeline, Filter
from slabcut.engine.errors import SlabcutError
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.layout import Layout
from slabcut.engine.model.metadata import Attributes, Axis, Scaling, Spacing, find_spatial_axes
from slabcut.engine.model.validity import Validity
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.storage.byte_store import ReadInto, Versioned
from slabcut.engine.types import Array, ByteArray, DType, IntArray, Selection, Shape

Allocator: TypeAlias = Callable[[int], ByteArray]
"""Returns a buffer of the given size, so that a backend decides which memory receives the stored chunks."""


class Mask(NamedTuple):
    """The elements of a source that are invalid because of their position, whatever their value."""

    shape: Shape
    """Has the source's rank, with 1 for each axis along which the mask is constant."""
    read: Callable[[Selection, ExecutionContext], Array]
    """Returns True for the masked elements of a selection of the source, in a shape that broadcasts to it."""
    is_authoritative: bool = False
    """True if the masked elements hold a no-data value that valid elements may have too, so only the mask decides."""


@dataclass(frozen=True)
class ArrayMetadata:
    """The properties of a source that are known without reading its data."""

    name: str
    """The name used in messages, such as "scan.h5::/data"."""
    shape: Shape
    dtype: DType
    layout: Layout = field(default_factory=Layout)
    chunks: Shape | None = None
    filters: tuple[Filter, ...] = ()
    """The compression, as HDF5 filters. A source of another format gives the closest equivalent."""
    no_data: Any = None
    element_size: tuple[float, ...] = ()
    """The voxel size in micrometers, for the three spatial axes in axis order."""
    axes: tuple[Axis, ...] = ()
    """Descriptions of the leading axes, as far as the file has them."""
    scaling: Scaling | None = None
    validity: Validity = Validity()  # noqa: RUF009 - it is immutable
    mask: Mask | None = None
    physical_error: str = ""
    """The reason why physical values cannot be computed, if there is one."""
    find_late_physical_error: Callable[[], str] = str
    """Reads the metadata that opening skipped, such as that of a long stack's parts, and returns such a reason."""
    unit: str = ""
    """The unit of the physical values, if the file's convention gives it."""
    read_attributes: Callable[[], Attributes] = dict
    """Reads the attributes from the file. One that cannot be copied to another file has the value None."""
    read_auxiliary_variables: Callable[[], Mapping[str, "Source"]] = dict
    """Opens the variables that the attributes refer to, such as bounds, by name. Their axes are matched by name."""
    read_global_attributes: Callable[[], Attributes] = dict
    """Reads the attributes of the file's root group."""
    unlimited_dimensions: frozenset[str] = frozenset()
    """The names of the axes that can grow."""
    validate_before_read: Callable[[Selection], object] = lambda _: None
    """Raises if a file that the selection needs is missing, or must not be read. It reads no data."""
    validate_after_read: Callable[[Selection], None] = lambda _: None
    """Raises if the selection, whose chunks have been decoded, includes a missing region of one of them."""

    @property
    def nbytes(self) -> int:
        """The decoded size of the whole array."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        """The decoded size of one chunk, or 0 if the array is not chunked."""
        return math.prod(self.chunks or (0,)) * self.dtype.itemsize

    @property
    def has_physical_values(self) -> bool:
        """True if the file defines physical values that may differ from the stored ones, even if they are refused."""
        has_masked_values = self.mask and self.mask.is_authoritative
        return bool(self.scaling or self.validity.has_rules or self.physical_error or has_masked_values)

    def find_voxel_axes(self, layout: str = "") -> list[int]:
        """Return the ascending axes to which a voxel size applies, given the `layout` that the user assigned.

        If the source's own layout has an image, that determines the axes, even if they were relabeled later.
        """
        return find_spatial_axes(layout if layout and not self.layout.is_image else self.layout, self.shape)

    def create_coordinate_indexes(self, layout: str = "") -> tuple[CoordinateIndex, ...]:
        """Return a `CoordinateIndex` for each axis without reading the file. See `find_voxel_axes` for `layout`."""
        axes = [*self.axes, *[Axis()] * (len(self.shape) - len(self.axes))]
        spatial_axes = self.find_voxel_axes(layout) if self.element_size else []
        sizes = dict(zip(reversed(spatial_axes), reversed(self.element_size), strict=False))
        return tuple(
            CoordinateIndex(axis, extent, Spacing(sizes[axis_index], "um") if axis_index in sizes else axis.spacing)
            for axis_index, (axis, extent) in enumerate(zip(axes, self.shape, strict=False))
        )


@dataclass(frozen=True)
class FetchedChunks:
    """The result of `ChunkStore.fetch_chunks`. A slot is the row index of a chunk in the requested `chunk_coords`."""

    encoded: list[tuple[IntArray, EncodedChunks]] = field(default_factory=list)
    """Groups of slots with their encoded chunks, one group for each pipeline. All share one buffer."""
    decoded: list[tuple[IntArray, Array]] = field(default_factory=list)
    """Groups of slots with the values of each: one fill value, or a chunk that the store decoded itself."""
    is_validation_only: bool = False
    """True if the chunks are decoded only to detect damage, so their values need not be copied to the output."""


class ChunkLocations(NamedTuple):
    """The byte ranges of encoded chunks, and the function that reads those ranges."""

    read_into: ReadInto
    offsets: IntArray
    sizes: IntArray


class ResolutionLevel(NamedTuple):
    """A downsampled copy of a source in the same file. `Source.open_related_dataset(path)` opens it.

    On each axis, its element i is centered at the source index `offsets[axis] + i * factors[axis]`.
    """

    path: str
    shape: Shape
    factors: tuple[float, ...]
    offsets: tuple[float, ...]


class ChunkStore(ABC):
    """Thread-safe access to the encoded chunks of a source.

    `fetch_chunks` and `create_error` are sufficient for batched decoding on the CPU and the GPU. The other members
    enable the faster read paths.
    """

    pipeline: CodecPipeline | None = None
    """The pipeline of a regular chunk, or None if the store has no single one."""

    def prepare_read(self, chunk_count: int) -> None:  # noqa: B027
        """Prepare for a read of `chunk_count` chunks, for example by loading an index. By default, do nothing."""

    @abstractmethod
    def fetch_chunks(self, chunk_coords: IntArray, allocate: Allocator, context: ExecutionContext) -> FetchedChunks:
        """Fetch one chunk for each row of `chunk_coords`. Call `allocate` at most once.

        A store that reads another source for this does so with `context.create_fetch_context()`.
        """

    def to_source_coords(self, chunk_coords: IntArray) -> IntArray:
        """Return the rows of `chunk_coords` in the chunk grid of the source. By default, they are in it already."""
        return chunk_coords

    def fetch_chunk(self, chunk_coords: Shape) -> ByteArray | None:
        """Return the encoded chunk at `chunk_coords` if `pipeline` decodes it, or else None, as this default does.

        After None, the caller uses `fetch_chunks`.
        """
        return None

    def locate_chunks(self, chunk_coords: IntArray) -> ChunkLocations | None:
        """Return the byte range for each row of `chunk_coords`, so that a backend can read a part of each chunk.

        Return None unless all the ranges are known and `pipeline` decodes every one of the chunks. This default always
        returns None.
        """
        return None

    @abstractmethod
    def create_error(self, chunk_coords: Shape, error: ChunkDecodeError) -> SlabcutError:
        """Return the user-facing error for the chunk at `chunk_coords`, whose decoding raised `error`."""


@dataclass(frozen=True)
class ArrayReader:
    """The store of a source that decodes its own data, without a backend."""

    name: str
    """The decoder name that `ExecutionContext.decoders` reports. It is empty if `read` delegates to another source."""
    read: Callable[[Selection, Array, ExecutionContext], None]
    """Reads a selection into an array of the selection's shape. Reads of other sources use the given context."""
    is_direct: bool = False
    """True if `read` copies uncompressed bytes and takes no lock, so that threads can read blocks in parallel."""
    close: Callable[[], None] = lambda: None
    splits_reads: bool = False
    """True if `read` divides a large selection among threads, and can be cancelled, by itself."""


class Source(ABC):
    """An n-dimensional array in any storage format."""

    metadata: ArrayMetadata
    identity: SourceIdentity
    """The states of the source's files when it was opened."""
    has_parts = False
    """True if the source concatenates datasets that are opened on demand, so prefetching should not open more."""

    @property
    @abstractmethod
    def store(self) -> ChunkStore | ArrayReader:
        """A chunk store if a backend can decode the chunks, or else an array reader."""

    @property
    def working_bytes(self) -> int:
        """The memory that each thread of a read needs to compute values, or 0 if they are only decoded."""
        return 0

    def require_open(self) -> None:  # noqa: B027
        """Raise SlabcutError if the source is closed. By default, do nothing."""

    def require_valid_addresses(self) -> None:  # noqa: B027
        """Raise SourceChangedError if the file was rewritten, so that a read may have returned unrelated bytes.

        By default, do nothing.
        """

    def open_related_dataset(self, path: str) -> "Source":
        """Open another dataset of the same file. `path` is absolute, or relative to this dataset's group.

        This default raises SlabcutError, for a source that has no other datasets.
        """
        raise SlabcutError(f"{self.metadata.name} has no dataset {path!r} beside it. Pass the values, not a path.")

    def find_resolution_levels(self) -> tuple[ResolutionLevel, ...]:
        """Return the coarser levels of the source's own pyramid, finest first. By default there are none."""
        return ()

    @abstractmethod
    def get_files(self) -> set[Path]:
        """Return every file that the source refers to, missing ones included. An export must not replace them."""

    def get_selected_files(self, selection: Selection) -> set[Path]:
        """Return the subset of `get_files` that contains or describes the values of `selection`.

        By default, return all of them.
        """
        return self.get_files()

    def get_byte_stores(self, selection: Selection) -> AbstractSet[Versioned]:
        """Return byte stores of which at least one changes its version whenever the values of `selection` change.

        An empty set means that changes cannot be detected, so the values must not be cached. That is the default.
        """
        return set()

    def get_caching_reader(self, decoded_bytes: int) -> ArrayReader | None:
        """Return a reader whose library caches `decoded_bytes` of chunks and sees every change to them, or None.

        Loops use it if there are no byte stores. It need not detect damaged chunks: `store` reads each one first. The
        default is None.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Release the files that the source opened. Repeated calls have no effect. By default, do nothing."""


class DerivedSource(Source):
    """A source that is computed from `parent_source`, and shares its files."""

    def __init__(self, parent_source: Source) -> None:
        """Store `parent_source`, and share its identity."""
        self.parent_source, self.identity = parent_source, parent_source.identity

    @property
    def working_bytes(self) -> int:
        """That of the parent source."""
        return self.parent_source.working_bytes

    def require_open(self) -> None:
        """Raise SlabcutError if the parent source is closed."""
        self.parent_source.require_open()

    def require_valid_addresses(self) -> None:
        """Raise SourceChangedError if the parent's file was rewritten, so a read may have returned unrelated bytes."""
        self.parent_source.require_valid_addresses()

    def open_related_dataset(self, path: str) -> Source:
        """Open the dataset `path` in the parent's file. `path` is absolute, or relative to the parent's group."""
        return self.parent_source.open_related_dataset(path)

    def get_files(self) -> set[Path]:
        """Return every file that the parent source refers to, missing ones included."""
        return self.parent_source.get_files()

    def get_byte_stores(self, selection: Selection) -> AbstractSet[Versioned]:
        """Return the byte stores of the whole parent, whatever `selection` is, or an empty set if it has parts."""
        parent = self.parent_source  # `selection` is not in the parent's coordinates
        return set() if parent.has_parts else parent.get_byte_stores(tuple(map(range, parent.metadata.shape)))

    def close(self) -> None:
        """Close the parent source."""
        self.parent_source.close()


def allocate_bytes(size: int) -> ByteArray:
    """Return a new buffer of `size` bytes. This is the `Allocator` for buffers that the caller retains."""
    return np.empty(size, np.uint8)


def concatenate_chunks(chunks: list[bytes], allocate: Allocator) -> tuple[ByteArray, IntArray, IntArray]:
    """Copy `chunks` into one buffer from `allocate`. Return the buffer, and each chunk's start and size in it."""
    sizes = np.array([len(chunk) for chunk in chunks], np.int64)
    data = allocate(int(sizes.sum()))
    starts, destination = sizes.cumsum() - sizes, data.data
    for start, chunk in zip(starts.tolist(), chunks, strict=True):
        destination[start : start + len(chunk)] = chunk
    return data, starts, sizes
