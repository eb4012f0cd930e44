"""HDF5 filter lists, and the codec pipelines that slabcut decodes without libhdf5."""

from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from functools import lru_cache
from typing import NamedTuple


class FilterId(IntEnum):
    """The registered IDs of the HDF5 filters that slabcut recognizes."""

    DEFLATE = 1
    SHUFFLE = 2
    FLETCHER32 = 3
    SZIP = 4
    NBIT = 5
    SCALEOFFSET = 6
    BZIP2 = 307
    LZF = 32000
    BLOSC = 32001
    LZ4 = 32004
    BITSHUFFLE = 32008
    ZFP = 32013
    ZSTD = 32015
    BLOSC2 = 32026


class Filter(NamedTuple):
    """One HDF5 filter of a dataset: its ID and its client data `values`."""

    id: int
    values: tuple[int, ...] = ()

    def __str__(self) -> str:
        """Return a display name such as "gzip 4", "bitshuffle + lz4" or "zstd", or "filter N" for an unknown ID."""
        match self:
            case Filter(FilterId.DEFLATE, (level,)):
                return f"gzip {level}"
            case Filter(FilterId.BITSHUFFLE, (_, _, _, _, 2 | 3 as codec, *_)):
                return f"bitshuffle + {BITSHUFFLE_CODECS[codec].name.lower()}"
        return FilterId(self.id).name.lower() if self.id in set(FilterId) else f"filter {self.id}"


class Codec(IntEnum):
    """The compression format of one stream."""

    STORED = 0
    LZ4 = auto()
    ZLIB = auto()
    GZIP = auto()
    ZSTD = auto()
    LZF = auto()
    BLOSC = auto()
    LZ4_FRAME = auto()
    BLOSC2_FRAME = auto()
    BZIP2 = auto()
    SZIP = auto()
    ZFP = auto()


class Framing(Enum):
    """The headers and length prefixes around the streams of a chunk."""

    NONE = auto()
    SIZE_PREFIX = auto()
    LZ4_FILTER = auto()
    BITSHUFFLE = auto()


CHECKSUM_BYTES = 4
DEFAULT_BITSHUFFLE_BLOCK_BYTES = 8192
BITSHUFFLE_CODECS = {0: Codec.STORED, 2: Codec.LZ4, 3: Codec.ZSTD}
_MAX_ENCODED_BYTES = 2**30  # the codecs use 32-bit sizes
_SINGLE_STREAM_CODECS: dict[int, Codec] = {
    FilterId.DEFLATE: Codec.ZLIB,
    FilterId.ZSTD: Codec.ZSTD,
    FilterId.LZF: Codec.LZF,
    FilterId.BLOSC: Codec.BLOSC,
    FilterId.BLOSC2: Codec.BLOSC2_FRAME,
    FilterId.BZIP2: Codec.BZIP2,
}
BLOSC_CONTAINER_CODECS = (Codec.BLOSC, Codec.BLOSC2_FRAME)
_RELATIVE_THROUGHPUTS = {
    **dict.fromkeys((Codec.STORED, Codec.LZ4, *BLOSC_CONTAINER_CODECS), 4),
    Codec.SZIP: 1 / 4,
    Codec.ZFP: 1 / 4,
    Codec.BZIP2: 1 / 32,
}
_DECODE_ONLY_CODECS = (Codec.BLOSC2_FRAME, Codec.SZIP, Codec.ZFP)


@dataclass(frozen=True)
class CodecPipeline:
    """The encoding of a chunk of `chunk_bytes` decoded bytes. The stages were applied in the order of these fields."""

    chunk_bytes: int
    has_inner_checksum: bool = False
    """True if Fletcher32 is the first stage, as in netCDF."""
    shuffle_itemsize: int = 0
    """The element size of the byte shuffle, or 0."""
    codec: Codec = Codec.STORED
    settings: tuple[int, ...] = ()
    """The filter's values, for a codec whose streams are not self-describing."""
    framing: Framing = Framing.NONE
    bitshuffle_itemsize: int = 0
    bitshuffle_block_bytes: int = 0
    """The block size of bitshuffle. The header of a compressed chunk overrides it."""
    has_outer_checksum: bool = False
    """True if Fletcher32 is the last stage, as in h5py."""

    @property
    def decompressed_bytes(self) -> int:
        """The total decompressed size of a chunk's streams, which includes an inner checksum."""
        return self.chunk_bytes + CHECKSUM_BYTES * self.has_inner_checksum

    @property
    def relative_throughput(self) -> float:
        """The approximate decoding throughput of the codec, relative to deflate or Zstandard."""
        return _RELATIVE_THROUGHPUTS.get(self.codec, 1)

    @property
    def may_be_tiled(self) -> bool:
        """True if the blocks of a chunk may be N-dimensional tiles that can be decoded independently."""
        return self.codec is Codec.BLOSC2_FRAME and not (
            self.shuffle_itemsize or self.has_inner_checksum or self.has_outer_checksum
        )

    @property
    def is_divisible(self) -> bool:
        """True if a decoded byte depends only on the stream that covers its offset."""
        return not (self.shuffle_itemsize or self.has_inner_checksum or self.codec is Codec.BLOSC)

    @property
    def is_single_stream(self) -> bool:
        """True if a chunk is normally one LZ4, zlib or Zstandard stream, without a checksum or bitshuffle."""
        has_extra_stages = self.has_inner_checksum or self.has_outer_checksum or self.bitshuffle_itemsize
        return self.codec in (Codec.LZ4, Codec.ZLIB, Codec.ZSTD) and not has_extra_stages


