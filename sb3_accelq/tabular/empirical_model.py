"""The maximum-likelihood model of an MDP, estimated from sampled transitions."""

import numpy as np
from scipy import sparse

from sb3_accelq.tabular.mdp import MDP
from sb3_accelq.tabular.sampler import Batch


class EmpiricalModel:
    """Transition counts and reward sums for each state-action pair.

    :param shape: (S, A), the numbers of states and actions
    :param gamma: discount factor
    :param reuse: whether to accumulate all batches, or keep only the latest
    """

    def __init__(self, shape: tuple[int, int], gamma: float, reuse: bool) -> None:
        self.shape, self.gamma, self.reuse = shape, gamma, reuse
        self._reset_counts()

    def _reset_counts(self) -> None:
        self._visits, self._reward_sums = np.zeros((2, self.shape[0] * self.shape[1]))
        self._counts = sparse.csr_array((len(self._visits), self.shape[0]))

    def add_batch(self, batch: Batch) -> None:
        """Add transitions to the counts.

        :param batch: the transitions
        """
        if not self.reuse:
            self._reset_counts()
        self._visits += np.bincount(batch.pair, minlength=len(self._visits))
        self._reward_sums += np.bincount(batch.pair, batch.reward, len(self._visits))
        non_terminal = batch.next_state >= 0
        entries = np.ones(non_terminal.sum()), (batch.pair[non_terminal], batch.next_state[non_terminal])
        self._counts += sparse.csr_array(entries, shape=self._counts.shape)

    @property
    def visited_mask(self) -> np.ndarray:
        """(S, A) boolean mask of the pairs with at least one sample."""
        return self._visits.reshape(self.shape) > 0

    def compute_q_values(self, values: np.ndarray, default: np.ndarray) -> np.ndarray:
        """Compute the empirical Bellman backup.

        :param values: (S,) state values
        :param default: (S, A) results for the pairs without a sample
        :return: (S, A) sample means of `reward + gamma * values[next_state]`
        """
        means = (self._reward_sums + self.gamma * (self._counts @ values)) / np.maximum(self._visits, 1)
        return np.where(self.visited_mask, means.reshape(self.shape), default)

    def to_mdp(self) -> MDP:
        """Normalize the counts.

        :return: the estimated MDP, in which a pair without a sample terminates with reward 0
        """
        scale = 1 / np.maximum(self._visits, 1)
        rewards = (scale * self._reward_sums).reshape(self.shape)
        return MDP(sparse.diags_array(scale) @ self._counts, rewards, short_rows="end")
