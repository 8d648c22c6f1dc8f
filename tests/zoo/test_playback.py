"""`enjoy`, `record_video` and `export_run` give a model the env that it was trained on."""

import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import rl_zoo3.utils
import yaml
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecFrameStack, unwrap_vec_normalize
from zoo_helpers import CARTPOLE, FIRST_RUN, RECORDER, RUN_0_4_0, CountingEnv, load_config, load_observation_count

from sb3_accelq import NesPAQL
from sb3_accelq.zoo.export import export_run
from sb3_accelq.zoo.frame_skip import resolve_frame_skip

ATARI = "stable_baselines3.common.atari_wrappers.AtariWrapper"


@pytest.fixture
def playback_envs(monkeypatch):
    """The envs that the scripts create."""
    envs, create = [], rl_zoo3.utils.create_test_env
    for module in (rl_zoo3, rl_zoo3.utils):
        monkeypatch.setattr(module, "create_test_env", lambda *a, **k: envs.append(create(*a, **k)) or envs[-1])
    return envs


@pytest.fixture
def export_calls(monkeypatch):
    """The model and path of each `export` call."""
    calls = []
    monkeypatch.setattr(NesPAQL, "export", lambda model, path: calls.append((model, path)), raising=False)
    return calls


def get_normalized_step_count(env):
    return int(unwrap_vec_normalize(env).obs_rms.count) - 1  # the first observation came from a reset


@pytest.mark.parametrize("stack", [None, 2])
def test_each_model_loads_own_statistics(run_zoo, playback_envs, recorded, export_calls, stack):
    params = f"normalize:True frame_stack:{stack} callback:{RECORDER} learning_starts:1000"
    run_zoo(f"train --algo nespaql {CARTPOLE} -n 160 --eval-freq 100 --eval-episodes 1 --save-freq 70 -params {params}")
    assert get_normalized_step_count(recorded["callbacks"][0][-1].eval_env) == 100
    for option in ("--load-best", "", "--load-checkpoint 70", "--load-last-checkpoint"):
        run_zoo(f"enjoy --algo nespaql {CARTPOLE} --no-render -n 3 {option}")
    run_zoo(f"record_video --algo nespaql {CARTPOLE} --no-render -n 2 --load-best")
    assert list(map(get_normalized_step_count, playback_envs)) == [100, 160, 70, 140, 100]

    assert export_run(Path(FIRST_RUN)) == Path(FIRST_RUN, "CartPole-v1.onnx")
    assert export_run(Path(FIRST_RUN), Path("a.onnx"), best=True) == export_calls[1][1] == Path("a.onnx")
    assert [(model.num_timesteps, get_normalized_step_count(model.env)) for model, _ in export_calls] == [
        (160, 160),
        (100, 100),
    ]
    assert isinstance(export_calls[0][0].env, VecFrameStack) == bool(stack)

    run_zoo(f"train --algo nespaql {CARTPOLE} -n 8 -i {FIRST_RUN}/rl_model_70_steps.zip")
    assert load_observation_count("logs/nespaql/CartPole-v1_2/CartPole-v1/vecnormalize.pkl") == pytest.approx(78, abs=3)


def test_enjoy_and_export_run_from_0_4_0(run_zoo, playback_envs, export_calls):
    shutil.copytree(RUN_0_4_0, FIRST_RUN)
    run_zoo(f"enjoy --algo nespaql {CARTPOLE} --no-render -n 3")
    with pytest.warns(UserWarning, match="no statistics for best_model.zip"):
        run_zoo(f"enjoy --algo nespaql {CARTPOLE} --no-render -n 3 --load-best")
    export_run(Path(shutil.move(FIRST_RUN, "moved [1]")))
    assert [get_normalized_step_count(env) for env in (*playback_envs[:2], export_calls[0][0].env)] == [600] * 3


def test_playback_restores_packages_and_env_kwargs(run_zoo, playback_envs, export_calls, monkeypatch):
    Path("my_lakes.py").write_text("import gymnasium as g\ng.register('Lake-v0', g.spec('FrozenLake-v1').entry_point)")
    Path("my.yml").write_text("default: {policy: MlpPolicy, env_kwargs: {map_name: 8x8}}")
    monkeypatch.syspath_prepend(".")

    def unregister_env():
        del gym.registry["Lake-v0"], sys.modules["my_lakes"]

    run_zoo("train --algo nespaql --env Lake-v0 --gym-packages my_lakes -conf my.yml -n 8 --eval-freq -1")
    unregister_env()
    run_zoo("record_video --algo nespaql --env Lake-v0 -f logs --no-render -n 2")
    unregister_env()
    export_run(Path("logs/nespaql/Lake-v0_1"))
    unregister_env()
    assert playback_envs[0].observation_space.n == export_calls[0][0].env.observation_space.n == 64


