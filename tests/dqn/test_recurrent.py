"""RecurrentPolicy against a naive summary of each episode's steps."""

import copy
from contextlib import closing

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_accelq import CQL, HBPAQL, FastDQN, NesPAQL, TransitionDataset
from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.dqn.learners.fused.learner import FusedLearner
from sb3_accelq.dqn.networks.history import HISTORY_KEY, HistoryEncoder
from sb3_accelq.dqn.policies import RecurrentPolicy

BOX, DISCRETE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3, start=1)
MIXED = spaces.Dict(level=BOX, mode=DISCRETE)
SHORT = {"learning_starts": 20, "batch_size": 8, "buffer_size": 200, "seed": 0}


class RandomEnv(gym.Env):
    """Random observations, in episodes that terminate or time out. It records each step with its episode's history."""

    def __init__(self, observation_space=MIXED, action_space=DISCRETE):
        self.observation_space, self.action_space, self.steps = copy.deepcopy(observation_space), action_space, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.observations, self.actions = [self.observation_space.sample()], []
        return self.observations[0], {}

    def step(self, action):
        self.observations, self.actions = [*self.observations, self.observation_space.sample()], [*self.actions, action]
        self.steps.append((self.observations, self.actions))
        return self.observations[-1], self.np_random.normal(), self.np_random.random() < 0.1, len(self.actions) == 7, {}


class MaskedEnv(RandomEnv):
    def action_masks(self):
        return np.arange(1, 4) != self.observations[-1]["mode"]


class CueEnv(gym.Env):
    """The last of ten steps pays 1 for the action that the first observation named."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.count = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.count += 1
        return 2, float(self.count == 10 and action == self.cue), self.count == 10, False, {}


def summarize_naively(observations, actions, window=4):
    """Compute the features for the last of an episode's MIXED observations, from sums over its steps."""
    levels, count = np.array([each["level"] for each in observations], float), len(actions)
    codes = [
        np.r_[np.eye(3)[obs["mode"] - 1], np.eye(3)[action - 1], 1]
        for obs, action in zip(observations, actions, strict=False)
    ]
    rows = []
    for lag in range(1, window + 1):
        difference = levels[max(count - lag, 0)] - levels[max(count - lag + 1, 0)]
        rows.append(np.r_[difference, codes[count - lag] if lag <= count else np.zeros(7)])
    for rate in (1 / 4, 1 / 32, 1 / 1024):
        weights = rate * (1 - rate) ** np.arange(count)[::-1]
        average = weights @ levels[:-1] + (1 - rate) ** count * levels[0]
        rows.append(np.r_[average - levels[-1], weights @ np.reshape(codes, (count, 7)) / rate**0.5])
    return np.concatenate([*rows, levels[0], np.eye(3)[observations[0]["mode"] - 1], np.zeros(4)])


def assert_stored_histories(buffer, env_index, steps):
    for row, (observations, actions) in list(enumerate(steps))[-buffer.buffer_size :]:
        index = row % buffer.buffer_size, env_index
        expected = summarize_naively(observations[:-1], actions[:-1]), summarize_naively(observations, actions)
        for side, features in zip((buffer.observations, buffer.next_observations), expected, strict=True):
            np.testing.assert_allclose(side[HISTORY_KEY][index], features, atol=1e-5)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_no_state_crosses_episode_end_timeout_or_wrap_around(n_envs):
    envs = [RandomEnv() for _ in range(n_envs)]
    model = NesPAQL(
        "RecurrentPolicy", DummyVecEnv([lambda env=env: env for env in envs]), **SHORT | {"buffer_size": 90}
    )
    model.learn(100).learn(50, reset_num_timesteps=False).learn(30)
    assert model.replay_buffer.full and model.replay_buffer.timeouts.any() and model._n_updates
    for index, env in enumerate(envs):
        assert_stored_histories(model.replay_buffer, index, env.steps)


def test_next_step_autoreset_starts_with_empty_history():
    with closing(gym.vector.SyncVectorEnv([RandomEnv])) as env:
        model = NesPAQL("RecurrentPolicy", env, **SHORT).learn(80)
        assert_stored_histories(model.replay_buffer, 0, env.envs[0].steps)


