"""Error rates of `evaluate_offline`, on policies whose true returns are measured by simulation."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces
from scipy.stats import binomtest

from sb3_accelq import NesPAQL, TransitionDataset
from sb3_accelq.datasets.columns import iterate_rows, read_transitions
from sb3_accelq.dqn.offline.evaluation import evaluate_policy_offline
from sb3_accelq.dqn.offline.evaluation.sample import BatchPolicy
from sb3_accelq.envs import suite
from sb3_accelq.envs.suite.datasets import get_action_mask
from sb3_accelq.envs.suite.heuristics import HEURISTICS
from sb3_accelq.errors import DivergenceError
from sb3_accelq.experiments.reproduce.sections import track_progress, write_csv
from sb3_accelq.experiments.statistics import bootstrap_statistic
from sb3_accelq.experiments.tables import format_table
from sb3_accelq.files import write_text
from sb3_accelq.spaces.tree import get_leaves, map_leaves

# The estimator's settings were chosen on the tuning split. One rule, the wider interval for a table's missing entries,
# followed a run of the test split with seed 100.
SPLITS = {
    "tuning": ("Maintenance", "Inventory", "Queues", "Heating", "Blackjack", "Pendulum", "CartPole", "Heater", "LQR"),
    "test": ("CliffWalking", "PuddleWorld", "Fishery", "Autoscaler", "NoisyCatch", "Battery", "Tank", "Swingup"),
}
SEEDS = {"tuning": range(1), "test": range(101, 102)}
GAMMA, MIN_LOG_COUNT = 0.99, 10
CLEAR_GAIN = 0.1  # in normalized score
# Label: the controller's perturbation strength, and its exploration noise.
LOGS = {"no exploration": (0.2, 0.0), "10% exploration": (0.2, 0.1), "30% exploration": (0.0, 0.3)}
# Perturbations of the reference policy, as (pattern, strength). The controller has pattern 0.
PERTURBATIONS = ((0, 0.0), (0, 0.1), (0, 0.3), (1, 0.05), (2, 0.2), (3, 0.5))
CAUTIONS = (1.0, 0.0)


class _Budget(NamedTuple):
    row_count: int = 20_000
    simulated_step_count: int = 20_000  # for each true return
    update_count: int = 4_000


class _Task(NamedTuple):
    make: Callable[[], gym.Env]
    reference: Callable[[Any], Any]  # from one observation to an action
    score: Callable[[float], float] | None  # by default, the reference's cost over the policy's


def _control_swingup(obs: np.ndarray) -> list[float]:
    cos, sin, velocity = obs
    torque = -10 * np.arctan2(sin, cos) - 2 * velocity if cos > 0.85 else 10 * velocity * (1 - cos - velocity**2 / 30)
    return [min(max(torque, -2), 2)]


def _control_heater(obs: np.ndarray) -> list[float]:
    vessel, setpoint, jacket, ambient = obs.tolist()
    change = 0.08 * (jacket - vessel) - 0.02 * (vessel - ambient)
    return [(setpoint - ambient) * 5 / 3 + 85 * (setpoint - vessel) - 120 * change]


def _control_tank(obs: np.ndarray) -> list[float]:
    level, setpoint, flow, opening = obs.tolist()
    return [20 * opening * level**0.5 - flow + 100 * (setpoint - level)]


def _create_task(name: str) -> _Task:
    if name in ("Heater", "Tank"):
        return _Task(lambda: gym.make(f"AccelQ/{name}-v0"), _control_tank if name == "Tank" else _control_heater, None)
    if name == "Swingup":
        return _Task(lambda: gym.make("Pendulum-v1"), _control_swingup, suite.TASKS["Pendulum"].score)
    if name == "LQR":
        return _Task(
            lambda: gym.make("AccelQ/LQR-v0", max_episode_steps=200, max_action=4.0),
            lambda obs: [min(max(-0.9 * obs[0] - 1.6 * obs[1], -4), 4)],
            None,
        )
    if name == "CartPole":
        return _Task(suite.TASKS[name].make, lambda obs: int(obs @ [0.02, 0.1, 1, 0.5] > 0), suite.TASKS[name].score)
    return _Task(suite.TASKS[name].make, lambda obs: HEURISTICS[name](None, obs), suite.TASKS[name].score)


def _stack_rows(rows: list[Any]) -> Any:
    return None if rows[0] is None else map_leaves(lambda *leaves: np.array(leaves), rows[0], *rows[1:])


def _simulate(task: _Task, policy: BatchPolicy, step_count: int, seed: int) -> list[list[tuple]]:
    """Run episodes in parallel until they have `step_count` steps, and return the transitions of each."""
    envs = [task.make() for _ in range(20)]
    episodes: list[list[tuple]] = []
    running: list[tuple[gym.Env, Any, list[tuple]]]
    while sum(map(len, episodes)) < step_count:
        running = [(env, env.reset(seed=None if episodes else 100 * seed + i)[0], []) for i, env in enumerate(envs)]
        episodes += [episode for *_, episode in running]
        while running:
            masks = [get_action_mask(env.unwrapped) for env, *_ in running]
            actions = policy(_stack_rows([obs for _, obs, _ in running]), _stack_rows(masks))
            for (env, obs, episode), action, mask in zip(running, actions, masks, strict=True):
                next_obs, reward, terminated, truncated, _ = env.step(action)
                next_mask = mask if mask is None else get_action_mask(env.unwrapped)
                episode.append((obs, action, reward, next_obs, terminated, truncated, mask, next_mask))
            running = [(env, episode[-1][3], episode) for env, _, episode in running if not any(episode[-1][4:6])]
    return episodes


def _flatten_observations(observations: Any) -> np.ndarray:
    return np.hstack([leaf.reshape(len(leaf), -1) for _, leaf in sorted(get_leaves(observations).items())]).astype(
        float
    )


def _make_legal(actions: np.ndarray, masks: np.ndarray | None, space: Any) -> np.ndarray:
    if isinstance(space, spaces.Box):
        return actions.clip(space.low, space.high).astype(space.dtype)
    return actions if masks is None else np.where(masks[np.arange(len(masks)), actions], actions, masks.argmax(1))


def _add_noise(policy: BatchPolicy, space: Any, noise: float, seed: int) -> BatchPolicy:
    """Select a random action with probability `noise`, or add Gaussian noise of `noise` times half of a Box's range."""
    rng = np.random.default_rng(seed)

    def select_actions(observations: Any, masks: np.ndarray | None) -> np.ndarray:
        actions = policy(observations, masks)
        if isinstance(space, spaces.Box):
            return _make_legal(rng.normal(actions, noise * (space.high - space.low) / 2), masks, space)
        is_random = rng.random(len(actions)) < noise
        return _make_legal(np.where(is_random, rng.integers(space.n, size=len(actions)), actions), masks, space)

    return select_actions


