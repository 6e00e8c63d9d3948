"""Going on with fewer requests at once when sampling runs out of memory."""

import math
from collections.abc import Callable, Sequence

from ...core.errors import RunError
from ...core.progress import log
from ...models.devices.room import is_out_of_memory
from .sampler import Request


class Shedding:
    """How many requests are sampled at once: half as many after memory ran out, and one more for each that finishes.

    A request keeps its tokens, and its next depends only on those and its seed, so shedding changes no reply.
    """

    def __init__(self) -> None:
        self._limit = math.inf
        self._failed_alone: Request | None = None

    def admit(self, requests: list[Request]) -> list[Request]:
        return requests[: int(min(self._limit, len(requests)))]

    def attempt(self, work: Callable[[], list[Request]], requests: Sequence[Request]) -> list[Request] | None:
        """The requests that `work` finishes. None if memory ran out, and then the caller must free every cache."""
        try:
            finished = work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._shed(requests)
            return None
        self._limit, self._failed_alone = self._limit + len(finished), None
        return finished

    def _shed(self, requests: Sequence[Request]) -> None:
        first = requests[0]
        if first is self._failed_alone:  # The first time, the caches of others may have been in its way.
            raise RunError(
                f"Sampling ran out of memory on a single context of {len(first.context) + len(first.ids):,} tokens.\n"
                "Free the device and resume, or start again with a lower rollout.max_context or a smaller model."
            ) from None
        if self._limit == math.inf:
            log.info("Sampling ran out of memory. Going on with fewer replies at once.")
        self._limit, self._failed_alone = max(1, len(requests) // 2), first if len(requests) == 1 else None
