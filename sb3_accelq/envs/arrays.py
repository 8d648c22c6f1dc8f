"""Conversion and validation of the arrays that define an MDP or a linear plant."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_accelq.datasets.columns import count_rows, read_flags
from sb3_accelq.envs.probabilities import ShortRows, normalize_rows

SparseMatrix: TypeAlias = sparse.sparray | sparse.spmatrix
MatrixLike: TypeAlias = ArrayLike | SparseMatrix | Sequence[SparseMatrix]


def parse_real_array(name: str, value: Any) -> np.ndarray:
    """Convert a value to a float64 array, or raise `ValueError`.

    :param name: the parameter's name, for the error message
    :param value: a number, a dense array-like or a sparse matrix
    :return: a C-contiguous copy with the same shape
    """
    try:
        array = value.toarray() if sparse.issparse(value) else np.asarray(value)
        if array.dtype.kind == "c":
            raise TypeError(f"got dtype {array.dtype}")
        return np.array(array, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None


def parse_finite_array(name: str, value: object, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Convert a value to a float64 array without NaN or infinity, or raise `ValueError`.

    :param name: the parameter's name, for the error message
    :param value: a number, a dense array-like or a sparse matrix
    :param shape: the expected shape, up to axes of length 1; None accepts any shape
    :return: a C-contiguous copy, reshaped to `shape`
    """
    array = parse_real_array(name, value)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but contains {array[~np.isfinite(array)][0]}")
    if shape is not None and array.squeeze().shape != tuple(length for length in shape if length != 1):
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array if shape is None else array.reshape(shape)


def parse_mdp_arrays(
    transitions: MatrixLike,
    rewards: MatrixLike,
    actions_first: bool = False,
    legal: ArrayLike | None = None,
    short_rows: ShortRows = None,
) -> tuple[sparse.csr_array, np.ndarray]:
    """Validate the arrays of an MDP with S states and A actions, and convert them to one layout.

    :param transitions: (S, A, S) probabilities, or a sparse (S * A, S) matrix
    :param rewards: (S, A) expected rewards, with -inf for illegal actions
    :param actions_first: read both arrays in pymdptoolbox's layout instead; see `tabular.MDP`
    :param legal: (S, A) boolean mask of the legal actions
    :param short_rows: the treatment of rows that sum to less than 1; see `normalize_rows`
    :return: (S * A, S) transitions with row `s * A + a`, and (S, A) rewards with -inf for illegal actions
    """
    if actions_first:
        matrix = _interleave_matrices("transitions", transitions)
        rewards, is_per_transition = _parse_toolbox_rewards(rewards, matrix)
    else:
        rewards, is_per_transition = parse_real_array("rewards", rewards), False
        matrix = _parse_transitions(transitions, rewards.shape)
    if legal is not None:
        mask = read_flags("legal", legal, rewards.shape[1:])
        count_rows({"legal": mask, "rewards": rewards})
        rewards[~mask] = -np.inf
    if not (rewards < np.inf).all():
        raise ValueError(f"rewards must be finite, or -inf for an illegal action, but contains {rewards.max()}")
    illegal = rewards == -np.inf
    if (all_illegal := illegal.all(axis=1)).any():
        raise ValueError(
            f"state {all_illegal.argmax()} has no legal action; a terminal state needs one with a zero row"
        )
    matrix.data[np.repeat(illegal.ravel(), np.diff(matrix.indptr))] = 0
    matrix.eliminate_zeros()
    if (parse_finite_array("transitions", matrix.data) < 0).any():
        raise ValueError(f"transitions must be non-negative, but contains {matrix.data.min()}")
    normalize_rows(matrix, rewards.shape[1], short_rows)
    if is_per_transition:
        rewards[~illegal] *= matrix.sum(axis=1)[~illegal.ravel()]
    return matrix, rewards


def _convert_to_csr(matrix: np.ndarray | SparseMatrix) -> sparse.csr_array:
    result = sparse.csr_array(matrix, dtype=np.float64, copy=True)
    result.check_format()  # the kernels index with it, without bounds checks
    result.sum_duplicates()
    return result


def _is_sparse_sequence(value: MatrixLike) -> bool:
    return not sparse.issparse(value) and np.iterable(value) and any(map(sparse.issparse, value))


