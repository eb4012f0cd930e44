"""The table of output formats, and the parser of output paths."""

import os
from dataclasses import dataclass
from pathlib import Path

from slabcut.engine.errors import UsageError
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.references import DESCRIBING_ATTRIBUTES, REFERENCE_ATTRIBUTES

COMPRESSIONS = ("none", "gzip", "lz4", "zstd", "bitshuffle")


@dataclass(frozen=True)
class OutputFormat:
    """A registry entry: the writer of a format, and the properties that are needed without importing that writer."""

    name: str
    suffixes: tuple[str, ...]
    writer_path: str
    """The `Writer` subclass as "module:Class", relative to this package. It is imported on first use."""
    compressions: tuple[str, ...] = ()
    """The codecs that the `compression` option can select."""
    default_compression: str = "none"
    """A description for display."""
    supports_chunks: bool = False
    supports_pyramid: bool = False
    supports_dataset_paths: bool = False
    """Whether `OUT::/path` names a dataset in the output."""
    supports_scaling: bool = False
    """Whether the format's readers apply the attributes that convert stored values to physical values."""
    kept_references: tuple[str, ...] = ()
    """The CF attributes, such as `bounds`, whose variables are written beside a dataset."""
    keeps_global_attributes: bool = False
    stores_metadata: bool = True
    """Whether the format stores attributes and coordinates."""
    supports_fps: bool = False
    is_rendered: bool = False
    """Whether the output has display colors instead of the values."""
    is_directory_store: bool = False
    """Whether each dataset is a directory and each chunk a file, so that several processes can write one dataset."""
    container_writer_path: str = ""
    """The `ContainerWriter` subclass for whole files, in the form of `writer_path`, or "" if there is none."""
    convention: str = ""
    """The convention that the suffix promises, such as "NeXus". A bare file that follows it is exported whole."""

    @property
    def declares_no_data(self) -> bool:
        """Whether an output records its no-data value, so that readers treat every element with it as missing."""
        return self.stores_metadata and not self.is_rendered


HDF5 = OutputFormat(
    "HDF5",
    (".h5", ".hdf5", ".hdf"),
    "hdf5.writer.dataset_writer:Hdf5Writer",
    COMPRESSIONS,
    "as the source",
    supports_chunks=True,
    supports_dataset_paths=True,
    supports_scaling=True,
    kept_references=DESCRIBING_ATTRIBUTES,
    container_writer_path="hdf5.writer.file_writer:Hdf5FileWriter",
)
NEXUS = OutputFormat(
    "NeXus",
    (".nxs",),
    "hdf5.writer.nexus_writer:NexusWriter",
    COMPRESSIONS,
    "as the source",
    supports_chunks=True,
    supports_scaling=True,
    kept_references=DESCRIBING_ATTRIBUTES,
    container_writer_path="hdf5.writer.nexus_writer:NexusFileWriter",
    convention="NeXus",
)
NETCDF = OutputFormat(
    "netCDF-4",
    (".nc", ".nc4"),
    "netcdf.writer:NetcdfWriter",
    ("none", "gzip", "zstd"),
    "as the source, or gzip",
    supports_chunks=True,
    supports_scaling=True,
    kept_references=REFERENCE_ATTRIBUTES,
    keeps_global_attributes=True,
    container_writer_path="netcdf.file_writer:NetcdfFileWriter",
    convention="netCDF",
)
PACKED = OutputFormat(
    "HDF5, packed LZ4 frames",
    HDF5.suffixes,
    "hdf5.writer.packed:PackedWriter",
    default_compression="lz4",
    supports_dataset_paths=True,
    supports_scaling=True,
)
ZARR = OutputFormat(
    "Zarr",
    (".zarr",),
    "zarr.writer:ZarrWriter",
    COMPRESSIONS,
    "zstd",
    supports_chunks=True,
    supports_dataset_paths=True,
    supports_scaling=True,
    kept_references=DESCRIBING_ATTRIBUTES,
    is_directory_store=True,
    container_writer_path="zarr.file_writer:ZarrFileWriter",
)
OME_ZARR = OutputFormat(
    "OME-Zarr",
    (".ome.zarr",),
    "zarr.ome_writer:OmeZarrWriter",
    COMPRESSIONS,
    "zstd",
    supports_chunks=True,
    supports_pyramid=True,
    is_directory_store=True,
    container_writer_path="zarr.ome_file_writer:OmeZarrFileWriter",
)
TIFF = OutputFormat("TIFF", (".tif", ".tiff"), "tiff.writer:TiffWriter", ("none", "gzip", "zstd"))
OME_TIFF = OutputFormat(
    "OME-TIFF", (".ome.tif", ".ome.tiff"), "tiff.ome_writer:OmeTiffWriter", TIFF.compressions, supports_pyramid=True
)
NPY = OutputFormat("NumPy", (".npy",), "npy:NpyWriter", stores_metadata=False)
CSV = OutputFormat("CSV", (".csv",), "csv:CsvWriter", stores_metadata=False)
PNG = OutputFormat("PNG frames (rendered)", (".png",), "rendered:PngWriter", (), "lossless, 8 bits", is_rendered=True)
MP4 = OutputFormat(
    "MP4 video (rendered)", (".mp4",), "rendered:Mp4Writer", (), "H.264, lossy", supports_fps=True, is_rendered=True
)
FORMATS = (HDF5, PACKED, NEXUS, NETCDF, ZARR, OME_ZARR, TIFF, OME_TIFF, NPY, CSV, PNG, MP4)

