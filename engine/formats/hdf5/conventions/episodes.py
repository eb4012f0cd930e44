"""Robot episodes in the layouts of ALOHA and robomimic, which have no axis attributes."""

import re

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata, create_axes
from slabcut.engine.formats.hdf5.conventions.node import Node

_ALOHA_PATTERN = re.compile(r"/(?:action|base_action|observations/(?P<camera>images/)?.+)")
_ROBOMIMIC_PATTERN = re.compile(r"(?P<demo>/data/demo_[0-9]+)/(?P<camera>(?:next_)?obs/)?.+")
_MAX_CHANNEL_COUNT = 4


def read_aloha_metadata(dataset: Node) -> ConventionMetadata:
    """Return the axes FHWC for a raw camera `dataset` of an ALOHA episode, and a leading F for its other arrays."""
    if not (match := _ALOHA_PATTERN.fullmatch(dataset.path)) or not dataset.group.has_link("/observations/qpos"):
        return EMPTY_METADATA
    image_letters = {3: "HW", 4: "HWC"}.get(dataset.rank, "") if match["camera"] else ""
    return _create_metadata(dataset, dataset.group.open_member("/action"), image_letters)


def read_robomimic_metadata(dataset: Node) -> ConventionMetadata:
    """Return the axes FHWC for a camera `dataset` of a robomimic demo, and a leading F for its other arrays."""
    if not (match := _ROBOMIMIC_PATTERN.fullmatch(dataset.path)):
        return EMPTY_METADATA
    group, demo_path = dataset.group, match["demo"]
    actions = group.open_member(f"{demo_path}/actions") or group.open_member(f"{demo_path}/states")
    is_camera = bool(match["camera"]) and dataset.rank == 4 and dataset.shape[3] <= _MAX_CHANNEL_COUNT
    return _create_metadata(dataset, actions, "HWC" * is_camera)


def _create_metadata(dataset: Node, actions: Node | None, image_letters: str) -> ConventionMetadata:
    """Return the axis F, followed by `image_letters`, if `dataset` has as many frames as `actions`."""
    if actions is None or not dataset.rank or dataset.shape[:1] != actions.shape[:1]:
        return EMPTY_METADATA
    return ConventionMetadata(create_axes(f"F{image_letters}".ljust(dataset.rank, "?")))
