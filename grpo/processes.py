"""Starting and ending processes, so that none outlives the run."""

import ctypes
import os
import signal
import sys
import time
from functools import cache
from pathlib import Path
from threading import Thread
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_SAVE = 600


def python_module(name: str) -> list[str]:
    """The command that runs one of our modules, with `import_path()` as its PYTHONPATH."""
    return [sys.executable, "-P", "-m", name]


def import_path() -> str:
    """This process's libraries without the user's folders, then the folder that holds grpo.

    That folder comes last because a checkout may hold the user's files too.
    """
    users = {Path.cwd(), Path(sys.argv[0]).resolve().parent}
    libraries = [entry for entry in sys.path if Path(entry).resolve() not in users]
    return os.pathsep.join([*libraries, str(Path(__file__).parents[1])])


def die_with_parent(by: int = signal.SIGKILL) -> None:
    """Have the kernel kill this process when the thread that started it ends, however it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by)


def leave_sigterm_to_parent() -> None:
    """A scheduler sends it to every process of a job. The trainer saves, then ends the others."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


@cache
def die_with_launcher() -> None:
    """A launcher that is killed outright would leave its ranks training, with nobody watching."""
    if under_launcher():
        die_with_parent(signal.SIGTERM)  # on which a run saves first
        Thread(target=_outlast_briefly, args=(os.getppid(),), daemon=True).start()


def _outlast_briefly(parent: int) -> None:
    """A process that hangs in a collective never handles the signal."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(_SECONDS_TO_SAVE)
    os._exit(1)


def under_launcher() -> bool:
    """Whether `accelerate launch` or torchrun started this process."""
    return "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def one_of_several_ranks() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def exit_at_once(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