def test_gradient_matches_autograd_over_naive_history():
    env = RandomEnv()
    model = NesPAQL("RecurrentPolicy", env, **SHORT).learn(40)
    assert type(model.learner) is FusedLearner
    batch = {key: np.array(leaf[:40, 0]) for key, leaf in model.replay_buffer.next_observations.items()}
    tensors = {key: th.tensor(leaf) for key, leaf in batch.items()}
    tensors[HISTORY_KEY] = th.tensor(np.array([summarize_naively(*step) for step in env.steps]), dtype=th.float32)
    network = copy.deepcopy(model.q_net)
    network.zero_grad()
    outputs = network.q_net[:-1](network.extract_features(tensors, network.features_extractor))
    outputs.backward(grad_outputs := th.randn(outputs.shape, generator=th.Generator().manual_seed(0)))
    model.learner.forward(batch)
    model.learner.apply_gradient_step(grad_outputs.numpy(), np.inf)
    for actual, expected in zip(model.q_net.parameters(), network.parameters(), strict=True):
        th.testing.assert_close(actual.grad, expected.grad, atol=1e-3, rtol=1e-3)


def test_predict_follows_state_and_episode_start(tmp_path):
    model = NesPAQL("RecurrentPolicy", RandomEnv(), **SHORT).learn(40)
    model.policy.save(tmp_path / "policy")
    policy, env, state, is_start = RecurrentPolicy.load(tmp_path / "policy"), RandomEnv(), None, True
    observation = env.reset(seed=1)[0]
    for _ in range(25):
        features = summarize_naively(env.observations, env.actions).astype(np.float32)
        expected = model.q_net(model.policy.obs_to_tensor(observation | {HISTORY_KEY: features})[0])[0].detach()
        q_values = model.predict_q_values(observation, state=state, episode_start=is_start)
        np.testing.assert_allclose(q_values, expected, atol=1e-4)
        saved, expected_result = copy.deepcopy(state), policy.predict(observation, state, [is_start])
        action, next_state = model.predict(observation, state, np.array([is_start]), deterministic=True)
        np.testing.assert_equal((action, next_state, state), (*expected_result, saved))
        assert action == 1 + expected.argmax()
        observation, _, terminated, truncated, _ = env.step(action)
        state, is_start = next_state, terminated or truncated
        observation = env.reset()[0] if is_start else observation


@pytest.mark.parametrize(("policy", "is_solved"), [("RecurrentPolicy", True), ("AutoPolicy", False)])
def test_cue_is_recalled(policy, is_solved):
    model = NesPAQL(policy, CueEnv(), seed=0).learn(1500)
    assert (evaluate_policy(model, model.get_env(), 30)[0] == 1) == is_solved


@pytest.mark.parametrize(
    ("algorithm", "observation_space", "action_space"),
    [
        (FastDQN, BOX, spaces.MultiBinary(2)),
        (HBPAQL, spaces.MultiDiscrete([50, 40]), spaces.Box(0, 5, (2,))),
        (CQL, spaces.Box(0, 9, (7, 7, 3), np.uint8), spaces.MultiDiscrete([9, 9])),
        (NesPAQL, spaces.Box(0, 255, (40, 40, 3), np.uint8), DISCRETE),
    ],
)
def test_stored_inputs_match_predict(algorithm, observation_space, action_space):
    env = RandomEnv(observation_space, action_space)
    model = algorithm("RecurrentPolicy", env, **SHORT).learn(40)
    encoder, (observations, actions) = model.policy.history_encoder, env.steps[-1]
    state = encoder.read_state(None, None, 1)
    for observation, action in zip(observations, [*actions, actions[-1]], strict=True):
        is_image = observation.shape == (40, 40, 3)
        inputs, stack = encoder.observe((observation.transpose(2, 0, 1) if is_image else observation)[None], state)
        state = encoder.advance(stack, np.array([action]))
    np.testing.assert_allclose(model.replay_buffer.next_observations[HISTORY_KEY][39], inputs[HISTORY_KEY], atol=1e-4)
    assert model._n_updates and model.predict(observations[0])[0] in action_space


