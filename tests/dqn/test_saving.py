"""Exact resume, atomic saves, and exchange of files with stock DQN."""

import errno
import io
import os
import pickle
import random
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ALGORITHMS, LEARNERS, MIXED, NoiseEnv, get_parameter_vector
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import CheckpointCallback as SB3CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_accelq import CheckpointCallback, FastDQN, NesPAQL
from sb3_accelq.replay import serialization as buffer_serialization

SETTINGS = {"learning_starts": 30, "target_update_interval": 24, "buffer_size": 100, "learning_rate": 3e-3, "seed": 0}
SETTINGS |= {"train_freq": 4, "batch_size": 32}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("options", [{}, {"prioritized_replay": True, "n_steps": 3, "double_q": True}])
@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.subsample(2)
def test_resumed_run_matches_uninterrupted_run(algorithm, learner, options, n_envs, tmp_path):
    def train_first_half():
        env = make_vec_env(NoiseEnv, n_envs)
        return algorithm("MlpPolicy", env, policy_kwargs=LEARNERS[learner], **SETTINGS, **options).learn(160)

    uninterrupted = train_first_half().learn(160, reset_num_timesteps=False)
    saved = train_first_half()
    saved.save(tmp_path / "model")
    saved.save_replay_buffer(tmp_path / "buffer")
    np.random.seed(5), th.manual_seed(5), random.seed(5)
    resumed = algorithm.load(tmp_path / "model", saved.env, force_reset=False)
    resumed.load_replay_buffer(tmp_path / "buffer")
    resumed.learn(160, reset_num_timesteps=False)
    assert (get_parameter_vector(resumed.q_net_target) != get_parameter_vector(saved.q_net_target)).any()
    np.testing.assert_array_equal(get_parameter_vector(resumed.policy), get_parameter_vector(uninterrupted.policy))
    np.testing.assert_array_equal(resumed.replay_buffer.actions, uninterrupted.replay_buffer.actions)


def test_checkpoint_resumes_normalized_cnn_run_exactly(tmp_path):
    def train_first_half():
        env = VecNormalize(make_vec_env(lambda: NoiseEnv(spaces.Box(0, 255, (2, 36, 36), np.uint8))), norm_obs=False)
        return NesPAQL("CnnPolicy", env, **SETTINGS).learn(60)

    uninterrupted, saved = train_first_half().learn(60, reset_num_timesteps=False), train_first_half()
    saved.save_checkpoint(tmp_path / "run")
    resumed = NesPAQL.load(tmp_path / "run", VecNormalize(saved.env.venv, norm_obs=False), force_reset=False)
    np.testing.assert_array_equal(
        get_parameter_vector(resumed.learn(60, reset_num_timesteps=False).policy),
        get_parameter_vector(uninterrupted.policy),
    )
    with pytest.raises(ValueError, match="VecNormalize"):
        NesPAQL.load(tmp_path / "run", saved.env.venv)


def test_resume_without_buffer_refills_before_training(tmp_path):
    NesPAQL("MlpPolicy", NoiseEnv(), **SETTINGS | {"learning_starts": 80}).learn(200).save(tmp_path / "model")
    model = NesPAQL.load(tmp_path / "model", NoiseEnv())
    update_count, counts = model._n_updates, []
    model.learn(400, lambda *_: counts.append(model._n_updates) or True, reset_num_timesteps=False)
    assert counts[79] == update_count < counts[87]


