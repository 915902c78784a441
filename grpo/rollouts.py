"""From problems to graded groups, for training and for evaluation alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from grpo.core import THINK_OPEN, Group, Problem, Rollout
from grpo.data.extraction import declares_answer
from grpo.data.grading import Grader
from grpo.data.prompts import ChatFormat, Prompt
from grpo.data.settings import DataSettings
from grpo.models import end_token_ids, load_architecture, load_tokenizer
from grpo.ranks import Ranks
from grpo.sampling.engines import Engines
from grpo.sampling.protocol import Completion, Request
from grpo.sampling.settings import RolloutSettings


@dataclass(frozen=True)
class SampledGroup:
    problem: Problem
    prompt: Prompt
    completions: list[Completion]
    max_tokens: int


def open_chat(model: str, settings: DataSettings) -> ChatFormat:
    architecture, tokenizer = load_architecture(model), load_tokenizer(model)
    end_ids = end_token_ids(model, architecture, tokenizer)
    return ChatFormat(tokenizer, end_ids, architecture.max_position_embeddings, settings)


def seed_of(run_seed: int, place: int, stream: int = 0) -> int:
    """A request's seed follows from its problem's place in the run, whichever rank samples it."""
    return (stream << 128) + (run_seed << 64) + place


def sample_groups(
    engines: Engines,
    chat: ChatFormat,
    problems: Sequence[Problem],
    settings: RolloutSettings,
    *,
    run_seed: int,
    drawn: int = 0,
    on_group: Callable[[int, int], None] = lambda done, total: None,
) -> list[SampledGroup]:
    """Sample a group for each problem. They come after `drawn` others in the run."""
    prompts = [chat.prompt(problem) for problem in problems]
    requests = [
        Request(
            prompt.ids,
            samples=settings.group_size,
            max_tokens=min(settings.max_tokens, chat.context - len(prompt.ids)),
            seed=seed_of(run_seed, place),
        )
        for place, prompt in enumerate(prompts, drawn)
    ]
    sampled = engines.sample(requests, settings.temperature, settings.top_p, on_group)
    limits = (request.max_tokens for request in requests)
    return [SampledGroup(*each) for each in zip(problems, prompts, sampled, limits, strict=True)]


def grade_groups(
    grader: Grader, chat: ChatFormat, sampled: Sequence[SampledGroup], ranks: Ranks
) -> list[Group]:
    return ranks.spread(partial(_grade, grader, chat), sampled)


def _grade(grader: Grader, chat: ChatFormat, sampled: Sequence[SampledGroup]) -> list[Group]:
    responses = [
        (group, completion, chat.decode(completion.token_ids))
        for group in sampled
        for completion in group.completions
    ]
    verdicts = grader.grade(
        [group.problem.answer for group, _, _ in responses],
        [_as_graded(text, group.prompt, completion) for group, completion, text in responses],
    )
    rollouts = (
        Rollout(
            prompt_ids=group.prompt.ids,
            response_ids=completion.token_ids,
            text=text,
            truncated=completion.truncated,
            phases=chat.phases(group.prompt, completion.token_ids),
            verdict=verdict,
            sampler_logprobs=completion.logprobs,
        )
        for (group, completion, text), verdict in zip(responses, verdicts, strict=True)
    )
    return [
        Group(g.problem, tuple(islice(rollouts, len(g.completions))), g.max_tokens) for g in sampled
    ]


def _as_graded(text: str, prompt: Prompt, completion: Completion) -> str:
    """The grader reads text alone, so it cannot know of the token limit or the template."""
    if completion.truncated and not declares_answer(text):
        return ""
    return THINK_OPEN + text if prompt.opens_thinking else text
