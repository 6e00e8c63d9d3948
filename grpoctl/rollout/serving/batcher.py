"""Samples requests that come from any thread at any time, in shared batches."""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress

from ...core.progress import log
from ..gateway.request import Refused
from ..samplers.sampler import Request, Sampler

# This many ended replies stay in the sampler's cache, so that a conversation's next turn computes only what is new.
KEPT = 8

Job = tuple[Request, Future[None]]


class Batcher:
    """At most `slots` requests are sampled at once. The others wait their turn, as all do until it is `running`."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._sampling: dict[Request, Future[None]] = {}
        self._kept: list[Request] = []
        self._stopped, self._lock = False, threading.Lock()

    def submit(self, request: Request) -> Future[None]:
        """The future ends with the request, or raises `Refused`. Cancelling it frees the request's slot."""
        done: Future[None] = Future()
        with self._lock:
            if self._stopped:
                raise _stopping()
            self._waiting.put((request, done))
        return done

    @contextmanager
    def running(self, sampler: Sampler) -> Iterator[None]:
        """Sample on a thread of its own. Leaving refuses whatever is unfinished."""
        thread = threading.Thread(target=self._run, args=(sampler,), name="sampler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._lock:
                self._stopped = True
                self._waiting.put(None)
            thread.join()

    def _run(self, sampler: Sampler) -> None:
        while job := self._waiting.get():
            self._sampling, self._kept, refusal = dict([job]), [], _stopping()
            try:
                if not self._stopped:
                    self._sample(sampler, job[0])
            except Exception as error:  # Such as running out of memory. Later requests get a fresh cache.
                refusal = Refused(f"Sampling failed: {type(error).__name__}: {error}", 500)
                log.warning(str(refusal))
            for done in self._sampling.values():
                with suppress(InvalidStateError):
                    done.set_exception(refusal)

    def _sample(self, sampler: Sampler, first: Request) -> None:
        with sampler.serving():
            sampler.submit(first)
            while self._admit(sampler):
                for request, done in self._sampling.items():
                    if done.cancelled():
                        request.max_new_tokens = len(request.ids) + 1
                for request in sampler.advance():
                    self._kept.append(request)
                    if len(self._kept) > KEPT:
                        sampler.release(self._kept.pop(0).stream)
                    with suppress(InvalidStateError):
                        self._sampling.pop(request).set_result(None)

    def _admit(self, sampler: Sampler) -> bool:
        """Fill the free slots, and wait if all are free. False once stopped."""
        while len(self._sampling) < self._slots and not (self._sampling and self._waiting.empty()):
            if (job := self._waiting.get()) is None:
                self._waiting.put(None)  # For `_run`.
                break
            request, done = job
            if not done.cancelled():
                self._sampling[request] = done
                if earlier := next((kept for kept in self._kept if _extends(request, kept)), None):
                    self._kept.remove(earlier)
                    request.stream = earlier.stream
                sampler.submit(request)
        return not self._stopped


def _extends(request: Request, earlier: Request) -> bool:
    before = (*earlier.context, *earlier.ids)
    return tuple(request.context[: len(before)]) == before


def _stopping() -> Refused:
    return Refused("The server is stopping.", 503)