def _perturb(policy: BatchPolicy, space: Any, sample: np.ndarray, strength: float, seed: list[int]) -> BatchPolicy:
    """Change the action in a fraction `strength` of the states, or add a smooth function of the state to a Box's."""
    rng, mean, scale = np.random.default_rng(seed), sample.mean(0), np.sqrt(sample.var(0) + 1e-12)
    frequencies, phases = rng.standard_normal((len(mean), 4)) / np.sqrt(len(mean)), rng.uniform(0, 2 * np.pi, 4)

    def compute_pattern(inputs: np.ndarray) -> np.ndarray:
        return np.sin((inputs - mean) / scale @ frequencies + phases).mean(1)

    threshold, shift = np.quantile(compute_pattern(sample), 1 - strength) if strength else np.inf, rng.integers(1000)

    def select_actions(observations: Any, masks: np.ndarray | None) -> np.ndarray:
        actions, pattern = policy(observations, masks), compute_pattern(_flatten_observations(observations))
        if isinstance(space, spaces.Box):
            return _make_legal(actions + strength * (space.high - space.low) * pattern[:, None], masks, space)
        return _make_legal((actions + (pattern >= threshold) * (1 + shift % (space.n - 1))) % space.n, masks, space)

    return select_actions


def _iterate_runs(name: str, seed: int, budget: _Budget) -> Iterator[dict[str, Any]]:
    """Yield a row of `runs.csv` for each log and policy of one task."""
    task = _create_task(name)
    observation_space, space = (env := task.make()).observation_space, env.action_space

    def select_reference(observations: Any, masks: np.ndarray | None) -> np.ndarray:
        return _make_legal(np.array([task.reference(obs) for obs in iterate_rows(observations)]), masks, space)

    def measure_return(policy: BatchPolicy) -> float:
        episodes = _simulate(task, policy, budget.simulated_step_count, 10_000 + seed)
        return sum(step[2] for step in chain(*episodes)) / len(episodes)

    episodes = _simulate(task, _add_noise(select_reference, space, 0.3, seed), 1, seed)
    sample = _flatten_observations(_stack_rows([step[0] for step in chain(*episodes)]))
    policies = {
        f"pattern {pattern}, strength {strength}": _perturb(select_reference, space, sample, strength, [seed, pattern])
        for pattern, strength in PERTURBATIONS
    }
    returns = {label: measure_return(policy) for label, policy in policies.items()}
    reference_return = next(iter(returns.values()))
    score = task.score or (lambda value: reference_return / value)
    for log, (strength, noise) in LOGS.items():
        controller = _add_noise(_perturb(select_reference, space, sample, strength, [seed, 0]), space, noise, seed)
        episodes, controller_return = _simulate(task, controller, budget.row_count, seed), measure_return(controller)
        *columns, masks, next_masks = (_stack_rows(list(column)) for column in zip(*chain(*episodes), strict=True))
        data = read_transitions(observation_space, space, *columns)
        held_out = np.repeat(np.arange(len(episodes)) % 5 == 0, list(map(len, episodes)))
        arguments = observation_space, space, GAMMA, seed, None if masks is None else (masks, next_masks)
        evaluators = {
            key: partial(evaluate_policy_offline, data, held_out, each, *arguments) for key, each in policies.items()
        }

        dataset = TransitionDataset(data, observation_space, space)
        mask_kwargs = {"action_masks": masks, "next_action_masks": next_masks}
        for caution in CAUTIONS:
            model = NesPAQL("AutoPolicy", dataset.make_env(), gamma=GAMMA, seed=seed, device="cpu")
            with suppress(DivergenceError):  # which leaves a bad policy
                model.fit(dataset, n_updates=budget.update_count, caution=caution, progress_bar=False, **mask_kwargs)
            returns[label := f"fit, caution={caution:g}"] = measure_return(partial(_predict_actions, model))
            evaluators[label] = partial(model.evaluate_offline, dataset, **mask_kwargs)

        for label, evaluate in evaluators.items():
            start_time, report = time.process_time(), evaluate()
            # Convert the report's unit to a return per episode.
            factor = len(held_out) / len(episodes) if report.unit == "reward per step" else 1
            yield {
                "task": name,
                "seed": seed,
                "log": log,
                "policy": label,
                "is_continuous": isinstance(space, spaces.Box),
                "score_gain": score(returns[label]) - score(controller_return),
                "true_difference": returns[label] - controller_return,
                "low": factor * report.difference.low,
                "high": factor * report.difference.high,
                "coverage": report.coverage,
                "verdict": report.verdict,
                "seconds": time.process_time() - start_time,
            }


