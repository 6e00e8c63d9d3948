"""The local sampler's fast path. Contexts live in prefix trees, so a distinct prefix is computed once.

That one rule shares a group's prompt, keeps the cache between turns, and merges members while they say the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ...models.network import Network
from ...models.prefix.attention import Growth
from ...models.prefix.stores import NodeStore
from ...models.prefix.tree import PrefixTree
from .picking import pick_tokens
from .sampler import Request

# Each row attends over its whole tree, masked, so trees stay small: a few strangers, or more that share a prompt.
STRANGERS = 8
RELATIVES = 32
PREFILL_TOKENS = 2048


@dataclass(eq=False)
class Cache:
    """A tree with its nodes' keys, values and last hidden states. It is freed with the last stream in it."""

    tree: PrefixTree = field(default_factory=PrefixTree)
    store: NodeStore = field(default_factory=NodeStore)
    joined: int = 0


class TreeSampler:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._streams: dict[object, tuple[Cache, list[int]]] = {}
        self._requests: list[Request] = []

    @contextmanager
    def serving(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._streams, self._requests = {}, []

    def submit(self, request: Request) -> None:
        self._requests.append(request)

    def release(self, stream: object) -> None:
        self._streams.pop(stream, None)

    @torch.inference_mode()
    def advance(self) -> list[Request]:
        """One forward pass over all new nodes, prompts and single tokens alike, and a token for each request."""
        starts: dict[Cache, int] = {}
        tips: dict[Request, tuple[Cache, int]] = {}
        added = 0
        for request in self._requests:
            if added >= PREFILL_TOKENS and not request.ids:
                continue
            cache, path = self._streams.get(request.stream) or self._join(request)
            before = len(cache.tree)
            starts.setdefault(cache, before)
            cache.tree.extend(path, request.ids[-1:] or request.context[len(path) :])
            added += len(cache.tree) - before
            tips[request] = cache, path[-1]
        growths = [Growth(cache.tree, start, cache.store) for cache, start in starts.items() if start < len(cache.tree)]
        if growths:
            for growth, hidden in zip(
                growths, self.network.grow(growths).split([g.size for g in growths]), strict=True
            ):
                assert growth.store is not None
                growth.store.append("hidden", growth.start, hidden)
        rows = {tip: row for row, tip in enumerate(dict.fromkeys(tips.values()))}
        logits = self.network.logits(torch.stack([cache.store.tensors["hidden"][node] for cache, node in rows]))
        pick_tokens(logits, [rows[tip] for tip in tips.values()], list(tips))
        self._requests = [request for request in self._requests if not request.finished]
        return [request for request in tips if request.finished]

    def _join(self, request: Request) -> tuple[Cache, list[int]]:
        caches = dict.fromkeys(cache for cache, _ in self._streams.values())
        shares = {cache: len(cache.tree.find(request.context)) / len(request.context) for cache in caches}
        open_to_it = [
            cache
            for cache, share in shares.items()
            if cache.joined < (2 * RELATIVES if share == 1 else RELATIVES if share > 0.5 else STRANGERS)
        ]
        cache = max(open_to_it, key=shares.__getitem__) if open_to_it else Cache()
        cache.joined += 1
        self._streams[request.stream] = cache, []
        return self._streams[request.stream]
