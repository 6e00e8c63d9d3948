"""Choosing which columns of a file are the prompt and the answer, once for the whole file."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...core.errors import UsageError, unknown
from ..text import PROMPT_COLUMNS
from .chats import is_chat, unpacked
from .columns import CHATS, CHOICES, Layout, as_text, carried_by, cell, places_in, root_of
from .rows import Row

_CONTEXTS = ("context", "passage", "paragraph", "article", "document", "story", "body", "history", *CHOICES)
_OPTION = re.compile(r"(?:(?:option|choice)[ _]?)?([a-j])|(?:option|choice)[ _]?(\d)")
_REPLIES = ("output", "response", "solution", "answer", "canonical_solution", "code")
_SAMPLE = 100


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
    carried = dict.fromkeys(key for row in rows for key in carried_by(row.data))
    shown = {place.lower() for place in layout.shown}
    answer = answer or {"tasks": root_of("answer", columns), "dpo": "chosen"}.get(kind)
    return replace(layout, answer=answer, carried=tuple(key for key in carried if key not in shown))


def layout_if_any(rows: Sequence[Row], name: str, prompt: str | None = None, answer: str | None = None) -> Layout:
    """The layout of an agent's rows. It reads them itself, so they need no prompt, and none is guessed at."""
    try:
        return choose_layout(rows, name, prompt, answer)
    except UsageError:
        if prompt:
            raise
    return choose_layout(rows, name, "prompt" if any(root_of("prompt", row.data) for row in rows) else "", answer)


def _require(column: str, rows: Sequence[Row], columns: Sequence[str], flag: str, name: str, cure: str = "") -> None:
    if all(cell(row.data, column) is None for row in rows):
        if root_of(column, columns):
            raise UsageError(f"{flag}: no row of {name} has anything in {column!r}. Check its spelling.")
        raise UsageError(f"{flag} for {name}: {unknown('column', column, columns)}{cure}")


def _given_prompt(layout: Layout, rows: Sequence[Row], prompt: str, name: str) -> Layout:
    layout = replace(layout, prompt=(prompt,), template="{" in prompt and prompt not in layout.columns)
    for place in places_in(prompt) if layout.template else ():
        if (formatted := re.fullmatch(r"([\w.]+)[:!]\S*", place)) and root_of(formatted[1], layout.columns):
            raise UsageError(f"--prompt: {{{place}}} has a format, which a place cannot. Write {{{formatted[1]}}}.")
        if re.fullmatch(r"[^\W\d][\w. -]*", place) and place not in layout.columns:
            _require(place, rows, layout.columns, "--prompt", name, f" For the braces as text, write {{{{{place}}}}}.")
    if not (layout.template and layout.shown):
        _require(prompt, rows, layout.columns, "--prompt", name, " Text needs a place for one, as in 'Solve: {column}'")
    return layout


def _known_prompt(
    layout: Layout, rows: Sequence[Row], filled: set[str], name: str, kind: str, answer: str | None
) -> Layout:
    found = [column for column in PROMPT_COLUMNS if column in filled]
    found = found or [column for column in PROMPT_COLUMNS if root_of(column, layout.columns)]
    if not found and kind == "dpo":
        _require_shared_prompt(layout, rows[:_SAMPLE], answer or "chosen", name)
        return layout
    if not found:
        raise UsageError(
            f"{name}: no prompt among its columns ({', '.join(layout.columns):.200}). Name it with --prompt COLUMN. "
            + (
                'From pandas, save with orient="records".'
                if ".json" in name
                else "A table needs a header as its first line."
            )
        )
    if all(sum(key.lower() in found for key in row.data) < 2 for row in rows) and found[1:]:  # Files were joined.
        return replace(layout, prompt=tuple(found))
    if kind == "sft" and not (answer or "completion" in filled) and (chats := [c for c in found if c in CHATS]):
        return replace(layout, prompt=(chats[0],))
    best, *rivals = [*found, *(column for column in _CONTEXTS if column in filled)]
    sentences = [column for column in layout.columns if column.count(" ") > 1 or column.endswith("?")]
    if sentences and not any(" " in as_text(cell(row.data, best)) for row in rows[:_SAMPLE]):
        raise UsageError(
            f"{name}: its first line ({sentences[0]!r:.60}) looks like a row, not a header. "
            f"Add a header, or if that is one, say --prompt {best}"
        )
    parts = [best]
    if best == "instruction":  # Alpaca, or Dolly.
        parts += [column for column in ("input", "context") if column in filled][:1]
    rivals = [rival for rival in rivals if rival not in parts and _competes(rival, best, rows[:_SAMPLE], filled)]
    options = _options_left_out(layout.columns, best, rows[:_SAMPLE], filled)
    if rivals or options:
        order = [*parts, *rivals] if best in ("prompt", "instruction") else [*rivals, best]
        both = "\\n\\n".join(f"{{{column}}}" for column in sorted(order, key=CHOICES.__contains__))
        both += "".join(f"\\n{label.upper()}. {{{column}}}" for column, label in options.items())
        raise UsageError(
            f"{name}: the prompt could be {best} alone, or take in {' and '.join([*rivals, *options])}. "
            f"Say which: --prompt {shlex.quote(both)}, or --prompt {best}"
        )
    if filled >= {"test_list", "code"} and best in ("text", "prompt"):  # In MBPP only the tests name the function.
        return replace(
            layout, prompt=(f"{{{best}}}\nYour code should pass this test:\n{{test_list.0}}",), template=True
        )
    if parts[1:]:
        return replace(layout, prompt=("\n\n".join(f"{{{part}}}" for part in parts),), template=True)
    return replace(layout, prompt=(best,))


