"""Lock-free task queue for Numba kernels.

The calling thread takes tasks from the front and worker threads from the back, so the caller never waits for an idle
worker to start. Tasks write to disjoint memory, so results do not depend on scheduling. Numba's `prange` is not used:
OpenMP's barriers are very slow when another process competes for the cores, and OpenMP aborts a process that forks.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.cpu import CPUContext
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numpy import ndarray

from sb3_accelq.kernels.decorators import emit_call, intrinsic, kernel
from sb3_accelq.kernels.linking import emit_kernel_call

# Fields of a queue, an int64 array, grouped into cache lines by their writer. TASK_RANGE holds the index of the first
# pending task in its low 32 bits, and the stop index in its high 32 bits.
WORKER_COUNT, IN_USE, TASK_RANGE, FUNCTION, ARGUMENTS, COMPLETED, FAILED = 0, 16, 32, 33, 34, 48, 49
QUEUE_SIZE = 64
ARGUMENT_WORDS = 256  # length of the int64 array that holds the arguments of a background task
WORK_PER_TASK = 250_000  # multiplications that amortize the cost of dispatching a task
_STOP_UNIT = 1 << 32
_I64 = ir.IntType(64)
_TASK_TYPE = ir.FunctionType(_I64, [_I64, _I64])  # (address of the arguments, task index) -> whether the task failed


def _get_pointer(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
    return builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])


@intrinsic
def _load_atomic(_: Context, queue: Type, field: Type) -> tuple[Signature, Callable]:
    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        return builder.load_atomic(_get_pointer(context, builder, signature, args), "acquire", 8)

    return types.int64(queue, types.int64), emit


@intrinsic
def _add_atomic(_: Context, queue: Type, field: Type, amount: Type) -> tuple[Signature, Callable]:
    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        return builder.atomic_rmw("add", _get_pointer(context, builder, signature, args), args[2], "acq_rel")

    return types.int64(queue, types.int64, types.int64), emit


@intrinsic
def _compare_and_swap(_: Context, queue: Type, field: Type, expected: Type, new: Type) -> tuple[Signature, Callable]:
    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        result = builder.cmpxchg(_get_pointer(context, builder, signature, args), *args[2:], "acq_rel", "acquire")
        return builder.extract_value(result, 1)

    return types.boolean(queue, types.int64, types.int64, types.int64), emit


@intrinsic
def _pause(_: Context) -> tuple[Signature, Callable]:
    """Emit the spin-wait hint, which yields the core's resources to its other hardware thread."""

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> None:
        if context.codegen().magic_tuple()[0].startswith("x86"):
            emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def _read_clock(_: Context) -> tuple[Signature, Callable]:
    """Return the time in seconds from C's clock. Python's clock would need the GIL."""

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        i32, double = ir.IntType(32), ir.DoubleType()
        time = cgutils.alloca_once(builder, ir.LiteralStructType([_I64, i32, i32]))
        emit_call(builder, "_timespec64_get" if os.name == "nt" else "timespec_get", i32, time, i32(1))
        seconds, nanos = (builder.sitofp(builder.extract_value(builder.load(time), i), double) for i in (0, 1))
        return builder.fadd(seconds, builder.fmul(nanos, double(1e-9)))

    return types.float64(), emit


@intrinsic
def _call_task(_: Context, function: Type, address: Type, index: Type) -> tuple[Signature, Callable]:
    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        return builder.call(builder.inttoptr(args[0], _TASK_TYPE.as_pointer()), args[1:])

    return types.int64(types.int64, types.int64, types.int64), emit


@kernel
def _pop_front(queue: ndarray) -> bool:
    while True:
        task_range = _load_atomic(queue, TASK_RANGE)
        if task_range // _STOP_UNIT <= task_range % _STOP_UNIT:
            return False
        if _compare_and_swap(queue, TASK_RANGE, task_range, task_range + 1):
            return True


