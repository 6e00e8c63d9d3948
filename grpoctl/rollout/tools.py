"""Showing tools to a model, and reading its calls.

The schemas ride on the first message of a context, so a stored episode can be shown to any model. The plain format,
`<tool_call>` JSON, is what scripts write and what a model uses if its template has no format of its own.
"""

import copy
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from operator import eq
from typing import Any

from ..core.messages import QUOTED, Message, opens_thought, tagged
from ..core.thinking import END_THINK, THINK

Tools = Sequence[Mapping[str, Any]]
Json = dict[str, Any]

HOW_TO_CALL = 'To call one, write <tool_call>{"name": "NAME", "arguments": {"KEY": VALUE}}</tool_call>'
_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
# gpt-oss may name the tool after the channel, where TRL's parser does not look for it.
_LATE_RECIPIENT = re.compile(r"<\|channel\|>commentary to=([^\s<]+) ?(?:<\|constrain\|>)?(?:json)?<\|message\|>")
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Sounds the depth.",
        "parameters": {
            "type": "object",
            "properties": {"at": {"type": "array", "items": {"type": "integer"}, "description": "Where."}},
            "required": ["at"],
        },
    },
}
_PROBE_CALL = {"type": "function", "function": {"name": "probe", "arguments": {"at": [1, 2]}}}
_QUESTION, _REPLY = {"role": "user", "content": "?"}, {"role": "assistant", "content": "\ufdd0"}


def with_tools(prompt: Sequence[Message], tools: Tools) -> list[Message]:
    if not (tools and prompt):
        return list(prompt)
    return [replace(prompt[0], extra={**prompt[0].extra, "tools": list(tools)}), *prompt[1:]]


def tools_of(prompt: Sequence[Message]) -> Tools:
    return prompt[0].extra.get("tools") or () if prompt else ()


def read_plain(text: str) -> Message:
    """A reply, with the calls that end it moved from its content to `tool_calls`. What does not parse stays text."""
    found = _plain_calls(text)
    for match, _ in reversed(found):
        if not text[match.end() :].strip():
            text = text[: match.start()].rstrip()
    return Message("assistant", text, {"tool_calls": [call for _, call in found]})


def write_plain(call: Mapping[str, Any]) -> str:
    """A call in the plain format. A tag within it is escaped, so that it reads back."""
    text = json.dumps({key: call["function"][key] for key in ("name", "arguments")}, ensure_ascii=False)
    return "<tool_call>" + text.replace("tool_call>", "tool_call\\u003e") + "</tool_call>"


def without_calls(text: str) -> str:
    """A reply without its calls in the plain format, wherever they stand."""
    for match, _ in reversed(_plain_calls(text)):
        text = f"{text[: match.start()].rstrip()}\n{text[match.end() :].lstrip()}".strip()
    return text


def named(messages: Sequence[Message], reply: Message | None) -> list[Message]:
    """Give tools' results the names of the calls in `reply` that they answer, since some templates show them."""
    names = iter([call["function"]["name"] for call in reply.extra["tool_calls"]] if reply else [])
    return [
        replace(message, extra={"name": name, **message.extra})
        if message.role == "tool" and (name := next(names, None))
        else message
        for message in messages
    ]


def after_calls(messages: Sequence[Message]) -> list[Message]:
    """Put a reply before `messages` with a call for each result that they begin with."""
    results = list(takewhile(lambda message: message.role == "tool", messages))
    calls = [
        {"id": str(at), "type": "function", "function": {"name": result.extra.get("name", "unknown"), "arguments": {}}}
        for at, result in enumerate(results)
    ]
    answers = [replace(result, extra={**result.extra, "tool_call_id": str(at)}) for at, result in enumerate(results)]
    return [Message("assistant", "", {"tool_calls": calls}), *answers, *messages[len(results) :]]


def after_opening(reply: str, cue: str) -> str:
    """A whole reply, as it goes on after the template's `cue`. Some templates open the thinking block themselves."""
    if not opens_thought(cue):
        return reply
    if reply.lstrip().startswith(THINK):
        return reply.lstrip().removeprefix(THINK).removeprefix(cue.rpartition(THINK)[2])
    return reply if Message("assistant", reply).text != reply else END_THINK + reply


