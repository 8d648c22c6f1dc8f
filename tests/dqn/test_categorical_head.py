"""`CategoricalHead`. The oracles are SciPy, autograd, and tasks whose Q-values are known."""

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from helpers import IMAGE, LEARNERS, NoiseEnv, get_parameter_vector
from scipy.special import softmax

from sb3_accelq import CQL, HBPAQL, FastDQN, NesPAQL
from sb3_accelq.dqn.networks.categorical_head import ATOM_COUNT, ATOMS, PRIOR_LOGITS, CategoricalHead
from sb3_accelq.spaces.actions import ActionEncoder

HEAD = CategoricalHead(ActionEncoder(spaces.Discrete(3)))
OUTPUTS = np.random.default_rng(0).normal(0, 2, (5, HEAD.output_size)).astype(np.float32)
each_library = pytest.mark.parametrize("convert", [np.asarray, th.tensor], ids=["numpy", "torch"])


class BanditEnv(NoiseEnv):
    """One-step episodes. `sample_rewards` gets a random generator and the step, and returns each action's reward."""

    def __init__(self, sample_rewards):
        super().__init__(spaces.Discrete(1))
        self.sample_rewards, self.rng, self.step_count = sample_rewards, np.random.default_rng(0), 0

    def step(self, action):
        self.step_count += 1
        return 0, float(self.sample_rewards(self.rng, self.step_count)[action]), True, False, {}


def compute_reference_logits(outputs):
    *advantages, state = outputs.split(ATOM_COUNT, 1)
    return th.stack([state + each - sum(advantages) / 3 + th.tensor(PRIOR_LOGITS) for each in advantages], 1)


def learn_bandit(sample_rewards, **kwargs):
    env, policy_kwargs = BanditEnv(sample_rewards), {"head_class": CategoricalHead, "net_arch": [32]}
    exploration = {"exploration_initial_eps": 1.0, "exploration_final_eps": 1.0}
    model = NesPAQL("MlpPolicy", env, policy_kwargs=policy_kwargs, seed=0, device="cpu", **exploration, **kwargs)
    return model.learn(4000)


@each_library
def test_q_values_are_means_of_dueling_softmax(convert):
    expected = softmax(compute_reference_logits(th.tensor(OUTPUTS)).numpy(), -1) @ ATOMS
    np.testing.assert_allclose(HEAD.decode(convert(OUTPUTS)), expected, rtol=1e-4, atol=1e-5)


@each_library
def test_histogram_mean_equals_target(convert):
    magnitudes = np.geomspace(1e-2, 1e4, 200)
    targets = np.concatenate([-magnitudes, [0], magnitudes]).astype(np.float32)
    histograms = np.asarray(HEAD.encode_targets(convert(targets)))
    assert histograms.min() >= 0
    np.testing.assert_allclose(histograms.sum(1), 1, rtol=1e-6)
    np.testing.assert_allclose(histograms @ ATOMS, targets, rtol=1e-5, atol=1e-6)


@each_library
def test_cross_entropy_gradient_matches_autograd(convert):
    actions, (targets, weights) = np.array([2, 0, 1, 1, 0]), np.float32([[-30, 0, 1, 9, 400], [1, 2, 0.5, 0, 1]])
    outputs = th.tensor(OUTPUTS, requires_grad=True)
    logits, histograms = compute_reference_logits(outputs)[range(5), actions], HEAD.encode_targets(th.tensor(targets))
    (
        th.nn.functional.cross_entropy(logits, histograms.double(), reduction="none") * th.tensor(weights)
    ).mean().backward()
    errors = HEAD.decode(OUTPUTS)[range(5), actions] - targets
    gradient = HEAD.compute_loss_gradient(*map(convert, (OUTPUTS, actions[:, None], errors, weights)))
    np.testing.assert_allclose(gradient, outputs.grad, atol=1e-5)


@each_library
def test_q_value_gradient_matches_autograd(convert):
    outputs, grad_q = th.tensor(OUTPUTS, requires_grad=True), np.linspace(-1, 2, 15, dtype=np.float32).reshape(5, 3)
    (compute_reference_logits(outputs).softmax(-1) @ th.tensor(ATOMS)).backward(th.tensor(grad_q).double())
    np.testing.assert_allclose(HEAD.backpropagate(convert(grad_q), convert(OUTPUTS)), outputs.grad, atol=1e-5)


