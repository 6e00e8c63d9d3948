"""What an environment is: the interface that plug-ins implement."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from .messages import Message
from .settings import DataSettings, SandboxSettings
from .task import Split, Task

ScriptedPolicy = Callable[[list[dict[str, Any]]], str]


@dataclass(frozen=True)
class Step:
    """An environment's answer to one reply.

    `reward` and each of `parts` are summed over the episode; parts are logged, and only `reward` is trained on.
    The last `success` that is not None stands, and `info` (JSON, printed by `show`) is merged turn by turn.
    With `restart`, `messages` are the whole of the next prompt, and the policy no longer sees what came before.
    """

    messages: Sequence[Message] = ()
    reward: float = 0.0
    done: bool = False
    parts: Mapping[str, float] = field(default_factory=dict)
    success: bool | None = None
    info: Mapping[str, Any] = field(default_factory=dict)
    restart: bool = False


@dataclass(frozen=True)
class Context:
    """What the run tells its environment and reward functions.

    `owner` is unique to the run and labels its sandboxes. `cache` is a folder, shared by the runs of a home, for
    things that can be made again. `training` is true for `train`, `sft`, `dpo` and `check`, which need splits.
    """

    owner: str
    cache: Path
    max_turns: int = 1
    training: bool = False
    data: DataSettings = field(default_factory=DataSettings)
    sandbox: SandboxSettings = field(default_factory=SandboxSettings)


class Env:
    """One play of one task. A subclass must define two methods, `reset` and `step`. All the rest is optional.

    The engine makes a new object for every episode, so keep `__init__` cheap. Its keywords come from `--env-arg`.
    An exception from any method is the environment's failure and is never scored: score the policy's mistakes.
    """

    def reset(self, task: Task) -> list[Message]:
        """Required. Start the episode and give the prompt. The same task must give the same start."""
        raise NotImplementedError(f"{type(self).__name__} must define reset(task)")

    def step(self, reply: Message) -> Step:
        """Required. Answer the policy's reply with a reward and the next messages, or end the episode."""
        raise NotImplementedError(f"{type(self).__name__} must define step(reply)")

    context: Context
    """What the run tells its environment. It is set before `__init__` runs."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings by dotted key, such as `{"rollout.max_turns": 6}`."""

    cpu_defaults: ClassVar[Mapping[str, Any]] = {}
    """Smaller sizes, laid over `defaults` where there is no GPU."""

    policies: ClassVar[Mapping[str, ScriptedPolicy]] = {}
    """Scripted baselines for `--policy NAME`. One named `noop` replaces the empty reply."""

    tools: Sequence[Mapping[str, Any]] = ()
    """JSON schemas of functions, as chat templates take them. A reply's calls then reach `step` in
    `extra["tool_calls"]`, each `{"function": {"name": ..., "arguments": ...}}`. Answer with `tool` messages."""

    rewarded: ClassVar[bool] = True
    """False for an environment that leaves all scoring to `--reward`."""

    reads_data: ClassVar[bool] = False
    """True for an environment whose tasks come from `context.data.path`, which `--data` sets."""

    reads_columns: ClassVar[bool] = False
    """True for one that reads that file with `grpoctl.read_tasks`, and so takes `--prompt` and `--answer`."""

    path_arguments: ClassVar[Sequence[str]] = ()
    """Arguments that may name a file or folder. One that does is stored as an absolute path."""

    def tasks(self, split: Split) -> Sequence[Task]:
        """A split's tasks in a fixed order. By default they hold only a seed, and no two splits share one."""
        seeds = {"train": range(10_000), "val": range(10_000, 10_100), "test": range(20_000, 20_100)}[split]
        return [Task(id=f"seed-{seed}", seed=seed) for seed in seeds]

    def stop(self) -> Step:
        """Give the last reward of an episode that ran out of turns, tokens or time before it was done."""
        return Step(done=True)

    def prompt(self, task: Task) -> list[Message] | None:
        """The prompt, where it can be had without `reset`. Tasks that are too long are then skipped up front."""
        return None

    def expert(self) -> str:
        """The reference policy's next reply, for `--policy expert`."""
        raise NotImplementedError(f"{type(self).__name__} has no expert")

    def cheats(self) -> Mapping[str, Sequence[str]]:
        """Named lists of replies that try to be paid without solving the task just reset. `check` plays them."""
        return {}

    def close(self) -> None:
        """Release what the episode holds. Always called, also after an error."""
