"""Epsilon-greedy exploration, action masks, callbacks, and inputs on which SB3's DQN fails."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ALGORITHMS, LEARNERS, NoiseEnv, get_parameter_vector, sample_batch, with_dqn_defaults
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_accelq import FastDQN, InfoActionMask, NesPAQL


def test_epsilon_greedy_independent_per_env():
    model = FastDQN("MlpPolicy", NoiseEnv(action_space=spaces.Discrete(1000)), seed=0)
    observations = np.zeros((4000, 5), np.float32)
    greedy = model.predict(observations, deterministic=True)[0]
    model.exploration_rate = 0.1
    assert np.mean(model.predict(observations)[0] != greedy) == pytest.approx(0.1, abs=0.02)


class LegalActionCheck(gym.Wrapper):
    def step(self, action):
        assert self.env.action_masks()[action], "an illegal action"
        return self.env.step(action)


def train_and_evaluate_taxi(step_count, episode_count):
    """Return the model and its greedy returns. The env asserts that every action is legal."""
    env = LegalActionCheck(InfoActionMask(gym.make("Taxi-v4")))
    settings = {"learning_rate": 2e-3, "batch_size": 64, "gamma": 0.95, "target_update_interval": 250, "seed": 0}
    options = {"prioritized_replay": True, "exploration_fraction": 0.5, "policy_kwargs": {"net_arch": [32]}}
    model = with_dqn_defaults(NesPAQL)("MlpPolicy", env, **settings, **options).learn(step_count)
    returns = []
    for seed in range(episode_count):
        (obs, _), done, episode_return = env.reset(seed=seed), False, 0
        while not done:
            action = model.predict(obs, deterministic=True, action_masks=env.env.action_masks())[0]
            obs, reward, terminated, truncated, _ = env.step(int(action))
            done, episode_return = terminated or truncated, episode_return + reward
        returns.append(episode_return)
    return model, returns


def test_masked_taxi_actions_are_legal():
    model, _ = train_and_evaluate_taxi(2000, 3)
    with pytest.warns(UserWarning, match="pass action_masks"):
        model.predict(0)


@pytest.mark.slow
def test_masked_taxi_is_solved():
    _, returns = train_and_evaluate_taxi(80_000, 100)
    assert min(returns) > 0 and np.mean(returns) > 7  # the optimum averages 7.9


class SingleActionEnv(gym.Env):
    """Observes its step count. The only legal action is that count modulo 3; there is none at `empty_mask_step`."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(3)

    def __init__(self, empty_mask_step=None, terminates=False):
        self.empty_mask_step, self.terminates = empty_mask_step, terminates

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_masks()[action]
        self.count += 1
        is_last_step = self.count == 4
        return (
            np.full(1, self.count, np.float32),
            1.0,
            is_last_step and self.terminates,
            is_last_step and not self.terminates,
            {},
        )

    def action_masks(self):
        return (np.arange(3) == self.count % 3) & (self.count != self.empty_mask_step)


def test_timeout_uses_mask_before_reset():
    model = FastDQN("MlpPolicy", make_vec_env(SingleActionEnv, 2), n_steps=2, learning_starts=8).learn(200)
    batch = sample_batch(model, 200)
    np.testing.assert_array_equal(batch.next_masks, np.eye(3)[batch.next_observations[:, 0].astype(int) % 3])
    np.testing.assert_array_equal(batch.masks, np.eye(3)[batch.observations[:, 0].astype(int) % 3])
    assert (batch.next_observations == 4).any() and batch.weights.all()


