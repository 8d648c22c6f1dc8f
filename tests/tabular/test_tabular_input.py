import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from scipy import sparse

from sb3_accelq import tabular
from sb3_accelq.tabular.solver import METHODS

pytestmark = pytest.mark.filterwarnings("error")


def create_identical_rows(row):
    return np.tile(row, (len(row), 1, 1)), np.ones((len(row), 1))


@pytest.mark.parametrize(
    "row", [[0.333] * 3, [0.33] * 3, [0.666, 0.333], [0.166] * 6, [0.14] * 7, np.float32([0.3333] * 3)], ids=str
)
def test_rounded_rows_are_normalized(row):
    with pytest.warns(UserWarning, match="assuming rounding error"):
        assert tabular.solve(tabular.MDP(*create_identical_rows(row))).values == pytest.approx(100, abs=1e-5)
    assert tabular.solve(tabular.MDP(*create_identical_rows(row), short_rows="rescale")).values == pytest.approx(
        100, abs=1e-5
    )
    terminating_value = 1 / (1 - 0.99 * np.sum(row, dtype=float))
    assert tabular.solve(tabular.MDP(*create_identical_rows(row), short_rows="end")).values == pytest.approx(
        terminating_value, abs=1e-5
    )


@pytest.mark.parametrize("row", [[0.167] * 6, [0.67, 0.34], [float(np.float32(1 / 7))] * 7])
def test_rows_rounded_up_do_not_warn(row):
    assert tabular.solve(tabular.MDP(*create_identical_rows(row))).values == pytest.approx(100, abs=1e-5)


@pytest.mark.parametrize("row", [[0.99], [0.2, 0.3, 0.4], [0.5, 0.45], [0.495, 0.495], [0.0]])
def test_termination_probability_is_preserved(row):
    assert tabular.solve(tabular.MDP(*create_identical_rows(row))).values == pytest.approx(
        1 / (1 - 0.99 * sum(row)), abs=1e-5
    )


@pytest.mark.parametrize("decimals", [2, 3, 4, 5])
def test_rounded_and_terminating_rows_in_one_mdp(decimals):
    for seed in range(10):
        transitions = np.random.default_rng(seed).dirichlet(np.full(8, 0.3), (8, 3)).round(decimals)
        transitions[0, 0] = np.eye(8)[0] * 0.9
        with pytest.warns(UserWarning, match="assuming rounding error"):
            sums = tabular.MDP(transitions, np.ones((8, 3))).transitions.sum(axis=1)
        assert sums == pytest.approx([0.9] + [1] * 23, abs=1e-12)


def test_truncated_distribution_warns():
    with pytest.warns(UserWarning, match="sums to 0.99.*short_rows='rescale'"):
        tabular.MDP(*create_identical_rows(np.exp(-1) / np.array([1, 1, 2, 6, 24])))


def test_from_env_normalizes_and_validates_table():
    env = gym.make("FrozenLake-v1")
    exact, table = tabular.solve(env).q, env.unwrapped.P
    for by_action, action in itertools.product(table.values(), range(4)):
        by_action[action] = [(round(chance, 2), *rest) for chance, *rest in by_action[action]]
    assert tabular.solve(env).q == pytest.approx(exact, abs=2e-6)
    for entries, message in [
        ([], r"P\[3\]\[1\] must sum to 1"),
        ([(1, 16, 0, 0)], "outside"),
        ([(1, 0.5, 0, 0)], "outside"),
    ]:
        table[3][1] = entries
        for solver in (tabular.solve, tabular.learn):
            with pytest.raises(ValueError, match=message):
                solver(env)


