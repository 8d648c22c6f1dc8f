"""The CUDA graph learner. Without a GPU, everything but the capture itself runs on the CPU."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    ALGORITHMS,
    IMAGE,
    LEARNERS,
    MIXED,
    MaskedNoiseEnv,
    NoiseEnv,
    assert_matches_dqn,
    get_parameter_vector,
)
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_accelq import DivergenceError, FastDQN, NesPAQL
from sb3_accelq.dqn.learners import cuda_graphs
from sb3_accelq.dqn.learners.eager import TorchLearner
from sb3_accelq.dqn.learners.graph import MAX_GRAPH_COUNT, GraphLearner
from sb3_accelq.replay import device_cache

SETTINGS = {"learning_starts": 30, "target_update_interval": 24, "buffer_size": 200, "seed": 0}
SETTINGS |= {"train_freq": 4, "batch_size": 32}
ALL_OPTIONS = {
    "double_q": True,
    "prioritized_replay": True,
    "n_steps": 3,
    "learning_rate": LinearSchedule(3e-3, 0.0, 1.0),
    "policy_kwargs": {"dueling": True, "layer_norm": True},
}


def disable_graphs(monkeypatch):
    monkeypatch.setattr("sb3_accelq.dqn.fast_dqn.create_learner", lambda policy, _: TorchLearner(policy))


@pytest.mark.parametrize(
    ("learner", "policy", "space", "kwargs"),
    [
        ("GraphLearner", "MlpPolicy", None, {}),
        ("GraphLearner", "MlpPolicy", spaces.Discrete(7), {"max_grad_norm": 0.05}),
        ("GraphLearner", "MlpPolicy", None, {"policy_kwargs": {"optimizer_class": th.optim.AdamW}}),
        ("GraphLearner", "MultiInputPolicy", MIXED, {}),
        ("GraphLearner", "CnnPolicy", IMAGE, {}),
        ("GraphLearner", "CnnPolicy", spaces.Box(0, 255, (36, 36, 2), np.uint8), {}),
        ("TorchLearner", "MlpPolicy", None, {"policy_kwargs": LEARNERS["TorchLearner"]}),
        ("TorchLearner", "MlpPolicy", None, {"policy_kwargs": {"optimizer_class": th.optim.RMSprop}}),
    ],
)
def test_weights_match_dqn(device, learner, policy, space, kwargs):
    assert_matches_dqn(learner, policy, space, device, **kwargs)


def test_advantage_learning_change_matches_eager_learner(device, monkeypatch):
    def train_model():
        model = NesPAQL("MlpPolicy", NoiseEnv(), advantage_learning=0.8, device=device, **SETTINGS, **ALL_OPTIONS)
        model.learn(150).advantage_learning = 0.3
        return model.learn(100, reset_num_timesteps=False).learner

    replayed = train_model()
    assert type(replayed) is GraphLearner
    disable_graphs(monkeypatch)
    th.testing.assert_close(replayed.get_flat_parameters(), train_model().get_flat_parameters(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_option_changes_match_eager_learner(device, algorithm, monkeypatch):
    def train_model(learner):
        model = algorithm("MlpPolicy", MaskedNoiseEnv(), device=device, **SETTINGS, **ALL_OPTIONS).learn(150)
        model.max_grad_norm, model.batch_size, model.double_q = 0.1, 20, False
        model.learn(100, reset_num_timesteps=False)
        model.policy.optimizer.param_groups[0]["betas"] = (0.5, 0.9)
        model.learn(100, reset_num_timesteps=False)
        assert type(model.learner) is learner
        return model

    replayed = train_model(GraphLearner)
    disable_graphs(monkeypatch)
    eager = train_model(TorchLearner)
    np.testing.assert_array_equal(replayed.replay_buffer.actions, eager.replay_buffer.actions)
    np.testing.assert_allclose(get_parameter_vector(replayed.policy), get_parameter_vector(eager.policy), atol=2e-5)


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_frame_cache_tracks_buffer_growth_wraparound_and_reset(device, fits_in_memory, monkeypatch):
    def train_model(learner):
        env = VecFrameStack(make_vec_env(lambda: NoiseEnv(spaces.Box(0, 255, (36, 36, 1), np.uint8)), 2), 3)
        # With a larger learning rate, every ReLU would become inactive and the frames would have no effect.
        model = NesPAQL("CnnPolicy", env, device=device, learning_rate=1e-5, n_steps=3, **SETTINGS)
        start = get_parameter_vector(model.policy)
        assert type(model.learn(320).learner) is learner
        is_cached = getattr(model.learner, "_frames", None) is not None
        model.replay_buffer.reset()
        return get_parameter_vector(model.learn(100).policy) - start, is_cached

    monkeypatch.setattr(device_cache, "_FRAMES_PER_UPLOAD", 16)
    monkeypatch.setattr(device_cache, "_INITIAL_BYTES", 1)
    if not fits_in_memory:
        monkeypatch.setattr(
            device_cache, "get_free_bytes", lambda _: 4 * 150 * 36 * 36
        )  # enough for the first steps only
    replayed, is_cached = train_model(GraphLearner)
    assert is_cached == fits_in_memory
    disable_graphs(monkeypatch)
    eager, _ = train_model(TorchLearner)
    assert np.linalg.norm(replayed - eager) < 1e-3 * np.linalg.norm(eager)


def test_predict_matches_network_with_bounded_graph_count(device):
    model, rng = FastDQN("MlpPolicy", NoiseEnv(), device=device, seed=0), np.random.default_rng(0)
    for count in [*range(1, 12), 1, 300]:
        for _ in range(6):
            observations = rng.normal(size=(5, count)).T[::-1] if count < 300 else rng.normal(size=(count, 5))
            model.q_net.q_net[-1].bias.data.normal_(0, 0.1)
            expected = model.q_net(th.tensor(observations.copy(), device=device)).argmax(1).cpu()
            np.testing.assert_array_equal(model.predict(observations, deterministic=True)[0], expected)
    assert len(model.learner._graphs) == MAX_GRAPH_COUNT


def test_resume_is_exact_and_loads_on_any_device(device, tmp_path):
    def train_first_half():
        return NesPAQL("CnnPolicy", NoiseEnv(IMAGE), device=device, **SETTINGS, **ALL_OPTIONS).learn(100)

    uninterrupted, saved = train_first_half().learn(100, reset_num_timesteps=False), train_first_half()
    saved.save_checkpoint(tmp_path / "run")
    resumed = NesPAQL.load(tmp_path / "run", saved.env, device, force_reset=False).learn(100, reset_num_timesteps=False)
    np.testing.assert_array_equal(get_parameter_vector(resumed.policy), get_parameter_vector(uninterrupted.policy))
    for moved in NesPAQL.load(tmp_path / "run", saved.env, "cpu"), DQN.load(tmp_path / "run", saved.env, device):
        np.testing.assert_array_equal(get_parameter_vector(moved.policy), get_parameter_vector(saved.policy))
        assert (get_parameter_vector(moved.learn(60).policy) != get_parameter_vector(saved.policy)).any()


def test_training_continues_after_external_network_use(device):
    model = FastDQN("MlpPolicy", NoiseEnv(), device=device, **SETTINGS)
    output = model.q_net(th.ones(1, 5, device=device))
    with th.inference_mode():
        for _ in range(6):
            model.predict(np.ones((1, 5), np.float32), deterministic=True)
    model.learn(100).policy.optimizer.state.clear()
    model.train(6, 32)
    assert output.requires_grad and {int(state["step"]) for state in model.policy.optimizer.state.values()} == {6}


def test_deep_copy_trains_independently(device):
    model = FastDQN("MlpPolicy", NoiseEnv(), device=device, **SETTINGS).learn(100)
    copied, before = copy.deepcopy(model), get_parameter_vector(model.policy)
    copied.train(6, 32)
    np.testing.assert_array_equal(get_parameter_vector(model.policy), before)
    model.train(6, 32)
    np.testing.assert_array_equal(get_parameter_vector(copied.policy), get_parameter_vector(model.policy))


def test_non_finite_gradient_keeps_weights(device):
    model = FastDQN("MlpPolicy", NoiseEnv(), device=device, **SETTINGS).learn(100)
    before = get_parameter_vector(model.policy)
    model.replay_buffer.rewards[:] = np.nan
    with pytest.raises(DivergenceError):
        model.train(1, 32)
    np.testing.assert_array_equal(get_parameter_vector(model.policy), before)


def test_threaded_training_matches_serial_training(device):
    def train_model(seed):
        return get_parameter_vector(
            NesPAQL("MlpPolicy", NoiseEnv(), device=device, **SETTINGS | {"seed": seed}).learn(120).policy
        )

    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(train_model, range(6))), list(map(train_model, range(6))))


def raise_capture_error(graph_function):
    raise RuntimeError("operation not permitted when stream is capturing")


def capture_stale_graph(graph_function):
    return SimpleNamespace(replay=lambda: None)


def capture_corrupting_graph(graph_function):
    def replay():
        graph_function._run_eagerly()
        for group in graph_function._state[:1]:
            group[0].add_(1.0)

    return SimpleNamespace(replay=replay)


@pytest.mark.parametrize(
    ("capture", "reason"),
    [(raise_capture_error, "not permitted"), (capture_stale_graph, "differed"), (capture_corrupting_graph, "differed")],
)
def test_bad_graph_falls_back_to_eager_learner(device, capture, reason, monkeypatch):
    def train_model():
        return NesPAQL("MlpPolicy", NoiseEnv(), device=device, **SETTINGS).learn(200)

    monkeypatch.setattr(cuda_graphs.CudaGraphFunction, "_capture", capture)
    with pytest.warns(UserWarning, match=f"TorchLearner, because .*{reason}"):
        model = train_model()
    assert type(model.learner) is TorchLearner and reason in repr(model.learner)
    disable_graphs(monkeypatch)
    np.testing.assert_allclose(
        get_parameter_vector(model.policy), get_parameter_vector(train_model().policy), atol=2e-5
    )


@pytest.mark.gpu
@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
def test_real_capture_error_leaves_device_usable(monkeypatch):
    run = cuda_graphs.CudaGraphFunction._run_eagerly
    monkeypatch.setattr(
        cuda_graphs.CudaGraphFunction, "_run_eagerly", lambda self: (run(self), self._device_buffer[0].item())
    )
    with pytest.warns(UserWarning, match="capturing a CUDA graph failed"):
        model = FastDQN("MlpPolicy", NoiseEnv(), device="cuda", **SETTINGS).learn(200)
    assert model._n_updates == 43 and th.randn(3, device="cuda").isfinite().all()


def test_graph_survives_destruction_of_another(device):
    def train_model(with_second_model):
        model = FastDQN("MlpPolicy", NoiseEnv(), device=device, **SETTINGS).learn(100)
        if with_second_model:
            FastDQN("MlpPolicy", NoiseEnv(), device=device, **SETTINGS).learn(100)
            gc.collect()
            th.cuda.empty_cache()
        return get_parameter_vector(model.learn(100, reset_num_timesteps=False).policy)

    np.testing.assert_array_equal(train_model(True), train_model(False))
