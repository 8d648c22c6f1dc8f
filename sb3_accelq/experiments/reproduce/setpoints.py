"""Cost of regulating three plants to a setpoint, relative to a tuned PID controller or the optimal gain."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from scipy.linalg import solve_discrete_are
from tqdm import tqdm

from sb3_accelq import NesPAQL
from sb3_accelq.envs.work.setpoint import PIDController, SetpointEnv
from sb3_accelq.experiments.statistics import bootstrap_statistic, compute_median
from sb3_accelq.experiments.tables import format_table
from sb3_accelq.files import write_text

TASKS: dict[str, dict[str, Any]] = {"AccelQ/Heater-v0": {}, "AccelQ/Tank-v0": {}, "AccelQ/LQR-v0": {"max_action": 4.0}}
CASES = [*((env_id, None) for env_id in TASKS), ("AccelQ/LQR-v0", 9)]  # with their `action_bins`
SEEDS, N_STEPS, N_EVAL_EPISODES = range(10), 30_000, 20
SETTLED_FRACTION = 0.4  # the last part of each episode

Policy = Callable[[np.ndarray], np.ndarray]


class Performance(NamedTuple):
    """A controller's means over a fixed set of episodes.

    :param cost: of an episode
    :param movement: the action's change per settled step, in percent of its range
    :param error: the absolute distance from the setpoint per settled step
    """

    cost: float
    movement: float
    error: float


def evaluate_controller(env: gym.Env, create_policy: Callable[[], Policy]) -> Performance:
    """Run a controller from a fixed set of initial states.

    :param env: one of `TASKS`
    :param create_policy: called before each episode
    :return: the performance
    """
    space: Any = env.action_space
    results, has_setpoint = [], isinstance(env.unwrapped, SetpointEnv)
    for episode in range(N_EVAL_EPISODES):
        obs, truncated, policy, steps = env.reset(seed=1_000_000 + episode)[0], False, create_policy(), []
        while not truncated:
            obs, reward, _, truncated, _ = env.step(action := policy(obs))
            steps.append((-float(reward), action[0], abs(obs[0] - has_setpoint * obs[1])))
        _, actions, errors = np.transpose(steps[-round(SETTLED_FRACTION * len(steps)) :])
        movement = 100 * abs(np.diff(actions)).mean() / (space.high - space.low)[0]
        results.append((sum(step[0] for step in steps), movement, errors.mean()))
    return Performance(*np.mean(results, 0))


def create_reference(env: gym.Env) -> Policy:
    """Create a task's reference controller for one episode.

    :param env: one of `TASKS`
    :return: the tuned PID controller, or the optimal gain of a linear plant
    """
    if isinstance(env.unwrapped, SetpointEnv):
        return PIDController(env.unwrapped)
    A, B, Q, R = map(env.get_wrapper_attr, "ABQR")
    P = solve_discrete_are(A, B, Q, R)
    gain = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
    return lambda obs: -gain @ obs


def _measure_task(env_id: str, bins: int | None, seeds: range, n_steps: int) -> list[str]:
    env = gym.make(env_id, **TASKS[env_id])

    def train_and_evaluate(seed: int) -> Performance:
        model = NesPAQL("MlpPolicy", gym.make(env_id, **TASKS[env_id]), action_bins=bins, seed=seed, device="cpu")
        model.learn(n_steps)
        return evaluate_controller(env, lambda: lambda obs: model.predict(obs, deterministic=True)[0])

    costs, movements, errors = np.transpose([train_and_evaluate(seed) for seed in seeds])
    ratios = costs / evaluate_controller(env, lambda: create_reference(env)).cost
    cells = [bootstrap_statistic(compute_median, each).to_string(".2f") for each in (ratios, movements)]
    return [env_id, str(bins), cells[0], f"{ratios.max():.2f}", cells[1], f"{np.median(errors):.3f}"]


def run_experiment(output_dir: Path, quick: bool) -> Path:
    """Train NesPAQL on each task with a continuous action, and on the linear plant with levels too.

    :param output_dir: directory for the report
    :param quick: whether to use one seed and 20 steps, as a smoke test
    :return: path of the report
    """
    seeds, n_steps = (SEEDS[:1], 20) if quick else (SEEDS, N_STEPS)
    rows = [_measure_task(env_id, bins, seeds, n_steps) for env_id, bins in tqdm(CASES)]
    caption = f"NesPAQL after {n_steps:,} steps: medians of {len(seeds)} seeds."
    header = ["Task", "action_bins", "Cost ratio", "Worst ratio", "Settled movement, %", "Settled error"]
    write_text(output_dir / "report.md", f"# Regulation to a setpoint\n\n{caption}\n\n{format_table(header, rows)}")
    return output_dir / "report.md"
