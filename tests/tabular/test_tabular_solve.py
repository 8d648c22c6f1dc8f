import math
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from scipy import optimize, sparse

from sb3_accelq import DivergenceError, tabular
from sb3_accelq.tabular.problems import create_cycle_mdp, create_random_mdp
from sb3_accelq.tabular.solver import METHODS

LAKES = "FrozenLake-v1", "FrozenLake8x8-v1"


def solve_linear_program(mdp, gamma):
    """Compute Q* by linear programming, independently of the solver."""
    transitions = mdp.transitions.toarray()
    state_indicator = np.repeat(np.eye(mdp.n_states), mdp.n_actions, axis=0)
    constraints = gamma * transitions - state_indicator, -mdp.rewards.ravel()
    values = optimize.linprog(np.ones(mdp.n_states), *constraints, bounds=(None, None)).x
    # The LP solver's tolerance is loose, so the active constraints are then solved exactly.
    slack = (constraints[1] - constraints[0] @ values).reshape(mdp.rewards.shape)
    active = np.arange(mdp.n_states) * mdp.n_actions + slack.argmin(axis=1)
    values = np.linalg.solve(constraints[0][active], constraints[1][active])
    return mdp.rewards + gamma * (transitions @ values).reshape(mdp.rewards.shape)


def count_iterations(mdp, gamma, settings):
    q_star, errors = solve_linear_program(mdp, gamma), []
    tabular.solve(mdp, gamma, *settings, tol=5e-7, callback=lambda q: errors.append(np.abs(q - q_star).max()))
    return [int(np.argmax(np.array(errors) <= error)) for error in (1e-3, 1e-6)]


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        (("plain", 0.1), [764, 1638, 2048, 4075, 924, 1873, 2623, 4855]),
        (("heavy_ball", 0.1, 0, 0.1), [687, 1472, 1842, 3665, 831, 1684, 2359, 4368]),
        (("nesterov", 0.1, 0.1, 0.1), [610, 1307, 1637, 3256, 738, 1495, 2096, 3881]),
        (("plain", 1), [74, 158, 202, 401, 90, 181, 259, 479]),
        (("nesterov", 0.9, 0.2, 0.2), [45, 96, 130, 259, 57, 111, 168, 310]),
        (("anderson",), [15, 30, 21, 30, 35, 59, 69, 108]),
    ],
)
def test_frozen_lake_iteration_counts_match_reference(settings, counts):
    lakes = [tabular.MDP.from_env(lake) for lake in LAKES]
    measured = [count for mdp in lakes for gamma in (0.95, 0.99) for count in count_iterations(mdp, gamma, settings)]
    assert measured == pytest.approx(counts, abs=2)


@pytest.mark.parametrize(("lake", "start_value"), [(LAKES[0], 0.5420), (LAKES[1], 0.4146)])
def test_default_method_uses_fewer_operator_calls(lake, start_value):
    solution = tabular.solve(lake)
    assert solution.converged and solution.values[0] == pytest.approx(start_value, abs=1e-4)
    assert 4 * solution.operator_calls <= count_iterations(tabular.MDP.from_env(lake), 0.99, ("plain", 1))[1]


def test_nesterov_iterates_match_closed_form():
    iterates = []
    mdp = tabular.MDP([[[1.0]]], [[1.0]])
    tabular.solve(mdp, 0.5, "nesterov", 0.5, 0.2, 0.1, safeguard=False, max_iterations=3, callback=iterates.append)
    # P1 = 0.5, Q1 = 0.5 + 0.2 * 0.5; P2 = 0.95, Q2 = 0.95 + 0.2 * 0.45 + 0.1 * 0.6
    assert np.ravel(iterates) == pytest.approx([0, 0.6, 1.1])


@pytest.mark.parametrize("method", METHODS)
def test_error_bound_covers_true_error(method):
    rng = np.random.default_rng(0)
    for _ in range(10):
        n_states, n_actions = rng.integers(1, 12), rng.integers(1, 4)
        transitions = rng.dirichlet(np.full(n_states + 1, 0.1), (n_states, n_actions))[..., 1:]
        mdp = tabular.MDP(transitions, rng.normal(0, 10, (n_states, n_actions)), short_rows="end")
        gamma, tol = rng.choice([0, 0.5, 0.9, 0.99]), 10 ** rng.uniform(-5, 1)
        solution = tabular.solve(mdp, gamma, method, tol=tol)
        assert solution.converged and solution.error_bound <= tol
        assert np.abs(solution.q - solve_linear_program(mdp, gamma)).max() <= solution.error_bound + 1e-9


