"""Timing of one workload with one runner. Each call gets a new process, so that thread pools do not compete."""

import os
import pkgutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import Any, cast

import numpy as np
import yaml
from gymnasium import Env, spaces, wrappers
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize

import sb3_accelq
from sb3_accelq.dqn.networks.extractors import GridCNN
from sb3_accelq.experiments.baseline_settings import get_baseline_settings
from sb3_accelq.experiments.bench.workloads import PONG, Workload
from sb3_accelq.zoo import launcher, registry

BASELINES = {"PPO": "stable_baselines3:PPO", "SB3": "stable_baselines3:DQN", "SBX": "sbx:DQN"}  # by runner name
_SB3_DEFAULTS = {"train_freq": 4, "target_update_interval": 10_000, "policy_kwargs": {"net_arch": [64, 64]}}
_PPO_ROLLOUT_STEPS = 2048

Job = Callable[[], object]  # the timed part of a workload


def time_workload(workload: Workload, runner: str, device: str, seed: int, barrier: Barrier | None = None) -> float:
    """Time a workload, excluding setup and compilation.

    :param workload: the workload to time
    :param runner: a key of `BASELINES`, or the name of an algorithm class of this package
    :param device: torch device
    :param seed: seed of the model and the env
    :param barrier: synchronizes the start of concurrent workers
    :return: wall-clock seconds
    """
    with tempfile.TemporaryDirectory() as directory:
        if workload.task == "zoo":
            job = _prepare_zoo_command(workload, runner, device, directory)
        else:
            job = _JOB_FACTORIES[workload.task](create_model(workload, runner, device, seed), workload, Path(directory))
        if barrier is not None:
            barrier.wait()
        start_time = time.perf_counter()
        job()
        return time.perf_counter() - start_time


def _wrap_as_dict(env: Env) -> Env:
    space = spaces.Dict(state=env.observation_space, side=spaces.Discrete(2))
    return wrappers.TransformObservation(env, lambda obs: {"state": obs, "side": int(obs[0] > 0)}, space)


def _wrap_as_grid(env: Env) -> Env:
    def encode_one_hot(obs: np.ndarray) -> np.ndarray:
        return (np.arange(144).reshape(12, 12) == (72 + 24 * obs).astype(int)[:, None, None]).astype(np.float32)

    return wrappers.TransformObservation(env, encode_one_hot, spaces.Box(0, 1, (4, 12, 12)))


def _create_env(workload: Workload, runner: str, seed: int) -> VecEnv:
    import ale_py  # noqa: F401 (registers Pong)

    n_envs = 1 if workload.task == "predict" else workload.n_envs
    if workload.wrapper == "native" and runner not in BASELINES:
        return sb3_accelq.NativeAtari(PONG, n_envs, seed)
    if workload.env == PONG:
        vec_env_cls = SubprocVecEnv if workload.wrapper in ("subproc", "native") else None
        kwargs = {"start_method": "spawn" if os.name == "nt" else "fork"} if vec_env_cls else None
        return VecFrameStack(make_atari_env(PONG, n_envs, seed, vec_env_cls=vec_env_cls, vec_env_kwargs=kwargs), 4)
    wrapper = {"dict": _wrap_as_dict, "grid": _wrap_as_grid}.get(workload.wrapper or "")
    env = make_vec_env(workload.env, n_envs, seed, wrapper_class=wrapper)
    return VecNormalize(env) if workload.wrapper == "normalize" else env


