"""The fixture `gpu` runs a test twice: against the fake device, and under `-m gpu` against the real device."""

import pytest

from slabcut.engine.execution.devices import selection
from slabcut.engine.execution.devices.cuda import device, installation, startup


@pytest.fixture(scope="session")
def host_kernels(tmp_path_factory):
    pytest.importorskip("cupy", reason="needs the gpu extra")
    from support.host_kernels import HostKernels

    return HostKernels(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def fake_cuda(host_kernels, monkeypatch):
    """Fake CuPy and nvCOMP libraries, with a GPU that has not been started."""
    from support.fake_cuda import FakeCuda

    fake = FakeCuda(host_kernels)
    monkeypatch.setattr(installation, "has_driver", lambda: True)
    monkeypatch.setattr(startup, "_load_libraries", lambda: (fake.cupy, fake.nvcomp))
    monkeypatch.setattr(startup, "_state", startup._StartupState())
    monkeypatch.setattr(selection, "_missed_savings_seconds", 0.0)
    yield fake
    assert fake.violations == []


@pytest.fixture
def fake_gpu(fake_cuda):
    """The started fake GPU, without the self-check, which has tests of its own."""
    startup._state.gpu = device.Gpu(fake_cuda.cupy, fake_cuda.nvcomp)
    return startup._state.gpu


@pytest.fixture
def hardware_gpu():
    """The started real GPU."""
    if not (installation.has_driver() and installation.has_gpu_extra()):
        pytest.skip("needs an NVIDIA driver and the gpu extra")
    return startup.require_gpu()


@pytest.fixture(params=["fake", pytest.param("hardware", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue(f"{request.param}_gpu")
