"""An estimate of a run's memory, made from the model's shape before any weights are fetched."""

from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from grpo.errors import UserError
from grpo.hardware import choose_device, choose_dtype, describe, total_memory
from grpo.learning.settings import LearnerSettings
from grpo.models import head_size, load_architecture
from grpo.shapes import published_shape

GB = 10**9
_OPTIMIZER_BYTES = 16  # fp32 master weight, gradient and Adam's two moments


@dataclass(frozen=True)
class MemoryPlan:
    device: torch.device
    dtype: torch.dtype
    total_bytes: int
    needed_bytes: int
    """Every copy of the weights, the optimiser, and room for the longest response."""
    micro_batch_tokens: int
    stored_tokens: int
    """The largest micro-batch that keeps its activations. A larger one recomputes them."""
    cache_tokens: int
    """How many tokens the sampler may cache at once."""

    def __str__(self) -> str:
        precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        return (
            f"{precision} on {describe(self.device)}, needing at least "
            f"{self.needed_bytes / GB:.1f} of its {self.total_bytes / GB:.0f} GB"
        )

    def check(self, model: str) -> None:
        if self.needed_bytes > self.total_bytes:
            raise UserError(
                f"training {model} needs about {self.needed_bytes / GB:.0f} GB of memory, and "
                f"{describe(self.device)} has {self.total_bytes / GB:.0f} GB. Choose a smaller "
                "model, train an adapter (train.lora.rank=16) or lower rollout.max_tokens. "
                "To see the method work on any machine, run the demo: `make demo` or `grpo demo`."
            )


def plan_memory(
    model: str, settings: LearnerSettings, *, max_tokens: int, reference: bool
) -> MemoryPlan:
    device = choose_device()
    dtype = choose_dtype(settings.precision, device)
    shape = published_shape(model) or load_architecture(model)
    layers, width = shape.num_hidden_layers, dtype.itemsize
    queries = shape.num_attention_heads * head_size(shape)
    keys = shape.num_key_value_heads * head_size(shape)

    parameters = _count_parameters(shape)
    if settings.lora:
        sides = 7 * shape.hidden_size + 3 * shape.intermediate_size + 2 * (queries + keys)
        trained, copies = settings.lora.rank * sides * layers, 2
    else:
        # The sampler's, the reference, and the learner's unless that is the master itself.
        trained, copies = parameters, 1 + reference + (dtype != torch.float32)
    weights = parameters * copies * width + trained * _OPTIMIZER_BYTES

    # Bytes a token. The norms work in fp32 whatever the precision.
    layer = width * (4 * shape.intermediate_size + 4 * shape.hidden_size + 4 * queries)
    layer += 8 * shape.hidden_size
    recomputed = 2 * layer + layers * width * shape.hidden_size
    cached = layers * 2 * keys * width

    total = total_memory(device)
    # The sampler and the learner take turns in this room. The rest is for fragments and scratch.
    room = max(0, total - weights) // 2
    storable = room // (layers * layer)
    # On a GPU: large enough to keep it busy, and if possible small enough not to recompute.
    usual = min(max(storable, 4096), 16384) if device.type == "cuda" else 2048
    micro_batch = settings.micro_batch_tokens or usual
    longest = max(micro_batch, min(max_tokens, shape.max_position_embeddings))
    per_token = layers * layer if settings.gradient_checkpointing is False else recomputed
    stored = {"auto": storable, True: 0, False: 2**62}
    return MemoryPlan(
        device=device,
        dtype=dtype,
        total_bytes=total,
        needed_bytes=weights + longest * max(per_token, cached),
        micro_batch_tokens=micro_batch,
        stored_tokens=stored[settings.gradient_checkpointing],
        cache_tokens=room // cached,
    )


def _count_parameters(shape: PreTrainedConfig) -> int:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(shape).num_parameters()