def test_from_env_detects_step_overrides():
    class ShapedEnv(FrozenLakeEnv):
        def step(self, action):
            state, reward, *rest = super().step(action)
            return state, reward - 1, *rest

    with pytest.warns(UserWarning, match="ShapedEnv.step"):
        tabular.solve(ShapedEnv())
    with pytest.raises(ValueError, match="NormalizeReward"):
        tabular.solve(gym.wrappers.NormalizeReward(FrozenLakeEnv()))
    assert tabular.solve(gym.wrappers.RecordEpisodeStatistics(FrozenLakeEnv())).converged


def test_actions_first_forest_example():
    transitions = [[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3]
    rewards = [[0, 0], [0, 1], [4, 2]]
    expected = np.linalg.solve(np.eye(3) - 0.9 * np.array(transitions[0]), [0, 0, 4])
    for array in (transitions, list(map(sparse.csr_matrix, transitions))):
        assert tabular.solve(tabular.MDP(array, rewards, actions_first=True), 0.9).values == pytest.approx(expected)
        with pytest.raises(ValueError, match="actions_first=True"):
            tabular.MDP(array, rewards)


@pytest.mark.parametrize("n_actions", [2, 4])
def test_actions_first_reward_shapes(n_actions):
    rng = np.random.default_rng(0)
    transitions, per_transition = 0.8 * rng.dirichlet(np.ones(4), (n_actions, 4)), rng.normal(size=(n_actions, 4, 4))
    expected = (transitions * per_transition).sum(axis=2).T
    for array, rewards in [
        (per_transition, expected),
        (expected, expected),
        (per_transition[0, 0], np.tile(per_transition[0, :1].T, n_actions)),
    ]:
        mdp = tabular.MDP(transitions, array, actions_first=True)
        np.testing.assert_allclose(mdp.rewards, rewards)
        np.testing.assert_allclose(mdp.transitions.toarray().reshape(4, -1, 4), transitions.transpose(1, 0, 2))


@pytest.mark.parametrize("method", METHODS)
def test_solve_excludes_illegal_actions(method):
    states = np.arange(4)
    for seed in range(5):
        rng = np.random.default_rng(seed)
        transitions, rewards = rng.dirichlet(np.ones(4), (4, 3)), -rng.random((4, 3))
        legal = rng.permuted([[True, False, seed % 2 == 0]] * 4, axis=1)
        policies = itertools.product(*map(np.flatnonzero, legal))
        values = [np.linalg.solve(np.eye(4) - 0.9 * transitions[states, p], rewards[states, p]) for p in policies]
        transitions[~legal] = np.nan
        masked = tabular.solve(tabular.MDP(transitions, np.where(legal, rewards, 0), legal=legal), 0.9, method)
        penalized = tabular.MDP(transitions, np.where(legal, rewards, -np.inf))
        for solution in (masked, tabular.solve(penalized, 0.9, method, initial_q=masked.q)):
            assert solution.converged and solution.values == pytest.approx(np.max(values, axis=0), abs=1e-6)
            assert (np.isfinite(solution.q) == legal).all() and legal[states, solution.policy].all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"legal": [[1], [0]]}, "state 1 has no legal action"),
        ({"legal": [[1]]}, "legal and rewards"),
        ({"legal": [[1], [2]]}, "legal must be True"),
        ({"short_rows": "drop"}, "short_rows"),
        ({"actions_first": True}, r"one \(S, S\) matrix per action"),
    ],
)
def test_mdp_rejects_invalid_options(settings, message):
    with pytest.raises(ValueError, match=message):
        tabular.MDP(*create_identical_rows([0.5, 0.5]), **settings)


def test_operators_validate_shapes():
    mdp = tabular.MDP(*create_identical_rows([0.5, 0.5]))
    assert mdp.apply_bellman_operator([[0], [2]], 0.5).tolist() == [[1.5], [1.5]]
    for operator in (mdp.apply_bellman_operator, mdp.sweep_states):
        with pytest.raises(ValueError, match="must have shape"):
            operator(np.zeros((2, 0)), 0.5)
    with pytest.raises(AttributeError, match="rewards"):
        mdp.rewards = np.ones((5, 5))
