import threading
import time

import pytest
from rollout.rig import load, local

from grpoctl.rollout.gateway.request import Refused
from grpoctl.rollout.samplers.sampler import Decoding, Request
from grpoctl.rollout.serving.batcher import KEPT, Batcher


def asking(context=(5, 6, 7), tokens=4, seed=0):
    return Request(object(), tuple(context), tokens, seed, Decoding())


class Counting:
    """A sampler that adds a token to every request at each step, and fails on one whose seed is 13."""

    def __init__(self):
        self.requests, self.streams, self.widths = [], set(), []

    def serving(self):
        self.requests, self.streams = [], set()
        return threading.Lock()

    def submit(self, request):
        self.requests.append(request)
        self.streams.add(request.stream)

    def advance(self):
        time.sleep(0)
        self.widths.append(len(self.requests))
        for request in self.requests:
            if request.seed == 13:
                raise MemoryError("no room")
            request.ids.append(9)
        finished = [request for request in self.requests if request.finished]
        self.requests = [request for request in self.requests if not request.finished]
        return finished

    def release(self, stream):
        self.streams.remove(stream)


def test_thousands_of_requests_fill_the_slots_and_leave_only_a_few_streams():
    batcher, sampler = Batcher(16), Counting()
    requests = [asking([n], 1 + n % 5) for n in range(3000)]
    futures = list(map(batcher.submit, requests))
    with batcher.running(sampler):
        for future in futures:
            future.result(60)
    assert [len(request.ids) for request in requests] == [1 + n % 5 for n in range(3000)]
    assert set(sampler.widths[:-5]) == {16}
    assert len(sampler.streams) == KEPT


def test_a_cancelled_request_frees_its_slot_and_one_cancelled_in_the_queue_is_never_sampled():
    batcher, endless, queued = Batcher(1), asking(tokens=10**9), asking()
    first, second, third = map(batcher.submit, (endless, queued, asking()))
    with batcher.running(Counting()):
        while not endless.ids:
            time.sleep(0.001)
        second.cancel(), first.cancel()
        third.result(60)
    assert queued.ids == []


def test_a_failure_of_the_sampler_refuses_its_batch_and_no_later_request():
    batcher = Batcher(4)
    futures = [batcher.submit(asking(seed=seed)) for seed in (1, 13)]
    with batcher.running(Counting()):
        assert [(f.exception(60).status, str(f.exception())) for f in futures] == [
            (500, "Sampling failed: MemoryError: no room")
        ] * 2
        batcher.submit(later := asking()).result(60)
    assert len(later.ids) == 4


def test_stopping_refuses_what_is_sampled_what_waits_and_what_comes_later():
    batcher = Batcher(1)
    with batcher.running(Counting()):
        futures = [batcher.submit(asking(tokens=10**9)) for _ in range(3)]
    assert [future.exception(0).status for future in futures] == [503] * 3
    with pytest.raises(Refused, match="stopping"):
        batcher.submit(asking())


def test_a_next_turn_computes_only_its_new_tokens_and_samples_what_a_fresh_cache_does(tiny_model):
    policy, batcher = load(tiny_model), Batcher(4)
    with batcher.running(local(policy).sampler):
        batcher.submit(first := asking(range(10, 110))).result(60)
        before, context = policy.network.tokens_computed, [*first.context, *first.ids, 20, 21]
        batcher.submit(second := asking(context)).result(60)
        assert policy.network.tokens_computed - before < 20
    with (batcher := Batcher(4)).running(local(policy).sampler):
        batcher.submit(fresh := asking(context)).result(60)
    assert second.ids == fresh.ids
