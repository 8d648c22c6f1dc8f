"""A description of what the VecEnv wrappers do to an observation, as plain data that a model's file keeps.

It is `{"raw": {key: (shape, dtype)}, "stages": [...]}`, where the key is None outside a Dict. The stages run in order:
`("transpose", key)`, `("normalize", key, mean, deviation, clip, frame_count, axis)` or `("unknown", wrapper_name)`.
The optional key "columns" holds the result of `Schema.describe`.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_accelq.datasets.dataset import DatasetEnv
from sb3_accelq.datasets.schema import Schema
from sb3_accelq.dqn.collection.env_hooks import get_base_env, get_wrappers
from sb3_accelq.spaces.tree import Key, get_leaf, get_leaves

Inputs = dict[str, Any]


def describe_inputs(env: VecEnv | None, space: spaces.Space, loaded: Inputs | None = None) -> Inputs:
    """Describe a model's inputs. An ONNX graph has no state, so under a frame stack the raw observation is the stack.

    :param env: the model's env
    :param space: its observation space
    :param loaded: the description in the model's file
    :return: `loaded` if there is no env or the env lacks its normalization, and else a description of the env
    """
    shapes = {key: leaf.shape for key, leaf in get_leaves(space).items()}
    dtypes = {key: leaf.dtype for key, leaf in get_leaves(space).items()}
    stages: list[tuple[Any, ...]] = []
    stacks: dict[Key, tuple[int, int]] = {}
    for wrapper in [] if env is None else get_wrappers(env):
        if isinstance(wrapper, VecTransposeImage):
            for key in [] if wrapper.skip else vars(wrapper).get("image_space_keys", [None]):
                stages.append(("transpose", key))
                shapes[key] = (*shapes[key][1:], shapes[key][0])
        elif isinstance(wrapper, VecFrameStack):
            frames = wrapper.stacked_obs
            for key, stack in get_leaves(getattr(frames, "sub_stacked_observations", frames)).items():
                stacks[key] = stacks.get(key, (1,))[0] * stack.n_stack, stack.repeat_axis
        elif isinstance(wrapper, VecNormalize):
            for key in get_leaves(wrapper.obs_rms if wrapper.norm_obs else {}):
                stages.append(describe_normalization(wrapper, key, stacks.get(key, (1, 0))))
                dtypes[key] = get_leaf(wrapper.venv.observation_space, key).dtype
        elif wrapper.observation_space != wrapper.venv.observation_space:  # it counts as a part of the env
            if any(isinstance(inner, VecNormalize) and inner.norm_obs for inner in get_wrappers(wrapper.venv)):
                stages.append(("unknown", type(wrapper).__name__))
            break
    current = {"raw": {key: (shapes[key], str(dtypes[key])) for key in shapes}, "stages": stages[::-1]}
    return loaded if loaded and (env is None or is_normalized(loaded) > is_normalized(current)) else current


def describe_normalization(normalizer: VecNormalize, key: Key, stack: tuple[int, int] = (1, 0)) -> tuple[Any, ...]:
    """Describe VecNormalize's effect on one leaf.

    :param normalizer: the wrapper
    :param key: the leaf's key
    :param stack: frame count and axis of a frame stack above the wrapper
    :return: the stage
    """
    moments = get_leaf(normalizer.obs_rms, key)
    return "normalize", key, moments.mean, np.sqrt(moments.var + normalizer.epsilon), normalizer.clip_obs, *stack


def find_env_schema(env: VecEnv | None) -> Schema | None:
    """Find the columns that an env of `TransitionDataset.make_env` declares.

    :param env: the model's env
    :return: the schema, or None for any other env
    """
    if env is None or not isinstance(base := get_base_env(env), DummyVecEnv):
        return None
    inner = base.envs[0].unwrapped
    return inner.schema if isinstance(inner, DatasetEnv) and inner.observation_space == env.observation_space else None


def is_normalized(inputs: Inputs) -> bool:
    """Check whether the network's inputs differ from the raw observations by more than a transposition.

    :param inputs: the result of `describe_inputs`
    :return: True under VecNormalize
    """
    return any(stage[0] != "transpose" for stage in inputs["stages"])
