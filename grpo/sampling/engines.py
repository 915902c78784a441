"""Starting the engines that a plan places on this rank."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing

from grpo.plans import EnginePlan
from grpo.ranks import Ranks
from grpo.sampling.embedded import EmbeddedSampler
from grpo.sampling.protocol import Sampler
from grpo.sampling.vllm_sampler import VLLMSampler


def open_sampler(
    plan: EnginePlan,
    end_ids: frozenset[int],
    ranks: Ranks,
    on_death: Callable[[str], None] = lambda cause: None,
) -> AbstractContextManager[Sampler]:
    if plan.kind == "torch":
        return closing(EmbeddedSampler(plan, end_ids, ranks.device))
    engines: list[tuple[int, ...]] = [(ranks.local_index,)] if not plan.gpus else []
    if ranks.index % sampling_stride(plan, ranks) == 0:
        size = plan.tensor_parallel
        engines += [plan.gpus[first : first + size] for first in range(0, len(plan.gpus), size)]
    return closing(VLLMSampler(plan, end_ids, ranks.device, engines, on_death))


def sampling_stride(plan: EnginePlan, ranks: Ranks) -> int:
    """One rank in so many samples: a node's first drives all the engines on their own GPUs."""
    return ranks.local_count if plan.gpus else 1
