"""The metadata of an output: the source's metadata that is still valid for the result, and the provenance."""

import json
import math
import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.execution.computed import find_original_index, list_all_casts, list_computed_sources
from slabcut.engine.expression import ArrayExpression, PadStage
from slabcut.engine.formats.description import describe_expression
from slabcut.engine.formats.hdf5.conventions.fiji import ELEMENT_SIZE_ATTRIBUTE
from slabcut.engine.formats.kept_indices import create_kept_index_attributes
from slabcut.engine.formats.output_spec import HDF5, OutputFormat
from slabcut.engine.formats.variables import Variable
from slabcut.engine.formatting import decode_text, escape_text
from slabcut.engine.indexing.index_list import get_step
from slabcut.engine.model.attributes import decode_json_attribute, get_default_fill_value, is_json_attribute
from slabcut.engine.model.cf import format_recorded_letters, read_string
from slabcut.engine.model.metadata import (
    NO_DATA_ATTRIBUTES,
    SCALING_ATTRIBUTES,
    VALID_RANGE_ATTRIBUTES,
    Attributes,
    find_spatial_axes,
)
from slabcut.engine.operators.casting import cast_exactly
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.operators.result_axes import ResultAxis, compute_result_axes
from slabcut.engine.operators.scaling import PhysicalSource

_REGENERATED_ATTRIBUTE_PATTERN = re.compile(
    rf"DIMENSION_(LIST|LABELS)|REFERENCE_LIST|CLASS|NAME|_Netcdf4.*|_nc3_strict|_NCProperties|_ChunkSizes|{ELEMENT_SIZE_ATTRIBUTE}"
    r"|slabcut_(?!scale_range|stacked_indices_).*|chunk_(shape|dtype|layout|offsets|sizes)|sequence_axis_name"
)
_REFERENCE_ATTRIBUTE_PATTERN = re.compile(
    r"coordinates|bounds|climatology|ancillary_variables|cell_measures|formula_terms|grid_mapping|geometry|compress"
    r"|axes|signal|primary|target|uncertainties|errors|depends_on|.*_indices|PALETTE|MATLAB_.*|IMAGE_.*|INTERLACE_MODE"
)
STATISTICS_ATTRIBUTE_PATTERN = re.compile(
    r"(?i)(actual|data)_(range|min|max)|(min|max)(imum)?(_?val(ue)?)?|mean|median|std(dev)?|sum|total|histogram.*"
    r"|percent_.*|checksum|md5|sha[0-9]+|crc(32)?"
)
GRID_ATTRIBUTE_PATTERN = re.compile(
    r"(?i)axistags|interpretation|DimensionNames|dim(ension)?s|shape|size|width|height|ImageSize[XYZ]|image_nr_.*"
    r"|(n|num)_?(frames|images|samples)|(spatial_)?resolution|(voxel|pixel|element)_?size.*|spacing|origin|fps"
    r"|frame_?rate|GeoTransform|geospatial_.*|time_coverage_.*|first_good|last_good|slabcut_stacked_indices_.*"
)
QUANTITY_ATTRIBUTE_PATTERN = re.compile(
    rf"(?i){'|'.join(SCALING_ATTRIBUTES)}|units?|unitSI|standard_name|flag_(values|masks|meanings)|resolution"
    r"|scale(_?factor)?|gain|(rescale_?)?(slope|intercept)|calibration.*|(scale_factor|add_offset)_err"
)
_MAX_JSON_COORDINATE_COUNT = 100_000


