"""Calls between kernels by symbol. Numba would copy the callee into each caller, and optimize it again there."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.cpu import CPUContext
from numba.core.types import Type
from numba.core.typing import Context, Signature

from sb3_accelq.compilation import KERNELS, get_kernel_name
from sb3_accelq.kernels.decorators import intrinsic


def _export_kernel(name: str, arg_types: tuple[Type, ...]) -> tuple[str, Any]:
    """Compile or load a kernel, and publish its address. Return its symbol and its `CompileResult`."""
    KERNELS[name].compile(arg_types)
    result = KERNELS[name].overloads[arg_types]
    symbol = f"sb3_accelq_{hashlib.sha256(repr((name, arg_types)).encode()).hexdigest()[:32]}"
    binding.add_symbol(symbol, result.library.get_pointer_to_function(result.fndesc.llvm_func_name))
    return symbol, result


def emit_kernel_call(
    context: CPUContext, builder: ir.IRBuilder, kernel: Any, arg_types: tuple[Type, ...], values: Sequence[ir.Value]
) -> tuple[Any, ir.Value]:
    """Emit a call to a kernel that stays a separate unit of machine code.

    :param context: the caller's context
    :param builder: builder of the calling function
    :param kernel: the callee, from `compilation.compiler`
    :param arg_types: the types of its arguments
    :param values: the arguments
    :return: Numba's status of the call, and its result
    """
    export = partial(_export_kernel, get_kernel_name(kernel), arg_types)
    (symbol, result), convention = export(), context.call_conv
    context.active_code_library._reload_init.add(export)  # Numba calls these before it loads a cached caller
    function_type = convention.get_function_type(result.signature.return_type, arg_types)
    function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
    return convention.call_function(builder, function, result.signature.return_type, arg_types, values)


@intrinsic
def call_kernel(_: Context, kernel: Any, arguments: Any) -> tuple[Signature, Callable]:
    """Compute `kernel(*arguments)` through `emit_kernel_call`. Callable from kernels only."""
    arg_types = tuple(map(types.unliteral, arguments))
    return_type = _export_kernel(get_kernel_name(kernel.dispatcher), arg_types)[1].signature.return_type

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        values = cgutils.unpack_tuple(builder, args[1])
        status, result = emit_kernel_call(context, builder, kernel.dispatcher, arg_types, values)
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return result

    return return_type(kernel, types.Tuple(arg_types)), emit
