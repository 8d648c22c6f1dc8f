"""Hyperparameters with which FastDQN and its subclasses differ from SB3's DQN only in the target update."""

import inspect
from typing import Any

from stable_baselines3 import DQN

import sb3_accelq

_HEAVY_BALL = {"tau": 0.9, "beta2": 0.2, "safeguard": True}
_TARGET_UPDATE_SETTINGS: dict[str, dict[str, float]] = {
    "HBPAQL": _HEAVY_BALL,
    "NesPAQL": _HEAVY_BALL | {"beta1": 0.2},
    "CQL": {"tau": 0.5},
}
_EXCLUDED_ARGUMENTS = ("tensorboard_log", "verbose", "seed", "device", "_init_setup_model")


def get_baseline_settings(algorithm: str) -> dict[str, Any]:
    """Get a value for every hyperparameter, so that a class's tuned defaults do not affect a measurement.

    :param algorithm: class name: "FastDQN", "HBPAQL", "NesPAQL" or "CQL"
    :return: constructor keyword arguments
    """
    defaults = {
        name: parameter.default
        for base_class in (DQN, sb3_accelq.FastDQN)  # FastDQN adds this package's options, all disabled
        for name, parameter in inspect.signature(base_class).parameters.items()
        if parameter.default is not parameter.empty and name not in _EXCLUDED_ARGUMENTS
    }
    policy_kwargs = {"net_arch": [64, 64], "dueling": False, "layer_norm": False}
    return defaults | {"policy_kwargs": policy_kwargs} | _TARGET_UPDATE_SETTINGS.get(algorithm, {})