@kernel
def _post_tasks(queue: ndarray, function: int, arguments: int, first_index: int, count: int) -> bool:
    """Offer tasks to the workers, unless there are none or the queue is in use."""
    if not queue[WORKER_COUNT] or _load_atomic(queue, IN_USE) or not _compare_and_swap(queue, IN_USE, 0, 1):
        return False
    queue[FUNCTION], queue[ARGUMENTS], queue[COMPLETED], queue[FAILED] = function, arguments, 0, 0
    _compare_and_swap(queue, TASK_RANGE, queue[TASK_RANGE], count * _STOP_UNIT + first_index)
    return True


@kernel
def _complete_tasks(queue: ndarray, first_index: int, count: int) -> int:
    """Run the posted tasks that no worker has taken, wait for the others, and return whether any failed."""
    failed, index = 0, first_index
    while _pop_front(queue):
        failed |= _call_task(queue[FUNCTION], queue[ARGUMENTS], index)
        index += 1
    while _load_atomic(queue, COMPLETED) < count - index:
        _pause()
    failed |= queue[FAILED]
    _add_atomic(queue, IN_USE, -1)
    return failed


@kernel
def _raise_if_failed(failed: int) -> None:
    if failed:
        raise MemoryError("A parallel task failed to allocate memory or indexed an array out of bounds")


@kernel
def _run_tasks(queue: ndarray, function: int, arguments: int, count: int) -> bool:
    failed, first_index = 0, np.int64(1)
    is_posted = count > 1 and _post_tasks(queue, function, arguments, first_index, count)
    for index in range(first_index if is_posted else count):
        failed |= _call_task(function, arguments, index)
    if is_posted:
        failed |= _complete_tasks(queue, first_index, count)
    _raise_if_failed(failed)
    return False


@kernel
def _start_task(queue: ndarray, function: int, arguments: int, count: int) -> bool:
    return _post_tasks(queue, function, arguments, np.int64(0), count) or _run_tasks(queue, function, arguments, count)


@kernel
def wait_for_task(queue: ndarray) -> None:
    """Complete a posted background task, on this thread if no worker has begun it.

    :param queue: the queue that it was posted to
    """
    _raise_if_failed(_complete_tasks(queue, np.int64(0), np.int64(1)))


