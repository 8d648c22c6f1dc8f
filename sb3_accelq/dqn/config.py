"""Every option, declared once with its type, its parser, its description and its default."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Any, NamedTuple, get_args

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import get_device

from sb3_accelq.checks import get_spelling_hint, parse_bool, parse_float, parse_int
from sb3_accelq.dqn.networks.q_network import NETWORK_VERSION
from sb3_accelq.dqn.policies import parse_policy_kwargs
from sb3_accelq.spaces.actions import DEFAULT_BINS, Bins, parse_bins


class Option(NamedTuple):
    """Metadata of a config field.

    :param parse: takes the option's name and a value, and returns the valid value or raises `ValueError`
    :param description: its line in `help()` and in the docs
    :param is_fixed: whether it is constant once the model is built
    """

    parse: Callable[[str, Any], Any]
    description: str
    is_fixed: bool = False


def _accept(name: str, value: object) -> object:
    return value


def _parse_train_freq(name: str, value: object) -> TrainFreq:
    count, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    if unit not in (*TrainFrequencyUnit, "step", "episode"):
        raise ValueError(f"The unit of the `{name}` must be either 'step' or 'episode' not {unit!r}!")
    return TrainFreq(parse_int(name, count, 1), TrainFrequencyUnit(unit))


def _parse_learning_rate(name: str, value: object) -> object:
    return value if callable(value) else parse_float(name, value, 0, open_high=True)


def _parse_seed(name: str, value: object) -> int | None:
    return None if value is None else parse_int(name, value)


def _parse_version(name: str, value: object) -> int:
    return int(parse_float(name, parse_int(name, value), 1, NETWORK_VERSION))


_parse_count = partial(parse_int, low=1)
_parse_fraction = partial(parse_float, low=0, high=1)
_parse_beta = partial(parse_float, low=0, high=1, open_high=True)


# fmt: off
@dataclass
class DQNConfig:
    """SB3's options, in its order and with its defaults."""

    learning_rate: Annotated[float | Schedule, Option(_parse_learning_rate, "A number, or a schedule")] = 1e-4
    buffer_size: Annotated[int, Option(_parse_count, "Capacity of the replay buffer, in transitions", True)] = 1_000_000
    learning_starts: Annotated[int, Option(parse_int, "Random steps before training starts")] = 100
    batch_size: Annotated[int, Option(_parse_count, "Transitions in one gradient step")] = 32
    tau: Annotated[float, Option(_parse_fraction, "Step size of a target update")] = 1.0
    gamma: Annotated[float, Option(_parse_fraction, "Discount factor")] = 0.99
    train_freq: Annotated[Any, Option(_parse_train_freq, "Steps, or `(n, 'episode')`, between `train()` calls")] = 4
    gradient_steps: Annotated[int, Option(partial(parse_int, low=-1), "Per `train()` call; -1 is one per env step")] = 1
    replay_buffer_class: Annotated[type[ReplayBuffer] | None, Option(_accept, "A custom replay buffer", True)] = None
    replay_buffer_kwargs: Annotated[Any, Option(_accept, "The replay buffer's arguments", True)] = None
    optimize_memory_usage: Annotated[bool, Option(parse_bool, "Also deduplicate observations under 1 kB", True)] = False
    n_steps: Annotated[int, Option(_parse_count, "Rewards summed before the bootstrap")] = 1
    target_update_interval: Annotated[int, Option(_parse_count, "Env steps between target updates")] = 10_000
    exploration_fraction: Annotated[
        float, Option(partial(parse_float, low=0), "Fraction of the run over which epsilon decays")] = 0.1
    exploration_initial_eps: Annotated[float, Option(_parse_fraction, "Initial probability of a random action")] = 1.0
    exploration_final_eps: Annotated[float, Option(_parse_fraction, "Final probability of a random action")] = 0.05
    max_grad_norm: Annotated[float, Option(partial(parse_float, low=0, open_low=True), "Gradient clipping norm")] = 10
    stats_window_size: Annotated[int, Option(_parse_count, "Episodes averaged in the logs", True)] = 100
    tensorboard_log: Annotated[str | None, Option(_accept, "Directory for TensorBoard's logs")] = None
    policy_kwargs: Annotated[
        Any, Option(parse_policy_kwargs, "SB3's, plus `dueling`, `layer_norm` and `head_class`", True)] = None
    verbose: Annotated[int, Option(_accept, "1 prints the logs")] = 0
    seed: Annotated[int | None, Option(_parse_seed, "Seed of the random generators")] = None
    device: Annotated[th.device | str, Option(lambda _, device: get_device(device), "Torch device")] = "auto"


