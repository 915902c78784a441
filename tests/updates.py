"""Random batches, and the learner's update on them."""

import random
from functools import partial

import builders
import numpy as np
import plain
import tiny

from grpo import objective


def random_groups(seed, model, temperature=1.0):
    """Groups whose responses branch off each other anywhere, from a policy that has since moved."""
    rng, noise = random.Random(seed), np.random.default_rng(seed)

    def tokens(low, high):
        return [rng.randrange(tiny.VOCABULARY) for _ in range(rng.randint(low, high))]

    system, groups = tokens(0, 5), []
    for _ in range(3):
        prompt, responses = system + tokens(1, 9), [tokens(1, 30)]
        for _ in range(rng.randint(0, 5)):
            parent = rng.choice(responses)
            responses.append(parent[: rng.randint(0, len(parent))] + tokens(0, 12) or parent)
        groups.append([])
        for response in responses:
            now = plain.scores(model, prompt, response, temperature)[0].detach().numpy()
            old, sampled = (now + noise.normal(0, 0.4, (2, len(now)))).astype(np.float32)
            rollout = builders.rollout(prompt, response, old_logprobs=old, sampler_logprobs=sampled)
            groups[-1].append((rollout, rng.gauss(0, 1)))
    return groups


def accumulate(learner, groups, settings):
    update = [(builders.group(*(r for r, _ in g)), np.array([a for _, a in g])) for g in groups]
    samples = objective.weigh(update, settings, max_tokens=64)
    return learner.accumulate(samples, partial(objective.loss, settings=settings))
