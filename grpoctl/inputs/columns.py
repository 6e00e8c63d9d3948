"""Which columns of a file are the prompt and the answer. The choice is made once, for the whole file."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ..core.errors import UsageError, unknown
from ..core.messages import Message, with_system
from .chats import chat_of, is_chat, refuse_markup, unpacked
from .rows import Row
from .text import PROMPT_COLUMNS

CHATS = ("messages", "conversations")
_CONTEXTS = ("context", "passage", "article", "document", "choices", "options")
_REPLIES = ("output", "response", "solution", "answer", "canonical_solution", "code")
_CARRIED: dict[str, type] = {"system": str, "tools": list, "chat_template_kwargs": dict}
_SAMPLE = 100
_BRACES = re.compile(
    r"\{\{(?P<literal>[\w. ]+)\}\}|(?P<newline>\\n(?![a-z]))|(?:\\[A-Za-z]{2,}|\^)(?:\{[^{}]*\})+|\{(?P<place>[^{}]+)\}"
)

Data = Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    """`prompt` has a column or a template; or several columns, where each row has one of them; or none.

    `carried` go to the model beside the prompt. `tests` hold a coding benchmark's tests.
    """

    columns: tuple[str, ...]
    prompt: tuple[str, ...] = ()
    template: bool = False
    answer: str | None = None
    carried: tuple[str, ...] = ()
    tests: tuple[str, ...] = ()

    @property
    def shown(self) -> list[str]:
        """The columns that the prompt is made of."""
        if not self.template:
            return list(self.prompt)
        places = (match["place"] for match in _BRACES.finditer(self.prompt[0]) if match["place"])
        return list(dict.fromkeys(place for place in places if _root(place, self.columns)))

    def unused(self) -> list[str]:
        used = {_root(name, self.columns) for name in (*self.shown, self.answer or "", *self.carried, *self.tests)}
        return [column for column in self.columns if column not in used]

    def column_in(self, row: Data) -> str:
        return next((name for name in self.prompt if _root(name, row)), self.prompt[0])

    def prompt_in(self, row: Data) -> str | list[Message]:
        value = self._filled(row) if self.template else cell(row, self.column_in(row))
        prompt = "" if value is None else value if isinstance(value, str) and not is_chat(value) else chat_of(value)
        messages = [Message("user", prompt)] if isinstance(prompt, str) else prompt
        if not any(message.content.strip() for message in messages):
            raise UsageError(f"the prompt is empty (in {' or '.join(self.shown)}). Fill it in or drop the row.")
        refuse_markup(messages)
        return prompt

    def carried_in(self, row: Data) -> dict[str, Any]:
        found = {name: _carried(row, name) for name in self.carried if cell(row, name) not in (None, "")}
        for name, value in found.items():
            if value is None:
                kind = {str: "text", list: "a list of JSON schemas", dict: "an object"}[_CARRIED[name]]
                raise UsageError(f"{name} must be {kind}, not {cell(row, name)!r:.80}. Fix it, or rename the column.")
        return found

    def _filled(self, row: Data) -> str:
        def fill(match: re.Match[str]) -> str:
            if not (match["place"] and _root(match["place"], self.columns)):
                return "\n" if match["newline"] else f"{{{match['literal']}}}" if match["literal"] else match[0]
            value = cell(row, match["place"])
            if isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value):
                raise UsageError(f"{match['place']} is a chat, not text. Add to it with --system, or name its text.")
            return _text(value)

        if all(cell(row, name) in (None, "") for name in self.shown):
            return ""
        return _BRACES.sub(fill, self.prompt[0]).strip("\n")


def choose_layout(
    rows: Sequence[Row], name: str, prompt: str | None = None, answer: str | None = None, kind: str = "tasks"
) -> Layout:
    """`prompt` and `answer` are the user's choice, and "" chooses none. `kind` is `tasks`, `sft` or `dpo`."""
    columns = tuple({key.lower(): key for row in rows for key in row.data}.values())
    filled = {key.lower() for row in rows for key, value in row.data.items() if value not in (None, "", [])}
    layout = Layout(columns)
    if prompt is None:
        layout = _known_prompt(layout, rows, filled, name, kind, answer)
    elif prompt:
        layout = _given_prompt(layout, rows, prompt, name)
    if answer:
        _require(answer, rows, columns, "--answer", name)
    elif answer is None and kind == "sft":
        answer = _known_reply(layout, rows, filled, name)
    elif answer is None and kind == "tasks":
        answer = _known_answer(rows, filled)
    if kind == "tasks" and answer != "":
        layout = replace(layout, tests=_known_tests(filled))
    carried = [key for key in _CARRIED if key in filled and any(_carried(row.data, key) for row in rows)]
    shown = {place.lower() for place in layout.shown}
    answer = answer or {"tasks": _root("answer", columns), "dpo": "chosen"}.get(kind)
    return replace(layout, answer=answer, carried=tuple(key for key in carried if key not in shown))


