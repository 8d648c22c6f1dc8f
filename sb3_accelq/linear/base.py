"""The base class of the three linear learners."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, Self, TypedDict

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_accelq import checks
from sb3_accelq.datasets import columns
from sb3_accelq.envs import get_discrete_range, preserve_random_state, resolve_env
from sb3_accelq.envs.arrays import parse_finite_array
from sb3_accelq.envs.counterexamples import Counterexample
from sb3_accelq.envs.stepper import EnvStepper, PythonStepper, create_stepper, run_loop
from sb3_accelq.errors import DivergenceError
from sb3_accelq.linear import kernels, migrations, serialization
from sb3_accelq.linear.divergence import DivergenceMonitor
from sb3_accelq.linear.encoding import compute_q_values
from sb3_accelq.linear.features import (
    FeatureFunction,
    Features,
    FeaturesLike,
    encode_batch,
    encode_observation,
    resolve_features,
)
from sb3_accelq.linear.kernels import LearnerState, Rollout, UpdateRule, collect_and_update
from sb3_accelq.linear.settings import Setting
from sb3_accelq.linear.whitening import parse_probabilities

_CHUNK_SIZE = 2**15  # steps per kernel call
_ONLINE_CAPACITY = 10_000  # transitions stored without replay, for CoupledQ's whitening check
_WARNING_RATIO = 10  # of the largest Q-value to its expected bound


class LearnerKwargs(TypedDict, total=False):
    """The keyword arguments shared by the linear learners; see `LinearLearner`."""

    gamma: float
    decay_steps: float | None
    epsilon: float | None
    behavior: ArrayLike | None
    replay: bool
    buffer_size: int
    initial_weights: ArrayLike | None
    seed: int | None


class _SpacesOnly(gym.Env):
    """A stub environment for a model that was loaded without one."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space


