"""Between messages and tokens. A context only ever grows, so sampled ids are never decoded and encoded again."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from ..core.errors import UsageError
from ..core.messages import IN_THOUGHT, TEMPLATE_ARGS, Message, opens_thought, split_prefill, unmarked
from ..core.progress import log
from ..core.settings import RolloutSettings
from ..core.thinking import END_THINK, OWN_MARKS, THINK
from .samplers.sampler import StopStrings, cut_at
from .sight import Sight, in_parts, takes_only_parts
from .template_arguments import TemplateArguments
from .tools import ToolFormat, Tools, after_calls, after_opening, read_plain, without_calls, write_plain

# Noncharacters, which stand in for text while it passes through the template.
REPLY = "\ufdd0"
MARKER = "\ufdd1"

# Text of more characters is tokenized only until it is past the context, by more tokens than cutting it could add.
LONG_TEXT, MARGIN = 1 << 16, 256


@dataclass(frozen=True)
class Cue:
    """A generation prompt: the template's `text`, the `prefill` after it, and the `ids` that both add.

    `stop` strings end the reply to it, as the run's do.
    """

    ids: list[int]
    text: str
    prefill: str
    arguments: Mapping[str, Any]
    stop: Sequence[str] = ()


class Chat:
    """A tokenizer with its chat template, and a run's settings for it. Safe to use from several threads.

    The ids of a text that is far too long are only its start, which is itself longer than `max_context`.
    """

    _lock = threading.Lock()  # The chats of a mixture's sources share a tokenizer.

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: frozenset[int],
        max_context: int,
        settings: RolloutSettings | None = None,
        sight: Sight | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._sight = sight or Sight()
        self._only_parts = takes_only_parts(tokenizer)
        self.max_context = max_context
        self._settings = settings = settings or RolloutSettings()
        self.stop = self.stopping()
        self._tools = ToolFormat(tokenizer)
        self._arguments = TemplateArguments(tokenizer, settings.chat_template_kwargs)
        self._special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._closing = self._encode(self._after_reply([], settings.chat_template_kwargs, ask=False))
        # A base model's configuration often lacks the token with which its template ends a turn.
        special = [id_ for id_ in self._closing if id_ in self._special.values()]
        self.stop_ids = stop_ids.union(special[:1]) if stop_ids.isdisjoint(self._closing) else stop_ids
        self._call_end = self._special.get(self._tools.call_end)
        self.stop_ids |= {self._call_end} if self._call_end is not None else set()
        self._marks = next(
            (marks for marks in OWN_MARKS if marks.opening.strip() in str(tokenizer.chat_template)), None
        )

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids that open a context and ask for a reply."""
        return self.opening(messages).ids

    def length(self, messages: Sequence[Message]) -> int:
        """A prompt's tokens. The count is exact if it fits, and may be too low if it is far past the context."""
        return len(self.prompt(messages))

    def fits(self, messages: Sequence[Message]) -> bool:
        """Whether the prompt leaves room for a reply."""
        shown, own = split_prefill(messages)
        text = self._render(shown, self._arguments_of(shown)) + (own or self._settings.prefill or "")
        # No token is shorter than a byte, so most prompts need no tokenizing.
        most = len(text.encode(errors="replace")) + self._sight.most_tokens(shown)
        return most < self.max_context // 2 or self.length(messages) < self.max_context

    def opening(self, messages: Sequence[Message], prefill: bool = True) -> Cue:
        """Open a context with a prompt. The prompt's own prefill stands above the run's."""
        shown, own = split_prefill(messages)
        arguments = self._arguments_of(shown)
        cue = self._cue(self._render(shown, arguments), own, arguments, prefill)
        return replace(cue, ids=self._sight.expanded(cue.ids, shown))

    def continuation(
        self, reply_ids: Sequence[int], messages: Sequence[Message], last: Cue | None = None, prefill: bool = True
    ) -> Cue:
        """Close the reply to `last`, if it did not close itself, show `messages`, and ask for the next reply."""
        shown, own = split_prefill(messages)
        arguments = last.arguments if last else self._settings.chat_template_kwargs
        ending = self._ending(reply_ids)
        answers_calls = ending == [self._call_end] and bool(shown) and shown[0].role == "tool"
        text = self._after_calls(shown, arguments) if answers_calls else self._after_reply(shown, arguments)
        cue = self._cue(text, own, arguments, prefill)
        if ending in (self._closing, [self._call_end]) and cue.ids[:1] == self._between_turns:
            ending = ending and self._between_turns  # The reply has ended, with the marker that a model writes.
        ids = cue.ids[len(ending) :] if cue.ids[: len(ending)] == ending else cue.ids
        return replace(cue, ids=self._sight.expanded(ids, shown))

    def reply(self, cue: Cue, reply_ids: Sequence[int]) -> Message:
        """What was sampled after `cue`, from the prefill on and up to any stop string."""
        # Some tokenizers drop the space that begins a text, so a prefill's last ids are decoded with what follows.
        lead = [id_ for id_ in cue.ids[-8:] if id_ >= 0] if cue.prefill else []
        text = self.text([*lead, *reply_ids]).removeprefix(self._decode(lead))
        content = cue.prefill + cut_at(text, [*self._settings.stop, *cue.stop])
        return Message("assistant", content, {IN_THOUGHT: True} if opens_thought(cue.text) else {})

    def stopping(self, further: Sequence[str] = ()) -> StopStrings | None:
        """The run's stop strings, and `further` ones."""
        strings = (*self._settings.stop, *further)
        return StopStrings(strings, self._decode) if strings else None

    def call_opening(self, name: str | None) -> str:
        """How this model begins any tool call, or a call of the tool `name`."""
        with self._lock:
            return self._tools.call_opening(self._escape(name))

    def text(self, reply_ids: Sequence[int]) -> str:
        if ending := self._ending(reply_ids):
            reply_ids = reply_ids[: -len(ending) if list(reply_ids[-len(ending) :]) == ending else -1]
        return self._decode(reply_ids)

    def parsed(self, cue: Cue, reply_ids: Sequence[int], tools: Tools) -> Message:
        """A reply with its tool calls set apart."""
        reply = self.reply(cue, reply_ids)
        if reply.content != self.text(reply_ids):
            reply_ids = self._encode(reply.content) + self._ending(reply_ids)
        with self._lock:
            return self._tools.read(reply_ids, reply, tools, cue.arguments)

    def written(self, text: str, tools: bool) -> list[int]:
        """The ids of a reply that is only text. Its thinking, and with `tools` its calls, take this model's form."""
        if not (tools or self._marks):
            return self.ids(text, add_special_tokens=False, split_special_tokens=True)
        lead, said = self._in_own_marks(self._escape(text), tools)
        with self._lock:
            said = self._tools.respelled(said) if tools else said
        return self._encode(lead + said)

    def end_of_calls(self, text: str) -> int | None:
        """The token that ends a reply with calls in the plain format, if it has any and the model has one for that."""
        return self._call_end if read_plain(text).extra["tool_calls"] else None

    def ids(self, text: str, **options: bool) -> list[int]:
        """The tokenizer's `encode`, at a cost that the context bounds."""
        return self._bounded(lambda part: self.tokenizer.encode(part, verbose=False, **options), text)

    def _in_own_marks(self, text: str, tools: bool) -> tuple[str, str]:
        """What leads up to a reply's text or calls, and those."""
        if (marks := self._marks) is None:
            return "", text
        thought, closed, said = text.partition(END_THINK) if Message("assistant", text).text != text else ("", "", text)
        lead = thought.replace(THINK, marks.opening, 1) + marks.closing * bool(closed)
        said = said.lstrip() if closed else said
        if not (marks.reply and tools and self.end_of_calls(said)):
            return lead + marks.reply * bool(closed or not thought), said
        # A call of gpt-oss's has no text. Its template makes a thought of any.
        calls = "".join(map(write_plain, read_plain(said).extra["tool_calls"]))
        aside = without_calls(said)
        return lead + (marks.opening + aside + marks.closing) * bool(aside), calls

    @cached_property
    def _between_turns(self) -> list[int] | None:
        """The token that closes earlier turns, where the last reply gets another. gpt-oss's model never ends on it."""
        after = self._render([Message("user", REPLY)], self._settings.chat_template_kwargs).partition(REPLY)[2]
        first = self._encode(after)[:1]
        return first if first and first[0] in self._special.values() and first[0] not in self._closing else None

    @cached_property
    def _takes_system(self) -> bool:
        shown = [{"role": "system", "content": REPLY}, {"role": "user", "content": "?"}]
        shown = [in_parts(message, self._only_parts) for message in shown]
        with suppress(Exception):  # A template is a program, and can raise anything.
            if REPLY in self.tokenizer.apply_chat_template(shown, tokenize=False):
                return True
        log.warning("The chat template takes no system message, so its text begins the user's.")
        return False

    def _cue(self, text: str, own: str, arguments: Mapping[str, Any], prefilled: bool) -> Cue:
        prefill = (own or self._settings.prefill or "").encode(errors="replace").decode() if prefilled else ""
        prefill = after_opening(prefill, text) if prefill.startswith(THINK) else prefill
        return Cue(self._encode(text + prefill), text, prefill, arguments)

    def _arguments_of(self, prompt: Sequence[Message]) -> dict[str, Any]:
        return self._arguments.under(self._escape(prompt[0].extra.get(TEMPLATE_ARGS)) if prompt else None)

    def _ending(self, reply_ids: Sequence[int]) -> list[int]:
        """The stop token that ends a reply, after whatever the template puts before it. Empty: it was cut off."""
        if not reply_ids or (stop := reply_ids[-1]) not in self.stop_ids:
            return []
        return self._closing[: self._closing.index(stop) + 1] if stop in self._closing else [stop]

    def _after_reply(self, messages: Sequence[Message], arguments: Mapping[str, Any], ask: bool = True) -> str:
        before = [Message("user", "?"), Message("assistant", REPLY)]
        _, found, after = self._render([*before, *messages], arguments, ask).partition(REPLY)
        if not found:
            raise UsageError("The chat template drops the assistant's replies. Give another with --chat-template FILE.")
        return after

    def _after_calls(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        _, end, after = self._render([Message("user", "?"), *after_calls(messages)], arguments).partition(
            self._tools.call_end
        )
        return end + after

    def _render(self, messages: Sequence[Message], arguments: Mapping[str, Any], ask: bool = True) -> str:
        with self._lock:
            plain = [self._tools.structured(self._sight.marked(message)) for message in messages]
        shown = [self._escape(unmarked(message.to_dict(), TEMPLATE_ARGS)) for message in plain]
        try:
            with self._lock:
                shown, tools = self._tools.adapted(shown)
                if [message["role"] for message in shown[:2]] == ["system", "user"] and not self._takes_system:
                    shown[:2] = [{**shown[1], "content": f"{shown[0]['content']}\n\n{shown[1]['content']}"}]
                options = {"tools": tools, "tokenize": False, "add_generation_prompt": ask}
                shown = [in_parts(message, self._only_parts) for message in shown]
                text = str(self.tokenizer.apply_chat_template(shown, **options, **arguments))
        except TemplateSyntaxError as error:
            raise UsageError(f"The chat template does not render: {error}") from error
        except Exception as error:  # A template is a program, and can raise anything.
            raise UsageError(self._refusal(messages, arguments, error)) from error
        self._sight.check(text, messages)
        return text

    def _refusal(self, messages: Sequence[Message], arguments: Mapping[str, Any], error: Exception) -> str:
        roles = [message.role for message in messages]
        cure = "Move the system message's text into the user's" if "system" in roles[1:] else "Change the prompt"
        given = f" and the arguments {', '.join(arguments)}" if arguments else ""
        return (
            f"The chat template refuses a prompt with the roles {', '.join(roles):.200}{given}: {error}\n"
            f"{cure}, or give another template with --chat-template FILE."
        )

    def _escape(self, value: Any) -> Any:
        """Break up special tokens anywhere in a message, so that they cannot be taken for the template's own."""
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item) for item in value]
        if not isinstance(value, str):
            return value
        text = value.encode(errors="replace").decode()  # Tokenizers reject lone surrogates.
        return self._markers.sub(lambda match: match[0][0] + MARKER + match[0][1:], text)

    def _decode(self, ids: Sequence[int]) -> str:
        with self._lock:
            return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _encode(self, text: str) -> list[int]:
        return self._bounded(self._encode_escaped, text)

    def _bounded(self, encode: Callable[[str], Sequence[int]], text: str) -> list[int]:
        """Encode only until the context overflows: tokenizing takes some 200 bytes for each character."""
        size = LONG_TEXT
        with self._lock:
            while len(ids := encode(text[:size])) <= self.max_context + MARGIN and size < len(text):
                size *= 2
        return list(ids)

    def _encode_escaped(self, text: str) -> list[int]:
        if MARKER not in text:
            return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        ids: list[int] = []
        for index, piece in enumerate(self._markers.split(text)):
            if index % 2:
                ids.append(self._special[piece])
            else:
                plain = piece.replace(MARKER, "")
                ids += self.tokenizer.encode(plain, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return ids
