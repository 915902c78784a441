"""The sampler that drives vLLM engines, each in a process of its own.

In the trainer's process an engine would reseed torch, take over its threads and its process group,
and be the only one able to sleep.
"""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from threading import Thread
from typing import Any, cast

import torch
from torch import Tensor

from grpo.core import PerToken
from grpo.errors import RunError
from grpo.plans import EnginePlan
from grpo.processes import import_path, python_module
from grpo.sampling.bucket import SharedMemory
from grpo.sampling.protocol import Completion, Finished, Reading, Request, Sampler

_LOG_LINES = 25
# An engine is no rank of the run. The allocator's expandable segments would break its sleep.
_NOT_INHERITED = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_"),
    *("TORCHELASTIC_", "ACCELERATE_", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
)
_DEFAULTS = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it is compiled at the start, and takes no seeds
}
_FIXED = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_RELOAD_MODE": "layerwise",  # the other mode wants the whole model in one bucket
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


class VLLMSampler(Sampler):
    """Deals requests out to its engines. With none, it only walks through the weights it is sent.

    The engines end with the thread that started them. `on_death` hears at once, from another
    thread, of one that dies; otherwise the next call raises.
    """

    def __init__(
        self,
        plan: EnginePlan,
        end_ids: frozenset[int],
        device: torch.device,
        gpus_of_engines: Sequence[Sequence[int]],
        on_death: Callable[[str], None] = lambda cause: None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__()
        self._memory, self._sleeps = SharedMemory(), plan.sleeps
        self._all_threads = 0  # while they are split
        self._shares_cores = device.type == "cpu" and not plan.gpus
        self._engines = [
            _Process(plan.model, gpus, device, self._finish, on_death) for gpus in gpus_of_engines
        ]
        try:
            meanwhile()
            torch.cuda.empty_cache()
            self._call("open", plan, end_ids, device.type)
        except BaseException:
            self.close()
            raise

    def read(self, readings: Sequence[Reading]) -> list[PerToken]:
        self._use_temperature(1.0)
        numbered = self._number(readings)
        results: Finished = {}
        self._deal("start_reading", numbered)
        while waiting := numbered.keys() - results.keys():
            results |= self.collect(waiting)
        return [cast(PerToken, results[ticket][0]) for ticket in numbered]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        if not self._engines:
            for _ in weights:  # a sharded learner needs every rank to gather each of them
                pass
            return
        self._wake("weights")
        for bucket in self._memory.buckets(weights):
            self._call("load", bucket)
        self._call("commit", version)

    def sleep(self) -> None:
        if self._sleeps:
            self._call("sleep")

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """On a CPU each side takes half the threads. With more, they would wait for each other."""
        threads = torch.get_num_threads()
        if self._shares_cores and self._unfinished and threads > 1:
            self._call("use_threads", threads // 2)
            torch.set_num_threads(threads - threads // 2)
            self._all_threads = threads
            self.check_on_background()
        try:
            yield
        finally:
            self._take_threads_back()

    def check_on_background(self) -> None:
        if self._all_threads:
            self._advance(0)
            if not self._unfinished:
                self._take_threads_back()

    def _take_threads_back(self) -> None:
        if threads := self._all_threads:
            self._all_threads = 0
            torch.set_num_threads(threads)
            for engine in self._engines:
                engine.send("use_threads", threads)

    def close(self) -> None:
        for engine in self._engines:
            engine.stop()
        self._memory.close()

    def _start(self, requests: Mapping[int, Request], top_p: float, urgent: bool) -> None:
        self._deal("start", requests, self._temperature, top_p, urgent)

    def _advance(self, patience: float | None) -> None:
        while ready := cast(list[_Process], wait(cast(Any, self._engines), patience)):
            for engine in ready:
                engine.receive()
            patience = 0

    def _deal(self, method: str, work: Mapping[int, Any], *arguments: Any) -> None:
        self._wake("weights", "kv_cache")
        for place, engine in enumerate(self._engines):
            share = [pair for pair in work.items() if pair[0] % len(self._engines) == place]
            engine.send(method, share, *arguments)

    def _wake(self, *parts: str) -> None:
        if self._sleeps:
            torch.cuda.empty_cache()  # what the learner has freed is still held by this process
            self._call("wake", parts)

    def _call(self, method: str, *arguments: Any) -> None:
        for engine in self._engines:
            engine.send(method, *arguments)
        for engine in self._engines:
            engine.wait_until_done()


class _Process:
    """It answers each command with None, and between answers sends the groups that finish."""

    def __init__(
        self,
        model: str,
        gpus: Sequence[int],
        device: torch.device,
        on_finish: Callable[[int, list[Completion]], None],
        on_death: Callable[[str], None],
    ) -> None:
        self._on_finish = on_finish
        self._name = f"the vLLM engine of {model}"
        if rank := os.environ.get("RANK"):
            self._name += f" on rank {rank}"
        self._stopped, self._unanswered = False, 0
        self._scratch = tempfile.TemporaryDirectory(prefix="grpo", ignore_cleanup_errors=True)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*python_module("grpo.sampling.vllm_main"), str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=_environment(gpus, device) | {"TMPDIR": self._scratch.name},
                start_new_session=True,  # Ctrl-C is for the trainer to act on
            )
        Thread(target=self._watch, args=(on_death,), daemon=True).start()

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, method: str, *arguments: Any) -> None:
        self._unanswered += 1
        with suppress(OSError):  # the answer will be missed
            self._connection.send((method, arguments))

    def receive(self) -> None:
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            raise RunError(self._cause_of_death()) from None
        if message is None:
            self._unanswered -= 1
        else:
            self._on_finish(*message)

    def wait_until_done(self) -> None:
        while self._unanswered:
            self.receive()

    def stop(self) -> None:
        self._stopped = True
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()
        self._scratch.cleanup()

    def _watch(self, on_death: Callable[[str], None]) -> None:
        self._process.wait()
        with suppress(ValueError, OSError):  # stop() closed the log meanwhile
            if not self._stopped:
                on_death(self._cause_of_death())

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "failed"
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), 2**14, max(0, size - 2**14)).decode(errors="replace")
        lines = tail.splitlines()[-_LOG_LINES:]
        return "\n".join([f"{self._name} {how}{'. Its last output:' if lines else ''}", *lines])


def _environment(gpus: Sequence[int], device: torch.device) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    # Engines that compile at the same time would write over each other's files.
    caches = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser()
    cache = str(caches / f"rank{os.environ.get('RANK', 0)}-{device.type}{gpus[0]}")
    own = {"PYTHONPATH": import_path(), "VLLM_CACHE_ROOT": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus]
        own["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    else:
        own["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // len(gpus)))
    return _DEFAULTS | inherited | _FIXED | own
