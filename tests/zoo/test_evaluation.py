"""Evaluation always ends, and episodes that end by themselves keep their length."""

import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import rl_zoo3.utils
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from zoo_helpers import CountingEnv, RecordingCallback, load_model

from sb3_accelq.zoo import evaluation, launcher, manager

TRAIN = "train --algo nespaql -f logs -n 8 --eval-freq 8 --eval-episodes 2"
CAP_MESSAGE = "reached the cap of 50 steps"


@pytest.fixture
def low_cap(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_EVALUATION_STEPS", 50)
    monkeypatch.setitem(gym.registry, "Endless-v0", EnvSpec("Endless-v0", CountingEnv))
    monkeypatch.setitem(gym.registry, "Limited-v0", EnvSpec("Limited-v0", CountingEnv, max_episode_steps=70))


def load_evaluations():
    return np.load(next(Path().rglob("evaluations.npz")))


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ("--env Endless-v0", 50),
        ("--env Endless-v0 --n-eval-envs 2 --env-kwargs max_episode_steps:None", 50),
        ("--env Limited-v0 --env-kwargs max_episode_steps:-1", 50),
        ("--env Limited-v0 --eval-env-kwargs max_episode_steps:-1", 50),
        ("--env Endless-v0 --env-kwargs terminal_step:9 --eval-env-kwargs max_steps:None", 50),
        ("--env Endless-v0 -params env_wrapper:gymnasium.wrappers.Autoreset", 50),
        ("--env Limited-v0", 70),
        ("--env Endless-v0 --env-kwargs max_episode_steps:80", 80),
        ("--env Endless-v0 --env-kwargs max_steps:60", 60),
        ("--env Endless-v0 --env-kwargs terminal_step:49", 49),
        # The Monitor's report of these episodes never reaches evaluate_policy.
        ("--env Endless-v0 -params \"env_wrapper:{'gymnasium.wrappers.TimeLimit':dict(max_episode_steps=90)}\"", 90),
        ("--env Limited-v0 -params env_wrapper:zoo_helpers.DropInfo", 70),
    ],
)
def test_episode_length(run_zoo, low_cap, recwarn, options, length):
    run_zoo(f"{TRAIN} {options}")
    assert load_evaluations()["ep_lengths"].tolist() == load_evaluations()["results"].tolist() == [[length] * 2]
    assert any(CAP_MESSAGE in str(warning.message) for warning in recwarn) == (length == 50)


def test_cap_exceeds_atari_game_length():
    assert evaluation.MAX_EVALUATION_STEPS > 108_000 // 4


def test_cap_applies_to_trials(run_zoo, low_cap):
    search = "-optimize --n-trials 1 --n-evaluations 1 --no-optim-plots --optimization-log-path trials"
    with pytest.warns(UserWarning, match=CAP_MESSAGE):
        run_zoo(f"{TRAIN} --env Endless-v0 {search}")
    assert load_evaluations()["ep_lengths"].tolist() == [[50, 50]]


@pytest.mark.parametrize("algo", ["nespaql", "dqn"])
def test_cap_applies_to_compared_algorithms(low_cap, algo):
    Path("my.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 8, buffer_size: 100}")
    arguments = f"--algo {algo} --env Endless-v0 -conf my.yml --eval-freq 8 --eval-episodes 1".split()
    with pytest.warns(UserWarning, match=CAP_MESSAGE):
        launcher.run_training(arguments, 1, lambda *_: RecordingCallback())
    assert load_evaluations()["ep_lengths"].tolist() == [[50]]


def test_cap_applies_to_push_to_hub(run_zoo, low_cap, monkeypatch):
    run_zoo("train --algo nespaql -f logs -n 8 --env Endless-v0")
    monkeypatch.setattr(sys, "argv", ["push_to_hub.py"])
    env = rl_zoo3.utils.create_test_env(
        "Endless-v0", stats_path="logs/nespaql/Endless-v0_1/Endless-v0", should_render=False, hyperparams={}
    )
    with pytest.warns(UserWarning, match=CAP_MESSAGE):
        assert evaluate_policy(load_model(env="Endless-v0"), env, 1)[0] == 50


@pytest.mark.slow
def test_cap_applies_in_worker_processes(run_zoo, low_cap):
    run_zoo(f"{TRAIN} --env Endless-v0 --vec-env subproc --n-eval-envs 2")
    assert load_evaluations()["ep_lengths"].tolist() == [[30_000, 30_000]]  # workers import the module anew


@pytest.mark.parametrize(("frame_limit", "step_count"), [(0, 50), (400, 98)])
def test_atari_cap_counts_agent_steps_across_lives(low_cap, frame_limit, step_count):
    env = make_vec_env(
        "BreakoutNoFrameskip-v4",
        env_kwargs={"max_num_frames_per_episode": frame_limit},
        wrapper_class=evaluation.EvaluationStepLimit,
        wrapper_kwargs={"env_wrapper": lambda env: AtariWrapper(env, noop_max=0)},
    )
    env.reset()
    with warnings.catch_warnings(action="ignore"):
        ends = [step for step in range(1, step_count + 1) if "episode" in env.step(np.array([0]))[3][0]]
    assert len(ends) == 1 and step_count - 12 <= ends[0]  # each lost life costs 3 steps inside reset()


def test_native_atari_without_frame_limit_is_capped(run_zoo, low_cap):
    with pytest.warns(UserWarning, match="cap of 50 steps"):
        run_zoo(f"{TRAIN} --env PongNoFrameskip-v4 -params n_envs:1 --eval-env-kwargs max_num_frames_per_episode:0")
    assert 0 < load_evaluations()["ep_lengths"].max() <= 50 * 4


@pytest.mark.parametrize(("options", "expected"), [("--eval-episodes 3", 3), ("--eval-episodes 3 --n-eval-envs 1", 1)])
def test_native_atari_evaluates_episodes_in_parallel(run_zoo, monkeypatch, options, expected):
    env_counts, create_env = [], manager.create_native_env
    monkeypatch.setattr(manager, "create_native_env", lambda *args: env_counts.append(args[2]) or create_env(*args))
    limit = "--eval-env-kwargs max_num_frames_per_episode:100"
    run_zoo(f"{TRAIN} --env PongNoFrameskip-v4 {options} {limit} -params n_envs:2")
    assert sorted(env_counts) == sorted([2, expected])
    assert load_evaluations()["results"].shape[1] == 3
