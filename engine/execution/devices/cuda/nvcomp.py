"""Bindings of nvCOMP's batched C interface, since its Python interface reports no status for each stream."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.execution.devices.cuda.errors import GpuError, UnsupportedBatchError

FORMAT_NAMES = {Codec.LZ4: "LZ4", Codec.ZLIB: "Deflate", Codec.ZSTD: "Zstd"}

_CUDA_BACKEND = 2  # the default may pick a hardware engine, which reports success even for damaged input
_CUDA_ERROR = 1000


class DecompressOptions(ctypes.Structure):
    """The options of every format: each begins with the backend, and zeros are the defaults of the other fields."""

    _fields_ = (("backend", c_int), ("rest", c_int * 15))


_SIGNATURES = {
    "GetRequiredAlignments": (DecompressOptions, POINTER(c_size_t * 3)),
    "GetTempSize": (c_size_t, c_size_t, DecompressOptions, POINTER(c_size_t), c_size_t, c_void_p),
    "Async": (*[c_void_p] * 4, c_size_t, c_void_p, c_size_t, c_void_p, DecompressOptions, c_void_p, c_void_p),
}


class Alignments(NamedTuple):
    """The alignments in bytes that nvCOMP requires of its buffers."""

    input: int
    output: int
    temp: int


class BatchTables(NamedTuple):
    """The device addresses of arrays with one entry per stream: int32 for `statuses`, 64 bits for the others."""

    sources: int
    sizes: int
    targets: int
    capacities: int
    actual_sizes: int
    statuses: int


class Nvcomp:
    """The LZ4, deflate and Zstandard decompressors of the loaded nvCOMP `library`."""

    def __init__(self, library: Any) -> None:
        """Bind the batched decompression functions of the ctypes `library`, and select nvCOMP's CUDA backend."""
        self._options = DecompressOptions(_CUDA_BACKEND)
        self._get_status_string = _set_prototype(library.nvcompGetStatusString, (c_int,), c_char_p)
        self._functions = {
            (codec, action): _set_prototype(
                getattr(library, f"nvcompBatched{name}Decompress{action}"), argument_types, c_int
            )
            for codec, name in FORMAT_NAMES.items()
            for action, argument_types in _SIGNATURES.items()
        }

    def get_alignments(self, codec: Codec) -> Alignments:
        """Return the input, output and temporary buffer alignments that nvCOMP requires to decompress `codec`."""
        alignments = (c_size_t * 3)()
        self._call_function(codec, "GetRequiredAlignments", self._options, ctypes.byref(alignments))
        return Alignments(*alignments)

    def get_temp_bytes(
        self, codec: Codec, stream_count: int, max_stream_bytes: int, total_bytes: int, cuda_stream: int
    ) -> int:
        """Return the temporary memory needed for `stream_count` streams that decompress to `total_bytes` in all.

        nvCOMP's exact variant of this query parses the streams, and can hang on damaged ones.
        """
        temp_size = c_size_t()
        arguments = (stream_count, max_stream_bytes, self._options, ctypes.byref(temp_size), total_bytes, cuda_stream)
        self._call_function(codec, "GetTempSize", *arguments)
        return temp_size.value

    def decompress_batch(
        self, codec: Codec, stream_count: int, tables: BatchTables, temp_address: int, temp_bytes: int, cuda_stream: int
    ) -> None:
        """Enqueue the decompression on `cuda_stream`. It writes each stream's status and size into `tables`."""
        sizes = (tables.sizes, tables.capacities, tables.actual_sizes)
        outputs = (tables.targets, self._options, tables.statuses)
        self._call_function(
            codec, "Async", tables.sources, *sizes, stream_count, temp_address, temp_bytes, *outputs, cuda_stream
        )

    def _call_function(self, codec: Codec, action: str, *arguments: Any) -> None:
        """Call nvcompBatched<codec>Decompress<action> with `arguments`.

        Raise `GpuError` if it reports a CUDA error, and `UnsupportedBatchError` for any other error status.
        """
        if status := self._functions[codec, action](*arguments):
            cause = f"nvCOMP's {FORMAT_NAMES[codec]} decoder: {self._get_status_string(status).decode()}"
            if status == _CUDA_ERROR:
                raise GpuError(f"The GPU failed ({cause})")
            raise UnsupportedBatchError(f"The GPU refused some chunks ({cause})")


def _set_prototype(function: Any, argument_types: tuple[Any, ...], result_type: Any) -> Any:
    """Set the argument and result types of the ctypes `function`, and return it."""
    function.argtypes, function.restype = argument_types, result_type
    return function
