import copy
import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

from sb3_accelq import linear, tabular
from sb3_accelq.envs.counterexamples import StarEnv
from sb3_accelq.linear import serialization

FIXTURE = Path(__file__).parents[1] / "fixtures" / "linear_v1.zip"


@pytest.mark.parametrize("learner_class", [linear.QLearning, linear.GreedyGQ, linear.CoupledQ])
@pytest.mark.parametrize(
    ("env_id", "features"),
    [("FrozenLake-v1", None), ("AccelQ/Star-v0", None), ("MountainCar-v0", linear.GaussianGrid(3, low=[-1, -0.1]))],
)
def test_load_restores_weights_and_updates(learner_class, env_id, features, tmp_path):
    model = learner_class(env_id, features, gamma=0.9, seed=0).learn(3000)
    model.save(tmp_path / "model")
    loaded, observation = learner_class.load(tmp_path / "model"), model.env.reset(seed=0)[0]
    assert loaded.num_timesteps == 3000 and model.weights.any()
    for learner in (model, loaded):
        learner.fit([observation], [1], [1.0], [observation], [False], n_updates=3)
    np.testing.assert_array_equal(loaded.weights, model.weights)
    assert learner_class.load(tmp_path / "model.zip", env_id).learn(10).num_timesteps == 3010


def test_load_opens_format_1():
    model = linear.CoupledQ.load(FIXTURE)
    assert (model.gamma, model.tau, model.whitening, model.num_timesteps) == (0.9, 0.125, 0.5, 0)
    # The center of the state space is equidistant from all four Gaussians, and the weights are 0, 1, 2, ...
    assert model.q_values([-0.3, 0]) == pytest.approx([3, 11, 19], abs=1e-5)


def test_load_keeps_format_1_defaults(tmp_path):
    contents = serialization.read_archive(FIXTURE)
    contents["settings"]["whitening"], contents["features"]["arguments"]["width"] = None, None
    contents["state"] = {"num_timesteps": 0, "n_updates": 0, "squared_scale": 1, "plausible": 11, "whitening": 0.75}
    serialization.write_archive(tmp_path / "old", contents | {"version": 1})
    model = linear.CoupledQ.load(tmp_path / "old", "MountainCar-v0")
    assert (model.features.width, model.tau, model.whitening) == (1 / 2, 0.125, 0.75)
    assert model.learn(1000).whitening not in (0.75, 1)  # still adaptive


def test_load_opens_format_2(tmp_path):
    """Version 0.5.0 wrote the file after 2,000 steps on the star, and computed the expected weights."""
    path = FIXTURE.with_name("linear_v2.zip")
    model = linear.CoupledQ.load(path, StarEnv(), seed=0)
    model.save(tmp_path / "copy")
    np.testing.assert_equal(serialization.read_archive(tmp_path / "copy"), serialization.read_archive(path))
    assert (model.num_timesteps, model.replay, model.whitening) == (2000, True, pytest.approx(0.95419709))
    assert model.target_weights[:3] == pytest.approx([0.10383769, 0.08915239, 0.08126451])
    assert model.learn(300).weights[:3] == pytest.approx([1.80427362, 1.8452764, 1.90884779])


def test_pickles_of_0_5_0_load():
    """The pickle includes the weights that version 0.5.0 reached after 1,500 more steps."""
    saved = pickle.loads(FIXTURE.with_name("solvers_0_5_0.pkl").read_bytes())
    for model, expected in zip(saved["learners"], saved["continued_weights"], strict=True):
        assert vars(model).keys() == vars(type(model)(StarEnv()).learn(1)).keys()
        np.testing.assert_allclose(model.learn(1500).weights, expected, rtol=1e-6)
    np.testing.assert_allclose(saved["without_env"].q_values([-0.5, 0]), saved["q_values"])
    for result in (saved["tabular"], tabular.solve(saved["mdp"], 0.5), saved["fixed_point"]):
        assert result.q.item() == pytest.approx(2)
    assert saved["lqr"].gain.item() == pytest.approx((np.sqrt(5) - 1) / 2) and len(saved["transitions"].costs) == 3


def test_load_restores_reduced_whitening(tmp_path):
    linear.CoupledQ("AccelQ/Star-v0", seed=0).learn(2000).save(tmp_path / "model")
    model = linear.CoupledQ.load(tmp_path / "model", "AccelQ/Star-v0")
    assert model.whitening < 0.99 and np.abs(model.learn(20_000).q_values(np.arange(7))).max() < 1e-6


@pytest.mark.parametrize("mode", ["wb", "ab", "w+b"])
def test_save_supports_file_objects(mode, tmp_path):
    model, buffer = linear.GreedyGQ("CliffWalking-v1", seed=0).learn(500), io.BytesIO()
    with open(tmp_path / "model.zip", mode) as file:
        model.save(file)
    model.save(buffer)
    for source in (tmp_path / "model.zip", buffer):
        np.testing.assert_array_equal(linear.GreedyGQ.load(source).weights, model.weights)


@pytest.mark.parametrize("env_id", ["CliffWalking-v1", "MountainCar-v0", "AccelQ/Star-v0"])
def test_pickle_and_deepcopy_continue_identically(env_id):
    model = linear.CoupledQ(env_id, replay=True, buffer_size=200, seed=0).learn(500)
    copies = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    model.learn(500)
    for clone in copies:
        np.testing.assert_array_equal(clone.learn(500).weights, model.weights)


def test_load_requires_feature_function(tmp_path):
    def compute_features(state):
        return [1, state]

    model = linear.QLearning("AccelQ/FiniteMDP-v0", compute_features, seed=0).learn(100)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="feature function"):
        linear.QLearning.load(tmp_path / "model")
    assert linear.QLearning.load(tmp_path / "model", features=compute_features).q_values(3) == pytest.approx(
        model.q_values(3)
    )


def test_load_rejects_newer_format(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "VERSION", serialization.VERSION + 1)
        linear.QLearning("FrozenLake-v1").save(tmp_path / "future")
    with pytest.raises(ValueError, match=r"future\.zip has format version .* upgrade"):
        linear.QLearning.load(tmp_path / "future")


def test_load_rejects_corrupt_files(tmp_path):
    path, original = tmp_path / "broken.zip", FIXTURE.read_bytes()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", "{}")
    for contents in (path.read_bytes(), b"", b"some text", original[: len(original) // 2], original[:-30]):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=r"broken\.zip is corrupt"):
            linear.CoupledQ.load(path)


def test_load_rejects_wrong_class_or_env():
    with pytest.raises(ValueError, match="contains a CoupledQ"):
        linear.QLearning.load(FIXTURE)
    with pytest.raises(ValueError, match="spaces do not match"):
        linear.CoupledQ.load(FIXTURE, "Acrobot-v1")
    with pytest.raises(ValueError, match="no environment"):
        linear.CoupledQ.load(FIXTURE).learn(1)


def test_failed_save_keeps_previous_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("no space left")

    model = linear.QLearning("FrozenLake-v1", gamma=0.5)
    model.save(tmp_path / "model")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        model.save(tmp_path / "model")
    assert linear.QLearning.load(tmp_path / "model").gamma == 0.5 and len(list(tmp_path.iterdir())) == 1