def test_resume_is_exact(tmp_path):
    model = NesPAQL("RecurrentPolicy", env := RandomEnv(), policy_kwargs={"memory_window": 6}, **SHORT).learn(48)
    assert env.actions
    model.save_checkpoint(tmp_path / "model")
    loaded = NesPAQL.load(tmp_path / "model", copy.deepcopy(model.get_env()), force_reset=False)
    loaded.env._reset_seeds()
    for each in (model, loaded):
        each.learn(48, reset_num_timesteps=False)
    th.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), atol=0, rtol=0)


def test_history_is_of_normalized_observations():
    env = VecNormalize(DummyVecEnv([lambda: RandomEnv(BOX)]), training=False)
    env.obs_rms.var[:] = 4
    model = NesPAQL("RecurrentPolicy", env, **SHORT).learn(40)
    first = model.replay_buffer.next_observations[HISTORY_KEY][0, 0, :2]
    np.testing.assert_allclose(first, np.subtract(*env.envs[0].steps[0][0]) / 2, atol=1e-5)
    with pytest.raises(ValueError, match="RecurrentPolicy under VecNormalize"):
        model.fit(np.zeros((2, 2)), [1, 1], [0, 0], np.zeros((2, 2)), [False, True])


def test_fit_runs_recurrence_over_each_episode():
    NesPAQL("AutoPolicy", env := RandomEnv(), **SHORT).learn(60)
    sides = [{key: np.array([each[index][key] for each, _ in env.steps]) for key in MIXED} for index in (-2, -1)]
    actions = [each[-1] for _, each in env.steps]
    transitions = Transitions(sides[0], np.array(actions), np.ones(60), sides[1], *np.zeros((2, 60), bool))
    dataset = TransitionDataset(transitions, MIXED, DISCRETE)
    model = NesPAQL("RecurrentPolicy", dataset.make_env(), **SHORT)
    for _ in range(2):
        model.fit(dataset, n_updates=4, progress_bar=False)
    assert model.replay_buffer.size() == 60
    assert_stored_histories(model.replay_buffer, 0, env.steps)
    with pytest.raises(ValueError, match="evaluate_offline does not support RecurrentPolicy"):
        model.evaluate_offline(dataset)


def test_export_carries_state_and_masks(tmp_path):
    model = NesPAQL("RecurrentPolicy", env := MaskedEnv(), **SHORT).learn(40)
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    state, expected_state = np.zeros((1, session.get_inputs()[-1].shape[1]), np.float32), None
    observation = env.reset(seed=0)[0]
    for _ in range(6):
        masks = env.action_masks()
        feeds = {key: np.array([value]) for key, value in observation.items()} | {"action_masks": masks[None]}
        action, state = session.run(["action", "next_state"], feeds | {"state": state})
        expected, expected_state = model.predict(observation, expected_state, deterministic=True, action_masks=masks)
        assert action[0] == expected != observation["mode"]
        np.testing.assert_allclose(state, expected_state[0], atol=1e-5)
        observation = env.step(expected)[0]


def test_unsupported_input_is_refused_by_name():
    with pytest.raises(ValueError, match="RecurrentPolicy needs the default replay buffer, not HerReplayBuffer"):
        NesPAQL("RecurrentPolicy", RandomEnv(), replay_buffer_class=HerReplayBuffer)
    with pytest.raises(ValueError, match="up to 1,024 discrete values"):
        NesPAQL("RecurrentPolicy", RandomEnv(spaces.Discrete(5000)))
    with pytest.raises(ValueError, match="memory_window=1000000000"):
        HistoryEncoder(BOX, DISCRETE, 10**9)
    model = NesPAQL("RecurrentPolicy", RandomEnv(BOX), **SHORT)
    with pytest.raises(ValueError, match=r"state must have shape \(2, 48\), not \(1, 48\)"):
        model.predict(np.zeros((2, 2), np.float32), model.predict(np.zeros(2, np.float32))[1])
    with pytest.raises(ValueError, match="no row continues the previous"):
        model.fit(np.zeros((2, 2)), [1, 1], [0, 0], np.ones((2, 2)), [False, False])
