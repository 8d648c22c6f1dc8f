"""A value head that is trained by classification (HL-Gauss: Imani and White, 2018; Farebrother et al., 2024)."""

from types import ModuleType

import numpy as np
import torch as th

from sb3_accelq.dqn.array_ops import Array
from sb3_accelq.dqn.networks.normalization import ValueTransform
from sb3_accelq.dqn.networks.value_heads import ValueHead
from sb3_accelq.spaces.actions import ActionEncoder

# These constants are part of the saved format. The atoms are in units of the value scale: evenly spaced near 0,
# geometrically at typical returns, and sparsely from there to 20,000.
ATOM_COUNT = 48
_POSITIONS = np.linspace(-1, 1, ATOM_COUNT)
_EXPONENTS = 3.6 * _POSITIONS + 7 * _POSITIONS**5
ATOMS = np.sinh(_EXPONENTS)
PRIOR_LOGITS = -2 * abs(_EXPONENTS)  # so that the outer atoms add no noise to the mean
MIN_LOGIT = -30.0  # relative to the largest; smaller probabilities would give denormal gradients
TARGET_STD = 0.75  # in atoms
MAX_SCALE_GROWTH = 32  # the atoms cover the returns until the value scale is too small by this factor


def _create_tables() -> dict[str, np.ndarray]:
    indices = np.arange(ATOM_COUNT)
    distances = abs(indices[:, None] - indices) / TARGET_STD
    histograms = np.exp(-(distances**2) / 2) * (distances < 5)
    histograms /= histograms.sum(1, keepdims=True)
    # The atoms are unevenly spaced, so a histogram's mean is not its central atom.
    tables = {"atoms": ATOMS, "prior": PRIOR_LOGITS, "histograms": histograms, "means": histograms @ ATOMS}
    return {name: table.astype(np.float32) for name, table in tables.items()}


_TABLES = _create_tables()


class CategoricalHead(ValueHead):
    """Each Q-value is the mean of a softmax over `ATOMS`. The logits are dueling, with the state's as the last group.

    :param action_encoder: must have a single discrete branch
    """

    requires_exact_rescale = False  # scaling the logits moves the values to about 0, where most are in the new unit

    def __init__(self, action_encoder: ActionEncoder) -> None:
        if action_encoder.n_branches > 1 or action_encoder.is_continuous:
            raise ValueError("CategoricalHead supports neither action branches nor continuous actions")
        super().__init__(action_encoder)
        for name, table in _TABLES.items():
            self.register_buffer(name, th.tensor(table), persistent=False)

    @property
    def output_size(self) -> int:
        """`ATOM_COUNT` logits for each Q-value, and for the state."""
        return (self.action_encoder.n_values + 1) * ATOM_COUNT

    def decode(self, outputs: Array) -> Array:
        """See `ValueHead.decode`."""
        return self._compute_means(_compute_softmax(self._compute_logits(outputs)))

    def backpropagate(self, grad_q: Array, outputs: Array) -> Array:
        """See `ValueHead.backpropagate`."""
        probabilities = _compute_softmax(self._compute_logits(outputs))
        deviations = self._get_table("atoms", outputs) - self._compute_means(probabilities)[..., None]
        return _backpropagate_logits(grad_q[..., None] * probabilities * deviations)

    def compute_loss_gradient(self, outputs: Array, actions: Array, errors: Array, weights: Array) -> Array:
        """Differentiate the weighted mean cross-entropy with the histograms of the TD targets."""
        xp, logits = _get_library(outputs), self._compute_logits(outputs)
        is_taken = (xp.arange(logits.shape[1], device=outputs.device) == actions)[..., None]
        probabilities = _compute_softmax((logits * is_taken).sum(1))
        histograms = self.encode_targets(self._compute_means(probabilities) - errors)
        gradient = (probabilities - histograms) * (weights[:, None] / len(weights))
        return _backpropagate_logits(gradient[:, None] * is_taken)

    def encode_targets(self, targets: Array) -> Array:
        """Interpolate between two Gaussian histograms, so that the mean is exactly the target.

        :param targets: (batch_size,), clipped to the range of the histograms' means
        :return: (batch_size, ATOM_COUNT) probabilities
        """
        xp, means = _get_library(targets), self._get_table("means", targets)
        ramps = ((targets[:, None] - means[:-1]) / (means[1:] - means[:-1])).clip(0, 1)
        shares = xp.concatenate([1 - ramps[:, :1], ramps[:, :-1] - ramps[:, 1:], ramps[:, -1:]], 1)
        return shares @ self._get_table("histograms", targets)

    def select_value_scale(
        self, transform: ValueTransform, estimate: float, is_calibrated: bool, rewards: np.ndarray
    ) -> float:
        """Select the atoms' unit. It rarely changes, because no change to the logits could preserve the Q-values."""
        if rewards.any() and not (transform.offset_rate or transform.link_scale):
            # Unlike `estimate`, the size of a reward doesn't depend on how rare rewards are at first.
            magnitudes = abs(rewards.astype(float))
            estimate = max(estimate, float(magnitudes @ magnitudes / magnitudes.sum()))
        return transform.scale if is_calibrated and estimate < MAX_SCALE_GROWTH * transform.scale else estimate

    def _compute_logits(self, outputs: Array) -> Array:
        groups = outputs.reshape(-1, self.action_encoder.n_values + 1, ATOM_COUNT)
        advantages = groups[:, :-1]
        return advantages + (groups[:, -1] - advantages.mean(1) + self._get_table("prior", outputs))[:, None]

    def _compute_means(self, probabilities: Array) -> Array:
        return probabilities @ self._get_table("atoms", probabilities)

    def _get_table(self, name: str, like: Array) -> Array:
        return _TABLES[name] if isinstance(like, np.ndarray) else getattr(self, name).to(like)


def _get_library(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else th


def _compute_softmax(logits: Array) -> Array:
    xp = _get_library(logits)
    exponentials = xp.exp((logits - xp.amax(logits, -1)[..., None]).clip(MIN_LOGIT))
    return exponentials / exponentials.sum(-1)[..., None]


def _backpropagate_logits(grad_logits: Array) -> Array:
    total = grad_logits.sum(1)[:, None]
    groups = _get_library(total).concatenate([grad_logits - total / grad_logits.shape[1], total], 1)
    return groups.reshape(len(groups), -1)
