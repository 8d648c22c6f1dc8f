"""Normalization of replay samples with VecNormalize.

A buffer stores raw values, so that the latest statistics apply. But the output of a wrapper around VecNormalize, such
as a frame stack, has no raw form. Such fields are stored normalized, and must not be normalized again.
"""

from typing import Any, cast

from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.vec_env import VecNormalize

OBSERVATIONS, REWARDS = "observations", "rewards"
_ATTRIBUTE = "stored_as_seen"  # pickled with any buffer, so the name is part of the saved format


def get_normalized_fields(buffer: BaseBuffer) -> tuple[str, ...]:
    """Get the fields that a buffer stores normalized.

    :param buffer: any replay buffer
    :return: a subset of (OBSERVATIONS, REWARDS)
    """
    return getattr(buffer, _ATTRIBUTE, ())


def set_normalized_fields(buffer: BaseBuffer, fields: tuple[str, ...]) -> None:
    """Record the fields that a buffer stores normalized.

    :param buffer: any replay buffer
    :param fields: a subset of (OBSERVATIONS, REWARDS)
    """
    setattr(buffer, _ATTRIBUTE, fields)


def get_sampling_normalizer(buffer: BaseBuffer, normalizer: VecNormalize | None) -> VecNormalize | None:
    """Restrict a normalizer to the fields that a buffer stores raw.

    :param buffer: any replay buffer
    :param normalizer: the env's VecNormalize, if any
    :return: the normalizer to apply to the buffer's samples
    """
    if normalizer is None or not (fields := get_normalized_fields(buffer)):
        return normalizer
    return cast(VecNormalize, _PartialNormalizer(normalizer, fields))


class _PartialNormalizer:
    def __init__(self, normalizer: VecNormalize, skipped_fields: tuple[str, ...]) -> None:
        self._normalizer = normalizer
        if OBSERVATIONS in skipped_fields:
            self.norm_obs, self.normalize_obs = False, lambda obs: obs
        if REWARDS in skipped_fields:
            self.norm_reward, self.normalize_reward = False, lambda reward: reward

    def __getattr__(self, name: str) -> Any:
        return getattr(self._normalizer, name)
