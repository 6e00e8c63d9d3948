"""Simulated runs of the sync probe, with errors shaped like those of bf16.

They have heavier tails than `benchmarks/sync_probe.py --measure` finds. They are drawn anew at each step, and the
reply is taken to stay the same, which gives each test the most chances to be wrong.
"""

from dataclasses import dataclass

import numpy as np

from grpoctl.rollout.samplers.probes import TOKENS, Probe, drawn_until, gap, left_behind

MAX_GAP, STEPS = 0.1, 100
SPREAD, REPLY_SPREAD = 0.8, 0.25  # Of the logarithm of an error's scale: between tokens, and between replies.
CANARY_DISTANCE, CANARY_REPLIES = 1.0, 8


@dataclass(frozen=True)
class Rounding:
    """`mean` is a healthy server's gap, of whose variance the learner's own rounding makes `learners_share`."""

    mean: float
    learners_share: float = 0.5


def scales(stream, mean):
    """For one reply, the deviations of errors whose mean size is `mean`."""
    logs = stream.normal(0, SPREAD, TOKENS) + stream.normal(0, REPLY_SPREAD)
    return np.exp(logs - (SPREAD**2 + REPLY_SPREAD**2) / 2) * mean * (np.pi / 2) ** 0.5


def probe(stream, rounding, deviations):
    ours, theirs = stream.normal(size=(2, TOKENS)) * deviations
    share = rounding.learners_share
    return Probe(range(TOKENS), (theirs * (1 - share) ** 0.5).tolist(), (ours * share**0.5).tolist())


def server(stream, rounding):
    """A `Draw` whose seeds keep their replies."""
    replies = {}

    def draw(seeds):
        replies.update({seed: scales(stream, rounding.mean) for seed in seeds if seed not in replies})
        return [probe(stream, rounding, replies[seed]) for seed in seeds]

    return draw


def alarmed(stream, rounding):
    """Whether a healthy run is stopped, by the tests that `Sync.update` makes."""
    healthy, canary, last = server(stream, rounding), server(stream, Rounding(CANARY_DISTANCE)), None
    least = gap(server(stream, Rounding(CANARY_DISTANCE))(range(CANARY_REPLIES))) / 3
    for _ in range(STEPS):
        far = gap(drawn_until(canary, lambda apart: apart >= least))
        probes = drawn_until(healthy, lambda apart: apart <= MAX_GAP)
        if far < least or gap(probes) > MAX_GAP or (last and left_behind(last, probes[0])):
            return True
        last = probes[0]
    return False


def alarmed_by_12_tokens(stream, rounding):
    """The same for the simplest rule, which holds the mean of one short reply to the limit."""
    healthy = server(stream, rounding)
    replies = (healthy(range(1))[0] for _ in range(STEPS))
    return any(gap([Probe((), reply.theirs[:12], reply.ours[:12])]) > MAX_GAP for reply in replies)


def false_alarms(rounding, runs, rule=alarmed):
    stream = np.random.default_rng(0)
    return sum(rule(stream, rounding) for _ in range(runs))


def misses(rounding, trials):
    """How often a server passes that did not load the canary, or that stayed on it."""
    stream, missed = np.random.default_rng(0), 0
    for _ in range(trials):
        least = gap(server(stream, Rounding(CANARY_DISTANCE))(range(CANARY_REPLIES))) / 3
        missed += gap(drawn_until(server(stream, rounding), least.__le__)) >= least
        missed += gap(drawn_until(server(stream, Rounding(CANARY_DISTANCE)), MAX_GAP.__ge__)) <= MAX_GAP
    return missed
