"""Makes Ctrl-C, and a job scheduler's notice to save or stop, wait until weights and state are whole again."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` spends microseconds on enums in each call.
import ctypes
import signal
import threading
from typing import Any

_HELD = [int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
#: Python knows only its own handlers. One that C code has put in front, as `faulthandler` does, is kept through this.
_sigaction = ctypes.PyDLL(None).sigaction if hasattr(signal, "pthread_sigmask") else lambda *_: 0
_Action = ctypes.c_char * 256


class Uninterrupted:
    """A context after which Python's handlers run. A signal that comes twice is let through, in case the work hangs."""

    def __enter__(self) -> None:
        self._waiting: dict[int, Any] = {}
        held = _HELD if threading.current_thread() is threading.main_thread() else ()  # Handlers run only there.
        self._handlers = {number: handler for number in held if callable(handler := _signal.getsignal(number))}
        self._actions = {number: _Action() for number in self._handlers}
        for number, action in self._actions.items():
            _sigaction(number, None, action)
            _signal.signal(number, self._hold)

    def _hold(self, number: int, frame: Any) -> None:
        if number in self._waiting:
            self._handlers[number](number, self._waiting.pop(number))
        else:
            self._waiting[number] = frame

    def __exit__(self, *_: object) -> None:
        for number, handler in reversed(self._handlers.items()):  # Ctrl-C is held first, and let go last.
            _signal.signal(number, handler)
            _sigaction(number, self._actions[number], None)
        while self._waiting:
            number, frame = self._waiting.popitem()
            self._handlers[number](number, frame)
