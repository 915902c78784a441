"""A model as a function from a prefix tree to its targets' scores."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from grpo.learning.attention import in_layers, tree_attention
from grpo.learning.head import score_targets
from grpo.learning.packing import Tree
from grpo.plans import LearnerPlan


class TreeNetwork(nn.Module):
    """Each weight is read inside a module that holds it, which is when ZeRO-3 has it whole."""

    def __init__(self, model: PreTrainedModel, plan: LearnerPlan, temperature: float) -> None:
        super().__init__()
        self.decoder, self.head = model.model, _Head(model.lm_head.weight, temperature)
        self.plan = plan
        for layer in self.decoder.layers:
            layer.forward = partial(_run_layer, layer.forward)

    def forward(self, *, tree: Tree) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy at each target."""
        output = self.decoder(
            tree.token_ids[None],
            position_ids=tree.positions[None],
            use_cache=False,
            attend=in_layers(tree_attention(tree.branches, self.plan.dtype)),
            recompute=torch.is_grad_enabled() and len(tree.token_ids) > self.plan.stored_tokens,
        )
        return self.head(output.last_hidden_state[0].index_select(0, tree.predictors), tree=tree)


class _Head(nn.Module):
    def __init__(self, weight: nn.Parameter, temperature: float) -> None:
        super().__init__()
        self.weight, self.temperature = weight, temperature

    def forward(self, hidden: Tensor, *, tree: Tree) -> tuple[Tensor, Tensor]:
        rows, ids = tree.target_rows, tree.target_ids
        return score_targets(hidden, self.weight, rows, ids, self.temperature)


def _run_layer(forward: Callable, *args: Any, recompute: bool, **kwargs: Any) -> Tensor:
    """Gradient checkpointing that is decided for each micro-batch."""
    if recompute:
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
    return forward(*args, **kwargs)
