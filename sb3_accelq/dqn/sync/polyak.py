"""DQN's own target update."""

from dataclasses import dataclass

from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.dqn.sync.rule import Rule, TargetUpdateContext


@dataclass
class PolyakUpdate(Rule):
    """Moves the target network toward the online network.

    :param tau: step size; 1 copies the weights
    """

    tau: float
    needs_training = False

    def update(self, learner: Learner, state: None, context: TargetUpdateContext) -> None:
        """See `Rule.update`."""
        learner.polyak(self.tau)
