"""The shapes of the papers' models, so that their memory is known without a network."""

from transformers import AutoConfig, PreTrainedConfig

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
_SHAPES = {
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": ("qwen2", 1536, 8960, 28, 12, 2, 151936, False),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": ("qwen2", 3584, 18944, 28, 28, 4, 152064, False),
    "Qwen/Qwen3-4B": ("qwen3", 2560, 9728, 36, 32, 8, 151936, True),
    "Qwen/Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8, 151936, False),
}


def published_shape(name: str) -> PreTrainedConfig | None:
    if name not in _SHAPES:
        return None
    model_type, *sizes = _SHAPES[name]
    return AutoConfig.for_model(model_type, head_dim=128, **dict(zip(_FIELDS, sizes, strict=True)))
