"""The exported ONNX graph on raw observations, compared with the model behind its wrappers."""

import copy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from helpers import MaskedNoiseEnv, NoiseEnv
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_accelq
from sb3_accelq import NesPAQL
from sb3_accelq.dqn.networks.value_heads import ValueHead
from sb3_accelq.dqn.serialization import export
from sb3_accelq.dqn.serialization.inputs import describe_inputs
from sb3_accelq.spaces.actions import ActionEncoder

IMAGE, OFFSET_BOX = spaces.Box(0, 255, (36, 40, 3), np.uint8), spaces.Box(100, 300, (4,), np.float64)
MIXED = spaces.Dict(
    offset=OFFSET_BOX, level=spaces.Discrete(4, start=2), pair=spaces.MultiDiscrete([2, 3]), image=IMAGE
)


def stack_frames(env):
    return VecFrameStack(env, 3)


def keep_unwrapped(env):
    return env


def assert_portable(contents):
    model = onnx.load_from_string(contents)
    assert (model.ir_version, [(entry.domain, entry.version) for entry in model.opset_import]) == (7, [("", 13)])
    for text in (str(Path(sb3_accelq.__file__).parent), sys.prefix, th.__version__, "pkg.torch", "pkg.onnxscript"):
        assert text.encode() not in contents


class SumNetwork(th.nn.Module):
    """A linear layer on the sum of the float observations."""

    def __init__(self, observation_space, output_count, activation=None):
        super().__init__()
        self.observation_space, self.linear = observation_space, th.nn.Linear(2, output_count)
        self.activation = activation or th.nn.Identity()

    def forward(self, observations):
        return self.activation(self.linear(sum(part for part in observations.values() if part.is_floating_point())))


def export_network(network, action_space, **options):
    inputs = describe_inputs(None, network.observation_space)
    return export.to_onnx(network, ValueHead(ActionEncoder(action_space)), inputs, masked=True, **options)


@pytest.mark.parametrize(
    ("policy", "make_env", "wrap", "stack"),
    [
        ("MlpPolicy", lambda: MaskedNoiseEnv(OFFSET_BOX), lambda env: stack_frames(VecNormalize(env)), stack_frames),
        pytest.param(
            "CnnPolicy",
            lambda: NoiseEnv(IMAGE, spaces.Discrete(3, start=-1)),
            stack_frames,
            stack_frames,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "AutoPolicy",
            lambda: NoiseEnv(spaces.Box(0, 9, (5, 6, 2), np.int64)),
            keep_unwrapped,
            keep_unwrapped,
            marks=pytest.mark.slow,
        ),
        (
            "MultiInputPolicy",
            lambda: NoiseEnv(MIXED),
            lambda env: VecNormalize(env, norm_obs_keys=["offset"]),
            keep_unwrapped,
        ),
    ],
)
def test_export_matches_model_on_raw_observations(policy, make_env, wrap, stack, tmp_path):
    def make_envs():
        return make_vec_env(lambda: copy.deepcopy(make_env()), 5, seed=1)

    options = {"learning_starts": 20, "policy_kwargs": {"dueling": True, "layer_norm": True}}
    model = NesPAQL(policy, wrap(make_envs()), buffer_size=100, seed=0, **options).learn(60)
    model.save(tmp_path / "model")
    NesPAQL.load(tmp_path / "model").export(tmp_path / "agent")
    contents = (tmp_path / "agent.onnx").read_bytes()
    assert_portable(contents)
    session = onnxruntime.InferenceSession(contents)
    if model.get_vec_normalize_env():
        model.get_vec_normalize_env().training = False
    raw_env, masked = stack(make_envs()), model.env.has_attr("action_masks")
    model.env.seed(1)
    raw, processed = raw_env.reset(), model.env.reset()
    for _ in range(4):
        masks = {"action_masks": np.array(raw_env.env_method("action_masks"))} if masked else {}
        feeds = (raw if isinstance(raw, dict) else {"obs": raw}) | masks
        actions, q, is_invalid = session.run(["action", "q", "invalid"], feeds)
        assert is_invalid.tolist() == [False] * 5
        np.testing.assert_allclose(q, model.q_net(model.policy.obs_to_tensor(processed)[0]).detach(), atol=1e-4)
        np.testing.assert_array_equal(actions, model.predict(processed, deterministic=True, **masks)[0])
        raw, processed = raw_env.step(actions)[0], model.env.step(actions)[0]
    assert th.is_grad_enabled() and sorted(path.name for path in tmp_path.iterdir()) == ["agent.onnx", "model.zip"]
    if key := {"MlpPolicy": "obs", "MultiInputPolicy": "offset"}.get(policy):  # VecNormalize clips these
        feeds[key][:3, -1] = np.nan, np.inf, -np.inf
        if masked:
            feeds["action_masks"][3] = False
        assert session.run(["invalid"], feeds)[0].tolist() == [True, True, True, masked, False]


