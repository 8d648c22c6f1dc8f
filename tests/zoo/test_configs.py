"""Config files and `-params`: entry selection, parsing and validation."""

from pathlib import Path

import pytest
import torch as th
import yaml
from stable_baselines3.common.callbacks import EvalCallback
from zoo_helpers import CARTPOLE, RECORDER, load_config, load_model

from sb3_accelq.zoo import ALGORITHM_NAMES
from sb3_accelq.zoo.config_parsing import get_cli_option, parse_hyperparams
from sb3_accelq.zoo.configs import get_default_hyperparams, load_config_entry, read_config

ATARI = "stable_baselines3.common.atari_wrappers.AtariWrapper"
INHERITANCE_CONFIG = """
default: {a: 1, b: 1, c: 1, cql: {b: 2, c: 2}}
Cart*: {inherits: default, a: 3}
CartPole-*: {inherits: Cart*, c: 4, hbpaql: {a: 5}}
CartPole-v0: {a: 6}
"""


@pytest.mark.parametrize(
    ("algo", "env", "expected"),
    [
        ("nespaql", "Acrobot-v1", {"a": 1, "b": 1, "c": 1}),
        ("cql", "Acrobot-v1", {"a": 1, "b": 2, "c": 2}),
        ("cql", "CartPole-v1", {"a": 3, "b": 2, "c": 4}),
        ("hbpaql", "CartPole-v1", {"a": 5, "b": 1, "c": 4}),
        ("hbpaql", "CartPole-v0", {"a": 6}),
    ],
)
def test_entry_selection_and_inheritance(algo, env, expected):
    Path("my.yml").write_text(INHERITANCE_CONFIG)
    assert load_config_entry("my.yml", algo, env) == expected


@pytest.mark.parametrize("config_algo", ALGORITHM_NAMES)
def test_conf_accepts_algorithm_name(config_algo):
    for conf in (f"{config_algo}.yml", f"hyperparams/{config_algo}.yml"):
        assert load_config_entry(conf, "nespaql", "CartPole-v1") == get_default_hyperparams(config_algo, "CartPole-v1")
    with pytest.raises(FileNotFoundError):
        load_config_entry(f"elsewhere/{config_algo}.yml", "nespaql", "CartPole-v1")
    Path(f"{config_algo}.yml").write_text("default: {custom: 1}")
    assert load_config_entry(f"{config_algo}.yml", "nespaql", "CartPole-v1") == {"custom": 1}


def test_yaml_parses_python_literals():
    Path("my.yml").write_text("a: 1e5\nb: None\nc: (1, 'episode')\nd: 010\ne: 1:30\nf: '1e5'\ng: 1_000\nh: (see)")
    expected = {"a": 1e5, "b": None, "c": (1, "episode"), "d": 10, "e": "1:30", "f": "1e5", "g": 1000, "h": "(see)"}
    assert read_config("my.yml") == expected


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("normalize", "False", False),
        ("normalize", " true", True),
        ("normalize", {}, True),
        ("normalize", "dict(norm_obs=False)", "dict(norm_obs=False)"),
        ("normalize", {"norm_reward": "False", "clip_obs": "1e1"}, {"norm_reward": False, "clip_obs": 10.0}),
        ("normalize", "dict(norm_obs='false', norm_obs_keys='None')", {"norm_obs": False, "norm_obs_keys": None}),
        ("n_envs", "2", 2),
        ("frame_stack", "None", None),
        ("buffer_size", "1e5", 1e5),
        ("learning_rate", "1e-3", 1e-3),
        ("policy_kwargs", {"normalize_images": "False"}, {"normalize_images": False}),
        ("policy_kwargs", {"activation_fn": "nn.Tanh"}, {"activation_fn": th.nn.Tanh}),
        (
            "policy_kwargs",
            {"optimizer_kwargs": {"amsgrad": "False", "eps": "1e-5", "betas": [0.5, 0.9]}},
            {"optimizer_kwargs": {"amsgrad": False, "eps": 1e-5, "betas": (0.5, 0.9)}},
        ),
        ("replay_buffer_kwargs", {"handle_timeout_termination": "false"}, {"handle_timeout_termination": False}),
        ("monitor_kwargs", {"info_keywords": ["prob"]}, {"info_keywords": ("prob",)}),
        ("env_kwargs", {"is_slippery": "False", "map_name": "1e5"}, {"is_slippery": False, "map_name": "1e5"}),
        (
            "env_wrapper",
            [{ATARI: {"clip_reward": "False", "noop_max": 1e1}}],
            [{ATARI: {"clip_reward": False, "noop_max": 10}}],
        ),
        ("env_wrapper", [{ATARI: None}], [ATARI]),
    ],
)
def test_parse_hyperparams_converts_types(key, value, expected):
    assert repr(parse_hyperparams({key: value}, "FrozenLake-v1")) == repr({key: expected})


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        *((f"learning_rate: {rate}", "learning_rate") for rate in ("exp_1e-3", "lin_-1", "lin_nan", "true", ".inf")),
        ("normalize: maybe", "normalize"),
        ("normalize: 2", "normalize"),
        ("normalize: {norm_obs: Flase}", "norm_obs must be True or False"),
        ("normalise: true", "'normalise'. Did you mean 'normalize'"),
        ("gama: 0.9", "'gama'. Did you mean 'gamma'"),
        ("n_envs: 1.5", "n_envs"),
        ("cql: {}, nespaql: {policy: [MlpPolicy]}", "policy must be a name"),
        ("seed: 3", "--seed"),
        ("gamma: 0.9, gamma: 0.5", "Duplicate key 'gamma'"),
        ("env_wrapper: gymnasium.wrappers.Absent", "env_wrapper"),
        ("policy_kwargs: [64]", "policy_kwargs must be a dict"),
        ("inherits: defualt", "inherits 'defualt'.*Did you mean 'default'"),
        ("inherits: default", "inherits from itself"),
        ("}\ncartpole-v1: {", "must be spelled 'CartPole-v1'"),
    ],
)
def test_invalid_value_raises_and_removes_run(run_zoo, lines, message):
    Path("my.yml").write_text(f"default: {{policy: MlpPolicy, n_timesteps: 8, {lines}}}")
    with pytest.raises((ValueError, TypeError), match=message):
        run_zoo(f"train --algo nespaql {CARTPOLE} -conf my.yml")
    assert not list(Path("logs").glob("*/*"))


