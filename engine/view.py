"""The lazy, immutable view, slabcut's Python interface: its metadata, reading and exporting."""

from __future__ import annotations

import importlib.util
import math
import os
import threading
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import numpy as np

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.execution import prefetch, reader
from slabcut.engine.execution.computed import list_notes
from slabcut.engine.execution.scheduler import compute_chunk_extents
from slabcut.engine.export_keywords import DatasetExportKeywords, expand_signature, reject_unknown_keywords
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.output_spec import parse_output_spec
from slabcut.engine.model.attributes import decode_attributes
from slabcut.engine.model.layout import Layout
from slabcut.engine.runtime.budget import parse_memory
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, DType, Shape
from slabcut.engine.view_chain import emit_device_warnings
from slabcut.engine.view_operators import ViewOperators

if TYPE_CHECKING:
    import xarray
    from numpy.typing import DTypeLike

    from slabcut.engine.export import ExportReport, ProgressCallback
    from slabcut.engine.formats.base import RenderSettings
    from slabcut.engine.formats.metadata import OutputMetadata


class View(ViewOperators):
    """A lazy, immutable chain of operators on a source. Get one from `open_dataset` or `from_array`.

    Values are read only by `read`, `batches` and `export`, and only those that the result covers; a `filter` also reads
    when its shape is first needed. Each operator returns a new view, and raises `UsageError` for an argument that is
    invalid for any data.

    Views of one source share its file, so closing one closes all. Several threads may read at once. A view of a file on
    disk or of an array can be pickled: the copy reopens the source on first use.
    """

    @property
    def shape(self) -> Shape:
        """The extent of each axis."""
        return self.expression.shape

    @property
    def dtype(self) -> DType:
        """The NumPy type of the values."""
        return self.expression.dtype

    @property
    def layout(self) -> Layout:
        """One letter for each axis, or empty if the axes have no labels."""
        return self.expression.layout

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.expression.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the decoded values in bytes."""
        return self.expression.nbytes

    @property
    def chunks(self) -> Shape | None:
        """The extent of one stored chunk on each axis, in selected elements, or None. Dask aligns its chunks to it."""
        return compute_chunk_extents(self.expression)

    @property
    def dims(self) -> tuple[str, ...]:
        """The unique name of each axis, as in an export: the file's name, or else its letter, or else "dim_N"."""
        return tuple(axis.name for axis in self._create_output_metadata().axes)

    @property
    def coords(self) -> dict[str, Array]:
        """The selected coordinates of each axis that has any, as new 1-D arrays by the names in `dims`."""
        coords = {}
        for axis in self._create_output_metadata().axes:
            if axis.source:
                coords[axis.name] = values = np.empty(len(axis.indices), axis.dtype)
                for block_slice, block in axis.iter_coordinate_blocks():
                    values[block_slice] = block
        return coords

    @property
    def coord_attrs(self) -> dict[str, dict[str, Any]]:
        """The attributes of each array in `coords`, such as "units" and "calendar", as an export writes them."""
        metadata = self._create_output_metadata()
        axes = zip(metadata.axes, metadata.axis_attributes, strict=True)
        return {axis.name: decode_attributes(attributes) for axis, attributes in axes if axis.source}

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that an export writes: those of the source that still hold, and the provenance.

        After a "scale" cast without a range, the first access reads the values to measure "slabcut_scale_range".
        """
        reader.measure_scale_ranges(self.expression, ExecutionContext(self._device))
        return decode_attributes(self._create_output_metadata().attributes)

    def _create_output_metadata(self) -> OutputMetadata:
        """Read the axes and attributes that an export of this view would write. Raise if the source is closed."""
        from slabcut.engine.formats.metadata import create_output_metadata

        self.expression.source.require_open()
        return create_output_metadata(self.expression, self._recipe)

    @overload
    def read(self, *, to: Literal["cpu"] = "cpu", cancel: threading.Event | None = None) -> Array: ...

    @overload
    def read(self, *, to: str, cancel: threading.Event | None = None) -> Any: ...

    def read(self, *, to: str = "cpu", cancel: threading.Event | None = None) -> Any:
        """Read the values.

        Parameters
        ----------
        to : {"cpu", "cuda"}, default "cpu"
            The memory that holds the result.
        cancel : threading.Event, optional
            Set it to stop the read.

        Returns
        -------
        numpy.ndarray or cupy.ndarray
            A new C-ordered array.

        Raises
        ------
        CancelledError
            If `cancel` is set.
        DeviceError
            If a GPU is required and none is usable.
        SlabcutError
            If data is damaged or missing, an exact cast fails, or the result exceeds the free memory.
        """
        context = ExecutionContext(self._device, cancel)
        values = _choose_read_function(to, prefetch.read)(self.resolve(cancel=cancel).expression, context)
        self.expression.source.require_valid_addresses()
        emit_device_warnings(context.notes)
        return values

    def batches(
        self,
        size: int,
        *,
        drop_last: bool = False,
        to: str = "cpu",
        read_ahead: int = 2,
        memory: int | str | None = None,
    ) -> Generator[Any, None, None]:
        """Iterate over the first axis in batches, which a background thread prefetches until the loop ends.

        Parameters
        ----------
        size : int
            The number of rows in a batch.
        drop_last : bool, default False
            Omit the last batch if it is shorter.
        to : {"cpu", "cuda"}, default "cpu"
            The memory that holds the batches.
        read_ahead : int, default 2
            The minimum number of batches to prefetch.
        memory : int or str, optional
            The memory budget of the process, in bytes or as in "2GB".

        Returns
        -------
        generator of numpy.ndarray or cupy.ndarray

        Raises
        ------
        SlabcutError
            If the view is a scalar. The generator raises the errors of `read`.
        """
        from slabcut.engine.execution.batch_iterator import iter_prefetched_batches

        size, read_ahead = _validate_count(size, "size", 1), _validate_count(read_ahead, "read_ahead", 0)
        read = _choose_read_function(to, reader.read)
        if not self.ndim:
            raise SlabcutError("A scalar has no first axis to take batches from.")

        def read_slab(slab: ArrayExpression, cancel: threading.Event) -> Any:
            """Return the values of `slab` unless `cancel` is set, and emit the read's device warnings."""
            values = read(slab, context := ExecutionContext(self._device, cancel))
            slab.source.require_valid_addresses()
            emit_device_warnings(context.notes)
            return values

        expression = self.expression.crop((slice(len(self) - len(self) % size if drop_last else None),))
        return iter_prefetched_batches(expression, size, read_slab, read_ahead, parse_memory(memory))

    @expand_signature(DatasetExportKeywords)
    def export(
        self,
        output: str | os.PathLike[str],
        *,
        values: str | None = None,
        rendering: RenderSettings | None = None,
        dry_run: bool = False,
        progress: ProgressCallback | None = None,
        cancel: threading.Event | None = None,
        **options: Unpack[DatasetExportKeywords],
    ) -> ExportReport:
        """Stream the values to a file, which appears only when it is complete.

        Parameters
        ----------
        output : str or path-like
            The path, whose suffix chooses the format. "OUT.h5::/path" and "OUT.zarr::/path" name the dataset.
            `{region}` stands for the name of each of the `regions`.
        compression : str, optional
            "none", "gzip[:LEVEL]", "lz4", "zstd[:LEVEL]" or "bitshuffle". The default depends on the format.
        chunks : sequence of int, optional
            The chunk shape. The default derives from the source's.
        pyramid : int or "auto", optional
            The number of resolution levels of OME-Zarr and OME-TIFF. "auto" halves until a plane fits in 512 x 512.
        pyramid_method : {"mean", "mode"}, optional
            How 2 x 2 pixels become one. The default is the mean, or the mode for labels.
        shards : sequence of int or "auto", optional
            Store the chunks of Zarr in files of this shape, a multiple of the chunk shape.
        ome_version : {"0.5", "0.4"}, default "0.5"
            The version of OME-Zarr. Version 0.4 uses Zarr 2, which has no shards.
        packed : {"lz4"}, optional
            Write each frame as a bare LZ4 block, with offsets and sizes.
        values : {"stored", "physical"}, optional
            Apply `with_values` first.
        levels : pair of float, optional
            The values that PNG and MP4 render as black and white. The default is the range of the values.
        fps : float, default 25
            The frame rate of MP4.
        annotate : str or sequence of str, optional
            What PNG and MP4 draw below the image: any of "time", "color-bar" and "scale-bar".
        header : bool, default False
            Give a CSV a row of column names, and a first column with the coordinates of the rows.
        rendering : RenderSettings, optional
            The window's display settings, for PNG and MP4.
        overwrite : bool, default False
            Replace an existing output.
        verify : bool, default False
            Read the output back, and keep it only if it matches.
        memory : int or str, default "512MB"
            The memory budget of the process, in bytes or as in "2GB".
        dry_run : bool, default False
            Validate the export, and write nothing.
        progress : callable, optional
            Called on the exporting thread with the completed and the total number of bytes.
        cancel : threading.Event, optional
            Set it to stop the export, which then leaves no output.

        Returns
        -------
        ExportReport
            The output's shape, type, format and size, and the elapsed time. With regions, its `regions` has the
            report of each.

        Raises
        ------
        OutputExistsError
            If `output` exists and `overwrite` is False.
        CancelledError
            If `cancel` is set.
        SourceChangedError
            If a source file has changed since it was opened.
        SlabcutError
            If the format cannot hold the view, or reading, writing or verification fails.
        """
        from slabcut.engine.export import export_expression
        from slabcut.engine.formats.base import ExportOptions
        from slabcut.engine.regions.output_names import validate_region_output

        reject_unknown_keywords("View.export", options, DatasetExportKeywords)
        view = self if values is None else self.with_values(values)
        export_options = ExportOptions.from_arguments(rendering=rendering, **options)
        target = parse_output_spec(output)
        validate_region_output(target, regions := view._region_views)
        view.resolve(cancel=cancel)
        arguments = target, export_options, ExecutionContext(self._device, cancel), progress, dry_run
        report: ExportReport
        if regions:
            from slabcut.engine.regions.export import RegionJob, export_regions

            jobs = {name: RegionJob.from_expression(item.expression, item.recipe) for name, item in regions.items()}
            report = export_regions(jobs, *arguments)
        else:
            report = export_expression(view.expression, view.recipe, *arguments)
        operator_notes = {note for item in regions.values() or [view] for note in list_notes(item.expression)}
        emit_device_warnings([note for note in report.notes if note not in operator_notes])
        return report

    def to_xarray(self) -> xarray.DataArray:
        """Present the view as a lazy xarray array. Only its coordinates are read now.

        Returns
        -------
        xarray.DataArray
            The values of `read`, with `dims`, `coords` and `attrs`. Coordinates are decoded, so times become dates.
            xarray reads only what it indexes, so the view must stay open until then.

        Raises
        ------
        SlabcutError
            If xarray is not installed, or the source is closed.
        """
        if not importlib.util.find_spec("xarray"):
            raise SlabcutError("to_xarray needs xarray. Install it with: pip install 'slabcut[xarray]'")
        from slabcut.engine.xarray_adapter import create_data_array

        reader.measure_scale_ranges(self.expression, ExecutionContext(self._device))
        return create_data_array(self, self._create_output_metadata())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """Read the values into a NumPy array of `dtype`. Raise `ValueError` if `copy` is False."""
        if copy is False:
            raise ValueError("`copy=False` is not possible: a view has no array until it is read.")
        return np.asarray(self.read(), dtype)

    def __len__(self) -> int:
        """Return the extent of the first axis. Raise `TypeError` for a scalar."""
        if not self.ndim:
            raise TypeError("A scalar has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        """Return True. The default would call `__len__`, which raises for a scalar."""
        return True

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the first axis, yielding a lazy view for each index."""
        return (self[index] for index in range(len(self)))


def _choose_read_function(
    to: str, read_to_cpu: Callable[[ArrayExpression, ExecutionContext], Array]
) -> Callable[[ArrayExpression, ExecutionContext], Any]:
    """Return the function that reads into the memory `to`: `read_to_cpu` for "cpu", or the GPU's for "cuda".

    Raise `UsageError` for any other `to`.
    """
    if to not in ("cpu", "cuda"):
        raise UsageError(f"`to` must be 'cpu' or 'cuda'; got {to!r}.")
    return read_to_cpu if to == "cpu" else reader.read_to_device


def _validate_count(value: int, name: str, minimum: int) -> int:
    """Return `value` as an int. Raise UsageError, naming the argument `name`, unless it is at least `minimum`."""
    if not isinstance(value, int | np.integer) or value < minimum:
        raise UsageError(f"`{name}` must be an integer of at least {minimum}; got {value!r}.")
    return int(value)
