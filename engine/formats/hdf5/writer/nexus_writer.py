"""The writers of NeXus files: one dataset as an NXdata group, or a whole file that is NeXus already."""

import posixpath
from contextlib import closing

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.hdf5.writer.dataset_writer import Hdf5Writer
from slabcut.engine.formats.hdf5.writer.file_writer import Hdf5FileWriter
from slabcut.engine.formats.hdf5.writer.metadata import list_scale_names
from slabcut.engine.formats.hdf5.writer.nexus_description import NexusDescription, open_nexus_tree
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formatting import escape_text
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.wholefile.plan import FilePlan

_SIGNAL_PATH = "/entry/data/data"
_INTERPRETATIONS = {("HWC", 3): "rgb-image", ("HWC", 4): "rgba-image"}


class NexusWriter(Hdf5Writer):
    """Writes one dataset as the signal of the default NXdata group, with all that describes it in a NeXus source."""

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Choose the storage of `expression` from `options`, as for any HDF5 `target`."""
        super().__init__(expression, target, options)
        self._output.dataset_path = _SIGNAL_PATH
        self.summary = self.summary.replace("HDF5", target.format.name, 1)
        self._description: NexusDescription | None = None

    @staticmethod
    def get_unsupported_reason(expression: ArrayExpression) -> str | None:
        """Return why `expression` cannot be the signal of an NXdata group, or None if it can."""
        return None if expression.dtype.kind in "biufc" else "A NeXus signal holds numbers."

    def complete_metadata(self, output_metadata: OutputMetadata, context: ExecutionContext | None) -> OutputMetadata:
        """Plan in `context` what describes the dataset in a NeXus source. Add what is lost to `output_metadata`."""
        output_metadata = super().complete_metadata(output_metadata, context)
        try:
            tree = open_nexus_tree(self.expression) if context else None
        except SlabcutError:  # a file that cannot be listed can still have a readable dataset
            return _add_dropped(output_metadata, ["the rest of the NXentry"])
        if tree is None or context is None:
            return output_metadata
        recipe = Recipe.from_json(output_metadata.attributes["slabcut_recipe"])
        self._description = NexusDescription(tree, recipe, self.expression, context)
        paths = self._description.dropped_paths
        return _add_dropped(output_metadata, [path for path in paths if path not in output_metadata.variables])

    def write_metadata(self, dataset: h5py.Dataset, output_metadata: OutputMetadata) -> None:
        """Write the variables of `output_metadata` beside `dataset`, and make it the default plot."""
        super().write_metadata(dataset, output_metadata)
        group, file = dataset.parent, dataset.file
        file.attrs.update({"default": "entry", "slabcut_recipe": output_metadata.attributes["slabcut_recipe"]})
        file.attrs["slabcut_source"] = output_metadata.attributes["slabcut_source"]
        group.parent.attrs.update({"NX_class": "NXentry", "default": "data"})
        group.attrs.update({"NX_class": "NXdata", "signal": posixpath.basename(_SIGNAL_PATH)})
        scale_names = list_scale_names(dataset) or ("",) * dataset.ndim
        names = [name if axis.source else "." for name, axis in zip(scale_names, output_metadata.axes, strict=True)]
        if names:
            group.attrs["axes"] = np.array(names, h5py.string_dtype())
        group.attrs.update({f"{name}_indices": np.int32(axis) for axis, name in enumerate(names) if name != "."})
        roles = self.expression.layout.roles
        default_interpretation = "image" if roles.endswith("HW") else None
        if interpretation := _INTERPRETATIONS.get((roles[-3:], (0, *dataset.shape)[-1]), default_interpretation):
            dataset.attrs["interpretation"] = interpretation
        if self._description:
            with closing(self._description):
                self._description.write(dataset)


def _add_dropped(output_metadata: OutputMetadata, names: list[str]) -> OutputMetadata:
    """Return `output_metadata` with `names` among what the output lacks."""
    if not names:
        return output_metadata
    dropped = (*output_metadata.dropped, *map(escape_text, names))
    attributes = {**output_metadata.attributes, "slabcut_dropped": ", ".join(dropped)}
    return output_metadata._replace(attributes=attributes, dropped=dropped)


class NexusFileWriter(Hdf5FileWriter):
    """Writes a whole file that has an NXentry."""

    def __init__(self, plan: FilePlan, target: OutputSpec, options: ExportOptions) -> None:
        """Store `plan`, `target` and `options`. Raise `SlabcutError` if the source is not a NeXus file."""
        if not plan.tree.follows_convention(target.format.convention):
            raise SlabcutError(
                f"{plan.tree.name} has no NXentry, so the whole file would not be NeXus. Write it to .h5, or export "
                f"one dataset to {target.suffix}."
            )
        super().__init__(plan, target, options)