def _options_left_out(columns: Sequence[str], best: str, rows: Sequence[Row], filled: set[str]) -> dict[str, str]:
    """A question's options in columns of their own, with their labels. A bare `a` and `b` are more likely operands."""
    found = {column: match[1] or match[2] for column in columns if (match := _OPTION.fullmatch(column.lower()))}
    named = filled >= {"a", "b", "c"} or sum(len(column) > 1 for column in found) > 1
    return found if named and best != "prompt" and not all(_within(column, best, rows) for column in found) else {}


def _require_shared_prompt(layout: Layout, rows: Sequence[Row], chosen: str, name: str) -> None:
    """Pairs of texts, with no column known as a prompt, are whole examples or else bare replies."""
    pairs = [(cell(row.data, chosen), cell(row.data, "rejected")) for row in rows]
    if not all(isinstance(side, str) and not is_chat(side) for pair in pairs for side in pair):
        return
    others = [column for column in layout.columns if column.lower() not in (chosen.lower(), "rejected")]
    texts = [column for column in others if any(" " in as_text(cell(row.data, column)) for row in rows)]
    rivals = [column for column in texts if not _within(column, chosen, rows)]
    if rivals or any(one.split()[:1] != other.split()[:1] for one, other in pairs):
        raise UsageError(
            f"{name}: no prompt among its columns ({', '.join(layout.columns):.200}). Name it with --prompt "
            f"{shlex.quote(rivals[0]) if rivals else 'COLUMN'}, or learn the two texts whole with --prompt ''"
        )


def _competes(rival: str, best: str, rows: Sequence[Row], filled: set[str]) -> bool:
    """Whether `rival` may hold something that the model is meant to see, and that `best` lacks."""
    alpaca = "instruction" in filled and bool(filled & {"output", "response"})
    if rival == "text" and (best in CHATS or alpaca):  # The whole example, written out with its answer.
        return False
    if best == "prompt" and rival in CHOICES:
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
    return [" ".join(as_text(text).split()) for text in texts]


def _known_answer(rows: Sequence[Row], filled: set[str]) -> str | None:
    if "answer" in filled:
        return None
    if any(cell(row.data, "reward_model.ground_truth") is not None for row in rows[:_SAMPLE]):  # verl
        return "reward_model.ground_truth"
    pairs = [("instruction", "output"), ("instruction", "response"), ("input", "output"), ("problem", "solution")]
    pairs += [("question", "response"), ("question", "solution")]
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
    found = [column for column in _REPLIES if column in filled and column not in layout.shown]
    apart = [column for column in found if not _within(column, "text", rows[:_SAMPLE])]
    if layout.prompt == ("text",) and apart:
        raise UsageError(
            f"{name}: text could be a prompt with {apart[0]} as its reply, or be learnt whole. "
            f"Say which: --answer {apart[0]}, or --answer ''"
        )
    if set(layout.prompt) <= {*CHATS, "text"}:
        return None
    if found[1:] and found != ["solution", "answer"]:
        raise UsageError(f"{name}: the reply could be {' or '.join(found)}. Say which, as in --answer {found[0]}")
    if not (found or is_chat(cell(rows[0].data, layout.prompt[0]))):
        raise UsageError(
            f"{name}: no reply to imitate among its columns ({', '.join(layout.columns):.200}). "
            "Name it with --answer COLUMN."
        )
    return found[0] if found else None
