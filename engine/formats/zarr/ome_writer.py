"""The writer of one array as an OME-Zarr image."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, BlockSink, ExportOptions, Writer
from slabcut.engine.formats.fingerprint import FINGERPRINT_ATTRIBUTE
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.ome import format_axis_order_error, get_ome_letters, get_unsupported_layout_reason
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.pyramid import create_pass_function
from slabcut.engine.formats.zarr.nodes import is_array_node
from slabcut.engine.formats.zarr.ome_image import OmeImage
from slabcut.engine.formats.zarr.ome_store import (
    CHUNK_COUNT_ATTRIBUTE,
    count_chunk_files,
    read_node_attributes,
    require_replaceable,
)
from slabcut.engine.formats.zarr.writer import ZarrWriter, has_all_chunks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array


def get_image_name(target: OutputSpec) -> str:
    """Return the name of the store `target` without its suffix. napari names the layers after it."""
    return target.path.name[: -len(target.suffix)]


class OmeZarrWriter(Writer):
    """Writes an OME-Zarr image with one or more resolution levels."""

    is_directory = True
    axis_order = "TCZYX"

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Choose the levels of `expression` and their storage settings from `options`."""
        super().__init__(expression, target, options)
        self._image, self._context = OmeImage(expression, options), ExecutionContext()
        self.block_unit, self.summary = self._image.schedule.block_unit, f"{target.format.name} ({self._image.summary})"

    @staticmethod
    def get_unsupported_reason(expression: ArrayExpression) -> str | None:
        """Return why OME-Zarr cannot store `expression` (its dtype, or axes not in TCZYX order), or None if it can."""
        reason = ZarrWriter.get_unsupported_reason(expression) or get_unsupported_layout_reason(expression, "OME-Zarr")
        letters, order = list(get_ome_letters(expression)), OmeZarrWriter.axis_order
        if reason or letters == sorted(letters, key=order.index):
            return reason
        return format_axis_order_error(expression, "OME-Zarr", order)

    def check_existing_output(self) -> bool:
        """Return False, since the store is replaced. Raise `SlabcutError` if it holds data that no export wrote."""
        require_replaceable(self.target, self.options.overwrite)
        return False

    def prepare(self, context: ExecutionContext) -> None:
        """Keep `context`, whose cancel event also stops the passes that read the output."""
        self._context = context

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the size of `sample` compressed as one chunk, with its share of the coarser levels."""
        return self._image.encoders[0].estimate_stored_bytes(sample) * self._image.pyramid.size_ratio

    @contextlib.contextmanager
    def open(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockEncoder]:
        """Create the image with `output_metadata` in `temporary_path`, and yield an encoder that writes chunk files."""
        image = self._image
        image.create_arrays(temporary_path, output_metadata)
        encoders = image.create_encoders(temporary_path)
        yield image.schedule.create_encoder(encoders)
        image.run_later_passes(temporary_path, encoders, create_pass_function(self._context, self.options.memory))
        ome = image.describe_multiscales(get_image_name(self.target), output_metadata.axes)
        ome |= image.describe_channels(temporary_path)
        attributes = {CHUNK_COUNT_ATTRIBUTE: count_chunk_files(temporary_path)} if image.encoders[1:] else {}
        image.create_group(temporary_path, ome, attributes)

    @contextlib.contextmanager
    def open_sink(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockSink]:
        """Create the image in `temporary_path`, and yield a sink with which workers write chunk files themselves."""
        with self.open(temporary_path, output_metadata) as encode:
            yield BlockSink(encode, None)

    @contextlib.contextmanager
    def open_for_verification(self, temporary_path: Path) -> Iterator[BlockEncoder]:
        """Yield an encoder that compares blocks with every level in `temporary_path`, as zarr reads them."""
        verifiers = self._image.create_verifiers(temporary_path)
        yield self._image.schedule.create_encoder(verifiers)
        self._image.run_later_passes(
            temporary_path, verifiers, create_pass_function(self._context, self.options.memory)
        )

    def matches_fingerprint(self, fingerprint: str, context: ExecutionContext) -> bool:
        """Return whether the existing image has `fingerprint`, and all of its levels and chunk files."""
        root, encoders = self.target.path, self._image.encoders
        chunk_count = read_node_attributes(root).get(CHUNK_COUNT_ATTRIBUTE)
        if read_node_attributes(root / "0").get(FINGERPRINT_ATTRIBUTE) != fingerprint:
            return False
        if len(encoders) == 1:
            return has_all_chunks(encoders[0], root / "0", context)
        has_levels = all(is_array_node(root / str(level)) for level in range(len(encoders)))
        return has_levels and chunk_count == count_chunk_files(root)
