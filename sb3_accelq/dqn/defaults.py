"""The defaults of HBPAQL, NesPAQL and CQL. An argument that the user passes overrides any default that conflicts."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_accelq import checks
from sb3_accelq.dqn import policies
from sb3_accelq.dqn.networks.categorical_head import CategoricalHead
from sb3_accelq.dqn.networks.extractors import CompactCNN, EmbeddingExtractor, is_large_image_space
from sb3_accelq.dqn.networks.q_network import NETWORK_VERSION
from sb3_accelq.dqn.policies import NetworkKind
from sb3_accelq.replay.adapter import supports_n_step_and_priorities
from sb3_accelq.spaces.actions import DEFAULT_BINS, create_action_encoder, parse_bins


def _create_schedule(initial_rate: float) -> LinearSchedule:
    """Decay to a tenth and not to 0, so that a continued run still learns."""
    return LinearSchedule(initial_rate, initial_rate / 10, 1.0)


BASE_DEFAULTS: dict[str, Any] = {
    "auto_scale": True,
    "schedule_horizon": 50_000,
    "trace_lambda": 0.7,
    "learning_rate": _create_schedule(2e-3),
    "learning_starts": 500,
    "batch_size": 128,
    "train_freq": 8,
    "gradient_steps": 4,
    "n_steps": 5,
    "exploration_fraction": 0.04,
    "exploration_rewards": 20,
    "exploration_final_eps": 0.02,
}
# In continuous control a step is brief, so the levels of an action differ little in value.
BOX_DEFAULTS, BOX_NET_ARCH = {"advantage_learning": 0.5, "n_steps": 3, "trace_lambda": 0.9}, (128, 128)
# Each branch explores independently, so a long return nearly always contains a random action.
BRANCH_DEFAULTS = {"n_steps": 2, "double_q": True, "trace_lambda": 0.0}
# Among many actions, approximation error more often puts a wrong one first, unless the action gaps are widened.
MANY_ACTIONS, MANY_ACTION_DEFAULTS = 8, {"advantage_learning": 0.5}
# These networks have so many inputs that they would otherwise overfit.
WEIGHT_DECAYS = {NetworkKind.GRID: 0.2, NetworkKind.IMAGE: 0.1}
# These networks cost many times what a small MLP does, so they replay fewer transitions for each step.
_CNN_DEFAULTS = {"batch_size": 64, "gradient_steps": 1, "trace_lambda": 0.0, "prioritized_replay": True}
NETWORK_DEFAULTS: dict[NetworkKind, dict[str, Any]] = {
    NetworkKind.GRID: _CNN_DEFAULTS
    | {"learning_rate": _create_schedule(1e-3), "n_steps": 3, "advantage_learning": 0.6, "exploration_rewards": 150},
    NetworkKind.IMAGE: _CNN_DEFAULTS
    | {"learning_rate": _create_schedule(2.5e-4), "n_steps": 6, "advantage_learning": 0.5, "gamma": 0.98}
    | {"exploration_final_eps": 0.01, "buffer_size": 200_000},
}
COMPACT_LEARNING_RATE = 7e-4
# Adam's first steps move all weights by the full rate, which can permanently deactivate most of a layer's ReLUs.
IMAGE_WARMUP_UPDATES = 500
COMPACT_NETWORK = {"features_extractor_class": CompactCNN, "layer_norm": True}
MAX_CATEGORICAL_ACTIONS = 32  # beyond it, the head would have more weights than the rest of `CompactCNN`
MAX_ONE_HOT_SIZE = 1024  # of a Discrete observation; beyond it, an update would cost mostly unused weights
# An MLP's gradient steps are so cheap that the overhead of each `train()` call matters. Making the calls longer keeps
# the replay ratio, and scaling `tau` with them keeps the target's lag.
MLP_CYCLE_FACTOR = 2
TARGET_INTERVAL_FACTORS = {NetworkKind.MLP: 1, NetworkKind.GRID: 8, NetworkKind.IMAGE: 8}


def select_network_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Select the defaults that all four algorithms share, which concern only what SB3's DQN doesn't support.

    :param arguments: the arguments that the user passed
    :return: `network_version` and `action_bins`
    """
    version = checks.parse_int("network_version", arguments.get("network_version", NETWORK_VERSION))
    return {"network_version": version, "action_bins": None if version > 1 else DEFAULT_BINS}


