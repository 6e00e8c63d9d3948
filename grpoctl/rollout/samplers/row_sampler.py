"""The local sampler's plain path: padded batches on the model's own cache, which suits every kind of layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch

from ...models.network import Network
from ...models.rows import Rows, prove_rows
from .picking import pick_tokens
from .sampler import Request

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
        self._batch: Iterator[list[Request]] = iter(())

    @contextmanager
    def serving(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._waiting, self._batch = [], iter(())

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def release(self, stream: object) -> None:
        """Nothing is kept between turns."""

    @torch.inference_mode()
    def advance(self) -> list[Request]:
        if (finished := next(self._batch, None)) is not None:
            return finished
        size = max(1, BATCH_TOKENS // max(len(request.context) for request in self._waiting))
        self._batch, self._waiting = self._decode(self._waiting[:size]), self._waiting[size:]
        return next(self._batch)

    def _decode(self, requests: list[Request]) -> Iterator[list[Request]]:
        contexts = list(dict.fromkeys(tuple(request.context) for request in requests))
        rows = [contexts.index(tuple(request.context)) for request in requests]
        batch = Rows(self.network, contexts)
        while True:
            pick_tokens(self.network.logits(batch.hidden), rows, requests)
            yield [request for request in requests if request.finished]
            kept = [row for row, request in zip(rows, requests, strict=True) if not request.finished]
            if not kept:
                return
            requests = [request for request in requests if not request.finished]
            batch.extend(kept, [request.ids[-1] for request in requests])
            rows = list(range(len(requests)))
