"""The state and options of a model after `load`, pickling and resuming."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import CounterEnv, NoiseEnv, assert_consecutive_transitions, get_parameter_vector
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_accelq import FastDQN, NesPAQL


def clone_by_pickle(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("width", [1, 400])
@pytest.mark.parametrize("buffer_size", [20, 200])
def test_load_resizes_checkpoint_buffer(width, buffer_size, tmp_path):
    env = make_vec_env(lambda: CounterEnv(width, length=90), 2)
    model = NesPAQL("MlpPolicy", env, buffer_size=60, learning_starts=16, prioritized_replay=True).learn(96)
    model.save_checkpoint(tmp_path / "run")
    loaded = NesPAQL.load(tmp_path / "run", env, buffer_size=buffer_size)
    buffer, kept_count = loaded.replay_buffer, min(buffer_size // 2, 30)
    assert (loaded.buffer_size, buffer.buffer_size, buffer.size()) == (buffer_size, buffer_size // 2, kept_count)
    np.testing.assert_array_equal(buffer.rewards[:kept_count, 0], np.arange(49 - kept_count, 49))
    priorities = np.roll(model.replay_buffer.priorities.leaves[:60], -2 * model.replay_buffer.pos)
    np.testing.assert_array_equal(buffer.priorities.leaves[: 2 * kept_count], priorities[-2 * kept_count :])
    assert_consecutive_transitions(loaded.learn(240, reset_num_timesteps=False))
    assert buffer.size() == buffer_size // 2


@pytest.mark.parametrize(("buffer_size", "expected"), [(500, 500), (10, 100)])
def test_load_replay_buffer_reports_true_capacity_and_drops_nothing(buffer_size, expected, tmp_path):
    FastDQN("MlpPolicy", CounterEnv(), buffer_size=100).learn(40).save_replay_buffer(tmp_path / "buffer")
    model = FastDQN("MlpPolicy", CounterEnv(), buffer_size=buffer_size)
    model.load_replay_buffer(tmp_path / "buffer")
    assert (model.buffer_size, model.replay_buffer.buffer_size, model.replay_buffer.size()) == (expected, expected, 40)


@pytest.mark.parametrize(
    ("saved", "override"),
    [
        ({"replay_buffer_class": ReplayBuffer}, {"buffer_size": 7}),
        ({}, {"replay_buffer_class": ReplayBuffer}),
        ({}, {"optimize_memory_usage": True}),
        ({}, {"replay_buffer_kwargs": {"handle_timeout_termination": False}}),
    ],
)
def test_load_rejects_inapplicable_buffer_override(saved, override, tmp_path):
    FastDQN("MlpPolicy", CounterEnv(), buffer_size=50, **saved).learn(8).save_checkpoint(tmp_path / "run")
    with pytest.raises(ValueError, match=next(iter(override))):
        FastDQN.load(tmp_path / "run", CounterEnv(), **override)


def test_load_applies_stats_window_size(tmp_path):
    FastDQN("MlpPolicy", CounterEnv()).learn(60).save(tmp_path / "model")
    model = FastDQN.load(tmp_path / "model", CounterEnv(), stats_window_size=2)
    assert len(model.learn(60, reset_num_timesteps=False).ep_info_buffer) == 2


@pytest.mark.filterwarnings("ignore:.*Monitor")
@pytest.mark.parametrize("clone", [copy.deepcopy, clone_by_pickle])
@pytest.mark.parametrize(
    "create_env",
    [
        lambda: NoiseEnv(spaces.Box(0, 255, (5, 5, 3), np.uint8)),
        lambda: VecNormalize(VecFrameStack(VecMonitor(make_vec_env(NoiseEnv, 2)), 2)),
    ],
)
def test_clone_under_wrappers_continues_identically(clone, create_env):
    model = NesPAQL("AutoPolicy", create_env(), learning_starts=16, buffer_size=200, seed=0).learn(48)
    copied = clone(model)
    for each in (model, copied):
        each.learn(48, reset_num_timesteps=False)
    np.testing.assert_array_equal(get_parameter_vector(copied.policy), get_parameter_vector(model.policy))


@pytest.mark.parametrize("clone", [copy.deepcopy, clone_by_pickle])
def test_clone_keeps_references_to_model(clone):
    model = NesPAQL("MlpPolicy", env := NoiseEnv(), learning_starts=8, buffer_size=50)
    model.context, env.model = {"model": model}, model
    copied = clone(model.learn(16))
    assert copied.context["model"] is copied.env.envs[0].unwrapped.model is copied is not model
    assert copied.learn(16, reset_num_timesteps=False).num_timesteps == 32


def test_load_keeps_references_to_model():
    model = NesPAQL("MlpPolicy", env := NoiseEnv(), learning_starts=8, buffer_size=50)
    model.context, env.model = {"model": model}, model
    model.learn(16).save_checkpoint(file := io.BytesIO())
    loaded = NesPAQL.load(file, NoiseEnv())
    assert loaded.context["model"] is loaded


def negate_output(module, inputs, output):
    return -output


POLICY_EDITS = {
    "activation": lambda model: model.q_net.q_net.__setitem__(1, th.nn.Tanh()),
    "slope": lambda model: setattr(model.q_net.q_net[1], "negative_slope", 0.9),
    "frozen layer": lambda model: model.q_net.q_net[0].requires_grad_(False),
    "forward hook": lambda model: model.q_net.q_net[0].register_forward_hook(negate_output),
    "optimizer": lambda model: setattr(model.policy, "optimizer", th.optim.SGD(model.q_net.parameters())),
}


@pytest.mark.parametrize("name", POLICY_EDITS)
def test_copy_keeps_policy_edit(name):
    settings = {"learning_starts": 8, "buffer_size": 50, "seed": 0}
    model = FastDQN("MlpPolicy", NoiseEnv(), policy_kwargs={"activation_fn": th.nn.LeakyReLU}, **settings).learn(16)
    POLICY_EDITS[name](model)
    copied = copy.deepcopy(model)
    for each in (model, copied):
        each.learn(16, reset_num_timesteps=False)
    np.testing.assert_array_equal(get_parameter_vector(copied.policy), get_parameter_vector(model.policy))


def test_state_dict_of_loaded_model_tracks_training(every_learner):
    FastDQN("MlpPolicy", NoiseEnv(), learning_starts=8, buffer_size=50).learn(16).save(file := io.BytesIO())
    model = FastDQN.load(file, NoiseEnv(), every_learner)
    state_dict = model.policy.state_dict()
    th.testing.assert_close(state_dict, model.learn(16).policy.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_pickle_omits_worker_processes_with_warning():
    env = make_vec_env(NoiseEnv, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    model = FastDQN("MlpPolicy", env, buffer_size=50).learn(8)
    with pytest.warns(UserWarning, match="set_env"):
        copied = pickle.loads(pickle.dumps(model))
    env.close()
    assert copied.env is None and copied.replay_buffer.size() == 8


def test_short_resumed_runs_train(tmp_path):
    model = NesPAQL("MlpPolicy", CounterEnv()).learn(512)
    model.save(tmp_path / "model")
    resumed = NesPAQL.load(tmp_path / "model", CounterEnv()).learn(160, reset_num_timesteps=False)
    assert resumed._n_updates - model._n_updates == 64  # 4 updates for every 8 steps, from step 40 on


def test_repeated_warm_up_without_training_warns():
    model = FastDQN("MlpPolicy", CounterEnv()).learn(40)
    with pytest.warns(UserWarning, match="reset_num_timesteps=False"):
        model.learn(40)


def test_deepcopy_skips_subclass_constructor_and_keeps_unsaved_attributes():
    class LabeledDQN(FastDQN):
        def __init__(self, label, *args, **kwargs):
            self.label, self.cache = label, [label]
            super().__init__(*args, **kwargs)

        def _excluded_save_params(self):
            return [*super()._excluded_save_params(), "cache"]

    model = LabeledDQN("first", "MlpPolicy", CounterEnv(), buffer_size=50).learn(8)
    model.q_net.q_net[1].forward = th.sin
    copied, observations = copy.deepcopy(model), np.ones((2, 1))
    assert (copied.label, copied.cache) == ("first", ["first"]) and copied.cache is not model.cache
    np.testing.assert_array_equal(copied.predict_q_values(observations), model.predict_q_values(observations))
