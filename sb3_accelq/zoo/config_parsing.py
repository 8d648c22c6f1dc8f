"""Parsing and validation of config and command-line values.

The model validates its own arguments. This module covers the values that the zoo reads or forwards unchecked.
"""

import argparse
import inspect
import re
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch as th
from gymnasium.envs.registration import load_env_creator
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_accelq import checks

Hyperparams = dict[str, Any]
# A wrapper or callback in a config: a dotted name, a class, an instance, or {name or class: keyword arguments}.
ClassEntry = str | type | BaseCallback | dict[Any, Any]

_INTEGER_KEYS = ("n_timesteps", "n_envs", "frame_stack")
_CLASS_LIST_KEYS = ("env_wrapper", "vec_env_wrapper", "callback")
NATIVE_ATARI = "native_atari"
# All other keys are passed to the model.
ZOO_KEYS = (*_INTEGER_KEYS, *_CLASS_LIST_KEYS, NATIVE_ATARI, "normalize", "env_kwargs", "monitor_kwargs")
LITERALS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
# HerReplayBuffer also has all parameters of ReplayBuffer.
_KWARGS_TARGETS = {"normalize": VecNormalize, "monitor_kwargs": Monitor, "replay_buffer_kwargs": HerReplayBuffer}


def get_cli_option(option: str) -> str | None:
    """Read an option from `sys.argv`, independently of the script's parser.

    :param option: the long option, such as "--algo"
    :return: its first value at its last occurrence, or None if it is absent
    """
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument(option, dest="value", nargs="?")
    return parser.parse_known_args()[0].value


def parse_hyperparams(hyperparams: Hyperparams, env_id: str) -> Hyperparams:
    """Convert config values to their intended types, or raise ValueError naming the key.

    :param hyperparams: a config entry or `-params`
    :param env_id: the env, whose constructor declares the types of `env_kwargs`
    :return: the parsed values
    """
    return {key: _parse_value(key, _parse_literal(value), env_id) for key, value in hyperparams.items()}


def _parse_value(key: str, value: object, env_id: str) -> object:
    if key == "learning_rate":
        return _parse_learning_rate(value)
    if value is None:
        return None
    if key == "policy" and not isinstance(value, str):
        raise ValueError(f"policy must be a name, such as MlpPolicy or my_module.MyPolicy, not {value!r}")
    if key in _INTEGER_KEYS:
        return checks.parse_int(key, value, 1)
    if key in _CLASS_LIST_KEYS:
        entries = [_validate_class_entry(key, entry) for entry in as_list(value)]
        return entries if isinstance(value, list | tuple) else entries[0]
    if key == "env_kwargs":
        return parse_env_kwargs(value, env_id)
    if key == NATIVE_ATARI or (key == "normalize" and not isinstance(value, str | dict)):
        return checks.parse_bool(key, value)
    if key != "policy_kwargs" and key not in _KWARGS_TARGETS:
        return value
    kwargs = as_dict(key, value)
    parsed = _parse_policy_kwargs(kwargs) if key == "policy_kwargs" else _coerce_kwargs(_KWARGS_TARGETS[key], kwargs)
    if key == "normalize" and not parsed:  # `train` treats {} as True, and `enjoy` as False
        return True
    # Unchanged code stays a string, which is more readable in the run's config.yml.
    return value if isinstance(value, str) and repr(parsed) == repr(kwargs) else parsed