@lru_cache(maxsize=256)
def parse_pipeline(filters: tuple[Filter, ...], chunk_bytes: int, filter_mask: int = 0) -> CodecPipeline | None:
    """Return the pipeline of a chunk of `chunk_bytes` bytes encoded by `filters`, or None if it requires libhdf5.

    Bit i of `filter_mask` is set if filter i was skipped for this chunk.
    """
    remaining = [filter_spec for index, filter_spec in enumerate(filters) if not filter_mask >> index & 1]
    pipeline = CodecPipeline(chunk_bytes)
    if remaining and remaining[-1].id == FilterId.FLETCHER32:
        pipeline, remaining = replace(pipeline, has_outer_checksum=True), remaining[:-1]
    if remaining and remaining[0].id == FilterId.FLETCHER32:
        pipeline, remaining = replace(pipeline, has_inner_checksum=True), remaining[1:]
    if remaining and remaining[0].id == FilterId.SHUFFLE and len(remaining[0].values) == 1:
        itemsize = remaining[0].values[0]
        itemsize = itemsize if 1 < itemsize < pipeline.decompressed_bytes else 0
        pipeline, remaining = replace(pipeline, shuffle_itemsize=itemsize), remaining[1:]
    match remaining:
        case []:
            return pipeline
        case [Filter(FilterId.LZ4)]:
            return replace(pipeline, codec=Codec.LZ4, framing=Framing.LZ4_FILTER)
        case [Filter(FilterId.BITSHUFFLE, values)]:
            return _add_bitshuffle_stage(pipeline, values)
        case [Filter(FilterId.SZIP, (_, _, 8 | 16 | 32 | 64, _) as values)] if not pipeline.has_inner_checksum:
            return replace(pipeline, codec=Codec.SZIP, settings=values)
        case [Filter(FilterId.ZFP, values)]:
            return _add_zfp_stage(pipeline, values)
        case [single_filter] if single_filter.id in _SINGLE_STREAM_CODECS:
            return replace(pipeline, codec=_SINGLE_STREAM_CODECS[single_filter.id])
    return None


def parse_writable_pipeline(filters: tuple[Filter, ...], chunk_bytes: int) -> CodecPipeline | None:
    """Return the pipeline of `filters` if `encode_chunks` supports it for chunks of `chunk_bytes` bytes, else None."""
    pipeline = parse_pipeline(filters, chunk_bytes) if 0 < chunk_bytes <= _MAX_ENCODED_BYTES else None
    return pipeline if pipeline and pipeline.codec not in _DECODE_ONLY_CODECS else None


def get_default_bitshuffle_block_bytes(element_size: int) -> int:
    """Return bitshuffle's default block size in bytes, for elements of `element_size` bytes."""
    return max(128, DEFAULT_BITSHUFFLE_BLOCK_BYTES // element_size // 8 * 8) * element_size


def _add_zfp_stage(pipeline: CodecPipeline, values: tuple[int, ...]) -> CodecPipeline | None:
    """Return `pipeline` with the ZFP filter `values` as its codec, or None if they are unsupported."""
    from slabcut.engine.codecs.zfp import parse_field

    is_valid = (field := parse_field(values)) and field.nbytes == pipeline.decompressed_bytes
    return replace(pipeline, codec=Codec.ZFP, settings=values) if is_valid else None


def _add_bitshuffle_stage(pipeline: CodecPipeline, values: tuple[int, ...]) -> CodecPipeline | None:
    """Return `pipeline` with the stage that the bitshuffle filter `values` describe, or None if they are invalid."""
    itemsize, block_length, codec = (*values, 0, 0, 0, 0, 0)[2:5]
    if not itemsize or pipeline.decompressed_bytes % itemsize or block_length % 8 or codec not in BITSHUFFLE_CODECS:
        return None
    return replace(
        pipeline,
        codec=BITSHUFFLE_CODECS[codec],
        framing=Framing.BITSHUFFLE,
        bitshuffle_itemsize=itemsize,
        bitshuffle_block_bytes=block_length * itemsize or get_default_bitshuffle_block_bytes(itemsize),
    )
