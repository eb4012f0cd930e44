"""The `ContainerWriter` interface, which every format that can hold a whole file implements."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.types import Shape
from slabcut.engine.wholefile.entry import PlanEntry
from slabcut.engine.wholefile.plan import FilePlan


class ArrayStream(Protocol):
    """Reads arrays for a writer, with the export's device, memory budget, progress callback and cancel event."""

    def run(self, expression: ArrayExpression, block_unit: Shape, encode: BlockEncoder) -> None:
        """Call `encode` in parallel on blocks of `expression` whose shapes are multiples of `block_unit`."""

    def advance(self, size_bytes: int) -> None:
        """Report `size_bytes` of values that were processed without `run`. Raise if the export is canceled."""


class ContainerWriter(ABC):
    """Writes `plan` to `target` in one format. The constructor validates, and writes nothing.

    A new format is a subclass that `OutputFormat.container_writer_path` names. The constructor may edit `plan`, for
    example to drop what the format cannot hold: the report and the provenance are derived afterward.
    """

    summary: str
    """The format and its settings, for display."""
    is_directory = False
    """Whether the output is a directory instead of a file."""

    def __init__(self, plan: FilePlan, target: OutputSpec, options: ExportOptions) -> None:
        """Store the `plan` to execute, its `target` and the `options`."""
        self.plan, self.target, self.options = plan, target, options

    def get_array_options(self, entry: PlanEntry) -> ExportOptions:
        """Return the options for the array `entry`. Given shapes apply only to arrays with the main array's axes."""
        if self.options.chunks is None and not isinstance(self.options.shards, tuple):
            return self.options
        main_entry = self.plan.entries.get(self.plan.main_path)
        has_main_axes = main_entry and entry.link == main_entry.link and entry.kept_axes == main_entry.kept_axes
        return (
            self.options if has_main_axes else replace(self.options, chunks=None, shards=self.options.shards and "auto")
        )

    @abstractmethod
    def check_existing_output(self) -> None:
        """Raise `SlabcutError` if the existing output holds data that no export wrote, and so must not be replaced."""

    @abstractmethod
    def write(self, temporary_path: Path, stream: ArrayStream) -> None:
        """Write every entry that is not dropped to `temporary_path`, reading arrays with `stream`."""

    @abstractmethod
    def verify(self, temporary_path: Path, stream: ArrayStream) -> None:
        """Compare each array in `temporary_path` with the plan, using `stream`. A difference is a `MismatchError`."""

    @abstractmethod
    def read_fingerprint(self) -> str:
        """Return the fingerprint in the root attributes of the existing output, or "". Raise if it is damaged."""
