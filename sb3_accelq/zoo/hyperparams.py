"""Resolution of a run's hyperparameters from all their sources."""

from pathlib import Path

from rl_zoo3.exp_manager import ExperimentManager

from sb3_accelq import checks
from sb3_accelq.zoo.config_parsing import ZOO_KEYS, Hyperparams, parse_env_kwargs, parse_hyperparams
from sb3_accelq.zoo.configs import DEFAULT_CONFIG, load_config_entry
from sb3_accelq.zoo.frame_skip import resolve_frame_skip
from sb3_accelq.zoo.native_atari import resolve_native_atari
from sb3_accelq.zoo.registry import get_upstream_config_path
from sb3_accelq.zoo.resume import PretrainedRun
from sb3_accelq.zoo.trials import StoredTrial

_CLI_ONLY = {"seed": "--seed", "device": "--device", "verbose": "--verbose", "tensorboard_log": "-tb", "env": "--env"}


def resolve_hyperparams(
    manager: ExperimentManager, overrides: Hyperparams, pretrained: PretrainedRun | None
) -> Hyperparams:
    """Merge the config or the resumed run, the `--trial-id` trial and the command line, in increasing precedence.

    :param manager: holds the command-line arguments
    :param overrides: `-params`, parsed
    :param pretrained: the run that `-i` resumes
    :return: the hyperparameters, as they are saved in config.yml
    """
    algo, env_id, config_path = manager.algo, manager.env_name.gym_id, Path(manager.config)
    trial = None if manager.trial_id is None else StoredTrial(manager.storage, manager.study_name, manager.trial_id)
    # Without `-conf`, the zoo sets a path in its package or, in a checkout, beside the package.
    upstream = get_upstream_config_path(algo)
    has_config = config_path not in (upstream, upstream.parents[2] / "hyperparams" / upstream.name)

    def load_config() -> Hyperparams:
        source = manager.config if has_config or config_path.exists() else DEFAULT_CONFIG
        print(f"Loading hyperparameters from: {source}")
        return parse_hyperparams(load_config_entry(source, algo, env_id), env_id)

    if pretrained:
        base = pretrained.get_hyperparams(load_config() if has_config else None)
    else:
        base = (trial and not has_config and trial.get_base_hyperparams(env_id)) or load_config()
    hyperparams = trial.apply_sampled_params(base | overrides, algo, overrides) if trial else base | overrides
    env_kwargs = overrides.get("env_kwargs", {})  # None discards the config's
    env_kwargs = {} if env_kwargs is None else (base.get("env_kwargs") or {}) | env_kwargs
    hyperparams["env_kwargs"] = env_kwargs | parse_env_kwargs(manager.env_kwargs, env_id) or None
    if pretrained:
        hyperparams = pretrained.restore_fixed_hyperparams(hyperparams, overrides)
    if not (pretrained and pretrained.skips_frames_twice()):
        hyperparams = resolve_frame_skip(hyperparams, env_id)
    hyperparams = resolve_native_atari(hyperparams, env_id, manager._eval_env_kwargs_args)
    # The zoo's scripts accept these keys being absent, but not None.
    optional = (*ZOO_KEYS, "policy", "policy_kwargs", "replay_buffer_kwargs")
    hyperparams = {key: value for key, value in hyperparams.items() if value is not None or key not in optional}
    if manager.n_timesteps > 0:
        hyperparams.setdefault("n_timesteps", manager.n_timesteps)
    _check_keys(hyperparams, ("n_timesteps",) if pretrained else ("n_timesteps", "policy"))
    return hyperparams


def _check_keys(hyperparams: Hyperparams, required: tuple[str, ...]) -> None:
    for key in required:
        if key not in hyperparams:
            candidates = (str(other) for other in hyperparams if other != "policy_kwargs")
            hint = checks.get_spelling_hint(key, candidates).replace("Did you mean", "Is it misspelled as")
            raise ValueError(f"The config lacks the required key {key!r}.{hint}")
    for key in hyperparams.keys() & _CLI_ONLY.keys():
        raise ValueError(f"{key!r} is not a config key: pass it as the option {_CLI_ONLY[key]}")