def cell(row: Data, name: str) -> Any:
    """The value of a column, in any letter case. A dotted name reaches into objects and lists. None if it is absent."""
    if (key := _root(name, row)) is None:
        return None
    value, rest = row[key], name[len(key) + 1 :]
    if not rest:
        return value
    inner = unpacked(value)
    inner = {str(index): item for index, item in enumerate(inner)} if isinstance(inner, list) else inner
    return cell(inner, rest) if isinstance(inner, dict) else None


def carried_by(row: Data) -> dict[str, Any]:
    """The row's system message, tools and template arguments."""
    return {name: value for name in _CARRIED if (value := _carried(row, name))}


def with_carried(prompt: Sequence[Message], carried: Data) -> list[Message]:
    """The prompt with a row's system message, tools and template arguments."""
    system = carried.get("system")
    repeated = prompt[0].role == "system" and prompt[0].content == system
    first, *rest = with_system(prompt, None if repeated else system)
    extra = {key: value for key, value in carried.items() if key != "system" and value}
    return [replace(first, extra={**first.extra, **extra}), *rest]


@contextmanager
def at(source: str) -> Iterator[None]:
    """Put a row's place before any complaint about it."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from error


def _root(name: str, columns: Data | Sequence[str]) -> str | None:
    """The column that is `name`, or that a dotted `name` reaches into."""
    if name in columns:
        return name
    return max((key for key in columns if f"{name}.".lower().startswith(f"{key}.".lower())), key=len, default=None)


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _carried(row: Data, name: str) -> Any:
    """None where the column holds something else than its name promises."""
    value = cell(row, name) if name == "system" else _unpadded(unpacked(cell(row, name)))
    schemas = not isinstance(value, list) or all(map(_is_schema, value))
    return value if isinstance(value, _CARRIED[name]) and schemas else None


def _is_schema(tool: Any) -> bool:
    return isinstance(tool, dict) and isinstance(function := tool.get("function", tool), dict) and "name" in function


def _unpadded(value: Any) -> Any:
    """Parquet gives each object the keys of all others, with None."""
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    return [_unpadded(item) for item in value] if isinstance(value, list) else value


def _require(column: str, rows: Sequence[Row], columns: Sequence[str], flag: str, name: str, cure: str = "") -> None:
    if all(cell(row.data, column) is None for row in rows):
        if _root(column, columns):
            raise UsageError(f"{flag}: no row of {name} has anything in {column!r}. Check its spelling.")
        raise UsageError(f"{flag} for {name}: {unknown('column', column, columns)}{cure}")


def _given_prompt(layout: Layout, rows: Sequence[Row], prompt: str, name: str) -> Layout:
    layout = replace(layout, prompt=(prompt,), template="{" in prompt and prompt not in layout.columns)
    places = [match["place"] or "" for match in _BRACES.finditer(prompt)] if layout.template else []
    for place in places:
        if re.fullmatch(r"[^\W\d][\w. -]*", place) and place not in layout.columns:
            _require(place, rows, layout.columns, "--prompt", name, f" For the braces as text, write {{{{{place}}}}}.")
    if not (layout.template and layout.shown):
        _require(prompt, rows, layout.columns, "--prompt", name, " Text needs a place for one, as in 'Solve: {column}'")
    return layout


def _known_prompt(
    layout: Layout, rows: Sequence[Row], filled: set[str], name: str, kind: str, answer: str | None
) -> Layout:
    found = [column for column in PROMPT_COLUMNS if column in filled]
    found = found or [column for column in PROMPT_COLUMNS if _root(column, layout.columns)]
    if not found and kind == "dpo":
        return layout
    if not found:
        raise UsageError(
            f"{name}: no prompt among its columns ({', '.join(layout.columns):.200}). Name it with --prompt COLUMN. "
            "A table needs a header as its first line."
        )
    if all(sum(key.lower() in found for key in row.data) < 2 for row in rows) and found[1:]:  # Files were joined.
        return replace(layout, prompt=tuple(found))
    if kind == "sft" and not (answer or "completion" in filled) and (chats := [c for c in found if c in CHATS]):
        return replace(layout, prompt=(chats[0],))
    best, *rivals = [*found, *(column for column in _CONTEXTS if column in filled)]
    parts = [best]
    if best == "instruction":  # Alpaca, or Dolly.
        parts += [column for column in ("input", "context") if column in filled][:1]
    rivals = [rival for rival in rivals if rival not in parts and _competes(rival, best, rows[:_SAMPLE], filled)]
    if rivals:
        order = [best, *rivals] if best in ("prompt", "instruction") else [*rivals, best]
        both = "\\n\\n".join(f"{{{column}}}" for column in sorted(order, key=("choices", "options").__contains__))
        raise UsageError(
            f"{name}: the prompt could be {best} alone, or take in {' and '.join(rivals)}. "
            f"Say which: --prompt {shlex.quote(both)}, or --prompt {best}"
        )
    if filled >= {"test_list", "code"} and best in ("text", "prompt"):  # In MBPP only the tests name the function.
        return replace(
            layout, prompt=(f"{{{best}}}\nYour code should pass this test:\n{{test_list.0}}",), template=True
        )
    if parts[1:]:
        return replace(layout, prompt=("\n\n".join(f"{{{part}}}" for part in parts),), template=True)
    return replace(layout, prompt=(best,))


def _competes(rival: str, best: str, rows: Sequence[Row], filled: set[str]) -> bool:
    """Whether `rival` may hold something that the model is meant to see, and that `best` lacks."""
    alpaca = "instruction" in filled and bool(filled & {"output", "response"})
    if rival == "text" and (best in CHATS or alpaca):  # The whole example, written out with its answer.
        return False
    if best == "prompt" and rival in ("choices", "options"):
        return False
    if rival == "instruction" and alpaca and _within("output", best, rows):
        return True
    return not (_within(rival, best, rows) or ((best == "prompt" or rival in CHATS) and _within(best, rival, rows)))


def _within(part: str, whole: str, rows: Sequence[Row]) -> bool:
    """Whether, in most rows, the text of one column stands in another's."""
    pairs = [(_pieces(cell(row.data, part)), " ".join(_pieces(cell(row.data, whole)))) for row in rows]
    verdicts = [all(piece in text for piece in pieces) for pieces, text in pairs if any(pieces)]
    return sum(verdicts) > len(verdicts) / 2


