"""Calls the C decoding functions of libdeflate, libzstd, liblz4 and Blosc2 through ctypes.

imagecodecs bundles those libraries, but its wrappers create a context on each call, hold the GIL for longer than a
short stream takes to decode, and cannot be called from compiled code. Their ABI is not part of imagecodecs' API, so
each function must pass a known-answer check before its first use. Callers fall back to imagecodecs if it does not.
"""

import contextlib
import ctypes
import importlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.codecs.framing import BLOSC_MAX_ITEMSIZE, EncodedChunks
from slabcut.engine.codecs.native import decode_loop
from slabcut.engine.codecs.pipeline import Codec, CodecPipeline
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.types import Array, ByteArray

_DISABLE_VARIABLE = "SLABCUT_DISABLE_NATIVE"
_MAX_STREAM_BYTES = 2**30  # the libraries use 32-bit sizes

# The known answers: eight 2-byte elements, and their encodings. Data this short is stored as literals.
_SAMPLE = bytes(range(16))
_LZ4_SAMPLE = b"\xf0\x01" + _SAMPLE
_ZLIB_SAMPLE = bytes.fromhex("7801011000efff") + _SAMPLE + bytes.fromhex("02b80079")
_ZSTD_SAMPLE = bytes.fromhex("28b52ffd2010810000") + _SAMPLE
_SHUFFLED_SAMPLE = _SAMPLE[::2] + _SAMPLE[1::2]
_BITSHUFFLED_SAMPLE = bytes.fromhex("00aaccf000000000ffaaccf000000000")

_idle_contexts: defaultdict[str, list[int]] = defaultdict(list)
_load_errors: set[str] = set()


class _FunctionSpec(NamedTuple):
    """A C function that an extension module of imagecodecs exports, and one call with a known answer."""

    module_name: str
    name: str
    parameters: str
    """The leading parameters in order, named as in `_passes_check`. Any further parameter is passed 0."""
    source: bytes
    """The input of the check. The function must turn it into `_SAMPLE`."""
    expected_result: int | None = None
    """The return value, or None if callers ignore it."""
    context_factory_name: str = ""


# fmt: off
_MEMMOVE = _FunctionSpec("_blosc2", "memmove", "out source size", _SAMPLE)
_UNSHUFFLE = _FunctionSpec("_blosc2", "blosc2_unshuffle", "itemsize size source out", _SHUFFLED_SAMPLE)
_BIT_UNSHUFFLE = _UNSHUFFLE._replace(name="blosc2_bitunshuffle", source=_BITSHUFFLED_SAMPLE)
_DECODERS = {
    Codec.STORED: _MEMMOVE,
    Codec.LZ4: _FunctionSpec("_lz4", "LZ4_decompress_safe", "source out size out_size", _LZ4_SAMPLE, 16),
    Codec.ZLIB: _FunctionSpec("_deflate", "libdeflate_zlib_decompress", "context source size out out_size",
                              _ZLIB_SAMPLE, 0, "libdeflate_alloc_decompressor"),
    Codec.ZSTD: _FunctionSpec("_zstd", "ZSTD_decompressDCtx", "context out out_size source size",
                              _ZSTD_SAMPLE, 16, "ZSTD_createDCtx"),
}
# fmt: on


class DecodeBuffer(NamedTuple):
    """The destination of decoded streams."""

    rows: ByteArray
    """The output, with one row per chunk."""
    byte_range: range
    """The bytes of each row that are required. The other bytes may be left unchanged."""
    shuffle_itemsize: int = 0
    """If not 0, each stream is a whole chunk whose byte shuffle, with this element size, must be reversed."""


def can_decode(pipeline: CodecPipeline) -> bool:
    """Return True if `pipeline` has a supported codec and size, and its C functions are available (not on Windows)."""
    return bool(_load_decode_functions(pipeline))


@lru_cache(maxsize=64)
def _load_decode_functions(pipeline: CodecPipeline) -> list[decode_loop.NativeFunction]:
    """Return the decompress, memmove and unshuffle functions for `pipeline`, or [] if it cannot be decoded natively."""
    itemsize = max(pipeline.shuffle_itemsize, pipeline.bitshuffle_itemsize)
    decoder = _DECODERS.get(pipeline.codec)
    if decoder is None or pipeline.chunk_bytes > _MAX_STREAM_BYTES or itemsize > BLOSC_MAX_ITEMSIZE:
        return []
    # Without a shuffle, the decoder is a placeholder that is never called, which avoids loading Blosc2.
    unshuffle = _BIT_UNSHUFFLE if pipeline.bitshuffle_itemsize else _UNSHUFFLE if itemsize else decoder
    functions = list(map(_load_function, (decoder, _MEMMOVE._replace(module_name=decoder.module_name), unshuffle)))
    return [] if None in functions else functions


