"""A model's constructor arguments and attributes, derived from its config class."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from operator import attrgetter
from typing import Any, TypeVar, get_type_hints

from gymnasium import spaces
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_accelq.dqn.config import Config, DQNConfig, Option, get_options, validate_names
from sb3_accelq.dqn.policies import parse_policy_kwargs

Algorithm = TypeVar("Algorithm", bound=type)

POSITIONAL_NAMES = (*get_options(DQNConfig), "_init_setup_model")


def bind_config(config_class: type[Config]) -> Callable[[Algorithm], Algorithm]:
    """Create a class decorator that exposes a config's options as validated attributes, and documents them.

    :param config_class: declares the options
    :return: the decorator, for `FastDQN` or a subclass
    """

    def decorate(algorithm: Any) -> Any:
        algorithm.config_class, options = config_class, get_options(config_class)
        for name, option in options.items():
            setattr(algorithm, name, _create_property(name, option))
        algorithm._stats_window_size = algorithm.stats_window_size  # SB3's name for it
        defaults = {field.name: field.default for field in fields(config_class)} | {"_init_setup_model": True}
        defaults |= algorithm.get_default_settings({}, DQNPolicy, spaces.Discrete(1), spaces.Discrete(1), 1)
        hints, parameter = get_type_hints(config_class) | {"_init_setup_model": bool}, inspect.Parameter
        parameters = list(inspect.signature(algorithm.__init__).parameters.values())[:3]
        for name in dict.fromkeys([*POSITIONAL_NAMES, *options]):
            kind = parameter.POSITIONAL_OR_KEYWORD if name in POSITIONAL_NAMES else parameter.KEYWORD_ONLY
            parameters.append(parameter(name, kind, default=defaults[name], annotation=hints[name]))
        algorithm.__init__.__signature__ = inspect.Signature(parameters)
        lines = [":param policy: A policy class, or its name", ":param env: An env, its id or a vector env"]
        lines += [f":param {name}: {option.description}" for name, option in options.items()]
        algorithm.__doc__ = "\n".join([inspect.cleandoc(algorithm.__doc__ or ""), "", *lines])
        return algorithm

    return decorate


def _create_property(name: str, option: Option) -> property:
    def set_value(model: Any, value: object) -> None:
        value, previous = option.parse(name, value), getattr(model._config, name)
        if option.is_fixed and model._is_built and value != previous:
            raise ValueError(f"{name} cannot change once the model is built: pass it to the constructor or load()")
        setattr(model._config, name, value)
        try:
            if model._is_built:
                model._apply_option(name)
        except ValueError:
            setattr(model._config, name, previous)
            raise

    return property(attrgetter(f"_config.{name}"), set_value, doc=option.description)


def name_arguments(algorithm: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Collect a constructor's arguments by name.

    :param algorithm: a class decorated with `bind_config`
    :param args: the positional arguments after `policy` and `env`
    :param kwargs: the keyword arguments
    :return: the arguments that the user passed
    """
    names = POSITIONAL_NAMES[: len(args)]
    if len(names) < len(args) or kwargs.keys() & names:
        raise TypeError(f"{algorithm.__name__} got too many positional arguments")
    validate_names(algorithm.__name__, kwargs, [*POSITIONAL_NAMES, *get_options(algorithm.config_class)])
    arguments = dict(zip(names, args, strict=True)) | kwargs
    parse_policy_kwargs("policy_kwargs", network := arguments.get("policy_kwargs") or {})
    # Another model's policy_kwargs hold these options.
    return {
        name: network[name] for name in ("auto_scale", "action_bins", "network_version") if name in network
    } | arguments
