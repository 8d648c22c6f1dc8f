"""Every patch that is applied to rl_zoo3, which has no plugin interface. Its own algorithms behave as before."""

import argparse
import gc
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

import sb3_accelq
from sb3_accelq.zoo import ALGORITHM_NAMES, samplers
from sb3_accelq.zoo.config_parsing import LITERALS, get_cli_option
from sb3_accelq.zoo.evaluation import copy_with_step_limit
from sb3_accelq.zoo.families import register_family
from sb3_accelq.zoo.playback import create_playback_env
from sb3_accelq.zoo.runs import RunDirectory, find_latest_run_id, read_model_attributes

if TYPE_CHECKING:
    from rl_zoo3.exp_manager import ExperimentManager

CallbackFactory = Callable[[EvalCallback, int], BaseCallback]

# Each name in rl_zoo3 that is patched here or overridden in manager.py, with the parameters that this code relies on.
PATCH_TARGETS = {
    "exp_manager:ExperimentManager.__init__": None,
    "exp_manager:ExperimentManager.setup_experiment": "self",
    "exp_manager:ExperimentManager.read_hyperparameters": "self",
    "exp_manager:ExperimentManager._preprocess_normalization": "self hyperparams",
    "exp_manager:ExperimentManager.create_callbacks": "self",
    "exp_manager:ExperimentManager.create_envs": "self n_envs eval_env no_log",
    "exp_manager:ExperimentManager._maybe_normalize": "self env eval_env",
    "exp_manager:ExperimentManager._load_pretrained_agent": "self hyperparams env",
    "exp_manager:ExperimentManager.learn": "self model",
    "exp_manager:ExperimentManager.save_trained_model": "self model",
    "exp_manager:ExperimentManager.objective": "self trial",
    "exp_manager:get_latest_run_id": "log_path env_name",
    "exp_manager:ALGOS": None,
    "exp_manager:EvalCallback": None,
    "hyperparams_opt:HYPERPARAMS_SAMPLER": None,
    "hyperparams_opt:HYPERPARAMS_CONVERTER": None,
    "utils:StoreDict.__init__": "self option_strings dest nargs kwargs",
    "utils:StoreDict.__call__": "self parser namespace values option_string",
    "utils:get_model_path": "exp_id folder algo env_name load_best load_checkpoint load_last_checkpoint",
    "utils:create_test_env": "env_id n_envs stats_path seed log_dir should_render hyperparams env_kwargs vec_env_cls "
    "vec_env_kwargs",
}

# Objects created by imports live until exit. Excluding them from garbage collection saves a command about 0.5 s.
_freeze_imported_objects = cache(gc.freeze)
# The scripts call get_model_path and then create_test_env, which receives only the run's config directory.
_selected_models: dict[Path, Path] = {}


def install_patches() -> None:
    """Check every name in `PATCH_TARGETS`, then patch rl_zoo3 and add the algorithms to its registries."""
    algorithms = {algo: getattr(sb3_accelq, class_name) for algo, class_name in ALGORITHM_NAMES.items()}
    _check_targets()
    from rl_zoo3 import exp_manager, hyperparams_opt, utils

    _patch(exp_manager.ExperimentManager, "__init__", _init_manager)
    _patch(utils.StoreDict, "__init__", _init_store_dict)
    _patch(utils.StoreDict, "__call__", _store_key_values)
    _patch(utils, "get_model_path", _get_model_path)
    _patch(utils, "create_test_env", _create_test_env)
    hyperparams_opt.HYPERPARAMS_SAMPLER.update(samplers.SAMPLERS)
    hyperparams_opt.HYPERPARAMS_CONVERTER.update(dict.fromkeys(algorithms, samplers.convert_trial_params))
    utils.ALGOS.update(algorithms)


def _check_targets() -> None:
    problems = []
    for name, expected in PATCH_TARGETS.items():
        try:
            target = pkgutil.resolve_name(f"rl_zoo3.{name}")
        except (ImportError, AttributeError) as error:
            problems.append(f"rl_zoo3.{name} is missing ({error})")
            continue
        if expected and (actual := " ".join(inspect.signature(target).parameters)) != expected:
            problems.append(f"rl_zoo3.{name} has the parameters ({actual}), expected ({expected})")
    if problems:
        raise ImportError(f"The installed rl-zoo3 is not supported, install 2.9.2: {'; '.join(problems)}")


def _patch(owner: object, name: str, replacement: Callable[..., object]) -> None:
    """Forward calls of `owner.name` to `replacement(original, ...)`, also in zoo modules that imported the name."""
    original = getattr(owner, name)
    modules = [module for key, module in list(sys.modules.items()) if key.partition(".")[0] == "rl_zoo3"]
    patched = wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))
    for target in [owner, *modules]:
        if getattr(target, name, None) is original:
            setattr(target, name, patched)


def _init_manager(original: Callable[..., None], manager: "ExperimentManager", *args: Any, **kwargs: Any) -> None:
    """Switch the instance to AccelQExperimentManager, below any subclass of the user's."""
    original(manager, *args, **kwargs)
    if manager.algo in ALGORITHM_NAMES:
        from sb3_accelq.zoo.manager import AccelQExperimentManager as subclass

        if issubclass(subclass, current := type(manager)):
            manager.__class__ = subclass
        elif not issubclass(current, subclass):
            manager.__class__ = type(current.__name__, (current, subclass), {})


