"""The course of epsilon across continued runs, and while rewards are rare."""

from typing import NamedTuple

from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import LinearSchedule


class ExplorationPlan(NamedTuple):
    """Fixes the length of the decay. SB3's is a fraction of the whole run, so extending a run would raise epsilon.

    :param fraction: the `exploration_fraction` that the plan was made for
    :param total_steps: length of the run as it was first planned
    """

    fraction: float
    total_steps: int

    def compute_rate(self, schedule: Schedule, step: int, reward_progress: float) -> float:
        """Compute epsilon.

        :param schedule: the model's `exploration_schedule`
        :param step: number of transitions so far
        :param reward_progress: fraction of `exploration_rewards` received, which bounds the decay's progress
        :return: epsilon
        """
        remaining = 1.0 - step / self.total_steps
        if reward_progress < 1:
            remaining = max(remaining, 1.0 - reward_progress * self.fraction)
        # With a fraction above 1 the decay continues, but a custom schedule expects no negative argument.
        return schedule(remaining if type(schedule) is LinearSchedule else max(remaining, 0.0))
