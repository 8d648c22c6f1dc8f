"""Frame skipping on Atari ids such as `ALE/Pong-v5`, where the emulator's skip would multiply with a wrapper's."""

import gymnasium as gym

from sb3_accelq.zoo.config_parsing import Hyperparams, as_list, get_parameters, parse_class_entry

_SKIP_PARAMETERS = ("frame_skip", "skip")  # of AtariWrapper, AtariPreprocessing, MaxAndSkipEnv and similar wrappers
_DEFAULT_EMULATOR_SKIP = 4


def resolve_frame_skip(hyperparams: Hyperparams, env_id: str) -> Hyperparams:
    """Let either the emulator or the wrapper skip frames, unless the user set a value for both.

    :param hyperparams: the run's hyperparameters
    :param env_id: the env
    :return: `hyperparams`, with one of the two skips set to 1 if necessary
    """
    from rl_zoo3.exp_manager import ExperimentManager

    env_kwargs = hyperparams.get("env_kwargs") or {}
    emulator_skip = (gym.spec(env_id).kwargs | env_kwargs).get("frameskip", _DEFAULT_EMULATOR_SKIP)
    if not ExperimentManager.is_atari(env_id) or emulator_skip == 1:
        return hyperparams
    wrappers = as_list(hyperparams.get("env_wrapper"))
    for index, (name, wrapper, kwargs) in enumerate(map(parse_class_entry, wrappers)):
        parameters = get_parameters(wrapper)
        key = next((key for key in _SKIP_PARAMETERS if key in parameters), None)
        if key is None or kwargs.get(key, parameters[key].default) == 1:
            continue
        if "frameskip" not in env_kwargs:  # prefer the wrapper, which also max-pools the last two frames
            return hyperparams | {"env_kwargs": env_kwargs | {"frameskip": 1}}
        if key not in kwargs:
            wrappers[index] = {name: kwargs | {key: 1}}
            return hyperparams | {"env_wrapper": wrappers}
    return hyperparams
