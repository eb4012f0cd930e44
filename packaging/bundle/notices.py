"""Collect the licenses of everything in the bundle. A file of unknown origin fails the build."""

import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

_LICENSE_PATTERN = re.compile(r"(?i)(licen[cs]e|copying|copyright|notice|patents)(?!.*\.py$)")
_INTRODUCTION = """\
slabcut is under the MIT license. This bundle also contains the software listed below, whose licenses are in the
directories beside this file. The texts that they refer to, including the LGPL and the GPL, are in common-licenses.

Qt and Qt for Python (PySide6, shiboken6), copyright The Qt Company and others, are used under the GNU LGPL version 3.
They are unmodified shared libraries in _internal/PySide6 and _internal/shiboken6, which you may replace.
Their source is at https://download.qt.io/official_releases/ under qt/ and QtForPython/, and the notices of the code
that Qt itself includes, such as ICU, are at https://doc.qt.io/qt-6/licenses-used-in-qt.html.
The system libraries are unmodified and shared too. They are from {system},
where `apt-get source PACKAGE=VERSION` gives their source.

"""


def write_notices(directory: Path, sources: Iterable[str], hdf5plugin_source: Path) -> None:
    """Write the licenses and a README.txt to `directory`.

    `sources` lists the files in the bundle. `hdf5plugin_source` is the source archive with the filters' licenses.
    """
    owners = {
        Path(package.locate_file(file)): package for package in metadata.distributions() for file in package.files or ()
    }
    files = {Path(source) for source in sources if Path(source).is_file()}
    excluded_directories = (Path(__file__).parent, Path(sysconfig.get_path("stdlib")))
    system_files = {
        file
        for file in files - owners.keys()
        if not any(map(file.is_relative_to, excluded_directories)) and not file.name.startswith("libpython")
    }
    lines = [
        _add_python_license(directory),
        *(
            _add_distribution_licenses(directory, package)
            for package in {owners[file] for file in files & owners.keys()}
        ),
        *(_add_system_package_license(directory, name) for name in set(map(_find_system_package, system_files))),
    ]
    with tarfile.open(hdf5plugin_source) as archive:
        license_files = [member for member in archive if member.isfile() and _LICENSE_PATTERN.search(member.name)]
        archive.extractall(directory / "hdf5plugin", license_files, filter="data")
    shutil.copytree("/usr/share/common-licenses", directory / "common-licenses")
    introduction = _INTRODUCTION.format(system=platform.freedesktop_os_release()["PRETTY_NAME"])
    (directory / "README.txt").write_text(introduction + "\n".join(sorted(lines, key=str.lower)) + "\n", "utf-8")


def _copy_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


def _add_python_license(directory: Path) -> str:
    """Copy Python's license to `directory`, and return its line for README.txt."""
    _copy_file(Path(sysconfig.get_path("stdlib"), "LICENSE.txt"), directory / "Python" / "LICENSE.txt")
    return f"Python {sys.version.split()[0]}"


def _add_distribution_licenses(directory: Path, package: metadata.Distribution) -> str:
    """Copy the licenses of `package` to `directory`, and return its line for README.txt."""
    license_files = [file for file in package.files or () if _LICENSE_PATTERN.search(str(file))]
    for file in license_files:
        _copy_file(Path(file.locate()), directory / package.name / file)
    license_expression = package.metadata.get("License-Expression")
    if not (license_files or license_expression):
        raise SystemExit(f"{package.name} declares no license.")
    return f"{package.name} {package.version}" + (f": {license_expression}" if license_expression else "")


def _find_system_package(file: Path) -> str:
    return _run_dpkg_query("--search", f"*/{file.parent.name}/{file.resolve().name}").partition(": ")[0]


def _add_system_package_license(directory: Path, package: str) -> str:
    """Copy the copyright file of the Debian `package` to `directory`, and return its line for README.txt."""
    name = package.partition(":")[0]
    _copy_file(Path("/usr/share/doc", name, "copyright"), directory / name / "copyright")
    return f"{name} {_run_dpkg_query('--show', '--showformat=${Version}', package)} (system library)"


def _run_dpkg_query(*arguments: str) -> str:
    return subprocess.check_output(["dpkg-query", *arguments], text=True)
