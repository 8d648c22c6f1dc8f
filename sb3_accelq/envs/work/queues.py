"""Scheduling of one server over four queues, with a setup time of one step per tool change."""

import gymnasium as gym
import numpy as np

ARRIVAL_PROBABILITIES = (0.08, 0.1, 0.1, 0.1)
SERVICE_PROBABILITIES = (0.9, 0.6, 0.9, 0.7)
HOLDING_COSTS = (4e-4, 2e-4, 1e-4, 0.5e-4)  # per job and step
CAPACITY = 5
WAIT = len(ARRIVAL_PROBABILITIES)


class QueuesEnv(gym.Env):
    """Serve a non-empty queue, or wait. Each queued job has a holding cost, and arrivals at a full queue are dropped.

    The observation is a Dict of the queue `lengths` (4,) and the index of the mounted `tool`.
    An illegal action is treated as `WAIT`.
    """

    def __init__(self) -> None:
        lengths = gym.spaces.Box(0, CAPACITY, (WAIT,), np.float32)
        self.observation_space = gym.spaces.Dict(lengths=lengths, tool=gym.spaces.Discrete(WAIT))
        self.action_space = gym.spaces.Discrete(WAIT + 1)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        """Start an episode.

        :param seed: seed of the env's random number generator
        :param options: unused
        :return: the observation, a dict of lengths and tool, and an empty info dict
        """
        super().reset(seed=seed)
        self.lengths, self.tool = self.np_random.integers(3, size=WAIT).tolist(), 0
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        """Serve a queue for one step, then sample the arrivals.

        :param action: a queue index, or `WAIT`
        :return: the observation, the negative holding cost, terminated, truncated and an empty info dict
        """
        service_sample, *arrival_samples = self.np_random.random(WAIT + 1).tolist()
        if (queue := int(action)) != WAIT and self.lengths[queue]:
            self.lengths[queue] -= queue == self.tool and service_sample < SERVICE_PROBABILITIES[queue]
            self.tool = queue
        for queue, sample in enumerate(arrival_samples):
            self.lengths[queue] = min(self.lengths[queue] + (sample < ARRIVAL_PROBABILITIES[queue]), CAPACITY)
        cost = sum(length * cost for length, cost in zip(self.lengths, HOLDING_COSTS, strict=True))
        return self._get_observation(), -cost, False, False, {}

    def action_masks(self) -> np.ndarray:
        """Get the action mask of the current state.

        :return: (5,) booleans, true for non-empty queues and for `WAIT`
        """
        return np.array([*self.lengths, 1], bool)

    def _get_observation(self) -> dict[str, np.ndarray | int]:
        return {"lengths": np.array(self.lengths, np.float32), "tool": self.tool}
