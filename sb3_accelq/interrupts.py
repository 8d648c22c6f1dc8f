"""Deferral of signal handlers, so that Ctrl-C never interrupts a half-finished state change."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self, TypeVar

FORCE_DELAY = 1.0  # seconds after which a repeated SIGINT is handled at once
_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGVTALRM", "SIGPROF", "SIGXCPU", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]

Result = TypeVar("Result")


class SignalGuard:
    """Context manager that postpones Python signal handlers until `poll`, `call_interruptible` or its exit.

    It has no effect outside the main thread, which is the only one that runs signal handlers.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, float] = {}  # arrival time by signal number
        self.is_deferring = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._handle_signal)
        self.is_deferring = True
        return self

    def __exit__(self, *_: object) -> None:
        self.is_deferring = False
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._handle_signal:  # a callback may have installed its own
                signal.signal(number, handler)
        self.poll()

    def poll(self) -> None:
        """Run the handlers of the deferred signals. Call it where the state is consistent."""
        while self._pending:
            number, _ = self._pending.popitem()
            self._handlers[number](number, None)

    def call_interruptible(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call user code, which may block or rely on signals, without deferral.

        :param function: the function to call
        :param args: its positional arguments
        :return: its result
        """
        try:
            self.is_deferring = False
            if self._pending:
                self.poll()
            return function(*args)
        finally:
            self.is_deferring = True

    def call_deferred(self, function: Callable[[], None]) -> None:
        """Call a function with deferral, also from user code that runs without it.

        :param function: changes the model's state
        """
        if self.is_deferring or threading.current_thread() is not threading.main_thread():
            return function()
        try:
            self.is_deferring = True
            function()
        finally:
            self.is_deferring = False
        self.poll()

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if self.is_deferring:
            delay = time.monotonic() - self._pending.setdefault(number, time.monotonic())
            if number != signal.SIGINT or delay < FORCE_DELAY:
                return
        self._pending.pop(number, None)
        self._handlers[number](number, frame)
