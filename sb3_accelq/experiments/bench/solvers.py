"""Benchmarks of the tabular solver against QuantEcon, and of the linear learners."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
from scipy import sparse
from tqdm import tqdm

from sb3_accelq import linear, tabular
from sb3_accelq.experiments.tables import format_table
from sb3_accelq.linear.base import LinearLearner
from sb3_accelq.linear.features import FeaturesLike
from sb3_accelq.tabular.problems import create_grid_mdp, create_random_mdp

GAMMA, TOL = 0.99, 1e-6

_MDPS: dict[str, Callable[[int], tabular.MDP]] = {
    "random": create_random_mdp,
    "slippery grid": lambda n_states: create_grid_mdp(math.isqrt(n_states)),
}
_LINEAR_TASKS = {
    "theta -> 2 theta": ("AccelQ/ThetaTwoTheta-v0", None),
    "star": ("AccelQ/Star-v0", None),
    "mountain car, 8 x 8 Gaussians": ("MountainCar-v0", linear.GaussianGrid(8, 0.25)),
}
_LEARNERS: dict[str, Callable[..., LinearLearner]] = {
    "QLearning": linear.QLearning,
    "GreedyGQ": linear.GreedyGQ,
    "CoupledQ, whitening=0": partial(linear.CoupledQ, whitening=0),
    "CoupledQ": linear.CoupledQ,
    "CoupledQ, replay": partial(linear.CoupledQ, replay=True),
}

Solver = Callable[[], tuple[np.ndarray, int]]  # state values and iterations


def run_benchmark(quick: bool = False) -> str:
    """Measure the solvers' process CPU time, excluding compilation.

    :param quick: whether to use small problems, as a smoke test whose timings are not meaningful
    :return: two Markdown tables with captions
    """
    n_states, n_steps = (900, 10_000) if quick else (10**6, 10**6)
    header = "MDP", "Solver", "Iterations", "Seconds", "Relative time", "Error"
    tabular_rows = [row for name in tqdm(_MDPS, "tabular", disable=None) for row in _time_solvers(name, n_states)]
    linear_rows = [
        [name, *(f"{_measure_throughput(learner, env_id, phi, n_steps) / 1e6:.1f}" for learner in _LEARNERS.values())]
        for name, (env_id, phi) in tqdm(_LINEAR_TASKS.items(), "linear", disable=None)
    ]
    hint = "" if find_spec("quantecon") else " Install quantecon to compare with it."
    return (
        f"{n_states:,} states, 4 actions and 3 successors, at gamma {GAMMA}, to an error of {TOL:g}.{hint}\n\n"
        f"{format_table(header, tabular_rows)}\n"
        f"Millions of steps per second over {n_steps:,} steps, including action selection.\n\n"
        f"{format_table(['Task', *_LEARNERS], linear_rows)}"
    )


def _create_solvers(mdp: tabular.MDP) -> dict[str, Solver]:
    def solve_with_tabular() -> tuple[np.ndarray, int]:
        solution = tabular.solve(mdp, GAMMA, tol=TOL)
        return solution.values, solution.iterations

    solvers: dict[str, Solver] = {"tabular.solve": solve_with_tabular}
    if not find_spec("quantecon"):
        return solvers
    from quantecon.markov import DiscreteDP

    pairs = np.divmod(np.arange(mdp.rewards.size), mdp.n_actions)
    problem = DiscreteDP(mdp.rewards.ravel(), sparse.csr_matrix(mdp.transitions), GAMMA, *pairs)

    def solve_with_quantecon(method: str) -> tuple[np.ndarray, int]:
        result = problem.solve(method, epsilon=2 * TOL, max_iter=10**6)  # it guarantees epsilon / 2
        return result.v, result.num_iter

    methods = "value_iteration", "modified_policy_iteration"
    return solvers | {f"QuantEcon {name.replace('_', ' ')}": partial(solve_with_quantecon, name) for name in methods}


def _time_solvers(name: str, n_states: int) -> Iterator[list[object]]:
    for solver in _create_solvers(_MDPS[name](16)).values():
        solver()  # triggers compilation
    mdp = _MDPS[name](n_states)
    reference, times = tabular.solve(mdp, GAMMA, tol=TOL / 100).values, []
    for label, solver in _create_solvers(mdp).items():
        start = time.process_time()
        values, iterations = solver()
        times.append(time.process_time() - start)
        error = np.abs(values - reference).max()
        yield [name, label, iterations, f"{times[-1]:.3g}", f"{times[-1] / max(times[0], 1e-9):.2f}", f"{error:.0e}"]


def _measure_throughput(
    learner: Callable[..., LinearLearner], env_id: str, features: FeaturesLike, n_steps: int
) -> float:
    # A learning rate at which Q-learning on the counterexamples stays finite for the whole run.
    create_model = partial(learner, env_id, features, learning_rate=0.01, seed=0)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        create_model().learn(1000)
        model, start = create_model(), time.process_time()
        model.learn(n_steps)
    return n_steps / max(time.process_time() - start, 1e-9)
