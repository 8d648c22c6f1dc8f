"""The tasks of `sb3-accelq reproduce logs`, and the controllers that write their logs."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from scipy.linalg import solve_discrete_are

from sb3_accelq.datasets.columns import read_transitions
from sb3_accelq.datasets.dataset import TransitionDataset
from sb3_accelq.envs import suite
from sb3_accelq.envs.suite.heuristics import HEURISTICS
from sb3_accelq.envs.work.setpoint import PIDController

Controller = Callable[[Any], Any]  # from an observation to an action, for one episode
ControllerFactory = Callable[[Any], Controller]  # takes the unwrapped env

RANDOM_FRACTION = 0.3  # of a noisy controller's discrete actions
NOISE_FRACTION = 0.15  # of a continuous action's range: the standard deviation of a noisy controller's noise
DETUNED_GAIN = 0.1  # factor of a detuned controller's gains


class LogTask(NamedTuple):
    """A task with a reference controller.

    :param make_env: creates the env, with a time limit
    :param create_reference: creates the reference controller
    :param episode_count: episodes of one evaluation
    :param random_return: the return that scores 0, or None if the score is the reference's cost over the policy's
    :param create_detuned: creates a controller that is worse even without noise, if the task has one
    """

    make_env: Callable[[], gym.Env]
    create_reference: ControllerFactory
    episode_count: int
    random_return: float | None = None
    create_detuned: ControllerFactory | None = None

    def compute_score(self, mean_return: float, reference_return: float) -> float:
        """Normalize a return, so that the reference scores 1.

        :param mean_return: of the policy
        :param reference_return: of the reference controller, on the same episodes
        :return: the score
        """
        if self.random_return is None:
            return reference_return / mean_return
        return (mean_return - self.random_return) / (reference_return - self.random_return)


def _wrap_suite_task(name: str, **detuned: float) -> LogTask:
    def create_controller(env: Any, **settings: float) -> Controller:
        return partial(HEURISTICS[name], env, **settings)

    task = suite.TASKS[name]
    random_return = None if task.uses_cost_ratio else task.random_return
    create_detuned = partial(create_controller, **detuned) if detuned else None
    return LogTask(task.make, create_controller, task.n_eval_episodes, random_return, create_detuned)


def _wrap_setpoint_task(env_id: str) -> LogTask:
    def create_detuned(env: Any) -> Controller:
        proportional, integral, derivative = (DETUNED_GAIN * gain for gain in env.pid_gains)
        return PIDController(env, (proportional, integral, derivative))

    return LogTask(partial(gym.make, env_id), PIDController, 40, None, create_detuned)


def _create_regulator(env: Any, state_cost_factor: float = 1.0) -> Controller:
    cost_to_go = solve_discrete_are(env.A, env.B, state_cost_factor * env.Q, env.R)
    gain = np.linalg.solve(env.R + env.B.T @ cost_to_go @ env.B, env.B.T @ cost_to_go @ env.A)
    return lambda state: (-gain @ state).clip(-env.max_action, env.max_action).astype(np.float32)


def _swing_up(observation: np.ndarray) -> np.ndarray:
    """Pump energy into Gymnasium's pendulum, and switch to PD control near the top."""
    cos, sin, velocity = observation
    is_near_top, energy_deficit = cos > math.cos(0.5), 1 - cos - velocity**2 / 30
    torque = -10 * math.atan2(sin, cos) - 2 * velocity if is_near_top else 10 * velocity * energy_deficit
    return np.array([min(max(torque, -2), 2)], np.float32)