_FORMAT_BY_SUFFIX = {suffix: format for format in FORMATS if format is not PACKED for suffix in format.suffixes}


@dataclass(frozen=True)
class OutputSpec:
    """A parsed output: the `path` of its file or directory, and the lowercase `suffix` that selects its format."""

    path: Path
    suffix: str
    dataset_path: str | None = None
    """The absolute path after "::", or None."""

    @property
    def format(self) -> OutputFormat:
        """The output format that `suffix` selects."""
        return _FORMAT_BY_SUFFIX[self.suffix]

    @property
    def frames_directory(self) -> Path:
        """The directory that receives the PNG frames if there are several."""
        return self.path.with_name(f"{self.path.stem}_frames")

    def __str__(self) -> str:
        """Return the output as `OUT` or `OUT::/path`."""
        return str(self.path) if self.dataset_path is None else f"{self.path}::{self.dataset_path}"


def parse_output_spec(output: str | os.PathLike[str]) -> OutputSpec:
    """Parse `output`, given as `OUT` or `OUT::/path`. The file name ends at the last "::" after a known suffix.

    Raise `UsageError` if `output` is not a path, its suffix is unknown, or its dataset path is invalid.
    """
    if not isinstance(output, str | os.PathLike):
        raise UsageError(f"`output` must be a path; got {output!r}.")
    text = os.fspath(output)
    for path_end in (*(offset for offset in reversed(range(len(text))) if text.startswith("::", offset)), len(text)):
        path = Path(os.path.expanduser(text[:path_end]))
        if suffix := max(filter(path.name.lower().endswith, _FORMAT_BY_SUFFIX), key=len, default=""):
            parts = [part for part in text[path_end + 2 :].split("/") if part not in ("", ".")]
            if path_end < len(text) and (not parts or ".." in parts):
                raise UsageError(f"{escape_text(text)} names no dataset after '::'.")
            if not all(map(str.isprintable, parts)):
                raise UsageError(f"The dataset's name in {escape_text(text)} is not printable text.")
            return OutputSpec(path, suffix, "/" + "/".join(parts) if parts else None)
    default_suffixes = dict.fromkeys(format.suffixes[0] for format in FORMATS)
    raise UsageError(
        f"The suffix of {escape_text(text)} selects the format, and must be one of {', '.join(default_suffixes)}."
    )
