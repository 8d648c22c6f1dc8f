"""A linear learner stays consistent after a KeyboardInterrupt or an exception from the env."""

import io
import math
import signal

import gymnasium as gym
import numpy as np
import pytest

from sb3_accelq import linear, tabular
from sb3_accelq.envs.counterexamples import StarEnv

requires_setitimer = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="setitimer is POSIX only")


class FailingEnv(gym.Env):
    """Cycles through three states, with the state as the reward. Step 6 raises `error`."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(1)

    def __init__(self, error):
        self.error, self.step_count = error, 0

    def reset(self, *, seed=None, options=None):
        return self.step_count % 3, {}

    def step(self, action):
        self.step_count += 1
        if self.step_count == 6:
            raise self.error
        return self.step_count % 3, (self.step_count - 1) % 3, False, self.step_count == 2, {}


def interrupt_repeatedly(function, count):
    """Call `function` in a loop, and yield after each of `count` KeyboardInterrupts at random times."""
    function()
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-4, 1e-3, count):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(10_000):
                    function()
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_env_exception_stores_no_partial_transition(error):
    settings = {"gamma": 0, "decay_steps": math.inf, "replay": True, "buffer_size": 4, "seed": 0}
    model = linear.QLearning(FailingEnv(error), learning_rate=1, **settings)
    with pytest.raises(error):
        model.learn(100)
    assert (model.num_timesteps, model.n_updates, model.episode_returns) == (5, 5, [1])
    model.buffer_size = 1000  # keeps the row that the failed step would have overwritten
    for _ in range(40):
        weights = model.learn(1).weights
        assert ((weights == [0, 1, 2]) | (weights == 0)).all()


def test_env_exception_does_not_skip_rollback():
    class FailingStar(StarEnv):
        def step(self, action):
            if np.abs(model.q_values(np.arange(7))).max() > 30:  # over twice the norm of the initial weights
                raise OSError
            return super().step(action)

    model = linear.CoupledQ(FailingStar(), learning_rate=1, tau=1, decay_steps=math.inf, seed=0)
    with pytest.raises(OSError):
        model.learn(1000)
    assert model.whitening < 1


@requires_setitimer
@pytest.mark.parametrize("wrapper", [lambda env: env, gym.Wrapper], ids=["compiled", "python"])
def test_sigint_keeps_learner_consistent(wrapper):
    model = linear.CoupledQ(wrapper(gym.make("AccelQ/ThetaTwoTheta-v0")), whitening=0, seed=0)
    for _ in interrupt_repeatedly(lambda: model.learn(3), 300):
        assert model.num_timesteps == model.n_updates == len(model.episode_returns)  # episodes have one step
    model.save(file := io.BytesIO())
    np.testing.assert_array_equal(linear.CoupledQ.load(file).weights, model.weights)


@requires_setitimer
def test_sigint_in_tabular_learn_raises_keyboard_interrupt():
    env = gym.make("AccelQ/ThetaTwoTheta-v0")
    list(interrupt_repeatedly(lambda: tabular.learn(env, total_timesteps=1, reuse=False), 200))