class LinearLearner:
    """A learner of `Q(x, a) = phi(x, a) . weights`, with one update per step.

    The hyperparameters and `env` are attributes that can be assigned between calls or in a callback. The features and
    the spaces are read-only. A `Counterexample` env supplies defaults for `features`, `initial_weights` and `behavior`.

    :param env: an environment with A Discrete actions, or its id
    :param features: `OneHot()`, `GaussianGrid(...)`, an (S, K) or (S, A, K) array, or a function from an observation
        to (K,) or (A, K). None is `OneHot()` for Discrete observations, and otherwise a grid. If their norm exceeds 1,
        the updates act as if they were scaled down to 1, so that the same learning rates remain stable
    :param learning_rate: initial learning rate of `weights`, in (0, 1]
    :param gamma: discount factor, in [0, 1]
    :param decay_steps: time scale of the learning rates' decay; None is 300 per weight and at least 19,200, and
        `math.inf` keeps the rates constant
    :param epsilon: probability of sampling the action from `behavior`; None is 0.3, or 1 if `behavior` is given
    :param behavior: (A,) probabilities of the exploratory actions; None is uniform
    :param replay: whether to update on a uniformly sampled stored transition instead of the latest
    :param buffer_size: capacity of the replay buffer
    :param initial_weights: initial value of `weights`; None is zero
    :param seed: seed of the exploration, the replay and the environment
    """

    learning_rate = Setting(checks.parse_float, 0, 1, open_low=True)
    gamma = Setting(checks.parse_float, 0, 1)
    decay_steps = Setting(checks.parse_float, 1)
    epsilon = Setting(checks.parse_float, 0, 1)
    replay = Setting(checks.parse_bool)
    buffer_size = Setting(checks.parse_int, 1)

    def __init__(
        self,
        env: gym.Env | str,
        features: FeaturesLike,
        learning_rate: float,
        *,
        gamma: float = 0.99,
        decay_steps: float | None = None,
        epsilon: float | None = None,
        behavior: ArrayLike | None = None,
        replay: bool = False,
        buffer_size: int = 100_000,
        initial_weights: ArrayLike | None = None,
        seed: int | None = None,
    ) -> None:
        self._env = env = resolve_env(env)
        self._spaces = env.observation_space, env.action_space
        actions = get_discrete_range("action", self.action_space)
        if isinstance(unwrapped := env.unwrapped, Counterexample):
            behavior = unwrapped.behavior if behavior is None else behavior
            if features is None:
                features = unwrapped.features
                initial_weights = unwrapped.initial_weights if initial_weights is None else initial_weights

        self.learning_rate, self.gamma, self.replay, self.buffer_size = learning_rate, gamma, replay, buffer_size
        self.epsilon = (0.3 if behavior is None else 1.0) if epsilon is None else epsilon
        self.behavior, self._first_action, self.num_timesteps = behavior, actions.start, 0
        self.episode_returns: list[float] = []

        self._rng = np.random.default_rng(seed)
        self._env_seed, self._needs_reset = int(self._rng.integers(2**31)), False
        self._env_rng: np.random.Generator | None = None  # replaces the env's generator during training
        self._predict_rng = self._rng.spawn(1)[0]
        self._features = resolve_features(features, self.observation_space)
        if isinstance(self.features, FeatureFunction):
            self._encoding = self.features.create_encoding(_sample_observation(env, self._env_seed), len(actions))
            self._code_size = self._encoding.n_rows * self._encoding.width
        else:
            self._encoding = self.features.create_encoding(self.observation_space, len(actions))
            self._code_size = math.prod(self.observation_space.shape or ())
        self._encode_observation = partial(encode_observation, self.features, self._encoding, self.observation_space)
        self._encode_batch = partial(encode_batch, self.features, self._encoding, self.observation_space)
        self._phi = np.empty((kernels.N_SLOTS, self._encoding.n_rows, self._encoding.width))

        weights = np.zeros((2, self._encoding.n_blocks, self._encoding.width))
        self.decay_steps = 300 * max(weights[0].size, 64) if decay_steps is None else decay_steps
        self._state, self._monitor = _create_state(weights, self._code_size), DivergenceMonitor()
        if initial_weights is not None:
            self.weights[:] = parse_finite_array("initial_weights", initial_weights, self.weights.shape)

    @property
    def env(self) -> gym.Env:
        """The training environment. A replacement must have the same spaces, and starts a new episode."""
        return self._env

    @env.setter
    def env(self, env: gym.Env | str) -> None:
        self._env, self._env_rng, self._needs_reset = _check_spaces(self, resolve_env(env)), None, True
        self._env_seed = int(self._rng.integers(2**31))

    @property
    def observation_space(self) -> gym.Space:
        """The observation space."""
        return self._spaces[0]

    @property
    def action_space(self) -> gym.Space:
        """The Discrete action space."""
        return self._spaces[1]

    @property
    def features(self) -> Features:
        """The feature object."""
        return self._features

    @property
    def behavior(self) -> np.ndarray:
        """(A,) probabilities of the exploratory actions. The array is read-only; an assigned one is normalized."""
        return self._behavior

    @behavior.setter
    def behavior(self, value: ArrayLike | None) -> None:
        self._behavior = parse_probabilities("behavior", value, (len(get_discrete_range("action", self.action_space)),))
        self._behavior.flags.writeable = False  # changing one entry would break the normalization

    @property
    def weights(self) -> np.ndarray:
        """A writable flat view of the weights: state-major for `OneHot`, and action-major for per-action weights."""
        return self._state.weights[kernels.MAIN].reshape(-1)

    @property
    def n_updates(self) -> int:
        """The number of updates made by `learn` and `fit`."""
        return int(self._state.n_updates[0])

    def learn(
        self,
        total_timesteps: int,
        *,
        max_episodes: int | None = None,
        callback: Callable[[Self], object] | None = None,
        callback_interval: int = 1000,
    ) -> Self:
        """Start a new episode and train online. After an exception, the model can be saved or trained further.

        :param total_timesteps: number of additional environment steps
        :param max_episodes: stop earlier, after this many episodes
        :param callback: called with the model; training stops if it returns False
        :param callback_interval: number of steps between calls of `callback`
        :return: the model
        """
        steps_left = checks.parse_int("total_timesteps", total_timesteps)
        episodes_left = steps_left if max_episodes is None else checks.parse_int("max_episodes", max_episodes)
        interval = checks.parse_int("callback_interval", callback_interval, 1)
        stepper, episode = None, np.zeros(2)
        while steps_left and episodes_left:
            capacity = self.buffer_size if self.replay else min(self.buffer_size, _ONLINE_CAPACITY)
            self._state = state = _resize_buffer(self._state, capacity)
            with self._use_training_rng() as env, self._monitor_updates(state) as (rule, max_steps):
                if stepper is None or self._needs_reset:
                    stepper, episode[:], self._needs_reset = _create_stepper(self, env), 0, False
                size = min(steps_left, max_steps, interval - self.num_timesteps % interval if callback else max_steps)
                mode = kernels.REPLAY if self.replay else kernels.ONLINE
                rollout = _create_rollout(self, self.epsilon, mode, episode, min(size, episodes_left))
                arguments = rule, self._encoding, state, rollout, self._phi, self._rng.random((size, 3))
                start = self.num_timesteps, len(self.episode_returns)
                try:
                    run_loop(collect_and_update, stepper, env.np_random, *arguments)
                    _record_progress(self, *start, rollout)
                finally:  # again, because a KeyboardInterrupt can arrive during the first call
                    _record_progress(self, *start, rollout)
            n_steps, n_episodes = rollout.counts.tolist()
            steps_left, episodes_left = steps_left - n_steps, episodes_left - n_episodes
            result = callback(self) if callback and self.num_timesteps % interval == 0 else None
            if result is False or result is np.False_:  # a comparison of NumPy scalars returns the latter
                break
        return self

    def fit(
        self,
        observations: columns.Column,
        actions: ArrayLike,
        rewards: ArrayLike,
        next_observations: columns.Column,
        terminated: ArrayLike,
        n_updates: int,
        truncated: ArrayLike | None = None,
    ) -> Self:
        """Train offline on T transitions, sampled uniformly. This is the setting of the coupled paper's Theorem 1.

        :param observations: (T, *observation_shape) observations
        :param actions: (T,) actions
        :param rewards: (T,) rewards
        :param next_observations: (T, *observation_shape) next observations
        :param terminated: (T,) booleans
        :param n_updates: number of updates
        :param truncated: (T,) booleans; only validated, because a one-step target bootstraps after a truncation
        :return: the model
        """
        updates_left = checks.parse_int("n_updates", n_updates)
        log = columns.read_transitions(
            *self._spaces, observations, actions, rewards, next_observations, terminated, truncated
        )
        codes = [self._encode_batch(name, getattr(log, name)) for name in ("observations", "next_observations")]
        state = self._state._replace(
            codes=np.stack(codes, axis=1).reshape(-1, self._code_size),
            outcomes=np.column_stack([log.actions - self._first_action, log.rewards, log.terminated]),
            n_stored=np.array([len(log.rewards)]),
        )
        self._on_data_change()
        try:
            while updates_left:
                with self._monitor_updates(state) as (rule, max_steps):
                    size = min(updates_left, max_steps)
                    kernels.replay_rows(rule, self._encoding, state, self._phi, self._rng.random(size))
                updates_left -= size
        finally:
            self._on_data_change()
        return self

    def q_values(self, observation: object) -> np.ndarray:
        """Compute Q-values.

        :param observation: one observation, or an array of n observations
        :return: (A,) or (n, A) Q-values
        """
        space = self.observation_space
        if space.shape is None or np.ndim(observation) <= len(space.shape):  # type: ignore[arg-type]
            return compute_q_values(self._encoding, self._encode_observation(observation)[None], self._state.weights)[0]
        codes = self._encode_batch("observation", columns.read_column("observation", observation, space))
        return compute_q_values(self._encoding, codes, self._state.weights)

    def predict(
        self, observation: object, state: object = None, episode_start: object = None, deterministic: bool = False
    ) -> tuple[np.ndarray | np.integer, None]:
        """Select actions, with the signature of Stable-Baselines3's `predict`.

        :param observation: one observation, or an array of n observations
        :param state: unused
        :param episode_start: unused
        :param deterministic: whether to act greedily instead of epsilon-greedily
        :return: one action or (n,) actions, and None for the recurrent state
        """
        action = self.q_values(observation).argmax(axis=-1)
        if not deterministic:
            random_action = self._predict_rng.choice(len(self.behavior), action.shape, p=self.behavior)
            action = np.where(self._predict_rng.random(action.shape) < self.epsilon, random_action, action)
        return action + self._first_action, None

    def evaluate(self, n_episodes: int = 100, env: gym.Env | str | None = None, seed: int | None = None) -> np.ndarray:
        """Run the greedy policy without updates.

        :param n_episodes: number of episodes
        :param env: an environment or its id; None uses the training environment, which truncates its current episode
        :param seed: seed of the environment, for this evaluation only
        :return: (n_episodes,) undiscounted returns
        """
        env = self.env if env is None else resolve_env(env)
        stepper, n_episodes = _create_stepper(self, env), checks.parse_int("n_episodes", n_episodes, 1)
        is_training_env = env.unwrapped is self.env.unwrapped
        self._needs_reset |= is_training_env
        rollout = _create_rollout(self, 0.0, kernels.NO_UPDATES, np.zeros(2), n_episodes)
        rule = UpdateRule(kernels.Q_LEARNING, self.gamma, self.decay_steps, 0.0)
        arguments = rule, self._encoding, _create_state(self._state.weights, self._code_size), rollout, self._phi
        with ExitStack() as stack:
            if seed is not None:
                stack.enter_context(preserve_random_state(env))
                env.reset(seed=checks.parse_int("seed", seed))
            elif is_training_env:
                stack.enter_context(self._use_training_rng())
            while rollout.counts[kernels.EPISODES] < n_episodes:
                run_loop(collect_and_update, stepper, env.np_random, *arguments, np.zeros((_CHUNK_SIZE, 3)))
        return rollout.returns

    def save(self, path: serialization.PathOrFile) -> None:
        """Save the hyperparameters, weights and counters, but not the replay buffer or the random state.

        :param path: a binary file, or a path, which is written atomically and gets the suffix `.zip` if it has none
        """
        contents = {
            "learner": type(self).__name__,
            "features": serialization.serialize_features(self.features),
            "spaces": [serialization.serialize_space(space) for space in self._spaces],
            "weights": self._state.weights,
        }
        serialization.write_archive(path, contents | self._get_state_dict())

    @classmethod
    def load(
        cls,
        path: serialization.PathOrFile,
        env: gym.Env | str | None = None,
        features: FeaturesLike = None,
        **kwargs: Any,
    ) -> Self:
        """Load a model that `save` wrote.

        :param path: a path or a binary file
        :param env: an environment or its id; required for `learn`, and for spaces other than Discrete and Box
        :param features: required if the model's features were a function
        :param kwargs: constructor arguments that override the saved ones
        :return: the model
        """
        saved = serialization.read_archive(path)
        if saved["learner"] != cls.__name__:
            raise ValueError(f"{path} contains a {saved['learner']}, expected a {cls.__name__}")
        if features is None and saved["features"] is None:
            raise ValueError(f"features is required, because {path} does not contain the model's feature function")
        stub = None if None in saved["spaces"] else _SpacesOnly(*map(serialization.deserialize_space, saved["spaces"]))
        if (env := stub if env is None else env) is None:
            raise ValueError(f"env is required, because {path} does not contain the model's observation space")
        features = serialization.deserialize_features(saved["features"]) if features is None else features
        model = cls(env, features, **(saved["settings"] | kwargs))
        if stub is not None:
            _check_spaces(model, stub)
        if (shape := saved["weights"].shape) != model._state.weights.shape:
            raise ValueError(f"{path} has weights of shape {shape}, but features needs {model._state.weights.shape}")
        model._state.weights[:] = parse_finite_array("weights", saved["weights"])
        model._load_state_dict(saved["state"])
        return model

    def __setstate__(self, attributes: dict[str, object]) -> None:
        vars(self).update(migrations.migrate_attributes(attributes))

    def _get_state_dict(self) -> dict[str, dict[str, Any]]:
        """Return the saved constructor arguments and training state. The keys are part of the file format."""
        names = "learning_rate", "gamma", "decay_steps", "epsilon", "behavior", "replay", "buffer_size"
        state = {
            "num_timesteps": self.num_timesteps,
            "n_updates": self.n_updates,
            "largest_squared_norm": float(self._state.maxima[kernels.MAX_SQUARED_NORM]),
            "growth": asdict(self._monitor),
        }
        return {"settings": {name: getattr(self, name) for name in names}, "state": state}

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        self.num_timesteps, self._state.n_updates[0] = saved["num_timesteps"], saved["n_updates"]
        self._state.maxima[kernels.MAX_SQUARED_NORM] = saved["largest_squared_norm"]
        self._monitor = DivergenceMonitor(**saved["growth"])

    def _prepare_updates(self, state: LearnerState) -> tuple[UpdateRule, int]:
        """Return the rule for the next chunk of updates on `state`, and the chunk's maximum length."""
        return UpdateRule(kernels.Q_LEARNING, self.gamma, self.decay_steps, self.learning_rate), _CHUNK_SIZE

    def _on_data_change(self) -> None:
        """Handle a switch between online and offline transitions."""

    def _try_rollback(self, state: LearnerState, value_ratio: float) -> bool:
        """Revert a chunk whose Q-values reached `value_ratio` times their bound, and return whether it was reverted."""
        return False

    @contextmanager
    def _monitor_updates(self, state: LearnerState) -> Iterator[tuple[UpdateRule, int]]:
        """Yield the result of `_prepare_updates`, and check for divergence after the block."""
        name, hint = type(self).__name__, "Lower learning_rate, or use CoupledQ with whitening=None"
        if not np.isfinite(state.weights).all():
            raise DivergenceError(f"{name}.weights is not finite, so the model cannot be trained")
        self._monitor.begin_chunk(state)
        rule, max_steps = self._prepare_updates(state)
        try:
            yield rule, min(max_steps, _CHUNK_SIZE)
        finally:  # after an exception too, or the next chunk would treat these updates as weights that the user set
            state.weights[np.abs(state.weights) < 1e-150] = 0  # before they become subnormal, which is slow
            value_ratio = self._monitor.compute_value_ratio(state, rule.gamma)
            is_reverted = self._try_rollback(state, value_ratio)
            self._monitor.end_chunk(state)
        if not np.isfinite(state.weights).all():
            raise DivergenceError(f"{name} diverged: its weights are no longer finite. {hint}")
        if value_ratio > _WARNING_RATIO and not is_reverted:
            message = f"{name} is diverging: |Q| exceeds {_WARNING_RATIO} times the bound from the rewards. {hint}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    @contextmanager
    def _use_training_rng(self) -> Iterator[gym.Env]:
        """Yield the env with this learner's private generator installed, so that outside reseeding has no effect."""
        with preserve_random_state(env := _require_env(self.env)):
            if self._env_rng is None:
                env.reset(seed=self._env_seed)
                self._env_rng = env.np_random
            env.np_random = self._env_rng
            yield env


