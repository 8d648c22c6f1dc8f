"""Optuna search spaces: the zoo's DQN space for FastDQN, and a space around the defaults for the other algorithms."""

from collections.abc import Callable, Collection
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

from optuna import Trial

CONTEXT_ATTRIBUTE = "accelq_context"  # the attribute of a trial that holds its SearchContext
MIN_TARGET_UPDATES = 50  # per trial; with fewer, values cannot propagate over the horizon
NESTED_KEYS = {
    "policy_kwargs": ("net_arch", "dueling", "layer_norm"),
    "replay_buffer_kwargs": ("n_sampled_goal", "goal_selection_strategy"),
}
_NET_ARCHS = {"small": [64, 64], "wider": [128, 128], "medium": [256, 256], "big": [400, 300]}

SearchSpace = dict[str, Callable[[Trial], object]]  # keyed by the hyperparameter that each suggestion determines


class SearchContext(NamedTuple):
    """What restricts a trial's search space.

    :param base: the model's arguments that sampled values override
    :param fixed_keys: the hyperparameters that are excluded from the search
    :param n_timesteps: the length of the trial
    """

    base: dict[str, Any]
    fixed_keys: Collection[str] = ()
    n_timesteps: int = 10**9


# Each binds the arguments of a Trial method, and returns a function of the trial.
_suggest_float = partial(methodcaller, "suggest_float")
_suggest_int = partial(methodcaller, "suggest_int")
_suggest_choice = partial(methodcaller, "suggest_categorical", choices=(False, True))


