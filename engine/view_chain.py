"""The state of a view: its source and recipe, with deferred filters, named regions and reopening after pickling."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

from slabcut.engine.errors import DeviceWarning, SlabcutError
from slabcut.engine.execution import prefetch, reader
from slabcut.engine.execution.computed import list_all_casts
from slabcut.engine.execution.devices.cuda import startup
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import format_array
from slabcut.engine.operators.deferral import UnfilteredResult
from slabcut.engine.operators.recipe import Recipe, Step, to_recipe
from slabcut.engine.operators.regions import REGIONS, name_region_in_errors, reject_single_result
from slabcut.engine.operators.registry import OPERATORS
from slabcut.engine.reopening import ReopenFunction, SourceReference, ViewSignature
from slabcut.engine.runtime.context import ExecutionContext, validate_device
from slabcut.engine.types import MAX_RECIPE_STEPS


class ViewChain:
    """The base of `View` that applies steps. It holds an expression, an unresolved filter, or a view per region."""

    def __init__(
        self,
        expression: ArrayExpression | None,
        device: str = "auto",
        recipe: Recipe = Recipe(),  # noqa: B008
        reopen: ReopenFunction | None = None,
    ) -> None:
        """Wrap `expression`, the result of `recipe`, which is None while a filter is unresolved.

        `reopen` opens its source in another process. `device` is the device that decodes.
        """
        self._expression: ArrayExpression | None = expression
        self._device = device
        self._recipe = recipe
        self._source_reference = reopen and SourceReference(reopen)
        self._pid: int | None = os.getpid()
        """The process that created `_expression`, or None after unpickling."""
        self._owns_source = True
        self._signature: ViewSignature | None = None
        self._resolved_recipe = recipe
        self._deferral: tuple[Self, UnfilteredResult] | None = None
        """While a filter is unresolved: the view that lacks at most the last step, and the result without filters."""
        self._region_views: dict[str, Self] = {}
        """The view of each named region. With any, this view has no expression of its own."""

    @property
    def expression(self) -> ArrayExpression:
        """The normal form of the chain. In a new process, the first access reopens the source."""
        if views := self._region_views:
            return next(iter(views.values())).expression if len(views) == 1 else reject_single_result()
        if self._deferral:
            self.resolve()
        if self._source_reference and self._pid != os.getpid():  # unpickled, or forked while a lock may be held
            self._reopen_in_process(self._source_reference)
        assert self._expression is not None
        return self._expression

    def _reopen_in_process(self, source_reference: SourceReference) -> None:
        """Reopen the source in this process and apply the recipe again. Raise if the shape or type has changed."""
        expected = self._signature if self._expression is None else ViewSignature.from_expression(self._expression)
        assert expected is not None
        expression = type(self)(source_reference.get_expression()).apply(self._resolved_recipe).expression
        if (expression.shape, expression.dtype) != (expected.shape, expected.dtype):
            expected_summary = format_array(expression.layout, expected.shape, expected.dtype)
            raise SlabcutError(
                f"{expression.source.metadata.name} has changed: the view was {expected_summary}, and is now "
                f"{expression.summary}."
            )
        for cast, scale_range in zip(list_all_casts(expression), expected.scale_ranges, strict=True):
            cast.scale_range = scale_range
        self._expression, self._owns_source, self._pid = expression, False, os.getpid()

    def _derive_view(
        self, expression: ArrayExpression | None, device: str, recipe: Recipe, resolved_recipe: Recipe
    ) -> Self:
        """Return a view of `expression`, the result of `recipe` and `resolved_recipe`, that shares this source."""
        view = type(self)(expression, device, recipe)
        view._source_reference, view._owns_source = self._source_reference, self._owns_source
        view._resolved_recipe = resolved_recipe
        return view

    def _derive_deferred_view(self, device: str, recipe: Recipe, unfiltered: UnfilteredResult) -> Self:
        """Return the unresolved view of `recipe`, which adds at most one step to this view's, giving `unfiltered`."""
        view = self._derive_view(None, device, recipe, recipe)
        view._deferral = self, unfiltered
        return view

    def _derive_regions_view(self, device: str, recipe: Recipe, derive: Callable[[str], Self]) -> Self:
        """Return the view of `recipe` on `device`, whose regions are the results of `derive` for their names."""
        view = self._derive_view(None, device, recipe, recipe)
        for name in self._region_views or recipe.regions:
            with name_region_in_errors(name):
                view._region_views[name] = derive(name)
        return view

    def resolve(self, *, cancel: threading.Event | None = None) -> Self:
        """Evaluate the filters of the chain now, unless that is done. Otherwise the first use of the shape does it.

        Parameters
        ----------
        cancel : threading.Event, optional
            Set it to stop the evaluation, which a later call starts again.

        Returns
        -------
        View
            This view.

        Raises
        ------
        CancelledError
            If `cancel` is set.
        SlabcutError
            If a filter keeps no frame, reading fails, or a later step does not fit the frames that are kept.
        """
        for name, view in self._region_views.items():
            with name_region_in_errors(name):
                view.resolve(cancel=cancel)
        if self._deferral:
            self._resolve_filters(context := ExecutionContext(self._device, cancel))
            emit_device_warnings(context.notes)
        return self

    def _resolve_filters(self, context: ExecutionContext) -> None:
        """Apply the deferred steps of this view and of those it derives from, reading values with `context`."""
        if not (deferral := self._deferral):
            return
        parent = deferral[0]
        parent._resolve_filters(context)
        expression, steps = parent.expression, parent._resolved_recipe.steps
        for step in self._recipe.steps[len(steps) :]:
            spec = OPERATORS[step.op]
            resolved_step = spec.resolve(expression, context, step.arguments) if spec.resolve_function else step
            expression = OPERATORS[resolved_step.op].apply(expression, resolved_step.arguments)
            steps = (*steps, resolved_step)
        self._expression, self._resolved_recipe = expression, Recipe(steps)
        self._pid, self._owns_source = os.getpid(), parent._owns_source
        self._deferral = None  # last, since another thread may be testing it

    @property
    def recipe(self) -> Recipe:
        """The operators applied since the source was opened."""
        return self._recipe

    @property
    def resolved_recipe(self) -> Recipe:
        """The `recipe` with the list of kept frames in place of each filter. The first access evaluates the filters."""
        return self.resolve()._resolved_recipe

    @property
    def device(self) -> str:
        """The device that decodes: "auto", "cpu" or "cuda"."""
        return self._device

    def on(self, device: str) -> Self:
        """Choose the device that decodes.

        Parameters
        ----------
        device : {"auto", "cpu", "cuda"}
            "auto" chooses for each read or export.

        Returns
        -------
        View

        Raises
        ------
        UsageError
            If `device` is unknown.
        """
        if views := self._region_views:
            return self._derive_regions_view(validate_device(device), self._recipe, lambda name: views[name].on(device))
        if deferral := self._deferral:
            return self._derive_deferred_view(validate_device(device), self._recipe, deferral[1])
        return self._derive_view(self.expression, validate_device(device), self._recipe, self._resolved_recipe)

    def apply(self, recipe: Recipe | str | os.PathLike[str]) -> Self:
        """Apply the steps of a recipe.

        Parameters
        ----------
        recipe : Recipe, str or path-like
            The recipe, or the path of its JSON file.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If the file is not a valid recipe, or a step does not fit the view.
        """
        view = self
        for step in to_recipe(recipe).steps:
            view = view._apply_step(step)
        return view

    def _apply_step(self, step: Step) -> Self:
        """Return the view after the operator `step`, which is appended to the recipe.

        Raise `SlabcutError` if `step` does not fit, or if the recipe would exceed `MAX_RECIPE_STEPS`.
        """
        steps = self._recipe.steps
        if len(steps) >= MAX_RECIPE_STEPS:
            raise SlabcutError(f"A view can have at most {MAX_RECIPE_STEPS} operators.")
        spec, recipe, deferral = OPERATORS[step.op], Recipe((*steps, step)), self._deferral
        if step.op == REGIONS:
            select_steps = {key: Step.from_arguments("select", selection=text) for key, text in recipe.regions.items()}
            return self._derive_regions_view(self._device, recipe, lambda name: self._apply_step(select_steps[name]))
        if views := self._region_views:
            return self._derive_regions_view(self._device, recipe, lambda name: views[name]._apply_step(step))
        if deferral or spec.resolve_function:
            unfiltered = deferral[1] if deferral else UnfilteredResult(self.expression, os.getpid())
            return self._derive_deferred_view(self._device, recipe, unfiltered.apply_step(step))
        has_filters = self._resolved_recipe is not self._recipe
        resolved_recipe = Recipe((*self._resolved_recipe.steps, step)) if has_filters else recipe
        return self._derive_view(spec.apply(self.expression, step.arguments), self._device, recipe, resolved_recipe)

    def split_regions(self) -> dict[str, Self]:
        """Separate the named regions.

        Returns
        -------
        dict of str to View
            The view of each region, by name. It is empty if the recipe has no regions.
        """
        return dict(self._region_views)

    def close(self) -> None:
        """Close the source, for all views that share it."""
        if self._region_views:
            next(iter(self._region_views.values())).close()
        if deferral := self._deferral:
            deferral[0].close()
        if self._source_reference:
            self._source_reference.close()
        if self._expression:
            prefetch.evict_source(self._expression.source)
            startup.evict_resident_chunks(self._expression.source)
        if self._expression and self._owns_source:
            self._expression.source.close()

    def __dask_tokenize__(self) -> object:
        """Return a token of the source, recipe and device, which Dask would otherwise compute by pickling.

        The token is random for a view that cannot be reopened.
        """
        token = self._source_reference.token if self._source_reference else os.urandom(16)
        return token, self._recipe.to_json(), self._device

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without the open source, and with the signature that the reopened view must have.

        Filters and unmeasured scale ranges are evaluated first, which reads the data. Raise `SlabcutError` if the
        source cannot be reopened.
        """
        if self._region_views:  # each of them pickles itself
            return vars(self)
        if self._source_reference is None:
            raise SlabcutError(
                f"This view of {self.expression.source.metadata.name} cannot be pickled. Open it by its path."
            )
        if self.resolve()._expression is not None:
            # Otherwise every unpickled copy would read all of the data to measure the ranges.
            reader.measure_scale_ranges(self.expression, ExecutionContext(self._device))
        signature = self._signature if self._expression is None else ViewSignature.from_expression(self._expression)
        state = {name: vars(self)[name] for name in ("_device", "_recipe", "_resolved_recipe", "_source_reference")}
        return state | {"_signature": signature}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore `state` as a view that has not reopened its source yet."""
        vars(self).update(_expression=None, _pid=None, _owns_source=False, _deferral=None, _region_views={})
        vars(self).update(state)

    def __enter__(self) -> Self:
        """Return this view, whose source is closed when the `with` block ends."""
        return self

    def __exit__(self, *_: object) -> None:
        """Close the source, for all views that share it. Exceptions propagate."""
        self.close()

    def __repr__(self) -> str:
        """Return the source's name with the view's layout, shape, dtype and size, without reading values."""
        if self._region_views:
            return f"<View of regions: {self._region_views!r}>"
        if deferral := self._deferral:
            return (
                f"<View with an unresolved filter, after {deferral[0]!r}>"
                if not deferral[0]._deferral
                else repr(deferral[0])
            )
        return f"<View of {self.expression.source.metadata.name}: {self.expression.summary}>"


def emit_device_warnings(notes: Sequence[str]) -> None:
    """Emit a DeviceWarning for each of `notes`, attributed to the caller of the view's method."""
    for note in notes:
        warnings.warn(note, DeviceWarning, stacklevel=3)
