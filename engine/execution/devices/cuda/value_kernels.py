"""Builds the tables of the kernels that convert, mask and reduce values, and enqueues those kernels.

Each table has one row, which mirrors a struct in convert.cu or reduce.cu.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.execution.devices.cuda.array import DeviceArray
from slabcut.engine.execution.devices.cuda.device import CudaStreamContext
from slabcut.engine.execution.devices.cuda.errors import UnsupportedBatchError
from slabcut.engine.execution.devices.cuda.kernels import DeferredCheck
from slabcut.engine.execution.devices.steps import GPU_METHODS, ScalingStep
from slabcut.engine.expression import CastStage
from slabcut.engine.model.validity import Validity
from slabcut.engine.types import Array, DType, Shape

INPUT_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8")
OUTPUT_TYPES = (*INPUT_TYPES, "u8", "i8")
MAX_SENTINEL_COUNT = 4
ACCUMULATOR_BYTES = 40

_THREADS_PER_BLOCK = 256
_MAX_GRID_BLOCKS = 2**14
_TARGET_THREAD_COUNT = 2**19  # about twice what the largest GPUs run at once
_MIN_ELEMENTS_PER_PART = 16
_MERGE_GROUP_SIZE = 32
_INTEGER_BOUND = 2**40  # beyond every integer of `INPUT_TYPES`


class Axis(NamedTuple):
    """An axis of `extent` elements that are `stride` apart, and whose mask elements are `mask_stride` apart."""

    extent: int
    stride: int
    mask_stride: int


class BinParts(NamedTuple):
    """The number of parts into which each bin is divided along its fastest axis, and along its others together."""

    inner_count: int
    outer_count: int

    @property
    def part_count(self) -> int:
        return self.inner_count * self.outer_count


def get_type_name(dtype: DType) -> str:
    """Return the name of `dtype` without its byte order, as in `INPUT_TYPES`."""
    return dtype.str[1:]


def list_sentinels(validity: Validity, dtype: DType) -> list[float]:
    """Return the distinct values of `dtype` that `validity` lists as missing or as gaps, except for NaN."""
    values = {_to_comparable(sentinel, dtype) for sentinel in (*validity.missing, *validity.gaps)}
    if dtype.kind == "f":
        return [value for value in values if not math.isnan(value)]
    return [value for value in values if value.is_integer() and abs(value) < _INTEGER_BOUND]


def enqueue_conversion(
    stream_context: CudaStreamContext, source: DeviceArray, target: DeviceArray, step: CastStage | ScalingStep
) -> DeferredCheck:
    """Enqueue `step` from the contiguous `source` to the contiguous `target`.

    The returned function, valid once the stream is synchronized, returns False if an exact cast changes a value.
    """
    source_dtype, scaling_fields, range_fields = source.dtype, [0] * 4, [0] * 3
    if isinstance(step, ScalingStep):
        validity, scaling = step.validity, step.scaling
        source_dtype = np.dtype(source.dtype.str.replace("i", "u")) if scaling.is_unsigned else source.dtype
        terms = (scaling.pre_offset or -0.0, scaling.factor, scaling.offset or -0.0)  # -0 keeps the sign of a zero
        scaling_fields = [1, *(_to_bits(_to_comparable(term, target.dtype)) for term in terms)]
    else:
        validity = Validity(gaps=step.gaps)
        if step.rule == "scale" and step.scale_range:
            low, high = step.scale_range
            range_fields = [1, _to_bits(low / 2), _to_bits((high / 2 - low / 2) or math.inf)]
    low, high = (0, 1) if target.dtype.kind == "f" else (np.iinfo(target.dtype).min, np.iinfo(target.dtype).max)
    count, types = math.prod(source.shape), (_get_type_code(source_dtype), _get_type_code(target.dtype))
    row = [source.address, target.address, 0, count, *types, *_encode_validity(validity, source_dtype, as_floats=True)]
    row += [*scaling_fields, *range_fields, *map(_to_bits, (high - low, low, high + 1)), high]
    address = _launch_with_row(stream_context, "convert_values", row, count)
    if isinstance(step, ScalingStep) or step.rule != "exact":
        return lambda: True
    first_fields = stream_context.download_bytes(address, 3 * 8).view(np.int64)
    return lambda: not first_fields[2]


def enqueue_mask_fill(stream_context: CudaStreamContext, values: DeviceArray, mask: Array, fill_value: Array) -> None:
    """Enqueue the writing of `fill_value` to the contiguous `values` wherever the broadcast host `mask` is True."""
    mask_address, mask_strides = _upload_mask(stream_context, mask)
    axes = _merge_axes(map(Axis, values.shape, values.element_strides, mask_strides))
    count, type_code = math.prod(values.shape), _get_type_code(values.dtype)
    row = [values.address, mask_address, type_code, count, _get_element_bits(fill_value), len(axes), *_flatten(axes)]
    _launch_with_row(stream_context, "fill_masked", row, count)


def choose_bin_parts(shape: Shape, bin_shape: Shape) -> BinParts:
    """Return the division, by powers of two, that fills the GPU with bins of `bin_shape` of an array of `shape`."""
    bin_size = math.prod(bin_shape)
    part_count = min(_TARGET_THREAD_COUNT * bin_size // math.prod(shape), bin_size // _MIN_ELEMENTS_PER_PART)
    inner_extent = next((extent for extent in reversed(bin_shape) if extent > 1), 1)
    inner_count = _round_down_to_power_of_two(min(part_count, inner_extent // _MIN_ELEMENTS_PER_PART))
    return BinParts(inner_count, _round_down_to_power_of_two(min(part_count // inner_count, bin_size // inner_extent)))


def enqueue_accumulation(
    stream_context: CudaStreamContext,
    values: DeviceArray,
    bin_shape: Shape,
    validity: Validity,
    mask: Array | None,
    accumulators: int,
    parts: BinParts,
    *,
    is_first: bool,
    has_deviation: bool,
) -> None:
    """Enqueue the addition of each bin of `bin_shape` of `values` to its `parts` at the address `accumulators`.

    NaN, values that `validity` rejects and those where the broadcast host `mask` is True are skipped. The accumulators
    are overwritten if `is_first` is True. Their squared deviations are meaningful only with `has_deviation`.
    """
    mask_address, mask_strides = (0, (0,) * values.ndim) if mask is None else _upload_mask(stream_context, mask)
    element_axes = list(map(Axis, bin_shape, values.element_strides, mask_strides))
    bin_axes = _merge_axes(
        Axis(extent // axis.extent, axis.extent * axis.stride, axis.extent * axis.mask_stride)
        for extent, axis in zip(values.shape, element_axes, strict=True)
    )
    inner_axis, *outer_axes = [axis for axis in reversed(element_axes) if axis.extent > 1] or [Axis(1, 0, 0)]
    bin_count = math.prod(axis.extent for axis in bin_axes)
    row = [values.address, accumulators, _get_type_code(values.dtype), mask_address, is_first, has_deviation]
    row += _encode_validity(validity, values.dtype, as_floats=values.dtype.kind == "f")
    row += [bin_count, *parts, len(bin_axes), len(outer_axes), *_flatten([inner_axis, *bin_axes, *outer_axes])]
    _launch_with_row(stream_context, "accumulate_bins", row, bin_count * parts.part_count)


def enqueue_merge(
    stream_context: CudaStreamContext, accumulators: int, dtype: DType, bin_count: int, part_count: int
) -> int:
    """Enqueue the merge of the `part_count` `accumulators` of each bin of `dtype`, and return the new address."""
    while part_count > 1:
        group_size = min(part_count, _MERGE_GROUP_SIZE)
        part_count //= group_size
        merged = stream_context.allocate_device(bin_count * part_count * ACCUMULATOR_BYTES)
        row = [accumulators, merged, _get_type_code(dtype), bin_count * part_count, group_size]
        _launch_with_row(stream_context, "merge_accumulators", row, bin_count * part_count)
        accumulators = merged
    return accumulators


def enqueue_finalization(
    stream_context: CudaStreamContext, accumulators: int, dtype: DType, method: str, no_data: Any, out: DeviceArray
) -> None:
    """Enqueue the writing of `method` of the merged `accumulators` of values of `dtype` to the contiguous `out`.

    A bin with no valid value gives `no_data`, or zero if that is None.
    """
    count, no_data_bits = math.prod(out.shape), _get_element_bits(np.array(no_data or 0, out.dtype))
    row = [
        accumulators,
        out.address,
        _get_type_code(dtype),
        count,
        GPU_METHODS.index(method),
        _get_type_code(out.dtype),
    ]
    _launch_with_row(stream_context, "finalize_bins", [*row, no_data_bits], count)


def _launch_with_row(stream_context: CudaStreamContext, kernel_name: str, row: Sequence[int], item_count: int) -> int:
    """Upload the 64-bit fields `row` and return their address, after enqueuing `kernel_name` for `item_count` items."""
    address = stream_context.upload_array(np.array([field % 2**64 for field in row], np.uint64))
    grid = (min(-(-item_count // _THREADS_PER_BLOCK), _MAX_GRID_BLOCKS), 1)
    stream_context.launch_kernel(kernel_name, grid, _THREADS_PER_BLOCK, address, 1, len(row))
    return address


def _upload_mask(stream_context: CudaStreamContext, mask: Array) -> tuple[int, Shape]:
    """Enqueue the upload of the Boolean `mask`, and return its device address and its C-order strides in elements.

    An axis of extent 1 has the stride 0, so that it is broadcast.
    """
    strides = [math.prod(mask.shape[axis + 1 :]) * (extent > 1) for axis, extent in enumerate(mask.shape)]
    return stream_context.upload_array(mask), tuple(strides)


def _merge_axes(axes: Iterable[Axis]) -> list[Axis]:
    """Return `axes` in reverse order, without those of extent 1, and with adjacent ones merged where possible."""
    merged: list[Axis] = []
    for axis in reversed([axis for axis in axes if axis.extent > 1]):
        inner = merged[-1] if merged else None
        if inner and axis[1:] == (inner.extent * inner.stride, inner.extent * inner.mask_stride):
            merged[-1] = inner._replace(extent=inner.extent * axis.extent)
        else:
            merged.append(axis)
    return merged


def _flatten(axes: list[Axis]) -> list[int]:
    """Return the fields of each of `axes` in order."""
    return [field for axis in axes for field in axis]


def _encode_validity(validity: Validity, dtype: DType, as_floats: bool) -> list[int]:
    """Return the fields of a `ValidityRule` for values of `dtype`: doubles if `as_floats` is True, or else integers.

    Raise `UnsupportedBatchError` if `validity` has too many sentinels.
    """
    sentinels = list_sentinels(validity, dtype)
    if len(sentinels) > MAX_SENTINEL_COUNT:
        raise UnsupportedBatchError(f"The data has more than {MAX_SENTINEL_COUNT} no-data values")
    padding = MAX_SENTINEL_COUNT - len(sentinels)
    minimum, maximum = (
        default if bound is None or np.isnan(bound) else _to_comparable(bound, dtype)
        for bound, default in ((validity.minimum, -math.inf), (validity.maximum, math.inf))
    )
    if as_floats:
        return list(map(_to_bits, (minimum, maximum, *sentinels, *[math.nan] * padding)))
    minimum, maximum = (max(-_INTEGER_BOUND, min(bound, _INTEGER_BOUND)) for bound in (minimum, maximum))
    return [math.ceil(minimum), math.floor(maximum), *map(int, sentinels), *[_INTEGER_BOUND] * padding]


def _to_comparable(scalar: Any, dtype: DType) -> float:
    """Return the value that `scalar` has when NumPy combines it with an array of `dtype`."""
    with np.errstate(over="ignore"):
        return float(np.result_type(dtype, scalar).type(scalar) if dtype.kind == "f" else scalar)


def _to_bits(value: float) -> int:
    """Return the bits of `value` as a double."""
    return int.from_bytes(struct.pack("<d", value), "little")


def _get_element_bits(element: Array) -> int:
    """Return the bits of the 0-D `element` in native byte order."""
    return int(element.astype(get_type_name(element.dtype)).view(f"u{element.itemsize}"))


def _get_type_code(dtype: DType) -> int:
    """Return the `ElementType` of `dtype`."""
    return OUTPUT_TYPES.index(get_type_name(dtype))


def _round_down_to_power_of_two(count: int) -> int:
    """Return the largest power of two that is at most `count`, or 1."""
    return 1 << max(0, count.bit_length() - 1)
