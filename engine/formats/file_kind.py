"""Recognizes, without listing it, a file whose users expect an export to keep all of its datasets."""

import contextlib
from enum import StrEnum

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.catalog import Catalog
from slabcut.engine.formats.hdf5.catalog.file_catalog import Hdf5Catalog
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.paths import encode_path
from slabcut.engine.formats.output_spec import NETCDF, NEXUS
from slabcut.engine.model.attributes import extract_strings


class FileKind(StrEnum):
    """A convention for a whole file. The values of the first two equal those of `OutputFormat.convention`."""

    NETCDF = "netCDF"
    NEXUS = "NeXus"
    ALOHA = "ALOHA"
    ROBOMIMIC = "robomimic"


def detect_file_kind(catalog: Catalog, path: str) -> FileKind | None:
    """Return the kind of the file of `catalog`, in which the dataset `path` is displayed, or None if it has none."""
    if catalog.file_path.suffix.lower() in NETCDF.suffixes:
        return FileKind.NETCDF
    if not isinstance(catalog, Hdf5Catalog):
        return None
    with contextlib.suppress(SlabcutError, *H5_ERRORS):  # a damaged group must not keep its dataset from opening
        if "_NCProperties" in catalog.file.attrs:
            return FileKind.NETCDF
        if catalog.has_link("/action") and catalog.has_link("/observations/qpos"):
            return FileKind.ALOHA
        if path.startswith("/data/demo_"):
            return FileKind.ROBOMIMIC
        entry = catalog.file[encode_path("/".join(path.split("/")[:2]) or "/")]
        if [text.strip() for text in extract_strings(entry.attrs.get("NX_class"))] == ["NXentry"]:
            return FileKind.NEXUS
    return None


def get_default_suffix(kind: FileKind | None, source_suffix: str) -> str:
    """Return the suffix for a whole-file output of a source of `kind`, whose own suffix is `source_suffix`."""
    for format in (NETCDF, NEXUS):
        if format.convention == kind:
            return format.suffixes[0]
    if source_suffix.lower() in (".hdf5", ".hdf", ".zarr"):
        return source_suffix.lower()
    return ".h5"
