"""PEAR (arXiv 2510.08026): a right answer earns less the more uncertain its thinking was."""

import math

from grpo.core import Group, PerToken, Rollout
from grpo.rewards.entropy import needs_entropy


@needs_entropy(correct_only=True)
def pear(
    group: Group,
    *,
    alpha: float = 1.0,
    base: float = 1.0,
    wrong: float = 0.0,
    floor: float | None = 0.05,
) -> dict[str, list[float]]:
    """min(1, base - penalty) for a correct answer and `wrong` for any other.

    The bare formula can rank a correct answer below a wrong one, so a correct answer gets at
    least `wrong + floor`.
    """
    least = -math.inf if floor is None else wrong + floor
    rewards, on_floor = [], []
    for rollout in group.rollouts:
        reward = min(1.0, base - penalty(rollout, alpha)) if rollout.correct else wrong
        on_floor.append(float(rollout.correct and reward < least))
        rewards.append(least if on_floor[-1] else reward)
    return {"reward": rewards, "on_floor": on_floor}


def penalty(rollout: Rollout, alpha: float) -> float:
    entropy, phases = rollout.entropy, rollout.phases
    if not phases.closed:  # the paper puts the missing `</think>` at the last token
        return _mean(entropy[:-1])
    return max(0.0, _mean(entropy[phases.thinking]) - alpha * _mean(entropy[phases.answer]))


def _mean(entropy: PerToken) -> float:
    return float(entropy.mean(dtype=float)) if len(entropy) else 0.0
