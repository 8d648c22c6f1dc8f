"""The memory states of a recurrent policy's training envs."""

from typing import Protocol

import numpy as np

from sb3_accelq.dqn.networks.history import HistoryEncoder
from sb3_accelq.spaces.tree import Observation


class StateHolder(Protocol):
    """The part of the run's state that `HistoryTracker` maintains."""

    history_state: np.ndarray | None


class HistoryTracker:
    """Follows each env's episode, and keeps the network's current input in `inputs`.

    :param encoder: the policy's encoder
    :param run_state: holds the states, so that they are saved and outlast a `learn` call
    """

    inputs: Observation

    def __init__(self, encoder: HistoryEncoder, run_state: StateHolder) -> None:
        self._encoder, self._run_state = encoder, run_state

    def start_trajectory(self, observation: Observation, n_envs: int, is_reset: bool) -> None:
        """Continue from an observation.

        :param observation: a batch, as the agent sees it
        :param n_envs: its length
        :param is_reset: whether it starts new episodes
        """
        state = self._run_state.history_state
        if is_reset or state is None or state.shape != (n_envs, self._encoder.state_size):
            state = self._run_state.history_state = self._encoder.read_state(None, None, n_envs)
        self.inputs, self._stack = self._encoder.observe(observation, state)

    def record_step(
        self, actions: np.ndarray, reached: Observation, observation: Observation, is_start: np.ndarray
    ) -> tuple[Observation, Observation]:
        """Advance the states.

        :param actions: (n_envs, *action_space.shape)
        :param reached: the observations that the actions led to
        :param observation: the same after the automatic resets
        :param is_start: (n_envs,) True where `observation` may start an episode
        :return: the network's inputs before the step, and for `reached`
        """
        previous, state = self.inputs, self._encoder.advance(self._stack, actions)
        final, self._stack = self._encoder.observe(reached, state)
        self.inputs, self._run_state.history_state = final, state
        if any(is_start.tolist()):
            state[is_start] = 0
            self.inputs, self._stack = self._encoder.observe(observation, state)
        return previous, final