def test_safeguard_converges_on_deterministic_mdps():
    for mdp in [create_cycle_mdp(), *(create_random_mdp(12, 2, branching=1, seed=seed) for seed in range(200))]:
        q_star = solve_linear_program(mdp, 0.99)
        for method in set(METHODS) - {"plain"}:  # plain has no safeguard to test
            solution = tabular.solve(mdp, 0.99, method, tol=0.1)
            assert solution.converged and np.abs(solution.q - q_star).max() <= 0.1 + 1e-9


def test_anderson_backtracks_into_envelope():
    mdps = [create_random_mdp(20, 2, branching=1, seed=seed) for seed in range(10)]
    assert np.median([tabular.solve(mdp, method="anderson").iterations for mdp in mdps]) < 200  # plain needs 1,800


@pytest.mark.parametrize("method", ["heavy_ball", "nesterov"])
def test_momentum_without_safeguard_diverges_on_cycle(method):
    solution = tabular.solve(create_cycle_mdp(), 0.99, method, safeguard=False, max_iterations=1000)
    assert not solution.converged and np.abs(solution.q).max() > 1e4


def test_overflow_raises_divergence_error():
    with pytest.raises(DivergenceError):
        tabular.solve(create_cycle_mdp(), 0.99, "nesterov", beta1=0.9, beta2=0.9, safeguard=False)


def test_early_stop_is_not_converged():
    assert not tabular.solve(LAKES[1], max_iterations=3).converged
    assert not tabular.solve(LAKES[0], tol=1e-30).converged


def test_from_env_preserves_termination():
    expected = -(1 - 0.9**13) / 0.1
    assert tabular.solve("CliffWalking-v1", 0.9).values[36] == pytest.approx(expected, abs=1e-6)


def test_dense_and_sparse_inputs_match():
    mdp = create_random_mdp(9)
    dense, matrix = mdp.transitions.toarray().reshape(9, 4, 9), sparse.coo_matrix(mdp.transitions)
    before = dense.copy()
    solutions = [tabular.solve(tabular.MDP(transitions_input, mdp.rewards)).q for transitions_input in (dense, matrix)]
    np.testing.assert_allclose(*solutions, atol=2e-6)
    np.testing.assert_array_equal(dense, before)


def test_memory_is_linear_in_nonzeros():
    tabular.solve(create_random_mdp(10))
    mdp = create_random_mdp(20_000)
    tracemalloc.start()
    tabular.solve(tabular.MDP(mdp.transitions, mdp.rewards), 0.9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * mdp.transitions.nnz


@pytest.mark.parametrize(
    ("transitions", "rewards", "message"),
    [
        ([[[0.7, 0.7]], [[0, 1]]], [[0], [0]], "state 0, action 0 sums to 1.4"),
        ([[[-0.5, 1]], [[0, 1]]], [[0], [0]], "non-negative"),
        (np.ones((2, 1, 3)) / 3, [[0], [0]], "must have shape"),
        ([[[1]]], [0], "rewards must have shape"),
        ([[[1]]], [[np.inf]], "rewards must be finite"),
        (sparse.csr_array([[np.nan]]), [[0]], "transitions must be finite"),
    ],
)
def test_mdp_rejects_invalid_arrays(transitions, rewards, message):
    with pytest.raises(ValueError, match=message):
        tabular.MDP(transitions, rewards)


@pytest.mark.parametrize("kwargs", [{"gamma": 1}, {"method": "adam"}, {"tau": 0}, {"tol": 0}, {"initial_q": [1, 2]}])
def test_solve_rejects_invalid_arguments(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        tabular.solve(create_cycle_mdp(), **kwargs)


def test_from_env_rejects_unsupported_envs():
    with pytest.raises(ValueError, match="no complete transition table"):
        tabular.MDP.from_env("CartPole-v1")
    with pytest.raises(ValueError, match="TransformReward"):
        tabular.MDP.from_env(gym.wrappers.TransformReward(gym.make(LAKES[0]), abs))


def test_condition_matches_paper_inequality():
    for gamma, tau, beta1, beta2 in np.random.default_rng(0).random((500, 4)) * [1, 1, 0.3, 0.3]:
        expected = 1 - tau + tau * gamma < (1 - 2 * beta2) / (1 + 2 * beta1)
        assert tabular.satisfies_condition(gamma, tau, beta1, beta2) == expected


def test_approximation_bound_matches_closed_form():
    assert tabular.approximation_bound(0.1, gamma=0.9, tau=0.5) == pytest.approx(0.1 / (1 - 0.9))
    rate = max(np.linalg.eigvals([[1.1 * 0.5 + 0.1, 0.1 * 0.5 + 0.1], [1, 0]]))
    assert tabular.approximation_bound(2, 0.5, 1, 0.1, 0.1) == pytest.approx(1.2 * 2 / (1 - rate))
    assert tabular.approximation_bound(0.1, 0.99, 0.9, 0.2, 0.2) == math.inf