def _predict_actions(model: NesPAQL, observations: Any, masks: np.ndarray | None) -> np.ndarray:
    return model.predict(observations, deterministic=True, action_masks=masks)[0]


def _format_rate(runs: pd.DataFrame, is_counted: pd.Series) -> str:
    """Format a rate with a bootstrap interval over logs, whose policies are not independent."""
    if runs.empty:
        return ""
    counts = is_counted[runs.index].groupby([runs.task, runs.seed, runs.log]).agg(["sum", "size"]).to_numpy()
    text = "{} of {}".format(*counts.sum(0))
    if len(counts) < MIN_LOG_COUNT:
        return text

    def compute_percentage(indices: np.ndarray) -> np.ndarray:
        return 100 * np.divide(*np.moveaxis(counts[indices.astype(int)].sum(-2), -1, 0))

    value, low, high = bootstrap_statistic(compute_percentage, np.arange(len(counts)))
    exact = binomtest(*counts.sum(0)).proportion_ci()  # the bootstrap has no width at a rate of 0
    return f"{text}: {value:.0f}% [{min(low, 100 * exact.low):.0f}, {max(high, 100 * exact.high):.0f}]"


def _format_rates(frame: pd.DataFrame) -> str:
    is_fitted, is_approved = frame.policy.str.startswith("fit"), frame.verdict == "better"
    is_inside = (frame.low <= frame.true_difference) & (frame.true_difference <= frame.high)
    groups = [
        ("All", frame),
        ("Trained by `fit`", frame[is_fitted]),
        ("Perturbed heuristics", frame[~is_fitted]),
        ("Continuous actions", frame[frame.is_continuous]),
        ("Discrete actions", frame[~frame.is_continuous]),
        *((f"Log with {log}", runs) for log, runs in frame.groupby("log", sort=False)),
        *frame.groupby("task", sort=False),
    ]
    rows = [
        [
            label,
            _format_rate(runs[runs.score_gain < 0], is_approved),
            _format_rate(runs[(runs.score_gain >= CLEAR_GAIN) & (runs.log != "no exploration")], is_approved),
            _format_rate(runs[np.isfinite(runs.low)], is_inside),
        ]
        for label, runs in groups
    ]
    header = ["Policies", "Worse, but approved", "Clearly better, and approved", "True difference in the interval"]
    return format_table(header, rows)


def run_experiment(output_dir: Path, quick: bool, split: str = "test") -> Path:
    """Evaluate good and bad policies on logs with and without exploration, and write `report.md` and `runs.csv`.

    :param output_dir: directory for the output files
    :param quick: whether to use one task and short logs, as a smoke test
    :param split: a key of `SPLITS`
    :return: path of the report
    """
    budget, names = (_Budget(1, 1, 5), ["Blackjack"]) if quick else (_Budget(), SPLITS[split])
    runs: list[dict[str, Any]] = []
    for name, seed in track_progress("evaluation", product(names, SEEDS[split])):
        runs += _iterate_runs(name, seed, budget)
        write_csv(output_dir / "runs.csv", frame := pd.DataFrame(runs))  # finished tasks survive an interrupt
    caption = (
        f"{len(frame)} pairs of a policy and a log of {budget.row_count:,} rows. A clearly better policy gains at "
        f"least {CLEAR_GAIN} in normalized score, on a log that explores. "
        f"Rates over at least {MIN_LOG_COUNT} logs have a 95% interval, which spans the bootstrap's over logs and "
        f"the exact binomial one. An evaluation took {frame.seconds.mean():.1f} CPU seconds."
    )
    write_text(output_dir / "report.md", f"# Offline evaluation\n\n{caption}\n\n{_format_rates(frame)}")
    return output_dir / "report.md"
