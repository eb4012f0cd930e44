"""The TIFF writer, which uses tifffile for the file structure."""

import contextlib
import math
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.config import config
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions, MismatchError, Writer, require_equal
from slabcut.engine.formats.chunks import to_byte_array
from slabcut.engine.formats.compression import parse_compression
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.ome import get_ome_letters
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.raw import RawArrayFile, compute_raw_block_unit
from slabcut.engine.formats.tiff.metadata import (
    get_default_settings,
    get_dual_description_settings,
    get_hyperstack_order,
    get_imagej_settings,
)
from slabcut.engine.formatting import escape_text, format_dtype, format_shape
from slabcut.engine.runtime.blocks import iter_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, Shape, Slices

MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**26  # with a margin for the metadata
_PAGE_HEADER_BYTES = 512
_MAX_SAMPLES_PER_PIXEL = 2**16 - 1
_IMAGE_DESCRIPTION_TAG = 270
_IMAGEJ_TYPES = ("i1", "i2", "i4", "u1", "u2", "u4", "f4")


class TiffWriter(Writer):
    """Writes a TIFF, as an ImageJ hyperstack where possible. Compressed strips are stored in order."""

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Choose the codec, the strip shape and BigTIFF, and transpose `expression` if it is an ImageJ hyperstack."""
        self._permutation = self._get_permutation(expression)
        """The result axis for each axis of the file, or None unless the file is a hyperstack."""
        expression = expression.select_axes(self._permutation) if self._permutation else expression
        super().__init__(expression, target, options)
        self._axes = _get_tiff_axes(expression)
        self._codec, self._level = parse_compression(options.compression or "none")
        self._dtype = np.dtype(expression.dtype.newbyteorder("<").str)
        self._samples_per_pixel = get_samples_per_pixel(expression)
        self._row_axis = row_axis = self._get_effective_rank() - 2 - (self._samples_per_pixel > 1)
        row_bytes = math.prod(expression.shape[row_axis + 1 :]) * self._dtype.itemsize
        self._strip_shape = (
            *[1] * row_axis,
            min(expression.shape[row_axis], max(1, config.tiff_strip_bytes // row_bytes)),
            *expression.shape[row_axis + 1 :],
        )
        self.requires_order = self._codec != "none"
        self.block_unit = self._strip_shape if self.requires_order else compute_raw_block_unit(expression)
        # Incompressible data grows slightly when it is compressed.
        max_bytes = (
            expression.nbytes * (1.01 if self.requires_order else 1)
            + math.prod(expression.shape[:row_axis]) * _PAGE_HEADER_BYTES
        )
        self._is_bigtiff = max_bytes > MAX_CLASSIC_TIFF_BYTES
        is_reordered = self._permutation is not None and self._permutation != sorted(self._permutation)
        self.summary = self._format_summary(
            *[f"reordered to {escape_text(expression.layout)} for ImageJ"] * is_reordered
        )

    def _format_summary(self, *details: str) -> str:
        """Return the format with its codec, BigTIFF if it is used, and `details`."""
        codec = "uncompressed" if self._codec == "none" else f"{self._codec} {self._level}"
        return f"{self.target.format.name} ({', '.join([codec, *['BigTIFF'] * self._is_bigtiff, *details])})"

    @staticmethod
    def get_unsupported_reason(expression: ArrayExpression) -> str | None:
        """Return why TIFF cannot store `expression` (its dtype, or a shape that is no image), or None if it can."""
        if expression.dtype.kind not in "iufc" or expression.dtype.char in "gG":
            return f"TIFF has no standard type for {format_dtype(expression.dtype)}."
        if expression.ndim < 2 or not expression.nbytes or max(expression.shape) >= 2**32:
            return f"TIFF holds images of rows and columns, and the result is {format_shape(expression.shape)}."
        return None

    @staticmethod
    def _get_permutation(expression: ArrayExpression) -> list[int] | None:
        """Return the permutation that makes `expression` an ImageJ hyperstack, or None if it is written as it is."""
        axes, shape = _get_tiff_axes(expression), expression.shape
        # Of pixels with several samples, ImageJ reads stacks only in 8-bit RGB and RGBA. Others get a page per channel.
        is_rgb = expression.dtype == np.uint8 and shape[-1] in (3, 4)
        is_single_image = axes == "YX" or (axes == "YXS" and (is_rgb or shape[-1] == 3))
        if is_single_image or expression.dtype.str[1:] not in _IMAGEJ_TYPES:
            return None
        order = list(range(len(axes)))
        page_order = None
        if axes.endswith("S") and not is_rgb:
            axes, order = axes[:-3] + "CYX", [*order[:-3], order[-1], *order[-3:-1]]
            # Axes that ImageJ lacks, such as N, come first and count as frames.
            page_order = sorted(range(len(axes)), key=lambda axis: "TZCYX".find(axes[axis]))
        page_order = get_hyperstack_order(axes, tuple(shape[axis] for axis in order)) or page_order
        return page_order and [order[axis] for axis in page_order]

    def _get_effective_rank(self) -> int:
        """Return the rank without trailing axes of length 1, which tifffile records only in the description."""
        if self._permutation:
            return self.expression.ndim if self._samples_per_pixel > 1 else self._axes.index("X") + 1
        return max([2, *(axis + 1 for axis, extent in enumerate(self.expression.shape) if extent > 1)])

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the size of `sample` compressed as one strip, or its raw size if the output is uncompressed."""
        return sample.nbytes if self._codec == "none" else len(self._compress_strip(sample))

    def _get_metadata_settings(self, output_metadata: OutputMetadata, axes: str) -> dict[str, Any]:
        """Return the `tifffile.imwrite` arguments that store `output_metadata` and the axis letters `axes`."""
        is_imagej_compatible = not self._is_bigtiff and self._codec != "zstd" and self._samples_per_pixel in (1, 3)
        imagej_settings = (
            get_imagej_settings(output_metadata, axes, self.expression.shape, self._dtype)
            if is_imagej_compatible
            else None
        )
        if not imagej_settings and self._permutation:
            return get_dual_description_settings(output_metadata, axes, self.expression.shape)
        is_volume = not axes and self.expression.ndim == 3 and all(axis.voxel_size for axis in output_metadata.axes)
        if is_volume and self.expression.shape[-1] > 1 and self._dtype.str[1:] in _IMAGEJ_TYPES:
            return get_dual_description_settings(output_metadata, "ZYX", self.expression.shape)
        if not axes and math.prod(self.expression.shape) == 1:  # tifffile cannot read these axes unless they are named
            axes = "Q" * self.expression.ndim
        return imagej_settings or get_default_settings(output_metadata, axes, self._row_axis)

    @contextlib.contextmanager
    def open(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockEncoder]:
        """Create the TIFF with `output_metadata` at `temporary_path`, and yield the encoder for its blocks.

        Compressed strips go in order to a writer thread. Uncompressed blocks are written in place, in any order.
        """
        if order := self._permutation:
            output_metadata = output_metadata._replace(axes=tuple(output_metadata.axes[axis] for axis in order))
        write = partial(_write_tiff, temporary_path, byteorder="<", bigtiff=self._is_bigtiff)
        write = partial(write, **self._get_page_settings(self.expression.shape))
        write = partial(write, **self._get_metadata_settings(output_metadata, self._axes))
        if self.requires_order:
            with start_writer_thread(partial(write, rowsperstrip=self._strip_shape[self._row_axis])) as push_strips:
                yield lambda slices, values: partial(
                    push_strips, [self._compress_strip(strip) for strip in self._iter_strips(values)]
                )
            return
        data_offset, _ = write(returnoffset=True)
        with temporary_path.open("rb+") as file:
            yield RawArrayFile(file, data_offset, self.expression.shape, self._dtype).encode_block

    def _get_page_settings(self, shape: Shape) -> dict[str, Any]:
        """Return the tifffile arguments for the pixel format and the codec of an image of `shape`."""
        is_color = self._samples_per_pixel == 3 or (self._samples_per_pixel == 4 and self._dtype == np.uint8)
        return {
            "shape": shape,
            "dtype": self._dtype,
            "photometric": "rgb" if is_color else "minisblack",
            "planarconfig": "contig" if self._samples_per_pixel > 1 else None,
            "compression": {"gzip": "zlib", "zstd": "zstd"}.get(self._codec),
            "software": "slabcut",
        }

    def _iter_strips(self, values: Array) -> Iterator[Array]:
        """Yield the strips of the block `values`, in file order."""
        return (values[strip_slices] for strip_slices in iter_blocks(values.shape, self._strip_shape))

    def _compress_strip(self, strip: Array) -> bytes:
        """Return the little-endian bytes of `strip`, compressed with the output's codec (zlib or zstd) and level."""
        from slabcut.engine.codecs.streams import compress_stream

        codec = Codec.ZLIB if self._codec == "gzip" else Codec.ZSTD
        return compress_stream(codec, self._level, to_byte_array(strip.astype(self._dtype, copy=False)))

    @contextlib.contextmanager
    def open_for_verification(self, temporary_path: Path) -> Iterator[BlockEncoder]:
        """Yield an encoder that compares blocks with the TIFF `temporary_path`. A difference raises `MismatchError`."""
        with tifffile.TiffFile(temporary_path) as tiff, temporary_path.open("rb") as file:
            series = tiff.series[0]
            squeezed_shapes = [
                [extent for extent in shape if extent != 1] for shape in (series.shape, self.expression.shape)
            ]
            if squeezed_shapes[0] != squeezed_shapes[1]:
                raise MismatchError
            if not self.requires_order:
                data_offset = series.keyframe.dataoffsets[0]
                yield RawArrayFile(file, data_offset, self.expression.shape, series.dtype).verify_block
                return
            strips = (
                strip
                for page in series
                for strip, _, _ in page.segments(maxworkers=1, buffersize=config.tiff_strip_bytes)
            )

            def compare_strips(slices: Slices, values: Array) -> None:
                """Raise `MismatchError` for `slices` unless the file's next strips equal those of `values`."""
                for strip in self._iter_strips(values):
                    require_equal(np.ravel(next(strips, ())), strip.reshape(-1), slices)

            yield lambda slices, values: partial(compare_strips, slices, values)

    def matches_fingerprint(self, fingerprint: str, context: ExecutionContext) -> bool:
        """Return whether the existing TIFF has the expected size, is not truncated, and records `fingerprint`."""
        with tifffile.TiffFile(self.target.path) as file:
            description = (file.imagej_metadata or {}).get("Info") or file.pages.first.description
            last_page = file.pages[-1]
            data_end = last_page.dataoffsets[-1] + last_page.databytecounts[-1]
            is_complete = file.series[0].size == math.prod(self.expression.shape) and data_end <= file.filehandle.size
            return bool(is_complete and fingerprint in description)


