"""The local sampler's fast path. Contexts live in prefix trees, so a distinct prefix is computed once.

That one rule shares a group's prompt, keeps the cache between turns, and merges members while they say the same.
Recurrent layers keep a state only where each stream stands, and at the forks and the end of its first context.
"""

from array import array
from collections.abc import Iterator, MutableSequence, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from ...models.cpu.spinning import release_team
from ...models.decoding.plain import Decoder, PlainDecoder
from ...models.network import Network
from ...models.prefix.attention import NewNodes
from ...models.prefix.stores import Store
from ...models.prefix.tree import PrefixTree
from .picking import pick_tokens
from .sampler import Request
from .shedding import Shedding

# Each row attends over its whole tree, masked, so trees stay small: a few unrelated streams, or more with one prompt.
MAX_UNRELATED = 8
MAX_RELATED = 32
PREFILL_TOKENS = 2048


@dataclass(eq=False)
class Cache:
    """A tree with its nodes' keys, values and last hidden states. It is freed with the last stream in it."""

    store: Store
    tree: PrefixTree = field(default_factory=PrefixTree)
    joined: int = 0


@dataclass(eq=False)
class Stream:
    """A context's nodes. Those that it `holds` keep their recurrent states, for streams that join later."""

    cache: Cache
    path: MutableSequence[int] = field(default_factory=lambda: array("q"))  # Each step copies it: a list is slow.
    holds: list[int] | None = None


class TreeSampler:
    def __init__(self, network: Network, decoder: Decoder | None = None) -> None:
        self.network = network
        self._decoder: Decoder = decoder or PlainDecoder(network)
        self._streams: dict[object, Stream] = {}
        self._requests: list[Request] = []
        self._shedding = Shedding()

    @contextmanager
    def serving(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._streams, self._requests = {}, []
            self._decoder.clear(expect_as_much=True)

    def submit(self, request: Request) -> None:
        self._requests.append(request)

    def release(self, stream: object) -> None:
        self._streams.pop(stream, None)

    def advance(self) -> list[Request]:
        requests = self._shedding.admit(self._requests)
        if (finished := self._shedding.attempt(partial(self._step, requests), requests)) is None:
            self._streams = {}
            self._decoder.clear(expect_as_much=False)
            return []
        self._requests = [request for request in self._requests if request not in finished]
        if not self._requests:
            release_team()  # With `train.lag`, the update has the cores meanwhile.
        return finished

    @torch.inference_mode()
    def _step(self, requests: list[Request]) -> list[Request]:
        """Compute all new nodes, prompts and single tokens alike, and pick a token for each request."""
        starts: dict[Cache, int] = {}
        leaves: dict[Request, tuple[Store, int]] = {}
        added, recurrent = 0, self.network.recurrent
        for request in requests:
            if added >= PREFILL_TOKENS and not (request.ids and request.stream in self._streams):
                continue
            stream = self._streams.get(request.stream) or self._join(request)
            cache, path, states = stream.cache, stream.path, stream.cache.store.states
            before = len(cache.tree)
            starts.setdefault(cache, before)
            cache.tree.extend(path, _tokens_from(len(path), request), states.after if recurrent else None)
            if recurrent:
                states.wanted.add(path[-1])
            added += len(cache.tree) - before
            leaves[request] = cache.store, path[-1]
        self._decoder.grow([NewNodes(each.tree, at, each.store) for each, at in starts.items() if at < len(each.tree)])
        if recurrent:
            self._drop_states()
        rows = {leaf: row for row, leaf in enumerate(dict.fromkeys(leaves.values()))}
        logits = self.network.logits(self._decoder.hidden(list(rows)))
        pick_tokens(logits, [rows[leaf] for leaf in leaves.values()], list(leaves))
        return [request for request in leaves if request.finished]

    def _drop_states(self) -> None:
        kept: dict[Cache, set[int]] = {}
        for stream in self._streams.values():
            if stream.holds is None:
                stream.holds = [node for node in stream.path if node in stream.cache.store.states.after]
            kept.setdefault(stream.cache, set()).update(stream.holds, stream.path[-1:])
        for cache, nodes in kept.items():
            cache.store.states.keep_only(nodes)

    def _join(self, request: Request) -> Stream:
        caches = dict.fromkeys(stream.cache for stream in self._streams.values())
        shares = {cache: len(cache.tree.find(request.context)) / len(request.context) for cache in caches}
        with_room = [
            cache
            for cache, share in shares.items()
            if cache.joined < (2 * MAX_RELATED if share == 1 else MAX_RELATED if share > 0.5 else MAX_UNRELATED)
        ]
        cache = max(with_room, key=shares.__getitem__) if with_room else Cache(self._decoder.store())
        cache.joined += 1
        self._streams[request.stream] = Stream(cache)
        return self._streams[request.stream]


def _tokens_from(start: int, request: Request) -> Sequence[int]:
    """The context and then the reply so far, from position `start` on."""
    return [*request.context[start:], *request.ids[max(0, start - len(request.context)) :]]