def test_export_rejects_invalid_directory():
    shutil.copytree(RUN_0_4_0, FIRST_RUN)
    for directory, message in {"absent": "not a directory", "logs": f"not a run.*Did you mean {FIRST_RUN}"}.items():
        with pytest.raises(ValueError, match=message):
            export_run(Path(directory))
    Path(FIRST_RUN, "CartPole-v1/vecnormalize.pkl").unlink()
    with pytest.raises(ValueError, match="statistics are missing"):
        export_run(Path(FIRST_RUN))
    Path(FIRST_RUN, "CartPole-v1.zip").unlink()
    with pytest.raises(ValueError, match=r"has not finished\. It has best_model"):
        export_run(Path(FIRST_RUN))
    Path(FIRST_RUN, "CartPole-v1/args.yml").write_text("algo: ppo")
    with pytest.raises(ValueError, match="is a run of ppo"):
        export_run(Path(FIRST_RUN))


def count_frames_per_step(env):
    ale = env.unwrapped.envs[0].unwrapped.ale
    env.reset()
    before = ale.getEpisodeFrameNumber()
    env.step(np.array([0]))
    return ale.getEpisodeFrameNumber() - before


def test_v5_frame_skip_of_new_and_old_runs(run_zoo, playback_envs, recorded):
    options, run_directory = "--algo nespaql --env ALE/Breakout-v5 -f logs", "logs/nespaql/ALE-Breakout-v5_1"
    params = f"n_envs:1 buffer_size:100 policy:SmallCnnPolicy callback:{RECORDER}"
    run_zoo(f"train {options} -n 1 --seed 0 --eval-env-kwargs difficulty:1 -params {params}")
    run_zoo(f"enjoy {options} --no-render -n 1")
    evaluator = next(callback for callback in recorded["callbacks"][0] if isinstance(callback, EvalCallback))
    assert list(map(count_frames_per_step, (recorded["model"][0].env, evaluator.eval_env, *playback_envs))) == [4] * 3

    old = load_config("ALE-Breakout-v5")
    assert old.pop("env_kwargs") == {"frameskip": 1}  # the only difference from a run of 0.4.0
    Path(run_directory, "ALE-Breakout-v5/config.yml").write_text(yaml.dump(old))
    run_zoo(f"enjoy {options} --no-render -n 1")
    run_zoo(f"train {options} -n 1 --eval-freq -1 -i {run_directory}/ALE-Breakout-v5.zip")
    assert count_frames_per_step(playback_envs[-1]) == count_frames_per_step(recorded["model"][1].env) == 16


@pytest.mark.parametrize(
    ("env", "hyperparams", "changes"),
    [
        ("Pong-v4", {"env_wrapper": ATARI}, {"env_kwargs": {"frameskip": 1}}),
        ("ALE/Pong-v5", {"env_wrapper": "gymnasium.wrappers.AtariPreprocessing"}, {"env_kwargs": {"frameskip": 1}}),
        ("ALE/Pong-v5", {"env_wrapper": [{ATARI: {"frame_skip": 2}}]}, {"env_kwargs": {"frameskip": 1}}),
        (
            "ALE/Pong-v5",
            {"env_wrapper": ATARI, "env_kwargs": {"frameskip": 2}},
            {"env_wrapper": [{ATARI: {"frame_skip": 1}}]},
        ),
        ("ALE/Pong-v5", {"env_wrapper": [{ATARI: {"frame_skip": 2}}], "env_kwargs": {"frameskip": 2}}, {}),
        ("ALE/Pong-v5", {"env_wrapper": [{ATARI: {"frame_skip": 1}}]}, {}),
        ("ALE/Pong-v5", {}, {}),
        ("PongNoFrameskip-v4", {"env_wrapper": ATARI}, {}),
    ],
)
def test_resolve_frame_skip(env, hyperparams, changes):
    assert resolve_frame_skip(hyperparams, env) == hyperparams | changes


@pytest.mark.parametrize(("save_freq", "step_count"), [(-1, 48), (20, 48), (60, 60)])
def test_load_last_checkpoint_takes_highest_step(run_zoo, playback_envs, capsys, monkeypatch, save_freq, step_count):
    save_checkpoint = NesPAQL.save_checkpoint
    monkeypatch.setattr(
        NesPAQL, "save_checkpoint", lambda model, path: model.num_timesteps == 48 and save_checkpoint(model, path)
    )
    params = (
        "'normalize:dict(clip_obs=3)' frame_stack:2 \"callback:{'sb3_accelq.CheckpointCallback':dict(save_freq=8)}\""
    )
    run_zoo(f"train --algo nespaql {CARTPOLE} -n {max(56, save_freq)} --save-freq {save_freq} -params {params}")
    run_zoo(f"enjoy --algo nespaql {CARTPOLE} --no-render -n 3 --load-last-checkpoint")
    assert (f"Loading {FIRST_RUN}/checkpoint/latest.zip" in capsys.readouterr().out) == (step_count == 48)
    assert (
        get_normalized_step_count(playback_envs[0]) == step_count
        and unwrap_vec_normalize(playback_envs[0]).clip_obs == 3
    )


def test_env_id_with_dot_is_saved_as_zip(run_zoo, monkeypatch):
    monkeypatch.setitem(gym.registry, "Pole0.5-v0", gym.envs.registration.EnvSpec("Pole0.5-v0", CountingEnv))
    run_zoo("train --algo nespaql --env Pole0.5-v0 -f logs -n 8")
    run_zoo("enjoy --algo nespaql --env Pole0.5-v0 -f logs --no-render -n 1")
