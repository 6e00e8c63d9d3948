"""The local sampler's plain path: padded batches on the model's own cache, which suits every kind of layer."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..models.network import Network
from .picking import pick_tokens
from .sampler import Request

BATCH_TOKENS = 32_768


class RowSampler:
    """Equal contexts are computed once and finished rows leave the batch, but each turn reads its context anew."""

    def __init__(self, network: Network) -> None:
        self.network = network
        accepted = inspect.signature(network.model.base_model.forward).parameters
        self._cache_name = next(name for name in ("cache", "past_key_values", "cache_params") if name in accepted)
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
        network = self.network
        contexts = list(dict.fromkeys(tuple(request.context) for request in requests))
        width = max(map(len, contexts))
        ids = network.tensor([[0] * (width - len(context)) + list(context) for context in contexts])
        mask = network.tensor([[0] * (width - len(context)) + [1] * len(context) for context in contexts])
        rows = [contexts.index(tuple(request.context)) for request in requests]
        cache = None
        while True:
            hidden, cache = self._forward(ids, mask, cache)
            pick_tokens(network.logits(hidden), rows, requests)
            yield [request for request in requests if request.finished]
            kept = [row for row, request in zip(rows, requests, strict=True) if not request.finished]
            if not kept:
                return
            if kept != list(range(len(mask))):
                cache.reorder_cache(network.tensor(kept))
            requests = [request for request in requests if not request.finished]
            ids = network.tensor([request.ids[-1:] for request in requests])
            mask = torch.nn.functional.pad(mask[kept], (0, 1), value=1)
            rows = list(range(len(requests)))

    def _forward(self, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"attention_mask": mask, "position_ids": positions, "use_cache": True, self._cache_name: cache}
        output = self.network.forward(ids, **inputs)
        return output.last_hidden_state[:, -1], getattr(output, self._cache_name)
