"""The top-level `slabcut` package."""

import subprocess
import sys

import pytest

import slabcut
import slabcut.engine


def test_package_exports_the_engine_api():
    namespace = {}
    exec("from slabcut import *", namespace)
    for name in slabcut.engine.__all__:
        assert namespace[name] is getattr(slabcut.engine, name)
    assert set(slabcut.engine.__all__) <= set(dir(slabcut))


def test_unknown_attribute_error_names_the_package():
    with pytest.raises(AttributeError, match="module 'slabcut' has no attribute 'open_datset'"):
        _ = slabcut.open_datset


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["--version"], f"slabcut {slabcut.__version__}\n"), (["help", "export"], "usage: slabcut export")],
    ids=["version", "help"],
)
def test_module_runs_the_command_without_heavy_imports(arguments, expected):
    command = [sys.executable, "-X", "importtime", "-m", "slabcut", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith(expected)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "slabcut.app.cli.parser" in modules
    assert not modules & {"numpy", "h5py", "PySide6"}
