"""Small Gymnasium environments: the papers' counterexamples, finite MDPs and linear-quadratic plants."""

from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium as gym

from sb3_accelq.envs.suite import tasks

# id: entry point, time limit, arguments
_ENVIRONMENTS: dict[str, tuple[str, int, dict[str, int]]] = {
    "AccelQ/ThetaTwoTheta-v0": ("counterexamples:ThetaTwoThetaEnv", 1, {}),
    "AccelQ/Star-v0": ("counterexamples:StarEnv", 1000, {}),
    "AccelQ/Gamble-v0": ("work.gamble:GambleEnv", 1, {}),
    "AccelQ/Warehouse-v0": ("work.warehouse:WarehouseEnv", 100, {}),
    "AccelQ/Heater-v0": ("work.setpoint:HeaterEnv", 100, {}),
    "AccelQ/Tank-v0": ("work.setpoint:TankEnv", 100, {}),
    "AccelQ/FiniteMDP-v0": ("finite:FiniteMDPEnv", 100, {}),
    "AccelQ/LQR-v0": ("linear_quadratic:LQREnv", 200, {}),
    "AccelQ/LQR_2_1-v0": ("linear_quadratic:SpringChainEnv", 1000, {"n_bodies": 2, "n_actuators": 1}),
    "AccelQ/LQR_6_2-v0": ("linear_quadratic:SpringChainEnv", 1000, {"n_bodies": 6, "n_actuators": 2}),
}


def register_envs() -> None:
    """Add the `AccelQ/` and `AccelQSuite/` ids to Gymnasium's registry. Idempotent."""
    for env_id, (entry_point, time_limit, kwargs) in _ENVIRONMENTS.items():
        if env_id not in gym.registry:
            gym.register(env_id, f"{__name__}.{entry_point}", max_episode_steps=time_limit, kwargs=kwargs)
    tasks.register_tasks()


def resolve_env(env: gym.Env | str) -> gym.Env:
    """Create the environment for an id, or validate an instance.

    :param env: a single (not vectorized) environment, or its id
    :return: the environment
    """
    if isinstance(env, str):
        register_envs()
        return gym.make(env)
    if not isinstance(env, gym.Env):
        raise ValueError(f"env must be a gymnasium.Env or an environment id, got {type(env).__name__}")
    return env


@contextmanager
def preserve_random_state(env: gym.Env) -> Iterator[None]:
    """Restore an environment's random generator and seed after a block that reseeds it.

    :param env: the environment
    :return: the context manager
    """
    unwrapped = env.unwrapped
    generator, seed = unwrapped.np_random, unwrapped._np_random_seed
    try:
        yield
    finally:
        unwrapped.np_random, unwrapped._np_random_seed = generator, seed


def get_discrete_range(name: str, space: gym.Space) -> range:
    """Get the values of a Discrete space, and raise `ValueError` for any other space.

    :param name: "observation" or "action", for the error message
    :param space: the space
    :return: `range(space.start, space.start + space.n)`
    """
    if not isinstance(space, gym.spaces.Discrete):
        raise ValueError(f"the {name} space must be Discrete, got {space}")
    return range(int(space.start), int(space.start) + int(space.n))


def list_wrappers(env: gym.Env) -> list[gym.Env]:
    """List an environment's wrappers.

    :param env: the environment
    :return: the wrappers, outermost first
    """
    return [env, *list_wrappers(env.env)] if isinstance(env, gym.Wrapper) else []
