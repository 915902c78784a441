"""Training adapters in place of the weights."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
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
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return get_peft_model(model, config)


def adapter_name(parameter: str) -> str:
    """The name under which peft saves an adapter's weight, and engines look for it."""
    return parameter.replace(".default.", ".")


def export_merged(adapted: PeftModel, weights: dict[str, Tensor], base: str, folder: Path) -> None:
    """Save the adapter in a folder of its own, and beside it a plain fp32 model that holds it."""
    state = {f"base_model.model.{name}": tensor for name, tensor in weights.items()}
    adapted.save_pretrained(str(folder / "adapter"), state_dict=state, save_embedding_layers=False)
    fresh = load_model(base, torch.float32)
    merged = PeftModel.from_pretrained(fresh, folder / "adapter", torch_device="cpu")
    merged.merge_and_unload().save_pretrained(folder)
