"""Accelerated and Coupled Q-learning for Stable-Baselines3."""

import importlib
from typing import TYPE_CHECKING, Any

from sb3_accelq.envs import register_envs
from sb3_accelq.errors import DivergenceError

if TYPE_CHECKING:
    from sb3_accelq.datasets.dataset import TransitionDataset
    from sb3_accelq.dqn.algorithms import CQL, HBPAQL, NesPAQL
    from sb3_accelq.dqn.callbacks import CheckpointCallback
    from sb3_accelq.dqn.collection.masks import InfoActionMask, attach_masks
    from sb3_accelq.dqn.fast_dqn import FastDQN
    from sb3_accelq.envs.atari import NativeAtari

__all__ = [
    "CQL",
    "HBPAQL",
    "CheckpointCallback",
    "DivergenceError",
    "FastDQN",
    "InfoActionMask",
    "NativeAtari",
    "NesPAQL",
    "TransitionDataset",
    "attach_masks",
]

# Imported on first use, so that the tabular, LQR and linear solvers never load torch.
_LAZY_MODULES = {
    "CQL": "dqn.algorithms",
    "CheckpointCallback": "dqn.callbacks",
    "FastDQN": "dqn.fast_dqn",
    "HBPAQL": "dqn.algorithms",
    "InfoActionMask": "dqn.collection.masks",
    "NativeAtari": "envs.atari",
    "NesPAQL": "dqn.algorithms",
    "TransitionDataset": "datasets.dataset",
    "attach_masks": "dqn.collection.masks",
}


register_envs()


def __getattr__(name: str) -> Any:
    if name in ("linear", "lqr", "tabular"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
