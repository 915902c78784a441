"""Finding where a response stops thinking, on the token ids as they were sampled."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from grpo.core import THINK_CLOSE, THINK_OPEN, Phases


def find_phases(pieces: Sequence[str], template_opens: bool) -> Phases:
    """Split a response at its first `</think>`, given each token's spelling.

    The tag may be one token or several, and those may run into the text around it. Every token
    that overlaps it is in neither phase.
    """
    spelled, count = "".join(pieces), len(pieces)
    start = spelled.find(THINK_CLOSE)
    if start < 0:
        thinking = count if template_opens or THINK_OPEN in spelled else 0
        return Phases(slice(0, thinking), slice(thinking, count), closed=False)
    ends = list(accumulate(map(len, pieces)))
    first, last = bisect_right(ends, start), bisect_left(ends, start + len(THINK_CLOSE))
    return Phases(slice(0, first), slice(last + 1, count), closed=True)