@pytest.mark.parametrize("double_q", [False, True])
def test_learners_agree(every_learner, double_q):
    def create_model(device, learner):
        policy_kwargs = {"head_class": CategoricalHead, "net_arch": [16], **LEARNERS[learner]}
        options = {"learning_starts": 40, "learning_rate": 1e-3, "advantage_learning": 0.5, "double_q": double_q}
        return FastDQN("MlpPolicy", NoiseEnv(), policy_kwargs=policy_kwargs, device=device, seed=0, **options)

    model, reference = create_model(every_learner, "FusedLearner"), create_model("cpu", "TorchLearner")
    initial = get_parameter_vector(reference.policy)
    actual, expected = (get_parameter_vector(each.learn(120).policy) for each in (model, reference))
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected - initial)
    observations = np.random.default_rng(0).uniform(-1, 1, (40, 5)).astype(np.float32)
    greedy_actions = model.q_net(th.tensor(observations, device=model.device)).argmax(1).cpu()
    np.testing.assert_array_equal(model.predict(observations, deterministic=True)[0], greedy_actions)


@pytest.mark.parametrize("unit", [1e-4, 1e5])
def test_rare_loss_counts_at_its_expected_value(unit):
    model = learn_bandit(lambda rng, step: unit * np.array([0.5, 2 - 20 * (rng.random() < 0.1), -1]))
    actions, rewards = (getattr(model.replay_buffer, name)[:4000].ravel() for name in ("actions", "rewards"))
    expected = [rewards[actions == action].mean() for action in range(3)]
    np.testing.assert_allclose(model.predict_q_values(0), expected, atol=0.2 * unit)


@pytest.mark.parametrize("growth", [10, 1e9])
def test_values_follow_rewards_that_grow(growth):
    model = learn_bandit(lambda rng, step: np.array([1, 3, -2]) * (growth if step > 1000 else 1), buffer_size=500)
    np.testing.assert_allclose(model.predict_q_values(0), np.array([1, 3, -2]) * growth, rtol=0.05)


@pytest.mark.parametrize(
    ("algorithm", "action_space", "arguments", "expected"),
    [
        (NesPAQL, spaces.Discrete(18), {}, "CategoricalHead"),
        (HBPAQL, spaces.Discrete(2), {"policy_kwargs": {"dueling": True}}, "CategoricalHead"),
        (NesPAQL, spaces.Discrete(2), {"random_shift": 0}, "DuelingHead"),
        (CQL, spaces.Discrete(2), {}, "DuelingHead"),
        (NesPAQL, spaces.Discrete(33), {}, "DuelingHead"),
        (NesPAQL, spaces.Box(-1, 1, (1,)), {}, "DuelingHead"),
        (NesPAQL, spaces.Discrete(2), {"auto_scale": False}, "DuelingHead"),
        (NesPAQL, spaces.Discrete(2), {"policy_kwargs": {"head_class": None}}, "DuelingHead"),
        (NesPAQL, spaces.Discrete(2), {"policy_kwargs": {"dueling": False}}, "ValueHead"),
    ],
)
def test_default_head_for_images(algorithm, action_space, arguments, expected):
    model = algorithm("AutoPolicy", NoiseEnv(IMAGE, action_space), buffer_size=100, **{"random_shift": 2} | arguments)
    assert type(model.learner.network_head).__name__ == expected


def test_branches_are_rejected():
    env = NoiseEnv(None, spaces.MultiDiscrete([9, 9]))
    with pytest.raises(ValueError, match="supports neither action branches"):
        NesPAQL("MlpPolicy", env, policy_kwargs={"head_class": CategoricalHead})


def test_saved_and_exported_models_keep_q_values(tmp_path):
    model = NesPAQL("AutoPolicy", NoiseEnv(IMAGE), learning_starts=16, random_shift=2, buffer_size=100).learn(64)
    images = np.random.default_rng(0).integers(256, size=(4, *IMAGE.shape), dtype=np.uint8)
    model.save(tmp_path / "model")
    expected = model.predict_q_values(images)
    np.testing.assert_array_equal(NesPAQL.load(tmp_path / "model").predict_q_values(images), expected)
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    actions, *_ = session.run(None, {session.get_inputs()[0].name: images})
    np.testing.assert_array_equal(actions, expected.argmax(1))


def test_cql_rejects_categorical_head():
    with pytest.raises(ValueError, match=r"CQL needs a linear head .* CategoricalHead"):
        CQL("MlpPolicy", NoiseEnv(), policy_kwargs={"head_class": CategoricalHead})


def test_fit_learns_best_action_of_log():
    rng = np.random.default_rng(0)
    states, actions = rng.integers(2, size=600), rng.integers(3, size=600)
    model = NesPAQL("MlpPolicy", NoiseEnv(spaces.Discrete(2)), policy_kwargs={"head_class": CategoricalHead}, seed=0)
    columns = {"observations": states, "actions": actions, "rewards": 1e3 * (actions == states)}
    model.fit(**columns, next_observations=states, terminated=np.ones(600, bool), n_updates=600)
    np.testing.assert_allclose(model.predict_q_values(np.arange(2))[[0, 1], [0, 1]], 1e3, rtol=0.1)
    np.testing.assert_array_equal(model.predict(np.arange(2), deterministic=True)[0], [0, 1])
