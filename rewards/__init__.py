"""A reward is a function of a `Group` that returns a number for each of its rollouts.

It may instead return a dict of such lists: "reward" is the reward, and the others are logged.
"""

from grpo.rewards.entropy import needs_entropy

__all__ = ["needs_entropy"]
