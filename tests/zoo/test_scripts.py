"""The zoo's scripts, run as by `python -m` from an empty directory."""

import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from moviepy import VideoFileClip
from stable_baselines3 import DQN
from zoo_helpers import CARTPOLE, load_model

from sb3_accelq import NativeAtari, NesPAQL
from sb3_accelq.zoo import ALGORITHM_NAMES
from sb3_accelq.zoo.configs import CONFIG_DIRECTORY, get_default_hyperparams


@pytest.mark.parametrize("algo", ALGORITHM_NAMES)
def test_train_then_enjoy(run_zoo, algo, capsys):
    run_zoo(f"train --algo {algo} {CARTPOLE} -n 1200 --eval-freq 600 --eval-episodes 1")
    model = load_model(algo)
    assert type(model).__name__ == ALGORITHM_NAMES[algo] and model._n_updates > 0
    run_zoo(f"enjoy --algo {algo} {CARTPOLE} --no-render -n 600 --load-best")
    assert "Episode Reward" in capsys.readouterr().out


def test_pong_train_and_enjoy(run_zoo, capsys):
    pong = "--algo nespaql --env PongNoFrameskip-v4 -f logs"
    run_zoo(f"train {pong} -n 120 --eval-freq -1 -params learning_starts:20")
    model = load_model(env="PongNoFrameskip-v4")
    assert model._trainer.sync_state.update_count > 0 and type(model.learner).__name__ == "FusedLearner"
    default = NesPAQL("AutoPolicy", NativeAtari("ALE/Boxing-v5", 16), learning_starts=20, seed=model.seed, verbose=1)
    assert repr(model._config) == repr(default._config) and not model.sync_rule().samples_batches
    run_zoo(f"enjoy {pong} --no-render -n 1200")
    assert "Atari Episode Score" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "native"),
    [
        ("", True),
        ("frame_stack:2 --env-kwargs repeat_action_probability:0.25", True),
        ("native_atari:False", False),
        ("--vec-env dummy", False),
        ("--env-kwargs difficulty:1", False),
    ],
)
def test_atari_playback_uses_training_env_type(run_zoo, monkeypatch, options, native):
    created, original_init = [], NativeAtari.__init__
    monkeypatch.setattr(
        NativeAtari, "__init__", lambda *args, **kwargs: created.append(kwargs) or original_init(*args, **kwargs)
    )
    pong = "--algo nespaql --env PongNoFrameskip-v4 -f logs"
    run_zoo(f"train {pong} -n 8 --eval-freq -1 -params n_envs:1 {options}")
    run_zoo(f"enjoy {pong} -n 2 {'' if native else '--no-render'}")
    run_zoo(f"record_video {pong} -n 3 --no-render")
    assert [kwargs.get("render_mode") for kwargs in created] == [None, "human", "rgb_array"] * native
    assert all(("repeat_action_probability" in kwargs) == ("repeat" in options) for kwargs in created)
    with VideoFileClip(next(Path("logs").rglob("*.mp4"))) as video:
        assert video.size == [160, 210]


def test_paper_atari_config(run_zoo):
    run_zoo("train --algo nespaql --env PongNoFrameskip-v4 -f logs -conf paper_atari.yml -n 8 --eval-freq -1")
    model = load_model(env="PongNoFrameskip-v4")
    assert (model.tau, model.beta1, model.beta2, model.safeguard) == (0.9, 0.2, 0.2, False)
    assert model.prioritized_replay and not model.double_q and "dueling" not in model.policy_kwargs
    assert (model.gamma, model.advantage_learning, model.n_steps, model.warmup_updates) == (0.99, 0, 1, 0)


@pytest.mark.parametrize("algo", ALGORITHM_NAMES)
def test_default_config_entries_train(run_zoo, algo):
    for key in yaml.safe_load((CONFIG_DIRECTORY / "recipes.yml").read_text()).keys() - {"atari"}:
        if re.search(r"LunarLander|Pong|\*", key):
            continue  # Box2D is an extra, and Atari and the families have separate tests
        env = {"default": "CliffWalking-v1"}.get(key, key)
        run_zoo(f"train --algo {algo} --env {env} -f logs -n 48 --eval-freq -1 -params learning_starts:8")
        assert load_model(algo, env.replace("/", "-"))._n_updates > 0, key