@dataclass
class Config(DQNConfig):
    """The options of all four algorithms. Each default disables its feature, and applies to older files."""

    auto_scale: Annotated[bool, Option(parse_bool, "Normalize observations and values inside the model", True)] = False
    action_bins: Annotated[
        Bins, Option(parse_bins, "Levels of all Box dimensions or of each; None is continuous", True)] = DEFAULT_BINS
    network_version: Annotated[int, Option(_parse_version, "1 builds the networks of version 0.5.0", True)] = 1
    schedule_horizon: Annotated[int, Option(parse_int, "Least length of a run that is split into several calls")] = 0
    warmup_updates: Annotated[int, Option(parse_int, "Gradient steps over which the learning rate rises")] = 0
    trace_lambda: Annotated[float, Option(_parse_fraction, "Lambda of returns that correct for exploration")] = 0.0
    exploration_rewards: Annotated[int, Option(parse_int, "Non-zero rewards before epsilon can be final")] = 0
    actor_lag: Annotated[bool, Option(parse_bool, "Act on older weights, so that training overlaps the env")] = False
    double_q: Annotated[bool, Option(parse_bool, "Select the bootstrap action with the online network")] = False
    advantage_learning: Annotated[
        float, Option(partial(_parse_fraction, high=0.9), "Increases action gaps by a factor of 1 / (1 - this)")] = 0.0
    random_shift: Annotated[int, Option(parse_int, "Largest shift of replayed images, in pixels")] = 0
    prioritized_replay: Annotated[bool, Option(parse_bool, "Sample transitions in proportion to TD error")] = False
    priority_exponent: Annotated[float, Option(_parse_fraction, "Exponent of that error; 0 is uniform")] = 0.6
    importance_exponent: Annotated[float, Option(_parse_fraction, "Of the importance weights, annealed to 1")] = 0.4


@dataclass
class HeavyBallConfig(Config):
    """The options of `HBPAQL`."""

    beta2: Annotated[float, Option(_parse_beta, "Coefficient of the target's previous step")] = 0.2
    safeguard: Annotated[bool, Option(parse_bool, "Skip momentum where it increases the Bellman residual")] = True


@dataclass
class NesterovConfig(HeavyBallConfig):
    """The options of `NesPAQL`."""

    beta1: Annotated[float, Option(_parse_beta, "Coefficient of the difference of successive Polyak steps")] = 0.2


@dataclass
class CoupledConfig(Config):
    """The options of `CQL`."""

    whitening: Annotated[float, Option(_parse_fraction, "0 is the paper's update, and 1 removes its bias")] = 1 - 1e-6
# fmt: on


def get_options(config_class: type[DQNConfig]) -> dict[str, Option]:
    """List a config's options.

    :param config_class: the config's class
    :return: the options by name, in order of declaration
    """
    return {field.name: get_args(field.type)[1] for field in fields(config_class)}


def validate_names(algorithm_name: str, names: Iterable[str], known: Iterable[str]) -> None:
    """Reject unknown keyword arguments.

    :param algorithm_name: name in the error message
    :param names: the names received
    :param known: the valid names
    :raises TypeError: with a spelling hint
    """
    for name in sorted(set(names) - (known := set(known))):
        raise TypeError(f"{algorithm_name} has no argument {name!r}.{get_spelling_hint(name, known)}")
