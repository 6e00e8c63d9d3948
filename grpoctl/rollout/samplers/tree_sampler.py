"""The local sampler's fast path. Contexts live in prefix trees, so a distinct prefix is computed once.

That one rule shares a group's prompt, keeps the cache between turns, and merges members while they say the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ...models.network import Network
from ...models.prefix.attention import NewNodes
from ...models.prefix.stores import NodeStore
from ...models.prefix.tree import PrefixTree
from .picking import pick_tokens
from .sampler import Request

# Each row attends over its whole tree, masked, so trees stay small: a few unrelated streams, or more with one prompt.
MAX_UNRELATED = 8
MAX_RELATED = 32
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
        leaves: dict[Request, tuple[Cache, int]] = {}
        added = 0
        for request in self._requests:
            if added >= PREFILL_TOKENS and not request.ids:
                continue
            cache, path = self._streams.get(request.stream) or self._join(request)
            before = len(cache.tree)
            starts.setdefault(cache, before)
            cache.tree.extend(path, request.ids[-1:] or request.context[len(path) :])
            added += len(cache.tree) - before
            leaves[request] = cache, path[-1]
        grown = {cache: NewNodes(cache.tree, at, cache.store) for cache, at in starts.items() if at < len(cache.tree)}
        if new_nodes := list(grown.values()):
            states = self.network.grow(new_nodes).split([new.size for new in new_nodes])
            for cache, hidden in zip(grown, states, strict=True):
                cache.store.append("hidden", starts[cache], hidden)
        rows = {leaf: row for row, leaf in enumerate(dict.fromkeys(leaves.values()))}
        logits = self.network.logits(torch.stack([cache.store.tensors["hidden"][node] for cache, node in rows]))
        pick_tokens(logits, [rows[leaf] for leaf in leaves.values()], list(leaves))
        self._requests = [request for request in self._requests if not request.finished]
        return [request for request in leaves if request.finished]

    def _join(self, request: Request) -> tuple[Cache, list[int]]:
        caches = dict.fromkeys(cache for cache, _ in self._streams.values())
        shares = {cache: len(cache.tree.find(request.context)) / len(request.context) for cache in caches}
        with_room = [
            cache
            for cache, share in shares.items()
            if cache.joined < (2 * MAX_RELATED if share == 1 else MAX_RELATED if share > 0.5 else MAX_UNRELATED)
        ]
        cache = max(with_room, key=shares.__getitem__) if with_room else Cache()
        cache.joined += 1
        self._streams[request.stream] = cache, []
        return self._streams[request.stream]