def _write_tiff(path: Path, data: Any = None, *, second_description: str = "", **settings: Any) -> Any:
    """Call `tifffile.imwrite`, and give the first page `second_description` as a second ImageDescription tag."""
    if not second_description:
        return tifffile.imwrite(path, data, **settings)
    # tifffile drops an extra ImageDescription, so it is written under the next tag code and renumbered.
    placeholder_code = _IMAGE_DESCRIPTION_TAG + 1
    result = tifffile.imwrite(path, data, extratags=[(placeholder_code, "s", 0, second_description, True)], **settings)
    with tifffile.TiffFile(path) as tiff:
        tag_offset = tiff.pages.first.tags[placeholder_code].offset
    with path.open("rb+") as file:
        file.seek(tag_offset)
        file.write(_IMAGE_DESCRIPTION_TAG.to_bytes(2, "little"))
    return result


def _get_tiff_axes(expression: ArrayExpression) -> str:
    """Return the layout of `expression` in tifffile's letters, with S for a pixel's samples and Q for other axes."""
    axes = "".join(letter if letter in "TCZYX" else "Q" for letter in get_ome_letters(expression))
    return axes[:-1] + "S" if get_samples_per_pixel(expression) > 1 else axes


def get_samples_per_pixel(expression: ArrayExpression) -> int:
    """Return the number of interleaved channels of `expression`: its last extent if it ends in YXC, and otherwise 1."""
    is_interleaved = get_ome_letters(expression).endswith("YXC") and expression.shape[-1] <= _MAX_SAMPLES_PER_PIXEL
    return expression.shape[-1] if is_interleaved else 1


@contextlib.contextmanager
def start_writer_thread(write: Callable[[Iterator[bytes]], None]) -> Iterator[Callable[[list[bytes]], None]]:
    """Run `write` on its own thread, and yield a function that passes compressed strips to it.

    tifffile pulls strips from an iterator, while an export pushes them. An error of `write` is raised by that function,
    or on exit.
    """
    batches: queue.Queue[list[bytes] | None] = queue.Queue(1)

    def enqueue_batch(batch: list[bytes] | None) -> None:
        """Wait to queue `batch` for the writer thread, or drop it if that thread has ended. None ends the stream."""
        while not write_future.done():
            with contextlib.suppress(queue.Full):
                batches.put(batch, timeout=0.05)
                return

    def push_strips(batch: list[bytes]) -> None:
        """Pass the compressed strips `batch` to the writer thread, and raise its error if it has failed."""
        enqueue_batch(batch)
        if write_future.done():
            write_future.result()

    with ThreadPoolExecutor(1, "slabcut-tiff") as executor:
        write_future = executor.submit(write, (strip for batch in iter(batches.get, None) for strip in batch))
        try:
            yield push_strips
        finally:
            enqueue_batch(None)
    write_future.result()
