"""One model's engines on all the ranks, used as one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass

from torch import Tensor

from grpo.core import PerToken
from grpo.plans import EnginePlan
from grpo.ranks import Ranks
from grpo.sampling.embedded import EmbeddedSampler
from grpo.sampling.protocol import Completion, Reading, Request, Sampler
from grpo.sampling.vllm_sampler import VLLMSampler


@dataclass(frozen=True)
class Engines:
    """Every rank makes the same calls, and gets the whole result."""

    own: Sampler
    ranks: Ranks
    stride: int
    """One rank in so many has engines."""

    def sample(
        self,
        requests: Sequence[Request],
        temperature: float,
        top_p: float,
        on_group: Callable[[int, int], None] = lambda done, total: None,
    ) -> list[list[Completion]]:
        """`on_group` hears how far this rank is with its share."""

        def work(share: Sequence[Request]) -> list[list[Completion]]:
            finished: dict[int, list[Completion]] = {}
            for index, completions in self.own.sample(share, temperature, top_p) if share else ():
                finished[index] = completions
                on_group(len(finished), len(share))
            return [finished[index] for index in range(len(share))]

        return self.ranks.spread(work, requests, self.stride)

    def read(self, readings: Sequence[Reading]) -> list[PerToken]:
        return self.ranks.spread(self.own.read, readings, self.stride)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self.own.load_weights(weights, version)

    def sleep(self) -> None:
        self.own.sleep()


@contextmanager
def open_engines(
    plan: EnginePlan,
    end_ids: frozenset[int],
    ranks: Ranks,
    on_death: Callable[[str], None] = lambda cause: None,
) -> Iterator[Engines]:
    with open_sampler(plan, end_ids, ranks, on_death) as own:
        yield Engines(own, ranks, ranks.local_count if plan.gpus else 1)


def open_sampler(
    plan: EnginePlan,
    end_ids: frozenset[int],
    ranks: Ranks,
    on_death: Callable[[str], None] = lambda cause: None,
) -> AbstractContextManager[Sampler]:
    """This rank's part. A node's first rank drives all the engines that have their own GPUs."""
    if plan.kind == "torch":
        return closing(EmbeddedSampler(plan, end_ids, ranks.device))
    gpus = (plan.gpus if ranks.local_index == 0 else ()) if plan.gpus else (ranks.local_index,)
    size = plan.tensor_parallel
    engines = [gpus[first : first + size] for first in range(0, len(gpus), size)]
    return closing(VLLMSampler(plan, end_ids, ranks.device, engines, on_death))
