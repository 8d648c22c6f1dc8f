"""Q-learning, Greedy-GQ and Coupled Q-learning with linear function approximation."""

import warnings
from typing import Any, Unpack

import gymnasium as gym
import numpy as np

from sb3_accelq import checks
from sb3_accelq.linear import kernels
from sb3_accelq.linear.base import LearnerKwargs, LinearLearner
from sb3_accelq.linear.encoding import compute_dense_features, compute_q_values
from sb3_accelq.linear.features import FeaturesLike
from sb3_accelq.linear.kernels import LearnerState, UpdateRule
from sb3_accelq.linear.settings import Setting
from sb3_accelq.linear.whitening import largest_whitening

# Both schedules meet the Robbins-Monro conditions, and slow / fast tends to 0: the coupled paper's Assumption III.
_FAST_POWER, _SLOW_POWER = 0.8, 1.0
_ROLLBACK_RATIO = 2  # of the largest Q-value to its expected bound
_MIN_ROLLBACK_STEPS, _MAX_ROLLBACK_STEPS = 64, 8192  # updates between snapshots of the weights
_SAMPLE_SIZE = 256  # transitions per whitening check
_MAX_CHECK_INTERVAL = 500_000
_MAX_SAMPLE_ELEMENTS = 5 * 10**7  # in the dense features of one check


class QLearning(LinearLearner):
    """Linear Q-learning (eq. 3 of the coupled paper). It can diverge, and then issues a `RuntimeWarning`.

    :param env: an environment with Discrete actions, or its id
    :param features: a feature object, an array or a function; see `LinearLearner`
    :param learning_rate: initial learning rate, in (0, 1]
    :param kwargs: further arguments of `LinearLearner`
    """

    def __init__(
        self,
        env: gym.Env | str,
        features: FeaturesLike = None,
        learning_rate: float = 0.1,
        **kwargs: Unpack[LearnerKwargs],
    ) -> None:
        super().__init__(env, features, learning_rate, **kwargs)


class GreedyGQ(LinearLearner):
    """Greedy-GQ (Maei et al., 2010): two-time-scale gradient descent on the projected Bellman error.

    :param env: an environment with Discrete actions, or its id
    :param features: a feature object, an array or a function; see `LinearLearner`
    :param learning_rate: initial learning rate of `weights`, in (0, 1]
    :param auxiliary_rate: initial learning rate of the faster auxiliary weights, in (0, 1]
    :param kwargs: further arguments of `LinearLearner`
    """

    auxiliary_rate = Setting(checks.parse_float, 0, 1, open_low=True)

    def __init__(
        self,
        env: gym.Env | str,
        features: FeaturesLike = None,
        learning_rate: float = 0.05,
        auxiliary_rate: float = 0.25,
        **kwargs: Unpack[LearnerKwargs],
    ) -> None:
        self.auxiliary_rate = auxiliary_rate
        super().__init__(env, features, learning_rate, **kwargs)

    def _get_state_dict(self) -> dict[str, dict[str, Any]]:
        saved = super()._get_state_dict()
        saved["settings"]["auxiliary_rate"] = self.auxiliary_rate
        return saved

    def _prepare_updates(self, state: LearnerState) -> tuple[UpdateRule, int]:
        rule, max_steps = super()._prepare_updates(state)
        rule = rule._replace(kind=kernels.GREEDY_GQ, auxiliary_rate=self.auxiliary_rate, auxiliary_power=_FAST_POWER)
        return rule, max_steps


