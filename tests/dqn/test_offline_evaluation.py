"""Offline evaluation against exactly solved tasks, and its behavior where a log cannot tell."""

import time
import tracemalloc
from functools import cache

import numpy as np
import pytest
from gymnasium import spaces

from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.dqn.offline.evaluation import evaluate_policy_offline
from sb3_accelq.dqn.offline.evaluation.embedding import Embedding
from sb3_accelq.dqn.offline.evaluation.intervals import Estimate, combine_estimates, estimate_mean, label_blocks

VECTOR, VALVE = spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.Box(-5, 5, (1,), np.float64)
# A chain of 4 states. Action 0 earns 0.2 and moves left, and action 1 moves right. The last state earns 1 more.
CHAIN_SPACES, SLIP = (spaces.Discrete(4), spaces.Discrete(2)), 0.1
DECAY, NOISE, ACTION_COST = 0.9, 0.1, 0.5  # x' = DECAY * x + u + noise, with the cost x**2 + ACTION_COST * u**2


@pytest.fixture(autouse=True)
def use_few_landmarks(monkeypatch):
    monkeypatch.setattr("sb3_accelq.dqn.offline.evaluation.fitted_q.LANDMARK_COUNT", 30)
    monkeypatch.setattr("sb3_accelq.dqn.offline.evaluation.features.REGRESSION_LANDMARK_COUNT", 20)


def evaluate(data, policy, observation_space, action_space, gamma=0.99, held_out=None, masks=None):
    held_out = np.ones(len(data.rewards), bool) if held_out is None else held_out
    return evaluate_policy_offline(data, held_out, policy, observation_space, action_space, gamma, 0, masks)


def create_episode(states, actions, rewards):
    flags = np.zeros(len(rewards), bool)
    return Transitions(states[:-1], actions, rewards, states[1:], flags, flags)


@cache
def log_chain(right_probability=0.5, row_count=4000, seed=0):
    rng, states = np.random.default_rng(seed), [0]
    actions = (rng.random(row_count) < right_probability).astype(int)
    for move in ((2 * actions - 1) * (rng.random(row_count) >= SLIP)).tolist():
        states.append(min(max(states[-1] + move, 0), 3))
    states = np.array(states)
    return create_episode(states, actions, 0.2 * (actions == 0) + (states[:-1] == 3) + rng.normal(0, 0.1, row_count))


def solve_chain(right_probability):
    """Return the exact reward per step."""
    left, right = np.eye(4)[[0, 0, 1, 2]], np.eye(4)[[1, 2, 3, 3]]
    matrix = SLIP * np.eye(4) + (1 - SLIP) * (right_probability * right + (1 - right_probability) * left)
    return np.linalg.matrix_power(matrix, 1000)[0, 3] + 0.2 * (1 - right_probability)


def select_constant(action):
    return lambda observations, masks: np.full(len(observations), action)


@cache
def log_plant(gain=0.1, exploration=0.2, row_count=2000):
    rng, states = np.random.default_rng(0), [0.0]
    dither = exploration * rng.standard_normal(row_count)
    for disturbance in (dither + NOISE * rng.standard_normal(row_count)).tolist():
        states.append((DECAY - gain) * states[-1] + disturbance)
    states = np.array(states)
    actions = dither - gain * states[:-1]
    return create_episode(states[:, None], actions[:, None], -(states[:-1] ** 2) - ACTION_COST * actions**2)


def solve_plant(gain, exploration=0.0):
    """Return the exact reward per step."""
    variance = (NOISE**2 + exploration**2) / (1 - (DECAY - gain) ** 2)
    return -variance * (1 + ACTION_COST * gain**2) - ACTION_COST * exploration**2


def select_linear(gain):
    return lambda observations, masks: (-gain * observations).clip(-5, 5)


def create_bandit(observations, actions, rewards):
    flags = np.ones(len(rewards), bool)
    return Transitions(observations, actions, np.asarray(rewards, float), observations, flags, ~flags)


