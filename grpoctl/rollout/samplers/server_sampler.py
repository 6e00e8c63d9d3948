"""A sampler that asks inference servers. An episode stays on one, whose prefix cache holds its context."""

import queue
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from ...core.errors import RunError
from ...core.progress import log
from ...models.policy import Policy
from .sampler import Request, Sampler
from .server_sync import Sync
from .servers import Reply, Server, Unreachable

WAIT_SECONDS = 0.02


class ServerSampler:
    """Samples on servers, for many passes. `policy` gives the present one, and `awake` holds the servers ready.

    A context that a server has no room for goes to the policy's `local` sampler, so that none is refused or cut.
    """

    def __init__(
        self,
        servers: list[Server],
        sync: Sync,
        policy: Callable[[], Policy],
        awake: Callable[[], AbstractContextManager[object]],
        local: Callable[[Policy], Sampler],
    ) -> None:
        self._servers, self._sync, self._policy, self._awake = servers, sync, policy, awake
        self._open_local, self._pass, self._warned = local, ExitStack(), False
        self._local: Sampler | None = None
        self._too_long: set[Request] = set()
        self._homes: dict[object, Server] = {}
        self._asked: dict[Future[Reply], tuple[Request, Server]] = {}
        self._ended: queue.SimpleQueue[Future[Reply]] = queue.SimpleQueue()

    @contextmanager
    def serving(self) -> Iterator[None]:
        try:
            with self._awake(), self._pass:
                self._pass.callback(self._hang_up)
                self._sync.update(self._servers, self._policy())
                yield
        except Unreachable as error:
            raise RunError(f"The sampler's server does not answer ({error}). Finished episodes are stored.") from None

    def close(self) -> None:
        self._sync.withdraw(self._servers)

    def submit(self, request: Request) -> None:
        if self._homes.get(request.stream) not in self._servers:
            load = Counter(self._homes.values())
            self._homes[request.stream] = min(self._servers, key=load.__getitem__)
        server = self._homes[request.stream]
        if len(request.context) + request.max_new_tokens > server.context:
            self._too_long.add(request)
            self._local_beside(server).submit(request)
            return
        future = server.generate(request, self._sync.adapter)
        self._asked[future] = request, server
        future.add_done_callback(self._ended.put)

    def release(self, stream: object) -> None:
        self._homes.pop(stream, None)
        if self._local:
            self._local.release(stream)

    def advance(self) -> list[Request]:
        """Wait a little for one reply, and give all that have come."""
        ended, here = [], self._local.advance() if self._local and self._too_long else []
        with suppress(queue.Empty):
            ended.append(self._ended.get(timeout=0 if self._too_long else WAIT_SECONDS))
            while True:
                ended.append(self._ended.get_nowait())
        self._too_long.difference_update(here)
        return here + [request for future in ended if (request := self._finish(future))]

    def _local_beside(self, server: Server) -> Sampler:
        if not self._warned:
            self._warned = True
            log.warning(
                f"The server has room for contexts of {server.context} tokens, so longer ones are sampled in this "
                "process, slowly. Give it more memory, or lower rollout.max_context."
            )
        if self._local is None:
            self._local = self._open_local(self._policy())
            self._pass.enter_context(self._local.serving())
        return self._local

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
        self._local, self._too_long = None, set()
