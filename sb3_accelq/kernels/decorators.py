"""Compilation decorators, float32 constants and code generation support for the kernels.

A change to any file of this package invalidates the cache entries of all its kernels.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils

from sb3_accelq.compilation import compiler

f32 = np.float32
ZERO, HALF, ONE, TWO = f32(0), f32(0.5), f32(1), f32(2)

kernel = compiler("kernels", math="fast")
non_allocating_kernel = compiler("kernels", math="fast", allocates=False)
ordered_kernel = compiler("kernels", math="contracted")  # fuses multiply-adds, but never reassociates
intrinsic: Any = extending.intrinsic  # Numba's annotation treats the typing context as a caller's argument


def emit_call(builder: ir.IRBuilder, name: str, return_type: ir.Type, *args: ir.Value) -> ir.Value:
    """Emit a call to a C function or an LLVM intrinsic, and declare it if necessary.

    :param builder: builder of the calling function
    :param name: symbol name
    :param return_type: LLVM type of the result
    :param args: argument values
    :return: the result
    """
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)