def _parse_literal(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip()
    return float(text) if _NUMBER.fullmatch(text) else LITERALS.get(text.lower(), value)


def _parse_learning_rate(value: object) -> object:
    """The zoo treats any prefix as `lin`, and accepts any number."""
    is_schedule = isinstance(value, str) and value.startswith("lin_") and value.count("_") == 1
    try:
        rate = checks.parse_float("", str(value).removeprefix("lin_") if is_schedule else value, 0, open_high=True)
    except ValueError:
        raise ValueError(f"learning_rate must be a non-negative number or lin_<number>, not {value!r}") from None
    return value if is_schedule else rate


def _evaluate_code(key: str, code: str) -> object:
    from rl_zoo3 import exp_manager

    try:
        return eval(code, dict(vars(exp_manager)))  # in the zoo's namespace, as the zoo does
    except Exception as error:
        raise ValueError(f"Cannot evaluate {key}={code!r}: {type(error).__name__}: {error}") from error


def as_dict(key: str, value: object) -> dict[str, Any]:
    """Convert a config value to a new dict.

    :param key: the value's name, for error messages
    :param value: a dict, Python code such as "dict(a=1)", or None
    :return: the dict, which is empty for None
    """
    result = _evaluate_code(key, value) if isinstance(value, str) else value
    if not isinstance(result, dict | None):
        raise ValueError(f"{key} must be a dict, not {value!r}")
    return dict(result or {})


def as_list(value: Any) -> list[ClassEntry]:
    """Convert a config's wrappers or callbacks to a new list.

    :param value: None, one entry, or a sequence of entries
    :return: the entries
    """
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def parse_env_kwargs(value: object, env_id: str) -> dict[str, Any]:
    """Convert env arguments to the types that the env's constructor declares.

    :param value: anything that `as_dict` accepts
    :param env_id: the env
    :return: the keyword arguments
    """
    kwargs, entry_point = as_dict("env_kwargs", value), gym.spec(env_id).entry_point
    if not kwargs or entry_point is None:
        return kwargs
    return _coerce_kwargs(load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point, kwargs)


def _parse_policy_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    kwargs = _coerce_kwargs(DQNPolicy, kwargs)
    for key in ("activation_fn", "optimizer_class", "features_extractor_class"):
        if isinstance(kwargs.get(key), str):
            kwargs[key] = _evaluate_code(key, kwargs[key])
    for prefix, default_class in (("optimizer", th.optim.Adam), ("features_extractor", None)):
        key = f"{prefix}_kwargs"
        if kwargs.get(key) and (target := kwargs.get(f"{prefix}_class", default_class)):
            kwargs[key] = _coerce_kwargs(target, as_dict(key, kwargs[key]))
    return kwargs


def parse_class_entry(entry: ClassEntry) -> tuple[ClassEntry, Any, dict[str, Any]]:
    """Split a wrapper or callback entry.

    :param entry: one item of `env_wrapper`, `vec_env_wrapper` or `callback`
    :return: the name as the config gives it, the class or instance that it refers to, and the keyword arguments
    """
    from rl_zoo3.utils import get_class_by_name

    if isinstance(entry, dict) and len(entry) != 1:
        raise ValueError(f"expected one class per list item, with its arguments indented below it, not {entry!r}")
    name, kwargs = next(iter(entry.items())) if isinstance(entry, dict) else (entry, None)
    return name, get_class_by_name(name) if isinstance(name, str) else name, as_dict(f"{name}'s arguments", kwargs)


def _validate_class_entry(key: str, entry: ClassEntry) -> ClassEntry:
    try:
        name, target, kwargs = parse_class_entry(entry)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Invalid {key} {entry!r}: {error}") from error
    return {name: _coerce_kwargs(target, kwargs)} if kwargs else name


def get_parameters(target: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """Return a callable's parameters, including those of base classes that it may forward `**kwargs` to.

    :param target: a class or a function
    :return: the parameters by name
    """
    parameters: dict[str, inspect.Parameter] = {}
    for base in target.__mro__ if isinstance(target, type) else [target]:
        try:
            declared = inspect.signature(base).parameters
        except (TypeError, ValueError):  # extension types may have no signature
            break
        parameters = dict(declared) | parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values()):
            break
    return parameters


def _coerce_kwargs(target: Callable[..., object], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Convert `kwargs` to the types that `target` declares. Strings stay strings where it declares `str` or no type."""
    parameters = get_parameters(target)
    return {key: _coerce_value(parameters[key], value) if key in parameters else value for key, value in kwargs.items()}


def _coerce_value(parameter: inspect.Parameter, value: object) -> object:
    default, annotation = parameter.default, parameter.annotation
    if default is None or default is parameter.empty:
        text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
        type_name = re.sub(r"^Optional\[(.*)\]$", r"\1", text).removesuffix(" | None")
    else:
        type_name = type(default).__name__
    if isinstance(value, str) and type_name != "str":
        literal = _parse_literal(value)
        if type_name in ("bool", "int", "float") or (literal is None and default is None):
            value = literal
        # The default's type may be only one member of a union, as in `bool | Literal["auto"]`.
        if type_name == "bool" and isinstance(value, str) and not re.search("str|Literal", str(annotation)):
            return checks.parse_bool(parameter.name, value)
    if type_name == "int" and isinstance(value, float) and value.is_integer():
        return int(value)
    return tuple(value) if type_name == "tuple" and isinstance(value, list) else value
