"""The `Writer` interface that every output format implements, and the helpers for verification."""

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from slabcut.engine.errors import OutputExistsError, SlabcutError, UsageError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.image_options import (
    OME_VERSIONS,
    PYRAMID_METHODS,
    parse_optional_choice,
    parse_pyramid,
    parse_shards,
)
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.image_axes import ImageAxes
from slabcut.engine.runtime.budget import DEFAULT_MEMORY_BYTES, parse_memory
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, Shape, Slices

DEFAULT_DATASET = "/data"
TIME, COLOR_BAR, SCALE_BAR = ANNOTATIONS = ("time", "color-bar", "scale-bar")

StoreCallback: TypeAlias = Callable[[], None]
"""Writes one encoded block. Store callbacks never run concurrently."""
BlockEncoder: TypeAlias = Callable[[Slices, Array], StoreCallback | None]
"""Encodes the values of the block at the given slices, on any thread, and returns the callback that stores them.

It returns None if it has already written or verified the block.
"""
AddDataset: TypeAlias = Callable[[Path, OutputSpec], None]
"""Moves the dataset of a staged output, at the given path, to the given target in a container.

After a `SlabcutError` the container is unchanged. After an `OSError` it must be discarded.
"""


class BlockSink(NamedTuple):
    """A `BlockEncoder` split into two functions, for blocks that are read in worker processes."""

    encode: Callable[[Slices, Array], Any]
    """Encodes a block in a worker process, so it must be picklable."""
    store: Callable[[Slices, Any], None] | None
    """Stores each result of `encode` in the exporting process, in C order. None if `encode` writes the block."""


def encode_identity(_slices: Slices, values: Array) -> Array:
    """Return `values` unchanged. This is the `BlockSink.encode` of a writer that does all its work while storing."""
    return values


class ColorBar(NamedTuple):
    """The colors of evenly spaced values between the (low, high) `levels`, as uint8 of shape (count, 3)."""

    colors: Array
    levels: tuple[float, float]
    unit: str = ""
    name: str = ""
    """The name of the channel, if the image has several."""


@dataclass(frozen=True)
class RenderSettings:
    """The conversion of values to display images, for PNG and MP4."""

    axes: ImageAxes
    render: Callable[[Array], Array]
    """Converts an array of (rows, columns[, channels]) to gray, RGB or RGBA uint8. It runs on any thread."""
    description: str
    """The levels and colors as text, which is recorded in the output."""
    color_bars: tuple[ColorBar, ...] = ()
    """What the annotation "color-bar" draws."""


@dataclass(frozen=True)
class ExportOptions:
    """The options of an export, named as the arguments of `View.export`. `memory` is in bytes."""

    compression: str | None = None
    chunks: Shape | None = None
    pyramid: int | Literal["auto"] | None = None
    pyramid_method: str | None = None
    shards: Shape | Literal["auto"] | None = None
    ome_version: str | None = None
    packed: str | None = None
    levels: Sequence[float] | None = None
    fps: float | None = None
    annotate: tuple[str, ...] = ()
    """Members of `ANNOTATIONS`, in that order."""
    rendering: RenderSettings | None = None
    header: bool = False
    overwrite: bool = False
    verify: bool = False
    memory: int = DEFAULT_MEMORY_BYTES
    temporary_token: str | None = None
    """The token in the temporary file names of the enclosing batch. If set, missing output directories are created."""

    @classmethod
    def from_arguments(
        cls,
        *,
        chunks: Sequence[int] | None = None,
        pyramid: int | str | None = None,
        pyramid_method: str | None = None,
        shards: Sequence[int] | str | None = None,
        ome_version: str | None = None,
        annotate: str | Sequence[str] | None = None,
        memory: int | str | None = None,
        **other_options: Any,
    ) -> "ExportOptions":
        """Create the options from the arguments of `View.export`. Raise `UsageError` if one is invalid."""
        try:
            chunk_shape = None if chunks is None else tuple(map(operator.index, chunks))
        except TypeError:
            raise UsageError(f"`chunks` must have one integer for each axis; got {chunks!r}.") from None
        return cls(
            chunks=chunk_shape,
            pyramid=parse_pyramid(pyramid),
            pyramid_method=parse_optional_choice(pyramid_method, PYRAMID_METHODS, "pyramid_method"),
            shards=parse_shards(shards),
            ome_version=parse_optional_choice(ome_version, OME_VERSIONS, "ome_version"),
            annotate=_parse_annotations(annotate),
            memory=parse_memory(memory),
            **other_options,
        )


