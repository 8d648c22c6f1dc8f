"""Off-policy evaluation: what a log says about a policy, compared to the controller that produced the log."""

from sb3_accelq.dqn.offline.evaluation.evaluate import evaluate_policy_offline
from sb3_accelq.dqn.offline.evaluation.report import OfflineReport

__all__ = ["OfflineReport", "evaluate_policy_offline"]