@pytest.mark.parametrize(("action", "verdict"), [(1, "better"), (0, "worse")])
def test_chain_matches_exact_solution(action, verdict):
    """The better action has the lower immediate reward."""
    report = evaluate(log_chain(), select_constant(action), *CHAIN_SPACES)
    assert report.verdict == verdict and report.is_improvement == (verdict == "better")
    assert report.policy_value == pytest.approx(solve_chain(action), abs=0.03)
    assert report.controller_value == pytest.approx(solve_chain(0.5), abs=0.04)
    assert report.action_distance == pytest.approx(0.5, abs=0.03) and report.coverage == 1


@pytest.mark.slow
def test_chain_interval_has_nominal_coverage():
    held_out, expected = np.arange(10_000) // 200 % 5 == 0, solve_chain(1) - solve_chain(0.5)
    logs = (log_chain.__wrapped__(0.5, 10_000, seed) for seed in range(100))
    differences = [evaluate(log, select_constant(1), *CHAIN_SPACES, 1, held_out).difference for log in logs]
    assert sum(each.low <= expected <= each.high for each in differences) >= 88
    assert np.median([each.radius for each in differences]) < 0.2 * expected


@pytest.mark.parametrize(("logged_gain", "exploration", "gain"), [(0.1, 0.2, 0.6), (0.6, 0.1, 0.1)])
def test_linear_plant_matches_exact_solution(logged_gain, exploration, gain):
    data = log_plant(logged_gain, exploration)
    report = evaluate(data, select_linear(gain), VECTOR, VALVE, gamma=0.98)
    assert len(report.estimates) == 2
    for estimate in report.estimates.values():
        assert report.controller_value + estimate.value == pytest.approx(solve_plant(gain), abs=0.006)
    assert report.action_distance == pytest.approx(abs(data.actions + gain * data.observations).mean() / 10)


def test_units_and_offsets_do_not_matter():
    data = log_plant()
    expected = evaluate(data, select_linear(0.6), VECTOR, VALVE, gamma=0.9)
    converted = data._replace(
        observations=1e6 + 1e3 * data.observations,
        next_observations=1e6 + 1e3 * data.next_observations,
        rewards=1e3 + 1e-4 * data.rewards,
    )
    report = evaluate(converted, lambda observations, _: -0.6e-3 * (observations - 1e6), VECTOR, VALVE, gamma=0.9)
    assert report.is_improvement
    np.testing.assert_allclose(report.difference, 1e-4 * np.array(expected.difference), rtol=0.02)
    assert "999.99998" in str(report)


def test_outliers_keep_the_verdict():
    data = log_plant()
    states = np.vstack([data.observations, data.next_observations[-1:]])
    states[[300, 1500]] = 1e9
    report = evaluate(create_episode(states, data.actions, data.rewards), select_linear(0.6), VECTOR, VALVE, gamma=0.9)
    assert report.is_improvement and report.policy_value == pytest.approx(solve_plant(0.6), abs=0.03)


def test_terminations_give_return_per_episode():
    """Each step earns 1, and ends the episode with probability 0.5 or 0.2, so the returns are 2 and 5."""
    rng = np.random.default_rng(0)
    states, actions = np.zeros(6001, int), rng.integers(2, size=6000)
    data = create_episode(states, actions, np.ones(6000))._replace(terminated=rng.random(6000) < 0.5 - 0.3 * actions)
    report = evaluate(data, select_constant(1), spaces.Discrete(1), spaces.Discrete(2), gamma=1)
    assert report.unit == "return per episode" and report.is_improvement
    assert report.controller_value == pytest.approx(1 / 0.35, rel=0.05)
    assert report.policy_value == pytest.approx(5, rel=0.1)


