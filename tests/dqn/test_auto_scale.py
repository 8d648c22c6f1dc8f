"""`auto_scale`, the default settings of HBPAQL, NesPAQL and CQL, and AutoPolicy."""

import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ALGORITHMS, LEARNERS, NoiseEnv, fix_sampled_batch, get_parameter_vector, sample_batch
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_accelq import CQL, HBPAQL, FastDQN, NesPAQL
from sb3_accelq.dqn.networks.extractors import GridCNN
from sb3_accelq.dqn.networks.normalization import ObservationNormalizer

AUTO_SCALED_ALGORITHMS = ALGORITHMS[1:]
MIXED = spaces.Dict(
    level=spaces.Discrete(3),
    flags=spaces.MultiBinary(2),
    reading=spaces.Box(np.array([0, 5, -1]), np.array([1, 5, 1]), dtype=np.float64),  # the second is constant
    tiles=spaces.Box(0, 255, (3, 4, 4), np.uint8),
)
GRIDS = [
    spaces.Box(0, 1, (10, 10, 4), bool),
    spaces.Box(0, 1, (10, 10, 10), bool),
    spaces.Box(0, 255, (7, 7, 3), np.uint8),
    spaces.Box(-1, 1, (6, 7), np.int8),
    spaces.Box(-1, 1, (17, 8, 8)),
    spaces.Box(0, 9, (31, 18, 2), np.int64),
    spaces.MultiBinary((3, 3)),
]


def convert_units(env, rewards, gain, shift):
    def convert_observation(obs):
        return obs | {"reading": obs["reading"] * gain + shift}

    space = spaces.Dict({**MIXED, "reading": spaces.Box(-np.inf, np.inf, (3,), np.float64)})
    return gym.wrappers.TransformObservation(
        gym.wrappers.TransformReward(env, lambda r: r * rewards), convert_observation, space
    )


def compute_q_values(model, observations):
    return model.q_net(model.policy.obs_to_tensor(observations)[0]).detach().cpu().numpy()


@pytest.mark.parametrize("algorithm", AUTO_SCALED_ALGORITHMS)
@pytest.mark.parametrize(("rewards", "gain", "shift"), [(1e-6, 1e-3, 0), (1e5, 100, 300)])
@pytest.mark.subsample(3)
def test_training_invariant_to_units(every_learner, algorithm, rewards, gain, shift):
    def train_model(*units):
        env = convert_units(NoiseEnv(copy.deepcopy(MIXED)), *units)
        model = algorithm("AutoPolicy", env, learning_starts=100, seed=0, device=every_learner).learn(180)
        logs = [model.logger.name_to_value[f"train/{name}"] for name in ("mean_abs_q", "bellman_residual", "loss")]
        return compute_q_values(model, sample_batch(model, 20).observations), logs

    (q, logs), (expected_q, expected_logs) = train_model(rewards, gain, shift), train_model(1, 1, 0)
    np.testing.assert_allclose(q / rewards, expected_q, atol=0.02 * abs(expected_q).max())
    np.testing.assert_allclose(np.divide(logs, [rewards, rewards, rewards**2]), expected_logs, rtol=0.02)


class ConstantObservationEnv(NoiseEnv):
    def __init__(self, reward_function):
        super().__init__(spaces.Box(7, 7, (2,)), spaces.Discrete(2))
        self.reward_function, self.step_count = reward_function, 0

    def step(self, action):
        self.step_count += 1
        return self.observation_space.sample(), self.reward_function(self, action), False, False, {}


@pytest.mark.parametrize("reward", [-3e-5, 2e4])
@pytest.mark.parametrize("first_reward_step", [0, 700])
def test_q_values_in_reward_units(reward, first_reward_step):
    env = ConstantObservationEnv(lambda env, action: reward * (env.step_count > first_reward_step))
    model = NesPAQL("MlpPolicy", env, gamma=0.8, buffer_size=300, seed=0).learn(2500)
    np.testing.assert_allclose(compute_q_values(model, np.full(2, 7.0)).max(), 5 * reward, rtol=0.05)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_rare_large_penalty_not_clipped(seed):
    model = NesPAQL("MlpPolicy", "AccelQ/Gamble-v0", exploration_final_eps=1, seed=seed).learn(4000)
    buffer, observation = model.replay_buffer, model.env.reset()
    assert model.predict(observation, deterministic=True)[0] == 0
    assert compute_q_values(model, observation)[0, 1] == pytest.approx(
        buffer.rewards[buffer.actions[..., 0] == 1].mean(), abs=3
    )


def test_rare_state_converges_to_mean_reward():
    class RarePenaltyEnv(NoiseEnv):
        def step(self, action):
            reward = -(1000.0**self.state) * self.np_random.choice([0.5, 1.5])
            return self.reset()[0], reward, True, False, {}

        def reset(self, **kwargs):
            super().reset(**kwargs)
            self.state = int(self.np_random.random() < 0.1)
            return self.state, {}

    model = NesPAQL("MlpPolicy", RarePenaltyEnv(spaces.Discrete(2), spaces.Discrete(1)), seed=0).learn(4000)
    np.testing.assert_allclose(compute_q_values(model, np.arange(2)).ravel(), [-1, -1000], rtol=0.1, atol=10)


