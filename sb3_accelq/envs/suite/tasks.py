"""Task definitions, score normalization, and the tuning and test splits."""

import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from sb3_accelq.checks import get_spelling_hint
from sb3_accelq.envs.suite import sources
from sb3_accelq.envs.suite.autoscaler import AutoscalerEnv
from sb3_accelq.envs.suite.fishery import FisheryEnv
from sb3_accelq.envs.suite.puddle_world import PuddleWorldEnv
from sb3_accelq.envs.suite.units import UNITS
from sb3_accelq.envs.work import battery, heating, inventory, maintenance, queues

ReturnT = TypeVar("ReturnT", float, np.ndarray)


@dataclass(frozen=True)
class Task:
    """A benchmark task with the two returns that normalize its score.

    :param name: key in `TASKS`, and part of the env id
    :param factory: creates the env in plain units, without a time limit
    :param time_limit: maximum number of steps per episode
    :param n_eval_episodes: number of episodes per evaluation
    :param random_return: mean return of the random policy, which scores 0 unless `uses_cost_ratio` is set
    :param reference_return: mean return of the heuristic policy, or else a published threshold or bound; it scores 1
    :param has_floats: whether the observation has floating-point components, which the units can change
    :param package: import name of the package that the env requires
    :param is_continuing: whether the env has no terminal state, so that a reward offset preserves the optimal policy
    :param uses_cost_ratio: whether the score is the reference's cost over the agent's, which suits unbounded costs
    """

    name: str
    factory: Callable[..., gym.Env]
    time_limit: int
    n_eval_episodes: int
    random_return: float
    reference_return: float
    has_floats: bool = False
    package: str = "gymnasium"
    is_continuing: bool = False
    uses_cost_ratio: bool = False

    def get_env_id(self, units: str = "plain") -> str:
        """Get the Gymnasium id of the task in the given units.

        :param units: a key of `UNITS`
        :return: the id, which is that of the plain task if the units do not apply to it
        """
        if units not in UNITS:
            raise ValueError(f"units must be one of {', '.join(UNITS)}, got {units!r}")
        lacks_floats = (UNITS[units].shifts_observations or UNITS[units].has_outliers) and not self.has_floats
        is_plain = units == "plain" or lacks_floats or (UNITS[units].reward_offset and not self.is_continuing)
        return f"AccelQSuite/{self.name}{'' if is_plain else f'-{units}'}-v0"

    def make(self, units: str = "plain", **kwargs: Any) -> gym.Env:
        """Create the task's env.

        :param units: a key of `UNITS`
        :param kwargs: passed to `gym.make`
        :return: the env, with its time limit
        """
        return gym.make(self.get_env_id(units), **kwargs)

    def score(self, mean_return: ReturnT, units: str = "plain") -> ReturnT:
        """Normalize a return so that the reference scores 1, and the random policy or an infinite cost scores 0.

        :param mean_return: a return, or an array of returns of any shape
        :param units: the units of `mean_return`, a key of `UNITS`
        :return: the score, with the shape of `mean_return`
        """
        plain_return = (mean_return - self._get_return_offset(units)) / UNITS[units].reward_factor
        if self.uses_cost_ratio:
            return self.reference_return / plain_return
        return (plain_return - self.random_return) / (self.reference_return - self.random_return)

    def _get_return_offset(self, units: str) -> float:
        return self.is_continuing * self.time_limit * UNITS[units].reward_offset

    def require_package(self) -> None:
        """Raise `ValueError` if the package that the env requires is not installed."""
        if not importlib.util.find_spec(self.package):
            raise ValueError(f"Task {self.name} requires the package {self.package}: pip install 'sb3_accelq[suite]'")


_GYM, _MINIGRID, _MINATAR = sources.make_unwrapped, sources.make_minigrid, sources.make_minatar
_FULL_GRID = sources.make_full_minigrid
_ContinuingTask = partial(Task, has_floats=True, is_continuing=True)

