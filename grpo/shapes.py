"""A model's shape. Those of the papers' models are known without a network."""

from transformers import AutoConfig, PreTrainedConfig

from grpo.models import load_architecture

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
    "max_position_embeddings",
)
_R1 = "deepseek-ai/DeepSeek-R1-Distill-Qwen"
_SHAPES = {
    f"{_R1}-1.5B": ("qwen2", 1536, 8960, 28, 12, 2, 151936, False, 131072),
    f"{_R1}-7B": ("qwen2", 3584, 18944, 28, 28, 4, 152064, False, 131072),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", 3584, 18944, 28, 28, 4, 152064, False, 32768),
    "Qwen/Qwen2.5-32B-Instruct": ("qwen2", 5120, 27648, 64, 40, 8, 152064, False, 32768),
    "Qwen/Qwen3-4B": ("qwen3", 2560, 9728, 36, 32, 8, 151936, True, 40960),
    "Qwen/Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8, 151936, False, 40960),
}


def is_published(name: str) -> bool:
    return name in _SHAPES


def shape_of(name: str) -> PreTrainedConfig:
    if not is_published(name):
        return load_architecture(name)
    model_type, *sizes = _SHAPES[name]
    return AutoConfig.for_model(model_type, head_dim=128, **dict(zip(_FIELDS, sizes, strict=True)))
