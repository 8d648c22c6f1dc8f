"""Input validation and attribute assignment of the linear learners."""

import math

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from sb3_accelq import DivergenceError, linear, lqr, tabular
from sb3_accelq.envs.counterexamples import StarEnv
from sb3_accelq.envs.finite import FiniteMDPEnv

pytestmark = pytest.mark.filterwarnings("error")
LEARNER_CLASSES = [linear.QLearning, linear.GreedyGQ, linear.CoupledQ]


class ConstantEnv(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(3, start=1), gym.spaces.Discrete(2, start=5)

    def __init__(self, observation=1, reward=1.0, terminated=False):
        self.result, self.actions = (observation, reward, terminated, False, {}), []

    def reset(self, *, seed=None, options=None):
        return 1, {}

    def step(self, action):
        self.actions.append(action)
        return self.result


def create_self_loop_env(reward=1.0):
    return FiniteMDPEnv([[[1]]], [[reward]])


@pytest.mark.parametrize("features", [None, np.eye(3), lambda state: np.eye(3)[state - 1]])
def test_fit_accepts_all_column_types(features):
    columns = [[1, 2, 3], [5, 6, 5], [1, 2, 4], [2, 3, 1], [False, False, True]]
    for convert in (list, pd.Series, pd.DataFrame, lambda c: np.float32(c)[:, None], lambda c: list(map(str, c))):
        model = linear.QLearning(ConstantEnv(), features, 1, gamma=0.5, decay_steps=math.inf, seed=0)
        model.fit(*map(convert, columns), 100, truncated=convert([True, False, False]))
        assert model.q_values(convert([1, 2, 3])).tolist() == [[3, 0], [0, 4], [4, 0]]


@pytest.mark.parametrize("features", [None, lambda state: np.eye(3)[state - 1]])
def test_fit_rejects_invalid_row_before_updating(features):
    names, rng = ["observations", "actions", "rewards", "next_observations", "terminated"], np.random.default_rng(0)
    model = linear.CoupledQ(ConstantEnv(), features)
    for name in names:
        for invalid in [np.nan, np.inf] + [-1, 4, 1.5, 10**12] * (name != "rewards"):
            frame, row = pd.DataFrame([[1.0, 5.0, 1.0, 2.0, 0.0]] * 20, columns=names), rng.integers(20)
            frame.loc[row, name] = invalid
            with pytest.raises(ValueError, match=f"^{name} .* row {row} "):
                model.fit(*(frame[column] for column in names), 10)
    assert model.n_updates == 0


def test_fit_passes_tuples_to_feature_function():
    observations = []
    model = linear.QLearning("Blackjack-v1", lambda hand: observations.append(hand) or [1])
    model.fit(pd.DataFrame([[14, 3, 0]]), [1], [0], [(20, 3, 1)], [0], 1)
    assert observations[1:] == [(14, 3, 0), (20, 3, 1)]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        *(({"observation": value}, "observation") for value in (0, 4, 1.5, np.nan, [1, 1], "x", None)),
        *(({"reward": value}, "reward") for value in (np.inf, None, [1, 2])),
        ({"terminated": None}, "terminated"),
    ],
)
def test_learn_rejects_invalid_step_result(step, message):
    learners = [linear.QLearning(ConstantEnv(**step), features).learn for features in (None, lambda state: [1])]
    for learn in (*learners, lambda steps: tabular.learn(ConstantEnv(**step), total_timesteps=steps)):
        with pytest.raises(ValueError, match=message):
            learn(5)


def test_changed_spaces_are_rejected():
    model = linear.QLearning("FrozenLake-v1")
    with pytest.raises(ValueError, match="spaces do not match"):
        model.env = "FrozenLake8x8-v1"
    model.env.unwrapped.initial_state_distrib = np.ones(4) / 4
    with pytest.raises(ValueError, match="initial_state_distrib"):
        model.learn(10)


@pytest.mark.parametrize("learner_class", LEARNER_CLASSES)
def test_sparse_rewards_do_not_warn(learner_class):
    for seed in range(5):
        assert learner_class("FrozenLake8x8-v1", seed=seed).learn(300_000).weights.max() < 2


def test_large_valid_values_do_not_warn():
    assert (
        linear.QLearning(create_self_loop_env(), [[0.01]], 1, gamma=0.5, decay_steps=math.inf).learn(200_000).weights
        > 199
    )
    model = linear.QLearning(create_self_loop_env(), decay_steps=math.inf).learn(10_000)
    model.gamma = 0.1
    model.learn(1).weights[:] = 1e6
    assert model.learn(1000).weights == pytest.approx(1 / 0.9)
    assert (
        linear.QLearning(create_self_loop_env(), learning_rate=1, gamma=1, decay_steps=math.inf).learn(5000).weights
        == 5000
    )


