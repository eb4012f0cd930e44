"""Windows restrictions that any system can simulate. `mypy --platform win32` finds calls that Windows lacks."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import psutil
import pytest

from slabcut.app.cli.recipe_format import quote_for_powershell
from slabcut.engine import DamagedChunkError, SlabcutError, open_dataset
from slabcut.engine.formats.dispatch import split_source
from slabcut.engine.formats.output_spec import parse_output_spec
from support.helpers import (
    DEFLATE,
    assert_bitwise_equal,
    corrupt_chunk,
    create_sample,
    read_hdf5,
    snapshot_directory,
    write_hdf5,
)

VALUES = create_sample((3, 20, 30))


def find_open_files(path):
    """Return the files at or below `path` that this process has open."""
    open_paths = (Path(file.path) for file in psutil.Process().open_files())
    return [file for file in open_paths if file.is_relative_to(os.path.realpath(path))]


@pytest.fixture
def source(tmp_path, monkeypatch):
    """An HDF5 file in the working directory, with renaming, replacing and removing open files denied as on Windows."""

    def deny_open_files(function):
        def checked_function(*paths, **options):
            if not options.get("dir_fd") and any(map(find_open_files, paths)):
                raise PermissionError(13, "Access is denied")
            return function(*paths, **options)

        return checked_function

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, deny_open_files(getattr(os, name)))
    monkeypatch.chdir(tmp_path)
    return write_hdf5(tmp_path / "in.h5", VALUES, (1, 20, 30), [DEFLATE], "FHW")


@pytest.mark.parametrize("name", ["a.h5", "a.h5::/b", "a.zarr", "a.tif", "a.npy", "a.csv", "a.png"])
def test_export_closes_files_before_renaming(source, name):
    with open_dataset(source) as view:
        for frame in (0, 1):
            view[frame].export(name, overwrite=True, verify=True)
    assert sorted(os.listdir()) == [name.partition("::")[0], "in.h5"]


def test_failed_export_closes_and_removes_its_file(source):
    corrupt_chunk(source, (2, 0, 0))
    with open_dataset(source) as view, pytest.raises(DamagedChunkError):
        view.export("a.h5", compression="lz4")
    assert os.listdir() == ["in.h5"]


def test_closed_source_can_be_replaced_while_its_view_is_referenced(source):
    with open_dataset(source) as view:
        view.read()
    os.replace(write_hdf5("new.h5", VALUES[0]), source)
    assert_bitwise_equal(read_hdf5(source), VALUES[0])


def test_export_to_open_output_fails_and_preserves_it(source, tmp_path):
    write_hdf5("a.h5", VALUES[0])
    expected = snapshot_directory(tmp_path)
    with open("a.h5", "rb"), open_dataset(source) as view, pytest.raises(SlabcutError, match="close it"):
        view.export("a.h5", overwrite=True)
    assert snapshot_directory(tmp_path) == expected


@pytest.mark.parametrize("file", [r"C:\my data\a.h5", "C:a.h5", r"\\server\share\a.h5", r"\\?\C:\a.h5"])
def test_drive_letter_is_not_parsed_as_dataset_separator(file):
    assert split_source(file) == (Path(file), None)
    assert split_source(f"{file}::/x/y") == (Path(file), "/x/y")
    target = parse_output_spec(f"{file}::/x/y")
    assert (target.path, target.dataset_path) == (Path(file), "/x/y")


@pytest.mark.parametrize("command", [["info"], ["info", "--json"], ["export", "--dry-run"]])
def test_non_utf8_stdout_escapes_unencodable_names(command, tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["温度"] = VALUES
    arguments = [sys.executable, "-m", "slabcut", *command, tmp_path / "in.h5"]
    output = subprocess.check_output(arguments, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert rb"\u6e29\u5ea6" in output


POWERSHELL_QUOTING = {
    "--select": "--select",
    "224,224": "'224,224'",
    "0.250": "'0.250'",
    "": "''",
    r"C:\my data\a.h5::/$(x)`n": r"'C:\my data\a.h5::/$(x)`n'",
    '{"a": "b c"}': """'{"a": "b c"}'""",
    "it's \u2019; x": "'it''s \u2019\u2019; x'",
}


def test_tokens_are_quoted_for_powershell():
    assert {token: quote_for_powershell(token) for token in POWERSHELL_QUOTING} == POWERSHELL_QUOTING


@pytest.mark.skipif(not shutil.which("pwsh"), reason="PowerShell is not installed")
def test_powershell_passes_quoted_tokens_unchanged():
    echo = map(quote_for_powershell, (sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"))
    output = subprocess.check_output(
        ["pwsh", "-NoProfile", "-Command", " ".join(["&", *echo, *POWERSHELL_QUOTING.values()])]
    )
    assert json.loads(output) == list(POWERSHELL_QUOTING)
