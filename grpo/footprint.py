"""What a model's weights and tokens take up, from its shape alone."""

from dataclasses import dataclass
from functools import cached_property

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from grpo.models import head_size
from grpo.shapes import shape_of


@dataclass(frozen=True)
class Footprint:
    shape: PreTrainedConfig
    width: int
    """The bytes of one number."""

    @classmethod
    def of(cls, model: str, dtype: torch.dtype) -> "Footprint":
        return cls(shape_of(model), dtype.itemsize)

    @cached_property
    def parameters(self) -> int:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.shape).num_parameters()

    @property
    def weight_bytes(self) -> int:
        return self.parameters * self.width

    @property
    def head_parameters(self) -> int:
        return self.shape.vocab_size * self.shape.hidden_size

    def adapter_parameters(self, rank: int) -> int:
        sides = 7 * self.shape.hidden_size + 3 * self.shape.intermediate_size
        return rank * (sides + 2 * (self._queries + self._keys)) * self.shape.num_hidden_layers

    @property
    def cached_token(self) -> int:
        """The bytes of a token's keys and values."""
        return self.shape.num_hidden_layers * 2 * self._keys * self.width

    @property
    def stored_token(self) -> int:
        """The bytes of a token's activations, when all are kept for the backward pass."""
        return self.shape.num_hidden_layers * self._layer_token + self.shape.vocab_size * self.width

    @property
    def recomputed_token(self) -> int:
        """The same when only each layer's input is kept."""
        inputs = self.shape.num_hidden_layers * self.width * self.shape.hidden_size
        return inputs + 2 * self._layer_token

    @property
    def _layer_token(self) -> int:
        shape = self.shape
        working = 4 * (shape.intermediate_size + shape.hidden_size + self._queries)
        return self.width * working + 8 * shape.hidden_size  # the norms work in fp32

    @property
    def _queries(self) -> int:
        return self.shape.num_attention_heads * head_size(self.shape)

    @property
    def _keys(self) -> int:
        return self.shape.num_key_value_heads * head_size(self.shape)
