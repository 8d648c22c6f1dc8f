"""Validation of a VecEnv's steps, and their conversion to what a replay buffer stores."""

from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecTransposeImage
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.her import HerReplayBuffer

from sb3_accelq.dqn.collection.env_hooks import get_base_env, get_wrappers, validate_vec_step
from sb3_accelq.dqn.collection.history_tracker import HistoryTracker
from sb3_accelq.dqn.collection.masks import MaskReader
from sb3_accelq.dqn.collection.vec_env_patch import NON_FINITE_END, patch_dummy_vec_env
from sb3_accelq.dqn.collection.vector_env import RESET_STEP, GymnasiumVecEnv
from sb3_accelq.errors import NonFiniteInputError
from sb3_accelq.interrupts import SignalGuard
from sb3_accelq.replay import ReplayAdapter
from sb3_accelq.replay.normalization import OBSERVATIONS, REWARDS, get_normalized_fields, set_normalized_fields
from sb3_accelq.spaces.actions import ActionEncoder
from sb3_accelq.spaces.tree import Observation, get_leaf, get_leaves, map_leaves
from sb3_accelq.spaces.validation import create_batch_validator, find_non_finite_row, reshape_to_batch

PENDING_ACTIONS = "pending_actions"  # an env with this attribute takes its next step while the model trains
_PRESERVE_OBSERVATIONS = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder, VecTransposeImage)
_PRESERVE_REWARDS = (*_PRESERVE_OBSERVATIONS, vec_env.VecFrameStack, vec_env.VecExtractDictObs)

Infos = list[dict[str, Any]]


def find_normalized_fields(env: VecEnv) -> tuple[str, ...]:
    """Find what must be stored in normalized form, because a wrapper above VecNormalize hides its raw form.

    :param env: the VecEnv
    :return: any of `OBSERVATIONS` and `REWARDS`
    """
    normalizer: Any = vec_env.unwrap_vec_normalize(env)
    wrappers = _get_wrappers_above_normalizer(env)
    is_hidden = {
        OBSERVATIONS: any(not isinstance(each, _PRESERVE_OBSERVATIONS) for each in wrappers) and normalizer.norm_obs,
        REWARDS: any(not isinstance(each, _PRESERVE_REWARDS) for each in wrappers) and normalizer.norm_reward,
    }
    return tuple(filter(is_hidden.get, is_hidden))


