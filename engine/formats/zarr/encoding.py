"""Parses the metadata of a Zarr array with zarr, and maps its codecs to slabcut's decoders."""

import contextlib
import sys
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import h5py
import numpy as np
import zarr
from zarr.core.buffer import default_buffer_prototype
from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata
from zarr.storage import MemoryStore, StorePath

from slabcut.engine.codecs.pipeline import Codec, CodecPipeline, Filter, FilterId, Framing
from slabcut.engine.types import Array, ByteArray, DType, Shape

# Only these are ever instantiated. Others, such as pickle or a plug-in, could run code that the store supplies.
_SAFE_CODECS = frozenset(
    "adler32 astype bitround blosc bytes bz2 crc32 crc32c delta fixedscaleoffset fletcher32 gzip jenkins_lookup3 "  # noqa: SIM905
    "lz4 lzma packbits pcodec quantize sharding_indexed shuffle transpose vlen-bytes vlen-utf8 zfpy zlib zstd".split()
)
_COMPRESSORS = {
    "zstd": Codec.ZSTD,
    "gzip": Codec.GZIP,
    "zlib": Codec.ZLIB,
    "blosc": Codec.BLOSC,
    "lz4": Codec.LZ4,
    "bz2": Codec.BZIP2,
}
_UNCOMPRESSED_CODECS = {"bytes", "transpose", "crc32c", "vlen-bytes", "vlen-utf8"}
_BLOSC_COMPRESSORS = ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")
_BLOSC_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2, 0: 0, 2: 2}
_MAX_SHARDING_DEPTH = 4


class CodecSpec(NamedTuple):
    """One codec of an array, in either version of Zarr."""

    name: str
    settings: dict[str, Any]


class Sharding(NamedTuple):
    """The layout of the files of a sharded array."""

    shard_shape: Shape
    is_index_first: bool
    has_index_checksum: bool


class ArrayEncoding:
    """The shape, dtype and chunk encoding of an array. A chunk of a sharded array is an inner chunk."""

    def __init__(self, document: dict[str, Any]) -> None:
        """Parse the array metadata `document`. Any exception means that it is invalid or unsupported."""
        self._is_version_2 = document["zarr_format"] == 2
        document = _normalize_version_2(document) if self._is_version_2 else {**document, "attributes": {}}
        self.codecs = _parse_codecs(document)
        _require_safe_codecs(self.codecs)
        if document.get("storage_transformers"):
            raise ValueError("it has storage transformers")
        metadata = self._parse_document(document)
        self.shape: Shape = tuple(metadata.shape)
        self.chunk_shape: Shape = tuple(metadata.chunks if self._is_version_2 else metadata.chunk_grid.chunk_shape)
        self.format_key = metadata.encode_chunk_key
        self.dimension_names = getattr(metadata, "dimension_names", None)
        self.sharding = _find_sharding(self.codecs, self.chunk_shape)
        if self.sharding:
            settings = self.codecs[0].settings
            self.chunk_shape = tuple(settings["chunk_shape"])
            document = {**document, "codecs": settings["codecs"]}
            self.codecs = _parse_codecs(document)
        if len(self.chunk_shape) != len(self.shape) or not all(self.chunk_shape):
            raise ValueError(f"its chunk shape is {self.chunk_shape}")
        self.dtype = _to_source_dtype(metadata.dtype.to_native_dtype())
        self.has_fill_value = metadata.fill_value is not None
        self.fill_value = np.full((), "", self.dtype) if self.dtype.hasobject else np.zeros((), self.dtype)
        if self.has_fill_value:
            self.fill_value[()] = metadata.fill_value
        chunk_grid = {"name": "regular", "configuration": {"chunk_shape": self.chunk_shape}}
        grid_field = {"chunks": self.chunk_shape} if self._is_version_2 else {"chunk_grid": chunk_grid}
        self._chunk_document = {**document, **grid_field, "shape": self.chunk_shape}
        self._chunk_metadata: Any = None

    def _parse_document(self, document: dict[str, Any]) -> Any:
        """Return zarr's metadata object for `document`."""
        with warnings.catch_warnings(action="ignore"):  # zarr warns of each codec and type that is not standardized
            return (ArrayV2Metadata if self._is_version_2 else ArrayV3Metadata).from_dict(document)

    @property
    def has_checksum(self) -> bool:
        """True if each chunk ends with a CRC-32C, in Zarr version 3."""
        return not self._is_version_2 and self.codecs[-1].name == "crc32c" and not self.codecs[-1].settings

    def create_pipeline(self, chunk_bytes: int) -> CodecPipeline | None:
        """Return the pipeline of a chunk of `chunk_bytes` without its checksum, or None if only zarr can decode it."""
        codecs, pipeline = self.codecs[: -1 if self.has_checksum else None], CodecPipeline(chunk_bytes)
        if self.dtype.hasobject or not self.shape or codecs[0].name != "bytes":
            return None
        if self.dtype.itemsize > 1 and (codecs[0].settings.get("endian") or sys.byteorder) != sys.byteorder:
            return None
        match codecs[1:]:
            case [CodecSpec("shuffle", {"elementsize": int(size)}), _] if size > 0 and not chunk_bytes % size:
                pipeline, codecs = replace(pipeline, shuffle_itemsize=size * (1 < size < chunk_bytes)), codecs[1:]
        match codecs[1:]:
            case []:
                return pipeline
            case [CodecSpec(name, _)] if name in _COMPRESSORS:
                framing = Framing.SIZE_PREFIX if name == "lz4" else Framing.NONE
                return replace(pipeline, codec=_COMPRESSORS[name], framing=framing)
        return None

    def decode_chunk(self, data: ByteArray) -> Array:
        """Return the values of the chunk `data`, decoded by zarr as the only chunk of an array in memory."""
        if self._chunk_metadata is None:
            self._chunk_metadata = self._parse_document(self._chunk_document)
        key = self._chunk_metadata.encode_chunk_key((0,) * len(self.shape))
        store = MemoryStore({key: default_buffer_prototype().buffer.from_bytes(data.tobytes())})
        return np.asarray(zarr.Array(zarr.AsyncArray(self._chunk_metadata, StorePath(store)))[...], self.dtype)

    def list_codec_names(self) -> tuple[str, ...]:
        """Return the display name of each codec that changes a chunk's bytes, such as "blosc lz4"."""
        codecs = (codec for codec in self.codecs if codec.name != "bytes")
        return tuple(f"{name} {settings['cname']}" if "cname" in settings else name for name, settings in codecs)

    def find_closest_filters(self) -> tuple[Filter, ...]:
        """Return the lossless HDF5 filters that are closest to the codecs."""
        codecs = [codec for codec in self.codecs if codec.name not in _UNCOMPRESSED_CODECS]
        if not codecs:
            return ()
        shuffle = (Filter(FilterId.SHUFFLE),) * (codecs[0].name == "shuffle")
        name, settings = codecs[-1]
        with contextlib.suppress(KeyError, TypeError, ValueError):
            level = int(settings.get("clevel", settings.get("level", 0)))
            match name:
                case "zstd":
                    return *shuffle, Filter(FilterId.ZSTD, (level if 0 < level <= 22 else 3,))
                case "gzip" | "zlib":
                    return *shuffle, Filter(FilterId.DEFLATE, (level if 0 < level <= 9 else 4,))
                case "lz4":
                    return *shuffle, Filter(FilterId.LZ4)
                case "blosc" if 0 <= level <= 9:
                    values = level, _BLOSC_SHUFFLES.get(settings["shuffle"], 1)
                    return (Filter(FilterId.BLOSC, (0, 0, 0, 0, *values, _BLOSC_COMPRESSORS.index(settings["cname"]))),)
        return (Filter(FilterId.DEFLATE, (4,)),)


