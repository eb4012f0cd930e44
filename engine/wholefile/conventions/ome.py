"""OME images: the axes that labels share with their image, coarser resolution levels, and OME-Zarr's metadata."""

import contextlib
import posixpath
from collections.abc import Iterator
from typing import Any

from slabcut.engine.errors import SlabcutError
from slabcut.engine.model.attributes import METADATA_ERRORS, decode_json_attribute, encode_json_attribute
from slabcut.engine.sources.tree import FileTree
from slabcut.engine.wholefile.dimensions import DimensionGraph
from slabcut.engine.wholefile.plan import FilePlan

_VERSION = "0.5"
_TOP_LEVEL_KEYS = ("multiscales", "omero", "labels", "image-label", "plate", "well", "bioformats2raw.layout", "series")
"""The attributes that version 0.5 nests under "ome"."""
_AXIS_TYPES = {"t": "time", "c": "channel"}


def _read_metadata(tree: FileTree, group_path: str) -> dict[str, Any]:
    """Return a copy of the OME metadata of the group `group_path`, in any version, or {} if it has none."""
    if isinstance(nested := decode_json_attribute(tree.get_attribute(group_path, "ome")), dict):
        return nested
    values = {key: tree.get_attribute(group_path, key) for key in _TOP_LEVEL_KEYS}
    return {key: decode_json_attribute(value) for key, value in values.items() if value is not None}


def _iter_groups(tree: FileTree) -> Iterator[str]:
    """Yield the path of each group of `tree`, if one of them is an OME-Zarr image."""
    paths = [node.path for node in tree.nodes.values() if node.kind == "group"]
    if any(isinstance(_read_metadata(tree, path).get("multiscales"), list) for path in paths):
        yield from paths


def _find_images(tree: FileTree) -> dict[str, str]:
    """Return the path of the finest level of each OME-Zarr image, by the path of its group."""
    images = {}
    for group_path in _iter_groups(tree):
        with contextlib.suppress(*METADATA_ERRORS):
            name = _read_metadata(tree, group_path)["multiscales"][0]["datasets"][0]["path"]
            if node := tree.find_array(name, group_path):
                images[group_path] = node.path
    return images


def _find_coarser_levels(tree: FileTree) -> Iterator[tuple[str, str]]:
    """Yield the path of each coarser level of the main array and of each OME-Zarr image, and that of its image."""
    for path in filter(None, dict.fromkeys((tree.main_path, *_find_images(tree).values()))):
        with contextlib.suppress(SlabcutError):
            levels = tree.open_source(path).find_resolution_levels()
            yield from ((level.path, path) for level in levels if level.path in tree.nodes)


def link_images(graph: DimensionGraph) -> None:
    """Share the axes of each label image with its image by name, and have the recipe resolved on every image."""
    tree, images = graph.tree, _find_images(graph.tree)
    for level_path, _ in _find_coarser_levels(tree):
        for node in (tree.nodes[level_path], *tree.iter_descendants(level_path)):  # an Imaris level is a group
            if node.shape is not None:
                graph.share(node.path, ())
    for group_path, path in images.items():
        labels_path = posixpath.dirname(group_path)
        image_path = posixpath.basename(labels_path) == "labels" and images.get(posixpath.dirname(labels_path))
        if not image_path:
            graph.add_peer(path)
            continue
        names = [list(map(posixpath.basename, tree.nodes[item].dimensions)) for item in (image_path, path)]
        dimensions = dict(zip(names[0], graph.get_dimensions(image_path), strict=False))
        graph.share(path, [dimensions.get(name) for name in names[1]])
        graph.set_role(path, "label")


def update_images(plan: FilePlan) -> None:
    """Drop the coarser levels, and describe the cut images in the metadata of OME-Zarr 0.5."""
    for level_path, path in _find_coarser_levels(plan.tree):
        plan.drop(level_path, f"it is a coarser level of {path}")
    for group_path in _iter_groups(plan.tree):
        if not (metadata := _read_metadata(plan.tree, group_path)):
            continue
        for key in _TOP_LEVEL_KEYS:
            plan.set_attribute(group_path, key, None)
        try:
            if "multiscales" in metadata:
                _update_image(plan, group_path, metadata)
        except METADATA_ERRORS:
            plan.drop_attribute(group_path, "ome")
        else:
            plan.set_attribute(group_path, "ome", encode_json_attribute({**metadata, "version": _VERSION}))


def _update_image(plan: FilePlan, group_path: str, metadata: dict[str, Any]) -> None:
    """Edit the `metadata` of the image `group_path` to describe its finest level after the cut.

    Raise one of `METADATA_ERRORS` if it is malformed, or if the result is no OME image.
    """
    multiscale = metadata["multiscales"][0]
    dataset = multiscale["datasets"][0]
    entry = plan.entries[posixpath.join(group_path, dataset["path"])]
    axes = [
        {"name": axis, "type": _AXIS_TYPES.get(axis, "space")} if isinstance(axis, str) else axis
        for axis in multiscale.get("axes", "tczyx")
    ]
    if not plan.is_written(entry.path) or sum(axes[axis].get("type") == "space" for axis in entry.kept_axes) < 2:
        raise ValueError("an image has at least two spatial axes")
    grid = {"scale": [1.0] * len(axes), "translation": [0.0] * len(axes)}
    grid |= {item["type"]: list(item[item["type"]]) for item in dataset.get("coordinateTransformations", ())}
    for axis, axis_metadata in enumerate(axes):
        mapping = plan.get_axis_cut(entry.path, axis)
        if axis_metadata.get("type") == "channel":
            _update_channels(plan, entry.path, axis, metadata)
        elif mapping.scale is None:  # the indices are not evenly spaced
            grid["scale"][axis], grid["translation"][axis] = 1.0, 0.0
            axis_metadata.pop("unit", None)
        else:
            grid["translation"][axis] += grid["scale"][axis] * (mapping.origin + (mapping.scale - 1) / 2)
            grid["scale"][axis] *= mapping.scale
    dataset["coordinateTransformations"] = [{"type": kind, kind: values} for kind, values in grid.items()]
    for item in (*dataset["coordinateTransformations"], *multiscale.get("coordinateTransformations", ())):
        item[item["type"]] = [item[item["type"]][axis] for axis in entry.kept_axes]
    multiscale.pop("version", None)
    multiscale |= {"axes": [axes[axis] for axis in entry.kept_axes], "datasets": [dataset]}
    metadata["multiscales"] = [multiscale]
    if entry.steps:
        plan.set_attribute(entry.path, "slabcut_axes", None)
        metadata.get("omero", {}).pop("rdefs", None)  # it has the indices of a default plane


def _update_channels(plan: FilePlan, path: str, axis: int, metadata: dict[str, Any]) -> None:
    """Keep those channels in `metadata` that the cut selects on `axis` of the image `path`."""
    mapping = plan.get_axis_cut(path, axis)
    if mapping.is_reduced or len(metadata.get("omero", {}).get("channels", ())) != mapping.source_size:
        metadata.pop("omero", None)
        return
    channels = metadata["omero"]["channels"]
    for step in mapping.steps:
        indices = step.arguments[axis]
        channels = [channels[index] for index in ([indices] if isinstance(indices, int) else indices)]
    metadata["omero"]["channels"] = channels
