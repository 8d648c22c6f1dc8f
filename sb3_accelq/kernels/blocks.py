"""Operations on blocks. A block is a flat float32 array of shape (unit_count, LANES), with one sample per SIMD lane."""

import numpy as np
from numpy import ndarray

from sb3_accelq.kernels.decorators import ONE, kernel
from sb3_accelq.kernels.matmul import LANES, transpose_tile
from sb3_accelq.kernels.vectors import get_nonzero_bits, load_unit


@kernel
def allocate_aligned(size: int) -> ndarray:
    """Allocate an uninitialized float32 array that starts on a 64-byte cache line.

    :param size: number of elements
    :return: (size,)
    """
    padded = np.empty(size + 16, np.float32)
    start = (-np.int64(padded.ctypes.data) % 64) // 4
    return padded[start : start + size]


@kernel
def fill_array(values: ndarray, value: np.float32) -> None:
    """Set every element to one value.

    :param values: (size,), modified in place
    :param value: the value to write
    """
    for i in range(len(values)):
        values[i] = value


@kernel
def find_active_units(block: ndarray, out: ndarray) -> ndarray:
    """Find the units that are nonzero for at least one sample.

    :param block: (unit_count * LANES,)
    :param out: int64 buffer of at least unit_count elements
    :return: (active_count,) ascending unit indices, a view of `out`
    """
    count = 0
    for unit in range(len(block) // LANES):
        out[count] = unit
        count += get_nonzero_bits(load_unit(block, unit)) != 0
    return out[:count]


@kernel
def transpose(source: ndarray, stride: int, out: ndarray, out_stride: int, rows: int, columns: int) -> None:
    """Compute `out[column, row] = source[row, column]` on flat arrays.

    :param source: flat (rows, columns) matrix
    :param stride: row stride of `source`, in elements
    :param out: flat (columns, rows) matrix
    :param out_stride: row stride of `out`, in elements
    :param rows: number of rows of `source`
    :param columns: number of columns of `source`
    """
    if rows < 8 or columns < 8:
        for row in range(rows):
            for column in range(columns):
                out[np.uint64(column * out_stride + row)] = source[np.uint64(row * stride + column)]
        return
    for column_tile in range(0, columns, 8):
        for row_tile in range(0, rows, 8):
            row, column = min(row_tile, rows - 8), min(column_tile, columns - 8)  # the last tile overlaps the previous
            transpose_tile(source, row * stride + column, stride, out, column * out_stride + row, out_stride, ONE)
