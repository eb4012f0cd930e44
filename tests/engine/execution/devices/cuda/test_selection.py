"""The choice of a device, the start of CUDA, and how the command line reports them."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from slabcut.app.main import main
from slabcut.engine import UsageError, open_dataset
from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.execution.devices import selection
from slabcut.engine.execution.devices.cuda import installation, startup
from slabcut.engine.execution.devices.workload import Workload, estimate_seconds_saved
from support.device_reads import read_on_device
from support.helpers import (
    DEFLATE,
    FAST_PIPELINES,
    assert_bitwise_equal,
    create_sample,
    write_hdf5,
)

VALUES = create_sample((64, 128, 128))


@pytest.fixture
def path(tmp_path):
    return write_hdf5(tmp_path / "in.h5", VALUES, (1, 32, 128), [DEFLATE])


@pytest.fixture
def view(path, monkeypatch, set_config):
    """Its 256 chunks count as a large workload, which saves about a second on the GPU."""
    set_config(min_gpu_workload_bytes=2**20)
    monkeypatch.setattr(
        "slabcut.engine.execution.devices.workload._CPU_CORE_THROUGHPUT", dict.fromkeys(Codec, VALUES.nbytes)
    )
    monkeypatch.setattr(selection, "get_core_count", lambda: 1)
    with open_dataset(path) as opened:
        yield opened


def set_installation(monkeypatch, has_driver, has_extra):
    monkeypatch.setattr(installation, "has_driver", lambda: has_driver)
    monkeypatch.setattr(installation, "has_gpu_extra", lambda: has_extra)
    monkeypatch.setattr(startup, "_state", startup._StartupState())


@pytest.mark.parametrize(
    ("workload", "is_gpu_faster"),
    [
        (Workload(Codec.LZ4, 60, 2**23, 2**13), True),
        (Workload(Codec.ZLIB, 8000, 2**16, 2**16), True),
        (Workload(Codec.LZ4, 1, 2**29, 2**29), False),
        (Workload(Codec.ZLIB, 256, 2**21, 2**21), False),
        (Workload(Codec.STORED, 8000, 2**16, 2**16), False),
    ],
)
def test_estimate_favors_the_gpu_only_with_many_streams(workload, is_gpu_faster):
    assert (
        estimate_seconds_saved(workload, workload.chunk_count * workload.chunk_bytes, 0, 0, core_count=16) > 0
    ) == is_gpu_faster


def test_auto_chooses_by_workload(fake_gpu, view, tmp_path):
    values, decoders, notes = read_on_device("auto", view)
    assert_bitwise_equal(values, VALUES)
    assert (decoders, notes) == ({"GPU"}, [])
    assert read_on_device("auto", view[0])[1] == {"CPU"}
    assert read_on_device("cpu", view)[1] == {"CPU"}
    padded = view[:1].slice(axes=[0], start=[0], shape=[64], out_of_bounds_policy="pad")
    assert read_on_device("auto", padded)[1] == {"CPU"}
    for pipeline, decoder in [("bitshuffle-lz4", "GPU"), ("lz4", "CPU"), ("lzf", "CPU")]:
        with open_dataset(write_hdf5(tmp_path / "few.h5", VALUES, (16, 128, 128), FAST_PIPELINES[pipeline])) as few:
            assert read_on_device("auto", few)[1:] == ({decoder}, [])


def test_read_waits_for_startup_only_if_the_saving_exceeds_it(fake_cuda, view, set_config):
    set_config(gpu_startup_seconds=0.5)
    assert read_on_device("auto", view[0])[1] == {"CPU"}
    assert startup.is_uninitialized()
    assert read_on_device("auto", view)[1] == {"GPU"}


def test_small_reads_start_the_gpu_in_the_background(fake_cuda, view, monkeypatch):
    loading, may_load, load = threading.Event(), threading.Event(), startup._load_libraries
    monkeypatch.setattr(startup, "_load_libraries", lambda: loading.set() or (may_load.wait() and load()))
    try:
        assert [read_on_device("auto", view)[1] for _ in range(2)] == [{"CPU"}] * 2
        assert not loading.is_set()
        assert read_on_device("auto", view)[1] == {"CPU"}
        assert loading.wait(60)
        assert read_on_device("auto", view)[1] == {"CPU"}
    finally:
        may_load.set()
    assert startup.start_gpu()
    assert read_on_device("auto", view)[1] == {"GPU"}


def test_small_read_imports_no_gpu_library(path):
    code = f"""import sys; sys.path.insert(0, {str(Path(__file__).parents[5] / "packaging/typecheck")!r})
from slabcut.engine import open_dataset
from slabcut.engine.execution.devices.cuda import installation
installation.has_driver = lambda: True
installation.get_install_hint()
open_dataset({str(path)!r}).read()
print({{"cupy", "nvidia.libnvcomp", "slabcut.engine.execution.devices.cuda.device"}} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=path.parent).strip() == "set()"


def test_forked_process_does_not_use_the_gpu(fake_gpu, view):
    startup._disable_gpu_after_fork()
    assert read_on_device("auto", view)[1] == {"CPU"}
    assert "spawn" in startup.get_unavailable_reason()


def test_unknown_device_is_rejected(view):
    with pytest.raises(UsageError, match="auto, cpu, cuda"):
        view.on("gpu")
    with pytest.raises(UsageError, match="`to` must be 'cpu' or 'cuda'"):
        view.read(to="gpu")


@pytest.mark.parametrize(("has_driver", "reason"), [(False, "No NVIDIA driver"), (True, "pip install '.[gpu]'")])
def test_missing_extra_or_driver_is_reported(path, view, monkeypatch, capsys, has_driver, reason):
    set_installation(monkeypatch, has_driver, has_extra=False)
    assert bool(installation.get_install_hint()) == has_driver
    assert read_on_device("auto", view)[1:] == ({"CPU"}, [])
    assert main(["export", str(path), "-o", str(path.with_name("out.h5")), "--device", "cuda"]) == 1
    assert reason in capsys.readouterr().err
    assert list(path.parent.iterdir()) == [path]
    assert main(["doctor"]) == 0
    assert reason in capsys.readouterr().out


@pytest.mark.skipif(
    installation.has_driver() or not installation.has_gpu_extra(), reason="needs the extra and no driver"
)
def test_broken_driver_is_reported(monkeypatch):
    set_installation(monkeypatch, has_driver=True, has_extra=True)
    assert installation.get_install_hint() == ""
    assert startup.start_gpu() is None
    assert startup.get_unavailable_reason().startswith("CUDA did not start (cudaError")


def test_doctor_reports_the_self_check(fake_cuda, capsys):
    fake_cuda.after_decompress = lambda name, outputs, sizes, statuses: name == "Zstd" and statuses.fill(12)
    assert main(["doctor"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"device Fake GPU", "LZ4 passed the self-check", "deflate passed the self-check"} <= set(lines)
    assert "Zstandard stays on the CPU. The GPU could not verify some chunks." in lines


def test_export_names_the_device_and_prints_notes(fake_cuda, fake_gpu, path, capsys):
    command = ["export", str(path), "-o", str(path.with_name("out.npy")), "--device", "cuda", "--overwrite"]
    assert main(command) == 0
    assert capsys.readouterr().out.endswith("(GPU, Fake GPU)\n")
    fake_cuda.capacity_bytes = 0
    assert main(command) == 0
    assert capsys.readouterr().err == "slabcut: The GPU ran out of memory, so the CPU finished the job.\n"
    assert_bitwise_equal(np.load(path.with_name("out.npy")), VALUES)