class OutputMetadata(NamedTuple):
    """The format-neutral metadata that a writer stores with the values."""

    axes: tuple[ResultAxis, ...]
    attributes: Attributes
    variables: Mapping[str, Variable]
    """The dimension or coordinates of each axis, then the auxiliary variables and their other dimensions, by name."""
    global_attributes: Attributes
    """The attributes of the source's root group, for a format that keeps them."""
    dropped: tuple[str, ...]
    """The names of the source's attributes and variables that the output lacks."""

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The name of each axis."""
        return tuple(axis.name for axis in self.axes)

    @property
    def axis_attributes(self) -> tuple[Attributes, ...]:
        """The attributes of each axis's coordinate variable."""
        return tuple(self.variables[name].attributes for name in self.dimensions)

    @property
    def letter_attributes(self) -> Attributes:
        """The attribute that records the axis letters, if needed, in a format whose dimensions have only names."""
        return format_recorded_letters(self.dimensions, [axis.letter for axis in self.axes], self.axis_attributes)

    def serialize_axes(self) -> list[dict[str, Any]]:
        """Return a JSON-compatible entry for each axis: its name, letter, size, unit, and grid or coordinates."""
        entries = []
        for axis in self.axes:
            entry: dict[str, Any] = {
                "name": axis.name,
                "letter": axis.letter,
                "size": len(axis.indices),
                "unit": axis.unit,
            }
            if axis.source and (calendar := read_string(axis.source.attributes, "calendar")):
                entry["calendar"] = calendar
            if axis.grid:
                entry |= axis.grid._asdict()
            elif axis.source and len(axis.indices) <= _MAX_JSON_COORDINATE_COUNT:
                entry["coordinates"] = [
                    value
                    for _, values in axis.iter_coordinate_blocks()
                    for value in to_json_value(values, unwrap_scalar=False)
                ]
            entries.append(entry)
        return entries

    def to_dict(self) -> dict[str, Any]:
        """Return the axes and attributes as JSON-compatible data, for a format with no native way to store them."""
        return {"axes": self.serialize_axes(), "attributes": to_json_value(self.attributes)}

    def to_json(self) -> str:
        """Return a JSON object with the keys "axes" and "attributes", as text."""
        return json.dumps(self.to_dict())


def create_output_metadata(
    expression: ArrayExpression, recipe: Recipe, format: OutputFormat = HDF5, cancel: threading.Event | None = None
) -> OutputMetadata:
    """Return the metadata for an export of `expression` by `recipe` to `format`.

    The values of coordinates and auxiliary variables are read only on demand. Setting `cancel` stops those reads.
    """
    metadata, all_axes = expression.source.metadata, compute_result_axes(expression)
    axes = tuple(all_axes[axis] for axis in expression.axis_order)
    identity = ArrayExpression.from_source(expression.source)
    is_regridded = _is_regridded(expression)
    is_cut = is_regridded or _is_cut(expression)

    source_attributes, attributes = metadata.read_attributes(), create_value_attributes(expression)
    if "slabcut_packed" in source_attributes:
        attributes.pop("algorithm", None)
    description = describe_expression(expression, all_axes, format.kept_references, cancel)
    attributes |= description.references
    dropped = [key for key in _list_dropped_keys(source_attributes, attributes) if key != "algorithm"]
    variables = {}
    for name, variable in description.variables.items():
        valid_attributes = _filter_variable_attributes(variable, is_cut, description.axes.get(name), is_regridded)
        variables[name] = replace(variable, attributes=valid_attributes | description.variable_references[name])
        dropped += (f"{name}:{key}" for key in _list_dropped_keys(variable.attributes, variables[name].attributes))
    dropped += description.dropped_names
    source_globals = metadata.read_global_attributes()
    global_keys = _list_dropped_keys(source_globals, {})
    global_attributes = {key: source_globals[key] for key in global_keys if source_globals[key] is not None}
    if format.keeps_global_attributes:
        dropped += (f":{key}" for key in global_keys if key not in global_attributes)
    elif global_keys:
        dropped.append("global attributes")
    if not format.stores_metadata:
        dropped += [*attributes, *(name for name, variable in variables.items() if variable.read)]
    if dropped:
        attributes["slabcut_dropped"] = ", ".join(dropped)
    for axis_index, axis in enumerate(all_axes[: identity.ndim]):
        if axis_index not in expression.axis_order:
            index = find_original_index(expression.source, axis_index, axis.indices[0])
            attributes |= _get_squeezed_axis_attributes(axis, index)
    attributes |= _get_element_size_attributes(expression, all_axes)
    attributes |= create_kept_index_attributes(expression, [axis.name for axis in all_axes])
    attributes |= {"slabcut_source": metadata.name, "slabcut_recipe": recipe.to_json(one_line=True)}
    return OutputMetadata(axes, attributes, variables, global_attributes, tuple(dropped))


def create_value_attributes(expression: ArrayExpression) -> dict[str, Any]:
    """Return the source attributes that remain true for `expression`, with its no-data values and scaling."""
    is_cut = _is_regridded(expression) or _is_cut(expression)
    is_converted = bool(expression.casts) or isinstance(expression.source, PhysicalSource)
    values_changed = is_cut or is_converted or bool(list_computed_sources(expression))
    attributes = _filter_valid_attributes(expression.source.metadata.read_attributes(), is_cut, values_changed)
    return _convert_attributes(attributes, expression)


