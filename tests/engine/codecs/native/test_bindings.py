"""The known-answer checks of the C functions, the switch that disables them, and their report in `slabcut doctor`."""

import ctypes
import sys

import pytest

from slabcut.app.main import main
from slabcut.engine import open_dataset
from slabcut.engine.codecs.native import bindings, decode_loop, jit
from support.helpers import (
    FAST_PIPELINES,
    assert_bitwise_equal,
    capture_read_paths,
    create_sample,
    read_hdf5,
    write_hdf5,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="imagecodecs exports no C functions on Windows")

VALUES = create_sample((4, 64, 64))
NATIVE_LOOPS = {"native loop", "compiled loop"}
PIPELINE_BY_DECODER = {
    "memmove": "fletcher32",
    "LZ4_decompress_safe": "lz4",
    "libdeflate_zlib_decompress": "gzip",
    "ZSTD_decompressDCtx": "zstd",
    "blosc2_unshuffle": "shuffle-gzip",
    "blosc2_bitunshuffle": "bitshuffle",
}


def clear_binding_caches():
    bindings._load_function.cache_clear()
    bindings._load_decode_functions.cache_clear()
    bindings._load_errors.clear()


@pytest.fixture(autouse=True)
def unloaded_functions(monkeypatch, set_config, batched_reads):
    """Start as a new process does, and keep replaced functions out of later tests."""
    monkeypatch.delenv("SLABCUT_DISABLE_NATIVE", raising=False)
    monkeypatch.setattr(jit, "_kernels", None)  # an earlier test may have loaded numba, which has its own bit unshuffle
    set_config(numba_load_bytes=float("inf"))
    clear_binding_caches()
    yield
    clear_binding_caches()


def replace_function(monkeypatch, name, replacement):
    """Make the C function `name` call `replacement(original, *arguments)`. Return a list of each call's arguments."""
    create_function, calls = decode_loop.C_FUNCTION, []

    def load_function(symbol):
        original = create_function(symbol)
        if symbol[0] != name:
            return original
        return create_function(lambda *arguments: calls.append(arguments) or replacement(original, *arguments))

    monkeypatch.setattr(decode_loop, "C_FUNCTION", load_function)
    return calls


def assert_round_trip(directory, pipeline):
    """Assert that a read and a recompressing export of `pipeline` data are exact. Return the read paths of the read."""
    with open_dataset(write_hdf5(directory / "in.h5", VALUES, (1, 64, 64), FAST_PIPELINES[pipeline])) as view:
        with capture_read_paths() as read_paths:
            assert_bitwise_equal(view.read(), VALUES)
        view[:, 1:].export(directory / "out.h5")
    assert_bitwise_equal(read_hdf5(directory / "out.h5"), VALUES[:, 1:])
    return read_paths


def run_doctor(capsys):
    assert main(["doctor"]) == 0
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", PIPELINE_BY_DECODER)
def test_correct_function_is_used_after_its_check(tmp_path, monkeypatch, name):
    calls = replace_function(monkeypatch, name, lambda original, *arguments: original(*arguments))
    assert assert_round_trip(tmp_path, PIPELINE_BY_DECODER[name]) & NATIVE_LOOPS
    assert len(calls) > 1
    assert bindings.list_load_errors() == []


@pytest.mark.parametrize("name", PIPELINE_BY_DECODER)
def test_function_with_wrong_output_is_replaced_by_imagecodecs(tmp_path, monkeypatch, name):
    calls = replace_function(monkeypatch, name, lambda *_: 0)
    read_paths = assert_round_trip(tmp_path, PIPELINE_BY_DECODER[name])
    assert not read_paths & NATIVE_LOOPS
    assert len(calls) == 1  # the check
    assert bindings.list_load_errors() == [f"{name} failed its known-answer check"]


def test_function_with_wrong_return_value_is_reported(monkeypatch, capsys):
    replace_function(monkeypatch, "LZ4_decompress_safe", lambda original, *arguments: original(*arguments) + 1)
    assert "C functions not used: LZ4_decompress_safe failed its known-answer check" in run_doctor(capsys)


@pytest.mark.parametrize("is_module_missing", [False, True])
def test_missing_function_is_replaced_by_imagecodecs(tmp_path, monkeypatch, is_module_missing):
    load_library = bindings._load_library
    monkeypatch.setattr(
        bindings, "_load_library", lambda _: load_library("_absent") if is_module_missing else ctypes.PyDLL(None)
    )
    assert not assert_round_trip(tmp_path, "zstd") & NATIVE_LOOPS
    (error,) = (error for error in bindings.list_load_errors() if error.startswith("ZSTD_decompressDCtx cannot be"))
    assert ("imagecodecs._absent" in error) == is_module_missing


@pytest.mark.parametrize("pipeline", ["shuffle-gzip", "zstd", "bitshuffle-lz4"])
def test_environment_variable_disables_all_c_functions(tmp_path, monkeypatch, capsys, pipeline):
    monkeypatch.setenv("SLABCUT_DISABLE_NATIVE", "1")
    monkeypatch.delattr(bindings, "_load_library")
    assert not assert_round_trip(tmp_path, pipeline) & NATIVE_LOOPS
    assert "C functions not used: SLABCUT_DISABLE_NATIVE is set" in run_doctor(capsys)


@pytest.mark.parametrize("value", ["", "0"])
def test_doctor_reports_that_c_functions_and_numba_load(monkeypatch, capsys, value):
    monkeypatch.setenv("SLABCUT_DISABLE_NATIVE", value)
    assert "C functions passed their known-answer checks numba loops loaded" in run_doctor(capsys)


def test_doctor_reports_why_numba_does_not_load(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "slabcut.engine.codecs.native.compiled", raising=False)
    monkeypatch.setitem(sys.modules, "numba", None)
    assert "numba loops not used: ModuleNotFoundError: import of numba halted" in run_doctor(capsys)