class CoupledQ(LinearLearner):
    """Coupled Q-learning (eq. 4 of Carvalho, Melo and Santos), which is unrelated to Conservative Q-learning.

    `weights` is the paper's v, and `target_weights` is its u.

    :param env: an environment with Discrete actions, or its id
    :param features: a feature object, an array or a function; see `LinearLearner`
    :param learning_rate: initial fast rate (the paper's beta), in (0, 1]
    :param tau: initial slow rate (the paper's alpha), in (0, 1]. None is the paper's 0.05 if `whitening` is given,
        otherwise 1 for one-hot features and 0.25 for others
    :param whitening: w in `u += tau (phi (Q_v - w Q_u) - (1 - w) u)`; 0 is the paper's update, and 1 is unbiased.
        None starts at 1, and switches to `largest_whitening` of recent transitions if the Q-values start to diverge
    :param kwargs: further arguments of `LinearLearner`
    """

    tau = Setting(checks.parse_float, 0, 1, open_low=True)

    def __init__(
        self,
        env: gym.Env | str,
        features: FeaturesLike = None,
        learning_rate: float = 0.25,
        tau: float | None = None,
        whitening: float | None = None,
        **kwargs: Unpack[LearnerKwargs],
    ) -> None:
        self.whitening = whitening
        super().__init__(env, features, learning_rate, **kwargs)
        # One-hot features are stable on any data, so a slow target would only delay learning.
        self._is_one_hot = self._encoding.is_one_hot()
        self.tau = (0.05 if whitening is not None else 1.0 if self._is_one_hot else 0.25) if tau is None else tau
        self.target_weights[:] = self.weights
        self._on_data_change()

    @property
    def whitening(self) -> float:
        """The whitening coefficient in use. Assigning None makes it adaptive, starting from 1."""
        return self._whitening

    @whitening.setter
    def whitening(self, value: float | None) -> None:
        self._whitening = 1.0 if value is None else checks.parse_float("whitening", value, 0, 1)
        # Adaptive whitening relies on rollback until the first divergence, and on periodic checks afterwards.
        self._is_adaptive, self._uses_rollback = value is None, True

    @property
    def target_weights(self) -> np.ndarray:
        """A writable view of the slow weights u, with the layout of `weights`."""
        return self._state.weights[kernels.AUXILIARY].reshape(-1)

    def _get_state_dict(self) -> dict[str, dict[str, Any]]:
        saved = super()._get_state_dict()
        saved["settings"] |= {"tau": self.tau, "whitening": None if self._is_adaptive else self.whitening}
        saved["state"] |= {"whitening": self.whitening, "trusted": self._uses_rollback}
        return saved

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        super()._load_state_dict(saved)
        if self._is_adaptive and not self._is_one_hot:
            self._whitening, self._uses_rollback = (
                checks.parse_float("whitening", saved["whitening"], 0, 1),
                saved["trusted"],
            )
        self._on_data_change()

    def _on_data_change(self) -> None:
        self._first_update = self._next_check = self.n_updates

    def _prepare_updates(self, state: LearnerState) -> tuple[UpdateRule, int]:
        (rule, max_steps), elapsed = super()._prepare_updates(state), self.n_updates - self._first_update
        if self._is_adaptive and not self._is_one_hot:
            if self._uses_rollback:
                self._rollback_weights = state.weights.copy()
                max_steps = min(max(elapsed // 4, _MIN_ROLLBACK_STEPS), _MAX_ROLLBACK_STEPS)
            else:
                if self.n_updates >= self._next_check:
                    self._whitening = self._estimate_safe_whitening(state) if state.n_stored[0] else self._whitening
                    # The interval grows, because the data distribution changes fastest early in training.
                    self._next_check = self.n_updates + min(max(7 * elapsed, _SAMPLE_SIZE), _MAX_CHECK_INTERVAL)
                max_steps = self._next_check - self.n_updates
        rule = rule._replace(kind=kernels.COUPLED, main_power=_FAST_POWER, whitening=self.whitening)
        return rule._replace(auxiliary_rate=self.tau, auxiliary_power=_SLOW_POWER), max_steps

    def _try_rollback(self, state: LearnerState, value_ratio: float) -> bool:
        if value_ratio <= _ROLLBACK_RATIO or not self._uses_rollback or not self._is_adaptive or self._is_one_hot:
            return False
        state.weights[:] = self._rollback_weights
        self._whitening, self._uses_rollback = self._estimate_safe_whitening(state), False
        self._on_data_change()
        if state.maxima[kernels.MAX_REWARD]:  # if all rewards are 0, Q* = 0 has no bias
            warnings.warn(
                f"the features are unstable at whitening=1, so CoupledQ lowered its whitening to {self.whitening:.3g}, "
                "which reduces the effective discount. Standardize the features, or use less correlated ones",
                stacklevel=5,
            )
        return True

    def _estimate_safe_whitening(self, state: LearnerState) -> float:
        if _SAMPLE_SIZE * self._encoding.n_actions * self.weights.size > _MAX_SAMPLE_ELEMENTS:
            return 0.0  # always safe
        n_stored = min(int(state.n_stored[0]), len(state.outcomes))
        rows = self._rng.choice(n_stored, min(n_stored, _SAMPLE_SIZE), replace=False)
        phi, next_phi = (compute_dense_features(self._encoding, state.codes[2 * rows + offset]) for offset in (0, 1))
        phi = phi[np.arange(len(rows)), state.outcomes[rows, kernels.ACTION].astype(int)]
        next_phi[state.outcomes[rows, kernels.TERMINATED] != 0] = 0
        next_q = compute_q_values(self._encoding, state.codes[2 * rows + 1], state.weights[kernels.AUXILIARY :])
        squared_norms = (np.square(array).sum(axis=-1).max() for array in (phi, next_phi))
        scale = np.sqrt(max(1, state.maxima[kernels.MAX_SQUARED_NORM], *squared_norms))
        # The check uses gamma = 1, so the actual discount is its safety margin.
        return largest_whitening(phi / scale, next_phi / scale, next_actions=next_q.argmax(axis=1))
