"""ONNX export of a zoo run's model."""

from contextlib import closing
from pathlib import Path

import gymnasium as gym

import sb3_accelq
from sb3_accelq.zoo import ALGORITHM_NAMES, register
from sb3_accelq.zoo.patches import select_model
from sb3_accelq.zoo.runs import RunDirectory


def export_run(run_directory: Path, output_path: Path | None = None, best: bool = False) -> Path:
    """Export one of a run's models with its own normalization statistics.

    :param run_directory: for example `logs/nespaql/CartPole-v1_1`
    :param output_path: by default, the model's path with the suffix `.onnx`
    :param best: whether to export the model with the best evaluation instead of the final one
    :return: the file that was written
    """
    register()
    from rl_zoo3 import import_envs, utils  # noqa: F401 (import_envs registers Atari and the zoo's other envs)

    run = _find_exportable_run(Path(run_directory))
    env_id, model_path = str(run.arguments["env"]), run.get_model_path(best)
    if not model_path.is_file():
        reason = "it was never evaluated" if best else "it has not finished"
        hint = f" It has {other.name}." if (other := run.get_model_path(not best)).is_file() else ""
        raise ValueError(f"The run in {run.path} has no {model_path.name}: {reason}.{hint}")
    select_model(run, model_path)
    if env_id not in gym.registry:
        raise ValueError(f"The run in {run.path} was trained on {env_id}, which no installed package registers")
    stats_path, hyperparams = str(run.config_directory), dict(run.hyperparams)
    with closing(utils.create_test_env(env_id, 1, stats_path, should_render=False, hyperparams=hyperparams)) as env:
        # Inference needs no buffer, and no schedule, which another Python version may have pickled.
        placeholders = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0}
        algorithm = getattr(sb3_accelq, ALGORITHM_NAMES[run.arguments["algo"]])
        output_path = Path(output_path or model_path.with_suffix(".onnx"))
        algorithm.load(model_path, env, device="cpu", custom_objects=placeholders, buffer_size=1).export(output_path)
    return output_path


def _find_exportable_run(directory: Path) -> RunDirectory:
    if not directory.is_dir():
        raise ValueError(f"{directory} is not a directory, expected a run such as logs/nespaql/CartPole-v1_1")
    if (run := RunDirectory.find(directory)) is None:
        runs = [path.parents[1] for pattern in ("*/*", "*/*/*") for path in directory.glob(f"{pattern}/args.yml")]
        hint = f" Did you mean {max(runs)}?" if runs else ""
        raise ValueError(f"{directory} is not a run directory: it has no <env>/args.yml and config.yml.{hint}")
    if (algo := run.arguments.get("algo")) not in ALGORITHM_NAMES:
        raise ValueError(f"{directory} is a run of {algo}, expected one of {', '.join(ALGORITHM_NAMES)}")
    return run