def test_dict_observations_and_masks():
    """The reward is 1 for the action that equals the category, which is illegal if the number is positive."""
    rng, space = np.random.default_rng(0), spaces.Dict(category=spaces.Discrete(2, start=1), number=VECTOR)
    observations = {"category": rng.integers(1, 3, size=1500), "number": rng.standard_normal((1500, 1))}
    masks = (np.arange(3) != observations["category"][:, None]) | (observations["number"] < 0)
    actions = (rng.random((1500, 3)) * masks).argmax(1)
    data = create_bandit(observations, actions, actions == observations["category"])

    def select_actions(observations, masks):
        return (masks * (1 + (np.arange(3) == observations["category"][:, None]))).argmax(1)

    report = evaluate(data, select_actions, space, spaces.Discrete(3), masks=(masks, np.zeros_like(masks)))
    assert report.is_improvement and report.policy_value == pytest.approx(0.5, abs=0.05)


def test_rows_without_next_mask_are_skipped():
    masks = np.ones((4000, 2), bool), np.tile(np.arange(4000)[:, None] % 100 != 99, 2)
    report = evaluate(log_chain(), lambda _, masks: masks.sum(1) - 1, *CHAIN_SPACES, masks=masks)
    assert report.held_out_count == 3960 and report.policy_value == pytest.approx(solve_chain(1), abs=0.05)


@pytest.mark.parametrize(
    "space",
    [spaces.MultiBinary(2), spaces.MultiDiscrete([2, 2]), spaces.Box(0, 1, (2, 1), np.int64), spaces.Box(0, 1, (2,))],
    ids=str,
)
def test_action_spaces(space):
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(600, *space.shape)).astype(space.dtype)
    data = create_bandit(rng.integers(2, size=(600, 3)), actions, actions.reshape(600, 2).sum(1))
    report = evaluate(data, lambda obs, _: np.ones((len(obs), *space.shape)), spaces.MultiBinary(3), space)
    assert report.is_improvement and report.policy_value == pytest.approx(2, abs=0.02)


def test_overfitted_policy_is_not_approved():
    """The rewards are noise, and the policy selects each state's luckiest action in the training rows."""
    rng, held_out = np.random.default_rng(0), np.arange(2000) >= 1500
    data, totals = create_bandit(*rng.integers((30, 4), size=(2000, 2)).T, rng.standard_normal(2000)), np.zeros((30, 4))
    np.add.at(totals, (data.observations[:1500], data.actions[:1500]), data.rewards[:1500])
    arguments = data, lambda observations, _: totals.argmax(1)[observations], spaces.Discrete(30), spaces.Discrete(4)
    assert evaluate(*arguments).is_improvement
    assert evaluate(*arguments, held_out=held_out).verdict == "cannot tell"


@pytest.mark.parametrize(
    ("data", "policy", "task_spaces", "cause"),
    [
        (log_chain(0.0), select_constant(1), CHAIN_SPACES, "covers 0%"),
        (log_plant(exploration=0.0), select_linear(0.6), (VECTOR, VALVE), "The log covers"),
        (log_chain(1.0), select_constant(1), CHAIN_SPACES, "repeats the logged actions"),
        (log_plant(exploration=0.0), select_linear(0.1), (VECTOR, VALVE), "repeats the logged actions"),
        (log_chain()._replace(rewards=np.full(4000, 0.1)), select_constant(1), CHAIN_SPACES, "includes 0"),
        (log_chain(row_count=1), select_constant(1), CHAIN_SPACES, "Too few rows are held out"),
        (log_chain(row_count=99), select_constant(1), CHAIN_SPACES, "Too few rows are held out"),
        (log_chain(0.002), select_constant(1), CHAIN_SPACES, "Log"),
    ],
    ids=["unseen", "no dither", "copy", "continuous copy", "constant reward", "one row", "99 rows", "rare action"],
)
def test_log_cannot_tell(data, policy, task_spaces, cause):
    report = evaluate(data, policy, *task_spaces, gamma=0.9)
    assert report.is_improvement is False and str(report).startswith("The log cannot tell") and cause in str(report)
    assert "nan" not in str(report)


