"""The writer of a whole file as OME-Zarr: the main array as the image, and its segmentations in the "labels" group."""

import posixpath
from dataclasses import replace
from pathlib import Path
from typing import Any

from slabcut.engine.errors import SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions
from slabcut.engine.formats.container import ArrayStream, ContainerWriter
from slabcut.engine.formats.fingerprint import FINGERPRINT_ATTRIBUTE
from slabcut.engine.formats.metadata import create_output_metadata, to_json_value
from slabcut.engine.formats.ome import get_ome_letters, get_unsupported_layout_reason
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.portable_plan import name_mismatches
from slabcut.engine.formats.registry import validate_value_mode
from slabcut.engine.formats.zarr.ome_image import OmeImage
from slabcut.engine.formats.zarr.ome_store import (
    CHUNK_COUNT_ATTRIBUTE,
    OME_KEYS,
    count_chunk_files,
    read_node_attributes,
    require_replaceable,
)
from slabcut.engine.formats.zarr.ome_writer import OmeZarrWriter, get_image_name
from slabcut.engine.formatting import escape_text, format_count
from slabcut.engine.model.attributes import decode_json_attribute
from slabcut.engine.model.layout import Layout
from slabcut.engine.operators.result_axes import NameAllocator
from slabcut.engine.wholefile.entry import PlanEntry
from slabcut.engine.wholefile.plan import FilePlan

_PROVENANCE_ATTRIBUTES = ("slabcut_source", "slabcut_recipe", "slabcut_dropped", FINGERPRINT_ATTRIBUTE)
_DROP_REASON = "OME-Zarr holds one image and its labels"