@pytest.mark.parametrize("algorithm", AUTO_SCALED_ALGORITHMS)
@pytest.mark.subsample(2)
def test_rescaling_preserves_networks_and_momentum(every_learner, algorithm):
    def train_model(reward_factor):
        model = algorithm("MlpPolicy", NoiseEnv(), learning_starts=50, seed=0, device=every_learner).learn(200)
        batch, before = sample_batch(model, 64), model.q_net.scaling.unit.item()
        fix_sampled_batch(model, batch._replace(rewards=batch.rewards * reward_factor))
        model.learning_rate, model._trainer.steps_since_normalizer_update = 0, 0
        model.train(1, 64)
        model.sync_target()
        observations = th.tensor(batch.observations, device=model.device)
        return model.q_net.scaling.unit.item() / before, model.q_net(observations), model.q_net_target(observations)

    (scale_ratio, *actual), (_, *expected) = train_model(1000), train_model(1)
    assert scale_ratio > 10
    th.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_input_statistics_match_numpy_and_track_drift():
    rng, normalizer = np.random.default_rng(0), ObservationNormalizer((3,))
    batches = rng.normal([5, -300, 2], [1, 40, 0], (10, 50, 3)).astype(np.float32)
    for count, batch in enumerate(batches, 1):
        normalizer.update_statistics(batch, 1 / count)
    np.testing.assert_allclose(normalizer.mean, batches.mean((0, 1)), rtol=1e-5)
    np.testing.assert_allclose(normalizer.gain, [*(1 / batches.std((0, 1))[:2]), 0], rtol=1e-4)
    for _ in range(200):
        normalizer.update_statistics(batches[0] + 1000, 0.1)
    np.testing.assert_allclose(normalizer.mean, batches[0].mean(0) + 1000, rtol=1e-5)
    assert normalizer(th.tensor([[1e30, 0, 0]])).abs().max() <= 8


def test_saved_model_includes_statistics():
    env = gym.wrappers.TransformObservation(NoiseEnv(), lambda obs: obs * 100 + 300, spaces.Box(200, 400, (5,)))
    model = NesPAQL("MlpPolicy", env, learning_starts=50, seed=0).learn(200)
    model.save(file := io.BytesIO())
    observations = sample_batch(model, 50).observations
    for loaded in (FastDQN.load(file), DQN.load(file)):
        np.testing.assert_array_equal(compute_q_values(loaded, observations), compute_q_values(model, observations))


