"""The defaults for many envs, split runs, observation structures and joint actions, and the summary of a run."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import CounterEnv, NoiseEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

from sb3_accelq import NativeAtari, NesPAQL


@pytest.mark.parametrize("n_envs", [1, 3, 8, 64])
def test_updates_per_transition_do_not_depend_on_n_envs(n_envs):
    model = NesPAQL("AutoPolicy", make_vec_env(CounterEnv, n_envs), batch_size=8).learn(1536)
    assert model._n_updates == pytest.approx((1536 - 500) / 2, rel=0.12)
    assert model._trainer.sync_state.update_count == pytest.approx(model._n_updates / 8, rel=0.05)


@pytest.mark.parametrize(("arguments", "expected"), [({"train_freq": 2}, (2, 1)), ({"gradient_steps": 3}, (16, 3))])
def test_named_training_schedule_overrides_n_envs(arguments, expected):
    model = NesPAQL("AutoPolicy", make_vec_env(CounterEnv, 16), **arguments)
    assert (model.train_freq.frequency, model.gradient_steps) == expected


@pytest.mark.parametrize("reset_num_timesteps", [False, True])
def test_short_calls_continue_one_run(reset_num_timesteps, tmp_path):
    def record_rate(*_):
        rates.append(model.policy.optimizer.param_groups[0]["lr"])
        return True

    model = NesPAQL("AutoPolicy", CounterEnv(), batch_size=8)
    for call in range(5):
        rates = []
        model.learn(200, record_rate, reset_num_timesteps=reset_num_timesteps)
        if call == 3:
            model.save_checkpoint(tmp_path / "run")
            model = NesPAQL.load(tmp_path / "run", CounterEnv())
    assert model._n_updates == 252
    assert model.exploration_rate == pytest.approx(1 - 0.98 * 1000 / (model.exploration_fraction * 50_000))
    assert rates[100] == pytest.approx(2e-3 * (1 - 0.9 * 896 / 50_000)) and rates[-1] < 6e-4


@pytest.mark.parametrize(
    "arguments", [{"learning_starts": 50}, {"exploration_fraction": 0.5}, {"learning_rate": LinearSchedule(1e-3, 0, 1)}]
)
def test_named_schedule_restarts_with_each_call(arguments):
    model = NesPAQL("AutoPolicy", CounterEnv(), **arguments).learn(40)
    with pytest.warns(UserWarning, match="no gradient step"):
        model.learn(40)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(0, 10_000, (4, 3), np.int64), "FlattenExtractor"),
        (spaces.Box(0, np.tile([1, 9, 99, 200], (4, 1)), (4, 4), np.uint8), "FlattenExtractor"),
        (spaces.Box(0, 9, (4, 8), np.uint8), "FlattenExtractor"),
        (spaces.Box(-1, 1, (5, 5)), "FlattenExtractor"),
        (spaces.Box(-1, 1, (6, 7)), "GridCNN"),
        (spaces.Box(0, 2, (3, 3), np.int8), "GridCNN"),
        (spaces.MultiBinary((10, 10, 4)), "GridCNN"),
    ],
)
def test_auto_policy_selects_by_structure(space, expected):
    model = NesPAQL("AutoPolicy", NoiseEnv(space))
    assert type(model.q_net.features_extractor).__name__ == expected and expected in model.policy.describe_network()


@pytest.mark.parametrize("shape", [(1, 64, 64), (1, 45, 70)])
@pytest.mark.parametrize("is_dict", [False, True])
def test_auto_policy_reads_every_pixel(shape, is_dict):
    space = spaces.Box(0, 255, shape, np.uint8)
    model = NesPAQL(
        "AutoPolicy", NoiseEnv(spaces.Dict(image=space) if is_dict else space), seed=0, advantage_learning=0
    )
    images = (255 * th.rand(8, *shape)).requires_grad_()
    q_values = model.q_net({"image": images} if is_dict else images)
    q_values.sum().backward()
    assert images.grad.abs().sum(0).all()
    observations = images.detach().numpy().astype(np.uint8)
    expected = model.q_net({"image": th.tensor(observations)} if is_dict else th.tensor(observations)).detach()
    np.testing.assert_allclose(
        model.predict_q_values({"image": observations} if is_dict else observations), expected, atol=1e-5
    )


def test_joint_actions_coordinate():
    class CoordinationEnv(gym.Env):
        observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([4, 4, 4])

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, 10.0 if (action == 3).all() else -8.0 * (action == 3).sum(), True, False, {}

    model = NesPAQL("AutoPolicy", CoordinationEnv(), seed=0).learn(2000)
    assert model.predict(0, deterministic=True)[0].tolist() == [3, 3, 3]
    assert NesPAQL("AutoPolicy", CoordinationEnv(), network_version=1).learner.action_encoder.n_branches == 3


def test_summary_reports_returns_and_trouble(capsys):
    space = spaces.Box(0, 100, (2,))
    env = gym.wrappers.TransformObservation(CounterEnv(), lambda obs: np.float32([obs[0], 5]), space)
    model = NesPAQL("AutoPolicy", env, verbose=1, learning_starts=0, learning_rate=0.0, exploration_fraction=0.01)
    model.q_net.q_net[-2].bias.data[1] = 100
    model.learn(650, log_interval=None)
    output = capsys.readouterr().out
    assert "91 in the first 10 episodes, 91 in the last" in output and "did not improve" in output
    assert "action 1 was taken in" in output and "obs[1] never varied" in output and "obs[0]" not in output


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({}, "cpu"), ({"device": "cuda"}, "cuda"), ({"policy_kwargs": {"net_arch": [512, 512]}}, "cuda")],
)
def test_auto_device_is_cpu_for_small_mlp(monkeypatch, arguments, expected):
    def report_device(model):
        raise InterruptedError(model.device.type)

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("stable_baselines3.DQN._setup_model", report_device)
    with pytest.raises(InterruptedError, match=expected):
        NesPAQL("AutoPolicy", "CartPole-v1", **arguments)


def test_learning_rate_warms_up_over_gradient_steps():
    model, rates = NesPAQL("MlpPolicy", NoiseEnv(), learning_rate=0.01, warmup_updates=5).learn(50), []
    for gradient_steps in (1, 2, 1, 1, 1):
        model.train(gradient_steps)
        rates.append(model.policy.optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.002, 0.006, 0.008, 0.01, 0.01])


@pytest.mark.parametrize(
    ("policy", "is_dict"),
    [("AutoPolicy", False), ("CnnPolicy", False), ("AutoPolicy", True), ("MultiInputPolicy", True)],
)
def test_every_image_network_warms_up(policy, is_dict):
    image = spaces.Box(0, 255, (1, 36, 36), np.uint8)
    env = NoiseEnv(spaces.Dict(image=image) if is_dict else image)
    assert NesPAQL(policy, env, buffer_size=10).warmup_updates == 500
    assert NesPAQL(policy, env, buffer_size=10, network_version=1).warmup_updates == 0


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["AutoPolicy", "SmallCnnPolicy", "CenteredCnnPolicy"])
def test_image_defaults_keep_filters_active(policy):
    env = NativeAtari("PongNoFrameskip-v4", 16, seed=122)
    model = NesPAQL(policy, env, seed=122).learn(300_000, lambda values, _: values["self"].num_timesteps < 2400)
    env.close()
    images = model.replay_buffer.sample(64).observations / 255
    maps = model.q_net.features_extractor.cnn[:4](images)
    assert (maps.amax((0, 2, 3)) > 0).float().mean() > 0.9