TUNING_TASKS = {
    "Inventory": _wrap_suite_task("Inventory", reorder_days=1.0, target_days=2.5),
    "Heating": _wrap_suite_task("Heating"),
    "Battery": _wrap_suite_task("Battery", buy_price=45.0, sell_price=60.0),
    "Queues": _wrap_suite_task("Queues"),
    "Heater": _wrap_setpoint_task("AccelQ/Heater-v0"),
    "Pendulum": LogTask(partial(gym.make, "Pendulum-v1"), lambda env: _swing_up, 20, -1_220),
    "Integrator": LogTask(
        partial(gym.make, "AccelQ/LQR-v0", max_action=3, max_episode_steps=100),
        _create_regulator,
        40,
        create_detuned=partial(_create_regulator, state_cost_factor=DETUNED_GAIN**2),
    ),
}
# These were selected before `fit` was tuned, and no setting was chosen on them.
TEST_TASKS = {
    "Fishery": _wrap_suite_task("Fishery", escapement=15_000.0),
    "Autoscaler": _wrap_suite_task("Autoscaler"),
    "PuddleWorld": _wrap_suite_task("PuddleWorld"),
    "Tank": _wrap_setpoint_task("AccelQ/Tank-v0"),
}
TASKS = TUNING_TASKS | TEST_TASKS


def create_logged_controller(task: LogTask, kind: str, seed: int) -> ControllerFactory:
    """Create the controller that writes a log.

    :param task: the task
    :param kind: "clean" for the reference, "noisy" for the reference with noise, or "detuned" for the detuned
        controller with noise
    :param seed: seed of the noise
    :return: creates the controller for each episode
    """
    rng, create = np.random.default_rng(seed), task.create_detuned if kind == "detuned" else task.create_reference
    assert create is not None

    def add_noise(space: Any, controller: Controller, observation: Any) -> Any:
        action = controller(observation)
        if isinstance(space, gym.spaces.Discrete):
            return int(rng.integers(space.n)) if rng.random() < RANDOM_FRACTION else action
        noise = NOISE_FRACTION * (space.high - space.low) * rng.standard_normal(space.shape)
        return (action + noise).clip(space.low, space.high).astype(space.dtype)

    return create if kind == "clean" else lambda env: partial(add_noise, env.action_space, create(env))


def run_episodes(task: LogTask, create_controller: ControllerFactory, seed: int) -> Iterator[list[tuple[Any, ...]]]:
    """Run a controller for any number of episodes. Each episode has its own seed, so controllers see the same ones.

    :param task: the task
    :param create_controller: creates the controller for each episode
    :param seed: seed of the env
    :return: each episode's rows, with the fields of `Transitions`
    """
    env, rng = task.make_env(), np.random.default_rng(seed)
    while True:
        observation, rows, is_done = env.reset(seed=int(rng.integers(2**31)))[0], [], False
        controller = create_controller(env.unwrapped)
        while not is_done:
            next_observation, reward, terminated, truncated, _ = env.step(action := controller(observation))
            rows.append((observation, action, reward, next_observation, terminated, truncated))
            observation, is_done = next_observation, terminated or truncated
        yield rows


def collect_log(task: LogTask, kind: str, row_count: int, seed: int) -> TransitionDataset:
    """Log a controller.

    :param task: the task
    :param kind: see `create_logged_controller`
    :param row_count: number of steps
    :param seed: seed of the env and of the noise
    :return: the log
    """
    env, episodes = task.make_env(), run_episodes(task, create_logged_controller(task, kind, seed), seed)
    columns = map(list, zip(*islice(chain.from_iterable(episodes), row_count), strict=True))
    data = read_transitions(env.observation_space, env.action_space, *columns)
    data.truncated[-1] = True
    return TransitionDataset(data, env.observation_space, env.action_space)


def measure_return(task: LogTask, create_controller: ControllerFactory, seed: int) -> float:
    """Evaluate a controller on episodes that no log has.

    :param task: the task
    :param create_controller: creates the controller for each episode
    :param seed: selects the episodes
    :return: the mean undiscounted return
    """
    episodes = islice(run_episodes(task, create_controller, 1_000_000 + seed), task.episode_count)
    return float(np.mean([sum(row[2] for row in rows) for rows in episodes]))