def _require_env(env: gym.Env) -> gym.Env:
    if isinstance(env, _SpacesOnly):
        raise ValueError("the model has no environment: pass env to load(), or assign model.env")
    return env


def _check_spaces(model: LinearLearner, env: gym.Env) -> gym.Env:
    if (spaces := (env.observation_space, env.action_space)) != model._spaces:
        raise ValueError(f"the observation and action spaces do not match: expected {model._spaces}, got {spaces}")
    return env


def _sample_observation(env: gym.Env, seed: int) -> object:
    with preserve_random_state(env):
        return env.observation_space.sample() if isinstance(env, _SpacesOnly) else env.reset(seed=seed)[0]


def _create_stepper(model: LinearLearner, env: gym.Env) -> EnvStepper:
    _require_env(_check_spaces(model, env))
    is_python_only = isinstance(model.features, FeatureFunction)
    return PythonStepper(env, model._encode_observation) if is_python_only else create_stepper(env)


def _create_rollout(model: LinearLearner, epsilon: float, mode: int, episode: np.ndarray, n_episodes: int) -> Rollout:
    scratch = np.empty(len(model.behavior)), np.empty((2, model._code_size))
    return Rollout(epsilon, np.cumsum(model.behavior), mode, episode, np.empty(n_episodes), np.zeros(2, int), *scratch)