_TUNING_TASKS = [
    Task("CartPole", partial(_GYM, "CartPole-v1"), 500, 8, 21.1, 475, has_floats=True),
    Task("Acrobot", partial(_GYM, "Acrobot-v1"), 500, 8, -499, -100, has_floats=True),
    Task("Blackjack", sources.make_blackjack, 20, 2000, -0.391, -0.0447),
    Task("DoorKey", partial(_MINIGRID, "MiniGrid-DoorKey-5x5-v0"), 250, 16, 0.0326, 0.965, package="minigrid"),
    Task("Breakout", partial(_MINATAR, "breakout"), 150, 20, 0.374, 12.3, package="minatar"),
    Task("Maintenance", maintenance.MaintenanceEnv, 200, 20, -20_000, 14_400, is_continuing=True),
    _ContinuingTask("Inventory", inventory.InventoryEnv, 100, 40, -32_900, 217_000),
    _ContinuingTask("Queues", queues.QueuesEnv, 200, 20, -0.507, -0.0515),
    _ContinuingTask("Pendulum", sources.make_pendulum, 200, 20, -1_220, -152),
    Task("Taxi", sources.make_taxi, 200, 20, -186, 8),
    Task("HigherLower", sources.make_higher_lower, 51, 40, 0, 0.53, has_floats=True, package="popgym"),
    Task("LavaGap", partial(_MINIGRID, "MiniGrid-LavaGapS5-v0"), 100, 20, 0.0465, 0.946, package="minigrid"),
    Task("SpaceInvaders", partial(_MINATAR, "space_invaders"), 150, 20, 4.03, 19.6, package="minatar"),
    Task("FrozenLake", partial(_GYM, "FrozenLake-v1"), 100, 80, 0.0163, 0.7),
    _ContinuingTask("Heating", heating.HeatingEnv, 96, 40, -0.204, -0.0499),
    _ContinuingTask("Battery", battery.BatteryEnv, 168, 20, -74_600, 117_000),
    _ContinuingTask("DoubleIntegrator", sources.make_double_integrator, 200, 40, -116_000, -35.7, uses_cost_ratio=True),
    Task("MountainCar", partial(_GYM, "MountainCar-v0"), 200, 16, -200, -110, has_floats=True),
]
_TEST_TASKS = [
    Task("LunarLander", partial(_GYM, "LunarLander-v3"), 500, 8, -178, 200, has_floats=True, package="Box2D"),
    Task("CliffWalking", partial(_GYM, "CliffWalking-v1"), 100, 2, -1_080, -13, uses_cost_ratio=True),
    Task("NoisyCatch", sources.make_noisy_catch, 9, 400, -0.6, 1, has_floats=True, package="bsuite"),
    Task("Umbrella", sources.make_umbrella, 5, 800, 0, 1, has_floats=True, package="bsuite"),
    Task("CountRecall", sources.make_count_recall, 51, 24, -0.926, 1, has_floats=True, package="popgym"),
    _ContinuingTask("Bandit", sources.make_bandit, 25, 120, 0, 0.818, package="popgym"),
    Task("MineSweeper", sources.make_mine_sweeper, 14, 80, -0.221, 1, package="popgym"),
    Task("EmptyRoom", partial(_FULL_GRID, "MiniGrid-Empty-Random-6x6-v0"), 144, 16, 0.262, 0.972, package="minigrid"),
    Task("GoToObject", partial(_FULL_GRID, "BabyAI-GoToObjS6-v1"), 36, 48, 0.164, 0.915, package="minigrid"),
    Task("PuddleWorld", PuddleWorldEnv, 100, 80, -460, -21.6, has_floats=True, uses_cost_ratio=True),
    _ContinuingTask("Fishery", FisheryEnv, 100, 40, -39_000, 740_000),
    _ContinuingTask("Autoscaler", AutoscalerEnv, 200, 24, -53_000, -1_475, uses_cost_ratio=True),
]


