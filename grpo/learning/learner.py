"""The policy under training. It scores tokens and follows the gradient of any loss on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from grpo.learning.attention import in_layers, tree_attention
from grpo.learning.head import score_targets
from grpo.learning.lora import add_adapters, export_merged, merged_weights
from grpo.learning.memory import MemoryPlan
from grpo.learning.optimizer import MasterOptimizer
from grpo.learning.packing import Example, Tree, pack
from grpo.learning.settings import LearnerSettings
from grpo.models import OWN_ATTENTION, load_model, no_progress_bars

E = TypeVar("E", bound=Example)


@dataclass(frozen=True)
class Scores:
    """What the model makes of one response. Each tensor is [response tokens], in fp32."""

    logprobs: Tensor
    entropy: Tensor
    reference_logprobs: Tensor | None = None


class Learner:
    def __init__(
        self,
        model: str,
        settings: LearnerSettings,
        plan: MemoryPlan,
        *,
        temperature: float = 1.0,
        reference: bool = False,
        seed: int = 0,
    ) -> None:
        """With `reference`, a loss also gets the starting model's log-probabilities."""
        self.name, self.plan, self.temperature = model, plan, temperature
        # Weights that will be trained load in fp32, to become the masters.
        stored = plan.dtype if settings.lora else torch.float32
        self.model = load_model(model, stored, plan.device, OWN_ATTENTION)
        for layer in self.model.model.layers:
            layer.forward = partial(_run_layer, layer.forward)
        self.adapted = add_adapters(self.model, settings.lora, seed) if settings.lora else None
        self.optimizer = MasterOptimizer(self.model, plan.dtype, settings)
        self.reference: PreTrainedModel | None = None
        if reference and self.adapted:
            self.reference = self.model
        elif reference:
            self.reference = load_model(model, plan.dtype, plan.device, OWN_ATTENTION)

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> list[Scores]:
        """Score responses under the current weights. The result is on the CPU."""
        scores: dict[int, Scores] = {}
        for tree in self._pack(examples):
            scored = [column.cpu() for column in self._forward(self.model, tree)]
            scores |= _by_example(examples, tree, scored)
        return [scores[index] for index in range(len(examples))]

    def accumulate(
        self, examples: Sequence[E], loss: Callable[[E, Scores], Tensor]
    ) -> tuple[float, list[Scores]]:
        """Add the gradient of the sum of the examples' losses. Returns that sum and the scores."""
        total = 0.0
        scores: dict[int, Scores] = {}
        for tree in self._pack(examples):
            reference = self._reference_logprobs(tree)
            scored = [*self._forward(self.model, tree), *reference]
            losses = [loss(examples[i], s) for i, s in _by_example(examples, tree, scored).items()]
            tree_loss = torch.stack(losses).sum()
            tree_loss.backward()
            total += tree_loss.item()
            scores |= _by_example(examples, tree, [column.detach().cpu() for column in scored])
        return total, [scores[index] for index in range(len(examples))]

    @torch.no_grad()
    def changed_weights(self) -> Iterator[tuple[str, Tensor]]:
        """What a sampler that began with the same model needs, under the plain model's names."""
        yield from merged_weights(self.model) if self.adapted else self.model.named_parameters()

    def export(self, folder: Path) -> None:
        """Save a model that plain transformers loads, in fp32."""
        with self.optimizer.masters_in_model(), no_progress_bars():
            if self.adapted:
                export_merged(self.adapted, self.name, folder)
            else:
                self.model.save_pretrained(folder)

    def _pack(self, examples: Sequence[Example]) -> Iterator[Tree]:
        return pack(examples, self.plan.micro_batch_tokens, self.plan.device)

    def _forward(self, model: PreTrainedModel, tree: Tree) -> tuple[Tensor, Tensor]:
        output = model.model(
            tree.token_ids[None],
            position_ids=tree.positions[None],
            use_cache=False,
            attend=in_layers(tree_attention(tree.branches, self.plan.dtype)),
            recompute=torch.is_grad_enabled() and len(tree.token_ids) > self.plan.stored_tokens,
        )
        hidden = output.last_hidden_state[0].index_select(0, tree.predictors)
        weight = model.lm_head.weight
        return score_targets(hidden, weight, tree.target_rows, tree.target_ids, self.temperature)

    @torch.no_grad()
    def _reference_logprobs(self, tree: Tree) -> list[Tensor]:
        if self.reference is None:
            return []
        with self.adapted.disable_adapter() if self.adapted else nullcontext():
            return [self._forward(self.reference, tree)[0]]


def _run_layer(forward: Callable, *args: Any, recompute: bool, **kwargs: Any) -> Tensor:
    """Gradient checkpointing that is decided for each micro-batch."""
    if recompute:
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
    return forward(*args, **kwargs)


def _by_example(
    examples: Sequence[Example], tree: Tree, columns: Sequence[Tensor]
) -> dict[int, Scores]:
    lengths = [len(examples[index].response_ids) for index in tree.members]
    rows = zip(tree.members, *(column.split(lengths) for column in columns), strict=True)
    return {index: Scores(*row) for index, *row in rows}
