"""A time limit on a user's function, which also ends a wait on a socket or a lock."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_errors: list[BaseException] = []


class _Expired(BaseException):
    """No `except Exception` in the function swallows it."""


@contextmanager
def time_limit(seconds: float | None, error: BaseException) -> Iterator[None]:
    """Raise `error` if the block outlasts it. Signals reach only the main thread, so only there."""
    if not seconds or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGALRM, _expire)
    _errors.append(error)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # again and again, against a bare except
        yield
    except _Expired:
        raise _errors[-1] from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        _errors.pop()


def cut_short(seconds: float, error: BaseException) -> None:
    """Replace the limit that is running, if any."""
    if _errors:
        _errors[-1] = error
        signal.setitimer(signal.ITIMER_REAL, seconds, 1)


def _expire(number: int, frame: Any) -> None:
    raise _Expired
