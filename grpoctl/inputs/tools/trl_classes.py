"""A class that was written for TRL's `environment_factory=`, as an environment."""

import copy
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar

from ...core.env import Env, Step
from ...core.errors import UsageError
from ...core.images import with_paths
from ...core.messages import Message
from ...core.parts import read_part
from ...core.seeds import content_id, derive_seed
from ...core.task import Split, Task
from ..data.chats import chat_of, is_chat
from ..data.columns import carried_by, with_carried
from ..data.image_rows import images_of, placed, read_with_images
from ..data.tasks import numbered, prompt_of, read_tasks
from .functions import call, finished, is_content, schema_of
from .loop import ToolLoop
from .randomness import Stream, draws_at_random
from .snapshots import STATE, snapshot
from .tool import Tool

RESERVED = ("reset", "get_reward")
NO_PROMPT = [{"role": "user", "content": ""}]


def written_for_trl(cls: type) -> bool:
    """Whether its `reset` takes a row as keywords. Ours takes a task, and has `step`, which in TRL's is a tool."""
    if issubclass(cls, Env) or not inspect.isfunction(reset := getattr(cls, "reset", None)):
        return False
    parameters = [*inspect.signature(reset).parameters.values()][1:]
    takes_row = any(p.kind is p.VAR_KEYWORD or p.name == "prompt" for p in parameters)
    if (step := getattr(cls, "step", None)) is None:
        return takes_row or hasattr(cls, "get_reward")
    ordered = [p.name for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    return takes_row and (not ordered or ("task" not in ordered and "Args:" in (step.__doc__ or "")))


@functools.cache
def as_env(cls: type, prompts: type[Env]) -> type[Env]:
    members = {"wrapped": cls, "rewarded": hasattr(cls, "get_reward"), "draws": draws_at_random(cls)}
    members["__signature__"] = inspect.signature(cls)  # It names what --env-arg can set.
    return types.new_class(cls.__name__, (TrlEnv, prompts), exec_body=lambda body: body.update(members))


@functools.cache
def _schemas(cls: type) -> dict[str, dict[str, Any]]:
    """Those of its public methods, by name, in TRL's order."""
    methods = [pair for pair in inspect.getmembers(cls, inspect.isfunction) if not pair[0].startswith("_")]
    return {name: schema_of(method, f"{cls.__name__}.{name}") for name, method in methods if name not in RESERVED}


class TrlEnv(ToolLoop):
    """Holds one object of the class `wrapped`. Where that `draws` from shared generators, the task seeds them."""

    wrapped: ClassVar[type]
    draws: ClassVar[bool]
    reads_columns = False  # `reset` gets a row as it is.

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self._stream = Stream(0) if self.draws else None
        self._object = self._run(self.wrapped, **arguments)
        self.offer([lambda _: [self._tool(name, schema) for name, schema in _schemas(self.wrapped).items()]])

    def tasks(self, split: Split) -> Sequence[Task]:
        if self.context.data.eval_path and not self.context.data.path:
            raise UsageError("--eval-data is the val split of --data. Give both, or neither.")
        tasks = super().tasks(split) if self.context.data.path else Env.tasks(self, split)
        for task in {tuple(task.data): task for task in reversed(tasks)}.values():
            self._check_row(task)
        return tasks

    def read(self, path: str) -> list[Task]:
        """A row needs no prompt, and may stand for another game each time that it is repeated."""
        rows = read_with_images(path, self.context.data)
        with warnings.catch_warnings():
            if self.draws:
                warnings.filterwarnings("ignore", "Tasks that repeat")
            if any(_says_something(row.data.get("prompt")) for row in rows):
                return read_tasks(path, self.context.data.model_copy(update={"prompt": "prompt", "answer": ""}))
            return numbered([Task(content_id(row.data), dict(row.data), source=row.source) for row in rows])

    def identity(self, task: Task) -> object:
        """The whole row is the task, since `reset` may make any column a part of it."""
        return task.id if self.draws else {key: value for key, value in task.data.items() if key != "split"}

    def prompt(self, task: Task) -> None:
        return None

    def reset(self, task: Task) -> list[Message]:
        self._stream = Stream(derive_seed(task.id)) if self.draws else None
        added = self._run(self._object.reset, **self._row(task))
        *before, last = _opening(task)
        messages = [*before, Message.from_parts(last.role, [*last.parts, *self._parts(added)], last.extra)]
        if not any(message.content.strip() for message in messages):
            cure = "Give --data with a column named `prompt`."
            raise UsageError(f"{self._name}.reset() returned no text, and there is no prompt. {cure}")
        return messages

    def stop(self) -> Step:
        step = super().stop()
        if self.rewarded:
            reward = self._run(self._object.get_reward)
            step = replace(step, reward=reward, parts={**step.parts, self._name: reward})
        return replace(step, info={STATE: self._run(snapshot, self._object)})

    def close(self) -> None:
        super().close()
        self._offered, self._object = {}, None  # So that its `__del__`, TRL's only way to clean up, runs now.

    @property
    def _name(self) -> str:
        return self.wrapped.__name__

    def _run(self, function: Callable[..., Any], /, *ordered: Any, **keywords: Any) -> Any:
        with self._stream.in_use() if self._stream else nullcontext():
            return finished(function(*ordered, **keywords))

    def _tool(self, name: str, schema: Mapping[str, Any]) -> Tool:
        method = functools.partial(self._run, getattr(self._object, name))
        return Tool(schema, functools.partial(call, name, method), f"{self._name}.{name}")

    def _row(self, task: Task) -> dict[str, Any]:
        return copy.deepcopy(with_paths(task.data) if self.context.data.path else {"prompt": NO_PROMPT})

    def _check_row(self, task: Task) -> None:
        try:
            inspect.signature(self._object.reset).bind(**self._row(task))
        except TypeError as error:
            raise UsageError(
                f"{self._name}.reset() cannot take {task.source or 'a task without --data'}: {error}. "
                "It gets each column of --data as a keyword, so needs **kwargs for those that it does not name."
            ) from error
        if not _says_something(task.data.get("prompt")):
            self.reset(task)

    def _parts(self, added: Any) -> list[str]:
        if is_content(added) and all(part["type"] in ("text", "image") for part in added):
            return list(map(read_part, added))
        if not isinstance(added, str | None):
            raise UsageError(f"{self._name}.reset() must return text, text and image blocks, or None: {added!r:.80}.")
        return [added or ""]


def _opening(task: Task) -> list[Message]:
    if _says_something(task.data.get("prompt")):
        return prompt_of(task)
    return with_carried(placed([Message("user", "")], images_of(task.data)), carried_by(task.data))


def _says_something(prompt: Any) -> bool:
    return any(message.content for message in chat_of(prompt)) if is_chat(prompt) else bool(prompt)