def _record_progress(model: LinearLearner, first_step: int, first_episode: int, rollout: Rollout) -> None:
    """Set the model's step count and episode returns to their values before the rollout plus its own. Idempotent."""
    model.num_timesteps = first_step + int(rollout.counts[kernels.STEPS])
    recorded_count = len(model.episode_returns) - first_episode
    model.episode_returns.extend(rollout.returns[recorded_count : rollout.counts[kernels.EPISODES]].tolist())


def _create_state(weights: np.ndarray, code_size: int) -> LearnerState:
    """Wrap `weights`, without a copy, in a state with zero counters and an empty buffer of capacity 1."""
    counters = np.zeros(1, np.int64), np.zeros(1, np.int64)
    return LearnerState(weights, np.empty((2, code_size)), np.empty((1, 3)), *counters, np.zeros(3))


def _resize_buffer(state: LearnerState, capacity: int) -> LearnerState:
    """Return `state` with a replay buffer of the given capacity that keeps the latest transitions."""
    if capacity == len(state.outcomes):
        return state
    count, code_size = min(state.n_stored[0], len(state.outcomes), capacity), state.codes.shape[1]
    rows = np.arange(state.n_stored[0] - count, state.n_stored[0]) % len(state.outcomes)
    codes, outcomes = np.zeros((capacity, 2, code_size)), np.zeros((capacity, 3))
    codes[:count], outcomes[:count] = state.codes.reshape(-1, 2, code_size)[rows], state.outcomes[rows]
    return state._replace(codes=codes.reshape(-1, code_size), outcomes=outcomes, n_stored=np.array([count], np.int64))
