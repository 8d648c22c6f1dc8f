"""FastDQN: SB3's lifecycle, with the work delegated to the engine's parts."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import isfunction
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_accelq.checks import parse_bool, parse_int
from sb3_accelq.dqn import augmentation, buffers, policies
from sb3_accelq.dqn.arguments import POSITIONAL_NAMES, bind_config, name_arguments
from sb3_accelq.dqn.collection.action_selection import sample_actions, select_actions
from sb3_accelq.dqn.collection.collector import PENDING_ACTIONS, TransitionCollector
from sb3_accelq.dqn.collection.env_hooks import ResetDetector, validate_env_api
from sb3_accelq.dqn.collection.history_tracker import HistoryTracker
from sb3_accelq.dqn.collection.masks import find_mask_key, read_observation_masks
from sb3_accelq.dqn.collection.vector_env import adapt_env
from sb3_accelq.dqn.config import Config
from sb3_accelq.dqn.defaults import select_network_defaults
from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.dqn.learners.change_detection import describe_structure
from sb3_accelq.dqn.learners.eager import TorchLearner
from sb3_accelq.dqn.learners.selection import BUILD_LOCK, create_learner
from sb3_accelq.dqn.losses.td import restore_action_gaps
from sb3_accelq.dqn.offline.model import OfflineDQN
from sb3_accelq.dqn.serialization import files, pickling, preflight
from sb3_accelq.dqn.serialization.attributes import UnloadableSchedule
from sb3_accelq.dqn.session import Session, is_known_callback
from sb3_accelq.dqn.summary import summarize_run
from sb3_accelq.dqn.sync.polyak import PolyakUpdate
from sb3_accelq.dqn.sync.rule import Rule
from sb3_accelq.dqn.trainer import Trainer, TrainingRequest
from sb3_accelq.replay import ReplayAdapter, create_replay_adapter
from sb3_accelq.spaces.tree import Observation, is_dict
from sb3_accelq.spaces.validation import add_batch_axis, create_batch_validator, reshape_to_batch

_EXPLORATION_OPTIONS = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")


def _has_overridden_methods(model: object) -> bool:
    is_subclass = not type(model).__module__.startswith("sb3_accelq.")
    return is_subclass or any(isfunction(getattr(type(model), name, None)) for name in vars(model))


def _forward_to_policy(name: str) -> Any:
    """SB3's aliases are copies, which go stale when the user replaces the policy or one of its networks."""
    return property(lambda model: getattr(model.policy, name), lambda model, new: setattr(model.policy, name, new))


