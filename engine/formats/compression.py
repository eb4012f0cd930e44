"""Parses the `compression` option and converts it to HDF5 filters."""

import re
from collections.abc import Sequence

from slabcut.engine.codecs.pipeline import Filter, FilterId
from slabcut.engine.errors import UsageError
from slabcut.engine.formats.output_spec import COMPRESSIONS

_CODEC_LEVELS = {"gzip": (range(10), 4), "zstd": (range(1, 23), 3)}
_LOSSLESS_FILTER_IDS = {
    *(FilterId.SHUFFLE, FilterId.FLETCHER32, FilterId.DEFLATE, FilterId.LZF, FilterId.LZ4),
    *(FilterId.ZSTD, FilterId.BITSHUFFLE, FilterId.BLOSC, FilterId.BZIP2),
}
_BITSHUFFLE_WITH_LZ4 = Filter(FilterId.BITSHUFFLE, (0, 0, 0, 0, 2))


def parse_compression(compression: str, default_zstd_level: int | None = None) -> tuple[str, int]:
    """Return the codec name and level of `compression`, such as "gzip:6". A codec without levels has level 0.

    An omitted level is the codec's default, which `default_zstd_level` overrides for zstd. Raise `UsageError` for an
    unknown codec or an invalid level.
    """
    match = isinstance(compression, str) and re.fullmatch(r"\s*(\w+)\s*(?::\s*([0-9]{1,9})\s*)?", compression.lower())
    if not match or match[1] not in COMPRESSIONS or (match[2] and match[1] not in _CODEC_LEVELS):
        raise UsageError(
            f"`compression` must be none, gzip[:LEVEL], lz4, zstd[:LEVEL] or bitshuffle; got {compression!r}."
        )
    codec_name = match[1]
    valid_levels, default_level = _CODEC_LEVELS.get(codec_name, (range(1), 0))
    level = int(match[2] or (codec_name == "zstd" and default_zstd_level) or default_level)
    if level not in valid_levels:
        raise UsageError(f"The {codec_name} level must be from {valid_levels[0]} to {valid_levels[-1]}; got {level}.")
    return codec_name, level


def create_filters(compression: str, itemsize: int) -> list[Filter]:
    """Return the HDF5 filters that implement `compression` for elements of `itemsize` bytes."""
    codec_name, level = parse_compression(compression)
    if codec_name not in _CODEC_LEVELS:
        return {"none": [], "lz4": [Filter(FilterId.LZ4)], "bitshuffle": [_BITSHUFFLE_WITH_LZ4]}[codec_name]
    codec_filter = Filter(FilterId.DEFLATE if codec_name == "gzip" else FilterId.ZSTD, (level,))
    return [Filter(FilterId.SHUFFLE), codec_filter] if itemsize > 1 else [codec_filter]


def inherit_filters(source_filters: Sequence[Filter], itemsize: int) -> list[Filter]:
    """Return `source_filters` if all are lossless and valid for any dtype and chunk shape, and otherwise gzip."""
    return list(source_filters) if all(map(_is_lossless, source_filters)) else create_filters("gzip", itemsize)


def _is_lossless(filter_spec: Filter) -> bool:
    """Return whether `filter_spec` is known to be lossless. For Blosc2 that depends on its codec and shuffle."""
    match filter_spec:
        case Filter(FilterId.BLOSC2, (_, _, _, _, _, shuffle, codec, *_)):
            return shuffle <= 2 and codec <= 5  # higher IDs are Blosc2's lossy filters and plug-ins
    return filter_spec.id in _LOSSLESS_FILTER_IDS


def get_creation_values(filter_spec: Filter) -> tuple[int, ...]:
    """Return the values of the stored `filter_spec` without those that libhdf5 adds, such as the element size."""
    match filter_spec.id:
        case FilterId.SHUFFLE | FilterId.LZF:
            return ()
        case FilterId.BITSHUFFLE:
            return filter_spec.values[3:]
        case FilterId.BLOSC2:
            return filter_spec.values[:7]
    return filter_spec.values
