"""`slabcut doctor`."""

import importlib
import platform
from collections.abc import Iterator
from importlib import metadata

import h5py

from slabcut import __version__
from slabcut.engine.codecs.native import bindings
from slabcut.engine.codecs.pipeline import Filter, FilterId, parse_pipeline
from slabcut.engine.codecs.raw_streams import CODEC_NAMES
from slabcut.engine.execution.devices.cuda import startup
from slabcut.engine.formats.hdf5.properties import load_plugins
from slabcut.engine.formatting import format_bytes, format_count
from slabcut.engine.runtime.thread_pool import get_core_count

_PACKAGES = ("numpy", "h5py", "hdf5plugin", "imagecodecs", "isal", "lz4", "netCDF4", "numba", "tifffile", "zarr")
_GUI_PACKAGES = ("PySide6-Essentials", "pyqtgraph")
_EXTRA_PACKAGES = (
    "av",
    "distributed",
    "cupy-cuda12x",
    "nvidia-libnvcomp-cu12",
    "cupy-cuda13x",
    "nvidia-libnvcomp-cu13",
)


def run_doctor() -> None:
    """Print the package versions, the decoder of each codec, and the status of the GPU."""
    for title, rows in (
        ("Versions", _iter_version_rows()),
        ("Codecs", _iter_codec_rows()),
        ("Native decoder", _iter_native_rows()),
        ("GPU", _iter_gpu_rows()),
    ):
        print(title, flush=True)
        for name, value in rows:
            print(f"  {name:<23}{value}")


def _get_package_version(package: str) -> str:
    """Return the version of the distribution `package`, or "" if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _iter_version_rows() -> Iterator[tuple[str, str]]:
    """Yield the name and version of Python, HDF5, each dependency and each installed extra."""
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "HDF5", h5py.version.hdf5_version
    yield "slabcut", __version__
    yield from ((package, _get_package_version(package) or "not installed") for package in _PACKAGES + _GUI_PACKAGES)
    yield from ((package, version) for package in _EXTRA_PACKAGES if (version := _get_package_version(package)))


def _iter_codec_rows() -> Iterator[tuple[str, str]]:
    """Yield each decoder (slabcut, libhdf5 or "not installed") with the names of its HDF5 filters."""
    # The parameters have an element size at the positions where shuffle and bitshuffle expect one.
    filters = [Filter(filter_id, (2,) if filter_id is FilterId.SHUFFLE else (0, 0, 2)) for filter_id in FilterId]
    load_plugins(tuple(filters))
    names_by_decoder: dict[str, list[str]] = {}
    for filter_spec in filters:
        if parse_pipeline((filter_spec,), 1024):
            decoder = f"slabcut, {format_count(get_core_count(), 'thread')}"
        else:
            decoder = "libhdf5" if h5py.h5z.filter_avail(filter_spec.id) else "not installed"
        names_by_decoder.setdefault(decoder, []).append(FilterId(filter_spec.id).name.lower())
    yield from ((decoder, ", ".join(names)) for decoder, names in names_by_decoder.items())


def _iter_native_rows() -> Iterator[tuple[str, str]]:
    """Yield whether the directly called C functions and the numba loops load, with the reason for each failure."""
    failures = [f"not used: {error}" for error in bindings.list_load_errors()]
    yield from (("C functions", status) for status in failures or ["passed their known-answer checks"])
    try:
        importlib.import_module("slabcut.engine.codecs.native.compiled")
    except Exception as error:  # a read likewise continues without numba after any failure
        yield "numba loops", f"not used: {type(error).__name__}: {error}"
    else:
        yield "numba loops", "loaded"


def _iter_gpu_rows() -> Iterator[tuple[str, str]]:
    """Start the GPU, and yield labeled rows for its memory budget and self-check, or for why it is unusable."""
    gpu = startup.start_gpu()
    if gpu is None:
        yield "not used", startup.get_unavailable_reason()
        return
    yield "device", gpu.name
    device_size, pinned_size = format_bytes(gpu.device_budget_bytes), format_bytes(gpu.pinned_budget_bytes)
    yield "memory budget", f"{device_size} on the device, {pinned_size} pinned"
    yield "chunk cache", f"up to {format_bytes(gpu.resident_cache.budget_bytes)} on the device"
    for codec, name in CODEC_NAMES.items():
        failure = gpu.failed_codecs.get(codec)
        yield name, "passed the self-check" if failure is None else f"stays on the CPU. {failure}"
    yield "used for", "large jobs with many streams, or every job with --device cuda"
