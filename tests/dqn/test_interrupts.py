"""Signals and exceptions at any point leave a consistent model and a checkpoint."""

import contextlib
import signal

import gymnasium as gym
import numpy as np
import pytest
from helpers import CounterEnv, assert_consecutive_transitions
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_accelq import CQL, CheckpointCallback, DivergenceError, FastDQN, NesPAQL, interrupts

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class FailingEnv(CounterEnv):
    def __init__(self, error, failing_step=70):
        super().__init__()
        self.error, self.failing_step, self.total_steps = error, failing_step, 0

    def step(self, action):
        result, self.total_steps = super().step(action), self.total_steps + 1
        if self.total_steps == self.failing_step:
            raise self.error
        return result


@contextlib.contextmanager
def interrupt_after(seconds):
    previous_handler = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_PROF, seconds)
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)


@pytest.mark.parametrize(("algorithm", "width"), [(NesPAQL, 1), (CQL, 400)])
def test_random_interrupts_keep_state_consistent(algorithm, width):
    """A width of 400 is stored as shared frames."""
    model = algorithm("MlpPolicy", CounterEnv(width), learning_starts=8, prioritized_replay=True, seed=0).learn(100)
    for seconds in np.random.default_rng(0).uniform(0.001, 0.008, 60):
        with interrupt_after(seconds):
            model.learn(10**6, reset_num_timesteps=False)
        assert model.replay_buffer.size() == model.num_timesteps == model._n_calls
        assert {float(state["step"]) for state in model.policy.optimizer.state.values()} == {model._n_updates}
    assert np.count_nonzero(model.replay_buffer.priorities.leaves) == model.num_timesteps > 200
    assert_consecutive_transitions(model)


def test_interrupted_sampling_raises_only_keyboard_interrupt():
    buffer, sample_count = NesPAQL("MlpPolicy", CounterEnv()).learn(600).replay_buffer, 0
    for _ in range(60):
        with interrupt_after(0.001):  # which suppresses no SystemError
            while True:
                sample_count += len(buffer.sample(2).rewards)
    assert sample_count > 0


def test_interrupt_stops_long_train_call():
    model = FastDQN("MlpPolicy", CounterEnv(), seed=0).learn(120)
    with interrupt_after(0.02):
        model.train(10**9, 32)
    assert {float(state["step"]) for state in model.policy.optimizer.state.values()} == {model._n_updates}


def test_guard_defers_until_poll_and_yields_to_repeated_sigint(monkeypatch):
    with interrupts.SignalGuard() as guard:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            guard.poll()
        with pytest.raises(KeyboardInterrupt):
            guard.call_interruptible(signal.raise_signal, signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        monkeypatch.setattr(interrupts, "FORCE_DELAY", 0.0)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError, SystemExit])
def test_env_exception_saves_checkpoint_and_restarts_episode(error, tmp_path):
    model = NesPAQL("MlpPolicy", FailingEnv(error), learning_starts=20)
    with pytest.raises(error):
        model.learn(200, CheckpointCallback(tmp_path / "run"))
    loaded = NesPAQL.load(tmp_path / "run", CounterEnv())
    assert loaded.num_timesteps == loaded.replay_buffer.size() == 69
    assert_consecutive_transitions(model.learn(50, reset_num_timesteps=False))


def test_store_exception_restarts_episode():
    def store_or_raise(*args):
        if model.num_timesteps == 5:
            raise RuntimeError("failed store")
        FastDQN._store_transition(model, *args)

    model = FastDQN("MlpPolicy", CounterEnv())
    model._store_transition = store_or_raise
    with pytest.raises(RuntimeError, match="failed store"):
        model.learn(20)
    assert_consecutive_transitions(model.learn(20, reset_num_timesteps=False))


def test_callback_exception_loses_no_transition(tmp_path):
    def raise_at_step_30(*_):
        if model.num_timesteps == 30:
            raise KeyboardInterrupt
        return True

    model = NesPAQL("MlpPolicy", CounterEnv())
    with pytest.raises(KeyboardInterrupt):
        model.learn(200, [ConvertCallback(raise_at_step_30), CheckpointCallback(tmp_path / "run")])
    assert NesPAQL.load(tmp_path / "run", CounterEnv()).replay_buffer.size() == 30
    assert_consecutive_transitions(model.learn(50, reset_num_timesteps=False))


def test_non_finite_reward_saves_checkpoint(tmp_path):
    env = gym.wrappers.TransformReward(CounterEnv(), lambda reward: np.nan if env.unwrapped.count == 9 else reward)
    with pytest.raises(DivergenceError):
        NesPAQL("MlpPolicy", env).learn(200, CheckpointCallback(tmp_path / "run"))
    assert NesPAQL.load(tmp_path / "run", CounterEnv()).replay_buffer.size() == 8


def test_interrupt_keeps_worker_pipes_in_order():
    env = make_vec_env(CounterEnv, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    with contextlib.closing(env):
        model = FastDQN("MlpPolicy", env, learning_starts=10**9).learn(10)
        for _ in range(15):
            with interrupt_after(0.002):
                model.learn(10**6, reset_num_timesteps=False)
    assert_consecutive_transitions(model)


def test_n_step_buffer_returns_stop_at_restart():
    env = FailingEnv(KeyboardInterrupt, failing_step=5)
    model = FastDQN("MlpPolicy", env, replay_buffer_class=NStepReplayBuffer, n_steps=3)
    with pytest.raises(KeyboardInterrupt):
        model.learn(20)
    batch = model.learn(20, reset_num_timesteps=False).replay_buffer.sample(500)
    assert set((batch.next_observations - batch.observations).ravel().tolist()) == {1, 2, 3}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: VecNormalize(make_vec_env(lambda: env))])
@pytest.mark.parametrize("between_calls", [False, True])
def test_evaluation_on_training_env_stores_valid_transitions(wrap, between_calls):
    env = wrap(Monitor(CounterEnv()))
    model = NesPAQL("MlpPolicy", env, learning_starts=10**6)
    for _ in range(3):
        callback = None if between_calls else EvalCallback(env, eval_freq=7, n_eval_episodes=1, verbose=0)
        model.learn(16, callback, reset_num_timesteps=False)
        if between_calls:
            evaluate_policy(model, env, 1)
    assert model.replay_buffer.size() >= 42
    assert_consecutive_transitions(model)
