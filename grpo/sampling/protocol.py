"""What the trainer asks of any engine."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from grpo.core import PerToken, TokenIds


@dataclass(frozen=True, slots=True)
class Request:
    prompt_ids: TokenIds
    samples: int
    max_tokens: int
    seed: int
    """Requests with different seeds share no random numbers, however near the seeds are."""


@dataclass(frozen=True, slots=True)
class Completion:
    token_ids: TokenIds
    """With the end token, unless truncated."""
    logprobs: PerToken
    """At the sampling temperature and before top-p, which is how the learner takes them."""
    truncated: bool
    version: int
    """Of the weights that sampled it: 0 for the model as it was opened."""


@dataclass(frozen=True, slots=True)
class Reading:
    token_ids: TokenIds
    positions: tuple[int, ...]
    """Of the tokens whose log-probabilities are wanted. The first token has none."""


class Sampler(Protocol):
    def sample(
        self, requests: Sequence[Request], temperature: float, top_p: float = 1.0
    ) -> Iterator[tuple[int, list[Completion]]]:
        """Yield each request's index and completions as soon as its last one ends."""

    def read(self, readings: Sequence[Reading]) -> list[PerToken]:
        """The wanted log-probabilities, at temperature 1, from one prefill of each sequence."""

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]], version: int) -> None:
        """Replace the model's weights, or its adapter's, taking one tensor at a time."""

    def sleep(self) -> None:
        """Leave a shared device's memory to others, until the next call."""

    def close(self) -> None:
        """End whatever was started."""
