"""Select, slice, squeeze, expand_dims, transpose and expect."""

import json
import math
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slabcut.engine import Layout, Recipe, SlabcutError, UsageError, from_array, open_dataset
from support.helpers import DEFLATE, assert_bitwise_equal, create_index_strategy, write_hdf5

# Results recorded from NVIDIA DALI 2.4.0, on np.arange(n, dtype=int32).reshape(shape).
DALI_CASES = [json.loads(line) for line in (Path(__file__).parent / "dali_cases.jsonl").read_text().splitlines()]


def create_arange_view(shape, layout=""):
    """Return an int32 view of `shape` in which each value is its flat index."""
    return from_array(np.arange(math.prod(shape), dtype=np.int32).reshape(shape), layout)


def run_case(case, layout=None, **overrides):
    """Return the view that the operator of the DALI `case` gives, with another `layout` or argument `overrides`."""
    arguments = case["args"] | overrides
    recorded = arguments.pop("positional", None)
    positional = [np.array(recorded[key], recorded["dtype"]) for key in ("anchor", "shape")] if recorded else []
    return getattr(create_arange_view(case["shape"], layout or case["layout"]), case["op"])(*positional, **arguments)


def assert_as_recorded(case, layout=None, **overrides):
    """Assert that `run_case` gives the shape, layout and checksum that DALI gave, or fails if DALI did."""
    if case.get("error"):
        with pytest.raises(SlabcutError):
            run_case(case, layout, **overrides)
        return
    view = run_case(case, layout, **overrides)
    assert (list(view.shape), view.layout) == (case["out_shape"], layout or case["out_layout"])
    assert zlib.crc32(view.read().astype("<i4").tobytes()) == case["out_crc32"]


@pytest.mark.parametrize("case", DALI_CASES, ids=lambda case: case["op"])
def test_operators_match_recorded_dali_results(case):
    match case.get("traps", []):
        case []:
            assert_as_recorded(case)
        case ["default_axes"]:
            with pytest.raises(SlabcutError, match=r"`axes` .* `axis_names`"):
                run_case(case)
            if "W" in case["layout"]:
                assert_as_recorded(case, axis_names="WH")
        case ["guessed_layout"]:
            with pytest.raises(SlabcutError, match="layout"):
                run_case(case)
            assert_as_recorded(case, "HWC")
        case ["fill_cast"]:
            with pytest.raises(SlabcutError, match="does not fit int32"):
                run_case(case)
        case ["rank_limit"]:
            assert_bitwise_equal(run_case(case).read(), create_arange_view(case["shape"]).read()[:, :, :, 1:])
        case ["ignored_axis"] if max(case["args"]["axes"]) >= len(case["shape"]):
            with pytest.raises(SlabcutError, match="no axis"):
                run_case(case)
        case ["ignored_axis"]:
            assert_bitwise_equal(
                run_case(case).read(), create_arange_view(case["shape"]).read().squeeze(tuple(case["args"]["axes"]))
            )
        case traps:
            pytest.fail(f"no check for {traps}")


def pad_with_numpy(values, layout, axis, begin, end, fills):
    """Return `begin:end` of `values` on `axis`, with `fills` (one, or one for each channel) out of bounds."""
    shape = (*values.shape[:axis], end - begin, *values.shape[axis + 1 :])
    out = np.empty(shape, values.dtype)
    out[...] = fills[0] if len(fills) == 1 else np.reshape(fills, [-1 if letter == "C" else 1 for letter in layout])
    valid_indices = [index for index in range(begin, end) if 0 <= index < values.shape[axis]]
    np.moveaxis(out, axis, 0)[[index - begin for index in valid_indices]] = np.moveaxis(values, axis, 0)[valid_indices]
    return out


