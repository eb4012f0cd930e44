"""The operator methods of a view. Each converts its arguments to recipe steps."""

from __future__ import annotations

import builtins
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self, TypeAlias

from slabcut.engine.execution.computed import ComputedSource
from slabcut.engine.indexing.dimensions import find_moved_list_axis
from slabcut.engine.indexing.parser import format_index_key, format_named_indexer, is_index_array, join_selection_parts
from slabcut.engine.operators.arguments import parse_numeric_dtype
from slabcut.engine.operators.recipe import Step
from slabcut.engine.operators.reduction_text import merge_axis_values, parse_mask
from slabcut.engine.operators.regions import REGIONS
from slabcut.engine.view_chain import ViewChain

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

    OptionalArrayLike: TypeAlias = ArrayLike | None
    OptionalAxes: TypeAlias = int | str | Sequence[int | str] | None


class ViewOperators(ViewChain):
    """The base of `View` that has a method for each operator in `OPERATORS`."""

    def _apply_operator(self, op: str, /, **arguments: object) -> Self:
        """Return the view after the operator `op`. `arguments` that are None take the operator's defaults."""
        return self._apply_step(Step.from_arguments(op, **arguments))

    def expect_axes(
        self, image_axes: Sequence[int] | None = None, ndim: int | None = None, layouts: Sequence[str] | None = None
    ) -> Self:
        """Check that axis positions mean what later steps assume. No value changes.

        Parameters
        ----------
        image_axes : sequence of int, optional
            The axes that must be the rows and columns of the image. Negative numbers count from the end.
        ndim : int, optional
            The required number of axes.
        layouts : sequence of str, optional
            If the view labels rows and columns, one of these layouts must have them at the same positions.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If a check fails.
        """
        return self._apply_operator("expect_axes", image_axes=image_axes, ndim=ndim, layouts=layouts)

    def with_layout(self, layout: str) -> Self:
        """Label the axes.

        Parameters
        ----------
        layout : str
            One letter for each axis, such as "FHW". An empty string removes the labels.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If the number of letters differs from `ndim`.
        """
        return self._apply_operator("with_layout", layout=layout)

    def __getitem__(self, key: object) -> Self:
        """Return a lazy view of `key` by NumPy's rules: integers, slices, `...`, None, and at most one 1-D list."""
        keys = key if isinstance(key, tuple) else (key,)
        parts = list(map(format_index_key, keys))
        selection = ", ".join(parts)
        if "[" not in selection or not any(map(is_index_array, keys)):
            return self._apply_step(Step("select", {"selection": selection}))
        moved_axis = find_moved_list_axis(keys, self.expression.ndim)
        view = self._apply_step(Step("select", {"selection": join_selection_parts(parts)}))
        other_axes = [axis for axis in range(view.expression.ndim) if axis != moved_axis]
        return view.transpose([moved_axis, *other_axes]) if moved_axis else view

    def select(self, selection: str | None = None, **indexers: builtins.slice | ArrayLike) -> Self:
        """Select by NumPy's rules, by position, axis letter, axis name or coordinate.

        Parameters
        ----------
        selection : str, optional
            Text such as "10:200:2, 0", "F=10:200:2, H=25%:75%", "F=[7,23,40:50]" or "lat.value=-30:30".
        **indexers : int, slice, str or array-like
            Selections by axis letter or name, as in `F=slice(10, 200)` or `F=[7, 23]`. A 1-D array holds indices,
            Booleans or labels. Lists on several axes select their outer product.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If an axis does not exist, an index is out of bounds, or a coordinate matches nothing.
        """
        if indexers:
            named_terms = [format_named_indexer(name, indexer) for name, indexer in indexers.items()]
            selection = ", ".join([selection, *named_terms] if selection else named_terms)
        return self._apply_operator("select", selection=selection)

    def regions(self, names: Mapping[str, str] | Sequence[str], selections: Sequence[str] | None = None) -> Self:
        """Cut several named regions, to each of which the later operators apply.

        `export` writes each to a name with `{region}`, and `split_regions` gives their views.

        Parameters
        ----------
        names : mapping of str to str, or sequence of str
            The selection text of each region by its name, as in `{"cell": "Y=0:64, X=0:64"}`, or only the names.
        selections : sequence of str, optional
            The selection text for each of `names`, if that is a sequence.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If a name cannot be part of a file name or is repeated, or a selection does not fit.
        """
        if isinstance(names, Mapping) and selections is None:
            return self.regions(list(names), list(names.values()))
        return self._apply_operator(REGIONS, names=names, selections=selections)

    def slice(
        self,
        anchor: OptionalArrayLike = None,
        anchor_shape: OptionalArrayLike = None,
        *,
        axes: OptionalArrayLike = None,
        axis_names: str | None = None,
        start: OptionalArrayLike = None,
        rel_start: OptionalArrayLike = None,
        end: OptionalArrayLike = None,
        rel_end: OptionalArrayLike = None,
        shape: OptionalArrayLike = None,
        rel_shape: OptionalArrayLike = None,
        normalized_anchor: bool | None = None,
        normalized_shape: bool | None = None,
        out_of_bounds_policy: str | None = None,
        fill_values: OptionalArrayLike = None,
        dtype: DTypeLike | None = None,
        cast: str | None = None,
    ) -> Self:
        """Select a block with step 1, by DALI's rules. A bound is one value for each sliced axis, or one for all.

        Parameters
        ----------
        anchor, anchor_shape : array-like, optional
            The positional form of the start and size: integers are elements, and floats are fractions.
        axes : array-like of int, optional
            The axes to slice, by number. Give this or `axis_names`; empty means all axes.
        axis_names : str, optional
            The axes to slice, by letter.
        start, rel_start : array-like, optional
            The start, in elements or as a fraction of the extent. A negative start lies before element 0.
        end, rel_end, shape, rel_shape : array-like, optional
            The exclusive end or the size, in elements or as a fraction of the extent. Give at most one.
        normalized_anchor, normalized_shape : bool, default True
            If False, a float `anchor` or `anchor_shape` is in elements.
        out_of_bounds_policy : {"error", "trim_to_shape", "pad"}, default "error"
            The treatment of bounds outside the data.
        fill_values : array-like, optional
            For "pad": one value, or one for each channel. The default is the no-data value, or else 0.
        dtype, cast : optional
            The arguments of an `astype` that follows the slice.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If the bounds are reversed or violate the policy, or a fill value does not fit the type.
        """
        if anchor is not None and anchor_shape is None:
            anchor_shape, shape = shape, None
        view = self._apply_operator(
            "slice",
            anchor=anchor,
            anchor_shape=anchor_shape,
            axes=axes,
            axis_names=axis_names,
            start=start,
            rel_start=rel_start,
            end=end,
            rel_end=rel_end,
            shape=shape,
            rel_shape=rel_shape,
            normalized_anchor=normalized_anchor,
            normalized_shape=normalized_shape,
            out_of_bounds_policy=out_of_bounds_policy,
            fill_values=fill_values,
        )
        return view if dtype is None else view.astype(dtype, cast)

    def mask(self, source: str | os.PathLike[str] | ArrayLike) -> Self:
        """Make elements invalid, so that reductions skip them and they are read as NaN or the no-data value.

        Parameters
        ----------
        source : str, View or array-like
            The mask, which is not zero at invalid elements: the path of a dataset in the same file, "FILE::/path", or
            its values. It has the shape of the image or of the last axes, of this view or of its uncut source.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If the mask cannot be read, or its shape does not fit.
        """
        if isinstance(source, str | os.PathLike):
            return self._apply_operator("mask", source=parse_mask(os.fspath(source)))
        from slabcut.engine.operators.mask_text import encode_mask

        view = self._apply_operator("mask", source=encode_mask(source))
        if isinstance(source, ViewChain) and isinstance(masked := view.expression.source, ComputedSource):
            masked.protected_files = source.expression.source.get_files()
        return view

    def filter(self, condition: str, axis: int | str | None = None) -> Self:
        """Keep the frames that pass a condition. Their values are read when the result's shape is first needed.

        Parameters
        ----------
        condition : str
            Comparisons joined by "and", as in "mean > 1.5 and /entry/image_key == 0". The left side is "mean", "sum",
            "min", "max" or "std" of the frame's valid values, or the path of a dataset with one value for each frame.
        axis : int or str, optional
            The axis of the frames, by number, letter or name. The default is F, or else T, or else the first.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If `condition` is malformed, or its dataset or `axis` does not fit. If no frame passes, `resolve` raises, as
            does any use of the shape.
        """
        return self._apply_operator("filter", condition=condition, axis=axis)

    def bin(
        self,
        factors: OptionalArrayLike = None,
        *,
        axes: OptionalAxes = None,
        method: str | None = None,
        **values_by_axis: int,
    ) -> Self:
        """Combine blocks of elements, skipping invalid ones. An incomplete last block is dropped.

        Parameters
        ----------
        factors : int or array-like of int, optional
            The block's extent on each of `axes`, or on all of them.
        axes : int, str or sequence, optional
            The axes by number, letter or name.
        method : {"mean", "sum", "min", "max", "std", "mode", "any"}, default "mean"
            "mode" is for labels, and "any" is the OR of masks.
        **values_by_axis : int
            Factors by axis letter or name, as in `H=2, W=2`, in place of `factors` and `axes`.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If an axis does not exist, or a factor is below 1 or exceeds its axis.
        """
        axes, factors = merge_axis_values(axes, factors, values_by_axis)
        return self._apply_operator("bin", axes=axes, factors=factors, method=method)

    def resize(
        self,
        shape: OptionalArrayLike = None,
        *,
        axes: OptionalAxes = None,
        method: str | None = None,
        **values_by_axis: int,
    ) -> Self:
        """Give axes new extents, in the same type and skipping invalid elements.

        Parameters
        ----------
        shape : int or array-like of int, optional
            The new extent of each of `axes`, or of all of them.
        axes : int, str or sequence, optional
            The axes by number, letter or name.
        method : {"linear", "nearest", "any"}, optional
            "linear" averages areas to shrink, and interpolates to enlarge. The default is "nearest" for labels, and
            otherwise "linear". "any" is the OR of masks.
        **values_by_axis : int
            Extents by axis letter or name, as in `H=224, W=224`, in place of `shape` and `axes`.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If an axis does not exist or is empty, or an extent is below 1.
        """
        axes, shape = merge_axis_values(axes, shape, values_by_axis)
        return self._apply_operator("resize", axes=axes, shape=shape, method=method)

    def reduce(self, method: str, axes: OptionalAxes = None, *, axis_names: str | Sequence[str] | None = None) -> Self:
        """Remove axes by combining their elements, skipping invalid ones.

        Parameters
        ----------
        method : {"mean", "sum", "min", "max", "std", "mode", "any"}
            "std" divides by the number of valid elements. "mode" is for labels, and "any" is the OR of masks.
        axes : int, str or sequence, optional
            The axes by number, letter or name.
        axis_names : str or sequence of str, optional
            The axes by letter or name, as in "HW" or "lat,lon".

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If an axis does not exist or is empty.
        """
        return self._apply_operator("reduce", method=method, axes=axes, axis_names=axis_names)

    def squeeze(self, axes: OptionalArrayLike = None, *, axis_names: str | None = None) -> Self:
        """Remove axes of length 1.

        Parameters
        ----------
        axes : array-like of int or str, optional
            The axes by number. A string is taken as `axis_names`.
        axis_names : str, optional
            The axes by letter.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If an axis does not exist, or its length is not 1.
        """
        if isinstance(axes, str) and axis_names is None:
            axes, axis_names = None, axes
        return self._apply_operator("squeeze", axes=axes, axis_names=axis_names)

    def squeeze_all(self) -> Self:
        """Remove every axis of length 1.

        Returns
        -------
        View
        """
        return self._apply_operator("squeeze_all")

    def expand_dims(self, axes: ArrayLike, new_axis_names: str | None = None) -> Self:
        """Insert axes of length 1.

        Parameters
        ----------
        axes : array-like of int
            The positions of the new axes in the result.
        new_axis_names : str, optional
            One letter for each new axis. Without it, the layout is cleared.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If `axes` are repeated or out of range, or `new_axis_names` is given for a view with no layout.
        """
        return self._apply_operator("expand_dims", axes=axes, new_axis_names=new_axis_names)

    def transpose(self, layout: str | Sequence[int]) -> Self:
        """Reorder the axes.

        Parameters
        ----------
        layout : str or sequence of int
            The new order, as letters such as "FCHW" or as axis numbers.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If `layout` is not a permutation of the axes.
        """
        return self._apply_operator("transpose", layout=layout)

    def with_values(self, values: str) -> Self:
        """Choose between stored and physical values. This must precede `astype`.

        Parameters
        ----------
        values : {"stored", "physical"}
            Physical values are scaled, and NaN where they are missing.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If the source's calibration cannot be applied, or physical values are chosen after a cast.
        """
        return self._apply_operator("with_values", values=values)

    def astype(self, dtype: DTypeLike, cast: str | None = None, range: OptionalArrayLike = None) -> Self:
        """Convert the values to another type.

        Parameters
        ----------
        dtype : dtype-like
            A numeric type.
        cast : {"exact", "clip", "scale"}, default "exact"
            With "exact", a read fails at a value that does not fit. "clip" rounds and saturates. "scale" maps `range`
            onto the whole range of an integer type, or onto 0 to 1 for a float type.
        range : pair of float, optional
            The input range of "scale". The default is the minimum and maximum of the valid values.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If the values are not numbers, or are complex and would be scaled or made real.
        """
        return self._apply_operator("astype", dtype=parse_numeric_dtype(dtype), cast=cast, range=range)

    def expect(self, shape: Sequence[int | None] | None = None, dtype: DTypeLike | None = None) -> Self:
        """Check the shape and type, dropping axes of length 1 to fit.

        Parameters
        ----------
        shape : sequence of int or None, optional
            The required shape, in which None matches any extent.
        dtype : dtype-like, optional
            The required type. Nothing is converted.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If the view does not match, or could match with different shapes.
        """
        return self._apply_operator("expect", shape=shape, dtype=None if dtype is None else parse_numeric_dtype(dtype))

    def inflate(
        self,
        shape: OptionalArrayLike = None,
        dtype: DTypeLike = "uint8",
        layout: str | None = None,
        *,
        chunk_offsets: OptionalArrayLike | str = None,
        chunk_sizes: OptionalArrayLike | str = None,
        algorithm: str | None = None,
        sequence_axis_name: str | None = None,
    ) -> Self:
        """Present these bytes as a sequence of separately compressed frames.

        Parameters
        ----------
        shape : array-like of int, optional
            The shape of one frame. It is required except for "jpeg" and "png".
        dtype : dtype-like, default "uint8"
            The type of the frames.
        layout : str, optional
            The layout of one frame.
        chunk_offsets, chunk_sizes : array-like of int or str, optional
            The byte offset and size of each frame, or paths of datasets in the same file. One of the two suffices. With
            neither, each variable-length row is a frame, or else all the bytes are one frame.
        algorithm : str, default "lz4"
            One of "lz4", "lz4-sized", "lz4-frame", "zlib", "gzip", "zstd", "jpeg" and "png".
        sequence_axis_name : str, default "F"
            The letter of the new first axis.

        Returns
        -------
        View

        Raises
        ------
        SlabcutError
            If the view is not bytes, or an offset or size is out of bounds.
        """
        return self._apply_operator(
            "inflate",
            shape=shape,
            dtype=parse_numeric_dtype(dtype),
            layout=layout,
            chunk_offsets=chunk_offsets,
            chunk_sizes=chunk_sizes,
            algorithm=algorithm,
            sequence_axis_name=sequence_axis_name,
        )
