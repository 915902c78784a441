"""The policy under training. It scores tokens and follows the gradient of any loss on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby, islice
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from grpo.learning.lora import adapter_name, add_adapters, export_merged
from grpo.learning.network import TreeNetwork
from grpo.learning.optimizer import MasterOptimizer, Optimizer
from grpo.learning.scorer import Scorer, Scores, by_example, frozen_network
from grpo.learning.settings import LearnerSettings
from grpo.learning.zero import ZeroOptimizer, shard_frozen
from grpo.models import load_model, no_progress_bars
from grpo.plans import TRAINING_SLACK, LearnerPlan
from grpo.ranks import Ranks
from grpo.trees.packing import Example, Tree, count_nodes, filler

E = TypeVar("E", bound=Example)


class Learner(Scorer):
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
        self.name = model
        # Weights that will be trained load as they were saved, to become the fp32 masters.
        self.model = load_model(model, plan.dtype if settings.lora else "auto")
        self.adapted = add_adapters(self.model, settings.lora, seed) if settings.lora else None
        network = TreeNetwork(self.model, plan, temperature)
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        optimizer = ZeroOptimizer if plan.zero_stage else MasterOptimizer
        self.optimizer: Optimizer = optimizer(network, trained, settings, ranks)
        super().__init__(self.optimizer.network, plan, ranks)
        self.reference: Callable | None = None
        if reference and self.adapted:
            self.reference = self.network
        elif reference and plan.zero_stage == 3:
            self.reference = shard_frozen(frozen_network(model, plan, temperature), settings)
        elif reference:
            self.reference = frozen_network(model, plan, temperature).to(ranks.device)

    def accumulate(
        self, examples: Sequence[E], loss: Callable[[E, Scores], Tensor]
    ) -> tuple[float, list[Scores]]:
        """Add the gradient of the sum of the examples' losses. Returns that sum and the scores."""
        trees = self._pack(examples, TRAINING_SLACK) if examples else [filler(self.ranks.device)]
        return self._accumulate(
            examples, trees, lambda held: [loss(examples[i], scores) for i, scores in held.items()]
        )

    def accumulate_bundles(
        self, bundles: Sequence[Sequence[Example]], loss: Callable[[int, list[Scores]], Tensor]
    ) -> tuple[float, list[list[Scores]]]:
        """The same for a loss that needs a bundle's index and all its scores at once."""
        examples = [example for bundle in bundles for example in bundle]
        numbers = [number for number, bundle in enumerate(bundles) for _ in bundle]

        def losses(held: dict[int, Scores]) -> list[Tensor]:
            whole = groupby(sorted(held), key=numbers.__getitem__)
            return [loss(number, [held[index] for index in own]) for number, own in whole]

        total, scores = self._accumulate(examples, self._pack(examples, 1, numbers), losses)
        remaining = iter(scores)
        return total, [list(islice(remaining, len(bundle))) for bundle in bundles]

    def holds_at_once(self, examples: Sequence[Example]) -> bool:
        return count_nodes(examples) <= self.plan.micro_batch_tokens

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

    def close(self) -> None:
        """DeepSpeed's hooks would keep a sharded network in memory for good."""
        for network in {self.network, self.reference}:
            if network and hasattr(network, "destroy"):
                network.destroy()

    def _accumulate(
        self,
        examples: Sequence[Example],
        trees: Iterable[Tree],
        losses_of: Callable[[dict[int, Scores]], list[Tensor]],
    ) -> tuple[float, list[Scores]]:
        totals, scored = [], []
        for tree in trees:
            reference = self._reference_logprobs(tree)
            columns = [*self.network(tree=tree), *reference]
            losses = losses_of(by_example(examples, (tree.members, columns)))
            tree_loss = torch.stack(losses).sum() if losses else 0 * columns[0].sum()
            self.optimizer.backward(tree_loss)
            totals.append(tree_loss.detach())
            scored.append((tree.members, [column.detach() for column in columns]))
        total = sum(self.ranks.gather(sum(map(float, totals))))
        return total, self._of_all_ranks(examples, scored)

    @torch.no_grad()
    def _reference_logprobs(self, tree: Tree) -> list[Tensor]:
        if self.reference is None:
            return []
        with self.adapted.disable_adapter() if self.adapted else nullcontext():
            return [self.reference(tree=tree)[0]]