def apply_random_operator(data, view, values, layout):
    """Draw one operator from `data`. Return its result on `view`, and the expected values and layout."""
    rank = values.ndim
    match data.draw(st.sampled_from(["index", "index", "pad", "pad", "pad", "transpose", "squeeze", "expand", "cast"])):
        case "index":
            index = data.draw(create_index_strategy(values.shape))
            layout = "".join(
                letter for letter, indexer in zip(layout, index, strict=True) if isinstance(indexer, slice)
            )
            return view[index], values[(*index, ...)], layout
        case "pad" if rank:
            axis = data.draw(st.integers(0, rank - 1))
            begin = data.draw(st.integers(-3, values.shape[axis] + 1))
            end = begin + data.draw(st.integers(0, 8))
            channel_count = end - begin if layout[axis] == "C" else values.shape[layout.find("C")]
            fill_count = data.draw(st.sampled_from([1, channel_count])) if "C" in layout and channel_count else 1
            fills = data.draw(st.lists(st.integers(0, 100), min_size=fill_count, max_size=fill_count))
            view = view.slice(axes=axis, start=begin, end=end, out_of_bounds_policy="pad", fill_values=fills)
            return view, pad_with_numpy(values, layout, axis, begin, end, fills), layout
        case "transpose":
            order = data.draw(st.permutations(range(rank)))
            target = "".join(layout[axis] for axis in order)
            return view.transpose(target), values.transpose(order), target
        case "squeeze" if 1 in values.shape:
            axis = values.shape.index(1)
            return view.squeeze(axis_names=layout[axis]), values.squeeze(axis), layout[:axis] + layout[axis + 1 :]
        case "expand" if rank < 5:
            axis, name = data.draw(st.integers(0, rank)), next(name for name in "CFHWN" if name not in layout)
            return view.expand_dims(axis, name), np.expand_dims(values, axis), layout[:axis] + name + layout[axis:]
        case "cast":
            dtype = data.draw(st.sampled_from(["i1", "u1", "f4", "i8"]))
            limit = np.iinfo(dtype).max if dtype != "f4" else None
            return view.astype(dtype, "clip"), np.array(np.clip(values.astype("i8"), 0, limit), dtype), layout
    return view, values, layout


@pytest.fixture(scope="module")
def chunked_source(tmp_path_factory):
    values = np.arange(5 * 6 * 7 * 3, dtype="i4").reshape(5, 6, 7, 3)
    with open_dataset(
        write_hdf5(tmp_path_factory.mktemp("chain") / "in.h5", values, (2, 4, 3, 2), [DEFLATE], "FHWC")
    ) as view:
        yield view, values


@settings(max_examples=max(600, settings().max_examples))
@given(data=st.data())
def test_operator_chain_matches_numpy(chunked_source, read_mode, data):
    source, values = chunked_source
    view, layout = source, "FHWC"
    for _ in range(data.draw(st.integers(1, 7))):
        view, values, layout = apply_random_operator(data, view, values, layout)
        assert (view.shape, view.dtype, view.layout) == (values.shape, values.dtype, layout)
        assert_bitwise_equal(view.read(), values)
    assert_bitwise_equal(source.apply(Recipe.from_json(view.recipe.to_json())).read(), values)


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("10:20:2, 0, -3:", np.s_[10:20:2, 0, -3:]),
        (" [ 10 : 20 : 2 ,0, ] \r\n", np.s_[10:20:2, 0]),
        ("..., ::-1", np.s_[..., ::-1]),
        ("W=1, F=25%:75%", np.s_[10:30, :, 1]),
        ("f = -10 % :", np.s_[36:]),
        ("2, X=50%", np.s_[2, :, 4]),
        ("100%", np.s_[39]),
        ("None, 3, ..., None", np.s_[None, 3, ..., None]),
        ("", ()),
        ("center:10, H = Centre : 2, W=center:50%", np.s_[15:25, 1:3, 2:6]),
        ("\ufeff [ F = 2 : 9 ,\r\n w=\N{EN DASH}3: , ]\r\n", np.s_[2:9, :, -3:]),
        ("“f=[2:9]\N{FULLWIDTH COMMA}\u00a0W.Index=1”", np.s_[2:9, :, 1]),
        ("'NONE, \N{HORIZONTAL ELLIPSIS}, 1'", np.s_[None, ..., 1]),
    ],
)
def test_selection_text_matches_numpy_index(text, index):
    view = create_arange_view((40, 5, 8), "FHW")
    assert_bitwise_equal(view.select(text).read(), view.read()[index])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2,3,4", "only 3 axes"),
        ("40", "outside axis 0"),
        ("101%", "outside axis 0"),
        ("::0", "step"),
        ("1.5:", "not an integer"),
        ("1,,2", "empty part"),
        ("10\N{EN DASH}20", "colon between"),
        ("F=1:5 H=2:3", "comma between axes"),
        ("F=1:5; H=2", "comma between axes"),
        ("F=(1, 2)", "square brackets"),
        ("H=1,000", "comma starts the next axis"),
        ("H=center:6", r"center:6 does not fit axis 1 \(H\), which has 5"),
        ("center", "just a size"),
        ("center:-3", "just a size"),
        ("=1", "names no axis"),
        pytest.param(" " * 10**6, "the limit is 10,000", id="long"),
        ("Q=1", "no axis 'Q'"),
        ("1, F=2", "twice"),
        ("time=1", "not an axis letter"),
        ("__import__('os').getcwd()", "not an integer"),
    ],
)
def test_invalid_selection_error_names_the_cause(text, cause):
    with pytest.raises(SlabcutError, match=cause):
        create_arange_view((40, 5, 8), "FHW").select(text)