def test_config_with_disabled_options(run_zoo, capsys):
    disabled = "normalize: 'False', frame_stack: None, vec_env_wrapper: null, replay_buffer_class: None"
    Path("my.yml").write_text(f"default: {{policy: MlpPolicy, {disabled}}}")
    run_zoo(f"train --algo nespaql {CARTPOLE} -conf my.yml -n 8")
    run_zoo(f"enjoy --algo nespaql {CARTPOLE} --no-render -n 60")
    assert "Episode Reward" in capsys.readouterr().out and not list(Path("logs").rglob("*.pkl"))


def test_params_accumulate_and_accept_unquoted_words(run_zoo, capsys):
    run_zoo(f"train -params learning_rate:lin_1e-3 double_q:false --algo nespaql {CARTPOLE} -n 8 -params batch_size:7")
    model = load_model()
    assert (model.lr_schedule(0.5), model.double_q, model.batch_size) == (5e-4, False, 7)
    with pytest.raises(SystemExit):
        run_zoo(f"train --algo nespaql {CARTPOLE} -params gamma=0.9")
    assert "takes key:value, not 'gamma=0.9'" in capsys.readouterr().err


def test_vecnormalize_keeps_explicit_gamma(run_zoo, recorded):
    run_zoo(f"train --algo nespaql {CARTPOLE} -n 8 -params gamma:0.9 'normalize:dict(gamma=0.5)' callback:{RECORDER}")
    assert recorded["model"][0].get_vec_normalize_env().gamma == 0.5 and load_config()["normalize"] == {"gamma": 0.5}


def test_eval_env_gets_merged_env_kwargs(run_zoo, recorded):
    entry = {"policy": "MlpPolicy", "env_kwargs": {"map_name": "8x8"}, "callback": RECORDER}
    Path("my.yml").write_text(yaml.dump({"default": entry}))
    run_zoo("train --algo nespaql --env FrozenLake-v1 -conf my.yml -n 8 --env-kwargs is_slippery:False")
    evaluator = next(callback for callback in recorded["callbacks"][0] if isinstance(callback, EvalCallback))
    for env in (recorded["model"][0].env, evaluator.eval_env):
        assert env.observation_space.n == 64 and len(env.get_attr("P")[0][0][0]) == 1


@pytest.mark.parametrize("source", ["my_config.py", "my_config"])
def test_python_config(run_zoo, monkeypatch, source):
    Path("my_config.py").write_text(
        "import torch\n"
        "hyperparams = {'default': dict(policy='MlpPolicy', policy_kwargs=dict(activation_fn=torch.nn.Tanh))}"
    )
    monkeypatch.syspath_prepend(".")
    run_zoo(f"train --algo nespaql {CARTPOLE} -conf {source} -n 8")
    assert load_model().policy.activation_fn is th.nn.Tanh


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("--env A --env=B", "B"), ("-n 3 --env A -params a:1", "A"), ("--env-kwargs a:1 -h", None), ("--env", None)],
)
def test_get_cli_option(monkeypatch, arguments, expected):
    monkeypatch.setattr("sys.argv", ["train", *arguments.split()])
    assert get_cli_option("--env") == expected
