"""GRPO: from rewards to advantages, and from advantages to a loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from grpo.core import Group, PerRollout, Rollout, TokenIds
from grpo.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from grpo.learning.scorer import Scores


class ObjectiveSettings(Settings):
    kl_coef: NonNegativeFloat = 0.001
    """β, the weight of the KL to the starting model. At 0 there is no reference pass."""
    clip_low: float = Field(0.2, gt=0, le=1)
    """The probability ratio is clipped below at 1 - clip_low."""
    clip_high: PositiveFloat = 0.2
    """The probability ratio is clipped above at 1 + clip_high."""
    advantage_std: Literal["group", "batch", "none"] = "group"
    """Divide advantages by the standard deviation of the `group`, of the `batch`, or by `none`."""
    loss_mean: Literal["response", "group", "batch", "constant"] = "response"
    """Average over the tokens of each `response`, `group` or `batch`, or over a `constant`."""
    importance_cap: PositiveFloat | None = 2.0
    """The most that a token's learner / sampler probability ratio weighs; null for no weights."""
    skip_all_wrong: bool = False
    """A group with no correct response gets no advantages, whatever its rewards."""


@dataclass(frozen=True, slots=True)
class Sample:
    """A rollout with all that its loss needs, so that no micro-batch depends on another."""

    rollout: Rollout
    advantage: float
    token_weight: float

    @property
    def prompt_ids(self) -> TokenIds:
        return self.rollout.prompt_ids

    @property
    def response_ids(self) -> TokenIds:
        return self.rollout.response_ids


def is_tied(rewards: PerRollout) -> bool:
    """Equal but for rounding, which dividing by the deviation would blow up into a signal."""
    return bool(np.ptp(rewards) <= 1e-12 * np.abs(rewards).max())


def advantages(rewards: Sequence[PerRollout], settings: ObjectiveSettings) -> list[PerRollout]:
    """For each group, its rewards less their mean, over a sample standard deviation."""
    batch = np.concatenate(rewards)

    def of_group(group: PerRollout) -> PerRollout:
        if is_tied(group):
            return np.zeros_like(group)
        if settings.advantage_std == "none":
            return group - group.mean()
        peers = group if settings.advantage_std == "group" else batch
        return (group - group.mean()) / (peers.std(ddof=1) + 1e-6)

    return [of_group(group) for group in rewards]


def weigh(
    group: Group, advantages: PerRollout, settings: ObjectiveSettings, max_tokens: int
) -> list[Sample]:
    """An update's loss is the sum of its samples' losses, over its `denominator`."""
    group_tokens = sum(len(rollout.response_ids) for rollout in group.rollouts)
    samples = []
    for rollout, advantage in zip(group.rollouts, advantages, strict=True):
        tokens = {
            "response": len(group.rollouts) * len(rollout.response_ids),
            "group": group_tokens,
            "batch": 1,
            "constant": len(group.rollouts) * max_tokens,
        }[settings.loss_mean]
        samples.append(Sample(rollout, float(advantage), 1 / tokens))
    return samples


def denominator(update: Sequence[Group], settings: ObjectiveSettings) -> int:
    if settings.loss_mean != "batch":
        return len(update)
    return sum(len(rollout.response_ids) for group in update for rollout in group.rollouts)


def loss(sample: Sample, scores: Scores, settings: ObjectiveSettings) -> Tensor:
    """The negated clipped surrogate, plus β times the KL."""
    ratio = probability_ratio(sample.rollout, scores)
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    objective = (ratio * sample.advantage).minimum(clipped * sample.advantage)
    if settings.importance_cap is not None:
        importance = sampler_gap(sample.rollout, scores).exp()
        objective = objective * importance.clamp(max=settings.importance_cap)
    if settings.kl_coef:
        objective = objective - settings.kl_coef * kl(scores)
    return -sample.token_weight * objective.sum()


def probability_ratio(rollout: Rollout, scores: Scores) -> Tensor:
    return (scores.logprobs - _old_logprobs(rollout, scores)).exp()


def sampler_gap(rollout: Rollout, scores: Scores) -> Tensor:
    """Each token's log-probability under the old policy, less what the sampler gave it."""
    old = _old_logprobs(rollout, scores)
    if rollout.sampler_logprobs is None:
        return old.new_zeros(len(old))
    return (old - old.new_tensor(rollout.sampler_logprobs)).nan_to_num(0.0)  # or never sampled


def kl(scores: Scores) -> Tensor:
    """The k3 estimate at each token."""
    assert scores.reference_logprobs is not None
    difference = scores.reference_logprobs - scores.logprobs
    return difference.expm1() - difference


def _old_logprobs(rollout: Rollout, scores: Scores) -> Tensor:
    """Until the first update of a batch, the policy is the old policy and needs no second pass."""
    if rollout.old_logprobs is None:
        return scores.logprobs.detach()
    return scores.logprobs.new_tensor(rollout.old_logprobs)