@pytest.mark.parametrize("key", [{1, 2}, np.array([[1]]), True, 1.0, slice(0.5, 2)])
def test_unsupported_index_is_rejected(key):
    with pytest.raises(UsageError):
        create_arange_view((4, 4))[key]


def test_chain_computes_shape_and_layout_and_leaves_the_source_view_unchanged():
    scan = from_array(np.broadcast_to(np.uint16(0), (220, 1, 2048, 2048)), "FCHW")
    cut = (
        scan.select(F=slice(10, 200, 2))
        .slice(axis_names="HW", rel_start=0.25, shape=(512, 512))
        .squeeze(axis_names="C")
    )
    assert (cut.shape, str(cut.layout), scan.shape) == ((95, 512, 512), "FHW", (220, 1, 2048, 2048))


def test_absent_letter_matches_axis_with_the_same_role():
    view = create_arange_view((2, 3, 1, 4, 5), "TZCYX")
    assert view.slice(axis_names="HW", shape=2).select(F=0).shape == (3, 1, 2, 2)
    assert view.transpose("FDHWC").layout == "TZYXC"


def test_slice_bounds_use_dali_float_precision():
    view = create_arange_view((10,), "W")
    assert view.slice(axes=0, rel_end=0.35).shape == (4,)
    assert view.slice(axes=0, rel_start=0, rel_shape=0.35).shape == (3,)
    assert view.slice([0], [1], axes=0).shape == (1,)
    assert view.slice([0.0], [1.0], axes=0).shape == (10,)
    for arguments in ({"rel_start": 0.35, "rel_shape": 0}, {"start": 1.5}, {"rel_end": math.nan}, {"end": 2**63}):
        with pytest.raises(SlabcutError):
            view.slice(axes=0, **arguments)


