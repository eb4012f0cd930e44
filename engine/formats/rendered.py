"""The writers of PNG frames and MP4 video, which store display colors instead of the values."""

import contextlib
import json
import math
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import imagecodecs
import numpy as np

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import (
    COLOR_BAR,
    SCALE_BAR,
    TIME,
    BlockEncoder,
    ColorBar,
    ExportOptions,
    MismatchError,
    Writer,
    require_equal,
)
from slabcut.engine.formats.fingerprint import FINGERPRINT_ATTRIBUTE
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formatting import escape_text, format_count, format_dtype, format_shape
from slabcut.engine.model.casting import convert_values
from slabcut.engine.model.image_axes import ImageAxes, choose_image_axes
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, Slices

if TYPE_CHECKING:
    from slabcut.engine.formats.footer import Footer, FrameStamper

_MAX_PIXEL_COUNT = 2**25
_MAX_VIDEO_EXTENT = 8192
_PNG_HEADER_BYTES = 33
_PNG_TRAILER = b"IEND\xaeB`\x82"
_DEFAULT_FPS = 25
_VIDEO_BYTES_PER_PIXEL = 0.08  # approximate: the size depends on motion, which a small sample cannot measure


def _get_default_image_axes(expression: ArrayExpression) -> ImageAxes:
    """Return the image axes of `expression`. A channel axis is color if its extent is 3 or 4, and otherwise frames."""
    axes = choose_image_axes(expression.shape, expression.layout)
    return (
        axes if axes.channel is not None and expression.shape[axes.channel] in (3, 4) else axes._replace(channel=None)
    )


def _require_unambiguous_rendering(expression: ArrayExpression, axes: ImageAxes) -> None:
    """Raise `SlabcutError` if rendering `expression` on `axes` would guess its channel axis or its signedness."""
    if axes.channel is not None and not expression.layout.has_channel:
        raise SlabcutError(
            f"The last axis of {format_shape(expression.shape)} may hold colors. Give a layout to say so."
        )
    scaling = expression.source.metadata.scaling
    if scaling and scaling.is_unsigned and not expression.has_explicit_value_mode:
        raise SlabcutError("The values are unsigned, but stored with a sign. Choose --values physical to render them.")


