"""Dividing each device's memory between the learner and the engines, before any weights load.

A training device has two phases. While it samples, the engines' caches take all that the learner's
state leaves. While it updates, the engines sleep and activations take their place.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from grpo.footprint import Footprint
from grpo.learning.settings import LearnerSettings
from grpo.machine import GB, Machine
from grpo.placement import Wanted, check_gpus, choose_engine, choose_zero_stage
from grpo.plans import ZERO_BUCKET, Adapter, EnginePlan, LearnerPlan

_OPTIMIZER_BYTES = 16  # fp32 master weight, gradient and Adam's two moments
# Allowances on a GPU: for fragments; the learner's context, NCCL and the head's logits; an engine's
# context and graphs, which stay while it sleeps; and its activations and logits.
_USABLE = 0.95
_LEARNER_ALLOWANCE, _ASLEEP_ALLOWANCE, _AWAKE_ALLOWANCE = 3 * GB, 2 * GB, 4 * GB
_MOST_ROWS = 512
_CACHE_BLOCK = 128  # vLLM counts in blocks of up to this many tokens, and reserves one

_Uses = dict[str, int]


@dataclass(frozen=True)
class Phase:
    """What one kind of device holds at one time."""

    name: str
    uses: _Uses
    capacity: int

    @property
    def spare(self) -> int:
        return self.capacity - sum(self.uses.values())

    def __str__(self) -> str:
        parts = " + ".join(f"{use} {size / GB:.1f}" for use, size in self.uses.items() if size)
        total = sum(self.uses.values())
        return f"{self.name}: {parts} = {total / GB:.1f} of {self.capacity / GB:.1f} GB"


@dataclass(frozen=True)
class MemoryPlan:
    machine: Machine
    learner: LearnerPlan
    engines: list[EnginePlan]
    phases: list[Phase]

    @property
    def fits(self) -> bool:
        return all(phase.spare >= 0 for phase in self.phases)

    def __str__(self) -> str:
        learner, ranks = self.learner, self.machine.ranks.count
        precision = "bf16" if learner.dtype == torch.bfloat16 else "fp32"
        sharding = f", {ranks} x ZeRO-{learner.zero_stage}" if learner.zero_stage else ""
        lines = [
            f"learner  {precision} on {self.machine.device_name}{sharding}, micro-batches of "
            f"{learner.micro_batch_tokens:,} tokens, {_recomputation(learner)}",
            *(f"engine   {_described(engine)}" for engine in self.engines),
            *(f"memory   {phase}" for phase in self.phases),
        ]
        return "\n".join(lines)


def plan_memory(
    machine: Machine,
    model: str,
    settings: LearnerSettings,
    *,
    context: int,
    reference: bool,
    engines: Sequence[Wanted] = (),
) -> MemoryPlan:
    """For sequences of up to `context` tokens. The plan may not fit: then it holds the least."""
    bf16 = machine.native_bf16 if settings.precision == "auto" else settings.precision == "bf16"
    dtype = torch.bfloat16 if bf16 else torch.float32
    footprint, stage = Footprint.of(model, dtype), choose_zero_stage(machine, settings)
    check_gpus(machine, engines)
    capacity = _capacity(machine, engines)
    held, offloaded = _learner_state(machine, footprint, settings, stage, reference)

    sized = [_Engine(machine, wanted, dtype, settings, capacity) for wanted in engines]
    sharing = [engine for engine in sized if not engine.plan.gpus]
    awake = Phase("sampling", held | {"engine": sum(each.awake for each in sharing)}, capacity)
    least_caches = sum(engine.plan.cache_bytes for engine in sharing)
    for engine in sized:
        shared = (awake.spare - least_caches) // max(1, len(sharing))
        engine.grow_cache(engine.own_phase().spare if engine.plan.gpus else shared)
    caches = sum(engine.plan.cache_bytes for engine in sharing)

    idle = {"engine": sum(engine.asleep for engine in sharing)}
    buffers = {"buffers": _buffers(footprint, settings, stage)}
    updating = Phase("updating", held | idle | buffers, capacity)
    learner, activations = _plan_learner(
        machine, footprint, settings, LearnerPlan(dtype, stage, 0, 0), updating.spare, context
    )
    phases = [
        *([replace(awake, uses=awake.uses | {"cache": caches})] if sharing else []),
        replace(updating, uses=updating.uses | {"activations": activations}),
        *(engine.own_phase() for engine in sized if engine.plan.gpus),
    ]
    parked = sum(engine.weights for engine in sharing if engine.on_gpu)
    if machine.host_bytes and offloaded + parked:
        ranks = machine.ranks.local_count
        uses = {"offloaded": offloaded * ranks, "sleeping engines": parked * ranks}
        phases.append(Phase("on the host", uses, machine.host_bytes))
    return MemoryPlan(machine, learner, [engine.plan for engine in sized], phases)


def _capacity(machine: Machine, engines: Sequence[Wanted]) -> int:
    if machine.gpus:
        return int(_USABLE * machine.device_bytes)
    apart = sum(len(wanted.settings.gpus) for wanted in engines)
    return machine.device_bytes // (machine.ranks.local_count + apart)


def _learner_state(
    machine: Machine, footprint: Footprint, settings: LearnerSettings, stage: int, reference: bool
) -> tuple[_Uses, int]:
    """What each rank always holds on its device, and the bytes that it has offloaded."""
    if settings.lora:
        trained, copies = footprint.adapter_parameters(settings.lora.rank), 1
    else:  # on one device, fp32 weights are their own masters
        trained, copies = footprint.parameters, reference + bool(stage or footprint.width < 4)
    state = {
        "weights": copies * footprint.weight_bytes // (machine.ranks.count if stage == 3 else 1),
        "optimiser": trained * _OPTIMIZER_BYTES // machine.ranks.count,
        "overhead": _LEARNER_ALLOWANCE if machine.gpus else 0,
    }
    moved = {"none": [], "optimizer": ["optimiser"], "all": ["optimiser", "weights"]}
    offloaded = sum(state.pop(use) for use in moved[settings.offload]) if machine.gpus else 0
    if offloaded:  # the host has a second fp32 gradient
        offloaded += 4 * trained // machine.ranks.count
    return state, offloaded


def _buffers(footprint: Footprint, settings: LearnerSettings, stage: int) -> int:
    head = footprint.head_parameters * footprint.width
    head_gradient = 0 if settings.lora else head
    if not stage:
        return head_gradient
    # The head, gathered; its gradient, with the copies made to exchange it; and the buckets.
    return head + 4 * head_gradient + 16 * min(ZERO_BUCKET, footprint.parameters)


def _plan_learner(
    machine: Machine,
    footprint: Footprint,
    settings: LearnerSettings,
    plan: LearnerPlan,
    room: int,
    context: int,
) -> tuple[LearnerPlan, int]:
    """Fill in the token budgets. Also returns the most bytes of activations."""
    # Kept activations refer to the gathered weights, and so keep those too.
    pinned = footprint.weight_bytes if plan.zero_stage == 3 else 0
    storable = max(0, room - pinned) // 2 // footprint.stored_token  # half, as it is an estimate
    stored = {"auto": storable, True: 0, False: 2**62}[settings.gradient_checkpointing]
    # On a GPU: large enough to keep it busy, and if possible small enough not to recompute.
    # Failing that, the larger it is, the less often ZeRO-3 gathers the weights.
    affordable = storable if storable >= 4096 else room // 2 // footprint.recomputed_token
    usual = min(max(affordable, 4096), 16384) if machine.gpus else 2048
    micro_batch = settings.micro_batch_tokens or usual
    longest = max(micro_batch, context)
    kept = min(stored, longest) * footprint.stored_token + pinned if stored else 0
    plan = replace(plan, micro_batch_tokens=micro_batch, stored_tokens=stored)
    return plan, max(kept, longest * footprint.recomputed_token)


class _Engine:
    """An engine's plan in the making. It starts with a cache for one longest sequence."""

    def __init__(
        self,
        machine: Machine,
        wanted: Wanted,
        dtype: torch.dtype,
        train: LearnerSettings,
        capacity: int,
    ) -> None:
        footprint, settings = Footprint.of(wanted.model, dtype), wanted.settings
        lora = train.lora if wanted.trained else None
        adapter = Adapter(lora.rank, lora.alpha) if lora else None
        kind, split = choose_engine(machine, wanted, footprint, adapter), settings.tensor_parallel
        self.machine, self.capacity = machine, capacity
        self.on_gpu = kind == "vllm" and bool(machine.gpus)
        # On a CPU, the embedded sampler's copy of the unadapted weights shares the same memory.
        copies = 2 if adapter and kind == "torch" and not machine.gpus else 1
        self.weights = copies * footprint.weight_bytes // split
        self.awake = self.weights + (_AWAKE_ALLOWANCE if self.on_gpu else 0)
        self.token = footprint.cached_token // min(split, footprint.shape.num_key_value_heads)
        engines = len(settings.gpus) // split * machine.ranks.nodes or machine.ranks.count
        self.plan = EnginePlan(
            model=wanted.model,
            kind=kind,
            dtype=dtype,
            context=wanted.context,
            rows=min(_MOST_ROWS, -(-wanted.groups // engines) * wanted.group_size),
            cache_tokens=0,
            cache_bytes=0,
            share=0.0,
            gpus=settings.gpus,
            tensor_parallel=split,
            adapter=adapter,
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
        share = min(_USABLE, (self.weights + size) / self.machine.device_bytes)
        self.plan = replace(self.plan, cache_tokens=tokens, cache_bytes=size, share=share)

    def own_phase(self) -> Phase:
        uses = {"engine": self.awake, "cache": self.plan.cache_bytes}
        return Phase(f"on each of GPUs {list(self.plan.gpus)}", uses, self.capacity)


def _recomputation(plan: LearnerPlan) -> str:
    if plan.stored_tokens >= 2**62:
        return "never recomputed"
    return f"recomputed above {plan.stored_tokens:,}" if plan.stored_tokens else "all recomputed"


def _described(plan: EnginePlan) -> str:
    name = "vllm" if plan.kind == "vllm" else "torch (embedded)"
    place = "beside the learner"
    if plan.gpus:
        engines = len(plan.gpus) // plan.tensor_parallel
        place = f"{engines} x {plan.tensor_parallel} on GPUs {list(plan.gpus)}"
    return f"{name}, {place}, with a cache of {plan.cache_tokens:,} tokens"
