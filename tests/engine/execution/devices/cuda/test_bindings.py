"""Our use of CuPy, NVRTC and nvCOMP, against the installed libraries. None of this needs a driver."""

import ctypes
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.execution.devices.cuda import device, installation, nvcomp
from slabcut.engine.execution.devices.cuda.errors import GpuError, UnsupportedBatchError

cupy = pytest.importorskip("cupy", reason="needs the gpu extra")
libnvcomp = pytest.importorskip("nvidia.libnvcomp", reason="needs the gpu extra")
requires_no_driver = pytest.mark.skipif(installation.has_driver(), reason="these calls would reach the device")


def read_header(name):
    text = (Path(libnvcomp.__file__).parent / "include" / "nvcomp" / f"{name.lower()}.h").read_text()
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


def parse_parameters(name, action):
    """Return the type and name of each parameter of a function in nvCOMP's header."""
    parameters = re.search(rf"nvcompBatched{name}Decompress{action}\((.*?)\);", read_header(name), re.DOTALL)[1]
    return [re.fullmatch(r"(.*?)(\w+)", part.strip()).groups() for part in parameters.split(",")]


def get_parameter_names(function):
    try:
        names = list(inspect.signature(function).parameters)
    except ValueError:
        names = ["args"]
    if names[:1] == ["args"]:  # Cython puts the signature into the docstring
        listed = re.search(r"\((.*)\)", function.__doc__)[1]
        names = [part.split("=")[0].split()[-1] for part in listed.split(",") if part.strip(" *")]
    return [name for name in names if name != "self"]


def iter_member_pairs(fake, real_parent, path="cupy"):
    for name, value in vars(fake).items():
        if name.startswith("_") and name not in ("__call__", "__enter__"):
            continue
        real = getattr(real_parent, name)
        if value is not real and not isinstance(value, SimpleNamespace):
            yield f"{path}.{name}", value, real
        if value is not real and isinstance(value, SimpleNamespace | type):
            yield from iter_member_pairs(value, real, f"{path}.{name}")


@pytest.mark.parametrize("options", [["-arch=sm_75", "--Ofast-compile=max"], ["-arch=sm_90"]], ids=["75", "90"])
def test_the_kernels_compile_with_nvrtc(options):
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(device.read_kernel_source(), "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, "-ftz=true", *device.COMPILER_OPTIONS])
        binary = nvrtc.getCUBIN(program)
    finally:
        log = nvrtc.getProgramLog(program)
        nvrtc.destroyProgram(program)
        assert log == ""
    assert binary.startswith(b"\x7fELF")
    assert all(f".text.{name}\0".encode() in binary for name in device.KERNEL_NAMES)


def test_fake_cupy_has_the_real_signatures(fake_cuda):
    """The backend can call only what the fake has, so this covers each of its calls."""
    checked = {}
    for path, fake, real_parent in iter_member_pairs(fake_cuda.cupy, cupy):
        if not path.endswith("__enter__"):
            checked[path] = get_parameter_names(fake)
            keyword_names = list(getattr(fake.__init__, "__kwdefaults__", None) or ())
            positional_names, real_names = (
                checked[path][: -len(keyword_names) or None],
                get_parameter_names(real_parent),
            )
            assert positional_names == real_names[: len(positional_names)], path
            assert set(keyword_names) <= set(real_names), path
    assert checked["cupy.cuda.runtime.memcpyAsync"] == ["dst", "src", "size", "kind", "stream"]
    assert checked["cupy.RawKernel.__call__"] == ["grid", "block", "args"]


def test_status_codes_match_cuda():
    error = cupy.cuda.runtime.CUDARuntimeError
    assert str(error(device._STATUS_NOT_READY)).startswith("cudaErrorNotReady")
    assert str(error(device._STATUS_OUT_OF_MEMORY)).startswith("cudaErrorMemoryAllocation")
    assert error(device._STATUS_OUT_OF_MEMORY).status == device._STATUS_OUT_OF_MEMORY


@requires_no_driver
def test_a_stream_query_returns_its_status_and_does_not_raise():
    assert cupy.cuda.runtime.streamQuery(0) not in (0, device._STATUS_NOT_READY)


@pytest.mark.parametrize("name", nvcomp.FORMAT_NAMES.values())
def test_the_binding_matches_nvcomps_headers(fake_cuda, name):
    def classify_ctype(ctype):
        return {nvcomp.DecompressOptions: "options", ctypes.c_size_t: "size_t"}.get(ctype, "pointer")

    def classify_c_type(text):
        return "options" if "Opts_t" in text else "pointer" if re.search(r"\*|cudaStream_t", text) else text.strip()

    for action, types in nvcomp._SIGNATURES.items():
        assert list(map(classify_ctype, types)) == [classify_c_type(text) for text, _ in parse_parameters(name, action)]
    fake = getattr(fake_cuda.nvcomp, f"nvcompBatched{name}DecompressAsync")
    assert get_parameter_names(fake) == [parameter for _, parameter in parse_parameters(name, "Async")]
    options = re.search(rf"\{{([^{{}}]*)\}} nvcompBatched{name}DecompressOpts_t;", read_header(name))[1].split(";")[:-1]
    assert options[0].split() == ["nvcompDecompressBackend_t", "backend"]
    assert 4 * len(options[:-1]) + int(re.search(r"\[(\d+)\]", options[-1])[1]) == ctypes.sizeof(
        nvcomp.DecompressOptions
    )
    assert f"NVCOMP_DECOMPRESS_BACKEND_CUDA = {nvcomp._CUDA_BACKEND}," in read_header("shared_types")


def test_nvcomp_reports_alignments_and_temp_sizes():
    library, batch = nvcomp.Nvcomp(libnvcomp.load_library()), device._MAX_BATCH_BYTES
    zstd_temp = int(
        re.search(r"nvcompZstdRequiredDecompressionAlignment = (\d+)", read_header("Zstd"))[1]
    )  # by version
    assert [library.get_alignments(codec) for codec in nvcomp.FORMAT_NAMES] == [(1, 1, 1), (4, 1, 1), (1, 1, zstd_temp)]
    for length in (2**13, 2**19, 2**23):
        assert batch < library.get_temp_bytes(Codec.ZSTD, batch // length, length, batch, 0) < 4 * batch


@requires_no_driver
@pytest.mark.parametrize("codec", nvcomp.FORMAT_NAMES)
def test_nvcomp_accepts_the_arguments_and_fails_only_at_launch(codec):
    library, tables = nvcomp.Nvcomp(libnvcomp.load_library()), nvcomp.BatchTables(*range(4096, 7 * 4096, 4096))
    temp = (2**20, library.get_temp_bytes(codec, 1, 100, 100, 0))
    with pytest.raises(GpuError):
        library.decompress_batch(codec, 1, tables, *temp, 0)
    with pytest.raises(UnsupportedBatchError):
        library.decompress_batch(codec, 1, tables._replace(statuses=0), *temp, 0)
