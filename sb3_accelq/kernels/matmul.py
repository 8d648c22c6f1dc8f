"""Sparse matrix multiplication and transposition, as Numba intrinsics.

BLAS is not used because it cannot skip inactive ReLU units (half to three quarters of a trained DQN's last hidden
layer), and because its thread pool busy-waits, which slows down concurrent training runs.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.cpu import CPUContext
from numba.core.types import Type
from numba.core.typing import Context, Signature

from sb3_accelq.kernels.decorators import emit_call, intrinsic

LANES = 32  # samples per block
TILE_ROWS = 6  # output rows that are accumulated in registers at once


def _get_vector_size(context: CPUContext) -> int:
    """Return the number of lanes at which TILE_ROWS accumulators fill the vector registers without spilling."""
    _, processor, features = context.codegen().magic_tuple()
    if "+avx512f" in features:
        return 32
    only_sse = "+avx" not in features and ("+sse" in features or processor in ("generic", "x86-64"))
    return 8 if only_sse else 16  # AVX has 16 registers of 8 lanes, and NEON 32 of 4


def emit_broadcast(builder: ir.IRBuilder, value: ir.Value, size: int) -> ir.Value:
    """Emit a vector with one value in every lane.

    :param builder: builder of the calling function
    :param value: a scalar
    :param size: number of lanes
    :return: the vector
    """
    empty = ir.Constant(ir.VectorType(value.type, size), ir.Undefined)
    single = builder.insert_element(empty, value, ir.IntType(32)(0))
    return builder.shuffle_vector(single, empty, ir.Constant(ir.VectorType(ir.IntType(32), size), None))


@intrinsic
def accumulate_matmul(
    _: Context,
    c: Type,
    c_stride: Type,
    width: Type,
    a: Type,
    a_row_stride: Type,
    a_term_stride: Type,
    b: Type,
    b_stride: Type,
    rows: Type,
    terms: Type,
) -> tuple[Signature, Callable]:
    """Compute `c[r, :width] += a[r, k] * b[k, :width]` for r in `rows` and k in `terms`. Callable from kernels only.

    :param c: flat float32 accumulator
    :param c_stride: row stride of `c`, in elements
    :param width: number of columns, at most LANES
    :param a: flat float32 left operand
    :param a_row_stride: stride of r in `a`
    :param a_term_stride: stride of k in `a`
    :param b: flat float32 right operand; LANES elements of each row must be readable
    :param b_stride: row stride of `b`
    :param rows: distinct row indices, or a pair of arrays: (indices into `c`, indices into `a`)
    :param terms: summation indices, or a pair of arrays: (indices into `a`, indices into `b`)
    :return: the intrinsic's signature and code generator
    """
    size = types.int64
    return types.void(c, size, size, a, size, size, b, size, rows, terms), _emit_matmul


def _emit_matmul(context: CPUContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> None:
    def unpack(value_type: Type, value: ir.Value) -> ir.Value:
        if isinstance(value_type, types.Tuple | types.UniTuple):
            return list(map(unpack, value_type.types, cgutils.unpack_tuple(builder, value)))
        return context.make_array(value_type)(context, builder, value) if isinstance(value_type, types.Array) else value

    c, c_stride, width, a, a_row_stride, a_term_stride, b, b_stride, *indices = map(unpack, signature.args, arguments)
    (rows, rows_in_a), (terms, terms_in_b) = (pair if isinstance(pair, list) else (pair, pair) for pair in indices)
    i32, i64 = ir.IntType(32), ir.IntType(64)
    vector_size = _get_vector_size(context)
    vector = ir.VectorType(ir.FloatType(), vector_size)
    pointer, suffix = vector.as_pointer(), f"v{vector_size}f32"

    def get_address(base: ir.Value, indices: ir.Value, position: ir.Value, stride: ir.Value) -> ir.Value:
        return builder.gep(base, [builder.mul(builder.load(builder.gep(indices.data, [position])), stride)])

    def emit_tile(start: ir.Value, size: int) -> None:
        # A partial tile repeats its last row, which stores the same result twice.
        positions = [emit_call(builder, "llvm.smin.i64", i64, builder.add(start, i64(i)), last) for i in range(size)]
        a_rows = [get_address(a.data, rows_in_a, position, a_row_stride) for position in positions]
        with cgutils.for_range_slice(builder, i64(0), width, i64(vector_size)) as (lane, _):
            c_first, b_first = builder.gep(c.data, [lane]), builder.gep(b.data, [lane])
            remaining = builder.sub(width, lane)
            c_rows = [builder.bitcast(get_address(c_first, rows, i, c_stride), pointer) for i in positions]
            mask = builder.icmp_signed(
                "<", lane_indices, emit_broadcast(builder, builder.trunc(remaining, i32), vector_size)
            )
            is_full = builder.icmp_signed(">=", remaining, i64(vector_size))  # masks are slow before AVX-512
            emit_transfer(load_sum, c_rows, is_full, mask)
            with cgutils.for_range(builder, terms.nitems) as loop:
                b_address = builder.bitcast(get_address(b_first, terms_in_b, loop.index, b_stride), pointer)
                b_row = builder.load(b_address, align=4)
                for a_row, total in zip(a_rows, sums, strict=False):
                    factor = emit_broadcast(
                        builder, builder.load(get_address(a_row, terms, loop.index, a_term_stride)), vector_size
                    )
                    value = emit_call(builder, f"llvm.fmuladd.{suffix}", vector, factor, b_row, builder.load(total))
                    builder.store(value, total)
            emit_transfer(store_sum, c_rows, is_full, mask)

    def emit_transfer(transfer: Callable, c_rows: list[ir.Value], is_full: ir.Value, mask: ir.Value) -> None:
        with builder.if_else(is_full) as branches:
            for branch, branch_mask in zip(branches, (None, mask), strict=True):
                with branch:
                    for c_row, total in zip(c_rows, sums, strict=False):
                        transfer(total, c_row, branch_mask)

    def load_sum(total: ir.Value, address: ir.Value, mask: ir.Value | None) -> None:
        if mask is None:
            builder.store(builder.load(address, align=4), total)
        else:
            value = emit_call(builder, f"llvm.masked.load.{suffix}.p0", vector, address, i32(4), mask, vector(None))
            builder.store(value, total)

    def store_sum(total: ir.Value, address: ir.Value, mask: ir.Value | None) -> None:
        if mask is None:
            builder.store(builder.load(total), address, align=4)
        else:
            value = builder.load(total)
            emit_call(builder, f"llvm.masked.store.{suffix}.p0", ir.VoidType(), value, address, i32(4), mask)

    lane_indices = ir.Constant(ir.VectorType(i32, vector_size), list(range(vector_size)))
    sums = [cgutils.alloca_once(builder, vector) for _ in range(TILE_ROWS)]
    last = builder.sub(rows.nitems, i64(1))
    with (
        cgutils.for_range_slice(builder, i64(0), rows.nitems, i64(TILE_ROWS)) as (start, _),
        builder.if_else(builder.icmp_signed(">", builder.sub(last, start), i64(2))) as (full_tile, half_tile),
    ):
        with full_tile:
            emit_tile(start, TILE_ROWS)
        with half_tile:
            emit_tile(start, 3)


@intrinsic
def transpose_tile(
    _: Context, source: Type, start: Type, stride: Type, out: Type, out_start: Type, out_stride: Type, scale: Type
) -> tuple[Signature, Callable]:
    """Transpose and scale an 8 x 8 tile. Callable from kernels only.

    :param source: flat float32 or uint8 array
    :param start: index of the tile's first element in `source`
    :param stride: row stride of `source`, in elements
    :param out: flat float32 array
    :param out_start: index of the tile's first element in `out`
    :param out_stride: row stride of `out`
    :param scale: factor applied to every element
    :return: the intrinsic's signature and code generator
    """

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> None:
        f32x8, mask_type = ir.VectorType(ir.FloatType(), 8), ir.VectorType(ir.IntType(32), 8)
        shuffle_masks = [mask_type([base + i // 2 + 8 * (i % 2) for i in range(8)]) for base in (0, 4)]
        factor = emit_broadcast(builder, arguments[6], 8)

        def get_row_pointers(position: int) -> list[ir.Value]:
            array, start, step = arguments[position : position + 3]
            value_type = signature.args[position]
            origin = builder.gep(context.make_array(value_type)(context, builder, array).data, [start])
            pointer = ir.VectorType(context.get_data_type(value_type.dtype), 8).as_pointer()
            return [builder.bitcast(builder.gep(origin, [builder.mul(step, step.type(i))]), pointer) for i in range(8)]

        rows = [builder.load(address, align=1) for address in get_row_pointers(0)]
        rows = [builder.fmul(row if row.type == f32x8 else builder.uitofp(row, f32x8), factor) for row in rows]
        for _ in range(3):  # three perfect shuffles transpose eight rows
            rows = [builder.shuffle_vector(rows[i], rows[i + 4], mask) for i in range(4) for mask in shuffle_masks]
        for value, address in zip(rows, get_row_pointers(3), strict=True):
            builder.store(value, address, align=4)

    size = types.int64
    return types.void(source, size, size, out, size, size, types.float32), emit
