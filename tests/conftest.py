"""Hypothesis profiles, and fixtures that override the thresholds of the engine."""

import gc
import os
import threading

import pytest
from hypothesis import HealthCheck, settings

from slabcut.engine.codecs.native import jit
from slabcut.engine.config import config

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin for 0.1 s in each subprocess

pytest_plugins = ["support.cuda_fixtures"]

_COMMON_SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=40, **_COMMON_SETTINGS)
settings.register_profile("thorough", max_examples=1000, **_COMMON_SETTINGS)
settings.load_profile("quick")


def pytest_collection_finish():
    """Exclude the imported modules and the test items from garbage collections, which would scan them each time."""
    gc.freeze()


@pytest.fixture
def set_config(monkeypatch):
    """A function that overrides thresholds of `config`, by keyword, until the test ends. An unknown name raises."""

    def override_thresholds(**thresholds):
        for name, value in thresholds.items():
            monkeypatch.setattr(config, name, value)

    return override_thresholds


@pytest.fixture
def batched_reads(set_config):
    """Force batched decoding. Test data is so small that it would otherwise be decoded per chunk."""
    set_config(max_per_chunk_read_count=0)


@pytest.fixture(params=["per_chunk", "batched"])
def read_mode(request):
    """Run the test once with per-chunk decoding, the default for small reads, and once with batched decoding."""
    if request.param == "batched":
        request.getfixturevalue("batched_reads")


@pytest.fixture
def unloaded_kernels(monkeypatch):
    """Make `jit` behave as in a new process, which has not loaded numba."""
    for name, value in {"_kernels": None, "_accumulated_bytes": 0, "_is_background_only": False}.items():
        monkeypatch.setattr(jit, name, value)
    monkeypatch.setattr(jit, "_load_attempt_lock", threading.Lock())
