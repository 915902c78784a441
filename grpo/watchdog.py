"""Ending a run from a thread that has seen one of its processes die."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Self

from grpo.console import complain
from grpo.errors import RunError

_NOTICE_SECONDS, _UNWIND_SECONDS = 1, 10


class Watchdog:
    """Once it is tripped, the `with` block ends in a `RunError` that gives the first cause."""

    def __init__(self) -> None:
        self.cause: str | None = None
        self.listeners: list[Callable[[str], None]] = []
        self._thread = threading.get_ident()
        self._lock, self._left = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._left.set()
        if self.cause:
            raise RunError(self.cause) from None

    def trip(self, cause: str) -> None:
        with self._lock:
            if self.cause or self._left.is_set():
                return
            self.cause = cause
        for listener in self.listeners:
            listener(cause)
        if self._left.wait(_NOTICE_SECONDS):  # it was talking to the dead process, and knows
            return
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread), ctypes.py_object(SystemExit)
        )
        if not self._left.wait(_UNWIND_SECONDS):  # no exception reaches a thread in a collective
            complain(cause)
            os._exit(1)
