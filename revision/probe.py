"""The detector with no second model: had it stopped here, would the policy give the gold answer?"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from grpo.core import TokenIds
from grpo.data.prompts import ChatFormat
from grpo.learning.packing import Demonstration
from grpo.learning.scorer import Scores
from grpo.revision.chunks import Trace
from grpo.revision.detector import Detection, unknown
from grpo.revision.finish import CLOSING

# The learner computes a shared prefix once, but is handed each probe's ids in full.
_IDS_AT_ONCE = 2**23


@dataclass(frozen=True)
class Probe:
    chat: ChatFormat
    score: Callable[[Sequence[Demonstration]], list[Scores]]

    def __call__(self, traces: Sequence[Trace]) -> list[Detection]:
        found = [unknown(trace) for trace in traces]
        for batch in self._batches(traces):
            for (index, chunk), scores in zip(batch, self.score([*batch.values()]), strict=True):
                found[index][chunk] = scores.logprobs.sum().exp().item()
        return [Detection(probabilities) for probabilities in found]

    def _batches(self, traces: Sequence[Trace]) -> Iterator[dict[tuple[int, int], Demonstration]]:
        batch, size = {}, 0
        for index, trace in enumerate(traces):
            lead, answer = self._ending(trace.problem.answer)
            for chunk, stop in enumerate(trace.stops):
                context = (*trace.rollout.prompt_ids, *trace.rollout.response_ids[:stop], *lead)
                if len(context) + len(answer) <= self.chat.context:
                    batch[index, chunk] = Demonstration(context, answer)
                    size += len(context)
            if size >= _IDS_AT_ONCE:
                yield batch
                batch, size = {}, 0
        yield batch

    def _ending(self, gold: str) -> tuple[TokenIds, TokenIds]:
        """The tokens that lead to a boxed answer, and those of the answer, as a model writes it."""
        written = re.sub(r"\A(-?)0*(\d+)(?:\.0*)?\Z", r"\1\2", gold.strip("$ "))
        opening = CLOSING + "\\boxed{"
        whole = self.chat.encode(f"{opening}{written}}}")
        lead = self.chat.encode(opening)  # whose last token may merge with the answer's first
        shared = next((n for n, token in enumerate(lead) if whole[n] != token), len(lead))
        return whole[:shared], whole[shared:]
