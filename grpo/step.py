"""One GRPO step: sample, grade, revise, score, reward, advantages, update, send weights."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from grpo import objective
from grpo.config import Config
from grpo.core import Group, PerRollout, Problem, Rollout
from grpo.data.grading import Grader
from grpo.data.order import draw
from grpo.data.prompts import ChatFormat
from grpo.errors import RunError
from grpo.learning.learner import Learner
from grpo.metrics import (
    Clock,
    Metrics,
    Update,
    entropy_records,
    response_metrics,
    reward_metrics,
    rollout_records,
    update_metrics,
)
from grpo.ranks import Ranks
from grpo.revision.reviser import Reviser
from grpo.rewards.terms import RewardedGroup, Rewards
from grpo.rollouts import SampledGroup, grade_groups, sample_groups
from grpo.run_folder import Position
from grpo.sampling.engines import Engines


@dataclass
class Stepper:
    """Every rank takes the same step: it does a share of each phase, and gets the whole result."""

    config: Config
    steps: int
    problems: Sequence[Problem]
    chat: ChatFormat
    ranks: Ranks
    engines: Engines
    grader: Grader
    reviser: Reviser | None
    rewards: Rewards
    learner: Learner
    position: Position
    report: Callable[[str], None] = lambda activity: None
    """Told what the step is busy with."""

    def step(self) -> tuple[Metrics, dict[str, Iterator[dict[str, Any]]]]:
        """Take the next step. Returns its metrics, and the rows for each of the run's logs."""
        clock, train = Clock(self.report), self.config.train
        number = self.position.step + 1

        batch: list[RewardedGroup] = []
        revised: Counter[str] = Counter()
        for _ in range(1 + self.config.rollout.refill_rounds):
            if not (wanted := self.config.rollout.prompts_per_step - sum(map(self._kept, batch))):
                break
            drawn = self.position.problems_drawn
            with clock("sample"):
                sampled = self._sample(wanted)
            with clock("grade"):
                groups = grade_groups(self.grader, self.chat, sampled, self.ranks)
            with clock("revise"):
                groups = self.reviser(groups, drawn, revised) if self.reviser else groups
            with clock("score"):
                self.engines.sleep()
                groups = self._score(groups)
            with clock("reward"):
                batch += self.ranks.spread(lambda own: list(map(self.rewards, own)), groups)

        advantages = self._advantages(batch)
        learning_rate = train.learning_rate(number, self.steps)
        with clock("update"):
            updates = [self._update(part, learning_rate) for part in self._split(batch, advantages)]
        with clock("send"):
            self.engines.load_weights(self.learner.changed_weights(), version=number)

        self.position = replace(self.position, step=number)
        logs = {
            "rollouts": rollout_records(number, batch, advantages),
            "entropy": entropy_records(batch, updates, self.chat),
        }
        metrics: Metrics = {"step": number, "lr": learning_rate}
        metrics |= response_metrics([r for rewarded in batch for r in rewarded.group.rollouts])
        metrics |= {key: metrics.get(key, 0) + count for key, count in revised.items()}
        metrics |= reward_metrics(batch) | update_metrics(updates, train)
        return metrics | clock.metrics(), logs

    def _sample(self, count: int) -> list[SampledGroup]:
        config, drawn = self.config, self.position.problems_drawn
        self.position = replace(self.position, problems_drawn=drawn + count)
        problems = draw(self.problems, drawn, count, config.seed if config.data.shuffle else None)
        sampled = sample_groups(
            self.engines,
            self.chat,
            problems,
            config.rollout,
            run_seed=config.seed,
            drawn=drawn,
            on_group=lambda done, total: self.report(f"sample {done}/{total}"),
        )
        oldest = min(completion.version for group in sampled for completion in group.completions)
        if oldest < self.position.step:
            raise RunError(
                f"the sampler used the weights of step {oldest} after step {self.position.step}, "
                "so its responses are not trained on"
            )
        return sampled

    def _score(self, groups: list[Group]) -> list[Group]:
        """Run the old policy on only those rollouts for which something will read the result."""
        train = self.config.train
        policy_moves = train.updates_per_batch * train.epochs_per_batch > 1
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        wanted = [r for r in rollouts if policy_moves or self.rewards.read_entropy_of(r)]
        scored: dict[Rollout, Rollout] = {
            rollout: replace(
                rollout,
                old_entropy=scores.entropy.numpy(),
                old_logprobs=scores.logprobs.numpy() if policy_moves else None,
            )
            for rollout, scores in zip(wanted, self.learner.score(wanted), strict=True)
        }
        return [replace(g, rollouts=tuple(scored.get(r, r) for r in g.rollouts)) for g in groups]

    def _kept(self, rewarded: RewardedGroup) -> bool:
        no_signal = objective.is_tied(rewarded.total) or self._skipped(rewarded)
        return not (self.config.rollout.refill_rounds and no_signal)

    def _skipped(self, rewarded: RewardedGroup) -> bool:
        all_wrong = not any(rollout.correct for rollout in rewarded.group.rollouts)
        return all_wrong and self.config.train.skip_all_wrong

    def _advantages(self, batch: Sequence[RewardedGroup]) -> list[PerRollout]:
        each = objective.advantages([rewarded.total for rewarded in batch], self.config.train)
        return [
            np.zeros_like(a) if self._skipped(r) else a for r, a in zip(batch, each, strict=True)
        ]

    def _split(
        self, batch: Sequence[RewardedGroup], advantages: Sequence[PerRollout]
    ) -> list[list[tuple[Group, PerRollout]]]:
        """The groups of each optimiser step."""
        train = self.config.train
        kept = [(r.group, a) for r, a in zip(batch, advantages, strict=True) if self._kept(r)]
        parts = [kept[first :: train.updates_per_batch] for first in range(train.updates_per_batch)]
        return [part for part in parts if part] * train.epochs_per_batch

    def _update(self, groups: Sequence[tuple[Group, PerRollout]], learning_rate: float) -> Update:
        train = self.config.train
        samples = objective.weigh(groups, train, self.config.rollout.max_tokens)
        # Without the KL term no advantage means no gradient. It has counted in the mean already.
        samples = [sample for sample in samples if sample.advantage or train.kl_coef]
        loss, scores = self.learner.accumulate(samples, partial(objective.loss, settings=train))
        grad_norm = self.learner.optimizer.step(learning_rate)
        return Update(loss, grad_norm, list(zip(samples, scores, strict=True)))