@pytest.mark.parametrize("algo", ALGORITHM_NAMES)
def test_every_atari_game_but_pong_has_random_shifts(algo):
    shifts = {
        env_id: get_default_hyperparams(algo, env_id)["random_shift"]
        for env_id, spec in gym.registry.items()
        if spec.kwargs.get("game") in ("pong", "boxing")
    }
    assert len(shifts) >= 10
    assert shifts == {env_id: 0 if "Pong" in env_id or algo == "fastdqn" else 4 for env_id in shifts}


def test_masks_apply_to_evaluation_tuning_and_enjoy(run_zoo, recwarn, capsys):
    run_zoo("train --algo nespaql --env Taxi-v4 -f logs -n 200 --eval-freq 100 --eval-episodes 1")
    assert np.load("logs/nespaql/Taxi-v4_1/evaluations.npz")["results"].min() >= -200  # illegal moves cost 10 each
    run_zoo("enjoy --algo nespaql --env Taxi-v4 -f logs --no-render -n 201")
    assert float(re.search(r"Episode Reward: (\S+)", capsys.readouterr().out)[1]) >= -200
    run_zoo(
        "train --algo nespaql --env Taxi-v4 -f logs -n 40 -optimize --n-trials 1 --n-evaluations 1 --no-optim-plots"
    )
    assert not [warning for warning in recwarn if re.search("action_masks|not of the same type", str(warning.message))]


def test_scientific_notation_config_with_subproc(run_zoo):
    Path("my.yml").write_text(
        "CartPole-v1: {policy: MlpPolicy, n_timesteps: 4e2, n_envs: 2, beta2: 1e-1, learning_rate: 1e-3,\n"
        "  buffer_size: !!float 1e5, policy_kwargs: {dueling: true}}"
    )
    run_zoo(f"train --algo nespaql {CARTPOLE} -conf my.yml --vec-env subproc --eval-freq -1 -params double_q:True")
    model = load_model()
    assert (model.num_timesteps, model.n_envs, model.beta2, model.lr_schedule(1)) == (400, 2, 0.1, 1e-3)
    assert model.buffer_size == 100_000 and model.double_q and model.q_net.dueling


@pytest.mark.slow
def test_video_plots_and_benchmark(run_zoo, monkeypatch, capsys):
    for _ in range(2):  # plot_from_file needs several runs
        run_zoo(f"train --algo cql {CARTPOLE} -n 600 --eval-freq 300 --eval-episodes 2")
    run_zoo(f"record_video --algo cql {CARTPOLE} -n 5 --no-render")
    assert [video.stat().st_size > 0 for video in Path("logs").rglob("*.mp4")] == [True]
    run_zoo("plots.plot_train -a cql -e CartPole-v1 -f logs -w 2")
    run_zoo("plots.all_plots -a cql -e CartPole-v1 -f logs -o table --no-display")
    run_zoo("plots.plot_from_file -i table.pkl -l CQL")
    assert re.search(r"CartPole-v1 *\|\d+ \+/- \d+", capsys.readouterr().out)
    Path("enjoy.py").write_text("from rl_zoo3.enjoy import enjoy\nenjoy()")  # as in the zoo's checkout
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    run_zoo("benchmark --log-dir logs --benchmark-dir scores -n 600 --no-hub --test-mode")
    assert "|cql" in Path("scores/benchmark.md").read_text()


def test_console_script_registers_algorithms():
    script = Path(sys.executable).with_name("rl_zoo3")
    subprocess.run([script, *f"train --algo hbpaql {CARTPOLE} -n 8".split()], check=True)
    assert load_model("hbpaql").num_timesteps == 8


def test_upstream_algorithms_are_unchanged(run_zoo):
    run_zoo(f"train --algo dqn {CARTPOLE} -n 256")
    run_zoo(f"train --algo dqn {CARTPOLE} -n 256 -i logs/dqn/CartPole-v1_1/CartPole-v1.zip")
    model = load_model("dqn", run=2)
    assert type(model) is DQN and (model.num_timesteps, model.lr_schedule(1)) == (256, 2.3e-3)