def test_padding_defaults_to_the_declared_no_data_value(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", np.ones(2, "i2"))
    with h5py.File(path, "r+") as file:
        file["data"].attrs["_FillValue"] = np.array([-999], "i2")
    pad = {"axes": 0, "end": 3, "out_of_bounds_policy": "pad"}
    with open_dataset(path) as view:
        assert view.slice(**pad).read().tolist() == [1, 1, -999]
        assert view.astype("f4").slice(**pad).read().tolist() == [1, 1, -999]
        assert view.astype("u1").slice(**pad).read().tolist() == [1, 1, 0]
    assert from_array([True]).slice(**pad).read().tolist() == [True, False, False]
    assert np.isnan(from_array([1.0]).slice(**pad, fill_values=math.nan).read()[1:]).all()
    assert from_array(np.ones(1, "u8")).slice(**pad, fill_values=2**64 - 1).read()[2] == 2**64 - 1
    with pytest.raises(SlabcutError, match="300 does not fit uint8"):
        from_array(np.ones(1, "u1")).slice(**pad, fill_values=300)


def test_expand_dims_inserts_axes_and_validates_positions():
    view = create_arange_view((2, 3), "HW")
    assert (view.expand_dims([3, 0], "CF").shape, view.expand_dims([3, 0], "CF").layout) == ((1, 2, 3, 1), "FHWC")
    assert view.expand_dims(0).layout == ""
    assert create_arange_view(()).expand_dims(0, "C").layout == "C"
    for axes, names in ([0, 0], None), (3, None), (-1, None), ([0, 1], "F"):
        with pytest.raises(SlabcutError):
            view.expand_dims(axes, names)
    with pytest.raises(SlabcutError, match="layout"):
        create_arange_view((2,)).expand_dims(0, "F")


@pytest.mark.parametrize(
    ("shape", "required_shape", "expected"),
    [
        ((1, 8, 6, 3), None, (1, 8, 6, 3)),
        ((1, 8, 6, 3), (None, None, 3), (8, 6, 3)),
        ((4, 1, 7, 1), (4, -1), (4, 7)),
        ((4, 1, 1, 7), (4, 1, 7), (4, 1, 7)),
        ((1, 1, 1), (), ()),
        ((1,) * 32, (None,) * 16, (1,) * 16),
        ((4, 1, 7, 1), (None, None, None), "ambiguous: 4x1x7x1 could become 4x7x1 or 4x1x7"),
        ((4, 7), (4, 7, 1), "never added"),
        ((4, 7), (7,), "4x7, but 7 was expected"),
        ((4, 7), (4, 8), "4x7, but 4x8 was expected"),
    ],
)
def test_expect_drops_unit_axes_or_raises(shape, required_shape, expected):
    view = create_arange_view(shape)
    if isinstance(expected, str):
        with pytest.raises(SlabcutError, match=expected):
            view.expect(required_shape, "int32")
    else:
        assert_bitwise_equal(view.expect(required_shape, "int32").read(), view.read().reshape(expected))


def test_expect_keeps_layout_letters_and_does_not_cast():
    view = create_arange_view((1, 8, 6, 1), "NHWC")
    assert view.expect((8, None)).layout == "HW"
    with pytest.raises(SlabcutError, match="int32, but uint8 was expected"):
        view.expect(dtype=np.uint8)


def test_layout_methods_edit_letters_and_validate_arguments():
    layout = Layout("NFHWC")
    assert (layout.find("H"), layout.find("N", 1), layout.contains("D")) == (2, -1, False)
    assert (layout.skip("F"), layout.skip("D"), layout.erase(0)) == ("NHWC", "NFHWC", "FHWC")
    assert (layout.sub(1, 2), layout.sub(3), layout.first(2), layout.last(2)) == ("FH", "WC", "NF", "WC")
    assert (layout.resize(2), layout.resize(6), layout.sample_layout) == ("NF", "NFHWC?", "FHWC")
    assert (layout + "D").is_3d
    assert layout.dim_indices("CF") == (4, 1)
    assert Layout("FHWC").mapping("FCHW") == (0, 3, 1, 2)
    assert Layout("XXY").mapping("YXX") == (2, 0, 1)
    assert Layout().mapping("HW") == Layout("HW").mapping("") == (0, 1)
    assert [Layout(letters).sequence_layout for letters in ("HW", "NHW", "HWF")] == ["FHW", "NFHW", "HWF"]
    assert (layout.frame_layout, Layout().sample_layout) == ("NHWC", "")
    for invalid_call in (
        lambda: layout.first(6),
        lambda: layout.last(6),
        lambda: layout.erase(5),
        lambda: layout.dim_indices("Q"),
        lambda: Layout("XXY").mapping("XYY"),
        lambda: Layout("HW").sample_layout,
    ):
        with pytest.raises(SlabcutError):
            invalid_call()


@pytest.mark.parametrize(
    ("layout", "true_queries"),
    [
        ("NFHWC", "has_sample_dim is_2d is_image has_channel has_sequence channel_last is_sequence is_video"),
        ("HWF", "is_2d is_image has_sequence is_still_image"),
        ("FCHW", "is_2d is_image has_channel has_sequence video_channel_first is_sequence is_video"),
        ("CDHW", "is_3d is_image has_channel channel_first video_channel_first is_still_image"),
        ("TZCYX", "is_3d is_image has_channel has_sequence is_sequence is_video"),
        ("", ""),
    ],
)
def test_layout_predicates_follow_letter_roles(layout, true_queries):
    queries = [
        name for name, member in vars(Layout).items() if isinstance(member, property) and name != "sample_layout"
    ]
    assert {name for name in queries if getattr(Layout(layout), name) is True} == set(true_queries.split())
