"""MATLAB 7.3 files. Their axes are stored in reverse, so rows come last."""

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata, create_axes
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.model.layout import UNKNOWN_LETTER

_NUMERIC_CLASSES = {
    "double",
    "single",
    "logical",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the axes of a numeric MATLAB array `dataset`, which end in WH."""
    if dataset.get_string("MATLAB_class") not in _NUMERIC_CLASSES or dataset.rank < 2 or min(dataset.shape[-2:]) < 2:
        return EMPTY_METADATA
    # MATLAB treats only these shapes as color images and movies. Other leading axes have no defined role.
    match dataset.shape:
        case (3, _, _):
            leading_letters = "C"
        case (_, 1 | 3, _, _):
            leading_letters = "FC"
        case _:
            leading_letters = UNKNOWN_LETTER * (dataset.rank - 2)
    return ConventionMetadata(create_axes(leading_letters + "WH"))


def is_internal_dataset(dataset: Node) -> bool:
    """Return True if `dataset` encodes MATLAB text, an object or the shape of an empty array as numbers."""
    matlab_class = dataset.get_string("MATLAB_class")
    return (
        (bool(matlab_class) and matlab_class not in _NUMERIC_CLASSES)
        or any(dataset.get_numbers("MATLAB_empty"))
        or "/#subsystem#/" in dataset.path
    )
