"""Checkpoints of training processes that receive SIGKILL or SIGTERM."""

import multiprocessing
import signal
import time

import numpy as np
import pytest
from helpers import MaskedNoiseEnv, NoiseEnv
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_accelq import CheckpointCallback, NesPAQL

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def load_or_create_model(path):
    env = VecNormalize(make_vec_env(NoiseEnv))
    if path.exists():
        return NesPAQL.load(path, env)
    return NesPAQL("MlpPolicy", env, learning_starts=0, target_update_interval=50, prioritized_replay=True, seed=0)


def start_training_process(path, save_freq, steps=1):
    """Start a process that trains indefinitely, and wait until it has taken `steps` steps."""
    context = multiprocessing.get_context("fork")
    step_count = context.RawValue("q")

    class StepCountingCallback(CheckpointCallback):
        def _on_step(self):
            step_count.value += 1
            return True

    process = context.Process(
        target=lambda: load_or_create_model(path).learn(10**9, StepCountingCallback(path, save_freq), None, "", False)
    )
    process.start()
    while step_count.value < steps:
        assert process.is_alive()
        time.sleep(0.002)
    return process


def validate_checkpoint(path):
    """Assert that all parts of the checkpoint are from the same step, and return that step."""
    model = load_or_create_model(path)
    steps = model.num_timesteps
    assert model.replay_buffer.size() == steps == np.count_nonzero(model.replay_buffer.priorities.leaves)
    assert round(model.env.ret_rms.count) == steps
    assert {float(state["step"]) for state in model.policy.optimizer.state.values()} == {model._n_updates}
    return steps


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "run.zip"
    load_or_create_model(path).learn(200, CheckpointCallback(path))
    load_or_create_model(path).learn(200)  # compiles every kernel before the forks
    return path


@pytest.mark.parametrize("kill_count", [11, pytest.param(50, marks=pytest.mark.slow)])
def test_sigkill_loses_no_checkpoint(path, kill_count):
    rng, steps, interrupted_save_count = np.random.default_rng(0), [200], 0
    for kill_index in range(kill_count):
        process = start_training_process(path, 100, rng.integers(1, 300))
        while kill_index % 2 == 0 and not any(path.parent.glob(".*.draft")):
            assert process.is_alive()
        process.kill()
        process.join()
        interrupted_save_count += any(path.parent.glob(".*.draft"))
        steps.append(validate_checkpoint(path))
    assert steps == sorted(steps) and steps[-1] > 200 and interrupted_save_count
    assert len(list(path.parent.iterdir())) <= 2


def test_sigterm_saves_and_exits(path):
    process = start_training_process(path, 10**9)
    process.terminate()
    process.join()
    assert process.exitcode == 128 + signal.SIGTERM and validate_checkpoint(path) > 200


def test_learn_restores_sigterm_handler(path):
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.parametrize("signalled", [True, False])
@pytest.mark.parametrize("env_class", [NoiseEnv, MaskedNoiseEnv])
def test_terminated_workers_lose_no_checkpoint(env_class, signalled, tmp_path):
    def terminate_workers(*_):
        if model.num_timesteps == 202:
            if signalled:
                signal.raise_signal(signal.SIGTERM)
            for worker in env.processes:
                worker.terminate(), worker.join()
        return True

    env = make_vec_env(env_class, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    model = NesPAQL("MlpPolicy", env, train_freq=4)
    with pytest.raises(SystemExit if signalled else (EOFError, ConnectionError), match="143" if signalled else None):
        model.learn(1000, [CheckpointCallback(tmp_path / "run"), ConvertCallback(terminate_workers)])
    assert NesPAQL.load(tmp_path / "run", make_vec_env(env_class, 2)).replay_buffer.size() >= 100