def _parse_transitions(transitions: Any, shape: tuple[int, ...]) -> sparse.csr_array:
    hint = "For one (S, S) matrix per action, as in pymdptoolbox, pass actions_first=True"
    if _is_sparse_sequence(transitions):
        raise ValueError(f"transitions must be one array or sparse matrix, got a sequence of sparse matrices. {hint}")
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"rewards must have shape (n_states, n_actions), got {shape}")
    array = transitions if sparse.issparse(transitions) else parse_real_array("transitions", transitions)
    shapes = (*shape, shape[0]), (shape[0] * shape[1], shape[0])
    if array.shape not in shapes:
        raise ValueError(
            f"with rewards of shape {shape}, transitions must have shape {shapes[0]} or {shapes[1]}, "
            f"got {array.shape}. {hint}"
        )
    return _convert_to_csr(array.reshape(shapes[1]))


def _interleave_matrices(name: str, matrices: Any) -> sparse.csr_array:
    """Merge one (S, S) matrix per action into one matrix with row `s * A + a`."""
    sequence = matrices if np.iterable(matrices) and not sparse.issparse(matrices) else [matrices]
    parts = [part if sparse.issparse(part) else parse_real_array(name, part) for part in sequence]
    shapes = {part.shape for part in parts}
    if len(shapes) != 1 or parts[0].ndim != 2 or not 0 < parts[0].shape[0] == parts[0].shape[1]:
        raise ValueError(f"with actions_first=True, {name} must be one (S, S) matrix per action, got shapes {shapes}")
    stacked = sparse.vstack([_convert_to_csr(part) for part in parts], format="csr")
    return stacked[np.arange(stacked.shape[0]).reshape(len(parts), -1).T.ravel()]


def _parse_toolbox_rewards(rewards: Any, transitions: sparse.csr_array) -> tuple[np.ndarray, bool]:
    """Return (S, A) mean rewards, and whether `rewards` was given per transition."""
    n_pairs, n_states = transitions.shape
    shape = n_states, n_pairs // n_states
    if _is_sparse_sequence(rewards) or (rewards := parse_real_array("rewards", rewards)).ndim == 3:
        matrix = _interleave_matrices("rewards", rewards)
        if matrix.shape == transitions.shape:
            sums = transitions.sum(axis=1)
            return (transitions.multiply(matrix).sum(axis=1) / np.where(sums > 0, sums, 1)).reshape(shape), True
    elif rewards.shape in (shape, shape[:1]):
        return rewards.reshape(n_states, -1) + np.zeros(shape), False
    expected = f"{shape[:1]}, {shape} or {(shape[1], n_states, n_states)}"
    actual = (len(rewards), *np.shape(rewards[0])) if _is_sparse_sequence(rewards) else rewards.shape
    raise ValueError(f"with actions_first=True, rewards must have shape {expected}, got {actual}")


def parse_lqr_arrays(
    A: ArrayLike | None, B: ArrayLike | None, Q: ArrayLike | None, R: ArrayLike | None, N: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Validate the matrices of a plant with n states and m actions, and stack them to act on `(x, u)`.

    :param A: (n, n) state matrix
    :param B: (n, m) input matrix
    :param Q: (n, n) state cost
    :param R: (m, m) action cost
    :param N: (n, m) cross cost; None is zero
    :return: `[A B]` of shape (n, n + m), and the symmetrized `[[Q N] [N' R]]` of shape (n + m, n + m)
    """
    A, B = np.atleast_2d(parse_finite_array("A", A)), parse_finite_array("B", B)
    n = len(A)
    m = B.shape[1] if B.ndim == 2 else max(B.size // max(n, 1), 1)
    if A.size == 0 or m == 0:
        raise ValueError(f"A and B must not be empty, got shapes {A.shape} and {B.shape}")
    dynamics = np.hstack([parse_finite_array("A", A, (n, n)), parse_finite_array("B", B, (n, m))])
    N = np.zeros((n, m)) if N is None else parse_finite_array("N", N, (n, m))
    cost = np.block([[parse_finite_array("Q", Q, (n, n)), N], [N.T, parse_finite_array("R", R, (m, m))]])
    return dynamics, (cost + cost.T) / 2