@kernel
def run_worker(queue: ndarray, idle_timeout: float, time_slice: float) -> tuple[float, bool]:
    """Run tasks from the back of the queue until the time slice ends or the queue stays empty.

    :param queue: (QUEUE_SIZE,)
    :param idle_timeout: seconds without a task after which to return
    :param time_slice: seconds after which to return in any case
    :return: the elapsed seconds, and whether `idle_timeout` expired
    """
    start = last_active = now = _read_clock()
    while 0 <= now - last_active < idle_timeout and now - start < time_slice:
        task_range = _load_atomic(queue, TASK_RANGE)
        is_pending = task_range // _STOP_UNIT > task_range % _STOP_UNIT
        if is_pending and _compare_and_swap(queue, TASK_RANGE, task_range, task_range - _STOP_UNIT):
            if _call_task(queue[FUNCTION], queue[ARGUMENTS], task_range // _STOP_UNIT - 1):
                queue[FAILED] = 1
            _add_atomic(queue, COMPLETED, 1)
            last_active = now = _read_clock()
        else:
            _pause()
            now = _read_clock()
    return abs(now - start), now - last_active >= idle_timeout


def parallel_task(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function as a task that kernels can run in parallel.

    :param function: `function(index, *arguments)`; different indices must write to disjoint memory
    :return: an intrinsic `run(queue, count, arguments)` that calls `function` for each index in `range(count)`
    """
    return _create_launcher(kernel(function), _run_tasks)


def background_task(task: Any) -> Callable[..., bool]:
    """Make a kernel a task that a worker thread can run while its caller returns to Python.

    :param task: the compiled `function(index, *arguments)`, which is called with index 0
    :return: an intrinsic `start(queue, storage, arguments)`. It returns True if it has posted the task, which
        `wait_for_task` must then complete, and False if it has run it. Until then the caller must keep the arguments
        alive, and `storage`, an int64 array of length `ARGUMENT_WORDS`.
    """
    return _create_launcher(task, _start_task)


def _create_launcher(task: Any, runner: Any) -> Any:
    @intrinsic
    def launch(_: Context, queue: Type, count_or_storage: Type, arguments: Any) -> tuple[Signature, Callable]:
        arg_types = (types.int64, *map(types.unliteral, arguments))
        runner_types = (queue, types.int64, types.int64, types.int64)
        for dispatcher, inputs in ((task, arg_types), (runner, runner_types)):
            dispatcher.compile(inputs)
        has_storage = isinstance(count_or_storage, types.Array)

        def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> ir.Value:
            if has_storage:  # the caller's stack frame doesn't outlive the call
                assert context.get_abi_sizeof(values[2].type) <= 8 * ARGUMENT_WORDS
                data = context.make_array(count_or_storage)(context, builder, values[1]).data
                stored, count = builder.bitcast(data, values[2].type.as_pointer()), _I64(1)
                builder.store(values[2], stored)
            else:
                stored, count = cgutils.alloca_once_value(builder, values[2]), values[1]
            addresses = _emit_entry_point(context, builder.module, task, arg_types, stored.type), stored
            compiled = runner.overloads[runner_types]
            context.add_linking_libs([compiled.library])
            inputs = values[0], *(builder.ptrtoint(address, _I64) for address in addresses), count
            return context.call_internal(builder, compiled.fndesc, compiled.signature, inputs)

        return types.boolean(queue, count_or_storage if has_storage else types.int64, types.Tuple(arg_types[1:])), emit

    return launch


def _emit_entry_point(
    context: CPUContext, module: ir.Module, task: Any, arg_types: tuple, pointer: ir.Type
) -> ir.Function:
    """Emit a function of `_TASK_TYPE` that unpacks the arguments and calls the kernel `task`."""
    entry = ir.Function(module, _TASK_TYPE, module.get_unique_name("task"))
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    packed = builder.load(builder.inttoptr(entry.args[0], pointer))
    values = _emit_borrowed_values(context, builder, arg_types[1:], packed)
    status, _ = emit_kernel_call(context, builder, task, arg_types, [entry.args[1], *values])
    builder.ret(builder.zext(status.is_error, _I64))
    return entry


def _emit_borrowed_values(context: CPUContext, builder: ir.IRBuilder, arg_types: Any, packed: ir.Value) -> list:
    """Unpack a tuple and disable reference counting on its arrays, since threads would contend for the counters."""
    values = cgutils.unpack_tuple(builder, packed)
    for position, arg_type in enumerate(arg_types):
        if isinstance(arg_type, types.BaseTuple):
            members = _emit_borrowed_values(context, builder, arg_type, values[position])
            values[position] = context.make_tuple(builder, arg_type, members)
        elif isinstance(arg_type, types.Array):
            array = context.make_array(arg_type)(context, builder, values[position])
            array.meminfo = cgutils.get_null_value(array.meminfo.type)
            values[position] = array._getvalue()
    return values


@kernel
def get_task_count(queue: ndarray, work: int, max_per_thread: int) -> int:
    """Choose how many tasks to split a computation into. This depends on timing, so it must not affect the result.

    :param queue: (QUEUE_SIZE,)
    :param work: number of multiplications
    :param max_per_thread: maximum number of tasks per thread
    :return: the number of tasks, at least 1
    """
    n_threads = 1 + queue[WORKER_COUNT]
    return 1 if n_threads == 1 or queue[IN_USE] else max(min(work // WORK_PER_TASK, max_per_thread * n_threads), 1)


@kernel
def get_task_range(index: int, task_count: int, size: int) -> tuple[int, int]:
    """Return one task's part of `range(size)`.

    :param index: index of the task
    :param task_count: number of tasks
    :param size: number of items to divide among the tasks
    :return: start and stop index
    """
    return size * index // task_count, size * (index + 1) // task_count
