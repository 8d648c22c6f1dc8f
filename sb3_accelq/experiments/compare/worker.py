"""Training of one run in the current process, through the zoo's `train` function."""

import argparse
import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sb3_contrib import MaskablePPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import EvalCallback

from sb3_accelq.envs import suite
from sb3_accelq.errors import DivergenceError
from sb3_accelq.experiments.compare.baselines import get_baseline_params
from sb3_accelq.experiments.compare.recorder import RecorderCallback
from sb3_accelq.experiments.compare.runs import RunResult, RunSpec
from sb3_accelq.zoo import ALGORITHM_NAMES, launcher, registry

MAX_EVAL_ENVS = 8  # on the suite, evaluation batches `predict` over up to this many envs


def _import_gym_packages(zoo_args: list[str]) -> None:
    """Import `--gym-packages` before the zoo validates `--algo`, so that a package can add an algorithm."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--gym-packages", nargs="+", default=[])
    for package in parser.parse_known_args(zoo_args)[0].gym_packages:
        importlib.import_module(package)


@contextmanager
def _split_learn_calls(
    algorithm_class: type[BaseAlgorithm], n_calls: int, recorders: list[RecorderCallback]
) -> Iterator[None]:
    """Replace the zoo's single `learn` call with a loop of `n_calls` calls, each of which resets the step counter."""
    learn_once = algorithm_class.learn

    def learn(model: BaseAlgorithm, total_timesteps: int, **kwargs: Any) -> BaseAlgorithm:
        for call in range(1, n_calls + 1):
            # An algorithm finishes its rollout, so a call can also cover the steps of the next ones.
            n_steps = total_timesteps * call // n_calls - recorders[0].step_count
            if n_steps > 0 and not recorders[0].is_stopped:
                learn_once(model, n_steps, **kwargs)
        return model

    algorithm_class.learn = learn if n_calls > 1 else learn_once  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        algorithm_class.learn = learn_once  # type: ignore[method-assign]


def execute_run(run: RunSpec, output_dir: Path) -> RunResult:
    """Train and evaluate one run. Exceptions other than `DivergenceError` propagate.

    :param run: the run to execute
    :param output_dir: the comparison's output directory
    :return: the learning curve, and the divergence message if the run diverged
    """
    _import_gym_packages(run.zoo_args)
    algorithm = run.algorithm
    recorders: list[RecorderCallback] = []
    options = {
        "--algo": algorithm.algo,
        "--env": run.env,
        "--seed": run.seed,
        "--log-folder": output_dir / algorithm.label,
        "--n-timesteps": run.n_timesteps,
        "--eval-freq": run.eval_freq,
        "--eval-episodes": run.eval_episodes,
        "--conf-file": algorithm.conf,
        "--num-threads": 1,
        "--verbose": 0,
    }
    params, masked_ppo, eval_seed, n_learn_calls = algorithm.params, False, None, 1
    if run.env in suite.VARIANTS:
        task, units = suite.VARIANTS[run.env]
        eval_seed = 1_000_000 + MAX_EVAL_ENVS * run.seed  # the same episodes for every evaluation and algorithm
        options["--n-eval-envs"] = math.gcd(run.eval_episodes, MAX_EVAL_ENVS)
        n_learn_calls = suite.UNITS[units].n_learn_calls
        if suite.UNITS[units].has_outliers:
            options["--eval-env-kwargs"] = "units:'plain'"
        if n_envs := suite.UNITS[units].n_envs:
            params = [*params, f"n_envs:{n_envs}"]
        with task.make(units) as env:
            masked_ppo = algorithm.algo == "ppo" and env.has_wrapper_attr("action_masks")
            if algorithm.algo not in ALGORITHM_NAMES and not algorithm.conf:
                params = [*get_baseline_params(env.observation_space, algorithm.algo, params), *params]
    arguments = [f"{option}={value}" for option, value in options.items() if value is not None]
    arguments += [*run.zoo_args, *(["--hyperparams", *params] if params else [])]

    def create_recorder(evaluator: EvalCallback, total_steps: int) -> RecorderCallback:
        recorders.append(RecorderCallback(run, evaluator, total_steps, eval_seed))
        return recorders[0]

    algorithm_class = MaskablePPO if masked_ppo else registry.get_algorithms()[algorithm.algo]
    try:
        with _split_learn_calls(algorithm_class, n_learn_calls, recorders):
            launcher.run_training(arguments, run.seed + 1, create_recorder, masked_ppo)
    except DivergenceError as error:
        return RunResult(recorders[0].result.curve if recorders else [], divergence=str(error))
    recorders[0].check_completion()
    return recorders[0].result
