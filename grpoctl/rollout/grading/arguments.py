"""What a reward function is given for some episodes: TRL's prompts and completions, and the columns that it names."""

from collections.abc import Collection, Mapping
from typing import Any

from ...core.episode import Episode
from ...core.images import with_paths
from ...core.messages import CALLS, Message, tagged, unmarked
from ..tools import read_plain
from .call import Needs


def prompt_of(episode: Episode) -> Any:
    prompt = episode.task.data.get("prompt")
    if isinstance(prompt, str):
        return prompt
    return [with_paths(unmarked(message.to_dict())) for message in episode.messages[: episode.prompt_messages]]


def completion_of(episode: Episode) -> list[dict[str, Any]]:
    """The completion in TRL's form: `tool_calls` only where there are some, and a tool's `name` on its result."""
    completion: list[dict[str, Any]] = []
    unanswered: list[str] = []
    for message in episode.messages[episode.prompt_messages :]:
        entry = with_paths(message.to_dict())
        if message.role == "assistant":
            calls = entry.pop(CALLS) if CALLS in entry else _plain_calls(message)
            entry |= {"tool_calls": calls} if calls else {}
            unanswered = [call.get("function", call)["name"] for call in calls]
        elif message.role == "tool" and unanswered:
            entry.setdefault("name", unanswered.pop(0))
        completion.append(entry)
    return completion


def _plain_calls(reply: Message) -> Any:
    return read_plain(tagged(reply)).extra["tool_calls"] if "<tool_call>" in reply.content else []


def column_for(argument: str, columns: Collection[str]) -> str | None:
    """The column that serves an argument, as a spreadsheet's `Gold Answer` serves `gold_answer`."""
    if argument in columns:
        return argument
    return next((column for column in columns if column.lower().replace(" ", "_") == argument.lower()), None)


def wanted_columns(columns: Mapping[str, Any], needs: Needs) -> dict[str, Any]:
    wanted = {name: value for name, value in columns.items() if needs.any_column and name != "prompt"}
    # Another task's `Answer` is None here, and must not hide this task's `answer`.
    filled = [name for name, value in columns.items() if value is not None]
    for argument in needs.required + needs.optional + ["answer"] * needs.any_column:
        column = column_for(argument, filled) or column_for(argument, columns)
        if column is not None or argument in needs.required:
            wanted[argument] = None if column is None else columns[column]
    return wanted


def verl_columns(columns: Mapping[str, Any], answer_named: bool) -> dict[str, Any]:
    """A task's columns, with the three that verl gives. The reference that `--answer` names stands above verl's."""
    held = columns.get("reward_model")
    references = [
        *([columns.get("answer")] if answer_named else []),
        held.get("ground_truth") if isinstance(held, Mapping) else None,
        *(columns.get(column_for(name, columns) or name) for name in ("ground_truth", "answer")),
    ]
    return {
        **columns,
        "data_source": columns.get("data_source"),
        "ground_truth": next((reference for reference in references if reference is not None), None),
        "extra_info": columns.get("extra_info") or {},
    }