def test_subprocess_timeout_without_mask_has_zero_weight():
    env = make_vec_env(SingleActionEnv, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    batch = sample_batch(FastDQN("MlpPolicy", env, learning_starts=8).learn(200), 200)
    env.close()
    np.testing.assert_array_equal(batch.weights, batch.next_observations[:, 0] != 4)


@pytest.mark.parametrize("empty_mask_step", [0, 2, 4])
def test_empty_mask_raises(empty_mask_step):
    with pytest.raises(ValueError, match="no legal action"):
        FastDQN("MlpPolicy", SingleActionEnv(empty_mask_step)).learn(20)


def test_terminal_state_allows_empty_mask():
    assert np.isfinite(
        get_parameter_vector(FastDQN("MlpPolicy", SingleActionEnv(4, terminates=True)).learn(300).q_net)
    ).all()


class OffsetSpaces(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.action_space = spaces.Discrete(6, start=-2), spaces.Discrete(3, start=5)

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0] - 2, {}

    def step(self, action):
        obs, *rest = self.env.step(action - 5)
        return obs - 2, *rest


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_offset_spaces_match_zero_based(learner, algorithm, tmp_path):
    settings = {"seed": 0, "learning_starts": 200, "target_update_interval": 20, "policy_kwargs": LEARNERS[learner]}
    zero_based = algorithm("MlpPolicy", NoiseEnv(spaces.Discrete(6)), **settings).learn(240)
    algorithm("MlpPolicy", OffsetSpaces(NoiseEnv(spaces.Discrete(6))), **settings).learn(240).save(tmp_path / "model")
    offset_model = algorithm.load(tmp_path / "model")
    np.testing.assert_array_equal(get_parameter_vector(offset_model.policy), get_parameter_vector(zero_based.policy))
    for predictor in (offset_model, offset_model.policy):
        actions = predictor.predict(np.arange(6) - 2, deterministic=True)[0]
        np.testing.assert_array_equal(actions, zero_based.predict(np.arange(6), deterministic=True)[0] + 5)


class StridedObservation(gym.ObservationWrapper):
    """Returns the same strided float64 array every time."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.array = spaces.Box(-1, 1, (5,), np.float64), np.zeros(10)[::2]

    def observation(self, observation):
        self.array[:] = observation
        return self.array


def test_reused_strided_float64_observation():
    expected, actual = (
        FastDQN("MlpPolicy", env, seed=0).learn(400) for env in (NoiseEnv(), StridedObservation(NoiseEnv()))
    )
    np.testing.assert_array_equal(get_parameter_vector(actual.policy), get_parameter_vector(expected.policy))


@pytest.mark.bounds
@pytest.mark.parametrize("dueling", [False, True])
def test_greedy_actions_match_torch_and_break_ties_by_index(dueling):
    model = NesPAQL("MlpPolicy", NoiseEnv(), seed=0, policy_kwargs={"dueling": dueling})
    observations = np.random.default_rng(0).uniform(-3, 3, (257, 5)).astype(np.float32)
    expected = model.q_net(th.from_numpy(observations)).argmax(1).numpy()
    assert len(set(expected)) > 1
    np.testing.assert_array_equal(model.predict(observations, deterministic=True)[0], expected)
    weight, bias = list(model.q_net.parameters())[-2:]
    weight.detach().zero_()
    bias.detach().copy_(th.tensor([0, 1, 1, 9])[: len(bias)])  # the fourth output is the state value
    assert model.predict(observations, deterministic=True)[0].tolist() == [1] * len(observations)


class ReusedInfo(gym.Wrapper):
    """Reports its step count in containers that it keeps modifying."""

    def __init__(self, env):
        super().__init__(env)
        self.info = {"array": np.zeros(1), "flat": {"count": 0}, "nested": {"counts": [0]}}

    def step(self, action):
        self.info["array"] += 1
        self.info["flat"]["count"] += 1
        self.info["nested"]["counts"][0] += 1
        return *self.env.step(action)[:4], self.info


def test_callback_receives_copies_of_reused_infos():
    infos = []

    def record_info(local_values, _):
        infos.append(local_values["infos"][0])
        return True

    FastDQN("MlpPolicy", ReusedInfo(NoiseEnv())).learn(20, record_info)
    counts = [(info["array"][0], info["flat"]["count"], info["nested"]["counts"][0]) for info in infos]
    assert counts == [(count,) * 3 for count in range(1, 21)]


class RecordingCallback(BaseCallback):
    def __init__(self):
        super().__init__()
        self.entries = []

    def _on_rollout_end(self):
        self.entries.append(("rollout_end", self.model._n_updates, self.model.policy.optimizer.param_groups[0]["lr"]))

    def _on_step(self):
        local_values = [self.locals[name].tolist() for name in ("new_obs", "dones")]
        local_values += [self.locals.get(name) for name in ("idx", "done")]
        self.entries.append((self.num_timesteps, self.model.exploration_rate, self.model._episode_num, local_values))
        return True


@pytest.mark.parametrize(("n_envs", "train_freq"), [(1, (2, "episode")), (3, 5)])
def test_callbacks_schedules_and_buffer_match_dqn(n_envs, train_freq):
    def record_training(algorithm):
        env, recorder = VecNormalize(make_vec_env(NoiseEnv, n_envs)), RecordingCallback()
        settings = {"train_freq": train_freq, "gradient_steps": -1, "learning_starts": 40, "buffer_size": 300}
        model = algorithm(
            "MlpPolicy", env, learning_rate=lambda progress_remaining: 1e-3 * progress_remaining, seed=0, **settings
        )
        buffer = model.learn(120, recorder).replay_buffer
        return recorder.entries, buffer.observations, buffer.next_observations, buffer.dones, buffer.timeouts

    np.testing.assert_equal(record_training(FastDQN), record_training(DQN))


@pytest.mark.slow
def test_her_learns():
    env = make_vec_env(lambda: BitFlippingEnv(10, continuous=False), 2)
    settings = {"learning_rate": 2e-3, "target_update_interval": 100, "train_freq": 1, "gradient_steps": 2, "seed": 0}
    settings |= {"batch_size": 32, "learning_starts": 20, "stats_window_size": 50, "exploration_fraction": 0.1}
    model = NesPAQL("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **settings).learn(1500)
    assert np.mean(model.ep_success_buffer) > 0.8
    assert model.learner.get_value_transform().offset == 0  # rewards of -1 and 0 don't call for one


@pytest.mark.parametrize("order", ["first", "last"])
def test_stacked_frames_match_dqn(order):
    def collect_observations(algorithm):
        space = spaces.Box(0, 255, (36, 40, 2) if order == "last" else (2, 36, 40), np.uint8)
        env = VecFrameStack(make_vec_env(lambda: NoiseEnv(space), 2), 3)
        buffer = algorithm("CnnPolicy", env, buffer_size=80, seed=0).learn(80).replay_buffer
        return np.array([buffer.observations, buffer.next_observations])

    np.testing.assert_array_equal(collect_observations(FastDQN), collect_observations(DQN))
