"""One unit of a block as a SIMD value, with `+`, `-` and `*`. Callable from kernels only, and without bounds checks.

LLVM unrolls a loop over the constant LANES instead of vectorizing it, so such loops are written with these.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cpu import CPUContext
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numba.extending import lower_builtin, models, register_model, type_callable

from sb3_accelq.kernels.decorators import emit_call, intrinsic
from sb3_accelq.kernels.matmul import LANES, emit_broadcast

_IR_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(Type):
    """Numba's type of LANES float32 numbers."""


_VECTOR = _VectorType("float32_lanes")
register_model(_VectorType)(lambda manager, vector_type: models.PrimitiveModel(manager, vector_type, _IR_VECTOR))


def _register_operator(function: Callable[[Any, Any], Any], instruction: str) -> None:
    type_callable(function)(lambda _: lambda left, right: _VECTOR if left == right == _VECTOR else None)
    lower_builtin(function, _VECTOR, _VECTOR)(lambda _, builder, __, values: getattr(builder, instruction)(*values))


for _name, _instruction in ("add", "fadd"), ("iadd", "fadd"), ("sub", "fsub"), ("mul", "fmul"):
    _register_operator(getattr(operator, _name), _instruction)


def _get_address(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(builder.bitcast(data, _IR_VECTOR.as_pointer()), [args[1]])


@intrinsic
def load_unit(_: Context, block: Type, unit: Type) -> tuple[Signature, Callable]:
    """Return `block[unit * LANES : (unit + 1) * LANES]` of a flat float32 array, as a vector."""
    return _VECTOR(block, types.int64), lambda *args: args[1].load(_get_address(*args), align=4)


def _emit_load(
    context: CPUContext, builder: ir.IRBuilder, array_type: Any, array: ir.Value, start: ir.Value
) -> ir.Value:
    address = builder.gep(context.make_array(array_type)(context, builder, array).data, [start])
    vector_type = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    return builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1)


@intrinsic
def load_converted(_: Context, array: Type, start: Type) -> tuple[Signature, Callable]:
    """Return `array[start : start + LANES]` of a flat uint8 or float32 array, as a vector."""

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        vector = _emit_load(context, builder, array, *args)
        return vector if vector.type == _IR_VECTOR else builder.uitofp(vector, _IR_VECTOR)

    return _VECTOR(array, types.int64), emit


@intrinsic
def has_different_lane(_: Context, array: Any, other: Type, start: Type) -> tuple[Signature, Callable]:
    """Return whether two flat arrays of one type differ in any bit of the LANES elements from `start` on."""

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        words = ir.VectorType(ir.IntType(8), LANES * array.dtype.bitwidth // 8)
        left, right = (builder.bitcast(_emit_load(context, builder, array, each, args[2]), words) for each in args[:2])
        bits = builder.bitcast(builder.icmp_unsigned("!=", left, right), ir.IntType(words.count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(array, array, types.int64), emit


@intrinsic
def store_unit(_: Context, block: Type, unit: Type, vector: Type) -> tuple[Signature, Callable]:
    """Write a vector where `load_unit` reads one."""

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> None:
        builder.store(args[2], _get_address(context, builder, signature, args), align=4)

    return types.void(block, types.int64, _VECTOR), emit


@intrinsic
def broadcast(_: Context, value: Type) -> tuple[Signature, Callable]:
    """Return a vector with one number in every lane."""
    return _VECTOR(types.float32), lambda _, builder, __, args: emit_broadcast(builder, args[0], LANES)


@intrinsic
def sum_lanes(_: Context, vector: Type) -> tuple[Signature, Callable]:
    """Return the sum of a vector's lanes."""

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        name, float_type = f"llvm.vector.reduce.fadd.v{LANES}f32", ir.FloatType()
        total = emit_call(builder, name, float_type, float_type(-0.0), args[0])
        total.fastmath.add("reassoc")
        return total

    return types.float32(_VECTOR), emit


@intrinsic
def get_nonzero_bits(_: Context, vector: Type) -> tuple[Signature, Callable]:
    """Return an integer whose bit i is set if lane i is other than zero, which NaN is."""

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        is_nonzero = builder.fcmp_unordered("!=", args[0], _IR_VECTOR(None))
        return builder.zext(builder.bitcast(is_nonzero, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(_VECTOR), emit


@intrinsic
def find_lowest_bit(_: Context, bits: Type) -> tuple[Signature, Callable]:
    """Return the index of the lowest set bit of a nonzero integer."""
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(args[0], ir.IntType(1)(1))


@intrinsic
def select_if_positive(_: Context, condition: Type, vector: Type) -> tuple[Signature, Callable]:
    """Return `vector` in the lanes where `condition` is positive or NaN, and zero in the others."""

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        return builder.select(builder.fcmp_unordered(">", args[0], _IR_VECTOR(None)), args[1], _IR_VECTOR(None))

    return _VECTOR(_VECTOR, _VECTOR), emit
