"""The `rollout` section of a config."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from grpo.settings import Settings


class RolloutSettings(Settings):
    engine: Literal["auto", "torch"] = "auto"
    """The sampler. `torch` is the embedded one, which `auto` chooses."""
    prompts_per_step: PositiveInt = 128
    """Problems in a step."""
    group_size: PositiveInt = 8
    """Responses sampled for each problem."""
    max_tokens: PositiveInt = 16384
    """A response is cut off here, or where the model's context ends."""
    temperature: PositiveFloat = 1.0
    """For sampling, and for the learner's log-probabilities and entropies."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    refill_rounds: NonNegativeInt = 0
    """Drop groups whose rewards tie, and sample new problems in their place this many times."""
