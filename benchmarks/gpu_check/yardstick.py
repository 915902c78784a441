"""Plain transformers, as the truth in fp32 and as the measure of honest rounding in bf16."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.gpu_check.bench import TEMPERATURE, Bench, Response, require

# Two results that each round as the yardstick does lie sqrt(2) yardsticks apart. This is twice
# that, for kernels that round in other places. A wrong mask or weight is off by far more.
SLACK = 3


def loss(response: Response, logprobs: Tensor) -> Tensor:
    """A policy gradient, with an advantage of either sign."""
    return (len(response.response_ids) % 4 - 1.5) * logprobs.sum()


def plain(
    bench: Bench, responses: Sequence[Response], dtype: torch.dtype, backward: bool = False
) -> tuple[Tensor, dict[str, Tensor]]:
    """The log-probabilities and the loss's gradient, taken one whole sequence at a time."""
    device = bench.ranks.device
    model = AutoModelForCausalLM.from_pretrained(bench.model, dtype=dtype).to(device)
    model.requires_grad_(backward)
    logprobs = []
    for response in responses:
        ids = torch.tensor([*response.prompt_ids, *response.response_ids], device=device)
        start = len(response.prompt_ids)
        logits = model(ids[None], use_cache=False).logits[0, start - 1 : -1].float()
        chosen = (logits / TEMPERATURE).log_softmax(1).gather(1, ids[start:, None])[:, 0]
        if backward:
            loss(response, chosen).backward()
        logprobs.append(chosen.detach().cpu())
    gradient = {name: weight.grad.cpu() for name, weight in model.named_parameters() if backward}
    return torch.cat(logprobs), gradient


def distance(first: Tensor, second: Tensor) -> float:
    """The root mean square of the differences."""
    return float((first.float() - second.float()).square().mean().sqrt())


def gradient_errors(
    gradient: Iterable[tuple[str, Tensor]], truth: Mapping[str, Tensor]
) -> dict[str, float]:
    """The relative error of each kind of weight. In one sum, large kinds would hide the rest."""
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2))
    for name, tensor in gradient:
        true = truth[name].to(tensor.device)
        squares = torch.stack([(tensor - true).square().sum(), true.square().sum()])
        sums[re.sub(r".*\d\.", "", name)] += squares.cpu()
    return {kind: float((error / size).sqrt()) for kind, (error, size) in sums.items()}


def judged(what: str, error: float, yardstick: float) -> str:
    line = f"{what}: off by {error:.2g}, where plain bf16 is off by {yardstick:.2g}"
    require(error <= SLACK * yardstick, line)
    return line
