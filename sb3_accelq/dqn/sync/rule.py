"""The interface of a target update."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from stable_baselines3.dqn.policies import DQNPolicy

from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.replay import Batch


class TargetUpdateContext(NamedTuple):
    """The data that a rule may use.

    :param sample_batch: samples that many transitions uniformly, with encoded actions
    :param compute_residual: computes the current target network's mean absolute Bellman residual on a batch
    :param trained_count: transitions trained on since the previous target update
    :param max_reward: the largest absolute reward so far
    :param gamma: the discount factor
    """

    sample_batch: Callable[[int], Batch]
    compute_residual: Callable[[Batch], float]
    trained_count: int
    max_reward: float
    gamma: float


class Rule(ABC):
    """A target update, which is created from the model's options at each use. A stateless rule overrides only `update`.

    Its state can be of any type, and is saved under the key `saved_as`.
    """

    saved_as: ClassVar[str] = ""
    needs_training: ClassVar[bool] = True  # whether to skip the update if the online network has not changed

    @property
    def samples_batches(self) -> bool:
        """Whether `update` uses its context. If not, it can be deferred until a worker thread's steps have ended."""
        return True

    @abstractmethod
    def update(self, learner: Learner, state: Any, context: TargetUpdateContext, /) -> Any:
        """Set the target network's parameters.

        :param learner: gives access to both networks
        :param state: the current state
        :param context: the data that the rule may use
        :return: the next state
        """

    def validate_policy(self, policy: DQNPolicy) -> None:  # noqa: B027
        """Raise `ValueError` if the rule does not support a policy.

        :param policy: the model's policy
        """

    def start(self) -> Any:
        """Create the initial state.

        :return: the state
        """
        return None

    def reset_history(self, state: Any) -> Any:
        """Respond to the user's replacing the weights.

        :param state: the current state
        :return: the state without what belonged to the previous weights
        """
        return self.start()

    def rescale(self, state: Any, slices: list[slice], factor: float) -> Any:
        """Respond to a rescaling of both networks' last layer.

        :param state: the current state
        :param slices: the parts of the flat parameters that were multiplied
        :param factor: their factor
        :return: the corresponding state
        """
        return state

    def get_metrics(self, state: Any) -> dict[str, float]:
        """Get the values to log.

        :param state: the current state
        :return: values by their logger key
        """
        return {}

    def state_dict(self, state: Any) -> Any:
        """Export a state for a saved model.

        :param state: the current state
        :return: plain data and NumPy arrays
        """
        return state

    def load_state_dict(self, saved: Any) -> Any:
        """Invert `state_dict`.

        :param saved: its result
        :return: the state
        """
        return saved