def _parse_annotations(annotate: object) -> tuple[str, ...]:
    """Return the `ANNOTATIONS` that `annotate` names: None, a sequence of names, or names separated by commas.

    Case, spaces, hyphens and underscores are ignored. Raise `UsageError` for an unknown name.
    """
    if annotate is None:
        return ()
    items = (
        annotate.split(",") if isinstance(annotate, str) else annotate if isinstance(annotate, Sequence) else [annotate]
    )
    keys = {re.sub(r"[\s_-]|stamp", "", str(item).lower()).replace("colour", "color") for item in items} - {""}
    names = tuple(name for name in ANNOTATIONS if name.replace("-", "") in keys)
    if len(names) < len(keys):
        raise UsageError(f"`annotate` takes any of {', '.join(ANNOTATIONS)}; got {annotate!r}.")
    return names


class Writer(ABC):
    """Writes `expression` to `target` in one format. The constructor validates `options` and does no I/O.

    A new format is a subclass and an `OutputFormat` entry in `output_spec.FORMATS`.
    """

    block_unit: Shape
    """The shape of each block is a multiple of this shape, except at the end of an axis."""
    summary: str
    """The format and its settings, for display."""
    requires_order = False
    """Whether blocks must be stored in C order."""
    is_directory = False
    """Whether the output is a directory instead of a file."""
    axis_order = ""
    """The order of the OME axis letters that the format accepts, or "" if it accepts any order."""

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Store the `expression` to export, its `target` and the `options`, without any I/O."""
        self.expression = expression
        """The expression that blocks are read from. A subclass may transpose it or wrap its source."""
        self.target = target
        self.options = options

    @staticmethod
    @abstractmethod
    def get_unsupported_reason(expression: ArrayExpression) -> str | None:
        """Return a sentence that says why the format cannot store `expression`, or None if it can."""

    def check_existing_output(self) -> bool:
        """Return True if the export adds to the existing output, and False if it replaces it.

        Raise `SlabcutError` if the output must not be modified.
        """
        return False

    def prepare(self, context: ExecutionContext) -> None:  # noqa: B027
        """Do any read that must precede the first block, such as measuring display levels."""

    def complete_metadata(self, output_metadata: OutputMetadata, context: ExecutionContext | None) -> OutputMetadata:
        """Return `output_metadata` with what only this format records, reading in `context` unless it is None."""
        return output_metadata

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the approximate size in the output of `sample`, a block of `expression`."""
        return sample.nbytes

    @abstractmethod
    def open(self, temporary_path: Path, output_metadata: OutputMetadata) -> AbstractContextManager[BlockEncoder]:
        """Create the output with `output_metadata` at `temporary_path`, and yield the encoder for its blocks."""

    @contextmanager
    def open_sink(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockSink]:
        """Create the output as `open` does, and yield a sink for blocks that worker processes read."""

        def store_block(slices: Slices, values: Array) -> None:
            """Encode the block `values` at `slices`, and store it at once."""
            if store := encode(slices, values):
                store()

        with self.open(temporary_path, output_metadata) as encode:
            yield BlockSink(encode_identity, store_block)

    @abstractmethod
    def open_for_verification(self, temporary_path: Path) -> AbstractContextManager[BlockEncoder]:
        """Open `temporary_path` with the format's own reader, and yield an encoder that compares blocks with it.

        A difference raises `MismatchError`.
        """

    def attach_fingerprint(self, temporary_path: Path, fingerprint: str) -> None:  # noqa: B027
        """Attach `fingerprint` to the complete output, if the format could not store it with the other attributes."""

    @abstractmethod
    def matches_fingerprint(self, fingerprint: str, context: ExecutionContext) -> bool | None:
        """Return whether the existing output is complete and has `fingerprint`, or None if it cannot store one.

        A damaged output may raise any exception.
        """

    @staticmethod
    def read_source_name(target: OutputSpec) -> str:
        """Return the `slabcut_source` attribute of `target`, or "" if it has none or is no source."""
        from slabcut.engine.formats.dispatch import read_exported_source_name

        return read_exported_source_name(target.path, target.dataset_path or "/")

    @staticmethod
    def open_container(
        path: Path, temporary_path: Path, planned_names: dict[str, list[str]], options: ExportOptions
    ) -> AbstractContextManager[AddDataset]:
        """Copy the container `path`, if it exists, to `temporary_path`, and yield a function that adds datasets to it.

        `planned_names` maps each group path to the dataset names that may be added to it, which auxiliary variables
        must not use. Only formats with `supports_dataset_paths` implement this.
        """
        raise NotImplementedError


