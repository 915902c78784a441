"""Log-probabilities and exact entropy from hidden states, without tokens x vocabulary in memory.

The head goes through the vocabulary a slice at a time, with running sums for the softmax. Slicing
words rather than tokens writes each row of the weight's gradient only once.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# Logits held at once: within the cache on a CPU, enough to keep a GPU busy.
LOGITS_AT_ONCE = {"cpu": 2**21, "cuda": 2**27}
# exp(-50) is lost in any fp32 sum here, and on a CPU an exp that underflows is 15 times slower.
_NEGLIGIBLE = -50.0


def score_targets(
    hidden: Tensor, weight: Tensor, rows: Tensor, ids: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """For each target, the log-probability of `ids` after `hidden[rows]`, and the entropy there.

    Only the log-probabilities have a gradient.
    """
    return _ChunkedHead.apply(hidden, weight, rows, ids, temperature)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, ids: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        # With z = logit - peak, `total` is the sum of exp(z) and `moment` of z exp(z).
        peak = hidden.new_full((len(hidden),), -1e30, dtype=torch.float32)
        total, moment = torch.zeros_like(peak), torch.zeros_like(peak)
        chosen = peak.new_zeros(len(ids))
        for words, logits in _logit_slices(hidden, weight, temperature):
            columns, inside = _locate(ids, words)
            chosen += logits[rows, columns] * inside
            previous_peak, peak = peak, torch.maximum(peak, logits.amax(1))
            shift = previous_peak - peak
            exponentials = logits.sub_(peak[:, None]).clamp_(min=_NEGLIGIBLE).exp()
            moment = shift.exp() * (moment + shift * total) + logits.mul_(exponentials).sum(1)
            total = shift.exp() * total + exponentials.sum(1)
        normalizer = peak + total.log()
        entropy = (total.log() - moment / total)[rows]
        ctx.save_for_backward(hidden, weight, rows, ids, normalizer)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy)
        return chosen - normalizer[rows], entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, ids, normalizer = ctx.saved_tensors
        grad = grad / ctx.temperature
        row_grad = torch.zeros_like(normalizer).index_put_((rows,), -grad, accumulate=True)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for words, logits in _logit_slices(hidden, weight, ctx.temperature):
            # d logprob / d logit = (1 at the target) - probability
            probabilities = logits.sub_(normalizer[:, None]).clamp_(min=_NEGLIGIBLE).exp_()
            logit_grad = probabilities.mul_(row_grad[:, None])
            columns, inside = _locate(ids, words)
            logit_grad.index_put_((rows, columns), grad * inside, accumulate=True)
            logit_grad = logit_grad.to(hidden.dtype)
            hidden_grad += logit_grad @ weight[words]
            if weight_grad is not None:
                torch.mm(logit_grad.T, hidden, out=weight_grad[words])
        return hidden_grad.to(hidden.dtype), weight_grad, None, None, None


def _logit_slices(
    hidden: Tensor, weight: Tensor, temperature: float
) -> Iterator[tuple[slice, Tensor]]:
    width = max(1, LOGITS_AT_ONCE[hidden.device.type] // len(hidden) // 256) * 256
    for start in range(0, len(weight), width):
        words = slice(start, min(start + width, len(weight)))
        logits = (hidden @ weight[words].T).float()
        yield words, logits if temperature == 1 else logits.div_(temperature)


def _locate(ids: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """A valid column for each id, and whether it is in the slice. A GPU need not wait for it."""
    nearest = ids.clamp(words.start, words.stop - 1)
    return nearest - words.start, nearest == ids
