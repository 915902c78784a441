"""Choosing the next token."""

import torch
from torch import Tensor


def draw_tokens(
    logits: Tensor, uniforms: Tensor, temperature: float, top_p: float
) -> tuple[Tensor, Tensor]:
    """Each row's token and its log-probability, from that row's number in [0, 1).

    Inverting the distribution takes one random number a row, where `multinomial` takes one a
    word, and a row's draw does not depend on which others are in the batch.
    """
    probabilities = (logits.float() / temperature).softmax(-1)
    if top_p < 1:
        weights, order = probabilities.sort(descending=True)
        weights *= weights.cumsum(-1) - weights < top_p
        tokens = order.gather(-1, _invert(weights, uniforms))
    else:
        tokens = _invert(probabilities, uniforms)
    return tokens[:, 0], probabilities.gather(-1, tokens)[:, 0].log()


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    # In fp32 the running sum would round away the long tail of a large vocabulary.
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    if not cumulative[:, -1].isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    return torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
