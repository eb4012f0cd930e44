"""Conventions by which HDF5 files identify their main data, label its axes and scale its values.

To add one, write a module in this package and list its `Convention` in `_CONVENTIONS`.
"""

import contextlib
import posixpath
from collections.abc import Sequence
from dataclasses import replace

import h5py

from slabcut.engine.errors import DamagedChunkError
from slabcut.engine.formats.hdf5.conventions import (
    berkeley_emd,
    bigdataviewer,
    cf,
    dxchange,
    eiger,
    episodes,
    fiji,
    hdfeos,
    hyperspy,
    ilastik,
    images,
    imaris,
    labels,
    matlab,
    nexus,
    nexus_default,
    nwb,
    nwb_series,
    pixel_mask,
    scales,
    velox,
)
from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, Convention, ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.paths import find_object
from slabcut.engine.formats.hdf5.stacks.spec import StackSpec
from slabcut.engine.model.attributes import METADATA_ERRORS
from slabcut.engine.model.layout import Layout
from slabcut.engine.model.metadata import Axis
from slabcut.engine.model.validity import Validity

# In order of precedence: if two conventions supply the same field, the earlier one is used.
_CONVENTIONS = (
    Convention("dimension labels", labels.read_letters),
    Convention("dimension scales", scales.read_metadata),
    Convention("CF", cf.read_metadata),
    Convention("ilastik axistags", ilastik.read_metadata),
    Convention("HDF5 image", images.read_metadata),
    Convention("Imaris", imaris.read_metadata, find_stacks=imaris.find_stacks),
    Convention("BigDataViewer", bigdataviewer.read_metadata, find_stacks=bigdataviewer.find_stacks),
    Convention("DXchange", dxchange.read_metadata, dxchange.find_main_paths),
    Convention("Eiger/NXmx", eiger.read_metadata, find_stacks=eiger.find_stacks),
    Convention("NeXus", nexus.read_metadata, nexus_default.find_main_paths),
    Convention("detector mask", pixel_mask.read_metadata),
    Convention("NWB", nwb.read_metadata),
    Convention("NWB", nwb_series.read_metadata, nwb_series.find_main_paths),
    Convention("HyperSpy", hyperspy.read_metadata, hyperspy.find_main_paths),
    Convention("Velox EMD", velox.read_metadata, velox.find_main_paths),
    Convention("Berkeley EMD", berkeley_emd.read_metadata, berkeley_emd.find_main_paths),
    Convention("HDF-EOS5", hdfeos.read_metadata),
    Convention("ALOHA", episodes.read_aloha_metadata),
    Convention("robomimic", episodes.read_robomimic_metadata),
    Convention("MATLAB", matlab.read_metadata),
    Convention("dimension labels", labels.read_names),
    Convention("Fiji", fiji.read_metadata),
)
_METADATA_ERRORS = (*H5_ERRORS, *METADATA_ERRORS, DamagedChunkError)


def read_conventions(dataset: h5py.Dataset, file: h5py.File | None, path: str) -> ConventionMetadata:
    """Return the merged convention metadata of `dataset`, which was reached at `path` in `file`, if that is known.

    Behind an external link, the group at that path describes the dataset, and its HDF5 parent does not.
    """
    group_path = posixpath.dirname(path)
    group = None if file is None else Node(find_object(file, group_path), group_path)
    return read_node_conventions(Node(dataset, path, group))


def read_node_conventions(dataset: Node) -> ConventionMetadata:
    """Return the merged metadata of all conventions for `dataset`, with one `Axis` per dimension.

    A convention whose metadata cannot be read is skipped.
    """
    merged_metadata = ConventionMetadata((Axis(),) * dataset.rank)
    for convention in _CONVENTIONS:
        try:
            if (convention_metadata := convention.read_metadata(dataset)) is not EMPTY_METADATA:
                merged_metadata = _merge_metadata(merged_metadata, convention_metadata, convention.name)
        except _METADATA_ERRORS:  # malformed metadata must not prevent opening the data
            continue
    return merged_metadata


def find_declared_main_data(group: Node, *, only_stacks: bool = False) -> tuple[str, Sequence[str | StackSpec]]:
    """Return the name of the first convention that identifies the main data of `group`, and its candidates.

    A candidate is a `StackSpec` or, unless `only_stacks` is True, a dataset path. Return ("", ()) if there is none.
    """
    for convention in _CONVENTIONS:
        with contextlib.suppress(*_METADATA_ERRORS):
            stacks = convention.find_stacks(group)
            if candidates := stacks if stacks or only_stacks else convention.find_main_paths(group):
                return convention.name, candidates
    return "", ()


def _merge_metadata(first: ConventionMetadata, second: ConventionMetadata, convention_name: str) -> ConventionMetadata:
    """Fill the empty fields of `first` from `second`, which the convention `convention_name` supplied.

    A role that `first` has assigned is not given to another axis. Contradictory scalings set `physical_error`.
    """
    axes = first.axes
    if len(second.axes) == len(axes):
        used_roles = set(first.get_layout().roles)
        axes = tuple(
            axis.merge_missing_fields(
                replace(other_axis, letter="") if Layout(other_axis.letter).roles in used_roles else other_axis
            )
            for axis, other_axis in zip(axes, second.axes, strict=True)
        )
    has_new_letters = [axis.letter for axis in axes] != [axis.letter for axis in first.axes]
    scaling_source = first if first.scaling or first.physical_error else second
    has_conflict = first.scaling and second.scaling and not first.scaling.is_equivalent(second.scaling)
    conflict = f"its {convention_name} scaling contradicts that of another convention" if has_conflict else ""
    return ConventionMetadata(
        axes,
        scaling_source.scaling,
        scaling_source.scaling_attributes,
        first.element_size or second.element_size,
        second.no_data if first.no_data is None else first.no_data,
        first.files | second.files,
        first.layout_conventions + (convention_name,) * has_new_letters,
        _merge_validity(first.validity, second.validity),
        first.physical_error or second.physical_error or conflict,
        first.unit or second.unit,
        first.mask or second.mask,
    )


def _merge_validity(first: Validity | None, second: Validity | None) -> Validity | None:
    """Return `first` with the gaps of `second` added, or whichever of them is not None.

    CF supplies the missing values and the valid range; later conventions add only detector gaps.
    """
    return replace(first, gaps=first.gaps + second.gaps) if first and second else first or second
