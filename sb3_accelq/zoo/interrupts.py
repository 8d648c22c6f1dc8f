"""Ctrl-C handling that lets a run save its model and exit."""

import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Self

from stable_baselines3.common.vec_env import SubprocVecEnv


class InterruptGuard:
    """Context manager that discards SIGINT while `interruptible` is False.

    Assigning the attribute is not a call, so unlike `signal.signal` it cannot itself be interrupted.

    :param interruptible: whether SIGINT initially reaches the previous handler
    """

    def __init__(self, interruptible: bool) -> None:
        self.interruptible = interruptible
        handler = signal.getsignal(signal.SIGINT)
        self._handler = handler if callable(handler) and threading.current_thread() is threading.main_thread() else None

    def __enter__(self) -> Self:
        if self._handler:
            signal.signal(signal.SIGINT, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self.interruptible and self._handler:
            self._handler(signal_number, frame)


class InterruptibleSubprocVecEnv(SubprocVecEnv):
    """A SubprocVecEnv that closes after an interrupt.

    SB3's `close` raises if a worker has died, and blocks on a result that an interrupted step has already received.
    """

    def close(self) -> None:
        """Close the workers, and terminate any that cannot be closed."""
        if not self.waiting:
            with suppress(EOFError, ConnectionError):
                super().close()
        self.closed = True
        for process, remote in zip(self.processes, self.remotes, strict=True):
            process.terminate()
            remote.close()
