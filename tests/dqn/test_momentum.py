"""Eq. 20 at the target sync, and the safeguard."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import LEARNERS, NoiseEnv, get_parameter_vector, with_dqn_defaults
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_accelq import CQL, HBPAQL, FastDQN, NesPAQL
from sb3_accelq.dqn.sync.safeguard import Safeguard, estimate_typical_reward
from sb3_accelq.experiments.reproduce.safeguard import compute_error_curve


def fill_parameters(network, value):
    for parameter in network.parameters():
        parameter.data.fill_(value)


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    ("algorithm", "betas", "expected"),
    [
        # P = 0.5, 1.25, 2.7; Q = P + 0.3 (Q - Q_previous) = 0.5, 1.25 + 0.15, 2.7 + 0.27
        (HBPAQL, {"beta2": 0.3}, [0.5, 1.4, 2.97]),
        # P = 0.5, 1.3, 2.82; Q = 0.5 + 0.1, 1.3 + 0.16 + 0.18, 2.82 + 0.304 + 0.312
        (NesPAQL, {"beta1": 0.2, "beta2": 0.3}, [0.6, 1.64, 3.436]),
    ],
)
def test_unguarded_update_matches_equation_20(learner, algorithm, betas, expected):
    settings = {"tau": 0.5, "safeguard": False, "learning_rate": 0, "target_update_interval": 10**6}
    model = with_dqn_defaults(algorithm)(
        "MlpPolicy", NoiseEnv(), policy_kwargs=LEARNERS[learner], **betas, **settings
    ).learn(8)
    fill_parameters(model.q_net_target, 0)
    for online, target in zip([1, 2, 4], expected, strict=True):
        fill_parameters(model.q_net, online)
        model.train(1)
        for _ in range(3):  # syncs with no training between them change nothing
            model.sync_target()
            np.testing.assert_allclose(get_parameter_vector(model.q_net_target), target, rtol=1e-6)


def test_target_edit_resets_momentum():
    settings = {"tau": 0.5, "beta1": 0.2, "beta2": 0.3, "safeguard": False, "target_update_interval": 20}
    model = with_dqn_defaults(NesPAQL)("MlpPolicy", NoiseEnv(), learning_starts=0, **settings).learn(100)
    model.learning_rate, model.target_update_interval = 0, 10**6
    fill_parameters(model.q_net_target, 0), fill_parameters(model.q_net, 1)
    model.train(1), model.sync_target()
    np.testing.assert_allclose(get_parameter_vector(model.q_net_target), 0.6, rtol=1e-6)


@pytest.mark.parametrize("algorithm", [HBPAQL, NesPAQL, CQL])
def test_train_without_learn_updates_target(algorithm):
    settings = {"gamma": 0.8, "learning_rate": 0.01, "target_update_interval": 100, "seed": 0}
    model = with_dqn_defaults(algorithm)("MlpPolicy", CycleEnv(), policy_kwargs={"net_arch": []}, **settings)
    for state in range(4):
        model.replay_buffer.add([state], [(state + 1) % 4], [0], [1.0], [False], [{}])
    model.train(3000, 16)
    np.testing.assert_allclose(model.q_net(th.arange(4)).detach(), 5, atol=0.1)


def test_zero_momentum_matches_fast_dqn():
    settings = {"tau": 0.9, "target_update_interval": 40, "learning_starts": 0, "seed": 0}
    baseline = FastDQN("MlpPolicy", NoiseEnv(), **settings).learn(400)
    model = with_dqn_defaults(NesPAQL)("MlpPolicy", NoiseEnv(), beta1=0, beta2=0, safeguard=False, **settings).learn(
        400
    )
    np.testing.assert_allclose(get_parameter_vector(model.policy), get_parameter_vector(baseline.policy), atol=1e-5)


@pytest.mark.parametrize("algorithm", [HBPAQL, NesPAQL])
def test_momentum_nonzero_with_zoo_cartpole_schedule(algorithm):
    momentum_ratios = []

    class RecordingAlgorithm(algorithm):
        def sync_target(self):
            before, online = get_parameter_vector(self.q_net_target), get_parameter_vector(self.q_net)
            super().sync_target()
            if (after := get_parameter_vector(self.q_net_target)).tolist() != before.tolist():
                polyak_result = before + 0.9 * (online - before)
                momentum_ratios.append(np.linalg.norm(after - polyak_result) / np.linalg.norm(polyak_result - before))

    schedule = {
        "target_update_interval": 10,
        "train_freq": 256,
        "gradient_steps": 128,
        "learning_starts": 1000,
        "auto_scale": False,
    }
    model = RecordingAlgorithm(
        "MlpPolicy", "CartPole-v1", learning_rate=2.3e-3, batch_size=64, seed=0, **schedule
    ).learn(4096)
    assert len(momentum_ratios) == 12
    assert sum(ratio > 0.1 for ratio in momentum_ratios) >= 4
    logged = model.logger.name_to_value
    assert 0.3 < logged["train/momentum_accepted"] <= 1
    assert logged["train/bellman_residual"] > 0 and logged["train/mean_abs_q"] > 1


class BatchNormExtractor(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.flatten = th.nn.BatchNorm1d(5)


def test_batch_norm_statistics_copied():
    policy_kwargs = {"features_extractor_class": BatchNormExtractor}
    model = with_dqn_defaults(NesPAQL)(
        "MlpPolicy", NoiseEnv(), safeguard=False, target_update_interval=20, policy_kwargs=policy_kwargs
    )
    model.learn(220).sync_target()
    online, target = (network.features_extractor.flatten for network in (model.q_net, model.q_net_target))
    assert online.running_var.max() < 0.9
    assert th.equal(online.running_var, target.running_var) and th.equal(online.running_mean, target.running_mean)


class CycleEnv(gym.Env):
    """A cycle of four states, on which the paper's rule diverges even with an exact operator."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state = (self.state + 1) % 4
        return self.state, float(self.state == 0), False, False, {}