def _suggest_interval(low: int, high: int, trial: Trial) -> int:
    high = min(high, getattr(trial, CONTEXT_ATTRIBUTE, SearchContext({})).n_timesteps // MIN_TARGET_UPDATES)
    return trial.suggest_int("target_update_interval", low, max(high, low), log=True)


_DQN_SPACE: SearchSpace = {
    "gamma": _suggest_float("one_minus_gamma", 1e-4, 0.03, log=True),
    "batch_size": _suggest_int("batch_size_pow", 2, 11),
    "learning_rate": _suggest_float("learning_rate", 1e-5, 2e-3, log=True),
    "train_freq": _suggest_int("train_freq", 1, 10),
    "gradient_steps": lambda trial: trial.suggest_int("subsample_steps", 1, min(trial.params["train_freq"], 8)),
    "exploration_final_eps": _suggest_float("exploration_final_eps", 0, 0.2),
    "exploration_fraction": _suggest_float("exploration_fraction", 0, 0.5),
    "target_update_interval": partial(_suggest_interval, 1, 20_000),
    "net_arch": _suggest_choice("net_arch", choices=("small", "medium", "big")),
    "double_q": _suggest_choice("double_q"),
}
_POLICY_SPACE: SearchSpace = {"dueling": _suggest_choice("dueling"), "layer_norm": _suggest_choice("layer_norm")}
_BUFFER_SPACE: SearchSpace = {
    "prioritized_replay": _suggest_choice("prioritized_replay"),
    "n_steps": _suggest_int("n_steps", 1, 16, log=True),
}
_HER_SPACE: SearchSpace = {
    "n_sampled_goal": _suggest_int("n_sampled_goal", 1, 5),
    "goal_selection_strategy": _suggest_choice("goal_selection_strategy", choices=("final", "episode", "future")),
}
_COMMON_SPACE: SearchSpace = {
    "gamma": _suggest_float("one_minus_gamma", 1e-3, 0.1, log=True),
    "batch_size": _suggest_int("batch_size_pow", 5, 8),
    "learning_rate": _suggest_float("learning_rate", 2e-4, 4e-3, log=True),
    "gradient_steps": _suggest_int("gradient_steps", 1, 16, log=True),
    "exploration_final_eps": _suggest_float("exploration_final_eps", 0.004, 0.1, log=True),
    "exploration_fraction": _suggest_float("exploration_fraction", 0.01, 0.3, log=True),
    "net_arch": _suggest_choice("net_arch", choices=("small", "wider", "medium")),
    "double_q": _suggest_choice("double_q"),
    "advantage_learning": _suggest_float("advantage_learning", 0, 0.9),
}
_MOMENTUM_SPACE: SearchSpace = {
    "tau": _suggest_float("tau", 0.01, 0.3, log=True),
    "beta2": _suggest_float("beta2", 0.0, 0.8),
}
_COUPLED_SPACE: SearchSpace = {
    "tau": _suggest_float("tau", 0.2, 1.0, log=True),
    "whitening": _suggest_float("one_minus_whitening", 1e-8, 1e-4, log=True),
}
_ALGORITHM_SPACES: dict[str, SearchSpace] = {
    "fastdqn": _DQN_SPACE,
    "hbpaql": _COMMON_SPACE | _MOMENTUM_SPACE,
    "nespaql": _COMMON_SPACE | _MOMENTUM_SPACE | {name: _suggest_float(name, 0.0, 0.45) for name in ("beta1", "beta2")},
    "cql": _COMMON_SPACE | _COUPLED_SPACE,
}
# A config that sets target_update_interval, as Atari's does, makes few target updates with a large tau.
_PERIODIC_UPDATE_SPACE: SearchSpace = {
    "tau": _suggest_float("tau", 0.5, 1.0),
    "target_update_interval": partial(_suggest_interval, 8, 20_000),
}


def _sample_hyperparams(
    algo: str, trial: Trial, n_actions: int = 0, n_envs: int = 1, additional_args: dict[str, Any] | None = None
) -> dict[str, Any]:
    base, fixed_keys, _ = getattr(trial, CONTEXT_ATTRIBUTE, SearchContext({}))
    space = dict(_ALGORITHM_SPACES[algo])
    if algo != "fastdqn" and "target_update_interval" in base:
        space |= _PERIODIC_UPDATE_SPACE | {"learning_rate": _suggest_float("learning_rate", 2e-5, 2e-3, log=True)}
    if isinstance(base.get("policy", ""), str):  # a custom policy class may not accept these
        space |= _POLICY_SPACE
    if additional_args and additional_args.get("using_her_replay_buffer"):
        space |= _HER_SPACE
        base = {"replay_buffer_kwargs": additional_args.get("her_kwargs")} | base
    elif not base.get("replay_buffer_class"):
        space |= _BUFFER_SPACE
    if "train_freq" in fixed_keys and "train_freq" in space:
        del space["gradient_steps"]  # it is searched as a fraction of train_freq
    existing = set(trial.params)
    for name, suggest in space.items():
        if name not in fixed_keys:
            suggest(trial)
    sampled = convert_trial_params({key: value for key, value in trial.params.items() if key not in existing})
    for key in sampled.keys() & {"gamma", "batch_size"}:  # the zoo's reports show them
        trial.set_user_attr(key, sampled[key])
    return sampled | {key: (base.get(key) or {}) | sampled[key] for key in NESTED_KEYS if key in sampled}


def convert_trial_params(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """Convert a trial's parameters to constructor arguments.

    :param sampled_params: `trial.params`
    :return: the model's keyword arguments
    """
    hyperparams = dict(sampled_params)
    for name in ("gamma", "whitening"):
        if f"one_minus_{name}" in hyperparams:
            hyperparams[name] = 1 - hyperparams.pop(f"one_minus_{name}")
    if "batch_size_pow" in hyperparams:
        hyperparams["batch_size"] = 2 ** hyperparams.pop("batch_size_pow")
    if "subsample_steps" in hyperparams:
        hyperparams["gradient_steps"] = max(hyperparams["train_freq"] // hyperparams.pop("subsample_steps"), 1)
    if "net_arch" in hyperparams:
        hyperparams["net_arch"] = list(_NET_ARCHS[hyperparams["net_arch"]])
    for key, names in NESTED_KEYS.items():
        if inner := {name: hyperparams.pop(name) for name in names if name in hyperparams}:
            hyperparams[key] = inner
    return hyperparams


SAMPLERS = {algo: partial(_sample_hyperparams, algo) for algo in _ALGORITHM_SPACES}
