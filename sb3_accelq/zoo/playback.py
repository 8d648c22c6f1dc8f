"""The env for `enjoy`, `record_video`, `push_to_hub` and export: the one that a run's model was trained on."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

import sb3_accelq
from sb3_accelq.zoo.config_parsing import NATIVE_ATARI, as_dict, as_list
from sb3_accelq.zoo.evaluation import EvaluationStepLimit, limit_native_frames
from sb3_accelq.zoo.families import MINATAR_PREFIX, UpscaleRender
from sb3_accelq.zoo.native_atari import create_native_env, resolve_native_atari
from sb3_accelq.zoo.normalization import read_checkpoint_statistics
from sb3_accelq.zoo.runs import CHECKPOINT_PATH, RunDirectory


def create_playback_env(
    create_test_env: Callable[..., VecEnv], arguments: dict[str, Any], run: RunDirectory, model_path: Path
) -> VecEnv:
    """Create the env of a saved model, with the run's `env_kwargs` and that model's normalization statistics.

    :param create_test_env: the zoo's unpatched function
    :param arguments: the arguments that the script passed to it, by name
    :param run: the model's run
    :param model_path: the model's file
    :return: the env, with action masks attached
    """
    from rl_zoo3.utils import get_wrapper_class

    env_id, saved = arguments["env_id"], arguments["hyperparams"]
    if not isinstance(buffer_class := saved.get("replay_buffer_class", ""), str):
        saved["replay_buffer_class"] = getattr(buffer_class, "__name__", "")  # `enjoy` searches it for a substring
    env_kwargs = run.hyperparams.get("env_kwargs", {}) | (arguments.get("env_kwargs") or {})
    needs_limit = Path(sys.argv[0]).stem == "push_to_hub"  # the other scripts stop after a number of steps
    if resolve_native_atari(run.hyperparams, env_id, env_kwargs).get(NATIVE_ATARI):
        env_kwargs = ({"render_mode": "human"} if arguments.get("should_render", True) else {}) | env_kwargs
        env_kwargs = limit_native_frames(env_id, env_kwargs) if needs_limit else env_kwargs
        n_envs, seed, log_directory = arguments.get("n_envs", 1), arguments.get("seed", 0), arguments.get("log_dir")
        return create_native_env(run.hyperparams, env_id, n_envs, seed, log_directory, env_kwargs)
    normalize = saved.get("normalize") not in (None, False)  # `train` treats {} as True
    embeds_statistics = normalize and model_path == run.path / CHECKPOINT_PATH
    hyperparams = {"normalize_kwargs": {}} | saved | {"normalize": normalize and not embeds_statistics}
    if embeds_statistics:
        options = {} if saved["normalize"] is True else as_dict("normalize", saved["normalize"])
        normalizer = {VecNormalize: options | {"training": False, "norm_reward": False}}
        hyperparams["vec_env_wrapper"] = [*as_list(saved.get("vec_env_wrapper")), normalizer]
    elif normalize:
        arguments["stats_path"] = str(run.find_statistics(model_path).parent)
    if env_id.startswith(MINATAR_PREFIX) and env_kwargs.get("render_mode") == "rgb_array":
        hyperparams["env_wrapper"] = [UpscaleRender, *as_list(saved.get("env_wrapper"))]
    if needs_limit:
        hyperparams["env_wrapper"] = {EvaluationStepLimit: {"env_wrapper": get_wrapper_class(hyperparams)}}
    env = create_test_env(**arguments | {"hyperparams": hyperparams, "env_kwargs": env_kwargs})
    if embeds_statistics:
        vars(unwrap_vec_normalize(env)).update(read_checkpoint_statistics(model_path))
    return sb3_accelq.attach_masks(env)
