"""The resources of one `learn`, `train` or `fit` call."""

from contextlib import ExitStack

from sb3_accelq.dqn.collection.collector import TransitionCollector
from sb3_accelq.interrupts import SignalGuard

CHANGE_CHECK_INTERVAL = 32  # `train()` calls between checks of the torch objects, if no user code runs in between

# The callbacks of these packages use a model only through its methods, such as `predict` and `save`.
_KNOWN_PACKAGES = ("stable_baselines3.", "sb3_contrib.", "rl_zoo3.", "sb3_accelq.")


def is_known_callback(callback: object) -> bool:
    """Check that a callback and its children cannot see the weights while a worker thread is changing them.

    :param callback: the argument of `learn`
    :return: False if any of them is a function, or an instance of the user's own class
    """
    if callback is None or isinstance(callback, list):
        return all(map(is_known_callback, callback or ()))
    children = (getattr(callback, name, None) for name in ("callbacks", "callback", "callback_on_new_best"))
    return type(callback).__module__.startswith(_KNOWN_PACKAGES) and all(map(is_known_callback, children))


class Session(ExitStack):
    """Defers signals while it is entered, and undoes on exit whatever was pushed onto it.

    :param is_collecting: whether the env is stepped
    :param has_user_hooks: whether a callback or an overridden method can run between steps
    """

    has_unknown_hooks: bool  # whether one of those may touch the torch objects other than through the model's methods

    def __init__(self, is_collecting: bool, has_user_hooks: bool) -> None:
        super().__init__()
        self.is_collecting, self.has_user_hooks, self.train_call_count = is_collecting, has_user_hooks, 0
        self.has_unknown_hooks = has_user_hooks
        self.collector: TransitionCollector | None = None
        self.episode_returns: list[float] = []  # kept only for a verbose run
        self.guard = self.enter_context(SignalGuard())
        self.callback(self.close_collector)

    def close_collector(self) -> None:
        """Close and drop the collector, if there is one."""
        collector, self.collector = self.collector, None
        if collector is not None:
            collector.close()

    def is_change_check_due(self) -> bool:
        """Count a `train()` call. Even without a callback, an env or another thread may modify the model.

        :return: whether to check the policy and the optimizer for modifications
        """
        self.train_call_count += 1
        return self.has_unknown_hooks or self.train_call_count % CHANGE_CHECK_INTERVAL == 1
