"""`-optimize` and `--trial-id`."""

import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
import rl_zoo3
import torch as th
from helpers import NoiseEnv
from optuna.storages.journal import JournalFileBackend
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.dqn.policies import DQNPolicy
from zoo_helpers import CARTPOLE, FIRST_RUN, RECORDER, RUN_0_4_0, load_model, load_observation_count

from sb3_accelq.zoo import ALGORITHM_NAMES, samplers

SEARCH = "-optimize --n-evaluations 1 --eval-episodes 1 --no-optim-plots --seed 0"
STUDY = "--storage study.log --study-name s"


def sample_trial(algo, base, fixed=(), seed=0, **context):
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask()
    setattr(trial, samplers.CONTEXT_ATTRIBUTE, samplers.SearchContext(base, fixed))
    return trial, HYPERPARAMS_SAMPLER[algo](trial, 3, 1, {"using_her_replay_buffer": False} | context)


@pytest.mark.parametrize("algo", ALGORITHM_NAMES)
def test_samples_are_valid_and_keep_policy_kwargs(algo):
    base = {"policy_kwargs": {"activation_fn": th.nn.Tanh, "net_arch": [3]}}
    for seed in range(15):
        trial, hyperparams = sample_trial(algo, base, seed=seed)
        converted = HYPERPARAMS_CONVERTER[algo](trial.params)
        converted["policy_kwargs"]["activation_fn"] = th.nn.Tanh
        assert hyperparams == converted and hyperparams["policy_kwargs"]["net_arch"] != [3]
        assert rl_zoo3.ALGOS[algo]("MlpPolicy", NoiseEnv(), **hyperparams).policy.activation_fn is th.nn.Tanh
    expected = {"fastdqn": set(), "hbpaql": {"beta2"}, "nespaql": {"beta1", "beta2"}, "cql": {"whitening"}}[algo]
    assert hyperparams.keys() >= expected | {"double_q", "prioritized_replay", "n_steps"}


@pytest.mark.parametrize("algo", ALGORITHM_NAMES)
def test_sampled_interval_allows_50_target_updates(algo):
    for seed in range(15):
        trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask()
        setattr(trial, samplers.CONTEXT_ATTRIBUTE, samplers.SearchContext({"target_update_interval": 2000}, (), 5000))
        assert HYPERPARAMS_SAMPLER[algo](trial)["target_update_interval"] <= 100


@pytest.mark.parametrize("algo", ["hbpaql", "nespaql", "cql"])
def test_search_ranges_contain_defaults(algo):
    model, (trial, _) = rl_zoo3.ALGOS[algo]("MlpPolicy", NoiseEnv()), sample_trial(algo, {})
    defaults = vars(model._config) | {"learning_rate": model.lr_schedule(0.5)}
    ranges = {
        name: distribution
        for name, distribution in trial.distributions.items()
        if name in defaults and hasattr(distribution, "low")
    }
    assert len(ranges) > 5 and all(
        distribution.low <= defaults[name] < distribution.high for name, distribution in ranges.items()
    )


def test_samplers_omit_fixed_and_unsupported_keys():
    _, hyperparams = sample_trial(
        "nespaql", {"replay_buffer_class": ReplayBuffer, "policy": DQNPolicy}, {"gamma", "train_freq"}
    )
    assert not hyperparams.keys() & {"prioritized_replay", "n_steps", "gamma", "train_freq"}
    assert hyperparams["policy_kwargs"].keys() == {"net_arch"}
    _, hyperparams = sample_trial("nespaql", {}, using_her_replay_buffer=True, her_kwargs={"copy_info_dict": True})
    assert hyperparams["replay_buffer_kwargs"].keys() == {"copy_info_dict", "n_sampled_goal", "goal_selection_strategy"}
    assert "n_steps" not in hyperparams


def get_settings(model):
    names = "gamma batch_size train_freq gradient_steps tau beta1 n_steps learning_starts policy_kwargs num_timesteps"
    settings = {name: getattr(model, name) for name in names.split()}
    return settings | {"rate": model.lr_schedule(0.5), "normalizer_gamma": model.get_vec_normalize_env().gamma}


