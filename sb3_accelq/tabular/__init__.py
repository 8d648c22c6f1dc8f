"""Accelerated Q-learning for finite MDPs, from a model (`solve`) or from sampled episodes (`learn`)."""

from sb3_accelq.tabular.mdp import MDP
from sb3_accelq.tabular.model_free import learn
from sb3_accelq.tabular.solver import Solution, solve
from sb3_accelq.tabular.theory import approximation_bound, contraction_rate, satisfies_condition

__all__ = ["MDP", "Solution", "approximation_bound", "contraction_rate", "learn", "satisfies_condition", "solve"]