def test_one_unseen_step_prevents_approval():
    """An episode has 20 steps. The policy takes a better action at one, and an untried action at another."""
    states = np.tile(np.arange(20), 50)
    actions = (states == 3) * (np.arange(1000) % 40 < 20)
    data = Transitions(states, actions, 0.5 * actions - 1, states + 1, states == 19, np.zeros(1000, bool))
    task_spaces = spaces.Discrete(21), spaces.Discrete(2)
    assert evaluate(data, lambda observations, _: observations == 3, *task_spaces).is_improvement
    report = evaluate(data, lambda observations, _: np.isin(observations, [3, 17]), *task_spaces)
    assert report.coverage > 0.8 and report.verdict == "cannot tell"


def test_log_without_held_out_rows_cannot_tell(tmp_path):
    report = evaluate(log_chain(), select_constant(1), *CHAIN_SPACES, held_out=np.zeros(4000, bool))
    assert not report.is_improvement and "0 of 4,000 rows" in str(report) and np.isnan(report.policy_value)
    report.plot(tmp_path / "report.svg")
    assert "The log cannot tell" in (tmp_path / "report.svg").read_text()


def test_plot_writes_png(tmp_path):
    evaluate(log_chain(), select_constant(1), *CHAIN_SPACES).plot(tmp_path / "new" / "report.png")
    assert (tmp_path / "new" / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation_space": spaces.Box(0, 255, (3, 8, 8), np.uint8)}, "image observations"),
        ({"observation_space": spaces.Box(0, 1, (2000,))}, "at most 1,024 observation variables"),
        ({"held_out": np.ones(3, bool)}, "rewards and held_out must have as many rows"),
        ({"gamma": 1.5}, "gamma must be"),
        ({"policy": select_constant(2)}, "The policy's actions must be in Discrete"),
        ({"policy": lambda *_: [0]}, "actions and its observations must have as many rows"),
    ],
)
def test_invalid_arguments(changes, message):
    arguments = {"policy": select_constant(1), "observation_space": CHAIN_SPACES[0], "action_space": CHAIN_SPACES[1]}
    with pytest.raises(ValueError, match=message):
        evaluate(log_chain(), **arguments | changes)


def test_embedding_restores_units():
    rng = np.random.default_rng(0)
    space = spaces.Dict(count=spaces.Box(0, 99, (), np.int64), mode=spaces.Discrete(99), value=spaces.Box(0, 1, (2, 2)))
    column = {
        "count": rng.integers(99, size=300),
        "mode": np.arange(300) % 99,
        "value": rng.standard_cauchy((300, 2, 2)),
    }
    embedding = Embedding(space, column, rng)
    for key, restored in embedding.restore_units(embedding.standardize(column), column).items():
        np.testing.assert_allclose(restored, column[key], rtol=1e-9)
    assert embedding(column).shape == (300, 5 + 64)


def test_intervals():
    assert label_blocks(np.isin(np.arange(9), [0, 2]), 3).tolist() == [0, 0, 1, 1, 1, 2, 2, 3, 3]
    # The block means are 1, 2 and 3, and Student's t with 2 degrees of freedom has the quantile 4.303.
    estimate = estimate_mean(np.array([[0.0, 2, 2, 2, 1, 5]]), np.repeat(range(3), 2))
    assert estimate == pytest.approx((2, 4.303 / 3**0.5), rel=1e-3)
    assert combine_estimates([Estimate(0, 2), Estimate(1, 0.5)]) == (1, 0.5)
    assert combine_estimates([Estimate(-2, 1), Estimate(2, 1)]) == (0, 3)


@pytest.mark.slow
def test_million_rows_take_bounded_time_and_memory(monkeypatch):
    monkeypatch.undo()
    data, held_out = log_plant.__wrapped__(row_count=1_000_000), np.arange(1_000_000) // 20_000 % 5 == 0
    tracemalloc.start()
    start_time, report = time.process_time(), evaluate(data, select_linear(0.6), VECTOR, VALVE, held_out=held_out)
    seconds, peak_bytes = time.process_time() - start_time, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seconds < 30 and peak_bytes < 500e6
    assert report.difference.value == pytest.approx(solve_plant(0.6) - solve_plant(0.1, 0.2), rel=0.05)
