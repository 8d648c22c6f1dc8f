"""Imported once by the fork server, so that no run pays for imports or counts kernel loading as training time."""

from typing import Any

import torch._dynamo  # an optimizer imports it on first use

from sb3_accelq.experiments.compare import worker  # noqa: F401
from sb3_accelq.zoo import ALGORITHM_NAMES, registry

_ALGORITHMS: dict[str, Any] = registry.get_algorithms()  # imports the zoo
if not torch.cuda.is_available():  # a forked process cannot use its parent's CUDA context
    for _algo in ALGORITHM_NAMES:
        _ALGORITHMS[_algo]("MlpPolicy", "CartPole-v1", learning_starts=32, target_update_interval=32).learn(128)
