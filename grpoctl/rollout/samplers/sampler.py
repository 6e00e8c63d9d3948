"""What the rollout engine asks of a sampler."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol


def cut_at(text: str, stop: Sequence[str]) -> str:
    """The text before the first of the `stop` strings."""
    return text[: min((text.index(string) for string in stop if string in text), default=None)]


@dataclass(frozen=True)
class StopStrings:
    strings: tuple[str, ...]
    decode: Callable[[Sequence[int]], str]

    def end(self, ids: Sequence[int]) -> bool:
        """Whether the last of `ids` complete one. No token is shorter than a byte, so only a few are decoded."""
        tail = self.decode(ids[-1 - max(len(string.encode()) for string in self.strings) :])
        return any(string in tail for string in self.strings)


@dataclass(frozen=True)
class Decoding:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: frozenset[int] = frozenset()
    min_p: float = 0.0
    stop: StopStrings | None = None


@dataclass(eq=False)
class Request:
    """One reply to sample, which the sampler writes into `ids` and `logprobs`.

    `stream` stands for the context, which a later request of the same stream lengthens. `seed` alone decides the
    random numbers. Log-probs are at the temperature, before top-p, top-k and min-p, as the learner computes them.
    """

    stream: object
    context: Sequence[int]
    max_new_tokens: int
    seed: int
    decoding: Decoding
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def stopped(self) -> bool:
        """Whether the reply has ended itself, with a stop token or a stop string."""
        stop = self.decoding.stop
        return bool(self.ids and (self.ids[-1] in self.decoding.stop_ids or (stop and stop.end(self.ids))))

    @property
    def finished(self) -> bool:
        return len(self.ids) >= self.max_new_tokens or self.stopped


class Sampler(Protocol):
    """Turns requests into sampled tokens. Only the engine's thread calls it."""

    def serving(self) -> AbstractContextManager[object]:
        """Hold the policy's present weights, and whatever is cached from them, for one pass."""

    def submit(self, request: Request) -> None: ...

    def advance(self) -> list[Request]:
        """Work a little on the submitted requests, and return those that are now finished."""

    def release(self, stream: object) -> None:
        """Free whatever is cached for a stream that has ended."""
