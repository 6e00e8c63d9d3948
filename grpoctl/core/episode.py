"""The record of one play of a task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .messages import Message
from .task import Split, Task

Outcome = Literal["finished", "max_turns", "max_tokens", "timeout", "error"]

RAN_OUT = "agent_ran_out"
"""In the `info` of an agent's episode: why the gateway gave it no further reply."""
LOWEST = "lowest_of_group"
"""True in the `info` of such an episode if its reward is not its own, but its group's lowest."""
TAMPERING_KEYS = ("tampering", "flagged")
"""In an episode's `info`: what its environment says that the policy did to the tests."""


@dataclass(frozen=True)
class Turn:
    """The tokens that one turn adds: what the policy was shown, then what it sampled, with their log-probs.

    With `restart`, `prompt_ids` begin a new context; otherwise they follow the turn before.
    """

    prompt_ids: tuple[int, ...]
    reply_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    restart: bool = False


@dataclass(frozen=True)
class Episode:
    """One play of a task. `reward` is None after an error, and where no reward function applied.

    Until `graded`, `reward` and `parts` hold only the environment's share. `group` is the group's place in its pass.
    `restarts` are the places in `messages` at which a new context, or an agent's next branch, begins. A `teacher`
    played in the policy's place, so the episode says nothing about the policy.
    """

    task: Task
    step: int = 0
    split: Split = "train"
    group: int = 0
    sample: int = 0
    messages: tuple[Message, ...] = ()
    turns: tuple[Turn, ...] = ()
    outcome: Outcome = "finished"
    reward: float | None = None
    parts: Mapping[str, float] = field(default_factory=dict)
    success: bool | None = None
    info: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    graded: bool = False
    prompt_messages: int = 0
    restarts: tuple[int, ...] = ()
    seconds: float = 0.0
    teacher: bool = False

    @property
    def reply_tokens(self) -> int:
        return sum(len(turn.reply_ids) for turn in self.turns)

    @property
    def unscored(self) -> bool:
        """Graded without an error, and every reward function returned None."""
        return self.graded and self.reward is None and self.outcome != "error"

    def contexts(self) -> Iterator[tuple[list[int], list[int]]]:
        """Each unbroken context as its token ids, and the positions in it that the policy sampled."""
        ids: list[int] = []
        sampled: list[int] = []
        for turn in self.turns:
            if turn.restart and ids:
                yield ids, sampled
                ids, sampled = [], []
            ids += turn.prompt_ids
            sampled += range(len(ids), len(ids) + len(turn.reply_ids))
            ids += turn.reply_ids
        if ids:
            yield ids, sampled


def source_of(group: Sequence[Episode]) -> str | None:
    return group[0].task.source_name