@bind_config(Config)
class FastDQN(OfflineDQN):
    """SB3's DQN, several times faster, with the same arguments and a few more.

    "AutoPolicy" selects the network from the observation space. For images, "CenteredCnnPolicy" is "CnnPolicy" with
    better initial weights, and "SmallCnnPolicy" is smaller. "RecurrentPolicy" also reads the episode's history.
    """

    policy_aliases: ClassVar = DQN.policy_aliases | policies.ALIASES
    q_net, q_net_target = _forward_to_policy("q_net"), _forward_to_policy("q_net_target")

    _learner: Learner | None = None
    _replay_adapter: ReplayAdapter | None = None
    _session: Session | None = None
    _find_invalid_row: Any = None
    _selects_device = False  # whether `device` was "auto"
    _counts_env_steps = False  # whether `_on_step` schedules the target updates

    def __init__(self, policy: str | policies.PolicyClass, env: GymEnv | str, *args: Any, **kwargs: Any) -> None:
        arguments, defaults, vec_env = name_arguments(type(self), args, kwargs), {}, None
        if env is not None:
            vec_env = self._wrap_env(maybe_make_env(env, arguments.get("verbose", 0)), arguments.get("verbose", 0))
            if policy in ("MlpPolicy", "CnnPolicy") and is_dict(vec_env.observation_space):
                raise ValueError(
                    f"You must use `MultiInputPolicy` or `AutoPolicy` with Dict observations, not {policy}"
                )
            policy_class: Any = self._get_policy_from_name(policy) if isinstance(policy, str) else policy
            env_properties = vec_env.observation_space, vec_env.action_space, vec_env.num_envs
            defaults = self.get_default_settings(arguments, policy_class, *env_properties)
        settings = defaults | arguments
        settings["policy_kwargs"] = defaults.get("policy_kwargs", {}) | (arguments.get("policy_kwargs") or {})
        for name in settings.keys() - set(POSITIONAL_NAMES):
            setattr(self, name, settings.pop(name))
        self._logger = Logger(None, [])
        # DQN would reject an action space that is not Discrete, so it gets the env afterwards.
        super().__init__(policy, None, **settings | {"_init_setup_model": False})  # type: ignore[arg-type]
        self._selects_device = arguments.get("device", "auto") == "auto"
        self._run_state.default_n_steps = None if "n_steps" in arguments else self.n_steps
        if vec_env is not None:
            self.observation_space, self.action_space, self.n_envs = env_properties
            self.set_env(vec_env)
        if settings.get("_init_setup_model", True):
            if vec_env is None:
                raise ValueError(
                    "A model needs an env for its spaces, got env=None. For a log, pass dataset.make_env()."
                )
            self._setup_model()

    @staticmethod
    def get_default_settings(
        arguments: Mapping[str, Any],
        policy_class: policies.PolicyClass,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        n_envs: int,
    ) -> dict[str, Any]:
        """Select this algorithm's defaults for a model.

        :param arguments: the arguments that the user passed
        :param policy_class: the policy's class
        :param observation_space: the observation space
        :param action_space: the action space
        :param n_envs: number of envs
        :return: the options whose defaults differ from the config's
        """
        return select_network_defaults(arguments)

    def sync_rule(self) -> Rule:
        """Create the target update from the current options. A subclass overrides this to change the update.

        :return: the rule
        """
        return PolyakUpdate(self.tau)

    @property
    def learner(self) -> Learner:
        """The fastest learner that can run the policy as it is now. Its `repr` says why no faster one can."""
        return self._get_learner(for_training=True)

    # Construction, and the user's changes

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return DQN._wrap_env(adapt_env(env), verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        self._is_built, config, model_spaces = False, self._config, (self.observation_space, self.action_space)
        bins = {"action_bins": config.action_bins} if isinstance(self.action_space, spaces.Box) else {}
        self.policy_kwargs = self.policy_kwargs | {"auto_scale": config.auto_scale} | bins  # the network's options
        augmentation.validate_random_shift(self.observation_space, config.random_shift)
        self.policy_class = policies.select_policy_class(self.policy_class, self.policy_kwargs, *model_spaces)  # type: ignore[arg-type]
        is_extended = issubclass(self.policy_class, policies.MlpPolicy)
        if is_extended and policies.supports_network_options(self.policy_class) and config.network_version > 1:
            self.policy_kwargs |= {"network_version": config.network_version}
        network = self.policy_class, self.policy_kwargs, self.observation_space
        if self._selects_device and self.device.type != "cpu" and policies.is_small_mlp(*network, config.batch_size):  # type: ignore[arg-type]
            self.device = th.device("cpu")
        if self.replay_buffer is None:
            input_space = policies.get_input_space(self.policy_class, self.policy_kwargs, *model_spaces)  # type: ignore[arg-type]
            self.replay_buffer = buffers.create_buffer(config, (input_space, self.action_space), self.n_envs, self.env)
        # SB3 would otherwise select a buffer class of its own, and warn about n_steps.
        requested = config.replay_buffer_class, config.n_steps, config.target_update_interval
        config.replay_buffer_class, config.n_steps = type(self.replay_buffer), 1
        config.target_update_interval += self.n_envs * self.sync_rule().needs_training  # see `_on_step`
        with BUILD_LOCK:
            super()._setup_model()
        config.replay_buffer_class, config.n_steps, config.target_update_interval = requested
        self.sync_rule().validate_policy(self.policy)
        self._trainer, self._initial_structure = Trainer(config, self.sync_rule()), describe_structure(self.policy)
        self._get_replay_adapter()
        # The learner is created now, before the user can hold a view of the weights that it moves.
        if find_mask_key(self.observation_space, self.learner.action_encoder.mask_width) and not self._n_calls:
            self._run_state.trained_with_masks = True
        if self.verbose and isinstance(self.policy, policies.AutoPolicy):
            print(self.policy.describe_network())
        self._is_built = True

    def _create_aliases(self) -> None:
        pass

    def _apply_option(self, name: str) -> None:
        """Renew what SB3 derives from an option. The engine's own parts read the config at each use."""
        self._finish_steps()
        if name == "learning_rate":
            self._setup_lr_schedule()
        elif name in _EXPLORATION_OPTIONS:
            self.exploration_schedule = LinearSchedule(*(getattr(self, option) for option in _EXPLORATION_OPTIONS))
            self._run_state.plan_exploration(self.exploration_fraction, self.num_timesteps, self._total_timesteps)
        elif name == "device":
            optimizer = self.policy.to(self.device).optimizer
            optimizer.load_state_dict(optimizer.state_dict())  # which moves its state too
        elif name == "seed":
            self.set_random_seed(self.seed)
        elif name == "random_shift":
            augmentation.validate_random_shift(self.observation_space, self.random_shift)
        elif self.replay_buffer is not None:
            self._get_replay_adapter()

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the global generators, the env and the model's own generator.

        :param seed: the seed, or None to change nothing
        """
        super().set_random_seed(seed)
        if seed is not None:
            self._run_state.rng = np.random.default_rng(seed)

    def _get_learner(self, for_training: bool = False, checks_changes: bool = True) -> Learner:
        if (learner := self._learner) is not None and not checks_changes:
            return learner
        self._finish_steps()
        policy = policies.unwrap_compiled(self.policy)
        if learner is None or not learner.is_current(policy, for_training):
            with BUILD_LOCK:
                if (learner := self._learner) is None or not learner.is_current(policy, for_training):
                    learner = self._learner = create_learner(policy, self.batch_size)
        return learner

    def _get_replay_adapter(self) -> ReplayAdapter:
        adapter, rng, normalizer = self._replay_adapter, self._run_state.rng, self._vec_normalize_env
        buffer: Any = self.replay_buffer
        if not (adapter and adapter.buffer is buffer and adapter.rng is rng and adapter.normalizer is normalizer):
            buffers.validate_buffer(buffer, self._buffer_spaces, self.n_envs)
            adapter = self._replay_adapter = create_replay_adapter(buffer, rng, normalizer)
        adapter.configure(self._config)
        return adapter

    def _finish_steps(self) -> None:
        if (session := self._session) is not None:  # only within one can a worker thread be training
            session.guard.call_deferred(self._trainer.finish_steps)

    def get_parameters(self) -> dict[str, dict]:
        """See `PersistentDQN.get_parameters`."""
        self._finish_steps()
        return super().get_parameters()

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """See `PersistentDQN.set_parameters`."""
        self._finish_steps()
        super().set_parameters(*args, **kwargs)

    def _detect_weight_changes(self) -> None:
        self._trainer.detect_weight_changes(self._get_learner(), self.sync_rule())

    # Inference

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Select an epsilon-greedy legal action, independently for each observation.

        :param observation: one observation or a batch
        :param state: for "RecurrentPolicy", what the previous call returned, or None at the start
        :param episode_start: for "RecurrentPolicy", (batch_size,) True for each observation that starts an episode
        :param deterministic: whether epsilon is 0
        :param action_masks: (mask_width,) or (batch_size, mask_width), True for each legal action
        :return: the action, of shape `action_space.shape` or with a batch axis, and the next state
        """
        learner, batch, batch_size, masks = self._prepare_inference(observation, action_masks)
        if masks is None and self._run_state.trained_with_masks:
            warnings.warn(
                "This model was trained with action masks: pass action_masks= to predict(), or use attach_masks(env)",
                stacklevel=2,
            )
        epsilon, count = 0.0 if deterministic else self.exploration_rate, 1 if batch_size is None else batch_size
        if encoder := self._history_encoder:
            batch, stack = encoder.observe(batch, encoder.read_state(state, episode_start, count))
        actions = select_actions(learner, self._run_state.rng, batch, count, epsilon, masks)
        state = (encoder.advance(stack, actions),) if encoder else state
        return actions.reshape(learner.action_encoder.shape) if batch_size is None else actions, state

    def predict_q_values(
        self,
        observation: Observation,
        action_masks: ArrayLike | None = None,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
    ) -> np.ndarray:
        """Compute the online network's Q-values, in the units of the rewards that the model receives.

        The action gaps are those of expected returns, without the factor that `advantage_learning` gives them.
        There is one value for each action. With several action dimensions, there is one for each combination in
        row-major order or, if those are too many, one for each level of each dimension. A continuous dimension
        reports five evenly spaced levels, from its lower to its upper bound.

        :param observation: one observation or a batch
        :param action_masks: (mask_width,) or (batch_size, mask_width), True for each legal action
        :param state: as for `predict`
        :param episode_start: as for `predict`
        :return: (n_values,) or (batch_size, n_values), with minus infinity for each illegal action
        """
        learner, batch, batch_size, masks = self._prepare_inference(observation, action_masks)
        if encoder := self._history_encoder:
            count = 1 if batch_size is None else batch_size
            batch = encoder.observe(batch, encoder.read_state(state, episode_start, count))[0]
        q_values = learner.compute_q_values(batch)
        q_values = q_values if masks is None else np.where(masks, q_values, -np.inf)
        if self.advantage_learning:
            q_values = restore_action_gaps(q_values, learner.action_encoder.branch_offsets, self.advantage_learning)
        return q_values[0] if batch_size is None else q_values

    def _prepare_inference(self, observation: Observation, masks: Any) -> tuple[Learner, Observation, int | None, Any]:
        observation = self._convert_named_columns(observation)
        learner, (batch, batch_size) = self._get_learner(), add_batch_axis(observation, self.observation_space)
        self._find_invalid_row = self._find_invalid_row or create_batch_validator(self.observation_space)
        if (row := self._find_invalid_row(batch)) >= 0:
            raise ValueError(f"Observation {row} is not finite, or not in {self.observation_space}")
        masks = getattr(observation, "action_masks", None) if masks is None else masks  # from attach_masks
        if masks is None and self._run_state.trained_with_masks:
            width = learner.action_encoder.mask_width
            if key := find_mask_key(self.observation_space, width):
                masks = read_observation_masks(batch, key, width)
                masks = masks if np.isin(masks, (0, 1)).all() else None  # otherwise it has been normalized
        if masks is not None:
            masks = learner.action_encoder.encode_masks(masks, 1 if batch_size is None else batch_size)
        learner.set_training(False)
        return learner, batch, batch_size, masks

    def export(self, path: files.File) -> None:
        """Write one ONNX file from raw observations to the greedy action. It needs neither this package nor torch.

        Its inputs are `obs`, or a Dict's keys, and `action_masks` if the model was trained with separate masks. Its
        outputs are `action`, `q` and `invalid`. "RecurrentPolicy" adds the input `state` and the output `next_state`.
        All have a batch axis.

        :param path: a path or a binary stream
        """
        from sb3_accelq.dqn.serialization.export import to_onnx

        learner, is_masked = self._get_learner(), self._run_state.trained_with_masks
        if not learner.is_greedy:
            raise ValueError(f"Cannot export {type(learner.policy).__name__}, which overrides the action selection")
        inputs = self._describe_inputs()
        mask_key = find_mask_key(self.observation_space, learner.action_encoder.mask_width) if is_masked else None
        graph = to_onnx(learner.policy.q_net, learner.network_head, inputs, is_masked, mask_key, self._history_encoder)
        with files.open_for_writing(path, "onnx") as file:
            file.write(graph)

    # Collection

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool = True,
    ) -> Self:
        """Collect transitions and train on them.

        :param total_timesteps: number of env steps, summed over all envs
        :param callback: called at every step
        :param log_interval: episodes between writes of the logs
        :param tb_log_name: name of the TensorBoard run; by default the class's name
        :param reset_num_timesteps: False continues the previous run's step count and schedules
        :param progress_bar: whether to show a progress bar
        :param use_masking: whether to apply the env's action masks, if it has any
        :return: the model
        """
        total_timesteps, tb_log_name = parse_int("total_timesteps", total_timesteps), tb_log_name or type(self).__name__
        self._run_state.use_masking = parse_bool("use_masking", use_masking)
        is_restart, update_count = reset_num_timesteps and self._n_calls > 0, self._n_updates
        with self._open_session(True, callback is not None or progress_bar or _has_overridden_methods(self)) as session:
            call = session.guard.call_interruptible
            session.has_unknown_hooks = _has_overridden_methods(self) or not is_known_callback(callback)
            setup = total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            total_timesteps, callback = call(self._setup_learn, *setup)
            self._get_learner(for_training=True)
            self._get_collector(session, self.env, self.replay_buffer)
            with pickling.use_current_model(self):
                preflight.validate_save_paths(callback, self._get_saved_attributes(), not self._n_updates)
            call(callback.on_training_start, locals(), globals())
            self.check_divergence()
            while self.num_timesteps < total_timesteps and self._collect_and_train(session, callback, log_interval):
                pass
            self.check_divergence()
            call(callback.on_training_end)
        self._counts_env_steps = False
        if self.verbose and self.replay_buffer is not None:
            counts = self.num_timesteps - self._num_timesteps_at_start, self._n_updates - update_count
            print(summarize_run(session.episode_returns, self.replay_buffer, *counts))
        is_restart &= self._run_state.extension_start is None
        if (
            is_restart
            and self._n_updates == update_count
            and 0 < total_timesteps <= self.num_timesteps < self.learning_starts
        ):
            warnings.warn(
                f"learn() took no gradient step: it restarted the warm-up of learning_starts={self.learning_starts} "
                "steps. To continue a run, pass reset_num_timesteps=False.",
                stacklevel=2,
            )
        return self

    @contextmanager
    def _open_session(self, is_collecting: bool, has_user_hooks: bool = True) -> Iterator[Session]:
        outer_session, detector = self._session, vars(self).setdefault("_reset_detector", ResetDetector())
        with Session(is_collecting, has_user_hooks) as session:
            try:
                self._session = session
                session.callback(setattr, self, "_session", outer_session)
                if is_collecting:
                    self._last_obs = None if detector.poll(self.env) else self._last_obs
                    session.enter_context(validate_env_api(self.env))
                session.callback(self._trainer.finish_steps)
                yield session
            finally:
                if is_collecting and detector.poll(self.env) and has_user_hooks:
                    self._last_obs = None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._validate_learning_rate()
        replay, run_state = self._get_replay_adapter(), self._run_state
        if not replay.transition_count:  # a pending target update has no data to be tested on
            self._trainer.steps_since_sync = 0
        resumes = not reset_num_timesteps
        run_state.resume_global_rngs(
            resumes and replay.uses_global_rng, resumes and isinstance(self.learner, TorchLearner)
        )
        if reset_num_timesteps or self._last_obs is None:
            self._last_obs = run_state.history_state = None
            replay.cut_trajectories(will_mark_done=self.optimize_memory_usage and reset_num_timesteps)
        horizon, is_longer = self.schedule_horizon, self.num_timesteps + total_timesteps > self._total_timesteps
        if horizon and self._n_calls and (total_timesteps < horizon / 10 if reset_num_timesteps else is_longer):
            run_state.extend_run(horizon, self.num_timesteps, reset_num_timesteps)
        elif reset_num_timesteps or not self.num_timesteps:
            run_state.exploration_plan, run_state.previous_step_count, run_state.extension_start = None, 0, None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        vars(self).setdefault("_reset_detector", ResetDetector()).poll(self.env)
        run_state.plan_exploration(self.exploration_fraction, self.num_timesteps, self._total_timesteps)
        return result

    def _get_collector(self, session: Session, env: Any, buffer: Any) -> TransitionCollector:
        """Return the collector, with `_last_obs` matching the env's state."""
        collector, run_state = session.collector, self._run_state
        if collector is None or collector.env is not env or collector.buffer is not buffer:
            session.close_collector()
            replay, encoder = create_replay_adapter(buffer, run_state.rng, None), self._get_learner().action_encoder
            remaining = self._total_timesteps - self.num_timesteps
            history = HistoryTracker(self._history_encoder, run_state) if self._history_encoder else None
            options = run_state.use_masking, remaining, history
            collector = session.collector = TransitionCollector(env, replay, encoder, *options)
            run_state.trained_with_masks, run_state.loaded_inputs = collector.is_masked, None
        if session.has_user_hooks and self._reset_detector.poll(env) and self._last_obs is collector.observation:
            self._last_obs = None
        if self._last_obs is None or self._last_obs is not collector.observation:  # as after `set_env`
            observation, self._last_obs = self._last_obs, None
            self._last_obs, self._last_original_obs = collector.start_trajectory(observation, self.num_timesteps)
            self._reset_detector.poll(env)
        return collector

    def _collect_and_train(self, session: Session, callback: BaseCallback, log_interval: int | None) -> bool:
        config: Any = self._config
        train_freq, fraction = config.train_freq, 1.0
        step_count = -(-(self._total_timesteps - self.num_timesteps) // self.n_envs)
        # SB3 would overshoot the run's length, and the default `train_freq` doesn't divide 1,000.
        if step_count < train_freq.frequency and config.actor_lag and train_freq.unit is TrainFrequencyUnit.STEP:
            train_freq, fraction = train_freq._replace(frequency=step_count), step_count / train_freq.frequency
        arguments = self.env, callback, train_freq, self.replay_buffer, None, config.learning_starts, log_interval
        if not (rollout := self.collect_rollouts(*arguments)).continue_training:  # type: ignore[arg-type]
            return False
        gradient_steps = config.gradient_steps  # a callback may have changed it
        gradient_steps = math.ceil(gradient_steps * fraction) if gradient_steps >= 0 else rollout.episode_timesteps
        step, buffer = self.num_timesteps + self._run_state.prior_step_count, self.replay_buffer
        # A run that was resumed without its buffer refills it first, for at most a quarter of its steps.
        limit = (self._total_timesteps - self._num_timesteps_at_start) // 4
        required = max(min(max(config.learning_starts, config.batch_size), step, limit), 1)
        assert buffer is not None
        if (
            gradient_steps
            and step > config.learning_starts
            and (buffer.full or buffer.size() * self.n_envs >= required)
        ):
            if PENDING_ACTIONS in vars(self.env) and self.num_timesteps < self._total_timesteps:
                env = self._get_collector(session, self.env, buffer).env
                env.step_async(self._sample_action(config.learning_starts, None, self.n_envs)[0])
            self.train(batch_size=config.batch_size, gradient_steps=gradient_steps)
        else:
            self._finish_steps()
            self._trainer.actor_parameters = None
        return True

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Step the env and store its transitions. The local variables have SB3's names, because callbacks read them.

        :param env: the env
        :param callback: called at every step. If it stops the run or raises, that step is still stored.
        :param train_freq: how many steps or episodes to collect
        :param replay_buffer: the destination
        :param action_noise: unused
        :param learning_starts: actions are random before this step
        :param log_interval: episodes between writes of the logs
        :return: the numbers of steps and episodes, and whether to continue
        """
        if (session := self._session) is None or not session.is_collecting:
            with self._open_session(is_collecting=True):
                rest = replay_buffer, action_noise, learning_starts, log_interval
                return FastDQN.collect_rollouts(self, env, callback, train_freq, *rest)
        if not (counts_steps := train_freq.unit is TrainFrequencyUnit.STEP) and env.num_envs > 1:
            raise ValueError(f"train_freq in episodes needs a single env, got {env.num_envs}")
        is_own_env, is_own_buffer, guard = env is self.env, replay_buffer is self.replay_buffer, session.guard
        num_collected_steps, num_collected_episodes, continue_training = 0, 0, True
        self._get_learner(False, session.has_unknown_hooks).set_training(False)
        guard.call_interruptible(callback.on_rollout_start)
        while continue_training and (num_collected_steps if counts_steps else num_collected_episodes) < train_freq[0]:
            guard.poll()
            env = self.env if is_own_env else env  # type: ignore[assignment]
            replay_buffer = self.replay_buffer if is_own_buffer else replay_buffer  # type: ignore[assignment]
            collector = self._get_collector(session, env, replay_buffer)
            actions = buffer_actions = vars(env).get(PENDING_ACTIONS)
            if actions is None or buffer_actions is None:
                actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            try:
                new_obs, rewards, dones, infos = collector.step_env(actions, guard)
            except BaseException:
                self._last_obs = None  # the env may have advanced, so the next step starts from a reset
                raise
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            try:
                if session.has_user_hooks:
                    self._reset_detector.poll(env)  # the automatic resets
                    callback.update_locals(locals())
                    continue_training = bool(guard.call_interruptible(callback.on_step))
            finally:
                self._update_info_buffer(infos, dones)
                if session.has_user_hooks and self._reset_detector.poll(env):  # its masks and raw values have changed
                    self._last_obs = None
                else:
                    try:
                        self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
                    except BaseException:
                        self._last_obs = None  # as above
                        raise
                self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
                self._on_step()
            for idx, done in enumerate(dones.tolist()):
                if done:
                    num_collected_episodes += 1
                    self._episode_num += 1
                    if self.verbose and "episode" in infos[idx]:
                        session.episode_returns.append(float(infos[idx]["episode"]["r"]))
                    if log_interval is not None and self._episode_num % log_interval == 0:
                        self.dump_logs()
        if continue_training:
            guard.call_interruptible(callback.on_rollout_end)
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        session, run_state = self._session, self._run_state
        collector = session.collector if session else None
        masks = collector.masks if collector else None
        learner = self._get_learner(False, has_unknown_hooks := session is None or session.has_unknown_hooks)
        if has_unknown_hooks:
            learner.set_training(False)
        if self.num_timesteps + run_state.prior_step_count < learning_starts:
            actions = sample_actions(learner, run_state.rng, n_envs, masks)
        elif type(self).predict is FastDQN.predict and "predict" not in self.__dict__:
            inputs = collector.get_inputs() if collector else self._get_last_inputs()
            parameters = self._trainer.actor_parameters
            actions = select_actions(learner, run_state.rng, inputs, n_envs, self.exploration_rate, masks, parameters)
        else:  # SB3's documented way to change exploration is to override predict()
            kwargs: dict[str, Any] = {} if masks is None else {"action_masks": masks}
            kwargs |= {} if run_state.history_state is None else {"state": (run_state.history_state,)}
            actions = self.predict(self._last_obs, deterministic=False, **kwargs)[0]  # type: ignore[arg-type]
            actions = reshape_to_batch("predict()'s action", actions, self.action_space, n_envs)
            learner.action_encoder.encode_actions(actions)  # which validates them
        return actions, actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self._session is None or (collector := self._session.collector) is None:
            return super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        self._run_state.nonzero_reward_count += len(reward) - reward.tolist().count(0)
        previous = self._last_original_obs
        result = collector.store_step(previous, buffer_action, (new_obs, reward, dones, infos), self.num_timesteps)  # type: ignore[arg-type]
        if self._last_obs is not None:  # a callback sets it to None to request a reset
            self._last_obs, self._last_original_obs = result

    def _on_step(self) -> None:
        config, run_state = self._config, self._run_state
        self._n_calls += 1
        # If several target updates fall into one vector step, `train` spreads them over its gradient steps.
        self._counts_env_steps = config.target_update_interval >= self.n_envs or not self.sync_rule().needs_training
        if self._counts_env_steps and self._n_calls % max(config.target_update_interval // self.n_envs, 1) == 0:
            self.sync_target()
        if plan := run_state.exploration_plan:
            count, step = run_state.nonzero_reward_count, self.num_timesteps + run_state.prior_step_count
            progress = count / config.exploration_rewards if count < config.exploration_rewards else 1.0
            self.exploration_rate = plan.compute_rate(self.exploration_schedule, step, progress)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    # Training

    def sync_target(self) -> None:
        """Update the target network now, by this class's rule."""
        if (session := self._session) is None or not session.guard.is_deferring:
            with self._open_session(is_collecting=False):
                return FastDQN.sync_target(self)
        learner = self._get_learner(False, session.has_unknown_hooks)
        self._trainer.update_target(learner, self._get_replay_adapter(), self.sync_rule())

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take gradient steps. Outside `learn`, the papers' algorithms also update the target at the usual ratio.

        :param gradient_steps: number of gradient steps
        :param batch_size: transitions in each
        """
        if (session := self._session) is None or not session.guard.is_deferring:
            self._validate_learning_rate()
            arguments = parse_int("gradient_steps", gradient_steps), parse_int("batch_size", batch_size, 1)
            with self._open_session(is_collecting=False):
                return FastDQN.train(self, *arguments)
        if self._counts_env_steps or not self.sync_rule().needs_training:
            self._take_gradient_steps(session, gradient_steps, batch_size)
        else:
            self._train_with_target_updates(session, gradient_steps, batch_size)

    def check_divergence(self) -> None:
        """Raise `DivergenceError` if the current weights are non-finite or give implausible Q-values."""
        self._trainer.check_divergence(
            self._get_learner(), self.sync_rule(), self._get_last_inputs(), self.num_timesteps
        )

    def _train_with_target_updates(
        self, session: Session, gradient_steps: int, batch_size: int, term: tuple[float, float] | None = None
    ) -> None:
        config, trainer = self._config, self._trainer
        has_ratio = config.train_freq.unit is TrainFrequencyUnit.STEP and config.gradient_steps > 0
        updates_per_step = config.gradient_steps / (config.train_freq.frequency * self.n_envs) if has_ratio else 1
        interval = max(round(config.target_update_interval * updates_per_step), 1)
        while gradient_steps:
            if trainer.steps_since_sync >= interval:  # only now, in case the caller updates the target itself
                self.sync_target()
            count = min(gradient_steps, max(interval - trainer.steps_since_sync, 1))
            self._take_gradient_steps(session, count, batch_size, term)
            gradient_steps -= count

    def _take_gradient_steps(
        self, session: Session, gradient_steps: int, batch_size: int, term: tuple[float, float] | None = None
    ) -> None:
        learner, replay = self._get_learner(True, session.is_change_check_due()), self._get_replay_adapter()
        # A last rollout may overshoot the run's length, where a linear schedule would turn negative.
        self._current_progress_remaining = remaining = max(self._current_progress_remaining, 0.0)
        if session.is_collecting and self._run_state.extension_start is not None:
            run = self._config.schedule_horizon, self.num_timesteps, self._total_timesteps
            self._current_progress_remaining = self._run_state.compute_progress_remaining(*run)
        self._update_learning_rate(learner.policy.optimizer)
        if not gradient_steps:
            return
        if (update_count := self._n_updates + gradient_steps) < self._config.warmup_updates:
            rate = self.lr_schedule(self._current_progress_remaining) * update_count / self._config.warmup_updates
            update_learning_rate(learner.policy.optimizer, rate)
            self.logger.record("train/learning_rate", rate)

        def count_steps(count: int) -> None:
            self._n_updates += count
            self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
            session.guard.poll()

        def record_metrics(metrics: dict[str, float]) -> None:
            for name, value in metrics.items():
                self.logger.record(name, value)

        step, checks_result = max(self.num_timesteps, replay.transition_count), not session.is_collecting
        term = term or self._get_online_conservative_term()
        lags_actor = self._config.actor_lag and learner.is_greedy and self._run_state.fit_loop is None
        modes = lags_actor, not session.has_unknown_hooks
        request = TrainingRequest(
            gradient_steps, batch_size, remaining, step, checks_result, term, *modes, count_steps, record_metrics
        )
        self._trainer.train(learner, replay, self.sync_rule(), request)

    def _validate_learning_rate(self) -> None:
        if isinstance(getattr(self.lr_schedule, "value_schedule", None), UnloadableSchedule):
            raise ValueError(f"Another Python version saved the learning_rate schedule. {UnloadableSchedule.ADVICE}")
