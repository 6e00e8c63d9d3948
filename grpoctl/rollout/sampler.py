"""What the rollout engine asks of a sampler."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Decoding:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: frozenset[int] = frozenset()


@dataclass(eq=False)
class Request:
    """One reply to sample, which the sampler writes into `ids` and `logprobs`.

    `stream` stands for the context, which a later request of the same stream lengthens. `seed` alone decides the
    random numbers. Log-probs are at the temperature, before top-p and top-k, as the learner computes them.
    """

    stream: object
    context: Sequence[int]
    max_new_tokens: int
    seed: int
    decoding: Decoding
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return len(self.ids) >= self.max_new_tokens or (bool(self.ids) and self.ids[-1] in self.decoding.stop_ids)


class Sampler(Protocol):
    """Called from the engine's thread alone."""

    def serving(self) -> AbstractContextManager[object]:
        """Hold the policy's present weights, and whatever is cached from them, for one pass."""

    def submit(self, request: Request) -> None: ...

    def advance(self) -> list[Request]:
        """Work a little on the submitted requests, and return those that are now finished."""

    def release(self, stream: object) -> None:
        """The stream has ended."""