class OmeZarrFileWriter(ContainerWriter):
    """Writes the main array of a plan, and the integer labels and masks that share its Y and X, with equal levels."""

    is_directory = True

    def __init__(self, plan: FilePlan, target: OutputSpec, options: ExportOptions) -> None:
        """Drop all other objects from `plan`. Raise `SlabcutError` if its main array is no OME image."""
        super().__init__(plan, target, options)
        main, order = self._get_main_expression()
        main_options = self.get_array_options(plan.entries[plan.main_path])
        chunks, shards = (
            _select_extents(shape, order, main.ndim) for shape in (main_options.chunks, main_options.shards)
        )
        is_label = plan.graph.roles.get(plan.main_path) == "label" and main.dtype.kind in "iu"
        method = options.pyramid_method or ("mode" if is_label else None)
        main_options = replace(options, chunks=chunks, shards=shards, pyramid_method=method)
        self._main = OmeImage(main.select_axes(order), main_options)
        self._images = {plan.main_path: ("", self._main)}
        """By the path in the source, the relative directory of the group, and its image."""
        self._add_labels(order, replace(main_options, pyramid=len(self._main.encoders), pyramid_method="mode"))
        self._drop_other_objects()
        settings = [self._main.summary]
        settings += [format_count(len(self._images) - 1, "label image")] * (len(self._images) > 1)
        settings += [f"reordered to {escape_text(self._main.expression.layout)}"] * (order != sorted(order))
        self.summary = f"{target.format.name} ({', '.join(settings)})"

    def _get_main_expression(self) -> tuple[ArrayExpression, list[int]]:
        """Return the main array's values, and its axes in OME-Zarr's order. Raise `SlabcutError` if it is no image."""
        plan = self.plan
        if not plan.is_written(plan.main_path):
            raise SlabcutError("OME-Zarr needs the main dataset as its image, but that is excluded or missing.")
        main = plan.leader_expressions.get(plan.main_path) or plan.get_expression(plan.main_path)
        letters = get_ome_letters(main)
        order = [letters.index(letter) for letter in OmeZarrWriter.axis_order if letter in letters]
        reason = get_unsupported_layout_reason(main, "OME-Zarr")
        if reason := reason or OmeZarrWriter.get_unsupported_reason(main.select_axes(order)):
            raise SlabcutError(reason)
        validate_value_mode(main, self.target.format)
        return main, order

    def _add_labels(self, order: list[int], options: ExportOptions) -> None:
        """Add an image with `options` for each label array. `order` has the main array's axes in the image's order."""
        plan, image = self.plan, self._main.expression
        main_dimensions, names = self._get_dimensions(plan.entries[plan.main_path]), NameAllocator(())
        letters = get_ome_letters(image)
        for entry in plan.written_entries:
            is_label = entry.path != plan.main_path and plan.graph.roles.get(entry.path) in ("label", "mask")
            if not (is_label and entry.shape and (expression := plan.get_expression(entry.path)).dtype.kind in "iu"):
                continue
            dimensions = self._get_dimensions(entry)
            image_dimensions = [main_dimensions[axis] for axis in order]
            shared_axes = [dimensions.index(item) for item in image_dimensions if item in dimensions]
            missing_axes = [axis for axis, item in enumerate(image_dimensions) if item not in dimensions]
            has_other_axes = any(size != 1 for axis, size in enumerate(expression.shape) if axis not in shared_axes)
            if has_other_axes or any(letters[axis] in "YX" for axis in missing_axes):
                continue
            expression = expression.select_axes(shared_axes).insert_axes(missing_axes, Layout(letters))
            label_image = _create_label_image(replace(expression, layout=Layout(letters)), options)
            self._images[entry.path] = f"labels/{names.allocate_name(self._get_label_name(entry))}", label_image

    def _get_dimensions(self, entry: PlanEntry) -> list[Any]:
        """Return the dimension of each output axis of the array `entry`."""
        dimensions = self.plan.graph.get_dimensions(entry.path)
        return [dimensions[axis] for axis in entry.kept_axes]

    def _get_label_name(self, entry: PlanEntry) -> str:
        """Return the name of the label array `entry`, or that of its group if it is a level of an OME-Zarr image."""
        is_level = bool(self._read_ome_metadata(entry.node.parent_path))
        return posixpath.basename(entry.node.parent_path) if is_level else entry.node.name

    def _read_ome_metadata(self, group_path: str) -> dict[str, Any]:
        """Return the OME metadata that the plan gives the group `group_path`, or {} if it has none."""
        metadata = decode_json_attribute(self.plan.get_attributes(group_path).get("ome"))
        return metadata if isinstance(metadata, dict) else {}

    def _drop_other_objects(self) -> None:
        """Drop each object that is neither an image nor a group above one, and report what those groups lose."""
        plan = self.plan
        for entry in plan.written_entries:
            prefix = entry.path.rstrip("/") + "/"
            if not plan.is_written(entry.path) or entry.path in self._images:
                continue
            if not any(path.startswith(prefix) for path in self._images):
                plan.drop(entry.path, _DROP_REASON)
            elif names := [name for name in plan.tree.read_attributes(entry.path) if not _is_regenerated(name)]:
                plan.notes.append(
                    escape_text(f"Dropped attributes of {entry.path} ({_DROP_REASON}): {', '.join(names)}.")
                )

    def check_existing_output(self) -> None:
        """Raise `SlabcutError` if the existing output is not a Zarr store, or holds data that no export wrote."""
        require_replaceable(self.target, self.options.overwrite)

    def read_fingerprint(self) -> str:
        """Return the fingerprint of the existing store, or "" if it has none or has lost a chunk file."""
        root = self.target.path
        attributes = read_node_attributes(root)
        for directory, image in self._images.values():  # raises if a group or a level is missing
            for name in ("", *map(str, range(len(image.encoders)))):
                read_node_attributes(root / directory / name)
        is_complete = attributes.get(CHUNK_COUNT_ATTRIBUTE) == count_chunk_files(root)
        return str(attributes.get(FINGERPRINT_ATTRIBUTE, "")) if is_complete else ""

    def write(self, temporary_path: Path, stream: ArrayStream) -> None:
        """Write the levels of each image to `temporary_path` from `stream`, and then the groups."""
        plan, main = self.plan, self._main
        main_metadata = create_output_metadata(main.expression, plan.recipe, self.target.format)
        for path, (directory, image) in self._images.items():
            metadata = create_output_metadata(image.expression, plan.recipe, self.target.format)
            if image is not main:  # labels rarely repeat the calibration of their image
                axes_by_letter = dict(zip(get_ome_letters(main.expression), main_metadata.axes, strict=True))
                main_axes = [axes_by_letter[letter] for letter in get_ome_letters(image.expression)]
                pairs = zip(metadata.axes, main_axes, strict=True)
                axes = (main_axis if len(axis.indices) == len(main_axis.indices) else axis for axis, main_axis in pairs)
                metadata = metadata._replace(axes=tuple(axes))
                label = self._read_ome_metadata(plan.entries[path].node.parent_path).get("image-label")
                label = (
                    {key: value for key, value in label.items() if key != "version"} if isinstance(label, dict) else {}
                )
                ome = {"image-label": main.add_version(label | {"source": {"image": "../../"}})}
                ome |= image.describe_multiscales(posixpath.basename(directory), main_axes)
                main.create_group(temporary_path / directory, ome)
            image.create_arrays(temporary_path / directory, metadata)
            _run_passes(image, temporary_path / directory, image.create_encoders(temporary_path / directory), stream)
        if names := [posixpath.basename(directory) for directory, _ in self._images.values() if directory]:
            main.create_group(temporary_path / "labels", {"labels": names})
        root_attributes = plan.get_attributes("/")
        attributes = {name: root_attributes[name] for name in _PROVENANCE_ATTRIBUTES if name in root_attributes}
        attributes[CHUNK_COUNT_ATTRIBUTE] = count_chunk_files(temporary_path)
        ome = main.describe_multiscales(get_image_name(self.target), main_metadata.axes)
        ome |= main.describe_channels(temporary_path)
        main.create_group(temporary_path, ome, to_json_value(attributes))

    def verify(self, temporary_path: Path, stream: ArrayStream) -> None:
        """Compare each level of each image in `temporary_path` with the plan, using `stream`."""
        for path, (directory, image) in self._images.items():
            with name_mismatches(path):
                _run_passes(
                    image, temporary_path / directory, image.create_verifiers(temporary_path / directory), stream
                )


