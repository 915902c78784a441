"""REA-RL's length reward (arXiv 2505.19862): among right answers, the shorter the better."""

from grpo.core import Group


def length(group: Group) -> list[float]:
    """From 1 for the shortest correct response to 0 for the longest, and 0 for a wrong one."""
    correct = [len(rollout.response_ids) for rollout in group.rollouts if rollout.correct]
    return [
        brevity(len(rollout.response_ids), correct) if rollout.correct else 0.0
        for rollout in group.rollouts
    ]


def brevity(tokens: int, among: list[int]) -> float:
    shortest, longest = min(among), max(among)
    return 0.5 if shortest == longest else (longest - tokens) / (longest - shortest)
