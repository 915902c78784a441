"""Training adapters in place of the weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor
from transformers import PreTrainedModel

from grpo.learning.settings import LoraSettings
from grpo.models import load_model


def add_adapters(model: PreTrainedModel, settings: LoraSettings, seed: int) -> Any:
    """Change `model` in place, and return peft's handle on it. The adapters start in fp32."""
    # No dropout: the sampler and the learner must see the same policy.
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return get_peft_model(model, config)


def merged_weights(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Each adapted weight as a new tensor. Merging in place would let the frozen ones drift."""
    for name, module in model.named_modules():
        if isinstance(module, LoraLinear):
            yield f"{name}.weight", module.weight.float() + module.get_delta_weight("default")


def export_merged(adapted: PeftModel, base: str, folder: Path) -> None:
    """Save the adapter in a folder of its own, and beside it a plain fp32 model that holds it."""
    adapted.save_pretrained(str(folder / "adapter"), save_embedding_layers=False)
    fresh = load_model(base, torch.float32, torch.device("cpu"))
    merged = PeftModel.from_pretrained(fresh, folder / "adapter", torch_device="cpu")
    merged.merge_and_unload().save_pretrained(folder)
