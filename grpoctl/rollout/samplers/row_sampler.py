"""The local sampler's plain path: padded batches on the model's own cache, which suits every kind of layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

import torch

from ...models.cpu.spinning import release_team
from ...models.network import Network
from ...models.rows import Rows, prove_rows
from .picking import pick_tokens
from .sampler import Request
from .shedding import Shedding

BATCH_TOKENS = 32_768

_proven: WeakSet[Network] = WeakSet()


class RowSampler:
    """Samples in batches. Equal contexts are computed once and finished rows leave, but each turn prefills anew."""

    def __init__(self, network: Network) -> None:
        if network not in _proven:
            prove_rows(network)
            _proven.add(network)
        self.network = network
        self._waiting: list[Request] = []
        self._running: list[Request] = []
        self._steps: Iterator[list[Request]] = iter(())
        self._shedding = Shedding()

    @contextmanager
    def serving(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._waiting, self._running, self._steps = [], [], iter(())

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def release(self, stream: object) -> None:
        """Nothing is kept between turns."""

    @torch.inference_mode()
    def advance(self) -> list[Request]:
        if not self._running:
            size = max(1, BATCH_TOKENS // max(len(request.context) + len(request.ids) for request in self._waiting))
            self._running = self._shedding.admit(self._waiting[:size])
            self._steps, self._waiting = self._decode(self._running), self._waiting[len(self._running) :]
        if (finished := self._shedding.attempt(partial(next, self._steps), self._running)) is None:
            self._waiting, self._running = self._running + self._waiting, []  # The error has ended the generator.
            return []
        self._running = [request for request in self._running if request not in finished]
        if not self._running:
            self._steps = iter(())
            release_team()
        return finished

    def _decode(self, requests: list[Request]) -> Iterator[list[Request]]:
        """Each step gives the requests that it finishes. The generator holds the cache."""
        wholes = [(*request.context, *request.ids) for request in requests]
        contexts = list(dict.fromkeys(wholes))
        rows = [contexts.index(whole) for whole in wholes]
        batch = Rows(self.network, contexts)
        while True:
            pick_tokens(self.network.logits(batch.hidden), rows, requests)
            finished = [request for request in requests if request.finished]
            yield finished
            kept = [row for row, request in zip(rows, requests, strict=True) if request not in finished]
            requests = [request for request in requests if request not in finished]
            batch.extend(kept, [request.ids[-1] for request in requests])
            rows = list(range(len(requests)))
