"""The declaration of each operator, from which recipes, command-line options and generated code derive.

To add an operator, write its function, declare it in `_SPECS`, and give `ViewOperators` a method of that name.
This module imports neither NumPy nor h5py, so that `slabcut --help` is fast.
"""

from slabcut.engine.indexing.text_input import (
    format_expectation,
    format_list,
    parse_expectation,
    parse_layout,
    parse_numbers,
    parse_shape,
)
from slabcut.engine.operators.option_parsing import (
    create_axis_values_option,
    create_option,
    create_repeatable_option,
    parse_axes,
    parse_axes_arguments,
    parse_axis,
    parse_bool,
    parse_index,
    parse_layouts,
    parse_scalar,
    require_axes,
    require_condition,
    require_selection,
    require_slice_axes,
)
from slabcut.engine.operators.reduction_text import parse_mask, parse_reduction
from slabcut.engine.operators.regions import parse_region_options, read_regions
from slabcut.engine.operators.spec import VALUE_SEPARATOR, OperatorSpec, Option

_REDUCE_SECTION = "bin, resize and reduce"
_SELECT_SECTION = "label and select, by NumPy's rules"
_REORDER_SECTION = "squeeze and reorder"
_CONVERT_SECTION = "convert and check"

_SPECS = (
    OperatorSpec(
        "concat",
        "series.record_concat",
        "join the sources",
        (create_option("concat", "AXIS", parse_axis, "join them along this axis, such as time, in its order", "axis"),),
        precedes_recipe=True,
    ),
    OperatorSpec(
        "inflate",
        "decompression.inflate",
        "inflate a packed byte array",
        (
            create_option("chunk-shape", "720,1280", parse_shape, "shape of one inflated chunk", "shape"),
            create_option("chunk-dtype", "TYPE", str, "its type (default uint8)", "dtype"),
            create_option("chunk-layout", "HW", parse_layout, "its axis letters", "layout"),
            create_option("chunk-offsets", "PATH", parse_index, "dataset, or list, of the chunks' offsets"),
            create_option("chunk-sizes", "PATH", parse_index, "dataset, or list, of the chunks' sizes"),
            create_option(
                "algorithm",
                "NAME",
                str,
                "lz4 (default), lz4-frame, lz4-sized, zlib, gzip, zstd; jpeg or png (one frame a row)",
            ),
            create_option("sequence-axis-name", "F", parse_layout, "letter of the new leading axis"),
        ),
        precedes_recipe=True,
    ),
    OperatorSpec(
        "expect_axes",
        "axes.expect_axes",
        "check that axis positions mean the same on each source",
        (
            create_option("image-axes", "-2,-1", parse_numbers, "fail unless these are the image's rows and columns"),
            create_option("ndim", "N", parse_scalar, "fail unless the source has this many axes"),
            create_option(
                "source-layouts",
                "HWF,ZYX",
                parse_layouts,
                "fail if the source labels other axes as rows and columns than each of these",
                "layouts",
            ),
        ),
        precedes_recipe=True,
    ),
    OperatorSpec(
        "with_layout",
        "axes.with_layout",
        _SELECT_SECTION,
        (create_option("layout", "FCHW", parse_layout, "one letter for each axis"),),
        precedes_recipe=True,
    ),
    OperatorSpec(
        "regions",
        "regions.reject_single_result",
        _SELECT_SECTION,
        (
            Option(
                "region",
                "NAME=SELECTION",
                '"cell=Y=0:64, X=0:64"; may be repeated, and {region} in OUT writes each in one pass',
                ("names", "selections"),
                lambda text: parse_region_options(text.split(VALUE_SEPARATOR)),
                lambda arguments: VALUE_SEPARATOR.join(map("=".join, read_regions(arguments).items())),
                is_repeatable=True,
            ),
        ),
    ),
    OperatorSpec(
        "select",
        "axes.select",
        _SELECT_SECTION,
        (
            create_option(
                "select",
                "TEXT",
                require_selection,
                '"10:200:2, 0, -512:", "F=10:200:2, H=25%:75%", "F=[7,23,40:50]" or "lat.value=-30:30"',
                "selection",
            ),
        ),
    ),
    OperatorSpec(
        "slice",
        "slicing.apply_slice",
        "slice, by DALI's rules (values are comma lists)",
        (
            create_option("axis-names", "HW", parse_layout, "the axes to slice, by letter"),
            create_option("axes", "1,2", parse_numbers, "or by number"),
            create_option("start", "N", parse_numbers, "first element"),
            create_option("rel-start", "X", parse_numbers, "or that as a fraction of the extent"),
            create_option("end", "N", parse_numbers, "one past the last element"),
            create_option("rel-end", "X", parse_numbers, "or that as a fraction"),
            create_option("shape", "N", parse_numbers, "or the number of elements"),
            create_option("rel-shape", "X", parse_numbers, "or that as a fraction"),
            create_option("anchor", "X", parse_numbers, "positional form: integers are elements, floats fractions"),
            create_option("anchor-shape", "X", parse_numbers, "the shape that goes with --anchor"),
            create_option("normalized-anchor", "BOOL", parse_bool, "false: a float anchor is in elements"),
            create_option("normalized-shape", "BOOL", parse_bool, "false: a float anchor shape is in elements"),
            create_option(
                "out-of-bounds", "RULE", str, "error (default), pad or trim_to_shape", "out_of_bounds_policy"
            ),
            create_option("fill-values", "X", parse_numbers, "for pad: one value, or one for each channel"),
        ),
        validate_options=require_slice_axes,
    ),
    OperatorSpec(
        "mask",
        "masking.apply_mask",
        "mask",
        (create_option("mask", "PATH", parse_mask, "/path or FILE::/path; non-zero marks invalid elements", "source"),),
    ),
    OperatorSpec(
        "filter",
        "filtering.apply_filter",
        "keep the frames that pass a condition",
        (
            create_option(
                "filter", "CONDITION", str, '"mean > 1.5 and max < 900" or "/entry/image_key == 0"', "condition"
            ),
            create_option("filter-axis", "AXIS", parse_axis, "by letter, name or number (default: F, T or 0)", "axis"),
        ),
        validate_options=require_condition,
        validate_function="filtering.validate_filter",
        resolve_function="filtering.resolve_filter",
    ),
    OperatorSpec(
        "bin",
        "reductions.bin_axes",
        _REDUCE_SECTION,
        (
            create_axis_values_option("bin", "H=2,W=2", "combine blocks of this many elements", "factors"),
            create_option("bin-method", "METHOD", str, "mean (default), sum, min, max, std, mode or any", "method"),
        ),
        validate_options=require_axes,
    ),
    OperatorSpec(
        "resize",
        "resizing.resize_axes",
        _REDUCE_SECTION,
        (
            create_axis_values_option("resize", "H=224,W=224", "give axes these extents", "shape"),
            create_option("resize-method", "METHOD", str, "linear (default), nearest (for labels) or any", "method"),
        ),
        validate_options=require_axes,
    ),
    OperatorSpec(
        "reduce",
        "reductions.reduce_axes",
        _REDUCE_SECTION,
        (
            Option(
                "reduce",
                "max:Z",
                "remove axes by their mean, sum, min, max, std, mode or any",
                ("method", "axes", "axis_names"),
                parse_reduction,
                lambda arguments: ":".join(map(format_list, arguments.values())),
            ),
        ),
    ),
    OperatorSpec(
        "squeeze",
        "axes.squeeze",
        _REORDER_SECTION,
        (
            Option(
                "squeeze",
                "AXES",
                "axes of length 1, by letter or number",
                ("axes", "axis_names"),
                parse_axes_arguments,
            ),
        ),
    ),
    OperatorSpec(
        "squeeze_all",
        "axes.squeeze_all",
        _REORDER_SECTION,
        (Option("squeeze-all", None, "remove every axis of length 1", (), lambda _: {}),),
    ),
    OperatorSpec(
        "expand_dims",
        "axes.expand_dims",
        _REORDER_SECTION,
        (
            create_option("expand-dims", "0,3", parse_numbers, "add axes of length 1 at these positions", "axes"),
            create_option("new-axis-names", "NC", parse_layout, "their letters"),
        ),
    ),
    OperatorSpec(
        "transpose",
        "axes.transpose",
        _REORDER_SECTION,
        (create_option("transpose", "FHWC", parse_axes, "the new order, by letter or number", "layout"),),
    ),
    OperatorSpec(
        "with_values",
        "scaling.with_values",
        _CONVERT_SECTION,
        (create_option("values", "WHICH", str, "stored, or physical (scaled, with NaN for missing values)"),),
    ),
    OperatorSpec(
        "astype",
        "casting.astype",
        _CONVERT_SECTION,
        (
            create_option("dtype", "TYPE", str, "convert the values, to float32 for example"),
            create_option("cast", "RULE", str, "exact (default), clip or scale"),
            create_option("range", "LO,HI", parse_numbers, "what scale maps from (default: the cut's own range)"),
        ),
    ),
    OperatorSpec(
        "expect",
        "casting.expect",
        _CONVERT_SECTION,
        (
            Option(
                "expect",
                "SHAPE:TYPE",
                'such as "?,224,224,3:uint8"',
                ("shape", "dtype"),
                parse_expectation,
                format_expectation,
            ),
        ),
    ),
    OperatorSpec(
        "whole_file",
        "whole_file.reject_single_dataset",
        "cut the whole file (each option implies --whole-file)",
        (
            Option(
                "whole-file", None, "cut every dataset that shares a cut dimension, and copy the rest", (), lambda _: {}
            ),
            create_repeatable_option("include", "GLOB", "keep only these objects; may be repeated", "include"),
            create_repeatable_option("exclude", "GLOB", "drop these objects; may be repeated", "exclude"),
            create_repeatable_option(
                "link",
                "PATH=AXES",
                '"/action=F?" or "/calibration=none"; auto accepts and none rejects links by equal length',
                "links",
            ),
            Option(
                "all-demos",
                None,
                "cut the frames of every robomimic demo, although SOURCE names a dataset of one",
                ("all_demos",),
                lambda _: {"all_demos": True},
                lambda _: "",
            ),
            create_option("jpeg-quality", "N", parse_scalar, "encode JPEG rows again after a spatial cut (1 to 100)"),
        ),
    ),
)
OPERATORS = {spec.name: spec for spec in _SPECS}
"""The operators by name, in the order in which their command-line options apply."""
