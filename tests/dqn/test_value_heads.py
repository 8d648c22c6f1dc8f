"""`predict_q_values` and custom value heads. The oracle is the torch network, with autograd for the gradients."""

import copy
import io
import itertools

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from helpers import LEARNERS, MIXED, NoiseEnv, get_parameter_vector

from sb3_accelq import CQL, FastDQN, NesPAQL
from sb3_accelq.dqn.networks.value_heads import DuelingHead, ValueHead

JOINT, BRANCHED = spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 4, 6])
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (40, 5)).astype(np.float32)


class ActionSumEnv(NoiseEnv):
    def step(self, action):
        return self.observation_space.sample(), 100.0 * np.sum(action), True, False, {}


class ProductHead(ValueHead):
    """Each Q-value is the product of two outputs, so neither half of the outputs ranks the actions."""

    @property
    def output_size(self):
        return 2 * self.action_encoder.n_values

    def decode(self, outputs):
        return outputs[:, ::2] * outputs[:, 1::2]

    def backpropagate(self, grad_q, outputs):
        grad_outputs = outputs * 0
        grad_outputs[:, ::2], grad_outputs[:, 1::2] = grad_q * outputs[:, 1::2], grad_q * outputs[:, ::2]
        return grad_outputs


class HuberLossHead(ProductHead):
    """Restates the Huber loss. `backpropagate` is invalid, so a learner that ignores the head's loss fails."""

    def compute_loss_gradient(self, outputs, actions, errors, weights):
        grad_q = self.decode(outputs) * 0
        for action in range(grad_q.shape[1]):
            grad_q[:, action] = (actions[:, 0] == action) * errors.clip(-1, 1) * weights / len(weights)
        return super().backpropagate(grad_q, outputs)

    def backpropagate(self, grad_q, outputs):
        return outputs * np.nan


class DecodeOnlyHead(ValueHead):
    def decode(self, outputs):
        return outputs**3 - outputs


class DecodeOnlyDuelingHead(DuelingHead):
    def decode(self, outputs):
        return -super().decode(outputs)


class SubmoduleHead(ValueHead):
    def __init__(self, action_encoder):
        super().__init__(action_encoder)
        self.activation = th.nn.Tanh()

    def decode(self, outputs):
        return -self.activation(outputs)


def compute_reference_q_values(model, observations):
    return model.q_net(model.policy.obs_to_tensor(observations)[0]).detach().cpu().numpy()


def create_model(head_class, algorithm=FastDQN, device="cpu", learner="FusedLearner", **kwargs):
    policy_kwargs = {"head_class": head_class, "net_arch": [16], **LEARNERS[learner]}
    settings = {"learning_starts": 40, "learning_rate": 1e-3, "target_update_interval": 20, "seed": 0}
    return algorithm("MlpPolicy", NoiseEnv(), policy_kwargs=policy_kwargs, device=device, **settings, **kwargs)


@pytest.mark.parametrize("algorithm", [FastDQN, NesPAQL])
@pytest.mark.parametrize("space", [spaces.Box(200, 400, (5,)), spaces.Discrete(4), MIXED])
def test_q_values_match_network(every_learner, algorithm, space):
    env = ActionSumEnv(copy.deepcopy(space))
    model = algorithm("AutoPolicy", env, learning_starts=16, device=every_learner, seed=0).learn(32)
    assert not model.auto_scale if algorithm is FastDQN else model.q_net.scaling.unit > 2
    rows = [env.observation_space.sample() for _ in range(4)]
    batch = {key: np.array([row[key] for row in rows]) for key in MIXED} if space is MIXED else np.array(rows)
    expected = compute_reference_q_values(model, batch)
    tolerances = {"rtol": 1e-4, "atol": 1e-5 * abs(expected).max(), "strict": True}
    batch_q_values, row_q_values = model.predict_q_values(batch), [model.predict_q_values(row) for row in rows]
    np.testing.assert_allclose(batch_q_values, expected, **tolerances)
    np.testing.assert_allclose(row_q_values, expected, **tolerances)


@pytest.mark.parametrize("space", [spaces.Discrete(3, start=2), JOINT, BRANCHED])
def test_masked_q_values_are_negative_infinity(every_learner, space):
    model = NesPAQL("MlpPolicy", ActionSumEnv(None, space), device=every_learner, seed=0)
    sizes, rng = getattr(space, "nvec", [3]), np.random.default_rng(0)
    dimension_masks = [np.arange(size) != rng.integers(size, size=(40, 1)) for size in sizes]
    is_legal = masks = np.hstack(dimension_masks)
    if space is JOINT:
        pairs = itertools.product(*(mask.T for mask in dimension_masks))
        is_legal = np.column_stack([first & second for first, second in pairs])
    expected = np.where(is_legal, compute_reference_q_values(model, OBSERVATIONS), -np.inf)
    np.testing.assert_allclose(model.predict_q_values(OBSERVATIONS, masks), expected, atol=1e-5, strict=True)
    np.testing.assert_allclose(model.predict_q_values(OBSERVATIONS[3], masks[3]), expected[3], atol=1e-5, strict=True)
    if space is BRANCHED:
        levels = np.column_stack([branch.argmax(1) for branch in np.split(expected, [3, 7], 1)])
    else:
        levels = np.column_stack(np.unravel_index(expected.argmax(1), sizes))
    actions = model.predict(OBSERVATIONS, deterministic=True, action_masks=masks)[0]
    np.testing.assert_array_equal(actions.reshape(40, -1), levels + space.start)