class TransitionCollector:
    """Steps an env, and stores its transitions with VecNormalize and the automatic reset undone. Close it after use.

    :param env: the VecEnv
    :param replay: the destination, which raises if it cannot hold the run
    :param encoder: the model's action encoder
    :param use_masking: whether to apply the env's action masks
    :param expected_count: number of transitions that the run will add
    :param history: for a recurrent policy, the tracker whose inputs are stored in place of the observations
    """

    def __init__(
        self,
        env: VecEnv,
        replay: ReplayAdapter,
        encoder: ActionEncoder,
        use_masking: bool,
        expected_count: int,
        history: HistoryTracker | None = None,
    ) -> None:
        self.history = history
        self.env, self.buffer, self._replay, self._encoder = env, replay.buffer, replay, encoder
        self.observation: Observation | None = None  # the current one, as the agent sees it
        self.masks: np.ndarray | None = None  # (n_envs, n_values) for that observation
        self._mask_reader = reader = MaskReader(env, encoder.mask_width)
        self.is_masked = use_masking and reader.has_masks
        if use_masking and not reader.has_masks:
            reader.warn_of_unused_masks()
        base_env, outer_wrappers = get_base_env(env), _get_wrappers_above_normalizer(env)
        has_reset_steps = isinstance(base_env, GymnasiumVecEnv) and base_env.autoreset_mode is AutoresetMode.NEXT_STEP
        self._queue = vars(base_env)["transition_queue"] if has_reset_steps else None
        self._is_trusted = type(env) is DummyVecEnv  # whose patch returns new arrays of the right shapes
        self._has_workers = isinstance(base_env, SubprocVecEnv)
        self._find_invalid_row = create_batch_validator(env.observation_space)
        self._normalizer: Any = vec_env.unwrap_vec_normalize(env)
        self._transposers = [wrapper for wrapper in reversed(outer_wrappers) if isinstance(wrapper, VecTransposeImage)]
        normalized_fields = self._negotiate_normalized_fields(outer_wrappers)
        self._stores_raw_rewards = self._normalizer is not None and REWARDS not in normalized_fields
        self._stores_raw_observations = self._normalizer is not None and OBSERVATIONS not in normalized_fields
        replay.reserve_capacity(max(expected_count, 0), self.is_masked * encoder.n_values)
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(patch_dummy_vec_env(env, self.is_masked and reader.reads_sub_envs))

    def close(self) -> None:
        """Remove the patches from the env."""
        self._exit_stack.close()

    def start_trajectory(self, observation: Observation | None, step: int) -> tuple[Observation, Observation]:
        """Continue from an observation, or reset the env.

        :param observation: the env's current observation, or None to reset
        :param step: the env step, for error messages
        :return: the observation as the agent sees it, and as it is stored
        """
        is_reset = observation is None or self.observation is not None  # a callback has replaced the observation
        if observation is None:
            self._replay.cut_trajectories()
        observations = self._accept_observation(_copy(self.env.reset() if observation is None else observation), step)
        self._update_masks(step)
        if self.history is not None:
            self.history.start_trajectory(observations[0], self.env.num_envs, is_reset)
        return observations

    def get_inputs(self) -> Any:
        """Get what the network reads to select the next actions.

        :return: the current observation, with its history for a recurrent policy
        """
        return self.observation if self.history is None else self.history.inputs

    def step_env(self, actions: np.ndarray, guard: SignalGuard) -> VecEnvStepReturn:
        """Step the env, and validate the structure of its result.

        :param actions: (n_envs, *action_space.shape)
        :param guard: lets signals interrupt the env
        :return: as from `VecEnv.step`
        """
        if self._is_trusted:
            return guard.call_interruptible(self.env.step, actions)
        # An interrupted exchange with worker processes would leave their replies in the pipes.
        result = self.env.step(actions) if self._has_workers else guard.call_interruptible(self.env.step, actions)
        return validate_vec_step(result, self.env.num_envs)

    def store_step(
        self, previous: Observation, actions: np.ndarray, result: tuple[Any, np.ndarray, np.ndarray, Infos], step: int
    ) -> tuple[Observation, Observation]:
        """Validate and store one transition of each env.

        :param previous: the previous observation, as it is stored
        :param actions: (n_envs, *action_space.shape)
        :param result: the result of `step_env`
        :param step: the env step, for error messages
        :return: the new observation as the agent sees it, and as it is stored
        """
        observation, rewards, dones, infos = result
        if self._normalizer is not None:
            raw = reshape_to_batch("The env's reward", self._normalizer.get_original_reward(), np.empty(()), len(dones))
            _raise_if_non_finite(find_non_finite_row(raw), "reward", step)
            rewards = raw if self._stores_raw_rewards else rewards
        _raise_if_non_finite(find_non_finite_row(rewards), "reward", step)
        observation, stored = self._accept_observation(observation, step)
        ended = np.flatnonzero(dones).tolist() if any(dones.tolist()) else None
        reached, masks = self._get_final_observations(stored, ended, infos, step) if ended else stored, None
        if (previous_masks := self.masks) is not None:
            self._update_masks(step)
            masks = previous_masks, self._get_final_masks(ended, infos, step) if ended else self.masks
        is_reset = None if self._queue is None else np.array([RESET_STEP in info for info in infos])
        if self.history is not None:
            is_start = dones if is_reset is None else dones | is_reset
            previous, reached = self.history.record_step(actions, reached, observation, is_start)
        row: Any = (previous, reached, actions, rewards, dones, infos), masks
        if self._queue is not None and is_reset is not None:
            row = self._queue.exchange_row(((*row[0][:-1], np.array(infos)), masks), ~is_reset)
        if row is not None:
            self._replay.add(*row)
        return observation, stored

    def _negotiate_normalized_fields(self, outer_wrappers: list[VecEnvWrapper]) -> tuple[str, ...]:
        """A buffer holds one form throughout, so only an empty one adapts to the env."""
        required = find_normalized_fields(self.env)
        if self.history and self._normalizer and self._normalizer.norm_obs and OBSERVATIONS not in required:
            required = OBSERVATIONS, *required  # `predict` computes the history from normalized observations
            if self.buffer.size() and OBSERVATIONS not in get_normalized_fields(self.buffer):
                raise ValueError(
                    "This replay buffer holds RecurrentPolicy's raw histories: pass VecNormalize norm_obs=False"
                )
        if not self.buffer.size() and required != get_normalized_fields(self.buffer):
            set_normalized_fields(self.buffer, required)
        fields = get_normalized_fields(self.buffer)
        is_reshaped = any(wrapper.observation_space != wrapper.venv.observation_space for wrapper in outer_wrappers)
        needs_raw = (OBSERVATIONS not in fields and is_reshaped) or isinstance(self.buffer, HerReplayBuffer)
        if OBSERVATIONS in required and needs_raw:
            raise ValueError(
                "This replay buffer holds raw observations, which a wrapper above VecNormalize hides. "
                "Make VecNormalize the outermost wrapper."
            )
        return fields

    def _accept_observation(self, observation: Observation, step: int) -> tuple[Observation, Observation]:
        if not self._is_trusted:  # the env may reuse its arrays
            space, n_envs = self.env.observation_space, self.env.num_envs
            observation = _copy(reshape_to_batch("The env's observation", observation, space, n_envs))
        stored = observation
        if self._normalizer is not None and self._normalizer.norm_obs:
            _check_finite(raw := self._normalizer.get_original_obs(), step)  # VecNormalize clips infinity
            for transposer in self._transposers if self._stores_raw_observations else ():
                raw = transposer.transpose_observations(raw)
            stored = raw if self._stores_raw_observations else observation
        self._validate_observation(stored, step)
        self.observation = observation
        return observation, stored

    def _get_final_observations(self, stored: Observation, ended: list[int], infos: Infos, step: int) -> Observation:
        """Return `stored`, with each finished episode's final observation in place of the next episode's first."""
        reached = _copy(stored)
        for index in ended:
            _raise_if_non_finite(index if NON_FINITE_END in infos[index] else -1, "observation", step)
            if (final := infos[index].get("terminal_observation")) is None:
                continue
            final = reshape_to_batch("The env's last observation", final, self.env.observation_space, 1)
            final = self._normalizer.unnormalize_obs(final) if self._stores_raw_observations else final
            for key, leaf in get_leaves(reached).items():
                value = get_leaf(final, key)
                leaf[index] = np.rint(value[0]) if value.dtype.kind == "f" != leaf.dtype.kind else value[0]
        self._validate_observation(reached, step)
        return reached

    def _get_final_masks(self, ended: list[int], infos: Infos, step: int) -> np.ndarray:
        masks = np.array(self.masks)
        for index in ended:
            final = self._mask_reader.read_final_mask(infos[index]) if infos[index].get("TimeLimit.truncated") else None
            # A worker process has already reset, so its final mask may be unknown. That step is not trained on.
            masks[index] = final is not None and self._encoder.encode_masks(final, 1, f" at step {step}", index)
        return masks

    def _update_masks(self, step: int) -> None:
        if self.is_masked and self.observation is not None:
            masks = self._mask_reader.read_masks(self.observation)
            self.masks = self._encoder.encode_masks(masks, self.env.num_envs, f" at step {step}")

    def _validate_observation(self, observation: Observation, step: int) -> None:
        if (index := self._find_invalid_row(observation)) >= 0:
            _check_finite(observation, step)
            raise ValueError(f"Env {index} returned an observation outside {self.env.observation_space} at step {step}")


def _get_wrappers_above_normalizer(env: VecEnv) -> list[VecEnvWrapper]:
    normalizer, wrappers = vec_env.unwrap_vec_normalize(env), get_wrappers(env)
    return wrappers[: wrappers.index(normalizer)] if normalizer else []


def _copy(observation: object) -> Observation:
    return map_leaves(lambda leaf: np.array(leaf, order="K"), observation)


def _check_finite(observation: Observation, step: int) -> None:
    _raise_if_non_finite(max(map(find_non_finite_row, get_leaves(observation).values())), "observation", step)


def _raise_if_non_finite(env_index: int, field: str, step: int) -> None:
    if env_index >= 0:
        raise NonFiniteInputError(
            f"Env {env_index} returned a non-finite {field} at step {step}. It was not trained on."
        )
