"""Ending a run on SIGTERM or Ctrl-C, at a point where every rank can save it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from grpo.errors import Stopped
from grpo.ranks import Ranks
from grpo.time_limit import cut_short

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PATIENCE_SECONDS = 5  # with a reward that is running. A launcher allows 30 in all


@dataclass
class _State:
    listening: bool = False
    postponed: bool = False
    received: int | None = None


_state = _State()


@contextmanager
def listening() -> Iterator[None]:
    """Within it a signal takes effect at the next `check`. A second Ctrl-C takes effect at once."""
    handled = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, _receive) for number in handled}
    _state.listening, _state.postponed, _state.received = True, False, None
    try:
        yield
    finally:
        _state.listening = False
        for number, handler in previous.items():
            signal.signal(number, handler)
    if _state.received:
        raise Stopped(_state.received)


def check(ranks: Ranks) -> None:
    """Raise `Stopped` on every rank, if any has had a signal."""
    if _state.listening and not _state.postponed:
        ranks.raise_together(pending())


def pending() -> Stopped | None:
    """On this rank."""
    return Stopped(_state.received) if _state.listening and _state.received else None


def postpone(postponed: bool) -> None:
    """While the weights are between two steps, and could not be saved."""
    _state.postponed = postponed


def _receive(number: int, frame: Any) -> None:
    if _state.received and number == signal.SIGINT:
        raise KeyboardInterrupt
    _state.received = _state.received or number
    cut_short(_PATIENCE_SECONDS, Stopped(number))
