"""Linear-quadratic control from transitions (`fit`, `learn`) or from a known plant (`riccati`)."""

from sb3_accelq.lqr.rollouts import collect, learn
from sb3_accelq.lqr.solver import Solution, fit, riccati

__all__ = ["Solution", "collect", "fit", "learn", "riccati"]