def _pieces(value: Any) -> list[str]:
    items = value if isinstance(value := unpacked(value), list) else [value]
    said = [item for item in items if not (isinstance(item, dict) and item.get("role") == "system")]
    texts = [item.get("content", item.get("value")) if isinstance(item, dict) else item for item in said]
    return [" ".join(_text(text).split()) for text in texts]


def _known_answer(rows: Sequence[Row], filled: set[str]) -> str | None:
    if "answer" in filled:
        return None
    if any(cell(row.data, "reward_model.ground_truth") is not None for row in rows[:_SAMPLE]):  # verl
        return "reward_model.ground_truth"
    pairs = [("instruction", "output"), ("instruction", "response"), ("input", "output"), ("problem", "solution")]
    return next((answer for prompt, answer in pairs if filled >= {prompt, answer}), None)


def _known_tests(filled: set[str]) -> tuple[str, ...]:
    if "tests" in filled:
        return ()
    if "test_list" in filled:  # MBPP
        return tuple(column for column in ("test_imports", "test_setup_code", "test_list") if column in filled)
    return ("test", "entry_point") if filled >= {"test", "entry_point"} else ()  # HumanEval


def _known_reply(layout: Layout, rows: Sequence[Row], filled: set[str], name: str) -> str | None:
    """What `sft` imitates. None where the prompt's column holds whole chats or documents."""
    if "completion" in filled:
        return "completion"
    if set(layout.prompt) <= {*CHATS, "text"}:
        return None
    found = [column for column in _REPLIES if column in filled and column not in layout.shown]
    if found[1:] and found != ["solution", "answer"]:
        raise UsageError(f"{name}: the reply could be {' or '.join(found)}. Say which, as in --answer {found[0]}")
    if not (found or is_chat(cell(rows[0].data, layout.prompt[0]))):
        raise UsageError(
            f"{name}: no reply to imitate among its columns ({', '.join(layout.columns):.200}). "
            "Name it with --answer COLUMN."
        )
    return found[0] if found else None
