"""One model against another on the same problems, with 95% intervals.

An interval covers the choice of problems and, where a side has several seeds, the choice of seeds.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import stdtrit

from grpo.evaluation.outcomes import Grid, Outcomes

Seeds = Sequence[Outcomes]
"""One method on one set, for each of its seeds."""
Pair = tuple[Seeds, Seeds]
"""A method and the baseline, on the same problems in the same order."""


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None


def mean_of(seeds: Seeds, measure: str) -> float:
    return float(_by_seed(seeds, measure).mean())


def shared_problems(methods: Sequence[Seeds]) -> list[list[Outcomes]]:
    """Each on only the problems that all were given, in one order."""
    everyone = [outcomes for seeds in methods for outcomes in seeds]
    common = set(everyone[0].problems).intersection(*(each.problems for each in everyone))
    order = [problem for problem in everyone[0].problems if problem in common]

    def ordered(outcomes: Outcomes) -> Outcomes:
        places = {problem: place for place, problem in enumerate(outcomes.problems)}
        return outcomes.take([places[problem] for problem in order])

    return [[ordered(outcomes) for outcomes in seeds] for seeds in methods]


def accuracy_change(sets: Sequence[Pair]) -> Estimate:
    """The mean over the sets."""
    grids = [(_by_seed(own, "correct"), _by_seed(base, "correct")) for own, base in sets]
    change = fmean(own.mean() - base.mean() for own, base in grids)
    # One imagined disagreement, or models that agree on five problems would be surely equal.
    margin = _margin(grids, imagined=1)
    interval = None if margin is None else (max(-1, change - margin), min(1, change + margin))
    return Estimate(change, interval)


def token_ratio(sets: Sequence[Pair]) -> Estimate:
    """The mean over the sets of tokens divided by the baseline's, as in REA-RL's paper."""
    grids = [(_by_seed(own, "tokens"), _by_seed(base, "tokens")) for own, base in sets]
    ratio = fmean(own.mean() / base.mean() for own, base in grids)
    # To first order, a ratio varies as this difference does.
    margin = _margin([(own / b.mean(), b * own.mean() / b.mean() ** 2) for own, b in grids])
    factor = None if margin is None else math.exp(margin / ratio)
    return Estimate(ratio, None if factor is None else (ratio / factor, ratio * factor))


@dataclass(frozen=True)
class Halves:
    easy: list[int]
    hard: list[int]
    by: str
    baseline: Seeds
    """The samples that had no say in the split: by luck alone the others would seem to change."""


def easy_and_hard(baseline: Seeds) -> Halves | None:
    first = baseline[0]
    digits = [re.search(r"\d+(\.\d+)?", level or "") for level in first.levels]
    levels = [float(match[0]) for match in digits if match]
    everything, samples = range(len(digits)), first["correct"].shape[1]
    hardness: Sequence[tuple[float, ...]]
    if len(levels) == len(digits) and len(set(levels)) > 1:
        hardness, by = [(level,) for level in levels], "its level column"
    elif len(baseline) > 1 or samples > 1:
        judges: Seeds
        if len(baseline) > 1:
            judges, baseline = baseline[::2], baseline[1::2]
        else:
            judges, baseline = ([first.take(everything, slice(half, None, 2))] for half in (0, 1))
        correct, tokens = (_by_seed(judges, name).mean(axis=0) for name in ("correct", "tokens"))
        hardness = list(zip(-correct, tokens, strict=True))
        by = "accuracy, then tokens, in half of the baseline's samples, which are then left out"
    else:
        hardness = [(len(question),) for _, question, _ in first.problems]
        by = "the question's length"
    ranked = sorted(everything, key=hardness.__getitem__)
    steps = [n for n in everything[1:] if hardness[ranked[n - 1]] != hardness[ranked[n]]]
    if not steps:
        return None
    middle = min(steps, key=lambda n: abs(2 * n - len(ranked)))
    return Halves(ranked[:middle], ranked[middle:], by, baseline)


def _by_seed(seeds: Seeds, measure: str) -> Grid:
    """[seeds, problems]"""
    return np.stack([outcomes[measure].mean(axis=1) for outcomes in seeds])


def _margin(sets: Sequence[tuple[Grid, Grid]], imagined: int = 0) -> float | None:
    """Of the mean over the sets of one grid's mean less the other's.

    Each source of variance has its own t. Welch's single one is too narrow with three seeds.
    """
    if any(own.shape[1] < 2 for own, _ in sets):
        return None
    parts = []  # a variance, and its degrees of freedom
    for own, base in sets:
        differences = own.mean(axis=0) - base.mean(axis=0)
        n = len(differences)
        parts.append(((differences.var(ddof=1) + imagined / n) / n / len(sets) ** 2, n - 1))
    for side in zip(*sets, strict=True):
        if (seeds := len(side[0])) > 1:
            spread = np.mean([grid.mean(axis=1) for grid in side], axis=0).var(ddof=1)
            counted = sum(map(_noise_of_a_seeds_mean, side)) / len(sets) ** 2
            parts.append((max(0.0, spread - counted) / seeds, seeds - 1))
    return math.sqrt(sum(stdtrit(freedom, 0.975) ** 2 * variance for variance, freedom in parts))


def _noise_of_a_seeds_mean(grid: Grid) -> float:
    """What sampling alone adds to it, which the spread over the problems holds already."""
    seeds, problems = grid.shape
    residuals = grid - grid.mean(axis=0) - grid.mean(axis=1, keepdims=True) + grid.mean()
    return float((residuals**2).sum() / (seeds - 1) / (problems - 1) / problems)
