"""Preventive maintenance of a machine with rare, expensive breakdowns."""

import gymnasium as gym

RUN, SERVICE = range(2)
EARNINGS, SERVICE_COST, BREAKDOWN_COST = 100.0, 300.0, 10_000.0
WEAR_PROBABILITY = 0.3
BREAKDOWN_PROBABILITIES = (0.0, 0.0, 0.0, 0.001, 0.002, 0.008, 0.015, 0.02, 0.025, 0.03)  # indexed by wear
N_WEAR_LEVELS = len(BREAKDOWN_PROBABILITIES)


class MaintenanceEnv(gym.Env):
    """Run or service a machine. Running earns the same reward at any wear, but wear raises the breakdown probability.

    The observation is the wear level, from 0 to 9. A service or a breakdown resets it to 0.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Discrete(N_WEAR_LEVELS)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        """Start an episode.

        :param seed: seed of the env's random number generator
        :param options: unused
        :return: the observation, a random wear level, and an empty info dict
        """
        super().reset(seed=seed)
        self.wear = int(self.np_random.integers(N_WEAR_LEVELS))
        return self.wear, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        """Advance by one period.

        :param action: `RUN` or `SERVICE`
        :return: the observation, the earnings or negative cost, terminated, truncated and an empty info dict
        """
        breakdown_sample, wear_sample = self.np_random.random(2).tolist()
        if action == SERVICE:
            self.wear, reward = 0, -SERVICE_COST
        elif breakdown_sample < BREAKDOWN_PROBABILITIES[self.wear]:
            self.wear, reward = 0, -BREAKDOWN_COST
        else:
            self.wear, reward = min(self.wear + (wear_sample < WEAR_PROBABILITY), N_WEAR_LEVELS - 1), EARNINGS
        return self.wear, reward, False, False, {}
