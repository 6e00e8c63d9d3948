"""Between messages and tokens. A context only ever grows, so sampled ids are never decoded and encoded again."""

import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from ..core.errors import UsageError
from ..core.messages import Message
from .tools import ToolFormat, Tools

# Noncharacters, which stand in for text while it passes through the template.
REPLY = "\ufdd0"
MARKER = "\ufdd1"


class Chat:
    """A tokenizer with its chat template. Safe to use from several threads."""

    def __init__(self, tokenizer: Any, stop_ids: frozenset[int], max_context: int) -> None:
        self.tokenizer = tokenizer
        self.max_context = max_context
        self._lock = threading.Lock()
        self._tools = ToolFormat(tokenizer)
        self._special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        try:
            self._closing = self._encode(self._after_reply([], ask=False))
        except TemplateError as error:
            raise UsageError(f"The chat template does not render: {error}") from error
        # A base model's configuration often lacks the token with which its template ends a turn.
        special = [id_ for id_ in self._closing if id_ in self._special.values()]
        self.stop_ids = stop_ids.union(special[:1]) if stop_ids.isdisjoint(self._closing) else stop_ids

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids that open a context and ask for a reply."""
        return self._encode(self._render(messages))

    def fits(self, messages: Sequence[Message]) -> bool:
        """Whether the prompt leaves room for a reply."""
        try:
            text = self._render(messages)
        except TemplateError as error:
            raise UsageError(
                f"The chat template refuses a prompt with the roles {', '.join(m.role for m in messages)}: {error}\n"
                "Change the prompt, or give another template with --chat-template FILE."
            ) from error
        # No token is shorter than a byte, so most prompts need no tokenizing.
        return len(text.encode()) < self.max_context // 2 or len(self._encode(text)) < self.max_context

    def continuation(self, reply_ids: Sequence[int], messages: Sequence[Message]) -> list[int]:
        """The ids that close a reply, if it did not close itself, show `messages`, and ask for the next reply."""
        ids = self._encode(self._after_reply(messages))
        ending = self._ending(reply_ids)
        return ids[len(ending) :] if ids[: len(ending)] == ending else ids

    def text(self, reply_ids: Sequence[int]) -> str:
        if ending := self._ending(reply_ids):
            reply_ids = reply_ids[: -len(ending) if list(reply_ids[-len(ending) :]) == ending else -1]
        with self._lock:
            return str(self.tokenizer.decode(list(reply_ids), clean_up_tokenization_spaces=False))

    def parsed(self, reply_ids: Sequence[int], tools: Tools) -> Message:
        """A reply with its tool calls set apart."""
        text = self.text(reply_ids)
        with self._lock:
            return self._tools.read(reply_ids, text, tools)

    def respelled(self, text: str) -> list[int]:
        """The ids of a script's reply, with its tool calls as this model writes them."""
        with self._lock:
            text = self._tools.respelled(self._disarm(text))
        return self._encode(text)

    def _ending(self, reply_ids: Sequence[int]) -> list[int]:
        """The stop token that ends a reply, after whatever the template puts before it. Empty: it was cut off."""
        if not reply_ids or (stop := reply_ids[-1]) not in self.stop_ids:
            return []
        return self._closing[: self._closing.index(stop) + 1] if stop in self._closing else [stop]

    def _after_reply(self, messages: Sequence[Message], ask: bool = True) -> str:
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": REPLY}]
        _, found, after = self._render(messages, before, ask).partition(REPLY)
        if not found:
            raise UsageError("The chat template drops the assistant's replies. Give another with --chat-template FILE.")
        return after

    def _render(self, messages: Sequence[Message], before: Sequence[dict[str, str]] = (), ask: bool = True) -> str:
        shown = [self._disarm(message.to_dict()) for message in messages]
        with self._lock:
            shown, tools = self._tools.adapted([*before, *shown])
            return str(
                self.tokenizer.apply_chat_template(shown, tools=tools, tokenize=False, add_generation_prompt=ask)
            )

    def _disarm(self, value: Any) -> Any:
        """Break up special tokens anywhere in a message, so that they cannot be taken for the template's own."""
        if isinstance(value, Mapping):
            return {self._disarm(key): self._disarm(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._disarm(item) for item in value]
        if not isinstance(value, str):
            return value
        text = value.encode(errors="replace").decode()  # Tokenizers reject lone surrogates.
        return self._markers.sub(lambda match: match[0][0] + MARKER + match[0][1:], text)

    def _encode(self, text: str) -> list[int]:
        with self._lock:
            if MARKER not in text:
                return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
            ids: list[int] = []
            for index, piece in enumerate(self._markers.split(text)):
                if index % 2:
                    ids.append(self._special[piece])
                else:
                    plain = piece.replace(MARKER, "")
                    ids += self.tokenizer.encode(
                        plain, add_special_tokens=False, split_special_tokens=True, verbose=False
                    )
            return ids