def create_exists_error(target: OutputSpec) -> SlabcutError:
    """Return the error for a `target` that exists while `overwrite` is False."""
    return OutputExistsError(f"{escape_text(str(target))} exists. Use overwrite to replace it, or choose another name.")


def create_unrelated_data_error(target: OutputSpec, example: str) -> SlabcutError:
    """Return the error for a `target` that contains data, such as `example`, that no export wrote."""
    can_add = target.format.supports_dataset_paths and not target.dataset_path
    advice = "Choose another name" + f", or add to it with {target.path}::/name" * can_add
    message = f"{target} holds other data, such as {example}, so it is never replaced. {advice}."
    return SlabcutError(escape_text(message))


class MismatchError(SlabcutError):
    """Verification found that the output differs from the source, within `slices` if they are given."""

    def __init__(self, slices: Slices = ()) -> None:
        """Build the message that the output differs from the source, with the bounds of `slices` if given."""
        bounds = ", ".join(f"{axis_slice.start}:{axis_slice.stop}" for axis_slice in slices)
        location = f" within [{bounds}]" if slices else ""
        super().__init__(f"The output reads back differently from the source{location}, so it was not kept.")


def require_equal(actual: Array, expected: Array, slices: Slices) -> None:
    """Raise `MismatchError` for the block `slices` unless `actual` equals `expected` bit for bit."""
    if not _is_equal(np.asarray(actual), expected):
        raise MismatchError(slices)


def _is_equal(actual: Array, expected: Array) -> bool:
    """Return whether `actual` and `expected` have the same shape, dtype and bits, ignoring byte order and padding."""
    if actual.shape != expected.shape or actual.dtype.names != expected.dtype.names:
        return False
    if expected.dtype.names:
        return all(_is_equal(actual[name], expected[name]) for name in expected.dtype.names)
    if expected.dtype.hasobject:
        return all(map(_is_equal, map(_normalize_element, actual.flat), map(_normalize_element, expected.flat)))
    if actual.dtype.newbyteorder("=") != expected.dtype.newbyteorder("="):
        return False
    if expected.dtype.char in "gG":  # the padding bytes of a long double are arbitrary
        return np.array_equal(actual, expected, equal_nan=True)
    return actual.astype(expected.dtype, copy=False).tobytes() == expected.tobytes()


def _normalize_element(value: object) -> Array:
    """Return the variable-length element `value` as an array, with text as bytes, which is how h5py reads it."""
    return np.asarray(value.encode() if isinstance(value, str) else value)


def create_verifier(read_block: Callable[[Slices], Array]) -> BlockEncoder:
    """Return an encoder that compares each block with the result of `read_block` for the same slices."""
    return lambda slices, values: require_equal(read_block(slices), values, slices)
