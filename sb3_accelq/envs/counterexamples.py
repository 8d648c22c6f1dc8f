"""The two MDPs of Carvalho, Melo and Santos on which linear Q-learning diverges."""

import numpy as np

from sb3_accelq.envs.finite import FiniteMDPEnv


class Counterexample(FiniteMDPEnv):
    """An MDP whose rewards are all 0, so that Q* = 0. Its attributes are defaults for the linear learners.

    :ivar features: (S, A, K) feature table
    :ivar initial_weights: (K,) initial weights
    :ivar behavior: (A,) action probabilities of the behavior policy
    """

    features: np.ndarray
    initial_weights: np.ndarray
    behavior: np.ndarray


class ThetaTwoThetaEnv(Counterexample):
    """Two equally likely initial states, one action that leads to the second, and one feature with values 1/2 and 1."""

    def __init__(self) -> None:
        super().__init__([[[0, 1]], [[0, 1]]], np.zeros((2, 1)), [0.5, 0.5])
        self.features = np.array([[[0.5]], [[1.0]]])
        self.initial_weights = np.ones(1)
        self.behavior = np.ones(1)


class StarEnv(Counterexample):
    """Baird's star. Action 0 (solid) leads to state 6, action 1 (dotted) to one of the other six."""

    def __init__(self) -> None:
        outer_states = np.append(np.full(6, 1 / 6), 0)
        transitions = np.zeros((7, 2, 7))
        transitions[:, 0, 6], transitions[:, 1] = 1, outer_states
        super().__init__(transitions, np.zeros((7, 2)), outer_states)
        features = np.zeros((7, 2, 15))
        features[:, 0, :7] = np.diag([2, 2, 2, 2, 2, 2, 1])
        features[:, 0, 7] = [1, 1, 1, 1, 1, 1, 2]
        features[:, 1, 8:] = np.eye(7)
        self.features = features / np.sqrt(5)
        self.initial_weights = np.ones(15)
        self.initial_weights[6] = 10
        self.behavior = np.array([1 / 6, 5 / 6])
