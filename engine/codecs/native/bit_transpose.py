"""The inverse bitshuffle of one block, as vector instructions that LLVM compiles for any processor.

A block holds 8 rows for each byte of the element: row 8j + k is bit k of byte j. A column of 8 such rows is an 8 x 8
bit matrix, whose transpose is byte j of 8 elements. Rounds of interleaving turn the columns into runs of bytes. LLVM
generates slower code from a plain loop.
"""

import itertools
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from slabcut.engine.codecs.pipeline import DEFAULT_BITSHUFFLE_BLOCK_BYTES

HAS_GFNI = {"+gfni", "+avx2"} <= set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
"""True if the processor transposes an 8 x 8 bit matrix in one instruction."""

_VECTOR_BYTES = 32
_REGISTER_COUNT = 16
_LANE_BYTES = 16  # interleaving within this many bytes is one instruction everywhere
_BYTE_VECTOR_TYPE = ir.VectorType(ir.IntType(8), _VECTOR_BYTES)
_WORD_VECTOR_TYPE = ir.VectorType(ir.IntType(16), _VECTOR_BYTES // 2)
_SWAP_ROUNDS = ((1, 0x5555), (2, 0x3333), (4, 0x0F0F))
_MAX_GFNI_ITEMSIZE = 4  # GFNI needs another round of interleaving for each doubling of the size


def compile_bit_unshuffler(itemsize: int, use_gfni: bool = HAS_GFNI) -> Any:
    """Return a numba cfunc with the signature of `blosc2_bitunshuffle`, for default-size blocks of `itemsize`."""

    def unshuffle(_size: int, _length: int, source: int, target: int) -> None:
        """Reverse the bitshuffle of one default-size block from `source` to `target`. The two sizes are ignored."""
        _unshuffle_block(itemsize, use_gfni, source, target)

    unshuffle.__qualname__ = f"unshuffle_{itemsize}_{use_gfni}"  # otherwise cached functions could share a symbol
    return numba.cfunc("void(intc, intc, voidptr, voidptr)", cache=True)(unshuffle)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _unshuffle_block(_: Any, itemsize: Any, use_gfni: Any, source: Any, target: Any) -> Any:
    """The numba intrinsic that unshuffles a block from `source` to `target`. `itemsize` and `use_gfni` are literals."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        """Emit the LLVM IR of the unshuffle into `builder`, with GFNI if it is enabled and the item size is small."""
        is_gfni_faster = use_gfni.literal_value and itemsize.literal_value <= _MAX_GFNI_ITEMSIZE
        emit_transpose = _emit_gfni_transpose if is_gfni_faster else _emit_swap_transpose
        _emit_unshuffle(builder, itemsize.literal_value, emit_transpose, *arguments[2:])

    return numba.void(itemsize, use_gfni, source, target), generate_code


def _emit_unshuffle(builder: Any, itemsize: int, emit_transpose: Any, source: Any, target: Any) -> None:
    """Emit a loop that unshuffles a default-size block from the pointer `source` to `target`.

    `emit_transpose` is `_emit_swap_transpose` or `_emit_gfni_transpose`.
    """
    row_count = 8 * itemsize
    row_bytes = DEFAULT_BITSHUFFLE_BLOCK_BYTES // row_count

    def emit_pointer(base: Any, offset: int, pointee_type: Any) -> Any:
        """Emit and return a pointer to `pointee_type` at `offset` bytes after `base`."""
        return builder.bitcast(builder.gep(base, [cgutils.intp_t(offset)]), pointee_type.as_pointer())

    with cgutils.for_range(builder, cgutils.intp_t(row_bytes // _VECTOR_BYTES)) as loop:
        columns = builder.gep(source, [builder.mul(loop.index, cgutils.intp_t(_VECTOR_BYTES))])
        out = builder.gep(target, [builder.mul(loop.index, cgutils.intp_t(_VECTOR_BYTES * row_count))])
        rows = [
            builder.load(emit_pointer(columns, row * row_bytes, _BYTE_VECTOR_TYPE), align=1) for row in range(row_count)
        ]
        runs = list(emit_transpose(builder, [rows[first : first + 8] for first in range(0, row_count, 8)]).items())
        for first, lane in itertools.product(
            range(0, row_count, _REGISTER_COUNT), range(0, _VECTOR_BYTES, _LANE_BYTES)
        ):
            for offset, run in runs[first : first + _REGISTER_COUNT]:
                lane_vector = _emit_vector_shuffle(builder, run, run, range(lane, lane + _LANE_BYTES))
                builder.store(lane_vector, emit_pointer(out, lane * row_count + offset, lane_vector.type), align=1)


def _emit_swap_transpose(builder: Any, rows_by_byte: list[list[Any]]) -> dict[int, Any]:
    """Emit a shift-and-mask transpose of `rows_by_byte`, which has 8 row vectors for each byte of the element.

    Return the result vectors, keyed by the offset of each lane within the output of that lane's columns.
    """
    rows = [
        row
        for row_group in zip(*(_emit_swap_rounds(builder, rows) for rows in rows_by_byte), strict=True)
        for row in row_group
    ]
    group_size = min(len(rows), _LANE_BYTES)
    return {
        run_index * _LANE_BYTES // group_size * len(rows) + first: run
        for first in range(0, len(rows), group_size)
        for run_index, run in enumerate(_emit_interleave(builder, rows[first : first + group_size]))
    }


def _emit_swap_rounds(builder: Any, input_rows: list[Any]) -> list[Any]:
    """Emit three rounds of bit swaps that transpose each column of the 8 `input_rows`, and return the new rows.

    Row k of the result belongs to element k of each column.
    """
    rows = [builder.bitcast(row, _WORD_VECTOR_TYPE) for row in input_rows]
    for distance, mask in _SWAP_ROUNDS:
        shift, low_mask, high_mask = (
            _WORD_VECTOR_TYPE([value] * _WORD_VECTOR_TYPE.count) for value in (distance, mask, mask << distance)
        )
        for low_row in (row for row in range(8) if not row & distance):
            first, second = rows[low_row], rows[low_row + distance]
            shifted_left, shifted_right = builder.shl(second, shift), builder.lshr(first, shift)
            rows[low_row] = builder.or_(builder.and_(first, low_mask), builder.and_(shifted_left, high_mask))
            rows[low_row + distance] = builder.or_(
                builder.and_(shifted_right, low_mask), builder.and_(second, high_mask)
            )
    return [builder.bitcast(row, _BYTE_VECTOR_TYPE) for row in rows]


def _emit_gfni_transpose(builder: Any, rows_by_byte: list[list[Any]]) -> dict[int, Any]:
    """Emit a GFNI bit transpose of `rows_by_byte`, which has 8 row vectors for each byte of the element.

    Return the result vectors, keyed by the offset of each lane within the output of that lane's columns. Each bit
    matrix is multiplied with the unit vectors. The rows are reversed because the instruction counts them from the last.
    """
    zero, unit_vectors = ir.IntType(8)(0), _BYTE_VECTOR_TYPE([1 << column % 8 for column in range(_VECTOR_BYTES)])
    signature = ir.FunctionType(_BYTE_VECTOR_TYPE, [_BYTE_VECTOR_TYPE, _BYTE_VECTOR_TYPE, zero.type])
    affine_intrinsic = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.vgf2p8affineqb.256")
    planes = [
        [
            builder.call(affine_intrinsic, [unit_vectors, matrices, zero])
            for matrices in _emit_interleave(builder, rows[::-1])
        ]
        for rows in rows_by_byte
    ]
    runs = (
        run for plane_vectors in zip(*planes, strict=True) for run in _emit_interleave(builder, list(plane_vectors))
    )
    return {run_index * _LANE_BYTES: run for run_index, run in enumerate(runs)}


def _emit_interleave(builder: Any, rows: list[Any]) -> list[Any]:
    """Emit shuffles that interleave `rows` within each lane: byte 0 of every row, then byte 1, and so on."""
    half = len(rows) // 2
    shuffle_masks = [
        [
            row + lane + start + offset
            for lane in range(0, _VECTOR_BYTES, _LANE_BYTES)
            for offset in range(_LANE_BYTES // 2)
            for row in (0, _VECTOR_BYTES)
        ]
        for start in (0, _LANE_BYTES // 2)
    ]
    for _ in range(half.bit_length()):
        rows = [
            _emit_vector_shuffle(builder, rows[row], rows[row + half], mask)
            for row in range(half)
            for mask in shuffle_masks
        ]
    return rows


def _emit_vector_shuffle(builder: Any, first: Any, second: Any, indices: Any) -> Any:
    """Emit a vector of the elements at `indices` in the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(indices))(list(indices)))
