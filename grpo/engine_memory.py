"""The memory of one engine: its weights, its allowances, and a cache that takes what is left."""

from dataclasses import replace

import torch

from grpo.footprint import Footprint
from grpo.hardware import repacks_weights
from grpo.learning.settings import LearnerSettings
from grpo.machine import GB, USABLE, Machine
from grpo.placement import Wanted, choose_engine
from grpo.plans import Adapter, EnginePlan

# On a GPU: vLLM's context and graphs, which stay while it sleeps; and those with its activations.
_ASLEEP_ALLOWANCE, _AWAKE_ALLOWANCE = 2 * GB, 4 * GB
_MOST_ROWS = 512
_CACHE_BLOCK = 128  # vLLM counts in blocks of up to this many tokens, and reserves one


class EngineMemory:
    """An engine's plan in the making. It starts with a cache for one longest sequence."""

    def __init__(
        self,
        machine: Machine,
        wanted: Wanted,
        dtype: torch.dtype,
        train: LearnerSettings,
        stays_awake: bool,
        lag: int,
    ) -> None:
        footprint, settings = Footprint.of(wanted.model, dtype), wanted.settings
        lora = train.lora if wanted.trained else None
        adapter = Adapter(lora.rank, lora.alpha) if lora else None
        kind, split = choose_engine(machine, wanted, footprint, adapter), settings.tensor_parallel
        self.machine = machine
        self.on_gpu = kind == "vllm" and bool(machine.gpus)
        copies = 1
        if kind == "torch" and not machine.gpus:  # it keeps the unadapted and the repacked too
            copies += bool(adapter) + repacks_weights(torch.device("cpu"), dtype)
        self.weights = copies * footprint.weight_bytes // split
        self.awake = self.weights + (_AWAKE_ALLOWANCE if self.on_gpu else 0)
        self.token = footprint.cached_token // min(split, footprint.shape.num_key_value_heads)
        engines = len(settings.gpus) // split * machine.ranks.nodes or machine.ranks.count
        self.plan = EnginePlan(
            model=wanted.model,
            kind=kind,
            dtype=dtype,
            context=wanted.context,
            rows=min(_MOST_ROWS, -(-wanted.groups // engines) * wanted.group_size * (1 + lag)),
            cache_tokens=0,
            cache_bytes=0,
            share=0.0,
            gpus=settings.gpus,
            tensor_parallel=split,
            adapter=adapter,
            sleeps=not (stays_awake or settings.gpus),
            lag=lag,
        )
        self.grow_cache(0)

    @property
    def asleep(self) -> int:
        if self.on_gpu:
            return _ASLEEP_ALLOWANCE
        return self.weights + (self.plan.cache_bytes if self.plan.kind == "vllm" else 0)

    def grow_cache(self, spare: int) -> None:
        # The embedded sampler moves its cache as it grows, and on a CPU vLLM never gives it back.
        taken = 1 if self.on_gpu else 0.5 if self.plan.kind == "torch" else 0.25
        longest = self.plan.context + self.plan.context // 16 + 2 * _CACHE_BLOCK
        tokens = min(longest + int(taken * max(0, spare)) // self.token, self.plan.rows * longest)
        size = tokens * self.token
        share = min(USABLE, (self.weights + size) / self.machine.device_bytes)
        self.plan = replace(self.plan, cache_tokens=tokens, cache_bytes=size, share=share)


def describe(plan: EnginePlan) -> str:
    name = "vllm" if plan.kind == "vllm" else "torch (embedded)"
    place = "on each rank's device"
    if plan.gpus:
        engines = len(plan.gpus) // plan.tensor_parallel
        place = f"{engines} x {plan.tensor_parallel} on GPUs {list(plan.gpus)}"
    return f"{name}, {place}, with a cache of {plan.cache_tokens:,} tokens"
