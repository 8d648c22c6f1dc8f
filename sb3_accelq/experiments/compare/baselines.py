"""Observation and reward preprocessing for other libraries' algorithms on the task suite."""

import gymnasium as gym
import numpy as np


# Saved zoo configs refer to this class by its import path.
class FlatFloats(gym.ObservationWrapper):
    """Flatten observations to float vectors, which SB3 can stack and does not preprocess as images.

    :param env: an env with a Box, Discrete or MultiDiscrete observation space
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(env.observation_space),))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        """Flatten an observation.

        :param observation: one of the env's
        :return: (n_features,) as float32, with discrete values one-hot encoded
        """
        return np.asarray(gym.spaces.flatten(self.env.observation_space, observation), np.float32)


def get_baseline_params(space: gym.Space, algo: str, params: list[str]) -> list[str]:
    """Get the overrides that apply VecNormalize to the rewards and to every Box observation.

    :param space: the env's observation space
    :param algo: the zoo's `--algo`
    :param params: the user's own `key:value` overrides
    :return: `key:value` strings for the zoo's `-params`
    """
    suffix = "LstmPolicy" if algo == "ppo_lstm" else "Policy"
    settings: dict[str, object] = {"n_envs": 1, "policy": f"Mlp{suffix}"}
    if isinstance(space, gym.spaces.Dict):
        keys = [key for key, subspace in space.items() if isinstance(subspace, gym.spaces.Box)]
        settings |= {"policy": f"MultiInput{suffix}", "normalize": {"norm_obs": bool(keys), "norm_obs_keys": keys}}
    else:
        settings["normalize"] = {"norm_obs": isinstance(space, gym.spaces.Box)}
        # Frame stacks need a Box, and sb3-contrib's LSTM fails on a MultiDiscrete.
        needs_box = algo == "ppo_lstm" or any(param.startswith("frame_stack:") for param in params)
        if len(space.shape or ()) > 1 or needs_box:
            settings["env_wrapper"] = f"{__name__}.{FlatFloats.__name__}"
    return [f"{key}:{value!r}" for key, value in settings.items()]
