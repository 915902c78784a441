import builders
import numpy as np
import plain
import pytest
import torch

from grpo.models import SUPPORTED_TYPES
from grpo.sampling import embedded
from grpo.sampling.cache import KeyValueCache
from grpo.sampling.draw import draw_tokens
from grpo.sampling.embedded import EmbeddedSampler
from grpo.sampling.protocol import Request

END_IDS = frozenset(range(4))
REQUESTS = [
    Request((9, 8, 7), samples=4, max_tokens=150, seed=0),
    Request(tuple(range(20, 90)), samples=3, max_tokens=20, seed=1),
    Request((5,), samples=4, max_tokens=150, seed=2),
]


def open_sampler(model, cache_tokens=10**6, device="cpu"):
    return EmbeddedSampler(
        model, END_IDS, dtype=torch.float32, device=torch.device(device), cache_tokens=cache_tokens
    )


def sample(sampler, requests=REQUESTS, temperature=1.0, top_p=1.0):
    finished = dict(sampler.sample(requests, temperature, top_p))
    return [finished[index] for index in range(len(requests))]


def ids(groups):
    return [[completion.token_ids for completion in group] for group in groups]


def assert_scored_as_by(model, groups, temperature=1.0):
    for request, group in zip(REQUESTS, groups, strict=True):
        assert len(group) == request.samples
        for each in group:
            expected = plain.scores(model, request.prompt_ids, each.token_ids, temperature)[0]
            np.testing.assert_allclose(each.logprobs, expected.detach(), atol=2e-4)


@pytest.mark.parametrize("model_type", SUPPORTED_TYPES)
def test_logprobs_are_those_of_plain_transformers(models, model_type):
    groups = sample(open_sampler(models(model_type)), temperature=0.9, top_p=0.95)
    assert_scored_as_by(plain.load(models(model_type)), groups, 0.9)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_logprobs_on_cuda_are_those_of_plain_transformers(model):
    assert_scored_as_by(plain.load(model), sample(open_sampler(model, device="cuda")))


@pytest.mark.parametrize(("temperature", "top_p"), [(0.6, 1.0), (1.0, 0.8)])
def test_the_learner_agrees_with_the_sampler(model, temperature, top_p):
    (group,) = sample(open_sampler(model), REQUESTS[:1], temperature, top_p)
    rollouts = [builders.rollout(REQUESTS[0].prompt_ids, each.token_ids) for each in group]
    for each, scores in zip(
        group, builders.learner(model, temperature).score(rollouts), strict=True
    ):
        np.testing.assert_allclose(np.exp(scores.logprobs.numpy() - each.logprobs), 1, atol=2e-4)


def test_any_end_token_or_the_limit_ends_a_response(model):
    last_tokens = set()
    for request, group in zip(REQUESTS, sample(open_sampler(model)), strict=True):
        for each in group:
            assert not END_IDS & set(each.token_ids[:-1])
            assert each.truncated == (each.token_ids[-1] not in END_IDS)
            assert not each.truncated or len(each.token_ids) == request.max_tokens
            last_tokens.add(None if each.truncated else each.token_ids[-1])
    assert None in last_tokens
    assert len(last_tokens) > 2


def test_a_prompt_is_prefilled_once_and_an_ended_response_costs_nothing(model):
    sampler, computed = open_sampler(model), []
    sampler.model.model.embed_tokens.register_forward_hook(
        lambda _, inputs, __: computed.append(inputs[0].numel())
    )
    responses = [response for group in ids(sample(sampler)) for response in group]
    prompts = sum(len(request.prompt_ids) for request in REQUESTS)
    assert sum(computed) == prompts + sum(len(response) - 1 for response in responses)


@pytest.mark.parametrize("cache_tokens", [1, 300, 600])
def test_a_small_cache_is_respected_seldom_moved_and_changes_no_sample(
    model, monkeypatch, cache_tokens
):
    expected, sizes, resize = ids(sample(open_sampler(model))), [], KeyValueCache.resize
    monkeypatch.setattr(
        KeyValueCache, "resize", lambda cache, *size: sizes.append(size) or resize(cache, *size)
    )
    groups = sample(open_sampler(model, cache_tokens))
    assert ids(groups) == expected
    assert_scored_as_by(plain.load(model), groups)
    assert 0 < len(sizes) < 20
    assert all(rows == 1 or rows * capacity <= cache_tokens for rows, capacity in sizes)


def test_stragglers_do_not_hold_up_the_queue_and_change_no_sample(model, monkeypatch):
    requests = [Request((9, seed), samples=8, max_tokens=300, seed=seed) for seed in range(8)]
    expected = ids(sample(open_sampler(model), requests))
    monkeypatch.setattr(embedded, "MAX_ROWS", 16)
    sampler, passes = open_sampler(model), []
    sampler.model.model.register_forward_hook(lambda *_: passes.append(1))
    assert ids(sample(sampler, requests)) == expected
    whole_waves = sum(max(map(len, expected[i] + expected[i + 1])) for i in (0, 2, 4, 6))
    assert len(passes) < whole_waves


def test_a_wide_nucleus_is_drawn_from_whole():
    uniforms = torch.linspace(0, 1 - 2**-53, 4000, dtype=torch.float64)
    logits = -1e-4 * torch.arange(2000.0).expand(4000, -1)
    nucleus = int((logits[0].softmax(0).cumsum(0) < 0.9).sum()) + 1
    assert draw_tokens(logits, uniforms, 1.0, 0.9)[0].unique().tolist() == list(range(nucleus))


def test_neighbouring_seeds_repeat_no_sample(model):
    requests = [Request((9,), samples=4, max_tokens=10, seed=seed) for seed in range(6)]
    responses = [r for group in ids(sample(open_sampler(model), requests)) for r in group]
    assert len(set(responses)) == 24


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])  # tied embeddings, and untied
def test_sent_weights_replace_the_old_ones(models, tmp_path, model_type, lora):
    sampler = open_sampler(models(model_type))
    before = sample(sampler)
    learner = builders.learner(models(model_type), lora=lora)
    learner.accumulate([builders.rollout([1], range(50))], lambda _, s: s.logprobs.sum())
    learner.optimizer.step(0.02)
    learner.export(tmp_path)

    sampler.load_weights(learner.changed_weights())

    after = sample(sampler)
    assert ids(after) != ids(before)
    assert_scored_as_by(plain.load(tmp_path), after)


@pytest.mark.parametrize(
    ("temperature", "top_p", "shares"),
    [
        (1.0, 1.0, [0.0, 0.1, 0.6, 0.3, 0.0]),
        (0.5, 1.0, [0.0, 1 / 46, 36 / 46, 9 / 46, 0.0]),
        (1.0, 0.8, [0.0, 0.0, 2 / 3, 1 / 3, 0.0]),
        (1.0, 0.01, [0.0, 0.0, 1.0, 0.0, 0.0]),
    ],
)
def test_tokens_are_drawn_in_proportion(temperature, top_p, shares):
    uniforms = torch.linspace(0, 1 - 2**-53, 2000, dtype=torch.float64)
    logits = torch.tensor([0.0, 0.1, 0.6, 0.3, 0.0]).log().expand(2000, -1)
    counts = draw_tokens(logits, uniforms, temperature, top_p)[0].bincount(minlength=5)
    assert (counts / 2000).tolist() == pytest.approx(shares, abs=1e-3)
    assert [count == 0 for count in counts] == [share == 0 for share in shares]