def _create_popgym_task(
    name: str, source: str, time_limit: int, random_return: float, has_floats: bool = False
) -> Task:
    """POPGym scales its rewards so that no return exceeds 1."""
    factory, n_eval_episodes = partial(sources.make_popgym, f"{source}Easy"), 8 * (600 // time_limit)
    return Task(name, factory, time_limit, n_eval_episodes, random_return, 1, has_floats, "popgym")


_MEMORY_TUNING_TASKS = [
    _create_popgym_task("RepeatPrevious", "RepeatPrevious", 51, -0.5),
    _create_popgym_task("RepeatFirst", "RepeatFirst", 51, -0.5),
    _create_popgym_task("PositionOnlyCartPole", "PositionOnlyCartPole", 200, 0.11, has_floats=True),
    _create_popgym_task("HiddenBandit", "MultiarmedBandit", 200, 0),
]
_MEMORY_TEST_TASKS = [
    _create_popgym_task("NoisyCartPole", "NoisyPositionOnlyCartPole", 200, 0.11, has_floats=True),
    _create_popgym_task("PositionOnlyPendulum", "PositionOnlyPendulum", 200, 0.25, has_floats=True),
    _create_popgym_task("HiddenCountRecall", "CountRecall", 51, -0.926),
    Task("Memory", partial(_MINIGRID, "MiniGrid-MemoryS7-v0"), 245, 24, 0.14, 1, package="minigrid"),
]
_SPLIT_TASKS = {
    "tuning": _TUNING_TASKS,
    "test": _TEST_TASKS,
    "memory": _MEMORY_TUNING_TASKS + _MEMORY_TEST_TASKS,
    "memory-tuning": _MEMORY_TUNING_TASKS,
    "memory-test": _MEMORY_TEST_TASKS,
}
SPLITS = {name: tuple(task.name for task in tasks) for name, tasks in _SPLIT_TASKS.items()}
TUNING, TEST, MEMORY = SPLITS["tuning"], SPLITS["test"], SPLITS["memory"]
TASKS = {task.name: task for tasks in _SPLIT_TASKS.values() for task in tasks}
# Keyed by env id. UNITS is reversed so that an id shared by several units maps to "plain".
VARIANTS = {task.get_env_id(units): (task, units) for task in TASKS.values() for units in reversed(UNITS)}


def select_tasks(names: Iterable[str]) -> list[Task]:
    """Resolve split names and task names to tasks.

    :param names: keys of `SPLITS` or `TASKS`
    :return: the tasks in order, without duplicates
    """
    task_names = dict.fromkeys(task for name in names for task in SPLITS.get(name, [name]))
    if unknown := [name for name in task_names if name not in TASKS]:
        raise ValueError(
            f"Unknown suite split or task {unknown[0]!r}.{get_spelling_hint(unknown[0], [*SPLITS, *TASKS])}"
        )
    return [TASKS[name] for name in task_names]


def create_task_env(name: str, units: str, **kwargs: Any) -> gym.Env:
    """Create a task's env. This is the entry point of every `AccelQSuite/` id.

    :param name: a key of `TASKS`
    :param units: a key of `UNITS`
    :param kwargs: passed to the task's factory
    :return: the env, without a time limit
    """
    TASKS[name].require_package()
    return UNITS[units].wrap_env(TASKS[name].factory(**kwargs))


def register_tasks() -> None:
    """Add the `AccelQSuite/` ids to Gymnasium's registry. The call is idempotent."""
    for env_id, (task, units) in VARIANTS.items():
        if env_id not in gym.registry:
            gym.register(
                env_id,
                f"{__name__}:{create_task_env.__name__}",
                reward_threshold=task.reference_return * UNITS[units].reward_factor + task._get_return_offset(units),
                max_episode_steps=task.time_limit,
                disable_env_checker=task.package == "popgym",  # it warns that POPGym reuses arrays in `info`
                kwargs={"name": task.name, "units": units},
            )
