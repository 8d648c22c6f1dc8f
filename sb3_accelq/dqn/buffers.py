"""Creation of a model's replay buffer, and adaptation of a loaded one."""

from collections.abc import Container

from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from sb3_accelq.dqn.config import Config
from sb3_accelq.dqn.networks.history import HISTORY_KEY
from sb3_accelq.replay import CompactReplayBuffer
from sb3_accelq.replay.adapter import SB3_BUFFERS
from sb3_accelq.spaces.tree import get_leaves

Spaces = tuple[spaces.Space, spaces.Space]  # of observations and of actions


def create_buffer(config: Config, model_spaces: Spaces, n_envs: int, env: VecEnv | None) -> ReplayBuffer:
    """Create an empty replay buffer.

    :param config: the model's config
    :param model_spaces: its observation and action spaces
    :param n_envs: number of envs
    :param env: its env, which only HER needs
    :return: the buffer
    """
    buffer_class = config.replay_buffer_class or CompactReplayBuffer
    kwargs = {"optimize_memory_usage": config.optimize_memory_usage, **config.replay_buffer_kwargs}
    if HISTORY_KEY in get_leaves(model_spaces[0]) and not issubclass(buffer_class, CompactReplayBuffer):
        raise ValueError(f"RecurrentPolicy needs the default replay buffer, not {buffer_class.__name__}")
    if issubclass(buffer_class, CompactReplayBuffer):
        if model_options := sorted(kwargs.keys() & {"n_steps", "gamma", "priority_exponent"}):
            raise ValueError(f"Pass {', '.join(model_options)} to the model, not in replay_buffer_kwargs")
    elif buffer_class is NStepReplayBuffer:
        kwargs = {"n_steps": config.n_steps, "gamma": config.gamma} | kwargs
    elif issubclass(buffer_class, HerReplayBuffer):
        assert env is not None, "You must pass an environment when using `HerReplayBuffer`"
        kwargs["env"] = env
    return buffer_class(config.buffer_size, *model_spaces, device=config.device, n_envs=n_envs, **kwargs)


def validate_buffer(buffer: ReplayBuffer, model_spaces: Spaces, n_envs: int) -> None:
    """Check that a buffer matches a model.

    :param buffer: the buffer
    :param model_spaces: the model's observation and action spaces
    :param n_envs: its number of envs
    """
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"Expected a ReplayBuffer, got a {type(buffer).__name__}")
    if (HISTORY_KEY in get_leaves(model_spaces[0])) != (HISTORY_KEY in get_leaves(buffer.observation_space)):
        raise ValueError("A replay buffer cannot be shared between RecurrentPolicy and another policy")
    check_for_correct_spaces(buffer, *model_spaces)  # type: ignore[arg-type]
    if buffer.n_envs != n_envs:
        raise ValueError(f"The replay buffer was filled by {buffer.n_envs} envs, but the model has {n_envs}")


def adapt_buffer(buffer: ReplayBuffer, config: Config, env: VecEnv | None, truncate_last_traj: bool) -> ReplayBuffer:
    """Prepare a loaded buffer for a model.

    :param buffer: the loaded buffer
    :param config: the model's config
    :param env: its env, which only HER needs
    :param truncate_last_traj: whether HER is to treat the last episode as finished
    :return: the buffer, or a compact copy of one of SB3's own, unless `replay_buffer_class` is set
    """
    if type(buffer) in SB3_BUFFERS and config.replay_buffer_class is None:
        buffer = CompactReplayBuffer.from_sb3(buffer)
    if isinstance(buffer, HerReplayBuffer):
        assert env is not None, "You must pass an environment at load time when using `HerReplayBuffer`"
        buffer.env = env
        if truncate_last_traj:
            buffer.truncate_last_trajectory()
    buffer.device = config.device  # type: ignore[assignment]
    return buffer


def apply_overrides(buffer: ReplayBuffer, config: Config, overrides: Container[str]) -> None:
    """Make a loaded buffer and the config agree. No transition is dropped unless the user passed `buffer_size`.

    :param buffer: the loaded buffer
    :param config: the model's config, whose `buffer_size` may change
    :param overrides: names of the options that the user passed to `load`
    """
    capacity = max(config.buffer_size // buffer.n_envs, 1)
    may_resize = type(buffer) is CompactReplayBuffer and ("buffer_size" in overrides or capacity >= buffer.size())
    kwargs = config.replay_buffer_kwargs
    is_applicable = {
        "buffer_size": may_resize or capacity == buffer.buffer_size,
        "replay_buffer_class": config.replay_buffer_class in (None, type(buffer)),
        "replay_buffer_kwargs": all(getattr(buffer, key, value) == value for key, value in kwargs.items()),
        "optimize_memory_usage": buffer.optimize_memory_usage == config.optimize_memory_usage,
    }
    for name in is_applicable:
        if name in overrides and not is_applicable[name]:
            raise ValueError(f"{name} cannot be applied to its {type(buffer).__name__}. Load it without an env.")
    if capacity != buffer.buffer_size and may_resize:
        buffer.resize(config.buffer_size)  # type: ignore[attr-defined]
    elif capacity != buffer.buffer_size:
        config.buffer_size = buffer.buffer_size * buffer.n_envs