def create_model(workload: Workload, runner: str, device: str, seed: int) -> DQN:
    """Create a runner's model. Unless `workload.uses_defaults`, omitted hyperparameters are SB3's DQN's.

    :param workload: the env and the hyperparameters
    :param runner: a key of `BASELINES`, or the name of an algorithm class of this package
    :param device: torch device
    :param seed: seed of the model and the env
    :return: the untrained model. A baseline's need not be a subclass of SB3's DQN
    """
    algorithm = pkgutil.resolve_name(BASELINES.get(runner, f"sb3_accelq:{runner}"))
    if workload.uses_defaults:
        return algorithm("MlpPolicy", workload.env, seed=seed, device=device)
    settings: dict[str, Any] = (_SB3_DEFAULTS if runner == "SBX" else {}) | {"exploration_fraction": 0.01}
    settings |= workload.settings
    if workload.wrapper == "grid":
        settings["policy_kwargs"] = {"features_extractor_class": GridCNN, "net_arch": [128, 64]}
    if runner not in BASELINES:
        defaults, options = get_baseline_settings(runner), dict(workload.options)
        network = defaults["policy_kwargs"] | ({"net_arch": []} if workload.env == PONG else {})  # SB3's CNN default
        network |= settings.get("policy_kwargs", {}) | {key: options.pop(key) for key in network if key in options}
        settings = defaults | settings | options | {"policy_kwargs": network}
    policy = "CnnPolicy" if workload.env == PONG else "MultiInputPolicy" if workload.wrapper == "dict" else "MlpPolicy"
    return algorithm(policy, _create_env(workload, runner, seed), seed=seed, device=device, **settings)


def warm_up_model(model: DQN, workload: Workload) -> DQN:
    """Train past `learning_starts`, so that compilation and allocation happen before timing.

    :param model: an untrained model
    :param workload: the warm-up adds a tenth of its step count
    :return: `model`
    """
    if workload.uses_defaults:
        return model.learn(_PPO_ROLLOUT_STEPS)
    n_steps = max(workload.count // 10, 2 * cast(TrainFreq, model.train_freq).frequency)
    return model.learn(model.learning_starts + n_steps)


def _repeat_job(job: Job, count: int) -> Job:
    job()  # untimed warm-up call
    return lambda: [job() is None for _ in range(count)]


def _prepare_learn(model: DQN, workload: Workload, directory: Path) -> Job:
    return partial(warm_up_model(model, workload).learn, workload.count, reset_num_timesteps=False)


def _prepare_predict(model: DQN, workload: Workload, directory: Path) -> Job:
    obs = np.array([model.observation_space.sample() for _ in range(workload.n_envs)])
    return _repeat_job(partial(model.predict, obs if len(obs) > 1 else obs[0], deterministic=True), workload.count)


def _prepare_evaluate(model: DQN, workload: Workload, directory: Path) -> Job:
    return _repeat_job(partial(evaluate_policy, model, cast(VecEnv, model.env), n_eval_episodes=1), workload.count)


def _prepare_save(model: DQN, workload: Workload, directory: Path) -> Job:
    model.learn(200)

    def save_and_load_model() -> None:
        model.save(directory / "model")
        model.load(directory / "model", device=model.device)

    return _repeat_job(save_and_load_model, workload.count)


def _prepare_save_buffer(model: DQN, workload: Workload, directory: Path) -> Job:
    model.learning_starts = model.buffer_size
    model.learn(model.buffer_size)

    def save_and_load_buffer() -> None:
        model.save_replay_buffer(directory / "buffer")
        model.load_replay_buffer(directory / "buffer")
        cast(ReplayBuffer, model.replay_buffer).sample(1)

    return _repeat_job(save_and_load_buffer, workload.count)


def _prepare_zoo_command(workload: Workload, runner: str, device: str, log_dir: str) -> Job:
    algo, config_path = "dqn" if runner == "SB3" else runner.lower(), registry.get_upstream_config_path("dqn")
    command = launcher.get_train_command(
        ["--algo", algo, "--env", workload.env, "-n", str(workload.count), "-f", log_dir]
    )
    command += ["-conf", str(config_path), "--device", device, "--eval-freq", "-1"]
    if runner not in BASELINES:
        config = yaml.safe_load(config_path.read_text())[workload.env]
        defaults = {key: value for key, value in get_baseline_settings(runner).items() if key not in config}
        command += ["-params", *(f"{key}:{value!r}" for key, value in defaults.items() if value is not None)]
        command.append(f"policy_kwargs:dict(dueling=False, layer_norm=False) | {config['policy_kwargs']}")
    return partial(subprocess.run, command, check=True, capture_output=True)


_JOB_FACTORIES = {
    "learn": _prepare_learn,
    "concurrent": _prepare_learn,
    "predict": _prepare_predict,
    "evaluate": _prepare_evaluate,
    "save": _prepare_save,
    "save_buffer": _prepare_save_buffer,
}
