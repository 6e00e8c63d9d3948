"""Between messages and tokens. A context only ever grows, so sampled ids are never decoded and encoded again."""

import re
import threading
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from ..core.errors import UsageError
from ..core.messages import Message

# Noncharacters, which stand in for text while it passes through the template.
REPLY = "\ufdd0"
MARKER = "\ufdd1"


class Chat:
    """A tokenizer with its chat template. Safe to use from several threads."""

    def __init__(self, tokenizer: Any, stop_ids: frozenset[int], max_context: int) -> None:
        self.tokenizer = tokenizer
        self.max_context = max_context
        self._lock = threading.Lock()
        self._special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        try:
            after_reply = self._encode(self._after_reply([Message("user", "?")]))
        except TemplateError as error:
            raise UsageError(f"The chat template does not render: {error}") from error
        # A base model's configuration often lacks the token with which its template ends a turn.
        self.stop_ids = stop_ids | {id_ for id_ in after_reply[:1] if id_ in self._special.values()}

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids that open a context and ask for a reply."""
        return self._encode(self._render(messages))

    def fits(self, messages: Sequence[Message]) -> bool:
        """Whether the prompt leaves room for a reply."""
        text = self._render(messages)
        # No token is shorter than a byte, so most prompts need no tokenizing.
        return len(text.encode()) < self.max_context // 2 or len(self._encode(text)) < self.max_context

    def continuation(self, reply_ids: Sequence[int], messages: Sequence[Message]) -> list[int]:
        """The ids that close a reply, if it did not close itself, show `messages`, and ask for the next reply."""
        ids = self._encode(self._after_reply(messages))
        return ids[1:] if ids[:1] == list(reply_ids[-1:]) else ids

    def text(self, reply_ids: Sequence[int]) -> str:
        if reply_ids and reply_ids[-1] in self.stop_ids:
            reply_ids = reply_ids[:-1]
        with self._lock:
            return str(self.tokenizer.decode(list(reply_ids), clean_up_tokenization_spaces=False))

    def _after_reply(self, messages: Sequence[Message]) -> str:
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": REPLY}]
        _, found, after = self._render(messages, before).partition(REPLY)
        if not found:
            raise UsageError("The chat template drops the assistant's replies. Give another with --chat-template FILE.")
        return after

    def _render(self, messages: Sequence[Message], before: Sequence[dict[str, str]] = ()) -> str:
        shown = [{**message.to_dict(), "content": self._disarm(message.content)} for message in messages]
        with self._lock:
            return str(
                self.tokenizer.apply_chat_template([*before, *shown], tokenize=False, add_generation_prompt=True)
            )

    def _disarm(self, content: str) -> str:
        """Break up special tokens in a message, so that they cannot be taken for the template's own."""
        content = content.encode(errors="replace").decode()  # Tokenizers reject lone surrogates.
        return self._markers.sub(lambda match: match[0][0] + MARKER + match[0][1:], content)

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
