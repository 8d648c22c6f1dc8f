"""Q-learning with linear features: plain, Greedy-GQ, and Coupled Q-learning (Carvalho, Melo and Santos)."""

from sb3_accelq.linear.features import FeatureFunction, FeatureTable, GaussianGrid, OneHot
from sb3_accelq.linear.learners import CoupledQ, GreedyGQ, QLearning
from sb3_accelq.linear.theory import error_bound, fixed_point
from sb3_accelq.linear.whitening import contraction_modulus, largest_whitening

__all__ = [
    "CoupledQ",
    "FeatureFunction",
    "FeatureTable",
    "GaussianGrid",
    "GreedyGQ",
    "OneHot",
    "QLearning",
    "contraction_modulus",
    "error_bound",
    "fixed_point",
    "largest_whitening",
]
