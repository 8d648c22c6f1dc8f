"""The model's methods for saving, loading and pickling, and the state that they transfer."""

import inspect
import io
import os
import pickle
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Container, Iterable
from dataclasses import fields
from functools import cached_property
from typing import IO, Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, get_device, get_system_info
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_accelq.datasets.schema import Schema, encode_table, is_named_table
from sb3_accelq.dqn import buffers
from sb3_accelq.dqn.config import Config, DQNConfig, get_options, validate_names
from sb3_accelq.dqn.learners.change_detection import describe_structure
from sb3_accelq.dqn.learners.selection import BUILD_LOCK
from sb3_accelq.dqn.networks.history import HistoryEncoder
from sb3_accelq.dqn.policies import unwrap_compiled
from sb3_accelq.dqn.run_state import RunState
from sb3_accelq.dqn.serialization import archive, files, migrations, pickling, preflight
from sb3_accelq.dqn.serialization.attributes import decode_attributes, get_dqn_substitutes
from sb3_accelq.dqn.serialization.inputs import Inputs, describe_inputs, find_env_schema, is_normalized
from sb3_accelq.dqn.sync.rule import Rule
from sb3_accelq.dqn.trainer import Trainer
from sb3_accelq.files import require_writable
from sb3_accelq.replay import create_replay_adapter

_UNSAVED_ATTRIBUTES = (
    *("_config", "_run_state", "_trainer", "_is_built", "_initial_structure", "_counts_env_steps", "_selects_device"),
    *("_learner", "_replay_adapter", "_session", "_reset_detector", "_schema", "_find_invalid_row"),
)
_BUFFER_OPTIONS = ("buffer_size", "replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage")


