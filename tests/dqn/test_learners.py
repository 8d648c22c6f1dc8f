"""The CPU learners compared with SB3's DQN, and the TD loss compared with a per-transition reference."""

import copy
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    IMAGE,
    LEARNERS,
    MIXED,
    MaskedNoiseEnv,
    NoiseEnv,
    assert_matches_dqn,
    fix_sampled_batch,
    get_parameter_vector,
    sample_batch,
)
from stable_baselines3 import DQN
from torch import nn

from sb3_accelq import FastDQN
from sb3_accelq.dqn.learners import selection
from sb3_accelq.dqn.networks.extractors import CompactCNN

ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.ELU, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Sigmoid]


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_weights_match_dqn_per_activation(learner, activation):
    assert_matches_dqn(learner, policy_kwargs={"activation_fn": activation, **LEARNERS[learner]})


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("seed", range(8))
def test_weights_match_dqn_with_random_settings(learner, seed):
    rng = np.random.default_rng(seed)
    policy_kwargs = {
        "net_arch": rng.integers(1, 100, seed % 4).tolist(),
        "optimizer_class": [th.optim.Adam, th.optim.AdamW][seed % 2],
        "optimizer_kwargs": {"weight_decay": 0.05 * (seed % 3), "betas": (0.8, 0.99), "eps": 1e-6},
    }
    assert_matches_dqn(
        learner,
        batch_size=int(rng.integers(1, 130)),
        max_grad_norm=[0.05, 10][seed // 4],
        tau=float(rng.uniform(0.1, 1)),
        n_steps=1 + seed % 3,
        policy_kwargs=policy_kwargs | LEARNERS[learner],
    )


@pytest.mark.parametrize(
    ("learner", "policy", "space"),
    [
        ("FusedLearner", "MlpPolicy", spaces.Discrete(7)),
        ("FusedLearner", "MlpPolicy", spaces.MultiBinary((3, 2))),
        ("FusedLearner", "MlpPolicy", spaces.Box(-1, 1, (40,), np.float64)),
        ("FusedLearner", "MlpPolicy", spaces.Box(0, 255, (1, 6, 6), np.uint8)),
        ("FusedLearner", "MultiInputPolicy", MIXED),
        ("FusedLearner", "CnnPolicy", IMAGE),
        ("TorchLearner", "MultiInputPolicy", spaces.Dict(image=IMAGE, a=spaces.Discrete(3))),
    ],
)
def test_weights_match_dqn_per_space(learner, policy, space):
    assert_matches_dqn(learner, policy, space)


@pytest.mark.parametrize(
    ("batch_size", "width", "learner"),
    [(512, 1024, "TorchLearner"), (256, 1024, "FusedLearner"), (512, 64, "FusedLearner")],
)
def test_large_matmul_selects_torch_learner(batch_size, width, learner):
    model = FastDQN("MlpPolicy", NoiseEnv(), batch_size=batch_size, policy_kwargs={"net_arch": [width, width]})
    assert type(model.learner).__name__ == learner


@pytest.mark.parametrize(
    "policy_kwargs",
    [{"optimizer_class": th.optim.RMSprop}, {"optimizer_kwargs": {"amsgrad": True}}, {"activation_fn": nn.PReLU}],
)
def test_torch_fallback_matches_dqn(policy_kwargs):
    assert_matches_dqn("TorchLearner", policy_kwargs=policy_kwargs)


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(("uses_extensions", "advantage_learning"), [(0, 0), (0, 0.7), (1, 0.7)])
@pytest.mark.parametrize(("double_q", "dueling", "layer_norm"), list(itertools.product([0, 1], repeat=3)))
@pytest.mark.subsample(2)
def test_gradient_matches_per_transition_loss(
    learner, double_q, dueling, layer_norm, uses_extensions, advantage_learning
):
    """`uses_extensions` enables action masks, prioritized replay and 3-step returns."""
    model = FastDQN(
        "MlpPolicy",
        MaskedNoiseEnv() if uses_extensions else NoiseEnv(),
        double_q=double_q,
        advantage_learning=advantage_learning,
        prioritized_replay=uses_extensions,
        n_steps=1 + 2 * uses_extensions,
        learning_rate=0.01,
        max_grad_norm=1e9,
        seed=0,
        policy_kwargs={"dueling": dueling, "layer_norm": layer_norm, "net_arch": [37, 20], **LEARNERS[learner]},
    ).learn(300)
    assert type(model.learner).__name__ == learner
    batch = sample_batch(model, 45, 0.5 if uses_extensions else None)
    assert (batch.weights.min() < 0.9) == bool(uses_extensions)
    online, target = copy.deepcopy(model.q_net.q_net), model.q_net_target.q_net

    def compute_q_values(network, observation):
        if not dueling:
            return network(th.tensor(observation))
        *advantages, value = network[:-1](th.tensor(observation))
        return th.stack([value + advantage - sum(advantages) / 3 for advantage in advantages])

    loss = 0
    online.zero_grad()
    for i, next_observation in enumerate(batch.next_observations):
        legal = [action for action in range(3) if not uses_extensions or batch.next_masks[i, action]] or [0]
        next_action = max(
            legal, key=compute_q_values(online if double_q else target, next_observation).tolist().__getitem__
        )
        td_target = (
            float(batch.rewards[i])
            + float(batch.discounts[i]) * compute_q_values(target, next_observation)[next_action].item()
        )
        values = compute_q_values(online, batch.observations[i])
        td_target -= advantage_learning * (
            max(values[a].item() for a in range(3) if not uses_extensions or batch.masks[i, a])
            - values[batch.actions[i]].item()
        )
        error = values[batch.actions[i]] - td_target
        loss = loss + float(batch.weights[i]) * (error**2 / 2 if abs(error) < 1 else abs(error) - 0.5) / 45
    loss.backward()

    fix_sampled_batch(model, batch)
    model.train(1, 45)
    assert model.logger.name_to_value["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    for parameter, expected in zip(model.q_net.parameters(), online.parameters(), strict=True):
        th.testing.assert_close(parameter.grad, expected.grad, rtol=1e-3, atol=2e-6)


@pytest.mark.parametrize("batch_size", [1, 3, 5, 32, 70])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fused_q_values_match_torch(batch_size, activation):
    policy_kwargs = {"activation_fn": activation, "dueling": True, "layer_norm": batch_size % 2}
    model = FastDQN("MlpPolicy", NoiseEnv(), policy_kwargs=policy_kwargs, seed=0)
    observations = np.random.default_rng(0).normal(0, 30, (batch_size, 5)).astype(np.float32)
    expected = model.q_net(th.tensor(observations)).detach().numpy()
    np.testing.assert_allclose(
        model.learner.head.decode(model.learner.compute_outputs(observations)), expected, atol=2e-5, rtol=1e-5
    )


@pytest.mark.parametrize("policy", ["CnnPolicy", "SmallCnnPolicy", "AutoPolicy"])
@pytest.mark.parametrize(("batch_size", "dtype"), [(1, np.uint8), (7, np.float32), (32, np.uint8), (45, np.uint8)])
def test_fused_cnn_matches_torch_with_shared_background(batch_size, dtype, policy):
    rng, space = np.random.default_rng(batch_size), spaces.Box(0, 255, (3, 61, 50), dtype)
    policy_kwargs = {"dueling": True, "layer_norm": batch_size % 2, "normalize_images": dtype == np.uint8}
    if policy == "AutoPolicy":
        policy_kwargs["features_extractor_class"] = CompactCNN
    model = FastDQN(policy, NoiseEnv(space), policy_kwargs=policy_kwargs, learning_rate=0, seed=0)
    images = np.repeat(rng.integers(0, 256, (1, *space.shape)), batch_size, 0).astype(dtype)
    for image in images:
        image[rng.integers(3), rng.integers(30) :][:3, rng.integers(25) :][:, :3] = rng.integers(256)
    grad_outputs = rng.normal(size=(batch_size, 4)).astype(np.float32)
    reference = copy.deepcopy(model.q_net)
    del reference.q_net[-1]  # the dueling head
    expected = reference(th.tensor(images))
    expected.backward(th.tensor(grad_outputs))

    learner = model.learner
    assert type(learner).__name__ == "FusedLearner"
    for q in (learner.compute_outputs(images), learner.forward(images)):
        np.testing.assert_allclose(q, expected.detach(), rtol=1e-4, atol=1e-5)
    learner.apply_gradient_step(grad_outputs, 1e9)
    for parameter, reference_parameter in zip(model.q_net.parameters(), reference.parameters(), strict=True):
        assert (parameter.grad - reference_parameter.grad).norm() < 1e-4 * reference_parameter.grad.norm()


def test_centered_cnn_initialization_and_sb3_compatibility(tmp_path):
    env = NoiseEnv(spaces.Box(0, 255, (4, 84, 84), np.uint8))
    model, dqn = FastDQN("CenteredCnnPolicy", env, buffer_size=10, seed=0), DQN("CnnPolicy", env, buffer_size=10)
    assert type(model.learner).__name__ == "FusedLearner"
    uniform_image = th.full((1, 4, 84, 84), 0.6)
    th.testing.assert_close(model.q_net.features_extractor(uniform_image), th.full((1, 512), 0.01))
    assert (dqn.q_net.features_extractor(uniform_image) == 0).float().mean() > 0.25
    model.save(tmp_path / "model")
    dqn.policy.load_state_dict(DQN.load(tmp_path / "model").policy.state_dict())
    th.testing.assert_close(dqn.q_net(uniform_image), model.q_net(uniform_image))


def test_small_cnn_initialization_and_receptive_field(tmp_path):
    model = FastDQN("SmallCnnPolicy", NoiseEnv(spaces.Box(0, 255, (4, 84, 84), np.uint8)), buffer_size=10, seed=0)
    cnn = model.q_net.features_extractor.cnn
    th.testing.assert_close(cnn[:2](th.full((1, 4, 84, 84), 0.6)), th.full((1, 32, 14, 14), 0.01))
    assert cnn(th.full((1, 4, 84, 84), 0.6)).min() > 0
    image = th.full((1, 4, 84, 84), 0.6, requires_grad=True)
    assert th.autograd.grad(cnn(image).sum(), image)[0].all()
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    for loaded in (DQN.load(tmp_path / "model"), type(model.policy).load(tmp_path / "policy")):
        np.testing.assert_array_equal(get_parameter_vector(loaded.q_net), get_parameter_vector(model.q_net))


def test_torch_cnn_matches_dqn(monkeypatch):
    monkeypatch.setattr(selection, "FusedLearner", selection.TorchLearner)
    assert_matches_dqn("TorchLearner", "CnnPolicy", IMAGE)


def test_learner_detects_network_edits():
    model = FastDQN("MlpPolicy", NoiseEnv(), seed=0).learn(200)
    observations = np.random.default_rng(0).normal(size=(50, 5)).astype(np.float32)

    def assert_predict_matches_network():
        expected = model.q_net(th.tensor(observations)).argmax(1).numpy()
        np.testing.assert_array_equal(model.predict(observations, deterministic=True)[0], expected)

    model.policy.load_from_vector(np.random.default_rng(1).normal(size=len(get_parameter_vector(model.policy))))
    assert_predict_matches_network()
    model.q_net.q_net[1] = nn.Tanh()
    assert_predict_matches_network()
    model.q_net.q_net[1] = nn.ReLU()
    with model.q_net.q_net.register_forward_hook(lambda module, inputs, output: -output):
        assert_predict_matches_network()
    first, last = model.q_net.q_net[0].requires_grad_(False), model.q_net.q_net[-1]
    before = get_parameter_vector(first), get_parameter_vector(last)
    model.train(3, 32)
    assert (get_parameter_vector(first) == before[0]).all() and (get_parameter_vector(last) != before[1]).any()


class TwoArmedBandit(gym.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, [1.0, 0.8][action], False, False, {}


def test_advantage_learning_widens_action_gap():
    """V* = 1 / (1 - 0.5), and the gap of 0.2 grows by 1 / (1 - 0.75)."""
    settings = {"gamma": 0.5, "learning_rate": 0.01, "target_update_interval": 50, "train_freq": 1, "seed": 0}
    model = FastDQN("MlpPolicy", TwoArmedBandit(), advantage_learning=0.75, policy_kwargs={"net_arch": []}, **settings)
    assert model.learn(3000).q_net(th.zeros(1))[0].tolist() == pytest.approx([2, 1.2], abs=0.01)
