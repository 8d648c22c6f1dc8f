"""Selection of the fastest learner that can run a policy."""

import threading

from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.dqn.learners.eager import TorchLearner
from sb3_accelq.dqn.learners.fused.learner import FusedLearner
from sb3_accelq.dqn.learners.graph import GraphLearner
from sb3_accelq.dqn.learners.requirements import UnsupportedError

BUILD_LOCK = threading.RLock()  # weights are initialized from torch's global generator, and a new learner moves them
# From both of these sizes on, torch's matrix products are as fast as the kernels on one thread, and faster on several.
LARGE_BATCH, LARGE_LAYER = 512, 1024 * 1024


def create_learner(policy: DQNPolicy, batch_size: int) -> Learner:
    """Create the fastest learner for a policy.

    :param policy: the policy
    :param batch_size: transitions in one gradient step
    :return: the learner
    """
    try:
        if policy.device.type == "cuda":
            return GraphLearner(policy)
        # The kernels skip zero inputs and an image's background, so the first layer doesn't count.
        layers = [module for module in policy.q_net.modules() if isinstance(module, nn.Linear)][1:]
        if batch_size >= LARGE_BATCH and any(layer.weight.numel() >= LARGE_LAYER for layer in layers):
            return TorchLearner(policy, "it is faster for batches and layers of this size")
        return FusedLearner(policy)
    except UnsupportedError as error:
        return TorchLearner(policy, str(error))
