"""Normalization of transition rows, which distinguishes rounding error from a termination probability."""

import warnings
from typing import Literal

import numpy as np
from scipy import sparse

ShortRows = Literal["end", "rescale"] | None

MAX_ROUNDING_ERROR = 0.045  # a deficit of 0.05 in a row of two-decimal numbers is intentional
_FLOAT_TOLERANCE = 1e-6  # float32 thirds sum to 1.00000003
_MIN_UNAMBIGUOUS_DEFICIT = 0.0099


def normalize_rows(matrix: sparse.csr_array, n_actions: int, short_rows: ShortRows) -> None:
    """Rescale in place the rows that should sum to 1, and raise `ValueError` if another row sums to more.

    :param matrix: (S * A, S) transition probabilities, with row `s * A + a`
    :param n_actions: A
    :param short_rows: "end" treats a row's deficit as its termination probability, and "rescale" rescales every
        non-zero row. None rescales the rows whose deficit is within rounding error, and warns in ambiguous cases
    """
    if short_rows not in ("end", "rescale", None):
        raise ValueError(f"short_rows must be 'end', 'rescale' or None, got {short_rows!r}")
    sums = matrix @ np.ones(matrix.shape[1])
    deficits = 1 - sums

    def describe_worst_row(mask: np.ndarray) -> str:
        row = int(np.argmax(np.abs(deficits) * mask))
        return "the row of state {}, action {} sums to {:.7g}".format(*divmod(row, n_actions), sums[row])

    tolerance = 0.0 if short_rows == "rescale" else max(_estimate_rounding_error(matrix, deficits), _FLOAT_TOLERANCE)
    if short_rows == "rescale":
        rescaled = sums > 0
    elif (exceeds_one := -deficits > tolerance).any():
        raise ValueError(f"each row of transitions must sum to at most 1, but {describe_worst_row(exceeds_one)}")
    elif short_rows == "end":
        rescaled = deficits < 0
    else:
        rescaled, short = deficits <= tolerance, (deficits > _FLOAT_TOLERANCE) & (sums > 0)
        hint = "Pass short_rows='rescale' to normalize the rows, or short_rows='end' to terminate with the deficit"
        if (rounded := short & rescaled).any():
            warnings.warn(f"{describe_worst_row(rounded)}; assuming rounding error. {hint}", stacklevel=4)
        elif short.any() and deficits[short].max() < _MIN_UNAMBIGUOUS_DEFICIT:
            warnings.warn(f"{describe_worst_row(short)}; assuming a termination probability. {hint}", stacklevel=4)
    matrix.data /= np.repeat(np.where(rescaled, sums, 1), np.diff(matrix.indptr))


def _estimate_rounding_error(matrix: sparse.csr_array, deficits: np.ndarray) -> float:
    """Bound a row sum's rounding error, from the rows it explains: k numbers with d decimals err by under k 10^-d."""
    candidates = np.flatnonzero((np.abs(deficits) > _FLOAT_TOLERANCE) & (np.abs(deficits) <= MAX_ROUNDING_ERROR))
    rows, max_error = matrix[candidates], 0.0
    for decimals in range(2, 7):
        is_rounded = rows.data.round(decimals).astype(np.float32) == rows.data.astype(np.float32)
        bounds = (np.diff(rows.indptr) - 0.5) * 10.0**-decimals
        explained = np.logical_and.reduceat(is_rounded, rows.indptr[:-1]) & (np.abs(deficits[candidates]) < bounds)
        max_error = max(max_error, bounds[explained].max(initial=0))
    return min(max_error, MAX_ROUNDING_ERROR)