def _is_regridded(expression: ArrayExpression) -> bool:
    """Return True if `expression` is computed from a cut, or by a step that changes an axis."""
    return any(source.changed_axes or _is_cut(source.input_expression) for source in list_computed_sources(expression))


def _is_cut(expression: ArrayExpression) -> bool:
    """Return True if `expression` pads, selects or reorders its source."""
    identity = ArrayExpression.from_source(expression.source)
    is_padded = any(isinstance(stage, PadStage) for stage in expression.stages)
    return is_padded or (expression.ranges, expression.axis_order) != (identity.ranges, identity.axis_order)


def _list_dropped_keys(source_attributes: Attributes, attributes: Attributes) -> list[str]:
    """Return the keys of `source_attributes` that `attributes` lacks, and that no writer regenerates."""
    return [
        key for key in source_attributes if key not in attributes and not _REGENERATED_ATTRIBUTE_PATTERN.fullmatch(key)
    ]


def _filter_valid_attributes(attributes: Attributes, grid_changed: bool, values_changed: bool) -> dict[str, Any]:
    """Return the `attributes` that remain valid in an output.

    Always drop None values, references to other objects, and attributes that writers regenerate. Also drop
    descriptions of the grid if `grid_changed`, and statistics if `values_changed`.
    """
    invalid_patterns = [
        _REGENERATED_ATTRIBUTE_PATTERN,
        _REFERENCE_ATTRIBUTE_PATTERN,
        *[GRID_ATTRIBUTE_PATTERN] * grid_changed,
        *[STATISTICS_ATTRIBUTE_PATTERN] * values_changed,
    ]
    return {
        key: value
        for key, value in attributes.items()
        if value is not None and not any(pattern.fullmatch(key) for pattern in invalid_patterns)
    }


def _convert_attributes(attributes: dict[str, Any], expression: ArrayExpression) -> dict[str, Any]:
    """Return `attributes` adjusted for the casts of `expression`: converted to its dtype, or dropped if invalid."""
    metadata = expression.source.metadata
    scaling, scale_ranges = metadata.scaling, [cast.scale_range for cast in expression.casts if cast.rule == "scale"]
    is_rescaled = any(cast.rule == "scale" for cast in list_all_casts(expression))
    loses_sign = bool(scaling and scaling.is_unsigned and expression.casts and metadata.dtype.kind == "i")
    if is_rescaled or loses_sign or (scaling and not scaling.is_uniform):
        attributes = {key: value for key, value in attributes.items() if not QUANTITY_ATTRIBUTE_PATTERN.fullmatch(key)}
    if not expression.casts:
        return attributes
    # The following attributes are in the stored dtype, and the cast may not preserve their values.
    attributes.pop("_Unsigned", None)
    for key in VALID_RANGE_ATTRIBUTES:
        if attributes.pop(key, None) is not None and not (scale_ranges or loses_sign):
            attributes |= _convert_valid_range(key, expression)
    for key in NO_DATA_ATTRIBUTES:
        if (no_data_values := attributes.pop(key, None)) is not None and expression.no_data is not None:
            attributes[key] = (
                expression.no_data if key == "_FillValue" else _cast_no_data_values(no_data_values, expression)
            )
    # netCDF's default fill value depends on the type, so after a cast it has to be declared.
    default_fill = get_default_fill_value(metadata.dtype)
    is_implied = default_fill in metadata.validity.missing and default_fill not in metadata.validity.gaps
    if is_implied and not scale_ranges and (converted := _convert_exactly(default_fill, expression)) is not None:
        attributes.setdefault("_FillValue", converted)
    if scale_ranges:
        attributes["slabcut_scale_range"] = scale_ranges[-1]
    return attributes


def _convert_valid_range(key: str, expression: ArrayExpression) -> Attributes:
    """Return the attribute `key` in the result's type, or nothing if it was not in effect or a cast would change it."""
    validity = expression.source.metadata.validity
    limits = {"valid_min": [validity.minimum], "valid_max": [validity.maximum]}
    ends = [_convert_exactly(end, expression) for end in limits.get(key, [validity.minimum, validity.maximum])]
    return {} if any(end is None for end in ends) else {key: np.array(ends, expression.dtype)}


def _convert_exactly(value: Any, expression: ArrayExpression) -> Any:
    """Return the stored `value` in the result's type, or None if one of the casts of `expression` would change it."""
    for cast in expression.casts:
        converted = None if value is None or cast.dtype.kind not in "iuf" else cast_exactly(value, cast.dtype)
        value = converted[0] if converted is not None and converted[0] == value else None
    return value