class _RenderedWriter(Writer):
    """A writer of images. `self.expression` has the image axes last, and its other axes index frames in C order."""

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Transpose `expression` so that its image axes are last, and take the levels or rendering from `options`.

        Raise `SlabcutError` if the levels are invalid, the channel axis or the signedness would be a guess, or
        the source lacks what an annotation shows.
        """
        self._rendering = options.rendering
        axes = self._rendering.axes if self._rendering else _get_default_image_axes(expression)
        if not self._rendering:
            _require_unambiguous_rendering(expression, axes)
        displayed_axes = [axis for axis in axes if axis is not None]
        frame_axes = [axis for axis in range(expression.ndim) if axis not in displayed_axes]
        super().__init__(expression.select_axes([*frame_axes, *displayed_axes]), target, options)
        self._frame_grid_shape = self.expression.shape[: len(frame_axes)]
        self._image_shape = self.expression.shape[len(frame_axes) :]
        self._frame_count = math.prod(self._frame_grid_shape)
        self._levels = _parse_levels(options) or ((0.0, 255.0) if expression.dtype == np.uint8 else None)
        self.block_unit = (*[1] * len(self._frame_grid_shape), *self._image_shape)
        frames_text = f"{format_count(self._frame_count, 'frame')} of {format_shape(self._image_shape[:2])}"
        self.summary = f"{target.suffix[1:].upper()} ({frames_text}, rendered for display: colors, not the values)"
        self._footer: Footer | None = None
        self._stamper: FrameStamper | None = None
        if options.annotate:
            from slabcut.engine.formats import footer  # Pillow is needed only here

            if TIME in options.annotate:
                self._stamper = footer.FrameStamper(self.expression, len(frame_axes))
            if SCALE_BAR in options.annotate:
                footer.find_column_spacing(self.expression, len(frame_axes) + 1, may_read=False)

    @staticmethod
    def get_unsupported_reason(expression: ArrayExpression) -> str | None:
        """Return why `expression` cannot be rendered (its dtype, no image plane, or too many pixels), or None."""
        if expression.dtype.kind not in "biuf":
            return f"Images are rendered from real numbers, not from {format_dtype(expression.dtype)}."
        plane = _get_default_image_axes(expression).plane_axes
        if len(plane) < 2 or not expression.nbytes:
            return f"Images need rows and columns, and the result is {format_shape(expression.shape)}."
        if expression.shape[plane[0]] * expression.shape[plane[1]] > _MAX_PIXEL_COUNT:
            return f"An image has at most {_MAX_PIXEL_COUNT:,} pixels. Crop it, or select with a step."
        return None

    def prepare(self, context: ExecutionContext) -> None:
        """Measure the data's valid range as the levels, unless levels or a rendering are set. Lay out the footer."""
        if self._rendering is None and self._levels is None:
            self._levels = reader.compute_valid_range(self.expression, context, self.options.memory)
        if annotate := self.options.annotate:
            from slabcut.engine.formats import footer

            column_axis = len(self._frame_grid_shape) + 1
            spacing = (
                footer.find_column_spacing(self.expression, column_axis, may_read=True)
                if SCALE_BAR in annotate
                else None
            )
            color_bars = self._create_color_bars() if COLOR_BAR in annotate else ()
            self._footer = footer.Footer(self._image_shape, self._stamper, color_bars, spacing)

    def _create_color_bars(self) -> tuple[ColorBar, ...]:
        """Return the color bars of the rendering, or else a gray one. It has a unit only if the values are physical."""
        if self._rendering:
            return self._rendering.color_bars
        metadata, grays = self.expression.source.metadata, np.arange(256, dtype=np.uint8)[:, None].repeat(3, axis=1)
        is_scaled = (
            metadata.scaling or metadata.physical_error or any(cast.rule == "scale" for cast in self.expression.casts)
        )
        return (ColorBar(grays, self._levels or (0, 1), "" if is_scaled else escape_text(metadata.unit)),)

    def _format_comment(self, output_metadata: OutputMetadata) -> str:
        """Return the comment that marks the output as rendered, with its levels and the provenance attributes."""
        settings_text = (
            self._rendering.description if self._rendering else "levels {:g} to {:g}".format(*self._levels or ())
        )
        keys = ("slabcut_source", "slabcut_recipe", FINGERPRINT_ATTRIBUTE)
        provenance = json.dumps(
            {key: output_metadata.attributes[key] for key in keys if key in output_metadata.attributes}
        )
        return f"Rendered by slabcut for showing, with {settings_text}. These are not the data's values. {provenance}"

    def _render_image(self, image: Array) -> Array:
        """Return the values of one frame, `image`, as uint8 pixels."""
        if self._rendering:
            return self._rendering.render(image)
        levels = self._levels or (float(np.nanmin(image, initial=0)), float(np.nanmax(image, initial=1)))
        bands = np.array_split(image, 1 + image.size // 2**18)  # a cast needs several times its input's memory
        return np.concatenate([convert_values(band, np.dtype("u1"), "scale", levels) for band in bands])

    def _iter_frames(self, slices: Slices, values: Array) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Yield the frame index and the rendered pixels of each frame in the block `values` at `slices`."""
        for index in np.ndindex(values.shape[: len(self._frame_grid_shape)]):
            frame_index = tuple(axis_slice.start + offset for axis_slice, offset in zip(slices, index, strict=False))
            pixels = self._render_image(values[index])
            yield frame_index, self._footer.attach_to(pixels, frame_index) if self._footer else pixels


class PngWriter(_RenderedWriter):
    """Writes a single image to OUT.png, or several images into the new directory OUT_frames."""

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Set up the rendering of `expression`. With several frames, the target becomes the directory OUT_frames."""
        super().__init__(expression, target, options)
        self.is_directory = self._frame_count > 1
        if self.is_directory:
            self.target = replace(target, path=target.frames_directory)

    def check_existing_output(self) -> bool:
        """Return False, since a single PNG is replaced. Raise `SlabcutError` for a frames directory, which never is."""
        if self.is_directory:
            name = escape_text(str(self.target.path))
            raise SlabcutError(
                f"The directory {name} exists, and is never replaced. Remove it, or choose another name."
            )
        return False

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the size of `sample` rendered as one PNG, or its element count if it lacks some channels."""
        image = sample.reshape(-1, *sample.shape[len(self._frame_grid_shape) + 1 :])
        if image.shape[2:] != self._image_shape[2:]:
            return sample.size
        return len(imagecodecs.png_encode(self._render_image(image), level=1))

    def matches_fingerprint(self, fingerprint: str, context: ExecutionContext) -> bool:
        """Return whether every frame's PNG is complete and contains `fingerprint`. A missing one raises `OSError`."""
        paths = (self._get_frame_path(self.target.path, index) for index in np.ndindex(self._frame_grid_shape))
        return all(png.endswith(_PNG_TRAILER) and fingerprint.encode() in png for png in map(Path.read_bytes, paths))

    def _get_frame_path(self, output_path: Path, index: tuple[int, ...]) -> Path:
        """Return the path of the frame at `index` in the output file or directory `output_path`."""
        index_texts = (
            f"{axis_index:0{max(4, len(str(extent)))}}"
            for axis_index, extent in zip(index, self._frame_grid_shape, strict=True)
            if extent > 1
        )
        return output_path / f"{'_'.join(index_texts)}.png" if self.is_directory else output_path

    @contextlib.contextmanager
    def open(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockEncoder]:
        """Yield an encoder that writes each frame as a PNG at or in `temporary_path`, with a provenance comment."""
        text = b"tEXtComment\0" + self._format_comment(output_metadata).encode("ascii", "backslashreplace")
        comment = struct.pack(">I", len(text) - 4) + text + struct.pack(">I", zlib.crc32(text))

        def encode(slices: Slices, values: Array) -> None:
            """Render each frame of the block `values` at `slices`, and write its PNG file with the comment."""
            for index, pixels in self._iter_frames(slices, values):
                png = bytes(imagecodecs.png_encode(pixels, level=1))
                self._get_frame_path(temporary_path, index).write_bytes(
                    png[:_PNG_HEADER_BYTES] + comment + png[_PNG_HEADER_BYTES:]
                )

        yield encode

    @contextlib.contextmanager
    def open_for_verification(self, temporary_path: Path) -> Iterator[BlockEncoder]:
        """Yield an encoder that renders each frame again and compares it with its PNG at or in `temporary_path`."""

        def verify_block(slices: Slices, values: Array) -> None:
            """Raise `MismatchError` unless each rendered frame of `values` equals its decoded PNG file."""
            for index, pixels in self._iter_frames(slices, values):
                require_equal(
                    imagecodecs.png_decode(self._get_frame_path(temporary_path, index).read_bytes()), pixels, slices
                )

        yield verify_block


class Mp4Writer(_RenderedWriter):
    """Writes H.264 in YUV 4:2:0, which every player supports. An odd extent repeats its last row or column."""

    requires_order = True

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Set up the rendering and the frame rate.

        Raise `UsageError` unless `fps` is from 0.01 to 1000.
        """
        super().__init__(expression, target, options)
        fps = _DEFAULT_FPS if options.fps is None else options.fps
        if not isinstance(fps, int | float) or not 0.01 <= fps <= 1000:
            raise UsageError(f"`fps` must be from 0.01 to 1000 frames per second; got {fps!r}.")
        self._frame_rate = Fraction(fps).limit_denominator(1001)

    @property
    def _video_shape(self) -> tuple[int, ...]:
        """The even height and width of the video, with the footer. Call `prepare` first."""
        return tuple(
            extent + extent % 2 for extent in (self._footer.frame_shape if self._footer else self._image_shape[:2])
        )

    @staticmethod
    def get_unsupported_reason(expression: ArrayExpression) -> str | None:
        """Return why `expression` cannot be a video (not renderable, too large, or no PyAV), or None if it can."""
        if reason := _RenderedWriter.get_unsupported_reason(expression):
            return reason
        if max(expression.shape[axis] for axis in _get_default_image_axes(expression).plane_axes) > _MAX_VIDEO_EXTENT:
            return f"A video's sides are at most {_MAX_VIDEO_EXTENT} pixels. Crop it, or select with a step."
        return None if find_spec("av") else "MP4 needs PyAV. Run `pip install av`, or install slabcut's extra 'video'."

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the pixel count of `sample` times a fixed number of bytes per pixel, without encoding it."""
        return sample.size / math.prod(self._image_shape[2:]) * _VIDEO_BYTES_PER_PIXEL

    def _to_padded_rgb(self, pixels: Array) -> Array:
        """Return the gray, RGB or RGBA `pixels` as RGB, padded to an even height and width."""
        rgb = np.broadcast_to(np.atleast_3d(pixels)[..., :3], (*pixels.shape[:2], 3))
        return np.pad(rgb, [(0, extent % 2) for extent in pixels.shape[:2]] + [(0, 0)], "edge")

    @contextlib.contextmanager
    def open(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockEncoder]:
        """Create an H.264 video at `temporary_path`, and yield an encoder that renders and appends frames.

        The video's comment has the provenance. The codec is flushed on success. PyAV's errors are raised as `OSError`.
        """
        import av

        def store_frames(images: list[Array]) -> None:
            """Encode each of `images` as RGB padded to an even size, and append it to the video."""
            for pixels in images:
                video.mux(stream.encode(av.VideoFrame.from_ndarray(self._to_padded_rgb(pixels), format="rgb24")))

        with _translate_errors(), av.open(str(temporary_path.absolute()), "w", format="mp4") as video:
            video.metadata["comment"] = self._format_comment(output_metadata)
            # x264's lookahead would buffer several copies each of dozens of frames.
            settings = {
                "crf": "18",
                "preset": "veryfast",
                "tune": "zerolatency",
                "x264-params": "colormatrix=smpte170m",
            }
            stream = video.add_stream("libx264", rate=self._frame_rate, options=settings)
            codec = stream.codec_context
            (codec.height, codec.width), codec.pix_fmt = self._video_shape, "yuv420p"
            yield lambda slices, values: partial(
                store_frames, [pixels for _, pixels in self._iter_frames(slices, values)]
            )
            video.mux(stream.encode())

    @contextlib.contextmanager
    def open_for_verification(self, temporary_path: Path) -> Iterator[BlockEncoder]:
        """Yield an encoder that checks only that each frame decodes at the right size, since the codec is lossy."""
        import av

        def verify_frames(slices: Slices, values: Array) -> None:
            """Decode the next frame for each image in `values`.

            Raise `MismatchError` if it is missing or has another size.
            """
            for _ in range(values.size // math.prod(self._image_shape)):
                frame: Any = next(frames, None)
                if frame is None or (frame.height, frame.width) != self._video_shape:
                    raise MismatchError(slices)

        with _translate_errors(), av.open(str(temporary_path.absolute())) as video:
            frames = video.decode(video=0)
            yield lambda slices, values: partial(verify_frames, slices, values)

    def matches_fingerprint(self, fingerprint: str, context: ExecutionContext) -> bool:
        """Return whether the existing video has frames, and `fingerprint` in its comment."""
        import av

        with av.open(str(self.target.path.absolute())) as video:
            # The frame index and the comment are written last, so a truncated file has neither.
            return bool(video.streams.video[0].frames) and fingerprint in video.metadata["comment"]


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert PyAV's errors to `OSError`."""
    import av

    try:
        yield
    except av.FFmpegError as error:
        raise error if isinstance(error, OSError) else OSError(str(error)) from None


def _parse_levels(options: ExportOptions) -> tuple[float, float] | None:
    """Return `options.levels` as (low, high), or None if it is not set. Raise `UsageError` if it is invalid."""
    if options.levels is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        low, high = map(float, options.levels)
        if low < high and math.isfinite(high - low) and not options.rendering:
            return low, high
    raise UsageError(f"`levels` must be two finite, increasing numbers, without `rendering`; got {options.levels!r}.")
