"""SB3's part of a model's file: the attributes, in a form that other Python versions and stock DQN can read."""

import base64
import json
import sys
import warnings
from collections.abc import Container
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.save_util import json_to_data

from sb3_accelq.dqn.config import Config
from sb3_accelq.dqn.serialization.archive import Contents
from sb3_accelq.spaces.tree import is_dict

_BYTECODE_MARKER = b"CodeType"  # in cloudpickle's form of a function that is saved by value, such as a lambda
_REBUILT = ("lr_schedule", "exploration_schedule")  # from the options, at every load


class UnloadableSchedule:
    """Replaces a learning rate that could not be loaded. The model can predict, but raises if it is to train."""

    ADVICE = "To train this model, set its learning_rate, or pass one to load()."

    def __call__(self, progress_remaining: float) -> float:
        """Return 0, so that the optimizer can be built."""
        return 0.0


def decode_attributes(contents: Contents, custom_objects: dict[str, Any], overrides: Container[str]) -> dict[str, Any]:
    """Unpickle a file's attributes, except another Python version's bytecode, which can crash the interpreter.

    :param contents: the file's contents
    :param custom_objects: values to use in place of saved ones
    :param overrides: names of further attributes that the caller will replace
    :return: the attributes
    """
    replacements: dict[str, Any] = {}
    is_foreign = contents.python_version not in (None, sys.version_info[:2])
    origin = f"code of Python {'.'.join(map(str, contents.python_version or ()))}, which this version cannot run"
    for key, value in contents.attributes.items() if is_foreign else ():
        if not (is_dict(value) and _BYTECODE_MARKER in base64.b64decode(value.get(":serialized:", ""))):
            continue
        replacements[key] = UnloadableSchedule() if key == "learning_rate" else None
        if key in custom_objects or key in overrides or key in _REBUILT:
            continue
        if key.startswith(("policy_", "replay_buffer_")) or key.endswith("_space"):
            raise ValueError(f"its {key} holds {origin}. Pass a new one, as in custom_objects={{{key!r}: ...}}.")
        advice = f" {UnloadableSchedule.ADVICE}" if key == "learning_rate" else ""
        warnings.warn(f"The saved {key} holds {origin}, so it was omitted.{advice}", stacklevel=4)
    return json_to_data(json.dumps(contents.attributes), replacements | custom_objects)


def get_dqn_substitutes(config: Config, observation_space: spaces.Space) -> dict[str, Any]:
    """Find the options that stock DQN's own buffers would reject.

    :param config: the model's config
    :param observation_space: its observation space
    :return: the values to save for stock DQN in their place
    """
    substitutes = {"optimize_memory_usage": False} | ({"n_steps": 1} if is_dict(observation_space) else {})
    differing = {name: value for name, value in substitutes.items() if getattr(config, name) != value}
    return differing if config.replay_buffer_class is None else {}