class ToolFormat:
    """How one tokenizer's template takes tools. The caller holds the tokenizer's lock."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def adapted(self, messages: list[Json]) -> tuple[list[Json], Tools | None]:
        """The `conversation` and `tools` to give to the template."""
        tools = messages[0].get("tools") if messages else None
        if tools:
            messages = [{key: value for key, value in messages[0].items() if key != "tools"}, *messages[1:]]
        # A file's chat that has structured calls is written for the template as it is.
        results = any(m["role"] == "tool" for m in messages) and not any(m.get("tool_calls") for m in messages)
        if (tools or results) and self.call_end:  # These show a result only after its call, and need whole schemas.
            return _results_as_user(messages) if results else messages, list(map(_whole, tools or ())) or None
        if not (tools or results) or self._native:
            return messages, tools or None
        if tools:
            listed = "\n".join(["Tools:", *map(_signature, tools), HOW_TO_CALL])
            messages[0]["content"] = f"{listed}\n{messages[0]['content']}"
        return _results_as_user(messages), None

    def read(self, ids: Sequence[int], reply: Message, tools: Tools, arguments: Mapping[str, Any]) -> Message:
        if self._native and reply.text:
            cue = self._render([_QUESTION], add_generation_prompt=True, **arguments)
            read = self._read_native(ids, tagged(reply), tools, cue)
            if read.extra["tool_calls"] or not reply.thought:
                return read
            return Message("assistant", tagged(reply), read.extra)  # A parser that gives up loses the opening tag.
        return read_plain(tagged(reply))

    def respelled(self, text: str) -> str:
        """A reply in the plain format, as this model would write it."""
        for match, call in reversed(_plain_calls(text) if self._native else []):
            text = text[: match.start()] + (self._spelling(call) or match[0]) + text[match.end() :]
        return text

    def structured(self, message: Message) -> Message:
        """A quoted reply with its calls set apart, where the template can write them itself."""
        calls = read_plain(message.content).extra["tool_calls"] if message.extra.get(QUOTED) else []
        if not (calls and self._native):
            return message
        return Message("assistant", without_calls(message.content), {**message.extra, "tool_calls": calls})

    def call_opening(self, name: str | None) -> str:
        """What every call begins with, or every call of the tool `name`."""
        spell = self._spelling if self._native else write_plain
        probes = [{"name": name or "a", "arguments": {"a": 1}}, {"name": name or "z", "arguments": {}}]
        one, other = (spell({"type": "function", "function": probe}) for probe in probes)
        shared = one[: sum(takewhile(bool, map(eq, one, other)))]
        return shared.rstrip(' "{(<=')  # These usually share a token with what follows, so the model writes them.

    @cached_property
    def call_end(self) -> str:
        """The token that ends a reply of calls, where that is not the one that ends any other, as in gpt-oss."""
        return self._other_end if self._other_end and self._native else ""

    @cached_property
    def _other_end(self) -> str:
        from jinja2 import TemplateError

        try:
            text = self._render([_QUESTION, _calling(_PROBE_CALL)]).rstrip()
        except (TemplateError, TypeError):
            return ""
        special = (token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)
        usual = text.endswith(self._around_reply[1].rstrip())
        return "" if usual else max(filter(text.endswith, special), key=len, default="")

    @cached_property
    def _native(self) -> bool:
        """Whether the template shows tools and results, and a call that it writes can be read back."""
        from jinja2 import TemplateError

        result = {"role": "tool", "name": "probe", "content": "Five fathoms."}
        try:
            reply = _calling(_PROBE_CALL) if self._other_end else _REPLY
            shown = self._render([_QUESTION, reply, result], tools=[_PROBE_TOOL])
            if not ("Sounds the depth." in shown and result["content"] in shown):
                return False
            text = self._spelling(_PROBE_CALL)
        except (TemplateError, TypeError):
            return False
        cue = self._render([_QUESTION], add_generation_prompt=True)
        end = self._other_end or self._around_reply[1]
        ids = self._tokenizer.encode(after_opening(text, cue) + end, add_special_tokens=False)
        calls = self._read_native(ids, text, [_PROBE_TOOL], cue).extra["tool_calls"]
        return [call["function"] for call in calls] == [_PROBE_CALL["function"]]

    @cached_property
    def _around_reply(self) -> tuple[str, str]:
        before, _, after = self._render([_QUESTION, _REPLY]).partition(_REPLY["content"])
        return before, after

    @cached_property
    def _parser(self) -> Any:
        """A tokenizer that can parse replies, or None. It is a copy, so that ours is saved as it was loaded."""
        from trl.chat_template_utils import add_response_schema

        if getattr(self._tokenizer, "response_template", None):
            return self._tokenizer
        try:
            return add_response_schema(copy.copy(self._tokenizer))
        except ValueError:
            return None

    def _read_native(self, ids: Sequence[int], text: str, tools: Tools, cue: str) -> Message:
        from trl.chat_template_utils import parse_response

        if self._parser is None:
            return read_plain(text)
        schemas = {"tools": list(tools)} if "tools" in inspect.signature(parse_response).parameters else {}  # Not 1.15.
        prefix = self._tokenizer.encode(cue, add_special_tokens=False)
        if _LATE_RECIPIENT.search(text):
            early = _LATE_RECIPIENT.sub(r" to=\1<|channel|>commentary json<|message|>", self._tokenizer.decode(ids))
            ids = self._tokenizer.encode(early, add_special_tokens=False)
        try:
            parsed = parse_response(self._parser, list(ids), prefix=prefix, **schemas)
        except RecursionError:
            parsed = {"content": text}
        thought = parsed.get("reasoning_content") or parsed.get("thinking")
        content = (THINK + thought + END_THINK if thought else "") + parsed["content"]
        return Message("assistant", content, {"tool_calls": parsed.get("tool_calls") or []})

    def _spelling(self, call: Json) -> str:
        """How the template writes a call. Empty where it frames one otherwise than any other reply."""
        before, after = self._around_reply
        text = self._render([_QUESTION, _calling(call)])
        if self._other_end:
            start = before if text.startswith(before) else self._render([_QUESTION], add_generation_prompt=True)
            return text[len(start) :].rstrip().removesuffix(self._other_end) if text.startswith(start) else ""
        framed = text.startswith(before) and text.endswith(after)
        return text[len(before) : len(text) - len(after)].strip() if framed else ""

    def _render(self, messages: list[Json], /, **options: Any) -> str:
        options = {"tools": None, "tokenize": False, "add_generation_prompt": False, **options}
        return str(self._tokenizer.apply_chat_template(messages, **options))


def _calling(call: Json) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _whole(tool: Mapping[str, Any]) -> Json:
    return {"type": "function", "function": {"description": "", **tool.get("function", tool)}}


def _plain_calls(text: str) -> list[tuple[re.Match[str], Json]]:
    """Find the calls in the plain format. One inside a thinking block is only a thought."""
    said = Message("assistant", text).text
    start = text.rfind(said)
    found = []
    for match in _CALL.finditer(text, start, start + len(said)):
        try:
            call = json.loads(match[1])
        except (ValueError, RecursionError):
            continue
        name, arguments = (call.get("name"), call.get("arguments", {})) if isinstance(call, dict) else (None, None)
        if isinstance(name, str) and isinstance(arguments, dict):
            found.append((match, {"type": "function", "function": {"name": name, "arguments": arguments}}))
    return found


def _results_as_user(messages: list[Json]) -> list[Json]:
    """Turn tool results into user messages. Those in a row share one, as some templates need roles to alternate."""
    shown: list[Json] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] != "tool":
            shown.append(message)
        elif before.get("role") == "tool":
            shown[-1]["content"] += f"\nResult: {message['content']}"
        else:
            shown.append({"role": "user", "content": f"Result: {message['content']}"})
    return shown


def _signature(tool: Mapping[str, Any]) -> str:
    """A tool in one line, at a fraction of the tokens of its schema."""
    function = tool.get("function", tool)
    schema = function.get("parameters", {})
    arguments = [
        f"{name}{'' if name in schema.get('required', ()) else '?'}: {_type(field)}"
        + (f" ({field['description']})" if field.get("description") else "")
        for name, field in schema.get("properties", {}).items()
    ]
    return f"{function['name']}({', '.join(arguments)}) {function.get('description', '')}".rstrip()


def _type(schema: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in schema.items() if key not in ("description", "title")}
    if rest.keys() == {"type", "items"} and isinstance(rest["items"], Mapping):
        return f"{_type(rest['items'])}[]"
    return rest["type"] if rest.keys() == {"type"} and isinstance(rest["type"], str) else json.dumps(rest)
