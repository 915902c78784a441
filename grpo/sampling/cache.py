"""The embedded sampler's key-value cache, plugged into transformers as an attention function."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import PreTrainedModel

from grpo.models import head_size


def capacity_for(length: int) -> int:
    """Room for `length` tokens and some more, so that the cache is seldom moved."""
    return (length + length // 16) // 64 * 64 + 64


class KeyValueCache:
    """A row for each running response, written in place.

    Running rows stay at the front with little spare room, so that attention reads one dense
    block and spends nothing on responses that have ended.
    """

    def __init__(self, model: PreTrainedModel, rows: int, capacity: int) -> None:
        config = model.config
        shape = (2, rows, config.num_key_value_heads, capacity, head_size(config))
        self.layers = [  # [keys or values, row, head, position, head size]
            torch.zeros(shape, dtype=model.dtype, device=model.device)
            for _ in range(config.num_hidden_layers)
        ]
        self.capacity = capacity

    def resize(self, rows: int, capacity: int) -> None:
        for index, layer in enumerate(self.layers):  # one by one: never two whole caches
            self.layers[index] = pad(layer[:, :rows], (0, 0, 0, capacity - self.capacity))
        self.capacity = capacity

    def move_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        for layer in self.layers:
            for source, target in moves:
                layer[:, target] = layer[:, source]


def causal_attention(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    # Expanded by hand: in fp32, CUDA has no linear-memory kernel for grouped heads.
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)


class Prefill:
    """Attention over one prompt, whose keys and values go to every row that continues it."""

    def __init__(self, cache: KeyValueCache, rows: slice) -> None:
        self.cache, self.rows = cache, rows

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.cache.layers[layer][:, self.rows, :, : key.shape[2]] = torch.stack([key, value])
        return causal_attention(layer, query, key, value)


class Decode:
    """Attention for one new token in each of the first rows, at that row's position."""

    def __init__(self, cache: KeyValueCache, positions: Tensor) -> None:
        self.cache, self.positions = cache, positions
        self.rows = torch.arange(len(positions), device=positions.device)
        unwritten = torch.arange(cache.capacity, device=positions.device) > positions[:, None]
        self.mask = torch.where(unwritten, -torch.inf, 0.0).to(cache.layers[0].dtype)[:, None, None]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, _, size = query.shape
        keys, values = self.cache.layers[layer][:, :rows]
        keys[self.rows, :, self.positions] = key[:, :, 0]
        values[self.rows, :, self.positions] = value[:, :, 0]
        # Heads that share a key pose as its several queries, so the cache is read only once.
        query = query.reshape(rows, keys.shape[1], -1, size)
        if query.is_cuda:
            output = scaled_dot_product_attention(query, keys, values, self.mask)
        else:  # twice as fast as torch's fused CPU kernel at these shapes
            output = torch.add(self.mask, query @ keys.mT, alpha=size**-0.5).softmax(-1) @ values
        return output.reshape(rows, 1, heads, size)
