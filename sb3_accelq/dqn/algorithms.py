"""The papers' algorithms: `FastDQN` with other defaults and another target update."""

from functools import partial
from typing import Any

from stable_baselines3.common.type_aliases import GymEnv

from sb3_accelq.dqn.arguments import bind_config
from sb3_accelq.dqn.config import CoupledConfig, HeavyBallConfig, NesterovConfig
from sb3_accelq.dqn.defaults import select_defaults
from sb3_accelq.dqn.fast_dqn import FastDQN
from sb3_accelq.dqn.policies import PolicyClass
from sb3_accelq.dqn.sync.coupled import CoupledUpdate
from sb3_accelq.dqn.sync.momentum import MomentumUpdate
from sb3_accelq.dqn.sync.rule import Rule


def _bind_defaults(frequent_sync: dict[str, Any], rare_sync: dict[str, Any], needs_linear_head: bool = False) -> Any:
    return staticmethod(partial(select_defaults, frequent_sync, rare_sync, needs_linear_head))


@bind_config(HeavyBallConfig)
class HBPAQL(FastDQN):
    """DQN with heavy-ball momentum on the target network (Weng, Xiong and Zhang, eq. 20)."""

    get_default_settings = _bind_defaults(
        {"tau": 0.05, "beta2": 0.5, "target_update_interval": 8}, {"tau": 0.9, "beta2": 0.2}
    )

    def __init__(self, policy: str | PolicyClass, env: GymEnv | str, *args: Any, **kwargs: Any) -> None:
        super().__init__(policy, env, *args, **kwargs)  # each class needs its own signature

    def sync_rule(self) -> Rule:
        """See `FastDQN.sync_rule`."""
        return MomentumUpdate(self.tau, 0.0, self.beta2, self.safeguard)


@bind_config(NesterovConfig)
class NesPAQL(FastDQN):
    """DQN with Nesterov momentum on the target network (Weng, Xiong and Zhang, eq. 20)."""

    get_default_settings = _bind_defaults(
        {"tau": 0.05, "beta1": 0.25, "beta2": 0.25, "target_update_interval": 8},
        {"tau": 0.9, "beta1": 0.2, "beta2": 0.2},
    )

    def __init__(self, policy: str | PolicyClass, env: GymEnv | str, *args: Any, **kwargs: Any) -> None:
        super().__init__(policy, env, *args, **kwargs)

    def sync_rule(self) -> Rule:
        """See `FastDQN.sync_rule`."""
        return MomentumUpdate(self.tau, self.beta1, self.beta2, self.safeguard)


@bind_config(CoupledConfig)
class CQL(FastDQN):
    """Coupled Q-learning (Carvalho, Melo and Santos), extended to deep networks. Not Conservative Q-learning.

    At each target update the hidden layers are Polyak-averaged, and the last layer u moves toward
    `(w S + (1 - w) I)^-1 S v`, where v is the online last layer, S the covariance of its inputs and w the whitening.
    The paper's convergence proof covers linear features only.
    """

    get_default_settings = _bind_defaults(
        {"tau": 0.5, "target_update_interval": 48}, {"tau": 0.5}, needs_linear_head=True
    )

    def __init__(self, policy: str | PolicyClass, env: GymEnv | str, *args: Any, **kwargs: Any) -> None:
        super().__init__(policy, env, *args, **kwargs)

    def sync_rule(self) -> Rule:
        """See `FastDQN.sync_rule`."""
        return CoupledUpdate(self.tau, self.whitening)