@pytest.mark.parametrize(
    ("observation", "masks", "message"),
    [
        (np.full(5, np.nan), None, "not finite"),
        (np.zeros(4), None, "shape"),
        (np.zeros(5), [True, True], "action_masks has shape"),
        (np.zeros(5), [False] * 3, "no legal action"),
    ],
)
def test_q_values_reject_invalid_input(observation, masks, message):
    with pytest.raises(ValueError, match=message):
        FastDQN("MlpPolicy", NoiseEnv()).predict_q_values(observation, masks)


def assert_training_matches_autograd(model, reference):
    initial = get_parameter_vector(reference.policy)
    actual, expected = (get_parameter_vector(each.learn(120).policy) for each in (model, reference))
    assert type(reference.learner).__name__ == "TorchLearner"
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected - initial)
    q_values = compute_reference_q_values(model, OBSERVATIONS)
    gaps = q_values.max(1, keepdims=True) - q_values
    np.testing.assert_allclose(
        model.predict_q_values(OBSERVATIONS), q_values + model.advantage_learning * gaps, atol=1e-5
    )
    for predictor in (model, model.policy):
        np.testing.assert_array_equal(predictor.predict(OBSERVATIONS, deterministic=True)[0], q_values.argmax(1))


@pytest.mark.parametrize(("algorithm", "options"), [(FastDQN, {}), (NesPAQL, {"advantage_learning": 0.5})])
def test_custom_head_matches_autograd(every_learner, algorithm, options, request):
    model = create_model(ProductHead, algorithm, every_learner, **options)
    assert type(model.learner).__name__.lower().startswith(request.node.callspec.params["every_learner"][:5])
    assert_training_matches_autograd(model, create_model(ProductHead, algorithm, learner="TorchLearner", **options))


def test_custom_loss_matches_autograd(every_learner):
    model = create_model(HuberLossHead, FastDQN, every_learner)
    assert_training_matches_autograd(model, create_model(ProductHead, learner="TorchLearner"))


@pytest.mark.parametrize("head_class", [DecodeOnlyHead, DecodeOnlyDuelingHead, SubmoduleHead])
def test_head_without_backpropagate_uses_autograd(head_class):
    assert_training_matches_autograd(create_model(head_class), create_model(head_class, learner="TorchLearner"))


def test_rescaling_preserves_nonlinear_head():
    model = create_model(ProductHead, NesPAQL).learn(64)
    model.learning_rate, model.target_update_interval = 0.0, 10**6
    model.q_net.scaling.inputs[0].update_statistics = lambda *_: None
    expected = model.predict_q_values(OBSERVATIONS)
    model.replay_buffer.rewards *= 50
    model.train(64, 32)
    np.testing.assert_allclose(model.predict_q_values(OBSERVATIONS), expected, rtol=1e-3, atol=1e-5)


def test_custom_head_save_and_load(tmp_path):
    model = create_model(ProductHead, NesPAQL).learn(64)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded, expected = NesPAQL.load(tmp_path / "model"), compute_reference_q_values(model, OBSERVATIONS)
    np.testing.assert_allclose(loaded.predict_q_values(OBSERVATIONS), expected, atol=1e-5)
    for policy in (loaded.policy, type(model.policy).load(tmp_path / "policy")):
        np.testing.assert_allclose(policy.q_net(policy.obs_to_tensor(OBSERVATIONS)[0]).tolist(), expected, atol=1e-5)


@pytest.mark.slow
def test_custom_head_export():
    model = create_model(ProductHead, NesPAQL).learn(64)
    model.export(file := io.BytesIO())
    actions, q_values = onnxruntime.InferenceSession(file.getvalue()).run(["action", "q"], {"obs": OBSERVATIONS})
    expected = compute_reference_q_values(model, OBSERVATIONS)
    np.testing.assert_allclose(q_values, expected, atol=1e-5)
    np.testing.assert_array_equal(actions, expected.argmax(1))


@pytest.mark.parametrize("head_class", [ProductHead, DecodeOnlyHead, SubmoduleHead])
def test_cql_rejects_nonlinear_head(head_class):
    with pytest.raises(ValueError, match=f"CQL needs a linear head .* {head_class.__name__}"):
        create_model(head_class, CQL)


@pytest.mark.parametrize("head_class", ["ProductHead", th.nn.Tanh])
def test_invalid_head_class_raises(head_class):
    with pytest.raises(ValueError, match="head_class must be a subclass of ValueHead"):
        create_model(head_class)
