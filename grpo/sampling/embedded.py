"""The sampler that needs nothing but torch and transformers' own model classes."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from grpo.core import PerToken, TokenIds
from grpo.models import OWN_ATTENTION, LayerAttention, load_model
from grpo.plans import EnginePlan
from grpo.sampling.cache import Decode, KeyValueCache, Prefill, capacity_for, causal_attention
from grpo.sampling.draw import draw_tokens
from grpo.sampling.protocol import Completion, Reading, Request

MAX_ROWS = 256  # bounds the rows x vocabulary scratch of a decode step
# Not cuDNN, which builds a plan for each new shape: ours change whenever a response ends.
_ANY_SHAPE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(slots=True)
class _Row:
    """A response in the making."""

    index: int
    request: Request
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.tokens)

    def context(self) -> TokenIds:
        return (*self.request.prompt_ids, *self.tokens)


def _rows_of(index: int, request: Request) -> list[_Row]:
    streams = np.random.default_rng(request.seed).spawn(request.samples)
    return [_Row(index, request, stream) for stream in streams]


class EmbeddedSampler:
    """Decodes as many responses at once as the cache holds; the others wait for the next wave."""

    def __init__(self, plan: EnginePlan, end_ids: frozenset[int], device: torch.device) -> None:
        self.model: Any = load_model(plan.model, plan.dtype, OWN_ATTENTION)
        self.model.requires_grad_(False).to(device)
        self.end_ids, self.cache_tokens, self.adapter = end_ids, plan.cache_tokens, plan.adapter
        self.version = 0
        self.unadapted: dict[str, Tensor] = {}

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        for name, tensor in self._merged(weights) if self.adapter else weights:
            self.model.get_parameter(name).copy_(tensor)
        self.version = version

    def sleep(self) -> None:
        """Its cache is already gone when a batch ends."""

    def close(self) -> None:
        """It started nothing."""

    @torch.inference_mode()
    def sample(
        self, requests: Sequence[Request], temperature: float, top_p: float = 1.0
    ) -> Iterator[tuple[int, list[Completion]]]:
        groups = [_rows_of(index, request) for index, request in enumerate(requests)]
        waiting = deque(row for group in groups for row in group)
        ended: Counter[int] = Counter()
        while waiting:
            for row in self._run_wave(waiting, temperature, top_p):
                ended[row.index] += 1
                if ended[row.index] == row.request.samples:
                    yield row.index, [self._completion(each) for each in groups[row.index]]

    @torch.inference_mode()
    def read(self, readings: Sequence[Reading]) -> list[PerToken]:
        results = []
        for reading in readings:
            ids, wanted = self._tensor(reading.token_ids), self._tensor(reading.positions)
            states = self._states(ids[None], self._tensor([range(len(ids))]), causal_attention)
            logprobs = self.model.lm_head(states[0, wanted - 1]).float().log_softmax(-1)
            results.append(logprobs.gather(1, ids[wanted, None])[:, 0].cpu().numpy())
        return results

    def _merged(self, adapters: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Each time from a host copy of the first weights: merging in place would drift."""
        assert self.adapter
        halves = dict(adapters)
        for module in (name.partition(".lora_A.")[0] for name in halves if ".lora_A." in name):
            name = f"{module}.weight"
            if name not in self.unadapted:
                self.unadapted[name] = self.model.get_parameter(name).to("cpu", copy=True)
            down, up = (halves[f"{module}.lora_{half}.weight"].float() for half in "AB")
            start = self.unadapted[name].to(up.device, torch.float32)
            yield name, start.addmm(up, down, alpha=self.adapter.alpha / self.adapter.rank)

    def _run_wave(self, waiting: deque[_Row], temperature: float, top_p: float) -> Iterator[_Row]:
        """Decode rows from the front of the queue, and yield each as it ends."""
        rows = self._admit(waiting)
        cache = KeyValueCache(self.model, len(rows), capacity_for(max(r.length for r in rows)))
        logits = self._prefill(rows, cache)
        stragglers = len(rows) // 8
        while True:
            self._extend(rows, logits, temperature, top_p)
            yield from self._remove_ended(rows, cache)
            if not rows or (waiting and len(rows) <= stragglers):
                waiting.extend(rows)  # they join a later wave, rather than hold up the queue
                return
            if (longest := max(row.length for row in rows)) > cache.capacity:
                capacity = capacity_for(longest)
                while not self._fits(len(rows), capacity):
                    waiting.append(rows.pop())  # it keeps its tokens, and is prefilled again
                cache.resize(len(rows), capacity)
            logits = self._decode(rows, cache)

    def _fits(self, rows: int, capacity: int) -> bool:
        return rows == 1 or (rows <= MAX_ROWS and rows * capacity <= self.cache_tokens)

    def _admit(self, waiting: deque[_Row]) -> list[_Row]:
        rows: list[_Row] = []
        longest = 0
        while waiting:
            row = waiting[0]
            longest = max(longest, row.length)
            # Make room for a new group as a whole, so that its prompt is prefilled once.
            starts_group = rows and not row.tokens and row.index != rows[-1].index
            joining = row.request.samples if starts_group else 1
            if not self._fits(len(rows) + joining, capacity_for(longest)):
                break
            rows.append(waiting.popleft())
        return rows

    def _prefill(self, rows: list[_Row], cache: KeyValueCache) -> Tensor:
        states: list[Tensor] = []
        for context, sharing in groupby(rows, key=_Row.context):
            count = len(list(sharing))
            attend = Prefill(cache, slice(len(states), len(states) + count))
            positions = self._tensor([list(range(len(context)))])
            states += [
                self._states(self._tensor([context]), positions, attend)[:, -1].clone()
            ] * count
        return self.model.lm_head(torch.cat(states))

    def _decode(self, rows: list[_Row], cache: KeyValueCache) -> Tensor:
        tokens = self._tensor([[row.tokens[-1]] for row in rows])
        positions = self._tensor([[row.length - 1] for row in rows])
        state = self._states(tokens, positions, Decode(cache, positions[:, 0]))[:, -1]
        return self.model.lm_head(state)

    def _states(self, tokens: Tensor, positions: Tensor, attend: LayerAttention) -> Tensor:
        with sdpa_kernel(_ANY_SHAPE_KERNELS):
            output = self.model.model(
                tokens, position_ids=positions, use_cache=False, attend=attend
            )
        return output.last_hidden_state

    def _extend(self, rows: list[_Row], logits: Tensor, temperature: float, top_p: float) -> None:
        uniforms = self._tensor([row.random.random() for row in rows], torch.float64)
        tokens, logprobs = draw_tokens(logits, uniforms, temperature, top_p)
        for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            row.tokens.append(token)
            row.logprobs.append(logprob)

    def _remove_ended(self, rows: list[_Row], cache: KeyValueCache) -> list[_Row]:
        """Fill the place of each ended row with the last running one."""
        ended, moves = [], []
        for place in reversed(range(len(rows))):
            row = rows[place]
            if row.tokens[-1] in self.end_ids or len(row.tokens) == row.request.max_tokens:
                ended.append(row)
                last = rows.pop()
                if last is not row:
                    rows[place] = last
                    moves.append((len(rows), place))
        cache.move_rows(moves)
        return ended

    def _completion(self, row: _Row) -> Completion:
        logprobs = np.array(row.logprobs, dtype=np.float32)
        truncated = row.tokens[-1] not in self.end_ids
        return Completion(tuple(row.tokens), logprobs, truncated, self.version)

    def _tensor(self, values: Sequence, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.model.device)
