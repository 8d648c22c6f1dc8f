"""Files and pickles of released versions. Never regenerate a fixture: it represents what users have saved."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import NoiseEnv, get_parameter_vector, sample_batch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_accelq import CQL, HBPAQL, FastDQN, InfoActionMask, NesPAQL

FIXTURES = Path(__file__).parents[1] / "fixtures"
PICKLED_ALGORITHMS = {"fastdqn": FastDQN, "hbpaql": HBPAQL, "nespaql": NesPAQL, "cql": CQL}


def load_pickle(name):
    with (FIXTURES / f"{name}_0_5_0.pkl").open("rb") as file:
        return pickle.load(file)


def load_weights(key):
    with np.load(FIXTURES / "weights_0_5_0.npz") as weights:
        return weights[key]


def assert_continues_as_0_5_0(model, name):
    """The tolerance allows for another CPU's rounding, and is far below the change in the weights."""
    saved, expected = load_weights(f"{name}_saved"), load_weights(f"{name}_continued")
    np.testing.assert_array_equal(get_parameter_vector(model.policy), saved)
    actual = get_parameter_vector(model.learn(80, reset_num_timesteps=False).policy)
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected - saved)


@pytest.mark.parametrize(("algorithm", "version"), [(NesPAQL, 1), (CQL, 1), (NesPAQL, 2)])
def test_format_1_and_2_checkpoints_restore_all_state(algorithm, version):
    expected = np.load(FIXTURES / f"{algorithm.__name__.lower()}_format_{version}.npz")
    env = VecNormalize(make_vec_env(lambda: NoiseEnv(spaces.Box(-1, 1, (2, 3, 3)))))
    model = algorithm.load(FIXTURES / f"{algorithm.__name__.lower()}_format_{version}.zip", env)
    batch = sample_batch(model, 16, 0.5)
    state = model._trainer.sync_state
    actual = {
        "weights": get_parameter_vector(model.policy),
        "own_state": state if algorithm is CQL else state.history,
        "mean": env.obs_rms.mean,
        "next_observations": batch.next_observations,
        "returns": batch.rewards,
        "importance": batch.weights,
    }
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-5, err_msg=name)
    if algorithm is NesPAQL:
        assert state.safeguard.bound > 0 and state.safeguard.total_excess == expected.get("spent", 0)
    assert model.learn(40, reset_num_timesteps=False)._n_updates == expected["n_updates"] + 10


def test_format_3_checkpoint_restores_scales_branches_and_masks():
    expected, env = np.load(FIXTURES / "nespaql_format_3.npz"), NoiseEnv(None, spaces.MultiDiscrete([3, 4, 5]))
    model = NesPAQL.load(FIXTURES / "nespaql_format_3.zip", env)
    batch = sample_batch(model, 16)
    actual = {"q": model.q_net(th.tensor(batch.observations)).detach(), "history": model._trainer.sync_state.history}
    for name, value in (actual | {"actions": batch.actions, "masks": batch.masks, "returns": batch.rewards}).items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_format_4_checkpoint_restores_offset_joint_actions_and_run_state():
    expected = np.load(FIXTURES / "nespaql_format_4.npz")
    model = NesPAQL.load(FIXTURES / "nespaql_format_4.zip", NoiseEnv(None, spaces.MultiDiscrete([3, 4, 5])))
    np.testing.assert_allclose(model.predict_q_values(expected["observations"]), expected["q"], rtol=0, atol=1e-3)
    np.testing.assert_array_equal(model._trainer.sync_state.history, expected["history"])
    np.testing.assert_array_equal(model.replay_buffer.rewards[:600], expected["rewards"])
    assert (model.trace_lambda, model.schedule_horizon, model._run_state.previous_step_count) == (0.7, 50_000, 400)


def test_format_1_buffer_restores_all_columns():
    model = FastDQN("MlpPolicy", NoiseEnv(spaces.Box(0, 9, (1,))))
    model.load_replay_buffer(FIXTURES / "buffer_format_1.pkl")
    buffer = model.replay_buffer
    assert buffer.observations[:8].ravel().tolist() == [0, 1, 2, 3] * 2
    assert buffer.next_masks[:4, 0].argmax(1).tolist() == [1, 2, 0, 1]
    assert buffer.masks[:8, 0].tolist() == np.eye(3)[[0, 1, 2, 0] * 2].tolist()
    assert buffer.timeouts[:4, 0].tolist() == [0, 0, 0, 1] and buffer.size() == 8


