"""For PyInstaller. `build` runs it, with the path of hdf5plugin's source archive."""

import sys
from pathlib import Path

from PyInstaller.building.api import COLLECT, EXE, PYZ
from PyInstaller.building.build_main import Analysis
from PyInstaller.config import CONF
from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

here = Path(CONF["specpath"])
sys.path.append(str(here))
from notices import write_notices

analysis = Analysis(
    [str(here / "entry.py")],
    # These import their modules by name or from compiled code, where PyInstaller cannot see it.
    hiddenimports=[
        module
        for package in ("slabcut", "cftime", "imagecodecs", "isal", "netCDF4", "numcodecs")
        for module in collect_submodules(package, lambda name: ".tests" not in name and "xarray" not in name)
    ],
    datas=[
        *collect_data_files("slabcut.resources"),
        *collect_data_files("slabcut.docs"),
        *copy_metadata("slabcut", recursive=True),  # for `doctor` and zarr's entry points
    ],
    excludes=["readline", "tkinter", "setuptools", "PySide6.QtNetwork"],  # readline is under the GPL
    hookspath=[str(here)],
    module_collection_mode={"slabcut.engine.codecs.native": "py"},  # numba keys its cache on the source file
)
modules = PYZ(analysis.pure)
executable = EXE(modules, analysis.scripts, name="slabcut", exclude_binaries=True)
bundle = COLLECT(executable, analysis.binaries, analysis.datas, name="slabcut")
sources = [source for _, source, kind in (*analysis.pure, *analysis.binaries, *analysis.scripts) if kind != "SYMLINK"]
write_notices(Path(bundle.name, "licences"), sources, Path(sys.argv[1]))
