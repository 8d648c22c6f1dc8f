"""Other packages' ids work in the zoo's commands without `--gym-packages`."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import FlattenObservation
from moviepy import VideoFileClip
from rl_zoo3.exp_manager import ExperimentManager
from zoo_helpers import load_model

from sb3_accelq import FastDQN
from sb3_accelq.experiments.compare.study import compare_algorithms


def unregister_envs(prefix):
    for env_id in [env_id for env_id in gym.registry if env_id.startswith(prefix)]:
        del gym.registry[env_id]


@pytest.mark.parametrize("vec_env", ["dummy", pytest.param("subproc", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("package", "env", "shape"),
    [("minatar", "MinAtar/Breakout-v1", (10, 10, 4)), ("minigrid", "MiniGrid-Empty-5x5-v0", (3, 7, 7))],
)
def test_grid_envs_train_and_enjoy(run_zoo, capsys, package, env, shape, vec_env):
    pytest.importorskip(package)
    unregister_envs("MinAtar/")
    game = f"--algo nespaql --env={env} -f logs"
    run_zoo(f"train {game} -n 32 --vec-env {vec_env} --eval-freq -1 -params learning_starts:8 n_envs:2")
    model = load_model(env=env.replace("/", "-"))
    assert model.observation_space.shape == shape and model._n_updates > 0
    unregister_envs("MinAtar/")
    run_zoo(f"enjoy {game} --no-render -n 200")
    assert "Episode Reward" in capsys.readouterr().out


def test_minatar_evaluation_has_time_limit(run_zoo, monkeypatch):
    pytest.importorskip("minatar")
    monkeypatch.setattr(FastDQN, "predict", lambda *_, **__: (np.zeros(1, int), None))
    run_zoo("train --algo nespaql --env MinAtar/Seaquest-v1 -f logs -n 8 --eval-freq 8 --eval-episodes 1")
    assert np.load(next(Path("logs").rglob("evaluations.npz")))["ep_lengths"].tolist() == [[10_000]]


@pytest.mark.slow
def test_compare_registers_family(tmp_path):
    pytest.importorskip("minatar")
    unregister_envs("MinAtar/")
    report, failures = compare_algorithms(
        ["nespaql"], ["MinAtar/Breakout-v1"], range(1), tmp_path, n_timesteps=8, eval_freq=8
    )
    assert not failures and "MinAtar/Breakout-v1" in report.read_text()


def test_minatar_video_is_upscaled(run_zoo):
    pytest.importorskip("minatar")
    game = "--algo nespaql --env MinAtar/Breakout-v1 -f logs"
    run_zoo(f"train {game} -n 8 --eval-freq -1")
    run_zoo(f"record_video {game} -n 3 --no-render")
    with VideoFileClip(next(Path("logs").rglob("*.mp4"))) as video:
        assert video.size == [320, 320] and video.get_frame(0).max() > 100


def test_dm_control_ids_resolve(run_zoo, monkeypatch):
    pytest.importorskip("dm_control")
    created = []
    monkeypatch.setattr(
        ExperimentManager, "_preprocess_action_noise", lambda *args: created.append(args[3]) or sys.exit()
    )
    with pytest.raises(SystemExit):
        run_zoo("train --algo nespaql --env dm_control/cartpole-balance-v0 --eval-freq -1")
    assert created[0].reset().shape == (1, 5) and created[0].env_is_wrapped(FlattenObservation) == [True]


def test_missing_package_error(run_zoo, monkeypatch):
    unregister_envs("MinAtar/")
    monkeypatch.setitem(sys.modules, "minatar", None)
    with pytest.raises(ValueError, match="pip install minatar"):
        run_zoo("train --algo nespaql --env MinAtar/Breakout-v1")
