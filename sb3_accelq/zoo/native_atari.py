"""`native_atari: true`: ale-py's vector env replaces SB3's Atari wrappers, unless a setting requires them."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import VecEnv

from sb3_accelq.zoo.config_parsing import NATIVE_ATARI, Hyperparams, as_list, get_cli_option, parse_class_entry


def _find_incompatible_setting(hyperparams: Hyperparams, env_id: str, extra_kwargs: dict[str, Any]) -> str | None:
    from sb3_accelq.envs.atari import GAME_OPTIONS, has_native_form

    if not has_native_form(env_id):
        return env_id
    if get_cli_option("--vec-env"):
        return "--vec-env"
    if [parse_class_entry(entry)[1:] for entry in as_list(hyperparams.get("env_wrapper"))] != [(AtariWrapper, {})]:
        return "env_wrapper"
    env_kwargs = hyperparams.get("env_kwargs") or {}
    for kwargs in (env_kwargs, env_kwargs | extra_kwargs):
        emulator_skips = (gym.spec(env_id).kwargs | kwargs).get("frameskip") != 1
        if emulator_skips or kwargs.keys() - {"frameskip", "render_mode", *GAME_OPTIONS}:
            return "env_kwargs"
    return next((key for key in ("vec_env_wrapper", "normalize", "monitor_kwargs") if hyperparams.get(key)), None)


def resolve_native_atari(hyperparams: Hyperparams, env_id: str, extra_kwargs: dict[str, Any] | None) -> Hyperparams:
    """Disable `native_atari` if another setting is incompatible with it, and print which.

    :param hyperparams: the run's hyperparameters
    :param env_id: the env
    :param extra_kwargs: env arguments for evaluation or playback, which must be supported too
    :return: the hyperparameters to use
    """
    if hyperparams.get(NATIVE_ATARI) and (name := _find_incompatible_setting(hyperparams, env_id, extra_kwargs or {})):
        print(f"Using SB3's Atari wrappers in place of the faster native envs, because of {name}")
        return hyperparams | {NATIVE_ATARI: None}
    return hyperparams


def create_native_env(
    hyperparams: Hyperparams, env_id: str, n_envs: int, seed: int, log_directory: str | None, env_kwargs: dict[str, Any]
) -> VecEnv:
    """Create a NativeAtari env from the zoo's settings.

    :param hyperparams: supplies `frame_stack`
    :param env_id: the Atari game
    :param n_envs: the number of parallel games
    :param seed: the first game's seed
    :param log_directory: the directory of the monitor file, or None for no file
    :param env_kwargs: the game's options
    :return: the env
    """
    from sb3_accelq.envs.atari import NativeAtari

    options = {key: value for key, value in env_kwargs.items() if key != "frameskip"}
    return NativeAtari(env_id, n_envs, seed, hyperparams.get("frame_stack") or 1, log_directory, **options)
