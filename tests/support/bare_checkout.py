"""A pytest plugin that lets `pytest -m gpu` run with no Qt, no Hypothesis and no installed slabcut."""

import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

_TESTS_DIRECTORY = Path(__file__).resolve().parents[1]
_GPU_TEST_DIRECTORIES = (_TESTS_DIRECTORY / "engine/execution/devices/cuda", _TESTS_DIRECTORY / "contracts/devices")


def pytest_addoption(parser):
    if not find_spec("pytestqt"):
        parser.addini("qt_api", "pytest-qt's setting, which would be an error without it")


def pytest_load_initial_conftests(early_config):
    if early_config.known_args_namespace.markexpr != "gpu":
        return
    if not find_spec("slabcut"):
        sys.path.append(str(_TESTS_DIRECTORY.parent / "packaging" / "typecheck"))
    if not find_spec("hypothesis"):
        sys.modules["hypothesis"] = MagicMock()  # the suite's `conftest` and `helpers` import it


def pytest_ignore_collect(collection_path, config):
    if config.option.markexpr != "gpu":
        return None
    path = collection_path.resolve()
    is_elsewhere = not any(
        path.is_relative_to(directory) or directory.is_relative_to(path) for directory in _GPU_TEST_DIRECTORIES
    )
    lacks_hypothesis = path.name == "test_properties.py" and isinstance(sys.modules.get("hypothesis"), MagicMock)
    return is_elsewhere or lacks_hypothesis or None
