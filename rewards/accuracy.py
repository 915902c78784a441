"""The reward of plain GRPO."""

from grpo.core import Group


def accuracy(group: Group) -> list[float]:
    return [float(rollout.correct) for rollout in group.rollouts]