def test_trial_id_reproduces_hyperparams(run_zoo, recorded):
    Path("my.yml").write_text(
        f"default: {{policy: MlpPolicy, n_timesteps: 999, gamma: 0.5, normalize: true, callback: {RECORDER},\n"
        "  policy_kwargs: 'dict(activation_fn=nn.Tanh, dueling=True)'}"
    )
    command, params = f"train --algo nespaql {CARTPOLE} {STUDY}", "-params batch_size:5 learning_starts:9"
    run_zoo(f"{command} {SEARCH} -conf my.yml -n 40 --n-trials 2 {params} --optimization-log-path trials")
    run_zoo(f"{command} --trial-id 0")
    run_zoo(f"{command} --trial-id 1 -conf my.yml -n 40 {params}")
    first, second, *trained = map(get_settings, recorded["model"])
    assert trained == [first, second] and first != second
    assert first["batch_size"] == 5 and first["policy_kwargs"]["activation_fn"] is th.nn.Tanh
    assert first["normalizer_gamma"] == first["gamma"] == 1 - load_study("s").trials[0].params["one_minus_gamma"]
    assert "batch_size_pow" not in load_study("s").trials[0].params
    assert load_observation_count("trials/trial_0/vecnormalize.pkl") == pytest.approx(40, abs=2)

    run_zoo(f"{command} --trial-id 0 -params gamma:0.25 'policy_kwargs:dict(net_arch=[6])'")
    changed = get_settings(recorded["model"][-1])
    assert changed["gamma"] == 0.25 and changed["tau"] == first["tau"] and changed["policy_kwargs"]["net_arch"] == [6]
    for invalid_options, message in {
        f"{STUDY} --trial-id 2": "it has 2 trials",
        f"{STUDY} --trial-id -1": "trial -1",
        "--trial-id 0": "requires --storage",
        "--storage study.log --study-name other --trial-id 0": "no study 'other'",
        "--storage other.log --study-name s --trial-id 0": "other.log does not exist",
    }.items():
        with pytest.raises(ValueError, match=message):
            run_zoo(f"train --algo nespaql {CARTPOLE} {invalid_options}")


def test_diverging_trial_is_pruned(run_zoo, monkeypatch):
    created = []

    def create_env():
        created.append(env := NoiseEnv())
        # The zoo creates the first env only to read its spaces. The second is the first trial's.
        return gym.wrappers.TransformReward(env, lambda reward: np.nan) if len(created) == 2 else env

    monkeypatch.setitem(gym.registry, "Flaky-v0", gym.envs.registration.EnvSpec("Flaky-v0", create_env))
    run_zoo(
        "train --algo nespaql --env Flaky-v0 -f logs -n 40 -optimize --n-trials 3 --n-evaluations 1 --no-optim-plots "
        "--storage study.log --study-name flaky"
    )
    assert [trial.state.name for trial in load_study("flaky").trials] == ["PRUNED", "COMPLETE", "COMPLETE"]
    run_zoo("train --algo nespaql --env Flaky-v0 -f logs -n 8 --storage study.log --study-name flaky --trial-id 2")
    assert load_model(env="Flaky-v0", run=2).beta1 == load_study("flaky").trials[2].params["beta1"]


def test_study_on_masked_stacked_dict_env(run_zoo, recorded, monkeypatch):
    Path("my_boards.py").write_text(
        "import gymnasium as g, helpers\n"
        "space = g.spaces.Dict(a=g.spaces.Box(0, 1, (2,)), b=g.spaces.Box(0, 1, (3,)))\n"
        "class Board(helpers.MaskedNoiseEnv):\n"
        "    def step(self, action):\n"
        "        assert self.action_masks()[action]\n"
        "        return super().step(action)\n"
        "g.register('Board-v0', lambda: Board(space))"
    )
    monkeypatch.syspath_prepend(".")
    command = f"train --algo cql --env Board-v0 --gym-packages my_boards {STUDY}"
    params = f"policy:MultiInputPolicy frame_stack:2 learning_starts:8 batch_size:4 callback:{RECORDER}"
    run_zoo(f"{command} {SEARCH} -n 40 --n-trials 2 -params {params}")
    run_zoo(f"{command} --trial-id 1 --eval-freq 20 --eval-episodes 1")
    del gym.registry["Board-v0"], sys.modules["my_boards"]
    assert [trial.state.name for trial in load_study("s").trials] == ["COMPLETE"] * 2
    assert [(model.observation_space["b"].shape, model._n_updates > 0) for model in recorded["model"]] == [
        ((6,), True)
    ] * 3


def test_enjoy_skips_study_directory(run_zoo, capsys):
    shutil.copytree(RUN_0_4_0, FIRST_RUN)
    run_zoo(f"train --algo nespaql {CARTPOLE} {SEARCH} -n 40 --n-trials 1")
    run_zoo(f"enjoy --algo nespaql {CARTPOLE} --no-render -n 1")
    assert f"Loading {FIRST_RUN}/CartPole-v1.zip" in capsys.readouterr().out


def load_study(name):
    return optuna.load_study(study_name=name, storage=optuna.storages.JournalStorage(JournalFileBackend("study.log")))


@pytest.mark.slow
def test_two_processes_share_one_study():
    command = f"-m rl_zoo3.train --algo hbpaql {CARTPOLE} -n 40 -optimize --n-trials 2 --n-evaluations 1"
    command += " --no-optim-plots --storage study.log --study-name shared"
    processes = [subprocess.Popen([sys.executable, *command.split(), "--seed", seed]) for seed in "12"]
    assert [process.wait() for process in processes] == [0, 0]
    assert len({trial.params["beta2"] for trial in load_study("shared").trials if trial.value is not None}) == 4
