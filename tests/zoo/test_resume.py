"""Resuming a run with `-i`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from zoo_helpers import CARTPOLE, FIRST_RUN, RECORDER, RUN_0_4_0, load_config, load_model, load_observation_count

from sb3_accelq import NesPAQL

CONFIG_TEMPLATE = (
    "CartPole-v1: {policy: MlpPolicy, n_timesteps: 1000, exploration_fraction: 0.8, exploration_final_eps: 0.2,\n"
)
CONFIG_TEMPLATE += "  learning_starts: 100, train_freq: 4, n_steps: 1%s}"


def test_resume_keeps_timesteps_and_exploration(run_zoo, recorded):
    Path("run.yml").write_text(CONFIG_TEMPLATE % "")
    run_zoo(f"train --algo nespaql {CARTPOLE} -conf run.yml --save-replay-buffer")
    run_zoo(f"train --algo nespaql {CARTPOLE} -conf run.yml -i {FIRST_RUN}/CartPole-v1.zip -params callback:{RECORDER}")
    assert set(recorded["exploration"]) == {0.2}
    assert (load_model(run=2).num_timesteps, load_model(run=2)._n_updates) == (2000, (2000 - 100) // 4)


@pytest.mark.parametrize("model", ["CartPole-v1.zip", "checkpoint/latest.zip"])
def test_resume_keeps_saved_hyperparams(run_zoo, model):
    Path("run.yml").write_text(
        CONFIG_TEMPLATE % ", gamma: 0.9, callback: [sb3_accelq.CheckpointCallback: {save_freq: 100}]"
    )
    run_zoo(f"train --algo nespaql {CARTPOLE} -conf run.yml -n 200 -params batch_size:7")
    run_zoo(f"train --algo nespaql {CARTPOLE} -n 8 -i logs/nespaql/CartPole-v1_1/{model} -params tau:0.5")
    after = load_model(run=2)
    assert (after.gamma, after.batch_size, after.n_steps, after.tau) == (0.9, 7, 1, 0.5)
    assert not list(Path("logs").rglob("vecnormalize.pkl"))


@pytest.mark.parametrize("normalized", [False, True])
def test_standalone_model_normalizes_only_with_statistics(run_zoo, normalized):
    env = make_vec_env("CartPole-v1")
    NesPAQL("MlpPolicy", VecNormalize(env) if normalized else env).learn(8).save_checkpoint("standalone.zip")
    run_zoo(f"train --algo nespaql {CARTPOLE} -n 8 -i standalone.zip")
    assert len(list(Path("logs").rglob("vecnormalize.pkl"))) == normalized


def test_standalone_model_keeps_hyperparams(run_zoo):
    expected = {"n_steps": 2, "batch_size": 7, "target_update_interval": 11, "learning_starts": 3, "double_q": False}
    NesPAQL("MlpPolicy", make_vec_env("CartPole-v1", 2), learning_rate=0.125, **expected).learn(8).save_checkpoint(
        "standalone.zip"
    )
    run_zoo(f"train --algo nespaql {CARTPOLE} -n 8 -i standalone.zip")
    run_zoo(f"train --algo nespaql {CARTPOLE} -n 8 -i {FIRST_RUN}/CartPole-v1.zip")
    model = load_model(run=2)
    assert {key: getattr(model, key) for key in expected} == expected and (model.n_envs, model.lr_schedule(1)) == (
        2,
        0.125,
    )


def test_resume_finishes_run_after_sigterm(run_zoo, recorded):
    callbacks = f"[{RECORDER}, zoo_helpers.TerminateAtStep399, sb3_accelq.CheckpointCallback]"
    Path("run.yml").write_text(CONFIG_TEMPLATE % f", learning_rate: lin_1e-3, normalize: true, callback: {callbacks}")
    with pytest.raises(SystemExit, match="143"):
        run_zoo(f"train --algo nespaql {CARTPOLE} -conf run.yml")
    run_zoo(f"train --algo nespaql {CARTPOLE} -conf run.yml -i {FIRST_RUN}/checkpoint/latest.zip")
    run_zoo(f"train --algo nespaql {CARTPOLE} -conf run.yml -params callback:{RECORDER}")
    for key in ("exploration", "learning_rate"):
        np.testing.assert_allclose(*np.reshape(recorded[key], (2, -1)))
    assert load_model(run=2)._n_updates == load_model(run=3)._n_updates
    assert load_observation_count("logs/nespaql/CartPole-v1_2/CartPole-v1/vecnormalize.pkl") == pytest.approx(
        1000, abs=3
    )


def test_resume_rescales_linear_schedule(run_zoo, recorded):
    run_zoo(f"train --algo nespaql {CARTPOLE} -n 200 -params learning_rate:lin_1e-3 learning_starts:8")
    run_zoo(f"train --algo nespaql {CARTPOLE} -n 600 -i {FIRST_RUN}/CartPole-v1.zip -params callback:{RECORDER}")
    steps = np.append(np.arange(216, 800, 16), 800)
    np.testing.assert_allclose(recorded["learning_rate"], 1e-3 * (1 - steps / 800), atol=1e-9)


def test_resume_run_from_0_4_0(run_zoo):
    shutil.copytree(RUN_0_4_0, FIRST_RUN)
    run_zoo(f"train --algo nespaql {CARTPOLE} -n 8 -i {FIRST_RUN}/CartPole-v1.zip")
    model = load_model(run=2)
    assert load_config(run=2) == load_config() and (model.num_timesteps, model.n_steps) == (608, 8)
    assert load_observation_count("logs/nespaql/CartPole-v1_2/CartPole-v1/vecnormalize.pkl") == pytest.approx(
        608, abs=3
    )


@pytest.mark.parametrize("change", ["normalize:False", "policy:CnnPolicy", "'policy_kwargs:dict(net_arch=[9])'"])
def test_resume_rejects_network_or_normalize_change(run_zoo, change):
    shutil.copytree(RUN_0_4_0, FIRST_RUN)
    command = f"train --algo nespaql {CARTPOLE} -n 8 -i {FIRST_RUN}/CartPole-v1.zip -params"
    with pytest.raises(ValueError, match="-i cannot change " + change.strip("'").partition(":")[0]):
        run_zoo(f"{command} {change}")
    run_zoo(f"{command} 'policy_kwargs:dict(net_arch=[8])' 'normalize:dict(norm_reward=False)'")  # unchanged values


def test_resume_with_conf_keeps_normalization(run_zoo):
    shutil.copytree(RUN_0_4_0, FIRST_RUN)
    Path("run.yml").write_text(CONFIG_TEMPLATE % ", normalize: false, batch_size: 5")
    with pytest.warns(UserWarning, match="Ignoring normalize=False"):
        run_zoo(f"train --algo nespaql {CARTPOLE} -n 8 -i {FIRST_RUN}/CartPole-v1.zip -conf run.yml")
    assert load_model(run=2).batch_size == 5 and load_config(run=2)["normalize"] == load_config()["normalize"]
    assert load_observation_count("logs/nespaql/CartPole-v1_2/CartPole-v1/vecnormalize.pkl") > 600


def test_resume_keeps_env_kwargs(run_zoo):
    command = "train --algo nespaql --env FrozenLake-v1 -f logs -n 8"
    run_zoo(f"{command} --env-kwargs \"map_name:'8x8'\"")
    run_zoo(f"{command} -i logs/nespaql/FrozenLake-v1_1/FrozenLake-v1.zip")
    assert load_model(env="FrozenLake-v1", run=2).observation_space.n == 64


def test_resume_gets_own_tensorboard_directory(run_zoo):
    for options in ("", "", f"-i {FIRST_RUN}/CartPole-v1.zip"):
        run_zoo(f"train --algo nespaql {CARTPOLE} -n 8 --eval-freq -1 -tb tb {options}")
    assert sorted(path.parent.name for path in Path("tb").rglob("events*")) == ["NesPAQL_1", "NesPAQL_2", "NesPAQL_3"]


def test_resume_applies_gamma_to_vecnormalize(run_zoo, recorded):
    shutil.copytree(RUN_0_4_0, FIRST_RUN)
    run_zoo(
        f"train --algo nespaql {CARTPOLE} -n 8 -i {FIRST_RUN}/CartPole-v1.zip -params gamma:0.5 callback:{RECORDER}"
    )
    assert recorded["model"][0].get_vec_normalize_env().gamma == 0.5


def test_resume_applies_or_reports_buffer_size(run_zoo, recorded, recwarn):
    run_zoo(f"train --algo nespaql {CARTPOLE} -n 8 --save-replay-buffer -params buffer_size:100")
    params = f"buffer_size:500 callback:{RECORDER}"
    run_zoo(f"train --algo nespaql {CARTPOLE} -n 8 -i {FIRST_RUN}/CartPole-v1.zip -params {params}")
    reported = any("buffer_size=500 does not apply" in str(warning.message) for warning in recwarn)
    assert recorded["model"][0].replay_buffer.buffer_size == (100 if reported else 500)


def test_run_with_module_paths_of_0_5_0(run_zoo):
    callback = "sb3_accelq.dqn.saving.checkpoint.CheckpointCallback"
    wrapper = "sb3_accelq.dqn.collecting.masks.InfoActionMask"
    Path("run.yml").write_text(f"Taxi-v4: {{policy: MlpPolicy, env_wrapper: {wrapper}, callback: {callback}}}")
    run_directory, arguments = Path("logs/nespaql/Taxi-v4_1"), "--algo nespaql --env Taxi-v4 -f logs -n 8"
    run_zoo(f"train {arguments} -conf run.yml")
    assert load_config("Taxi-v4")["env_wrapper"] == wrapper and (run_directory / "checkpoint/latest.zip").exists()
    run_zoo(f"enjoy {arguments} --no-render")
    run_zoo(f"train {arguments} -i {run_directory}/Taxi-v4.zip")
    assert load_model(env="Taxi-v4", run=2)._run_state.trained_with_masks