def create_cycle_model(env, **kwargs):
    settings = {"gradient_steps": 40, "target_update_interval": 4, "gamma": 0.95, "seed": 0}
    return with_dqn_defaults(NesPAQL)(
        "MlpPolicy", env, learning_rate=0.3, policy_kwargs={"net_arch": []}, **settings, **kwargs
    )


def measure_cycle_errors(model, round_count):
    """Return the maximum absolute error against Q* after every 40 steps."""
    optimal = 0.95 ** np.arange(3, -1, -1) / (1 - 0.95**4)
    values = [
        model.learn(40, reset_num_timesteps=False).q_net(th.arange(4)).detach().numpy() for _ in range(round_count)
    ]
    return np.abs(np.squeeze(values) - optimal).max(1)


def test_safeguard_converges_where_unguarded_diverges():
    """The runs differ only in `safeguard`. Adam's step size bounds the unguarded run's error."""
    guarded, unguarded = (
        measure_cycle_errors(create_cycle_model(CycleEnv(), learning_starts=32, safeguard=is_enabled), 16)
        for is_enabled in (True, False)
    )
    assert guarded.argmax() == 0 and guarded[-1] < 0.2
    assert unguarded[8:].max() > unguarded[0] > 3


def test_safeguard_total_excess_limit():
    def check_excesses(safeguard, excesses):
        for excess in excesses:
            accepted, safeguard = safeguard.check_residual(0.0, lambda excess=excess: -excess)
            yield accepted

    assert list(check_excesses(Safeguard(), [-1.0, 0.01])) == [1, 0]  # before any reward
    assert list(check_excesses(Safeguard().advance_bound(10.0, 0.9), [0.6, 0.6, -5.0, 0.6, 0.3, 0.3])) == [
        1,
        0,
        1,
        0,
        1,
        0,
    ]
    accepted, safeguard = Safeguard(10.0, 10.0, 0.9).advance_bound(20.0, 0.9).check_residual(1.0, lambda: 0.0)
    assert accepted and safeguard.total_excess == pytest.approx(1.9)


def test_safeguard_accepts_sparse_reward_propagation(monkeypatch):
    """While a reward propagates, a correct momentum step has a larger residual than the Polyak step."""
    results, check_residual = [], Safeguard.check_residual
    monkeypatch.setattr(Safeguard, "check_residual", lambda *args: results.append(check_residual(*args)) or results[-1])
    compute_error_curve(NesPAQL, 0, 5)
    assert [accepted for accepted, _ in results] == [True] * 5


def test_bound_contracts_and_grows_with_reward():
    safeguard, bounds = Safeguard(), []
    for reward, contraction in [(0, 0.5), (2, 0.5), (2, 0.5), (3, 0.5), (1, 1.0)]:
        safeguard = safeguard.advance_bound(reward, contraction)
        bounds.append(safeguard.bound)
    assert bounds == pytest.approx([0, 2, 1, 1.5, 1.4985])


@pytest.mark.parametrize(
    ("rewards", "max_reward", "expected"),
    [([0, 0, 0], 5, 5), ([0, 0, 0, 1], 1, 1), ([-100, 1, -2, 0], 100, 2), ([3], 1, 1)],
)
def test_typical_reward_ignores_zeros_and_outliers(rewards, max_reward, expected):
    assert estimate_typical_reward(np.array(rewards, np.float32), max_reward) == expected


class OutlierCycleEnv(CycleEnv):
    """Gives reward 1 per cycle, and 1,000 once from a state that is never revisited."""

    observation_space = gym.spaces.Discrete(5)
    has_emitted_outlier = False

    def reset(self, *, seed=None, options=None):
        self.state = 0 if self.has_emitted_outlier else 4
        return self.state, {}

    def step(self, action):
        if self.has_emitted_outlier:
            return super().step(action)
        self.has_emitted_outlier = True
        return 4, 1000.0, True, False, {}


def test_outlier_reward_does_not_loosen_safeguard():
    """A bound scaled by the outlier would let the error grow to four times its initial value."""
    model = create_cycle_model(OutlierCycleEnv(), learning_starts=200)
    errors = measure_cycle_errors(model, 13)
    assert model._trainer.divergence_detector.max_reward == 1000
    assert errors[5:].max() < errors[4] and errors[-1] < 0.5  # training starts after round 5