class PersistentDQN(DQN, ABC):
    """The base class of `FastDQN`, which transfers its config, run state and trainer to and from the model format."""

    config_class: ClassVar[type[Config]]
    _trainer: Trainer
    _initial_structure: tuple[Any, ...] | None = None
    _is_built = False
    _schema: Schema | None = None

    @cached_property
    def _config(self) -> Config:
        return self.config_class()

    @cached_property
    def _run_state(self) -> RunState:
        return RunState()

    @property
    def dataset_schema(self) -> Schema | None:
        """The names and categories of the columns that the model reads and sets, or None if it has seen no table."""
        return self._schema or find_env_schema(self.env)

    @dataset_schema.setter
    def dataset_schema(self, schema: Schema | None) -> None:
        self._schema = schema

    @property
    def _history_encoder(self) -> HistoryEncoder | None:
        return vars(unwrap_compiled(self.policy)).get("history_encoder")

    @property
    def _buffer_spaces(self) -> buffers.Spaces:
        encoder = self._history_encoder
        return encoder.input_space if encoder else self.observation_space, self.action_space

    def _get_last_inputs(self) -> Any:
        """Return the network's inputs for `_last_obs`, or None if there is no observation."""
        observation: Any = self._last_obs
        if observation is None or (encoder := self._history_encoder) is None:
            return observation
        state = self._run_state.history_state
        return None if state is None else encoder.observe(observation, state)[0]

    def _convert_named_columns(self, observation: Any) -> Any:
        """Convert a DataFrame, a Series or a dict of raw columns to an observation. Return other input unchanged."""
        if type(observation) is np.ndarray or (schema := self.dataset_schema) is None:
            return observation
        if not is_named_table(observation, self.observation_space):
            return observation
        observation = encode_table(schema.observations, observation, self.observation_space)
        if self._vec_normalize_env is not None:
            return self._vec_normalize_env.normalize_obs(observation)
        if (inputs := self._run_state.loaded_inputs) and is_normalized(inputs):
            raise ValueError("The model was trained under VecNormalize: load it with that env to pass named columns")
        return observation

    def _describe_inputs(self) -> Inputs:
        inputs = describe_inputs(self.env, self.observation_space, self._run_state.loaded_inputs)
        schema = self.dataset_schema
        return inputs | {"columns": schema and schema.describe(self.observation_space)}

    @abstractmethod
    def sync_rule(self) -> Rule:
        """Create the target update from the current options.

        :return: the rule
        """

    @abstractmethod
    def _detect_weight_changes(self) -> None:
        """Respond to changed weights now, because a copy of the model could not detect them."""

    def save(
        self, path: files.File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model without its replay buffer. A previous file is replaced atomically.

        :param path: a path or a binary stream
        :param exclude: further attributes to omit
        :param include: attributes to save that are omitted by default
        """
        with files.open_for_writing(path, "zip") as file:
            self._write_archive(file, {}, exclude, include)

    def save_checkpoint(self, path: files.File) -> None:
        """Save the model, its replay buffer and VecNormalize's statistics as one file, for `load(path, env)`.

        :param path: a path or a binary stream
        """
        with files.open_for_writing(path, "zip") as file:
            self._write_archive(file, self._get_checkpoint_members())

    def validate_checkpoint_path(self, path: os.PathLike[str]) -> None:
        """Raise the error that `save_checkpoint` would, and write nothing.

        :param path: the checkpoint's path
        """
        members = {"replay buffer": self._get_checkpoint_members(), "weights": self.get_parameters()}
        with pickling.use_current_model(self):
            size = preflight.measure_pickled_size(self._get_saved_attributes())
            require_writable(path, size + preflight.measure_pickled_size(members, pickle))

    @classmethod
    def load(
        cls,
        path: files.File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a file of any of these algorithms or of stock DQN. The global random generators are not reseeded.

        :param path: a path or a binary stream
        :param env: the env to train on. With one, a checkpoint also restores its buffer and VecNormalize's statistics.
        :param device: the torch device
        :param custom_objects: values to use in place of saved attributes, which are then not unpickled
        :param print_system_info: whether to print the versions of this system and of the saving one
        :param force_reset: whether the next `learn` resets the env
        :param kwargs: options to change
        :return: the model
        """
        names = *inspect.signature(cls).parameters, "exploration_rate", "lr_schedule", "n_envs"  # a subclass has more
        validate_names(cls.__name__, kwargs, [*get_options(cls.config_class), *names])
        options, model = get_options(cls.config_class), cls.__new__(cls)
        kwargs = {
            name: options[name].parse(name, value) if name in options else value for name, value in kwargs.items()
        }
        with files.open_for_reading(path, "zip", "a model") as file, pickling.use_current_model(model):
            members = [archive.STATE, *([archive.REPLAY, archive.NORMALIZATION] if env else [])]
            contents = archive.read_contents(file, members, get_device(device))
            if print_system_info:
                print(f"== CURRENT SYSTEM INFO ==\n{get_system_info(False)[1]}")
                print(f"== SAVED MODEL SYSTEM INFO ==\n{contents.system_info}")
            model._restore(cls, contents, env, device, custom_objects or {}, kwargs, force_reset)
            if model.seed is not None:
                model.action_space.seed(model.seed)
                if model.env is not None:
                    model.env.seed(model.seed + model.num_timesteps)
        return model

    def save_replay_buffer(self, path: files.File) -> None:
        """Save the replay buffer. A previous file is replaced atomically.

        :param path: a path or a binary stream
        """
        with files.open_for_writing(path, "pkl") as file:
            pickle.dump(self.replay_buffer, file, protocol=5)

    def load_replay_buffer(self, path: files.File, truncate_last_traj: bool = True) -> None:
        """Load a replay buffer. One of SB3's own is converted, unless `replay_buffer_class` is set.

        :param path: a path or a binary stream
        :param truncate_last_traj: whether HER is to treat the last episode as finished
        """
        with files.open_for_reading(path, "pkl", "a replay buffer") as file:
            self._set_replay_buffer(pickle.load(file), truncate_last_traj)

    def get_parameters(self) -> dict[str, dict]:
        """Get the state dicts, whose keys don't depend on `torch.compile`.

        :return: those of "policy" and "policy.optimizer"
        """
        parameters = super().get_parameters()
        for key in list(weights := parameters["policy"]):
            weights[key.replace("_orig_mod.", "")] = weights.pop(key)
        return parameters

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load state dicts, and discard the momentum of the previous weights.

        :param load_path_or_dict: the result of `get_parameters`, or a model's file
        :param exact_match: whether every module and parameter must be present
        :param device: the device to load a file onto
        """
        policy = self.policy
        self.policy = unwrap_compiled(policy)
        try:
            super().set_parameters(load_path_or_dict, exact_match, device)
        finally:
            self.policy = policy
        self._trainer.reset_history(self.sync_rule())
        vars(self).pop("_learner", None)  # it is bound to the previous optimizer state

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy through the model format, with the env and the buffer."""
        if pickling.get_current_model() is self:
            return pickling.get_current_model, ()
        self._write_archive(file := io.BytesIO(), {})
        with pickling.use_current_model(self):
            env = pickling.serialize_env(self.env)
        # The format rebuilds the policy from its arguments, which would lose a user's edit to its structure.
        policy = None if describe_structure(self.policy) == self._initial_structure else self.policy
        unsaved = set(self._excluded_save_params()) - set(PersistentDQN._excluded_save_params(self))  # a subclass's
        extras = {name: vars(self)[name] for name in unsaved & vars(self).keys()}
        arguments = type(self), file.getvalue(), env, self.replay_buffer, str(self.device), policy, extras
        return pickling.unpickle_model, arguments

    @classmethod
    def _unpickle(
        cls,
        data: bytes,
        env: bytes,
        buffer: ReplayBuffer,
        device: str,
        policy: DQNPolicy | None,
        extras: dict[str, Any],
    ) -> Self:
        with pickling.use_current_model(model := cls.__new__(cls)):
            contents = archive.read_contents(io.BytesIO(data), [archive.STATE], get_device(device))
            contents.members.update({} if buffer is None else {archive.REPLAY: buffer})
            vars(model).update(extras)
            # As in any unpickling, a subclass's constructor does not run.
            base_class = next(base for base in cls.__mro__ if base.__module__.startswith("sb3_accelq."))
            attributes = model._restore(base_class, contents, pickle.loads(env), device, {}, {}, False, policy)
        vars(model).update({name: attributes[name] for name in ("lr_schedule", "exploration_schedule")})
        model._run_state.loaded_global_rngs = None  # a copy must not rewind the process's generators
        return model

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Only a pickle of version 0.5.0 has a state."""
        state, trainer = migrations.migrate_pickle(attributes)
        self._set_attributes(attributes)
        self._run_state.rng = np.random.default_rng()
        self._run_state.load_state_dict(state, restores_rngs=True)
        self._trainer, self._is_built = Trainer(self._config, rule := self.sync_rule()), True
        self._trainer.load_state_dict(rule, migrations.migrate_pickled_trainer(trainer, rule))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_UNSAVED_ATTRIBUTES]

    def _get_saved_attributes(self) -> dict[str, Any]:
        excluded = set(self._excluded_save_params())
        return {name: value for name, value in (vars(self._config) | vars(self)).items() if name not in excluded}

    def _get_checkpoint_members(self) -> dict[str, Any]:
        return {archive.REPLAY: self.replay_buffer} | archive.get_statistics(self._vec_normalize_env)

    def _write_archive(self, file: IO[bytes], members: dict[str, Any], *selection: Iterable[str] | None) -> None:
        self._detect_weight_changes()
        substitutes = get_dqn_substitutes(self._config, self.observation_space)
        state = self._run_state.state_dict() | {
            "seed": self.seed,
            "trainer": self._trainer.state_dict(self.sync_rule()),
            "settings": {name: getattr(self, name) for name in substitutes},
            "inputs": self._describe_inputs(),
        }
        # SB3 saves an instance's `__dict__`, so the options go into that of a shallow copy.
        as_dqn = object.__new__(type(self))
        vars(as_dqn).update(vars(self) | vars(self._config) | substitutes, _stats_window_size=self._stats_window_size)
        with pickling.use_current_model(self):
            DQN.save(as_dqn, file, *selection)  # type: ignore[arg-type]
            archive.append_members(file, {archive.STATE: state, **members})

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        options = get_options(self.config_class)
        vars(self).update({name: value for name, value in attributes.items() if name not in options})
        vars(self).pop("_stats_window_size", None)  # the copy for stock DQN
        for name in options.keys() & attributes.keys():
            setattr(self, name, attributes[name])

    def _restore(
        self,
        algorithm: Any,
        contents: archive.Contents,
        env: GymEnv | None,
        device: th.device | str,
        custom_objects: dict[str, Any],
        overrides: dict[str, Any],
        force_reset: bool,
        policy: DQNPolicy | None = None,
    ) -> dict[str, Any]:
        """Initialize a new instance from a file with the constructor of `algorithm`, and return its attributes."""
        attributes = decode_attributes(contents, custom_objects, overrides)
        state = migrations.migrate_file(contents.version, attributes, contents.members.get(archive.STATE))
        # An option that is newer than the file was disabled.
        defaults = {field.name: field.default for field in fields(self.config_class)[len(fields(DQNConfig)) :]}
        attributes = defaults | attributes | state["settings"]
        attributes |= {name: value for name, value in custom_objects.items() if name in attributes}
        stored_kwargs = attributes.get("policy_kwargs", {})  # which also hold the defaults
        if keys := [
            key for key, value in overrides.pop("policy_kwargs", {}).items() if stored_kwargs.get(key) != value
        ]:
            raise ValueError(f"the specified policy kwargs do not equal the stored ones in {keys}")
        if env is not None:
            env = self._wrap_env(env, attributes["verbose"])
            check_for_correct_spaces(env, attributes["observation_space"], attributes["action_space"])
            attributes |= {"n_envs": env.num_envs} | ({"_last_obs": None} if force_reset else {})
        env = attributes.get("env") if env is None else env
        algorithm.__init__(self, policy=attributes["policy_class"], env=env, device=device, _init_setup_model=False)
        self._set_attributes(attributes | overrides)
        seed, self.seed, self._run_state.rng = self.seed, None, np.random.default_rng(self.seed)
        with BUILD_LOCK, th.random.fork_rng(devices=[]):  # without a seed, the global generators are not reset
            self._setup_model()
        self._config.seed = seed
        if policy is None:
            migrations.migrate_optimizer_state(contents.state_dicts.get("policy.optimizer"), self.policy)
            variables = contents.state_dicts.pop(archive.VARIABLES, None) or {}
            self.set_parameters(contents.state_dicts, True, device)
            for name in (name for name, variable in variables.items() if variable is not None):
                recursive_setattr(self, f"{name}.data", variables[name].data)
        else:
            self.policy = policy
        changed = {name for name in _BUFFER_OPTIONS if getattr(self, name) != attributes.get(name)}
        self._restore_run(contents.members, state, force_reset, changed | custom_objects.keys())
        return attributes

    def _restore_run(
        self, members: dict[str, Any], state: dict[str, Any], force_reset: bool, overrides: set[str]
    ) -> None:
        self._run_state.load_state_dict(state, self.seed == state["seed"])  # another seed asks for other numbers
        if columns := (state["inputs"] or {}).get("columns"):
            self._schema = Schema.from_description(columns)
        if state["trainer"]:
            self._trainer.load_state_dict(self.sync_rule(), state["trainer"])
        for name in ("ep_info_buffer", "ep_success_buffer"):
            if (episodes := getattr(self, name)) is not None:
                setattr(self, name, deque(episodes, self._stats_window_size))
        if archive.REPLAY in members:
            self._set_replay_buffer(members[archive.REPLAY], force_reset, overrides)
        if archive.NORMALIZATION in members:
            if self._vec_normalize_env is None:
                raise ValueError("the run used VecNormalize, so the env must be wrapped in one")
            vars(self._vec_normalize_env).update(members[archive.NORMALIZATION])

    def _set_replay_buffer(
        self, buffer: ReplayBuffer, truncate_last_traj: bool, overrides: Container[str] = ()
    ) -> None:
        buffers.validate_buffer(buffer, self._buffer_spaces, self.n_envs)
        buffer = buffers.adapt_buffer(buffer, self._config, self.env, truncate_last_traj)
        # This may raise, so the previous buffer is kept until then.
        create_replay_adapter(buffer, self._run_state.rng, None).configure(self._config)
        buffers.apply_overrides(buffer, self._config, overrides)
        self.replay_buffer = buffer
