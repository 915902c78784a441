"""From each chunk's probability of stating the result to the place of a cut."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from grpo.revision.settings import RevisionSettings

PerChunk = NDArray[np.float64]
"""NaN where the detector could not tell."""

RESULT, LIKELY_RESULT = 0.5, 0.25


def cut(stops: Sequence[int], probabilities: PerChunk, settings: RevisionSettings) -> int | None:
    """How many tokens to keep. None if no chunk qualifies, or if no chunk would be dropped."""
    chunk = _last_kept_chunk(stops, np.nan_to_num(probabilities), settings) if stops else None
    return None if chunk is None or chunk == len(stops) - 1 else stops[chunk]


def _last_kept_chunk(stops: Sequence[int], p: PerChunk, settings: RevisionSettings) -> int | None:
    if settings.cut == "fixed":
        return int(np.abs(np.array(stops) - settings.fixed_share * stops[-1]).argmin())
    ignored = int(settings.ignored_share * len(stops))
    results = [chunk for chunk in range(ignored, len(stops)) if p[chunk] >= RESULT]
    if settings.cut == "strong":
        likeliest = int(p[: results[0] + 1 if results else None].argmax())
        return likeliest if p[likeliest] >= LIKELY_RESULT else None
    if not results:
        return None
    if settings.cut == "weak":
        separate = (chunk for run, chunk in enumerate(results) if chunk != results[0] + run)
        return next(separate, results[-1])
    return results[0]
