"""Formats axis labels and positions for the pane captions and the readout."""

from collections.abc import Callable, Iterable, Mapping

from slabcut.engine.editing.cut import Cut
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.index_list import AxisIndices
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.layout import UNKNOWN_LETTER
from slabcut.engine.preview.display_axes import guess_layout
from slabcut.engine.preview.planes import find_nearest_index
from slabcut.engine.preview.result_indices import find_stored_range, map_positions


def get_axis_letter(layout: str, axis: int) -> str:
    """Return the escaped letter of `axis` in `layout`, or an empty string if the axis is unlabeled."""
    return escape_text(layout[axis : axis + 1].strip(UNKNOWN_LETTER))


def get_axis_options(cut: Cut) -> dict[str, int]:
    """Return the axes of `cut` by their text in the row and column selectors, such as "2: H"."""
    letters = cut.layout or guess_layout(cut.shape, cut.coordinate_indexes)
    return {f"{axis}: {get_axis_letter(letters, axis)}".removesuffix(": "): axis for axis in range(len(cut.axes))}


def format_axis_label(cut: Cut, axis: int) -> str:
    """Return the label of `axis` in `cut`: its letter, or else its name in the file, its guessed letter or "axis N"."""
    # An inserted axis has no coordinate index.
    name = cut.coordinate_indexes[axis].name if axis < len(cut.coordinate_indexes) else ""
    guessed_layout = "" if cut.layout else guess_layout(cut.shape, cut.coordinate_indexes)
    return get_axis_letter(cut.layout, axis) or name or get_axis_letter(guessed_layout, axis) or f"axis {axis}"


def format_channel_name(coordinates: CoordinateIndex, index: int) -> str:
    """Return the file's name or coordinate for the channel `index` of `coordinates`, or else "Channel N"."""
    label = coordinates.format_cached_label(index)
    return label if label not in ("", str(index)) else f"Channel {index}"


def format_curve_name(coordinates: CoordinateIndex | None, index: int) -> str:
    """Return the file's name or coordinate for the column `index` of `coordinates`, or else the index."""
    has_label = coordinates is not None and 0 <= index < coordinates.extent
    return (coordinates.format_cached_label(index) if coordinates and has_label else "") or str(index)


def format_position(
    cut: Cut, axis: int, index: int | range, *, letter: str = "", result_index: int | None = None, extent: int = 0
) -> str:
    """Return text such as "T = 3 of 10 (1.5 s)" for `index` on the source axis `axis` of `cut`.

    For a position in the result, `letter` and `result_index` replace the axis label and the printed index. A nonzero
    `extent` adds "of N". The coordinate is omitted if it only repeats the index. For a bin, `index` is the range of the
    source indices in it.
    """
    indices = range(index, index + 1) if isinstance(index, int) else index
    result_index = indices[0] if result_index is None else result_index
    coordinate = cut.coordinate_indexes[axis].format_cached_label(indices) if axis < len(cut.coordinate_indexes) else ""
    coordinate = coordinate or f"from {indices[0]} to {indices[-1]}" * (len(indices) > 1)
    is_informative = coordinate not in ("", str(result_index), f"{result_index} pixels")
    return (
        f"{letter or format_axis_label(cut, axis)} = {result_index}"
        + f" of {extent}" * bool(extent)
        + f" ({coordinate})" * is_informative
    )


def format_short_positions(cut: Cut, axes: Iterable[int], positions: Mapping[int, int]) -> str:
    """Return text such as "T=3, Z=10" for `positions` on the source `axes` of `cut`."""
    return ", ".join(f"{format_axis_label(cut, axis)}={positions[axis]}" for axis in sorted(axes))


def format_source_captions(
    cut: Cut, axes: list[int], positions: Mapping[int, int], get_kept_indices: Callable[[int], AxisIndices | None]
) -> list[str]:
    """Return the source pane's captions for `positions` on `axes`, longest first. They say if `cut` excludes the frame.

    `get_kept_indices` returns the indices of an axis that pass the filter too, or None while those are unknown.
    """
    kept_indices = {axis: get_kept_indices(axis) for axis in axes}
    is_outside_cut = any(
        positions[axis] not in (cut.get_indices(axis) if indices is None else indices)
        for axis, indices in kept_indices.items()
    )
    text = ", ".join(format_position(cut, axis, positions[axis]) for axis in sorted(axes))
    prefix, short_text = "not in the cut: " * is_outside_cut, format_short_positions(cut, axes, positions)
    return [prefix + text, prefix + short_text, "excluded: " * is_outside_cut + short_text, short_text]


def format_result_captions(
    cut: Cut, result: ArrayExpression, axes: list[int], positions: Mapping[int, int], *, has_labels: bool
) -> list[str]:
    """Return the result pane's captions, longest first: the frame that is nearest to `positions`, and the projections.

    `axes` are axes of `result`, whereas `positions` maps source axes to source indices. `has_labels` says that labels
    are drawn over the result.
    """
    texts, short_texts, positions = [], [], map_positions(result, positions)
    for axis in axes:
        source_axis, letter = result.axis_order[axis], get_axis_letter(result.layout, axis)
        result_index = find_nearest_index(result.ranges[source_axis], positions.get(source_axis, 0))
        index = find_stored_range(result.source, source_axis, result.ranges[source_axis][result_index])
        extent = result.shape[axis]
        texts.append(format_position(cut, source_axis, index, letter=letter, result_index=result_index, extent=extent))
        short_texts.append(f"{letter or format_axis_label(cut, source_axis)}={result_index}")
    projections = [
        f"{reduction.method} along {format_axis_label(cut, axis)}"
        for axis, reduction in sorted(cut.reductions.items(), reverse=True)
        if reduction.op == "reduce"
    ]
    projections += ["labels by mode"] * (has_labels and bool(projections))
    return [", ".join(parts + projections) for parts in (texts, short_texts)]
