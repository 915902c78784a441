"""The policy under training. It scores tokens and follows the gradient of any loss on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from grpo.learning.lora import adapter_name, add_adapters, export_merged
from grpo.learning.network import TreeNetwork
from grpo.learning.optimizer import MasterOptimizer, Optimizer
from grpo.learning.packing import Example, Tree, filler, pack
from grpo.learning.settings import LearnerSettings
from grpo.learning.zero import ZeroOptimizer, shard_frozen
from grpo.models import OWN_ATTENTION, load_model, no_progress_bars
from grpo.plans import LearnerPlan
from grpo.ranks import Ranks

E = TypeVar("E", bound=Example)
_Scored = tuple[list[int], list[Tensor]]  # a tree's members, and each column over its targets


@dataclass(frozen=True)
class Scores:
    """What the model makes of one response. Each tensor is [response tokens], in fp32."""

    logprobs: Tensor
    entropy: Tensor
    reference_logprobs: Tensor | None = None


class Learner:
    """With several ranks, all make the same calls, and get the same results from a share each."""

    def __init__(
        self,
        model: str,
        settings: LearnerSettings,
        plan: LearnerPlan,
        ranks: Ranks,
        *,
        temperature: float = 1.0,
        reference: bool = False,
        seed: int = 0,
    ) -> None:
        """With `reference`, a loss also gets the starting model's log-probabilities."""
        self.name, self.plan, self.ranks = model, plan, ranks
        # Weights that will be trained load as they were saved, to become the fp32 masters.
        self.model = load_model(model, plan.dtype if settings.lora else "auto", OWN_ATTENTION)
        self.adapted = add_adapters(self.model, settings.lora, seed) if settings.lora else None
        network = TreeNetwork(self.model, plan, temperature)
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        optimizer = ZeroOptimizer if plan.zero_stage else MasterOptimizer
        self.optimizer: Optimizer = optimizer(network, trained, settings, ranks)
        self.reference: Callable | None = None
        if reference and self.adapted:
            self.reference = self.optimizer.network
        elif reference:
            frozen = load_model(model, plan.dtype, OWN_ATTENTION).requires_grad_(False)
            network = TreeNetwork(frozen, plan, temperature)
            sharded = plan.zero_stage == 3
            self.reference = (
                shard_frozen(network, settings) if sharded else network.to(ranks.device)
            )

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> list[Scores]:
        """Score responses under the current weights. The result is on the CPU."""
        scored = [
            (tree.members, [column.cpu() for column in self.optimizer.network(tree=tree)])
            for tree in self._pack(examples)
        ]
        return self._of_all_ranks(examples, scored)

    def accumulate(
        self, examples: Sequence[E], loss: Callable[[E, Scores], Tensor]
    ) -> tuple[float, list[Scores]]:
        """Add the gradient of the sum of the examples' losses. Returns that sum and the scores."""
        total, scored = 0.0, []
        for tree in self._pack(examples) if examples else [filler(self.ranks.device)]:
            reference = self._reference_logprobs(tree)
            columns = [*self.optimizer.network(tree=tree), *reference]
            members = _by_example(examples, (tree.members, columns))
            losses = [loss(examples[index], scores) for index, scores in members.items()]
            tree_loss = torch.stack(losses).sum() if losses else 0 * columns[0].sum()
            self.optimizer.backward(tree_loss)
            total += tree_loss.item()
            scored.append((tree.members, [column.detach().cpu() for column in columns]))
        return sum(self.ranks.gather(total)), self._of_all_ranks(examples, scored)

    def changed_weights(self) -> Iterator[tuple[str, Tensor]]:
        """What a sampler that began with the same model needs. Each lasts until the next."""
        for name, tensor in self.optimizer.working_weights():
            yield adapter_name(name) if self.adapted else name, tensor

    def export(self, folder: Path) -> None:
        """Save a model that plain transformers loads, in fp32."""
        masters = self.optimizer.whole("weight")
        weights = {name: tensor.cpu() for name, tensor in masters if self.ranks.is_main}
        if not self.ranks.is_main:
            return
        with no_progress_bars():
            if self.adapted:
                export_merged(self.adapted, weights, self.name, folder)
            else:
                self.model.save_pretrained(folder, state_dict=weights)
                self.model.config.dtype = torch.float32  # it recorded the working copies'
                self.model.config.save_pretrained(folder)

    def _pack(self, examples: Sequence[Example]) -> Iterator[Tree]:
        ranks = self.ranks
        return pack(examples, self.plan.micro_batch_tokens, ranks.device, ranks.index, ranks.count)

    def _of_all_ranks(self, examples: Sequence[Example], own: list[_Scored]) -> list[Scores]:
        scores: dict[int, Scores] = {}
        for trees in self.ranks.gather(own):
            for scored in trees:
                scores |= _by_example(examples, scored)
        return [scores[index] for index in range(len(examples))]

    @torch.no_grad()
    def _reference_logprobs(self, tree: Tree) -> list[Tensor]:
        if self.reference is None:
            return []
        with self.adapted.disable_adapter() if self.adapted else nullcontext():
            return [self.reference(tree=tree)[0]]


def _by_example(examples: Sequence[Example], scored: _Scored) -> dict[int, Scores]:
    members, columns = scored
    if not members:
        return {}
    lengths = [len(examples[index].response_ids) for index in members]
    rows = zip(members, *(column.split(lengths) for column in columns), strict=True)
    return {index: Scores(*row) for index, *row in rows}
