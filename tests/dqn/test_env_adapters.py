"""Vector envs of other libraries, Dict keys, and envs that violate the API."""

from functools import partial
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import supersuit
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from helpers import IMAGE, CounterEnv, MaskedNoiseEnv, NoiseEnv, assert_consecutive_transitions
from pettingzoo import make as make_pettingzoo_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_accelq import FastDQN, NesPAQL
from sb3_accelq.dqn.collection.transition_queue import CAPACITY, TransitionQueue

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("vector_class", "buffer_class"), [(gym.vector.SyncVectorEnv, None), (gym.vector.AsyncVectorEnv, ReplayBuffer)]
)
def test_vector_env_stores_only_transitions(mode, vector_class, buffer_class):
    env = vector_class([partial(CounterEnv, length=5, termination_probability=0.2)] * 3, autoreset_mode=mode)
    model = FastDQN("MlpPolicy", env, replay_buffer_class=buffer_class, seed=0).learn(300)
    env.close()
    buffer, size = model.replay_buffer, model.replay_buffer.size()
    assert model._n_updates > 0 and size >= (65 if mode is AutoresetMode.NEXT_STEP else 100)
    assert_consecutive_transitions(model)
    np.testing.assert_array_equal(buffer.timeouts[:size], buffer.rewards[:size] == 5)
    np.testing.assert_array_equal(buffer.dones[: size - 1], buffer.observations[1:size, :, 0] == 0)
    assert {(episode["l"], episode["r"]) for episode in model.ep_info_buffer} == {
        (length, length * (length + 1) / 2) for length in range(1, 6)
    }


def test_make_vec_trains_saves_and_evaluates(tmp_path):
    model = NesPAQL("AutoPolicy", gym.make_vec("CartPole-v1", 4), seed=0).learn(800)
    assert type(model.env.vector_env.unwrapped).__name__ == "CartPoleVectorEnv" and model._n_updates > 0
    batch = model.replay_buffer.gather(np.arange(model.replay_buffer.size() * 4), np.ones(1))
    model.n_steps = 1
    batch = model.replay_buffer.gather(batch.slots, np.ones(1))
    positions = batch.observations[:, 0] + 0.02 * batch.observations[:, 1]  # CartPole's Euler step
    np.testing.assert_allclose(batch.next_observations[:, 0], positions, atol=1e-5)
    model.save_checkpoint(tmp_path / "run")
    loaded = NesPAQL.load(tmp_path / "run", gym.make_vec("CartPole-v1", 4))
    returns, lengths = evaluate_policy(loaded, loaded.get_env(), 8, return_episode_rewards=True)
    assert returns == lengths


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_applies_sub_env_masks(mode):
    class StrictEnv(MaskedNoiseEnv):
        def step(self, action):
            assert self.action_masks()[action]
            return super().step(action)

    model = NesPAQL("MlpPolicy", gym.vector.SyncVectorEnv([StrictEnv] * 2, autoreset_mode=mode), seed=0).learn(600)
    buffer = model.replay_buffer
    assert (buffer.masks[: buffer.size()].sum(-1) == 2).all()


def test_transition_queue_keeps_each_env_in_order():
    rng, queue, pushed, popped = np.random.default_rng(0), TransitionQueue(3), [[], [], []], []
    for step in range(CAPACITY * 3):
        is_valid = rng.random(3) < 0.8
        for env in np.flatnonzero(is_valid):
            pushed[env].append(step)
        if (row := queue.exchange_row(({"step": np.full(3, step)}, None), is_valid)) is not None:
            popped.append(row[0]["step"].tolist())
    assert popped == [list(row) for row in zip(*pushed, strict=False)]


def test_supersuit_trains_on_pettingzoo_game():
    game = make_pettingzoo_env("parallel", "classic/rps_v2", max_cycles=10)
    env = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(game), 2, base_class="stable_baselines3")
    model = NesPAQL("AutoPolicy", env, learning_starts=40).learn(200, callback=lambda *_: True)
    buffer = model.replay_buffer
    assert model._n_updates > 0 and buffer.dones[: buffer.size()].sum() == 4 * (buffer.size() // 10)
    np.testing.assert_array_equal(buffer.rewards[:, ::2], -buffer.rewards[:, 1::2])


@pytest.mark.parametrize("policy", ["AutoPolicy", "MultiInputPolicy"])
def test_any_string_is_a_dict_key(policy, tmp_path):
    vector_space = spaces.Box(-1, 1, (2,))
    keys = ["type", "training", "keys", "sensor.level", "", "温度", "_modules"]
    space = spaces.Dict(dict.fromkeys(keys, vector_space) | {"camera.front": IMAGE})
    model = NesPAQL(policy, NoiseEnv(space), learning_starts=8, buffer_size=50).learn(16)
    model.save(tmp_path / "model")
    tensors = model.policy.obs_to_tensor(space.sample())[0]
    np.testing.assert_array_equal(NesPAQL.load(tmp_path / "model").q_net(tensors).data, model.q_net(tensors).data)


@pytest.mark.parametrize("policy", ["CnnPolicy", "CenteredCnnPolicy", "MultiInputPolicy"])
def test_small_image_error_names_auto_policy(policy):
    image = spaces.Box(0, 255, (10, 10, 3), np.uint8)
    with pytest.raises(ValueError, match=r"36x36.*AutoPolicy"):
        NesPAQL(policy, NoiseEnv(spaces.Dict(image=image) if policy == "MultiInputPolicy" else image))


class BrokenEnv(gym.Env):
    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
    fields: ClassVar = {"obs": np.zeros(2), "reward": 0.0, "terminated": False, "truncated": False, "info": {}}

    def __init__(self, reset_result=None, step_result=None, **fields):
        self.reset_result = (np.zeros(2), {}) if reset_result is None else reset_result
        self.step_result = step_result or tuple((self.fields | fields).values())

    def reset(self, *, seed=None, options=None):
        return self.reset_result

    def step(self, action):
        return self.step_result


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"reset_result": np.zeros(2)}, r"reset\(\) must return \(observation, info\)"),
        ({"reset_result": (np.zeros(1), {})}, r"observation from reset\(\) must have shape"),
        ({"reset_result": (np.zeros(2), None)}, r"info from reset\(\) must be a dict"),
        ({"step_result": (np.zeros(2), 0.0, False, {})}, r"terminated, truncated, info\), got 4 values"),
        ({"obs": np.zeros(3)}, "observation must have shape"),
        ({"reward": None}, "reward from step"),
        ({"reward": np.ones(2)}, "reward from step"),
        ({"terminated": "False"}, "terminated from step"),
        ({"truncated": np.zeros(2, bool)}, "truncated from step"),
        ({"info": None}, "info from step"),
    ],
)
def test_api_violation_error_names_field(kwargs, message, vectorize):
    env = BrokenEnv(**kwargs)
    with pytest.raises(ValueError, match=message):
        FastDQN("MlpPolicy", make_vec_env(lambda: env) if vectorize else env).learn(4)
    assert "step" not in vars(env)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda result: (*result[:3], {}), "infos from step"),
        (lambda result: (*result[:2], np.zeros(3), result[3]), "dones must have shape"),
        (lambda result: (*result, {}), "got 5 values"),
    ],
)
def test_vec_env_api_violation_error_names_field(corrupt, message):
    class BrokenWrapper(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return corrupt(self.venv.step_wait())

    with pytest.raises(ValueError, match=message):
        FastDQN("MlpPolicy", BrokenWrapper(make_vec_env(NoiseEnv, 2))).learn(4)
