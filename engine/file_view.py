"""The lazy, immutable view of a whole file."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self, Unpack

from slabcut.engine.errors import DeviceWarning, SlabcutError, UsageError
from slabcut.engine.export import ExportReport, ProgressCallback
from slabcut.engine.export_keywords import FileExportKeywords, expand_signature, reject_unknown_keywords
from slabcut.engine.file_export import export_plan
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.hdf5.paths import to_absolute_path
from slabcut.engine.formats.output_spec import OutputSpec, parse_output_spec
from slabcut.engine.formats.plan_metadata import update_array_attributes
from slabcut.engine.formatting import escape_text, format_count
from slabcut.engine.operators.recipe import WHOLE_FILE, Recipe, Step, to_recipe
from slabcut.engine.operators.regions import name_region_in_errors, reject_single_result
from slabcut.engine.regions.export import RegionJob, export_regions
from slabcut.engine.regions.output_names import validate_region_output
from slabcut.engine.runtime.context import ExecutionContext, validate_device
from slabcut.engine.sources.tree import FileTree
from slabcut.engine.types import MAX_RECIPE_STEPS
from slabcut.engine.view import View
from slabcut.engine.wholefile.options import normalize_recipe
from slabcut.engine.wholefile.plan import FilePlan
from slabcut.engine.wholefile.planner import create_plan, require_no_proposals
from slabcut.engine.wholefile.resolution import FilterCache


class _StepRecorder(View):
    """Collects the steps that the methods of `View` create, without applying them to any data."""

    def __init__(self) -> None:
        """Start with no steps."""
        self.steps: list[Step] = []

    def _apply_step(self, step: Step) -> Self:
        """Append `step` to `steps`, and return this recorder."""
        self.steps.append(step)
        return self


class FileView:
    """A lazy, immutable cut of a whole file. Get one from `open_file`.

    An operator takes the arguments of the `View` method of its name. Its axes are those of the main dataset, and it
    applies to every dataset that shares them. It returns a new view at once: `plan`, `export` and `file["/path"]`
    resolve the operators, and raise their errors. Views of one file share it, so closing one closes all.
    """

    def __init__(
        self,
        tree: FileTree,
        device: str = "auto",
        recipe: Recipe = Recipe(),  # noqa: B008
    ) -> None:
        """Wrap `tree`, cut by `recipe`. `device` is the device that decodes."""
        self.tree = tree
        self._device, self._recipe = validate_device(device), normalize_recipe(recipe)
        self._filter_cache: FilterCache = {}
        self._protected_files: frozenset[Path] = frozenset()
        self._plan: FilePlan | None = None

    @property
    def recipe(self) -> Recipe:
        """The operators applied since the file was opened, and a last step `whole_file` with the other choices."""
        return self._recipe

    @property
    def device(self) -> str:
        """The device that decodes: "auto", "cpu" or "cuda"."""
        return self._device

    def apply(self, recipe: Recipe | str | os.PathLike[str]) -> FileView:
        """Apply the steps of a recipe.

        Parameters
        ----------
        recipe : Recipe, str or path-like
            The recipe, or the path of its JSON file.

        Returns
        -------
        FileView

        Raises
        ------
        SlabcutError
            If the file is not a valid recipe.
        """
        view = self._derive_view(self._recipe + to_recipe(recipe))
        if len(view.recipe.steps) > MAX_RECIPE_STEPS:
            raise SlabcutError(f"A view can have at most {MAX_RECIPE_STEPS} operators.")
        return view

    def _derive_view(self, recipe: Recipe) -> FileView:
        """Return the view of this file with `recipe`, which shares the evaluated filters and the protected files."""
        view = FileView(self.tree, self._device, recipe)
        view._filter_cache, view._protected_files = self._filter_cache, self._protected_files
        return view

    def _apply_method(self, method: Callable[..., View], /, *args: Any, **kwargs: Any) -> FileView:
        """Return the view after the steps that `method` of `View` creates from `args` and `kwargs`."""
        method(recorder := _StepRecorder(), *args, **kwargs)
        return self.apply(Recipe(tuple(recorder.steps)))

    def with_layout(self, layout: str) -> FileView:
        """Label the axes of the main dataset with the letters `layout`, as `View.with_layout` does."""
        return self._apply_method(View.with_layout, layout)

    def select(self, selection: str | None = None, **indexers: Any) -> FileView:
        """Select by the text `selection` and by `indexers`, as `View.select` does."""
        return self._apply_method(View.select, selection, **indexers)

    def regions(self, names: Mapping[str, str] | Sequence[str], selections: Sequence[str] | None = None) -> FileView:
        """Cut the regions `names`, with their `selections`, as `View.regions` does. Each becomes a whole file."""
        return self._apply_method(View.regions, names, selections)

    def split_regions(self) -> dict[str, FileView]:
        """Return the view of each named region, by name, as `View.split_regions` does."""
        return {name: self._derive_view(recipe) for name, recipe in self._recipe.split_regions().items()}

    def mask(self, source: Any) -> FileView:
        """Make elements invalid where the mask `source` is not zero, as `View.mask` does."""
        view = self._apply_method(View.mask, source.read() if isinstance(source, View) else source)
        if isinstance(source, View):
            view._protected_files |= source.expression.source.get_files()
        return view

    def filter(self, condition: str, axis: int | str | None = None) -> FileView:
        """Keep the frames along `axis` whose values in the main dataset pass `condition`, as `View.filter` does."""
        return self._apply_method(View.filter, condition, axis)

    def bin(
        self, factors: Any = None, *, axes: Any = None, method: str | None = None, **values_by_axis: int
    ) -> FileView:
        """Combine blocks of `factors` along `axes`, or of `values_by_axis`, by `method`, as `View.bin` does."""
        return self._apply_method(View.bin, factors, axes=axes, method=method, **values_by_axis)

    def resize(
        self, shape: Any = None, *, axes: Any = None, method: str | None = None, **values_by_axis: int
    ) -> FileView:
        """Give `axes` the extents `shape`, or those in `values_by_axis`, by `method`, as `View.resize` does."""
        return self._apply_method(View.resize, shape, axes=axes, method=method, **values_by_axis)

    def reduce(self, method: str, axes: Any = None, *, axis_names: str | Sequence[str] | None = None) -> FileView:
        """Remove `axes` or `axis_names` by combining their elements with `method`, as `View.reduce` does."""
        return self._apply_method(View.reduce, method, axes, axis_names=axis_names)

    def with_values(self, values: str) -> FileView:
        """Choose "stored" or "physical" `values` for the main and every scaled dataset, as `View.with_values` does."""
        return self._apply_method(View.with_values, values)

    def astype(self, dtype: Any, cast: str | None = None, range: Any = None) -> FileView:
        """Convert the data with the main dataset's axes to `dtype` by `cast` and `range`, as `View.astype` does."""
        return self._apply_method(View.astype, dtype, cast, range)

    def include(self, *patterns: str) -> FileView:
        """Keep only the matching objects, with their members, coordinates and link targets.

        Parameters
        ----------
        *patterns : str
            Globs such as "/observations/q*". One without a leading slash matches at any depth.

        Returns
        -------
        FileView
        """
        return self._apply_options(include=patterns)

    def exclude(self, *patterns: str) -> FileView:
        """Drop the matching objects, with their members.

        Parameters
        ----------
        *patterns : str
            Globs, as for `include`.

        Returns
        -------
        FileView
        """
        return self._apply_options(exclude=patterns)

    def link(self, *links: str | Mapping[str, str]) -> FileView:
        """Say which axes of the main dataset other datasets share.

        Parameters
        ----------
        *links : str or mapping
            "PATTERN=AXES", or a mapping from patterns to AXES. AXES has a letter of the main dataset, or "?", for each
            axis, as in "F?", or is "none" or "auto". A bare "auto" accepts, and a bare "none" rejects, every link that
            is proposed because of equal lengths.

        Returns
        -------
        FileView

        Raises
        ------
        UsageError
            If a link is malformed.
        """
        texts: list[str] = []
        for link in links:
            texts += [f"{path}={axes}" for path, axes in link.items()] if isinstance(link, Mapping) else [link]
        return self._apply_options(links=texts)

    def _apply_options(self, **arguments: object) -> FileView:
        """Return the view with `arguments` added to its `whole_file` step."""
        return self.apply(Recipe((Step.from_arguments(WHOLE_FILE, **arguments),)))

    def plan(self, *, cancel: threading.Event | None = None) -> FilePlan:
        """Decide what becomes of each object. This reads metadata only, and the values that a filter tests.

        Parameters
        ----------
        cancel : threading.Event, optional
            Set it to stop a filter.

        Returns
        -------
        FilePlan
            A new plan. `str(plan)` is a table, and `plan.entries` maps each path to its action, shapes and link.

        Raises
        ------
        SlabcutError
            If an operator, pattern or link does not fit the file.
        """
        if views := self.split_regions():
            return next(iter(views.values())).plan(cancel=cancel) if len(views) == 1 else reject_single_result()
        plan = create_plan(self.tree, self._recipe, ExecutionContext(self._device, cancel), self._filter_cache)
        plan.protected_files = self._protected_files
        update_array_attributes(plan)
        return plan

    @expand_signature(FileExportKeywords)
    def export(
        self,
        output: str | os.PathLike[str],
        *,
        jpeg_quality: int | None = None,
        dry_run: bool = False,
        progress: ProgressCallback | None = None,
        cancel: threading.Event | None = None,
        **options: Unpack[FileExportKeywords],
    ) -> ExportReport:
        """Write the cut file, which appears only when it is complete.

        Parameters
        ----------
        output : str or path-like
            The path, whose suffix chooses a format that holds several datasets. `{region}` stands for the name of each
            of the `regions`.
        compression : str, optional
            As for `View.export`. It applies to all datasets but small ones that are only copied.
        chunks : sequence of int, optional
            The chunk shape of the datasets that have the axes of the main one.
        pyramid, pyramid_method, shards, ome_version
            As for `View.export`. A shard shape applies where `chunks` does.
        jpeg_quality : int, optional
            From 1 to 100: encode JPEG rows again after a spatial cut. By default they are written decoded.
        overwrite, verify, memory, dry_run, progress, cancel
            As for `View.export`.

        Returns
        -------
        ExportReport
            The shape and type of the main dataset, the output's size, and in `losses` what was dropped. With regions,
            its `regions` has such a report for each.

        Raises
        ------
        SlabcutError
            If a proposed link is undecided, and as `plan` and `View.export` do.
        """
        reject_unknown_keywords("FileView.export", options, FileExportKeywords)
        export_options = ExportOptions.from_arguments(**options)
        target, context = parse_output_spec(output), ExecutionContext(self._device, cancel)
        view = self._apply_options(jpeg_quality=jpeg_quality)
        report = view.write(target, export_options, context, progress, dry_run)
        for note in report.notes:
            warnings.warn(note, DeviceWarning, stacklevel=2)
        return report

    def write(
        self,
        target: OutputSpec,
        options: ExportOptions,
        context: ExecutionContext,
        progress: ProgressCallback | None = None,
        dry_run: bool = False,
    ) -> ExportReport:
        """Run `export` for the parsed `target` and `options`, in `context`, with `progress` and `dry_run`."""
        validate_region_output(target, views := self.split_regions())
        if not views:
            return export_plan(self.plan(cancel=context.cancel), target, options, context, progress, dry_run)
        jobs = {}
        for name, view in views.items():
            with name_region_in_errors(name):
                jobs[name] = RegionJob(view.plan(cancel=context.cancel).list_cut_arrays(), view.write)
        return export_regions(jobs, target, options, context, progress, dry_run)

    def _get_plan(self) -> FilePlan:
        """Return a plan of this view that is created once, and must not be edited."""
        self._plan = self._plan or self.plan()
        return self._plan

    def __getitem__(self, path: str) -> View:
        """Return the dataset `path` as the output will hold it. Raise `SlabcutError` if the output will not have it.

        Closing the returned view has no effect.
        """
        if not isinstance(path, str):
            raise UsageError(f"A file is indexed by the path of a dataset; got {repr(path)[:80]}. Use `select` to cut.")
        plan, path = self._get_plan(), to_absolute_path(path)
        entry = plan.entries.get(path)
        if entry is None or (entry.node.kind == "link" and entry.action != "drop"):
            node = entry.node if entry else self.tree.resolve(path)
            entry = plan.entries.get(node.target or node.path) if node else None
        if entry and entry.action == "drop":
            raise SlabcutError(escape_text(f"{path} is dropped: {entry.reason}."))
        if entry is None or entry.shape is None:
            raise SlabcutError(f"{self.tree.name} has no dataset {escape_text(path)}.")
        if entry.proposed_links:
            require_no_proposals(plan)
        view = View(plan.get_expression(entry.path), self._device)
        view._owns_source = False
        return view

    def __iter__(self) -> Iterator[str]:
        """Iterate over the paths of the datasets that the output will have."""
        entries = self._get_plan().written_entries
        return (entry.path for entry in entries if entry.shape is not None and not entry.node.is_dimension_only)

    def close(self) -> None:
        """Close the file, for all views that share it."""
        self.tree.close()

    def __reduce__(self) -> NoReturn:
        """Raise `SlabcutError`, since an open file cannot be sent to another process."""
        raise SlabcutError("A FileView cannot be pickled. Send its `recipe`, and apply that to `open_file` there.")

    def __enter__(self) -> Self:
        """Return this view, whose file is closed when the `with` block ends."""
        return self

    def __exit__(self, *_: object) -> None:
        """Close the file, for all views that share it. Exceptions propagate."""
        self.close()

    def __repr__(self) -> str:
        """Return the file's name and the number of operators, without resolving them."""
        return f"<FileView of {self.tree.name}: {format_count(len(self._recipe.steps) - 1, 'operator')}>"
