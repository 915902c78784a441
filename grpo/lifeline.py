"""A socket from each rank to the main one, so that a failure anywhere ends the run everywhere.

A launcher watches only its own node, and a rank that is sampling, or waiting in NCCL, would not
notice for many minutes. The kernel closes a dead process's socket and probes a silent machine's,
so a rank that is merely busy is never taken for dead.
"""

import atexit
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from threading import Thread

from grpo.errors import RunError, UserError
from grpo.processes import die_with_launcher, exit_at_once
from grpo.ranks import Ranks
from grpo.watchdog import INTERRUPTED, Watchdog

_FINISHED = "finished"
# A machine that is silent for 15 + 5 x 5 seconds is gone.
_PROBING = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 5}


_current: ContextVar[Watchdog | None] = ContextVar("watchdog", default=None)


@contextmanager
def together(ranks: Ranks) -> Iterator[Watchdog]:
    """A block that all the ranks enter, and that fails on all if it fails on one. It may nest."""
    if watchdog := _current.get():
        yield watchdog
        return
    die_with_launcher()
    with Watchdog() as watchdog, _lifeline(ranks, watchdog) if ranks.count > 1 else nullcontext():
        outside = _current.set(watchdog)
        try:
            yield watchdog
        finally:
            _current.reset(outside)


@contextmanager
def _lifeline(ranks: Ranks, watchdog: Watchdog) -> Iterator[None]:
    with ExitStack() as sockets:
        peers = {rank: sockets.enter_context(peer) for rank, peer in _connect(ranks).items()}

        def tell_peers(message: str) -> None:
            """The first message is the last."""
            for peer in peers.values():
                with suppress(OSError):
                    peer.sendall(message.encode(errors="replace"))
                    peer.shutdown(socket.SHUT_WR)

        watchdog.listeners.append(tell_peers)
        for rank, peer in peers.items():
            Thread(target=_listen, args=(rank, peer, watchdog), daemon=True).start()
        try:
            yield
            ranks.wait_for_all()
        except BaseException as error:
            cause = str(error) if isinstance(error, UserError | RunError) else repr(error)
            interrupted = isinstance(error, KeyboardInterrupt)
            tell_peers(INTERRUPTED if interrupted else f"rank {ranks.index} stopped: {cause}")
            atexit.register(exit_at_once, 1)  # an orderly exit would wait in NCCL for the others
            raise
        tell_peers(_FINISHED)


def _connect(ranks: Ranks) -> dict[int, socket.socket]:
    no_address = ("", 0)
    if not ranks.is_main:
        to_main = socket.create_connection(ranks.gather(no_address)[0])
        ranks.gather(to_main.getsockname())
        return {0: to_main}
    with socket.create_server((ranks.address, 0), backlog=ranks.count) as server:
        ranks.gather(server.getsockname())
        expected = {address: rank for rank, address in enumerate(ranks.gather(no_address)) if rank}
        peers: dict[int, socket.socket] = {}
        while len(peers) < len(expected):
            peer, address = server.accept()
            if address in expected:
                peers[expected[address]] = peer
        return peers


def _listen(rank: int, peer: socket.socket, watchdog: Watchdog) -> None:
    message = b""
    with suppress(OSError), peer.dup() as line:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _PROBING.items():
            line.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        message = line.makefile("rb").read()
    if (cause := message.decode(errors="replace")) != _FINISHED:
        watchdog.trip(cause or f"rank {rank} was killed, or its machine cannot be reached")
