"""Compiled gradient steps equal those taken one by one, and overlapping them with the env changes no result."""

import io
import multiprocessing
import os

import numpy as np
import pytest
import torch as th
from helpers import MaskedNoiseEnv, NoiseEnv, get_parameter_vector
from stable_baselines3.common import callbacks

from sb3_accelq import CQL, NesPAQL
from sb3_accelq.dqn import compiled_steps, trainer
from sb3_accelq.dqn.session import is_known_callback
from sb3_accelq.kernels import thread_pool

SETTINGS = {"learning_starts": 100, "seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [16]}}
FORKED = {}


class OffsetRewardEnv(NoiseEnv):
    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward + 1000, False, truncated, info


@pytest.fixture
def allow_two_threads(monkeypatch):
    def allow():
        monkeypatch.setattr(th, "get_num_threads", lambda: 2)
        monkeypatch.setattr(thread_pool, "count_usable_cores", lambda: 2)
        waits, wait_for_task = [], compiled_steps.wait_for_task
        monkeypatch.setattr(compiled_steps, "wait_for_task", lambda queue: waits.append(wait_for_task(queue)))
        return waits

    return allow


def get_forked_weights():
    return FORKED["model"].learner.get_flat_parameters()


def get_weights(model):
    return np.append(get_parameter_vector(model.q_net), get_parameter_vector(model.q_net_target))


@pytest.mark.bounds
@pytest.mark.parametrize(
    ("env_class", "settings"),
    [
        (OffsetRewardEnv, {"batch_size": 30}),
        (MaskedNoiseEnv, {"double_q": True, "advantage_learning": 0.5, "batch_size": 33}),
        (MaskedNoiseEnv, {"n_steps": 3, "gradient_steps": 7}),
        (NoiseEnv, {"prioritized_replay": True}),
    ],
)
def test_compiled_steps_match_single_steps(monkeypatch, env_class, settings):
    compiled = NesPAQL("MlpPolicy", env_class(), actor_lag=False, **SETTINGS, **settings).learn(240)
    monkeypatch.setattr(trainer, "get_max_step_count", lambda *_: 0)
    single = NesPAQL("MlpPolicy", env_class(), actor_lag=False, **SETTINGS, **settings).learn(240)
    np.testing.assert_allclose(get_weights(compiled), get_weights(single), atol=1e-5)
    assert compiled.logger.name_to_value == pytest.approx(single.logger.name_to_value, rel=1e-3)


@pytest.mark.parametrize("algorithm", [NesPAQL, CQL])
def test_overlap_changes_no_result(allow_two_threads, algorithm, tmp_path):
    def train(callback=None):
        return get_weights(algorithm("MlpPolicy", OffsetRewardEnv(), **SETTINGS).learn(400, callback))

    expected, waits = train(), allow_two_threads()
    np.testing.assert_array_equal(train(lambda *_: True), expected)
    assert not waits
    for callback in (None, callbacks.CheckpointCallback(101, tmp_path)):
        np.testing.assert_array_equal(train(callback), expected)
    assert len(waits) > 30


def test_env_sees_finished_steps_in_predict(allow_two_threads):
    class PredictingEnv(NoiseEnv):
        def step(self, action):
            q_values.append(model.predict_q_values(np.zeros(5, np.float32)))
            return super().step(action)

    q_values = []
    (model := NesPAQL("MlpPolicy", PredictingEnv(), **SETTINGS)).learn(200)
    allow_two_threads()
    (model := NesPAQL("MlpPolicy", PredictingEnv(), **SETTINGS)).learn(200)
    np.testing.assert_array_equal(q_values[:200], q_values[200:])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_forked_child_sees_finished_steps(allow_two_threads):
    class ForkingEnv(NoiseEnv):
        def step(self, action):
            if model.num_timesteps == 144:
                with multiprocessing.get_context("fork").Pool(1, FORKED.update, [{"model": model}]) as pool:
                    weights.append(pool.apply_async(get_forked_weights).get(60))
                weights.append(model.learner.get_flat_parameters())
            return super().step(action)

    weights, _ = [], allow_two_threads()
    (model := NesPAQL("MlpPolicy", ForkingEnv(), **SETTINGS)).learn(160)
    np.testing.assert_array_equal(*weights)


def test_actor_uses_weights_before_latest_steps():
    model = NesPAQL("MlpPolicy", NoiseEnv(), **SETTINGS).learn(200)
    before = get_parameter_vector(model.q_net)
    model.learn(16, reset_num_timesteps=False).save(file := io.BytesIO())
    np.testing.assert_array_equal(NesPAQL.load(file)._trainer.actor_parameters, before)
    with th.no_grad():  # an edit replaces them at once
        model.q_net.q_net[-2].bias[2] += 100
    model.exploration_final_eps = model.exploration_initial_eps = model.exploration_rate = 0
    assert set(model.learn(16, reset_num_timesteps=False).replay_buffer.actions[216:232].flat) == {2}


def test_is_known_callback():
    class UserCallback(callbacks.StopTrainingOnMaxEpisodes):
        pass

    known = callbacks.StopTrainingOnMaxEpisodes(1)
    assert is_known_callback([known, callbacks.EveryNTimesteps(1, known)])
    assert not is_known_callback(callbacks.CallbackList([known, callbacks.EveryNTimesteps(1, UserCallback(1))]))