def select_defaults(
    frequent_sync: dict[str, Any],
    rare_sync: dict[str, Any],
    needs_linear_head: bool,
    arguments: Mapping[str, Any],
    policy_class: policies.PolicyClass,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    n_envs: int,
) -> dict[str, Any]:
    """Select the defaults for a model.

    :param frequent_sync: the algorithm's default options of the target update
    :param rare_sync: those that apply if the user passes `target_update_interval`
    :param needs_linear_head: whether the target update requires Q-values that are linear in the last layer
    :param arguments: the arguments that the user passed
    :param policy_class: the policy's class
    :param observation_space: the observation space
    :param action_space: the action space
    :param n_envs: number of envs
    :return: the options whose defaults differ from the config's
    """
    policy_kwargs = arguments.get("policy_kwargs") or {}
    version = (shared := select_network_defaults(arguments))["network_version"]
    kind = policies.classify_network(policy_class, {"network_version": version} | policy_kwargs, observation_space)
    specific = NETWORK_DEFAULTS.get(kind) or _select_action_defaults(action_space, shared | dict(arguments), version)
    defaults = shared | BASE_DEFAULTS | specific | frequent_sync
    if kind is NetworkKind.MLP and version > 1:
        names = ["train_freq", "gradient_steps"]
        names += ["target_update_interval", "tau"] * (defaults["target_update_interval"] == defaults["train_freq"])
        defaults |= {name: MLP_CYCLE_FACTOR * defaults[name] for name in names}
    if "target_update_interval" in arguments:
        defaults |= rare_sync
    else:
        defaults["target_update_interval"] *= TARGET_INTERVAL_FACTORS[kind]
    defaults["actor_lag"] = kind is NetworkKind.MLP and version > 1 and "train_freq" not in arguments
    if "train_freq" in arguments:
        del defaults["gradient_steps"]
    elif "gradient_steps" not in arguments:  # the same gradient steps per transition for any number of envs
        train_freq = max(round(defaults["train_freq"] / n_envs), 1)
        gradient_steps = max(round(defaults["gradient_steps"] * train_freq * n_envs / defaults["train_freq"]), 1)
        defaults |= {"train_freq": train_freq, "gradient_steps": gradient_steps}
    if "n_steps" in arguments:
        del defaults["trace_lambda"]
    if not supports_n_step_and_priorities(arguments.get("replay_buffer_class")):
        defaults |= {"n_steps": 1, "prioritized_replay": False, "trace_lambda": 0.0}
    if any(name.startswith("exploration_") for name in arguments):
        del defaults["exploration_rewards"]
    if (
        "exploration_rewards" not in defaults
        or "learning_starts" in arguments
        or callable(arguments.get("learning_rate"))
    ):
        del defaults["schedule_horizon"]
    is_compact = version > 1 and policy_class is policies.AutoPolicy and is_large_image_space(observation_space)
    is_compact &= "features_extractor_class" not in policy_kwargs
    if is_compact:
        defaults["learning_rate"] = _create_schedule(COMPACT_LEARNING_RATE)
    if kind is NetworkKind.IMAGE and version > 1:
        defaults["warmup_updates"] = IMAGE_WARMUP_UPDATES
    if not policies.supports_network_options(policy_class):
        return defaults | {"auto_scale": False}
    network: dict[str, Any] = {"dueling": True, "layer_norm": kind is not NetworkKind.IMAGE}
    network |= COMPACT_NETWORK if is_compact else {}
    if is_compact and not needs_linear_head and _should_use_categorical_head(action_space, arguments):
        network["head_class"] = CategoricalHead
    if kind is NetworkKind.MLP and isinstance(action_space, spaces.Box):
        network["net_arch"] = list(BOX_NET_ARCH)
    if version > 1 and isinstance(observation_space, spaces.Discrete) and observation_space.n > MAX_ONE_HOT_SIZE:
        is_automatic = policy_class in (DQNPolicy, policies.MlpPolicy, policies.AutoPolicy)
        network |= {"features_extractor_class": EmbeddingExtractor} if is_automatic else {}
    if (is_compact or kind is NetworkKind.GRID) and "optimizer_class" not in policy_kwargs:
        network["optimizer_kwargs"] = {"weight_decay": WEIGHT_DECAYS[kind], "decoupled_weight_decay": True}
    return defaults | {"policy_kwargs": network}


def _should_use_categorical_head(space: spaces.Space, arguments: Mapping[str, Any]) -> bool:
    """The head can slow learning without `random_shift`. It is dueling, and `auto_scale` sets its atoms' unit."""
    if not checks.parse_int("random_shift", arguments.get("random_shift", 0)):
        return False
    options = {"auto_scale": arguments.get("auto_scale", True)} | (arguments.get("policy_kwargs") or {})
    is_enabled = all(checks.parse_bool(name, options.get(name, True)) for name in ("auto_scale", "dueling"))
    return is_enabled and isinstance(space, spaces.Discrete) and int(space.n) <= MAX_CATEGORICAL_ACTIONS


def _select_action_defaults(space: spaces.Space, arguments: Mapping[str, Any], version: int) -> dict[str, Any]:
    encoder = create_action_encoder(space, parse_bins("action_bins", arguments["action_bins"]), version)
    if isinstance(space, spaces.Box):
        return BOX_DEFAULTS | ({"trace_lambda": 0.0} if encoder.n_branches > 1 else {})
    if encoder.n_branches > 1:
        return BRANCH_DEFAULTS
    return MANY_ACTION_DEFAULTS if version > 1 and encoder.n_values >= MANY_ACTIONS else {}