def test_statistics_follow_vec_normalize_outputs():
    model = NesPAQL("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), seed=0).learn(2000)
    observations = th.tensor(sample_batch(model, 1000).observations)
    np.testing.assert_allclose(model.q_net.scaling.inputs[0](observations).std(0), observations.std(0), rtol=0.35)


def test_custom_extractor_receives_raw_integers():
    class Embedding(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 8)
            self.table = th.nn.Embedding(10, 4)

        def forward(self, codes):
            return self.table(codes.long()).flatten(1)

    policy_kwargs = {"features_extractor_class": Embedding}
    model = NesPAQL("MlpPolicy", NoiseEnv(spaces.Box(0, 9, (2,), int)), policy_kwargs=policy_kwargs).learn(520)
    assert not model.q_net.scaling.keys and model.q_net.scaling.unit != 1


@pytest.mark.bounds
@pytest.mark.parametrize(("space", "window"), [*((space, 3) for space in GRIDS), (GRIDS[3], 1), (GRIDS[6], 5)])
def test_fused_grid_cnn_matches_torch(space, window):
    policy_kwargs = {"features_extractor_kwargs": {"window": window}}
    model = NesPAQL("AutoPolicy", NoiseEnv(space), learning_starts=40, seed=0, policy_kwargs=policy_kwargs).learn(80)
    assert type(model.learner).__name__ == "FusedLearner"
    batch, reference = sample_batch(model, 45), copy.deepcopy(model.q_net)
    del reference.q_net[-1]  # the dueling head
    expected = reference(th.tensor(batch.observations)) / reference.scaling.unit
    expected.backward(grad_outputs := th.randn(45, 4))
    for outputs in (model.learner.compute_outputs(batch.observations[:3]), model.learner.forward(batch.observations)):
        np.testing.assert_allclose(outputs, expected.detach()[: len(outputs)], rtol=1e-3, atol=1e-4)
    model.learner.apply_gradient_step(grad_outputs.numpy(), 1e9)
    for parameter, reference_parameter in zip(model.q_net.parameters(), reference.parameters(), strict=True):
        assert (parameter.grad - reference_parameter.grad).norm() < 1e-3 * reference_parameter.grad.norm()


def test_grid_pooling_translation_invariant():
    extractor, grids = GridCNN(GRIDS[0]), th.zeros(3, 10, 10, 4)
    grids[0, 2, 2, 0] = grids[0, 2, 3, 1] = grids[1, 7, 5, 0] = grids[1, 7, 6, 1] = 1
    grids[2, 2, 2, 0] = grids[2, 3, 2, 1] = 1
    pooled, cells = extractor(grids).split([64, 400], 1)
    th.testing.assert_close(pooled[0], pooled[1])
    assert not th.allclose(pooled[0], pooled[2]) and cells.equal(grids.flatten(1))


def test_grid_weight_decay_only_for_default_optimizer():
    def get_optimizer_defaults(**policy_kwargs):
        return NesPAQL("AutoPolicy", NoiseEnv(GRIDS[0]), policy_kwargs=policy_kwargs).policy.optimizer.defaults

    assert get_optimizer_defaults()["weight_decay"] > 0 and get_optimizer_defaults()["decoupled_weight_decay"]
    assert (
        get_optimizer_defaults(optimizer_class=th.optim.RMSprop)["weight_decay"]
        == get_optimizer_defaults(optimizer_kwargs={})["weight_decay"]
        == 0
    )


def test_graph_learner_trains_grid_cnn(device):
    model = NesPAQL("AutoPolicy", NoiseEnv(GRIDS[2]), learning_starts=40, device=device, seed=0)
    start = get_parameter_vector(model.q_net)
    assert (
        type(model.learn(120).learner).__name__ == "GraphLearner" and (get_parameter_vector(model.q_net) != start).any()
    )


@pytest.mark.parametrize(
    ("space", "extractor"),
    [
        (spaces.Discrete(4), "FlattenExtractor"),
        (spaces.Box(-1, 1, (5, 5)), "FlattenExtractor"),
        (spaces.Box(0, 255, (40, 40, 3), np.uint8), "CompactCNN"),
        (spaces.Dict(image=spaces.Box(0, 255, (40, 40, 3), np.uint8), tiles=GRIDS[2]), "MixedExtractor"),
    ],
)
def test_auto_policy_selects_extractor(space, extractor):
    model = NesPAQL("AutoPolicy", NoiseEnv(space), learning_starts=8, batch_size=4).learn(16)
    assert type(model.q_net.features_extractor).__name__ == extractor and model._n_updates


@pytest.mark.parametrize("algorithm", [HBPAQL, NesPAQL])
def test_default_momentum_always_accepted(algorithm):
    model = algorithm("MlpPolicy", NoiseEnv(), seed=0).learn(1000)
    assert model.beta2 > 0 and model.logger.name_to_value["train/momentum_accepted"] == 1
    assert (
        get_parameter_vector(model.policy)
        != get_parameter_vector(algorithm("MlpPolicy", NoiseEnv(), beta2=0, seed=0).learn(1000).policy)
    ).any()


def test_explicit_arguments_override_defaults():
    model = NesPAQL(
        "MlpPolicy", NoiseEnv(), auto_scale=False, n_steps=1, policy_kwargs={"dueling": False, "net_arch": [5]}
    )
    assert (model.n_steps, model.policy_kwargs) == (1, {"layer_norm": True, "net_arch": [5], "network_version": 2})
    model.save(file := io.BytesIO())
    assert NesPAQL.load(file, policy_kwargs={"net_arch": [5]}).policy_kwargs == model.policy_kwargs
    with pytest.raises(ValueError, match="net_arch"):
        NesPAQL.load(file, policy_kwargs={"net_arch": [6]})


def test_explicit_sync_interval_selects_defaults():
    model = NesPAQL("MlpPolicy", NoiseEnv(), target_update_interval=250, train_freq=4)
    assert (model.tau, model.beta1, model.beta2, model.gradient_steps) == (0.9, 0.2, 0.2, 1)
    assert CQL("MlpPolicy", NoiseEnv(), target_update_interval=250).tau == 0.5


class CustomPolicy(DQNPolicy):
    pass


def test_incompatible_default_dropped_but_argument_raises():
    assert (
        NesPAQL("MultiInputPolicy", BitFlippingEnv(3), replay_buffer_class=HerReplayBuffer, buffer_size=99).n_steps == 1
    )
    model = NesPAQL(CustomPolicy, NoiseEnv(), policy_kwargs=LEARNERS["TorchLearner"]).learn(520)
    assert model._n_updates and not model.auto_scale
    with pytest.raises(ValueError, match="auto_scale"):
        NesPAQL(CustomPolicy, NoiseEnv(), auto_scale=True)


@pytest.mark.parametrize("algorithm", AUTO_SCALED_ALGORITHMS)
def test_dqn_file_keeps_dqn_settings(algorithm):
    DQN("MlpPolicy", NoiseEnv(), buffer_size=10).save(file := io.BytesIO())
    model = algorithm.load(file, NoiseEnv())
    assert (model.auto_scale, model.double_q, model.n_steps, model.policy_kwargs) == (False, False, 1, {})