def test_load_drops_target_parameters_from_optimizer():
    """SB3 before 2.4 passed both networks to the optimizer."""
    dqn = DQN("MlpPolicy", NoiseEnv(), buffer_size=50)
    dqn.policy.optimizer = th.optim.Adam(dqn.policy.parameters())
    dqn.save(file := io.BytesIO())
    with pytest.warns(UserWarning, match="target network's parameters"):
        model = FastDQN.load(file, NoiseEnv())
    assert len(model.policy.optimizer.param_groups[0]["params"]) == len(list(model.q_net.parameters()))


def test_format_3_checkpoint_restores_run_state():
    """The model was fitted to 2 masked transitions, 1 with a reward. It then took 64 steps in Taxi, all rewarded."""
    model = NesPAQL.load(FIXTURES / "checkpoint_format_3.zip", InfoActionMask(gym.make("Taxi-v4")))
    model.save_checkpoint(file := io.BytesIO())
    for loaded in (model, NesPAQL.load(file, model.env)):
        state = loaded._run_state
        np.testing.assert_array_equal(get_parameter_vector(loaded.policy), load_weights("checkpoint_saved"))
        assert state.trained_with_masks and state.use_masking
        assert (state.nonzero_reward_count, state.offline_step_count, loaded.replay_buffer.size()) == (65, 2, 66)
        assert state.default_n_steps == loaded.n_steps > 1
        assert not vars(loaded).keys() & {"_rewards_seen", "_logged_steps", "_default_n_steps", "_trained_with_masks"}
        with pytest.warns(UserWarning, match="action masks"):
            loaded.predict(0)


@pytest.mark.parametrize("name", PICKLED_ALGORITHMS)
def test_0_5_0_pickle_continues_identically(name):
    model = load_pickle(name)
    assert type(model) is PICKLED_ALGORITHMS[name]
    assert_continues_as_0_5_0(model, name)


@pytest.mark.parametrize("name", PICKLED_ALGORITHMS)
def test_0_5_0_pickle_survives_pickling(name):
    model = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(load_pickle(name)))))
    if name == "fastdqn":  # its ReLU was replaced after construction
        assert type(model.q_net.q_net[1]) is type(model.q_net_target.q_net[1]) is th.nn.Tanh
    assert_continues_as_0_5_0(model, name)


@pytest.mark.parametrize("name", PICKLED_ALGORITHMS)
def test_0_5_0_pickle_survives_saving(name):
    model = load_pickle(name)
    model.save_checkpoint(file := io.BytesIO())
    loaded = type(model).load(file, model.env, force_reset=False)
    np.testing.assert_array_equal(get_parameter_vector(loaded.policy), load_weights(f"{name}_saved"))
    assert (loaded._n_updates, loaded.replay_buffer.size()) == (model._n_updates, model.replay_buffer.size())


@pytest.mark.parametrize("name", ["fastdqn", "nespaql", "cql"])  # DQN has no Box actions
def test_dqn_loads_resaved_0_5_0_pickle(name):
    load_pickle(name).save(file := io.BytesIO())
    np.testing.assert_array_equal(get_parameter_vector(DQN.load(file).policy), load_weights(f"{name}_saved"))


def test_0_5_0_pickles_load_in_new_interpreter():
    code = "import pickle, sys; print(*(pickle.load(open(path, 'rb')).num_timesteps for path in sys.argv[1:]))"
    paths = [FIXTURES / f"{name}_0_5_0.pkl" for name in ("nespaql", "hbpaql", "cql", "fastdqn")]
    result = subprocess.run([sys.executable, "-c", code, *paths], check=True, stdout=subprocess.PIPE, text=True)
    assert result.stdout.split() == ["120"] * 4


def test_normalized_pickle_saves_again_with_statistics(tmp_path):
    model = pickle.loads((FIXTURES / "normalized_0_5_0.pkl").read_bytes())
    statistics = model.get_vec_normalize_env().obs_rms
    model.save(tmp_path / "model")
    (stage,) = FastDQN.load(tmp_path / "model")._run_state.loaded_inputs["stages"]
    np.testing.assert_array_equal(stage[2], statistics.mean)
    assert round(statistics.count) == 41 and pickle.loads(pickle.dumps(model)).replay_buffer.size() == 40
