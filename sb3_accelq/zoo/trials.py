"""Optuna trials: their setup under `-optimize`, and their hyperparameters under `--trial-id`."""

from pathlib import Path

import optuna
import yaml
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

import sb3_accelq
from sb3_accelq.zoo import samplers
from sb3_accelq.zoo.config_parsing import ClassEntry, Hyperparams, as_dict, as_list, parse_class_entry
from sb3_accelq.zoo.evaluation import AttachMasksCallback
from sb3_accelq.zoo.normalization import SaveStatisticsCallback
from sb3_accelq.zoo.runs import STATISTICS_NAME

_BASE_ATTRIBUTE = "started_from"  # a user attribute of each trial: YAML with the keys "env" and "settings"


def attach_search_context(trial: optuna.Trial, base: Hyperparams, overrides: Hyperparams, n_timesteps: int) -> None:
    """Attach a `SearchContext` to a trial, since the zoo's sampler signature has no parameter for it.

    :param trial: the trial about to be sampled
    :param base: the model's arguments that sampled values override
    :param overrides: `-params`, which are excluded from the search
    :param n_timesteps: the length of the trial
    """
    nested = (name for key in samplers.NESTED_KEYS for name in as_dict(key, overrides.get(key)))
    setattr(trial, samplers.CONTEXT_ATTRIBUTE, samplers.SearchContext(base, {*overrides, *nested}, n_timesteps))


def record_base_hyperparams(trial: optuna.Trial, env_id: str, hyperparams: Hyperparams) -> None:
    """Store the hyperparameters that a trial's sampled values override, for `StoredTrial`.

    :param trial: the running trial
    :param env_id: the study's env
    :param hyperparams: the resolved config, with the trial's `n_timesteps`
    """
    record = {"env": env_id, "settings": hyperparams}
    trial.set_user_attr(_BASE_ATTRIBUTE, yaml.dump(record, default_flow_style=True, width=2**30).strip())


def get_trial_callbacks(entries: ClassEntry | list[ClassEntry], use_model_gamma: bool) -> list[ClassEntry]:
    """Return a trial's callbacks. CheckpointCallback is dropped, because trials are not resumed.

    :param entries: the config's `callback` value
    :param use_model_gamma: whether VecNormalize uses the sampled gamma
    :return: entries for the zoo's `get_callback_list`
    """
    kept = [entry for entry in as_list(entries) if not _is_checkpoint_callback(entry)]
    return [*kept, _TrialNormalizationCallback(use_model_gamma), AttachMasksCallback()]


def _is_checkpoint_callback(entry: ClassEntry) -> bool:
    target = parse_class_entry(entry)[1]
    return issubclass(target if isinstance(target, type) else type(target), sb3_accelq.CheckpointCallback)


class _TrialNormalizationCallback(BaseCallback):
    """Normalize as in a run. The zoo gives a trial the config's gamma, and saves its best model without statistics."""

    def __init__(self, use_model_gamma: bool) -> None:
        super().__init__()
        self._use_model_gamma = use_model_gamma

    def _on_training_start(self) -> None:
        if (normalizer := self.model.get_vec_normalize_env()) is None:
            return
        if self._use_model_gamma:
            normalizer.gamma = self.model.gamma  # type: ignore[attr-defined]
        evaluator: EvalCallback = self.locals["callback"].callbacks[-1]
        if directory := evaluator.best_model_save_path:
            evaluator.callback_on_new_best = SaveStatisticsCallback(lambda _: Path(directory, STATISTICS_NAME))
            evaluator.callback_on_new_best.init_callback(self.model)

    def _on_step(self) -> bool:
        return True


class StoredTrial:
    """The trial that `--trial-id` selects.

    :param storage: `--storage`, a database URL or a journal file that ends in `.log`
    :param study_name: `--study-name`
    :param trial_id: the trial's number in the study
    """

    def __init__(self, storage: str | None, study_name: str | None, trial_id: int) -> None:
        if not (storage and study_name):
            raise ValueError("--trial-id requires --storage and --study-name")
        source: str | BaseStorage = storage
        if storage.endswith(".log"):
            if not Path(storage).is_file():
                raise ValueError(f"--storage {storage} does not exist")
            source = JournalStorage(JournalFileBackend(storage))
        if study_name not in (names := optuna.get_all_study_names(source)):
            raise ValueError(f"--storage has no study {study_name!r}, expected one of {names}")
        trials = optuna.load_study(study_name=study_name, storage=source).trials
        if not 0 <= trial_id < len(trials) or not trials[trial_id].params:
            raise ValueError(
                f"Study {study_name!r} has no parameters for trial {trial_id}: it has {len(trials)} trials"
            )
        self._trial = trials[trial_id]

    def get_base_hyperparams(self, env_id: str) -> Hyperparams | None:
        """Return the study's config, with its `-params` and `n_timesteps`.

        :param env_id: the env to train on
        :return: None if the study used another env or did not record its config
        """
        record = yaml.unsafe_load(self._trial.user_attrs.get(_BASE_ATTRIBUTE, "{}"))  # it may name classes
        return record["settings"] if record.get("env") == env_id else None

    def apply_sampled_params(self, base: Hyperparams, algo: str, overrides: Hyperparams) -> Hyperparams:
        """Merge the trial's sampled values into a config.

        :param base: the config
        :param algo: the `--algo` name
        :param overrides: `-params`, which take precedence over the sampled values
        :return: the merged hyperparameters
        """
        from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER

        sampled = HYPERPARAMS_CONVERTER[algo](self._trial.params)
        nested = {
            key: as_dict(key, base.get(key)) | sampled[key] | as_dict(key, overrides.get(key))
            for key in samplers.NESTED_KEYS
            if key in sampled
        }
        return base | sampled | overrides | nested