def _init_store_dict(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Register the env's family. Every script builds a StoreDict option, and `train` looks up the env after parsing."""
    original(*args, **kwargs)
    is_accelq, has_packages = get_cli_option("--algo") in ALGORITHM_NAMES, get_cli_option("--gym-packages") is not None
    if is_accelq:
        _freeze_imported_objects()
    if is_accelq or not has_packages:
        register_family(get_cli_option("--env") or "", required=is_accelq and not has_packages)


def _store_key_values(
    original: Callable[..., None],
    action: argparse.Action,
    parser: argparse.ArgumentParser,
    namespace: argparse.Namespace,
    values: list[str],
    option_string: str | None = None,
) -> None:
    """Accumulate repeated options, and accept unquoted words such as `lin_1e-3`, which the zoo evaluates as code."""
    if getattr(namespace, "algo", None) not in ALGORITHM_NAMES and get_cli_option("--algo") not in ALGORITHM_NAMES:
        return original(action, parser, namespace, values, option_string)
    stored = dict(getattr(namespace, action.dest) or {})
    for pair in values:
        key, colon, text = pair.partition(":")
        if not (key and colon):
            parser.error(f"{option_string} takes key:value, not {pair!r}")
        try:
            original(action, parser, namespace, [pair], option_string)
            stored |= getattr(namespace, action.dest)
        except Exception as error:
            is_word = action.dest == "hyperparams" and re.fullmatch(r"[A-Za-z_][\w.+-]*", text)
            if not (is_word or text.lower() in LITERALS):
                parser.error(f"{option_string} {pair} is not valid Python ({error}). Quote strings: \"key:'text'\"")
            stored[key] = LITERALS.get(text.lower(), text)
    setattr(namespace, action.dest, stored)


def _get_model_path(original: Callable[..., tuple[str, str, str]], *args: Any, **kwargs: Any) -> tuple[str, str, str]:
    """Skip the directories of studies, and let `--load-last-checkpoint` find CheckpointCallback's file."""
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    algo, env_name = arguments["algo"], arguments["env_name"]
    if algo not in ALGORITHM_NAMES:
        return original(**arguments)
    run_id = arguments["exp_id"] or find_latest_run_id(Path(arguments["folder"], algo), env_name)
    run = RunDirectory(Path(arguments["folder"], algo, f"{env_name}_{run_id}" if run_id > 0 else "", env_name))
    takes_precedence = arguments.get("load_best") or arguments.get("load_checkpoint") is not None
    if arguments.get("load_last_checkpoint") and not takes_precedence and (path := run.find_last_checkpoint()):
        name_prefix = f"checkpoint-{read_model_attributes(path)['num_timesteps']}-{algo}-{env_name}"
        model_path, log_path = str(path), str(run.path)
    else:
        name_prefix, model_path, log_path = original(**arguments | {"exp_id": run_id})
    select_model(RunDirectory(Path(log_path, env_name)), Path(model_path))
    return name_prefix, model_path, log_path


def select_model(run: RunDirectory, model_path: Path) -> None:
    """Make the zoo's next `create_test_env` call for a run build the env of one of its models.

    :param run: the run, whose env is registered if necessary
    :param model_path: the model whose normalization statistics the env gets
    """
    run.register_env()
    _selected_models[run.config_directory] = model_path


def _create_test_env(original: Callable[..., VecEnv], *args: Any, **kwargs: Any) -> VecEnv:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    run = RunDirectory(Path(arguments.get("stats_path") or ""))
    # <algo>/<env>_<id>/<env>, or <algo>/<env> for `--exp-id -1`
    algo_directory = run.path.parent if run.path.name.startswith(f"{run.env_name}_") else run.path
    if run.config_directory not in _selected_models and algo_directory.name not in ALGORITHM_NAMES:
        return original(**arguments)
    model_path = _selected_models.pop(run.config_directory, run.get_model_path())
    return create_playback_env(original, arguments, run, model_path)


@contextmanager
def patch_train_script(
    arguments: list[str], run_id: int, create_callback: CallbackFactory, masked_ppo: bool
) -> Iterator[None]:
    """Temporarily configure the zoo's `train()`, which has no parameters or hooks.

    :param arguments: replaces `sys.argv[1:]`
    :param run_id: the suffix of the run directory; parallel runs would otherwise race for the next one
    :param create_callback: maps the zoo's EvalCallback and the total timesteps to a callback that runs just before it
    :param masked_ppo: whether `--algo ppo` selects MaskablePPO
    :return: a context manager that restores everything on exit
    """
    from rl_zoo3 import exp_manager
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback

    manager_class = exp_manager.ExperimentManager
    original_learn, original_create_envs = manager_class.learn, manager_class.create_envs

    def learn(manager: "ExperimentManager", model: BaseAlgorithm) -> None:
        # The zoo appends its EvalCallback last, after any in the config.
        evaluator = [callback for callback in manager.callbacks if isinstance(callback, EvalCallback)][-1]
        manager.callbacks.insert(manager.callbacks.index(evaluator), create_callback(evaluator, manager.n_timesteps))
        original_learn(manager, model)

    def create_envs(manager: "ExperimentManager", n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        needs_limit = eval_env and manager.algo not in ALGORITHM_NAMES
        return original_create_envs(copy_with_step_limit(manager) if needs_limit else manager, n_envs, eval_env, no_log)

    replacements: list[tuple[object, str, object]] = [
        (sys, "argv", ["train", *arguments]),
        (exp_manager, "get_latest_run_id", lambda *_: run_id - 1),
        (manager_class, "learn", learn),
        (manager_class, "create_envs", create_envs),
    ]
    if masked_ppo:
        replacements.append((exp_manager, "ALGOS", exp_manager.ALGOS | {"ppo": MaskablePPO}))
        replacements.append((exp_manager, "EvalCallback", MaskableEvalCallback))
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
