"""A sampler that asks inference servers. An episode stays on one, whose prefix cache holds its context."""

import queue
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress

from ...core.errors import RunError
from ...core.progress import log
from ...models.policy import Policy
from .sampler import Request
from .server_sync import Sync
from .servers import Reply, Server, Unreachable

WAIT_SECONDS = 0.02


class ServerSampler:
    """Samples on servers, for many passes. `policy` gives the present one, and `awake` holds the servers ready."""

    def __init__(
        self,
        servers: list[Server],
        sync: Sync,
        policy: Callable[[], Policy],
        awake: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._servers, self._sync, self._policy, self._awake = servers, sync, policy, awake
        self._homes: dict[object, Server] = {}
        self._asked: dict[Future[Reply], tuple[Request, Server]] = {}
        self._ended: queue.SimpleQueue[Future[Reply]] = queue.SimpleQueue()

    @contextmanager
    def serving(self) -> Iterator[None]:
        try:
            with self._awake():
                self._sync.update(self._servers, self._policy())
                try:
                    yield
                finally:
                    self._hang_up()
        except Unreachable as error:
            raise RunError(f"The sampler's server does not answer ({error}). Finished episodes are stored.") from None

    def close(self) -> None:
        self._sync.withdraw(self._servers)

    def submit(self, request: Request) -> None:
        if self._homes.get(request.stream) not in self._servers:
            load = Counter(self._homes.values())
            self._homes[request.stream] = min(self._servers, key=load.__getitem__)
        server = self._homes[request.stream]
        future = server.generate(request, self._sync.adapter)
        self._asked[future] = request, server
        future.add_done_callback(self._ended.put)

    def release(self, stream: object) -> None:
        self._homes.pop(stream, None)

    def advance(self) -> list[Request]:
        """Wait a little for one reply, and give all that have come."""
        ended = []
        with suppress(queue.Empty):
            ended.append(self._ended.get(timeout=WAIT_SECONDS))
            while True:
                ended.append(self._ended.get_nowait())
        return [request for future in ended if (request := self._finish(future))]

    def _finish(self, future: Future[Reply]) -> Request | None:
        """Write a reply into its request. If its server is gone, ask another instead."""
        request, server = self._asked.pop(future)
        if isinstance(error := future.exception(), Unreachable) and set(self._servers) - {server}:
            if server in self._servers:
                log.warning(f"Going on without {error}")
                self._servers.remove(server)
            self.submit(request)
            return None
        for token, logprob in zip(*future.result(), strict=True):
            if not request.finished:  # A server that takes several tokens in a step runs past a stop string.
                request.ids.append(token)
                request.logprobs.append(logprob)
        return request

    def _hang_up(self) -> None:
        for future in self._asked:
            future.cancel()
        self._homes, self._asked, self._ended = {}, {}, queue.SimpleQueue()