def _normalize_version_2(document: dict[str, Any]) -> dict[str, Any]:
    """Return `document` without what old versions of bioformats2raw write: an integer fill value as text."""
    fill_value, dtype_text = document.get("fill_value"), document["dtype"]
    if isinstance(fill_value, str) and isinstance(dtype_text, str) and dtype_text[1:2] in ("i", "u"):
        fill_value = int(fill_value)
    return {**document, "fill_value": fill_value, "filters": document.get("filters") or None}


def _parse_codecs(document: dict[str, Any]) -> list[CodecSpec]:
    """Return the codecs of the array `document` in the order of encoding, as version 3 would list them."""
    if document.get("zarr_format") != 2:
        specs: list[Any] = [{"name": codec} if isinstance(codec, str) else codec for codec in document["codecs"]]
        return [CodecSpec(spec["name"].removeprefix("numcodecs."), spec.get("configuration") or {}) for spec in specs]
    configurations = [*(document["filters"] or ()), *filter(None, [document.get("compressor")])]
    codecs = [CodecSpec(configuration["id"], configuration) for configuration in configurations]
    return [*[CodecSpec("transpose", {})] * (document.get("order") == "F"), CodecSpec("bytes", {}), *codecs]


def _require_safe_codecs(codecs: list[CodecSpec], depth: int = 0) -> None:
    """Raise ValueError unless all `codecs`, at this sharding `depth` and below, only transform data."""
    for name, settings in codecs:
        if name not in _SAFE_CODECS or depth > _MAX_SHARDING_DEPTH:
            risk = ", since it could run code from the store" * (name == "pickle")
            raise ValueError(f"its codec {name!r} is not supported{risk}")
        for key in ("codecs", "index_codecs"):
            _require_safe_codecs(_parse_codecs({"codecs": settings.get(key, ())}), depth + 1)


def _find_sharding(codecs: list[CodecSpec], shard_shape: Shape) -> Sharding | None:
    """Return the layout of shards of `shard_shape` if `codecs` let their inner chunks be read alone, and else None."""
    if [codec.name for codec in codecs] != ["sharding_indexed"] or not shard_shape:
        return None
    settings = codecs[0].settings
    match _parse_codecs({"codecs": settings.get("index_codecs", ())}):
        case [CodecSpec("bytes", {"endian": "little"}), *checksums] if checksums in ([], [("crc32c", {})]):
            return Sharding(shard_shape, settings.get("index_location") == "start", bool(checksums))
    return None


def _to_source_dtype(dtype: DType) -> DType:
    """Return `dtype`, or h5py's string type if it is Unicode text or variable-length bytes."""
    if dtype.kind in "TUO":
        string_dtype: DType = h5py.string_dtype("ascii" if dtype.kind == "O" else "utf-8")
        return string_dtype
    if not dtype.itemsize:
        raise ValueError(f"its dtype is {dtype}")
    return dtype