def test_threaded_training_matches_serial_training():
    def train_model(seed):
        algorithm, learner = ALGORITHMS[seed % 4], list(LEARNERS.values())[seed // 4]
        return get_parameter_vector(
            algorithm("MlpPolicy", NoiseEnv(), policy_kwargs=learner, **SETTINGS | {"seed": seed}).learn(200).policy
        )

    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal(list(pool.map(train_model, range(8))), list(map(train_model, range(8))))


@pytest.mark.parametrize("method", ["save", "save_replay_buffer", "save_checkpoint"])
@pytest.mark.parametrize("fault", ["unpicklable", "full disk"])
def test_failed_save_keeps_previous_file(method, fault, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model, path = NesPAQL("MlpPolicy", NoiseEnv(), **SETTINGS).learn(60), tmp_path / "file.bin"
    getattr(model, method)(path)
    before = path.read_bytes()
    model.learn(20)
    if fault == "unpicklable":
        model.lock = model.replay_buffer.lock = threading.Lock()
    else:
        monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises((TypeError, OSError)):
        getattr(model, method)(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("n_steps", [1, 3])
def test_files_round_trip_through_dqn(algorithm, n_steps, tmp_path):
    model, buffer = tmp_path / "model", tmp_path / "buffer"
    stock = DQN("MlpPolicy", NoiseEnv(), n_steps=n_steps, **SETTINGS).learn(60)
    stock.save(model)
    stock.save_replay_buffer(buffer)
    loaded = algorithm.load(model, NoiseEnv(), gamma=0.5)
    loaded.load_replay_buffer(buffer)
    np.testing.assert_array_equal(get_parameter_vector(loaded.policy), get_parameter_vector(stock.policy))
    np.testing.assert_array_equal(loaded.replay_buffer.observations, stock.replay_buffer.observations)
    assert (loaded.replay_buffer.n_steps, loaded.replay_buffer.gamma) == (n_steps, 0.5)
    loaded.learn(40, reset_num_timesteps=False).save(model)
    reloaded_dqn = DQN.load(model, NoiseEnv())
    np.testing.assert_array_equal(get_parameter_vector(reloaded_dqn.policy), get_parameter_vector(loaded.policy))
    reloaded_dqn.learn(40)
    steps = {float(state["step"]) for state in reloaded_dqn.policy.optimizer.state.values()}
    assert steps == {reloaded_dqn._n_updates} and reloaded_dqn._n_updates > loaded._n_updates > stock._n_updates


class ExtraModulesDQN(FastDQN):
    def _setup_model(self):
        super()._setup_model()
        self.head, self.temperature = th.nn.Linear(2, 2), th.rand(3)

    def _get_torch_save_params(self):
        return [*super()._get_torch_save_params()[0], "head"], ["temperature"]


def test_load_restores_subclass_modules_and_tensors(tmp_path):
    model = ExtraModulesDQN("MlpPolicy", NoiseEnv())
    model.save(tmp_path / "model")
    loaded = ExtraModulesDQN.load(tmp_path / "model")
    th.testing.assert_close((loaded.head.weight, loaded.temperature), (model.head.weight, model.temperature))


def test_load_detects_corrupted_weights(tmp_path):
    model = FastDQN("MlpPolicy", NoiseEnv())
    model.save(path := tmp_path / "model.zip")
    data = bytearray(path.read_bytes())
    data[data.index(next(model.q_net.parameters()).detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"Cannot load .*CRC"):
        FastDQN.load(path)


def test_load_keeps_global_rng_state(tmp_path):
    NesPAQL("MlpPolicy", NoiseEnv(), seed=0).save(tmp_path / "model")
    np.random.seed(7), th.manual_seed(7)
    NesPAQL.load(tmp_path / "model")
    assert np.random.random() == np.random.RandomState(7).random()
    assert th.rand(1) == th.rand(1, generator=th.Generator().manual_seed(7))


def test_load_error_names_invalid_file(tmp_path):
    model = FastDQN("MlpPolicy", NoiseEnv(), **SETTINGS).learn(60)
    model.save(tmp_path / "model.zip")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    for name in ("model.zip", "buffer.pkl"):
        (tmp_path / f"truncated-{name}").write_bytes((tmp_path / name).read_bytes()[:-300])
    PPO("MlpPolicy", NoiseEnv()).save(tmp_path / "ppo.zip")
    (tmp_path / "list.pkl").write_bytes(pickle.dumps([1]))
    (tmp_path / "empty.zip").touch()
    for path in tmp_path.iterdir():
        for load, valid_name in ((FastDQN.load, "model.zip"), (model.load_replay_buffer, "buffer.pkl")):
            if path.name != valid_name:
                with pytest.raises(ValueError, match=f"Cannot load .*{path.name}"):
                    load(path)
    assert model.replay_buffer.size() == 60


def test_load_rejects_newer_format(tmp_path, monkeypatch):
    model = FastDQN("MlpPolicy", NoiseEnv(), **SETTINGS).learn(60)
    model.save(tmp_path / "old.zip")
    with zipfile.ZipFile(tmp_path / "old.zip") as old, zipfile.ZipFile(tmp_path / "new.zip", "w") as new:
        for name in old.namelist():
            new.writestr(name, "99" if name == "accelq/version" else old.read(name))
    with monkeypatch.context() as patch:
        patch.setattr(buffer_serialization, "FORMAT_VERSION", 99)
        model.save_replay_buffer(tmp_path / "new.pkl")
    for load, name in ((FastDQN.load, "new.zip"), (model.load_replay_buffer, "new.pkl")):
        with pytest.raises(ValueError, match=r"format 99.*Upgrade sb3_accelq"):
            load(tmp_path / name)


@pytest.mark.parametrize("method", ["save", "save_checkpoint"])
@pytest.mark.parametrize("stream_type", ["write-only", "pipe"])
def test_save_to_unseekable_stream(method, stream_type, tmp_path):
    model, path = NesPAQL("MlpPolicy", NoiseEnv(), **SETTINGS).learn(60), tmp_path / "model.zip"
    reader, writer = os.pipe() if stream_type == "pipe" else (None, path)
    with ThreadPoolExecutor(1) as pool, open(writer, "wb") as file:
        if reader:
            pool.submit(lambda: path.write_bytes(os.fdopen(reader, "rb").read()))
        getattr(model, method)(file)
    np.testing.assert_array_equal(get_parameter_vector(NesPAQL.load(path).policy), get_parameter_vector(model.policy))


@pytest.mark.parametrize("method", ["save", "save_replay_buffer", "save_checkpoint"])
def test_save_keeps_write_protected_file(method, tmp_path):
    (path := tmp_path / "kept.bin").write_bytes(b"previous")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="write-protected"):
        getattr(FastDQN("MlpPolicy", NoiseEnv()), method)(path)
    assert path.read_bytes() == b"previous"


@pytest.mark.parametrize(
    "callback", [lambda directory: CheckpointCallback(directory / "run"), partial(SB3CheckpointCallback, 10)]
)
@pytest.mark.parametrize("fault", ["unpicklable", "no directory", "full disk"])
def test_failing_save_raises_before_training(callback, fault, tmp_path, monkeypatch):
    model, callback = FastDQN("MlpPolicy", NoiseEnv()), callback(tmp_path / "directory")
    if fault == "unpicklable":
        model.lock = threading.Lock()
    elif fault == "no directory":
        (tmp_path / "directory").touch()
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises((ValueError, OSError), match=r"lock|directory"):
        model.learn(200, callback)
    assert model.num_timesteps == 0


def test_unpicklable_model_warns_before_training():
    with pytest.warns(UserWarning, match="learning_rate cannot be pickled"):
        FastDQN("MlpPolicy", NoiseEnv(), learning_rate=partial(lambda lock, _: 1e-3, threading.Lock())).learn(4)


@pytest.mark.parametrize("part", ["policy", "q_net"])
def test_compiled_model_saves_plain_keys(part):
    model = FastDQN("MlpPolicy", NoiseEnv(), **SETTINGS)
    setattr(model, part, th.compile(getattr(model, part), backend="eager"))
    model.learn(40).save(file := io.BytesIO())
    np.testing.assert_array_equal(get_parameter_vector(DQN.load(file).policy), get_parameter_vector(model.policy))


def save_as_python_3_7(model, path):
    model.save(file := io.BytesIO())
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, "- Python: 3.7.1" if name == "system_info.txt" else old.read(name))
    return path


@pytest.mark.parametrize("algorithm", [FastDQN, DQN])
def test_load_skips_bytecode_of_other_python(algorithm, tmp_path):
    model = algorithm(
        "MlpPolicy", NoiseEnv(), learning_rate=lambda progress_remaining: 1e-3 * progress_remaining, buffer_size=50
    )
    path = save_as_python_3_7(model, tmp_path / "model.zip")
    with pytest.warns(UserWarning, match=r"learning_rate holds code of Python 3\.7"):
        loaded = FastDQN.load(path, NoiseEnv())
    np.testing.assert_array_equal(get_parameter_vector(loaded.policy), get_parameter_vector(model.policy))
    with pytest.raises(ValueError, match="learning_rate"):
        loaded.learn(4)
    assert FastDQN.load(path, NoiseEnv(), learning_rate=0.5).learn(4).lr_schedule(1) == 0.5
    model = algorithm("MlpPolicy", NoiseEnv(), buffer_size=50, policy_kwargs={"activation_fn": lambda: th.nn.Tanh()})
    with pytest.raises(ValueError, match=r"policy_kwargs holds code of Python 3\.7"):
        FastDQN.load(save_as_python_3_7(model, path))


@pytest.mark.filterwarnings("error")
def test_options_unsupported_by_dqn_round_trip(tmp_path):
    settings = {"n_steps": 3, "optimize_memory_usage": True, "buffer_size": 50}
    model = FastDQN("MultiInputPolicy", NoiseEnv(MIXED), **settings).learn(8)
    model.save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as saved:
        assert b"sb3_accelq" not in saved.read("data")
    np.testing.assert_array_equal(
        get_parameter_vector(DQN.load(tmp_path / "model", model.env).learn(8).policy),
        get_parameter_vector(model.policy),
    )
    loaded = FastDQN.load(tmp_path / "model")
    assert {name: getattr(loaded, name) for name in settings} == settings
    assert FastDQN.load(tmp_path / "model", n_steps=2).n_steps == 2