def try_decode_streams(
    chunks: EncodedChunks,
    streams: Array,
    target: DecodeBuffer,
    scratch: Callable[[str, int], ByteArray],
    kernels: ModuleType | None,
) -> bool:
    """Decode the rows of the stream table `streams` from `chunks` into `target`, and reverse any shuffle.

    The streams must lie within their chunks and the rows of `target`. `scratch` returns a reusable buffer by name and
    size. `kernels` is the `compiled` module, or None to run the loop in Python. Return False if a stream is damaged or
    unsupported, or if `can_decode` is False.
    """
    pipeline, (rows, byte_range, shuffle_itemsize) = chunks.pipeline, target
    data, functions, bitshuffle_itemsize = chunks.data, _load_decode_functions(pipeline), pipeline.bitshuffle_itemsize
    if not functions or len(data) > _MAX_STREAM_BYTES:
        return False
    assert (rows.shape[1], rows.strides[1], rows.flags.writeable) == (pipeline.decompressed_bytes, 1, True)
    unshuffle_full_block = kernels.BIT_UNSHUFFLERS.get(bitshuffle_itemsize, functions[-1]) if kernels else functions[-1]
    if shuffle_itemsize and (byte_range.start % shuffle_itemsize or byte_range.stop % shuffle_itemsize):
        byte_range = range(rows.shape[1])
    buffer = scratch("stream", int(streams["decoded_bytes"].max()) if bitshuffle_itemsize or shuffle_itemsize else 0)
    table = streams.view(np.int64).reshape(len(streams), -1)
    with _acquire_codec_context(_DECODERS[pipeline.codec]) as context:
        is_valid: bool = (kernels or decode_loop).decode_streams(
            table if kernels else table.tolist(),
            *(data.ctypes.data, rows.ctypes.data, rows.strides[0], byte_range.start, byte_range.stop, shuffle_itemsize),
            *(buffer.ctypes.data, context, *functions, unshuffle_full_block),
        )
    record_read_path("compiled loop" if kernels else "native loop")
    return is_valid


def try_unshuffle_bytes(chunks: ByteArray, itemsize: int, out: ByteArray) -> bool:
    """Reverse the byte shuffle of each row of `chunks` into `out`.

    Return False if the C function is unavailable, or if the rows or `itemsize` are too large for it.
    """
    function, length = _load_function(_UNSHUFFLE), chunks.shape[1]
    if function is None or length > _MAX_STREAM_BYTES or itemsize > BLOSC_MAX_ITEMSIZE:
        return False
    assert (out.shape, out.strides[1], chunks.strides[1], out.flags.writeable) == (chunks.shape, 1, 1, True)
    source, target = chunks.ctypes.data, out.ctypes.data
    for row in range(len(chunks)):
        function(itemsize, length, source + row * chunks.strides[0], target + row * out.strides[0], 0, 0)
    return True


@contextlib.contextmanager
def _acquire_codec_context(spec: _FunctionSpec) -> Iterator[int]:
    """Yield the address of a pooled library context for `spec`, or 0 if the function takes none.

    Contexts are reused because initializing one in fresh memory can take as long as using it.
    """
    idle_contexts = _idle_contexts[spec.context_factory_name]
    try:
        context = idle_contexts.pop()
    except IndexError:
        context = _create_codec_context(spec) if spec.context_factory_name else 0
    try:
        yield context
    finally:
        idle_contexts.append(context)


def _create_codec_context(spec: _FunctionSpec) -> int:
    """Return the address of a new library context for `spec`. Raise MemoryError if the library cannot allocate it."""
    create_context = getattr(_load_library(spec.module_name), spec.context_factory_name)
    create_context.restype = ctypes.c_ssize_t
    if not (context := create_context()):
        raise MemoryError
    return int(context)


@cache
def _load_library(module_name: str) -> ctypes.PyDLL:
    """Return imagecodecs' private extension module `module_name`. Raise ImportError if this build omits it."""
    return ctypes.PyDLL(importlib.import_module(f"imagecodecs.{module_name}").__file__)


@cache
def _load_function(spec: _FunctionSpec) -> Any:
    """Return the C function of `spec`, or None with the reason in `_load_errors` if it is absent, wrong or disabled."""
    if os.environ.get(_DISABLE_VARIABLE, "") not in ("", "0"):
        _load_errors.add(f"{_DISABLE_VARIABLE} is set")
        return None
    try:
        function = decode_loop.C_FUNCTION((spec.name, _load_library(spec.module_name)))
        if _passes_check(function, spec):
            return function
        _load_errors.add(f"{spec.name} failed its known-answer check")
    except (AttributeError, ImportError, OSError) as error:
        _load_errors.add(f"{spec.name} cannot be loaded: {error}")
    return None


def _passes_check(function: decode_loop.NativeFunction, spec: _FunctionSpec) -> bool:
    """Return True if `function` turns `spec.source` into `_SAMPLE` and returns `spec.expected_result`."""
    source, out = np.frombuffer(spec.source, np.uint8), np.zeros(256, np.uint8)
    arguments = {"source": source.ctypes.data, "size": len(source), "itemsize": 2}
    arguments |= {"out": out.ctypes.data, "out_size": len(_SAMPLE)}
    with _acquire_codec_context(spec) as arguments["context"]:
        result = function(*[*map(arguments.__getitem__, spec.parameters.split()), 0, 0, 0][:6])
    return out.tobytes().startswith(_SAMPLE) and spec.expected_result in (None, result)


def list_load_errors() -> list[str]:
    """Load and check every C function, and return the distinct reasons why any of them is not used."""
    for spec in (*_DECODERS.values(), _UNSHUFFLE, _BIT_UNSHUFFLE):
        _load_function(spec)
    return sorted(_load_errors)