def test_export_rejects_missing_statistics(tmp_path):
    DQN("MlpPolicy", VecNormalize(make_vec_env(NoiseEnv)), buffer_size=10).learn(4).save(tmp_path / "model")
    with pytest.raises(ValueError, match="VecNormalize"):
        NesPAQL.load(tmp_path / "model").export(tmp_path / "agent.onnx")


def test_export_with_arbitrary_keys_and_mask_key():
    keys = ["linear", "q", "q_", "action", "invalid", "a.b c/\u6a21", "network.linear.weight", "_linear", "tensors_0"]
    space = spaces.Dict(dict.fromkeys(keys, spaces.Box(-1, 1, (2,))) | {"legal": spaces.MultiBinary(12)})
    network, rng = SumNetwork(space, 12), np.random.default_rng(0)
    contents = export_network(network, spaces.MultiDiscrete([6, 6]), mask_key="legal")
    assert_portable(contents)
    session = onnxruntime.InferenceSession(contents)
    assert [value.name for value in session.get_inputs()] == list(space)
    assert [value.name for value in session.get_outputs()] == ["action_", "q__", "invalid_"]
    feeds = {key: rng.normal(size=(4, 2)).astype(np.float32) for key in keys} | {"legal": np.zeros((4, 12), np.int8)}
    feeds["legal"][:, 4] = feeds["legal"][:3, 7] = 1  # the last row has no legal action in its second dimension
    actions, q, is_invalid = session.run(None, feeds)
    np.testing.assert_allclose(q, network.linear(th.tensor(sum(feeds[key] for key in keys))).detach(), atol=1e-5)
    assert actions[:3].tolist() == [[4, 1]] * 3 and is_invalid.tolist() == [False, False, False, True]


@pytest.mark.parametrize("key", ["", "a\0b", "\udc80"])
def test_export_rejects_unrepresentable_key(key):
    with pytest.raises(ValueError, match="Dict key"):
        export_network(SumNetwork(spaces.Dict({key: spaces.Box(-1, 1, (2,))}), 3), spaces.Discrete(3))


@pytest.mark.slow
def test_export_raises_opset_for_custom_module():
    network = SumNetwork(spaces.Dict(action_masks=spaces.Box(-1, 1, (2,))), 3, th.nn.Hardswish())
    model = onnx.load_from_string(export_network(network, spaces.Discrete(3)))
    assert model.opset_import[0].version == 14  # which introduced HardSwish
    assert [value.name for value in model.graph.input] == ["action_masks", "action_masks_"]


def test_failed_verification_keeps_previous_file(tmp_path, monkeypatch):
    def translate_incorrectly(input, normalized_shape, weight=None, bias=None, eps=1e-5, cudnn_enable=True):
        return export._OPERATORS.Neg(input)

    monkeypatch.setattr(export, "_translate_layer_norm", translate_incorrectly)
    (path := tmp_path / "agent.onnx").write_bytes(b"previous")
    policy_kwargs = {"layer_norm": True, "dueling": False, "auto_scale": False, "net_arch": [4]}
    with pytest.raises(RuntimeError, match="'q' differs from torch"):
        NesPAQL("MlpPolicy", NoiseEnv(), buffer_size=10, seed=0, policy_kwargs=policy_kwargs).export(path)
    assert path.read_bytes() == b"previous"
