"""How a reward asks for `rollout.entropy`, which costs a forward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

from grpo.core import Rollout


def needs_entropy(reward: Any = None, /, *, correct_only: bool = False) -> Any:
    """Decorate a reward, bare or as `@needs_entropy(correct_only=True)`, which costs less."""
    if reward is None:
        return partial(needs_entropy, correct_only=correct_only)
    reward.entropy_for = "correct" if correct_only else "all"
    return reward


def reads_entropy(reward: Callable, rollout: Rollout) -> bool:
    while isinstance(reward, partial) and not hasattr(reward, "entropy_for"):
        reward = reward.func
    wanted = getattr(reward, "entropy_for", None)
    return wanted == "all" or (wanted == "correct" and rollout.correct)
