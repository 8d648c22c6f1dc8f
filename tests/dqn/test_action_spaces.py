"""MultiDiscrete, MultiBinary and Box actions, encoded jointly or as branches."""

import copy
import io
import itertools

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from helpers import ALGORITHMS, NoiseEnv, fix_sampled_batch, get_parameter_vector, sample_batch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_accelq import CQL, FastDQN, NesPAQL

pytestmark = pytest.mark.bounds
SIZES = [3, 4, 6]
BRANCHED, JOINT = spaces.MultiDiscrete(SIZES, start=[0, -2, 7]), spaces.MultiDiscrete([2, 3])
SPACES = [
    BRANCHED,
    JOINT,
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [0, -9]]),
    spaces.MultiBinary(3),
    spaces.MultiBinary((2, 4)),
    spaces.Box(-2, 2, (1,)),
    spaces.Box(0.1, 0.7, ()),
    spaces.Box(np.array([[0.1, -5], [3, 3]]), np.array([[0.7, 5], [3, 4]]), dtype=np.float64),
    spaces.Box(0, 1, (7,), np.int32),
]


class LinearRewardEnv(NoiseEnv):
    """The reward is the action's first dimension minus the sum of the others."""

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)), action
        self.steps += 1
        first, *others = np.ravel(action).astype(float)
        return self.observation_space.sample(), first - sum(others), True, False, {}


class MaskedLinearRewardEnv(LinearRewardEnv):
    def action_masks(self):
        return np.concatenate([np.arange(n) != self.np_random.integers(n) for n in self.action_space.nvec])


def get_bounds(space):
    if isinstance(space, spaces.Box):
        return space.low, space.high
    low = getattr(space, "start", np.zeros(space.shape))
    return low, low + getattr(space, "nvec", 2) - 1


@pytest.mark.parametrize("index", range(len(SPACES)))
def test_learn_save_predict_per_space(index):
    space, algorithm = SPACES[index], ALGORITHMS[index % 4]
    settings = {"learning_rate": 0.01, "learning_starts": 100, "exploration_final_eps": 0.5, "seed": 0}
    model = algorithm(
        "MlpPolicy", make_vec_env(lambda: LinearRewardEnv(None, space), 2), train_freq=1, **settings
    ).learn(700)
    model.save_checkpoint(file := io.BytesIO())
    loaded, (low, high) = algorithm.load(file, model.env), get_bounds(space)
    optimal, observation = np.append(high.flat[0], low.flat[1:]).reshape(space.shape), np.zeros(5, np.float32)
    for predictor in (loaded, loaded.policy):
        action = predictor.predict(observation, deterministic=True)[0]
        assert action.dtype == space.dtype and action.shape == space.shape
        np.testing.assert_array_equal(action, optimal)
    assert loaded.predict(np.zeros((4, 5)))[0].shape == (4, *space.shape)
    np.testing.assert_array_equal(loaded.replay_buffer.actions, model.replay_buffer.actions)


@pytest.mark.parametrize(("dueling", "double_q"), list(itertools.product([False, True], repeat=2)))
def test_branched_gradient_matches_autograd(every_learner, dueling, double_q):
    class NonTerminatingEnv(MaskedLinearRewardEnv):
        def step(self, action):
            return *super().step(action)[:2], False, False, {}

    settings = {"double_q": double_q, "advantage_learning": 0.5, "prioritized_replay": True, "n_steps": 2, "seed": 0}
    settings |= {"learning_rate": 0.01, "max_grad_norm": 1e9, "policy_kwargs": {"dueling": dueling, "net_arch": [9]}}
    model = FastDQN("MlpPolicy", NonTerminatingEnv(None, BRANCHED), device=every_learner, **settings).learn(160)
    batch = sample_batch(model, 20, 0.5)
    online, target = (copy.deepcopy(network.q_net[:3]).cpu() for network in (model.q_net, model.q_net_target))

    def compute_branches(network, observation):
        outputs = network(th.tensor(observation))
        return [each + (outputs[-1] - each.mean()) * dueling for each in outputs[: sum(SIZES)].split(SIZES)]

    def select_greedy(values, masks):
        legal = np.split(masks, np.cumsum(SIZES)[:-1])
        return [
            max(np.flatnonzero(mask), key=each.tolist().__getitem__) for each, mask in zip(values, legal, strict=True)
        ]

    def gather_mean(values, levels):
        return sum(each[level] for each, level in zip(values, levels, strict=True)) / 3

    loss = 0
    online.zero_grad()
    for row, next_observation in enumerate(batch.next_observations):
        q_values, next_q_values = (
            compute_branches(online, batch.observations[row]),
            compute_branches(target, next_observation),
        )
        next_actions = select_greedy(
            compute_branches(online, next_observation) if double_q else next_q_values, batch.next_masks[row]
        )
        taken = gather_mean(q_values, batch.actions[row] - BRANCHED.start)
        td_target = batch.rewards[row] + batch.discounts[row] * gather_mean(next_q_values, next_actions).item()
        error = taken - (
            td_target - 0.5 * (gather_mean(q_values, select_greedy(q_values, batch.masks[row])) - taken).item()
        )
        loss = loss + batch.weights[row] * (error**2 / 2 if abs(error) < 1 else abs(error) - 0.5) / 20
    loss.backward()
    fix_sampled_batch(model, batch)
    model.train(1, 20)
    for actual, expected in zip(model.q_net.parameters(), online.parameters(), strict=True):
        th.testing.assert_close(actual.grad.cpu(), expected.grad, rtol=1e-3, atol=2e-6)


