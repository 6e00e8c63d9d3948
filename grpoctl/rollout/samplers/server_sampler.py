"""A sampler that asks inference servers. An episode stays on one, whose prefix cache holds its context."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from ...core.errors import RunError
from ...core.progress import log
from ...models.policy import Policy
from .sampler import Request
from .server_sync import Sync
from .servers import Reply, Server, Unreachable

TRIES = 3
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
        self._ended: queue.SimpleQueue[tuple[Request, Server, Reply | Exception]] = queue.SimpleQueue()

    @contextmanager
    def serving(self) -> Iterator[None]:
        try:
            with self._awake():
                self._sync.update(self._servers, self._policy())
                yield
        except Unreachable as error:
            raise RunError(f"The sampler's server does not answer ({error}). Finished episodes are stored.") from None
        finally:
            self._homes, self._ended = {}, queue.SimpleQueue()

    def close(self) -> None:
        self._sync.withdraw(self._servers)

    def submit(self, request: Request) -> None:
        if self._homes.get(request.stream) not in self._servers:
            load = Counter(self._homes.values())
            self._homes[request.stream] = min(self._servers, key=load.__getitem__)
        server, ended = self._homes[request.stream], self._ended
        threading.Thread(target=lambda: ended.put((request, server, self._ask(server, request))), daemon=True).start()

    def release(self, stream: object) -> None:
        self._homes.pop(stream, None)

    def advance(self) -> list[Request]:
        with suppress(queue.Empty):
            request, server, reply = self._ended.get(timeout=WAIT_SECONDS)
            if isinstance(reply, Unreachable) and set(self._servers) - {server}:
                if server in self._servers:
                    log.warning(f"Going on without {reply}")
                    self._servers.remove(server)
                self.submit(request)
            elif isinstance(reply, Exception):
                raise reply
            else:
                for token, logprob in zip(*reply, strict=True):
                    if not request.finished:  # A server that takes several tokens in a step runs past a stop string.
                        request.ids.append(token)
                        request.logprobs.append(logprob)
                return [request]
        return []

    def _ask(self, server: Server, request: Request, tries: int = TRIES) -> Reply | Exception:
        try:
            return server.generate(request, self._sync.adapter)
        except Exception as error:
            if not isinstance(error, Unreachable) or tries == 1:
                return error
        time.sleep(0.2)
        return self._ask(server, request, tries - 1)
