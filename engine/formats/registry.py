"""Creates the writer for an output, and rejects what its format does not support before any data is read."""

import importlib
import math
import os
from dataclasses import replace
from typing import Any

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.execution import reader
from slabcut.engine.execution.scheduler import compute_chunk_extents
from slabcut.engine.expression import ArrayExpression, CastStage
from slabcut.engine.formats.base import ExportOptions, Writer
from slabcut.engine.formats.compression import parse_compression
from slabcut.engine.formats.ome import get_ome_letters
from slabcut.engine.formats.output_spec import (
    CSV,
    FORMATS,
    HDF5,
    OME_ZARR,
    PACKED,
    OutputFormat,
    OutputSpec,
    parse_output_spec,
)
from slabcut.engine.runtime.blocks import grow_block_shape
from slabcut.engine.runtime.context import ExecutionContext

_SAMPLE_BYTES = 2**19
_SAMPLE_FRACTIONS = (0.15, 0.5, 0.85)


def get_writer_class(format: OutputFormat) -> type[Writer]:
    """Import and return the writer class of `format`."""
    writer_class: type[Writer] = import_class(format.writer_path)
    return writer_class


def import_class(class_path: str) -> Any:
    """Import and return "module:Class" of this package. A short command is mostly start-up, and needs only one."""
    module_name, _, class_name = class_path.partition(":")
    return getattr(importlib.import_module(f"slabcut.engine.formats.{module_name}"), class_name)


def get_unsupported_reasons(expression: ArrayExpression) -> dict[OutputFormat, str | None]:
    """Return, for each format, why it cannot store `expression`, or None if it can."""
    return {format: get_writer_class(format).get_unsupported_reason(expression) for format in FORMATS}


def find_supported_layout(expression: ArrayExpression, format: OutputFormat) -> str | None:
    """Return the layout to which `expression` must be transposed for `format`, or None if that would not help."""
    writer_class, letters = get_writer_class(format), get_ome_letters(expression)
    get_reason = writer_class.get_unsupported_reason
    order = [letters.index(letter) for letter in writer_class.axis_order if letter in letters]
    if len(order) != expression.ndim or not get_reason(expression):
        return None
    transposed = expression.select_axes(order)
    return None if get_reason(transposed) else transposed.layout


def requires_value_mode(expression: ArrayExpression, format: OutputFormat) -> bool:
    """Return whether `format` would lose the scaling of `expression`, so the user must choose stored or physical."""
    scaling = expression.source.metadata.scaling
    if scaling is None or expression.has_explicit_value_mode or format.is_rendered:
        return False
    if scaling.is_unsigned and expression.casts:
        return True
    return not (format.supports_scaling and scaling.is_uniform) and all(
        cast.rule != "scale" for cast in expression.casts
    )


def resolve_format(target: OutputSpec, options: ExportOptions) -> OutputFormat:
    """Return the format that `target` and `options` select. Raise `UsageError` if it does not support an option."""
    format = PACKED if options.packed and target.format is HDF5 else target.format
    codec = None if options.compression is None else parse_compression(options.compression)[0]
    supported_codecs = format.compressions or ("none",) * (format.default_compression == "none")
    if codec and format.compressions and codec not in supported_codecs:
        raise UsageError(f"`compression` for {format.name} must be one of {', '.join(supported_codecs)}; got {codec}.")
    unsupported_options = {
        "compression": codec and codec not in supported_codecs,
        "chunks": options.chunks is not None and not format.supports_chunks,
        "pyramid": (options.pyramid or options.pyramid_method) and not format.supports_pyramid,
        "shards": options.shards and not format.is_directory_store,
        "OME-Zarr version": options.ome_version and format is not OME_ZARR,
        "packing": options.packed and format is not PACKED,
        "path after '::'": target.dataset_path and not format.supports_dataset_paths,
        "levels or rendering": (options.levels is not None or options.rendering) and not format.is_rendered,
        "annotations": options.annotate and not format.is_rendered,
        "header": options.header and format is not CSV,
        "frame rate": options.fps is not None and not format.supports_fps,
    }
    if option_names := [name for name, is_set in unsupported_options.items() if is_set]:
        raise UsageError(f"The format {format.name} takes no {' and no '.join(option_names)}.")
    if options.pyramid_method and not options.pyramid:
        raise UsageError("`pyramid_method` needs `pyramid`, the number of levels or auto.")
    if options.shards and options.ome_version == "0.4":
        raise UsageError("OME-Zarr 0.4 uses Zarr 2, which has no `shards`.")
    return format


def create_writer(expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> Writer:
    """Return the writer of `expression` for `target`. Raise `SlabcutError` if the format cannot store it."""
    format = resolve_format(target, options)
    if reason := get_writer_class(format).get_unsupported_reason(expression):
        reasons = get_unsupported_reasons(expression)
        suffixes = ", ".join(dict.fromkeys(other.suffixes[0] for other in FORMATS if not reasons[other]))
        raise SlabcutError(f"{reason} Formats that can hold it: {suffixes}." if suffixes else reason)
    validate_value_mode(expression, format)
    return get_writer_class(format)(expression, target, options)


def validate_value_mode(expression: ArrayExpression, format: OutputFormat) -> None:
    """Raise `SlabcutError` if `format` would lose the scaling of `expression`, and no value mode was chosen."""
    if requires_value_mode(expression, format):
        scaling = expression.source.metadata.scaling
        lossy_step = "a change of type" if format.supports_scaling else format.name
        if scaling and not scaling.is_uniform:
            lossy_step = "the output, which cannot store per-element factors or offsets,"
        raise SlabcutError(
            f"{expression.source.metadata.name} holds scaled numbers, and {lossy_step} would lose the scaling. "
            "Choose --values stored for the unscaled numbers, or --values physical to apply the scaling."
        )


def estimate_output_bytes(
    expression: ArrayExpression, output: str | os.PathLike[str], options: ExportOptions, context: ExecutionContext
) -> int:
    """Return the approximate size of `output`, extrapolated from three small samples of `expression`."""
    writer = create_writer(expression, parse_output_spec(output), options)
    expression, itemsize = writer.expression, expression.dtype.itemsize
    if not expression.nbytes:
        return 0
    # A sample stays within one source chunk if that is large enough, so that little is decoded.
    sample_shape = grow_block_shape(
        (1,) * expression.ndim, expression.shape, itemsize, _SAMPLE_BYTES, compute_chunk_extents(expression)
    )
    sample_shape = grow_block_shape(sample_shape, expression.shape, itemsize, _SAMPLE_BYTES // 8)
    stored_bytes = 0.0
    for fraction in _SAMPLE_FRACTIONS:
        axis_pairs = zip(sample_shape, expression.shape, strict=True)
        bounds = ((int(fraction * (extent // length)) * length, length) for length, extent in axis_pairs)
        sample = expression.crop(tuple(slice(start, start + length) for start, length in bounds))
        stored_bytes += writer.estimate_stored_bytes(reader.read(_restrict_cast_ranges(sample), context))
    return round(stored_bytes * math.prod(expression.shape) / (len(_SAMPLE_FRACTIONS) * math.prod(sample_shape)))


def _restrict_cast_ranges(sample: ArrayExpression) -> ArrayExpression:
    """Return `sample` with casts that measure their range on `sample` alone, instead of on all of the data."""
    restricted = replace(sample, stages=())
    for stage in sample.stages:
        restricted_stage = (
            replace(stage, input_expression=replace(restricted, dtype=stage.input_expression.dtype))
            if isinstance(stage, CastStage)
            else stage
        )
        restricted = replace(restricted, stages=(*restricted.stages, restricted_stage))
    return restricted
