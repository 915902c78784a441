"""The reward of Kimi k1.5 (arXiv 2501.12599). It includes correctness."""

from grpo.core import Group
from grpo.rewards.length import brevity


def kimi(group: Group) -> list[float]:
    """Length adds between -0.5 and 0.5, but a wrong answer gains nothing by being short."""
    lengths = [len(rollout.response_ids) for rollout in group.rollouts]
    bonuses = [brevity(tokens, lengths) - 0.5 for tokens in lengths]
    return [
        1 + bonus if rollout.correct else min(0.0, bonus)
        for rollout, bonus in zip(group.rollouts, bonuses, strict=True)
    ]
