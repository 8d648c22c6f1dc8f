"""Sampled sequences stay within trajectories and cover the buffer uniformly."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_accelq.replay import CompactReplayBuffer


def fill_buffer(step_count, rng):
    """Store 2 envs whose observation is 1000 * episode + step, in a ring of 20 rows."""
    buffer = CompactReplayBuffer(40, spaces.Box(0, 1e6, (1,)), spaces.Discrete(3), "cpu", n_envs=2, gamma=0.5)
    observations = np.array([[0.0], [500.0]])
    for _ in range(step_count):
        dones = rng.random(2) < 0.2
        infos = [{"TimeLimit.truncated": done and rng.random() < 0.5} for done in dones]
        buffer.add(observations, observations + 1, observations[:, 0] % 3, observations[:, 0], dones, infos)
        observations = observations + np.where(dones, 1000, 1)[:, None]
    return buffer


@pytest.mark.bounds
@pytest.mark.parametrize("step_count", [1, 3, 20, 47])
def test_sequences_continue_only_within_trajectories(step_count):
    buffer = fill_buffer(step_count, np.random.default_rng(step_count))
    count = 2 * buffer.size()
    batch = buffer.sample_sequences((np.arange(count) + 0.5) / count, 6, 2 * count)
    states = batch.rewards.reshape(6, count)
    np.testing.assert_array_equal(batch.continues[:-1], states[1:] == states[:-1] + 1)
    assert not batch.continues[-1].any()
    np.testing.assert_array_equal(batch.next_observations[:, 0], batch.rewards + 1)
    np.testing.assert_array_equal(batch.observations[:, 0], batch.rewards[: 2 * count])
    np.testing.assert_array_equal(batch.sequence_actions, batch.rewards % 3)
    for position in states:
        np.testing.assert_array_equal(np.sort(position), np.sort(buffer.rewards[: buffer.size()].ravel()))


def test_sequences_stop_before_unknown_next_mask():
    buffer = CompactReplayBuffer(4, spaces.Box(0, 9, (1,)), spaces.Discrete(2), "cpu")
    for step in range(3):
        buffer.add([[step]], [[step + 1]], [0], [0.0], [step == 2], [{"TimeLimit.truncated": step == 2}])
        buffer.set_masks(step, np.ones((1, 2), bool), np.full((1, 2), step < 2))
    batch = buffer.sample_sequences(np.zeros(1), 3, 3)
    assert batch.continues.ravel().tolist() == [1, 0, 0] and batch.weights.tolist() == [1, 1, 0]