def _cast_no_data_values(no_data_values: Any, expression: ArrayExpression) -> Any:
    """Return `no_data_values` in the dtype of `expression` if all convert exactly, and otherwise its no-data value."""
    values = np.asarray(no_data_values)
    with np.errstate(all="ignore"):
        converted = values.astype(expression.dtype) if values.dtype.kind in "iuf" else None
    return converted if converted is not None and np.array_equal(converted, no_data_values) else expression.no_data


def _filter_variable_attributes(
    variable: Variable, is_cut: bool, axis: ResultAxis | None, is_regridded: bool
) -> dict[str, Any]:
    """Return the attributes of `variable` that remain valid, where `is_cut` tells whether the dataset is cut.

    If `variable` holds the coordinates of `axis`, only the selection on that axis matters, unless the source
    `is_regridded` by an earlier step.
    """
    if axis is None or axis.source is None:
        return _filter_valid_attributes(variable.attributes, is_cut, is_cut)
    is_cut = is_regridded or axis.indices != range(axis.extent)
    attributes = _filter_valid_attributes(variable.attributes, is_cut, is_cut)
    invalid_keys = ["modulo", "point_spacing", *VALID_RANGE_ATTRIBUTES] * is_cut
    invalid_keys += NO_DATA_ATTRIBUTES * (axis.dtype != axis.source.dtype)
    # CF's `axis` is a letter. NeXus's is an axis index, which may no longer be valid.
    invalid_keys += ["axis"] * (np.asarray(attributes.get("axis")).dtype.kind in "iu")
    return {key: value for key, value in attributes.items() if key not in invalid_keys}


def _get_squeezed_axis_attributes(squeezed_axis: ResultAxis, index: int | None) -> Attributes:
    """Return attributes for the coordinate, units and calendar of `squeezed_axis`, and its source `index`, if any."""
    attributes = {} if index is None else {"index": index}
    for _, values in squeezed_axis.iter_coordinate_blocks():
        assert squeezed_axis.source is not None
        unit_attributes = {
            key: value
            for key in ("units", "calendar")
            if (value := squeezed_axis.source.attributes.get(key)) is not None
        }
        attributes |= {"coordinate": values[0], **unit_attributes}
    return {f"{squeezed_axis.name}_{key}": value for key, value in attributes.items()}


def _get_element_size_attributes(expression: ArrayExpression, all_axes: list[ResultAxis]) -> Attributes:
    """Return Fiji's voxel size attribute for `expression`, from the voxel sizes of `all_axes`.

    The attribute is positional, so it is omitted if readers would assign it to the wrong axes, or if a list
    leaves an axis unevenly spaced.
    """
    source_size = expression.source.metadata.element_size
    spatial_indices = [axis for axis, result_axis in enumerate(all_axes) if result_axis.voxel_size]
    output_indices = [axis for axis in expression.axis_order if axis in spatial_indices]
    if not output_indices or output_indices != [
        expression.axis_order[position] for position in find_spatial_axes(expression.layout, expression.shape)
    ]:
        return {}
    ordered_axes = (
        all_axes[axis] for axis in (*(axis for axis in spatial_indices if axis not in output_indices), *output_indices)
    )
    sizes = [(axis.voxel_size or 0) * abs(get_step(axis.indices) or 0) for axis in ordered_axes]
    if not all(sizes):
        return {}
    return {ELEMENT_SIZE_ATTRIBUTE: np.array([*source_size[: 3 - len(sizes)], *sizes])}


def to_json_value(value: Any, unwrap_scalar: bool = True) -> Any:
    """Return `value` as JSON-compatible data. Bytes, NaN and infinities become strings.

    With `unwrap_scalar`, a one-element array becomes a scalar, as in netCDF. Regardless of `unwrap_scalar`, mapping
    values are unwrapped, and list and tuple items are not.
    """
    if isinstance(value, Mapping):
        return {key: to_json_value(item) for key, item in value.items()}
    if is_json_attribute(value):
        return decode_json_attribute(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.reshape(()) if unwrap_scalar and value.size == 1 else value
        return to_json_value((value.astype(float) if value.dtype.kind == "f" else value).tolist())
    if isinstance(value, list | tuple):
        return [to_json_value(item, unwrap_scalar=False) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # as text, since JSON has no NaN or Infinity
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if isinstance(value, str | int | float):
        return value
    return None if getattr(value, "shape", ()) is None else escape_text(decode_text(value))