@pytest.mark.parametrize("gamma", [0.99, 1])
@pytest.mark.parametrize("scale", [1, 1e6])
def test_early_divergence_warns_at_any_scale(scale, gamma):
    env = gym.wrappers.TimeLimit(FiniteMDPEnv([[[0, 1]], [[0, 1]]], [[1], [1]], [0.5, 0.5]), 1)
    model = linear.QLearning(env, scale * np.array([[0.5], [1]]), gamma=gamma, seed=0)
    with pytest.warns(RuntimeWarning, match="diverging"):
        model.learn(1000)


def test_divergence_is_detected_across_calls_and_saves(tmp_path):
    model = linear.QLearning("AccelQ/Star-v0", seed=0)
    with pytest.warns(RuntimeWarning, match="diverging"):
        for _ in range(8):
            model.learn(500).save(tmp_path / "model")
            model = linear.QLearning.load(tmp_path / "model", "AccelQ/Star-v0", seed=0)
    with pytest.warns(RuntimeWarning, match="diverging"):
        linear.CoupledQ(StarEnv(), whitening=1, seed=0).fit(range(7), [0] * 7, [0] * 7, [6] * 7, [0] * 7, 5000)
    model.weights[0] = np.nan
    with pytest.raises(DivergenceError, match="not finite"):
        model.learn(1)


@pytest.mark.parametrize(
    ("learner_class", "change"),
    [
        *((linear.QLearning, {name: 0.5}) for name in ("gamma", "learning_rate", "epsilon")),
        (linear.QLearning, {"decay_steps": "10"}),
        (linear.QLearning, {"behavior": [4, 1, 0, 0]}),
        (linear.QLearning, {"replay": "True", "buffer_size": 7}),
        (linear.GreedyGQ, {"auxiliary_rate": 1}),
        (linear.CoupledQ, {"tau": 0.5, "whitening": 0.3}),
    ],
)
def test_assigned_setting_matches_constructor_argument(learner_class, change):
    expected = learner_class("CliffWalking-v1", seed=0, **({"epsilon": 0.3} | change))
    changed, unchanged = (learner_class("CliffWalking-v1", seed=0) for _ in range(2))
    for name, value in change.items():
        setattr(changed, name, value)
        with pytest.raises(ValueError, match=name):
            setattr(changed, name, -1)
    assert expected.learn(300).weights.tolist() == changed.learn(300).weights.tolist()
    assert expected.weights.tolist() != unchanged.learn(300).weights.tolist()


def test_callback_can_replace_behavior_and_env():
    first, second = ConstantEnv(), ConstantEnv()

    def replace_env(model):
        model.env, model.behavior = second, [0, 1]

    linear.QLearning(first, behavior=[1, 0]).learn(30, callback=replace_env, callback_interval=10)
    assert (first.actions, second.actions) == ([5] * 10, [6] * 20)


def test_shrinking_buffer_drops_oldest_transitions():
    model = linear.QLearning(
        create_self_loop_env(-1), learning_rate=1, gamma=0, decay_steps=math.inf, replay=True, seed=0
    ).learn(1000)
    model.env.rewards[:] = 3
    model.learn(5).buffer_size = 5
    assert [model.learn(1).weights.item() for _ in range(5)] == [3] * 5


@pytest.mark.parametrize("name", ["features", "observation_space", "action_space", "weights"])
def test_read_only_attributes_raise(name):
    with pytest.raises(AttributeError, match=name):
        setattr(linear.QLearning(create_self_loop_env()), name, None)


def test_callback_stops_on_numpy_false():
    assert (
        linear.QLearning(create_self_loop_env())
        .learn(5000, callback=lambda model: model.weights.max() < 1)
        .num_timesteps
        == 1000
    )


@pytest.mark.parametrize(
    ("env_id", "run_solver"),
    [
        ("FrozenLake-v1", lambda env: linear.QLearning(env, lambda state: [1]).learn(50).evaluate(2)),
        ("MountainCar-v0", lambda env: linear.QLearning(env).learn(50).evaluate(1, seed=5)),
        ("FrozenLake-v1", lambda env: tabular.learn(env, total_timesteps=50)),
        ("AccelQ/LQR-v0", lambda env: lqr.collect(env, 50)),
    ],
)
def test_env_random_state_is_preserved(env_id, run_solver):
    env = gym.make(env_id)
    env.reset(seed=3)
    before = env.np_random.bit_generator.state
    run_solver(env)
    assert env.np_random.bit_generator.state == before and env.np_random_seed == 3


def test_seeded_evaluate_does_not_reseed_training():
    model = linear.QLearning("FrozenLake-v1", behavior=[0, 1, 0, 0], seed=0)
    step_counts = set()
    for _ in range(10):
        model.evaluate(1, seed=0)
        step_counts.add(-model.num_timesteps + model.learn(10_000, max_episodes=10).num_timesteps)
    assert len(step_counts) > 3
