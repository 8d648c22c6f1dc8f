"""Entry points of a comparison: validate the arguments, execute the runs and write the report."""

import importlib
import math
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import gymnasium as gym

from sb3_accelq.checks import get_spelling_hint
from sb3_accelq.envs import suite
from sb3_accelq.experiments.compare import executor, report
from sb3_accelq.experiments.compare.runs import AlgorithmSpec, RunResult, RunSpec, load_saved_runs
from sb3_accelq.zoo import registry
from sb3_accelq.zoo.families import register_family

SUITE_STEPS = 50_000
SUITE_EVAL_FRACTIONS = (1 / 32, 2 / 32, 3 / 32, 1 / 8, 1 / 4, 1 / 2, 1)  # of n_timesteps


def compare_algorithms(
    algos: list[str],
    envs: list[str],
    seeds: range,
    output_dir: Path,
    *,
    jobs: int = 1,
    scheduler: str | None = None,
    stop_when_solved: bool = False,
    gym_packages: list[str] | None = None,
    env_settings: dict[str, dict[str, Any]] | None = None,
    units: list[str] | None = None,
    baseline: str | None = None,
    **settings: Any,
) -> tuple[Path, int]:
    """Train every algorithm on every env with every seed, and write a report.

    :param algos: each `[LABEL=]ALGO [key:value ...] [conf:FILE]`
    :param envs: each `ID` or `ID=THRESHOLD`
    :param seeds: training seeds
    :param output_dir: directory for the runs and the report. Finished runs in it are reused
    :param jobs: number of concurrent local runs
    :param scheduler: address of a Dask scheduler, or None to run locally
    :param stop_when_solved: whether a run stops when it reaches the env's reward threshold
    :param gym_packages: modules to import, which register envs or algorithms
    :param env_settings: overrides of `settings` by env id
    :param units: for a comparison on the suite, its units
    :param baseline: label to compare against, from `algos` or saved in `output_dir`. Defaults to the last of `algos`
    :param settings: fields of `RunSpec`, such as `n_timesteps`
    :return: the path of the report, and the number of failed runs
    """
    known_algorithms, output_dir = registry.get_algorithms(), output_dir.resolve()
    if gym_packages:
        for package in gym_packages:
            importlib.import_module(package)
        settings["zoo_args"] = [*settings.get("zoo_args", []), "--gym-packages", *gym_packages]
    algorithms = [AlgorithmSpec.from_string(text) for text in algos]
    for algorithm in algorithms:
        _check_registered("algorithm", algorithm.algo, known_algorithms)
    labels = [algorithm.label for algorithm in algorithms]
    label, count = Counter(map(str.lower, labels)).most_common(1)[0]
    if count > 1:
        raise ValueError(f"Duplicate label {label!r} in --algos. Use LABEL=ALGO, as in 'no momentum=nespaql beta2:0'.")
    thresholds = dict(map(_parse_env_threshold, envs))
    if stop_when_solved and (missing := [env for env, threshold in thresholds.items() if threshold is None]):
        raise ValueError(f"--stop-when-solved is set, but {missing[0]} has no reward threshold. Use ID=THRESHOLD.")
    if steps := settings.get("eval_steps"):
        settings["eval_steps"] = sorted(set(steps))
        if max(steps) > (settings.get("n_timesteps") or math.inf):
            raise ValueError(f"--eval-steps must be at most -n={settings['n_timesteps']:,}, got {max(steps):,}")
    settings_by_env = {env: settings | (env_settings or {}).get(env, {}) for env in thresholds}
    runs = [
        RunSpec(algorithm, env, seed, stop_at=threshold if stop_when_solved else None, **settings_by_env[env])
        for seed in seeds  # outermost, so that an interrupted comparison has equal seed counts
        for env, threshold in thresholds.items()
        for algorithm in algorithms
    ]
    baseline_runs = _load_baseline_runs(baseline, thresholds, output_dir) if baseline and baseline not in labels else []
    results = executor.execute_runs(runs, output_dir, jobs, scheduler) + [result for _, result in baseline_runs]
    runs += [run for run, _ in baseline_runs]
    path = report.write_report(runs, results, thresholds, output_dir, units, baseline or labels[-1])
    return path, sum(bool(result.error) for result in results)


def compare_on_suite(
    algos: list[str], tasks: list[str], seeds: range, output_dir: Path, units: list[str] | None = None, **settings: Any
) -> tuple[Path, int]:
    """Run `compare_algorithms` on suite tasks, with the suite's defaults.

    :param algos: each `[LABEL=]ALGO [key:value ...] [conf:FILE]`
    :param tasks: names of splits or tasks
    :param seeds: training seeds
    :param output_dir: directory for the runs and the report
    :param units: keys of `suite.UNITS`, in each of which every task runs. Defaults to plain units
    :param settings: passed to `compare_algorithms`
    :return: the path of the report, and the number of failed runs
    """
    units, by_env = units or ["plain"], {}
    for task in suite.select_tasks(tasks):
        task.require_package()
        for unit in units:
            by_env[task.get_env_id(unit)] = {"eval_episodes": settings.get("eval_episodes", task.n_eval_episodes)}
    steps = settings.setdefault("n_timesteps", SUITE_STEPS)
    if "eval_freq" not in settings:
        settings.setdefault("eval_steps", [math.ceil(fraction * steps) for fraction in SUITE_EVAL_FRACTIONS])
    return compare_algorithms(algos, list(by_env), seeds, output_dir, units=units, env_settings=by_env, **settings)


def _load_baseline_runs(label: str, envs: Collection[str], output_dir: Path) -> list[tuple[RunSpec, RunResult]]:
    if saved := [(run, result) for run, result in load_saved_runs(output_dir, label) if run.env in envs]:
        return saved
    raise ValueError(f"--baseline {label!r} is not one of --algos, and has no saved run on these envs in {output_dir}")


def _parse_env_threshold(text: str) -> tuple[str, float | None]:
    env, _, threshold = map(str.strip, text.partition("="))
    register_family(env)
    _check_registered("env", env, gym.registry)
    try:
        return env, float(threshold) if threshold else gym.spec(env).reward_threshold
    except ValueError:
        raise ValueError(f"The threshold in --envs {text!r} must be a number, got {threshold!r}") from None


def _check_registered(category: str, name: str, registry: Collection[str]) -> None:
    if name not in registry:
        raise ValueError(f"Unknown {category} {name!r}.{get_spelling_hint(name, registry)}")
