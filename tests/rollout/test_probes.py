"""The sync probe's verdicts, simulated under the rounding of bf16. benchmarks/sync_probe.py runs more of the same."""

import math

import pytest
from probe_simulation import Rounding, alarmed_by_12_tokens, false_alarms, misses

from grpoctl.rollout.samplers.probes import TOKENS, Probe, drawn_until, gap, left_behind


def test_rounding_that_ended_most_runs_now_ends_none():
    assert false_alarms(Rounding(0.06), runs=40, rule=alarmed_by_12_tokens) > 20
    assert false_alarms(Rounding(0.06), runs=150) == 0


def test_rounding_does_not_hide_a_server_that_stays_on_the_canary_or_never_loads_it():
    assert misses(Rounding(0.06), trials=200) == 0


@pytest.mark.parametrize("followed", [0, 1])
def test_in_full_precision_the_least_step_shows_a_server_that_stayed(followed):
    ids, before = range(TOKENS), [-1.0] * TOKENS
    after = Probe(ids, [-1 + 0.001 * followed] * TOKENS, [-1 + 0.001] * TOKENS)
    assert left_behind(Probe(ids, before, before), after) == (not followed)


def test_log_probs_that_are_no_numbers_never_pass():
    probes = drawn_until(lambda seeds: [Probe([1], [math.nan], [-1.0]) for _ in seeds], lambda apart: apart <= 0.1)
    assert math.isnan(gap(probes))