def _create_label_image(expression: ArrayExpression, options: ExportOptions) -> OmeImage:
    """Return the label image of `expression`, which has the axes of the main image, as the shapes in `options` do.

    A channel axis of length 1 is removed. napari splits the image into a layer for each channel and aligns layers by
    their last axes, so it would pair the image's time axis with that axis.
    """
    letters = get_ome_letters(expression)
    axes = [axis for axis, size in enumerate(expression.shape) if (letters[axis], size) != ("C", 1)]
    chunks, shards = (_select_extents(shape, axes, expression.ndim) for shape in (options.chunks, options.shards))
    return OmeImage(expression.select_axes(axes), replace(options, chunks=chunks, shards=shards))


def _run_passes(image: OmeImage, directory: Path, encoders: list[BlockEncoder], stream: ArrayStream) -> None:
    """Pass each level of `image`, whose group is `directory`, to its member of `encoders`, reading with `stream`."""
    stream.run(image.expression, image.schedule.block_unit, image.schedule.create_encoder(encoders))
    image.run_later_passes(directory, encoders, stream.run)


def _select_extents(shape: Any, axes: list[int], rank: int) -> Any:
    """Return the extents of the option `shape` on `axes` if it has `rank` extents, and otherwise `shape` unchanged."""
    return tuple(shape[axis] for axis in axes) if isinstance(shape, tuple) and len(shape) == rank else shape


def _is_regenerated(name: str) -> bool:
    """Return whether the output has its own version of the group attribute `name`."""
    return name in OME_KEYS or name.startswith("slabcut_")
