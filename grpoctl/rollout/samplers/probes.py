"""Judging by a few sampled replies whether a server runs the learner's weights.

In half precision the two differ by rounding, which is large at a few tokens. So no one token decides anything.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean

TOKENS = 24
LOOKS = (1, 4, 32)  # Replies in all, after each look. Only the last can fail a server.
LEAST_MOVE = 1e-4
LEAST_LEFT_BEHIND, SHARE_LEFT_BEHIND = 10, 0.8


@dataclass(frozen=True)
class Probe:
    """A reply that a server sampled, with its log-probs there and in the learner."""

    ids: Sequence[int]
    theirs: Sequence[float]
    ours: Sequence[float]


Draw = Callable[[range], list[Probe]]
"""Gives a probe for each seed."""


def gap(probes: Sequence[Probe]) -> float:
    return fmean(abs(theirs - ours) for probe in probes for theirs, ours in zip(probe.theirs, probe.ours, strict=True))


def drawn_until(draw: Draw, good: Callable[[float], bool]) -> list[Probe]:
    """Draw more and more probes until their gap is `good`, or there are too many for chance to explain it."""
    probes: list[Probe] = []
    for count in LOOKS:
        probes += draw(range(len(probes), count))
        if good(gap(probes)):
            break
    return probes


def left_behind(before: Probe, after: Probe) -> bool:
    """Whether an update moved the learner's log-probs, and at nearly all of those the server's stayed.

    Each token is held to its own earlier gap, which is the rounding to expect there.
    """
    shared = takewhile(lambda at: before.ids[at] == after.ids[at], range(min(len(before.ids), len(after.ids))))
    stayed = [
        max(abs(after.theirs[at] - before.theirs[at]), abs(before.ours[at] - before.theirs[at])) < moved / 4
        for at in shared
        if (moved := abs(after.ours[at] - before.ours[at])) > LEAST_MOVE
    ]
    return sum(stayed) >= max(LEAST_LEFT_BEHIND, SHARE_LEFT_BEHIND * len(stayed))