def test_joint_actions_learn_nonadditive_rewards():
    class NonAdditiveEnv(NoiseEnv):
        def step(self, action):
            return self.observation_space.sample(), [[0, 3], [2, -9]][action[0]][action[1]], True, False, {}

    model = NesPAQL("MlpPolicy", NonAdditiveEnv(spaces.Discrete(1), spaces.MultiBinary(2)), seed=0).learn(1500)
    np.testing.assert_allclose(model.q_net(th.zeros(1)).detach()[0], [0, 3, 2, -9], atol=0.1)


def test_output_size_is_sum_of_branches():
    model = FastDQN("MlpPolicy", LinearRewardEnv(None, spaces.Box(-1, 1, (40,))), action_bins=5)
    assert model.q_net(th.zeros(1, 5)).shape == (1, 200)
    assert set(model.learn(20).replay_buffer.actions[:20].flat) == {-1, -0.5, 0, 0.5, 1}


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([1000] * 4), spaces.MultiBinary(4)])
def test_epsilon_greedy_independent_per_dimension(space):
    model, observations = FastDQN("MlpPolicy", LinearRewardEnv(None, space), seed=0), np.zeros((4000, 5), np.float32)
    greedy, model.exploration_rate = model.predict(observations, deterministic=True)[0], 0.4
    probability = 0.2 if isinstance(space, spaces.MultiBinary) else 0.4
    changed = model.predict(observations)[0] != greedy
    assert changed.mean() == pytest.approx(probability, abs=0.02)
    assert changed[:, :2].all(1).mean() == pytest.approx(probability**2, abs=0.02)


@pytest.mark.parametrize("space", [BRANCHED, JOINT])
def test_masks_apply_per_dimension_and_in_export(space):
    model, rng = NesPAQL("MlpPolicy", MaskedLinearRewardEnv(None, space), seed=0).learn(520), np.random.default_rng(0)
    observations, legal_levels = (
        rng.normal(size=(30, 5)).astype(np.float32),
        rng.integers(space.nvec, size=(30, len(space))),
    )
    masks = np.hstack([np.eye(n, dtype=bool)[column] for n, column in zip(space.nvec, legal_levels.T, strict=True)])
    model.exploration_rate = 0.5
    model.export(file := io.BytesIO())
    exported = onnxruntime.InferenceSession(file.getvalue()).run(
        ["action"], {"obs": observations, "action_masks": masks}
    )
    for actions in (exported[0], model.predict(observations, action_masks=masks)[0]):
        np.testing.assert_array_equal(actions, legal_levels + space.start)
    masks[3, : space.nvec[0]] = False
    with pytest.raises(ValueError, match="Env 3 has no legal action in dimension 0"):
        model.predict(observations, action_masks=masks)


def test_coupled_update_full_whitening_copies_values():
    settings = {"tau": 1, "whitening": 1, "target_update_interval": 10**6, "policy_kwargs": {"net_arch": []}, "seed": 0}
    model = CQL("MlpPolicy", LinearRewardEnv(None, BRANCHED), **settings).learn(600)
    model.sync_target()
    np.testing.assert_allclose(*(net(th.ones(1, 5)).detach() for net in (model.q_net_target, model.q_net)), rtol=1e-3)


def test_defaults_depend_on_action_space():
    def get_defaults(env, **settings):
        model = NesPAQL("AutoPolicy", env, **settings)
        return model.advantage_learning, model.n_steps, model.policy.net_arch

    assert get_defaults("Pendulum-v1") == (0.5, 3, [128, 128])
    assert get_defaults(LinearRewardEnv(None, JOINT)) == (0, 5, [64, 64])
    assert get_defaults(LinearRewardEnv(None, spaces.Discrete(8))) == (0.5, 5, [64, 64])
    assert get_defaults(LinearRewardEnv(None, BRANCHED)) == (0, 2, [64, 64])
    assert get_defaults("Pendulum-v1", advantage_learning=0, policy_kwargs={"net_arch": [8]}) == (0, 3, [8])


def test_sb3_buffer_supports_box_actions():
    model = FastDQN("MlpPolicy", "Pendulum-v1", replay_buffer_class=ReplayBuffer, buffer_size=200, seed=0)
    start = get_parameter_vector(model.q_net)
    assert (get_parameter_vector(model.learn(120).q_net) != start).any()


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Box(0, np.inf, (2,)), "unbounded"),
        (spaces.Box(-1e10, 1e10, (2,)), "unbounded"),
        (spaces.Tuple([spaces.Discrete(2)]), "must be Discrete"),
    ],
)
def test_unsupported_action_space_raises(space, message):
    with pytest.raises(ValueError, match=message):
        FastDQN("MlpPolicy", LinearRewardEnv(None, space))


def test_buffer_rejects_out_of_bounds_action():
    buffer = FastDQN("MlpPolicy", gym.make("Pendulum-v1")).replay_buffer
    with pytest.raises(ValueError, match="action"):
        buffer.add(np.zeros(3), np.zeros(3), [2.5], 0, False, [{}])
